"""Post-training quantization of timm's models as integer models. Each argument is a row."""

import argparse
from collections.abc import Iterator

import timing
import timm_models
import torch
from collages import collages
from timm_accuracy import closeness, predictions
from torch import nn
from torch.ao.quantization import QConfigMapping

import nuq_observers as nuq

UNIFORM = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0)
FAMILIES = {"fitted": nuq.OptimalObserver, "apot": nuq.APoTObserver}
ROWS = [
    *(f"{timm_models.RESNET}:{weights}" for weights in ("fitted:4", "apot:4")),
    *(f"{timm_models.MOBILENET}:{weights}" for weights in ("uniform:8", "fitted:4")),
]


def rows(names: list[str]) -> Iterator[list[object]]:
    # Crops of one photograph share their error, so a few photographs would leave the KL to chance.
    seen, unseen = collages()
    for name in names:
        model_name, levels, bits = name.split(":")
        model, batches = timm_models.pretrained(model_name), seen.split(8)
        expected = predictions(model, unseen)
        weight = (
            UNIFORM if levels == "uniform" else FAMILIES[levels].with_args(bits=int(bits), axis=0)
        )
        mapping = QConfigMapping().set_global(nuq.qconfig(weight))
        layers = [n for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        for layer in (layers[0], layers[-1]):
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
    form = "a model of timm, and for its weights uniform:8, or fitted or apot with their bits"
    parser.add_argument("rows", nargs="*", default=ROWS, help=f"such as {ROWS[0]}: {form}")
    arguments = parser.parse_args()
    timing.set_up(threads=arguments.threads)
    header = ["8-bit activations", "KL", "Top-1 agreement", "Widest sum", "Weights, MB", "Others"]
    timing.print_table(header, rows(arguments.rows))


if __name__ == "__main__":
    main()
