"""`fake_quantize`, and the step from a user's arguments to an operator's."""

import functools
import hashlib

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from nuq_observers._support import checks
from nuq_observers._support.tracing import is_capturing
from nuq_observers.formats import Codebook, Format, Grid, ScaleRule, format_named, scales
from nuq_observers.formats.blocks import Granularity, code_bits, compute_dtype
from nuq_observers.ops.grids import above_minima, absmax_scale, round_onto
from nuq_observers.ops.operators import check_device, scale_and_round

_CHECKED_VERSIONS = WeakTensorKeyDictionary()


def fake_quantize(
    x: Tensor,
    levels: Tensor | str,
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
            channel along `axis`. Or the name of a format, such as "nf4" or "q4_k", which also sets
            `group_size` and `scale_dtype`.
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
    grid, seed = resolve_grid(x, levels, scale, axis, group_size, scale_dtype, rounding, generator)
    if grid.scale is None:
        table, format = grid.levels, grid.format
        if not table.requires_grad:
            return scale_and_round(x, table, format.granularity, format.scales.dtype, seed)
        own = absmax_scale(x.detach(), table.detach(), format, seed is not None)
        grid = grid._replace(scale=own)
    return round_onto(x, grid, seed, scale is not None)


def resolve_grid(
    x: Tensor,
    levels: Tensor | str,
    scale: Tensor | float | None,
    axis: int | None,
    group_size: int | None,
    scale_dtype: torch.dtype,
    rounding: str,
    generator: torch.Generator | None,
) -> tuple[Grid, Tensor | None]:
    """Checks a user's arguments. The grid lacks a scale if a kernel can compute it in passing."""
    checks.float_tensor("x", x)
    checks.one_of("rounding", rounding, checks.ROUNDINGS)
    checks.one_of("scale_dtype", scale_dtype, checks.SCALE_DTYPES)
    granularity = Granularity.checked(axis, group_size)
    if not isinstance(levels, str):
        table = checks.table_shape(levels)
        make = _format.__wrapped__ if torch.compiler.is_compiling() else _format
        format = make(int(table.shape[-1]), table.dim() == 2, granularity, scale_dtype)
    elif granularity.is_whole and scale_dtype is torch.float32:
        table = (format := format_named(levels)).codebook.table()
    else:
        raise ValueError(f"the format {levels!r} sets axis, group_size and scale_dtype itself")
    if not (x.is_cpu or x.is_meta or torch.compiler.is_compiling()):
        _check_once(table)
    if table.device != x.device:
        table = table.to(x.device)
    if scale is not None or rounding == "stochastic":
        format.require_native("a given scale or stochastic rounding")
    given = None if scale is None else _given_scale(scale, x, format.scales)
    if not format.is_native:
        given = absmax_scale(above_minima(x.detach(), format), table, format, False)
    return Grid(table, given, format), draw_seed(x, generator) if rounding == "stochastic" else None


@functools.lru_cache(maxsize=1024)  # Making one shows in the time of a small call.
def _format(count: int, per_channel: bool, granularity: Granularity, dtype: torch.dtype) -> Format:
    return Format(Codebook(code_bits(count), per_channel), granularity, ScaleRule(dtype))


def _check_once(levels: Tensor) -> None:
    """A device's kernel cannot report a bad table, and looking at one makes the host wait."""
    if type(levels) not in (Tensor, torch.nn.Parameter) or is_capturing(levels):
        return
    version = 0 if levels.is_inference() else levels._version
    if _CHECKED_VERSIONS.get(levels) != version:
        checks.table_values(levels.detach())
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


def _given_scale(scale: Tensor | float, x: Tensor, rule: ScaleRule) -> Tensor:
    dtype = compute_dtype(x.dtype)
    if isinstance(scale, Tensor):
        checks.float_tensor("scale", scale)
        check_device("scale", scale, x.device)
        given = scale if scale.dtype is dtype else scale.to(dtype)
    elif isinstance(scale, int | float):
        if not abs(scale) <= torch.finfo(dtype).max:
            raise ValueError(f"scale must be finite in {dtype}, got {scale}")
        given = x.new_full((), scale, dtype=dtype)
    else:
        raise TypeError(f"scale must be a tensor, a number or None, got {type(scale).__name__}")
    if rule.dtype is scales.E8M0 and not torch.compiler.is_compiling() and (given < 0).any():
        raise ValueError(f"a scale of {rule.dtype} has no sign, got {given.min().item():g}")
    return rule.round_through(given)
