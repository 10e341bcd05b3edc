"""Keeps BatchNorm and dropout as they were exported, through torchao's QAT.

torchao fuses them, and switches their mode, by putting a pattern with default settings in their
place, and only int8 conversion ends the fusion. Its patterns match one overload. So here each
operator is called without one, and reads its mode from where torchao notes the graph's.
"""

import operator
from typing import Any

from torch import fx

_TRAINING = "_exported_training"
_ARGUMENTS = "training", "train", "dropout_p"


def follow_mode(model: Any) -> fx.Node:
    """Returns the node that has the mode. An operator that alone was in `eval()` stays so."""
    uses = [
        (node, index)
        for node in model.graph.nodes
        if (schema := getattr(node.target, "_schema", None)) is not None
        for index, argument in enumerate(schema.arguments[: len(node.args)])
        if argument.name in _ARGUMENTS
        and (argument.name != "dropout_p" or node.args[index])  # Attention has no other sign.
    ]
    is_training = not uses or any(node.args[index] for node, index in uses)
    setattr(model, _TRAINING, is_training)
    graph = model.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        mode = graph.create_node("get_attr", _TRAINING)
    for node, index in uses:
        given, node.target = node.args[index], node.target.overloadpacket
        if not isinstance(given, bool):
            with graph.inserting_before(node):
                node.update_arg(index, graph.call_function(operator.mul, (mode, given)))
        elif given or not is_training:
            node.update_arg(index, mode)
    return mode


def is_training(model: fx.GraphModule) -> bool:
    return getattr(model, _TRAINING)


def end_training(model: fx.GraphModule) -> None:
    if model.graph.find_nodes(op="get_attr", target=_TRAINING):
        setattr(model, _TRAINING, False)
