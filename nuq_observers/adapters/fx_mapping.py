"""Reads the QConfigMapping of a running `prepare_fx`: for its products, and for unused entries.

That function has no place for another library's pass. But it builds a GraphModule after fusing and
before it inserts observers, and the hook of `binding` sees it do so.
"""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

from nuq_observers._support.pickling import pickled
from nuq_observers.adapters import graph_products
from nuq_observers.model import config, entries
from nuq_observers.model.entries import TYPE, Entry
from nuq_observers.model.rules import Place, Rules, kinds_of, layer_places
from nuq_observers.nn.attention import SCORES
from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.names import lineage
from nuq_observers.observers.base import quantizer_of
from nuq_observers.observers.factory import Factory

_CALLERS = (
    ("torch.fx.graph_module", "__init__"),
    ("torch.ao.quantization.fx.fuse", "fuse"),
    ("torch.ao.quantization.quantize_fx", "_prepare_fx"),
)
_SEEN = "_nuq_seen"
_COVERED = "prepare_fx quantizes the nodes that its backend_config has patterns for."


def on_new_graph_module(fused: fx.GraphModule) -> None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    stack = {(f.f_globals.get("__name__"), f.f_code.co_name): f for f in reversed(list(frames))}
    if not all(caller in stack for caller in _CALLERS):
        return
    building, _, call = (stack[caller].f_locals for caller in _CALLERS)
    traced, mapping = call["graph_module"], call["qconfig_mapping"]
    if _SEEN in vars(traced) or not hasattr(mapping, "global_qconfig"):
        return
    vars(traced)[_SEEN] = True
    rules, scopes = Rules.of(mapping, is_traced=True), call["tracer"].node_name_to_scope
    order = mapping.module_name_object_type_order_qconfigs
    if not any(map(entries.is_ours, (rules.default, *rules.entries.values(), *order.values()))):
        return
    model = call["model"]
    _tag_weights(mapping)

    def place_of(node: fx.Node) -> Place:
        return Place.of(model, [scopes.get(node.name, [""])[0]])

    for name, module in traced.named_modules():
        if isinstance(module, nn.MultiheadAttention) and rules.for_products(
            Place.of(model, [name])
        ):
            raise ValueError(
                f"prepare_fx does not trace into {name!r}, so the QConfigMapping's entry "
                f"{[*rules.products()][-1]} cannot reach its products: use nuq.prepare"
            )
    known = _patterned(call["backend_config"])
    used = _used(traced, rules, order, scopes, known)
    found = graph_products.plan(traced, building["graph"], rules, place_of, used)
    rules.check(model, used, _COVERED)
    modules: dict[fx.Node, nn.Module] = dict(_inside_attention(traced, found, known))
    for node, own in found.items():
        modules[node] = graph_products.Product(traced, node, *own, call["is_qat"])
        modules[node].train(model.training)
    for node, module in modules.items():
        name = graph_products.call_module(node)
        for owner in (traced, fused):  # Torch copies from the first what it has not yet met.
            owner.add_module(name, module)


def _tag_weights(mapping: Any) -> None:
    """Torch would pass by each layer whose weight's observer has the dtype of an activation.

    It reads the caller's own mapping, which means the same afterwards.
    """

    def tagged(qconfig: Any) -> Any:
        weight = getattr(qconfig, "weight", None)
        observer = config.observer_of(weight()) if isinstance(weight, Factory | type) else None
        if observer is None or quantizer_of(observer).role is not None:
            return qconfig
        return qconfig._replace(weight=config.qconfig(weight).weight)

    mapping.global_qconfig = tagged(mapping.global_qconfig)
    for table in (own for own in vars(mapping).values() if isinstance(own, dict)):
        table.update({key: tagged(qconfig) for key, qconfig in table.items()})


@pickled
class _Unobserved(nn.Module):
    """A function or a module that torch's patterns do not recognise."""

    def __init__(self, step: Any) -> None:
        super().__init__()
        self.step = step

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.step(*args, **kwargs)


def _inside_attention(traced: Any, found: Any, known: list[Any]) -> Iterator[tuple[Any, nn.Module]]:
    """Torch would round the scores on their way to the softmax, and with them the mask."""
    pending = [user for node, own in found.items() if own[0] == [SCORES] for user in node.users]
    seen = set(found)
    while pending:
        if (node := pending.pop()) in seen or graph_products.name_of(
            traced, node
        ) in graph_products.ENDS:
            continue
        seen.add(node)
        pending += node.users
        if node.op == "call_module":
            if type(step := traced.get_submodule(node.target)) in known and not weight_names(step):
                yield node, _Unobserved(step)
        elif node.target in known:
            yield (
                node,
                _Unobserved(
                    getattr(Tensor, node.target) if node.op == "call_method" else node.target
                ),
            )


def _patterned(backend: Any) -> list[Any]:
    """The classes, functions and methods that torch quantizes."""
    from torch.ao.quantization.backend_config import get_native_backend_config

    configs = (backend if hasattr(backend, "configs") else get_native_backend_config()).configs
    return pytree.tree_leaves([own.pattern or own._pattern_complex_format for own in configs])


def _used(traced: Any, rules: Rules, order: Any, scopes: Any, known: list[Any]) -> set[Entry]:
    """The entries that torch itself will apply to some node."""
    nodes = []
    for node in (node for node in traced.graph.nodes if node.op.startswith("call")):
        path, around = scopes.get(node.name, ("", None))
        if node.op == "call_module":
            nodes.append((node.target, type(traced.get_submodule(node.target)), None))
        else:
            nodes.append((path, node.target, around))
    for path, kind, index in order:
        own = (p.rpartition(".")[0] if isinstance(k, type) else p for p, k, _ in nodes if k == kind)
        if list(own).count(path) <= index or kind not in known:
            raise ValueError(
                f"the QConfigMapping's entry set_module_name_object_type_order{path, kind, index} "
                f"matches nothing that can be quantized. {_COVERED}"
            )
    nodes = [node for node in nodes if node[1] in known]
    used = rules.reaching(Place([path], []) for path, _, _ in nodes)
    used |= {Entry(TYPE, kind) for _, *kinds in nodes for kind in kinds}
    # Its fused classes and those of QAT appear only later.
    used |= {e for e in rules.entries if getattr(e.key, "__module__", "").startswith("torch.ao.")}
    leaves = {node.target for node in traced.graph.find_nodes(op="call_module")}
    layers = (p for p in layer_places(traced) if leaves.intersection(lineage(p.aliases[0])))
    return {entry for entry in used | rules.reaching(layers) if not kinds_of(entry)}
