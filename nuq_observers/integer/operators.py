"""The operators of an integer model. Each takes codes and gives codes, with no floating point.

A `shape` is that of one sample's output. `check` must pass before anything else is called: it also
proves that what a file holds cannot make an exporter's code read or write out of bounds.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers.formats import code_bits
from nuq_observers.integer.tables import Table

Shape = tuple[int, ...]
MAX_ELEMENTS = 2**28  # Of one sample's tensor or of one weight, so that C's int can index them.


class Codes(NamedTuple):
    """A tensor between operators: its shape, and how many different codes it has."""

    shape: Shape
    levels: int


@dataclasses.dataclass(eq=False)
class Operator:
    """`inputs` are numbers of tensors: 0 is the model's input, and operator n gives n + 1."""

    name: str
    inputs: tuple[int, ...]
    shape: Shape

    def check(self, given: Sequence[Codes]) -> int:
        """Returns the output's number of levels."""
        require(len(given) == 1, "it takes one input")
        return given[0].levels

    def run(self, *codes: Tensor) -> Tensor:
        raise NotImplementedError


class Graph(NamedTuple):
    """A checked model. `tables` are those of its input and its output."""

    tensors: Sequence[Codes]
    operators: Sequence[Operator]
    tables: Sequence[Table]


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


class Window(NamedTuple):
    """How a kernel moves along one dimension. `padding` is what comes before the input."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    def padding_after(self, length: int, outputs: int) -> int:
        span = (outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1
        return max(span - self.padding - length, 0)


def as_planes(shape: Shape, dims: int) -> tuple[int, int, int]:
    """(channels, height, width), where the last `dims` dimensions are those of space."""
    *_, height, width = (1, 1, *shape[len(shape) - dims :])
    return math.prod(shape[: len(shape) - dims]), height, width


def as_pair(windows: Sequence[Window]) -> tuple[Window, Window]:
    *_, down, across = Window(), Window(), *windows
    return down, across


def patches(x: Tensor, windows: Sequence[Window], shape: Shape, fill: int) -> Tensor:
    """A view of (batch, channels, output height and width, kernel height and width)."""
    x = x.reshape(len(x), *as_planes(tuple(x.shape[1:]), len(windows)))
    _, *outputs = as_planes(shape, len(windows))
    for dim, window, count in zip((2, 3), as_pair(windows), outputs, strict=True):
        ends = window.padding, window.padding_after(x.shape[dim], count)
        x = F.pad(x, (0, 0) * (x.dim() - 1 - dim) + ends, value=fill)
        span = (window.size - 1) * window.dilation + 1
        x = x.unfold(dim, span, window.stride).narrow(dim, 0, count)[..., :: window.dilation]
    return x


def _check_windows(windows: Sequence[Window], given: Shape, shape: Shape) -> None:
    require(1 <= len(windows) <= min(2, len(shape)) and len(given) == len(shape), "ranks differ")
    for window, length, count in zip(windows[::-1], given[::-1], shape[::-1], strict=False):
        for name, value in window._asdict().items():
            checks.integer(name, value, int(name != "padding"), 2**14)
        require(window.padding_after(length, count) <= 2**14, "its output is too large")


@dataclasses.dataclass(eq=False)
class MaxPool(Operator):
    """Levels are sorted, so the greatest code is that of the greatest value."""

    windows: tuple[Window, ...]

    def check(self, given: Sequence[Codes]) -> int:
        _check_windows(self.windows, given[0].shape, self.shape)
        dims = len(self.windows)
        require(given[0].shape[:-dims] == self.shape[:-dims], "its channels differ")
        return super().check(given)

    def run(self, *codes: Tensor) -> Tensor:
        windows = patches(codes[0], self.windows, self.shape, 0)
        return windows.amax((-2, -1)).reshape(len(windows), *self.shape)


@dataclasses.dataclass(eq=False)
class Lookup(Operator):
    """Maps each input's codes through a table, and joins the results along `axis`."""

    tables: tuple[Tensor, ...]
    axis: int
    levels: int

    def check(self, given: Sequence[Codes]) -> int:
        checks.integer("axis", self.axis, 0, len(self.shape) - 1)
        checks.integer("levels", self.levels, 2, 256)
        for table, codes in zip(self.tables, given, strict=True):
            check_tensor("a table", table, (codes.levels,), 0, self.levels - 1)
            own = list(self.shape)
            own[self.axis] = codes.shape[self.axis]
            require(tuple(own) == codes.shape, "its inputs differ in shape")
        require(sum(c.shape[self.axis] for c in given) == self.shape[self.axis], "shapes differ")
        return self.levels

    def run(self, *codes: Tensor) -> Tensor:
        parts = (look_up(t, c).byte() for t, c in zip(self.tables, codes, strict=True))
        return torch.cat(list(parts), self.axis + 1)


