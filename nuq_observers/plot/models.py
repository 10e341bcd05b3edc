"""Finds what there is to draw in a model, and leaves the model as it is."""

import contextlib
import dataclasses
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers._support.ranks import merge_across
from nuq_observers.adapters import eager, graphs
from nuq_observers.fit.distribution import Distribution
from nuq_observers.fit.record import record
from nuq_observers.fit.summary import Summary
from nuq_observers.formats import compute_dtype
from nuq_observers.model import config, conversion, sites
from nuq_observers.model.equalizing import folded_weight, shapes_weight
from nuq_observers.model.plan import Plan
from nuq_observers.model.sites import INPUT, Site
from nuq_observers.nn import ActivationQuantizer, PackedLayer, hooks, names
from nuq_observers.nn.activation import rounds
from nuq_observers.nn.fused import fused_layer
from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.layers import GraphWeight, holds_a_matrix
from nuq_observers.nn.offload import Weights
from nuq_observers.nn.packed import packed_weights
from nuq_observers.nn.replicas import copy_sharing
from nuq_observers.observers.base import quantizer_of
from nuq_observers.observers.factory import FloatObserver
from nuq_observers.observers.statistics import NoDataError
from nuq_observers.plot import activations, pictures
from nuq_observers.plot.pictures import Picture

HAS_HISTOGRAMS = "batches are for a converted model: a prepared one shows what it has observed"


@dataclasses.dataclass
class Panel:
    """One weight or activation.

    Attributes:
        side: "weight", "input", "output", or "activation" where that is not known.
        path: that of the module which gives it its place in the order.
        module, key: the layer and its weight's name, or the activation's quantizer.
        alias: that quantizer's own name, by which the report may know it.
    """

    name: str
    side: str
    path: str
    module: Any
    key: str = ""
    is_float: bool = False
    alias: str | None = None


class Inventory:
    """The panels of a model, in the order of its modules or of its graph."""

    def __init__(self, model: nn.Module) -> None:
        checks.module("model", model)
        if not any(_rounds(m) or isinstance(m, PackedLayer) for m in model.modules()):
            raise ValueError(
                "the model has no observers and no packed layers: pass the result of prepare, "
                "prepare_qat, convert or quantize_model"
            )
        self._is_prepared = is_prepared = any(map(config.is_quantizer, model.modules()))
        with alone_and_quiet():
            self._model = model = own_copy(model) if is_prepared else model
            found = list(_activations(model))
            planned = eager.plan(model, only=()).layers if is_prepared else {}
        order = _order(model)

        def place(panel: Panel) -> tuple[int, int]:
            # A fused pair comes before its layer, and yet its output comes after the weight.
            outer = panel.name == panel.path.rpartition(".")[0] and panel.side == "weight"
            known = (order[name] for name in names.lineage(panel.path)[outer:] if name in order)
            return next(known, len(order)), {"input": 0, "weight": 1}.get(panel.side, 2)

        self.panels = sorted([*found, *_weights(model, planned)], key=place)

    def pictures(self, panels: Sequence[Panel], batches: Iterable[Any] | None) -> list[Any]:
        """None stands for a quantizer that has seen no data."""
        if batches is not None and self._is_prepared:
            raise ValueError(HAS_HISTOGRAMS)
        quantizers = [panel.module for panel in panels if panel.side != "weight"]
        with torch.no_grad():
            seen = {} if batches is None else activations.observe(self._model, quantizers, batches)
        with alone_and_quiet():
            wanted = {panel.path for panel in panels if _needs_packing(panel)}
            plan = eager.plan(self._model, wanted) if wanted else Plan()
            source = Weights(self._model)
            return [
                seen[p.module] if p.module in seen else _picture(p, plan, source) for p in panels
            ]


