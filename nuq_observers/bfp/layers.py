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


class Attention(BFPLayer):
    """Rounds the projections. torch's function does the rest, with identities for its weights."""

    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if self.in_proj_weight is None:
            weights = [self._rounded(getattr(self, f"{name}_proj_weight")) for name in "qkv"]
        else:
            weights = self._rounded(self.in_proj_weight).chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        batch = int(self.batch_first and query.dim() == 3)
        parts = zip((query, key, value), weights, biases, strict=True)
        q, k, v = (self._product(F.linear, *part).transpose(0, batch) for part in parts)
        eye = torch.eye(self.embed_dim, dtype=q.dtype, device=q.device)
        out, scores = F.multi_head_attention_forward(
            q, k, v, self.embed_dim, self.num_heads, None, None, self.bias_k, self.bias_v,
            self.add_zero_attn, self.dropout, eye, None, self.training, key_padding_mask,
            need_weights, attn_mask, True, eye, eye, eye,
            average_attn_weights=average_attn_weights, is_causal=is_causal,
        )  # fmt: skip
        return self.out_proj(out.transpose(0, batch)), scores


class BFPLinear(Dense, nn.Linear):
    """``linear(Q(x), Q(weight)) + bias``, and Q of the gradient that comes back.

    It takes nn.Linear's arguments, and the keywords `mant_bits` (7), `tile` and `rounding` of
    `quantize`. In `eval()` it rounds to nearest.
    """


class BFPConv2d(Convolution, nn.Conv2d):
    """As `BFPLinear`, for nn.Conv2d."""
