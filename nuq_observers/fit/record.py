"""Adds tensors to a summary."""

import math

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import reference
from nuq_observers._kernels.blocks import Blocks, compute_dtype
from nuq_observers._kernels.loader import kernels_for
from nuq_observers.summary import Summary

_PIVOT_SAMPLE = 1021
# A block weighs as its scale squared, but as no more than a block this many times the median.
# Otherwise one outlier would draw the shared table towards its own group.
_HEAVIEST_BLOCK = 4.0


def record(
    summary: Summary,
    x: Tensor,
    *,
    blocks: Blocks | None = None,
    unit: Tensor | None = None,
    ranges: tuple[Tensor, Tensor] | None = None,
    weight: Tensor | None = None,
    momentum: float | None = None,
) -> int:
    """Adds the ordinary values of `x`, and returns how many were NaN, infinite or masks.

    Args:
        unit: one number for each of `blocks`. Values are divided by it, and weighted by its square,
            so that errors count as they would in the units of `x`.
        ranges: each block's `block_range`, if the caller has it.
        weight: one for each value.
        momentum: the weight of this batch, against everything before it.
    """
    if x.numel() == 0:
        return 0
    if x.is_meta or type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"cannot read the values of a {type(x).__name__} on {x.device}")
    x = x.detach().resolve_neg().contiguous()
    if blocks is None or unit is None:
        blocks, unit = Blocks(x.shape, None, None), x.new_ones((), dtype=compute_dtype(x.dtype))
    lows, highs = ranges or ops.block_range(x, blocks.axis, blocks.group_size)
    low, high = _scaled_range(lows, highs, unit)
    if low > high:
        return x.numel()
    if blocks.is_whole:
        _update_pivot(summary, x)

    share = 1.0 if momentum is None or summary.is_empty else momentum
    if momentum is None or summary.is_empty:
        summary.widen(low, high)
    else:
        summary.bins.mul_(1 - share)
        summary.low = (1 - share) * summary.low + share * low
        summary.high = (1 - share) * summary.high + share * high
    if weight is not None:
        weight = weight.double().contiguous()
    unit = unit.contiguous()
    accumulate = kernels_for(x.device).accumulate
    return accumulate(
        summary.bins, summary.pivot, x, unit, blocks, _block_weights(unit) * share, weight
    )


def _scaled_range(lows: Tensor, highs: Tensor, unit: Tensor) -> tuple[float, float]:
    ends = (torch.stack([lows, highs]) / torch.where(unit == 0, 1, unit))[:, lows <= highs]
    if ends.numel() == 0:
        return math.inf, -math.inf
    low, high = (float(end) for end in ends.aminmax())
    limits, reach = torch.finfo(torch.float32), max(-low, high)
    if unit.dtype is torch.float64 and reach != 0 and not limits.tiny <= reach <= limits.max:
        raise ValueError(
            f"levels are float32, and cannot be fitted to values of the size {reach:g}"
        )
    return low, high


def _block_weights(unit: Tensor) -> Tensor:
    size = unit.double().abs()
    if size.numel() > 1 and size.any():
        size = size.clamp(max=size[size > 0].median() * _HEAVIEST_BLOCK)
    return size.square()


def _update_pivot(summary: Summary, x: Tensor) -> None:
    """Moves the bins' centre onto data that lies far from zero, for as long as it stays there."""
    undecided = summary.is_empty or summary.low == summary.high == 0
    if not undecided and summary.pivot == 0:
        return
    sample = x.flatten()[:: x.numel() // _PIVOT_SAMPLE + 1]
    sample = sample[reference.is_ordinary(sample) & (sample != 0)].float().sort().values
    if len(sample):
        low, median, high = (float(sample[int(len(sample) * q)]) for q in (0.05, 0.5, 0.95))
        pivot = median if high - low < min(abs(low), abs(high)) else 0.0
        summary.move_pivot(pivot if undecided else summary.common_pivot(pivot))
