"""Fits each channel's shift and scale, and the table that they share, to the channels' values.

Moments tell how wide a channel is, but not where its zeros or its long tail lie among the levels.
Here a channel's levels are ``shift + scale * table``, and a search lowers their squared error.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The bins are even in asinh(x / knee), and the knee is this share of the table's width.
_BINS, _REACH, _KNEE = 512, 6.0, 1 / 8
_MANY_ZEROS = 0.25  # A channel with this share of zeros keeps them exact.
_ROUNDS, _REFINEMENTS = 3, 8
_OCTAVES, _MOST_ANCHORS = (-1.5, 1.0, 8), 16
_AT_ONCE = 2**20  # Values, or candidates' levels.
# Scales stay near those of the moments, which leave room for data that calibration has not seen.
_CAUTION = 0.3
_TYPICAL = 0.25  # Of the median error, which holds back a channel that has none of its own.


class Histograms:
    """`sums` has for each channel the count and the sum of each bin, and its count of zeros."""

    def __init__(self, table: Tensor, scale: Tensor, shift: Tensor) -> None:
        self.table, self.scale, self.shift = (t.cpu().double() for t in (table, scale, shift))
        self.knee = _KNEE * float(self.table.max() - self.table.min())
        self.sums = self.scale.new_zeros(2, len(scale), _BINS + 1)

    def add(self, rows: Tensor) -> None:
        """`rows` is (samples, channels), and finite."""
        for part in rows.cpu().split(math.ceil(_AT_ONCE / len(self.scale))):
            values = ((part.double() - self.shift) / self.scale).T
            bins = self.place(values.float()).long().clamp_(max=_BINS - 1)
            self.sums[0].scatter_add_(1, bins, values.new_ones(()).expand_as(values))
            self.sums[1].scatter_add_(1, bins, values)
            self.sums[0, :, -1] += (part == 0).sum(0)

    def place(self, values: Tensor) -> Tensor:
        """From 0 to the number of bins."""
        sizes = values.abs().div_(self.knee)  # This is asinh, which torch does not vectorize.
        places = sizes.square().add_(1).sqrt_().add_(sizes).log_().copysign_(values)
        return places.mul_(_BINS / 2 / _REACH).add_(_BINS / 2).clamp_(0, _BINS)


class Fit(NamedTuple):
    """Float32 vectors, with scales exact in bfloat16, and the share of the error that is left."""

    table: Tensor
    scale: Tensor
    shift: Tensor
    error: float


def fit(
    seen: Histograms, costs: Tensor | None, stiffness: float, moves_levels: bool, dtype: torch.dtype
) -> Fit:
    """Starts from the table, the scales and the shifts that `seen` was made for.

    Args:
        costs: of an error in each channel. With None, each counts relative to its channel's size.
        stiffness: the error of the layer's weight, over that of its input. The weight takes the
            scales in, and the present ones suit it best.
        dtype: that of the values. The shifts are rounded to it before they are subtracted.
    """
    search = _Search(seen, costs, stiffness)
    for _ in range(_ROUNDS if moves_levels else 1):
        search.jump()
        for step in range(_REFINEMENTS):
            search.refine(0.5 ** (step / 2))
            if moves_levels:
                search.move_levels()
    # Shifts can stand for any move of the whole table. So zero stays a level, and needs no shift.
    moved = search.table[seen.table == 0].sum()
    search.table, search.offset = search.table - moved, search.offset + search.gain * moved
    growth = search.table.abs().max() / seen.table.abs().max()
    search.table = search.table / growth
    search.gain = (seen.scale * search.gain * growth).bfloat16().double() / seen.scale
    offset = ((seen.shift + seen.scale * search.offset).to(dtype) - seen.shift) / seen.scale
    search.offset = search.exact(search.gain[:, None], offset[:, None])[:, 0]
    error = float(search.costs @ search.error() / (search.costs @ search.first))
    parts = search.table, seen.scale * search.gain, seen.shift + seen.scale * search.offset
    table, scale, shift = (part.float() for part in parts)
    return Fit(table, scale, shift, error)


class _Search:
    """In the units of the histograms, a channel's levels are ``offset + gain * table``."""

    def __init__(self, seen: Histograms, costs: Tensor | None, stiffness: float) -> None:
        self.seen, self.stiffness, self.table = seen, stiffness, seen.table
        (counts, sums), zeros = seen.sums[..., :-1], seen.sums[0, :, -1]
        self.running = torch.nn.functional.pad(seen.sums[..., :-1].cumsum(2), (1, 0))
        means = sums / counts.clamp(min=1)
        self.squares, self.is_sparse = (means * sums).sum(1), zeros >= _MANY_ZEROS * counts.sum(1)
        modes = means.gather(1, counts.argmax(1, keepdim=True))[:, 0]
        self.anchor = (-seen.shift / seen.scale).where(self.is_sparse, modes)
        self.gain, self.offset = torch.ones_like(modes), torch.zeros_like(modes)
        self.costs = torch.ones_like(modes) if costs is None else (costs.cpu() * seen.scale) ** 2
        self.first = self.error()

    def error(self) -> Tensor:
        return self._errors(self.gain[:, None], self.offset[:, None])[:, 0]

    def jump(self) -> None:
        """Tries each channel's most common value on each level, with scales far apart."""
        levels = self.table[:: math.ceil(len(self.table) / _MOST_ANCHORS)]
        factors = torch.logspace(*_OCTAVES, 2, dtype=torch.float64, device="cpu")
        gains = self._typical_gain() * factors.repeat(len(self.gain), len(levels))
        self._choose(gains, self.anchor[:, None] - gains * levels.repeat_interleave(len(factors)))

    def refine(self, size: float) -> None:
        """Tries nearby scales, which leave that value in its place, and nearby shifts."""
        moves = torch.cartesian_prod(*[self.table.new_tensor([-size, 0, size])] * 2)
        factors, gap = 2 ** (moves[:, 0] / 4), self.table.diff().median()
        offsets = self.anchor[:, None] + (self.offset - self.anchor)[:, None] * factors
        gains = self.gain[:, None] * factors
        self._choose(gains, offsets + gains * gap * moves[:, 1] / 3 * ~self.is_sparse[:, None])

    def move_levels(self) -> None:
        """A step of Lloyd's algorithm."""
        gain, offset = self.gain[:, None], self.offset[:, None]
        counts, sums = self._cells((offset + gain * self.table)[:, None], slice(None))[:, :, 0]
        mass, pull = self.costs @ (counts * gain**2), self.costs @ ((sums - counts * offset) * gain)
        moved = (pull / mass).where(mass > 0, self.table).sort().values
        if moved.float().diff().gt(0).all():
            self.table = moved
            self.offset = self.exact(gain, offset)[:, 0]

    def exact(self, gains: Tensor, offsets: Tensor) -> Tensor:
        """The nearest offsets with which the zeros of sparse channels are on a level."""
        zero, middles = self.anchor[:, None], (self.table[1:] + self.table[:-1]) / 2
        level = self.table[torch.bucketize((zero - offsets) / gains, middles)]
        return (zero - gains * level).where(self.is_sparse[:, None], offsets)

    def _typical_gain(self) -> Tensor:
        return self.gain.log().mean().exp()

    def _choose(self, gains: Tensor, offsets: Tensor) -> None:
        present = self.error()
        gains = torch.cat([self.gain[:, None], gains], 1)
        offsets = torch.cat([self.offset[:, None], offsets], 1)
        distance = (gains / self._typical_gain()).log().square()
        price = (_CAUTION + 2 * self.stiffness) * (present + _TYPICAL * present.median())
        best = (self._errors(gains, offsets) + price[:, None] * distance).argmin(1, keepdim=True)
        self.gain, self.offset = gains.gather(1, best)[:, 0], offsets.gather(1, best)[:, 0]

    def _errors(self, gains: Tensor, offsets: Tensor) -> Tensor:
        """Both are (channels, candidates)."""
        errors, count = [], math.ceil(_AT_ONCE / gains.shape[1] / len(self.table))
        for own in (slice(first, first + count) for first in range(0, len(gains), count)):
            levels = offsets[own, :, None] + gains[own, :, None] * self.table
            counts, sums = self._cells(levels, own)
            errors.append(((counts * levels - 2 * sums) * levels).sum(2))
        return (self.squares[:, None] + torch.cat(errors)).clamp(min=0)

    def _cells(self, levels: Tensor, channels: slice) -> Tensor:
        """The count and the sum of the values that go to each of these levels."""
        edges = self.seen.place((levels[..., 1:] + levels[..., :-1]).float() / 2).round_().long()
        edges = torch.nn.functional.pad(edges, (1, 1))
        edges[..., -1] = _BINS
        running = self.running[:, channels].gather(2, edges.flatten(1).expand(2, -1, -1))
        return running.view(2, *edges.shape).diff(dim=3)
