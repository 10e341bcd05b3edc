"""Rules, which say how the sites of each layer are quantized."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from nuq_observers._support import ao
from nuq_observers.model.config import stays_float
from nuq_observers.model.entries import NAME, REGEX, TYPE, Entry, require_used
from nuq_observers.model.sites import layer_weights
from nuq_observers.nn import members, names
from nuq_observers.nn.attention import MIX, SCORES
from nuq_observers.nn.kinds import experts, kind_of, weight_names
from nuq_observers.nn.layers import holds_a_matrix
from nuq_observers.nn.operands import MATMUL_METHODS, MATMULS, OTHER, SDPA
from nuq_observers.nn.watching import may_multiply

_ALL_KINDS = SCORES, MIX, OTHER
_COVERED = (
    "A QConfig covers Linear, Conv, ConvTranspose, Conv1D, recurrent and attention layers, and "
    "experts. An Embedding, matmul and scaled_dot_product_attention need their own entries in a "
    "QConfigMapping."
)


class Place(NamedTuple):
    """A module, as rules see it.

    Attributes:
        classes: its own, and then those of the modules around it.
        inherits: False for an Embedding, which takes only a rule that names it.
    """

    aliases: list[str]
    classes: list[type]
    inherits: bool = True

    @classmethod
    def of(cls, model: nn.Module, aliases: list[str]) -> "Place":
        inherits = not kind_of(model.get_submodule(aliases[0])).must_be_named
        paths = [*names.lineage(aliases[0]), ""] if inherits else aliases[:1]
        return cls(aliases, [type(model.get_submodule(path)) for path in paths], inherits)

    def is_layer(self, entry: Entry) -> bool:
        """Whether the entry names this very module, and it has both weights and products."""
        is_own = entry.method == NAME and entry.key in self.aliases
        return is_own and any(issubclass(own, nn.MultiheadAttention) for own in self.classes[:1])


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
        for order in () if is_traced else qconfig.module_name_object_type_order_qconfigs:
            raise ValueError(
                f"set_module_name_object_type_order{order} needs a graph that prepare_fx traced: "
                "use set_module_name"
            )
        by_name = qconfig.module_name_qconfigs, qconfig.module_name_regex_qconfigs
        return cls(skip, *by_name, qconfig.object_type_qconfigs, qconfig.global_qconfig)

    @property
    def entries(self) -> dict[Entry, Any]:
        tables = {NAME: self.paths, REGEX: self.patterns, TYPE: self.operations}
        return {Entry(method, key): own[key] for method, own in tables.items() for key in own}

    def matches(self, place: Place) -> Iterator[tuple[Entry, Any]]:
        """The entries that reach a place, with their QConfigs. The first prevails."""
        for alias in place.aliases:
            for path in [*names.lineage(alias), ""] if place.inherits else [alias]:
                if path in self.paths:
                    yield Entry(NAME, path), self.paths[path]
        for pattern, qconfig in self.patterns.items():
            if any(re.match(pattern, alias) for alias in place.aliases):
                yield Entry(REGEX, pattern), qconfig
        for cls in (base for own in place.classes for base in own.__mro__):
            if cls in self.operations:
                yield Entry(TYPE, cls), self.operations[cls]

    def reaching(self, places: Iterable[Place]) -> set[Entry]:
        return {entry for place in places for entry, _ in self.matches(place)}

    def at(self, place: Place) -> Any:
        fallback = self.default if place.inherits else None
        return next((qconfig for _, qconfig in self.matches(place)), fallback)

    def for_layer(self, model: nn.Module, aliases: list[str]) -> Any:
        return self.at(Place.of(model, aliases))

    def for_products(self, place: Place) -> dict[str, Any]:
        """What builds the operands' quantizers, for each kind of product that gets any.

        Only an entry for a function turns them on. A module's name then prevails, as in torch.ao.
        """
        asked = self.products()
        chosen = {kind: own for entry, own in asked.items() for kind in kinds_of(entry)}
        chosen = {kind: own for kind, own in chosen.items() if own is not None}
        for entry, qconfig in self.matches(place):
            # The QConfig of a class, or of a layer itself, is meant for weights and their inputs.
            if qconfig is None or not (entry.method == TYPE or place.is_layer(entry)):
                chosen = dict.fromkeys(chosen, qconfig)
                break
        found = {kind: getattr(own, "activation", None) for kind, own in chosen.items()}
        return {k: own for k, own in found.items() if not stays_float(own, "activation")}

    def products(self) -> dict[Entry, Any]:
        """The entries for products. One for attention comes last, and prevails."""
        found = {entry: own for entry, own in self.entries.items() if kinds_of(entry)}
        first: dict[tuple[str, ...], Entry] = {}
        for entry, qconfig in found.items():
            if qconfig is not None and stays_float(qconfig.activation, "activation"):
                raise ValueError(
                    f"the QConfigMapping's entry {entry} has no activation observer, and both "
                    "operands of such a product are activations"
                )
            if found[other := first.setdefault(kinds_of(entry), entry)] != qconfig:
                raise ValueError(
                    f"the QConfigMapping's entries {other} and {entry} mean the same product, "
                    "and differ"
                )
        return dict(sorted(found.items(), key=lambda item: -len(kinds_of(item[0]))))

    def select_products(self, model: nn.Module) -> dict[str, tuple[dict[str, Any], Any]]:
        """For each module: `for_products`, and the entries that wait for kinds of product there."""
        places, chosen = self._product_places(model), {}
        if not places:
            return {}
        skipped = names.skipped(names.aliases(model), self.skip) | adapters(model)
        settled = self.reaching(layer_places(model))
        for place in places:
            if skipped.isdisjoint(place.aliases) and (constructors := self.for_products(place)):
                named = (item for item in self.matches(place) if item[0].method != TYPE)
                waiting = {
                    str(entry): kinds_of(entry) or _ALL_KINDS
                    for entry, qconfig in (*self.products().items(), *named)
                    if qconfig is not None and entry not in settled
                }
                chosen[place.aliases[0]] = constructors, waiting
        return chosen

    def check(
        self, model: nn.Module, used: Iterable[Entry], can: str, others: Iterable[str] = ()
    ) -> None:
        """Refuses the entries that are not `used`. `others` are names, but not of modules."""
        layers = (alias for place in layer_places(model) for alias in place.aliases)
        around = {outer for alias in layers for outer in names.lineage(alias)}
        modules = {n: n in around or not n for n, _ in model.named_modules(remove_duplicate=False)}
        require_used(self.entries, set(used), dict.fromkeys(others, False) | modules, can)

    def select(self, model: nn.Module) -> dict[str, Any]:
        """The QConfig of each layer to quantize, by its first name."""
        modules, products = names.aliases(model), self.select_products(model)
        skipped = names.skipped(modules, self.skip) | adapters(model)
        named = (e for e in self.reaching(self._product_places(model)) if e.method != TYPE)
        used = *self.reaching(layer_places(model)), *named, *(self.products() if products else ())
        self.check(model, used, _COVERED)
        chosen, unsupported = {}, []
        for module, aliases in modules.items():
            qconfig = None if skipped.intersection(aliases) else self.for_layer(model, aliases)
            if qconfig is not None and weight_names(module):
                chosen[aliases[0]] = qconfig
            elif qconfig is not None and holds_a_matrix(module):
                unsupported.append(aliases[0])
        if not (chosen := without_float_ties(model, chosen)) and not products:
            raise ValueError(f"no layer was selected. {_COVERED} Check skip= too.")
        warn_unsupported(model, unsupported, ". Name them in skip= to silence this")
        return chosen

    def as_mapping(self, model: nn.Module) -> Any:
        """A QConfigMapping that treats products as these rules do, once it names every layer."""
        mapping = ao.QConfigMapping()
        if self._product_places(model):
            skipped = dict.fromkeys(sorted(names.skipped(names.aliases(model), self.skip)))
            mapping.module_name_qconfigs.update({**self.paths, **skipped})
            mapping.module_name_regex_qconfigs.update(self.patterns)
            mapping.object_type_qconfigs.update(self.operations)
        return mapping

    def _product_places(self, model: nn.Module) -> list[Place]:
        modules = names.aliases(model) if any(self.products().values()) else {}
        return [Place.of(model, own) for module, own in modules.items() if may_multiply(module)]


def kinds_of(entry: Entry) -> tuple[str, ...]:
    """The kinds of product that an entry asks for. Attention counts however it is written."""
    if entry.method != TYPE:
        return ()
    if entry.key is SDPA:
        return SCORES, MIX
    return _ALL_KINDS if entry.key in MATMULS or entry.key in MATMUL_METHODS else ()


def layer_places(model: nn.Module) -> list[Place]:
    return [Place.of(model, own) for m, own in names.aliases(model).items() if weight_names(m)]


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
