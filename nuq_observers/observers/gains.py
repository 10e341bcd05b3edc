"""A learned scale in plain operators, with the gradient that the fused step gives it."""

import torch
from torch import Tensor

from nuq_observers._kernels import step
from nuq_observers.observers.options import Spec


def learned_scale(
    spec: Spec, x: Tensor | None, levels: Tensor, scale: Tensor, log_gain: Tensor
) -> Tensor:
    """`scale` times the gain. `x` is what it will round, if that is known."""
    if x is not None and log_gain.requires_grad and torch.is_grad_enabled():
        fixed, blocks = log_gain.detach(), spec.granularity.of(x.shape)
        used = spec.format.scales.round(step.gained(scale, fixed))
        each = lsq_count(x, spec.is_weight) / fixed.numel()
        factor = step.lsq_factor(levels, used, blocks, fixed.numel(), each)
        log_gain = fixed + (log_gain - fixed) * factor.float()
    return spec.format.scales.round_through(step.gained(scale, log_gain))


def lsq_count(x: Tensor, is_weight: bool) -> int:
    """LSQ counts the values of a weight, or the features of one sample."""
    return x.numel() if is_weight or x.dim() < 2 else x.numel() // x.shape[0]
