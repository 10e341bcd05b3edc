"""Turns a converted model back into a float one."""

import torch
from torch import nn

from nuq_observers._support import checks
from nuq_observers.model import products
from nuq_observers.nn import ActivationQuantizer, PackedLayer, hooks, members
from nuq_observers.nn.equalization import folded_into
from nuq_observers.nn.packed import (
    WRITTEN,
    all_packed_weights,
    announce_change,
    forget_write,
    packed_weights,
    unpack_layer,
)
from nuq_observers.nn.replicas import Model, copy_sharing, unwrapped


def dequantize(model: Model, *, inplace: bool = False) -> Model:
    """Turns a converted model into a float one, whose plain layers hold the dequantized weights.

    Activations are no longer rounded, and tied weights stay tied. If all other parameters have one
    dtype, the weights get it too. If any other parameter is frozen, so are the weights.

    Args:
        model: a converted model.
        inplace: changes `model` itself, and not a copy.
    """
    checks.module("model", model)
    if not any(
        isinstance(m, PackedLayer | ActivationQuantizer) or WRITTEN in vars(m)
        for m in model.modules()
    ):
        raise ValueError("the model has no quantized layer, so there is nothing to dequantize")
    plain = unwrapped(model)
    plain = plain if inplace else copy_sharing(plain, all_packed_weights(plain))
    written = [getattr(m, key) for m in plain.modules() for key in vars(m).get(WRITTEN, ())]
    others = [p for p in plain.parameters() if not any(p is weight for weight in written)]
    dtypes = {p.dtype for p in others if p.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    trains = all(p.requires_grad for p in others if p.is_floating_point())
    with torch.inference_mode(False):
        floats = {
            weight: nn.Parameter(weight.dequantize(dtype), trains)
            for weight in all_packed_weights(plain)
        }
        for layer in plain.modules():
            if isinstance(layer, PackedLayer) and (units := folded_into(layer)) is not None:
                own = floats[packed_weights(layer)["weight"]]
                own.data = units.float_weight(layer, own.data)
        for weight in written:
            weight.data = weight.data.to(dtype or weight.dtype)
            weight.requires_grad_(trains)
    products.detach(plain)
    for module in list(plain.modules()):
        forget_write(module)
        _remove_activation_quantizers(module)
        if isinstance(module, PackedLayer):
            unpack_layer(module, {key: floats[w] for key, w in packed_weights(module).items()})
    announce_change(plain)
    return model if inplace else plain


def _remove_activation_quantizers(module: nn.Module) -> None:
    for name, child in list(members.children(module).items()):
        if not isinstance(child, ActivationQuantizer):
            continue
        if name == hooks.ACTIVATION and hooks.activation_side(module) is not None:
            hooks.remove_hooks(module)
            delattr(module, name)
        else:  # Its owner calls it.
            setattr(module, name, nn.Identity())
