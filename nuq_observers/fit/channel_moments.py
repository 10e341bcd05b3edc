"""What is known of each channel of an activation, and the shifts and scales that even them out.

Rounding ``(x - shift) / scale`` with one table leaves every channel an error in proportion to its
scale, which reaches the output through its weights. With a channel's spread s and the size w of
its weights, the squared error is therefore about ``sum((w * scale)^2) * sum((s / scale)^2)``, and
least at ``scale = sqrt(s / w)``. The weights' own rounding error has the same form.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_VALUES, _LEAST_ROWS = 2**20, 1024  # Of a batch that count.
_MANY_ZEROS = 0.25  # A channel with this share of zeros keeps them exact.
_DEAD = 0.999  # With this share it has no error to save.
_SHIFT_GAIN = 0.9  # Shifts cost an addition, so they must leave less than this share of the error.
_DOUBT = 8  # With this many values, half of a channel's difference from the others counts.
_WIDEST = 2.0**10


class Units(NamedTuple):
    """Float32 vectors on the CPU. Each scale is exact in bfloat16."""

    scale: Tensor
    shift: Tensor | None


class Moments(NamedTuple):
    """Float64 vectors on the CPU, with an entry for each channel.

    Attributes:
        count: how many values they stand for.
        centre: the mean of the batches' medians.
        first, second, third, fourth: the mean powers of the distance from the centre.
        weights: the size of the weights that multiply the channel. Zeros if none do.
        group_size: how many neighbouring channels feed the same outputs.
    """

    count: Tensor  # type: ignore[assignment]
    zeros: Tensor
    centre: Tensor
    first: Tensor
    second: Tensor
    third: Tensor
    fourth: Tensor
    weights: Tensor
    group_size: Tensor

    @classmethod
    def of(cls, rows: Tensor, count: int, weights: Tensor | None, group_size: int) -> "Moments":
        """`rows` is (samples, channels), and stands for `count` samples."""
        rows = rows.cpu().double()
        centre = rows.median(0).values
        distance = rows - centre
        square = distance.square()
        powers = [each.mean(0) for each in (distance, square, square * distance, square.square())]
        sizes = torch.zeros_like(centre) if weights is None else weights.cpu().double()
        zeros = (rows == 0).double().mean(0)
        counts, group = (torch.full_like(centre, number) for number in (count, group_size))
        return cls._make([counts, zeros, centre, *powers, sizes, group])

    def about(self, centre: Tensor) -> "Moments":
        offset, powers = self.centre - centre, [torch.ones_like(self.centre), *self[3:7]]
        for lowest in range(4):  # The binomial expansion, as Pascal's triangle builds it.
            for n in range(4, lowest, -1):
                powers[n] = powers[n].addcmul(offset, powers[n - 1])
        return Moments._make([self.count, self.zeros, centre, *powers[1:], *self[7:]])

    def faded(self, factor: float) -> "Moments":
        return self._replace(count=self.count * factor)

    def spread(self, shift: Tensor | None, bits: int) -> Tensor:
        """Tails count, as they get clipped. A table can absorb a shift that all channels share."""
        centre = self.centre.median() if shift is None else shift.double()
        spread = self.about(centre).fourth.clamp(min=0) ** 0.25
        count = float(self.count[0])
        # A channel that was quiet here may not be elsewhere. Wide codes can afford more room.
        least = max(0.02 * 2 ** (max(bits - 4, 0) / 2), 1 / math.sqrt(count))
        typical = _typical(spread)
        return (spread / typical).clamp(min=min(least, 1)) ** (count / (count + _DOUBT)) * typical

    def error(self, units: Units | None, bits: int) -> float:
        scale = torch.ones_like(self.centre) if units is None else units.scale
        spread = self.spread(None if units is None else units.shift, bits)
        costs = self._costs(self.spread(self._shift(), bits))
        return _error(scale, spread, costs * (self.zeros < _DEAD))

    def best(self, bits: int, scales: bool, shifts: bool) -> Units:
        shift = self._shift().float()
        spreads = self.spread(None, bits), self.spread(shift, bits)
        costs = self._costs(spreads[1])
        plain, shifted = (_scale((spread / costs).sqrt() ** scales) for spread in spreads)
        gains = _error(shifted, spreads[1], costs) < _SHIFT_GAIN * _error(plain, spreads[0], costs)
        return Units(shifted, shift) if shifts and gains else Units(plain, None)

    def _shift(self) -> Tensor:
        count = float(self.count[0])
        centre = self.centre.median().lerp(self.centre, count / (count + _DOUBT))
        noise = 2 * (self.second.clamp(min=0) / count).sqrt()  # A centre is no more in doubt.
        centre = centre.clamp(self.centre - noise, self.centre + noise)
        return centre.masked_fill(self.zeros >= _MANY_ZEROS, 0)

    def _costs(self, spread: Tensor) -> Tensor:
        """Each group's error counts relative to its output."""
        if not self.weights.any():
            return 1 / spread
        weights = (self.weights / _typical(self.weights)).clamp(min=0.02)
        weights = weights.view(-1, round(float(self.group_size[0])))
        sizes = (weights * spread.view_as(weights)).norm(dim=1, keepdim=True)
        # A quiet group may be one that the model hardly uses, so it counts for less.
        return (weights / (sizes + _typical(sizes) / 4)).flatten()


def _scale(ideal: Tensor) -> Tensor:
    return (ideal / ideal.median()).clamp(1 / _WIDEST, _WIDEST).bfloat16().float()


def _error(scale: Tensor, spread: Tensor, costs: Tensor) -> float:
    return float((costs * scale).square().sum() * (spread / scale).square().sum())


def rows_wanted(channels: int) -> int:
    return max(_VALUES // channels, _LEAST_ROWS)


def merged(given: Sequence[Moments | None]) -> Moments | None:
    """The last one gives the weights."""
    if len(parts := [part for part in given if part is not None]) < 2:
        return next(iter(parts), None)
    count = torch.stack([part.count for part in parts]).sum(0)
    centre = torch.stack([part.centre * part.count for part in parts]).sum(0) / count
    rows = torch.stack([torch.stack(part.about(centre)) * part.count for part in parts]).sum(0)
    return Moments._make([count, rows[1] / count, centre, *rows[3:7] / count, *parts[-1][7:]])


def _typical(sizes: Tensor) -> Tensor:
    live = sizes[sizes > 0]
    return live.median() if len(live) else sizes.new_ones(())
