"""Tells the quantizers on the edges of a graph where their channels are."""

import copy
import re
from typing import Any

from torch import fx, nn

from nuq_observers._support.pickling import pickled
from nuq_observers.adapters import graphs
from nuq_observers.adapters.graph_products import name_of
from nuq_observers.model import channels, config
from nuq_observers.nn.equalization import ACTIVATION
from nuq_observers.observers.equalizer import Channels

# Functions, methods and classes, in lower case and without underscores. Broadcasting aligns shapes
# at their ends, so arithmetic keeps the channels of either operand.
_KEEPING = re.compile(
    r"i?(add|sub|mul|truediv|div)|(leaky|p)?relu6?|[cgs]?elu|silu|mish|(hard)?(swish|sigmoid|tanh)"
    r"|clamp|dropout.*|identity|contiguous|clone|detach|(sync)?(batch|group|layer|instance)norm.*"
)
_SPATIAL = re.compile(r".*pool\dd|interpolate|upsample.*")
# These only move or pick values, so what was rounded stays so.
_MOVING = re.compile(
    r"view|reshape|flatten|permute|transpose|(un)?squeeze|repeat.*|narrow|pixel(un)?shuffle"
    r"|contiguous|detach|identity|dropout|maxpool\dd"
)
_JOINING = "cat", "concat", "concatenate", "stack"


def of_product(model: fx.GraphModule, node: Any, side: str) -> Channels | None:
    """Those of a linear or a convolution function with a constant weight."""
    name = name_of(model, node)
    place = 2 if name == "addmm" else 1
    if not re.fullmatch(r"linear|addmm|conv(_transpose)?\dd", name) or len(node.args) <= place:
        return None
    if not graphs.is_constant(source := node.args[place]):
        return None
    while _quantizer(model, source) is not None:  # It must not see a call.
        source = source.args[0]
    if len(shape := graphs.constant(model, source).shape) < 2:
        return None
    groups = node.args[6] if len(node.args) > 6 else node.kwargs.get("groups", 1)
    is_first = (side == "input") == bool(graphs.transposed_groups(node))
    length = shape[0] if is_first else shape[1] * groups
    return Channels(length, 1 - len(shape)) if isinstance(length, int) else None


def expect(model: fx.GraphModule) -> None:
    """For `prepare_fx`, once its observers stand.

    It repeats an observer after a reshape and its kin, where the channels may lie elsewhere. Those
    calls would change nothing, and are dropped. After any other such step a copy takes over.
    """
    nodes = [n for n in model.graph.nodes if config.observer_of(_quantizer(model, n))]
    nodes = [node for node in nodes if not graphs.is_constant(node)]
    modules = {node: _quantizer(model, node) for node in nodes}
    # The parts of a concatenation have other channels than the whole, and must share its levels.
    joined = {modules[node] for node in nodes if name_of(model, node.args[0]) in _JOINING}
    known: dict[fx.Node, Channels | None] = {}
    for node in model.graph.nodes:
        known[node] = _produced(model, node, known) or _consumed(model, node)
    first: dict[nn.Module, tuple[Channels | None, nn.Module]] = {}
    for node, module in modules.items():
        if module in joined:
            continue
        if module not in first:
            spare = copy.deepcopy(module)
            has_units = channels.expect(module, known[node])
            first[module] = known[node] if has_units else None, spare
        elif first[module][0] not in (None, known[node]):
            setattr(model, node.target, _stand_in(model, node, first[module][1], known[node]))


def _stand_in(model: fx.GraphModule, node: Any, spare: nn.Module, own: Channels | None) -> Any:
    step = node.args[0]
    if _MOVING.fullmatch(_name(model, step)) and _is_rounded(step.all_input_nodes[0]):
        passing = nn.Identity()
        passing.register_load_state_dict_pre_hook(_drop_repeated_state)
        return passing
    channels.expect(twin := copy.deepcopy(spare), own)
    return twin


@pickled
def _drop_repeated_state(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Releases 0.1 and 0.2 stored a shared observer under each of its names."""
    for key in [key for key in state if key.startswith(prefix)]:
        del state[key]


def _produced(model: fx.GraphModule, node: Any, known: dict[fx.Node, Any]) -> Channels | None:
    if (own := _of_node(model, node, "output")) is not None:
        return own
    name, given = _name(model, node), (known[source] for source in node.all_input_nodes)
    if (own := next(filter(None, given), None)) is None:
        return None
    keeps = _KEEPING.fullmatch(name) or (own.axis < -1 and _SPATIAL.fullmatch(name))
    return own if keeps or _quantizer(model, node) is not None else None


def _consumed(model: fx.GraphModule, node: fx.Node) -> Channels | None:
    users = (user for user in node.users if _input(model, user) is node)
    return next(filter(None, (_of_node(model, user, "input") for user in users)), None)


def _input(model: fx.GraphModule, node: fx.Node) -> Any:
    place = int(name_of(model, node) == "addmm")
    return node.args[place] if len(node.args) > place else None


def _of_node(model: fx.GraphModule, node: Any, side: str) -> Channels | None:
    if node.op == "call_module":
        return channels.of_module(model.get_submodule(node.target), side)
    return of_product(model, node, side)


def _name(model: fx.GraphModule, node: fx.Node) -> str:
    return name_of(model, node).lower().replace("_", "")


def _quantizer(model: fx.GraphModule, node: Any) -> Any:
    module = model.get_submodule(node.target) if node.op == "call_module" else None
    return module if config.is_quantizer(module) else None


def _is_rounded(node: fx.Node) -> bool:
    """By an observer, or before the place of one that was dropped."""
    return node.op == "call_module" and str(node.target).startswith(ACTIVATION)
