"""Post-training quantization of ResNet-18 as an integer model, and an offset in DINOv2."""

import argparse
from collections.abc import Iterator

import timing
import torch
import transformers
from torch import Tensor, nn
from torch.ao.quantization import QConfigMapping
from vision_accuracy import bundled_crops, closeness, pretrained

import nuq_observers as nuq

UNIFORM = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0)


def resnet(batches: list[Tensor], unseen: Tensor) -> Iterator[list[object]]:
    model = pretrained()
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


def dinov2(batches: list[Tensor], unseen: Tensor) -> Iterator[list[object]]:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()

    def embeddings(candidate: nn.Module) -> Tensor:
        return torch.cat([candidate(batch).last_hidden_state for batch in unseen.split(8)])

    expected, apot = embeddings(model), nuq.APoTObserver.with_args(bits=4)
    for name, (weight, activation) in {
        "APoT, `offset=False`": (apot, apot.with_args(offset=False)),
        "APoT, `offset=True`": (apot, apot.with_args(offset=True)),
        "Fitted levels": (nuq.OptimalObserver, nuq.OptimalObserver),
    }.items():
        qconfig = nuq.qconfig(weight.with_args(axis=0), activation)
        quantized = nuq.quantize_model(model, qconfig, batches, skip="embeddings", progress=False)
        cosines = torch.cosine_similarity(embeddings(quantized), expected, -1)
        yield [name, f"{cosines[:, 0].mean():.3f}", f"{cosines.mean():.3f}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=("resnet", "dinov2"))
    models = parser.parse_args().model or ("resnet", "dinov2")
    timing.set_up()
    seen, unseen = bundled_crops((64, 128))
    if "resnet" in models:
        header = ["ResNet-18, W4A8", "KL", "Top-1 agreement", "Widest sum", "Weights, MB", "Others"]
        timing.print_table(header, resnet(list(seen.split(8)), unseen))
    if "dinov2" in models:
        rows = dinov2(list(seen[:32].split(8)), unseen[:64])
        timing.print_table(
            ["DINOv2-small, W4A4", "Cosine to float: class token", "All tokens"], rows
        )


if __name__ == "__main__":
    main()
