"""Stochastic rounding of each bucket onto a table times the bucket's norm."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nuq_observers import levels as tables
from nuq_observers import ops, packed
from nuq_observers._kernels import reference
from nuq_observers._support import checks
from nuq_observers.compress import base
from nuq_observers.compress.base import Compressor, Decoder
from nuq_observers.compress.message import Message, Reader, Writer, damaged, is_from
from nuq_observers.compress.options import FamilyOptions
from nuq_observers.formats import Blocks, Granularity, code_bits, compute_dtype


class BucketQuantizer(Compressor):
    def __init__(self, name: str, options: Any, levels: Tensor, by_l2: bool) -> None:
        super().__init__(name, options)
        self._levels, self._by_l2 = levels, by_l2
        self._bucket_size: int | None = getattr(options, "bucket_size", None)

    @property
    def levels(self) -> Tensor:
        """The table, in units of a bucket's norm."""
        return self._levels.clone()

    def _compose(self, x: Tensor, generator: torch.Generator | None) -> Writer:
        """Unusual values are rare, so it packs first, and learns of them from that pass."""
        values = base.as_vector(x)
        writer = Writer(x, values.new_empty(0, dtype=torch.int64))
        if not len(values):
            return writer
        seed = ops.draw_seed(values, generator)
        if self._pack(writer, values, seed):
            values, unusual = base.ordinary_values(x)
            writer = Writer(x, unusual)
            if len(values):
                self._pack(writer, values, seed)
        return writer

    def _pack(self, writer: Writer, values: Tensor, seed: Tensor) -> bool:
        """Returns whether any of the values may be unusual."""
        dtype = writer.dtype
        levels, (end, size) = self._table_to(writer).to(values.device), self._cut(len(values))
        values, rest, limit = values[:end], values[end:], base.surely_usual(dtype)
        scale = self._scale(values.to(compute_dtype(dtype)), levels, size) if self._by_l2 else None
        data, covering, exceeded = ops.quantize(
            values, levels, scale, Granularity(None, size), torch.float32, seed, limit
        )
        for part in (covering if scale is None else scale, data, rest.to(dtype)):
            writer.values(part)
        return bool(exceeded) or (len(rest) > 0 and not rest.abs().max() <= limit)

    def _read(self, reader: Reader, count: int) -> Decoder:
        levels, (end, size) = self._table_from(reader), self._cut(count)
        decode = read_packed(reader, levels, end, size).dequantize
        rest = reader.values(reader.dtype, count - end)
        return lambda: torch.cat([decode(), rest]) if len(rest) else decode()

    def _squared_error(self, values: Tensor) -> float:
        levels, (end, size) = self._levels.to(values.device), self._cut(len(values))
        values, blocks = values[:end], Blocks((end,), None, size)
        scale, levels = self._scale(values, levels, size), levels.double()
        scaled = reference.divide(values, scale, blocks)
        below = torch.bucketize(scaled, levels[1:-1])
        variance = (scaled - levels[below]) * (levels[below + 1] - scaled)
        return float((variance * blocks.spread(scale.square())).sum())

    def _cut(self, count: int) -> tuple[int, int]:
        """How many values are quantized, and in buckets of what size."""
        size = self._bucket_size or count
        whole_only = getattr(self._options, "ignore_small_buckets", False)
        return count // size * size if whole_only else count, min(size, count)

    def _scale(self, values: Tensor, levels: Tensor, size: int) -> Tensor:
        """Each bucket's norm, or more if the table would not reach its largest value."""
        if not len(values):
            return values
        norm = base.each_bucket(base.l2_norms, size, values) if self._by_l2 else None
        if norm is not None and self._levels[-1] == 1:
            return norm
        covering = ops.block_scale(values, levels, Granularity(None, size), torch.float32, True)
        return covering if norm is None else covering.maximum(norm)

    def _table_to(self, writer: Writer) -> Tensor:
        return self._levels

    def _table_from(self, reader: Reader) -> Tensor:
        return self._levels


def read_packed(reader: Reader, levels: Tensor, count: int, size: int) -> packed.PackedTensor:
    """A scale for each bucket, and then the codes."""
    scale = reader.values(reader.compute_dtype, -(-count // size))
    data = reader.packed(code_bits(len(levels)), count)
    shape, levels = torch.Size([count]), levels.to(data.device)
    result = packed.PackedTensor(data, levels, scale, shape, scale.dtype, None, size)
    try:
        packed.validate(result)
    except ValueError as error:
        raise damaged(str(error)) from None
    return result


def uniform(options: Any) -> Tensor:
    return tables.uniform(options.bits, zero=options.zero)


def exponential(options: Any) -> Tensor:
    return tables.exponential(options.bits, getattr(options, "multiplier", 0.5), zero=options.zero)


def _normal_quantiles(options: FamilyOptions) -> Tensor:
    normal, steps = statistics.NormalDist(0, 0.1), 2**options.bits - options.zero - 1
    below = normal.cdf(-options.interval)
    shares = (below + (1 - 2 * below) * i / steps for i in range(1, (steps + 1) // 2))
    negative = [-options.interval, *map(normal.inv_cdf, shares)]
    return checks.table([*negative, *[0.0] * options.zero, *(-level for level in negative[::-1])])


# Each method's table, and whether its norm is L2 rather than the largest magnitude.
FIXED: dict[str, tuple[Callable[[FamilyOptions], Tensor], bool]] = {
    "q": (uniform, True),
    "qinf": (uniform, False),
    "nuq": (exponential, True),
    "nuq2": (_normal_quantiles, True),
    "nuq2inf": (_normal_quantiles, False),
    "trn": (lambda options: tables.ternary(), False),
}


class FixedLevels(BucketQuantizer):
    _Options = FamilyOptions

    def __init__(self, name: str, options: FamilyOptions) -> None:
        table, by_l2 = FIXED[name]
        super().__init__(name, options, table(options), by_l2)


class ZeroByDefault(FixedLevels):
    """Where `zero` was left open: the table has zero, unless a message or a state says not."""

    def __init__(self, name: str, options: FamilyOptions) -> None:
        super().__init__(name, dataclasses.replace(options, zero=True))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with checks.loading("the compressor's state"):
            stored = self._with_zero(dict(state["options"]).get("zero", True))
        stored.load_state_dict(state)
        vars(self).update(vars(stored))

    def _decode(self, message: Message, dtype: torch.dtype) -> Tensor:
        if is_from(message, self._settings):
            return super()._decode(message, dtype)
        return base.decode(self._with_zero(not self._options.zero), message, dtype)

    def _with_zero(self, zero: bool) -> FixedLevels:
        return FixedLevels(self.name, dataclasses.replace(self._options, zero=zero))


class Qsgd(BucketQuantizer):
    """Whole steps of ``max|x| / n``, over the whole tensor."""

    @dataclasses.dataclass
    class _Options:
        n: int = 6

        def __post_init__(self) -> None:
            self.n = checks.integer("n", self.n, 1, 127)

    def __init__(self, name: str, options: _Options) -> None:
        levels = checks.table([i / options.n for i in range(-options.n, options.n + 1)])
        super().__init__(name, options, levels, by_l2=False)
