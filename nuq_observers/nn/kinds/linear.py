"""nn.Linear, and GPT-2's Conv1D, which stores the transposed weight."""

import math
import sys
from typing import Any

from torch import Tensor, nn

from nuq_observers._support.tracing import autocasts
from nuq_observers.nn.kinds.base import OneWeight, even_share, register
from nuq_observers.nn.layers import PACKED_SUFFIX, WithWeight, forward_owner

# A weight this small is quick to dequantize, and its layer then gives the float layer's very bits.
_SMALL = 2**16
_WEIGHT = "weight" + PACKED_SUFFIX
_FEATURES = -1, 1  # With more than two dimensions the second is wrong, and the first call mends it.


class _FromCodes(nn.Module):
    _float_class: Any
    _input_dtype: Any

    def forward(self, input: Tensor) -> Tensor:
        # A module finds its members only after Python's own search has failed, which is slow.
        weight, parameters = vars(self)["_modules"][_WEIGHT], self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        if input.is_nested or (
            math.prod(weight.view.shape) <= _SMALL
            and (bias is None or bias.dtype is input.dtype or autocasts(input))
        ):
            layer = WithWeight(self, weight.dequantize(self._input_dtype))
            return self._float_class.forward(layer, input)
        return weight.linear(input, bias)


@register
class Linear(OneWeight):
    classes: tuple[type, ...] = (nn.Linear,)
    has_input_rows = is_dense = True

    def input_channels(self, layer: Any, axis: int) -> int | None:
        return layer.weight.shape[1 - self.transposed_groups(layer)] if axis in _FEATURES else None

    def output_channels(self, layer: Any, axis: int) -> int | None:
        return layer.weight.shape[self.transposed_groups(layer)] if axis in _FEATURES else None

    def channel_axis(self, layer: Any) -> int | None:
        return -1

    def is_plain(self, layer: Any) -> bool:
        return is_plain(getattr(type(layer), "_float_class", type(layer)))

    def packed_mixin(self, cls: Any) -> type | None:
        return _FromCodes if is_plain(cls) else None

    def fits(self, layer: Any, x: Tensor) -> bool:
        return x.shape[-1:] == (self.input_channels(layer, -1),)

    def input_rows(self, layer: Any, x: Tensor, share: float = 1.0) -> Tensor:
        return even_share(x.reshape(-1, x.shape[-1]), 1, share)[None]

    def sample_count(self, layer: Any, x: Tensor) -> int:
        return x.numel() // x.shape[-1]


@register
class TransposedLinear(Linear):
    def covers(self, layer: nn.Module) -> bool:
        return isinstance(layer, gpt2_conv1d())

    def transposed_groups(self, layer: Any) -> int:
        return 1


def is_plain(cls: Any) -> bool:
    """Whether the class's forward is ``x @ matrix.T + bias`` and nothing else."""
    return forward_owner(cls) in (nn.Linear, *gpt2_conv1d())


def gpt2_conv1d() -> tuple[type, ...]:
    """No model can have one before transformers has loaded it."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return () if utilities is None else (utilities.Conv1D,)
