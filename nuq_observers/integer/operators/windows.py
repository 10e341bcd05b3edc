"""The geometry of convolutions and of max pooling."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from nuq_observers._support import checks
from nuq_observers.integer.operators.base import MAX_ELEMENTS, Shape, require


class Window(NamedTuple):
    """How a kernel moves along one dimension.

    Attributes:
        padding: what comes before the input.
        spacing: the distance between the input's values, with zeros between them. With this, a
            transposed convolution is a convolution.
    """

    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    spacing: int = 1

    def span(self, outputs: int) -> int:
        """How much of the padded input so many neighbouring outputs read."""
        return (outputs - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def spaced(self, length: int) -> int:
        return (length - 1) * self.spacing + 1

    def padding_after(self, length: int, outputs: int) -> int:
        return max(self.span(outputs) - self.padding - self.spaced(length), 0)


def as_planes(shape: Shape, dims: int) -> tuple[int, int, int]:
    """(channels, height, width), where the last `dims` dimensions are those of space."""
    *_, height, width = (1, 1, *shape[len(shape) - dims :])
    return math.prod(shape[: len(shape) - dims]), height, width


def as_pair(windows: Sequence[Window]) -> tuple[Window, Window]:
    *_, down, across = Window(), Window(), *windows
    return down, across


def patches(x: Tensor, windows: Sequence[Window], shape: Shape) -> Tensor:
    """A view of (batch, channels, output height and width, kernel height and width)."""
    x = x.reshape(len(x), *as_planes(tuple(x.shape[1:]), len(windows)))
    _, *outputs = as_planes(shape, len(windows))
    for dim, window, count in zip((2, 3), as_pair(windows), outputs, strict=True):
        length, later = x.shape[dim], (0, 0) * (x.dim() - 1 - dim)
        if window.spacing > 1:
            x = F.pad(x.unsqueeze(dim + 1), (*later, 0, window.spacing - 1)).flatten(dim, dim + 1)
        x = F.pad(x, (*later, window.padding, window.padding_after(length, count)))
        x = x.unfold(dim, window.span(1), window.stride).narrow(dim, 0, count)
        x = x[..., :: window.dilation]
    return x


def check_windows(windows: Sequence[Window], given: Shape, shape: Shape) -> None:
    require(1 <= len(windows) <= min(2, len(shape)) and len(given) == len(shape), "ranks differ")
    for window, length, count in zip(windows[::-1], given[::-1], shape[::-1], strict=False):
        for name, value in window._asdict().items():
            checks.integer(name, value, int(name != "padding"), 2**14)
        require(window.padding_after(length, count) <= 2**14, "its output is too large")
        require(window.spaced(length) <= MAX_ELEMENTS, "its spaced input is too long")
