"""Accuracy against bytes sent: two ranks train a small residual net on Fashion-MNIST."""

import argparse
import json
import statistics
from pathlib import Path
from unittest import mock

import fashion
import hooks
import timing
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from networks import small_resnet

from nuq_observers import compress

PEERS = hooks.PLAIN, hooks.HALF, hooks.POWER
OURS = [name for name in compress.METHODS if name != "none"]
NAMES = [*PEERS, *OURS, *(f"{name}, with zero" for name in ("q", "qinf", "nuq"))]
WITH_THREE_SEEDS = hooks.PLAIN, "rotated", "optimal"
Results = dict[str, dict[str, list[float]]]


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
    data, results = fashion.load(arguments.data), {}
    for name in NAMES:
        seeds = range(3 if name in WITH_THREE_SEEDS else 1)
        accuracies, bits = zip(
            *(train(name, seed, arguments.steps, data) for seed in seeds), strict=True
        )
        results[name] = {"accuracy": accuracies, "bits": bits}
        if dist.get_rank() == 0:
            arguments.results.write_text(json.dumps(results))


def plot(results: Results, path: Path) -> None:
    """A row for each method, as many send the same number of bits."""
    names = sorted(results, key=lambda name: statistics.mean(results[name]["accuracy"]))
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for row, name in enumerate(names):
        colour, marker = ("#D55E00", "s") if name in PEERS else ("#0072B2", "o")
        for ax, key in zip(axes, ("accuracy", "bits"), strict=True):
            ax.plot(statistics.mean(results[name][key]), row, marker, color=colour)
    axes[0].axvline(statistics.mean(results[hooks.PLAIN]["accuracy"]), color="#D55E00", linewidth=1)
    axes[0].set(xlabel="Test accuracy, %", yticks=range(len(names)), yticklabels=names)
    axes[1].set_xscale("log", base=2)
    axes[1].set(xlabel="Bits sent for each parameter and step")
    axes[1].xaxis.set_major_formatter("{x:g}")
    for ax in axes:
        ax.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    parser.add_argument("--steps", type=int, default=940)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    arguments = parser.parse_args()
    timing.set_up()
    arguments.output.mkdir(parents=True, exist_ok=True)
    arguments.results = arguments.output / "compression.json"
    hooks.launch(2, job, arguments)
    results = json.loads(arguments.results.read_text())
    rows = (
        [name, timing.spread(own["accuracy"]), f"{statistics.mean(own['bits']):.2f}"]
        for name, own in results.items()
    )
    timing.print_table(["", "Test accuracy, %", "Bits sent"], rows)
    plot(results, arguments.output / "compression.png")


if __name__ == "__main__":
    main()
