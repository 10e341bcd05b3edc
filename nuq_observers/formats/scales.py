"""How scales are rounded and stored, and the rule that turns a block's range into its scale."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nuq_observers._support.devices import is_complete
from nuq_observers._support.tracing import exports_to_onnx
from nuq_observers.formats.blocks import Blocks

# Microscaling's powers of two, and NVFP4's 8-bit scales under one more for the whole tensor.
E8M0, E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn
_E4M3_LEAST, _E4M3_MOST = 2.0**-6, 448.0
_EXPONENT_BITS = 0xFF << 23
_LEAST_HALF = 2.0**-24


class ScaleRule(NamedTuple):
    """How the scales of blocks, or their minima, are stored.

    Attributes:
        dtype: that of each number, unless it has `bits`.
        bits: makes each an integer of this width, times one float16 for `span` blocks of a row.
        signed: whether those integers are.
    """

    dtype: torch.dtype = torch.float32
    bits: int | None = None
    span: int = 1
    signed: bool = False

    @property
    def bits_each(self) -> float:
        return (self.bits or 0) + 8 * self.dtype.itemsize / self.span

    @property
    def least(self) -> int:
        """Of the integers."""
        return -(2 ** (self.bits or 0) // 2) * self.signed

    def round(self, scale: Tensor) -> Tensor:
        """`scale` as it will be stored, in its own dtype. Rounding that again changes nothing."""
        if self.bits is None:
            return round_scale(scale, self.dtype)
        return self.product(*self.factors(scale)).to(scale.dtype).reshape(scale.shape)

    def round_through(self, scale: Tensor) -> Tensor:
        """`round`, with the gradient passing straight through."""
        if self.dtype.itemsize >= 4:
            return scale
        rounded = self.round(scale.detach())
        return rounded + (scale - scale.detach()) if scale.requires_grad else rounded

    def factors(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The integers as (spans, `span`), and each span's float16 as (spans, 1)."""
        spans, most = scale.float().reshape(-1, self.span), self.least + 2 ** (self.bits or 0) - 1
        largest, last = spans.gather(1, spans.abs().argmax(1, keepdim=True)), self.least or most
        exact = _over(largest, last)
        # Rounded towards zero, it leaves the largest on the last integer, where it is found again.
        nearest = round_scale(exact.abs(), self.dtype).to(self.dtype)
        below = nearest.nextafter(torch.zeros_like(nearest))
        size = torch.where(nearest > exact.abs(), below, nearest).clamp(min=_LEAST_HALF)
        # Subnormals lie so far apart that this could halve the largest. The next one serves
        # instead, if the largest then rounds to more than this one reaches.
        larger = size.float() + _LEAST_HALF
        reaches = (largest.abs() / larger).round() * larger > size.float() * abs(last)
        clips = (size < torch.finfo(self.dtype).tiny) & (size < exact.abs())
        size = torch.where(clips & reaches, larger.to(self.dtype), size)
        # It is negative only where it must be, so that zeros get the same sign again.
        must = (exact < 0) & ((largest.abs() / size).round() >= (-self.least or 1))
        wide = torch.where(must, -size, size)
        return (spans / wide).round().clamp(self.least, most), wide

    def product(self, integers: Tensor, wide: Tensor) -> Tensor:
        return (integers.reshape(-1, self.span) + 0.0) * wide.reshape(-1, 1).float()


def magnitude(low: Tensor, high: Tensor) -> Tensor:
    """The largest magnitude in a range, or zero if the range is empty."""
    return torch.maximum(-low, high).clamp(min=0) + 0.0


def power_below(size: Tensor) -> Tensor:
    """``2 ** floor(log2(size))``, exactly, or one where the size is zero."""
    size = size.where(size > 0, 1)
    if exports_to_onnx():  # It cannot look at bits, and a logarithm can be off by one.
        power = 2 ** size.log2().floor()
        lifted = torch.where(2 * power <= size, 2 * power, power)
        return torch.where(power > size, power / 2, lifted)
    if is_complete(size.device):
        return size / (2 * size.frexp().mantissa)
    # MPS has no frexp. A subnormal number is lifted first, as its exponent bits are zero.
    lift = torch.ones_like(size).masked_fill(size < 1, 2.0**64)
    return ((size * lift).view(torch.int32) & _EXPONENT_BITS).view(torch.float32) / lift


