"""Adds nodes and constants to an exported graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import ir
from torch import Tensor

FLOAT, INT32, INT8 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT8


class Writer:
    """New nodes go in before `anchor`.

    Attributes:
        last: for some values with their channels second, the same with their channels last.
    """

    anchor: Any

    def __init__(self, model: Any) -> None:
        self.graph, self.count = model.graph, 0
        self.last: dict[Any, Any] = {}

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> Any:
        """An input that is no value of the graph becomes a constant."""
        values = [x if isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        node = ir.node(op, values, attributes, name=self._name(op))
        node.outputs[0].name = f"{node.name}_out"
        self.anchor.prepend(node)
        return node.outputs[0]

    def again(self, node: Any, *inputs: Any) -> Any:
        """The operator of `node`, on other inputs."""
        return self(node.op_type, *inputs, **node.attributes)

    def constant(self, data: Any) -> Any:
        """Python's floats become float32, and its integers int64."""
        if isinstance(data, Tensor):
            data = data.detach().cpu().contiguous().numpy()
        elif not isinstance(data, np.ndarray | np.generic):
            data = np.array(data, np.float32 if isinstance(data, float) else np.int64)
        tensor = ir.tensor(np.asarray(data), name=self._name("constant"))
        kind = ir.TensorType(tensor.dtype)
        value = ir.Value(name=tensor.name, shape=tensor.shape, type=kind, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def look_up(self, table: Tensor, index: Any) -> Any:
        """``table[index]``. ONNX Runtime's GatherElements is much faster here than its Gather."""
        flat = self("GatherElements", table, self("Reshape", index, [-1]))
        return self("Reshape", flat, self("Shape", index))

    def clip_bytes(self, codes: Any, low: int, high: int) -> Any:
        """Only if needed: older releases of ONNX Runtime fail on a Clip before a negative step."""
        is_whole = (low, high) == (0, 255)
        return codes if is_whole else self("Clip", codes, np.uint8(low), np.uint8(high))

    def channels_last(self, x: Any, rank: int) -> Any:
        return (
            self.last[x] if x in self.last else self("Transpose", x, perm=[0, *range(2, rank), 1])
        )

    def channels_second(self, x: Any, rank: int) -> Any:
        return self("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])

    def along_rows(self, vector: Tensor, shape: Sequence[Any]) -> Any:
        """A value for each channel, to go with the channels-last form of a tensor of `shape`.

        ONNX Runtime pays for each run that it broadcasts, so the runs are made a row long.
        """
        if len(vector) == 1 or not isinstance(shape[-1], int):
            return vector
        return self("Expand", vector, [shape[-1], len(vector)])

    def _name(self, kind: str) -> str:
        self.count += 1
        return f"nuq_{kind}_{self.count}"


def op_of(value: Any) -> str | None:
    """The operator that makes `value`."""
    return None if (node := value.producer()) is None else node.op_type


def only_user(value: Any) -> Any:
    """The node that takes `value`, if nothing else does."""
    if len(uses := list(value.uses())) != 1 or value.is_graph_output():
        return None
    return uses[0].node if uses[0].node.graph is value.graph else None


def per_channel(value: Any, rank: int, axis: int) -> Tensor | None:
    """A float32 constant as a vector, if it varies only along `axis` of `rank` dimensions."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.dtype != FLOAT or len(tensor.shape) > rank:
        return None
    shape = [1] * (rank - len(tensor.shape)) + list(tensor.shape)
    return torch.tensor(tensor.numpy()).flatten() if shape[axis] == tensor.size else None
