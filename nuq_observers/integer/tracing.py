"""Turns a float model into stages, through torch.export."""

import copy
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from nuq_observers.integer import nodes, operators, stages
from nuq_observers.integer.nodes import BATCH, UnsupportedError, dtype_of, name_of, owner_of
from nuq_observers.integer.operators import Shape, Window
from nuq_observers.integer.operators.base import walk
from nuq_observers.integer.stage import Accumulating, Place, Stage
from nuq_observers.integer.stages import ARGUMENT, Call

_COPIES = {"contiguous", "clone", "detach", "alias", "lift_fresh_copy"}
_DROPOUTS = {"dropout": nn.Dropout, "feature_dropout": nn.Dropout2d}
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
_FILLS = {"zeros_like": 0, "ones_like": 1}


class _Value(NamedTuple):
    """A function of one quantized tensor. It becomes a table only if nothing can absorb it."""

    tensor: int
    call: Call = ARGUMENT
    name: str = ""


def trace(model: nn.Module, example: Tensor) -> tuple[list[Stage], list[str]]:
    """The stages, and the names of the parameters that can no longer train.

    The last stage gives the output. They share nothing with `model`.
    """
    twin, batch = copy.deepcopy(model), example[:1].repeat_interleave(BATCH, 0)
    training = twin if twin.training else twin.train()
    resting = {name for name, m in training.named_modules(remove_duplicate=False) if not m.training}
    try:
        program = torch.export.export(twin.eval(), (batch,), strict=False)
    except Exception as error:
        raise ValueError(
            f"torch.export cannot trace the model on {BATCH} samples like the example: {error}"
        ) from error
    with torch.enable_grad():  # So that a computed weight trains if what it is made of did.
        found = _Tracer(program, tuple(example.shape[1:]), twin, resting).run()
    _require_same_function(twin, found, example)
    kept = {id(parameter) for stage in found for parameter in stage.parameters()}
    used = {node.name for node in program.graph.nodes if node.users}
    names = program.graph_signature.inputs_to_parameters
    state = {name: program.state_dict[name] for key, name in names.items() if key in used}
    return found, [name for name, p in state.items() if p.requires_grad and id(p) not in kept]


@torch.no_grad()
def _require_same_function(model: nn.Module, found: list[Stage], example: Tensor) -> None:
    """A trace holds the size of its batch as a constant, so this takes another."""
    batch = example[torch.arange(BATCH + 1, device=example.device) % len(example)]
    actual = walk(found, [batch], [len(found)], lambda stage, x: stage.eval()(*x))[0].float()
    (expected,) = pytree.tree_leaves(model(batch))
    if actual.shape != expected.shape or (actual - expected).norm() > 0.05 * actual.norm():
        raise ValueError(
            f"the model's graph for {BATCH} samples gives another result than the model for "
            f"{len(batch)}: a sample's output must not depend on its batch, or on chance"
        )


