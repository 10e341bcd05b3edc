"""Fair timing for the benchmark scripts."""

import ctypes
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

import nuq_observers as nuq

THREADS = 2
MISSED_TARGET = 30  # An exit status that neither Python nor pytest gives.


def set_up(device: str = "cpu", threads: int = THREADS) -> None:
    """Fixes the thread count, warms the allocator, and prints what the figures were measured on."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    if platform.libc_ver()[0] == "glibc":
        # glibc returns large blocks to the system, and page faults would then hide everything.
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
    hardware = (
        f"{_processor()}, {threads} threads" if device == "cpu" else torch.cuda.get_device_name()
    )
    print(f"{hardware}, torch {torch.__version__}, {nuq.backend(device)}\n")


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


def race_on_gpu(contenders: dict[str, Callable[[], object]], calls: int = 20) -> dict[str, float]:
    """As `race`, for the device's time alone: each contender is replayed from a CUDA graph."""
    replays = {}
    for name, run in contenders.items():
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(calls):
                run()
        replays[name] = lambda graph=graph: (graph.replay(), torch.cuda.synchronize())
    return {name: seconds / calls for name, seconds in race(replays, 0.3).items()}


def peak_memory(run: Callable[[], object]) -> int:
    """How many bytes of resident memory `run` adds at its peak. It needs Linux."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    run()
    return resident("VmHWM") - before


def resident(field: str, process: object = "self") -> int:
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def spread(values: Sequence[float]) -> str:
    """The mean over seeds, and their range."""
    mean = f"{statistics.mean(values):.2f}"
    return f"{mean} ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else mean


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def report_targets(targets: dict[str, tuple[float, float]], binding: bool) -> None:
    """Each is a measured ratio, and the least that it should be. A binding miss ends the script."""
    rows = [
        [name, f"{measured:.2f}", f"{least:.2f}", "met" if measured >= least else "missed"]
        for name, (measured, least) in targets.items()
    ]
    print_table(["Target on a GPU", "Measured", "At least", ""], rows)
    if binding and any(row[-1] == "missed" for row in rows):
        sys.exit(MISSED_TARGET)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    # Virtual machines hide the model, but not the generation.
    families = [line.split(":")[1].strip() for line in lines if line.startswith("cpu family")]
    return f"{names[0]} (family {families[0]})" if names and families else platform.machine()
