"""Tells the host, without a wait, that nothing has written to a tensor on a GPU.

A tensor's version misses writes through `.data`, which tools for averaging make. Memory that is
marked as copy-on-write loses that mark when anything takes it for writing, by any of its names.
"""

import contextlib

from torch import Tensor

from nuq_observers._support import torch_c
from nuq_observers._support.devices import is_cuda


def seal(tensor: Tensor) -> None:
    """Other devices, and memory that torch does not own, stay unsealed."""
    if not tensor.is_cpu and is_cuda(tensor.device):
        with contextlib.suppress(RuntimeError):
            torch_c.lazy_clone(tensor)  # With the clone gone, a write has nothing to copy.


def is_sealed(tensor: Tensor) -> bool:
    return not tensor.is_cpu and type(tensor) is Tensor and torch_c.is_copy_on_write(tensor)
