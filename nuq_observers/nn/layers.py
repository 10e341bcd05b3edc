"""How a weight is seen as a matrix, and what holds for layers of every kind."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from nuq_observers._support.pickling import pickled


@pickled
class GraphWeight(nn.Module):
    """A weight that a traced graph passes to a function, as a layer of its own.

    Attributes:
        origin: the float model's name for it, unless the graph computed it.
    """

    origin: str | None = None

    def __init__(self, weight: Tensor, transposed_groups: int) -> None:
        super().__init__()
        self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
        self.transposed_groups = transposed_groups

    def forward(self) -> Tensor:
        return self.weight


PACKED_SUFFIX = "_packed"
# Their parameters can have several dimensions, but are not multiplied as matrices.
_NORMS = (nn.LayerNorm, nn.RMSNorm)
_ADDED = re.compile("pos|embed|token|bias")


@dataclasses.dataclass(frozen=True)
class WeightView:
    """A weight as (output channels, the rest), and back.

    Attributes:
        transposed_groups: 0 if output channels come first. Otherwise input channels do, in this
            many groups.
        is_stack: whether the weight is one matrix for each expert. Their rows follow one another.
    """

    shape: tuple[int, ...]
    transposed_groups: int = 0
    is_stack: bool = False

    @classmethod
    def read(cls, entry: Mapping[str, Any]) -> "WeightView":
        """From a weight's entry in a manifest."""
        return cls(tuple(entry["shape"]), entry["transposed_groups"], entry.get("is_stack", False))

    @property
    def matrix_shape(self) -> tuple[int, int]:
        if len(self.shape) == 2 and not self.transposed_groups:
            return self.shape[0], self.shape[1]
        if self.is_stack:
            rows, columns = self.of_expert.matrix_shape
            return self.shape[0] * rows, columns
        first, second, *kernel = self.shape
        if groups := self.transposed_groups:
            first, second = second * groups, first // groups
        return first, second * math.prod(kernel)

    @property
    def of_expert(self) -> "WeightView":
        return WeightView(self.shape[1:], self.transposed_groups)

    def rows_of(self, expert: int) -> slice:
        rows = self.of_expert.matrix_shape[0]
        return slice(expert * rows, (expert + 1) * rows)

    def to_matrix(self, weight: Tensor) -> Tensor:
        if self.is_stack:
            weight = weight.mT if self.transposed_groups else weight
        elif groups := self.transposed_groups:
            weight = weight.unflatten(0, (groups, -1)).transpose(1, 2)
        elif weight.dim() == 2:
            return weight
        return weight.reshape(self.matrix_shape)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        if self.is_stack:
            matrix = matrix.unflatten(0, (self.shape[0], -1))
            matrix = matrix.mT if self.transposed_groups else matrix
        elif groups := self.transposed_groups:
            inputs, outputs, *kernel = self.shape
            matrix = matrix.reshape(groups, outputs, inputs // groups, *kernel).transpose(1, 2)
        elif len(self.shape) == 2:
            return matrix.contiguous()
        return matrix.reshape(self.shape).contiguous()


def holds_a_matrix(module: nn.Module) -> bool:
    own = module.named_parameters(recurse=False)
    return not isinstance(module, _NORMS) and any(is_matrix(*parameter) for parameter in own)


def is_matrix(name: str, parameter: Tensor) -> bool:
    """Whether a parameter looks like one that is multiplied by, rather than added or looked up."""
    is_added = _ADDED.search(name.rpartition(".")[2])
    return sum(size > 1 for size in parameter.shape) > 1 and not is_added


def float_class(layer: nn.Module) -> type:
    """The class of `layer`, or the ordinary layer under one of torch.ao's QAT classes."""
    return next(cls for cls in type(layer).__mro__ if not cls.__module__.startswith("torch.ao."))


def forward_owner(cls: type) -> type:
    """The class, `cls` or one of its bases, whose `forward` it runs."""
    return next(base for base in cls.__mro__ if "forward" in vars(base))


class WithWeight:
    """Stands for a plain layer in torch's own `forward`, which so reads no other weight."""

    def __init__(self, layer: Any, weight: Tensor) -> None:
        self.layer, self.weight = layer, weight

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


def shallow_copy(layer: nn.Module, names: Iterable[str] | None = None) -> Any:
    """A module that shares everything with `layer`, its dicts of parameters and children too.

    Args:
        names: the attributes to share, instead of all.
    """
    twin = object.__new__(type(layer))
    if names is None:
        vars(twin).update(vars(layer))
    for name in names or ():
        object.__setattr__(twin, name, getattr(layer, name, None))
    return twin
