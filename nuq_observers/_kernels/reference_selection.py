"""The reference for sets of positions, which are bitmaps of one packed bit for each position."""

import torch
from torch import Tensor

from nuq_observers._kernels.reference import Reference
from nuq_observers._support.devices import widest_dtype


class Selections(Reference):
    def mark_above(self, x: Tensor, threshold: float) -> tuple[Tensor, int, float]:
        """Where a finite vector has ``|x| > threshold``.

        With it come the number of those, and the sum of the other magnitudes over ``len(x)``.
        """
        marks = (sizes := x.abs()) > threshold
        rest = sizes.masked_fill_(marks, 0).to(widest_dtype(x.device)).div_(len(x)).sum()
        return self.pack(marks.view(torch.uint8), 1), int(marks.sum()), float(rest)

    def count_marked(self, bitmap: Tensor, size: int) -> int:
        return int(self.unpack(bitmap, 1, size).sum())

    def take_marked(self, x: Tensor | None, bitmap: Tensor, count: int, size: int) -> Tensor:
        """The `count` values of `x` that are marked, or with None their positions."""
        marks = self.unpack(bitmap, 1, size).view(torch.bool)
        return marks.nonzero()[:, 0] if x is None else x[marks]

    def put_marked(self, x: Tensor, bitmap: Tensor, count: int, size: int, out: Tensor) -> None:
        out.masked_scatter_(self.unpack(bitmap, 1, size).view(torch.bool), x)
