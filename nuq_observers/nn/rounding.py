"""Runs a float layer on its fake-quantized weights. Its class and parameters stay as they are."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from nuq_observers._support.pickling import pickled
from nuq_observers.nn.equalization import Equalization, folded_into
from nuq_observers.nn.forwards import SLOTS, slot
from nuq_observers.nn.kinds import Kind, kind_of
from nuq_observers.nn.layers import shallow_copy
from nuq_observers.nn.passes import passes_hooks_by

WEIGHT_SUFFIX = "_fake_quant"  # torch.ao's name, so that its tools find our modules too.
# The names of a layer's attributes and of its inner layers', which older compilers cannot list.
_Names = dict[str, tuple[str, ...]]
_NEEDS_NAMES = torch.__version__ < "2.13"


@pickled
class RoundedForward:
    """Stands as a layer's `forward`. Each call runs on a shallow copy with the rounded weights.

    So neither an interrupt nor another thread can find the layer with its parameters swapped.
    """

    def __init__(
        self,
        layer: nn.Module,
        name: str,
        own: Callable[..., Any] | None,
        kind: Kind,
        attributes: _Names,
    ) -> None:
        # In a cycle, a deleted model would hold its memory until the next garbage collection.
        self.layer, self.name, self.own = weakref.ref(layer), name, own
        self.kind, self.attributes = kind, attributes

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer()
        if layer is None:
            raise RuntimeError(f"layer {self.name!r} is gone: copy it with copy.deepcopy")
        forward = self.own or type(layer).forward
        if (folded := folded_into(layer)) is not None:
            if passes_hooks_by(layer):
                return layer(*args, **kwargs)
            return self._equalized(layer, folded, forward, args, kwargs)
        if forward.__module__.startswith("torch.nn."):
            listed = self.attributes if _NEEDS_NAMES and torch.compiler.is_compiling() else {}
            return forward(self._rounded(layer, self.kind, listed), *args, **kwargs)
        twin = self._rounded(layer, self.kind, {})
        before = dict(vars(twin))
        result = forward(twin, *args, **kwargs)
        for key, value in vars(twin).items():  # A subclass may keep notes on itself.
            if key not in before or before[key] is not value:
                vars(layer)[key] = value
        return result

    def bound_to(self, layer: nn.Module) -> "RoundedForward":
        return RoundedForward(layer, self.name, self.own, self.kind, self.attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        return RoundedForward, (self.layer(), self.name, self.own, self.kind, self.attributes)

    def _equalized(
        self, layer: Any, folded: Equalization, forward: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Only a plain layer with one weight gets here."""
        view = self.kind.view(layer, weight := self._weight(layer, "weight"))
        scaled = folded.fold(layer, matrix := view.to_matrix(weight))
        rounded = layer._modules["weight" + WEIGHT_SUFFIX](scaled)
        if folded.is_pending:
            if rounded is scaled:  # Both are switched off.
                return forward(layer, *args, **kwargs)
            x, *args = args or [kwargs.pop(next(iter(kwargs)))]
            args = [folded.for_padding(layer, folded.apply(x)), *args]
        listed = self.attributes if _NEEDS_NAMES and torch.compiler.is_compiling() else {}
        twin = shallow_copy(layer, listed.get(""))
        self.kind.replace_weights(twin, {"weight": view.from_matrix(rounded)})
        bias = folded.bias_for(layer, matrix, rounded)
        return folded.with_bias(forward(twin, *args, **kwargs), bias)

    def _weight(self, layer: nn.Module, key: str) -> Any:
        if "parametrizations" in layer._modules and parametrize.is_parametrized(layer, key):
            raise ValueError(
                f"{key} of layer {self.name!r} got a parametrization, such as weight_norm, "
                "after prepare_qat. It cannot be packed: remove the parametrization."
            )
        return getattr(layer, key)

    def _rounded(self, layer: nn.Module, kind: Kind, listed: _Names, path: str = "") -> nn.Module:
        twin, weights = shallow_copy(layer, listed.get(path)), {}
        for key in kind.weight_names(layer):
            if (quantizer := layer._modules.get(key + WEIGHT_SUFFIX)) is None:
                continue
            view = kind.view(layer, weight := self._weight(layer, key))
            weights[key] = view.from_matrix(quantizer(view.to_matrix(weight)))
        kind.replace_weights(twin, weights)
        if kind.inner_layers:
            inner = {key: getattr(layer, key) for key in kind.inner_layers}
            inner = {
                key: self._rounded(child, kind_of(child), listed, key)
                for key, child in inner.items()
            }
            object.__setattr__(twin, "_modules", {**layer._modules, **inner})
        return twin


def check_forward(layer: nn.Module, name: str) -> None:
    forward = vars(layer).get(slot(layer))
    if forward is not None and getattr(forward, "__self__", None) is not layer:
        raise ValueError(
            f"layer {name!r} has a forward set on the instance, which would not see its rounded "
            "weight. Set it after prepare_qat, or leave the layer float with skip=."
        )


def round_weights(layer: nn.Module, name: str) -> None:
    """From now on `layer` runs each weight through the child that is named after it."""
    if isinstance(forward := vars(layer).get(slot(layer)), RoundedForward):
        return
    own = getattr(forward, "__func__", None)
    own = None if own is type(layer).forward else own
    paths = "", *kind_of(layer).inner_layers
    attributes = {path: tuple(vars(layer.get_submodule(path))) for path in paths}
    vars(layer)[slot(layer)] = RoundedForward(layer, name, own, kind_of(layer), attributes)
    layer.register_forward_pre_hook(keep_calling)


def stop_rounding(layer: nn.Module) -> None:
    for name in SLOTS:
        if isinstance(forward := vars(layer).get(name), RoundedForward):
            del vars(layer)[name]
            if forward.own is not None or name != "forward":
                vars(layer)[name] = types.MethodType(forward.own or type(layer).forward, layer)


@pickled
def keep_calling(module: nn.Module, args: Any) -> None:
    """With any hook in it, a transformer layer gives up its fused path, which reads the weights."""
