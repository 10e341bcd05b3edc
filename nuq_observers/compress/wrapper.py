"""What the hook must know of DDP, which hands it nothing but buckets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from nuq_observers._support import interpreter


def find_wrapper(state: object, parameter: Tensor) -> Any:
    """The DDP module that averages `parameter`, if there is one."""

    def averages(ddp: Any) -> bool:
        is_hooked = bool(getattr(ddp, "_comm_hooks", None))
        return is_hooked and any(p is parameter for p in ddp.parameters())

    found = interpreter.instances(DistributedDataParallel, averages)
    # A hook of the user's may call ours, and be registered with another state.
    return min(found, key=lambda ddp: ddp._comm_hooks[0][1] is not state, default=None)


def after_backward(callback: Callable[[], None]) -> bool:
    """Runs it before DDP waits for the buckets. False outside a pass, as after `join()`."""
    try:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    except RuntimeError:
        return False
    return True
