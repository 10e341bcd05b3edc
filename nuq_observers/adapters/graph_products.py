"""Turns the products without weights of a traced or exported graph into modules with operands."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from nuq_observers._support.pickling import pickled
from nuq_observers.model.discovery import add_quantizers
from nuq_observers.model.entries import TYPE, Entry
from nuq_observers.model.rules import Place, Rules, kinds_of
from nuq_observers.nn.attention import MIX, SCORES
from nuq_observers.nn.operands import (
    MATMUL_METHODS,
    MATMULS,
    OPERANDS,
    OTHER,
    SDPA,
    Call,
    Operands,
    positional,
)

_ATTENTION = "scaled_dot_product_attention"
_FUNCTIONS = {name: getattr(torch, name) for name in MATMUL_METHODS} | {_ATTENTION: SDPA}
_SOFTMAXES = "softmax", "_softmax", "_safe_softmax", "Softmax"
# Their results come from weights, or have no values, so no way from scores to a mix leads through.
ENDS = "linear", "Linear", "addmm", "size", "getattr", "sym_size"
_FACTS, _CASTS = ("shape", "dtype", "device"), ("to", "type_as", "expand_as", "view_as")


@pickled
class Product(nn.Module):
    """Stands for one node, and takes its arguments."""

    def __init__(
        self, model: fx.GraphModule, node: fx.Node, kinds: list[str], constructor: Any, is_qat: bool
    ) -> None:
        super().__init__()
        self.function, self.name = name_of(model, node), node.name
        self.add_module(OPERANDS, operands := Operands(kinds))
        for index in range(len(kinds)):
            add_quantizers(operands, index, constructor, node.name, is_qat)
        if (near := next(model.parameters(), None)) is not None:
            self.to(near.device)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return Call(self, self.name).run(_FUNCTIONS[self.function], args, kwargs)


def call_module(node: fx.Node) -> str:
    """Makes the node call a module, which the caller must add under the name that this returns."""
    node.op, node.target = "call_module", f"nuq_{node.name}"
    return node.target


def plan(
    model: fx.GraphModule,
    graph: fx.Graph,
    rules: Rules,
    place_of: Callable[[fx.Node], Place],
    used: set[Entry],
) -> dict[fx.Node, tuple[list[str], Any]]:
    """The kinds of each node to replace, and what builds its quantizers. It adds to `used`."""
    planned = {}
    for node, kinds in _products(model, graph).items() if any(rules.products().values()) else ():
        constructors = rules.for_products(place := place_of(node))
        used |= {entry for entry in rules.products() if kinds[0] in kinds_of(entry)}
        used |= {entry for entry, _ in rules.matches(place) if entry.method != TYPE}
        if kinds[0] in constructors:
            planned[node] = kinds, constructors[kinds[0]]
    return planned


def name_of(model: fx.GraphModule, node: Any) -> str:
    """That of the node's function, method or class, whichever tracer made it."""
    if node.op == "call_module":
        return type(model.get_submodule(node.target)).__name__
    target = getattr(node.target, "overloadpacket", node.target)
    name = getattr(target, "__name__", target if node.op == "call_method" else "")
    return name.removeprefix("linalg_")


def _products(model: fx.GraphModule, graph: fx.Graph) -> dict[fx.Node, list[str]]:
    found = {}
    for node in graph.nodes:
        if (name := name_of(model, node)) == _ATTENTION:
            found[node] = [SCORES, MIX]
        elif name in MATMUL_METHODS:
            *_, a, b = positional(MATMULS[_FUNCTIONS[name]], node.args, node.kwargs)
            if not (_is_weight(model, a) or _is_weight(model, b) or _is_integer(node)):
                scores = set(_scores(model, a))
                found[node] = [MIX if scores else OTHER]
                found |= {own: [SCORES] for own in scores if found.get(own) == [OTHER]}
    return found


def _is_integer(node: fx.Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and not value.is_floating_point()


def _is_weight(model: fx.GraphModule, node: fx.Node) -> bool:
    """The shape or the dtype of an input may have gone into it, but no values."""
    pending, seen = [node], {node}
    while pending:
        if (current := pending.pop()).op == "placeholder":
            return False
        name, inputs = name_of(model, current), current.all_input_nodes
        is_shape = name in ("size", "sym_size") or (name == "getattr" and current.args[1] in _FACTS)
        inputs = [] if is_shape else inputs[:1] if name in _CASTS else inputs
        pending += set(inputs) - seen
        seen.update(inputs)
    return True


def _scores(model: fx.GraphModule, node: fx.Node) -> Iterator[fx.Node]:
    """The products that reach `node` through a softmax."""
    pending, seen = [(node, False)], set()
    while pending:
        seen.add(step := pending.pop())
        name = name_of(model, current := step[0])
        if name in MATMUL_METHODS and step[1]:
            yield current
        elif name not in (*_FUNCTIONS, *ENDS):
            steps = ((own, step[1] or name in _SOFTMAXES) for own in current.all_input_nodes)
            pending += [own for own in steps if own not in seen]
