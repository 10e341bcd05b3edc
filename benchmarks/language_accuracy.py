"""How far quantized weights move a language model from its float original."""

import argparse
import tempfile
from pathlib import Path

import language
import safetensors
import timing
from torch import nn

import nuq_observers as nuq


def bits_on_disk(model: nn.Module) -> float:
    """The file, less the tensors that stay float, for each quantized weight. The header counts."""
    with tempfile.TemporaryDirectory() as folder:
        nuq.save(model, path := Path(folder, "model.safetensors"))
        with safetensors.safe_open(path, "pt") as file:
            floats = (key for key in file.keys() if "_packed." not in key)  # noqa: SIM118
            size = path.stat().st_size - sum(file.get_tensor(key).nbytes for key in floats)
    return 8 * size / sum(packed.shape.numel() for packed in language.packed_weights(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text to evaluate on")
    parser.add_argument("--model", default=language.MODEL)
    parser.add_argument("--windows", type=int, default=32, help="of 256 tokens each")
    arguments = parser.parse_args()
    tokens = language.read_windows(arguments.text, arguments.windows, arguments.model)
    timing.set_up()
    model = language.load_model(arguments.model)
    judge = language.Judge(model, tokens)

    optimal = nuq.OptimalObserver.with_args(bits=4, group_size=64)
    observers = {
        "NF4": language.NF4,
        "Uniform int4": language.uniform(4),
        "`APoTObserver`": nuq.APoTObserver.with_args(bits=4, group_size=64),
        "`OptimalObserver`": optimal,
        '`OptimalObserver`, `clip="mse"`': optimal.with_args(clip="mse"),
    }
    rows, nf4 = [["float32", 32, 32, 0, 0, f"{judge(model).perplexity:.2f}"]], 0.0
    for name, observer in observers.items():
        quantized = language.quantize(model, observer, progress=False)
        kl, perplexity = judge(quantized)
        nf4 = nf4 or kl
        figures = language.bits_per_weight(quantized), bits_on_disk(quantized), kl, kl / nf4
        rows.append([name, *(f"{figure:.3f}" for figure in figures), f"{perplexity:.2f}"])
    header = ["Levels", "Bits in memory", "Bits on disk", "KL", "KL / NF4's", "Perplexity"]
    timing.print_table(header, rows)


if __name__ == "__main__":
    main()
