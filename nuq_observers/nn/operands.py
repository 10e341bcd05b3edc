"""The operands of a module's products that have no weight, and how a call rounds them."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers._kernels.reference import hadamard
from nuq_observers._support.pickling import pickled
from nuq_observers.formats import compute_dtype
from nuq_observers.nn import attention
from nuq_observers.nn.attention import MIX, SCORES
from nuq_observers.nn.basis import rotation_width

OPERANDS = "operands"  # The child in which a module holds them.
FLOAT, OTHER = "float", "other"
# Each kind of product, and its operands. A stored state has the kind's place in this table.
ROLES = {
    FLOAT: (),
    SCORES: ("query", "key"),
    MIX: ("probabilities", "value"),
    OTHER: ("left", "right"),
}
SDPA = F.scaled_dot_product_attention
# The keywords of each function's two operands, after those of any arguments before them.
MATMULS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys((torch.matmul, torch.linalg.matmul, operator.matmul), ("input", "other")),
    **dict.fromkeys((Tensor.matmul, Tensor.__matmul__), ("input", "other")),
    **dict.fromkeys((torch.bmm, Tensor.bmm, torch.mm, Tensor.mm), ("input", "mat2")),
    **dict.fromkeys((torch.baddbmm, Tensor.baddbmm), ("input", "batch1", "batch2")),
}
MATMUL_METHODS = "matmul", "bmm", "mm", "baddbmm"
FUSED = SDPA, F.multi_head_attention_forward


@pickled
class Operand(nn.Module):
    """It passes an operand on, which makes that the input of a layer like any other.

    Queries, keys and values come as (batch, tokens, heads * width), as from a Linear.
    """

    def __init__(self, role: str) -> None:
        super().__init__()
        self.role = role

    def forward(self, x: Tensor) -> Tensor:
        return x


@pickled
class Operands(nn.Module):
    """`kinds` has the kind of each product, in the order in which a call of the owner runs them."""

    def __init__(self, kinds: list[str]) -> None:
        super().__init__()
        self.kinds: list[str] = []
        for index, kind in enumerate(kinds):
            self.put(index, kind)

    def put(self, index: int, kind: str) -> None:
        self.kinds += [FLOAT] * (index + 1 - len(self.kinds))
        for role in ROLES[self.kinds[index]]:
            delattr(self, f"{role}_{index}")
        self.kinds[index] = kind
        for role in ROLES[kind]:
            self.add_module(f"{role}_{index}", Operand(role).train(self.training))

    def of(self, index: int) -> list[Any]:
        return [getattr(self, f"{role}_{index}") for role in ROLES[self.kinds[index]]]

    def rounded(self, index: int, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The operands of ``a @ b``."""
        if (kind := self.kinds[index]) == FLOAT:
            return a, b
        left, right = self.of(index)
        if kind == SCORES:
            # One rotation of both changes no score, and spreads a large channel over its head.
            a, keys = _rotated(a), _rotated(b.transpose(-2, -1))
            return _by_token(left, a), _by_token(right, keys).transpose(-2, -1)
        return (_by_row(left, a), _by_token(right, b)) if kind == MIX else (left(a), right(b))


def _rotated(x: Tensor) -> Tensor:
    width = rotation_width(int(x.shape[-1]))
    matrix = hadamard(torch.eye(width, dtype=compute_dtype(x.dtype), device=x.device), width)
    return (x.unflatten(-1, (-1, width)) @ matrix.to(x.dtype)).flatten(-2)


def _by_token(operand: Operand, x: Tensor) -> Tensor:
    if x.dim() != 4:
        return operand(x)
    tokens = x.transpose(1, 2)
    return operand(tokens.flatten(2)).reshape(tokens.shape).transpose(1, 2)


def _by_row(operand: Operand, p: Tensor) -> Tensor:
    """Rounds exp(score - max), which a softmax has before it divides, and divides afterwards.

    So a row uses all levels however many keys it has, and keeps its sum.
    """
    if not p.shape[-1]:
        return p
    top = p.detach().abs().amax(-1, keepdim=True)
    rounded = operand(p / top.masked_fill(top == 0, 1)).masked_fill(p == 0, 0)
    total = rounded.abs().sum(-1, keepdim=True)
    return rounded * (p.abs().sum(-1, keepdim=True) / total.masked_fill(total == 0, 1))


def positional(names: tuple[str, ...], args: Any, kwargs: Any) -> list[Any]:
    """The first arguments of a call, which have these keywords."""
    return [*args[: len(names)], *[kwargs[name] for name in names[len(args) :]]]


def operands_of(module: nn.Module) -> Any:
    found = module._modules.get(OPERANDS)
    return found if isinstance(found, Operands) else None


class Call:
    """One call of a module. It tells the module's products apart by their order."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.count = module, name, 0

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is SDPA:
            return self._attend(*args, **kwargs)
        if func in FUSED:
            return attention.multi_head(self.rounded, *args, **kwargs)
        if func not in MATMULS:
            return func(*args, **kwargs)
        names = MATMULS[func]
        *first, a, b = positional(names, args, kwargs)
        rest = {name: value for name, value in kwargs.items() if name not in names}
        return func(*first, *self.rounded(None, a, b), *args[len(names) :], **rest)

    def rounded(self, kind: str | None, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """`kind` is None unless the function tells it."""
        index, operands = self.count, operands_of(self.module)
        self.count += 1
        if index >= len(operands.kinds) or (kind and operands.kinds[index] not in (kind, FLOAT)):
            raise self.out_of_order()
        return operands.rounded(index, a, b)

    def out_of_order(self) -> RuntimeError:
        return RuntimeError(
            f"{f'module {self.name!r}' if self.name else 'the model'} runs other products than in "
            "earlier batches, and they are told apart by their order. Calibrate on such inputs "
            "too, give each product a module of its own, or leave them float with skip=."
        )

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Tensor:
        groups, shape = getattr(self.module, "num_key_value_groups", 1), query.shape
        heads = getattr(getattr(self.module, "config", None), "num_attention_heads", None)
        # For a single token, transformers passes the heads that share a key as if they were tokens.
        is_packed = groups > 1 and len(shape) == 4 and shape[1] * groups == heads
        if is_packed:
            query, options["enable_gqa"] = query.flatten(1, 2)[:, :, None], True
            if attn_mask is not None and attn_mask.shape[1] > 1:
                attn_mask = attn_mask.flatten(1, 2)[:, :, None]
        inputs = query, key, value, attn_mask
        out = attention.scaled_dot_product(self.rounded, *inputs, *rest, **options)[0]
        return out.reshape(-1, *shape[1:3], out.shape[-1]) if is_packed else out
