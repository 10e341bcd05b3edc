"""Decides which layers of a model get which QConfig."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from nuq_observers.flows.config import stays_float
from nuq_observers.nn import names
from nuq_observers.nn.kinds import experts, kind_of, weight_names
from nuq_observers.nn.layers import holds_a_matrix


def select(model: nn.Module, qconfig: Any, skip: str | Iterable[str]) -> dict[str, Any]:
    """The QConfig of each layer to quantize, by its first name."""
    require_qconfig(qconfig)
    modules = names.aliases(model)
    skipped = names.skipped(modules, skip) | adapters(model)
    check_mapping(qconfig, [name for aliases in modules.values() for name in aliases])

    chosen, unsupported = {}, []
    for module, aliases in modules.items():
        config = None if skipped.intersection(aliases) else look_up(qconfig, model, aliases)
        if config is None:
            continue
        if weight_names(module):
            chosen[aliases[0]] = config
        elif holds_a_matrix(module):
            unsupported.append(aliases[0])
    chosen = without_float_ties(model, chosen)
    if not chosen:
        raise ValueError(
            "no layer was selected. A QConfig covers Linear, Conv, ConvTranspose, Conv1D, "
            "recurrent and attention layers, and experts; an Embedding needs a QConfigMapping. "
            "Check skip= too."
        )
    warn_unsupported(model, unsupported, ". Name them in skip= to silence this")
    return chosen


def warn_unsupported(model: nn.Module, layers: list[str], advice: str) -> None:
    routers = set(experts.routers(model)) if layers else set()  # They are meant to stay float.
    names.warn_float(
        [n for n in layers if n not in routers], "their types are not supported" + advice
    )


def adapters(model: nn.Module) -> set[str]:
    """The modules that PEFT trains and saves on its own. They stay float."""
    return {
        inner
        for name, module in model.named_modules()
        for key in getattr(type(module), "adapter_layer_names", ())
        if isinstance(container := module._modules.get(key), nn.Module)
        for inner, _ in container.named_modules(prefix=names.join(name, key))
    }


def without_float_ties(model: nn.Module, chosen: dict[str, Any]) -> dict[str, Any]:
    """`chosen`, less the layers that share a weight with something that stays float."""
    weights = {
        name: layer_weights(name, model.get_submodule(name))
        for name in chosen
        if not stays_float(chosen[name].weight, "weight")
    }
    dropped: list[str] = []
    while True:
        floats = {
            id(parameter)
            for name, module in model.named_modules()
            for key, parameter in module._parameters.items()
            if key not in weights.get(name, ())
        }
        tied = [
            name for name, own in weights.items() if not floats.isdisjoint(map(id, own.values()))
        ]
        if not tied:
            break
        dropped += tied
        weights = {name: own for name, own in weights.items() if name not in tied}
    names.warn_float(
        dropped,
        "each shares its weight with a layer that does. Name them in skip= to silence this, or "
        "name both layers in a QConfigMapping to quantize them",
    )
    return {name: config for name, config in chosen.items() if name not in dropped}


def layer_weights(name: str, layer: nn.Module) -> dict[str, nn.Parameter]:
    weights = {}
    for key in weight_names(layer):
        weight = layer._parameters.get(key)
        if weight is None or isinstance(weight, nn.UninitializedParameter):
            raise ValueError(
                f"{key} of layer {name!r} is not a plain parameter. Remove its parametrization or "
                "pruning, run a lazy layer once, or leave it float with skip=."
            )
        weights[key] = weight
    return weights


def is_qconfig(config: Any) -> bool:
    return isinstance(config, tuple) and hasattr(config, "weight") and hasattr(config, "activation")


def require_qconfig(qconfig: Any) -> None:
    if not (hasattr(qconfig, "global_qconfig") or is_qconfig(qconfig)):
        raise TypeError(
            f"qconfig must be a QConfig or a QConfigMapping, got {qconfig!r}. Make one as in "
            "nuq.qconfig(nuq.OptimalObserver.with_args(bits=4))."
        )


def check_mapping(mapping: Any, known: list[str]) -> None:
    if is_qconfig(mapping):
        return
    if mapping.module_name_object_type_order_qconfigs:
        raise ValueError(
            "set_module_name_object_type_order needs a traced graph: use set_module_name"
        )
    if unknown := [name for name in mapping.module_name_qconfigs if name not in known]:
        raise ValueError(
            f"the QConfigMapping names {unknown[0]!r}, and the model has no such module"
        )


def look_up(mapping: Any, model: nn.Module, aliases: list[str]) -> Any:
    """By torch.ao's order of priority: name, regex, type, global. An Embedding must be named."""
    inherits = not kind_of(model.get_submodule(aliases[0])).must_be_named
    if is_qconfig(mapping):
        return mapping if inherits else None
    for alias in aliases:
        for name in [*names.lineage(alias), ""] if inherits else [alias]:
            if name in mapping.module_name_qconfigs:
                return mapping.module_name_qconfigs[name]
    for pattern, config in mapping.module_name_regex_qconfigs.items():
        if any(re.match(pattern, alias) for alias in aliases):
            return config
    for name in [*names.lineage(aliases[0]), ""] if inherits else aliases[:1]:
        for cls in type(model.get_submodule(name)).__mro__:
            if cls in mapping.object_type_qconfigs:
                return mapping.object_type_qconfigs[cls]
    return mapping.global_qconfig if inherits else None
