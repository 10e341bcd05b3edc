"""The operators that add up integers, and then requantize. Products have a file of their own."""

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
    Shape,
    along,
    check_tensor,
    look_up,
    require,
)
from nuq_observers.integer.operators.requantizer import Requantizer
from nuq_observers.integer.operators.windows import as_planes

MAX_LEVEL = 2**16
SOFTMAX_ONE = 2**15  # What a probability of 1 is in the sums, and the greatest power.


@dataclasses.dataclass(eq=False)
class Accumulator(Operator):
    """Adds up integers in 32 bits or fewer.

    Attributes:
        tables: the integer that each code stands for, for each input.
        axis: that of the channels.
    """

    tables: tuple[Tensor, ...]
    axis: int
    requantizer: Requantizer

    def sums(self, *values: Tensor) -> Tensor:
        raise NotImplementedError

    def sum_range(self) -> tuple[Tensor, Tensor]:
        """Bounds for each channel's sum, which hold on any input and for every partial sum."""
        raise NotImplementedError

    def bits(self) -> int:
        """The width of a signed register that holds every sum, and every threshold on the sums."""
        largest = max(int(end.abs().max()) for end in (*self.sum_range(), *self.tables))
        return 1 + (largest + 1).bit_length()

    def thresholds(self) -> tuple[Tensor, Tensor]:
        """Signs and thresholds. A code is the number of its row's that ``sign * sum`` reaches."""
        return self.requantizer.on_sums(*self.sum_range())

    def check(self, given: Sequence[Codes]) -> int:
        checks.integer("axis", self.axis, 0, len(self.shape) - 1)
        for table, codes in zip(self.tables, given, strict=True):
            check_tensor("a table", table, (codes.levels,), -MAX_LEVEL, MAX_LEVEL)
        return self.requantizer.check(self.shape[self.axis])

    def run(self, *codes: Tensor) -> Tensor:
        values = (look_up(t.int(), c) for t, c in zip(self.tables, codes, strict=True))
        sums = self.sums(*values).reshape(len(codes[0]), *self.shape)
        return self.requantizer.codes(sums, self.axis)


@dataclasses.dataclass(eq=False)
class Sum(Accumulator):
    """The tables bring the inputs to one step. The inputs broadcast.

    Attributes:
        factors: none, or for each input what each of its channels is multiplied by.
    """

    factors: tuple[Tensor, ...] = ()

    def check(self, given: Sequence[Codes]) -> int:
        levels = super().check(given)
        _check_broadcast(given, self.shape)
        require(len(self.factors) in (0, len(given)), "its factors do not fit its inputs")
        for factors in self.factors:
            check_tensor("factors", factors, (self.shape[self.axis],), -(2**15), 2**15 - 1)
        return levels

    def sums(self, *values: Tensor) -> Tensor:
        if self.factors:
            pairs = zip(values, self.factors, strict=True)
            values = tuple(x * along(f.to(x), self.axis, self.shape) for x, f in pairs)
        return sum(values[1:], values[0])

    def sum_range(self) -> tuple[Tensor, Tensor]:
        ends = torch.stack(list(map(ends_of, self.tables)))[..., None]
        ends = ends * torch.stack(self.factors)[:, None] if self.factors else ends
        return ends.amin(1).sum(0), ends.amax(1).sum(0)


class Multiply(Accumulator):
    """The product of two tensors, which broadcast."""

    def check(self, given: Sequence[Codes]) -> int:
        require(len(given) == 2, "it takes two inputs")
        _check_broadcast(given, self.shape)
        return super().check(given)

    def sums(self, *values: Tensor) -> Tensor:
        return values[0] * values[1]

    def sum_range(self) -> tuple[Tensor, Tensor]:
        products = torch.outer(*map(ends_of, self.tables))
        return products.min(), products.max()


