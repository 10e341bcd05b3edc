"""Post-training quantization of ResNet-18 as an integer model."""

import argparse
from collections.abc import Iterator

import timing
import timm_models
import torch
from collages import collages
from timm_accuracy import closeness, predictions
from torch.ao.quantization import QConfigMapping

import nuq_observers as nuq

UNIFORM = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0)


def resnet() -> Iterator[list[object]]:
    # Crops of one photograph share their error, so a few photographs would leave the KL to chance.
    model, (seen, unseen) = timm_models.pretrained(timm_models.RESNET), collages()
    batches, expected = seen.split(8), predictions(model, unseen)
    for name, observer in {"Fitted": nuq.OptimalObserver, "APoT": nuq.APoTObserver}.items():
        mapping = QConfigMapping().set_global(nuq.qconfig(observer.with_args(bits=4, axis=0)))
        for layer in ("conv1", "fc"):
            mapping.set_module_name(layer, nuq.qconfig(UNIFORM))
        prepared = nuq.integer.prepare(model, mapping, batches[0])
        for batch in batches:
            prepared(batch)
        chip = nuq.integer.convert(prepared, progress=False)
        if not chip(unseen[:8]).equal(prepared(unseen[:8])):
            raise SystemExit("the integer model is not the prepared one")
        cost = chip.cost()
        sizes = (sum(row[key] or 0 for row in cost) / 8e6 for key in ("weight_bits", "other_bits"))
        widest = max(row["accumulator_bits"] or 0 for row in cost)
        yield [
            name,
            *closeness(predictions(prepared, unseen), expected),
            widest,
            *(f"{size:.1f}" for size in sizes),
        ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=timing.THREADS)
    timing.set_up(threads=parser.parse_args().threads)
    header = ["ResNet-18, W4A8", "KL", "Top-1 agreement", "Widest sum", "Weights, MB", "Others"]
    timing.print_table(header, resnet())


if __name__ == "__main__":
    main()
