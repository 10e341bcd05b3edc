"""How far quantized weights move a language model from its float original."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import language
import safetensors
import timing
import torch
from torch import nn

import nuq_observers as nuq

Observer = Callable[[int], object]
Work = dict[str, tuple[str, Callable[[], nn.Module]]]
FAMILIES: dict[str, Observer] = {"fitted": language.fitted, "uniform": language.uniform}


def bits_on_disk(model: nn.Module) -> float:
    """The file, less the tensors that stay float, for each quantized weight. The header counts."""
    with tempfile.TemporaryDirectory() as folder:
        nuq.save(model, path := Path(folder, "model.safetensors"))
        with safetensors.safe_open(path, "pt") as file:
            floats = (key for key in file.keys() if "_packed." not in key)  # noqa: SIM118
            size = path.stat().st_size - sum(file.get_tensor(key).nbytes for key in floats)
    return 8 * size / sum(packed.shape.numel() for packed in language.packed_weights(model))


def rows(model: nn.Module, batches: list[dict[str, object]], observer: Observer) -> Work:
    """Each way to quantize, for one family of levels."""

    def quantized(bits: int, data: object = None, **options: object) -> nn.Module:
        return language.quantize(model, observer(bits), data, progress=False, **options)

    def mixed() -> nn.Module:
        choices = [nuq.qconfig(observer(bits)) for bits in (2, 3, 4, 5)]
        options = {"bits_per_weight": 3.75, "skip": ["lm_head"], "progress": False}
        mapping = nuq.allocate_bits(model, choices, batches[::4], **options)
        return nuq.quantize_model(model, mapping, batches, progress=False)

    def block_by_block() -> nn.Module:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(source := Path(folder, "float"))
            qconfig, options = nuq.qconfig(observer(4)), {"skip": ["lm_head"], "progress": False}
            nuq.hf.quantize_to_folder(source, Path(folder, "packed"), qconfig, batches, **options)
            return language.load_model(Path(folder, "packed"))

    return {
        "blind": ("4 bits, no data", lambda: quantized(4)),
        "calibrated": (
            "4 bits, `prepare` and `convert`",
            lambda: quantized(4, batches, error_feedback=False),
        ),
        "4": ("4 bits, `quantize_model`", lambda: quantized(4, batches)),
        "folder": ("4 bits, `hf.quantize_to_folder`", block_by_block),
        "3": ("3 bits, `quantize_model`", lambda: quantized(3, batches)),
        "rotated": ("3 bits, `rotate=True`", lambda: quantized(3, batches, rotate=True)),
        "mixed": ("Mixed, `quantize_model`", mixed),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text to evaluate on")
    parser.add_argument(
        "--calibration", type=Path, required=True, help="other text, to calibrate on"
    )
    parser.add_argument("--model", default=language.MODEL)
    parser.add_argument("--windows", type=int, default=32, help="of 256 tokens, from each text")
    parser.add_argument(
        "--row",
        action="append",
        choices=("blind", "calibrated", "4", "folder", "3", "rotated", "mixed"),
    )
    parser.add_argument("--levels", action="append", choices=FAMILIES)
    arguments = parser.parse_args()
    tokens, seen = (
        language.read_windows(path, arguments.windows, arguments.model)
        for path in (arguments.text, arguments.calibration)
    )
    if torch.equal(tokens, seen):
        parser.error("--calibration must be another text than --text")
    timing.set_up()
    model = language.load_model(arguments.model)
    judge = language.Judge(model, tokens)
    nf4 = judge(language.quantize(model, language.NF4, progress=False))
    print(f"float32: perplexity {judge.perplexity:.2f}")
    print(f"NF4: KL {nf4.kl:.4f}, perplexity {nf4.perplexity:.2f}\n", flush=True)

    def measure() -> Iterator[list[str]]:
        work = {
            name: rows(model, language.batches(seen), FAMILIES[name])
            for name in arguments.levels or FAMILIES
        }
        for key in arguments.row or next(iter(work.values())):
            for family, own in work.items():
                (title, quantize), start = own[key], time.perf_counter()
                quantized, seconds = quantize(), time.perf_counter() - start
                kl, perplexity = judge(quantized)
                bits = (
                    f"{language.bits_per_weight(quantized):.3f}",
                    f"{bits_on_disk(quantized):.3f}",
                )
                quality = f"{kl:.4f}", f"{kl / nf4.kl:.3f}", f"{perplexity:.2f}"
                yield [title, family, *bits, *quality, f"{seconds:.0f}"]

    header = [
        "",
        "Levels",
        "Bits in memory",
        "Bits on disk",
        "KL",
        "KL / NF4's",
        "Perplexity",
        "Seconds",
    ]
    timing.print_table(header, measure())


if __name__ == "__main__":
    main()
