"""A convolution or a Linear as a product of integers, between DequantizeLinear nodes.

ONNX Runtime's integer Conv must round its output to 8 bits, which most models do not. Its integer
Gemm gives floats. So there a convolution gathers the windows of its input's codes for a Gemm.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nuq_observers import levels as tables
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.targets.onnx.products import DIGIT
from nuq_observers.targets.onnx.rounding import Rounding
from nuq_observers.targets.onnx.weights import Weights
from nuq_observers.targets.onnx.writer import FLOAT, INT8, Writer, only_user, per_channel

_PAIR_LIMIT = 2**15 - 1  # Without VNNI, x86 adds two products in 16 bits, and saturates.
_BIAS_UNIT = 1 / 16  # The coarsest of an integer bias, in steps of the output.
_DEAD = 2.0**-10


class Tail(NamedTuple):
    """What follows a product: `end` is ``max(product * gain + offset, floor)`` in each channel."""

    end: Any
    gain: Tensor
    offset: Tensor
    floor: Tensor | None = None

    def extended(self, axis: int) -> "Tail":
        """Takes in a bias, a BatchNorm, a ReLU and the next layer's equalization."""
        if (node := only_user(self.end)) is None or self.end.shape is None:
            return self
        op, rank, place = node.op_type, len(self.end.shape), node.inputs.index(self.end)
        if op == "Relu" and self.floor is None:
            return self._replace(end=node.outputs[0], floor=torch.zeros_like(self.gain)).extended(
                axis
            )
        if (affine := _affine(node, place, rank, axis)) is None:
            return self
        gain, offset = affine
        if len(gain) not in (1, len(self.gain)) or not (self.floor is None or (gain > 0).all()):
            return self
        floor = None if self.floor is None else self.floor * gain + offset
        tail = Tail(node.outputs[0], self.gain * gain, self.offset * gain + offset, floor)
        return tail.extended(axis)


def _affine(node: Any, place: int, rank: int, axis: int) -> tuple[Tensor, Tensor] | None:
    """The gain and the offset that `node` gives each channel of its input at `place`."""
    op = node.op_type
    if op == "BatchNormalization" and place == 0 and len(node.outputs) == 1 and axis % rank == 1:
        parts: Any = [per_channel(x, 1, 0) for x in node.inputs[1:]]
        if all(part is not None for part in parts) and not node.attributes.get_int("training_mode"):
            weight, bias, mean, variance = (part.double() for part in parts)
            gain = weight / (variance + node.attributes.get_float("epsilon", 1e-5)).sqrt()
            return gain, bias - mean * gain
    elif op in ("Add", "Mul") or (op in ("Sub", "Div") and place == 0):
        other = per_channel(node.inputs[1 - place], rank, axis)
        if other is not None and other.isfinite().all() and (op != "Div" or other.all()):
            c, one = other.double(), torch.ones(len(other))
            return {"Add": (one, c), "Sub": (one, -c), "Mul": (c, 0 * c), "Div": (1 / c, 0 * c)}[op]
    return None


