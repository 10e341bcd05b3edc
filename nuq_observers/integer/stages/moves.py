"""The stage that only moves or compares codes."""

import dataclasses
import math
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from nuq_observers.integer import operators
from nuq_observers.integer.operators import MaxPool, Select
from nuq_observers.integer.operators.windows import as_pair, as_planes
from nuq_observers.integer.stages.base import Stage, Tables, padded
from nuq_observers.integer.tables import Table


class Move(Stage):
    """A reshape, a permutation, a selection, max pooling, or a dropout, which moves nothing."""

    moves_codes = True

    def __init__(self, operator: operators.Operator, dropout: Any = None) -> None:
        super().__init__((operator.name, operator.inputs, operator.shape))
        self._operator, self.dropout = operator, dropout

    @property
    def pads(self) -> bool:
        """Whether its table must hold a zero."""
        own = self._operator
        return isinstance(own, Select) and any(indices.min() < 0 for indices in own.indices)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(own := self._operator, Select):
            return own.taken(x, 0)
        if not isinstance(own, MaxPool):
            return own.run(x) if self.dropout is None else self.dropout(own.run(x))
        size, stride, dilation, *_ = zip(*as_pair(own.windows), strict=True)
        x = padded(x, own.windows, self.shape, -math.inf)
        x = x.reshape(len(x), *as_planes(tuple(x.shape[1:]), len(own.windows)))
        return F.max_pool2d(x, size, stride, 0, dilation).reshape(len(x), *self.shape)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        fill: Any = {"fill": out.integers.tolist().index(0)} if self.pads else {}
        return dataclasses.replace(self._operator, inputs=self.inputs, **fill)

    def channels(self, numbers: Tensor) -> Tensor | None:
        own, top = self._operator, numbers.max()
        if isinstance(own, Select):  # A zero can count as any channel's.
            own = dataclasses.replace(own, indices=tuple(i.clamp(min=0) for i in own.indices))
        moved = own.run(numbers[None])[0]
        mixes = isinstance(own, MaxPool) and not moved.equal(top - own.run(top - numbers[None])[0])
        return None if mixes else moved
