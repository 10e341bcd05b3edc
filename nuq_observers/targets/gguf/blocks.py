"""The block types of llama.cpp, and their bytes.

The command's help reads this module, so it must import no optional package.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers.formats import FORMATS, Format, scales
from nuq_observers.nn.history import COLUMN_SCALES, ROTATION
from nuq_observers.observers.fixed import FixedLevelsObserver
from nuq_observers.packed import PackedTensor, from_parts, parts_of

BLOCK = 32
# A block's parts, under their names in a `Format`. Floats count as their bytes.
_CODES, _SCALE, _MINIMUM = "codes", "scale", "minimum"
_WIDE_SCALE, _WIDE_MINIMUM = "super_scale", "super_minimum"


class _Field(NamedTuple):
    """Some bits of a part's values, from its value number `first` on."""

    part: str
    first: int
    low_bit: int
    bits: int


class _Run(NamedTuple):
    """Bytes that each hold one value of every field. The first field has the lowest bits."""

    size: int
    fields: Sequence[_Field]


def _woven(part: str, count: int, stride: int, bits: int = 8, low_bit: int = 0) -> list[_Run]:
    """A byte holds these bits of values that lie `stride` apart."""
    each = stride * 8 // bits
    return [
        _Run(stride, [_Field(part, i, low_bit, bits) for i in range(first, first + each, stride)])
        for first in range(0, count, each)
    ]


