"""Each operator's schema, fake kernel and checks. The kernels take what passes these on trust."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers._kernels.loader import kernels_for
from nuq_observers._kernels.reference import Seed
from nuq_observers._support import checks
from nuq_observers.formats import Blocks, Granularity, code_bits, compute_dtype, packed_size
from nuq_observers.ops.registry import GRANULARITY, operator

_GRID = f"Tensor levels, Tensor scale, {GRANULARITY}"
PACKED = f"Tensor packed, {_GRID}, SymInt[] shape, ScalarType dtype"
_RULE = f"Tensor levels, {GRANULARITY}, ScalarType scale_dtype"


class Operand(NamedTuple):
    """What the checks read of a tensor. Unlike a tensor, it can be a cache's key."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def check_device(name: str, tensor: Tensor | Operand, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on the values' device, {device}, got {tensor.device}")


def check_seed(seed: Seed, device: torch.device) -> None:
    if seed is not None:
        check_device("the seed", seed, device)
        if seed.dtype is not torch.int64 or seed.dim():
            raise TypeError(f"the seed must be one int64, got {seed.dtype} {tuple(seed.shape)}")


def _blocks_for(
    shape: Sequence[int],
    dtype: torch.dtype,
    granularity: Granularity,
    levels_form: tuple[torch.Size, torch.dtype],
    scale_form: tuple[torch.Size, torch.dtype] | None,
) -> Blocks:
    checks.one_of("the dtype", dtype, checks.FLOAT_DTYPES)
    if scale_form is not None and scale_form[1] is not compute_dtype(dtype):
        raise TypeError(f"cannot quantize {dtype} values with a {scale_form[1]} scale")
    if levels_form[1] is not torch.float32:
        raise TypeError(f"levels must be float32, got {levels_form[1]}")
    checks.table_size(levels_form[0])
    blocks = granularity.of(shape)
    blocks.check(levels_form[0], () if scale_form is None else scale_form[0])
    return blocks


_remembered_blocks = functools.lru_cache(maxsize=1024)(_blocks_for)


def checked_blocks(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    levels: Tensor | Operand,
    scale: Tensor | Operand | None,
    granularity: Granularity,
    seed: Seed = None,
    *,
    symbolic: bool = False,
) -> Blocks:
    check_device("levels", levels, device)
    if scale is not None:
        check_device("scale", scale, device)
    check_seed(seed, device)
    symbolic = symbolic or torch.compiler.is_compiling()
    make: Callable[..., Blocks] = _blocks_for if symbolic else _remembered_blocks
    scale_form = None if scale is None else (scale.shape, scale.dtype)
    return make(shape, dtype, granularity, (levels.shape, levels.dtype), scale_form)


def _elementwise(
    kernel: Callable[..., Tensor], blocks: Blocks, in_order: bool, *tensors: Tensor
) -> Tensor:
    """Runs kernel(blocks, *contiguous tensors), and gives the result the last one's memory format.

    Unless `in_order`, the values may be visited in memory order, which spares channels_last a copy.
    """
    x = tensors[-1]
    if 0 in blocks.shape:
        return torch.empty_like(x)
    if x.is_contiguous():
        return kernel(blocks, *map(Tensor.contiguous, tensors))
    ordered, blocks = laid_out(blocks, in_order, *tensors)
    return like(x, kernel(blocks, *ordered), blocks, in_order)


def laid_out(blocks: Blocks, in_order: bool, *tensors: Tensor) -> tuple[list[Tensor], Blocks]:
    """Contiguous tensors and their blocks, in the last one's memory order where that may be."""
    if in_order or blocks.has_groups:
        return [tensor.contiguous() for tensor in tensors], blocks
    order = _memory_order(tensors[-1])
    permuted = [tensor.permute(order).contiguous() for tensor in tensors]
    axis = None if blocks.axis is None else order.index(blocks.axis)
    return permuted, Blocks(permuted[0].shape, axis)


def like(x: Tensor, result: Tensor, blocks: Blocks, in_order: bool) -> Tensor:
    """A result from `laid_out` tensors, in the shape and the memory format of `x`."""
    if in_order or blocks.has_groups:
        return torch.empty_like(x).copy_(result)
    # Autograd would forbid changing a view in place.
    return result.as_strided(x.shape, torch.empty_like(x, device="meta").stride()).detach()


