"""Exchanges statistics among the ranks of a data-parallel job."""

import contextlib
import contextvars
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

from nuq_observers._support.devices import host_bytes

Item = TypeVar("Item")

_UNCHOSEN = object()
_group: contextvars.ContextVar[Any] = contextvars.ContextVar("group", default=_UNCHOSEN)


@contextlib.contextmanager
def merge_across(group: "dist.ProcessGroup | None") -> Iterator[None]:
    """Within this context, statistics merge across `group`. None keeps them to this process.

    Whatever fits levels to data is then a collective call, which every rank of the group must make
    on a replica of one model. With NCCL, each must have called `torch.cuda.set_device` before it.
    Outside it, post-training quantization is local, and QAT merges across all replicas.
    """
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


def by_default(group: "dist.ProcessGroup | None") -> contextlib.AbstractContextManager[None]:
    """`merge_across`, unless the user has chosen."""
    return merge_across(_group.get() if is_chosen() else group)


def is_chosen() -> bool:
    return _group.get() is not _UNCHOSEN


def everyone() -> "dist.ProcessGroup | None":
    return dist.group.WORLD if dist.is_available() else None


def among_replicas(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Merges across the user's group, or else that of a DDP or FSDP2 model, or else not at all."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return by_default(module.process_group)
    if any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
        return by_default(everyone())
    require_replicas(model.parameters())
    return by_default(None)


def require_replicas(tensors: Iterable[Tensor]) -> None:
    """The statistics of one model would spoil the levels of another."""
    if not are_several():
        return
    own = [(t.shape, None if t.is_meta else zlib.crc32(host_bytes(t))) for t in tensors]
    gathered = gather("the model", own)
    shapes = {tuple(shape for shape, _ in other) for other in gathered}
    # An offloaded tensor has no values here.
    sums = ({crc for _, crc in same} - {None} for same in zip(*gathered, strict=True))
    if len(shapes) > 1 or any(len(found) > 1 for found in sums):
        raise ValueError(
            "the ranks hold different models, and only replicas of one can merge their statistics. "
            "Give them the same weights, or make this call outside nuq.merge_across."
        )


def fingerprint(model: nn.Module | None) -> int | None:
    """Cheap, and the same in replicas. None if there is no telling, as in a sharded model."""
    if model is None or getattr(model, "_is_fsdp_managed_module", False):
        return None
    first = next((p for p in model.parameters() if p.requires_grad), None)
    if type(first) is not nn.Parameter or first.is_meta:
        return None
    return zlib.crc32(host_bytes(first.detach().flatten()[:: first.numel() // 4096 | 1]))


def are_several() -> bool:
    return _group.get() not in (None, _UNCHOSEN) and dist.get_world_size(_group.get()) > 1


def gather(purpose: str, item: Item) -> list[Item]:
    """Every rank's `item`, in the order of the ranks. Its tensors should be on the CPU."""
    if not are_several():
        return [item]
    gathered: list[Any] = [None] * dist.get_world_size(_group.get())
    dist.all_gather_object(gathered, (purpose, item), _group.get())
    if others := {other for other, _ in gathered} - {purpose}:
        raise RuntimeError(
            f"this rank merges {purpose} while another merges {min(others)}. All ranks must run "
            "the same layers, or work alone inside nuq.merge_across(None)."
        )
    return [other for _, other in gathered]


def broadcast(item: Item, rank: int) -> Item:
    """The `item` of that rank of the group. Its tensors should be on the CPU."""
    box = [item]
    dist.broadcast_object_list(box, group=_group.get(), group_src=rank)
    return box[0]


def copy_from_first(tensor: Tensor) -> None:
    _in_place(functools.partial(dist.broadcast, group_src=0), tensor)


def place() -> tuple[int, int]:
    """This rank's number, and how many there are."""
    if not are_several():
        return 0, 1
    return dist.get_rank(_group.get()), dist.get_world_size(_group.get())


def add_up(tensor: Tensor) -> None:
    """Sums a tensor over the ranks, in place."""
    _in_place(dist.all_reduce, tensor)


def _in_place(collective: Callable[..., Any], tensor: Tensor) -> None:
    """A tensor that the group cannot carry, as NCCL cannot a CPU's, goes by the current device."""
    if not are_several():
        return
    backends = dist.get_backend_config(_group.get())  # Such as "cpu:gloo,cuda:nccl".
    devices = [pair.partition(":")[0] for pair in backends.split(",")]
    carried = tensor if tensor.device.type in devices else tensor.to(devices[0])
    collective(carried, group=_group.get())
    if carried is not tensor:
        tensor.copy_(carried)
