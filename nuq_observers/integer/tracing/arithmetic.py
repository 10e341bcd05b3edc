"""Makes the stages of elementwise operators, BatchNorm, `cat` and softmax."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers.integer import stages
from nuq_observers.integer.stages.calls import ARGUMENT, Call
from nuq_observers.integer.tracing import nodes
from nuq_observers.integer.tracing.builder import Builder, Op, Value, is_value, parameter
from nuq_observers.integer.tracing.nodes import UnsupportedError, dtype_of, name_of

# Elementwise, though torch does not tag all of them so.
_ACTIVATIONS = {
    *("celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"),
    *("log_sigmoid", "mish", "relu6", "selu", "silu", "softplus", "softshrink", "threshold"),
    *("rsub", "square", "where", "prelu"),
}
# These grow no faster than a power of their input, so a sum's one step suits all their values.
_TAME = {
    *_ACTIVATIONS,
    *("abs", "add", "clamp", "clamp_max", "clamp_min", "full_like", "maximum", "minimum", "mul"),
    *("neg", "relu", "sigmoid", "sub", "tanh"),
}
FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None}


def is_elementwise(kind: str) -> bool:
    packet = getattr(torch.ops.aten, kind)
    tags = {tag for name in packet.overloads() for tag in getattr(packet, name).tags}
    # max and min also reduce.
    is_other = kind in ("max", "min") or torch.Tag.nondeterministic_seeded in tags
    return kind in _ACTIVATIONS or (torch.Tag.pointwise in tags and not is_other)


def copy(build: Builder, op: Op) -> Value:
    source, dtype = dtype_of(op.node.args[0]), dtype_of(op.node)
    if source is torch.bool and dtype.is_floating_point:
        return Value(op.x.tensor, Call("type_as", (op.x.call, ARGUMENT), {}), name_of(op.node))
    if source is not dtype:
        raise UnsupportedError("it changes the dtype")
    if build.open_stage(op.node) is not None:
        build.open.add(op.node)
    return op.args[0]


def fill(build: Builder, op: Op) -> Value:
    args = op.x, op.given.get("fill_value", FILLS[op.kind])
    return elementwise(build, op._replace(kind="full_like", args=args, kwargs={}))


def elementwise(build: Builder, op: Op) -> Value:
    node, kind, args, kwargs, _ = op
    if (clamp := _clamp(kind, args)) and (stage := build.open_stage(node)) is not None:
        stage.clamp = clamp
        return args[0]
    if len({value.tensor for value in op.values}) > 1:
        return _of_two(build, op)
    x = op.values[0]
    if build.shapes[x.tensor] != nodes.shape_of(node):
        raise UnsupportedError("a constant broadcasts its input")
    if kind == "prelu" and args[0] is x and getattr(args[1], "numel", int)() > 1:
        x = _operand(build, x)
        place = build.place(node, Value(x.tensor), Value(x.tensor))
        return build.add(stages.PRelu(place, x.call, parameter(args[1])), node)
    if _is_affine(op) and (result := _affine(build, op)) is not None:
        return result

    def plain(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return getattr(item, "call", item)
        if item.numel() != 1:
            raise UnsupportedError("its constant is not the same for all elements")
        number = item.item()
        return number if kind == "prelu" else Call("full_like", (ARGUMENT, number), {})

    args, kwargs = pytree.tree_map(plain, (args, kwargs), is_leaf=is_value)
    call = Call("leaky_relu" if kind == "prelu" else kind, args, kwargs)
    return Value(x.tensor, call, name_of(node))


def _of_two(build: Builder, op: Op) -> Value:
    if op.kind not in ("add", "sub", "mul"):
        raise UnsupportedError("it combines two tensors")
    shape, pair = nodes.shape_of(op.node), [_operand(build, x) for x in op.args[:2]]
    if any(len(build.shapes[x.tensor]) != len(shape) for x in pair):
        raise UnsupportedError("it broadcasts the batch")
    for own, other in ((0, 1), (1, 0)):
        x = pair[own]
        if op.kind == "mul" and id(x.call) in build.tables:  # Its argument need not stay in memory.
            pair[own] = Value(build.tensor(x))
        elif x.tensor in build.expansions and build.shapes[pair[other].tensor] == shape:
            pair[own] = x._replace(tensor=build.expansions[x.tensor])
    first, second = (x.call for x in pair)
    place = build.place(op.node, *(Value(x.tensor) for x in pair))
    if op.kind == "mul":
        return build.add(stages.Multiply(place, [first, second]), op.node)
    factor = op.kwargs.get("alpha", 1) * (-1 if op.kind == "sub" else 1)
    scaled = second if factor == 1 else Call("mul", (second, factor), {})
    return build.add(stages.Sum(place, [first, scaled]), op.node)


def _is_affine(op: Op) -> bool:
    divides = op.kind == "div" and is_value(op.args[0]) and not op.given.get("rounding_mode")
    return len(op.values) == 1 and (divides or op.kind in ("add", "sub", "rsub", "mul"))


def _affine(build: Builder, op: Op) -> Value | None:
    """None for a scalar that no constants precede, as that is part of a function."""
    position, shape = int(not is_value(op.args[0])), nodes.shape_of(op.node)
    x, constant = op.args[position], op.args[1 - position]
    stage = build.open_stage(op.node, position)
    if not isinstance(constant, Tensor) or constant.numel() == 1:
        if stage is None or stage.constants is None:
            return None
        constant = torch.as_tensor(constant, device=stage.constants.device)
    constant = constant.detach().cpu().double()
    constant = constant.view((1,) * (len(shape) + 1 - constant.dim()) + constant.shape)
    for dim in range(constant.dim()):
        one = constant.narrow(dim, 0, 1)
        constant = one if (constant == one).all() else constant
    if len(constant) > 1:
        raise UnsupportedError("its constant differs between the samples of a batch")

    def at(number: int) -> Tensor:
        pair = [constant.new_tensor(number), constant][:: 1 - 2 * position]
        return getattr(torch.ops.aten, op.kind)(*pair, *op.args[2:], **op.kwargs)[0]

    varied = [dim for dim, size in enumerate(constant.shape[1:]) if size > 1]
    varied = varied or [stage.axis if stage else 0]
    first, last = varied[0], varied[-1]
    # Constants that vary along several dimensions have one, as a reshape joins those.
    joined = *shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]
    if stage is None or joined != shape or (stage.has_axis and stage.axis != first):
        x = _operand(build, x)
        flat = build.reshaped(op.node, Value(x.tensor), joined)
        stage = stages.Sum(build.place(op.node, flat, shape=joined), [x.call])
        x = build.add(stage)
    stage.axis, stage.has_axis = first, True
    sizes = [size if first <= dim <= last else 1 for dim, size in enumerate(shape)]
    stage.append(*(row.expand(sizes).flatten() for row in (at(1) - at(0), at(0))))
    if joined == shape:
        build.open.add(op.node)
    return build.reshaped(op.node, x, shape)


def batch_norm(build: Builder, op: Op) -> Value:
    x, given = op.x, op.given
    if given["running_mean"] is None or given["training"]:
        raise UnsupportedError("it has no running statistics")
    stage = build.open_stage(op.node)
    if stage is None or stage.norm is not None or stage.constants is not None or stage.axis != 0:
        x = _operand(build, x)
        stage = stages.Sum(build.place(op.node, Value(x.tensor)), [x.call])
        x = build.add(stage)
    cls: Any = {3: nn.BatchNorm2d, 4: nn.BatchNorm3d}.get(len(stage.shape), nn.BatchNorm1d)
    device, owner = given["running_mean"].device, nodes.owner_of(op.node)[0]
    stage.norm = norm = cls(stage.shape[0], given["eps"], given["momentum"], device=device)
    if isinstance(module := build.modules.get(owner), nn.modules.batchnorm._BatchNorm):
        norm.momentum, norm.num_batches_tracked = module.momentum, module.num_batches_tracked
    stage.norm_rests, stage.has_axis = owner in build.resting, True
    norm.weight, norm.bias = parameter(given["weight"]), parameter(given["bias"])
    norm.running_mean, norm.running_var = given["running_mean"], given["running_var"]
    build.open.add(op.node)
    return x


def cat(build: Builder, op: Op) -> Value:
    parts, shape = op.args[0], nodes.shape_of(op.node)
    axis = op.given["dim"] % (len(shape) + 1) - 1
    if axis < 0 or not all(map(is_value, parts)):
        raise UnsupportedError("it joins along the batch, or joins a constant")
    inputs = [Value(part.tensor) for part in parts]
    if op.kind == "stack":
        inputs = [
            build.reshaped(op.node, x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in inputs
        ]
    lengths, calls = [build.shapes[x.tensor][axis] for x in inputs], [x.call for x in parts]
    stage = stages.Function(build.place(op.node, *inputs), calls, axis, lengths)
    stage.has_axis = len(parts) > 1
    return build.add(stage)


def softmax(build: Builder, op: Op) -> Value:
    if op.kind == "log_softmax":
        raise UnsupportedError("return the logits or their softmax, and take logarithms afterwards")
    if (axis := op.given["dim"] % (len(nodes.shape_of(op.node)) + 1) - 1) < 0:
        raise UnsupportedError("it runs along the batch")
    return build.add(stages.Softmax(build.place(op.node, op.x), axis))


def _operand(build: Builder, value: Value) -> Value:
    """A pole or an exponential gets a table first, or it would set the step of the sum."""
    return value if _is_tame(value.call) else Value(build.tensor(value))


def _is_tame(call: Call) -> bool:
    by_constant = call.name == "div" and not isinstance(call.args[1], Call)
    return (not call.name or call.name in _TAME or by_constant) and all(map(_is_tame, call.inner()))


def _clamp(kind: str, args: Any) -> tuple[float, float] | None:
    if kind == "hardtanh" and len(args) == 3 and args[1] < args[2]:
        return args[1], args[2]
    return {"relu": (0, math.inf), "relu6": (0, 6)}.get(kind)