def _memory_order(x: Tensor) -> list[int]:
    return sorted(range(x.dim()), key=torch.empty_like(x, device="meta").stride, reverse=True)


def _fake_like_x(
    x: Tensor, levels: Tensor, scale: Tensor, granularity: Granularity, *_: Any
) -> Tensor:
    checked_blocks(x.shape, x.dtype, x.device, levels, scale, granularity, symbolic=True)
    return torch.empty_like(x)


@operator(f"fake_quantize(Tensor x, {_GRID}, Tensor? seed, bool mask) -> Tensor", _fake_like_x)
def round_to_grid(
    x: Tensor, levels: Tensor, scale: Tensor, granularity: Granularity, seed: Seed, mask: bool
) -> Tensor:
    """`mask` says whether the backward pass zeroes the gradient of clipped values."""
    blocks = checked_blocks(x.shape, x.dtype, x.device, levels, scale, granularity, seed)
    run = kernels_for(x.device).fake_quantize
    levels, scale = levels.contiguous(), scale.contiguous()
    return _elementwise(lambda b, x: run(x, levels, scale, b, seed), blocks, seed is not None, x)


@operator(
    f"scale_and_round(Tensor x, {_RULE}, Tensor? seed) -> Tensor", lambda x, *_: torch.empty_like(x)
)
def scale_and_round(
    x: Tensor, levels: Tensor, granularity: Granularity, scale_dtype: torch.dtype, seed: Seed
) -> Tensor:
    """`round_to_grid` with the scales of `block_scale`, in one pass over `x` where that can be."""
    checks.one_of("scale_dtype", scale_dtype, checks.SCALE_DTYPES)
    blocks = checked_blocks(x.shape, x.dtype, x.device, levels, None, granularity, seed)
    run, levels = kernels_for(x.device).scale_and_round, levels.contiguous()
    in_order = seed is not None
    return _elementwise(lambda b, x: run(x, levels, b, scale_dtype, seed), blocks, in_order, x)


def _zero_scale(x: Tensor, levels: Tensor, granularity: Granularity, *_: Any) -> Tensor:
    return x.new_zeros(granularity.of(x.shape).scale_shape, dtype=compute_dtype(x.dtype))


@operator(f"block_scale(Tensor x, {_RULE}, bool cover) -> Tensor", _zero_scale)
def block_scale(
    x: Tensor, levels: Tensor, granularity: Granularity, scale_dtype: torch.dtype, cover: bool
) -> Tensor:
    """``max|x| / max|levels|`` for each block. With `cover`, the table covers both its ends."""
    checks.one_of("scale_dtype", scale_dtype, checks.SCALE_DTYPES)
    blocks = checked_blocks(x.shape, x.dtype, x.device, levels, None, granularity)
    if x.numel() == 0:
        return _zero_scale(x, levels, granularity)
    run = kernels_for(x.device).block_scale
    return run(x.contiguous(), levels.contiguous(), blocks, scale_dtype, cover)


@operator(f"mask_gradient(Tensor x, {_GRID}, Tensor gradient) -> Tensor", _fake_like_x)
def mask_gradient(
    x: Tensor, levels: Tensor, scale: Tensor, granularity: Granularity, gradient: Tensor
) -> Tensor:
    blocks = checked_blocks(x.shape, x.dtype, x.device, levels, scale, granularity)
    if (gradient.shape, gradient.dtype, gradient.device) != (x.shape, x.dtype, x.device):
        raise ValueError("the gradient must have the shape, dtype and device of x")
    run = kernels_for(x.device).mask_gradient
    levels, scale = levels.contiguous(), scale.contiguous()
    return _elementwise(lambda b, g, x: run(g, x, levels, scale, b), blocks, False, gradient, x)


@operator(
    f"encode(Tensor x, {_GRID}, Tensor? seed) -> Tensor",
    lambda x, *_: x.new_empty(x.shape, dtype=torch.uint8),
)
def encode(
    x: Tensor, levels: Tensor, scale: Tensor, granularity: Granularity, seed: Seed
) -> Tensor:
    blocks = checked_blocks(x.shape, x.dtype, x.device, levels, scale, granularity, seed)
    if x.numel() == 0:
        return x.new_empty(x.shape, dtype=torch.uint8)
    run = kernels_for(x.device).encode
    return run(x.contiguous(), levels.contiguous(), scale.contiguous(), blocks, seed)


