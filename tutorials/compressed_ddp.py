"""Data-parallel training with gradients of 3 bits. Needs scikit-learn:

    torchrun --standalone --nproc-per-node=2 tutorials/compressed_ddp.py [--method optimal]

It saves a checkpoint after each epoch, and goes on from it with --resume.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from qat_apot import digits, report
from torch import nn

from nuq_observers import compress


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--method", default="rotated", choices=("rotated", "optimal", "alq", "qinf")
    )
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    # With "nccl", call torch.cuda.set_device(local_rank) before this.
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    training, test = digits()
    # Every rank must take the same number of steps.
    images, labels = (part[: len(part) // ranks * ranks][rank::ranks] for part in training)

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))
    ddp = nn.parallel.DistributedDataParallel(model)
    state = compress.HookState(compress.create(arguments.method, bits=3))
    ddp.register_comm_hook(state, compress.hook)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    # Residuals and fitted levels differ from rank to rank, so each has a file of its own.
    arguments.output.mkdir(parents=True, exist_ok=True)
    path, first = arguments.output / f"compressed-{rank}.pt", 0
    parts = {"model": model, "optimizer": optimizer, "hook": state}
    if arguments.resume:
        saved = torch.load(path, weights_only=True)
        first = saved["epochs"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(first, arguments.epochs):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(ddp(images[batch]), labels[batch]).backward()
            optimizer.step()
        torch.save(
            {name: part.state_dict() for name, part in parts.items()} | {"epochs": epoch + 1}, path
        )

    if rank == 0:
        report(arguments.method, model, test)
        # A ring all-reduce sends each rank's share twice.
        plain = 2 * (ranks - 1) / ranks * sum(p.nbytes for p in model.parameters()) * state.steps
        print(f"sent {state.bytes_sent} bytes, {plain / max(state.bytes_sent, 1):.1f} times fewer")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
