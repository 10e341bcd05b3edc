"""Stands in for a stack of experts' matrices, so that a layer's own `forward` reveals its products.

Each product with one expert goes to a callback, which may record its input or multiply from packed
codes. Any other use of the stack gets real values.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from nuq_observers.nn.layers import WeightView

_FUNCTIONS = torch.matmul, torch.mm, torch.bmm
_PRODUCTS = *_FUNCTIONS, Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm


@dataclasses.dataclass(frozen=True, eq=False)
class LazyStack:
    """The whole stack, or after indexing one expert's matrix.

    Attributes:
        read: the values of an expert, or with None of all, as the float layer holds them.
        multiply: ``x @ matrix.T + bias``, for an expert's matrix as (outputs, inputs).
    """

    view: WeightView
    dtype: torch.dtype
    device: torch.device
    read: Callable[[int | None], Tensor]
    multiply: Callable[[int, Tensor, Tensor | None], Tensor]
    expert: int | None = None
    is_flipped: bool = False

    @property
    def shape(self) -> torch.Size:
        *count, first, second = self.view.shape[self.expert is not None :]
        return torch.Size((*count, second, first) if self.is_flipped else (*count, first, second))

    @property
    def mT(self) -> "LazyStack":
        return dataclasses.replace(self, is_flipped=not self.is_flipped)

    @property
    def T(self) -> Any:
        return self.values().T if self.expert is None else self.mT

    def t(self) -> Any:
        return self.T

    def values(self) -> Tensor:
        values = self.read(self.expert)
        return values.mT if self.is_flipped else values

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        is_number = type(index) is int or (isinstance(index, Tensor) and index.dim() == 0)
        if self.expert is not None or not is_number:
            return self.values()[index]
        return dataclasses.replace(self, expert=range(len(self))[int(index)])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.values(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        x, weight, bias = [*args, *kwargs.values(), None, None][:3]
        if isinstance(x, Tensor) and isinstance(weight, LazyStack):
            has_inputs_last = bool(weight.view.transposed_groups) == weight.is_flipped
            is_linear = func is F.linear and has_inputs_last
            if is_linear or (func in _PRODUCTS and not has_inputs_last and not kwargs):
                if weight.expert is not None:
                    return weight.multiply(weight.expert, x, bias)
                if x.dim() == 3 and len(x) == len(weight):
                    return torch.stack([weight.multiply(i, rows, None) for i, rows in enumerate(x)])
        args, kwargs = pytree.tree_map_only(LazyStack, LazyStack.values, (args, kwargs))
        return func(*args, **kwargs)


def _on_values(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.values(), name)(*others)


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul", "radd", "rsub", "rmul", "neg"):
    setattr(LazyStack, f"__{_name}__", _on_values(f"__{_name}__"))
