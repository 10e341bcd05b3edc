"""How much memory calibration may take on this machine, and giving it back."""

import ctypes
import os
import platform
from pathlib import Path

import numpy as np
import torch

from nuq_observers._support.devices import is_cuda

_SHARE = 0.75  # The rest is for the packed model, and for whatever else runs.
_SLACK = 128 << 20
# A container's limit and the line of its statistics that counts its own memory, in both versions.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def default_budget(device: torch.device | None) -> int:
    if device is not None and is_cuda(device):
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(_SHARE * (torch.cuda.mem_get_info(device)[0] + cached))
    import psutil

    free = min([psutil.virtual_memory().available, *_room_in_container()])
    return max(int(_SHARE * free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))), 1)


class Trimmer:
    """Has glibc return freed memory, whenever the process has grown by `slack` bytes.

    It seldom reuses the holes that tensors leave, so the process would grow with every layer.
    """

    def __init__(self, slack: int = _SLACK) -> None:
        import psutil

        self.slack, self.process = min(slack, _SLACK), psutil.Process()
        self.size = self.process.memory_info().rss
        self.libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

    def __call__(self) -> None:
        size = self.process.memory_info().rss
        if self.libc is not None and size > self.size + self.slack:
            self.libc.malloc_trim(0)
            self.size = self.process.memory_info().rss
        self.size = min(self.size, size)


class ExhaustedError(torch.OutOfMemoryError):
    """It says what ran out of memory, and what to lower."""


def check_not_exhausted(error: BaseException, work: str) -> None:
    """For a handler, which must not take a lack of memory for a fault of the model or its data."""
    if isinstance(error, ExhaustedError):
        raise error
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in str(error):
        raise ExhaustedError(
            f"{work} ran out of memory. Use smaller batches, or in calibration a lower "
            f"memory_budget. Torch says: {error}"
        ) from error


def gib(size: float) -> str:
    return f"{np.format_float_positional(size / 2**30, 3, fractional=False, trim='-')} GiB"


def _room_in_container() -> list[int]:
    rooms = []
    for folder, limit_name, used_name in _CGROUPS:
        limit, statistics = Path(folder, limit_name), Path(folder, "memory.stat")
        if not (limit.is_file() and statistics.is_file()):
            continue
        if (most := limit.read_text().strip()) != "max":
            used = dict(line.split() for line in statistics.read_text().splitlines())
            rooms.append(int(most) - int(used.get(used_name, 0)))
    return rooms
