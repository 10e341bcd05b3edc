"""The parameters by which training adjusts scales and levels.

Both are learned as the logarithm of a factor on the fitted value. They start at zero, so they exist
before any data does; weight decay pulls them back to the fit; and no step can reorder the levels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import _checks
from nuq_observers.nn.buffers import keeping_dtype
from nuq_observers.observers.base import NonUniformObserverBase, quantizer_of
from nuq_observers.observers.modes import NOTHING_LEARNED, Learned, statistics_mode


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

    def _learned(self, device: torch.device | None = None) -> Learned:
        if not (parameters := self._parameters):
            return NOTHING_LEARNED
        gain, gaps = parameters.get("log_gain"), parameters.get("log_gaps")
        if gain is None and gaps is None:
            return NOTHING_LEARNED
        if device is not None and device != (gaps if gain is None else gain).device:  # type: ignore[union-attr]
            gain, gaps = (None if p is None else p.to(device) for p in (gain, gaps))  # type: ignore[assignment]
        return Learned(gain, gaps)

    def _size_parameters(self) -> None:
        """Gives the parameters their shapes in place, as an optimizer may already hold them."""
        quantizer = quantizer_of(self.activation_post_process)
        levels, scale, _ = quantizer.stored.padded()
        gain = scale.shape if quantizer.spec.is_weight and scale.dim() else (1,)
        gaps = (*levels.shape[:-1], levels.shape[-1] - 1)
        for parameter, shape in ((self.log_gain, gain), (self.log_gaps, gaps)):
            if parameter is not None and parameter.shape != shape:
                with statistics_mode():
                    parameter.data, parameter.grad = parameter.new_zeros(shape), None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Learner":
        stored = quantizer_of(self.activation_post_process).stored
        stored.expect_dtype(fn(stored.padded()[1].new_empty(0)).dtype)
        return super()._apply(keeping_dtype(fn), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            saved = state_dict.get(prefix + name, parameter)
            unsized = parameter.shape in ((1,), saved.shape[-1:])
            if unsized and saved.shape != parameter.shape:
                parameter.data = parameter.new_zeros(saved.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)


def normalised(weight: Tensor) -> Tensor:
    """APoT's weight normalisation: zero mean and unit variance over the whole tensor."""
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    deviation, mean = torch.std_mean(wide, correction=0)
    return ((wide - mean) / deviation.where(deviation > 0, 1)).to(weight.dtype)
