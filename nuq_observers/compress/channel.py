"""A second connection among a group's ranks, apart from the model's and DDP's own calls.

It constructs a backend of the group's kind itself, as no public call is safe here. `new_group`
needs the ranks outside the group too, is never freed, and hangs if the ranks have made different
numbers of local groups. Up to torch 2.13, gloo's `split_group` hangs too.
"""

import collections
import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_COUNTS: Any = collections.defaultdict(itertools.count)


class Channel:
    """Making one only takes its name, in the order of the calls. Its first use connects it."""

    def __init__(self, group: Any) -> None:
        parent: Any = dist.group.WORLD if group is None else group
        self._group, self.rank, self.world = parent, parent.rank(), parent.size()
        self._name = f"nuq_observers/{next(_COUNTS[parent.group_name])}"
        self._backend: Any = None

    def all_to_all(self, incoming: Tensor, outgoing: Tensor, *lengths: list[int]) -> None:
        if self._backend is None:
            self._backend = self._connect(outgoing.device)
            # Ranks collect garbage at different times, and unlike `shutdown` this waits for none.
            weakref.finalize(self, self._backend.abort)
        self._backend.alltoall_base(incoming, outgoing, *lengths or ([], [])).wait()

    def _connect(self, device: torch.device) -> Any:
        like = self._group._get_backend(device)
        like = getattr(like, "wrapped_pg", like)  # Under TORCH_DISTRIBUTED_DEBUG.
        # A store serves one waiting thread at a time, so this one takes its own.
        store = dist.PrefixStore(self._name, self._group.get_group_store().clone())
        if isinstance(like, dist.ProcessGroupGloo):
            return type(like)(store, self.rank, self.world, like.options._timeout)
        options = type(like.options)()
        options._timeout, options.group_name = like.options._timeout, self._name
        options.global_ranks_in_group = dist.get_process_group_ranks(self._group)
        backend = type(like)(store, self.rank, self.world, options)
        backend.eager_connect_single_device(device)
        return backend
