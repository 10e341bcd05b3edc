"""Rounding in any format. Minima, and scales on two levels, are worked out around the kernels."""

import torch
from torch import Tensor

from nuq_observers._kernels.reference import is_ordinary, narrow
from nuq_observers.formats import Format, Grid, compute_dtype
from nuq_observers.ops.operators import block_range, block_scale, round_to_grid


def minima_of(x: Tensor, format: Format) -> Tensor | None:
    """Each block's least value, as it is stored. Integers under one factor all have its sign."""
    if (rule := format.minima) is None:
        return None
    format.check(x.shape)
    low = block_range(x.detach(), format.granularity)[0].nan_to_num(0, 0, 0)
    return rule.round(low if rule.bits is None or rule.signed else low.clamp(max=0))


def above(x: Tensor, format: Format, minimum: Tensor | None) -> Tensor:
    """What is left for the levels and the scales."""
    if minimum is None:
        return x
    return x.to(compute_dtype(x.dtype)) - format.granularity.of(x.shape).spread(minimum)


def above_minima(x: Tensor, format: Format) -> Tensor:
    """What scales are measured on."""
    rest = above(x, format, minima_of(x, format))
    if format.minima is None or x.dtype is not torch.float16:
        return rest
    # In float32, an attention mask of float16 would pass for an ordinary value.
    return rest.masked_fill(x.isfinite() & ~is_ordinary(x), torch.finfo(rest.dtype).min)


def with_minima(x: Tensor, format: Format, minimum: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The inverse of `above`."""
    if minimum is None:
        return x
    return narrow(x + format.granularity.of(x.shape).spread(minimum), dtype)


def absmax_scale(x: Tensor, levels: Tensor, format: Format, cover: bool) -> Tensor:
    """`block_scale` under any rule. `x` is what is left `above` the minima."""
    if (rule := format.scales).bits is None:
        return block_scale(x, levels, format.granularity, rule.dtype, cover)
    format.check(x.shape)
    return rule.round(block_scale(x, levels, format.granularity, torch.float32, cover))


def round_onto(x: Tensor, grid: Grid, seed: Tensor | None, mask: bool) -> Tensor:
    """`round_to_grid` in the grid's format. Minima always come from the values themselves."""
    levels, scale, format, _ = grid
    assert scale is not None
    rest = above(x, format, minimum := minima_of(x, format))
    rounded = round_to_grid(rest, levels, scale, format.granularity, seed, mask)
    return with_minima(rounded, format, minimum, x.dtype)
