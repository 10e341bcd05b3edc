"""Writes an integer model as QONNX: standard operators, and MultiThreshold to requantize.

QONNX holds integers in float32 tensors, and annotates each with its true type.
"""

import json
import math
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from nuq_observers.formats import code_bits
from nuq_observers.integer import operators as ops
from nuq_observers.integer.operators import Graph, Shape
from nuq_observers.integer.operators.accumulators import span_matrix
from nuq_observers.integer.operators.base import identifier
from nuq_observers.integer.operators.windows import as_pair, as_planes
from nuq_observers.storage import files

_DOMAIN = "qonnx.custom_op.general"
_OPSET, _IR_VERSION = 13, 7
_EXACT_BITS = 25  # float32 holds every integer of this width, sign included.


def write(path: files.AnyPath, graph: Graph, batch: int) -> None:
    tensors, operators, (first_table,), ((_, last_table),) = graph
    tables = first_table, last_table
    files.check_target(path)
    for op in operators:
        if isinstance(op, ops.Accumulator) and op.bits() > _EXACT_BITS:
            raise OverflowError(
                f"{op.name!r} needs an accumulator of {op.bits()} bits, and QONNX's float32 "
                f"holds {_EXACT_BITS}. Give its weight or its input fewer bits. For fitted levels, "
                "lower level_bits."
            )
    builder = _Builder(batch)
    names = [builder.declare("input", tensors[0].shape, _unsigned(tensors[0].levels))]
    for number, (op, out) in enumerate(zip(operators, tensors[1:], strict=True), 1):
        builder.prefix = identifier(number, op.name)
        names.append(builder.operator(op, [names[i] for i in op.inputs], _unsigned(out.levels)))
    builder.nodes.append(helper.make_node("Identity", [names[-1]], ["output"], "output_codes"))
    builder.declare("output", tensors[-1].shape, _unsigned(tensors[-1].levels))
    first, *inner, last = builder.infos
    body = helper.make_graph(builder.nodes, "model", [first], [last], builder.constants)
    body.value_info.extend(inner)
    body.quantization_annotation.extend(builder.annotations)
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(
        body, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="nuq_observers"
    )
    ends = zip(("input_levels", "output_levels"), tables, strict=True)
    helper.set_model_props(model, {key: json.dumps(t.values().tolist()) for key, t in ends})
    with files.replacing(path) as partial:
        partial.write_bytes(model.SerializeToString())


