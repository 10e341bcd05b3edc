"""The modules of a prepared model. Each has three forms.

`forward` works on floats, for training. `exact` takes codes to codes with sums that are exact, as
`eval()` does. `operator` gives the integer operator whose codes are the same.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from nuq_observers import ops, qat
from nuq_observers._support.devices import in_float64
from nuq_observers.formats import code_bits
from nuq_observers.integer import operators
from nuq_observers.integer.operators import Shape, Window, look_up
from nuq_observers.integer.tables import Table, in_steps, signs_and_sizes, step_in_use
from nuq_observers.model.config import is_switched_off
from nuq_observers.model.norms import gain_and_shift
from nuq_observers.nn.equalization import Equalization

Tables = Sequence[Table]
Place = tuple[str, tuple[int, ...], Shape]  # An operator's name, inputs and shape.
_SUM_STEPS = 2**14  # The largest input of a sum becomes this, so that the sum of two has 17 bits.


class Source(NamedTuple):
    """The quantizer whose scales a layer takes in, and its channel for each of the layer's."""

    quantizer: Any
    channels: Tensor


def units_of(quantizer: Any) -> Equalization | None:
    return None if quantizer is None else quantizer.equalization


class Stage(nn.Module):
    """`name`, `inputs` and `shape` are those of its operator.

    Attributes:
        quantizer: that of its output. A stage that only moves codes has none.
        axis: that of the output's channels.
    """

    moves_codes, axis = False, 0

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.name, self.inputs, self.shape = place
        self.quantizer: Any = None

    def exact(self, codes: Sequence[Tensor], tables: Tables, out: Table) -> Tensor:
        return self.operator(tables, out).run(*codes)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        raise NotImplementedError

    def _channel_scales(self) -> Tensor:
        """What the output's channels are divided by, in float64 on the CPU. A single 1 if even."""
        units = units_of(self.quantizer)
        return (torch.ones(1, device="cpu") if units is None else units.scale.cpu()).double()

    def _along_axis(self, vector: Tensor) -> Tensor:
        return vector.view(-1, *[1] * (len(self.shape) - 1 - self.axis))

    def extra_repr(self) -> str:
        return f"name={self.name!r}, inputs={self.inputs}, shape={self.shape}"


class Move(Stage):
    """A reshape, a permutation, max pooling, or a dropout, which moves nothing."""

    moves_codes = True

    def __init__(self, operator: operators.Operator, dropout: Any = None) -> None:
        super().__init__((operator.name, operator.inputs, operator.shape))
        self._operator, self.dropout = operator, dropout

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(pool := self._operator, operators.MaxPool):
            x = self._operator.run(x)
            return x if self.dropout is None else self.dropout(x)
        size, stride, dilation, padding = zip(*operators.as_pair(pool.windows), strict=True)
        x = x.reshape(len(x), *operators.as_planes(tuple(x.shape[1:]), len(pool.windows)))
        _, height, width = operators.as_planes(self.shape, len(pool.windows))
        x = F.max_pool2d(x, size, stride, padding, dilation, ceil_mode=True)
        return x[..., :height, :width].reshape(len(x), *self.shape)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        return dataclasses.replace(self._operator, inputs=self.inputs)


