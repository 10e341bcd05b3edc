"""Which layers have weights to quantize, and how each weight is seen as a matrix."""

import dataclasses
import math
import re
from typing import Any

from torch import Tensor, nn


class GraphWeight(nn.Module):
    """A weight that a traced graph passes to a function, as a layer of its own."""

    def __init__(self, weight: Tensor, transposed_groups: int) -> None:
        super().__init__()
        self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
        self.transposed_groups = transposed_groups

    def forward(self) -> Tensor:
        return self.weight


_PLAIN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, GraphWeight)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Their parameters can have several dimensions, but are not multiplied as matrices.
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_ADDED = re.compile("pos|embed|token|bias")


@dataclasses.dataclass(frozen=True)
class WeightView:
    """A weight as (output channels, the rest), and back.

    Attributes:
        transposed_groups: 0 if output channels come first. Otherwise input channels do, in this
            many groups.
    """

    shape: tuple[int, ...]
    transposed_groups: int = 0

    @classmethod
    def of(cls, layer: nn.Module, weight: Tensor) -> "WeightView":
        if isinstance(layer, GraphWeight):
            return cls(tuple(weight.shape), layer.transposed_groups)
        groups = layer.groups if isinstance(layer, _TRANSPOSED) else int(_is_gpt2_conv1d(layer))
        return cls(tuple(weight.shape), groups)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        first, second, *kernel = self.shape
        if groups := self.transposed_groups:
            first, second = second * groups, first // groups
        return first, second * math.prod(kernel)

    def to_matrix(self, weight: Tensor) -> Tensor:
        if groups := self.transposed_groups:
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2)
        return weight.reshape(self.matrix_shape)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        if groups := self.transposed_groups:
            inputs, outputs, *kernel = self.shape
            matrix = matrix.reshape(groups, outputs, inputs // groups, *kernel).transpose(1, 2)
        return matrix.reshape(self.shape).contiguous()


def weight_names(layer: nn.Module) -> list[str]:
    """The weights that `layer` multiplies by. Empty if it is not a layer that can be quantized."""
    if isinstance(layer, _PLAIN + _TRANSPOSED) or _is_gpt2_conv1d(layer):
        return ["weight"]
    if isinstance(layer, nn.RNNBase):
        return [name for name in layer._flat_weights_names if name.startswith("weight")]
    if isinstance(layer, nn.RNNCellBase):
        return ["weight_ih", "weight_hh"]
    if isinstance(layer, nn.MultiheadAttention):
        separate = ["q_proj_weight", "k_proj_weight", "v_proj_weight"]
        return ["in_proj_weight"] if layer._qkv_same_embed_dim else separate
    return []


def holds_a_matrix(module: nn.Module) -> bool:
    own = module.named_parameters(recurse=False)
    return not isinstance(module, _NORMS) and any(is_matrix(*parameter) for parameter in own)


def is_matrix(name: str, parameter: Tensor) -> bool:
    """Whether a parameter looks like one that is multiplied by, rather than added or looked up."""
    return sum(size > 1 for size in parameter.shape) > 1 and not _ADDED.search(
        name.rpartition(".")[2]
    )


def float_class(layer: nn.Module) -> type:
    """The class of `layer`, or the ordinary layer under one of torch.ao's QAT classes."""
    return next(cls for cls in type(layer).__mro__ if not cls.__module__.startswith("torch.ao."))


def has_tensor_output(layer: nn.Module) -> bool:
    return not isinstance(layer, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention)


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or _is_gpt2_conv1d(layer)


def is_plain_linear(cls: Any) -> bool:
    """Whether the class's forward is ``x @ matrix.T + bias`` and nothing else."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return owner is nn.Linear or _names_gpt2_conv1d(owner)


def _is_gpt2_conv1d(layer: nn.Module) -> bool:
    return any(map(_names_gpt2_conv1d, type(layer).__mro__))


def _names_gpt2_conv1d(cls: type) -> bool:
    # By name, so that transformers need not be imported.
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")
