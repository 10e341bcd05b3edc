"""Quantization-aware training with APoTObserver, through torch.ao's own prepare_qat.

Trains a small conv net on scikit-learn's digits, fine-tunes it with APoT weights and activations,
converts it, and reloads it from disk. Needs scikit-learn:

    python tutorials/qat_apot.py --bits 3
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.ao.quantization as ao
from sklearn.datasets import load_digits
from torch import Tensor, nn

import nuq_observers as nuq

Dataset = tuple[Tensor, Tensor]


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU())
        self.head = nn.Linear(32 * 4 * 4, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.second(self.first(images)).flatten(1))


def digits() -> tuple[Dataset, Dataset]:
    pixels, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images, order = pixels.float().view(-1, 1, 8, 8) / 16, torch.randperm(len(labels))
    test, training = order[:450], order[450:]
    return (images[training], labels[training]), (images[test], labels[test])


def train(
    model: nn.Module,
    data: Dataset,
    epochs: int,
    learning_rate: float,
    make_optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
) -> None:
    images, labels = data
    optimizer = make_optimizer(model.train().parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).tensor_split(len(labels) // 32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()


@torch.no_grad()
def report(name: str, model: nn.Module, data: Dataset) -> None:
    images, labels = data
    print(f"{name:10} {(model.eval()(images).argmax(1) == labels).float().mean():.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=int, default=4, choices=range(2, 9))
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    training, test = digits()

    model = ConvNet()
    train(model, training, arguments.epochs, 3e-3)
    report("float", model, test)

    # Fusing makes training see each weight with its BatchNorm folded in, as it will be shipped.
    blocks = [[f"{block}.{i}" for i in range(3)] for block in ("first", "second")]
    fused = ao.fuse_modules_qat(model.train(), blocks)
    apot = nuq.APoTObserver.with_args(b=arguments.bits, k=2)
    fused.qconfig = nuq.qconfig(apot.with_args(axis=0), apot.with_args(momentum=0.05))
    # torch.ao quantizes each layer's output. The logits are better left alone.
    fused.head.qconfig = nuq.qconfig(apot.with_args(axis=0), None)
    prepared = ao.prepare_qat(fused)
    train(prepared, training, arguments.epochs, 1e-3)
    report("QAT", prepared, test)

    # torch.ao's convert supports only uniform int8, so use nuq.convert.
    path = arguments.output / "digits.safetensors"
    nuq.save(nuq.convert(prepared), path)
    report("reloaded", nuq.load(ConvNet(), path), test)

    ax = nuq.plot.levels(prepared.second[0].activation_post_process)
    ax.figure.savefig(arguments.output / "levels.png")
    print(f"Wrote {path} ({path.stat().st_size / 1024:.1f} KiB) and levels.png beside it.")


if __name__ == "__main__":
    main()
