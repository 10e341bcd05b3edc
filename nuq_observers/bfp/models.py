"""Turns the layers of an existing model into block floating point ones."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from nuq_observers._support import checks
from nuq_observers._support.pickling import PACKAGE, pickled
from nuq_observers.bfp import layers, recurrent
from nuq_observers.bfp.formats import BlockFloat
from nuq_observers.nn import forwards, hooks, names
from nuq_observers.nn.kinds import linear, never_called
from nuq_observers.nn.layers import forward_owner, holds_a_matrix
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.nn.rounding import keep_calling

_MIXINS: dict[type, type] = {
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), layers.Convolution),
    **dict.fromkeys(
        (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), layers.TransposedConvolution
    ),
    **dict.fromkeys((nn.RNN, nn.GRU, nn.LSTM), recurrent.Recurrent),
    **dict.fromkeys((nn.RNNCell, nn.GRUCell, nn.LSTMCell), recurrent.Cell),
    nn.MultiheadAttention: layers.Attention,
}
_MULTIPLY_NOTHING = nn.Embedding, parametrize.ParametrizationList
_PUBLIC: dict[type, type] = {nn.Linear: layers.BFPLinear, nn.Conv2d: layers.BFPConv2d}


def apply(
    model: Model,
    mant_bits: int,
    *,
    tile: int = 0,
    rounding: str = "nearest",
    skip: Iterable[str] = (),
    inplace: bool = False,
) -> Model:
    """Makes the layers of a model multiply in block floating point, as `BFPLinear` does.

    That covers Linear, GPT-2's Conv1D, convolutions, recurrent layers and MultiheadAttention. Other
    layers that multiply by a weight stay float, with a warning. The `state_dict` does not change.

    Args:
        model: any module.
        mant_bits: the mantissa's width, as for `quantize`.
        tile: the side of a block, as for `quantize`.
        rounding: "nearest" or "stochastic".
        skip: names and globs of modules that stay float.
        inplace: changes `model` itself, and not a copy.
    """
    checks.module("model", model)
    number_format, aliases = BlockFloat(mant_bits, tile, rounding), names.aliases(model)
    skipped = names.skipped(aliases, skip)
    uncalled = never_called(model)
    chosen, unsupported = [], []
    for module, own in aliases.items():
        if skipped.intersection(own) or module in uncalled:
            continue
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            raise ValueError(f"layer {own[0]!r} is lazy: run the model once first")
        if isinstance(module, layers.BFPLayer) or _mixin_for(type(module)):
            if not forwards.is_the_classes(module):
                raise ValueError(
                    f"layer {own[0]!r} has a forward set on the instance, which would stay float. "
                    "Set it after bfp.apply, or name the layer in skip=."
                )
            chosen.append(own[0])
            uncalled -= set(module.children())  # Our attention calls its `out_proj`.
        elif holds_a_matrix(module) and not isinstance(module, _MULTIPLY_NOTHING):
            unsupported.append(own[0])
    if not chosen:
        raise ValueError("no layer was selected: there is no Linear, convolution or recurrent one")
    names.warn_float(unsupported, "their forward is not known. Name them in skip= to silence this")

    if not inplace:
        forwards.require_copyable(model, chosen)
    result = model if inplace else copy_sharing(model)
    for layer in map(result.get_submodule, chosen):
        if not isinstance(layer, layers.BFPLayer):
            plain: Any = parametrize.type_before_parametrizations(layer)
            cls = _bfp_class(plain)
            if plain is not type(layer):  # Removing a parametrization goes back to the base class.
                cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(layer))))
            forwards.change_class(layer, cls)
        vars(layer)["_format"] = number_format
    for module in result.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.register_forward_pre_hook(keep_calling)
    hooks.keep_tensors_dense(result)
    return result


# Models that were pickled whole refer to the hook by this name.
_keep_calling_layers = keep_calling


def _mixin_for(cls: Any) -> type | None:
    """None for a class whose forward is not one of torch's own."""
    if linear.is_plain(cls):
        return layers.Dense
    return _MIXINS.get(forward_owner(cls))


@functools.cache
def _bfp_class(cls: type) -> type:
    def reduce(layer: nn.Module, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_layer, (cls,), layer.__getstate__()

    bases: Any = _mixin_for(cls), cls
    members = {"__module__": __name__, "__reduce_ex__": reduce, "__repr__": nn.Module.__repr__}
    return _PUBLIC.get(cls) or type(f"BFP{cls.__name__}", bases, members)


def _new_layer(cls: type) -> Any:
    return object.__new__(_bfp_class(cls))


pickled(_new_layer, f"{PACKAGE}.bfp")
