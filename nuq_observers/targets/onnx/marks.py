"""A copy of a model whose traced graph has one marking node for each weight and each rounding.

The exporter's optimiser knows nothing of these nodes, so it cannot fold codes into floats.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers.formats import compute_dtype
from nuq_observers.nn import ActivationQuantizer, activation, forwards
from nuq_observers.nn.packed import all_packed_weights
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import copy_sharing, own_containers

DOMAIN, WEIGHT, ROUND = "nuq", "Weight", "Round"


class _MarkedWeight(PackedWeight):
    number: int

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        matrix, view = self._marked(dtype or self.dtype), self.view
        return (
            matrix.T
            if len(view.shape) == 2 and view.transposed_groups
            else view.from_matrix(matrix)
        )

    def linear(self, x: Tensor, bias: Tensor | None, rows: slice | None = None) -> Tensor:
        matrix, bias = self._marked(x.dtype), None if bias is None else bias.to(x.dtype)
        return F.linear(x, matrix if rows is None else matrix[rows], bias)

    def _marked(self, dtype: torch.dtype) -> Tensor:
        matrix = _mark(WEIGHT, self.number, (), compute_dtype(dtype), self.view.matrix_shape)
        return self.basis.out_of(matrix.to(self.codes.device)).to(dtype)


class _MarkedQuantizer(ActivationQuantizer):
    number: int

    def _round(self, x: Tensor) -> Tensor:
        if x.dtype is not torch.float32:
            return super()._round(x)
        return _mark(ROUND, self.number, (x,), x.dtype, x.shape)


def _mark(name: str, number: int, inputs: Any, dtype: torch.dtype, shape: Any) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{name}", inputs, {"number": number}, dtype=dtype, shape=shape, version=1
    )


def has_one_grid(quantizer: Any) -> bool:
    """Whether it rounds every value of every call to the same levels."""
    if not isinstance(quantizer, ActivationQuantizer) or not activation.rounds(quantizer):
        return False
    scale, is_shared = quantizer.scale, quantizer.levels.dim() == 1
    return is_shared and scale is not None and scale.numel() == 1 and bool(scale != 0)


def marked(model: nn.Module) -> tuple[nn.Module, list[Any]]:
    """The copy, and its module for each node's number."""
    weights = {id(w): own_containers(w, _MarkedWeight) for w in all_packed_weights(model)}
    twin = copy_sharing(model, [*model.parameters(), *model.buffers()], weights)
    quantizers = [m for m in twin.modules() if type(m) is ActivationQuantizer and has_one_grid(m)]
    for quantizer in quantizers:
        forwards.change_class(quantizer, _MarkedQuantizer)
    modules: list[Any] = [*weights.values(), *quantizers]
    for number, module in enumerate(modules):
        module.number = number
    return twin, modules
