"""Runs of parameters whose gradients are compressed together.

DDP rebuilds its buckets after the first step, and again after a resume. Segments are drawn up once,
from the parameters' order, so residuals stay with their parameters and a resumed run is the same.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nuq_observers.formats import compute_dtype

# The first segments are small, so that sending starts early. Later ones spare calls.
_FIRST_SIZE, _MOST_DOUBLINGS = 2**18, 5


class Segment:
    def __init__(self, number: int, like: Tensor) -> None:
        self.number, self.dtype, self.device = number, like.dtype, like.device
        self.sizes: list[int] = []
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

    def nonzero(self, vector: Tensor) -> Tensor:
        """For each parameter, whether its part of `vector` has a value that is not zero."""
        # The first value nearly always tells.
        parts = vector.split(self.sizes)
        firsts = torch.cat([part[:1] if len(part) else part.new_zeros(1) for part in parts])
        flags = firsts != 0
        for place in (~flags).nonzero()[:, 0].tolist():
            flags[place] = parts[place].any()
        return flags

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
                self._places[id(parameter)] = parameter, *self._place(gradient)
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

    def _place(self, gradient: Tensor) -> tuple[Segment, int]:
        segment = next((s for s in self.all if s.is_open and s.dtype is gradient.dtype), None)
        if segment is None:
            self.all.append(segment := Segment(len(self.all), gradient))
        segment.sizes.append(gradient.numel())
        segment.is_open = sum(segment.sizes) < _FIRST_SIZE << min(segment.number, _MOST_DOUBLINGS)
        return segment, len(segment.sizes) - 1
