"""Brings a model from prepare_fx into the form that conversion and loading know.

Its observers are modules that the graph calls, and need nothing. What differs is where the qconfigs
are kept, and that a traced function takes its weight from the graph instead of from a layer.
"""

import operator
import re
from typing import Any

import torch
from torch import Tensor, fx, nn

from nuq_observers.model import config, sites
from nuq_observers.model.rules import Rules
from nuq_observers.nn.fused import fused_layer
from nuq_observers.nn.kinds import kind_of, weight_names
from nuq_observers.nn.layers import GraphWeight, is_matrix
from nuq_observers.nn.names import warn_float
from nuq_observers.nn.operands import operands_of
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.nn.rounding import WEIGHT_SUFFIX
from nuq_observers.observers.base import quantizer_of
from nuq_observers.qat import FakeQuantize

_OBSERVED = "_observed_graph_module_attrs"


def is_prepared_graph(model: Any) -> bool:
    return isinstance(model, fx.GraphModule) and _OBSERVED in model.meta


def with_plain_layers(prepared: Model) -> Model:
    """A copy, as prepare_fx shares its layers with the model that it was given."""
    quantizers = filter(config.is_quantizer, prepared.modules())
    graph: Any = copy_sharing(prepared, [*prepared.parameters(), *quantizers])
    observed = graph.meta.pop(_OBSERVED)
    rules = Rules.of(observed.qconfig_mapping, is_traced=True)
    _require_products(graph, rules)
    for node in list(graph.graph.nodes):
        if node.op != "call_module":
            continue
        module, qconfigs = graph.get_submodule(node.target), observed.node_name_to_qconfig
        observer = config.observer_of(module)
        if not config.is_quantizer(module):
            _assign(graph, node.target, qconfigs.get(node.name), rules)
        elif observer is not None and quantizer_of(observer).spec.is_weight:
            user = next(iter(node.users))
            source = GraphWeight(constant(graph, node.args[0]), transposed_groups(user))
            source.origin = node.args[0].target if node.args[0].op == "get_attr" else None
            vars(source)["qconfig"] = qconfigs[user.name]
            # In PTQ it must not count as trained, or the layers, which have none, would stay float.
            if isinstance(module, FakeQuantize) and observed.is_qat:
                source.add_module("weight" + WEIGHT_SUFFIX, module)
            replace_with_source(graph, node, source)
    for name, module in graph.named_modules():
        if type(module) is nn.Module or not name:  # Tracing leaves these in place of containers.
            vars(module).pop("qconfig", None)
    reason = "prepare_fx traced into their layers. nuq.prepare covers them"
    warn_float(float_matrices(graph), reason)
    graph.recompile()
    return graph


def _require_products(graph: fx.GraphModule, rules: Rules) -> None:
    """We do not see prepare_fx build a graph that has no layers. Torch knows only torch.matmul."""
    if any(map(operands_of, graph.modules())):
        return
    for entry, qconfig in rules.products().items():
        nodes = graph.graph.find_nodes(op="call_function", target=entry.key)
        if qconfig is not None and not (nodes and entry.key is torch.matmul):
            raise ValueError(
                f"prepare_fx left out the QConfigMapping's entry {entry}: use nuq.prepare"
            )


def _assign(graph: fx.GraphModule, name: str, qconfig: Any, rules: Rules) -> None:
    """Only the graph knows the qconfigs that were set by a regex or by the order of calls."""
    module = graph.get_submodule(name)
    is_one_layer = weight_names(module) or fused_layer(module) is not None
    for inner, layer in module.named_modules(prefix=name):
        if kind_of(layer).must_be_named:
            sites.mark_layer(layer, rules.for_layer(graph, [inner]))
        else:
            vars(layer)["qconfig"] = qconfig if is_one_layer else rules.for_layer(graph, [inner])


def constant(graph: fx.GraphModule, node: Any) -> Tensor:
    """The value of a node that depends on no input."""
    if node.op == "get_attr":
        return operator.attrgetter(node.target)(graph)
    if not is_constant(node):
        raise ValueError(f"the weight {node.name} depends on the input, and cannot be packed")
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda arg: constant(graph, arg))
    with torch.no_grad():
        return getattr(fx.Interpreter(graph), node.op)(node.target, args, kwargs)


def is_constant(node: fx.Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        if (current := pending.pop()).op == "placeholder":
            return False
        pending += set(current.all_input_nodes) - seen
        seen.update(current.all_input_nodes)
    return True


def transposed_groups(user: fx.Node) -> int:
    """What `WeightView` needs to know of the function that takes a weight."""
    name = getattr(user.target, "__name__", "")
    if name.startswith("conv_transpose"):
        return user.args[6] if len(user.args) > 6 else user.kwargs.get("groups", 1)  # type: ignore[return-value]
    return int(name.startswith("addmm"))


def replace_with_source(graph: fx.GraphModule, node: Any, source: nn.Module) -> None:
    """Makes a weight's quantizer node call `source`, and drops the float weight if it is unused."""
    graph.set_submodule(node.target, source)
    unused, node.args = [node.args[0]], ()
    find = graph.graph.find_nodes
    while unused:
        if (current := unused.pop()).users or current._erased:
            continue
        unused += current.all_input_nodes
        graph.graph.erase_node(current)
        if current.op == "get_attr" and not find(op="get_attr", target=current.target):
            owner, _, name = current.target.rpartition(".")
            if not find(op="call_module", target=owner):
                delattr(graph.get_submodule(owner), name)


def float_matrices(graph: fx.GraphModule) -> list[str]:
    """The weights that the graph still takes as they are, unless only to look up or normalise."""
    return [
        node.target
        for node in graph.graph.find_nodes(op="get_attr")
        if isinstance(value := constant(graph, node), nn.Parameter)
        and is_matrix(node.target, value)
        and any(
            user.op != "call_module" and not re.search("embedding|_norm", str(user.target))
            for user in node.users
        )
    ]
