"""The arithmetic in plain PyTorch, on any device. Every native backend equals it bit for bit."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers._kernels import reference_optimal
from nuq_observers._support import checks
from nuq_observers._support.devices import widest_dtype
from nuq_observers.formats import scales
from nuq_observers.formats.blocks import Blocks, code_bits, compute_dtype, matrix_shape, packed_size

Seed = Tensor | None  # Of stochastic rounding. None rounds to nearest.

_WORD = 0xFFFFFFFF
LEAST_ROTATED, _LEAST_FOR_TWO_ROUNDS = 32, 512


def is_ordinary(x: Tensor) -> Tensor:
    """Finite, and not an attention mask: those sit at, or within 1% of, the dtype's minimum."""
    largest = torch.tensor(torch.finfo(x.dtype).max, dtype=compute_dtype(x.dtype), device="cpu")
    wide = x.to(largest.dtype)
    return (wide > largest / 128 * -127) & (wide <= largest)


def all_ordinary(x: Tensor) -> bool:
    """``is_ordinary(x).all()``, in one pass."""
    return not x.numel() or bool(is_ordinary(torch.stack(x.aminmax())).all())


def bin_indices(values: Tensor, pivot: float, mantissa_bits: int) -> Tensor:
    """The bin of each value. The last bin is that of exact zeros."""
    bits = (values - pivot).float().view(torch.int32).long() & _WORD
    return torch.where(values == 0, 512 << mantissa_bits, bits >> (23 - mantissa_bits))


def divide(x: Tensor, scale: Tensor, blocks: Blocks) -> Tensor:
    """``x / scale``. A block of zeros has the scale 0, and its codes must not come from 0 / 0."""
    return x.to(scale.dtype) / blocks.spread(torch.where(scale == 0, 1, scale))


def nearest_thresholds(levels: Tensor) -> Tensor:
    """The greatest value that rounds to each level but the last."""
    middle, goes_up = midpoints(levels)
    below = middle.nextafter(torch.full_like(middle, -math.inf))
    return torch.where(goes_up, below, middle).maximum(levels[..., :-1])


def midpoints(levels: Tensor) -> tuple[Tensor, Tensor]:
    """The midpoints between levels, and whether each itself rounds up.

    A tie goes to the level an even number of places from the one nearest zero.
    """
    lower, upper = levels[..., :-1], levels[..., 1:]
    a, b = lower / 2, upper / 2
    middle = a + b
    b_part = middle - a
    error = (a - (middle - b_part)) + (b - b_part)  # The true midpoint is middle + error.
    central = levels.shape[-1] - 1 - levels.abs().flip(-1).argmin(-1, keepdim=True)
    tie_goes_up = (torch.arange(lower.shape[-1], device=levels.device) - central) % 2 == 1
    return middle, (error < 0) | ((error == 0) & tie_goes_up) | (middle >= upper)


def _draws(seed: Tensor, like: Tensor) -> Tensor:
    """A number in [0, 1) for each element."""
    index = torch.arange(like.numel(), device=like.device).reshape(like.shape)
    return random_bits(seed, index).to(like.dtype) * 2.0**-24


def random_bits(seed: Tensor, index: Tensor) -> Tensor:
    """24 random bits for each element index: a keyed multiply-xorshift hash on 32-bit words."""
    h = ((index & _WORD) + (seed & _WORD)) & _WORD
    h = ((h ^ (h >> 16)) * 0x21F0AAAD) & _WORD
    h = h ^ (((seed >> 32) + (index >> 32) * 0x3C6EF372) & _WORD)
    return (((h ^ (h >> 15)) * 0x735A2D97) & _WORD) >> 8


def look_up(levels: Tensor, codes: Tensor, blocks: Blocks) -> Tensor:
    """``levels[code]``, from each value's own table."""
    return levels.flatten()[flat_codes(levels, codes, blocks)]


def flat_codes(levels: Tensor, codes: Tensor, blocks: Blocks) -> Tensor:
    """Codes as indices into ``levels.flatten()``."""
    if levels.dim() == 1:
        return codes.long()
    channels = blocks.along_axis(torch.arange(len(levels), device=codes.device))
    return codes + channels * levels.shape[1]