class _Tracer:
    """`resting` names the modules that stay in `eval()` while the model trains."""

    def __init__(self, program: Any, shape: Shape, model: nn.Module, resting: set[str]) -> None:
        self.graph, self.shapes = program.graph, [shape]
        self.modules, self.resting = dict(model.named_modules(remove_duplicate=False)), resting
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
            elif node.op == "call_function" and (node.users or nodes.writes(node)):
                self.values[node] = self.visit(node)
        returned = pytree.tree_leaves(self.graph.output_node().args)
        if len(returned) != 1 or not isinstance(output := self.values.get(returned[0]), _Value):
            raise ValueError("the model must return one tensor, which its input decides")
        return self.needed_for(self.tensor(output))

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
                raise nodes.refusal(node.all_input_nodes[0], "its indices are used")
            return args[0]
        schema = getattr(node.target, "_schema", None)
        if schema is None or not schema.name.startswith("aten::"):
            raise nodes.refusal(node)
        given = {a.name: a.default_value for a in schema.arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        try:
            return self.operator(node, nodes.kind_of(node), given, args, kwargs)
        except UnsupportedError as error:
            raise nodes.refusal(node, str(error)) from None

    def operator(self, node: fx.Node, kind: str, given: Any, args: Any, kwargs: Any) -> Any:
        x, found = args[0], _values_in((args, kwargs))
        if nodes.writes(node) and nodes.changes_a_view(node):
            raise UnsupportedError("it writes in place to a tensor that has a view")
        if kind in _COPIES or (kind == "to" and dtype_of(node) is dtype_of(node.args[0])):
            return self.passed_on(node, x)
        if kind in ("cat", "concat", "concatenate"):
            return self.cat(node, x, given["dim"])
        if kind in _FILLS or kind == "full_like":
            return self.elementwise(node, "full_like", (x, _FILLS.get(kind, args[-1])), {}, [x])
        casts_a_mask = kind == "to" and dtype_of(node.args[0]) is torch.bool
        if casts_a_mask and dtype_of(node).is_floating_point:
            return _Value(x.tensor, Call("type_as", (x.call, ARGUMENT), {}), name_of(node))
        if kind in ("max", "min") and "other" in given:
            kind += "imum"
        if kind in _ACTIVATIONS or _is_pointwise(kind):
            return self.elementwise(node, kind, args, kwargs, found)
        if found != [x]:
            raise UnsupportedError("only its first argument may depend on the model's input")
        if kind in ("linear", "conv1d", "conv2d"):
            return self.product(node, kind, x, given)
        if kind == "batch_norm":
            return self.batch_norm(node, x, given)
        if "avg_pool" in kind or kind == "mean":
            spans = nodes.spans_of(kind, self.shapes[x.tensor], given)
            return self.add(node, stages.AveragePool(self.place(node, x), *spans))
        return self.move(node, kind, x, given)

    # Building blocks

    def place(self, node: fx.Node, *values: _Value) -> Place:
        return self.unique(name_of(node)), tuple(map(self.tensor, values)), nodes.shape_of(node)

    def unique(self, name: str) -> str:
        count, result = 1, name
        while result in self.names:
            result = f"{name}_{(count := count + 1)}"
        self.names.add(result)
        return result

    def add(self, node: fx.Node | None, stage: Stage) -> _Value:
        self.stages.append(stage)
        self.shapes.append(stage.shape)
        if node is not None and isinstance(stage, Accumulating):
            self.open.add(node)
        return _Value(len(self.stages))

    def tensor(self, value: _Value) -> int:
        if not value.call.name:
            return value.tensor
        if id(value.call) not in self.tables:
            place = self.unique(value.name), (value.tensor,), self.shapes[value.tensor]
            stage = stages.Function(place, [value.call])
            self.tables[id(value.call)] = self.add(None, stage).tensor
        return self.tables[id(value.call)]

    def summand(self, value: _Value) -> _Value:
        """A pole or an exponential gets a table first, or it would set the step of the sum."""
        return value if _is_tame(value.call) else _Value(self.tensor(value))

    def open_stage(self, node: fx.Node) -> Any:
        """The stage of the node's input, if nothing else uses that and it has no clamp yet."""
        source: Any = node.args[0]
        users = [user for user in source.users if user.users or nodes.writes(user)]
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
        if any(self.shapes[value.tensor] != nodes.shape_of(node) for value in found):
            raise UnsupportedError("it broadcasts a tensor")
        if len({value.tensor for value in found}) > 1:
            if kind not in ("add", "sub"):
                raise UnsupportedError("it combines two tensors")
            factor = kwargs.get("alpha", 1) * (-1 if kind == "sub" else 1)
            first, second = map(self.summand, args[:2])
            scaled = second.call if factor == 1 else Call("mul", (second.call, factor), {})
            place = self.place(node, _Value(first.tensor), _Value(second.tensor))
            return self.add(node, stages.Sum(place, [first.call, scaled]))

        def plain(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return getattr(item, "call", item)
            if item.numel() != 1:
                raise UnsupportedError("its constant is not the same for all elements")
            number = item.item()
            return number if kind == "prelu" else Call("full_like", (ARGUMENT, number), {})

        args, kwargs = pytree.tree_map(plain, (args, kwargs), is_leaf=_is_value)
        call = Call("leaky_relu" if kind == "prelu" else kind, args, kwargs)
        return _Value(found[0].tensor, call, name_of(node))

    def cat(self, node: fx.Node, parts: Any, dim: int) -> _Value:
        axis = dim % (len(nodes.shape_of(node)) + 1) - 1
        if axis < 0 or not all(map(_is_value, parts)):
            raise UnsupportedError("it joins along the batch, or joins a constant")
        place = self.place(node, *(_Value(part.tensor) for part in parts))
        return self.add(node, stages.Function(place, [part.call for part in parts], axis))

    def product(self, node: fx.Node, kind: str, x: _Value, given: Any) -> _Value:
        weight, bias, windows = given["weight"], given["bias"], []
        if kind == "linear":
            layer: nn.Module = nn.Linear(weight.shape[1], len(weight), device="meta")
        else:
            dims, groups, padding = weight.dim() - 2, given["groups"], given["padding"]
            if len(self.shapes[x.tensor]) != dims + 1:
                raise UnsupportedError("its input has no dimension for the batch")
            sizes = weight.shape[1] * groups, len(weight), tuple(weight.shape[2:])
            stride, dilation = (nodes.each(given[key], dims) for key in ("stride", "dilation"))
            if isinstance(padding, str):
                reaches = (d * (k - 1) for k, d in zip(sizes[2], dilation, strict=True))
                before = [reach // 2 if padding == "same" else 0 for reach in reaches]
            else:
                before = padding = nodes.each(padding, dims)
            cls: Any = (nn.Conv1d, nn.Conv2d)[dims - 1]
            layer = cls(*sizes, stride, padding, dilation, groups, device="meta")
            windows = list(map(Window, sizes[2], stride, dilation, before))
        layer.weight, layer.bias = _parameter(weight), _parameter(bias)
        stage = stages.Product(self.place(node, x), layer, windows, owner_of(node)[0])
        mask = getattr(self.modules.get(stage.module_name), "weight_mask", None)
        if isinstance(mask, Tensor) and mask.shape == weight.shape:  # From torch's pruning.
            stage.register_buffer("mask", (mask != 0).to(weight.dtype), persistent=False)
        return self.add(node, stage)

    def batch_norm(self, node: fx.Node, x: _Value, given: Any) -> _Value:
        if given["running_mean"] is None or given["training"]:
            raise UnsupportedError("it has no running statistics")
        stage = self.open_stage(node)
        if stage is None or stage.norm is not None or stage.axis != 0:
            x = self.summand(x)
            stage = stages.Sum(self.place(node, _Value(x.tensor)), [x.call])
            x = self.add(node, stage)
        cls: Any = {3: nn.BatchNorm2d, 4: nn.BatchNorm3d}.get(len(stage.shape), nn.BatchNorm1d)
        device, owner = given["running_mean"].device, owner_of(node)[0]
        stage.norm = norm = cls(stage.shape[0], given["eps"], given["momentum"], device=device)
        if isinstance(module := self.modules.get(owner), nn.modules.batchnorm._BatchNorm):
            norm.momentum, norm.num_batches_tracked = module.momentum, module.num_batches_tracked
        stage.norm_rests = owner in self.resting
        norm.weight, norm.bias = _parameter(given["weight"]), _parameter(given["bias"])
        norm.running_mean, norm.running_var = given["running_mean"], given["running_var"]
        self.open.add(node)
        return x

    def move(self, node: fx.Node, kind: str, x: _Value, given: Any) -> _Value:
        shape, dropout = self.shapes[x.tensor], None
        if kind in nodes.RESHAPES or kind in _DROPOUTS:
            moved: operators.Operator = operators.Reshape(*self.place(node, x))
            if kind in _DROPOUTS and owner_of(node)[0] not in self.resting:
                dropout = _DROPOUTS[kind](given["p"])
        elif kind in ("permute", "transpose"):
            order = list(range(len(shape) + 1))
            if kind == "transpose":
                first, second = given["dim0"], given["dim1"]
                order[first], order[second] = order[second], order[first]
            order = [dim % len(order) for dim in given.get("dims", order)]
            if order[0] != 0:
                raise UnsupportedError("it moves the batch")
            moved = operators.Permute(*self.place(node, x), tuple(dim - 1 for dim in order[1:]))
        elif "max_pool" in kind and "3d" not in kind:
            windows = nodes.max_windows(kind, shape, given)
            moved = operators.MaxPool(*self.place(node, x), windows)
        else:
            raise UnsupportedError("")
        return self.add(node, stages.Move(moved, dropout))


def _is_pointwise(kind: str) -> bool:
    packet = getattr(torch.ops.aten, kind)
    tags = {tag for name in packet.overloads() for tag in getattr(packet, name).tags}
    # max and min also reduce.
    is_other = kind in ("max", "min") or torch.Tag.nondeterministic_seeded in tags
    return torch.Tag.pointwise in tags and not is_other


def _is_tame(call: Call) -> bool:
    inner = [item for item in (*call.args, *call.kwargs.values()) if isinstance(item, Call)]
    by_constant = call.name == "div" and not isinstance(call.args[1], Call)
    return (not call.name or call.name in _TAME or by_constant) and all(map(_is_tame, inner))


def _is_value(item: Any) -> bool:
    return isinstance(item, _Value)


def _values_in(tree: Any) -> list[_Value]:
    return list(filter(_is_value, pytree.tree_leaves(tree, is_leaf=_is_value)))


def _clamp(kind: str, args: Any, kwargs: Any) -> tuple[float, float] | None:
    if kind == "hardtanh" and len(args) == 3 and args[1] < args[2]:
        return args[1], args[2]
    return {"relu": (0, math.inf), "relu6": (0, 6)}.get(kind)


def _parameter(tensor: Any) -> Any:
    if tensor is None or isinstance(tensor, nn.Parameter):
        return tensor
    return nn.Parameter(tensor.detach(), tensor.requires_grad)
