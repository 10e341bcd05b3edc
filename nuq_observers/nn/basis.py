"""The basis in which a weight's matrix is rounded: a scale for each column, then a rotation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers.nn.history import COLUMN_SCALES, ROTATION

# Its values are exact in the other types too, as they lie between `LEAST_COLUMN_SCALE` and 1.
COLUMN_DTYPE = torch.bfloat16
LEAST_COLUMN_SCALE = 2.0**-10
_INPUT_SHARE = 0.3  # The power of the inputs' size in a column's scale.


def rotation_width(columns: int) -> int:
    return math.gcd(columns, ops.WIDEST_ROTATION)


class Basis(NamedTuple):
    """The weight is ``hadamard(rounded, rotation) * column_scale``."""

    rotation: int = 1
    column_scale: Tensor | None = None

    @property
    def steps(self) -> list[str]:
        return [COLUMN_SCALES] * (self.column_scale is not None) + [ROTATION] * (self.rotation > 1)

    def into(self, matrix: Tensor) -> Tensor:
        if self.column_scale is not None:
            matrix = matrix / self.column_scale.to(matrix)
        return ops.change_basis(matrix, None, self.rotation, False)

    def out_of(self, rounded: Tensor) -> Tensor:
        return ops.change_basis(rounded, self.column_scale, self.rotation, True)

    def inputs(self, x: Tensor) -> Tensor:
        """What the rounded matrix multiplies."""
        return ops.change_basis(x, self.column_scale, self.rotation, False)


def check_column_scale(scale: Tensor, columns: int) -> None:
    if (scale.dtype, scale.shape) != (COLUMN_DTYPE, (columns,)):
        raise ValueError(
            f"column_scale must be {columns} values of {COLUMN_DTYPE}, got {scale.dtype} "
            f"{tuple(scale.shape)}"
        )
    if not ((scale >= LEAST_COLUMN_SCALE) & (scale <= 1)).all():
        raise ValueError(f"column_scale must lie between {LEAST_COLUMN_SCALE} and 1")


def column_scale(matrix: Tensor, energy: Tensor | None) -> Tensor:
    """Evens out the columns' sizes, and gives finer steps to those with inputs of more `energy`.

    A size is a mean magnitude. A mean square would follow single outliers, which matter most, and
    coarsen their steps.
    """
    sizes = (matrix.abs() / matrix.abs().amax(1, keepdim=True)).float()
    scale = _relative((sizes / sizes.norm(dim=1, keepdim=True)).nan_to_num(0, 0, 0).mean(0))
    if energy is not None:
        scale = scale ** (1 - _INPUT_SHARE) / _relative(energy.sqrt()).to(scale) ** _INPUT_SHARE
    return (scale / scale.max()).clamp(min=LEAST_COLUMN_SCALE).to(COLUMN_DTYPE)


def _relative(sizes: Tensor) -> Tensor:
    """To their median. Dead and huge columns must not take the others' range."""
    return (sizes / sizes.median()).nan_to_num(1).clamp(1 / 16, 16)
