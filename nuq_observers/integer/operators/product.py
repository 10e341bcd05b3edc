"""The operator of convolutions and Linear layers."""

import dataclasses
import math
from collections.abc import Sequence

from torch import Tensor

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers.formats import code_bits
from nuq_observers.integer.operators.accumulators import MAX_LEVEL, Accumulator, ends_of
from nuq_observers.integer.operators.base import (
    MAX_ELEMENTS,
    Codes,
    check_tensor,
    look_up,
    require,
)
from nuq_observers.integer.operators.windows import Window, check_windows, patches


@dataclasses.dataclass(eq=False)
class Product(Accumulator):
    """A convolution, or with no `windows` a Linear.

    Attributes:
        weights: the packed codes of the (output channels, `columns`) matrix.
        weight_table: the integer that each of those stands for.
    """

    weights: Tensor
    weight_table: Tensor
    columns: int
    groups: int
    windows: tuple[Window, ...]

    @property
    def channels(self) -> int:
        return self.shape[self.axis]

    @property
    def weight_bits(self) -> int:
        return code_bits(len(self.weight_table))

    def weight_codes(self) -> Tensor:
        count = self.channels * self.columns
        return ops.unpack(self.weights, self.weight_bits, count).view(self.channels, -1)

    def matrix(self) -> Tensor:
        return look_up(self.weight_table, self.weight_codes())

    def check(self, given: Sequence[Codes]) -> int:
        require(len(given) == 1, "it takes one input")
        levels, shape = super().check(given), given[0].shape
        checks.integer("columns", self.columns, 1, MAX_ELEMENTS // self.channels)
        checks.integer("groups", self.groups, 1)
        if self.windows:
            check_windows(self.windows, shape, self.shape)
            kernel = math.prod(window.size for window in self.windows)
            fits = (self.axis, len(shape)) == (0, len(self.windows) + 1)
            fits &= shape[0] * kernel == self.columns * self.groups
            fits &= shape[0] % self.groups == self.channels % self.groups == 0
        else:
            fits = (self.axis, self.groups) == (len(shape) - 1, 1)
            fits &= shape == (*self.shape[:-1], self.columns)
        fits &= len(self.requantizer.bias) == self.channels
        require(fits, "its weight does not fit its input")
        table = self.weight_table
        check_tensor("the weight's table", table, (table.numel(),), -MAX_LEVEL, MAX_LEVEL)
        checks.integer("the number of levels", len(table), 2, 256)
        ops.check_packed(self.weights, self.weight_bits, self.channels * self.columns)
        require(int(self.weight_codes().max()) < len(table), "a weight's code has no level")
        return levels

    def sums(self, *values: Tensor) -> Tensor:
        x, matrix = values[0], self.matrix().int()
        if not self.windows:
            return x @ matrix.T
        # (batch, groups, places, columns)
        rows = patches(x, self.windows, self.shape).unflatten(1, (self.groups, -1))
        rows = rows.permute(0, 1, 3, 4, 2, 5, 6).flatten(4).flatten(2, 3)
        return (rows @ matrix.unflatten(0, (self.groups, -1)).mT).mT

    def sum_range(self) -> tuple[Tensor, Tensor]:
        matrix, (low, high) = self.matrix(), ends_of(self.tables[0])
        plus, minus = matrix.clamp(min=0).sum(1), matrix.clamp(max=0).sum(1)
        return plus * low + minus * high, plus * high + minus * low

    def bits(self) -> int:
        return max(super().bits(), 1 + int(self.weight_table.abs().max()).bit_length())
