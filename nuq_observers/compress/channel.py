"""A second connection among a group's ranks, apart from the model's and DDP's own calls."""

import collections
import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_COUNTS: Any = collections.defaultdict(itertools.count)


class Channel:
    """Making one is a collective call, which each rank of `group` makes in the same order."""

    def __init__(self, group: Any, device: torch.device) -> None:
        parent: Any = dist.group.WORLD if group is None else group
        self.rank, self.world = parent.rank(), parent.size()
        backend = parent._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # Under TORCH_DISTRIBUTED_DEBUG.
        timeout = backend.options._timeout
        if dist.get_process_group_ranks(parent) == list(range(dist.get_world_size())):
            # `destroy_process_group` shuts this one down.
            self._group: Any = dist.new_group(timeout=timeout, backend=dist.get_backend(parent))
        else:
            self._group = _among_members(parent, type(backend), timeout, device)
            # Ranks collect garbage at different times, and unlike `shutdown` this waits for none.
            weakref.finalize(self, self._group.abort)

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, *lengths: list[int]) -> None:
        self._group.alltoall_base(incoming, outgoing, *lengths or ([], [])).wait()


def _among_members(group: Any, backend_class: Any, timeout: Any, device: torch.device) -> Any:
    """No public call serves a part of the ranks.

    `new_group` needs the other ranks too. With `use_local_synchronization` it hangs if the members
    belong to different numbers of groups, and up to torch 2.13 gloo's `split_group` hangs.
    """
    name = f"nuq_observers/{next(_COUNTS[group.group_name])}"
    place = dist.PrefixStore(name, group.get_group_store().clone()), group.rank(), group.size()
    if backend_class is dist.ProcessGroupGloo:
        return backend_class(*place, timeout)
    options = backend_class.Options()
    options._timeout = timeout
    backend = backend_class(*place, options)
    backend.eager_connect_single_device(device)
    return backend