@dataclasses.dataclass(eq=False)
class Accumulator(Operator):
    """Adds up integers. The code is the number of thresholds that ``sign * sum + bias`` reaches.

    Attributes:
        tables: the integer that each code stands for, for each input.
        axis: that of the channels. The next three have a row for each, or one for all.
    """

    tables: tuple[Tensor, ...]
    axis: int
    signs: Tensor
    bias: Tensor
    thresholds: Tensor

    def sums(self, *values: Tensor) -> Tensor:
        raise NotImplementedError

    def sum_range(self) -> tuple[Tensor, Tensor]:
        """Bounds for each channel's sum, which hold on any input and for every partial sum."""
        raise NotImplementedError

    def range(self) -> tuple[Tensor, Tensor]:
        """The bounds of what meets the thresholds."""
        ends = torch.stack(self.sum_range()).view(2, -1) * self.signs + self.bias
        return ends.amin(0), ends.amax(0)

    def bits(self) -> int:
        """The width of a signed register that holds every sum, bias and threshold."""
        low, high = self.range()
        parts = *self.sum_range(), low, high + 1, self.bias, self.thresholds, *self.tables
        return 1 + max(int(part.abs().max()).bit_length() for part in parts)

    def check(self, given: Sequence[Codes]) -> int:
        checks.integer("axis", self.axis, 0, len(self.shape) - 1)
        require(self.thresholds.dim() == 2, "its thresholds are no matrix")
        channels, count = self.thresholds.shape
        require(channels in (1, self.shape[self.axis]) and 1 <= count < 256, "thresholds misfit")
        for table, codes in zip(self.tables, given, strict=True):
            check_tensor("a table", table, (codes.levels,), -(2**16), 2**16)
        check_tensor("signs", self.signs, (channels,), -1, 1)
        check_tensor("bias", self.bias, (channels,), -(2**60), 2**60)
        check_tensor("thresholds", self.thresholds, (channels, count), -(2**60), 2**60)
        require(bool((self.thresholds.diff() >= 0).all()), "its thresholds are not sorted")
        return count + 1

    def run(self, *codes: Tensor) -> Tensor:
        values = (look_up(t, c).int() for t, c in zip(self.tables, codes, strict=True))
        sums = self.sums(*values).reshape(len(codes[0]), *self.shape).movedim(self.axis + 1, 0)
        rows = sums.reshape(len(self.signs), -1) * self.signs.int()[:, None]
        rows = (rows + self.bias.int()[:, None]).contiguous()
        reached = torch.searchsorted(self.thresholds.int(), rows, right=True, out_int32=True)
        return reached.byte().view(sums.shape).movedim(0, self.axis + 1)


class Sum(Accumulator):
    """The tables bring the inputs to one step."""

    def check(self, given: Sequence[Codes]) -> int:
        require(all(codes.shape == self.shape for codes in given), "its inputs differ in shape")
        return super().check(given)

    def sums(self, *values: Tensor) -> Tensor:
        return sum(values[1:], values[0])

    def sum_range(self) -> tuple[Tensor, Tensor]:
        low, high = torch.stack([_ends(table) for table in self.tables]).sum(0)
        return low, high


