"""Step time on a link of 1 Gbit/s, and the bytes that cross it. Needs Linux, root and iproute2.

The link is the loopback of a network namespace that the script makes for itself.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import hooks
import timing
import torch
import torch.distributed as dist
from torch import nn

NAMES = hooks.PLAIN, hooks.HALF, hooks.POWER, "rotated", "optimal", "top_k"
WIDTH, LAYERS, BATCH = 1024, 8, 16


def bytes_on_link() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if "lo:" in line)


def measure(name: str, steps: int) -> tuple[float, float]:
    """The seconds of a step, and the megabytes that a rank sends in one, with TCP's own."""
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.GELU())))
    (ddp, _), optimizer = hooks.wrap(model, name), torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(dist.get_rank())

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.mse_loss(ddp(x := torch.randn(BATCH, WIDTH)), x).backward()
        optimizer.step()
        return time.perf_counter() - start

    for _ in range(3):
        step()
    dist.barrier()
    before = bytes_on_link()
    dist.barrier()
    seconds = statistics.median(step() for _ in range(steps))
    dist.barrier()
    return seconds, (bytes_on_link() - before) / steps / dist.get_world_size() / 1e6


def job(timed: bool) -> None:
    results = {name: measure(name, 9 if timed else 1) for name in NAMES}
    if dist.get_rank() == 0:
        plain = results[hooks.PLAIN][0]
        rows = (
            [name, f"{size:.2f}", *[f"{1000 * seconds:.0f}", f"{plain / seconds:.1f}"] * timed]
            for name, (seconds, size) in results.items()
        )
        header = [f"{dist.get_world_size()} ranks", "MB from a rank"]
        timing.print_table(header + ["Step, ms", "Times faster"] * timed, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outside", help=argparse.SUPPRESS)
    outside, own = parser.parse_args().outside, os.readlink("/proc/self/ns/net")  # noqa: PTH115
    if outside in (None, own):  # Never touch the machine's own loopback.
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, f"--outside={own}"])
    timing.set_up()
    sys.stdout.flush()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for ranks in (4, 8):
        hooks.launch(ranks, job, False)
    limit = "tbf", "rate", "1gbit", "burst", "256kb", "latency", "100ms"
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
    hooks.launch(2, job, True)


if __name__ == "__main__":
    main()
