"""Accuracy against bytes sent: two ranks train a small residual net on Fashion-MNIST."""

import argparse
import statistics
from pathlib import Path
from unittest import mock

import fashion
import hooks
import timing
import torch
import torch.distributed as dist
from networks import small_resnet

from nuq_observers import compress

PEERS = hooks.PLAIN, hooks.HALF, hooks.POWER
OURS = [name for name in compress.METHODS if name != "none"]
NAMES = [*PEERS, *OURS, *(f"{name}, with zero" for name in ("q", "qinf", "nuq"))]
WITH_THREE_SEEDS = hooks.PLAIN, "rotated", "optimal"


def train(
    name: str, seed: int, steps: int, data: tuple[fashion.Dataset, ...]
) -> tuple[float, float]:
    """The accuracy, and the bits that a rank sends for each parameter and step."""
    torch.manual_seed(seed)
    model, reduced, all_reduce = small_resnet(), [], dist.all_reduce
    ddp, state = hooks.wrap(model, name, warm_up=10)

    def counting(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        reduced.append(tensor.nbytes)  # Between two ranks, each sends as much as it reduces.
        return all_reduce(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", counting):
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        fashion.train(ddp, data[0], optimizer, steps, seed, slice(dist.get_rank(), None, 2))
    sent = sum(reduced) + getattr(state, "bytes_sent", 0)
    return fashion.accuracy(model, data[1]), 8 * sent / steps / sum(
        p.numel() for p in model.parameters()
    )


def job(arguments: argparse.Namespace) -> None:
    data, rows = fashion.load(arguments.data), []
    for name in arguments.methods:
        seeds = range(3 if name in WITH_THREE_SEEDS else 1)
        accuracies, bits = zip(
            *(train(name, seed, arguments.steps, data) for seed in seeds), strict=True
        )
        rows.append([name, timing.spread(accuracies), f"{statistics.mean(bits):.2f}"])
    if dist.get_rank() == 0:
        timing.print_table(["", "Test accuracy, %", "Bits sent"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    parser.add_argument("--steps", type=int, default=940)
    parser.add_argument("--methods", nargs="+", choices=NAMES, default=NAMES)
    arguments = parser.parse_args()
    timing.set_up()
    hooks.launch(2, job, arguments)


if __name__ == "__main__":
    main()
