"""Layers whose products take block floating point, going forward and going back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers.bfp.formats import BlockFloat


class BFPLayer(nn.Module):
    """Mixed into a layer's class, which keeps its arguments, attributes and `state_dict`."""

    def __init__(
        self,
        *args: Any,
        mant_bits: int = 7,
        tile: int = 0,
        rounding: str = "nearest",
        **kwargs: Any,
    ) -> None:
        number_format = BlockFloat(mant_bits, tile, rounding)
        super().__init__(*args, **kwargs)
        self._format = number_format

    def extra_repr(self) -> str:
        options = ", ".join(f"{key}={value!r}" for key, value in vars(self._format).items())
        return ", ".join(filter(None, [super().extra_repr(), options]))

    def _rounded(self, x: Tensor) -> Tensor:
        return self._format.round(x, self.training)

    def _product(
        self, op: Callable[..., Tensor], x: Tensor, rounded_weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """The bias and its gradient are no part of the product, and stay in floating point."""
        out = self._format.round_gradient(op(self._rounded(x), rounded_weight), self.training)
        if bias is None:
            return out
        return out + bias.to(out.dtype).view(-1, *[1] * (rounded_weight.dim() - 2))


class Dense(BFPLayer):
    def forward(self: Any, input: Tensor) -> Tensor:
        op = F.linear if isinstance(self, nn.Linear) else torch.matmul  # GPT-2's Conv1D
        return self._product(op, input, self._rounded(self.weight), self.bias)


class Convolution(BFPLayer):
    def forward(self: Any, input: Tensor) -> Tensor:
        def op(x: Tensor, weight: Tensor) -> Tensor:
            return self._conv_forward(x, weight, None)

        return self._product(op, input, self._rounded(self.weight), self.bias)


class TransposedConvolution(BFPLayer):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        dims, window = len(self.kernel_size), (self.stride, self.padding)
        extra = self._output_padding(
            input, output_size, *window, self.kernel_size, dims, self.dilation
        )

        def op(x: Tensor, weight: Tensor) -> Tensor:
            transposed = getattr(F, f"conv_transpose{dims}d")
            return transposed(x, weight, None, *window, extra, self.groups, self.dilation)

        return self._product(op, input, self._rounded(self.weight), self.bias)


class BFPLinear(Dense, nn.Linear):
    """``linear(Q(x), Q(weight)) + bias``, and Q of the gradient that comes back.

    It takes nn.Linear's arguments, and the keywords `mant_bits` (7), `tile` and `rounding` of
    `quantize`. In `eval()` it rounds to nearest.
    """


class BFPConv2d(Convolution, nn.Conv2d):
    """As `BFPLinear`, for nn.Conv2d."""
