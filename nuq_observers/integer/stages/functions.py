"""The stage of elementwise functions and of `cat`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers.integer import operators
from nuq_observers.integer.operators import Requantizer
from nuq_observers.integer.stages.base import Place, Stage, Tables, shifts_of
from nuq_observers.integer.stages.calls import (
    WIDEST,
    Call,
    evaluate,
    in_one_step,
    on_levels,
    passes_scales,
)
from nuq_observers.integer.tables import Table

_FEW = 16  # An input with fewer codes has lost half of its 8 bits.


class Function(Stage):
    """Any elementwise function of each input, joined along `axis`. It becomes tables.

    Channels with scales of their own share a table of integers, and are then requantized. Where
    that cannot give the function's values, each has a row of codes.

    Attributes:
        lengths: of the inputs along `axis`, if there are several.
    """

    lengths: tuple[int, ...] = ()
    _chooses: bool | None = None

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
            integers, step = in_one_step([values.clamp(ends.min(), ends.max())], WIDEST)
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

    def free_table(self) -> None:
        self.register_buffer("chooses_table", torch.ones(1, device="cpu"))
        self._chooses = None

    @property
    def has_table(self) -> bool:
        if self._chooses is None:  # Reading the buffer would make the host wait for a GPU.
            self._chooses = bool(getattr(self, "chooses_table", False))
        return self._chooses

    def table(self, tables: Tables, own: Table) -> Table:
        """`own`, or if that would erase a small input, an equal share of each input's levels."""
        low, high = own.values()[[0, -1]]
        pairs = zip(self.calls, tables, strict=True)
        values = [on_levels(self.name, c, table.values()).clamp(low, high) for c, table in pairs]
        if not any(map(functools.partial(_erases, own), values, tables)):
            return own
        integers, step = in_one_step(values, WIDEST)
        union = torch.cat(integers).unique()
        ranks = torch.linspace(0, len(union) - 1, len(own.integers), device="cpu").round().long()
        return Table(union[ranks].unique(), float(step.float())).with_zero()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if hasattr(self, "chooses_table") and any(key.startswith(prefix) for key in state_dict):
            # A state of release 0.2 keeps its codes.
            state_dict.setdefault(prefix + "chooses_table", torch.zeros(1, device="cpu"))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._chooses = None


def _erases(own: Table, values: Tensor, source: Table) -> bool:
    """Whether the values span few codes. If they are merged already, a part of them may."""
    codes = own.encode(values.unique()).long()
    is_merged = source.integers.abs().max() == WIDEST
    is_crowded = codes.bincount().max() > _FEW
    return len(codes) > 1 and bool(codes[-1] - codes[0] < _FEW or (is_merged and is_crowded))
