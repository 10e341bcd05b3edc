"""Ranks on one machine, and the communication hooks to compare on them."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from nuq_observers import compress

PLAIN, HALF, POWER = "All-reduce", "torch's fp16", "torch's PowerSGD"
_WHOLE = {"bucket_uniform": {"num_levels": 8}, "qsgd": {"n": 3}, "sparse": {"p": 0.1}}


def launch(ranks: int, job: Callable[..., None], *arguments: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (ranks, f"file://{folder}/store", job, arguments), ranks)


def _rank(rank: int, ranks: int, store: str, job: Callable[..., None], arguments: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    job(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def wrap(model: nn.Module, name: str, warm_up: int = 2) -> tuple[nn.Module, Any]:
    """`model` in DDP, and its hook's state. Our methods take about 3 bits where they can."""
    # Over gloo, PowerSGD's calls for several buckets can cross each other.
    options = {"bucket_cap_mb": 1024} if name == POWER else {}
    ddp = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, **options)
    state, hook = (
        None,
        {PLAIN: default_hooks.allreduce_hook, HALF: default_hooks.fp16_compress_hook}.get(name),
    )
    if name == POWER:
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=warm_up)
        hook = powerSGD_hook.powerSGD_hook
    elif hook is None:
        method, _, zero = name.partition(", ")
        sizes = {} if method in ("top_k", "one_bit") else _WHOLE.get(method, {"bits": 3})
        table = {"zero": bool(zero)} if method in ("q", "qinf", "nuq") else {}
        compressor = compress.create(method, **sizes, **table)
        state, hook = compress.HookState(compressor), compress.hook
    ddp.register_comm_hook(state, hook)
    return ddp, state
