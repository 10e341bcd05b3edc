"""Reads a node of an exported graph: what it is and its pooling windows."""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from nuq_observers.integer.operators import Shape, Window
from nuq_observers.nn.names import join

BATCH = 2  # With one sample, a reshape would not show which dimension is the batch.
RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
VIEWS = {
    *("slice", "select", "narrow", "expand", "expand_as"),
    *("chunk", "split", "split_with_sizes", "tensor_split", "unbind"),
}
LAYERS = {"linear", "conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"}
_MAY_ALIAS = {
    *RESHAPES,
    *VIEWS,
    *("permute", "transpose", "detach", "alias", "contiguous", "to", "dropout", "feature_dropout"),
    "getitem",
}


class UnsupportedError(Exception):
    pass


def owner_of(node: fx.Node) -> tuple[str, str]:
    """The name and the class of the innermost module."""
    return [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]


def name_of(node: fx.Node) -> str:
    name, cls = owner_of(node)
    is_layer = str(cls).startswith("torch.nn.") or kind_of(node) in LAYERS
    is_layer &= kind_of(node) != "pad" or "Pad" in str(cls)  # A convolution may pad first.
    return name if name and is_layer else join(name, kind_of(node))


def kind_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].removesuffix("_")


def shape_of(node: fx.Node) -> Shape:
    return sample_shape(pytree.tree_leaves(node.meta["val"])[0])


def sample_shape(batch: Any) -> Shape:
    shape = tuple(getattr(batch, "shape", ()))
    if shape[:1] != (BATCH,) or len(shape) < 2 or 0 in shape:
        raise UnsupportedError(
            "its result is not a batch of samples, with the batch first and at least one more "
            "dimension"
        )
    return shape[1:]


def dtype_of(node: Any) -> torch.dtype:
    return node.meta["val"].dtype


def writes(node: fx.Node) -> bool:
    return getattr(getattr(node.target, "_schema", None), "is_mutable", False)


def changes_a_view(write: fx.Node) -> bool:
    """Whether another tensor on the memory that `write` changes is used afterwards."""

    def shares(node: fx.Node) -> bool:
        return kind_of(node) in _MAY_ALIAS or writes(node)

    root: Any = write
    while shares(root):
        root = root.args[0]
    sharers = {root}
    for node in write.graph.nodes:
        if node < write and shares(node) and node.args[0] in sharers:
            sharers.add(node)
    return any(user > write for node in sharers for user in node.users)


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
