"""An ONNX graph of integers. QONNX holds them in float32, and annotates each tensor's true type."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from onnx import TensorAnnotation, TensorProto, helper, numpy_helper
from torch import Tensor

from nuq_observers.integer.operators import Accumulator, Codes, Shape, Softmax, Window

GENERAL = "qonnx.custom_op.general"
_OPSET, _IR_VERSION = 13, 7


class Value(NamedTuple):
    """A tensor of the graph, with bounds on its integers. Both tools stream the channels last.

    Attributes:
        shape: that of one sample in the graph.
        order: for each of those dimensions, which of the integer model's it is.
    """

    name: str
    shape: Shape
    order: tuple[int, ...]
    low: int
    high: int


class Builder:
    """What the tools share. Vectors and the rows of tables go with a value's last dimension."""

    pools_may_overlap = annotates_types = True

    def __init__(self, batch: int) -> None:
        self.batch, self.prefix, self.operator = batch, "codes", ""
        self._inputs: list[str] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._infos: dict[str, Any] = {}
        self._types: dict[str, str] = {}
        self._unshaped: dict[str, Value] = {}
        self._transposed: dict[tuple[str, Shape], Value] = {}

    def look_up(self, x: Value, table: Tensor) -> Value:
        """`table` has one row, or one for each channel."""
        raise NotImplementedError

    def requantize(self, op: Accumulator, x: Value, signs: Tensor, offset: Tensor) -> Value:
        """The codes of the sums ``signs * x + offset``."""
        raise NotImplementedError

    def softmax(self, op: Softmax, x: Value) -> Value:
        raise NotImplementedError

    def slide(
        self, kind: str, x: Value, weight: Tensor | None, out: Value, **options: Any
    ) -> Value:
        """A Conv or a MaxPool, from (height, width, channels) to the same."""
        raise NotImplementedError

    def input(self, name: str, codes: Codes) -> Value:
        order = tuple(range(len(codes.shape)))
        self._inputs.append(name)
        return self._declare(Value(name, codes.shape, order, 0, codes.levels - 1))

    def arranged(self, x: Value, order: Sequence[int]) -> Value:
        moves = tuple(map(x.order.index, order))
        if x.order == tuple(order):
            return x
        if (x.name, moves) not in self._transposed:
            self._transposed[x.name, moves] = self.transposed(x, moves)
        return self._transposed[x.name, moves]._replace(order=tuple(order))

    def transposed(self, x: Value, moves: Shape) -> Value:
        shape, order = (tuple(own[i] for i in moves) for own in (x.shape, x.order))
        perm = [0, *(i + 1 for i in moves)]
        return self.node("Transpose", [x], x._replace(shape=shape, order=order), perm=perm)

    def reshaped(self, x: Value, shape: Shape, order: Sequence[int] | None = None) -> Value:
        out = x._replace(shape=shape, order=tuple(order or range(len(shape))))
        x = self._unshaped.get(x.name, x)
        if shape == x.shape:
            return out._replace(name=x.name)
        out = self.node("Reshape", [x, self.constant(torch.tensor([self.batch, *shape]))], out)
        self._unshaped[out.name] = x
        return out

    def image(self, x: Value) -> Value:
        """In three dimensions, with the same last one."""
        return self.reshaped(x, (math.prod(x.shape[:-2]), *(1, *x.shape)[-2:]))

    def affine(self, x: Value, factor: Tensor | int = 1, offset: Tensor | int = 0) -> Value:
        for kind, neutral, given in (("Mul", 1, factor), ("Add", 0, offset)):
            if ((vector := vector_of(given)) != neutral).any():
                ends = torch.tensor([[x.low], [x.high]])
                out = within(x, ends * vector if kind == "Mul" else ends + vector)
                x = self.compute(kind, [x, self.numbers(vector)], out)
        return x

    def join(self, kind: str, x: Value, y: Value) -> Value:
        """An Add or a Mul of two values in the same order, which broadcast."""
        first, second = torch.tensor([[x.low], [x.high]]), torch.tensor([y.low, y.high])
        out = within(x, first * second if kind == "Mul" else first + second)
        return self.compute(kind, [x, y], out._replace(shape=tuple(map(max, x.shape, y.shape))))

    def linear(self, x: Value, matrix: Tensor) -> Value:
        out = weighted(x, matrix)._replace(shape=(*x.shape[:-1], len(matrix)))
        return self.compute("MatMul", [x, self.numbers(matrix.T)], out)

    def convolve(self, x: Value, weight: Tensor, windows: Sequence[Window], after: Shape) -> Value:
        """It is depthwise if the weight has fewer input channels than `x`."""
        out, options = slid(weighted(x, weight.flatten(1)), windows, after)
        out = out._replace(shape=(*out.shape[:2], len(weight)))
        return self.slide("Conv", x, weight, out, group=x.shape[2] // weight.shape[1], **options)

    def compute(self, kind: str, inputs: list[Any], out: Value, **options: Any) -> Value:
        """A node that makes new integers."""
        return self.node(kind, inputs, out, **options)

    def node(self, kind: str, inputs: list[Any], out: Value, **options: Any) -> Value:
        """`inputs` are values or names. hls4ml needs the result to have the node's name."""
        name = f"{self.prefix}_{kind}{len(self._nodes)}"
        names = [x.name if isinstance(x, Value) else x for x in inputs]
        declared = {key: options.pop(key) for key in ("container", "is_constant") if key in options}
        self._nodes.append(helper.make_node(kind, names, [name], name, **options))
        return self._declare(out._replace(name=name), **declared)

    def numbers(self, tensor: Tensor) -> str:
        """A constant to compute with."""
        name = self.constant(tensor.float())
        self._types[name] = type_of(int(tensor.min()), int(tensor.max()))
        return name

    def constant(self, tensor: Tensor) -> str:
        name = f"{self.prefix}_constant{len(self._constants)}"
        self._constants.append(stored := numpy_helper.from_array(tensor.numpy(), name))
        self._infos[name] = helper.make_tensor_value_info(name, stored.data_type, tensor.shape)
        return name

    def model(self, outputs: dict[str, Value]) -> Any:
        for name, x in outputs.items():
            self._name_output(self.arranged(x, sorted(x.order)), name)
        needed, nodes = {*self._inputs, *outputs}, []
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                nodes.append(node)
        ends = [[self._infos.pop(name) for name in names] for names in (self._inputs, outputs)]
        constants = [constant for constant in self._constants if constant.name in needed]
        body = helper.make_graph(nodes[::-1], "model", *ends, constants)
        body.value_info.extend(info for name, info in self._infos.items() if name in needed)
        for name in filter(needed.__contains__, self._types):
            annotation = TensorAnnotation(tensor_name=name)
            annotation.quant_parameter_tensor_names.add(
                key="finn_datatype", value=self._types[name]
            )
            body.quantization_annotation.append(annotation)
        domains = sorted({GENERAL, *(node.domain for node in nodes)} - {""})
        opsets = [helper.make_opsetid("", _OPSET), *(helper.make_opsetid(d, 1) for d in domains)]
        return helper.make_model(
            body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="nuq_observers"
        )

    def _name_output(self, x: Value, name: str) -> None:
        """Neither tool takes an Identity at the end, so the last node is written a second time."""
        last = next((node for node in self._nodes if node.output[0] == x.name), None)
        self._nodes.append(node := helper.make_node("Identity", [x.name], [name]))
        if last is not None:
            node.CopyFrom(last)
        node.name, node.output[0] = name, name
        self._declare(x._replace(name=name))

    def _declare(
        self, x: Value, container: int = TensorProto.FLOAT, is_constant: bool = False
    ) -> Value:
        shape = x.shape if is_constant else (self.batch, *x.shape)
        self._infos[x.name] = helper.make_tensor_value_info(x.name, container, shape)
        if container == TensorProto.FLOAT and self.annotates_types:
            self._types[x.name] = type_of(x.low, x.high)
        return x


def slid(x: Value, windows: Sequence[Window], after: Shape) -> tuple[Value, dict[str, Any]]:
    """`x` in the shape that the windows leave, and ONNX's attributes for them."""
    sizes = zip(windows, x.shape, after, strict=False)
    counts = [(w.padding + n + more - w.span(1)) // w.stride + 1 for w, n, more in sizes]
    size, stride, dilation, before, _ = map(list, zip(*windows, strict=True))
    options = {"kernel_shape": size, "strides": stride, "dilations": dilation}
    return x._replace(shape=(*counts, x.shape[2])), options | {"pads": [*before, *after]}


def weighted(x: Value, matrix: Tensor) -> Value:
    """With bounds that hold for each partial sum of its products with a row."""
    plus, minus = matrix.clamp(min=0).sum(1), matrix.clamp(max=0).sum(1)
    low, high = min(x.low, 0), max(x.high, 0)
    return within(x, torch.stack([plus * low + minus * high, plus * high + minus * low]))


def within(x: Value, ends: Tensor) -> Value:
    return x._replace(low=math.floor(ends.min()), high=math.floor(ends.max()))


def vector_of(given: Tensor | int) -> Tensor:
    """A single number if all channels have the same."""
    vector = torch.as_tensor(given).flatten()
    return vector[:1] if (vector == vector[0]).all() else vector


def bits_of(low: int, high: int) -> int:
    """With a sign if `low` is negative."""
    return max(high, -low - 1, 1).bit_length() + (low < 0)


def type_of(low: int, high: int) -> str:
    name = f"{'INT' if low < 0 else 'UINT'}{bits_of(low, high)}"
    return "BINARY" if name == "UINT1" else name