def _nothing_packed(
    x: Tensor, levels: Tensor, scale: Tensor | None, granularity: Granularity, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    packed = x.new_empty(packed_size(x.numel(), code_bits(levels.shape[-1])), dtype=torch.uint8)
    own = _zero_scale(x, levels, granularity) if scale is None else scale.new_empty(0)
    return packed, own, x.new_zeros((), dtype=torch.bool)


@operator(
    f"quantize(Tensor x, Tensor levels, Tensor? scale, {GRANULARITY}, "
    "ScalarType scale_dtype, Tensor? seed, float limit) -> (Tensor, Tensor, Tensor)",
    _nothing_packed,
)
def quantize(
    x: Tensor,
    levels: Tensor,
    scale: Tensor | None,
    granularity: Granularity,
    scale_dtype: torch.dtype,
    seed: Seed,
    limit: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`block_scale`, `encode` and `pack`, in one pass over `x` where that can be.

    Returns the packed codes; the scale, or an empty tensor if it was given; and whether any value
    is NaN or greater in magnitude than `limit`.
    """
    checks.one_of("scale_dtype", scale_dtype, checks.SCALE_DTYPES)
    blocks = checked_blocks(x.shape, x.dtype, x.device, levels, scale, granularity, seed)
    if not 0 <= limit <= torch.finfo(x.dtype).max:
        raise ValueError(f"limit must be finite in {x.dtype} and not negative, got {limit}")
    if x.numel() == 0:
        return _nothing_packed(x, levels, scale, granularity)
    given = None if scale is None else scale.contiguous()
    packed, used, exceeded = kernels_for(x.device).quantize(
        x.contiguous(), levels.contiguous(), given, blocks, scale_dtype, seed, limit
    )
    return packed, used if given is None else used.new_empty(0), exceeded


def _empty_range(x: Tensor, granularity: Granularity) -> tuple[Tensor, Tensor]:
    low = x.new_full(granularity.of(x.shape).scale_shape, math.inf, dtype=compute_dtype(x.dtype))
    return low, -low


@operator(f"block_range(Tensor x, {GRANULARITY}) -> (Tensor, Tensor)", _empty_range)
def block_range(x: Tensor, granularity: Granularity) -> tuple[Tensor, Tensor]:
    checks.float_tensor("x", x)
    if x.numel() == 0:
        return _empty_range(x, granularity)
    return kernels_for(x.device).block_range(x.contiguous(), granularity.of(x.shape))


@operator(
    "pack(Tensor codes, int bits) -> Tensor",
    lambda codes, bits: codes.new_empty(packed_size(codes.numel(), bits)),
)
def pack(codes: Tensor, bits: int) -> Tensor:
    checks.bits(bits)
    if codes.dtype is not torch.uint8:
        raise TypeError(f"codes must be uint8, got {codes.dtype}")
    if codes.numel() == 0:
        return codes.new_empty(0)
    return kernels_for(codes.device).pack(codes.contiguous(), bits)


def check_packed(packed: Tensor | Operand, bits: int, count: int) -> None:
    size = packed_size(count, checks.bits(bits))
    if packed.dtype is not torch.uint8 or packed.shape != (size,):
        raise ValueError(
            f"{count} codes of {bits} bits need {size} bytes of uint8, "
            f"got {packed.dtype} of the shape {tuple(packed.shape)}"
        )


@operator(
    "unpack(Tensor packed, int bits, SymInt count) -> Tensor",
    lambda packed, bits, count: packed.new_empty(count),
)
def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    check_packed(packed, bits, count)
    if count <= 0:
        return packed.new_empty(count)
    return kernels_for(packed.device).unpack(packed.contiguous(), bits, count)


@operator(
    f"dequantize({PACKED}) -> Tensor",
    lambda packed, *args: packed.new_empty(args[-2], dtype=args[-1]),
)
def dequantize(
    packed: Tensor,
    levels: Tensor,
    scale: Tensor,
    granularity: Granularity,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    blocks = checked_blocks(tuple(shape), dtype, packed.device, levels, scale, granularity)
    check_packed(packed, code_bits(levels.shape[-1]), math.prod(shape))
    if 0 in shape:
        return packed.new_empty(shape, dtype=dtype)
    run = kernels_for(packed.device).dequantize
    return run(packed.contiguous(), levels.contiguous(), scale.contiguous(), blocks, dtype)
