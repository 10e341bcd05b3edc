"""The operators that move, compare or look up codes, and add nothing."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nuq_observers._support import checks
from nuq_observers._support.devices import sent
from nuq_observers.integer.operators.base import (
    Codes,
    Operator,
    along,
    check_tensor,
    look_up,
    require,
)
from nuq_observers.integer.operators.windows import Window, check_windows, patches


class Reshape(Operator):
    def check(self, given: Sequence[Codes]) -> int:
        require(math.prod(self.shape) == math.prod(given[0].shape), "it changes the size")
        return super().check(given)

    def run(self, *codes: Tensor) -> Tensor:
        return codes[0].reshape(len(codes[0]), *self.shape)


@dataclasses.dataclass(eq=False)
class Permute(Operator):
    order: tuple[int, ...]

    def check(self, given: Sequence[Codes]) -> int:
        require(sorted(self.order) == list(range(len(given[0].shape))), "its order is none")
        require(self.shape == tuple(given[0].shape[dim] for dim in self.order), "shapes differ")
        return super().check(given)

    def run(self, *codes: Tensor) -> Tensor:
        return codes[0].permute(0, *(dim + 1 for dim in self.order))


@dataclasses.dataclass(eq=False)
class Select(Operator):
    """Slices, repeats and pads.

    Attributes:
        indices: for each dimension, the input's place that each of the output's takes.
        fill: the code of all places where an index is -1.
    """

    indices: tuple[Tensor, ...]
    fill: int

    def check(self, given: Sequence[Codes]) -> int:
        require(len(self.indices) == len(self.shape) == len(given[0].shape), "ranks differ")
        for indices, count, length in zip(self.indices, self.shape, given[0].shape, strict=True):
            check_tensor("indices", indices, (count,), -1, length - 1)
        checks.integer("fill", self.fill, 0, given[0].levels - 1)
        return super().check(given)

    def run(self, *codes: Tensor) -> Tensor:
        return self.taken(codes[0], self.fill)

    def taken(self, x: Tensor, fill: float) -> Tensor:
        for axis, indices in enumerate(self.indices):
            indices = sent(indices, x.device)
            x = x.index_select(axis + 1, indices.clamp(min=0))
            x = x.masked_fill(along(indices < 0, axis, self.shape), fill)
        return x


@dataclasses.dataclass(eq=False)
class MaxPool(Operator):
    """Levels are sorted, so the greatest code is that of the greatest value."""

    windows: tuple[Window, ...]

    def check(self, given: Sequence[Codes]) -> int:
        check_windows(self.windows, given[0].shape, self.shape)
        dims = len(self.windows)
        require(given[0].shape[:-dims] == self.shape[:-dims], "its channels differ")
        require(all(window.spacing == 1 for window in self.windows), "its input is spaced")
        return super().check(given)

    def run(self, *codes: Tensor) -> Tensor:
        windows = patches(codes[0], self.windows, self.shape)
        return windows.amax((-2, -1)).reshape(len(windows), *self.shape)


@dataclasses.dataclass(eq=False)
class Lookup(Operator):
    """Maps each input's codes through a table, and joins the results along `axis`.

    A table is a vector, or has a row for each of its input's places along `axis`.
    """

    tables: tuple[Tensor, ...]
    axis: int
    levels: int

    def check(self, given: Sequence[Codes]) -> int:
        checks.integer("axis", self.axis, 0, len(self.shape) - 1)
        checks.integer("levels", self.levels, 2, 256)
        for table, codes in zip(self.tables, given, strict=True):
            own = list(self.shape)
            own[self.axis] = codes.shape[self.axis]
            require(tuple(own) == codes.shape, "its inputs differ in shape")
            rows = (own[self.axis],) if table.dim() == 2 else ()
            check_tensor("a table", table, (*rows, codes.levels), 0, self.levels - 1)
        require(sum(c.shape[self.axis] for c in given) == self.shape[self.axis], "shapes differ")
        return self.levels

    def run(self, *codes: Tensor) -> Tensor:
        return torch.cat(list(map(self._mapped, self.tables, codes)), self.axis + 1)

    def _mapped(self, table: Tensor, codes: Tensor) -> Tensor:
        firsts = torch.arange(0, table.numel(), table.shape[-1], device=codes.device)
        return look_up(table.flatten().byte(), codes + along(firsts, self.axis, self.shape))
