"""What a C program is made of before memory is planned: buffers, views, and calls of kernels."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers.formats import code_bits

RUN = 48  # How many sums a kernel requantizes at once.


@dataclasses.dataclass(eq=False)
class Buffer:
    """Room for `size` codes. It lies in the arena, unless it is the parameter `name`."""

    size: int
    levels: int
    name: str = ""

    @property
    def packed_bits(self) -> int:
        """A power of two, so that no code lies across bytes."""
        return 1 << (code_bits(self.levels) - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class View:
    """`layout` is a tensor without values, whose strides say where in the buffer the codes lie."""

    buffer: Buffer
    layout: Tensor

    @classmethod
    def new(cls, shape: Sequence[int], levels: int, order: Sequence[int], name: str = "") -> "View":
        """`order` lists the dimensions from the outermost in memory."""
        layout = torch.empty_permuted(tuple(shape), tuple(order), device="meta")
        return cls(Buffer(layout.numel(), levels, name), layout)

    def seen_as(self, layout: Tensor) -> "View":
        return View(self.buffer, layout)

    def has_the_places_of(self, other: "View") -> bool:
        own, others = self.layout.squeeze(), other.layout.squeeze()
        return (own.shape, own.stride(), own.storage_offset(), self.buffer.size) == (
            (others.shape, others.stride(), others.storage_offset(), other.buffer.size)
        )


# A struct is a tuple of members: integers, None, structs, views of three dimensions, and these.


class Array(NamedTuple):
    """A pointer to constants: a tensor of integers, or a list of structs."""

    c_type: str
    items: Any


class InBits(NamedTuple):
    """A number of codes in a buffer, whose width is yet to be chosen."""

    buffer: Buffer
    codes: int = 1


TILE = object()  # Stands for the size of the tile that the scratch memory has room for.


class Scratch(NamedTuple):
    """What a kernel needs for a tile, which may have any size of `tiles`."""

    fixed: int
    each: int
    tiles: range

    def values(self, tile: int) -> int:
        return self.fixed + tile * self.each


@dataclasses.dataclass(eq=False)
class Step:
    """One call of the function ``nuq_{kernel}``, with a `struct` of the type `c_type`.

    Attributes:
        number: that of the tensor which it works towards.
        can_overwrite: whether the output may lie in the very places of an input.
    """

    number: int
    kernel: str
    c_type: str
    struct: tuple[Any, ...]
    inputs: Sequence[View]
    output: View
    can_overwrite: bool = False
    scratch: Scratch | None = None
