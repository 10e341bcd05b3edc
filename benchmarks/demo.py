"""Quantizes SmolLM2-135M to 4 bits, saves and reloads it, and compares it with NF4 and int4."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import language
import torch
from torch import nn

import nuq_observers as nuq

PLOTTED = "model.layers.10.mlp.down_proj"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)

    model = language.load_model()
    # Some topics repeat others, so the two sets of windows come from distinct paragraphs.
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    halves = paragraphs[: len(paragraphs) // 2], paragraphs[len(paragraphs) // 2 :]
    seen, unseen = (
        language.windows("\n\n".join(half), count)
        for half, count in zip(halves, (8, 4), strict=True)
    )
    rows = []

    def measure(name: str, candidate: nn.Module, bits: float) -> None:
        size = sum(t.nbytes for t in (*candidate.parameters(), *candidate.buffers()))
        kl, perplexity, *_ = language.quality(model, candidate, unseen)
        rows.append(f"{name:28}{bits:12.2f}{size / 1e6:10.0f}{kl:8.3f}{perplexity:12.2f}")

    measure("float32", model, 32)
    for name, observer in (("uniform int4", language.uniform(4)), ("NF4", language.NF4)):
        baseline = language.quantize(model, observer)
        measure(name, baseline, language.bits_per_weight(baseline))

    observer = language.fitted(4)
    path = output / "smollm2-4bit.safetensors"
    nuq.save(language.quantize(model, observer, language.batches(seen)), path)
    with torch.device("meta"):
        empty = type(model)(model.config).eval()
    reloaded = nuq.load(empty, path)
    measure("OptimalObserver, reloaded", reloaded, language.bits_per_weight(reloaded))

    plotted = observer()
    plotted(model.get_submodule(PLOTTED).weight)
    ax = nuq.plot.levels(plotted)
    ax.set_title(f"4-bit levels for {PLOTTED}")
    ax.figure.savefig(output / "levels.png", dpi=110)

    print(f"\n{'':28}{'bits/weight':>12}{'size, MB':>10}{'KL':>8}{'perplexity':>12}")
    print(*rows, sep="\n")
    print(
        "\nKL is the divergence from the float model on Python's own manual: lower is better.\n"
        "Ours is calibrated on other pages of it, and the baselines take no data.\n"
        "The embedding, which is tied to the head, stays float32 and takes 113 MB.\n"
        f"Wrote {path} ({path.stat().st_size / 1e6:.0f} MB) and {output / 'levels.png'}."
    )


if __name__ == "__main__":
    main()
