"""The `torch.library` operators, with their checks, fake kernels and gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers import _checks
from nuq_observers._kernels import reference, scales
from nuq_observers._kernels.blocks import Blocks, code_bits, compute_dtype, packed_size
from nuq_observers._kernels.loader import kernels_for

_LIBRARY = torch.library.Library("nuq", "DEF")
_GRID = "Tensor levels, Tensor scale, int? axis, int? group_size"


def fake_quantize(
    x: Tensor,
    levels: Tensor,
    scale: Tensor | float | None = None,
    *,
    axis: int | None = None,
    group_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Rounds `x` onto ``levels * scale``, in the dtype, shape and memory format of `x`.

    Values out of range, infinities included, go to the end levels. NaN stays NaN.
    The gradient passes straight through. With a given scale it is zero more than half the
    outermost gap beyond an end level. `scale` and `levels` get gradients if they require them.

    Args:
        levels: 2 to 256 sorted, distinct values: (K,), or (C, K) for a table along `axis`.
        scale: one element, (C,) with `axis`, or ``(*x.shape[:-1], groups)`` with `group_size`.
            None means ``max|x| / max|levels|`` for each tensor, channel or group, without counting
            NaN, infinities and attention masks.
        group_size: groups run along the last dimension, and the last one may be short.
        scale_dtype: the scale is rounded to this dtype before the levels are chosen.
        rounding: "nearest", or "stochastic", which is unbiased and draws from `generator`.

    >>> fake_quantize(torch.tensor([-3.0, 0.2, 0.7]), torch.tensor([-1.0, 0.0, 0.5]), 2.0)
    tensor([-2.,  0.,  1.])
    """
    grid = resolve_grid(x, levels, scale, axis, group_size, scale_dtype, rounding, generator)
    return round_to_grid(x, *grid, scale is not None)


def resolve_grid(
    x: Tensor,
    levels: Tensor,
    scale: Tensor | float | None,
    axis: int | None,
    group_size: int | None,
    scale_dtype: torch.dtype,
    rounding: str,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor, int | None, int | None, Tensor | None]:
    """Checks a user's arguments, and returns the operators' levels, scale, axis, group and seed."""
    _checks.float_tensor("x", x)
    _checks.one_of("rounding", rounding, _checks.ROUNDINGS)
    _checks.one_of("scale_dtype", scale_dtype, _checks.SCALE_DTYPES)
    axis, group_size = _checks.granularity(axis, group_size)
    levels = _checks.table_shape(levels)
    if levels.device != x.device:
        levels = levels.to(x.device)
    stochastic = rounding == "stochastic"
    if scale is None:
        scale = compute_scale(x, levels, axis, group_size, scale_dtype, stochastic)
    else:
        scale = _given_scale(scale, x, scale_dtype)
    return levels, scale, axis, group_size, draw_seed(x, generator) if stochastic else None


def compute_scale(
    x: Tensor,
    levels: Tensor,
    axis: int | None,
    group_size: int | None,
    scale_dtype: torch.dtype,
    cover: bool,
) -> Tensor:
    blocks = Blocks(x.shape, axis, group_size)
    blocks.check(levels, None)
    low, high = block_range(x.detach(), axis, group_size)
    return scales.scale_from_range(low, high, levels.detach(), blocks, scale_dtype, cover)


def draw_seed(x: Tensor, generator: torch.Generator | None = None) -> Tensor:
    # As a tensor, the seed follows manual_seed, activation checkpointing and torch.compile.
    if generator is None:
        return torch.randint(2**62, (), device=x.device)
    return torch.randint(2**62, (), generator=generator, device=generator.device).to(x.device)


def _given_scale(scale: Tensor | float, x: Tensor, scale_dtype: torch.dtype) -> Tensor:
    dtype = compute_dtype(x.dtype)
    if isinstance(scale, Tensor):
        _checks.float_tensor("scale", scale)
        _check_device("scale", scale, x.device)
        given = scale if scale.dtype is dtype else scale.to(dtype)
    elif isinstance(scale, int | float):
        if not abs(scale) <= torch.finfo(dtype).max:
            raise ValueError(f"scale must be finite in {dtype}, got {scale}")
        given = x.new_full((), scale, dtype=dtype)
    else:
        raise TypeError(f"scale must be a tensor, a number or None, got {type(scale).__name__}")
    if scale_dtype.itemsize >= 4:
        return given
    rounded = scales.round_scale(given.detach(), scale_dtype)
    return rounded + (given - given.detach()) if given.requires_grad else rounded


def _check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on the values' device, {device}, got {tensor.device}")


