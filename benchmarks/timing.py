"""Fair timing for the benchmark scripts."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

import nuq_observers as nuq

THREADS = 2


def set_up() -> None:
    """Fixes the thread count, warms the allocator, and prints what the figures were measured on."""
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    if platform.libc_ver()[0] == "glibc":
        # glibc returns large blocks to the system, and page faults would then hide everything.
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
    print(f"{_processor()}, {THREADS} threads, torch {torch.__version__}, {nuq.backend()}\n")


def race(contenders: dict[str, Callable[[], object]], seconds: float = 2.0) -> dict[str, float]:
    """The median time of each contender. They take turns, so that noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for run in contenders.values():
        run()
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < 5 or time.perf_counter() < deadline:
        rounds += 1
        for name, run in contenders.items():
            run()  # Each is timed on the caches that it leaves, not on its predecessor's.
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()