def _count_below(thresholds: Tensor, scaled: Tensor, blocks: Blocks) -> Tensor:
    scaled = torch.where(scaled.isnan(), -math.inf, scaled)
    if thresholds.dim() == 1 or blocks.axis is None:
        return torch.bucketize(scaled.contiguous(), thresholds.contiguous())
    moved = scaled.movedim(blocks.axis, 0)
    counts = torch.searchsorted(thresholds.contiguous(), moved.reshape(len(moved), -1).contiguous())
    return counts.reshape(moved.shape).movedim(0, blocks.axis)


def _check_if_on_host(levels: Tensor) -> None:
    """A look at another device would break a CUDA graph. There, tables are checked on arrival."""
    if levels.is_cpu:
        checks.table_values(levels)


def _choose(scaled: Tensor, levels: Tensor, blocks: Blocks, seed: Seed) -> Tensor:
    _check_if_on_host(levels)
    levels = levels.to(scaled.dtype)
    if seed is None:
        return _count_below(nearest_thresholds(levels), scaled, blocks)
    below = _count_below(levels[..., 1:-1], scaled, blocks)
    lower, upper = look_up(levels, below, blocks), look_up(levels, below + 1, blocks)
    return below + (_draws(seed, scaled) * (upper - lower) < scaled - lower)


def decode(
    codes: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, dtype: torch.dtype
) -> Tensor:
    return narrow(look_up(levels.to(scale.dtype), codes, blocks) * blocks.spread(scale), dtype)


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype is torch.float16:  # A scale that was rounded up must not turn 65504 into infinity.
        values = values.clamp(-65504, 65504)
    return values.to(dtype)


def hadamard(x: Tensor, width: int) -> Tensor:
    """The orthogonal Hadamard transform of each `width` neighbours. It is its own inverse."""
    if width == 1:
        return x
    # Scaled first, no sum exceeds the norm.
    values = x.to(compute_dtype(x.dtype)) * (1 / math.sqrt(width))
    for stage in range(width.bit_length() - 1):
        a, b = values.reshape(-1, 2, 2**stage).unbind(1)
        values = torch.stack([a + b, a - b], 1)
    return values.reshape(x.shape).to(x.dtype)


def change_basis(x: Tensor, column_scale: Tensor | None, width: int, back: bool) -> Tensor:
    """Scales the columns, and then takes `hadamard`. With `back`, in the other order."""
    x = hadamard(x, width) if back else x
    x = x if column_scale is None else x * column_scale.to(x)
    return x if back else hadamard(x, width)


