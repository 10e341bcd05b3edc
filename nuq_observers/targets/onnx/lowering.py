"""Replaces the marks in an exported graph with standard operators."""

from typing import Any

import torch
from onnxscript import ir
from torch import Tensor

from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.targets.onnx import marks
from nuq_observers.targets.onnx.integers import IntegerProduct, Tail
from nuq_observers.targets.onnx.products import obstacles
from nuq_observers.targets.onnx.rounding import Rounding
from nuq_observers.targets.onnx.weights import Weights
from nuq_observers.targets.onnx.writer import FLOAT, Writer, only_user, op_of, per_channel

# They only move or select values, which stay on their grid.
_MOVES = "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "MaxPool"
_PLAIN = {"alpha": 1, "beta": 1, "transA": 0, "auto_pad": "NOTSET"}
_ELEMENTWISE = "Add", "Sub", "Mul", "Div", "Relu", "Clip", "HardSwish", "HardSigmoid", "Sigmoid"
_ON_CODES = "Add", "Mul", "Concat", "MaxPool", "Relu"
_LEAST_CHANNELS = 8
_NO_KERNEL = (
    "no integer kernel takes the weight as the model uses it: those serve a plain Linear, and a "
    "convolution that is neither transposed nor grouped"
)
_NOT_FLOAT32 = "the integer kernels need a float32 model: call float() first"
_UNROUNDED = (
    "the input is not rounded with one fixed scale just before the product: give the layer an "
    "activation observer without axis or group_size, in nuq.quantize_model or nuq.prepare_qat"
)
_UNEVEN = (
    "the input's levels are not on an even grid of at most 256 points: quantize activations with "
    "nuq.FixedLevelsObserver.with_args(levels=torch.arange(256)), APoT of up to 5 bits, or "
    "fitted levels with level_bits=8"
)


