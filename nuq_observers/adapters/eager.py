"""Finds the sites of a model that was prepared in eager mode, by torch.ao or by us."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

from torch import nn

from nuq_observers.model import config, products, sites
from nuq_observers.model.conversion import plan_conversion, trained_quantizer
from nuq_observers.model.plan import Plan
from nuq_observers.model.rules import adapters, warn_unsupported, without_float_ties
from nuq_observers.model.sites import Site
from nuq_observers.nn import PackedLayer
from nuq_observers.nn.fused import fused_layer, refuse_stock_attention
from nuq_observers.nn.kinds import kind_of, weight_names
from nuq_observers.nn.layers import holds_a_matrix
from nuq_observers.nn.names import warn_float
from nuq_observers.qat import FakeQuantize


def plan(prepared: nn.Module, only: Collection[str] | None = None) -> Plan:
    """As `plan_conversion`. A layer that torch.ao fused with a ReLU takes the place of the pair."""
    refuse_stock_attention(prepared)
    layers: Any = {name: prepared.get_submodule(name) for name in _layers_to_pack(prepared)}
    constructors = {
        Site(name, key): getattr(getattr(layer, "qconfig", None), "weight", None)
        for name, layer in layers.items()
        for key in sites.layer_weights(name, layer)
    }
    result = plan_conversion(prepared, constructors, only)
    result.operands = products.layout(prepared)
    for name in list(result.layers):
        if _is_layer_then_relu(prepared.get_submodule(outer := name.rpartition(".")[0])):
            result.layers[outer] = dataclasses.replace(result.layers.pop(name), fused_relu=True)
    return result


def _asks_for_packing(layer: nn.Module, layer_config: Any, inherited: Any) -> bool:
    if layer_config is None or config.stays_float(layer_config.weight, "weight"):
        return False
    # torch.ao hands a qconfig to every module. An Embedding must have been given its own.
    named = inherited is not None and inherited.weight != layer_config.weight
    return sites.is_marked(layer) or named or not kind_of(layer).must_be_named


def _layers_to_pack(model: nn.Module) -> list[str]:
    trained: list[str] = []
    unsupported: list[str] = []
    others: dict[str, Any] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLayer) or config.is_quantizer(layer):
            continue
        keys, layer_config = weight_names(layer), getattr(layer, "qconfig", None)
        inherited = getattr(model.get_submodule(name.rpartition(".")[0]), "qconfig", None)
        if any(trained_quantizer(model, Site(name, key)) for key in keys):
            trained.append(name)
        elif keys and _asks_for_packing(layer, layer_config, inherited):
            others[name] = layer_config
        elif not keys and holds_a_matrix(layer) and _asks_for_packing(layer, layer_config, None):
            unsupported.append(name)
    warn_unsupported(model, unsupported, "")
    replaced = [name for name in _replaced_layers(model) if trained or name not in others]
    warn_float(replaced, "they were put in after prepare. Change the model first, then prepare it")
    reason = "torch.ao's prepare_qat left them out of training. nuq.prepare_qat covers them"
    if trained:
        warn_float([name for name in others if name not in replaced], reason)
        return trained
    stock = [name for name in others if not sites.is_marked(model.get_submodule(name))]
    built = (others[name].weight() for name in stock)
    if (
        stock
        and model.training
        and any(isinstance(m, FakeQuantize) for m in (*built, *model.modules()))
    ):
        warnings.warn(
            "no weight was fake-quantized in training, so all are fitted now.", stacklevel=2
        )
    of_peft = adapters(model)
    others = {name: own for name, own in others.items() if name not in of_peft}
    return list(without_float_ties(model, others))


def _replaced_layers(model: nn.Module) -> list[str]:
    modules = dict(model.named_modules())
    if (paths := sites.marked_paths(model)) is not None:
        present = (path for path in paths if path in modules)
        return [path for path in present if not any(map(sites.is_marked, modules[path].modules()))]
    return [  # torch.ao's prepare hands a qconfig, or None, to every module that it meets.
        name
        for name, layer in modules.items()
        if weight_names(layer)
        and not isinstance(layer, PackedLayer)
        and "qconfig" not in vars(layer)
        and vars(modules[name.rpartition(".")[0]]).get("qconfig") is not None
    ]


def _is_layer_then_relu(module: nn.Module) -> bool:
    """Whether torch.ao fused these two, and observed only their joint output."""
    if fused_layer(module) is None or getattr(module, "qconfig", None) is None:
        return False
    rest = [child for child in module.children() if not config.is_quantizer(child)][1:]
    return type(module).forward is nn.Sequential.forward and [type(m) for m in rest] == [nn.ReLU]
