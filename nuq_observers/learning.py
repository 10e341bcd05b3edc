"""Scales and levels that training adjusts.

Both are learned as the logarithm of a factor on the fitted value. They start at zero, so they exist
before any data does; weight decay pulls them back to the fit; and no step can reorder the levels.
"""

import torch
from torch import Tensor

from nuq_observers._kernels import scales

_MOST_GROWTH = 4.0  # A gap may grow or shrink by e to this power.


def learned_levels(fitted: Tensor, log_gaps: Tensor) -> Tensor:
    """`fitted` with each gap stretched. The level nearest zero stays, so zero remains a level."""
    growth = log_gaps[..., : fitted.shape[-1] - 1].float().clamp(-_MOST_GROWTH, _MOST_GROWTH)
    shifts = torch.nn.functional.pad((fitted.diff() * growth.expm1()).cumsum(-1), (1, 0))
    levels = fitted + (shifts - shifts.gather(-1, fitted.abs().argmin(-1, keepdim=True)))
    # Levels that were a few units of the last place apart could still meet.
    return torch.where((levels.diff() > 0).all(-1, keepdim=True), levels, fitted)


def learned_scale(
    fitted: Tensor, log_gain: Tensor, levels: Tensor, count: float, dtype: torch.dtype
) -> Tensor:
    """`fitted` times the gain, where `count` values share each element of the gain.

    The gradient is scaled so that plain SGD moves the scale as LSQ (Esser et al., arXiv 1902.08153)
    moves its step size: by ``1 / sqrt(count * positive levels)`` times the step's gradient.
    """
    gain = log_gain.to(fitted.dtype)
    with torch.no_grad():
        positive = (levels > 0).sum(-1).max().clamp(min=1)
        step = (
            fitted.abs()
            * gain.exp()
            * (levels.max().clamp(min=0).where(levels.max() > 0, 1) / positive)
        )
        step = step if step.numel() == gain.numel() else step.mean()
        factor = (step.square() * (count * positive).sqrt()).reciprocal().nan_to_num(0, 0, 0)
    gain = gain.detach() + (gain - gain.detach()) * factor
    return scales.round_scale_through((fitted * gain.exp()).reshape(fitted.shape), dtype)


def normalised(weight: Tensor) -> Tensor:
    """APoT's weight normalisation: zero mean and unit variance over the whole tensor."""
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    deviation, mean = torch.std_mean(wide, correction=0)
    return ((wide - mean) / deviation.where(deviation > 0, 1)).to(weight.dtype)
