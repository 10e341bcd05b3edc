"""Post-training quantization of ResNet-18 as an integer model."""

import argparse
from collections.abc import Iterator

import timing
import torch
from collages import collages
from torch.ao.quantization import QConfigMapping
from vision_accuracy import closeness, pretrained

import nuq_observers as nuq

UNIFORM = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0)


def resnet() -> Iterator[list[object]]:
    # Crops of one photograph share their error, so a few photographs would leave the KL to chance.
    model, (seen, unseen) = pretrained(), collages()
    batches = seen.split(8)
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
            *closeness(prepared, model, unseen),
            widest,
            *(f"{size:.1f}" for size in sizes),
        ]


@torch.no_grad()
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    timing.set_up()
    header = ["ResNet-18, W4A8", "KL", "Top-1 agreement", "Widest sum", "Weights, MB", "Others"]
    timing.print_table(header, resnet())


if __name__ == "__main__":
    main()
