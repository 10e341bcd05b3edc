"""What calibration costs at real widths, and whether its gain holds on other text."""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import language
import language_peers
import timing
import torch
import transformers
from torch import Tensor, nn

import nuq_observers as nuq
import nuq_observers.hf

LARGE, T5 = "HuggingFaceTB/SmolLM2-1.7B", "google/flan-t5-small"
TEXTS = ["KL on --text", "On Python's manual", "On code"]
PROMPTS = {
    "Translate": "Translate English to German: {}",
    "Summarize": "Summarize this text: {}",
    "Question": "{}\n\nWhat is this text about?",
}
Rows = Iterator[list[object]]


class Tables:
    """Each public method gives the rows of one table, after its header."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.name = arguments, arguments.model

    def speed(self) -> Rows:
        """Plain GPTQ at 4 bits, on the first blocks."""
        yield ["", "Time / a forward pass", *TEXTS]
        model, seen = self._first_blocks, self._seen
        ours = model, language.fitted(4), language.batches(seen)
        ways = {"Ours": lambda: language.quantize(*ours, progress=False)}
        if not self.arguments.alone:
            ways["llm-compressor"] = lambda: language_peers.llm_compressor(model, 4, seen)[0]
        forward = self._forward(model.model, seen.numel())  # The head takes no part in GPTQ.
        for title, way in ways.items():
            start, quantized, end = time.perf_counter(), way(), time.perf_counter()
            yield [title, f"{(end - start) / forward:.1f}", *self._judged(model, quantized)]

    def texts(self) -> Rows:
        """The first blocks as IQ4_NL, by the steps that GGUF can hold."""
        yield ["Calibrated on", *TEXTS]
        model, own = self._first_blocks, language.batches(self._seen)
        added = language.added_text(self._seen.numel(), self.name)
        original = language.Remembered(model)
        for title, data in {"Nothing": None, "Text": own, "And sampled text": own + added}.items():
            options = {"output_aware": data is not None, "progress": False}
            quantized = language.quantize(model, nuq.gguf.preset("iq4_nl"), data, **options)
            yield [title, *self._judged(original, quantized)]

    def command(self) -> Rows:
        """What `nuq quantize` costs on the whole model, with its own text and the best recipe."""
        yield ["", "Block by block", "Seconds", "/ a forward pass", "Peak, GiB"]
        forward = self._forward(language.load_model(self.name), 8192)
        for bits in self.arguments.bits:
            shutil.rmtree(self._folder(bits), ignore_errors=True)
            result, seconds, peak = self._quantize(bits)
            costs = f"{seconds:.0f}", f"{seconds / forward:.1f}", f"{peak / 2**30:.1f}"
            yield [f"--bits {bits}", result["block_by_block"], *costs]

    def widths(self) -> Rows:
        """The whole model. It takes what `--folder` holds already, and makes the rest."""
        yield ["", *TEXTS]
        ways = {"Ours": self._ours} | (
            {} if self.arguments.alone else {"llm-compressor": self._peer}
        )
        made = [(f"{way}, {b} bits", ways[way](b)) for b in self.arguments.bits for way in ways]
        original = language.Remembered(model := language.load_model(self.name))
        yield [
            "NF4",
            *self._judged(original, language.quantize(model, language.NF4, progress=False)),
        ]
        for title, folder in made:
            yield [title, *self._judged(original, language.load_model(folder))]

    def t5(self) -> Rows:
        """At 3 bits, on its own sampled text. The figures are KL / that without data."""
        yield ["flan-t5-small", *PROMPTS]
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=torch.float32).eval()
        tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
        lines = self.arguments.text.read_text("utf-8").splitlines()
        passages = [" ".join(line.split()[:40]) for line in lines if len(line) > 400][::40][:24]
        asked = [
            _answered(model, tokenizer, list(map(p.format, passages))) for p in PROMPTS.values()
        ]

        def judged(data: object, **options: object) -> Tensor:
            quantized = language.quantize(
                model, language.fitted(3), data, progress=False, **options
            )
            return torch.tensor([_kl_of_answers(model, quantized, batch) for batch in asked])

        blind, own = judged(None), nuq.hf.sample_batches(model, progress=False)
        for title, recipe in {"GPTQ": None, "The best recipe": "best"}.items():
            yield [title, *(f"{ratio:.2f}" for ratio in judged(own, recipe=recipe) / blind)]

    def _folder(self, bits: int) -> Path:
        return self.arguments.folder / f"{Path(self.name).name}-{bits}"

    def _ours(self, bits: int) -> Path:
        if not self._folder(bits).exists():
            self._quantize(bits)
        return self._folder(bits)

    def _peer(self, bits: int) -> Path:
        """In the model's own dtype, as its users run it. The folder has the rounded weights."""
        if not (folder := Path(f"{self._folder(bits)}-peer")).exists():
            model = transformers.AutoModelForCausalLM.from_pretrained(self.name)
            rounded = language_peers.llm_compressor(model, bits, self._seen)[0].state_dict()
            model.load_state_dict({key: rounded[key] for key in model.state_dict()})
            model.save_pretrained(folder)
        return folder

    def _quantize(self, bits: int) -> tuple[dict, float, int]:
        """The command's result, its seconds, and the peak of its anonymous memory."""
        options = "--out", self._folder(bits), "--bits", bits, "--memory", self.arguments.memory
        command = sys.executable, "-m", "nuq_observers", "quantize", self.name, "--json", *options
        environment = os.environ | {"OMP_NUM_THREADS": str(self.arguments.threads)}
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(map(str, command), stdout=subprocess.PIPE, env=environment) as run:
            while run.poll() is None:
                peak = max(peak, _anonymous(run.pid))
                time.sleep(0.05)
            return json.load(run.stdout), time.perf_counter() - start, peak

    @functools.cached_property
    def _first_blocks(self) -> nn.Module:
        return language.load_model(self.name, num_hidden_layers=self.arguments.blocks)

    @functools.cached_property
    def _seen(self) -> Tensor:
        return language.read_windows(self.arguments.calibration, 32, self.name)

    def _judged(self, model: nn.Module, quantized: nn.Module) -> list[str]:
        count = self.arguments.windows
        others = (
            language.spread(own(self.name), count) for own in (language.manual, language.code)
        )
        texts = language.read_windows(self.arguments.text, count, self.name), *others
        return [f"{language.quality(model, quantized, ids).kl:.4f}" for ids in texts]

    @torch.no_grad()
    def _forward(self, model: nn.Module, tokens: int) -> float:
        """In float32, from the second and third of three batches."""
        first, *others = self._seen[:6].split(2)
        model(first, use_cache=False)
        start = time.perf_counter()
        for ids in others:
            model(ids, use_cache=False)
        return (time.perf_counter() - start) * tokens / sum(ids.numel() for ids in others)


