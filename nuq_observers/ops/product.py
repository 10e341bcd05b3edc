"""The product of inputs with a packed weight, and its gradient."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers._kernels import reference
from nuq_observers._kernels.loader import kernels_for
from nuq_observers._kernels.reference_product import Product, ProductForm
from nuq_observers._kernels.reference_step import Kernels
from nuq_observers.formats import Blocks, Granularity, code_bits, compute_dtype
from nuq_observers.ops.operators import PACKED, Operand, check_device, check_packed, checked_blocks
from nuq_observers.ops.registry import differentiate, needs_dispatcher, operator

WIDEST_ROTATION = 64


def _fake(x: Tensor, *arguments: Any) -> Tensor:
    shape, _, _, transposed = arguments[4:8]
    return x.new_empty((*x.shape[:-1], shape[transposed]))


@operator(
    f"linear(Tensor x, {PACKED}, Tensor? bias, bool transposed, Tensor? column_scale=None, "
    "int rotation=1) -> Tensor",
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
    column_scale: Tensor | None = None,
    rotation: int = 1,
) -> Tensor:
    """``x @ weight.T + bias``, or ``x @ weight`` if `transposed`, in the dtype of `x`.

    The scale may have 16 bits, as it is stored. The last two arguments are the weight's basis.
    """
    columns = column_scale
    operands = (
        (x.shape, x.dtype, device := x.device),
        (packed.shape, packed.dtype, packed.device),
        (levels.shape, levels.dtype, levels.device),
        (scale.shape, scale.dtype, scale.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        None if columns is None else (columns.shape, columns.dtype, columns.device),
    )
    prepare = _prepared.__wrapped__ if torch.compiler.is_compiling() else _prepared
    form = granularity, tuple(shape), dtype, transposed, rotation
    run, weight = prepare(kernels_for(device), operands, *form), (packed, levels, scale)
    return run(x, *map(Tensor.contiguous, weight), bias, *() if columns is None else (columns,))


def change_basis(x: Tensor, column_scale: Tensor | None, width: int, back: bool) -> Tensor:
    """The reference's function, in one pass unless autograd or a tracer must follow its steps."""
    is_followed = torch.compiler.is_compiling() or needs_dispatcher((x, column_scale))
    is_stored = column_scale is None or column_scale.dtype is torch.bfloat16
    if width == 1 or is_followed or not is_stored or not x.numel():
        return reference.change_basis(x, column_scale, width, back)
    columns = None if column_scale is None else column_scale.to(x.device)
    _check_basis(x, x.shape[-1], columns, width)
    return kernels_for(x.device).change_basis(x, columns, width, back)


@functools.lru_cache(maxsize=1024)
def _prepared(
    kernels: Kernels,
    operands: tuple[Any, ...],
    granularity: Granularity,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    transposed: bool,
    rotation: int,
) -> Product:
    """Checks the operands, once for each form of them."""
    x, packed, levels, scale, bias, columns = (own and Operand(*own) for own in operands)
    is_stored = scale.dtype in (torch.float16, torch.bfloat16)
    wide = scale._replace(dtype=compute_dtype(dtype)) if is_stored else scale
    blocks = checked_blocks(shape, dtype, x.device, levels, wide, granularity)
    _check_operands(x, blocks, bias, transposed)
    _check_basis(x, shape[1], columns, rotation)
    check_device("the weight", packed, x.device)
    check_packed(packed, code_bits(levels.shape[-1]), shape[0] * shape[1])
    if 0 in x.shape or 0 in shape:
        return functools.partial(_of_nothing, shape[transposed])
    weight = blocks, dtype, levels.shape, math.prod(scale.shape), scale.dtype
    form = ProductForm(x.shape, x.dtype, *weight)
    if columns is None and rotation == 1:
        return kernels.prepare_linear(form, transposed)
    return kernels.prepare_in_basis(form, transposed, rotation)


def _of_nothing(outputs: int, x: Tensor, *operands: Any) -> Tensor:
    out, bias = x.new_zeros((*x.shape[:-1], outputs)), operands[3]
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


def _check_basis(x: Tensor | Operand, count: int, scale: Any, width: int) -> None:
    if width < 1 or math.gcd(count, WIDEST_ROTATION) % width:
        raise ValueError(f"the rotation must divide {WIDEST_ROTATION} and {count}, got {width}")
    wanted = (count,), torch.bfloat16, x.device
    if scale is not None and (scale.shape, scale.dtype, scale.device) != wanted:
        raise ValueError(
            f"column_scale must be {count} values of bfloat16 on {x.device}, got "
            f"{tuple(scale.shape)} of {scale.dtype} on {scale.device}"
        )


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    column_scale, ctx.rotation = inputs[10:] or (None, 1)
    ctx.save_for_backward(*inputs[1:4], column_scale)
    ctx.form = Granularity(*inputs[4:6]), *inputs[6:8], None, not inputs[9]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    results: list[Any] = [None] * len(needed := ctx.needs_input_grad)
    if any((*needed[2:4], *needed[10:])):
        raise RuntimeError("a packed weight's levels and scales get no gradient: use prepare_qat")
    if needed[0]:
        *weight, column_scale = ctx.saved_tensors
        arguments: Any = *weight, *ctx.form, column_scale, ctx.rotation
        results[0] = linear(gradient, *arguments)
    if needed[8]:
        results[8] = gradient.unsqueeze(0).flatten(0, -2).sum(0)
    return tuple(results)


def _tangent(inputs: list[Any], tangents: tuple[Any, ...]) -> Tensor:
    arguments: Any = *inputs[1:4], Granularity(*inputs[4:6]), *inputs[6:8], tangents[8], *inputs[9:]
    return linear(tangents[0], *arguments)


differentiate("linear", _backward, _tangent, _save_weight)