class Reference:
    """The kernels. Inputs are contiguous and not empty, and scales are in the compute dtype."""

    name = "reference"
    optimal_levels = staticmethod(reference_optimal.optimal_levels)

    def fake_quantize(
        self, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, seed: Seed
    ) -> Tensor:
        scaled = divide(x, scale, blocks)
        values = decode(_choose(scaled, levels, blocks, seed), levels, scale, blocks, x.dtype)
        return torch.empty_like(x).copy_(values.masked_fill(scaled.isnan(), math.nan))

    def scale_and_round(
        self, x: Tensor, levels: Tensor, blocks: Blocks, scale_dtype: torch.dtype, seed: Seed
    ) -> Tensor:
        scale = self.block_scale(x, levels, blocks, scale_dtype, seed is not None)
        return self.fake_quantize(x, levels, scale, blocks, seed)

    def block_scale(
        self, x: Tensor, levels: Tensor, blocks: Blocks, scale_dtype: torch.dtype, cover: bool
    ) -> Tensor:
        low, high = self.block_range(x, blocks)
        return scales.scale_from_range(low, high, levels, blocks, scale_dtype, cover)

    def encode(
        self, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, seed: Seed
    ) -> Tensor:
        return _choose(divide(x, scale, blocks), levels, blocks, seed).byte().contiguous()

    def quantize(
        self,
        x: Tensor,
        levels: Tensor,
        scale: Tensor | None,
        blocks: Blocks,
        scale_dtype: torch.dtype,
        seed: Seed,
        limit: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The packed codes, the scale, and whether a value is NaN or beyond `limit` in magnitude.

        Without a scale it takes that of `block_scale`.
        """
        if scale is None:
            scale = self.block_scale(x, levels, blocks, scale_dtype, seed is not None)
        packed = self.pack(self.encode(x, levels, scale, blocks, seed), code_bits(levels.shape[-1]))
        return packed, scale, ~(x.abs().max().to(scale.dtype) <= limit)

    def dequantize(
        self, packed: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, dtype: torch.dtype
    ) -> Tensor:
        _check_if_on_host(levels)
        count = levels.shape[-1]
        codes = self.unpack(packed, code_bits(count), math.prod(blocks.shape))
        codes = codes.clamp(max=count - 1).reshape(blocks.shape)
        return decode(codes, levels, scale, blocks, dtype)

    def mask_gradient(
        self, gradient: Tensor, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks
    ) -> Tensor:
        """Zeroes the gradient more than half the outermost gap beyond an end level."""
        scaled, levels = divide(x, scale, blocks), levels.to(scale.dtype)
        low = blocks.along_axis(levels[..., 0] + (levels[..., 0] - levels[..., 1]) / 2)
        high = blocks.along_axis(levels[..., -1] + (levels[..., -1] - levels[..., -2]) / 2)
        return torch.empty_like(x).copy_(gradient).masked_fill_((scaled < low) | (scaled > high), 0)

    def block_range(self, x: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """The least and greatest ordinary value of each block, or (inf, -inf) if it has none."""
        other, wide = ~is_ordinary(x), x.to(compute_dtype(x.dtype))
        low = blocks.gather(wide.masked_fill(other, math.inf), math.inf).amin(-1)
        high = blocks.gather(wide.masked_fill(other, -math.inf), -math.inf).amax(-1)
        return low + 0.0, high + 0.0  # -0 becomes +0

    def accumulate(
        self,
        bins: Tensor,
        left_out: Tensor,
        pivot: float,
        x: Tensor,
        scale: Tensor,
        blocks: Blocks,
        scale_weight: Tensor,
        value_weight: Tensor | None,
    ) -> None:
        """Adds ``x / scale`` to a summary's bins, and counts the values that are not ordinary.

        Sums of unequal weights may differ between backends in the last bits of float64.
        """
        ordinary = is_ordinary(x).to(bins.device)
        scaled = divide(x, scale, blocks).to(bins.device).where(ordinary, 0)
        weight = blocks.spread(scale_weight).expand(x.shape)
        weight = (weight if value_weight is None else weight * value_weight).where(ordinary, 0)
        indices = bin_indices(scaled, pivot, len(bins).bit_length() - 10).flatten()
        # Unlike bincount, index_add has a deterministic form on a GPU, and the host need not wait.
        for total, terms in zip(bins.T, (weight, weight * scaled), strict=True):
            total += bins.new_zeros(len(bins)).index_add_(0, indices, terms.flatten())
        left_out += (~ordinary).sum()

    def pack(self, codes: Tensor, bits: int) -> Tensor:
        """Code i fills the bits from ``i * bits`` of the stream, least significant first."""
        return _regroup_bits(codes.flatten(), bits, 8, packed_size(codes.numel(), bits))

    def unpack(self, packed: Tensor, bits: int, count: int) -> Tensor:
        return _regroup_bits(packed, 8, bits, count)

    def change_basis(
        self, x: Tensor, column_scale: Tensor | None, width: int, back: bool
    ) -> Tensor:
        """The scales are bfloat16, and the width is at most 64."""
        return change_basis(x, column_scale, width, back)

    def rotate(self, x: Tensor, run: int, seed: Tensor, inverse: bool, out: Tensor) -> None:
        """Writes a random rotation of each run of a float32 or float64 vector. `out` may be `x`.

        A pass is random signs and a Hadamard transform. One would leave a sparse vector with a few
        distinct magnitudes, and two make it Gaussian, or four if it is short. A run that is no
        power of two takes them at each of its ends in turn, and so needs no padding. Runs below
        `LEAST_ROTATED` stay.
        """
        out.copy_(x)
        whole = len(x) // run * run
        for begin, end, length in ((0, whole, run), (whole, len(x), len(x) - whole)):
            if end == begin or length < LEAST_ROTATED:
                continue
            runs, width = out[begin:end].view(-1, length), 1 << length.bit_length() - 1
            starts = torch.arange(begin, end, length, device=x.device)[:, None]
            rounds = 4 if width < _LEAST_FOR_TWO_ROUNDS else 2
            places, passes = torch.arange(width, device=x.device), range(rounds << (width < length))
            for number in reversed(passes) if inverse else passes:
                offset = number % 2 * (length - width)
                first, part = starts + offset, runs[:, offset : offset + width]
                index = (first & ~_WORD) | ((first + places // 16 * 8 + number) & _WORD)
                signs = 1 - 2 * ((random_bits(seed, index) >> (8 + places % 16)) & 1)
                part.copy_(
                    hadamard(part, width) * signs if inverse else hadamard(part * signs, width)
                )

    def block_float(self, x: Tensor, mant_bits: int, tile: int, seed: Seed, out: Tensor) -> None:
        """Writes `x` in block floating point, but for what is not ordinary. `out` may be `x`."""
        rows, columns = matrix_shape(x.shape)
        height, width = (min(tile or side, side) for side in (rows, columns))
        ordinary = is_ordinary(x).view(rows, columns)
        values = x.view(rows, columns).to(compute_dtype(x.dtype))
        sizes = values.abs().where(ordinary, 0)
        padded = F.pad(sizes, (0, -columns % width, 0, -rows % height))
        reach = padded.view(-1, height, padded.shape[1] // width, width).amax((1, 3))
        limits = torch.finfo(values.dtype)
        step = (scales.power_below(reach) / 2 ** (mant_bits - 1)).clamp(limits.tiny * limits.eps)
        step = step.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :columns]
        scaled = sizes / step
        lower = scaled.floor()
        whole = scaled.round() if seed is None else lower + (_draws(seed, scaled) < scaled - lower)
        rounded = (whole.clamp(max=2**mant_bits - 1) * step).copysign(values)
        out.copy_(rounded.where(ordinary, values).view(x.shape))

    def sweep(
        self, target: Tensor, base: Tensor, scale: Tensor, coupling: Tensor, levels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Rounds float32 (groups, rows, columns) targets to nearest, one column after another.

        Each column's ``base - rounded``, times its row of the group's `coupling`, is added to the
        later targets. Returns the codes, and those differences.
        """
        target, change = target.clone(), base.clone()
        codes = torch.empty_like(target, dtype=torch.uint8)
        tables = levels.expand(target[..., 0].numel(), -1).unflatten(0, target.shape[:2])
        thresholds, divisors = nearest_thresholds(tables), torch.where(scale == 0, 1, scale)
        for j in range(target.shape[2]):
            own = slice(j, j + 1)
            code = (target[..., own] / divisors[..., own] > thresholds).sum(2, keepdim=True)
            codes[..., own] = code
            change[..., own] -= tables.gather(2, code) * scale[..., own]
            target[..., j + 1 :] += change[..., own] * coupling[:, own, j + 1 :]
        return codes, change

    def mark_above(self, x: Tensor, threshold: float) -> tuple[Tensor, int, float]:
        """Where a finite vector has ``|x| > threshold``, as one packed bit for each position.

        With it come the number of those, and the sum of the other magnitudes over ``len(x)``.
        """
        marks = (sizes := x.abs()) > threshold
        rest = sizes.masked_fill_(marks, 0).to(widest_dtype(x.device)).div_(len(x)).sum()
        return self.pack(marks.view(torch.uint8), 1), int(marks.sum()), float(rest)

    def count_marked(self, bitmap: Tensor, size: int) -> int:
        return int(self.unpack(bitmap, 1, size).sum())

    def take_marked(self, x: Tensor | None, bitmap: Tensor, count: int, size: int) -> Tensor:
        """The `count` values of `x` that are marked, or with None their positions."""
        marks = self.unpack(bitmap, 1, size).view(torch.bool)
        return marks.nonzero()[:, 0] if x is None else x[marks]

    def put_marked(self, x: Tensor, bitmap: Tensor, count: int, size: int, out: Tensor) -> None:
        out.masked_scatter_(self.unpack(bitmap, 1, size).view(torch.bool), x)


def _regroup_bits(words: Tensor, width: int, new_width: int, count: int) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=words.device)
    stream = ((words[:, None] >> places[:width]) & 1).flatten()
    stream = F.pad(stream, (0, count * new_width - len(stream)))
    return (stream.reshape(count, new_width) << places[:new_width]).sum(1, dtype=torch.uint8)
