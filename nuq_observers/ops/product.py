"""The product of inputs with a packed weight, and its gradient."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers._kernels.loader import kernels_for
from nuq_observers._kernels.reference_product import Matrix, Product, ProductForm
from nuq_observers._kernels.reference_step import Kernels
from nuq_observers.formats import Blocks, Granularity, code_bits, compute_dtype
from nuq_observers.ops.operators import PACKED, Operand, check_device, check_packed, checked_blocks
from nuq_observers.ops.registry import differentiate, operator


def _fake(x: Tensor, *arguments: Any) -> Tensor:
    *_, shape, _, _, transposed = arguments
    return x.new_empty((*x.shape[:-1], shape[transposed]))


@operator(
    f"linear(Tensor x, {PACKED}, Tensor? bias, bool transposed) -> Tensor",
    _fake,
    serves_inference=True,
)
def linear(
    x: Tensor,
    packed: Tensor,
    levels: Tensor,
    scale: Tensor,
    granularity: Granularity,
    shape: Sequence[int],
    dtype: torch.dtype,
    bias: Tensor | None,
    transposed: bool,
) -> Tensor:
    """``x @ weight.T + bias``, or ``x @ weight`` if `transposed`, in the dtype of `x`.

    The scale may have 16 bits, as it is stored.
    """
    operands = (
        (x.shape, x.dtype, device := x.device),
        (packed.shape, packed.dtype, packed.device),
        (levels.shape, levels.dtype, levels.device),
        (scale.shape, scale.dtype, scale.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )
    prepare = _prepared.__wrapped__ if torch.compiler.is_compiling() else _prepared
    run = prepare(kernels_for(device), operands, granularity, tuple(shape), dtype, transposed)
    return run(x, packed.contiguous(), levels.contiguous(), scale.contiguous(), bias)


@functools.lru_cache(maxsize=1024)
def _prepared(
    kernels: Kernels,
    operands: tuple[Any, ...],
    granularity: Granularity,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    transposed: bool,
) -> Product:
    """Checks the operands, once for each form of them."""
    x, packed, levels, scale, bias = (operand and Operand(*operand) for operand in operands)
    is_stored = scale.dtype in (torch.float16, torch.bfloat16)
    wide = scale._replace(dtype=compute_dtype(dtype)) if is_stored else scale
    blocks = checked_blocks(shape, dtype, x.device, levels, wide, granularity)
    _check_operands(x, blocks, bias, transposed)
    check_device("the weight", packed, x.device)
    check_packed(packed, code_bits(levels.shape[-1]), shape[0] * shape[1])
    if 0 in x.shape or 0 in shape:
        return functools.partial(_of_nothing, shape[transposed])
    if transposed:
        return lambda x, packed, levels, scale, _: kernels.linear_transposed(
            x, Matrix(packed, levels, scale.to(wide.dtype), blocks, dtype)
        )
    weight = blocks, dtype, levels.shape, math.prod(scale.shape), scale.dtype
    return kernels.prepare_linear(ProductForm(x.shape, x.dtype, *weight))


def _of_nothing(outputs: int, x: Tensor, *weight_and_bias: Any) -> Tensor:
    out, bias = x.new_zeros((*x.shape[:-1], outputs)), weight_and_bias[-1]
    return out if bias is None else out + bias


def _check_operands(x: Operand, blocks: Blocks, bias: Operand | None, transposed: bool) -> None:
    shape = blocks.shape
    if len(shape) != 2 or x.shape[-1:] != (shape[not transposed],):
        raise ValueError(
            f"cannot multiply an input of the shape {tuple(x.shape)} by a weight of {shape}"
        )
    if not x.dtype.is_floating_point or x.dtype.itemsize < 2:
        raise TypeError(f"the input must be float32, float16, bfloat16 or float64, got {x.dtype}")
    if bias is None:
        return
    if transposed or (bias.shape, bias.dtype, bias.device) != (shape[:1], x.dtype, x.device):
        raise ValueError(
            f"the bias must be {shape[0]} values of {x.dtype} on {x.device}, got "
            f"{tuple(bias.shape)} of {bias.dtype} on {bias.device}"
        )


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.form, ctx.transposed = (Granularity(*inputs[4:6]), *inputs[6:8]), inputs[9]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    results: list[Any] = [None] * len(ctx.needs_input_grad)
    if any(ctx.needs_input_grad[2:4]):
        raise RuntimeError("a packed weight's levels and scales get no gradient: use prepare_qat")
    if ctx.needs_input_grad[0]:
        arguments: Any = *ctx.saved_tensors, *ctx.form, None, not ctx.transposed
        results[0] = linear(gradient, *arguments)
    if ctx.needs_input_grad[8]:
        results[8] = gradient.unsqueeze(0).flatten(0, -2).sum(0)
    return tuple(results)


def _tangent(inputs: list[Any], tangents: tuple[Any, ...]) -> Tensor:
    arguments: Any = *inputs[1:4], Granularity(*inputs[4:6]), *inputs[6:8], tangents[8], inputs[9]
    return linear(tangents[0], *arguments)


differentiate("linear", _backward, _tangent, _save_weight)
