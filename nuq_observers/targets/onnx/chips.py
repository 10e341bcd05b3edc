"""An integer model as the usual QDQ graph, which runtimes compute on 8-bit codes throughout.

Between DequantizeLinear and QuantizeLinear, values are in the units of the operator's integers.
A runtime requantizes in floating point, so a sum near the middle of two levels may go either way.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import ir
from torch import Tensor

from nuq_observers.integer import operators
from nuq_observers.integer.operators import Graph, Shape
from nuq_observers.integer.operators.accumulators import SOFTMAX_ONE, span_matrix
from nuq_observers.integer.operators.base import along, walk
from nuq_observers.integer.operators.windows import as_pair, as_planes
from nuq_observers.integer.tables import Table
from nuq_observers.targets.onnx.weights import NIBBLE_OPSET
from nuq_observers.targets.onnx.writer import FLOAT, INT8, INT32, Writer

_IR_VERSION = 10
_SIGNED_LIMIT = 64  # Without VNNI, x86 saturates on wider signed weights, but not on unsigned ones.
_UNEVEN = (
    "a tensor's levels are not evenly spaced. Leave the activation observer out. If the model has "
    "functions such as hardswish, export the result of quantize_model instead"
)
_TOO_WIDE = "the weight's levels are integers beyond 127: use APoT of up to 5 bits, or level_bits=7"


def lowered(
    graph: Graph, input_names: Sequence[str], output_names: Sequence[str]
) -> tuple[Any, dict[str, list[str]]]:
    """The ONNX model, and the names of the products that will run in float, by their reasons."""
    pairs = zip(input_names, graph.tensors, strict=False)
    inputs = [ir.val(name, FLOAT, ["batch", *codes.shape]) for name, codes in pairs]
    anchor = ir.node("Identity", inputs[:1])
    body = ir.Graph(inputs, [], nodes=[anchor], opset_imports={"": NIBBLE_OPSET}, name="model")
    model = ir.Model(body, ir_version=_IR_VERSION, producer_name="nuq_observers")
    lowering = _Lowering(Writer(model), graph)
    lowering.write.anchor, numbers = anchor, [number for number, _ in graph.outputs]
    codes = walk(
        graph.operators, list(map(lowering.encoded, inputs, graph.inputs)), numbers, lowering
    )
    for name, own, (number, table) in zip(output_names, codes, graph.outputs, strict=True):
        body.outputs.append(out := lowering.values(own, table.integers, table.step))
        out.name, out.dtype = name, FLOAT
        out.shape = ir.Shape(["batch", *graph.tensors[number].shape])
    body.remove(anchor, safe=True)
    return model, lowering.in_float


class _Lowering:
    """Calling it writes an operator, from uint8 codes to uint8 codes."""

    def __init__(self, write: Writer, graph: Graph) -> None:
        self.write, self.shapes = write, [codes.shape for codes in graph.tensors]
        self.in_float: dict[str, list[str]] = {}

    def __call__(self, op: Any, inputs: list[Any]) -> Any:
        write, x, given = self.write, inputs[0], self.shapes[op.inputs[0]]
        if isinstance(op, operators.Reshape):
            return self.reshaped(x, given, op.shape)
        if isinstance(op, operators.Permute):
            return write("Transpose", x, perm=[0, *(dim + 1 for dim in op.order)])
        if isinstance(op, operators.Select):
            return self.selected(x, given, op.indices, np.uint8(op.fill))
        if isinstance(op, operators.MaxPool):
            return self.max_pool(op, x, given)
        if isinstance(op, operators.Lookup):
            parts = [self.mapped(op, own, t) for own, t in zip(inputs, op.tables, strict=True)]
            return write("Concat", *parts, axis=op.axis + 1) if parts[1:] else parts[0]
        if len(op.requantizer.thresholds) > 1:
            raise ValueError(
                f"{op.name!r} has thresholds for each channel, as release 0.2 stored them: convert "
                "the prepared model again"
            )
        if isinstance(op, operators.Product):
            return self.product(op, x, given)
        bias, gain = op.requantizer.bias.float(), _gain(op)
        # The tables of a sum are rounded, to about this much.
        slack = max(int(t.abs().max()) for t in op.tables) / 2**14 * isinstance(op, operators.Sum)
        pairs = zip(inputs, op.tables, strict=True)
        sums = self.sums(op, [self.values(own, table, slack=slack) for own, table in pairs], given)
        sums = write("Add", sums, along(bias, op.axis, op.shape)) if bias.any() else sums
        if len(gain) > 1 or gain <= 0:
            sums, gain = write("Mul", sums, along(gain, op.axis, op.shape)), gain.new_ones(1)
        return self.limited(op, self.codes(sums, float(gain), op.requantizer.thresholds[0]))

    def encoded(self, x: Any, table: Table) -> Any:
        codes = self.codes(x, 2 / table.step, table.integers[1:] + table.integers[:-1])
        return self.write.clip_bytes(codes, 0, len(table.integers) - 1)

    def values(self, codes: Any, table: Tensor, step: float = 1.0, slack: float = 0) -> Any:
        if (line := _as_line(table, slack)) is None:
            return self.write.look_up(table.float() * step, self.write("Cast", codes, to=INT32))
        return self.write("DequantizeLinear", codes, line[0] * step, np.uint8(line[1]))

    def codes(self, x: Any, gain: float, thresholds: Tensor) -> Any:
        """How many thresholds ``x * gain`` reaches. Even ones may seem to go on, up to 255."""
        write, first = self.write, int(thresholds[0])
        if (gap := _gap(thresholds)) is None:
            cells = torch.arange(first - 1, int(thresholds[-1]) + 1, device="cpu")
            cell = write("Sub", write("Floor", write("Mul", x, gain)), first - 1.0)
            cell = write("Cast", write("Clip", cell, 0.0, len(cells) - 1.0), to=INT32)
            return write.look_up(torch.searchsorted(thresholds, cells, right=True).byte(), cell)
        zero = 0.5 - first / gap
        if rest := zero - min(max(round(zero), 0), 255):
            x = write("Add", x, rest * gap / gain)
        return write("QuantizeLinear", x, gap / gain, np.uint8(zero - rest))

    def limited(self, op: operators.Accumulator, codes: Any) -> Any:
        """Older releases of ONNX Runtime have no Min or Max for bytes."""
        if len((limits := op.requantizer.limits).unique(dim=0)) == 1:
            return self.write.clip_bytes(codes, *limits[0].tolist())
        low, high = (along(end.int(), op.axis, op.shape) for end in limits.T)
        codes = self.write("Max", self.write("Cast", codes, to=INT32), low)
        return self.write("Cast", self.write("Min", codes, high), to=ir.DataType.UINT8)

    def reshaped(self, x: Any, given: Shape, shape: Shape) -> Any:
        return x if given == shape else self.write("Reshape", x, [0, *shape])

    def selected(self, x: Any, given: Shape, indices: Sequence[Tensor], fill: Any) -> Any:
        for axis, (own, length) in enumerate(zip(indices, given, strict=True), 1):
            if own.min() < 0:  # Gather counts -1 from the end.
                rank = len(given) + 1  # ONNX Runtime's optimizer breaks a Pad that has axes.
                x = self.write("Pad", x, [int(n == rank + axis) for n in range(2 * rank)], fill)
            if own.tolist() != list(range(length)):
                x = self.write("Gather", x, own, axis=axis)
        return x

    def mapped(self, op: operators.Lookup, codes: Any, table: Tensor) -> Any:
        index = self.write("Cast", codes, to=INT32)
        if table.dim() == 2:
            firsts = torch.arange(0, table.numel(), table.shape[1], device="cpu").int()
            index = self.write("Add", index, along(firsts, op.axis, op.shape))
        return self.write.look_up(table.flatten().byte(), index)

    def sums(self, op: Any, values: list[Any], given: Shape) -> Any:
        write, x = self.write, values[0]
        if isinstance(op, operators.Multiply):
            return write("Mul", *values)
        if isinstance(op, operators.Sum):
            for index, factors in enumerate(op.factors):
                values[index] = write(
                    "Mul", values[index], along(factors.float(), op.axis, op.shape)
                )
            return write("Add" if len(values) == 2 else "Sum", *values)
        if isinstance(op, operators.Softmax):
            below = write("Sub", write("ReduceMax", x, [op.axis + 1]), x)
            index = write(
                "Cast", write("Round", write("Min", below, len(op.powers) - 1.0)), to=INT32
            )
            powers = write.look_up(op.powers.float(), index)
            total = write("ReduceSum", powers, [op.axis + 1])
            return write("Floor", write("Div", write("Mul", powers, float(SOFTMAX_ONE)), total))
        planes = as_planes(given, min(2, len(given)))
        down, across = (
            span_matrix(s, n).float() for s, n in zip(op.spans, planes[1:], strict=True)
        )
        x = write("MatMul", down, write("MatMul", self.reshaped(x, given, planes), across.T))
        return self.reshaped(x, (planes[0], len(down), len(across)), op.shape)

    def windowed(self, op: Any, x: Any, given: Shape, fill: Any) -> tuple[Any, dict[str, Any]]:
        """The input as planes, and the attributes of a Conv or a MaxPool.

        What those cannot say is spelled out: spacing, wide padding, and inputs that are not read.
        """
        planes, shape = (as_planes(own, len(op.windows)) for own in (given, op.shape))
        indices, pads = [torch.arange(planes[0], device="cpu")], []
        for window, length, count in zip(as_pair(op.windows), planes[1:], shape[1:], strict=True):
            ends = window.padding, window.padding_after(length, count)
            is_read = window.padding + length < window.span(count + 1)
            is_plain = window.spacing == 1 and max(ends) < window.size and is_read
            places = torch.arange(window.span(count), device="cpu") - window.padding
            is_input = (
                (places % window.spacing == 0) & (places >= 0) & (places < window.spaced(length))
            )
            spelled = (places // window.spacing).where(is_input, -1)
            indices.append(torch.arange(length, device="cpu") if is_plain else spelled)
            pads.append(ends if is_plain else (0, 0))
        size, stride, dilation, *_ = map(list, zip(*as_pair(op.windows), strict=True))
        attributes = {"kernel_shape": size, "strides": stride, "dilations": dilation}
        attributes["pads"] = [ends[side] for side in (0, 1) for ends in pads]
        return self.selected(self.reshaped(x, given, planes), planes, indices, fill), attributes

    def max_pool(self, op: operators.MaxPool, x: Any, given: Shape) -> Any:
        x, attributes = self.windowed(op, x, given, np.uint8(0))
        x = self.write("MaxPool", x, **attributes)
        return self.reshaped(x, as_planes(op.shape, len(op.windows)), op.shape)

    def product(self, op: operators.Product, x: Any, given: Shape) -> Any:
        write, gain, thresholds = self.write, _gain(op), op.requantizer.thresholds[0]
        signs, scale = 1 - 2 * (gain < 0).int(), gain.abs().clamp(min=2.0**-100)
        line = _as_line(op.tables[0]) if _gap(op.tables[0]) == 1 else None
        if line is None or _gap(thresholds) is None:
            self.in_float.setdefault(_UNEVEN, []).append(op.name)
        if line is None:
            x = write.look_up(op.tables[0].float(), write("Cast", x, to=INT32))
        if op.windows:
            fill = np.float32(0) if line is None else np.uint8(line[1])
            x, attributes = self.windowed(op, x, given, fill)
        elif len(given) > 1:
            x = write("Reshape", x, [-1, op.columns])
        x = x if line is None else self.values(x, op.tables[0])
        bias = write("DequantizeLinear", op.requantizer.bias.int() * signs, scale, axis=0)
        if op.windows:
            weight = self.weight(op, signs, scale, [op.channels, -1, *attributes["kernel_shape"]])
            sums = write("Conv", x, weight, bias, group=op.groups, **attributes)
            shape: Shape = as_planes(op.shape, len(op.windows))
        else:
            weight = self.weight(op, signs, scale, [op.channels, -1])
            sums, shape = write("Gemm", x, weight, bias, transB=1), (op.channels,)
        codes = self.codes(sums, 1.0, thresholds)
        return self.limited(
            op, codes if shape == op.shape else write("Reshape", codes, [-1, *op.shape])
        )

    def weight(self, op: operators.Product, signs: Tensor, scale: Tensor, shape: list[int]) -> Any:
        """Codes and a table, which a runtime looks up once, when it loads the file."""
        write, codes, top = self.write, op.weight_codes().numpy(), op.weight_table.abs().max()
        codes = codes.view(ir.DataType.UINT4.numpy()) if op.weight_bits <= 4 else codes
        matrix = write("Gather", op.weight_table.int(), write("Cast", codes, to=INT32))
        matrix = write("Reshape", write("Mul", matrix, signs[:, None]), shape)
        if top > 127:
            self.in_float.setdefault(_TOO_WIDE, []).append(op.name)
            return write("Mul", write("Cast", matrix, to=FLOAT), along(scale, 0, tuple(shape)))
        zero: Any = np.int8(0) if top <= _SIGNED_LIMIT else np.uint8(128)
        kind = INT8 if top <= _SIGNED_LIMIT else ir.DataType.UINT8
        matrix = write("Cast", write("Add", matrix, np.int32(zero)), to=kind)
        return write("DequantizeLinear", matrix, scale, write("Expand", zero, [len(scale)]), axis=0)


def _gain(op: operators.Accumulator) -> Tensor:
    return (op.requantizer.multiplier.double() / 2**op.requantizer.shift).float()


def _gap(integers: Tensor) -> int | None:
    """The distance between neighbours, if it is the same for all."""
    gaps = set(integers.diff().tolist()) or {1}
    return gaps.pop() if len(gaps) == 1 and 0 not in gaps else None


def _as_line(table: Tensor, slack: float = 0) -> tuple[float, int] | None:
    """A step and a zero point that give the table, within `slack`."""
    zero, places = int(table.abs().argmin()), torch.arange(len(table), device="cpu")
    far = 0 if 2 * zero >= len(table) else len(table) - 1
    step = int(table[far]) / (far - zero)
    error = (table - (places - zero).double() * step).abs().max()
    return (step, zero) if step > 0 and error <= slack else None
