"""Torch's own uniform quantizers as tables, for the layers that a mapping leaves to them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from nuq_observers.formats import compute_dtype
from nuq_observers.nn import ActivationQuantizer
from nuq_observers.observers.statistics import NoDataError
from nuq_observers.packed import PackedTensor, quantize


def freeze(module: Any) -> ActivationQuantizer:
    """They also follow Sigmoid and Tanh, whatever the qconfig says."""
    steps, scale, zero_point = _grid(module)
    if zero_point.numel() != 1:
        raise TypeError(f"its {type(module).__name__} is not per tensor")
    return ActivationQuantizer((steps - zero_point).float(), scale.float().reshape(()).clone())


def pack(matrix: Tensor, module: Any) -> PackedTensor:
    steps, scale, zero_point = (tensor.to(matrix.device) for tensor in _grid(module))
    axis = None if scale.numel() == 1 else 0
    if axis is not None and (module.ch_axis != 0 or len(scale) != len(matrix)):
        raise TypeError(f"its {type(module).__name__} must have a scale for each output channel")
    levels = (steps - zero_point.reshape(-1, 1)).float()
    levels = levels[0] if (levels == levels[0]).all() else levels
    # Torch multiplies by the scale's reciprocal, so its ties fall elsewhere than a division's.
    scale, real = scale.float().reshape(-1, 1), compute_dtype(matrix.dtype)
    codes = (matrix.to(real) * (1 / scale)).round().clamp(levels[..., :1], levels[..., -1:])
    packed = quantize(codes * scale, levels, scale.squeeze(1).squeeze(0), axis=axis)
    return dataclasses.replace(packed, dtype=matrix.dtype)


def _grid(module: Any) -> tuple[Tensor, Tensor, Tensor]:
    is_trained = hasattr(module, "fake_quant_enabled")
    observer = module.activation_post_process if is_trained else module
    if observer.quant_max - observer.quant_min > 255:
        raise TypeError(f"its {type(observer).__name__} has more than 8 bits")
    least = getattr(observer, "min_val", torch.zeros(1))
    if not least.numel() or not least.isfinite().all():
        raise NoDataError(f"its {type(observer).__name__} has seen no data")
    qparams = (module.scale, module.zero_point) if is_trained else module.calculate_qparams()
    scale, zero_point = (tensor.detach() for tensor in qparams)
    steps = torch.arange(observer.quant_min, observer.quant_max + 1, device=scale.device)
    return steps, scale, zero_point
