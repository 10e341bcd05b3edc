"""The stage of elementwise functions and of `cat`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers.integer import operators
from nuq_observers.integer.operators import Requantizer
from nuq_observers.integer.operators.accumulators import MAX_LEVEL
from nuq_observers.integer.stages.base import Place, Stage, Tables, shifts_of
from nuq_observers.integer.stages.calls import Call, evaluate, in_one_step, on_levels, passes_scales
from nuq_observers.integer.tables import Table

_CROWD = 16  # With more of an input's levels on one code, it has lost half of its 8 bits.


class Function(Stage):
    """Any elementwise function of each input, joined along `axis`. It becomes tables.

    Channels with scales of their own share a table of integers, and are then requantized. Where
    that cannot give the function's values, each has a row of codes.

    Attributes:
        lengths: of the inputs along `axis`, if there are several.
    """

    lengths: tuple[int, ...] = ()

    def __init__(
        self, place: Place, calls: Sequence[Call], axis: int = 0, lengths: Sequence[int] = ()
    ) -> None:
        super().__init__(place)
        self.calls, self.axis, self.lengths = list(calls), axis, tuple(lengths)

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = list(map(evaluate, self.calls, self._restored(inputs)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis + 1)

    def channels(self, numbers: Tensor) -> Tensor | None:
        return numbers

    def needs_rows(self, position: int) -> bool:
        """Whether it does if that input's channels have scales."""
        return len(self.inputs) > 1 or not passes_scales(self.calls[position])

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        place, scales = (self.name, self.inputs, self.shape), self._channel_scales()
        given = list(map(self._input_scales, range(len(tables))))
        has_scales = max(len(scales), len(given[0])) > 1 and len(tables) == 1
        if has_scales and (self.input_units() is None or not self.needs_rows(0)):
            values = on_levels(self.name, self.calls[0], tables[0].values())
            every, ratios = out.values()[None, [0, -1]], scales / given[0]
            ends = ratios[:, None] * every
            integers, step = in_one_step([values.clamp(ends.min(), ends.max())])
            requantizer = Requantizer.of(torch.zeros_like(ratios), step / ratios, every, out)
            return operators.Sum(*place, tuple(integers), self.axis, requantizer)
        parts = (
            scales.split(self.lengths) if len(scales) > 1 < len(tables) else [scales] * len(given)
        )
        mapped = []
        for position, (call, table, own) in enumerate(zip(self.calls, tables, parts, strict=True)):
            shifts = shifts_of(self.input_units(position))
            levels = given[position][:, None] * table.values() + shifts[:, None]
            rows = out.encode(on_levels(self.name, call, levels) / own[:, None]).long()
            mapped.append(rows[0].clone() if (rows == rows[0]).all() else rows)
        return operators.Lookup(*place, tuple(mapped), self.axis, len(out.integers))

    # A join whose parts can have no scales

    def merge_levels(self) -> None:
        """Lets `merged` replace its quantizer's table."""
        self.register_buffer("is_merging", torch.ones(1, device="cpu"))

    @property
    def merges(self) -> bool:
        return bool(getattr(self, "is_merging", False))

    def merged(self, tables: Tables, own: Table) -> Table:
        """`own`, or if that would erase a small input, an equal share of each input's levels."""
        low, high = own.values()[[0, -1]]
        pairs = zip(self.calls, tables, strict=True)
        values = [on_levels(self.name, c, table.values()).clamp(low, high) for c, table in pairs]
        integers, step = in_one_step(values, MAX_LEVEL // 2 - 1)
        integers = [each.unique() for each in integers]
        crowds = ((own.encode(each * step).bincount().max(), len(each)) for each in integers)
        if all(crowd <= min(_CROWD, count // 2 + 1) for crowd, count in crowds):
            return own
        union = torch.cat(integers).unique()
        ranks = torch.linspace(0, len(union) - 1, len(own.integers), device="cpu").round().long()
        return Table(union[ranks].unique(), float(step.float())).with_zero()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if hasattr(self, "is_merging") and any(key.startswith(prefix) for key in state_dict):
            # A state of release 0.2 keeps its codes.
            state_dict.setdefault(prefix + "is_merging", torch.zeros(1, device="cpu"))
        super()._load_from_state_dict(state_dict, prefix, *args)
