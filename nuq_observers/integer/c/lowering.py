"""Turns each operator into calls of kernels, and gives each tensor its layout.

A kernel sees a tensor as (channels, rows, columns), with any strides. So reshapes, permutations
and slices are free, and a tensor is copied only where no strides give the shape that is needed.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers.integer import operators
from nuq_observers.integer.c import members
from nuq_observers.integer.c.steps import RUN, TILE, Array, InBits, Scratch, Step, View
from nuq_observers.integer.operators import Graph, Shape, Window
from nuq_observers.integer.operators.accumulators import SOFTMAX_ONE
from nuq_observers.integer.operators.base import end_names
from nuq_observers.integer.operators.windows import as_pair, as_planes

_CHANNELS_LAST = 1, 2, 0
_MAX_PLANE = 2**15 - 1  # A depthwise kernel's offsets are values.
_SMALL_PLANE = 1024
_PAIRS = 2 * 256  # The values in a table of the two weights in each byte.


def steps_of(graph: Graph) -> list[Step]:
    lowering = _Lowering()
    names = end_names("input", len(graph.inputs))
    views = [_row_major(*codes, name) for codes, name in zip(graph.tensors, names, strict=False)]
    for number, op in graph.numbered():
        lowering.number, lowering.levels = number, graph.tensors[number].levels
        result = _METHODS[type(op)](lowering, op, *(views[index] for index in op.inputs))
        views.append(lowering.reshaped(result, op.shape))
    names = end_names("output", len(graph.outputs))
    for (number, _), name in zip(graph.outputs, names, strict=True):
        lowering.copy(views[number], _row_major(*graph.tensors[number], name))
    return lowering.steps


def _row_major(shape: Sequence[int], levels: int, name: str = "") -> View:
    return View.new(shape, levels, range(len(shape)), name)


class _Lowering:
    """`number` and `levels` are those of the result of the operator at hand."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.number = self.levels = 0

    def call(self, *fields: Any, **options: Any) -> View:
        self.steps.append(step := Step(self.number, *fields, **options))
        return step.output

    def reshaped(self, x: View, shape: Sequence[int]) -> View:
        try:
            return x.seen_as(x.layout.view(*shape))
        except RuntimeError:
            return self.reshaped(self.copy(x, _row_major(x.layout.shape, x.buffer.levels)), shape)

    def copy(self, x: View, out: View, indices: Sequence[Any] = (), fill: int = 0) -> View:
        sizes, strides = out.layout.shape, x.layout.stride()
        each = zip(sizes, strides, out.layout.stride(), indices or [None] * len(sizes), strict=True)
        dimensions = [
            (size, InBits(x.buffer, stride), InBits(out.buffer, out_stride), own)
            for size, stride, out_stride, own in sorted(each, key=lambda dim: -dim[0])
        ]
        first, lines = (
            InBits(x.buffer, int(x.layout.storage_offset())),
            math.prod(sizes) // max(sizes),
        )
        struct = InBits(x.buffer), first, InBits(out.buffer), Array("nuq_dimension", dimensions)
        return self.call("copy", "nuq_selection", (*struct, len(sizes), lines, fill), [x], out)

    def by_channel(self, x: View, axis: int, shape: Shape) -> View:
        """With `axis` as the channels, after broadcasting. The columns are the longer side."""
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        x = self.reshaped(x.seen_as(x.layout.expand(shape)), (before, shape[axis], after))
        return x.seen_as(x.layout.permute((1, 0, 2) if after >= before else (1, 2, 0)))

    def result(self, op: Any) -> View:
        """Channels last, where the channels are the first dimension."""
        rank = len(op.shape)
        return View.new(op.shape, self.levels, range(rank) if op.axis else [*range(1, rank), 0])

    # Operators

    def reshape(self, op: operators.Reshape, x: View) -> View:
        return x

    def permute(self, op: operators.Permute, x: View) -> View:
        return x.seen_as(x.layout.permute(op.order))

    def select(self, op: operators.Select, x: View) -> View:
        slices = list(map(_as_slice, op.indices))
        x = x.seen_as(x.layout[tuple(own or slice(None) for own in slices)])
        if all(slices):
            return x
        pairs = zip(slices, op.indices, strict=True)
        indices = [None if own else Array("int32_t", places) for own, places in pairs]
        out = View.new(op.shape, self.levels, [*range(1, len(op.shape)), 0])
        return self.copy(x, out, indices, op.fill)

    def lookup(self, op: operators.Lookup, *inputs: View) -> View:
        result, first = self.result(op), 0
        whole = self.by_channel(result, op.axis, op.shape)
        for table, given in zip(op.tables, inputs, strict=True):
            x = self.by_channel(given, op.axis, tuple(given.layout.shape))
            out = whole.seen_as(whole.layout[first : (first := first + len(x.layout))])
            step = table.shape[1] if table.dim() == 2 else 0
            struct = tuple(x.layout.shape), x, out, Array("uint8_t", table), step
            self.call("lookup", "nuq_mapping", struct, [x], out, len(inputs) == 1)
        return result

    def combine(self, op: Any, *inputs: View) -> View:
        result = self.result(op)
        *given, out = (self.by_channel(x, op.axis, op.shape) for x in (*inputs, result))
        multiplies = isinstance(op, operators.Multiply)
        struct = (
            tuple(out.layout.shape),
            Array("nuq_input", list(map(members.of_input, given, op.tables))),
            members.of_output(out, op),
            None if multiplies or not op.factors else Array("int16_t", torch.stack(op.factors)),
            *(len(inputs), int(multiplies)),
        )
        self.call("combine", "nuq_combination", struct, given, out, True)
        return result

    def softmax(self, op: operators.Softmax, x: View) -> View:
        result = self.result(op)
        x, out = (self.by_channel(own, op.axis, op.shape) for own in (x, result))
        powers = Array("uint16_t", op.powers), len(op.powers) - 1, SOFTMAX_ONE
        struct = tuple(x.layout.shape), *_ends(op, x, out), *powers
        self.call("softmax", "nuq_exponentials", struct, [x], out)
        return result

    def average_pool(self, op: operators.AveragePool, x: View) -> View:
        x = self.reshaped(x, as_planes(tuple(x.layout.shape), min(2, x.layout.dim())))
        out = View.new(shape := (len(x.layout), *map(len, op.spans)), self.levels, _CHANNELS_LAST)
        spans = (Array("int32_t", own) for own in op.spans)
        channels = math.prod(op.shape[op.axis + 1 :]), op.shape[op.axis]
        struct = shape, *_ends(op, x, out), *spans, *channels
        return self.call("average_pool", "nuq_average", struct, [x], out)

    def max_pool(self, op: operators.MaxPool, x: View) -> View:
        x = self.reshaped(x, as_planes(tuple(x.layout.shape), len(op.windows)))
        out = View.new(as_planes(op.shape, len(op.windows)), self.levels, _CHANNELS_LAST)
        struct = x, out, *_windows(x, out, as_pair(op.windows)), len(x.layout)
        return self.call("max_pool", "nuq_maximum", struct, [x], out)

    def product(self, op: operators.Product, x: View) -> View:
        result, windows, shape = self.result(op), as_pair(op.windows), tuple(x.layout.shape)
        is_plain = all(w == Window(dilation=w.dilation) for w in windows) and op.groups == 1
        if is_pointwise := is_plain and (not op.windows or shape[1:] == op.shape[1:]):
            x, out = (self.by_channel(v, op.axis, tuple(v.layout.shape)) for v in (x, result))
        else:
            x = self.reshaped(x, as_planes(shape, len(op.windows)))
            out = self.reshaped(result, as_planes(op.shape, len(op.windows)))
        kernel, scratch, can_overwrite = _kernel_for(op, x, out, is_pointwise)
        geometry, places = _windows(x, out, windows), math.prod(out.layout.shape[1:])
        # A kernel takes the output's rows as one run, whose stride a width of 1 would not tell.
        run = self.reshaped(out, (op.channels, 1, places))
        taps = windows[0].size * windows[1].size
        sizes = op.groups, op.columns // taps, op.channels // op.groups, TILE
        struct = *_ends(op, x, run), *members.of_weights(op, taps), *geometry, *sizes
        self.call(kernel, "nuq_product", struct, [x], out, can_overwrite, scratch)
        return result


