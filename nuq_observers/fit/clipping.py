"""Chooses each block's scale from the values themselves."""

import math
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import reference
from nuq_observers._support import checks
from nuq_observers.formats import ROWS, Blocks, Format, ScaleRule, compute_dtype, scales

# The search tries these multiples of the scale that puts the largest value on the end level.
_SHARES = (*(1 - i / 20 for i in range(1, 6)), *(0.75 * 2 ** (-i / 4) for i in range(1, 9)))
# With importances, a larger or a mirrored scale may put the values that matter onto levels.
_WIDER_SHARES = (1.05, 1.1, 1.16, 1.23, 1.3)
_MIRRORED_SHARES = (-0.9, -1.0, -1.1, -1.2, -1.3)
_AT_ONCE = (
    2**26
)  # The values that an accelerator rounds in one launch, over all the scales it tries.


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
        rank = ((counts - 1).clamp(min=0) * (clip / 100)).ceil().long()
        rank = rank.clamp(max=sizes.shape[-1] - 1)
        percentile = sizes.sort().values.gather(-1, rank).squeeze(-1).to(unit.dtype)
        unit = torch.where(percentile > 0, percentile, unit)
    return torch.where(-low > high, -unit, unit) if flip else unit


def choose_scale(
    x: Tensor,
    levels: Tensor,
    format: Format,
    clip: str | float,
    *,
    signed: bool = True,
    flip: bool = False,
    cover: bool = False,
    importance: Tensor | None = None,
) -> Tensor:
    """A scale for each block of `x`. `cover` is for stochastic rounding.

    `importance` weights each value's error in the search that "mse" makes.
    """
    x = x.detach() if signed else x.detach().clamp(min=0)
    if clip == "max" and not flip:
        return ops.absmax_scale(x, levels, format, cover)
    blocks, rule = format.granularity.of(x.shape), format.scales
    low, high = ops.block_range(x, format.granularity)
    bottom, top = (blocks.along_axis(levels[..., i], low.dim()) for i in (0, -1))
    end = torch.where(-bottom > top, bottom, top)
    scale = block_unit(x, blocks, low, high, clip, flip) / (end if flip else end.abs())
    if clip != "mse" or not x.numel():
        return rule.round(scale)
    # The search holds several copies of its values. Scales under a tensor's scale go together.
    found, slabs = [], blocks.slabs() if x.is_cpu else blocks.slabs(_AT_ONCE)
    for rows, slab in [(..., blocks)] if rule.dtype is scales.E4M3 else slabs:
        tables = levels[rows] if levels.dim() == 2 else levels
        weights = None if importance is None else importance.expand(x.shape)[rows]
        found.append(_search(x[rows], tables, slab, scale[rows], rule, weights, flip))
    return found[0] if len(found) == 1 else torch.cat(found)


def _search(
    x: Tensor,
    levels: Tensor,
    blocks: Blocks,
    start: Tensor,
    rule: ScaleRule,
    importance: Tensor | None,
    flip: bool,
) -> Tensor:
    """The scale with the least squared error for each block. It is never worse than `start`."""
    # One row for each block, in units of the starting scale, so that squares cannot overflow.
    unit = torch.where(start == 0, 1, start).flatten()
    ordinary = reference.is_ordinary(x)
    values = x.to(compute_dtype(x.dtype)).where(ordinary, 0)
    rows = blocks.gather(values, 0).reshape(len(unit), -1) / unit[:, None]
    weights = ordinary.to(rows.dtype) * (1 if importance is None else importance)
    weights = blocks.gather(weights, 0).reshape(rows.shape)
    if levels.dim() == 2:
        channel = blocks.along_axis(torch.arange(len(levels), device=x.device), start.dim())
        levels = levels[channel.expand(start.shape).flatten()]
    shares = _SHARES + (importance is not None) * (_WIDER_SHARES + flip * _MIRRORED_SHARES)
    at_once = 1 if x.is_cpu else min(max(_AT_ONCE // rows.numel(), 1), len(shares))
    weighted_rows, scratch = weights * rows, rows.new_empty(at_once, *rows.shape)

    def rounded(share: Tensor) -> Tensor:
        """For each row of shares, or for the only one."""
        count = share.numel() // len(rows)
        tables = levels if levels.dim() == 1 else levels.expand(count, -1, -1).flatten(0, 1)
        values = rows.expand(count, -1, -1).flatten(0, 1)
        chosen = ops.round_to_grid(values, tables, share.flatten(), ROWS, None, False)
        return chosen.view(*share.shape, -1)

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return torch.mul(a, b, out=scratch[0] if a.dim() == 2 else scratch[: len(a)]).sum(-1)

    def refined(share: Tensor) -> tuple[Tensor, Tensor]:
        """The least-squares share for the codes that `share` gives, and the error that it saves."""
        chosen = rounded(share)
        overlap = dot(chosen, weighted_rows)
        factor = (overlap / dot(chosen.square_(), weights)).nan_to_num(1, 1, 1)
        return share * factor, overlap * factor

    def stored(share: Tensor) -> tuple[Tensor, Tensor]:
        scale = rule.round(start.flatten() * share)
        return scale, dot(rounded(scale / unit).sub_(rows).square_(), weights)

    ones = torch.ones_like(unit)
    best, most = refined(ones)
    for some in unit.new_tensor(shares).split(at_once):
        candidates, savings = refined(ones * some[:, None])
        candidate, saved = candidates[0], savings[0]
        if len(some) > 1:
            saved, which = savings.nan_to_num(-math.inf, math.inf).max(0)
            candidate = candidates.gather(0, which[None])[0]
        best, most = torch.where(saved > most, candidate, best), torch.fmax(saved, most)
    (plain, plain_error), (found, error) = stored(ones), stored(refined(refined(best)[0])[0])
    # On two levels the two have different upper scales, so their mixture is rounded again.
    best = torch.where(error < plain_error, found, plain)
    return rule.round(best).reshape(start.shape)


def checked_clip(clip: Any) -> str | float | None:
    if clip is None or clip in ("max", "mse"):
        return clip
    if not (checks.is_number(clip) and 1 < clip <= 100):
        raise ValueError(
            f"clip must be None, 'max', 'mse' or a percentile above 1 and at most 100, got {clip!r}"
        )
    return float(clip)
