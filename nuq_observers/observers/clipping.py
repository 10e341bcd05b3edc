"""Chooses each block's scale from the values themselves."""

import math

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import reference, scales
from nuq_observers._kernels.blocks import Blocks, compute_dtype

# The search tries these shares of the largest magnitude, then refines the best by least squares.
_SEARCH_SHARES = (*(1 - i / 20 for i in range(1, 6)), *(0.75 * 2 ** (-i / 4) for i in range(1, 9)))
_REFINEMENTS = 3


def block_unit(
    x: Tensor, blocks: Blocks, low: Tensor, high: Tensor, clip: str | float, flip: bool
) -> Tensor:
    """The value in each block that stands for 1: its largest magnitude, or a percentile of them.

    With `flip` it takes the sign of the largest value, which then always lands on +1.
    """
    unit = scales.magnitude(low, high)
    if isinstance(clip, float) and x.numel():
        sizes = blocks.gather(x.abs().masked_fill(~reference.is_ordinary(x), math.nan), math.nan)
        counts = (~sizes.isnan()).sum(-1, keepdim=True)
        rank = (
            ((counts - 1).clamp(min=0) * (clip / 100)).ceil().long().clamp(max=sizes.shape[-1] - 1)
        )
        percentile = sizes.sort().values.gather(-1, rank).squeeze(-1).to(unit.dtype)
        unit = torch.where(percentile > 0, percentile, unit)
    return torch.where(-low > high, -unit, unit) if flip else unit


def choose_scale(
    x: Tensor,
    levels: Tensor,
    blocks: Blocks,
    clip: str | float,
    scale_dtype: torch.dtype,
    *,
    signed: bool = True,
    flip: bool = False,
    cover: bool = False,
) -> Tensor:
    """A scale for each block of `x`. `cover` is for stochastic rounding."""
    x = x.detach() if signed else x.detach().clamp(min=0)
    if clip == "max" and not flip:
        return ops.block_scale(x, levels, blocks.axis, blocks.group_size, scale_dtype, cover)
    low, high = ops.block_range(x, blocks.axis, blocks.group_size)
    end = torch.where(-levels[0] > levels[-1], levels[0], levels[-1])
    scale = block_unit(x, blocks, low, high, clip, flip) / (end if flip else end.abs())
    if clip == "mse" and x.numel():
        return _search(x, levels, blocks, scale, scale_dtype)
    return scales.round_scale(scale, scale_dtype)


def _search(x: Tensor, levels: Tensor, blocks: Blocks, start: Tensor, dtype: torch.dtype) -> Tensor:
    """The scale with the least squared error for each block. It is never worse than `start`."""
    # One row for each block, in units of the starting scale, so that squares cannot overflow.
    unit = torch.where(start == 0, 1, start).reshape(-1, 1)
    values = x.to(compute_dtype(x.dtype)).masked_fill(~reference.is_ordinary(x), math.nan)
    rows = blocks.gather(values, math.nan).reshape(len(unit), -1) / unit

    def attempt(scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scale = scales.round_scale(scale, dtype)
        rounded = ops.round_to_grid(rows, levels, scale / unit[:, 0], 0, None, None, False)
        return scale, rounded, (rounded - rows).square_().nansum(1)

    best, _, least = attempt(start.flatten())

    def keep_if_better(scale: Tensor) -> None:
        nonlocal best, least
        scale, _, error = attempt(scale)
        best, least = torch.where(error < least, scale, best), torch.fmin(error, least)

    for share in _SEARCH_SHARES:
        keep_if_better(start.flatten() * share)
    for _ in range(_REFINEMENTS):
        rounded = attempt(best)[1]
        factor = (rounded * rows).nansum(1) / rounded.square_().nansum(1)
        keep_if_better(best * factor.nan_to_num(1, 1, 1))
    return best.reshape(start.shape)
