"""Methods that send some values, and take the others for zero."""

import dataclasses
import fractions
import math

import torch
from torch import Tensor

from nuq_observers import levels as tables
from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers.compress.base import Compressor, Decoder
from nuq_observers.compress.message import Reader, Writer, damaged
from nuq_observers.compress.selection import Marks
from nuq_observers.fit.record import strided_sample
from nuq_observers.formats import WHOLE

_SAMPLE = 2**14  # Values from which a threshold is guessed. A poor guess only costs time.
_SETTLED = 1e-6


class TopK(Compressor):
    """The largest magnitudes, as they are."""

    unbiased = _reducible = False
    _keeps_zeros = True

    @dataclasses.dataclass
    class _Options:
        k: float = 1 / 32

        def __post_init__(self) -> None:
            self.k = checks.share("k", self.k)

    def _write(self, writer: Writer, values: Tensor, generator: torch.Generator | None) -> None:
        count = self._kept(len(values))
        positions, candidates = _candidates(values, count)
        sizes = candidates.abs()
        least = sizes.kthvalue(len(sizes) - count + 1).values
        is_kept, ties = sizes > least, (sizes == least).nonzero()[:, 0]
        is_kept[ties[: count - int(is_kept.sum())]] = True
        kept = Marks(ops.pack(is_kept.view(torch.uint8), 1), count, len(sizes))
        writer.positions(kept.take(positions), len(values))
        writer.values(kept.take(candidates).to(writer.dtype))

    def _read(self, reader: Reader, count: int) -> Decoder:
        places = reader.selection(count)
        if places.length != self._kept(count):
            raise damaged(f"it keeps {places.length} values, not {self._kept(count)}")
        kept = reader.values(reader.dtype, places.length)
        return lambda: places.put(kept, kept.new_zeros(count, dtype=reader.compute_dtype))

    def _kept(self, count: int) -> int:
        # The float 0.07 is a little more than 7 / 100.
        share = fractions.Fraction(self._options.k).limit_denominator(10**12)
        return max(math.ceil(share * count), 1)


class Sparse(Compressor):
    """Wangni et al., NeurIPS 2018: keeps each value with the chance ``min(1, |x| / threshold)``.

    Divided by that chance, the smaller values all become the threshold, so only signs travel.
    """

    _reducible, _keeps_zeros = False, True

    @dataclasses.dataclass
    class _Options:
        p: float = 0.8

        def __post_init__(self) -> None:
            self.p = checks.share("p", self.p)

    def _write(self, writer: Writer, values: Tensor, generator: torch.Generator | None) -> None:
        (threshold, large), seed = self._threshold(values), ops.draw_seed(values, generator)
        codes = ops.encode(values, tables.ternary().to(values.device), threshold, WHOLE, seed)
        # Of the three codes, only that of zero is odd.
        small = Marks.counted(ops.pack(codes, 1) | large.bitmap, len(values)).others()
        writer.values(threshold)
        writer.marks(large)
        writer.values(large.take(values).to(writer.dtype))
        writer.marks(small)
        writer.codes(small.take(codes) >> 1, 1)

    def _read(self, reader: Reader, count: int) -> Decoder:
        threshold = reader.finite(1)
        large = reader.selection(count)
        kept = reader.values(reader.dtype, large.length)
        small = reader.selection(count)
        signs = reader.codes(1, small.length)

        def decode() -> Tensor:
            values = large.put(kept, threshold.new_zeros(count))
            return small.put(signs.to(values.dtype).mul_(2).sub_(1).mul_(threshold), values)

        return decode

    def _squared_error(self, values: Tensor) -> float:
        sizes = values.abs()
        return float((sizes * (self._threshold(values)[0] - sizes).clamp(min=0)).sum())

    def _threshold(self, values: Tensor) -> tuple[Tensor, Marks]:
        """The one at which the chances add up to ``p * len(values)``, or zero to keep all.

        Also the values above it. This is Newton's method on a concave function, so every step but
        the first comes from above.
        """
        share, largest = self._options.p, torch.finfo(values.dtype).max
        sample = strided_sample(values, _SAMPLE).contiguous()
        is_guess = len(sample) < len(values)
        threshold = self._threshold(sample)[0] if is_guess else values.new_tensor(largest)
        while True:
            large, rest = Marks.above(values, now := float(threshold))
            room = share - large.length / len(values)
            # Below the answer, a step needs room for more values.
            if is_guess and (room < 0 or (room == 0 and now > 0)):
                threshold, is_guess = values.new_tensor(largest), False
                continue
            if room <= 0:
                return threshold, large
            better = values.new_tensor(min(rest / room, largest))
            fall = now - float(better)
            if (abs(fall) if is_guess else fall) <= _SETTLED * now:
                return threshold, large
            threshold, is_guess = better, False


def _candidates(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Positions and their values, among which are the `count` largest magnitudes."""
    sizes = strided_sample(values, _SAMPLE).abs()
    expected = count * len(sizes) / len(values)
    for margin in (4, 32):  # In standard deviations of how many of them the sample holds.
        if (rank := len(sizes) - math.ceil(expected + margin * (expected + 1) ** 0.5)) < 1:
            break
        marks = Marks.above(values, float(sizes.kthvalue(rank).values))[0]
        if marks.length >= count:
            return marks.positions(), marks.take(values)
    return torch.arange(len(values), device=values.device), values
