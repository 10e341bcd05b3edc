"""`fake_quantize`, and the step from a user's arguments to an operator's."""

import hashlib

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from nuq_observers import _checks
from nuq_observers._kernels import scales
from nuq_observers._kernels.blocks import compute_dtype
from nuq_observers._kernels.tracing import is_capturing
from nuq_observers.ops.operators import block_scale, check_device, round_to_grid, scale_and_round

_CHECKED_VERSIONS = WeakTensorKeyDictionary()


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

    The gradient passes straight through. With a given scale, it is zero for values that lie beyond
    an end level by more than half the outermost gap. `scale` and `levels` get gradients if they
    require them.

    Args:
        x: a tensor of float32, float16, bfloat16 or float64.
        levels: 2 to 256 sorted, distinct values, of the shape (K,), or (C, K) for a table for each
            channel along `axis`.
        scale: one element, (C,) with `axis`, or ``(*x.shape[:-1], groups)`` with `group_size`. None
            is the absmax scale ``max|x| / max|levels|`` of each tensor, channel or group. NaN,
            infinities and attention masks do not count in it.
        axis: the dimension whose channels have their own scales or tables.
        group_size: how many values along the last dimension share a scale. The last group may be
            short.
        scale_dtype: the scale is rounded to this dtype before the levels are chosen.
        rounding: "nearest", or "stochastic", which is unbiased.
        generator: the source of stochastic rounding's seed. None is torch's default one.

    Examples:
        >>> fake_quantize(torch.tensor([-3.0, 0.2, 0.7]), torch.tensor([-1.0, 0.0, 0.5]), 2.0)
        tensor([-2.,  0.,  1.])
    """
    levels, scale, axis, group_size, seed = resolve_grid(
        x, levels, scale, axis, group_size, scale_dtype, rounding, generator
    )
    if scale is not None:
        return round_to_grid(x, levels, scale, axis, group_size, seed, True)
    if not levels.requires_grad:
        return scale_and_round(x, levels, axis, group_size, scale_dtype, seed)
    scale = block_scale(
        x.detach(), levels.detach(), axis, group_size, scale_dtype, seed is not None
    )
    return round_to_grid(x, levels, scale, axis, group_size, seed, False)


def resolve_grid(
    x: Tensor,
    levels: Tensor,
    scale: Tensor | float | None,
    axis: int | None,
    group_size: int | None,
    scale_dtype: torch.dtype,
    rounding: str,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor | None, int | None, int | None, Tensor | None]:
    """Checks a user's arguments, and returns the operators' levels, scale, axis, group and seed."""
    _checks.float_tensor("x", x)
    _checks.one_of("rounding", rounding, _checks.ROUNDINGS)
    _checks.one_of("scale_dtype", scale_dtype, _checks.SCALE_DTYPES)
    axis, group_size = _checks.granularity(axis, group_size)
    levels = _checks.table_shape(levels)
    if not (x.is_cpu or x.is_meta or torch.compiler.is_compiling()):
        _check_once(levels)
    if levels.device != x.device:
        levels = levels.to(x.device)
    given = None if scale is None else _given_scale(scale, x, scale_dtype)
    seed = draw_seed(x, generator) if rounding == "stochastic" else None
    return levels, given, axis, group_size, seed


def _check_once(levels: Tensor) -> None:
    """A device's kernel cannot report a bad table, and looking at one makes the host wait."""
    if type(levels) not in (Tensor, torch.nn.Parameter) or is_capturing(levels):
        return
    version = 0 if levels.is_inference() else levels._version
    if _CHECKED_VERSIONS.get(levels) != version:
        _checks.table_values(levels.detach())
        _CHECKED_VERSIONS[levels] = version


def draw_seed(x: Tensor, generator: torch.Generator | None = None) -> Tensor:
    # As a tensor, the seed follows manual_seed, activation checkpointing and torch.compile.
    if generator is None:
        return torch.randint(2**62, (), device=x.device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {generator!r}")
    return torch.randint(2**62, (), generator=generator, device=generator.device).to(x.device)


def keyed_generator(device: torch.device | str, *key: int) -> torch.Generator:
    """A generator that depends on these numbers alone. Any other numbers give an unrelated one."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator(device).manual_seed(int.from_bytes(digest[:8], "little"))


def _given_scale(scale: Tensor | float, x: Tensor, scale_dtype: torch.dtype) -> Tensor:
    dtype = compute_dtype(x.dtype)
    if isinstance(scale, Tensor):
        _checks.float_tensor("scale", scale)
        check_device("scale", scale, x.device)
        given = scale if scale.dtype is dtype else scale.to(dtype)
    elif isinstance(scale, int | float):
        if not abs(scale) <= torch.finfo(dtype).max:
            raise ValueError(f"scale must be finite in {dtype}, got {scale}")
        given = x.new_full((), scale, dtype=dtype)
    else:
        raise TypeError(f"scale must be a tensor, a number or None, got {type(scale).__name__}")
    if scale_dtype is scales.E8M0 and not torch.compiler.is_compiling() and (given < 0).any():
        raise ValueError(f"a scale of {scale_dtype} has no sign, got {given.min().item():g}")
    return scales.round_scale_through(given, scale_dtype)
