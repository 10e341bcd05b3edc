"""The block types of llama.cpp that are ``levels[code] * scale``, and their bytes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers import _checks, levels, ops
from nuq_observers._kernels import scales
from nuq_observers._kernels.blocks import code_bits
from nuq_observers.observers.fixed import FixedLevelsObserver
from nuq_observers.packed import PackedTensor

BLOCK = 32
_HALF = BLOCK // 2


class BlockType(NamedTuple):
    """A block is its scale, and then the codes of 32 weights.

    Attributes:
        codes: llama.cpp's code for each level.
        file_type: what a file of such blocks is called, if not by their name.
    """

    levels: Tensor
    codes: Sequence[int]
    scale_dtype: torch.dtype = torch.float16
    file_type: str | None = None

    @property
    def bits(self) -> int:
        return code_bits(len(self.levels))

    @property
    def stored_dtype(self) -> torch.dtype:
        return torch.uint8 if self.scale_dtype is scales.E8M0 else self.scale_dtype

    def holds(self, matrix: PackedTensor) -> bool:
        layout = matrix.group_size, matrix.stored_scale.dtype
        return layout == (BLOCK, self.stored_dtype) and self.levels.equal(matrix.levels.cpu())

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
        ours = torch.full((256,), count := len(self.levels), dtype=torch.uint8, device="cpu")
        ours[list(self.codes)] = torch.arange(count, dtype=torch.uint8, device="cpu")
        codes = ours[codes.flatten(1).int()]
        if (codes == count).any():
            return None
        data = ops.pack(codes, self.bits)
        return PackedTensor(data, self.levels.clone(), scale, codes.shape, group_size=BLOCK)


def _integers(first: int, last: int) -> Tensor:
    return torch.arange(first, last + 1, dtype=torch.float32, device="cpu")


TYPES = {
    "iq4_nl": BlockType(levels.iq4_nl(), range(16)),
    "q4_0": BlockType(_integers(-8, 7), range(16)),
    "q5_0": BlockType(_integers(-16, 15), range(32)),
    "q8_0": BlockType(_integers(-127, 127), [level % 256 for level in range(-127, 128)]),
    "mxfp4": BlockType(
        levels.minifloat("e2m1"), [*range(15, 8, -1), *range(8)], scales.E8M0, "MXFP4_MOE"
    ),
}
PRESETS = tuple(TYPES)


def preset(name: str) -> Any:
    """An observer factory for weights, in PTQ or QAT, whose result `export` can write.

    Args:
        name: one of `PRESETS`, in either case. "iq4_nl" is the most accurate at 4.5 bits.
    """
    name = name.lower() if isinstance(name, str) else name
    _checks.one_of("name", name, PRESETS)
    kind = TYPES[name]
    # A search for the least error finds scales between the powers of two, and does worse.
    clip = "max" if kind.scale_dtype is scales.E8M0 else None
    return FixedLevelsObserver.with_args(
        levels=kind.levels.clone(), group_size=BLOCK, scale_dtype=kind.scale_dtype, clip=clip
    )
