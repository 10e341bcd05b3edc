"""What every backend's training step shares: its rules, its runs and the rows of its sample."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nuq_observers._support.devices import widest_dtype
from nuq_observers.formats import Blocks, scales

# A step's scale is the fitted one, times the gain; the fitted one, moved in proportion to its
# block's absmax; max|x| / max|levels|; or the least with which the table covers the block.
GIVEN, FOLLOW, ABSMAX, COVER = range(4)

# A row of the sample starts with the least and the greatest value of its stripe of the runs, the
# same for its source (that stripe, or one group), the source's length, and how many sources it
# stands for. Then come values of the source.
SAMPLE_HEADER = 6
MISSING = torch.finfo(torch.float32).min
STRIPES = 16  # Of a tensor with one scale.

MOST_GROWTH = 4.0  # A gap may grow or shrink by e to this power.
_SHORTEST_RUN, _LONGEST_RUN = 32, 1024


class Step(NamedTuple):
    """What a step reads beside the values. Tables may be padded with repeats of their last level.

    Attributes:
        scale, absmax: as fitted, where the rule needs them.
        sample, counts: a ring of (batches, rows, header and values), and the numbers of batches and
            of values that were not ordinary. The step adds to both.
        rounds: whether there is an output.
    """

    levels: Tensor
    scale: Tensor | None = None
    absmax: Tensor | None = None
    log_gain: Tensor | None = None
    log_gaps: Tensor | None = None
    seed: Tensor | None = None
    sample: Tensor | None = None
    counts: Tensor | None = None
    rule: int = ABSMAX
    scale_dtype: torch.dtype = torch.float32
    rounds: bool = True


# A step with all but its values and its seed. It gives the rounded values, the padded tables
# stacked on their slopes, and the scales.
Prepared = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor, Tensor]]


def runs(blocks: Blocks) -> tuple[int, int]:
    """The lengths of a row and of the runs that it is cut into. No run has two scales."""
    if blocks.has_groups or math.prod(blocks.scale_shape) > 1:
        return blocks.row, blocks.run
    size = math.prod(blocks.shape)
    return size, min(size, _LONGEST_RUN, -(-size // (_SHORTEST_RUN * STRIPES)) * _SHORTEST_RUN)


def run_count(blocks: Blocks) -> int:
    row, run = runs(blocks)
    return math.prod(blocks.shape) // row * -(-row // run)


def learned_levels(fitted: Tensor, log_gaps: Tensor) -> tuple[Tensor, Tensor]:
    """`fitted` with each gap stretched, and which tables could be.

    The level nearest zero stays, so zero remains a level.
    """
    wide = fitted.to(widest_dtype(fitted.device))
    growth = log_gaps[..., : fitted.shape[-1] - 1].to(wide.dtype).clamp(-MOST_GROWTH, MOST_GROWTH)
    shifts = torch.nn.functional.pad((wide.diff() * growth.expm1()).cumsum(-1), (1, 0))
    levels = (wide + (shifts - shifts.gather(-1, fitted.abs().argmin(-1, keepdim=True)))).float()
    # Levels that were a few units of the last place apart could still meet.
    usable = (levels.diff() > 0).all(-1, keepdim=True) & levels.isfinite().all(-1, keepdim=True)
    return torch.where(usable, levels, fitted), usable


def gained(scale: Tensor, log_gain: Tensor | None) -> Tensor:
    if log_gain is None:
        return scale
    gain = log_gain.to(widest_dtype(scale.device)).exp().to(scale.dtype)
    return scale * (gain.reshape(()) if gain.numel() == 1 else gain.reshape(scale.shape))


def measured_scale(job: Step, low: Tensor, high: Tensor, levels: Tensor, blocks: Blocks) -> Tensor:
    """The scales of blocks with these ranges, by any rule but GIVEN."""
    if job.rule != FOLLOW:
        cover = job.rule == COVER
        return scales.scale_from_range(low, high, levels, blocks, job.scale_dtype, cover)
    assert job.scale is not None and job.absmax is not None
    absmax = scales.magnitude(low, high)
    extent = blocks.along_axis(levels.abs().amax(-1), low.dim())
    moved = torch.where(job.absmax > 0, job.scale * (absmax / job.absmax), absmax / extent)
    return scales.round_scale(moved, job.scale_dtype)


def lsq_factor(
    levels: Tensor, scale: Tensor, blocks: Blocks, gain_count: int, values_each: float
) -> Tensor:
    """What each gain's gradient is multiplied by.

    Plain SGD then moves the scale as LSQ (Esser et al., arXiv 1902.08153) moves its step size: by
    ``1 / sqrt(values * positive levels)`` times the step's gradient.
    """
    wide = widest_dtype(scale.device)
    levels, size = levels.to(wide), scale.to(wide).abs()
    if gain_count == 1:
        levels, size = levels.reshape(-1, levels.shape[-1])[0], size.mean()
    positive = (levels > 0).sum(-1)
    gap = torch.where(positive > 0, levels[..., -1] / positive, 1)
    step, positive = size * blocks.along_axis(gap, size.dim()), positive.clamp(min=1).to(size)
    factor = 1 / (step.square() * (values_each * blocks.along_axis(positive, size.dim())).sqrt())
    return factor.nan_to_num(0, 0, 0)
