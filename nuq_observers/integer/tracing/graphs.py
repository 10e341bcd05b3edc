"""Walks through an exported graph, and collects its stages or all that is wrong with it."""

import collections
import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from nuq_observers.integer import operators
from nuq_observers.integer.stages import Move, Stage
from nuq_observers.integer.stages.network import Network
from nuq_observers.integer.tracing import arithmetic, layers, moves, nodes
from nuq_observers.integer.tracing.builder import Builder, Op, Value, is_value
from nuq_observers.integer.tracing.nodes import BATCH, UnsupportedError

Maker = Callable[[Builder, Op], Any]
_POOLS = [(way, dims) for way in ("", "adaptive_") for dims in ("1d", "2d")]
_KINDS: dict[Maker, Any] = {
    arithmetic.copy: ("contiguous", "clone", "detach", "alias", "lift_fresh_copy", "to"),
    arithmetic.fill: arithmetic.FILLS,
    arithmetic.batch_norm: ("batch_norm",),
    arithmetic.cat: ("cat", "concat", "concatenate", "stack"),
    arithmetic.softmax: ("softmax", "log_softmax"),
    layers.linear: ("linear",),
    layers.convolution: nodes.LAYERS - {"linear"},
    layers.average: ("mean", *(f"{way}avg_pool{dims}" for way, dims in _POOLS)),
    layers.maximum: [f"{w}max_pool{d}{end}" for w, d in _POOLS for end in ("", "_with_indices")],
    moves.reshape: (*nodes.RESHAPES, *moves.DROPOUTS),
    moves.permute: ("permute", "transpose"),
    moves.shuffle: ("pixel_shuffle", "pixel_unshuffle"),
    moves.pad: ("pad", "constant_pad_nd"),
    moves.select: moves.SELECTIONS,
}
_MAKERS = {kind: maker for maker, kinds in _KINDS.items() for kind in kinds}
_COVERED = (
    "Those that have one are Linear layers, convolutions in one or two dimensions, BatchNorm, sums "
    "and products, cat, pooling, reshapes, slices, padding, nearest upsampling, softmax, and "
    "elementwise functions of one tensor."
)
_LOST = Value(-1)  # What a refused operator gives, if that is no batch of samples.


class Trace(NamedTuple):
    """It shares nothing with the model.

    Attributes:
        layout: what the model returns, with the position of each output in its place.
        absorbed: the names of the parameters that can no longer train.
    """

    network: Network
    layout: Any
    absorbed: list[str]


def trace(model: nn.Module, examples: Sequence[Tensor]) -> Trace:
    twin, batches = copy.deepcopy(model), [x[:1].repeat_interleave(BATCH, 0) for x in examples]
    training = twin if twin.training else twin.train()
    resting = {name for name, m in training.named_modules(remove_duplicate=False) if not m.training}
    try:
        program = torch.export.export(twin.eval(), tuple(batches), strict=False)
    except Exception as error:
        raise ValueError(
            f"torch.export cannot trace the model on {BATCH} samples like the example: {error}"
        ) from error
    build = Builder([tuple(x.shape[1:]) for x in examples], twin, resting)
    with torch.enable_grad():  # So that a computed weight trains if what it is made of did.
        network = _needed(build, _outputs(program, build))
    _require_same_function(twin, network, examples)
    kept = {id(p) for stage in network.stages for p in stage.parameters()} | build.flipped.keys()
    used = {node.name for node in program.graph.nodes if node.users}
    names = program.graph_signature.inputs_to_parameters
    state = {name: program.state_dict[name] for key, name in names.items() if key in used}
    absorbed = [name for name, p in state.items() if p.requires_grad and id(p) not in kept]
    layout = pytree.tree_unflatten(range(len(network.outputs)), program.call_spec.out_spec)
    return Trace(network, layout, absorbed)


@torch.no_grad()
def _require_same_function(model: nn.Module, network: Network, examples: Sequence[Tensor]) -> None:
    """A trace holds the size of its batch as a constant, so this takes another."""
    batches = [x[torch.arange(BATCH + 1, device=x.device) % len(x)] for x in examples]
    found = network.walk([x.clone() for x in batches], lambda stage, x: stage.eval()(*x))
    for own, expected in zip(found, pytree.tree_leaves(model(*batches)), strict=True):
        actual = own.float()
        if actual.shape != expected.shape or (actual - expected).norm() > 0.05 * actual.norm():
            raise ValueError(
                f"the model's graph for {BATCH} samples gives another result than the model for "
                f"{BATCH + 1}: a sample's output must not depend on its batch, or on chance"
            )


