"""Adds tensors to a summary."""

import math

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import reference
from nuq_observers._kernels.loader import kernels_for
from nuq_observers._support import checks
from nuq_observers._support.devices import in_float64
from nuq_observers.fit.summary import Summary, merge_range
from nuq_observers.formats import Blocks, compute_dtype

_SAMPLE = 1021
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
    wait: bool = True,
    capped: bool = True,
) -> None:
    """Adds the ordinary values of `x`, and counts NaN, infinities and masks in `summary.left_out`.

    Args:
        unit: one number for each of `blocks`. Values are divided by it, and weighted by its square,
            so that errors count as they would in the units of `x`.
        ranges: each block's `block_range`, if the caller has it.
        weight: one for each value.
        momentum: the weight of this batch, against everything before it.
        wait: whether the host may wait for the device, as it must to move the pivot.
        capped: whether a block's weight is limited, so that an outlier cannot rule the fit.
    """
    if x.numel() == 0:
        return
    checks.readable("x", x)
    x = x.detach().resolve_neg().contiguous()
    home = summary.to(x.device).ends.device
    if blocks is None or unit is None:
        blocks, unit = Blocks(x.shape), None
    ends = _scaled_ends(*ranges or ops.block_range(x, blocks.granularity), unit)
    ends = ends.to(home).double()
    if x.dtype is torch.float64:
        check_size(*ends.tolist())
    if wait and blocks.is_whole:
        update_pivot(summary, x)

    if unit is None:
        unit, weights = x.new_ones((), dtype=compute_dtype(x.dtype)), ends.new_ones(())
    else:
        unit, weights = unit.contiguous(), block_weights(unit, capped).contiguous()
    if momentum is not None:
        # The first batch has all the weight, and a batch without ordinary values fades nothing.
        one = ends.new_ones(())
        summary.bins.mul_(one.masked_fill(ends[0] <= ends[1], 1 - momentum))
        weights = weights * one.masked_fill(summary.ends[0] <= summary.ends[1], momentum)
    merge_range(summary.ends, ends, momentum)
    counts, add = (summary.bins, summary.left_out), kernels_for(x.device).accumulate
    if weight is None:
        add(*counts, summary.pivot, x, unit, blocks, weights, None)
        return
    for rows, slab in blocks.slabs():  # In float64 the weights are far larger than the values.
        own = weight[rows].to(home).double().contiguous()
        add(*counts, summary.pivot, x[rows], unit[rows], slab, weights[rows], own)


def _scaled_ends(lows: Tensor, highs: Tensor, unit: Tensor | None) -> Tensor:
    if unit is None:
        return torch.stack([lows, highs])
    divisor, flipped = torch.where(unit == 0, 1, unit), unit < 0
    lows, highs = torch.where(flipped, highs, lows), torch.where(flipped, lows, highs)
    return torch.stack([(lows / divisor).min(), (highs / divisor).max()])


def check_size(low: float, high: float) -> None:
    limits, reach = torch.finfo(torch.float32), max(-low, high)
    if reach > 0 and not limits.tiny <= reach <= limits.max:
        raise ValueError(
            f"levels are float32, and cannot be fitted to values of the size {reach:g}"
        )


def strided_sample(x: Tensor, size: int = _SAMPLE) -> Tensor:
    """About `size` of the values."""
    # An odd stride does not keep to the same few columns of the usual widths.
    return x.flatten()[:: x.numel() // size | 1]


def block_weights(unit: Tensor, capped: bool = True, batches: int = 1) -> Tensor:
    """`unit` may stack several `batches`, each of which gets a cap of its own."""
    size = in_float64(unit).abs()
    if capped and size.numel() > batches:
        # The median of the blocks that are not zero, without the host learning their number.
        rows = size.reshape(batches, -1)
        sample = rows[:, :: rows.shape[1] // _SAMPLE | 1]
        ordered = sample.masked_fill(sample == 0, math.inf).sort().values
        middle = ((sample != 0).sum(1, keepdim=True) - 1).clamp(min=0) // 2
        size = rows.clamp(max=ordered.gather(1, middle) * _HEAVIEST_BLOCK).reshape(size.shape)
    # Float64 blocks beyond these sizes count alike, so that the sums stay finite.
    return size.square() if capped else size.clamp(1e-140, 1e140).square() * (size > 0)


def update_pivot(summary: Summary, x: Tensor) -> None:
    """Moves the bins' centre onto data that lies far from zero, for as long as it stays there."""
    least, greatest = summary.ends.tolist()
    undecided = least > greatest or least == greatest == 0
    # What drew the pivot to zero may have faded since.
    undecided |= summary.pivot == 0 and greatest - least < min(abs(least), abs(greatest))
    if not undecided and summary.pivot == 0:
        return
    sample = strided_sample(x)
    sample = sample[reference.is_ordinary(sample) & (sample != 0)].float().sort().values
    if len(sample):
        low, median, high = (float(sample[int(len(sample) * q)]) for q in (0.05, 0.5, 0.95))
        pivot = median if high - low < min(abs(low), abs(high)) else 0.0
        summary.move_pivot(pivot if undecided else summary.common_pivot(pivot))
