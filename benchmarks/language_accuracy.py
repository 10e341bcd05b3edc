"""How far quantized weights move a language model from its float original."""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import language
import language_peers
import timing
import torch
from torch import Tensor, nn

import nuq_observers as nuq

FAMILIES = {"fitted": language.fitted, "uniform": language.uniform}


class Ways:
    """Each public method is one way to quantize. A peer's also gives its bits a weight."""

    def __init__(self, model: nn.Module, text: Tensor, arguments: argparse.Namespace) -> None:
        self.model, self.steps, self.peer_steps = model, arguments.steps, arguments.peer_steps
        self.observer, self.bfloat16 = FAMILIES[arguments.levels], arguments.bfloat16
        self.windows = language.spread(text, arguments.calibration_windows or arguments.windows)
        self.batches = language.batches(self.windows)
        # Its batches hold two windows, and eight more are held out.
        self.lessons = language.batches(language.spread(text, min(2 * self.steps + 16, len(text))))
        self._best = functools.cache(lambda bits: self._with(bits, self.batches, recipe="best"))

    def blind(self, bits: int) -> nn.Module:
        return self._with(bits, None)

    def columns(self, bits: int) -> nn.Module:
        return self._with(bits, None, column_scales=True)

    def sampled(self, bits: int) -> nn.Module:
        return self._with(bits, nuq.hf.sample_batches(self.model, progress=False), recipe="best")

    def calibrated(self, bits: int) -> nn.Module:
        return self._with(bits, self.batches, error_feedback=False)

    def gptq(self, bits: int) -> nn.Module:
        return self._with(bits, self.batches)

    def rotated(self, bits: int) -> nn.Module:
        return self._with(bits, self.batches, rotate=True)

    def best(self, bits: int) -> nn.Module:
        return self._best(bits)

    def both(self, bits: int) -> nn.Module:
        """The text and the model's own, as `nuq quantize --text` calibrates."""
        added = language.added_text(self.windows.numel(), self.model.name_or_path)
        return self._with(bits, self.batches + added, recipe="best")

    def distilled(self, bits: int) -> nn.Module:
        start = self._best(bits)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
            return nuq.distill(start, self.model, self.lessons, steps=self.steps, progress=False)

    def mixed(self, bits: int) -> nn.Module:
        """Halfway between `bits` and one more."""
        choices = [nuq.qconfig(self.observer(width)) for width in range(bits - 1, bits + 3)]
        options = {"bits_per_weight": bits + 0.75, "skip": ["lm_head"], "progress": False}
        mapping = nuq.allocate_bits(self.model, choices, self.batches[::4], **options)
        return nuq.quantize_model(self.model, mapping, self.batches, progress=False)

    def folder(self, bits: int) -> nn.Module:
        qconfig, options = (
            nuq.qconfig(self.observer(bits)),
            {"skip": ["lm_head"], "recipe": "best", "progress": False},
        )
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(source := Path(folder, "float"))
            packed = Path(folder, "packed")
            nuq.hf.quantize_to_folder(source, packed, qconfig, self.batches, **options)
            return language.load_model(packed)

    def sinq(self, bits: int) -> tuple[nn.Module, float]:
        return language_peers.sinq(self.model, bits, gate=True)

    def sinq_ungated(self, bits: int) -> tuple[nn.Module, float]:
        return language_peers.sinq(self.model, bits, gate=False)

    def llm_compressor(self, bits: int) -> tuple[nn.Module, float]:
        return language_peers.llm_compressor(self.model, bits, self.windows)

    def auto_round(self, bits: int) -> tuple[nn.Module, float]:
        effort = self.windows, self.peer_steps, self.bfloat16
        return language_peers.auto_round(self.model, bits, *effort)

    def _with(self, bits: int, data: object, **options: object) -> nn.Module:
        return language.quantize(self.model, self.observer(bits), data, progress=False, **options)


WAYS = [name for name in vars(Ways) if not name.startswith("_")]


def row(text: str) -> tuple[str, int]:
    way, _, bits = text.partition(":")
    if way not in WAYS or bits not in tuple("2345678"):
        raise argparse.ArgumentTypeError(f"a row is WAY:BITS, with a way of {', '.join(WAYS)}")
    return way, int(bits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=row, nargs="+", help="such as best:4")
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text to evaluate on")
    parser.add_argument(
        "--calibration", type=Path, required=True, help="other text, to calibrate on"
    )
    parser.add_argument("--model", default=language.MODEL)
    parser.add_argument("--windows", type=int, default=32, help="of 256 tokens, from each text")
    parser.add_argument("--calibration-windows", type=int, help="if not as many as --windows")
    parser.add_argument("--levels", choices=FAMILIES, default="fitted")
    parser.add_argument("--steps", type=int, default=200, help="of distillation")
    parser.add_argument("--peer-steps", type=int, default=100, help="of AutoRound, for each block")
    parser.add_argument(
        "--bfloat16", action="store_true", help="autocast in distillation and in AutoRound"
    )
    parser.add_argument("--threads", type=int, default=timing.THREADS)
    arguments = parser.parse_args()
    test, seen = (
        language.read_windows(path, None, arguments.model)
        for path in (arguments.text, arguments.calibration)
    )
    if torch.equal(test, seen):
        parser.error("--calibration must be another text than --text")
    others = language.manual(arguments.model), language.code(arguments.model)
    texts = language.spread(test, arguments.windows), *others
    timing.set_up(threads=arguments.threads)
    model = language.load_model(arguments.model)
    ways, original = Ways(model, seen, arguments), language.Remembered(model)

    def judged(quantized: nn.Module) -> list[language.Quality]:
        return [language.quality(original, quantized, text) for text in texts]

    nf4 = judged(language.quantize(model, language.NF4, progress=False))

    def cells(results: list[language.Quality]) -> list[str]:
        pairs = zip(results, nf4, strict=True)
        first, *rest = ([f"{own.kl:.4f}", f"{own.kl / base.kl:.2f}"] for own, base in pairs)
        return [*first, f"{results[0].perplexity:.2f}", *rest[0], *rest[1]]

    def measure() -> Iterator[list[str]]:
        yield ["float32", "32", "", "", f"{nf4[0].float_perplexity:.2f}", *[""] * 5]
        yield ["NF4", "4.25", *cells(nf4), ""]
        for way, width in arguments.rows:
            quantize: Callable[[int], object] = getattr(ways, way)
            start = time.perf_counter()
            result, seconds = quantize(width), time.perf_counter() - start
            if isinstance(result, nn.Module):
                result = result, language.bits_per_weight(result)
            quality = cells(judged(result[0]))
            yield [way, f"{result[1]:.2f}", *quality, f"{seconds:.0f}"]

    header = ["", "Bits", "KL", "/ NF4's", "Perplexity", "KL on Python's manual", "/ NF4's"]
    timing.print_table([*header, "KL on code", "/ NF4's", "Seconds"], measure())


if __name__ == "__main__":
    main()
