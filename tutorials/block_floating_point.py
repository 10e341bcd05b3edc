"""Trains a conv net in float32, in block floating point, and in MXFP4. Needs scikit-learn:

python tutorials/block_floating_point.py --mant-bits 5
"""

import argparse
import copy
from functools import partial

import torch
from qat_apot import ConvNet, digits, report, train

import nuq_observers as nuq
from nuq_observers import bfp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mant-bits", type=int, default=7, choices=range(2, 16))
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    (training, test), start = digits(), ConvNet()

    model = copy.deepcopy(start)
    train(model, training, arguments.epochs, 3e-3)
    report("float32", model, test)

    # The layers round what they multiply, and the optimizer what it stores.
    model = bfp.apply(start, arguments.mant_bits, tile=24, rounding="stochastic")
    adam = partial(bfp.BFPAdam, mant_bits=arguments.mant_bits, weight_mant_bits=15, tile=24)
    train(model, training, arguments.epochs, 3e-3, adam)
    report("BFP", model, test)

    # A microscaling format is an observer like any other.
    model = nuq.prepare_qat(start, nuq.qconfig(bfp.preset("mxfp4"), bfp.preset("mxfp8")))
    train(model, training, arguments.epochs, 3e-3)
    report("MXFP4", nuq.convert(model), test)


if __name__ == "__main__":
    main()
