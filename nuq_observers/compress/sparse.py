"""Methods that send some values, and take the others for zero."""

import dataclasses
import fractions
import math

import torch
from torch import Tensor

from nuq_observers import _checks, ops
from nuq_observers import levels as tables
from nuq_observers._kernels.blocks import compute_dtype
from nuq_observers.compress.base import Compressor, Decoder
from nuq_observers.compress.message import Reader, Writer, damaged


class TopK(Compressor):
    """The largest magnitudes, as they are."""

    unbiased = _reducible = False

    @dataclasses.dataclass
    class _Options:
        k: float = 1 / 32

        def __post_init__(self) -> None:
            self.k = _checks.share("k", self.k)

    def _write(
        self, writer: Writer, values: Tensor, dtype: torch.dtype, generator: torch.Generator | None
    ) -> None:
        largest = values.abs().topk(self._kept(len(values)), sorted=False).indices.sort().values
        writer.positions(largest, len(values))
        writer.values(values[largest].to(dtype))

    def _read(self, reader: Reader, count: int, dtype: torch.dtype) -> Decoder:
        positions = reader.positions(count)
        if len(positions) != self._kept(count):
            raise damaged(f"it keeps {len(positions)} values, not {self._kept(count)}")
        kept = reader.values(dtype, len(positions))
        return lambda: kept.new_zeros(count).index_copy_(0, positions, kept)

    def _kept(self, count: int) -> int:
        # The float 0.07 is a little more than 7 / 100.
        share = fractions.Fraction(self._options.k).limit_denominator(10**12)
        return max(math.ceil(share * count), 1)


class Sparse(Compressor):
    """Wangni et al., NeurIPS 2018: keeps each value with the chance ``min(1, |x| / threshold)``.

    Divided by that chance, the smaller values all become the threshold, so only signs travel.
    """

    _reducible = False

    @dataclasses.dataclass
    class _Options:
        p: float = 0.8

        def __post_init__(self) -> None:
            self.p = _checks.share("p", self.p)

    def _write(
        self, writer: Writer, values: Tensor, dtype: torch.dtype, generator: torch.Generator | None
    ) -> None:
        sizes = values.abs()
        threshold, seed = self._threshold(sizes), ops.draw_seed(values, generator)
        is_large = sizes > threshold
        codes = ops.encode(values, tables.ternary().to(values.device), threshold, None, None, seed)
        large, small = (mask.nonzero()[:, 0] for mask in (is_large, (codes != 1) & ~is_large))
        writer.values(threshold)
        writer.positions(large, len(values))
        writer.values(values[large].to(dtype))
        writer.positions(small, len(values))
        writer.codes(codes[small] >> 1, 1)

    def _read(self, reader: Reader, count: int, dtype: torch.dtype) -> Decoder:
        threshold = reader.finite(compute_dtype(dtype), 1)
        large = reader.positions(count)
        kept = reader.values(dtype, len(large))
        small = reader.positions(count)
        signs = reader.codes(1, len(small))

        def decode() -> Tensor:
            values = threshold.new_zeros(count).index_copy_(0, large, kept.to(threshold.dtype))
            return values.index_copy_(0, small, torch.where(signs.bool(), threshold, -threshold))

        return decode

    def _squared_error(self, values: Tensor) -> float:
        sizes = values.abs()
        return float((sizes * (self._threshold(sizes) - sizes).clamp(min=0)).sum())

    def _threshold(self, sizes: Tensor) -> Tensor:
        """The one at which the chances add up to ``p * len(sizes)``, or zero to keep all."""
        wanted, reach = self._options.p * len(sizes), sizes.max()
        if wanted >= sizes.count_nonzero():
            return sizes.new_zeros(())
        # Each turn keeps the values above the threshold for sure, which lowers it for the others.
        rest, threshold = sizes.double() / reach, math.inf
        while True:
            threshold = float(rest.sum()) / (wanted - (len(sizes) - len(rest)))
            below = rest[rest <= threshold * (1 + 1e-12)]
            if len(below) == len(rest) or len(sizes) - len(below) >= wanted:
                return (
                    (threshold * reach.double())
                    .clamp(max=torch.finfo(sizes.dtype).max)
                    .to(sizes.dtype)
                )
            rest = below
