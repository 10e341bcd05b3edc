"""What the hook must know of DDP, which hands it nothing but buckets."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def find_wrapper(state: object, parameter: Tensor) -> Any:
    """The DDP module that averages `parameter`, if there is one."""
    wrapper = _search(state, parameter)
    if wrapper is None and gc.get_freeze_count():  # The search does not see frozen objects.
        gc.unfreeze()
        wrapper = _search(state, parameter)
        gc.freeze()
    return wrapper


def _search(state: object, parameter: Tensor) -> Any:
    classes = [DistributedDataParallel]
    for cls in classes:
        classes += cls.__subclasses__()
    found: list[Any] = [item for item in gc.get_referrers(*classes) if type(item) in classes]
    hooked = [ddp for ddp in found if getattr(ddp, "_comm_hooks", None)]
    # A hook of the user's may call ours, and be registered with another state.
    hooked.sort(key=lambda ddp: ddp._comm_hooks[0][1] is not state)
    return next((ddp for ddp in hooked if any(p is parameter for p in ddp.parameters())), None)


def after_backward(callback: Callable[[], None]) -> bool:
    """Runs it before DDP waits for the buckets. False outside a pass, as after `join()`."""
    try:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
    except RuntimeError:
        return False
    return True