class BlockType(NamedTuple):
    """A format, and the order of its bits in one block.

    Attributes:
        codes: llama.cpp's code for each level, if that is not its index.
        narrow: the type that llama.cpp takes instead, where a row is no multiple of a block.
    """

    format: Format
    layout: Sequence[_Run]
    codes: Sequence[int] | None = None
    narrow: str | None = None

    @property
    def bits(self) -> int:
        return self.format.codebook.bits

    @property
    def width(self) -> int:
        """The weights of one block."""
        return (self.format.granularity.group_size or 1) * self.format.scales.span

    def to_bytes(self, matrix: PackedTensor) -> Tensor:
        """A row of bytes for each row of the matrix."""
        count, parts = matrix.shape.numel() // self.width, {}
        for name, part in parts_of(matrix).items():
            if bits := self._packed_bits.get(name):
                part = ops.unpack(part.flatten(), bits, part.numel() * 8 // bits)
            if name != "levels":
                parts[name] = part.cpu().contiguous().view(torch.uint8).reshape(count, -1)
        if self.codes is not None:
            theirs = torch.tensor(self.codes, dtype=torch.uint8, device="cpu")
            parts[_CODES] = theirs[parts[_CODES].int()]
        parts = self._with_other_signs(parts)
        blocks = parts[_CODES].new_zeros(count, sum(run.size for run in self.layout))
        for where, shift, name, values, low_bit, mask in self._places():
            blocks[:, where] |= (parts[name][:, values] >> low_bit & mask) << shift
        return blocks.view(matrix.shape[0], -1)

    def from_bytes(self, rows: Tensor) -> PackedTensor | None:
        """None if a code has no level here, as -128 in Q8_0 and the negative zero of MXFP4."""
        blocks = rows.reshape(-1, sum(run.size for run in self.layout))
        sizes = collections.Counter[str]()
        for _, _, name, values, _, _ in self._places():
            sizes[name] = max(sizes[name], values.stop)
        parts = {name: blocks.new_zeros(len(blocks), size) for name, size in sizes.items()}
        for where, shift, name, values, low_bit, mask in self._places():
            parts[name][:, values] |= (blocks[:, where] >> shift & mask) << low_bit
        parts = self._with_other_signs(parts)
        if self.codes is not None:
            ours = torch.full((256,), count := len(self.codes), dtype=torch.uint8, device="cpu")
            ours[list(self.codes)] = torch.arange(count, dtype=torch.uint8, device="cpu")
            parts[_CODES] = ours[parts[_CODES].int()]
            if (parts[_CODES] == count).any():
                return None
        dtype = torch.uint8 if self.format.scales.dtype is scales.E8M0 else torch.float16
        for name, part in parts.items():
            bits = self._packed_bits.get(name)
            parts[name] = (ops.pack(part, bits) if bits else part.view(dtype)).view(len(rows), -1)
        parts |= {_CODES: parts[_CODES].flatten(), "levels": self.format.codebook.table()}
        shape = len(rows), len(blocks) // len(rows) * self.width
        return from_parts(parts, self.format, shape, torch.float32)

    @property
    def _packed_bits(self) -> dict[str, int | None]:
        minima = self.format.minima
        return {
            _CODES: self.bits,
            _SCALE: self.format.scales.bits,
            _MINIMUM: minima and minima.bits,
        }

    def _with_other_signs(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """llama.cpp subtracts a K-quant's minima, and keeps 8-bit scales in two's complement."""
        if _WIDE_MINIMUM in parts:
            negated = -parts[_WIDE_MINIMUM].view(torch.float16)
            return parts | {_WIDE_MINIMUM: negated.view(torch.uint8)}
        return parts | {_SCALE: parts[_SCALE] ^ 128} if self.format.scales.bits == 8 else parts

    def _places(self) -> Iterator[tuple[slice, int, str, slice, int, int]]:
        """Each field's bytes and its lowest bit there, then its values, lowest bit and mask."""
        start = 0
        for size, fields in self.layout:
            where, shift = slice(start, start := start + size), 0
            for part, first, low_bit, bits in fields:
                yield where, shift, part, slice(first, first + size), low_bit, 2**bits - 1
                shift += bits


_S, _M, _D, _DMIN = (_woven(part, 2, 2) for part in (_SCALE, _MINIMUM, _WIDE_SCALE, _WIDE_MINIMUM))
_NIBBLES, _FIFTH_BITS = _woven(_CODES, 32, 16, 4), _woven(_CODES, 32, 1, 1, 4)
_PAIRS, _WIDE_NIBBLES = _woven(_CODES, 256, 32, 2), _woven(_CODES, 256, 32, 4)
_FOUR_BITS_EACH = [_Run(16, [_Field(_SCALE, 0, 0, 4), _Field(_MINIMUM, 0, 0, 4)])]
_SIX_BITS_EACH = [
    *(_Run(4, [_Field(part, 0, 0, 6), _Field(part, 4, 4, 2)]) for part in (_SCALE, _MINIMUM)),
    _Run(4, [_Field(_SCALE, 4, 0, 4), _Field(_MINIMUM, 4, 0, 4)]),
]
_Q2_K = _FOUR_BITS_EACH + _PAIRS + _D + _DMIN
_Q3_K = _woven(_CODES, 256, 32, 1, 2) + _PAIRS
_Q3_K += _woven(_SCALE, 16, 8, 4) + _woven(_SCALE, 16, 4, 2, 4) + _D
_Q4_K = _D + _DMIN + _SIX_BITS_EACH + _WIDE_NIBBLES
_Q5_K = _D + _DMIN + _SIX_BITS_EACH + _woven(_CODES, 256, 32, 1, 4) + _WIDE_NIBBLES
_Q6_K = _woven(_CODES, 256, 64, 4) + _woven(_CODES, 256, 32, 2, 4) + _woven(_SCALE, 16, 16) + _D
_IQ4_XS = _D + _woven(_SCALE, 8, 1, 2, 4) + _woven(_SCALE, 8, 1, 4) + _woven(_CODES, 256, 16, 4)
_SIGNED_BYTES = [level % 256 for level in range(-127, 128)]
_SIGN_AND_SIZE = [*range(15, 8, -1), *range(8)]
TYPES = {
    "iq4_nl": BlockType(FORMATS["iq4_nl"], _S + _NIBBLES),
    "q4_0": BlockType(FORMATS["q4_0"], _S + _NIBBLES),
    "q5_0": BlockType(FORMATS["q5_0"], _S + _FIFTH_BITS + _NIBBLES),
    "q5_1": BlockType(FORMATS["q5_1"], _S + _M + _FIFTH_BITS + _NIBBLES),
    "q8_0": BlockType(FORMATS["q8_0"], _S + _woven(_CODES, 32, 32), _SIGNED_BYTES),
    "mxfp4": BlockType(FORMATS["mxfp4"], _woven(_SCALE, 1, 1) + _NIBBLES, _SIGN_AND_SIZE),
    "q2_k": BlockType(FORMATS["q2_k"], _Q2_K, narrow="q4_0"),
    "q3_k": BlockType(FORMATS["q3_k"], _Q3_K, narrow="q4_0"),
    "iq4_xs": BlockType(FORMATS["iq4_xs"], _IQ4_XS, narrow="iq4_nl"),
    "q4_k": BlockType(FORMATS["q4_k"], _Q4_K, narrow="q5_0"),
    "q5_k": BlockType(FORMATS["q5_k"], _Q5_K, narrow="q5_1"),
    "q6_k": BlockType(FORMATS["q6_k"], _Q6_K, narrow="q8_0"),
}
PRESETS = tuple(TYPES)
# The steps that a recipe must leave out, with the reason. `folding` stands in for the first.
BARRED = {COLUMN_SCALES: "no layer before can take them", ROTATION: "GGUF has no place for it"}


def preset(name: str) -> Any:
    """An observer factory for weights, in PTQ or QAT, whose result `export` can write.

    Args:
        name: one of `PRESETS`, in either case. The K-quants and "iq4_xs" take rows of a multiple
            of 256 weights, and `mix` finds other types for the rest.
    """
    name = name.lower() if isinstance(name, str) else name
    checks.one_of("name", name, PRESETS)
    # A search for the least error finds scales between the powers of two, and does worse.
    clip = "max" if FORMATS[name].scales.dtype is scales.E8M0 else None
    return FixedLevelsObserver.with_args(levels=name, clip=clip)