def round_scale(scale: Tensor, scale_dtype: torch.dtype, up: bool = False) -> Tensor:
    """`scale` on the grid of `scale_dtype`, in its own dtype. It saturates rather than overflow."""
    if scale_dtype is E8M0:
        scale = scale.clamp(2.0**-127, 2.0**127)
        power = power_below(scale)
        return torch.where(scale > power * (1 if up else 1.5), 2 * power, power)
    if scale_dtype is E4M3:
        unit = tensor_scale(scale, up)
        return _in_e4m3(scale, unit, up) * unit
    if scale_dtype.itemsize >= 4:
        scale_dtype = scale.dtype
    largest = torch.finfo(scale_dtype).max
    rounded = scale.clamp(-largest, largest)
    # Whether torch takes float64 by way of float32 varies by release.
    if scale_dtype.itemsize == 2:
        rounded = rounded.float().to(scale_dtype)
    if up:
        rounded = torch.where(rounded < scale, _just_above(rounded), rounded).clamp(max=largest)
    return rounded.to(scale.dtype)


def tensor_scale(scale: Tensor, up: bool = False) -> Tensor:
    """The number that takes the largest scale to E4M3's largest value.

    Division alone can miss, by a last bit, the one that rounded scales were made with.
    """
    largest = torch.cat([scale.flatten().abs(), scale.new_zeros(1)]).max()
    unit = _over(largest, _E4M3_MOST)
    found = _covering(largest, largest.new_full((), _E4M3_MOST)) if up else unit
    below = unit.nextafter(torch.zeros_like(unit))
    for other in (power_unit(largest), _just_above(unit), below, unit):
        found = torch.where((round_under(scale, other) == scale).all(), other, found)
    return found


def power_unit(scale: Tensor) -> Tensor:
    """The least power of two under which E4M3 reaches the largest scale."""
    return round_scale(_over(scale.abs().max(), _E4M3_MOST), E8M0, up=True)


def round_under(scale: Tensor, unit: Tensor) -> Tensor:
    return _in_e4m3(scale, unit) * unit


def _in_e4m3(scale: Tensor, unit: Tensor, up: bool = False) -> Tensor:
    size = (scale.abs() / unit.where(unit > 0, 1)).clamp(_E4M3_LEAST, _E4M3_MOST)
    step = power_below(size) / 8
    rounded = (size / step).round() * step
    if up:
        rounded = torch.where(rounded * unit < scale.abs(), rounded + step, rounded)
    return rounded.clamp(max=_E4M3_MOST) * scale.sign()


def split(scale: Tensor, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A rounded scale as it is stored: a copy in its dtype, and for E4M3 the tensor's factor."""
    if scale_dtype is E4M3:
        return _in_e4m3(scale, unit := tensor_scale(scale)).to(E4M3), unit
    if scale_dtype is E8M0:  # As bytes, which every file format and exporter knows.
        return scale.float().to(E8M0).view(torch.uint8), None
    return scale.to(scale_dtype if scale_dtype.itemsize < 4 else scale.dtype, copy=True), None


def join(stored: Tensor, unit: Tensor | None) -> Tensor:
    """The scale that `split` was given, in a dtype that torch can compute with."""
    if unit is not None:
        return stored.to(unit.dtype) * unit
    if stored.dtype is not torch.uint8:
        return stored
    return 2 ** (stored.float() - 127) if exports_to_onnx() else stored.view(E8M0).float()


def scale_from_range(
    low: Tensor, high: Tensor, levels: Tensor, blocks: Blocks, scale_dtype: torch.dtype, cover: bool
) -> Tensor:
    """``max|x| / max|levels|`` for each block.

    With `cover`, for stochastic rounding, both ends of the range stay within the table.
    """
    bottom, top = (blocks.along_axis(levels[..., end].to(low.dtype), low.dim()) for end in (0, -1))
    reach, extent = magnitude(low, high), torch.maximum(-bottom, top)
    if scale_dtype is E8M0 and not cover:  # The exponents line up, and the largest values clip.
        return (power_below(reach) / power_below(extent) * (reach > 0)).clamp(2.0**-127, 2.0**127)
    if scale_dtype is E4M3 and not cover:
        unit = (reach / (extent * _E4M3_MOST)).max()
        return _in_e4m3(reach / extent, unit) * unit
    if not cover:
        return round_scale(reach / extent, scale_dtype)
    scale = _covering(reach, extent)
    for value, level in ((high, top), (-low, -bottom)):
        covered = scale.maximum(_covering(value, level))
        scale = torch.where((value > 0) & (level > 0), covered, scale)
    return round_scale(scale, scale_dtype, up=True)


def _over(value: Tensor, number: float) -> Tensor:
    """CUDA would multiply by a number's reciprocal, which can differ in the last bit."""
    return value / value.new_full((), number)


def _covering(value: Tensor, level: Tensor) -> Tensor:
    scale = value / level
    return torch.where(value / scale > level, _just_above(scale), scale)


def _just_above(value: Tensor) -> Tensor:
    return value.nextafter(torch.full_like(value, math.inf))
