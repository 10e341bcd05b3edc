"""The operators of block floating point."""

from typing import Any

import torch
from torch import Tensor

from nuq_observers._kernels.loader import kernels_for
from nuq_observers._kernels.reference import Seed
from nuq_observers._support import checks
from nuq_observers.ops.operators import check_seed
from nuq_observers.ops.registry import differentiate, operator, same_tangent

_ARGUMENTS = "(Tensor x, int mant_bits, int tile, Tensor? seed) -> Tensor"


@operator(f"block_float{_ARGUMENTS}", lambda x, *_: torch.empty_like(x))
def block_float(x: Tensor, mant_bits: int, tile: int, seed: Seed) -> Tensor:
    _write(out := torch.empty_like(x), x, mant_bits, tile, seed)
    return out


@operator(f"block_float_gradient{_ARGUMENTS}", lambda x, *_: torch.empty_like(x))
def block_float_gradient(x: Tensor, mant_bits: int, tile: int, seed: Seed) -> Tensor:
    """A copy of `x`, whose gradient is rounded."""
    return x.clone()


def block_float_into(out: Tensor, x: Tensor, mant_bits: int, tile: int, seed: Seed) -> None:
    """Overwrites `out`, which may be `x`. Nothing traces or differentiates this."""
    _write(out, x, mant_bits, tile, seed)
    torch.autograd.graph.increment_version(out)


def _write(out: Tensor, x: Tensor, mant_bits: int, tile: int, seed: Seed) -> None:
    checks.float_tensor("x", x)
    check_seed(seed, x.device)
    arguments = checks.mant_bits("mant_bits", mant_bits), checks.integer("tile", tile, 0), seed
    if x.numel():
        x = x.contiguous()
        direct = out.is_contiguous() and (out.dtype, out.shape) == (x.dtype, x.shape)
        result = out if direct else torch.empty_like(x)
        kernels_for(x.device).block_float(x, *arguments, result)
        if not direct:
            out.copy_(result)


def _save_format(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.mant_bits, ctx.tile, seed = inputs
    ctx.save_for_backward(seed)


def _round_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return block_float(gradient, ctx.mant_bits, ctx.tile, *ctx.saved_tensors), None, None, None


differentiate("block_float", lambda ctx, gradient: (gradient, None, None, None), same_tangent)
differentiate("block_float_gradient", _round_gradient, same_tangent, _save_format)
