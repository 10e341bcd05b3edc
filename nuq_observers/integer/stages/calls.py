"""Elementwise functions of one tensor, as data, and their values on a table's levels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from nuq_observers.integer.tables import LEAST_STEP

WIDEST = 2**15 - 1  # Of the integers that the C's fast kernels take.
_HOMOGENEOUS = "relu", "leaky_relu", "neg", "abs", "mul"


class Call(NamedTuple):
    """An elementwise ATen operator by its name. Arguments may be other calls, or `ARGUMENT`."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def inner(self) -> Iterator["Call"]:
        return (item for item in (*self.args, *self.kwargs.values()) if isinstance(item, Call))


ARGUMENT = Call("", (), {})


def evaluate(call: Call, x: Tensor, known: dict[int, Tensor] | None = None) -> Tensor:
    known = {} if known is None else known
    if call.name and id(call) not in known:
        args, kwargs = pytree.tree_map_only(
            Call,
            lambda inner: evaluate(inner, x, known),
            (call.args, call.kwargs),
            is_leaf=lambda item: isinstance(item, Call),
        )
        known[id(call)] = getattr(torch.ops.aten, call.name)(*args, **kwargs)
    return known[id(call)] if call.name else x


def passes_scales(call: Call) -> bool:
    """Whether ``f(s * x)`` is ``s * f(x)`` for every positive s."""
    if not call.name:
        return True
    inner = list(call.inner())
    return call.name in _HOMOGENEOUS and len(inner) == 1 and passes_scales(inner[0])


def is_straight(call: Call) -> bool:
    """Whether it would pass scales but for constants, as those of ``(x - mean) / std``."""
    if not call.name:
        return True
    inner = [own for own in call.inner() if own.name != "full_like"]
    is_line = call.name in ("add", "sub", "rsub") or (call.name == "div" and call.args[0] in inner)
    return (is_line or call.name in _HOMOGENEOUS) and len(inner) == 1 and is_straight(inner[0])


def on_levels(name: str, call: Call, levels: Tensor) -> Tensor:
    values = evaluate(call, levels)
    if values.isnan().any():
        level = levels[values.isnan()][0]
        raise ValueError(f"{name!r} gives NaN for {level:g}, which is a level of its input")
    return values


def in_one_step(values: list[Tensor], steps: int) -> tuple[list[Tensor], Tensor]:
    step = (torch.cat(values).abs().max() / steps).clamp(min=LEAST_STEP)
    return [(each / step).round().long() for each in values], step