def _outputs(program: Any, build: Builder) -> list[int]:
    # Not program.module(), which pastes the layers' names into Python source.
    state, specs = {**program.state_dict, **program.constants}, program.graph_signature
    given = {s.arg.name: state[s.target] for s in specs.input_specs if s.target}
    given |= {name: Value(number) for number, name in enumerate(specs.user_inputs)}
    faults: dict[tuple[str, str], dict[str, None]] = collections.defaultdict(dict)
    for node in program.graph.nodes:
        if node.op in ("placeholder", "get_attr"):  # The second is a subgraph, and gets refused.
            build.values[node] = given.get(node.name)
        elif node.op == "call_function" and (node.users or nodes.writes(node)):
            try:
                build.values[node] = _visit(build, node)
            except UnsupportedError as error:
                build.values[node] = _stand_in(build, node)
                culprit = node.args[0] if node.target is operator.getitem else node
                target = str(getattr(culprit.target, "overloadpacket", culprit.target))
                faults[target, str(error)][nodes.owner_of(culprit)[0]] = None
    if faults:
        lines = "".join(_line(*fault, list(owners)) for fault, owners in faults.items())
        raise ValueError(f"these operators have no integer form:\n{lines}{_COVERED}")
    returned = [build.values.get(n) for n in pytree.tree_leaves(program.graph.output_node().args)]
    if not returned or not all(map(is_value, returned)):
        raise ValueError("the model must return only tensors, which its input decides")
    return list(map(build.tensor, returned))  # type: ignore[arg-type]


def _line(target: str, reason: str, owners: list[str]) -> str:
    where = ", ".join(repr(owner) if owner else "the model's own forward" for owner in owners)
    return f"- {target} in {where}{': ' * bool(reason)}{reason}\n"


def _stand_in(build: Builder, node: fx.Node) -> Value:
    """For a result that is unknown, so that the operators after it are still judged."""
    try:
        return build.add(Stage(("", (), nodes.sample_shape(node.meta.get("val")))))
    except UnsupportedError:
        return _LOST


def _visit(build: Builder, node: fx.Node) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), build.values.__getitem__)
    op = Op(node, nodes.kind_of(node), args, kwargs, {})
    if not op.values:
        return node.target(*args, **kwargs)  # type: ignore[operator]
    if node.target is operator.getitem:
        if args[0] is _LOST:
            return _stand_in(build, node)
        if is_value(args[0]) and args[1] != 0:  # Of pooling.
            raise UnsupportedError("its indices are used")
        return args[0] if is_value(args[0]) else operator.getitem(*op.args)
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.name.startswith("aten::"):
        raise UnsupportedError("")
    op.given.update({a.name: a.default_value for a in schema.arguments})
    op.given.update(dict(zip(op.given, args, strict=False)) | kwargs)
    if op.kind in ("max", "min") and "other" in op.given:
        op = op._replace(kind=op.kind + "imum")
    if op.kind not in _MAKERS and not arithmetic.is_elementwise(op.kind):
        raise UnsupportedError("")
    if any(value is _LOST for value in op.values):
        return _stand_in(build, node)
    if nodes.writes(node) and nodes.changes_a_view(node):
        raise UnsupportedError("it writes in place to a tensor that has a view")
    return _MAKERS.get(op.kind, arithmetic.elementwise)(build, op)


def _needed(build: Builder, outputs: list[int]) -> Network:
    if max(outputs) < build.inputs:
        raise ValueError("the model returns its input, so there is nothing to quantize")
    for position, tensor in enumerate(outputs):  # Each output gets a tensor of its own.
        if tensor < build.inputs or tensor in outputs[:position]:
            twin = operators.Reshape(build.unique("output"), (tensor,), build.shapes[tensor])
            outputs[position] = build.add(Move(twin)).tensor
    needed = {*range(build.inputs), *outputs}
    for tensor in range(max(outputs), build.inputs - 1, -1):
        needed.update(build.stage_of(tensor).inputs if tensor in needed else ())
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    kept = [build.stage_of(tensor) for tensor in sorted(needed)[build.inputs :]]
    for stage in kept:
        stage.inputs = tuple(numbers[tensor] for tensor in stage.inputs)
    return Network(build.inputs, kept, tuple(numbers[tensor] for tensor in outputs))
