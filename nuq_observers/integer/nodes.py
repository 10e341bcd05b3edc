"""What a node of an exported graph is, where it comes from, and why it may be refused."""

from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from nuq_observers.integer.operators import Shape
from nuq_observers.nn.names import join

BATCH = 2  # With one sample, a reshape would not show which dimension is the batch.
RESHAPES = {"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"}
_MAY_ALIAS = {
    *RESHAPES,
    *("permute", "transpose", "detach", "alias", "contiguous", "to", "dropout", "feature_dropout"),
}
_COVERED = (
    "Linear, Conv1d, Conv2d, BatchNorm, sums, cat, pooling, reshapes and elementwise functions of "
    "one tensor"
)


class UnsupportedError(Exception):
    pass


def refusal(node: fx.Node, reason: str = "") -> ValueError:
    target = getattr(node.target, "overloadpacket", node.target)
    where = f" in {owner!r}" if (owner := owner_of(node)[0]) else ""
    reason = f": {reason}" if reason else ""
    return ValueError(f"{target}{where} has no integer form{reason}. Those that do are {_COVERED}.")


def owner_of(node: fx.Node) -> tuple[str, str]:
    """The name and the class of the innermost module."""
    return [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]


def name_of(node: fx.Node) -> str:
    name, cls = owner_of(node)
    is_layer = str(cls).startswith("torch.nn.") or kind_of(node) in ("linear", "conv1d", "conv2d")
    return name if name and is_layer else join(name, kind_of(node))


def kind_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].removesuffix("_")


def shape_of(node: fx.Node) -> Shape:
    shape = tuple(pytree.tree_leaves(node.meta["val"])[0].shape)
    if shape[:1] != (BATCH,) or len(shape) < 2 or 0 in shape:
        raise UnsupportedError("its result is not a batch of samples")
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