class Lowering:
    """One pass over a graph.

    Attributes:
        reasons: why a product takes a weight as floats. There are none if it is faster so.
    """

    def __init__(self, model: Any, modules: list[Any]) -> None:
        self.model, self.modules, self.write = model, modules, Writer(model)
        self.weights = Weights(self.write, model.opset_imports[""])
        self.reasons: dict[PackedWeight, list[str]] = {}
        self.roundings: dict[Any, Rounding] = {}
        self.from_codes: set[Any] = set()
        self.replaced: dict[Any, Any] = {}

    def run(self) -> dict[PackedWeight, list[str]]:
        """Returns the weights that the graph needs as floats, and why."""
        write, absorbed = self.write, set()
        self._drop_repeats()
        # The old nodes stay wired as they were until all the new ones are written.
        for node in list(self.model.graph.all_nodes()):
            write.anchor, out = node, node.outputs[0]
            if node.op_type in ("Conv", "Gemm", "MatMul"):
                absorbed.add(self._product(node))
            elif node.op_type in _ON_CODES and not any(x in write.last for x in node.inputs):
                self._between_roundings(node)
            elif out not in absorbed:
                self._elementwise(node)
        for old, last in write.last.items():
            write.anchor = old.producer()
            self.replaced[old] = write.channels_second(last, len(old.shape))
        self._rewire()
        floats = {}
        for node in list(self.model.graph.all_nodes()):
            if node.domain == marks.DOMAIN:
                write.anchor, out, weight = node, node.outputs[0], self._module(node)
                dtype = torch.float32 if out.dtype == FLOAT else torch.float64
                self.replaced[out] = self.weights.floats(weight, dtype)
                floats[weight] = self.reasons.get(weight, _unmatched(weight))
        self._rewire()
        self.model.opset_imports.pop(marks.DOMAIN, None)
        return floats

    def _rewire(self) -> None:
        for old, new in self.replaced.items():
            node = old.producer()
            ir.convenience.replace_nodes_and_values(node.graph, node, [], [], [old], [new])
        self.replaced.clear()
        ir.passes.common.RemoveUnusedNodesPass()(self.model)

    def _module(self, node: Any) -> Any:
        return self.modules[node.attributes.get_int("number")]

    def _elementwise(self, node: Any) -> None:
        """Keeps the channels last from one convolution to the next, and writes roundings."""
        write, out = self.write, node.outputs[0]
        is_last = any(x in write.last and len(x.shape) == len(out.shape or ()) for x in node.inputs)
        if (rounding := self._rounding(out)) is not None:
            rounded = rounding.values(write, write.last.get(node.inputs[0], node.inputs[0]))
            (write.last if is_last else self.replaced)[out] = rounded
        elif is_last and node.op_type in _ELEMENTWISE:
            inputs = [self._operand(x, out.shape) for x in node.inputs]
            if all(x is not None for x in inputs):
                write.last[out] = write.again(node, *inputs)

    def _operand(self, x: Any, shape: Any) -> Any:
        if x is None or x.shape is None:
            return None
        if (vector := per_channel(x, len(shape), 1)) is not None:
            return self.write.along_rows(vector, shape) if len(x.shape) else x
        return self.write.channels_last(x, len(shape)) if len(x.shape) == len(shape) else None

    def _product(self, node: Any) -> Any:
        """Writes it in integers if it can be. Returns the last value that this stands for."""
        if (weight := self._weight_of(node)) is None:
            return None
        is_convolution, out, write = node.op_type == "Conv", node.outputs[0], self.write
        rows, channels, *kernel = weight.view.shape if is_convolution else weight.view.matrix_shape
        bias = per_channel(node.inputs[2], 1, 0) if node.inputs[2:] else torch.zeros(1)
        if bias is None or out.shape is None:
            return None
        axis, gain = 1 if is_convolution else -1, torch.ones(rows, dtype=torch.float64)
        tail = Tail(out, gain, gain * bias).extended(axis)
        x, moved, shift = _unwrapped(node.inputs[0], len(out.shape), axis)
        rounding, reasons = self._rounding(x), obstacles(weight)
        if rounding is None or rounding.grid is None:
            reasons.append(_UNEVEN if rounding else _UNROUNDED)
        product = None
        if rounding is not None and not reasons:
            product = IntegerProduct(self.weights, weight, rounding, shift)
        output = self._next_rounding(tail.end) if is_convolution else None
        is_whole = product is not None and product.fits_conv(node, tail, output)
        is_grouped = node.attributes.get_int("group", 1) > 1
        # Windows of few channels take longer to gather than to multiply in float.
        is_thin = channels < _LEAST_CHANNELS and (is_grouped or any(size > 1 for size in kernel))
        if product is None or (not is_whole and (is_thin or is_grouped)):
            self.reasons[weight] = [] if is_thin else [_NO_KERNEL] if is_grouped else reasons
            return None

        # What was moved lies on the grid already, so a second rounding only finds its codes.
        x = moved if moved is not x else x.producer().inputs[0]
        codes = product.rounding.codes(write, write.last.get(x, x))
        if is_convolution and not is_whole:
            codes = codes if x in write.last else write.channels_last(codes, len(out.shape))
            write.last[tail.end] = product.windowed(node, codes, tail)
            return tail.end
        codes = write.channels_second(codes, len(x.shape)) if x in write.last else codes
        if is_whole:
            self.replaced[tail.end] = product.conv(node, codes, tail, output)
            self.from_codes.add(tail.end)
        else:
            self.replaced[tail.end] = product.linear(codes, tail)
        return tail.end

    def _rounding(self, value: Any) -> Rounding | None:
        """That which made `value`."""
        if value not in self.roundings and _is_mark(value, marks.ROUND):
            self.roundings[value] = Rounding(self._module(value.producer()))
        return self.roundings.get(value)

    def _next_rounding(self, value: Any) -> Rounding | None:
        return None if (node := only_user(value)) is None else self._rounding(node.outputs[0])

    def _between_roundings(self, node: Any) -> None:
        """Runtimes do such a step on the codes, if DequantizeLinear gives its inputs."""
        write, out = self.write, node.outputs[0]
        user = only_user(out)
        after = self._next_rounding(user.outputs[0] if user and user.op_type == "Relu" else out)
        before: Any = [self._rounding(x) for x in node.inputs]
        if not all(own is not None and own.is_uint8 for own in (*before, after)):
            return
        sources = [x.producer().inputs[0] for x in node.inputs]
        # ONNX Runtime pools codes quickly only behind an integer Conv.
        if node.op_type == "MaxPool" and sources[0] not in self.from_codes:
            return
        codes = [own.codes(write, x) for own, x in zip(before, sources, strict=True)]
        if node.op_type == "Relu":
            clipped = write("Clip", codes[0], before[0].zero_point)
            self.replaced[out] = before[0].dequantized(write, clipped)
        else:
            inputs = (own.dequantized(write, x) for own, x in zip(before, codes, strict=True))
            self.replaced[out] = write.again(node, *inputs)

    def _drop_repeats(self) -> None:
        """FX rounds again after each step, also after those that do nothing."""
        for node in self.model.graph.all_nodes():
            second = self._rounding(node.outputs[0])
            if second is not None and second.repeats(self._rounding(x := node.inputs[0])):
                for user, place in list(node.outputs[0].uses()):
                    user.replace_input_with(place, x)
        self._rewire()

    def _weight_of(self, node: Any) -> PackedWeight | None:
        """The weight, if `node` is the plain product with its matrix."""
        value, own = node.inputs[1], {key: a.value for key, a in node.attributes.items()}
        if any(own.get(key, usual) != usual for key, usual in _PLAIN.items()):
            return None
        if not own.get("transB"):
            if op_of(value) != ("Reshape" if node.op_type == "Conv" else "Transpose"):
                return None
            value = value.producer().inputs[0]
        if not _is_mark(value, marks.WEIGHT) or value.dtype != FLOAT:
            return None
        weight = self._module(value.producer())
        is_reshaped = node.op_type == "Conv" and node.inputs[1].shape != weight.view.shape
        return None if is_reshaped or weight.view.is_stack else weight


def _unmatched(weight: PackedWeight) -> list[str]:
    """Why no product takes the weight as it is stored."""
    if weight.dtype is not torch.float32:
        return [_NOT_FLOAT32, *obstacles(weight)]
    return obstacles(weight) if weight.basis.steps else [_NO_KERNEL]


def _is_mark(value: Any, name: str) -> bool:
    return op_of(value) == name and value.producer().domain == marks.DOMAIN


def _repeats_borders(x: Any) -> bool:
    return (
        op_of(x) == "Pad" and x.producer().attributes.get_string("mode", "constant") != "constant"
    )


def _unwrapped(x: Any, rank: int, axis: int) -> tuple[Any, Any, Tensor]:
    """A product's input before it was moved and shifted, then only moved, and the shift."""
    shift = torch.zeros(1)
    if op_of(x) == "Add" and (own := per_channel(x.producer().inputs[1], rank, axis)) is not None:
        x, shift = x.producer().inputs[0], own
    moved = x
    while (op_of(x) in _MOVES and x.index() == 0) or _repeats_borders(x):
        x = x.producer().inputs[0]
    return x, moved, shift
