"""Recurrent layers, step by step, so that each input and hidden state is rounded by itself."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from nuq_observers.bfp.layers import BFPLayer

State = tuple[Tensor, ...]


def _advance(mode: str, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    if mode == "GRU":
        size = state[0].shape[-1]
        gates, new = from_input.split(2 * size, -1)
        more_gates, more = from_hidden.split(2 * size, -1)
        reset, keep = (gates + more_gates).sigmoid().chunk(2, -1)
        return ((1 - keep) * (new + reset * more).tanh() + keep * state[0],)
    total = from_input + from_hidden
    if mode != "LSTM":
        return (total.relu() if mode == "RNN_RELU" else total.tanh(),)
    admit, keep, new, emit = total.chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell


class Cell(BFPLayer):
    def forward(self: Any, input: Tensor, hx: Any = None) -> Any:
        is_lstm, is_gru = isinstance(self, nn.LSTMCell), isinstance(self, nn.GRUCell)
        mode = "LSTM" if is_lstm else "GRU" if is_gru else f"RNN_{self.nonlinearity.upper()}"
        zeros = input.new_zeros(*input.shape[:-1], self.hidden_size)
        state = (zeros, zeros) if hx is None else tuple(hx) if is_lstm else (hx,)
        if any(part.shape != zeros.shape for part in state):
            raise ValueError(f"hx must have the shape {tuple(zeros.shape)} for this input")
        from_input = self._product(F.linear, input, self._rounded(self.weight_ih), self.bias_ih)
        from_hidden = self._product(F.linear, state[0], self._rounded(self.weight_hh), self.bias_hh)
        state = _advance(mode, from_input, from_hidden, state)
        return state if is_lstm else state[0]


class Recurrent(BFPLayer):
    """All inputs are held as in a PackedSequence: the rows of one step after another."""

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        is_lstm, is_packed = self.mode == "LSTM", isinstance(input, PackedSequence)
        state = None if hx is None else tuple(hx) if is_lstm else (hx,)
        if is_packed:
            rows, sizes = input.data, input.batch_sizes.tolist()
            if state is not None and input.sorted_indices is not None:
                state = tuple(part[:, input.sorted_indices] for part in state)
        else:
            if input.dim() not in (2, 3):
                raise ValueError(f"input must have 2 or 3 dimensions, got {input.dim()}")
            if input.dim() == 2:
                steps, state = input[:, None], state and tuple(part[:, None] for part in state)
            else:
                steps = input.transpose(0, 1) if self.batch_first else input
            rows, sizes = steps.flatten(0, 1), [steps.shape[1]] * len(steps)

        rows, state = self._run_layers(rows, sizes, self._first_state(state, rows, sizes))

        if is_packed:
            output = input._replace(data=rows)
            if input.unsorted_indices is not None:
                state = tuple(part[:, input.unsorted_indices] for part in state)
        elif input.dim() == 2:
            output, state = rows, tuple(part[:, 0] for part in state)
        else:
            output = rows.unflatten(0, steps.shape[:2])
            output = output.transpose(0, 1) if self.batch_first else output
        return output, state if is_lstm else state[0]

    def _first_state(self: Any, given: State | None, rows: Tensor, sizes: list[int]) -> State:
        if not sizes:
            raise ValueError("the sequence has no steps")
        widths = [self.proj_size or self.hidden_size, self.hidden_size][: 1 + (self.mode == "LSTM")]
        shapes = [(self.num_layers * (1 + self.bidirectional), sizes[0], w) for w in widths]
        if given is not None and (found := [tuple(part.shape) for part in given]) != shapes:
            raise ValueError(f"hx must have the shapes {shapes}, got {found}")
        return given or tuple(map(rows.new_zeros, shapes))

    def _run_layers(
        self: Any, rows: Tensor, sizes: list[int], first: State
    ) -> tuple[Tensor, State]:
        last: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.dropout:
                rows = F.dropout(rows, self.dropout, self.training)
            outputs = []
            for suffix in [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]:
                output, state = self._run(rows, sizes, tuple(p[len(last)] for p in first), suffix)
                outputs.append(output)
                last.append(state)
            rows = torch.cat(outputs, 1)
        return rows, tuple(torch.stack(parts) for parts in zip(*last, strict=True))

    def _run(
        self: Any, rows: Tensor, sizes: list[int], state: State, suffix: str
    ) -> tuple[Tensor, State]:
        """One layer in one direction."""
        kinds = ("ih", "hh", "hr") if self.proj_size else ("ih", "hh")
        weight = {kind: self._rounded(getattr(self, f"weight_{kind}{suffix}")) for kind in kinds}
        bias = {kind: getattr(self, f"bias_{kind}{suffix}", None) for kind in kinds}

        def product(kind: str, x: Tensor) -> Tensor:
            return self._product(F.linear, x, weight[kind], bias[kind])

        direction, outputs = -1 if suffix.endswith("reverse") else 1, []
        for step in rows.split(sizes)[::direction]:
            # Shorter sequences come last, and rest while they have no step.
            count = len(step)
            active = state if count == sizes[0] else tuple(part[:count] for part in state)
            active = _advance(self.mode, product("ih", step), product("hh", active[0]), active)
            if self.proj_size:
                active = product("hr", active[0]), active[1]
            outputs.append(active[0])
            if count < sizes[0]:
                pairs = zip(active, state, strict=True)
                active = tuple(torch.cat([new, old[count:]]) for new, old in pairs)
            state = active
        return torch.cat(outputs[::direction]), state
