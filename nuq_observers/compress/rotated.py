"""EDEN (Vargaftik et al., ICML 2022): rotates values into Gaussian ones, and rounds those."""

import functools

import numpy as np
import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels.loader import kernels_for
from nuq_observers._kernels.reference import LEAST_ROTATED
from nuq_observers.compress.base import Compressor, Decoder, each_bucket, l2_norms
from nuq_observers.compress.buckets import read_packed
from nuq_observers.compress.message import Reader, Writer
from nuq_observers.compress.options import SizeOptions
from nuq_observers.fit import methods
from nuq_observers.fit.distribution import Distribution
from nuq_observers.formats import Granularity


class Rotated(Compressor):
    """The scale ``|y|^2 / <y, q>`` makes it unbiased, as far as the rotation is uniform."""

    _Options = SizeOptions

    def __init__(self, name: str, options: SizeOptions) -> None:
        if options.bucket_size is not None and options.bucket_size < LEAST_ROTATED:
            raise ValueError(
                f"rotated needs bucket_size of at least {LEAST_ROTATED}, got {options.bucket_size}"
            )
        super().__init__(name, options)
        self._levels, self._variance = _gaussian_levels(options.bits)

    @property
    def levels(self) -> Tensor:
        """The table, in units of a bucket's root mean square."""
        return self._levels.clone()

    def _write(self, writer: Writer, values: Tensor, generator: torch.Generator | None) -> None:
        end, size = self._cut(len(values))
        writer.values(values[end:].to(writer.dtype))
        if not end:
            return
        seed, levels = ops.draw_seed(values, generator), self._levels.to(values.device)
        y = values.new_empty(end)
        kernels_for(values.device).rotate(values[:end], size, seed, False, y)
        lengths = values.new_full((-(-end // size),), size)
        lengths[-1] = (end - 1) % size + 1
        spread = each_bucket(l2_norms, size, y) / lengths.sqrt()
        buckets = Granularity(None, size)
        data, *_ = ops.quantize(y, levels, spread, buckets, y.dtype, None, torch.finfo(y.dtype).max)
        # Divided by the length, the sums stay near the size of the values, and cannot overflow.
        q = ops.dequantize(data, levels, 1 / lengths, buckets, (end,), y.dtype)
        overlap = each_bucket(lambda a, b: a.mul_(b).sum(1), size, q, y)
        scale = (spread * (spread / overlap)).nan_to_num(0)
        for part in (seed, scale, data):
            writer.values(part)

    def _read(self, reader: Reader, count: int) -> Decoder:
        end, size = self._cut(count)
        rest = reader.values(reader.dtype, count - end)
        if not end:
            return rest.clone
        seed = reader.values(torch.int64, 1)[0]
        rounded = read_packed(reader, self._levels, end, size)

        def decode() -> Tensor:
            values = rounded.dequantize()
            kernels_for(values.device).rotate(values, size, seed, True, values)
            return torch.cat([values, rest]) if len(rest) else values

        return decode

    def _cut(self, count: int) -> tuple[int, int]:
        """How many values are rotated, and in buckets of what size. A few last ones cannot be."""
        size = min(self._options.bucket_size or count, count)
        last = (count - 1) % size + 1
        return count - last if last < LEAST_ROTATED else count, size

    def _squared_error(self, values: Tensor) -> float:
        return self._variance * float(values[: self._cut(len(values))[0]].square().sum())

    def _fitted_variance(self) -> float:
        return self._variance


@functools.cache
def _gaussian_levels(bits: int) -> tuple[Tensor, float]:
    """Lloyd and Max's levels, and the relative variance that they give."""
    points = (np.arange(2**13) + 0.5) * 6 / 2**13
    half = Distribution(points, np.exp(-(points**2) / 2))
    mean = np.array([half.points @ half.weights])
    positive = methods.fit(half, "optimal", 2**bits // 2, False) if bits > 1 else mean
    # The table does not travel. On this grid, no machine's last digits can change it.
    positive = np.round(positive.astype(np.float64) * 2**12) / 2**12
    error = float(half.error(positive, False))
    return torch.from_numpy(np.r_[-positive[::-1], positive]).float(), error / (1 - error)
