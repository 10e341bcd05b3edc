"""The stages that a trace has made so far."""

from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from nuq_observers.integer import operators, stages
from nuq_observers.integer.operators import Shape
from nuq_observers.integer.stages.base import Place, Stage
from nuq_observers.integer.stages.calls import ARGUMENT, Call
from nuq_observers.integer.tracing import nodes


class Value(NamedTuple):
    """A function of one quantized tensor. It becomes a table only if nothing can absorb it."""

    tensor: int
    call: Call = ARGUMENT
    name: str = ""


class Op(NamedTuple):
    """A node with the values of its arguments. `given` has all of them, by their names."""

    node: fx.Node
    kind: str
    args: Any
    kwargs: Any
    given: dict[str, Any]

    @property
    def values(self) -> list[Value]:
        leaves = pytree.tree_leaves((self.args, self.kwargs), is_leaf=is_value)
        return list(filter(is_value, leaves))

    @property
    def x(self) -> Value:
        if not is_value(self.args[0]) or len(self.values) > 1 + (self.kind == "expand_as"):
            raise nodes.UnsupportedError("only its first argument may depend on the model's input")
        return self.args[0]


class Padding(NamedTuple):
    """What was padded, with how much before and after it in each dimension, and with what."""

    tensor: int
    widths: list[tuple[int, int]]
    fill: float = 0


def is_value(item: Any) -> bool:
    return isinstance(item, Value)


class Builder:
    """A stage that no output needs is dropped in the end, so an operator may read past one.

    Attributes:
        resting: names the modules that stay in `eval()` while the model trains.
        open: the nodes whose stage can still take in a BatchNorm, constants or a clamp.
        paddings, expansions: for the tensors that are those of another.
        flipped: by the id of each transposed convolution's weight, what trains in its place.
    """

    def __init__(self, shapes: list[Shape], model: nn.Module, resting: set[str]) -> None:
        self.shapes, self.inputs = list(shapes), len(shapes)
        self.modules, self.resting = dict(model.named_modules(remove_duplicate=False)), resting
        self.stages: list[Stage] = []
        self.values: dict[fx.Node, Any] = {}
        self.tables: dict[int, int] = {}  # The tensor that each call has become.
        self.open: set[fx.Node] = set()
        self.names = {"input", "output"}
        self.paddings: dict[int, Padding] = {}
        self.expansions: dict[int, int] = {}
        self.flipped: dict[int, nn.Parameter] = {}

    def place(self, node: fx.Node, *values: Value, shape: Shape | None = None) -> Place:
        name, inputs = self.unique(nodes.name_of(node)), tuple(map(self.tensor, values))
        return name, inputs, shape or nodes.shape_of(node)

    def unique(self, name: str) -> str:
        count, result = 1, name
        while result in self.names:
            result = f"{name}_{(count := count + 1)}"
        self.names.add(result)
        return result

    def add(self, stage: Stage, opens: fx.Node | None = None) -> Value:
        self.stages.append(stage)
        self.shapes.append(stage.shape)
        if opens is not None:
            self.open.add(opens)
        return Value(len(self.shapes) - 1)

    def reshaped(self, node: fx.Node, x: Value, shape: Shape) -> Value:
        if shape == self.shapes[x.tensor]:
            return x
        return self.add(stages.Move(operators.Reshape(*self.place(node, x, shape=shape))))

    def stage_of(self, tensor: int) -> Any:
        return self.stages[tensor - self.inputs] if tensor >= self.inputs else None

    def tensor(self, value: Value) -> int:
        if not value.call.name:
            return value.tensor
        if id(value.call) not in self.tables:
            place = self.unique(value.name), (value.tensor,), self.shapes[value.tensor]
            self.tables[id(value.call)] = self.add(stages.Function(place, [value.call])).tensor
        return self.tables[id(value.call)]

    def open_stage(self, node: fx.Node, position: int = 0) -> Any:
        """The stage of the node's input, if nothing else uses that and it has no clamp yet."""
        source: Any = node.args[position]
        if source not in self.open:
            return None
        users = [u for u in source.users if u.users or nodes.writes(u) or u.op == "output"]
        return self.stage_of(self.values[source].tensor) if users == [node] else None

    def unpadded(self, x: Value, dims: int) -> Padding:
        """What a window over the last dimensions can read in place of `x`, and its widths there."""
        own = self.paddings.get(tensor := self.tensor(x))
        if own is None or any(map(any, own.widths[:-dims])):
            return Padding(tensor, [(0, 0)] * dims)
        return own._replace(widths=([(0, 0)] * dims + own.widths)[-dims:])


def parameter(tensor: Tensor | None) -> Any:
    if tensor is None or isinstance(tensor, nn.Parameter):
        return tensor
    return nn.Parameter(tensor.detach(), tensor.requires_grad)