class Call(NamedTuple):
    """An elementwise ATen operator by its name. Arguments may be other calls, or `ARGUMENT`."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


ARGUMENT = Call("", (), {})


def evaluate(call: Call, x: Tensor, known: dict[int, Tensor] | None = None) -> Tensor:
    known = {} if known is None else known
    if call.name and id(call) not in known:
        args, kwargs = pytree.tree_map_only(
            Call,
            lambda inner: evaluate(inner, x, known),
            (call.args, call.kwargs),
            is_leaf=lambda item: isinstance(item, Call),
        )
        known[id(call)] = getattr(torch.ops.aten, call.name)(*args, **kwargs)
    return known[id(call)] if call.name else x


class Function(Stage):
    """Any elementwise function of each input, joined along `axis`. It becomes tables.

    Channels with scales of their own share a table of ranks, and each has its own thresholds.
    """

    def __init__(self, place: Place, calls: Sequence[Call], axis: int = 0) -> None:
        super().__init__(place)
        self.calls, self.axis = list(calls), axis

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = [evaluate(call, x) for call, x in zip(self.calls, inputs, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis + 1)

    def exact(self, codes: Sequence[Tensor], tables: Tables, out: Table) -> Tensor:
        if units_of(self.quantizer) is None:
            return super().exact(codes, tables, out)
        values = look_up(_on_levels(self.name, self.calls[0], tables[0]), codes[0])
        return out.encode(values / self._along_axis(self._channel_scales().to(values.device)))

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        place = self.name, self.inputs, self.shape
        if units_of(self.quantizer) is not None:
            values, ranks = _on_levels(self.name, self.calls[0], tables[0]).unique(True, True)
            scales = self._channel_scales()[:, None]
            zeros = torch.zeros(len(scales), dtype=torch.int64, device="cpu")
            codes = out.encode(values / scales)[:, None]
            below = codes < torch.arange(1, len(out.integers), device="cpu")[:, None]
            return operators.Sum(*place, (ranks,), self.axis, zeros + 1, zeros, below.sum(2))
        mapped = tuple(
            out.encode(_on_levels(self.name, call, table)).long()
            for call, table in zip(self.calls, tables, strict=True)
        )
        return operators.Lookup(*place, mapped, self.axis, len(out.integers))


def _on_levels(name: str, call: Call, table: Table) -> Tensor:
    values = evaluate(call, table.values())
    if values.isnan().any():
        level = table.values()[values.isnan()][0]
        raise ValueError(f"{name!r} gives NaN for {level:g}, which is a level of its input")
    return values


class Accumulating(Stage):
    """A sum of integers, and then a bias, a BatchNorm and a clamp such as ReLU.

    BatchNorm trains as it is. In `eval()` its gain joins the step of each channel, and its shift
    the bias. So it costs nothing, and the weights are rounded without it.
    """

    clamp = -math.inf, math.inf
    norm_rests = False

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.norm: Any = None

    def train(self, mode: bool = True) -> "Accumulating":
        super().train(mode)
        if self.norm_rests:
            self.norm.eval()
        return self

    def forward(self, *inputs: Tensor, step: Tensor | None = None) -> Tensor:
        """With the `step` of its input, the bias is rounded as the chip's is."""
        y, factor = self._float_sums(inputs)
        if self.norm is not None:
            y = self.norm(y)
        if step is not None and factor is not None:
            with torch.no_grad():
                (_, whole, size), exact = self._rescaling(step * factor), self._gain_and_shift()[1]
            y = y + self._along_axis((whole * size - exact).to(y.dtype).to(y.device))
        return y if self.clamp == Accumulating.clamp else F.hardtanh(y, *self.clamp)

    def exact(self, codes: Sequence[Tensor], tables: Tables, out: Table) -> Tensor:
        integers, step = self._integers(tables)
        values = [look_up(t.double(), c) for t, c in zip(integers, codes, strict=True)]
        sums = self._exact_sums(values).reshape(len(codes[0]), *self.shape)
        vectors = *self._rescaling(step), self._channel_scales()
        signs, bias, size, scales = (self._along_axis(t.to(sums.device)) for t in vectors)
        return self._encode(sums * signs + bias, size, scales, out)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        integers, step = self._integers(tables)
        vectors = *(t.cpu() for t in self._rescaling(step)), self._channel_scales()
        signs, bias, size, scales = torch.broadcast_tensors(*vectors)
        if not torch.cat([bias, size]).isfinite().all():
            raise ValueError(f"{self.name!r} has a bias or a BatchNorm that is not finite")
        place, zeros = (self.name, self.inputs, self.shape), torch.zeros_like(signs).long()
        result = self._operator(*place, tuple(integers), self.axis, signs.long(), zeros, zeros)
        # A bias beyond the sums, as in a nearly dead channel, moves the thresholds instead.
        reach = torch.stack(result.sum_range()).view(2, -1).abs().amax(0)
        result.bias = bias.clamp(-reach.double(), reach.double()).long()

        def code_at(accumulator: Tensor) -> Tensor:
            sums = (accumulator - result.bias[:, None]).double()
            return self._encode(sums + bias[:, None], size[:, None], scales[:, None], out)

        result.thresholds = _thresholds(code_at, *result.range(), len(out.integers))
        return result

    def _encode(self, accumulator: Tensor, step: Tensor, scales: Tensor, out: Table) -> Tensor:
        return out.encode((accumulator * step).clamp(*self.clamp) / scales)

    def _rescaling(self, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A channel's value is ``(sign * sum + bias) * size``. All are float64, the bias whole."""
        gain, shift = self._gain_and_shift()
        step, shift = torch.broadcast_tensors(step.to(gain.device).view(-1) * gain, shift)
        signs, size = signs_and_sizes(step)
        return signs, (shift / size).round(), size

    def _gain_and_shift(self) -> tuple[Tensor, Tensor]:
        if self.norm is not None:
            return gain_and_shift(self.norm, self._bias())
        shift = in_float64(self._bias().detach())
        return torch.ones_like(shift), shift

    def _bias(self) -> Tensor:
        return torch.zeros(1, device="cpu")

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        """With the bias. And their step over the input's, unless that is too fine to matter."""
        raise NotImplementedError

    def _integers(self, tables: Tables) -> tuple[list[Tensor], Tensor]:
        """The integer for each code of each input, and what 1 stands for in the sums."""
        raise NotImplementedError

    def _exact_sums(self, values: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def _operator(self, *common: Any) -> operators.Accumulator:
        raise NotImplementedError


def _thresholds(
    code_at: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, count: int
) -> Tensor:
    """The least accumulator that gives each code from 1 up, or `high + 1` if there is none.

    Bisection asks the very function that `eval()` applies, so the two cannot differ.
    """
    wanted = torch.arange(1, count, device="cpu")
    low, high = (end[:, None].repeat(1, count - 1) for end in (low, high + 1))
    while (is_open := low < high).any():
        middle = (low + high) // 2
        reached = code_at(middle) >= wanted
        low, high = low.where(reached | ~is_open, middle + 1), middle.where(reached, high)
    return low


class Sum(Accumulating):
    """Of any elementwise function of each input. With one input it only carries a BatchNorm."""

    def __init__(self, place: Place, calls: Sequence[Call]) -> None:
        super().__init__(place)
        self.calls = list(calls)

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        first, *others = (evaluate(call, x) for call, x in zip(self.calls, inputs, strict=True))
        return sum(others, first), None

    def _integers(self, tables: Tables) -> tuple[list[Tensor], Tensor]:
        values = [_on_levels(self.name, *pair) for pair in zip(self.calls, tables, strict=True)]
        if not (largest := torch.cat(values).abs().max()).isfinite():
            raise ValueError(f"{self.name!r} adds a value that is infinite")
        step = signs_and_sizes(largest / _SUM_STEPS)[1]
        return [(each / step).round().long() for each in values], step

    def _exact_sums(self, values: Sequence[Tensor]) -> Tensor:
        return sum(values[1:], values[0])

    def _operator(self, *common: Any) -> operators.Accumulator:
        return operators.Sum(*common)


class AveragePool(Accumulating):
    def __init__(self, place: Place, spans: Sequence[Tensor], divisor: int) -> None:
        super().__init__(place)
        self.spans, self.divisor = tuple(spans), divisor

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        sums = operators.pooled(inputs[0] / self.divisor, self.spans)
        return sums.reshape(len(sums), *self.shape), None if self.norm is None else 1 / self.divisor

    def _integers(self, tables: Tables) -> tuple[list[Tensor], Tensor]:
        step = torch.tensor(tables[0].step / self.divisor, dtype=torch.float64, device="cpu")
        return [tables[0].integers], step

    def _exact_sums(self, values: Sequence[Tensor]) -> Tensor:
        return operators.pooled(values[0], self.spans)

    def _operator(self, *common: Any) -> operators.Accumulator:
        return operators.AveragePool(*common, tuple(spans.clone() for spans in self.spans))  # type: ignore[call-arg]


class Product(Accumulating):
    """`layer` is a plain Linear, Conv1d or Conv2d, and `module_name` where the model calls it."""

    source: Source | None = None

    def __init__(
        self, place: Place, layer: Any, windows: Sequence[Window], module_name: str
    ) -> None:
        super().__init__(place)
        self.layer, self.windows, self.module_name = layer, tuple(windows), module_name
        self.axis = 0 if windows else len(self.shape) - 1
        self.weight_quantizer: Any = None

    def input_units(self) -> Equalization | None:
        """The input comes divided by these, and what is rounded is the weight times them."""
        if self.source is None or (units := units_of(self.source.quantizer)) is None:
            return None
        return units._replace(scale=units.scale[self.source.channels.to(units.scale.device)])

    def _folded(self, weight: Tensor) -> Tensor:
        units = self.input_units()
        return weight if units is None else units.fold(self.layer, weight.flatten(1))

    def _bias(self) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        return weight.new_zeros(len(weight)) if bias is None else bias

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.windows:
            return self.layer._conv_forward(x, weight.view_as(self.layer.weight), bias)
        return F.linear(x, weight, bias)

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        if self.weight_quantizer is None:
            return self.layer(inputs[0]), None
        weight = self.layer.weight
        if (mask := getattr(self, "mask", None)) is not None:  # Pruned weights get no gradient.
            weight = weight * mask
        weight = self._folded(weight)
        if is_switched_off(self.weight_quantizer):
            return self._multiply(inputs[0], weight, self.layer.bias), None
        y = self._multiply(inputs[0], self.weight_quantizer(weight), self.layer.bias)
        return y, step_in_use(self.weight_quantizer)

    def _weight(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its codes as a matrix, their integers, and each channel's step."""
        matrix = self._folded(self.layer.weight.detach()).flatten(1)
        matrix, grid = qat.shipped(self.weight_quantizer, matrix)
        if not matrix.isfinite().all():
            raise ValueError(f"{self.name!r} has a weight that is not finite")
        assert grid.scale is not None
        codes = ops.encode(matrix, grid.levels, grid.scale, grid.format.granularity, None)
        return codes, *in_steps(grid.levels, grid.scale)

    def _integers(self, tables: Tables) -> tuple[list[Tensor], Tensor]:
        return [tables[0].integers], self._weight()[2] * tables[0].step

    def _exact_sums(self, values: Sequence[Tensor]) -> Tensor:
        codes, integers, _ = self._weight()
        weight = look_up(integers.double(), codes.to(values[0].device))
        # Rounding mends an algorithm that goes through a transform.
        return self._multiply(values[0], weight, None).round()

    def _operator(self, *common: Any) -> operators.Accumulator:
        codes, integers, _ = self._weight()
        packed = ops.pack(codes, code_bits(len(integers))).cpu()
        geometry = codes.shape[1], getattr(self.layer, "groups", 1), self.windows
        return operators.Product(*common, packed, integers, *geometry)  # type: ignore[call-arg]


STAGES: tuple[type, ...] = Move, Function, Sum, AveragePool, Product
