"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), as Debian packages it."""

import gzip
from pathlib import Path

import torch
from torch import Tensor, nn

FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH = 128
Dataset = tuple[Tensor, Tensor]


def load(folder: Path = FOLDER) -> tuple[Dataset, Dataset]:
    """The training set and the test set."""

    def read(name: str, header: int) -> Tensor:
        if not (path := folder / f"{name}-ubyte.gz").is_file():
            raise SystemExit(f"{path} is missing: install the package dataset-fashion-mnist")
        return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8)[
            header:
        ]

    training, test = (
        (
            read(f"{part}-images-idx3", 16).view(-1, 1, 28, 28) / 255,
            read(f"{part}-labels-idx1", 8).long(),
        )
        for part in ("train", "t10k")
    )
    return training, test


def train(
    model: nn.Module,
    data: Dataset,
    optimizer: torch.optim.Optimizer,
    steps: int,
    seed: int,
    share: slice = slice(None),
) -> None:
    """With a learning rate that falls to zero along a cosine. `share` is of each batch."""
    (images, labels), generator = data, torch.Generator().manual_seed(seed)
    epochs = [
        torch.randperm(len(labels), generator=generator)
        for _ in range(steps * BATCH // len(labels) + 1)
    ]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.train()
    for batch in torch.cat(epochs).split(BATCH)[:steps]:
        batch = batch[share]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def accuracy(model: nn.Module, data: Dataset) -> float:
    """In percent."""
    images, labels = data
    predicted = torch.cat([model.eval()(batch).argmax(1) for batch in images.split(250)])
    return 100 * (predicted == labels).float().mean().item()