def _operator(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Registers the decorated function as an operator on every device, and returns the operator."""

    def register(kernel: Callable[..., Any]) -> Any:
        name = _LIBRARY.define(schema)
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"nuq::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.nuq, name).default

    return register


def _checked_blocks(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    levels: Tensor,
    scale: Tensor,
    axis: int | None,
    group_size: int | None,
    seed: Tensor | None = None,
) -> Blocks:
    """Checks everything that the native kernels take on trust."""
    if dtype not in _checks.FLOAT_DTYPES or scale.dtype is not compute_dtype(dtype):
        raise TypeError(f"cannot quantize {dtype} values with a {scale.dtype} scale")
    if _checks.table_shape(levels) is not levels:
        raise TypeError(f"levels must be float32, got {levels.dtype}")
    if seed is not None and (seed.dtype is not torch.int64 or seed.dim()):
        raise TypeError(f"the seed must be one int64, got {seed.dtype} {tuple(seed.shape)}")
    for name, tensor in (("scale", scale), ("levels", levels), ("seed", seed)):
        if tensor is not None:
            _check_device(name, tensor, device)
    blocks = Blocks(shape, axis, group_size)
    blocks.check(levels, scale)
    return blocks


def _elementwise(
    kernel: Callable[..., Tensor], blocks: Blocks, in_order: bool, *tensors: Tensor
) -> Tensor:
    """Runs kernel(blocks, *contiguous tensors), and gives the result the last one's memory format.

    Unless `in_order`, the values may be visited in memory order, which spares channels_last a copy.
    """
    x = tensors[-1]
    if x.numel() == 0:
        return torch.empty_like(x)
    if x.is_contiguous():
        return kernel(blocks, *(tensor.contiguous() for tensor in tensors))
    out = torch.empty_like(x)
    if in_order or blocks.group_size is not None:
        return out.copy_(kernel(blocks, *(tensor.contiguous() for tensor in tensors)))
    order = sorted(range(x.dim()), key=out.stride, reverse=True)
    permuted = [tensor.permute(order).contiguous() for tensor in tensors]
    axis = None if blocks.axis is None else order.index(blocks.axis)
    result = kernel(Blocks(permuted[0].shape, axis, None), *permuted)
    return result.as_strided(out.shape, out.stride())


def _fake_like_x(
    x: Tensor, levels: Tensor, scale: Tensor, axis: Any, group: Any, *_: Any
) -> Tensor:
    _checked_blocks(x.shape, x.dtype, x.device, levels, scale, axis, group)
    return torch.empty_like(x)


@_operator(f"fake_quantize(Tensor x, {_GRID}, Tensor? seed, bool mask) -> Tensor", _fake_like_x)
def round_to_grid(
    x: Tensor,
    levels: Tensor,
    scale: Tensor,
    axis: int | None,
    group_size: int | None,
    seed: Tensor | None,
    mask: bool,
) -> Tensor:
    """`mask` says whether the backward pass zeroes the gradient of clipped values."""
    blocks = _checked_blocks(x.shape, x.dtype, x.device, levels, scale, axis, group_size, seed)
    run, levels, scale = (
        kernels_for(x.device).fake_quantize,
        levels.contiguous(),
        scale.contiguous(),
    )
    return _elementwise(lambda b, x: run(x, levels, scale, b, seed), blocks, seed is not None, x)


@_operator(f"mask_gradient(Tensor x, {_GRID}, Tensor gradient) -> Tensor", _fake_like_x)
def mask_gradient(
    x: Tensor,
    levels: Tensor,
    scale: Tensor,
    axis: int | None,
    group_size: int | None,
    gradient: Tensor,
) -> Tensor:
    blocks = _checked_blocks(x.shape, x.dtype, x.device, levels, scale, axis, group_size)
    if (gradient.shape, gradient.dtype, gradient.device) != (x.shape, x.dtype, x.device):
        raise ValueError("the gradient must have the shape, dtype and device of x")
    run, levels, scale = (
        kernels_for(x.device).mask_gradient,
        levels.contiguous(),
        scale.contiguous(),
    )
    return _elementwise(lambda b, g, x: run(g, x, levels, scale, b), blocks, False, gradient, x)


@_operator(
    f"encode(Tensor x, {_GRID}, Tensor? seed) -> Tensor",
    lambda x, *_: x.new_empty(x.shape, dtype=torch.uint8),
)
def encode(
    x: Tensor,
    levels: Tensor,
    scale: Tensor,
    axis: int | None,
    group_size: int | None,
    seed: Tensor | None,
) -> Tensor:
    blocks = _checked_blocks(x.shape, x.dtype, x.device, levels, scale, axis, group_size, seed)
    if x.numel() == 0:
        return x.new_empty(x.shape, dtype=torch.uint8)
    run = kernels_for(x.device).encode
    return run(x.contiguous(), levels.contiguous(), scale.contiguous(), blocks, seed)


def _empty_range(x: Tensor, axis: int | None, group_size: int | None) -> tuple[Tensor, Tensor]:
    low = x.new_full(
        Blocks(x.shape, axis, group_size).scale_shape, math.inf, dtype=compute_dtype(x.dtype)
    )
    return low, -low


@_operator("block_range(Tensor x, int? axis, int? group_size) -> (Tensor, Tensor)", _empty_range)
def block_range(x: Tensor, axis: int | None, group_size: int | None) -> tuple[Tensor, Tensor]:
    _checks.float_tensor("x", x)
    if x.numel() == 0:
        return _empty_range(x, axis, group_size)
    return kernels_for(x.device).block_range(x.contiguous(), Blocks(x.shape, axis, group_size))


@_operator(
    "pack(Tensor codes, int bits) -> Tensor",
    lambda codes, bits: codes.new_empty(packed_size(codes.numel(), bits)),
)
def pack(codes: Tensor, bits: int) -> Tensor:
    _checks.bits(bits)
    if codes.dtype is not torch.uint8:
        raise TypeError(f"codes must be uint8, got {codes.dtype}")
    if codes.numel() == 0:
        return codes.new_empty(0)
    return kernels_for(codes.device).pack(codes.contiguous(), bits)


def check_packed(packed: Tensor, bits: int, count: int) -> None:
    size = packed_size(count, _checks.bits(bits))
    if packed.dtype is not torch.uint8 or packed.shape != (size,):
        raise ValueError(
            f"{count} codes of {bits} bits need {size} bytes of uint8, "
            f"got {packed.dtype} of the shape {tuple(packed.shape)}"
        )


@_operator(
    "unpack(Tensor packed, int bits, SymInt count) -> Tensor",
    lambda packed, bits, count: packed.new_empty(count),
)
def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    check_packed(packed, bits, count)
    if count <= 0:
        return packed.new_empty(count)
    return kernels_for(packed.device).unpack(packed.contiguous(), bits, count)


@_operator(
    f"dequantize(Tensor packed, {_GRID}, SymInt[] shape, ScalarType dtype) -> Tensor",
    lambda packed, *args: packed.new_empty(args[-2], dtype=args[-1]),
)
def dequantize(
    packed: Tensor,
    levels: Tensor,
    scale: Tensor,
    axis: int | None,
    group_size: int | None,
    shape: list[int],
    dtype: torch.dtype,
) -> Tensor:
    blocks = _checked_blocks(shape, dtype, packed.device, levels, scale, axis, group_size)
    check_packed(packed, code_bits(levels.shape[-1]), math.prod(shape))
    if 0 in shape:
        return packed.new_empty(shape, dtype=dtype)
    run = kernels_for(packed.device).dequantize
    return run(packed.contiguous(), levels.contiguous(), scale.contiguous(), blocks, dtype)


def _save_grid(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, levels, scale, ctx.axis, ctx.group_size, seed, ctx.mask = inputs
    if ctx.mask or levels.requires_grad or scale.requires_grad:
        ctx.save_for_backward(x, levels, scale, seed)


def _straight_through(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    _, for_levels, for_scale = ctx.needs_input_grad[:3]
    x_gradient, levels_gradient, scale_gradient = gradient, None, None
    if ctx.mask or for_levels or for_scale:
        *tensors, seed = ctx.saved_tensors
        x, levels, scale = (tensor.detach() for tensor in tensors)
        grid = levels, scale, ctx.axis, ctx.group_size
    if ctx.mask:
        x_gradient = mask_gradient(x, *grid, gradient)
    if for_levels or for_scale:
        blocks, codes = Blocks(x.shape, ctx.axis, ctx.group_size), encode(x, *grid, seed)
        wide = gradient.to(scale.dtype)
    if for_levels:
        indices = reference.flat_codes(levels, codes, blocks).flatten()
        terms = (wide * blocks.spread(scale)).flatten()
        sums = terms.new_zeros(levels.numel()).index_add(0, indices, terms)
        levels_gradient = sums.reshape(levels.shape).float()
    if for_scale:
        # As in LSQ: level - x / scale within range, and the end level beyond it.
        scaled = reference.divide(x, scale, blocks).nan_to_num(0, 0, 0)
        terms = wide * reference.look_up(levels, codes, blocks) - x_gradient * scaled
        total = terms.sum() if scale.numel() == 1 else blocks.gather(terms, 0).sum(-1)
        scale_gradient = total.reshape(scale.shape)
    return x_gradient, levels_gradient, scale_gradient, None, None, None, None


def _save_mask(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.granularity = inputs[3:5]


def _mask_again(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *[None] * 5, mask_gradient(*ctx.saved_tensors, *ctx.granularity, gradient)


torch.library.register_autograd(
    round_to_grid, _straight_through, setup_context=_save_grid, lib=_LIBRARY
)
torch.library.register_autograd(mask_gradient, _mask_again, setup_context=_save_mask, lib=_LIBRARY)