def _anonymous(process: int) -> int:
    try:
        return timing.resident("RssAnon", process)
    except (OSError, StopIteration):  # It has just ended.
        return 0


def _answered(model: nn.Module, tokenizer: Callable[..., dict], prompts: list[str]) -> dict:
    batch = dict(tokenizer(prompts, padding=True, return_tensors="pt"))
    return batch | {"decoder_input_ids": model.generate(**batch, max_new_tokens=24)}


@torch.no_grad()
def _kl_of_answers(model: nn.Module, quantized: nn.Module, batch: dict) -> float:
    counts = batch["decoder_input_ids"][:, 1:] != model.config.pad_token_id
    expected, actual = (
        m(**batch).logits[:, :-1][counts].log_softmax(1) for m in (model, quantized)
    )
    return float((expected.exp() * (expected - actual)).sum(1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=[n for n in vars(Tables) if n[0] != "_"])
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text to evaluate on")
    parser.add_argument("--calibration", type=Path, required=True, help="other text")
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--blocks", type=int, default=2, help="for speed and texts")
    parser.add_argument("--windows", type=int, default=6, help="of each text, to evaluate on")
    parser.add_argument("--bits", type=int, nargs="+", default=[4], help="of the whole model")
    parser.add_argument("--memory", type=float, default=7, help="GiB, for the command")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="keeps its results")
    parser.add_argument("--alone", action="store_true", help="without llm-compressor")
    parser.add_argument("--threads", type=int, default=timing.THREADS)
    arguments = parser.parse_args()
    timing.set_up(threads=arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tables = Tables(arguments)
    for name in arguments.tables:
        timing.print_table(next(rows := getattr(tables, name)()), rows)


if __name__ == "__main__":
    main()