_METHODS: dict[type, Callable[..., View]] = {
    operators.Reshape: _Lowering.reshape,
    operators.Permute: _Lowering.permute,
    operators.Select: _Lowering.select,
    operators.Lookup: _Lowering.lookup,
    operators.Sum: _Lowering.combine,
    operators.Multiply: _Lowering.combine,
    operators.Softmax: _Lowering.softmax,
    operators.AveragePool: _Lowering.average_pool,
    operators.MaxPool: _Lowering.max_pool,
    operators.Product: _Lowering.product,
}


def _ends(op: operators.Accumulator, x: View, out: View) -> tuple[Any, Any]:
    return members.of_input(x, op.tables[0]), members.of_output(out, op)


def _windows(x: View, out: View, windows: Sequence[Window]) -> list[Array]:
    each = zip(x.layout.shape[1:], out.layout.shape[1:], windows, strict=True)
    return [Array("nuq_window", [(length, count, *window)]) for length, count, window in each]


def _kernel_for(
    op: operators.Product, x: View, out: View, is_pointwise: bool
) -> tuple[str, Scratch, bool]:
    """With what it needs, and whether its output can replace its input."""
    pitch, places = -(-op.columns // 4) * 4, math.prod(out.layout.shape[1:])
    tiles = Scratch(2 * pitch, pitch, range(min(places, 3), min(places + 2, RUN) + 1, 3))
    if is_pointwise:
        fits = (places, op.weight_bits, op.columns) == (1, 4, pitch)
        if fits and op.channels * op.columns >= 2 * _PAIRS:
            return "vector", Scratch(_PAIRS, pitch, range(1, 2)), True
        return "pointwise", tiles, True
    if (planes := _depthwise_scratch(op, x, out)) is not None:
        return "depthwise", planes, planes.tiles[0] == out.layout.shape[1]
    return "convolution", tiles, False


def _depthwise_scratch(op: operators.Product, x: View, out: View) -> Scratch | None:
    """None if the depthwise kernel does not apply. A tile is a number of the output's rows."""
    (down, across), (_, rows, columns) = as_pair(op.windows), out.layout.shape
    pitch, is_spaced = across.span(columns), max(down.spacing, across.spacing) > 1
    if op.groups == 1 or op.groups != len(x.layout) or is_spaced or across.padding >= pitch:
        return None
    if (most := min((_MAX_PLANE // pitch - down.span(1)) // down.stride + 1, rows)) < 1:
        return None
    # A whole plane lets the output replace the input, which pays if the plane is the smaller.
    is_cheap = down.span(rows) * pitch <= max(out.buffer.size // 4, _SMALL_PLANE)
    least = most if most == rows and is_cheap and x.has_the_places_of(out) else 1
    return Scratch(
        2 * op.columns + down.span(0) * pitch, down.stride * pitch, range(least, most + 1)
    )


def _as_slice(indices: Tensor) -> slice | None:
    first, steps = int(indices[0]), set(indices.diff().tolist()) or {1}
    is_even = first >= 0 and len(steps) == 1 and min(steps) > 0
    return slice(first, int(indices[-1]) + 1, min(steps)) if is_even else None
