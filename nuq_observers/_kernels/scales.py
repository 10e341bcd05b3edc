"""The rule that turns a block's range into its scale."""

import math

import torch
from torch import Tensor

from nuq_observers._devices import is_complete
from nuq_observers._kernels.blocks import Blocks
from nuq_observers._kernels.tracing import exports_to_onnx

# Microscaling's powers of two, and NVFP4's 8-bit scales under one more for the whole tensor.
E8M0, E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn
_E4M3_LEAST, _E4M3_MOST = 2.0**-6, 448.0
_EXPONENT_BITS = 0xFF << 23


def magnitude(low: Tensor, high: Tensor) -> Tensor:
    """The largest magnitude in a range, or zero if the range is empty."""
    return torch.maximum(-low, high).clamp(min=0) + 0.0


def power_below(size: Tensor) -> Tensor:
    """``2 ** floor(log2(size))``, exactly, or one where the size is zero."""
    size = size.where(size > 0, 1)
    if exports_to_onnx():  # It cannot look at bits, and a logarithm can be off by one.
        power = 2 ** size.log2().floor()
        return torch.where(
            power > size, power / 2, torch.where(2 * power <= size, 2 * power, power)
        )
    if is_complete(size.device):
        return size / (2 * size.frexp().mantissa)
    # MPS has no frexp. A subnormal number is lifted first, as its exponent bits are zero.
    lift = torch.ones_like(size).masked_fill(size < 1, 2.0**64)
    return ((size * lift).view(torch.int32) & _EXPONENT_BITS).view(torch.float32) / lift


def round_scale(scale: Tensor, scale_dtype: torch.dtype, up: bool = False) -> Tensor:
    """`scale` on the grid of `scale_dtype`, in its own dtype. It saturates rather than overflow."""
    if scale_dtype is E8M0:
        scale = scale.clamp(2.0**-127, 2.0**127)
        power = power_below(scale)
        return torch.where(scale > power * (1 if up else 1.5), 2 * power, power)
    if scale_dtype is E4M3:
        unit = tensor_scale(scale, up)
        return _in_e4m3(scale, unit, up) * unit
    if scale_dtype.itemsize >= 4:
        scale_dtype = scale.dtype
    largest = torch.finfo(scale_dtype).max
    rounded = scale.clamp(-largest, largest)
    if (
        scale_dtype.itemsize == 2
    ):  # Whether torch takes float64 by way of float32 varies by release.
        rounded = rounded.float().to(scale_dtype)
    if up:
        rounded = torch.where(rounded < scale, _just_above(rounded), rounded).clamp(max=largest)
    return rounded.to(scale.dtype)


def tensor_scale(scale: Tensor, up: bool = False) -> Tensor:
    """The number that takes the largest scale to E4M3's largest value.

    Division alone can miss, by a last bit, the one that rounded scales were made with.
    """
    largest = torch.cat([scale.flatten().abs(), scale.new_zeros(1)]).max()
    unit = largest / _E4M3_MOST
    found = _covering(largest, largest.new_full((), _E4M3_MOST)) if up else unit
    for other in (_just_above(unit), unit.nextafter(torch.zeros_like(unit)), unit):
        found = torch.where((_in_e4m3(scale, other) * other == scale).all(), other, found)
    return found


def _in_e4m3(scale: Tensor, unit: Tensor, up: bool = False) -> Tensor:
    size = (scale.abs() / unit.where(unit > 0, 1)).clamp(_E4M3_LEAST, _E4M3_MOST)
    step = power_below(size) / 8
    rounded = (size / step).round() * step
    if up:
        rounded = torch.where(rounded * unit < scale.abs(), rounded + step, rounded)
    return rounded.clamp(max=_E4M3_MOST) * scale.sign()


def split(scale: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A rounded scale as it is stored: a copy in its dtype, and for E4M3 the tensor's factor."""
    if scale_dtype is E4M3:
        return _in_e4m3(scale, unit := tensor_scale(scale)).to(E4M3), unit
    if scale_dtype is E8M0:  # As bytes, which every file format and exporter knows.
        return scale.float().to(E8M0).view(torch.uint8), None
    return scale.to(scale_dtype if scale_dtype.itemsize < 4 else scale.dtype, copy=True), None


def join(stored: Tensor, unit: Tensor | None) -> Tensor:
    """The scale that `split` was given, in a dtype that torch can compute with."""
    if unit is not None:
        return stored.to(unit.dtype) * unit
    if stored.dtype is not torch.uint8:
        return stored
    return 2 ** (stored.float() - 127) if exports_to_onnx() else stored.view(E8M0).float()


def round_scale_through(scale: Tensor, scale_dtype: torch.dtype) -> Tensor:
    """`round_scale`, with the gradient passing straight through."""
    if scale_dtype.itemsize >= 4:
        return scale
    rounded = round_scale(scale.detach(), scale_dtype)
    return rounded + (scale - scale.detach()) if scale.requires_grad else rounded


def scale_from_range(
    low: Tensor, high: Tensor, levels: Tensor, blocks: Blocks, scale_dtype: torch.dtype, cover: bool
) -> Tensor:
    """``max|x| / max|levels|`` for each block.

    With `cover`, for stochastic rounding, both ends of the range stay within the table.
    """
    bottom, top = (blocks.along_axis(levels[..., end].to(low.dtype), low.dim()) for end in (0, -1))
    reach, extent = magnitude(low, high), torch.maximum(-bottom, top)
    if scale_dtype is E8M0 and not cover:  # The exponents line up, and the largest values clip.
        return (power_below(reach) / power_below(extent) * (reach > 0)).clamp(2.0**-127, 2.0**127)
    if scale_dtype is E4M3 and not cover:
        unit = (reach / (extent * _E4M3_MOST)).max()
        return _in_e4m3(reach / extent, unit) * unit
    if not cover:
        return round_scale(reach / extent, scale_dtype)
    scale = _covering(reach, extent)
    for value, level in ((high, top), (-low, -bottom)):
        scale = torch.where(
            (value > 0) & (level > 0), scale.maximum(_covering(value, level)), scale
        )
    return round_scale(scale, scale_dtype, up=True)


def _covering(value: Tensor, level: Tensor) -> Tensor:
    scale = value / level
    return torch.where(value / scale > level, _just_above(scale), scale)


def _just_above(value: Tensor) -> Tensor:
    return value.nextafter(torch.full_like(value, math.inf))
