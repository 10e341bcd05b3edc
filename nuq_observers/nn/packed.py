"""Layers that hold packed codes instead of float weights."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from nuq_observers._support import checks
from nuq_observers._support.pickling import pickled
from nuq_observers._support.tracing import autocasts, is_traced
from nuq_observers.nn import activation, dequantized, equalization, forwards
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.layers import PACKED_SUFFIX, WithWeight, float_class
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.passes import is_read_by_another, passes_hooks_by
from nuq_observers.packed import PackedTensor

WRITTEN = "_nuq_written"  # It tells the report why a layer is float.


class PackedLayer(nn.Module):
    """Mixed into the class of each converted layer, which keeps its own `forward` and attributes.

    Reading `weight`, or another weight name such as `weight_ih_l0`, dequantizes it into the float
    layer's shape. No float copy is kept. Writing into it, as merging an adapter does, turns the
    layer back into a float one.
    """

    fused_relu = False
    _float_class: Any
    # That of the last input, if it is not the weights' own. Casts through `.data` miss the codes.
    _input_dtype: torch.dtype | None = None
    _inner_layers: tuple[str, ...] = ()

    def packed(self, name: str = "weight") -> PackedTensor:
        """A weight as it is stored: (output channels, the rest), in its rotation and scaling."""
        weights = packed_weights(self)
        if name not in weights:
            raise ValueError(f"this layer's packed weights are {list(weights)}, got {name!r}")
        return weights[name].matrix

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (x := _float_input(args, kwargs)) is not None:
            self._compute_in(x)
        is_folded = equalization.folded_into(self) is not None
        if is_folded and passes_hooks_by(self):
            return self(*args, **kwargs)
        if not is_folded or kind_of(self).is_dense:
            out = super().forward(*args, **kwargs)
        else:
            weight = packed_weights(self)["weight"].dequantize(self._input_dtype)
            out = self._float_class.forward(WithWeight(self, weight), *args, **kwargs)
        return out.relu() if self.fused_relu else out

    def _compute_in(self, x: Tensor) -> None:
        for weight in self._modules.values():
            if isinstance(weight, PackedWeight):
                if x.dtype is not (self._input_dtype or weight.dtype) and not autocasts(x):
                    self._input_dtype = None if x.dtype is weight.dtype else x.dtype
                break
        for key in self._inner_layers:
            if isinstance(inner := self._modules[key], PackedLayer):
                inner._compute_in(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self._input_dtype is not None:
            self._input_dtype = fn(torch.empty(0, dtype=self._input_dtype)).dtype
        return super()._apply(fn, recurse)

    def __getattr__(self, name: str) -> Any:
        weight = self.__dict__.get("_modules", {}).get(name + PACKED_SUFFIX)
        if weight is None:
            return super().__getattr__(name)
        folded = equalization.folded_into(self)
        if folded is not None and not is_read_by_another(self):  # Another has the float input.
            folded = None

        def read() -> Tensor:
            values = weight.dequantize(self._input_dtype)
            return values if folded is None else folded.float_weight(self, values)

        if is_traced():
            return read()
        with torch.inference_mode(False):  # Only ordinary tensors count their writes.
            values = read()
        on_write = functools.partial(_keep_write, self, name, folded is not None)
        return dequantized.watched(values, weight, on_write)

    def __setattr__(self, name: str, value: Any) -> None:
        weight = self.__dict__.get("_modules", {}).get(name + PACKED_SUFFIX)
        if weight is None:
            super().__setattr__(name, value)
        elif dequantized.source_of(value) is not weight:
            raise AttributeError(
                f"cannot assign {name}: it is packed. Call nuq.dequantize first, or convert the "
                "float model again."
            )

    def extra_repr(self) -> str:
        return super().extra_repr() + ", fused_relu=True" * self.fused_relu

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_layer, (self._float_class, type(kind_of(self))), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        announce_change(self)


def packed_weights(layer: nn.Module) -> dict[str, PackedWeight]:
    children = layer._modules.items()
    return {
        name.removesuffix(PACKED_SUFFIX): w for name, w in children if isinstance(w, PackedWeight)
    }


def all_packed_weights(model: nn.Module) -> list[PackedWeight]:
    """Each one once, however many layers share it."""
    return [module for module in model.modules() if isinstance(module, PackedWeight)]


def require_packed(name: str, model: Any) -> None:
    checks.module(name, model)
    if not all_packed_weights(model):
        raise ValueError(
            f"{name} has no packed layer: pass the result of nuq.convert or nuq.quantize_model"
        )


def pack_layer(layer: nn.Module, weights: dict[str, PackedWeight], fused_relu: bool) -> None:
    """Turns `layer` itself into a packed layer, so that its hooks and every name for it survive."""
    for name, weight in weights.items():
        del layer._parameters[name]
        layer.add_module(name + PACKED_SUFFIX, weight.train(layer.training))
    kind = kind_of(layer)  # The float weights may have been stubs, which do not tell it.
    forget_write(layer)
    forwards.change_class(layer, _packed_class(float_class(layer), cast(Any, type(kind))))
    vars(layer)["fused_relu"] = fused_relu
    kind.after_packing(layer)


def unpack_layer(layer: Any, weights: dict[str, nn.Parameter]) -> None:
    """The inverse of `pack_layer`."""
    kind, others = kind_of(layer), dict(layer._parameters)
    forwards.change_class(layer, layer._float_class)
    for name in weights:
        del layer._modules[name + PACKED_SUFFIX]
    layer._parameters.clear()
    layer._parameters.update(weights | others)
    vars(layer).pop("_input_dtype", None)
    if vars(layer).pop("fused_relu"):
        layer.register_forward_hook(_fused_relu, prepend=True)
    kind.after_packing(layer)


def announce_change(model: nn.Module) -> None:
    """Left alone, transformers would write a file that it reloads with random weights."""
    if "transformers" in sys.modules and any(map(_is_from_transformers, model.modules())):
        from nuq_observers.adapters.hf.models import update_all

        update_all(model)


def _is_from_transformers(module: nn.Module) -> bool:
    """It marks every module that it has built, torch's own layers included."""
    packages = {cls.__module__.partition(".")[0] for cls in type(module).__mro__}
    return "transformers" in packages or "_is_hf_initialized" in vars(module)


