"""A set of positions in a vector. A dense one is never spelled out as integers."""

from typing import NamedTuple

from torch import Tensor

from nuq_observers._kernels.loader import kernels_for


class Marks(NamedTuple):
    """`length` of `size` positions, as one packed bit for each of those."""

    bitmap: Tensor
    length: int
    size: int

    @classmethod
    def counted(cls, bitmap: Tensor, size: int) -> "Marks":
        return cls(bitmap, kernels_for(bitmap.device).count_marked(bitmap, size), size)

    @classmethod
    def above(cls, values: Tensor, threshold: float) -> tuple["Marks", float]:
        """Where magnitudes exceed `threshold`. Also the others' sum, over the number of values."""
        bitmap, length, rest = kernels_for(values.device).mark_above(values, threshold)
        return cls(bitmap, length, len(values)), rest

    def positions(self) -> Tensor:
        return kernels_for(self.bitmap.device).take_marked(None, *self)

    def take(self, values: Tensor) -> Tensor:
        return kernels_for(self.bitmap.device).take_marked(values, *self)

    def put(self, values: Tensor, out: Tensor) -> Tensor:
        kernels_for(self.bitmap.device).put_marked(values.to(out.dtype), *self, out)
        return out

    def others(self) -> "Marks":
        bitmap = self.bitmap.bitwise_not()
        bitmap[-1:] &= 255 >> -self.size % 8
        return Marks(bitmap, self.size - self.length, self.size)


class Positions(NamedTuple):
    """The same interface, for a few increasing positions."""

    indices: Tensor

    @property
    def length(self) -> int:
        return len(self.indices)

    def positions(self) -> Tensor:
        return self.indices

    def put(self, values: Tensor, out: Tensor) -> Tensor:
        return out.index_copy_(0, self.indices, values.to(out.dtype))
