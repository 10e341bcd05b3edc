"""Exchanges statistics among the ranks of a data-parallel job."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")

_EVERY_RANK = object()
_group: contextvars.ContextVar[Any] = contextvars.ContextVar("group", default=_EVERY_RANK)


@contextlib.contextmanager
def merge_across(group: "dist.ProcessGroup | None") -> Iterator[None]:
    """Within this context, statistics merge across `group`. None keeps them to this process.

    Outside it they merge across all ranks, once torch.distributed is initialised. Whatever fits
    levels to calibration or training data is then a collective call, which every rank must make.
    With NCCL, each rank must have called `torch.cuda.set_device` before it.
    """
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


def by_default(group: "dist.ProcessGroup") -> contextlib.AbstractContextManager[None]:
    """`merge_across`, unless the user has chosen."""
    return merge_across(group if _group.get() is _EVERY_RANK else _group.get())


def are_several() -> bool:
    if _group.get() is None or not (dist.is_available() and dist.is_initialized()):
        return False
    return dist.get_world_size(_process_group()) > 1


def gather(purpose: str, item: Item) -> list[Item]:
    """Every rank's `item`, in the order of the ranks. Its tensors should be on the CPU."""
    if not are_several():
        return [item]
    gathered: list[Any] = [None] * dist.get_world_size(_process_group())
    dist.all_gather_object(gathered, (purpose, item), _process_group())
    if others := {other for other, _ in gathered} - {purpose}:
        raise RuntimeError(
            f"this rank merges {purpose} while another merges {min(others)}. All ranks must run "
            "the same layers, or work alone inside nuq.merge_across(None)."
        )
    return [other for _, other in gathered]


def broadcast(item: Item, rank: int) -> Item:
    """The `item` of that rank of the group. Its tensors should be on the CPU."""
    box = [item]
    dist.broadcast_object_list(box, group=_process_group(), group_src=rank)
    return box[0]


def copy_from_first(tensor: Tensor) -> None:
    _in_place(functools.partial(dist.broadcast, group_src=0), tensor)


def place() -> tuple[int, int]:
    """This rank's number, and how many there are."""
    if not are_several():
        return 0, 1
    return dist.get_rank(_process_group()), dist.get_world_size(_process_group())


def add_up(tensor: Tensor) -> None:
    """Sums a tensor over the ranks, in place."""
    _in_place(dist.all_reduce, tensor)


def _in_place(collective: Callable[..., Any], tensor: Tensor) -> None:
    """A tensor that the group cannot carry, as NCCL cannot a CPU's, goes by the current device."""
    if not are_several():
        return
    backends = dist.get_backend_config(_process_group())  # Such as "cpu:gloo,cuda:nccl".
    devices = [pair.partition(":")[0] for pair in backends.split(",")]
    carried = tensor if tensor.device.type in devices else tensor.to(devices[0])
    collective(carried, group=_process_group())
    if carried is not tensor:
        tensor.copy_(carried)


def _process_group() -> Any:
    return None if _group.get() is _EVERY_RANK else _group.get()
