"""Torch's fused attention, taken apart so that the operands of its two products can be rounded.

Each function takes the arguments of torch's, after the one that rounds a product's operands.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers.formats import compute_dtype

SCORES, MIX = "scores", "mix"
Rounding = Callable[[str, Tensor, Tensor], tuple[Tensor, Tensor]]


def scaled_dot_product(
    rounded: Rounding,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output, and the probabilities."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    query, key = rounded(SCORES, query, key.transpose(-2, -1))
    wide, scale = compute_dtype(query.dtype), query.shape[-1] ** -0.5 if scale is None else scale
    scores = ((query.to(wide) * scale) @ key.to(wide)).to(wide)
    if is_causal:
        allowed = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        scores = scores.masked_fill(~allowed, -math.inf)
    if attn_mask is None:
        probabilities = scores.softmax(-1)
    else:
        is_flags = attn_mask.dtype is torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if is_flags else scores + attn_mask
        sees_nothing = (scores == -math.inf).all(-1, keepdim=True)  # Torch gives it zeros.
        probabilities = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    probabilities = F.dropout(probabilities, dropout_p) if dropout_p else probabilities
    probabilities, value = rounded(MIX, probabilities.to(value.dtype), value)
    return probabilities @ value, probabilities


def multi_head(
    rounded: Rounding,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Torch passes the other arguments by their names."""
    get, is_batched = options.get, query.dim() == 3
    if get("static_k") is not None or get("static_v") is not None:
        raise ValueError("attention with static_k or static_v cannot be quantized: use skip=")
    separate: Any = [get("q_proj_weight"), get("k_proj_weight"), get("v_proj_weight")]
    weights = separate if get("use_separate_proj_weight") else in_proj_weight.chunk(3)
    biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    inputs = [x if is_batched else x[:, None] for x in (query, key, value)]
    q, k, v = (F.linear(x, w, b) for x, w, b in zip(inputs, weights, biases, strict=True))
    (rows, batch), columns = q.shape[:2], k.shape[0]
    if bias_k is not None and bias_v is not None:
        k, v = (torch.cat([x, b.expand(1, batch, -1)]) for x, b in ((k, bias_k), (v, bias_v)))
    if add_zero_attn:
        k, v = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in (k, v))
    mask = None
    for name in ("attn_mask", "key_padding_mask"):
        if (own := get(name)) is not None:
            if own.dtype is torch.bool:
                own = torch.zeros_like(own, dtype=q.dtype).masked_fill(own, -math.inf)
            if name == "key_padding_mask":
                own = own.reshape(batch, 1, 1, columns)
            elif own.dim() == 3:
                own = own.reshape(batch, num_heads, rows, columns)
            own = F.pad(own, (0, k.shape[0] - columns))
            mask = own if mask is None else mask + own
    if get("is_causal") and get("attn_mask") is None:
        raise RuntimeError("is_causal is only a hint to MultiheadAttention: pass attn_mask too")
    q, k, v = (x.unflatten(-1, (num_heads, -1)).permute(1, 2, 0, 3) for x in (q, k, v))
    dropout_p = dropout_p if get("training", True) else 0.0
    out, seen = scaled_dot_product(rounded, q, k, v, mask, dropout_p)
    out = F.linear(out.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    seen = seen.mean(1) if get("average_attn_weights", True) else seen
    out, seen = (out, seen) if is_batched else (out[:, 0], seen[0])
    return out, seen if get("need_weights", True) else None
