"""Makes the stages that rearrange, select and pad."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers.integer import operators, stages
from nuq_observers.integer.tracing import nodes
from nuq_observers.integer.tracing.builder import Builder, Op, Padding, Value
from nuq_observers.integer.tracing.nodes import BATCH, UnsupportedError

DROPOUTS = {"dropout": nn.Dropout, "feature_dropout": nn.Dropout2d}
SELECTIONS = {
    *nodes.VIEWS,
    *("index", "index_select", "flip", "roll", "repeat", "repeat_interleave", "channel_shuffle"),
    *(f"{way}{dims}d" for way in ("upsample_nearest", "_upsample_nearest_exact") for dims in "123"),
}


def reshape(build: Builder, op: Op) -> Value:
    drops = op.kind in DROPOUTS and nodes.owner_of(op.node)[0] not in build.resting
    dropout = DROPOUTS[op.kind](op.given["p"]) if drops else None
    return build.add(stages.Move(operators.Reshape(*build.place(op.node, op.x)), dropout))


def permute(build: Builder, op: Op) -> Value:
    order = list(range(len(build.shapes[op.x.tensor]) + 1))
    if op.kind == "transpose":
        first, second = op.given["dim0"], op.given["dim1"]
        order[first], order[second] = order[second], order[first]
    order = [dim % len(order) for dim in op.given.get("dims", order)]
    if order[0] != 0:
        raise UnsupportedError("it moves the batch")
    return _permuted(build, op, op.x, tuple(dim - 1 for dim in order[1:]))


def _permuted(build: Builder, op: Op, x: Value, order: tuple[int, ...]) -> Value:
    shape = tuple(build.shapes[x.tensor][dim] for dim in order)
    return build.add(stages.Move(operators.Permute(*build.place(op.node, x, shape=shape), order)))


def shuffle(build: Builder, op: Op) -> Value:
    (*_, height, width), factor = build.shapes[op.x.tensor], op.args[1]
    if op.kind == "pixel_shuffle":
        parts, order = (factor, factor, height, width), (0, 3, 1, 4, 2)
    else:
        parts, order = (height // factor, factor, width // factor, factor), (0, 2, 4, 1, 3)
    shape = nodes.shape_of(op.node)
    x = build.reshaped(op.node, op.x, (math.prod(shape) // math.prod(parts), *parts))
    return build.reshaped(op.node, _permuted(build, op, x, order), shape)


def pad(build: Builder, op: Op) -> Value:
    if op.given.get("mode", "constant") != "constant":
        return select(build, op)
    tensor, sizes, fill = build.tensor(op.x), list(op.given["pad"]), op.given["value"] or 0
    sizes += [0] * (2 * len(build.shapes[tensor]) - len(sizes))
    widths = list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]
    # Minus infinity has no code, so each user must be a pool that reads past it.
    are_pools = all(
        "max_pool" in (kind := nodes.kind_of(user)) and not any(sizes[2 + 2 * ("2d" in kind) :])
        for user in op.node.users
    )
    if fill and not (fill == -math.inf and are_pools and min(sizes) >= 0):
        raise UnsupportedError("it pads with a value other than zero")
    result = select(build, op._replace(args=op.args[:2], kwargs={}))
    if min(sizes) >= 0 and any(sizes):
        build.paddings[result.tensor] = Padding(tensor, widths, fill)
    return result


def select(build: Builder, op: Op) -> Any:
    """Runs the operator on the places of its input, to see which each output takes."""
    shape = build.shapes[op.x.tensor]
    # Zero stands for padding.
    places = torch.arange(1, 1 + BATCH * math.prod(shape), dtype=torch.float64, device="cpu")
    args = [item.cpu() if isinstance(item, Tensor) else item for item in op.args[1:]]
    if op.kind == "index":
        args = [[None if item is None else item.cpu() for item in args[0]]]
    elif op.kind == "expand_as":
        args = [places.new_empty(BATCH, *nodes.shape_of(op.node))]
    taken = op.node.target(places.view(BATCH, *shape), *args, **op.kwargs)  # type: ignore[operator]
    if isinstance(taken, Tensor):
        return _selected(build, op, taken.long() - 1)
    return [_selected(build, op, part.long() - 1) for part in taken]


def _selected(build: Builder, op: Op, taken: Tensor) -> Value:
    given, shape = build.shapes[op.x.tensor], nodes.sample_shape(taken)
    places = torch.arange(BATCH * math.prod(given), device="cpu").view(BATCH, *given)
    if op.kind in ("select", "unbind"):
        taken = taken.unsqueeze(op.given["dim"])
    indices = []
    for dim, length in enumerate(given if taken.dim() == places.dim() else ()):
        along = (taken[0] // math.prod(given[dim + 1 :]) % length).where(taken[0] >= 0, -1)
        indices.append(along.movedim(dim, 0).reshape(along.shape[dim], -1).amax(1))
    kept = tuple(taken.shape[1:])
    if not operators.Select("", (), kept, tuple(indices), 0).taken(places, -1).equal(taken):
        raise UnsupportedError("it must keep the batch, and index each dimension on its own")
    if taken.equal(places):
        return build.reshaped(op.node, op.x, shape)
    own = operators.Select(*build.place(op.node, op.x, shape=kept), tuple(indices), 0)
    result = build.add(stages.Move(own))
    if op.kind.startswith("expand"):
        build.expansions[result.tensor] = own.inputs[0]
    return build.reshaped(op.node, result, shape)
