"""A packed weight as codes and a table, which a runtime looks up once, when it loads the file."""

from typing import Any

import torch
from onnxscript import ir
from torch import Tensor

from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.targets.onnx.writer import INT32, Writer

NIBBLE_OPSET = 21  # The first with 4-bit tensors.


class Weights:
    """Stores the codes of each weight once, however often the graph uses them."""

    def __init__(self, write: Writer, opset: int) -> None:
        self.write, self.has_nibbles = write, opset >= NIBBLE_OPSET
        self.stored: dict[PackedWeight, Any] = {}

    def codes(self, weight: PackedWeight) -> Any:
        """The matrix of codes, as int32."""
        if weight not in self.stored:
            codes = weight.matrix.codes().cpu().numpy()
            if self.has_nibbles and weight.matrix.bits <= 4:
                codes = codes.view(ir.DataType.UINT4.numpy())
            self.stored[weight] = self.write.constant(codes)
        return self.write("Cast", self.stored[weight], to=INT32)

    def floats(self, weight: PackedWeight, dtype: torch.dtype) -> Any:
        """`weight.matrix`, dequantized."""
        write, matrix, codes = self.write, weight.matrix, self.codes(weight)
        blocks, levels = matrix.format.granularity.of(matrix.shape), matrix.levels.to(dtype)

        def spread(values: Tensor) -> Any:
            if not blocks.has_groups or values.numel() == 1:
                return blocks.spread(values.to(dtype))
            groups = write("Div", write("Range", 0, blocks.row, 1), blocks.run)
            return write("Gather", values.to(dtype), groups, axis=1)

        if levels.dim() == 2:  # The tables of the channels lie one after another.
            starts = torch.arange(len(levels), dtype=torch.int32) * levels.shape[1]
            codes = write("Add", codes, blocks.along_axis(starts))
        out = write("Mul", write("Gather", levels.flatten(), codes), spread(matrix.scale))
        return out if matrix.minimum is None else write("Add", out, spread(matrix.minimum))
