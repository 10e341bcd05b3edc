"""A packed weight in the layout of an operator of ONNX Runtime: MatMulNBits or MatMulBnb4."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers import levels as tables
from nuq_observers import ops
from nuq_observers.nn.basis import Basis
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.packed import PackedTensor

_LEAST_BLOCK, _MOST_BLOCK = 16, 128
_INT8_ACCURACY = 4  # The `accuracy_level` at which MatMulNBits rounds its input.
DIGIT = 128  # A wide table is multiplied as two digits, from -64 to 64.


class NoOperator(Exception):
    """Says why ONNX Runtime cannot multiply by a weight."""


class Product(nn.Module):
    """``x @ matrix.T + bias`` as one operator. It computes only in an exported graph.

    The operator works in float32, which holds every stored scale exactly. It sees the table
    divided by `factor`, which multiplies its output, so that the scales are written as they are.
    """

    codes: Tensor
    scale: Tensor
    column_scale: Tensor | None
    rotation: Tensor | None

    def __init__(self, weight: PackedWeight, block: int, factor: float) -> None:
        super().__init__()
        matrix, (width, column_scale) = weight.matrix, weight.basis
        self.rows, self.columns = matrix.shape
        self.block, self.factor, self.padding = block, factor, -self.columns % block
        self.attributes = {"K": self.columns + self.padding, "N": self.rows, "block_size": block}
        device = matrix.data.device
        self.register_buffer("column_scale", None if column_scale is None else column_scale.float())
        self.register_buffer("rotation", _rotation_matrix(width, device) if width > 1 else None)

    def forward(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[-1] != self.columns:  # The exporter checks no shape for a foreign operator.
            raise ValueError(f"cannot multiply {x.shape[-1]} features by {self.columns} columns")
        values = x.float()
        if self.column_scale is not None:
            values = values * self.column_scale
        if self.rotation is not None:
            values = (values.unflatten(-1, (-1, len(self.rotation))) @ self.rotation).flatten(-2)
        out = self._multiply(F.pad(values, (0, self.padding)) if self.padding else values)
        out = out if self.factor == 1 else out * self.factor
        return (out if bias is None else out + bias.float()).to(x.dtype)

    def _multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _node(self, name: str, x: Tensor, *more: Tensor) -> Tensor:
        return torch.onnx.ops.symbolic(
            f"com.microsoft::{name}",
            (x, self.codes, self.scale, *more),
            dict(self.attributes),
            dtype=torch.float32,
            shape=(*x.shape[:-1], self.rows),
            version=1,
        )


class Lattice(NamedTuple):
    """A table as ``(places - zero) * step``, with places that are integers of `bits` bits."""

    bits: int
    places: Tensor
    zero: float
    step: float


class NBitsProduct(Product):
    zero_points: Tensor | None

    def __init__(self, weight: PackedWeight, block: int, lattice: Lattice, int8: bool) -> None:
        super().__init__(weight, block, lattice.step)
        bits, matrix = lattice.bits, weight.matrix
        scale = _block_scales(matrix, block)
        places = lattice.places.to(scale.device, torch.uint8)[matrix.codes().int()]
        codes = ops.pack(F.pad(places, (0, self.padding)), bits)
        zero_point = min(max(round(lattice.zero), 0), 2**bits - 1)
        self.offset = zero_point - lattice.zero
        self.attributes |= {"bits": bits, "accuracy_level": _INT8_ACCURACY if int8 else 0}
        self.register_buffer("codes", codes.reshape(*scale.shape, -1))
        self.register_buffer("scale", scale)
        self.register_buffer("zero_points", None)
        if zero_point != 2 ** (bits - 1):  # The operator's default.
            byte = sum(zero_point << shift for shift in range(0, 8, bits))
            self.zero_points = codes.new_full((self.rows, -(-scale.shape[1] * bits // 8)), byte)

    def _multiply(self, x: Tensor) -> Tensor:
        zero_points = [] if self.zero_points is None else [self.zero_points]
        out = self._node("MatMulNBits", x, *zero_points)
        if not self.offset:
            return out
        # A fractional zero point takes the operator off its fast kernels, and fails at 8 bits.
        sums = x.unflatten(-1, (-1, self.block)).sum(-1)
        return out + F.linear(sums * self.offset, self.scale)


class Nf4Product(Product):
    def __init__(self, weight: PackedWeight, block: int) -> None:
        super().__init__(weight, block, float(weight.levels[-1]))
        self.attributes |= {"quant_type": 1}
        pairs = F.pad(weight.matrix.codes(), (0, self.padding)).reshape(-1, 2)
        self.register_buffer("codes", ops.pack(pairs.flip(1), 4))  # The high half comes first.
        self.register_buffer("scale", _block_scales(weight.matrix, block).flatten())

    def _multiply(self, x: Tensor) -> Tensor:
        return self._node("MatMulBnb4", x)


def obstacles(weight: PackedWeight) -> list[str]:
    """What keeps a weight from a product of integers, and how to mend that."""
    levels, matrix, found = weight.levels.cpu(), weight.matrix, []
    if levels.dim() > 1:
        found.append("each channel has a table of its own: leave out per_channel_levels")
    elif (tables.steps_in(levels.numpy()) or math.inf) > DIGIT**2 / 2:
        found.append(
            "the weight's levels are no small integers: fit them with level_bits=7, or use APoT"
        )
    is_by_row = matrix.group_size is None and matrix.axis in (None, 0, -2)
    if not is_by_row or weight.format.minima is not None:
        found.append("the weight's scales vary within a row: use axis=0 without group_size")
    if weight.basis.steps:
        found.append("the weight has a rotation or column scales: leave out those steps")
    return found


def product_for(weight: PackedWeight, int8_activations: bool) -> Product:
    """Raises `NoOperator` if neither operator can hold the weight as it is."""
    levels = weight.levels.cpu()
    if weight.dtype is torch.float64:
        raise NoOperator("the operators have no float64")
    if weight.format.minima is not None:
        raise NoOperator("the format has minima")
    if levels.dim() > 1:
        raise NoOperator("each channel has a table of its own")
    block = _block_size(weight.matrix)
    nf4 = tables.nf4() * levels[-1]
    if levels.shape == nf4.shape and torch.allclose(levels, nf4, rtol=2.0**-22, atol=0):
        return Nf4Product(weight, block)
    # The CPU's only fast kernel for 2 bits takes int8, in blocks of 32 or more.
    widths = (2, 4, 8) if int8_activations and block >= 32 else (4, 8)
    return NBitsProduct(weight, block, lattice_of(levels, widths), int8_activations)


def lattice_of(levels: Tensor, widths: tuple[int, ...]) -> Lattice:
    """The narrowest that holds the levels. It has zero on a place, if that costs no width."""
    if tables.steps_in(levels.numpy()) is not None:
        integers = tables.integers(levels)
        unit = float(levels.abs().max()) / int(integers.abs().max())
        for bits in widths:
            for stride in (1, math.gcd(*integers.diff().tolist())):
                places, zero = (integers - integers[0]) // stride, -int(integers[0]) / stride
                if (room := 2**bits - 1 - int(places[-1])) >= 0:
                    shift = min(max(round(2 ** (bits - 1) - zero), 0), room)
                    return Lattice(bits, places + shift, zero + shift, unit * stride)
    raise NoOperator("the levels are neither NF4 nor on an even grid of at most 256 points")


def _block_size(matrix: PackedTensor) -> int:
    """How many columns share a scale in the operator. A group may span several such blocks."""
    columns, group = matrix.shape[1], matrix.group_size
    if group is None and matrix.axis not in (None, 0, -2):
        raise NoOperator("the scales run along the input channels")
    if group is None or group >= columns:
        return max(math.gcd(columns, _MOST_BLOCK), 2 * _LEAST_BLOCK)
    if group % _LEAST_BLOCK:
        raise NoOperator(f"group_size={group} is not a multiple of {_LEAST_BLOCK}")
    return math.gcd(group, _MOST_BLOCK)


def _block_scales(matrix: PackedTensor, block: int) -> Tensor:
    (rows, columns), scale = matrix.shape, matrix.scale.float()
    starts = torch.arange(0, columns, block, device=scale.device)
    if scale.numel() == 1:
        return scale.reshape(1, 1).repeat(rows, len(starts))
    return scale.reshape(rows, -1)[:, starts // (matrix.group_size or columns)].contiguous()


@functools.cache
def _rotation_matrix(width: int, device: torch.device) -> Tensor:
    """One small product, which all layers share, is faster there than the transform's stages."""
    return Basis(width).inputs(torch.eye(width, dtype=torch.float32, device=device))