def chosen(found: Sequence[Panel], patterns: str | Iterable[str]) -> list[Panel]:
    """Those that a name or a glob matches, and those inside a module that one matches."""
    own = [panel.name for panel in found]
    known = own + [panel.alias for panel in found if panel.alias]
    kept = names.matching(known, patterns, "only", "layer", own[len(own) // 2])
    return [panel for panel in found if panel.name in kept or panel.alias in kept]


@contextlib.contextmanager
def alone_and_quiet() -> Iterator[None]:
    """Often one rank alone draws. Conversion warns of float layers, which the figure names."""
    with torch.no_grad(), merge_across(None), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _rounds(module: nn.Module) -> bool:
    return config.is_quantizer(module) or isinstance(module, ActivationQuantizer)


def own_copy(model: nn.Module) -> Any:
    """With observers of its own, as asking one for its levels may refit them."""
    stored = (buffer for m in model.modules() if not _rounds(m) for buffer in m.buffers(False))
    model = copy_sharing(model, [*model.parameters(), *stored])
    return graphs.with_plain_layers(model) if graphs.is_prepared_graph(model) else model


def _order(model: nn.Module) -> dict[str, int]:
    paths = [name for name, _ in model.named_modules()]
    if isinstance(model, fx.GraphModule):
        paths = [str(node.target) for node in model.graph.find_nodes(op="call_module")]
    return {path: index for index, path in enumerate(dict.fromkeys(paths))}


def _activations(model: nn.Module) -> Iterator[Panel]:
    """It takes observers off the model, so that conversion sees only what weights depend on."""
    sources = {}
    if isinstance(model, fx.GraphModule):
        for node in reversed(model.graph.find_nodes(op="call_module")):
            if node.all_input_nodes:
                source = node.all_input_nodes[0]
                name = str(source.target) if source.op == "call_module" else source.name
                sources[node.target] = name, "input" if source.op == "placeholder" else "output"
    found = sites.observed_activations(model)
    for site, module in found.items():
        if not shapes_weight(module):
            model.get_submodule(site.path).add_module(site.child, FloatObserver())
    for name, module in model.named_modules():
        if isinstance(module, ActivationQuantizer) and rounds(module):
            found[sites.activation_site(model, name)] = module
    for site, quantizer in found.items():
        own = names.join(site.path, site.child)
        if site.child == hooks.ACTIVATION:
            side = site.operand if site.operation == sites.FORWARD else sites.OUTPUT
            yield Panel(site.path, side, site.path, quantizer, alias=own)
        else:
            yield Panel(*sources.get(own, (own, "activation")), own, quantizer, alias=own)


def _weights(model: nn.Module, planned: Collection[str]) -> Iterator[Panel]:
    for path, layer in model.named_modules():
        name, outer = path, path.rpartition(".")[0]
        if fused_layer(model.get_submodule(outer)) is layer and outer in planned:
            name = outer  # Conversion puts it in the place of the pair with its ReLU.
        is_float = not isinstance(layer, PackedLayer) and name not in planned
        name = (layer.origin or name) if isinstance(layer, GraphWeight) else name
        keys = list(packed_weights(layer) or weight_names(layer))
        for key in keys or ["weight"] * (holds_a_matrix(layer) and not _rounds(layer)):
            own = name if key == "weight" else names.join(name, key)
            yield Panel(own, "weight", path, layer, key, is_float)


def _trained(panel: Panel) -> nn.Module | None:
    """The FakeQuantize of a weight."""
    return conversion.trained_quantizer(panel.module, sites.Site("", panel.key))


def _needs_packing(panel: Panel) -> bool:
    """Whether only conversion can tell its levels, or its histogram."""
    if panel.side != "weight" or isinstance(panel.module, PackedLayer):
        return False
    observer = config.observer_of(_trained(panel))
    if observer is None:
        return True
    quantizer = quantizer_of(observer)  # It may have taken its fit from another model.
    return quantizer.stored.exists and quantizer.statistics.summary.is_empty


def _picture(panel: Panel, plan: Plan, source: Weights) -> Picture | None:
    module, trained, planned = panel.module, _trained(panel), plan.layers
    if isinstance(module, PackedLayer) and panel.side == "weight":
        weight = packed_weights(module)[panel.key]
        return pictures.of_packed(weight.matrix, weight.basis)
    if not _needs_packing(panel):
        return of_quantizer(module if trained is None else trained)
    weight = (planned.get(panel.path) or planned[panel.path.rpartition(".")[0]]).weights[panel.key]
    packed = weight.matrix
    if trained is not None:  # It has no histogram.
        return pictures.of_packed(packed, weight.basis)
    units = getattr(plan.activations.get(Site(panel.path, INPUT)), "equalization", None)
    values = source.fetch(getattr(module, panel.key))
    matrix = weight.view.to_matrix(
        folded_weight(module, values, units if units and units.is_folded else None)
    )
    matrix = ops.above(matrix, packed.format, packed.minimum)
    blocks = packed.format.granularity.of(matrix.shape)
    unit = packed.scale.to(matrix.device, compute_dtype(matrix.dtype))
    record(summary := Summary(), matrix, blocks=blocks, unit=unit)
    return Picture(pictures.rows(packed.levels), Distribution.of(summary), "", "value / scale")


def of_quantizer(module: nn.Module) -> Picture | None:
    is_ours = isinstance(module, ActivationQuantizer) or config.observer_of(module) is not None
    try:
        return pictures.picture(module if is_ours else conversion.freeze(module))
    except NoDataError:
        return None