@dataclasses.dataclass(eq=False)
class AveragePool(Accumulator):
    """Over the last two dimensions. The thresholds do the division.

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
        low, high = _ends(self.tables[0]) * count
        return low, high


def span_matrix(spans: Tensor, length: int) -> Tensor:
    """(outputs, inputs): the factor of each input in each output."""
    places, (first, end, factor) = torch.arange(length, device=spans.device), spans.T[..., None]
    return ((places >= first) & (places < end)) * factor


def pooled(x: Tensor, spans: Sequence[Tensor]) -> Tensor:
    x = x.reshape(len(x), *as_planes(tuple(x.shape[1:]), min(2, x.dim() - 1)))
    down, across = (span_matrix(s, n).to(x) for s, n in zip(spans, x.shape[2:], strict=True))
    return down @ (x @ across.T)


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
            _check_windows(self.windows, shape, self.shape)
            kernel = math.prod(window.size for window in self.windows)
            fits = (self.axis, len(shape)) == (0, len(self.windows) + 1)
            fits &= shape[0] * kernel == self.columns * self.groups
            fits &= shape[0] % self.groups == self.channels % self.groups == 0
        else:
            fits = (self.axis, self.groups) == (len(shape) - 1, 1)
            fits &= shape == (*self.shape[:-1], self.columns)
        require(fits and len(self.signs) == self.channels, "its weight does not fit its input")
        table = self.weight_table
        check_tensor("the weight's table", table, (table.numel(),), -(2**16), 2**16)
        checks.integer("the number of levels", len(table), 2, 256)
        ops.check_packed(self.weights, self.weight_bits, self.channels * self.columns)
        require(int(self.weight_codes().max()) < len(table), "a weight's code has no level")
        return levels

    def sums(self, *values: Tensor) -> Tensor:
        x, matrix = values[0], self.matrix().int()
        if not self.windows:
            return x @ matrix.T
        # (batch, groups, places, columns)
        rows = patches(x, self.windows, self.shape, 0).unflatten(1, (self.groups, -1))
        rows = rows.permute(0, 1, 3, 4, 2, 5, 6).flatten(4).flatten(2, 3)
        return (rows @ matrix.unflatten(0, (self.groups, -1)).mT).mT

    def sum_range(self) -> tuple[Tensor, Tensor]:
        matrix, (low, high) = self.matrix(), _ends(self.tables[0])
        plus, minus = matrix.clamp(min=0).sum(1), matrix.clamp(max=0).sum(1)
        return plus * low + minus * high, plus * high + minus * low

    def bits(self) -> int:
        return max(super().bits(), 1 + int(self.weight_table.abs().max()).bit_length())


OPERATORS = {c.__name__: c for c in (Reshape, Permute, MaxPool, Lookup, Sum, AveragePool, Product)}


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.to(codes.device)[codes.long()]


def narrowed(tensor: Tensor) -> Tensor:
    """In the narrowest type that holds its values."""
    low, high = int(tensor.min()), int(tensor.max())
    types = torch.uint8, torch.int8, torch.int16, torch.int32
    holding = (t for t in types if torch.iinfo(t).min <= low <= high <= torch.iinfo(t).max)
    return tensor.to(next(holding))


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check_tensor(name: str, tensor: Any, shape: Shape, low: int, high: int) -> None:
    fits = isinstance(tensor, Tensor) and (tensor.dtype, tensor.shape) == (torch.int64, shape)
    require(fits and tensor.numel() > 0, f"{name} must be integers of the shape {shape}")
    require(low <= tensor.min() and tensor.max() <= high, f"{name} must lie in [{low}, {high}]")


def _ends(table: Tensor) -> Tensor:
    """With zero, which is what padding and a term that is yet to come add."""
    return torch.stack([table.min().clamp(max=0), table.max().clamp(min=0)])
