"""Whether the report finds the layers at fault, on a timm classifier at W4A4.

A sweep quantizes one layer at a time, and measures the KL divergence on other pictures. The report
sees only the calibration pictures.
"""

import argparse
from collections.abc import Collection, Sequence

import collages
import timm_models
import torch
import torch.ao.quantization as ao
from timm_accuracy import predictions
from torch import nn
from tqdm import tqdm

import nuq_observers as nuq

BATCH, WIDENED = 16, 8


def fitted(bits: int) -> ao.QConfig:
    observer = nuq.OptimalObserver.with_args(bits=bits)
    return nuq.qconfig(observer.with_args(axis=0), observer)


def layers_of(model: nn.Module) -> list[str]:
    return [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]


def mapping(layers: Collection[str], wide: Collection[str]) -> ao.QConfigMapping:
    result = ao.QConfigMapping()
    for name in layers:
        result.set_module_name(name, fitted(8 if name in wide else 4))
    return result


def rank_correlation(first: Sequence[float], second: Sequence[float]) -> float:
    ranks = torch.tensor([first, second], dtype=torch.float64).argsort().argsort()
    return float(ranks.double().corrcoef()[0, 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=timm_models.MOBILENET, help="a name in timm")
    parser.add_argument("--seen", type=int, default=128, help="pictures to calibrate on")
    parser.add_argument("--unseen", type=int, default=192, help="pictures to evaluate on")
    arguments = parser.parse_args()
    model = timm_models.pretrained(arguments.model)
    seen, unseen = collages.collages(arguments.seen, arguments.unseen)
    batches, expected = seen.split(BATCH), predictions(model, unseen)
    layers = layers_of(model)
    ends = layers[0], layers[-1]

    def quantized(config: ao.QConfigMapping) -> nn.Module:
        return nuq.quantize_model(model, config, batches, progress=False)

    def divergence(other: nn.Module) -> float:
        return float((expected.exp() * (expected - predictions(other, unseen))).sum(1).mean())

    whole = quantized(mapping(layers, ends))
    report = nuq.report(model, whole, batches)
    print(report, end="\n\n")
    sweep = {name: divergence(quantized(mapping([name], ends))) for name in tqdm(layers, "Sweep")}
    rankings = {
        "Output error": {row["layer"]: row["output_error"] for row in report},
        "Sensitivity": {row["layer"]: row["sensitivity"] for row in report},
        "The sweep": sweep,
    }
    print(f"{arguments.model} at W4A4 has a KL of {divergence(whole):.3f}.\n")
    print(
        f"| Ranked by | Rank correlation | KL with the worst {WIDENED} at 8 bits |\n|---|---|---|"
    )
    for title, scores in rankings.items():
        correlation = rank_correlation([scores[name] for name in layers], list(sweep.values()))
        worst = sorted(layers, key=scores.get)[-WIDENED:]
        widened = quantized(mapping(layers, [*ends, *worst]))
        print(f"| {title} | {correlation:.2f} | {divergence(widened):.3f} |", flush=True)


if __name__ == "__main__":
    main()
