"""Each integer operator, in terms of what a `Builder` offers. Tensors between them are codes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers.integer import operators as ops
from nuq_observers.integer.operators import Shape, Window
from nuq_observers.integer.operators.accumulators import span_matrix
from nuq_observers.integer.operators.windows import as_pair, as_planes
from nuq_observers.integer.qonnx_export.builder import Builder, Value, slid


def sources(graph: ops.Graph, op: ops.Operator) -> Sequence[int]:
    """Its inputs. A Linear reads what was flattened for it, and its weight takes on that order."""
    made, inputs = dict(graph.numbered()), op.inputs
    if isinstance(op, ops.Product) and len(op.shape) == 1:
        while isinstance(made.get(inputs[0]), ops.Reshape):
            inputs = made[inputs[0]].inputs
    return inputs


def lowered(b: Builder, op: Any, inputs: list[Value]) -> Value:
    x = inputs[0]
    if isinstance(op, ops.Reshape):
        return _reshape(b, x, op.shape)
    if isinstance(op, ops.Permute):
        return x._replace(order=tuple(map(op.order.index, x.order)))
    if isinstance(op, ops.Select):
        fill = op.fill if any(indices.min() < 0 for indices in op.indices) else 0
        matrices = list(map(_taking, op.indices, _shape(x)))
        return b.affine(_mix(b, b.affine(x, 1, -fill), matrices), 1, fill)
    if isinstance(op, ops.MaxPool):
        return _max_pool(b, op, x)
    if isinstance(op, ops.Lookup):
        has_channels = len(inputs) > 1 or op.tables[0].dim() > 1
        x, *others = _looked_up(b, inputs, op.tables, op.axis if has_channels else None)
        for y in others:  # hls4ml joins only two at a time.
            shape = *x.shape[:-1], x.shape[-1] + y.shape[-1]
            out = x._replace(shape=shape, low=0, high=op.levels - 1)
            x = b.compute("Concat", [x, y], out, axis=len(shape))
        return x
    signs, offset = torch.ones(1).long(), torch.zeros(1).long()
    has_channels = len(op.requantizer.bias) > 1 or bool(getattr(op, "factors", ()))
    axis = op.axis if has_channels or isinstance(op, ops.Softmax) else None
    if isinstance(op, ops.Product):
        signs = op.thresholds()[0]  # In the weight, they cost nothing.
        x = _product(b, op, x, op.matrix() * signs[:, None])
    elif isinstance(op, ops.AveragePool):
        (x,), shape = _looked_up(b, inputs, op.tables, None), _shape(x)
        x = x if len(shape) > 1 else _reshape(b, x, shape := (1, *shape))
        x = _mix(b, x, list(map(span_matrix, op.spans, shape[-2:])))
        if has_channels and op.shape != x.shape[-1:]:
            x = _reshape(b, x, op.shape)
            x = b.arranged(x, _order(x, axis))
    elif isinstance(op, ops.Softmax):
        x = b.softmax(op, *_looked_up(b, inputs, op.tables, axis))
    elif isinstance(op, ops.Multiply):
        x = b.join("Mul", *_looked_up(b, inputs, op.tables, axis))
    else:
        factors = op.factors or [signs] * len(inputs)
        offset = sum((t[0] * f for t, f in zip(op.tables, factors, strict=True)), offset)
        terms = _looked_up(b, inputs, [table - table[0] for table in op.tables], axis)
        terms = [_scaled(b, *pair) for pair in zip(terms, factors, strict=True)]
        x = functools.reduce(functools.partial(b.join, "Add"), terms)
    return _reshape(b, b.requantize(op, x, signs, offset), op.shape)


def _scaled(b: Builder, x: Value, factors: Tensor) -> Value:
    """The factors may have more channels than `x`."""
    return b.affine(x, factors) if len(factors) <= x.shape[-1] else b.linear(x, factors[:, None])


def _product(b: Builder, op: ops.Product, x: Value, matrix: Tensor) -> Value:
    if len(op.shape) == 1:
        matrix = matrix.view(-1, *_shape(x)).permute(0, *(axis + 1 for axis in x.order)).flatten(1)
        x = b.reshaped(x, (op.columns,)) if x.order == (0, 1, 2) else x
        # FINN drops a flattening only if the MatMul comes directly after it.
        return b.linear(b.reshaped(b.look_up(x, op.tables[0][None]), (op.columns,)), matrix)
    (x,) = _looked_up(b, [x], op.tables, op.axis)
    if not op.windows:
        return b.linear(x, matrix)
    if not op.groups == op.channels == x.shape[-1]:  # The tools know no other groups.
        matrix = torch.block_diag(*matrix.chunk(op.groups))
    pairs = zip(op.windows, _shape(x)[1:], strict=True)
    spacings = (_taking(torch.arange(n) * w.spacing, w.spaced(n)) for w, n in pairs)
    x = _mix(b, x, [None if taking is None else taking.T for taking in spacings])
    weight = matrix.view(op.channels, -1, *(window.size for window in as_pair(op.windows)))
    windows = [window._replace(spacing=1) for window in op.windows]
    x = _on_planes(b, x, windows, op.shape, lambda x, *geometry: b.convolve(x, weight, *geometry))
    x = _mix(b, x, list(map(_taking, map(torch.arange, op.shape), _shape(x))))
    return b.arranged(x, _order(x, 0))


def _max_pool(b: Builder, op: ops.MaxPool, x: Value) -> Value:
    """Zero is the least code, so it serves as padding."""
    dims, matrices, windows = len(op.windows), [], []
    for w, length, count in zip(op.windows, _shape(x)[-dims:], op.shape[-dims:], strict=True):
        places = torch.arange(max(w.span(count), w.padding + length))
        fits = w.stride == w.size or (w.stride < w.size and b.pools_may_overlap)
        if not fits or w.dilation > 1 or w.span(count + 1) <= len(places):
            # Each window gets a copy of its values.
            places = torch.arange(count)[:, None] * w.stride + torch.arange(w.size) * w.dilation
            w = w._replace(stride=w.size)
        matrices.append(_taking(places.flatten() - w.padding, length))
        windows.append(Window(w.size, w.stride))

    def pool(x: Value, *geometry: Any) -> Value:
        out, options = slid(x, *geometry)
        return b.slide("MaxPool", x, None, out, **options)

    return _on_planes(b, _mix(b, x, matrices), windows, op.shape, pool)


def _mix(b: Builder, x: Value, matrices: Sequence[Tensor | None]) -> Value:
    """Multiplies each of the last dimensions by a matrix of (outputs, inputs)."""
    rank, shape = len(x.shape), _shape(x)
    numbered = enumerate(matrices, rank - len(matrices))
    changing = {
        a: m for a, m in numbered if m is not None and not m.equal(torch.eye(len(m)).long())
    }
    if changing and min(changing) >= (first := max(rank - 2, 1)):
        found = [_window_of(changing[a]) if a in changing else Window() for a in range(first, rank)]
        if len(windows := [window for window in found if window]) == len(found):
            sizes = (window.size for window in as_pair(windows))
            ones = torch.ones(math.prod(shape[:first]), 1, *sizes).long()
            shape = tuple(len(changing[a]) if a in changing else n for a, n in enumerate(shape))
            return _on_planes(b, x, windows, shape, lambda x, *own: b.convolve(x, ones, *own))
    for axis, matrix in changing.items():
        x = b.linear(b.arranged(x, _order(x, axis)), matrix)
    return x


def _window_of(matrix: Tensor) -> Window | None:
    """The window whose sums these are, if any. A depthwise convolution is then far cheaper."""
    (count, length), size = matrix.shape, int(matrix.sum(1).max())
    (whole,) = (matrix.sum(1) == size).nonzero().T
    first, *others = matrix[whole].argmax(1).tolist()
    stride = others[0] - first if others else max(size, 1)
    window = Window(size, stride, padding=int(whole[0]) * stride - first)
    has_more = window.span(count + 1) <= window.padding + length
    if has_more or min(size, stride) < 1 or window.padding < 0:
        return None
    places = torch.arange(length) + window.padding - torch.arange(count)[:, None] * stride
    return window if matrix.equal(((places >= 0) & (places < size)).long()) else None


def _on_planes(
    b: Builder, x: Value, windows: Sequence[Window], shape: Shape, slide: Callable[..., Value]
) -> Value:
    """Calls `slide` on (height, width, channels), with the windows and the padding after them."""
    dims, rank, pair = len(windows), len(shape), as_pair(windows)
    (planes, *lengths), (_, *counts) = as_planes(_shape(x), dims), as_planes(shape, dims)
    order = *range(rank - dims, rank), *range(rank - dims)
    x = b.reshaped(b.arranged(x, order), (*lengths, planes))
    x = slide(x, pair, tuple(map(Window.padding_after, pair, lengths, counts)))
    return b.reshaped(x, (*x.shape[2 - dims : 2], *shape[: rank - dims]), order)


def _reshape(b: Builder, x: Value, shape: Shape) -> Value:
    if shape == _shape(x):
        return x
    long = [axis for axis, size in zip(x.order, x.shape, strict=True) if size > 1]
    return b.reshaped(x if long == sorted(long) else b.arranged(x, sorted(x.order)), shape)


def _looked_up(
    b: Builder, inputs: Sequence[Value], tables: Sequence[Tensor], axis: int | None
) -> list[Value]:
    pairs, order = zip(inputs, tables, strict=True), _order(inputs[0], axis)
    return [b.look_up(b.arranged(x, order), torch.atleast_2d(table)) for x, table in pairs]


def _order(x: Value, axis: int | None) -> Sequence[int]:
    """With `axis` last. If any order will do, an image still gets its channels there."""
    if axis is None and x.order != (0, 1, 2):
        return x.order
    return sorted(range(len(x.order)), key=(axis or 0).__eq__)


def _shape(x: Value) -> Shape:
    """In the integer model's order."""
    return tuple(size for _, size in sorted(zip(x.order, x.shape, strict=True)))


def _taking(places: Tensor, length: int) -> Tensor | None:
    """The matrix that takes these places, with zero for those outside, if one is needed."""
    if places.equal(torch.arange(length)):
        return None
    return (places[:, None] == torch.arange(length)).long()
