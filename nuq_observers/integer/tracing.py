"""Turns a float model into stages, through torch.export."""

import copy
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from nuq_observers.integer import operators, stages
from nuq_observers.integer.operators import Shape, Window
from nuq_observers.integer.stages import ARGUMENT, Call, Stage

_BATCH = 2  # With one sample, a reshape would not show which dimension is the batch.
_RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
_COPIES = {"contiguous", "clone", "detach", "alias", "lift_fresh_copy"}
_DROPOUTS = {"dropout": nn.Dropout, "feature_dropout": nn.Dropout2d}
# Elementwise, though torch does not tag all of them so.
_ACTIVATIONS = {
    *("celu", "elu", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"),
    *("log_sigmoid", "mish", "relu6", "selu", "silu", "softplus", "softshrink", "threshold"),
    *("rsub", "square", "where", "prelu"),
}
_COVERED = (
    "Linear, Conv1d, Conv2d, BatchNorm, sums, cat, pooling, reshapes and elementwise functions of "
    "one tensor"
)


class _Value(NamedTuple):
    """A function of one quantized tensor. It becomes a table only if nothing can absorb it."""

    tensor: int
    call: Call = ARGUMENT
    name: str = ""


def trace(model: nn.Module, example: Tensor) -> list[Stage]:
    """The last stage gives the output. The stages share nothing with `model`."""
    batch = example[:1].repeat_interleave(_BATCH, 0)
    try:
        program = torch.export.export(copy.deepcopy(model).eval(), (batch,), strict=False)
    except Exception as error:
        raise ValueError(
            f"torch.export cannot trace the model on {_BATCH} samples like the example: {error}"
        ) from error
    with torch.no_grad():
        return _Tracer(program, tuple(example.shape[1:])).run()


class _Tracer:
    def __init__(self, program: Any, shape: Shape) -> None:
        self.graph, self.shapes = program.graph, [shape]
        # Not program.module(), which pastes the layers' names into Python source.
        state, specs = {**program.state_dict, **program.constants}, program.graph_signature
        self.constants = {s.arg.name: state[s.target] for s in specs.input_specs if s.target}
        self.stages: list[Stage] = []
        self.values: dict[fx.Node, Any] = {}
        self.tables: dict[int, int] = {}  # The tensor that each call has become.
        # The nodes whose stage can still take in a BatchNorm or a clamp.
        self.open: set[fx.Node] = set()
        self.names = {"input", "output"}

    def run(self) -> list[Stage]:
        for node in self.graph.nodes:
            if node.op == "placeholder":
                self.values[node] = self.constants.get(node.name, _Value(0))
            elif node.op == "get_attr":  # A subgraph, whose operator will be refused.
                self.values[node] = None
            elif node.op == "call_function" and (node.users or _writes(node)):
                self.values[node] = self.visit(node)
            elif node.op == "output":
                outputs = [self.values.get(leaf) for leaf in pytree.tree_leaves(node.args)]
                if len(outputs) != 1 or not isinstance(outputs[0], _Value):
                    raise ValueError("the model must return one tensor, which its input decides")
                return self.needed_for(self.tensor(outputs[0]))
        raise AssertionError("a graph ends with its output")

    def needed_for(self, output: int) -> list[Stage]:
        needed = {0, output}
        for tensor in range(output, 0, -1):
            needed.update(self.stages[tensor - 1].inputs if tensor in needed else ())
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        kept = [self.stages[tensor - 1] for tensor in sorted(needed)[1:]]
        for stage in kept:
            stage.inputs = tuple(numbers[tensor] for tensor in stage.inputs)
        if not kept:
            raise ValueError("the model returns its input, so there is nothing to quantize")
        return kept

    def visit(self, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if not any(isinstance(self.values[source], _Value) for source in node.all_input_nodes):
            return node.target(*args, **kwargs)  # type: ignore[operator]
        if node.target is operator.getitem:  # Of pooling that also gives indices.
            if args[1] != 0:
                raise _refusal(node.all_input_nodes[0], "its indices are used")
            return args[0]
        schema = getattr(node.target, "_schema", None)
        if schema is None or not schema.name.startswith("aten::"):
            raise _refusal(node)
        given = {a.name: a.default_value for a in schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        try:
            return self.operator(node, _kind(node), given, args, kwargs)
        except _UnsupportedError as error:
            raise _refusal(node, str(error)) from None

    def operator(self, node: fx.Node, kind: str, given: Any, args: Any, kwargs: Any) -> Any:
        x, found = args[0], _values_in((args, kwargs))
        if _writes(node) and any(map(_is_view, (source := node.args[0], *source.users))):  # type: ignore[union-attr]
            raise _UnsupportedError("it writes in place to a tensor that has a view")
        if kind in _COPIES or (kind == "to" and _dtype(node) is _dtype(node.args[0])):
            return self.passed_on(node, x)
        if kind in ("cat", "concat", "concatenate"):
            return self.cat(node, x, given["dim"])
        if kind in _ACTIVATIONS or _is_pointwise(kind):
            return self.elementwise(node, kind, args, kwargs, found)
        if found != [x]:
            raise _UnsupportedError("only its first argument may depend on the model's input")
        if kind in ("linear", "conv1d", "conv2d"):
            return self.product(node, kind, x, given)
        if kind == "batch_norm":
            return self.batch_norm(node, x, given)
        if "avg_pool" in kind or kind == "mean":
            spans = _spans(kind, self.shapes[x.tensor], given)
            return self.add(node, stages.AveragePool(*self.place(node, x), *spans))
        return self.move(node, kind, x, given)

    # Building blocks

    def place(self, node: fx.Node, *values: _Value) -> tuple[str, tuple[int, ...], Shape]:
        return self.unique(_name(node)), tuple(map(self.tensor, values)), _shape(node)

    def unique(self, name: str) -> str:
        count, result = 1, name
        while result in self.names:
            result = f"{name}_{(count := count + 1)}"
        self.names.add(result)
        return result

    def add(self, node: fx.Node | None, stage: Stage) -> _Value:
        self.stages.append(stage)
        self.shapes.append(stage.shape)
        if node is not None and isinstance(stage, stages.Accumulating):
            self.open.add(node)
        return _Value(len(self.stages))

    def tensor(self, value: _Value) -> int:
        if not value.call.name:
            return value.tensor
        if id(value.call) not in self.tables:
            place = self.unique(value.name), [value.tensor], self.shapes[value.tensor]
            self.tables[id(value.call)] = self.add(
                None, stages.Function(*place, [value.call])
            ).tensor
        return self.tables[id(value.call)]

    def open_stage(self, node: fx.Node) -> Any:
        """The stage of the node's input, if nothing else uses that and it has no clamp yet."""
        source: Any = node.args[0]
        users = [user for user in source.users if user.users or _writes(user)]
        is_open = source in self.open and users == [node]
        return self.stages[self.values[source].tensor - 1] if is_open else None

    def passed_on(self, node: fx.Node, x: _Value) -> _Value:
        if self.open_stage(node) is not None:
            self.open.add(node)
        return x

    # Operators

    def elementwise(self, node: fx.Node, kind: str, args: Any, kwargs: Any, found: Any) -> _Value:
        if (clamp := _clamp(kind, args, kwargs)) and (stage := self.open_stage(node)) is not None:
            stage.clamp = clamp
            return args[0]
        if any(self.shapes[value.tensor] != _shape(node) for value in found):
            raise _UnsupportedError("it broadcasts a tensor")
        if len({value.tensor for value in found}) > 1:
            if kind not in ("add", "sub"):
                raise _UnsupportedError("it combines two tensors")
            factor = kwargs.get("alpha", 1) * (-1 if kind == "sub" else 1)
            second = args[1].call if factor == 1 else Call("mul", (args[1].call, factor), {})
            place = self.place(node, *(_Value(value.tensor) for value in args[:2]))
            return self.add(node, stages.Sum(*place, [args[0].call, second]))

        def plain(item: Any) -> Any:
            if isinstance(item, Tensor) and item.numel() != 1:
                raise _UnsupportedError("its constant is not the same for all elements")
            return item.item() if isinstance(item, Tensor) else getattr(item, "call", item)

        args, kwargs = pytree.tree_map(plain, (args, kwargs), is_leaf=_is_value)
        call = Call("leaky_relu" if kind == "prelu" else kind, args, kwargs)
        return _Value(found[0].tensor, call, _name(node))

    def cat(self, node: fx.Node, parts: Any, dim: int) -> _Value:
        axis = dim % (len(_shape(node)) + 1) - 1
        if axis < 0 or not all(map(_is_value, parts)):
            raise _UnsupportedError("it joins along the batch, or joins a constant")
        place = self.place(node, *(_Value(part.tensor) for part in parts))
        return self.add(node, stages.Function(*place, [part.call for part in parts], axis))

    def product(self, node: fx.Node, kind: str, x: _Value, given: Any) -> _Value:
        weight, bias, windows = given["weight"], given["bias"], []
        if kind == "linear":
            layer: nn.Module = nn.Linear(weight.shape[1], len(weight), device="meta")
        else:
            dims, groups, padding = weight.dim() - 2, given["groups"], given["padding"]
            if len(self.shapes[x.tensor]) != dims + 1:
                raise _UnsupportedError("its input has no dimension for the batch")
            sizes = weight.shape[1] * groups, len(weight), tuple(weight.shape[2:])
            stride, dilation = (_each(given[key], dims) for key in ("stride", "dilation"))
            before = [
                d * (k - 1) // 2 * (padding == "same")
                for k, d in zip(sizes[2], dilation, strict=True)
            ]
            if not isinstance(padding, str):
                before = padding = _each(padding, dims)
            cls: Any = (nn.Conv1d, nn.Conv2d)[dims - 1]
            layer = cls(*sizes, stride, padding, dilation, groups, device="meta")
            windows = list(map(Window, sizes[2], stride, dilation, before))
        layer.weight, layer.bias = _parameter(weight), _parameter(bias)
        return self.add(node, stages.Product(*self.place(node, x), layer, windows, _owner(node)[0]))

    def batch_norm(self, node: fx.Node, x: _Value, given: Any) -> _Value:
        if given["running_mean"] is None or given["training"]:
            raise _UnsupportedError("it has no running statistics")
        stage = self.open_stage(node)
        if stage is None or stage.norm is not None or stage.axis != 0:
            stage = stages.Sum(*self.place(node, _Value(x.tensor)), [x.call])
            x = self.add(node, stage)
        cls: Any = {3: nn.BatchNorm2d, 4: nn.BatchNorm3d}.get(len(stage.shape), nn.BatchNorm1d)
        device, momentum = given["running_mean"].device, given["momentum"] or None
        stage.norm = norm = cls(stage.shape[0], given["eps"], momentum, device=device)
        norm.weight, norm.bias = _parameter(given["weight"]), _parameter(given["bias"])
        norm.running_mean, norm.running_var = given["running_mean"], given["running_var"]
        self.open.add(node)
        return x

    def move(self, node: fx.Node, kind: str, x: _Value, given: Any) -> _Value:
        shape, dropout = self.shapes[x.tensor], None
        if kind in _RESHAPES or kind in _DROPOUTS:
            cls, details = operators.Reshape, ()
            if kind in _DROPOUTS:
                dropout = _DROPOUTS[kind](given["p"])
        elif kind in ("permute", "transpose"):
            order = list(range(len(shape) + 1))
            if kind == "transpose":
                order[given["dim0"]], order[given["dim1"]] = (
                    order[given["dim1"]],
                    order[given["dim0"]],
                )
            order = [dim % len(order) for dim in given.get("dims", order)]
            if order[0] != 0:
                raise _UnsupportedError("it moves the batch")
            cls, details = operators.Permute, (tuple(dim - 1 for dim in order[1:]),)  # type: ignore[assignment]
        elif "max_pool" in kind and "3d" not in kind:
            cls, details = operators.MaxPool, (_max_windows(kind, shape, given),)  # type: ignore[assignment]
        else:
            raise _UnsupportedError("")
        moved: Any = cls
        return self.add(node, stages.Move(moved(*self.place(node, x), *details), dropout))


class _UnsupportedError(Exception):
    pass


def _refusal(node: fx.Node, reason: str = "") -> ValueError:
    target = getattr(node.target, "overloadpacket", node.target)
    where = f" in {owner!r}" if (owner := _owner(node)[0]) else ""
    reason = f": {reason}" if reason else ""
    return ValueError(f"{target}{where} has no integer form{reason}. Those that do are {_COVERED}.")


def _owner(node: fx.Node) -> tuple[str, str]:
    """The name and the class of the innermost module."""
    return [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]


def _name(node: fx.Node) -> str:
    name, cls = _owner(node)
    is_layer = str(cls).startswith("torch.nn.") or _kind(node) in ("linear", "conv1d", "conv2d")
    return name if name and is_layer else f"{name}.{_kind(node)}".lstrip(".")


def _kind(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].removesuffix("_")


def _shape(node: fx.Node) -> Shape:
    shape = tuple(pytree.tree_leaves(node.meta["val"])[0].shape)
    if shape[:1] != (_BATCH,) or len(shape) < 2 or 0 in shape:
        raise _UnsupportedError("its result is not a batch of samples")
    return shape[1:]


def _dtype(node: Any) -> torch.dtype:
    return node.meta["val"].dtype


def _writes(node: fx.Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def _is_view(node: Any) -> bool:
    """Whether a tensor and a view of it are both used again."""
    is_alias = _kind(node) in {*_RESHAPES, "permute", "transpose", "detach", "alias"}
    return is_alias and len(node.args[0].users) > 1


def _is_pointwise(kind: str) -> bool:
    packet = getattr(torch.ops.aten, kind)
    tags = {tag for name in packet.overloads() for tag in getattr(packet, name).tags}
    # max and min also reduce.
    is_other = kind in ("max", "min") or torch.Tag.nondeterministic_seeded in tags
    return torch.Tag.pointwise in tags and not is_other


def _is_value(item: Any) -> bool:
    return isinstance(item, _Value)


def _values_in(tree: Any) -> list[_Value]:
    return list(filter(_is_value, pytree.tree_leaves(tree, is_leaf=_is_value)))


def _clamp(kind: str, args: Any, kwargs: Any) -> tuple[float, float] | None:
    if kind == "hardtanh" and len(args) == 3 and args[1] < args[2]:
        return args[1], args[2]
    return {"relu": (0, math.inf), "relu6": (0, 6)}.get(kind)


def _parameter(tensor: Any) -> Any:
    return tensor if tensor is None or isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)


def _each(value: Any, dims: int) -> Any:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * dims if len(values) == 1 else values


def _max_windows(kind: str, shape: Shape, given: Any) -> tuple[Window, ...]:
    dims = 1 + ("2d" in kind)
    if "adaptive" in kind:
        pairs = list(zip(shape[-dims:], _each(given["output_size"], dims), strict=True))
        if any(length % count for length, count in pairs):
            raise _UnsupportedError("its output's size does not divide its input's")
        return tuple(Window(length // count, length // count) for length, count in pairs)
    given = given | {"stride": given["stride"] or given["kernel_size"]}
    keys = "kernel_size", "stride", "dilation", "padding"
    return tuple(map(Window, *(_each(given[key], dims) for key in keys)))


def _spans(kind: str, shape: Shape, given: Any) -> tuple[list[Tensor], int]:
    """The spans of an average, read off what it makes of each input alone, and their divisor."""
    if "3d" in kind or given.get("divisor_override") is not None:
        raise _UnsupportedError("it is in three dimensions, or has a divisor_override")
    dims, rank = 1 + ("2d" in kind), len(shape) + 1
    averaged = {dim % rank - rank for dim in given.get("dim") or range(rank)}
    if kind == "mean" and not averaged <= {-2, -1} - {-rank}:
        raise _UnsupportedError("it averages over more than the last two dimensions")
    spans, divisor = [], 1
    for dim, length in zip((-2, -1), (1, 1, *shape)[-2:], strict=True):
        shares = torch.eye(length, dtype=torch.float64, device="cpu")
        if kind == "mean":
            shares = shares.mean(1, keepdim=True) if dim in averaged else shares
        elif -dim <= dims and "adaptive" in kind:
            shares = F.adaptive_avg_pool1d(shares, _each(given["output_size"], dims)[dim])
        elif -dim <= dims:
            given = given | {"stride": given["stride"] or given["kernel_size"]}
            own = {
                key: _each(given[key], dims)[dim] for key in ("kernel_size", "stride", "padding")
            }
            own |= {key: given[key] for key in ("ceil_mode", "count_include_pad")}
            shares = F.avg_pool1d(shares, **own)
        counts = (1 / shares.amax(0)).round().long()
        first, common = (shares > 0).long().argmax(0), math.lcm(*counts.tolist())
        spans.append(torch.stack([first, first + (shares > 0).sum(0), common // counts], 1))
        divisor *= common
    return spans, divisor
