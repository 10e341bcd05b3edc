"""Trains a conv net in float32, in block floating point, and in MXFP4. Needs scikit-learn:

python tutorials/block_floating_point.py --mant-bits 5
"""

import argparse
import copy

import torch
from qat_apot import ConvNet, Dataset, digits, report
from torch import nn

import nuq_observers as nuq
from nuq_observers import bfp


def train(model: nn.Module, optimizer: torch.optim.Optimizer, data: Dataset, epochs: int) -> None:
    images, labels = data
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).tensor_split(len(labels) // 32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mant-bits", type=int, default=7, choices=range(2, 16))
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    (training, test), start = digits(), ConvNet()

    model = copy.deepcopy(start)
    train(model, torch.optim.Adam(model.parameters(), 3e-3), training, arguments.epochs)
    report("float32", model, test)

    # The layers round what they multiply, and the optimizer what it stores.
    model = bfp.apply(start, arguments.mant_bits, tile=24, rounding="stochastic")
    optimizer = bfp.BFPAdam(
        model.parameters(), 3e-3, mant_bits=arguments.mant_bits, weight_mant_bits=15, tile=24
    )
    train(model, optimizer, training, arguments.epochs)
    report("BFP", model, test)

    # A microscaling format is an observer like any other.
    model = nuq.prepare_qat(start, nuq.qconfig(bfp.preset("mxfp4"), bfp.preset("mxfp8")))
    train(model, torch.optim.Adam(model.parameters(), 3e-3), training, arguments.epochs)
    report("MXFP4", nuq.convert(model), test)


if __name__ == "__main__":
    main()
