"""Where quantizers act, and how a prepared model holds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from nuq_observers._support import ao
from nuq_observers.model import config
from nuq_observers.nn import hooks, members
from nuq_observers.nn.kinds import kind_of, never_called, weight_names
from nuq_observers.nn.names import join
from nuq_observers.nn.rounding import WEIGHT_SUFFIX
from nuq_observers.observers.factory import for_weight

FORWARD, INPUT, OUTPUT = "forward", "input", "output"
# The first tells our choice of a layer from torch.ao's, which hands a qconfig to every module. The
# second is on the model, so that conversion can tell which layers have been replaced since.
_CHOSEN, _CHOSEN_PATHS = "_nuq_selected", "_nuq_selected_names"


class Site(NamedTuple):
    """One operand of one operation in a module.

    Attributes:
        operand: `INPUT`, `OUTPUT`, or the name of a weight.
        operation: `FORWARD`, or the child to which the module itself passes the operand.
    """

    path: str
    operand: str
    operation: str = FORWARD

    @classmethod
    def of_activation(cls, name: str, side: str | None) -> "Site":
        """From its quantizer's name, and the side on which a hook runs that, if one does."""
        path, _, child = name.rpartition(".")
        return cls(path, INPUT, child) if side is None else cls(path, side)

    @property
    def is_weight(self) -> bool:
        return self.operand not in (INPUT, OUTPUT)

    @property
    def child(self) -> str:
        """The name under which the module holds the quantizer. torch.ao's tools know these."""
        if self.operation != FORWARD:
            return self.operation
        return self.operand + WEIGHT_SUFFIX if self.is_weight else hooks.ACTIVATION

    def quantizer_in(self, model: nn.Module) -> Any:
        return members.children(model.get_submodule(self.path)).get(self.child)


def of_layers(model: nn.Module, chosen: dict[str, Any]) -> dict[Site, Any]:
    """What builds the quantizer of each site, from each layer's QConfig."""
    found, uncalled = {}, never_called(model)
    for path, qconfig in chosen.items():
        layer = model.get_submodule(path)
        has_input = kind_of(layer).inputs and layer not in uncalled
        if has_input and not config.stays_float(qconfig.activation, "activation"):
            found[Site(path, INPUT)] = qconfig.activation
        if not config.stays_float(qconfig.weight, "weight"):
            for key in layer_weights(path, layer):
                found[Site(path, key)] = for_weight(qconfig.weight, key)
    return found


def weights_by_layer(by_site: Mapping[Site, Any]) -> dict[str, dict[str, Any]]:
    layers: dict[str, dict[str, Any]] = {}
    for site in (site for site in by_site if site.is_weight):
        layers.setdefault(site.path, {})[site.operand] = by_site[site]
    return layers


def activation_site(model: nn.Module, name: str) -> Site:
    """That of the quantizer with this name."""
    path, _, child = name.rpartition(".")
    side = hooks.activation_side(model.get_submodule(path)) if child == hooks.ACTIVATION else None
    return Site.of_activation(name, side)


def observed_activations(prepared: nn.Module) -> dict[Site, nn.Module]:
    """The observers and FakeQuantize modules that stand on no weight, whoever put them there."""
    return {
        activation_site(prepared, join(path, key)): child
        for path, owner in prepared.named_modules()
        if not config.is_quantizer(owner)
        for key, child in members.children(owner).items()
        if config.is_quantizer(child)
        and not isinstance(child, ao.PlaceholderObserver)
        and key not in (weight + WEIGHT_SUFFIX for weight in weight_names(owner))
    }


def layer_weights(name: str, layer: nn.Module) -> dict[str, nn.Parameter]:
    weights = {}
    for key in weight_names(layer):
        weight = members.parameters(layer).get(key)
        if weight is None or isinstance(weight, nn.UninitializedParameter):
            raise ValueError(
                f"{key} of layer {name!r} is not a plain parameter. Remove its parametrization or "
                "pruning, run a lazy layer once, or leave it float with skip=."
            )
        weights[key] = weight
    return weights


# The choice of layers, which travels with a prepared model in its copies and pickles


def mark(model: nn.Module, chosen: dict[str, Any]) -> None:
    for path, qconfig in chosen.items():
        mark_layer(model.get_submodule(path), qconfig)
    vars(model)[_CHOSEN_PATHS] = list(chosen)


def mark_layer(layer: nn.Module, qconfig: Any) -> None:
    vars(layer).update({"qconfig": qconfig, _CHOSEN: True})


def is_marked(layer: nn.Module) -> bool:
    return _CHOSEN in vars(layer)


def marked_paths(model: nn.Module) -> list[str] | None:
    """None if the model is not one that we prepared."""
    return vars(model).get(_CHOSEN_PATHS)


def unmark(module: nn.Module) -> None:
    for key in ("qconfig", _CHOSEN, _CHOSEN_PATHS):
        vars(module).pop(key, None)
