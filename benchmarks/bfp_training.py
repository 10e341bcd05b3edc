"""Training in block floating point: a conv net and an LSTM on Fashion-MNIST."""

import argparse
import functools
import itertools
import multiprocessing
from pathlib import Path

import fashion
import timing
import torch
from networks import RowReader, small_resnet

from nuq_observers import bfp

NETWORKS = {"Conv net": small_resnet, "LSTM": RowReader}
FORMATS = [(None, ""), *itertools.product((7, 5, 3), ("stochastic", "nearest"))]
SEEDS, TILE, RATE = 3, 24, 5e-3
load = functools.cache(fashion.load)


def accuracy(
    folder: Path, steps: int, bits: int | None, rounding: str, name: str, seed: int
) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    (training, test), model = load(folder), NETWORKS[name]()
    if bits is None:
        optimizer = torch.optim.Adam(model.parameters(), RATE)
    else:
        options = {"mant_bits": bits, "tile": TILE, "rounding": rounding}
        model = bfp.apply(model, **options)
        optimizer = bfp.BFPAdam(model.parameters(), RATE, weight_mant_bits=15, seed=seed, **options)
    fashion.train(model, training, optimizer, steps, seed)
    return fashion.accuracy(model, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion.FOLDER)
    parser.add_argument("--steps", type=int, default=940)
    arguments = parser.parse_args()
    timing.set_up()
    run = functools.partial(accuracy, arguments.data, arguments.steps)
    with multiprocessing.get_context("spawn").Pool(timing.THREADS) as pool:

        def row(bits: int | None, rounding: str) -> list[str]:
            jobs = itertools.product([bits], [rounding], NETWORKS, range(SEEDS))
            results = pool.starmap(run, jobs, 1)
            title = f"{bits} bits, {rounding}" if bits else "float32"
            return [title, timing.spread(results[:SEEDS]), timing.spread(results[SEEDS:])]

        timing.print_table(["Test accuracy, %", *NETWORKS], itertools.starmap(row, FORMATS))


if __name__ == "__main__":
    main()
