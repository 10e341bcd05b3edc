"""The rule that turns a block's range into its scale."""

import math

import torch
from torch import Tensor

from nuq_observers._kernels.blocks import Blocks


def magnitude(low: Tensor, high: Tensor) -> Tensor:
    """The largest magnitude in a range, or zero if the range is empty."""
    return torch.maximum(-low, high).clamp(min=0) + 0.0


def round_scale(scale: Tensor, scale_dtype: torch.dtype, up: bool = False) -> Tensor:
    """`scale` on the grid of `scale_dtype`, in its own dtype. It saturates rather than overflow."""
    if scale_dtype.itemsize >= 4:
        scale_dtype = scale.dtype
    largest = torch.finfo(scale_dtype).max
    rounded = scale.clamp(-largest, largest).to(scale_dtype)
    if up:
        rounded = torch.where(rounded < scale, _just_above(rounded), rounded).clamp(max=largest)
    return rounded.to(scale.dtype)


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
