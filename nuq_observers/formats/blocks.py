"""Which values share a scale, and which share a table."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers._support import checks

_SLAB_SIZE = 2**20


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def code_bits(level_count: int) -> int:
    return (level_count - 1).bit_length()


def packed_size(count: int, bits: int) -> int:
    return (count * bits + 7) // 8


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """(dimension 0, the rest). A vector is one row."""
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


class Granularity(NamedTuple):
    """Which values share a scale: groups along the last dimension, else channels, else all."""

    axis: int | None = None
    group_size: int | None = None

    @classmethod
    def checked(cls, axis: Any, group_size: Any) -> "Granularity":
        return cls(
            None if axis is None else checks.integer("axis", axis),
            None if group_size is None else checks.integer("group_size", group_size, 1),
        )

    @property
    def is_whole(self) -> bool:
        return self.axis is None and self.group_size is None

    @property
    def has_groups(self) -> bool:
        return self.group_size is not None

    def of(self, shape: Sequence[int]) -> "Blocks":
        return Blocks(shape, self.axis, self.group_size)

    def __str__(self) -> str:
        return f"axis={self.axis}, group_size={self.group_size}"


WHOLE, ROWS = Granularity(), Granularity(axis=0)


class Blocks:
    """A shape, cut as a `Granularity` says."""

    def __init__(
        self, shape: Sequence[int], axis: int | None = None, group_size: int | None = None
    ) -> None:
        if axis is not None and not -len(shape) <= axis < len(shape):
            raise ValueError(f"axis {axis} is out of range for the shape {tuple(shape)}")
        if group_size is not None and group_size < 1:
            raise ValueError(f"group_size must be at least 1, got {group_size}")
        self.shape = tuple(shape)
        self.axis = None if axis is None else axis % len(shape)
        self.group_size, self.has_groups = group_size, group_size is not None
        self.is_whole = axis is None and group_size is None

    @property
    def granularity(self) -> Granularity:
        return Granularity(self.axis, self.group_size)

    @property
    def run(self) -> int:
        """How many consecutive values share a scale. A row's last group may be shorter."""
        return min(self.group_size, self.row) if self.group_size else self.channel_run

    @property
    def row(self) -> int:
        """The length of the stretches that are cut into groups, or that lie in one channel."""
        if self.group_size is not None:
            return self.shape[-1] if self.shape else 1
        return self.channel_run

    @property
    def channel_run(self) -> int:
        """How many consecutive values lie in one channel."""
        return math.prod(self.shape if self.axis is None else self.shape[self.axis + 1 :])

    @property
    def scale_shape(self) -> tuple[int, ...]:
        if self.group_size is not None:
            return (*self.shape[:-1], -(-self.row // self.group_size))
        return () if self.axis is None else (self.shape[self.axis],)

    def check(self, levels: tuple[int, ...], scale: tuple[int, ...] = ()) -> None:
        """Checks that levels and a scale of these shapes suit the blocks."""
        if len(levels) == 2 and (self.axis is None or levels[0] != self.shape[self.axis]):
            raise ValueError(
                f"levels of the shape {tuple(levels)} need an axis of length {levels[0]}, "
                f"got axis={self.axis} of the shape {self.shape}"
            )
        if len(levels) == 2 and self.group_size is not None and self.axis == len(self.shape) - 1:
            raise ValueError("groups run along the last dimension, so tables need another axis")
        if math.prod(scale) != 1 and scale != self.scale_shape:
            other = "" if self.is_whole else f" or the shape {self.scale_shape}"
            raise ValueError(
                f"with axis={self.axis} and group_size={self.group_size}, a tensor of the shape "
                f"{self.shape} needs a scale with one element{other}, got {tuple(scale)}"
            )

    def spread(self, scale: Tensor) -> Tensor:
        """`scale`, shaped to broadcast against the values."""
        if scale.numel() == 1:
            return scale.reshape(())
        if self.group_size is None:
            return self.along_axis(scale)
        return scale.repeat_interleave(self.run, -1)[..., : self.row]

    def along_axis(self, per_channel: Tensor, dims: int | None = None) -> Tensor:
        """One number per channel, shaped to broadcast against `dims` dimensions."""
        if per_channel.dim() == 0 or self.axis is None:
            return per_channel
        dims = len(self.shape) if dims is None else dims
        return per_channel.reshape(-1, *[1] * (dims - self.axis - 1))

    def of_rows(self, levels: Tensor, scale: Tensor, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """The levels and the scale of some rows of a matrix."""
        if scale.numel() > 1 and (self.axis == 0 or self.group_size is not None):
            scale = scale[rows]
        return levels[rows] if levels.dim() == 2 and self.axis == 0 else levels, scale

    def slabs(self, size: int = _SLAB_SIZE) -> list[tuple[Any, "Blocks"]]:
        """Indices that cut a large matrix into runs of rows with scales of their own."""
        by_rows = self.axis == 0 or (self.axis is None and self.group_size is not None)
        if len(self.shape) != 2 or not by_rows or math.prod(self.shape) <= size:
            return [(..., self)]
        count, columns = self.shape
        step = max(size // columns, 1)
        ends = [*range(0, count, step), count]
        return [
            (slice(first, end), self.granularity.of((end - first, columns)))
            for first, end in itertools.pairwise(ends)
        ]

    def gather(self, x: Tensor, fill: float) -> Tensor:
        """`x` in the shape ``(*scale_shape, block length)``, with short groups padded."""
        if self.group_size is None:
            moved = x if self.axis is None else x.movedim(self.axis, 0)
            return moved.reshape(*self.scale_shape, math.prod(moved.shape[self.axis is not None :]))
        length = max(self.run, 1)
        x = torch.atleast_1d(x)
        if self.row % length:
            x = torch.nn.functional.pad(x, (0, -self.row % length), value=fill)
        return x.reshape(*self.scale_shape, length)
