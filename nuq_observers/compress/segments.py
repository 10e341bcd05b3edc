"""Runs of parameters whose gradients are compressed together.

DDP rebuilds its buckets after the first step, and again after a resume. Segments are drawn up once,
from the parameters' order, so residuals stay with their parameters and a resumed run is the same.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nuq_observers.formats import compute_dtype

# The first segments are small, so that sending starts early. Later ones spare calls.
_FIRST_SIZE, _MOST_DOUBLINGS = 2**18, 5
_SHORTEST_ROW = 32  # Each row may cost a bit.


class Segment:
    def __init__(self, number: int, like: Tensor) -> None:
        self.number, self.dtype, self.device = number, like.dtype, like.device
        self.sizes: list[int] = []
        self.shapes: list[tuple[int, int]] = []
        self.is_open = True
        # This step's views into DDP's buckets, by the parameter's place in the segment.
        self.gradients: dict[int, Tensor] = {}

    @property
    def is_complete(self) -> bool:
        return not self.is_open and len(self.gradients) == len(self.sizes)

    def gather(self) -> Tensor:
        """The gradients as a new vector in the compute dtype."""
        vector = torch.empty(sum(self.sizes), dtype=compute_dtype(self.dtype), device=self.device)
        for place, part in enumerate(vector.split(self.sizes)):
            part.copy_(self.gradients[place]) if place in self.gradients else part.zero_()
        return vector

    def idle(
        self, vector: Tensor, anywhere: Callable[[Tensor], Tensor], by_lines: bool
    ) -> Tensor | None:
        """Marks the parameters, or their rows and columns, that are zero on every rank."""
        shapes = self.shapes if by_lines else [(min(size, 1), size or 1) for size in self.sizes]
        matrices = [p.view(own) for p, own in zip(vector.split(self.sizes), shapes, strict=True)]
        # A line's first value nearly always tells.
        if torch.cat([line[:, 0] for m in matrices for line in _lines(m)]).all():
            used, is_full = [], vector.new_ones(len(matrices), dtype=torch.bool)
        else:
            used = [torch.cat([_nonzero(line) for line in _lines(m)]) for m in matrices]
            is_full = torch.stack([flags.all() for flags in used])
        if not (doubtful := (~anywhere(is_full)).nonzero()[:, 0].tolist()):
            return None
        own = [used[place] for place in doubtful]
        merged = (~anywhere(torch.cat(own))).split([len(flags) for flags in own])
        parts = (idle := torch.zeros_like(vector, dtype=torch.bool)).split(self.sizes)
        for place, flags in zip(doubtful, merged, strict=True):
            rows, marks = shapes[place][0], parts[place].view(shapes[place])
            marks.copy_(flags[:rows, None] | flags[rows:] if rows > 1 else flags[:, None])
        return idle

    def scatter(self, vector: Tensor) -> None:
        parts = vector.split(self.sizes)
        for place, gradient in self.gradients.items():
            gradient.copy_(parts[place])
        self.gradients = {}


class Segments:
    def __init__(self) -> None:
        self.all: list[Segment] = []
        # By id. The parameter is held so that its id is not used again.
        self._places: dict[int, tuple[Tensor, Segment, int]] = {}

    def add(self, parameters: list[Tensor], gradients: list[Tensor]) -> set[Segment]:
        """Hands over a bucket, and returns the segments that it belongs to."""
        touched = set()
        # DDP's first buckets come from the end of the model, each in the model's order.
        for parameter, gradient in zip(parameters[::-1], gradients[::-1], strict=True):
            if id(parameter) not in self._places:
                self._places[id(parameter)] = parameter, *self._place(parameter, gradient)
            _, segment, place = self._places[id(parameter)]
            segment.gradients[place] = gradient.view(-1)
            touched.add(segment)
        return touched

    def ready(self, last: bool) -> Iterator[Segment]:
        """The segments that can go now. After the last bucket, none waits for more."""
        for segment in self.all:
            segment.is_open &= not last
            if segment.gradients and (last or segment.is_complete):
                yield segment

    def _place(self, parameter: Tensor, gradient: Tensor) -> tuple[Segment, int]:
        segment = next((s for s in self.all if s.is_open and s.dtype is gradient.dtype), None)
        if segment is None:
            self.all.append(segment := Segment(len(self.all), gradient))
        segment.sizes.append(gradient.numel())
        segment.shapes.append(_matrix_shape(parameter))
        segment.is_open = sum(segment.sizes) < _FIRST_SIZE << min(segment.number, _MOST_DOUBLINGS)
        return segment, len(segment.sizes) - 1


def _matrix_shape(parameter: Tensor) -> tuple[int, int]:
    """Of its gradient, which DDP lays out in memory as the parameter is."""
    order = sorted(range(parameter.dim()), key=parameter.stride, reverse=True)
    sides, width = [parameter.shape[dim] for dim in order if parameter.shape[dim] > 1], 1
    while len(sides) > 1 and width < _SHORTEST_ROW:
        width *= sides.pop()
    return parameter.numel() // width, width


def _lines(matrix: Tensor) -> tuple[Tensor, ...]:
    """Its rows, and its columns if it has several rows."""
    return (matrix, matrix.T) if len(matrix) > 1 else (matrix,)


def _nonzero(lines: Tensor) -> Tensor:
    flags = lines[:, 0] != 0
    return flags if flags.all() else (lines.amin(1) != 0) | (lines.amax(1) != 0)
