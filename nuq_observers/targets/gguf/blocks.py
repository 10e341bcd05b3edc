"""The block types of llama.cpp that are ``levels[code] * scale``, and their bytes.

The command's help reads this module, so it must import no optional package.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers.formats import FORMATS, Format, scales
from nuq_observers.nn.history import COLUMN_SCALES, ROTATION
from nuq_observers.observers.fixed import FixedLevelsObserver
from nuq_observers.packed import PackedTensor, from_parts

BLOCK = 32
_HALF = BLOCK // 2


class BlockType(NamedTuple):
    """A block is its scale, and then the codes of 32 weights.

    Attributes:
        codes: llama.cpp's code for each level.
        file_type: what a file of such blocks is called, if not by their name.
    """

    format: Format
    codes: Sequence[int]
    file_type: str | None = None

    @property
    def bits(self) -> int:
        return self.format.codebook.bits

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.format.scales.dtype is scales.E8M0 else self.format.scales.dtype

    def to_bytes(self, matrix: PackedTensor) -> Tensor:
        """A row of bytes for each row of the matrix."""
        theirs = torch.tensor(self.codes, dtype=torch.uint8, device="cpu")
        codes = theirs[matrix.codes().cpu().int()].unflatten(1, (-1, BLOCK))
        parts = [matrix.stored_scale.cpu().contiguous()[..., None].view(torch.uint8)]
        if self.bits == 5:  # The fifth bits of all 32 come first.
            parts.append(ops.pack(codes >> 4, 1).view(*codes.shape[:2], -1))
        if self.bits < 8:  # A byte has the low four bits of two codes that are 16 apart.
            codes = codes[..., :_HALF] & 15 | codes[..., _HALF:] << 4
        return torch.cat([*parts, codes], 2).flatten(1)

    def from_bytes(self, rows: Tensor) -> PackedTensor | None:
        """None if a code has no level here, as -128 in Q8_0 and the negative zero of MXFP4."""
        start = self.stored_dtype.itemsize
        blocks = rows.unflatten(1, (-1, start + BLOCK * self.bits // 8))
        scale = blocks[..., :start].contiguous().view(self.stored_dtype)[..., 0]
        codes = blocks[..., start:]
        if self.bits < 8:
            codes = torch.cat([codes[..., -_HALF:] & 15, codes[..., -_HALF:] >> 4], 2)
        if self.bits == 5:
            fifth = ops.unpack(blocks[..., start:-_HALF].flatten(), 1, codes.numel())
            codes |= fifth.view(codes.shape) << 4
        ours = torch.full((256,), count := len(self.codes), dtype=torch.uint8, device="cpu")
        ours[list(self.codes)] = torch.arange(count, dtype=torch.uint8, device="cpu")
        codes = ours[codes.flatten(1).int()]
        if (codes == count).any():
            return None
        parts = {"codes": ops.pack(codes, self.bits), "levels": self.format.codebook.table()}
        return from_parts(parts | {"scale": scale}, self.format, codes.shape, torch.float32)


TYPES = {
    "iq4_nl": BlockType(FORMATS["iq4_nl"], range(16)),
    "q4_0": BlockType(FORMATS["q4_0"], range(16)),
    "q5_0": BlockType(FORMATS["q5_0"], range(32)),
    "q8_0": BlockType(FORMATS["q8_0"], [level % 256 for level in range(-127, 128)]),
    "mxfp4": BlockType(FORMATS["mxfp4"], [*range(15, 8, -1), *range(8)], "MXFP4_MOE"),
}
PRESETS = tuple(TYPES)
# What the command takes for each width, and for the output head.
FOR_BITS, FOR_HEAD = {4: "iq4_nl", 5: "q5_0", 8: "q8_0"}, "q8_0"
# The steps that a recipe must leave out, with the reason.
BARRED = dict.fromkeys((COLUMN_SCALES, ROTATION), "GGUF has no place for it")


def preset(name: str) -> Any:
    """An observer factory for weights, in PTQ or QAT, whose result `export` can write.

    Args:
        name: one of `PRESETS`, in either case. "iq4_nl" is the most accurate at 4.5 bits.
    """
    name = name.lower() if isinstance(name, str) else name
    checks.one_of("name", name, PRESETS)
    # A search for the least error finds scales between the powers of two, and does worse.
    clip = "max" if FORMATS[name].scales.dtype is scales.E8M0 else None
    return FixedLevelsObserver.with_args(levels=name, clip=clip)
