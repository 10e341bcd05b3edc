"""Scales and levels that training adjusts.

Both are learned as the logarithm of a factor on the fitted value. They start at zero, so they exist
before any data does; weight decay pulls them back to the fit; and no step can reorder the levels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import _checks
from nuq_observers._kernels import scales
from nuq_observers.nn.buffers import keeping_dtype
from nuq_observers.observers.base import NonUniformObserverBase
from nuq_observers.observers.recorder import statistics_mode

_MOST_GROWTH = 4.0  # A gap may grow or shrink by e to this power.


class Learner(nn.Module):
    """The half of FakeQuantize that holds these parameters. They keep their dtype in a cast."""

    activation_post_process: NonUniformObserverBase

    def _add_parameters(self, learn_scale: bool, learn_levels: bool) -> None:
        gaps = 2**self.activation_post_process.bits - 1
        self.log_gain = (
            nn.Parameter(torch.zeros(1)) if _checks.flag("learn_scale", learn_scale) else None
        )
        self.log_gaps = (
            nn.Parameter(torch.zeros(gaps)) if _checks.flag("learn_levels", learn_levels) else None
        )

    def _grid(self, x: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The fitted levels and scale, with what has been learned. `x` is what they will round."""
        observer = self.activation_post_process
        levels, scale = observer._held(None if x is None else x.device)
        self._size_parameters(levels.shape[:-1], None if scale is None else scale.shape)
        if self.log_gain is not None and scale is not None:
            gain, count = self.log_gain.to(scale.device), 1.0
            if x is not None:  # LSQ counts the features of one sample.
                count = x.numel() / (1 if observer._is_weight or x.dim() < 2 else x.shape[0])
            scale = learned_scale(scale, gain, levels, count / gain.numel(), observer.scale_dtype)
        if self.log_gaps is not None:
            levels = learned_levels(levels, self.log_gaps.to(levels.device))
        return levels, scale

    def _size_parameters(self, tables: tuple[int, ...], scale: tuple[int, ...] | None) -> None:
        """Gives the parameters their shapes in place, as an optimizer may already hold them."""
        observer = self.activation_post_process
        gain = scale if observer._is_weight and scale else (1,)
        for parameter, shape in (
            (self.log_gain, gain),
            (self.log_gaps, (*tables, 2**observer.bits - 1)),
        ):
            if parameter is not None and parameter.shape != shape:
                with statistics_mode():
                    parameter.data, parameter.grad = parameter.new_zeros(shape), None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Learner":
        return super()._apply(keeping_dtype(fn), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            saved = state_dict.get(prefix + name, parameter)
            unsized = parameter.shape in ((1,), saved.shape[-1:])
            if unsized and saved.shape != parameter.shape:
                parameter.data = parameter.new_zeros(saved.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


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