def _check_broadcast(given: Sequence[Codes], shape: Shape) -> None:
    require(all(len(codes.shape) == len(shape) for codes in given), "its inputs differ in rank")
    for size, *own in zip(shape, *(codes.shape for codes in given), strict=True):
        require(size in own and set(own) <= {1, size}, "its inputs differ in shape")


@dataclasses.dataclass(eq=False)
class Softmax(Accumulator):
    """Along `axis`. A sum is the probability times `SOFTMAX_ONE`, rounded down.

    Attributes:
        powers: what a value counts that lies 0, 1, 2 and so on below the greatest of its row. The
            last also serves for all that lie lower.
    """

    powers: Tensor

    def check(self, given: Sequence[Codes]) -> int:
        levels = super().check(given)
        require([codes.shape for codes in given] == [self.shape], "it takes one input of its shape")
        check_tensor("powers", self.powers, (self.powers.numel(),), 0, SOFTMAX_ONE)
        require(int(self.powers[0]) > 0, "its first power is zero")
        require(self.shape[self.axis] < 2**16, "it runs over 65,536 values or more")
        require(len(self.requantizer.bias) == 1, "it has no channels")
        return levels

    def sums(self, *values: Tensor) -> Tensor:
        below = values[0].amax(self.axis + 1, keepdim=True) - values[0]
        powers = look_up(self.powers, below.clamp(max=len(self.powers) - 1))
        return powers * SOFTMAX_ONE // powers.sum(self.axis + 1, keepdim=True)

    def sum_range(self) -> tuple[Tensor, Tensor]:
        return self.powers.new_tensor(0), self.powers.new_tensor(SOFTMAX_ONE)


@dataclasses.dataclass(eq=False)
class AveragePool(Accumulator):
    """Over the last two dimensions. The requantizer does the division.

    Attributes:
        spans: for each of the two, and each output along it: the first input, the end, and a
            factor. The factors are all 1 unless windows differ in their divisors.
    """

    spans: tuple[Tensor, ...]

    def check(self, given: Sequence[Codes]) -> int:
        require(len(given) == 1 and len(self.spans) == 2, "it takes one input, in two dimensions")
        planes, *lengths = as_planes(given[0].shape, min(2, len(given[0].shape)))
        for spans, length in zip(self.spans, lengths, strict=True):
            check_tensor("spans", spans, (len(spans), 3), 0, max(length, 2**12))
            require(bool(((spans[:, 0] < spans[:, 1]) & (spans[:, 1] <= length)).all()), "bad span")
            require(int(spans[:, 2].max()) <= 2**12, "its factors are too large")
        require(math.prod(self.shape) == planes * math.prod(map(len, self.spans)), "shapes differ")
        return super().check(given)

    def sums(self, *values: Tensor) -> Tensor:
        return pooled(values[0], self.spans)

    def sum_range(self) -> tuple[Tensor, Tensor]:
        totals = ((s[:, 1] - s[:, 0]) * s[:, 2].clamp(min=1) for s in self.spans)
        count = math.prod(int(total.max()) for total in totals)
        require(count < 2**40, "its windows are too large")
        low, high = ends_of(self.tables[0]) * count
        return low, high


def span_matrix(spans: Tensor, length: int) -> Tensor:
    """(outputs, inputs): the factor of each input in each output."""
    places, (first, end, factor) = torch.arange(length, device=spans.device), spans.T[..., None]
    return ((places >= first) & (places < end)) * factor


def pooled(x: Tensor, spans: Sequence[Tensor]) -> Tensor:
    x = x.reshape(len(x), *as_planes(tuple(x.shape[1:]), min(2, x.dim() - 1)))
    matrices = map(span_matrix, spans, x.shape[2:])
    down, across = (sent(matrix.to(x.dtype), x.device) for matrix in matrices)
    return down @ (x @ across.T)


def ends_of(table: Tensor) -> Tensor:
    """With zero, which is what padding and a term that is yet to come add."""
    return torch.stack([table.min().clamp(max=0), table.max().clamp(min=0)])