class IntegerProduct:
    """A weight of integers, times an input of ``rounding's values + shift``.

    Attributes:
        digits: int8 tables whose products cannot saturate, each with its factor.
    """

    def __init__(
        self, weights: Weights, weight: PackedWeight, rounding: Rounding, shift: Tensor
    ) -> None:
        assert rounding.grid is not None
        self.write, self.weights, self.weight = weights.write, weights, weight
        self.rounding, (_, places, zero, step) = rounding, rounding.grid
        self.shift = shift.double() + (int(rounding.zero_point) - zero) * step
        self.table = tables.integers(weight.levels)
        # The finer the unit, the nearer an integer bias is to the float one.
        limit = min(_PAIR_LIMIT // (2 * int(places[-1])), 127)
        self.table *= max(limit // int(self.table.abs().max()), 1)
        unit = float(weight.levels.abs().max()) / int(self.table.abs().max())
        self.scale, self.step = weight.matrix.scale.cpu().double().flatten() * unit, step
        self.digits = [(self.table, 1)]
        if self.table.abs().max() > limit:
            high = (self.table + DIGIT // 2) // DIGIT
            self.digits = [(self.table - high * DIGIT, 1), (high, DIGIT)]

    def fits_conv(self, node: Any, tail: Tail, output: Rounding | None) -> bool:
        """Whether an integer Conv can stand for `node`, its tail, and the rounding after that."""
        if output is None or output.grid is None or not output.is_uint8 or self.digits[1:]:
            return False
        if tail.floor is not None and (tail.floor > -output.grid.zero * output.grid.step).any():
            return False
        own = node.attributes
        if self.shift.any() and (any(own.get_ints("pads", [])) or own.get_int("group", 1) > 1):
            return False
        _, unit, bias = self._integer_bias(tail, output.grid.step)
        return bool((bias.abs() < 2**30).all() and unit.abs().max() < output.grid.step * _BIAS_UNIT)

    def conv(self, node: Any, codes: Any, tail: Tail, output: Any) -> Any:
        """The usual pattern of a quantized Conv, up to its QuantizeLinear."""
        write, (is_live, unit, bias) = self.write, self._integer_bias(tail, output.grid.step)
        matrix, scale = self._integers(self.table, is_live), (unit / self.step).float()
        matrix = self._scaled(write("Reshape", matrix, list(self.weight.view.shape)), scale)
        bias = write("DequantizeLinear", bias.int(), scale * self.step, axis=0)
        return write.again(node, self.rounding.dequantized(write, codes), matrix, bias)

    def _integer_bias(self, tail: Tail, step: float) -> tuple[Tensor, Tensor, Tensor]:
        """Which channels are live, the unit of their sums, and the bias in that unit.

        A dead channel's weights are too small to show in the output, and its bias would overflow.
        """
        offset, unit = tail.offset, self.scale * tail.gain * self.step
        if self.shift.any():
            offset = offset + self._shifted(math.prod(self.weight.view.shape[2:]), tail).sum(0)
        greatest = unit.abs() * self.weight.view.matrix_shape[1] * _PAIR_LIMIT / 2
        is_live = greatest > step * _DEAD
        unit = unit.where(is_live, step * _DEAD)
        return is_live, unit, (offset / unit).round()

    def linear(self, codes: Any, tail: Tail) -> Any:
        offset = tail.offset + self._shifted(1, tail)[0]
        out = self._multiply(codes, 1, tail)
        out = self.write("Add", out, offset.float()) if offset.any() else out
        return self._floored(out, tail, [None])

    def windowed(self, node: Any, codes: Any, tail: Tail) -> Any:
        """`codes` and the result have their channels last."""
        write, (_, channels, *kernel) = self.write, self.weight.view.shape
        taps, shifted = math.prod(kernel), self._shifted(math.prod(kernel), tail)
        pads, strides = (node.attributes.get_ints(key, []) for key in ("pads", "strides"))
        if any(pads) or math.prod(strides) * taps > 1:
            pixels = _windows(write, node, kernel)
            codes = write("Reshape", codes, [0, -1, channels])
            codes = write("Pad", codes, [0, 1, 0, 0, 0, 0], self.rounding.zero_point)
            codes = write("Gather", codes, pixels, axis=1)
            codes = write("Reshape", codes, [0] * (1 + len(kernel)) + [taps * channels])
        out = self._multiply(codes, taps, tail)
        if any(pads) and shifted.any():  # The padding has no shift, so the borders differ.
            inside = write("Cast", write("Greater", pixels, 0), to=FLOAT)
            offset = write("Add", write("MatMul", inside, shifted.float()), tail.offset.float())
        else:
            offset = write.along_rows((tail.offset + shifted.sum(0)).float(), tail.end.shape)
        return self._floored(write("Add", out, offset), tail, tail.end.shape)

    def _shifted(self, taps: int, tail: Tail) -> Tensor:
        """What the shift adds to each output channel, through each place of the kernel."""
        integers = self.table[self.weight.matrix.codes().cpu().int()].double()
        sums = (integers.unflatten(1, (-1, taps)) * self.shift[:, None]).sum(1)
        return sums.T * self.scale * tail.gain

    def _multiply(self, codes: Any, taps: int, tail: Tail) -> Any:
        # ONNX Runtime would merge a MatMul with the bias, and then miss its integer kernel.
        write, (rows, columns) = self.write, self.weight.view.matrix_shape
        flat = write("Reshape", codes, [-1, columns])
        outs = []
        for table, factor in self.digits:
            matrix = self._integers(table)
            if taps > 1:
                matrix = write(
                    "Transpose", write("Reshape", matrix, [rows, -1, taps]), perm=[0, 2, 1]
                )
                matrix = write("Reshape", matrix, [rows, columns])
            matrix = self._scaled(matrix, (self.scale * tail.gain * factor).float())
            outs.append(write("Gemm", self.rounding.dequantized(write, flat), matrix, transB=1))
        shape = write("Concat", write("Shape", codes, end=-1), [rows], axis=0)
        return write("Reshape", write("Add", *outs) if outs[1:] else outs[0], shape)

    def _integers(self, table: Tensor, is_live: Tensor | None = None) -> Any:
        matrix = self.write("Gather", table.int(), self.weights.codes(self.weight))
        if is_live is not None and not is_live.all():
            matrix = self.write("Mul", matrix, is_live.int()[:, None])
        return self.write("Cast", matrix, to=INT8)

    def _scaled(self, integers: Any, scale: Tensor) -> Any:
        zeros = self.write("Expand", np.int8(0), [len(scale)])
        return self.write("DequantizeLinear", integers, scale, zeros, axis=0)

    def _floored(self, out: Any, tail: Tail, shape: Any) -> Any:
        if tail.floor is None:
            return out
        if not tail.floor.any():
            return self.write("Relu", out)
        return self.write("Max", out, self.write.along_rows(tail.floor.float(), shape))


def _windows(write: Writer, node: Any, kernel: list[int]) -> Any:
    """For each output and each place of the kernel, the input's pixel from 1, or 0 for padding.

    With fixed sizes, a runtime works this out when it loads the file.
    """
    x, dims = node.inputs[0], len(kernel)
    strides, dilations = (node.attributes.get_ints(k, [1] * dims) for k in ("strides", "dilations"))
    is_fixed = all(isinstance(size, int) for size in x.shape[2:])
    sizes = write.constant(list(x.shape[2:])) if is_fixed else write("Shape", x, start=2)
    count = write("ReduceProd", sizes, keepdims=0)
    pixels = write("Reshape", write("Range", 1, write("Add", count, 1), 1), sizes)
    pixels = write("Pad", pixels, node.attributes.get_ints("pads", [0] * 2 * dims))
    padded = write("Shape", pixels)
    for dim in range(dims):
        offsets = torch.arange(kernel[dim]) * dilations[dim]
        end = write("Sub", write("Gather", padded, dim), int(offsets[-1]))
        starts = write("Unsqueeze", write("Range", 0, end, strides[dim]), [1])
        pixels = write("Gather", pixels, write("Add", starts, offsets), axis=2 * dim)
    pixels = write("Transpose", pixels, perm=[*range(0, 2 * dims, 2), *range(1, 2 * dims, 2)])
    return write("Reshape", pixels, [0] * dims + [-1])
