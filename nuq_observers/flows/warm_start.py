"""Starts quantization-aware training from a converted model."""

from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import ops
from nuq_observers._kernels.blocks import code_bits, compute_dtype
from nuq_observers.nn import ActivationQuantizer, hooks
from nuq_observers.nn.kinds import weight_view
from nuq_observers.nn.packed import packed_weights
from nuq_observers.packed import PackedTensor
from nuq_observers.qat import FakeQuantize


def plan_layer(
    start: nn.Module, name: str, layer: nn.Module, weights: dict[str, Any], activation: Any
) -> dict[str, Tensor]:
    """Hands one layer's levels and scales to its new quantizers, and returns its float weights."""
    try:
        source = start.get_submodule(name)
    except AttributeError:
        raise ValueError(f"start has no layer {name!r}: convert the same model") from None
    packed, latent = packed_weights(source), {}
    for key, quantizer in weights.items():
        weight = getattr(layer, key).detach()
        view = weight_view(layer, weight)
        if key not in packed or packed[key].view != view:
            raise ValueError(f"start has no packed {key} of the shape {view.shape} in {name!r}")
        if packed[key].rotation_width > 1:
            raise ValueError(
                f"training cannot go on from {name!r}, which was made with rotate=True"
            )
        matrix = packed[key].matrix
        scale = matrix.scale.to(compute_dtype(weight.dtype))
        values = _nearest_with_codes(view.to_matrix(weight), matrix, scale)
        _check(name, quantizer, matrix)
        quantizer._adopt(matrix.levels, scale, values)
        latent[key] = view.from_matrix(values)
    frozen = source._modules.get(hooks.ACTIVATION)
    if isinstance(activation, FakeQuantize) and isinstance(frozen, ActivationQuantizer):
        _check(name, activation, frozen)
        activation._adopt(frozen.levels, frozen.scale, None)
    return latent


def _check(name: str, quantizer: FakeQuantize, source: Any) -> None:
    observer, bits = quantizer.activation_post_process, code_bits(source.levels.shape[-1])
    if quantizer.normalize:
        raise ValueError("normalize=True changes the weights, so it cannot go on from start")
    same_blocks = (observer.axis, observer.group_size) == (source.axis, source.group_size)
    same_tables = observer._options.per_channel_levels == (source.levels.dim() == 2)
    if bits > observer.bits or not same_blocks or not same_tables:
        raise ValueError(
            f"layer {name!r} of start has {bits} bits, axis={source.axis}, "
            f"group_size={source.group_size} and levels of the shape {tuple(source.levels.shape)}, "
            f"which does not suit {observer}: use the qconfig that made it"
        )


def _nearest_with_codes(weight: Tensor, packed: PackedTensor, scale: Tensor) -> Tensor:
    """Values near `weight` that round to the packed codes, which error feedback may have moved."""
    grid, codes = (packed.levels, scale, packed.axis, packed.group_size), packed.codes()
    rounded = values = packed.dequantize().to(weight.dtype)
    for share in (1 / 8, 1 / 4, 1 / 2, 1):
        candidate = torch.lerp(rounded, weight, share)
        values = torch.where(ops.encode(candidate, *grid, None) == codes, candidate, values)
    return values
