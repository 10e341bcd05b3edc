"""Starts quantization-aware training from a converted model, or from an earlier training."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import _checks, ops, qat
from nuq_observers._kernels.blocks import code_bits, compute_dtype
from nuq_observers.flows import config
from nuq_observers.nn import ActivationQuantizer, hooks
from nuq_observers.nn.basis import Basis
from nuq_observers.nn.kinds import weight_view
from nuq_observers.nn.names import join
from nuq_observers.nn.packed import packed_weights
from nuq_observers.nn.replicas import unwrapped
from nuq_observers.nn.rounding import WEIGHT_SUFFIX
from nuq_observers.observers.base import quantizer_of, settings_of
from nuq_observers.packed import PackedTensor


def plan(
    start: nn.Module, model: nn.Module, weights: dict[str, dict[str, Any]], inputs: dict[str, Any]
) -> dict[str, Tensor]:
    """Hands the new quantizers what they keep of `start`, and returns values for `fill`."""
    _checks.module("start", start)
    start, own = unwrapped(start), _tensors(model)
    values = {
        name: tensor.detach()
        for name, tensor in _tensors(start).items()
        if name in own and own[name].shape == tensor.shape
    }
    for name, quantizers in weights.items():
        try:
            source = start.get_submodule(name)
        except AttributeError:
            raise ValueError(f"start has no layer {name!r}: convert the same model") from None
        for key, quantizer in quantizers.items():
            path, trained = join(name, key), source._modules.get(key + WEIGHT_SUFFIX)
            if trained is not None and path in values:
                _go_on(quantizer, trained)
            else:
                values[path] = _from_codes(name, model.get_submodule(name), key, quantizer, source)
        activation, earlier = inputs.get(name), source._modules.get(hooks.ACTIVATION)
        if not isinstance(earlier, ActivationQuantizer):
            _go_on(activation, earlier)
        elif _can_adopt(name, activation, earlier):
            qat.adopt(activation, earlier.levels, earlier.scale, None)  # type: ignore[arg-type]
    return values


def fill(model: nn.Module, values: dict[str, Tensor]) -> None:
    own = _tensors(model)
    for name, tensor in values.items():
        own[name].detach().copy_(tensor)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = (
        model.named_parameters(remove_duplicate=False),
        model.named_buffers(remove_duplicate=False),
    )
    return dict(itertools.chain(*named))


def _go_on(quantizer: Any, trained: Any) -> None:
    """A quantizer that is just like the trained one takes its state. Any other starts anew."""
    if isinstance(quantizer, qat.FakeQuantize) and type(trained) is type(quantizer):
        new, old = (
            (settings_of(m.activation_post_process), m.normalize, list(m._parameters))
            for m in (quantizer, trained)
        )
        if new == old:
            switches = dict(quantizer.named_buffers(recurse=False))
            quantizer.load_state_dict(trained.state_dict() | switches)


def _from_codes(name: str, layer: nn.Module, key: str, quantizer: Any, source: Any) -> Tensor:
    packed, weight = packed_weights(source), getattr(layer, key).detach()
    view = weight_view(layer, weight)
    if key not in packed or packed[key].view != view:
        raise ValueError(f"start has no packed {key} of the shape {view.shape} in {name!r}")
    if packed[key].rotation_width > 1:
        raise ValueError(
            f"training cannot go on from {name!r}, which was made with rotate=True or with "
            "recipe='best'. Use column_scales and output_aware."
        )
    matrix, basis = packed[key].matrix, packed[key].basis
    scale = matrix.scale.to(compute_dtype(weight.dtype))
    values = _nearest_with_codes(view.to_matrix(weight), matrix, scale, basis)
    if _can_adopt(name, quantizer, matrix):
        qat.adopt(quantizer, matrix.levels, scale, basis.into(values))
        if basis.column_scale is not None:
            qat.scale_columns(quantizer, basis.column_scale)
    return view.from_matrix(values)


def _can_adopt(name: str, quantizer: Any, source: Any) -> bool:
    """False for a step down in width, or for one of torch's own."""
    observer, bits = config.observer_of(quantizer), code_bits(source.levels.shape[-1])
    if observer is None or bits > observer.bits:
        return False
    if quantizer.normalize:
        raise ValueError("normalize=True changes the weights, so it cannot go on from start")
    same_blocks = (observer.axis, observer.group_size) == (source.axis, source.group_size)
    same_tables = quantizer_of(observer).spec.per_channel_levels == (source.levels.dim() == 2)
    if not same_blocks or not same_tables:
        raise ValueError(
            f"layer {name!r} of start has {bits} bits, axis={source.axis}, "
            f"group_size={source.group_size} and levels of the shape {tuple(source.levels.shape)}, "
            f"which does not suit {observer}: use the qconfig that made it, or fewer bits"
        )
    return True


def _nearest_with_codes(
    weight: Tensor, packed: PackedTensor, scale: Tensor, basis: Basis
) -> Tensor:
    """Values near `weight` that round to the packed codes, which GPTQ may have moved."""
    grid, codes = (packed.levels, scale, packed.axis, packed.group_size), packed.codes()
    rounded = values = basis.out_of(packed.dequantize()).to(weight.dtype)
    for share in (1 / 8, 1 / 4, 1 / 2, 1):
        candidate = torch.lerp(rounded, weight, share)
        values = torch.where(
            ops.encode(basis.into(candidate), *grid, None) == codes, candidate, values
        )
    return values
