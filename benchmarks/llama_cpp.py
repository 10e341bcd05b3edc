"""`nuq quantize` beside llama-quantize, file against file. llama.cpp must be on the PATH."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import language
import timing
import torch
from transformers import AutoTokenizer

import nuq_observers as nuq
from nuq_observers.targets.gguf import reading

WAYS = "llama", "imatrix", "imatrix_pure", "text", "sampled"
WINDOWS = 32


def run(*command: object) -> tuple[str, float, int]:
    """Its output, its seconds, and its peak of resident bytes."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        log.seek(0)
        if status:
            raise SystemExit(f"{command[0]} failed:\n{log.read()[-2000:]}")
        return log.read(), seconds, usage.ru_maxrss * 1024


class Files:
    """Makes each file once, in `folder`, and notes what that took."""

    def __init__(self, model: str, calibration: Path, folder: Path) -> None:
        self.model, self.calibration, self.folder = model, calibration, folder

    def made(self, way: str, kind: str) -> tuple[Path, float, int]:
        path = self.folder / f"{way}-{kind}.gguf"
        if not (cost := path.with_suffix(".json")).exists():
            cost.write_text(json.dumps(run(*self._command(way, kind, path))[1:]))
        return path, *json.loads(cost.read_text())

    def _command(self, way: str, kind: str, path: Path) -> list[object]:
        if way in ("text", "sampled"):
            text = ["--text", self.calibration] * (way == "text")
            options = "--out", path, "--format", kind, "--quiet", "--force", *text
            return [sys.executable, "-m", "nuq_observers", "quantize", self.model, *options]
        options = ["--pure", "--token-embedding-type", "q8_0"] * (way == "imatrix_pure")
        options += [] if way == "llama" else ["--imatrix", self._importance_matrix()]
        return ["llama-quantize", *options, self._float(), path, kind, timing.THREADS]

    def _float(self) -> Path:
        if not (path := self.folder / "float.gguf").exists():
            tokenizer = AutoTokenizer.from_pretrained(self.model)
            nuq.gguf.export(language.load_model(self.model), tokenizer, path)
        return path

    def _importance_matrix(self) -> Path:
        """From all the windows that `nuq quantize` takes, the held-out ones too."""
        if not (path := self.folder / "imatrix.gguf").exists():
            tokenizer, text = AutoTokenizer.from_pretrained(self.model), self.folder / "seen.txt"
            whole = self.calibration.read_text("utf-8")
            batches = nuq.hf.text_batches(tokenizer, whole, tokens=10240)
            rows = (row for batch in batches for row in batch["input_ids"])
            text.write_text("".join(map(tokenizer.decode, rows)), "utf-8")
            run("llama-imatrix", "-m", self._float(), "-f", text, "-o", path, *_windows())
        return path


def _windows() -> list[object]:
    return ["-c", language.WINDOW, "-b", language.WINDOW, "-t", timing.THREADS, "--no-escape"]


def perplexities(quantized: torch.nn.Module, path: Path, text: Path, name: str) -> str:
    """Ours, then llama.cpp's own. It scores the second half of each of the first windows."""
    log = run("llama-perplexity", "-m", path, "-f", text, "--chunks", 16, *_windows())[0]
    losses, half = [], language.WINDOW // 2
    with torch.no_grad():
        for ids in language.read_windows(text, None, name)[:16]:
            logits = quantized(ids[None]).logits[0, half:-1]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[half + 1 :]))
    theirs = float(re.search(r"PPL = ([\d.]+)", log)[1])
    return f"{torch.stack(losses).mean().exp():.2f} and {theirs:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", help=f"WAY:FORMAT, with a way of {', '.join(WAYS)}")
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text to evaluate on")
    parser.add_argument("--calibration", type=Path, required=True, help="other text")
    parser.add_argument("--model", default=language.MODEL)
    parser.add_argument("--folder", type=Path, default=Path("build/gguf"), help="keeps the files")
    arguments = parser.parse_args()
    rows = [row.partition(":")[::2] for row in arguments.rows]
    if any(way not in WAYS or kind not in nuq.gguf.PRESETS for way, kind in rows):
        parser.error("a row is WAY:FORMAT, such as text:iq4_nl")
    (folder := arguments.folder / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    files = Files(arguments.model, arguments.calibration, folder)
    # A child's peak starts at its parent's size, so the files come before any model is loaded.
    made = {row: files.made(*row) for row in sorted(rows, key=lambda row: -WAYS.index(row[0]))}
    timing.set_up()
    test = language.read_windows(arguments.text, WINDOWS, arguments.model)
    other, model = (
        language.manual(arguments.model),
        language.load_model(arguments.model),
    )

    def measure() -> Iterator[list[object]]:
        for row in rows:
            path, seconds, peak = made[row]
            quantized = reading.load(model, path)
            quality, on_manual = (language.quality(model, quantized, ids) for ids in (test, other))
            yield [
                ":".join(row),
                f"{path.stat().st_size / 1e6:.1f}",
                f"{quality.kl:.4f}",
                f"{quality.perplexity:.2f}",
                f"{quality.top_1_agreement:.1%}",
                f"{on_manual.kl:.4f}",
                f"{seconds:.0f}",
                f"{peak / 1e9:.2f}",
                perplexities(quantized, path, arguments.text, arguments.model),
            ]

    header = ["", "MB", "KL", "Perplexity", "Top-1", "KL on Python's manual", "Seconds", "Peak, GB"]
    timing.print_table([*header, "Perplexity here, and in llama.cpp"], measure())


if __name__ == "__main__":
    main()