class _Builder:
    """Shapes are those of one sample."""

    def __init__(self, batch: int) -> None:
        self.batch, self.prefix = batch, ""
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.infos: list[Any] = []
        self.annotations: list[Any] = []
        self.shapes: dict[str, Shape] = {}
        self.types: dict[str, str | None] = {}

    def operator(self, op: Any, inputs: list[str], kind: str) -> str:
        x = inputs[0]
        if isinstance(op, ops.Reshape):
            return self.reshape(x, op.shape)
        if isinstance(op, ops.Permute):
            return self.node("Transpose", [x], op.shape, kind, perm=[0, *(d + 1 for d in op.order)])
        if isinstance(op, ops.MaxPool):
            # ONNX Runtime wants less padding than a kernel, and zero is the least code anyway.
            x, shape, pads, attributes = self.windows(op, x)
            ends = self.constant(np.array([0, 0, *pads[:2], 0, 0, *pads[2:]]))
            planes, height, width = self.shapes[x]
            padded = planes, height + pads[0] + pads[2], width + pads[1] + pads[3]
            x = self.node("Pad", [x, ends], padded, kind)
            return self.reshape(self.node("MaxPool", [x], shape, kind, **attributes), op.shape)
        if isinstance(op, ops.Lookup):
            parts = [self.look_up(t, x, kind) for t, x in zip(op.tables, inputs, strict=True)]
            if len(parts) == 1:
                return parts[0]
            return self.node("Concat", parts, op.shape, kind, axis=op.axis + 1)
        values = [self.look_up(t, x, _signed(t)) for t, x in zip(op.tables, inputs, strict=True)]
        return self.requantize(op, self.sums(op, values, f"INT{max(op.bits(), 2)}"), kind)

    def sums(self, op: Any, values: list[str], kind: str) -> str:
        x = values[0]
        if isinstance(op, ops.Sum):
            for other in values[1:]:
                x = self.node("Add", [x, other], op.shape, kind)
            return x
        if isinstance(op, ops.AveragePool):
            planes, height, width = as_planes(self.shapes[x], min(2, len(self.shapes[x])))
            down, across = map(span_matrix, op.spans, (height, width))
            x = self.reshape(x, (planes, height, width))
            narrow, pooled = (planes, height, len(across)), (planes, len(down), len(across))
            x = self.node("MatMul", [x, self.integers(across.T)], narrow, kind)
            x = self.node("MatMul", [self.integers(down), x], pooled, kind)
            return self.reshape(x, op.shape)
        if not op.windows:
            return self.node("MatMul", [x, self.integers(op.matrix().T)], op.shape, kind)
        x, shape, pads, attributes = self.windows(op, x)
        weight = self.integers(op.matrix().view(op.channels, -1, *attributes["kernel_shape"]))
        x = self.node("Conv", [x, weight], shape, kind, group=op.groups, pads=pads, **attributes)
        return self.reshape(x, op.shape)

    def requantize(self, op: ops.Accumulator, x: str, kind: str) -> str:
        """MultiThreshold takes the channels second, in two dimensions or four."""
        order = [op.axis, *(dim for dim in range(len(op.shape)) if dim != op.axis)]
        moved = tuple(op.shape[dim] for dim in order)
        if op.axis:
            x = self.node("Transpose", [x], moved, self.types[x], perm=[0, *(d + 1 for d in order)])
        layout = moved if len(moved) in (1, 3) else (moved[0], math.prod(moved[1:]), 1)
        x, along = self.reshape(x, layout), (-1, *[1] * (len(layout) - 1))
        signs, thresholds = op.thresholds()
        if (signs != 1).any():
            x = self.node("Mul", [x, self.integers(signs.view(along))], layout, self.types[x])
        options = {"out_dtype": kind, "data_layout": "NC" if len(layout) == 1 else "NCHW"}
        inputs = [x, self.integers(thresholds)]
        x = self.node("MultiThreshold", inputs, layout, kind, domain=_DOMAIN, **options)
        x = self.reshape(x, moved)
        back = [0, *(order.index(dim) + 1 for dim in range(len(order)))]
        return self.node("Transpose", [x], op.shape, kind, perm=back) if op.axis else x

    def windows(self, op: Any, x: str) -> tuple[str, Shape, list[int], dict[str, Any]]:
        """The input and the output's shape as planes, the padding, and ONNX's attributes."""
        given, shape = (as_planes(s, len(op.windows)) for s in (self.shapes[x], op.shape))
        pair = as_pair(op.windows)
        after = [w.padding_after(n, m) for w, n, m in zip(pair, given[1:], shape[1:], strict=True)]
        size, stride, dilation, before, _ = map(list, zip(*pair, strict=True))
        attributes = {"kernel_shape": size, "strides": stride, "dilations": dilation}
        return self.reshape(x, given), shape, before + after, attributes

    def look_up(self, table: Tensor, x: str, kind: str) -> str:
        if table.tolist() == list(range(len(table))):
            return x
        indices = self.node("Cast", [x], self.shapes[x], None, to=TensorProto.INT64)
        return self.node("Gather", [self.integers(table), indices], self.shapes[x], kind)

    def reshape(self, x: str, shape: Shape) -> str:
        if self.shapes[x] == shape:
            return x
        sizes = self.constant(np.array([self.batch, *shape]))
        return self.node("Reshape", [x, sizes], shape, self.types[x])

    def node(
        self, op: str, inputs: list[str], shape: Shape, kind: str | None, **options: Any
    ) -> str:
        name = f"{self.prefix}_{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_out"], name, **options))
        return self.declare(f"{name}_out", shape, kind)

    def declare(self, name: str, shape: Shape, kind: str | None) -> str:
        """Without a `kind` it holds indices."""
        container = TensorProto.INT64 if kind is None else TensorProto.FLOAT
        self.infos.append(helper.make_tensor_value_info(name, container, [self.batch, *shape]))
        self.shapes[name], self.types[name] = tuple(shape), kind
        return self.annotate(name, kind)

    def integers(self, tensor: Tensor) -> str:
        return self.annotate(self.constant(tensor.float().numpy()), _signed(tensor))

    def constant(self, array: np.ndarray) -> str:
        array = array if array.dtype == np.float32 else array.astype(np.int64)
        name = f"{self.prefix}_constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array, name))
        container = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.infos.append(helper.make_tensor_value_info(name, container, array.shape))
        return name

    def annotate(self, name: str, kind: str | None) -> str:
        if kind is not None:
            self.annotations.append(annotation := onnx.TensorAnnotation(tensor_name=name))
            annotation.quant_parameter_tensor_names.add(key="finn_datatype", value=kind)
        return name


def _unsigned(levels: int) -> str:
    return f"UINT{code_bits(levels)}" if levels > 2 else "BINARY"


def _signed(tensor: Tensor) -> str:
    return f"INT{max(1 + int(tensor.abs().max()).bit_length(), 2)}"
