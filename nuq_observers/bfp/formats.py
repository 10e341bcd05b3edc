"""Block floating point, and the microscaling formats as observers."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from nuq_observers import _checks, levels, ops
from nuq_observers.observers.fixed import FixedLevelsObserver

# The element format, the size of a block, and the format of its scale.
_PRESETS = {
    "mxfp4": ("e2m1", 32, torch.float8_e8m0fnu),
    "mxfp6": ("e2m3", 32, torch.float8_e8m0fnu),
    "mxfp6_e2m3": ("e2m3", 32, torch.float8_e8m0fnu),
    "mxfp6_e3m2": ("e3m2", 32, torch.float8_e8m0fnu),
    "mxfp8": ("e4m3", 32, torch.float8_e8m0fnu),
    "mxfp8_e4m3": ("e4m3", 32, torch.float8_e8m0fnu),
    "mxfp8_e5m2": ("e5m2", 32, torch.float8_e8m0fnu),
    "nvfp4": ("e2m1", 16, torch.float8_e4m3fn),
}
PRESETS = tuple(_PRESETS)


def preset(name: str) -> Any:
    """An observer factory for one of `PRESETS`, for weights or activations in any QConfig."""
    _checks.one_of("name", name, PRESETS)
    element, group_size, scale_dtype = _PRESETS[name]
    return FixedLevelsObserver.with_args(
        levels=levels.minifloat(element), group_size=group_size, scale_dtype=scale_dtype, clip="max"
    )


def quantize(
    x: Tensor,
    mant_bits: int,
    *,
    tile: int = 0,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Rounds `x` to block floating point, in its dtype, shape and memory format.

    A block's step is ``2 ** (floor(log2(max|x|)) + 1 - mant_bits)``, and each value becomes at most
    ``2 ** mant_bits - 1`` steps. Rounding the result again changes nothing. NaN, infinities and
    attention masks stay, and do not count in the maximum. The gradient passes straight through.

    Args:
        x: a float tensor of any shape.
        mant_bits: the mantissa's width, from 1 to 23, without the sign.
        tile: 0 makes one block. Otherwise `x` is seen as the matrix (dimension 0, the rest), and
            cut into squares with this side. A vector is cut into runs of this length.
        rounding: "nearest", with ties to even, or "stochastic".
        generator: the source of stochastic rounding's seed. None is torch's default one.

    Examples:
        >>> quantize(torch.tensor([0.3, -0.7, 0.05, 1.5]), 3)
        tensor([ 0.2500, -0.7500,  0.0000,  1.5000])
    """
    return BlockFloat(mant_bits, tile, rounding).round(x, generator=generator)


@dataclasses.dataclass
class BlockFloat:
    mant_bits: int
    tile: int
    rounding: str

    def __post_init__(self) -> None:
        self.mant_bits = _checks.mant_bits("mant_bits", self.mant_bits)
        self.tile = _checks.integer("tile", self.tile, 0)
        _checks.one_of("rounding", self.rounding, _checks.ROUNDINGS)

    def round(
        self, x: Tensor, training: bool = True, generator: torch.Generator | None = None
    ) -> Tensor:
        _checks.float_tensor("x", x)
        return ops.block_float(x, self.mant_bits, self.tile, self._seed(x, training, generator))

    def round_gradient(self, x: Tensor, training: bool) -> Tensor:
        """`x` as it is. The gradient that comes back to it is rounded."""
        if not x.requires_grad:
            return x
        return ops.block_float_gradient(x, self.mant_bits, self.tile, self._seed(x, training))

    def _seed(
        self, x: Tensor, training: bool, generator: torch.Generator | None = None
    ) -> Tensor | None:
        return ops.draw_seed(x, generator) if training and self.rounding == "stochastic" else None
