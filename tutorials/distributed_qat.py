"""Quantization-aware training on several processes, with DDP or FSDP2. Needs scikit-learn:

    torchrun --standalone --nproc-per-node=2 tutorials/distributed_qat.py [--fsdp]

Each rank sees its own share of the data. At each refit their histograms merge, so all ranks round
onto the same levels.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from qat_apot import digits, report, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nuq_observers as nuq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fsdp", action="store_true", help="shard the weights too")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    arguments = parser.parse_args()
    # With "nccl", call torch.cuda.set_device(local_rank) before this.
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    training, test = digits()
    # Every rank must take the same number of steps.
    images, labels = (part[: len(part) // ranks * ranks][rank::ranks] for part in training)

    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    observer = nuq.OptimalObserver.with_args(bits=3)
    qconfig = nuq.qconfig(observer.with_args(axis=0), observer.with_args(momentum=0.1))
    prepared = nuq.prepare_qat(model, qconfig)  # Prepare first, and then wrap.
    if arguments.fsdp:
        wrapped = fully_shard(prepared, mesh=init_device_mesh("cpu", (ranks,)))
    else:
        wrapped = nn.parallel.DistributedDataParallel(prepared)
    train(wrapped, (images, labels), arguments.epochs, 1e-2)

    quantized = nuq.convert(wrapped)  # On every rank, as it gathers sharded weights.
    if rank == 0:
        report("converted", quantized, test)
        arguments.output.mkdir(parents=True, exist_ok=True)
        nuq.save(quantized, arguments.output / "distributed.safetensors")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
