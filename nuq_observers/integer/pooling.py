"""The windows and spans of ATen's pooling operators, from their arguments."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers.integer.nodes import UnsupportedError
from nuq_observers.integer.operators import Shape, Window


def each(value: Any, dims: int) -> Any:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * dims if len(values) == 1 else values


def max_windows(kind: str, shape: Shape, given: Any) -> tuple[Window, ...]:
    dims = 1 + ("2d" in kind)
    if "adaptive" in kind:
        pairs = list(zip(shape[-dims:], each(given["output_size"], dims), strict=True))
        if any(length % count for length, count in pairs):
            raise UnsupportedError("its output's size does not divide its input's")
        return tuple(Window(length // count, length // count) for length, count in pairs)
    given = given | {"stride": given["stride"] or given["kernel_size"]}
    keys = "kernel_size", "stride", "dilation", "padding"
    return tuple(map(Window, *(each(given[key], dims) for key in keys)))


def spans_of(kind: str, shape: Shape, given: Any) -> tuple[list[Tensor], int]:
    """The spans of an average, read off what it makes of each input alone, and their divisor."""
    if "3d" in kind or given.get("divisor_override") is not None:
        raise UnsupportedError("it is in three dimensions, or has a divisor_override")
    dims, rank = 1 + ("2d" in kind), len(shape) + 1
    averaged = {dim % rank - rank for dim in given.get("dim") or range(rank)}
    if kind == "mean" and not averaged <= {-2, -1} - {-rank}:
        raise UnsupportedError("it averages over more than the last two dimensions")
    spans, divisor = [], 1
    for dim, length in zip((-2, -1), (1, 1, *shape)[-2:], strict=True):
        shares = torch.eye(length, dtype=torch.float64, device="cpu")
        if kind == "mean":
            shares = shares.mean(1, keepdim=True) if dim in averaged else shares
        elif -dim <= dims and "adaptive" in kind:
            shares = F.adaptive_avg_pool1d(shares, each(given["output_size"], dims)[dim])
        elif -dim <= dims:
            given = given | {"stride": given["stride"] or given["kernel_size"]}
            own = {key: each(given[key], dims)[dim] for key in ("kernel_size", "stride", "padding")}
            own |= {key: given[key] for key in ("ceil_mode", "count_include_pad")}
            shares = F.avg_pool1d(shares, **own)
        counts = (1 / shares.amax(0)).round().long()
        first, common = (shares > 0).long().argmax(0), math.lcm(*counts.tolist())
        spans.append(torch.stack([first, first + (shares > 0).sum(0), common // counts], 1))
        divisor *= common
    return spans, divisor
