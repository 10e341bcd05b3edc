"""Methods with one scale for the whole tensor and no random choice."""

import dataclasses

import torch
from torch import Tensor

from nuq_observers import levels as tables
from nuq_observers._support import checks
from nuq_observers._support.devices import in_float64
from nuq_observers.compress.base import Compressor, Decoder, ordinary_values
from nuq_observers.compress.buckets import read_packed
from nuq_observers.compress.message import Reader, Writer, damaged
from nuq_observers.compress.options import FamilyOptions
from nuq_observers.formats import code_bits, compute_dtype


class Uncompressed(Compressor):
    _Options = FamilyOptions

    def _write(self, writer: Writer, values: Tensor, generator: torch.Generator | None) -> None:
        writer.values(values.to(writer.dtype))

    def _read(self, reader: Reader, count: int) -> Decoder:
        values = reader.values(reader.dtype, count)
        return lambda: values


class OneBit(Compressor):
    """The sign, times the largest or the mean magnitude. Zero counts as positive."""

    unbiased = False

    @dataclasses.dataclass
    class _Options:
        scale: str | None = None

        def __post_init__(self) -> None:
            checks.one_of("scale", self.scale, (None, "max", "mean"))

    def _write(self, writer: Writer, values: Tensor, generator: torch.Generator | None) -> None:
        sizes = values.abs()
        scale = sizes.max()
        if self._options.scale == "mean" and scale > 0:
            scale = scale * sizes.div_(scale).mean()
        writer.values(scale)
        writer.codes((values >= 0).view(torch.uint8), 1)

    def _read(self, reader: Reader, count: int) -> Decoder:
        return read_packed(reader, tables.uniform(1), count, count).dequantize

    def _for_error_feedback(self) -> Compressor:
        if self._options.scale == "max":
            raise ValueError(
                "with scale='max' the error exceeds the gradient, and feeding it back diverges: "
                "use scale='mean', or error_feedback=False"
            )
        return OneBit(self.name, self._Options("mean"))


class BucketUniform(Compressor):
    """The midpoints of equal bins over the values' range. A bin holds its lower edge."""

    unbiased = False

    @dataclasses.dataclass
    class _Options:
        num_levels: int = 16

        def __post_init__(self) -> None:
            self.num_levels = checks.integer("num_levels", self.num_levels, 1, 2**24)

    def bin_edges(self, x: Tensor) -> Tensor:
        """The ``num_levels + 1`` edges for `x`."""
        values = ordinary_values(x)[0]
        if not len(values):
            raise ValueError("an empty tensor has no bins")
        (low, high), count = values.aminmax(), self._options.num_levels
        shares = torch.linspace(0, 1, count + 1, dtype=low.dtype, device=x.device)
        return low * (1 - shares) + high * shares

    def cost(self, x: Tensor) -> int:
        """The bits of the codes and of the range. A message adds its header."""
        checks.float_tensor("x", x)
        range_bits = 16 * compute_dtype(x.dtype).itemsize
        return x.numel() * code_bits(self._options.num_levels) + range_bits

    def error(self, x: Tensor) -> float:
        """The mean squared error."""
        values = ordinary_values(x)[0]
        difference = in_float64(self.decompress(self.compress(values))) - in_float64(values)
        return float(difference.square().sum()) / max(len(values), 1)

    def _write(self, writer: Writer, values: Tensor, generator: torch.Generator | None) -> None:
        count, ends = self._options.num_levels, torch.stack(values.aminmax())
        low, high = ends
        shares = (values - low).div_((high - low).where(high > low, 1))
        writer.values(ends)
        codes = shares.mul_(count).clamp_(max=count - 1)
        writer.codes(codes.to(torch.uint8 if count <= 256 else torch.int32), code_bits(count))

    def _read(self, reader: Reader, count: int) -> Decoder:
        bins, ends = self._options.num_levels, reader.finite(2)
        low, high = ends
        if bins == 1:
            return lambda: ((low + high) / 2).repeat(count)
        codes = reader.codes(code_bits(bins), count)
        if low > high or int(codes.max()) >= bins:
            raise damaged("its range is reversed, or a code has no bin")
        return lambda: codes.to(low.dtype).add_(0.5).mul_((high - low) / bins).add_(low)
