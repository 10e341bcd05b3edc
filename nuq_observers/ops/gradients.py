"""The straight-through gradient, and those of scales and levels."""

from typing import Any

import torch
from torch import Tensor

from nuq_observers._kernels import reference
from nuq_observers.formats import Blocks, Granularity
from nuq_observers.ops.operators import encode, mask_gradient
from nuq_observers.ops.registry import differentiate, same_tangent


def _save_grid(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, levels, scale, *cut, seed, ctx.mask = inputs
    ctx.granularity = Granularity(*cut)
    if ctx.mask or levels.requires_grad or scale.requires_grad:
        ctx.save_for_backward(x, levels, scale, seed)


def _straight_through(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    _, for_levels, for_scale = ctx.needs_input_grad[:3]
    x_gradient, levels_gradient, scale_gradient = gradient, None, None
    if ctx.mask or for_levels or for_scale:
        *tensors, seed = ctx.saved_tensors
        x, levels, scale = (tensor.detach() for tensor in tensors)
        grid = levels, scale, ctx.granularity
    if ctx.mask:
        x_gradient = mask_gradient(x, *grid, gradient)
    if for_levels or for_scale:
        blocks, codes = ctx.granularity.of(x.shape), encode(x, *grid, seed)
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
    ctx.granularity = Granularity(*inputs[3:5])


def _mask_again(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, levels, scale = ctx.saved_tensors
    return *[None] * 5, mask_gradient(x, levels, scale, ctx.granularity, gradient)


def _masked_tangent(inputs: list[Any], tangents: tuple[Any, ...]) -> Tensor:
    x, levels, scale, *cut, _ = inputs
    return mask_gradient(x, levels, scale, Granularity(*cut), tangents[5])


def _tangent(inputs: list[Any], tangents: tuple[Any, ...]) -> Tensor:
    x, levels, scale, *cut, seed, mask = inputs
    x, levels, scale = x.detach(), levels.detach(), scale.detach()
    of_x, of_levels, of_scale = tangents[:3]
    grid, blocks = (levels, scale, Granularity(*cut)), Blocks(x.shape, *cut)
    codes, scaled = encode(x, *grid, seed), reference.divide(x, scale, blocks).nan_to_num(0, 0, 0)
    passes = mask_gradient(x, *grid, torch.ones_like(x)) if mask else 1
    along_scale = reference.look_up(levels, codes, blocks) - passes * scaled
    along_levels = reference.look_up(of_levels, codes, blocks) * blocks.spread(scale)
    return (passes * of_x + along_scale * blocks.spread(of_scale) + along_levels).to(x.dtype)


differentiate("fake_quantize", _straight_through, _tangent, _save_grid)
differentiate("mask_gradient", _mask_again, _masked_tangent, _save_mask)
differentiate("scale_and_round", lambda _, gradient: (gradient, *[None] * 5), same_tangent)
