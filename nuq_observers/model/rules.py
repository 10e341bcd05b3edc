"""Rules, which say how the sites of each layer are quantized."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from nuq_observers.model.config import stays_float
from nuq_observers.model.sites import layer_weights
from nuq_observers.nn import members, names
from nuq_observers.nn.kinds import experts, kind_of, weight_names
from nuq_observers.nn.layers import holds_a_matrix


@dataclasses.dataclass(frozen=True)
class Rules:
    """Each gives a QConfig, or None for float. They count in the order of these attributes.

    Attributes:
        skip: names and globs of modules that stay float.
        paths: by the path of a module, or of one around it.
        patterns: by a regular expression on that path.
        operations: by the class of a module, or by a function.
    """

    skip: tuple[str, ...] = ()
    paths: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    patterns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    operations: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
    default: Any = None

    @classmethod
    def of(cls, qconfig: Any, skip: str | Iterable[str] = (), is_traced: bool = False) -> "Rules":
        """From a QConfig, a QConfigMapping, or rules."""
        skip = (skip,) if isinstance(skip, str) else tuple(skip)
        if isinstance(qconfig, cls):
            return dataclasses.replace(qconfig, skip=skip + qconfig.skip)
        if is_qconfig(qconfig):
            return cls(skip, default=qconfig)
        if not hasattr(qconfig, "global_qconfig"):
            raise TypeError(
                f"qconfig must be a QConfig or a QConfigMapping, got {qconfig!r}. Make one as in "
                "nuq.qconfig(nuq.OptimalObserver.with_args(bits=4))."
            )
        if qconfig.module_name_object_type_order_qconfigs and not is_traced:
            raise ValueError(
                "set_module_name_object_type_order needs a traced graph: use set_module_name"
            )
        by_name = qconfig.module_name_qconfigs, qconfig.module_name_regex_qconfigs
        return cls(skip, *by_name, qconfig.object_type_qconfigs, qconfig.global_qconfig)

    def check(self, known: Collection[str]) -> None:
        if unknown := [path for path in self.paths if path not in known]:
            raise ValueError(
                f"the QConfigMapping names {unknown[0]!r}, and the model has no such module"
            )

    def for_layer(self, model: nn.Module, aliases: list[str]) -> Any:
        """An Embedding takes only a rule that names it."""
        inherits = not kind_of(model.get_submodule(aliases[0])).must_be_named
        for alias in aliases:
            for path in [*names.lineage(alias), ""] if inherits else [alias]:
                if path in self.paths:
                    return self.paths[path]
        for pattern, qconfig in self.patterns.items():
            if any(re.match(pattern, alias) for alias in aliases):
                return qconfig
        for path in [*names.lineage(aliases[0]), ""] if inherits else aliases[:1]:
            for cls in type(model.get_submodule(path)).__mro__:
                if cls in self.operations:
                    return self.operations[cls]
        return self.default if inherits else None

    def select(self, model: nn.Module) -> dict[str, Any]:
        """The QConfig of each layer to quantize, by its first name."""
        modules = names.aliases(model)
        skipped = names.skipped(modules, self.skip) | adapters(model)
        self.check({name for aliases in modules.values() for name in aliases})
        chosen, unsupported = {}, []
        for module, aliases in modules.items():
            qconfig = None if skipped.intersection(aliases) else self.for_layer(model, aliases)
            if qconfig is not None and weight_names(module):
                chosen[aliases[0]] = qconfig
            elif qconfig is not None and holds_a_matrix(module):
                unsupported.append(aliases[0])
        if not (chosen := without_float_ties(model, chosen)):
            raise ValueError(
                "no layer was selected. A QConfig covers Linear, Conv, ConvTranspose, Conv1D, "
                "recurrent and attention layers, and experts; an Embedding needs a QConfigMapping. "
                "Check skip= too."
            )
        warn_unsupported(model, unsupported, ". Name them in skip= to silence this")
        return chosen


def warn_unsupported(model: nn.Module, layers: list[str], advice: str) -> None:
    routers = set(experts.routers(model)) if layers else set()  # They are meant to stay float.
    others = [name for name in layers if name not in routers]
    names.warn_float(others, "their types are not supported" + advice)


def adapters(model: nn.Module) -> set[str]:
    """The modules that PEFT trains and saves on its own. They stay float."""
    return {
        inner
        for name, module in model.named_modules()
        for key in getattr(type(module), "adapter_layer_names", ())
        if isinstance(container := getattr(module, key, None), nn.Module)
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
            for key, parameter in members.parameters(module).items()
            if key not in weights.get(name, ())
        }
        tied = [name for name, own in weights.items() if floats & set(map(id, own.values()))]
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


def is_qconfig(config: Any) -> bool:
    return isinstance(config, tuple) and hasattr(config, "weight") and hasattr(config, "activation")