def _keep_write(layer: Any, name: str, is_unfolded: bool, values: Tensor) -> None:
    if not isinstance(layer, PackedLayer):
        raise RuntimeError(
            f"cannot write to this {name}: its layer has turned float since. Read it again."
        )
    if is_unfolded:
        quantizer = getattr(layer, equalization.ACTIVATION)
        layer._modules[equalization.ACTIVATION] = activation.in_float_units(quantizer)
    elif equalization.folded_into(layer) is not None:
        raise RuntimeError(
            f"cannot write to this {name}: it holds the scales of its input's channels. Call "
            "nuq.dequantize first."
        )
    weights = {
        key: values if key == name else dequantized.plain(getattr(layer, key))
        for key in packed_weights(layer)
    }
    unpack_layer(layer, {key: nn.Parameter(weight, False) for key, weight in weights.items()})
    vars(layer)[WRITTEN] = list(weights)
    layer.register_forward_pre_hook(_take_input_dtype, with_kwargs=True)
    warnings.warn(
        "a packed weight was written to, as in merging an adapter, so its layer is now float. To "
        "pack it again, call nuq.dequantize and then nuq.quantize_model.",
        stacklevel=1,  # Python then shows it once, and not for each layer.
    )


def _float_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    x = args[0] if args else next(iter(kwargs.values()), None)
    x = x.data if isinstance(x, nn.utils.rnn.PackedSequence) else x
    return x if isinstance(x, Tensor) and x.is_floating_point() else None


@pickled
def _take_input_dtype(layer: nn.Module, args: Any, kwargs: Any) -> None:
    """Makes up for a cast of the model that passed the layer by while it was packed."""
    x = _float_input(args, kwargs)
    for weight in (layer._parameters.get(key) for key in vars(layer)[WRITTEN]):
        if x is not None and weight is not None and x.dtype != weight.dtype and not autocasts(x):
            with torch.inference_mode(False):
                weight.data = weight.data.to(torch.promote_types(x.dtype, weight.dtype))


@pickled
def _fused_relu(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.relu()


def forget_write(layer: nn.Module) -> None:
    if vars(layer).pop(WRITTEN, None):
        forwards.unhook(layer, lambda hook: hook is _take_input_dtype)


@functools.cache
def _packed_class(cls: Any, kind: Any) -> type[nn.Module]:
    mixins = filter(None, [kind().packed_mixin(cls)])
    members = {
        "_float_class": cls,
        "_inner_layers": kind().inner_layers,
        "__module__": __name__,
        "__repr__": nn.Module.__repr__,
    }
    return type(f"Packed{cls.__name__}", (PackedLayer, *mixins, cls), members)


@pickled
def _new_layer(cls: type, kind: type | None = None) -> nn.Module:
    # Under format version 1 the class alone told the kind.
    return object.__new__(_packed_class(cls, kind or type(kind_of(object.__new__(cls)))))
