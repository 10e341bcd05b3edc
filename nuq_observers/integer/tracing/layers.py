"""Makes the stages of Linear layers, convolutions and pooling. They take in padding before them."""

from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers.integer import operators, stages
from nuq_observers.integer.operators import Shape, Window
from nuq_observers.integer.tracing import nodes
from nuq_observers.integer.tracing.builder import Builder, Op, Padding, Value, parameter
from nuq_observers.integer.tracing.nodes import UnsupportedError


def linear(build: Builder, op: Op) -> Value:
    x, weight = op.x, op.given["weight"]
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    return build.add(_product(build, op, x, layer, []), op.node)


def convolution(build: Builder, op: Op) -> Value:
    x, given, weight = op.x, op.given, op.given["weight"]
    dims, groups, padding = weight.dim() - 2, given["groups"], given["padding"]
    if len(shape := build.shapes[x.tensor]) != dims + 1:
        raise UnsupportedError("its input has no dimension for the batch")
    kernel, ones = tuple(weight.shape[2:]), (1,) * dims
    stride, dilation = (nodes.each(given[key], dims) for key in ("stride", "dilation"))
    reaches = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    if isinstance(padding, str):
        before = [reach // 2 if padding == "same" else 0 for reach in reaches]
    else:
        before = padding = nodes.each(padding, dims)
    if pads := "transpose" in op.kind:
        before = [reach - own for reach, own in zip(reaches, before, strict=True)]
        if min(before) < 0:
            raise UnsupportedError("its padding is wider than its kernel")
        spacing, stride = stride, ones
    else:
        tensor, widths, _ = build.unpadded(x, dims)
        before = [own + more for own, (more, _) in zip(before, widths, strict=True)]
        x, spacing, pads = Value(tensor), ones, any(map(any, widths))
    cls: Any = (nn.Conv1d, nn.Conv2d)[dims - 1]
    sizes = shape[0], nodes.shape_of(op.node)[0], kernel
    layer = cls(*sizes, stride, 0 if pads else padding, dilation, groups, device="meta")
    windows = list(map(Window, kernel, stride, dilation, before, spacing))
    stage = _product(build, op, x, layer, windows)
    stage.pads = pads
    return build.add(stage, op.node)


def _product(build: Builder, op: Op, x: Value, layer: Any, windows: list[Window]) -> stages.Product:
    weight, owner = op.given["weight"], nodes.owner_of(op.node)[0]
    mask = getattr(build.modules.get(owner), "weight_mask", None)  # From torch's pruning.
    mask = mask if isinstance(mask, Tensor) and mask.shape == weight.shape else None
    if "transpose" in op.kind:
        weight = build.flipped.setdefault(id(weight), parameter(_flipped(weight, layer.groups)))
        mask = None if mask is None else _flipped(mask, layer.groups)
    layer.weight, layer.bias = parameter(weight), parameter(op.given["bias"])
    stage = stages.Product(build.place(op.node, x), layer, windows, owner)
    if mask is not None:
        stage.register_buffer("mask", (mask != 0).to(weight.dtype), persistent=False)
    return stage


def _flipped(weight: Tensor, groups: int) -> Tensor:
    """With which a convolution on the spaced input is the transposed one."""
    swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return swapped.flip(*range(2, weight.dim())).contiguous()


def average(build: Builder, op: Op) -> Value:
    shape, name = build.shapes[op.x.tensor], build.unique(nodes.name_of(op.node))
    spans, divisor = nodes.spans_of(op.kind, shape, op.given)
    tensor, widths, _ = build.unpadded(op.x, 2)
    for own, (before, after), length in zip(spans, widths, (1, *shape)[-2:], strict=True):
        first, end = (own[:, :2] - before).clamp(0, inner := length - before - after).T
        kept = first.clamp(max=inner - 1)  # A window on nothing but padding gets the factor zero.
        own[:] = torch.stack([kept, end.maximum(kept + 1), own[:, 2] * (first < end)], 1)
    place = name, (tensor,), nodes.shape_of(op.node)
    return build.add(stages.AveragePool(place, spans, divisor), op.node)


def maximum(build: Builder, op: Op) -> Value:
    windows = nodes.max_windows(op.kind, build.shapes[op.x.tensor], op.given)
    name, own = build.unique(nodes.name_of(op.node)), build.unpadded(op.x, len(windows))
    tensor, shape = build.tensor(op.x), nodes.shape_of(op.node)
    if own.fill < 0 or _zeros_never_win(build, own, windows, shape):
        pairs, tensor = zip(windows, own.widths, strict=True), own.tensor
        windows = tuple(w._replace(padding=w.padding + before) for w, (before, _) in pairs)
    pool = operators.MaxPool(name, (tensor,), shape, windows)
    return build.add(stages.Move(pool))


def _zeros_never_win(
    build: Builder, padding: Padding, windows: tuple[Window, ...], shape: Shape
) -> bool:
    """Whether every window holds a value of what was padded, and none of those is negative."""
    stage, dims = build.stage_of(padding.tensor), len(windows)
    sizes = build.shapes[padding.tensor][-dims:], shape[-dims:]
    meets = all(
        w.dilation == 1 and (count - 1) * w.stride - length < w.padding + before < w.size
        for w, (before, _), length, count in zip(windows, padding.widths, *sizes, strict=True)
    )
    return meets and isinstance(stage, stages.Accumulating) and stage.clamp[0] >= 0
