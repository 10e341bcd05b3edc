"""Block floating point, and the microscaling formats as observers."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers._support.pickling import PACKAGE, pickled
from nuq_observers.formats import FORMATS
from nuq_observers.observers.fixed import FixedLevelsObserver

PRESETS = tuple(name for name, own in FORMATS.items() if own.scales.dtype.itemsize == 1)


def preset(name: str) -> Any:
    """An observer factory for one of `PRESETS`, for weights or activations in any QConfig."""
    checks.one_of("name", name, PRESETS)
    return FixedLevelsObserver.with_args(levels=name, clip="max")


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
        self.mant_bits = checks.mant_bits("mant_bits", self.mant_bits)
        self.tile = checks.integer("tile", self.tile, 0)
        checks.one_of("rounding", self.rounding, checks.ROUNDINGS)

    def round(
        self, x: Tensor, training: bool = True, generator: torch.Generator | None = None
    ) -> Tensor:
        checks.float_tensor("x", x)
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


pickled(BlockFloat, f"{PACKAGE}.bfp")
