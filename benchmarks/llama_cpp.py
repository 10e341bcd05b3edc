"""`nuq quantize` beside llama-quantize, file against file. llama.cpp must be on the PATH.

A row is WAY:MIX. `llama` and `imatrix` are llama-quantize without and with an importance matrix.
`text` and `sampled` are ours, with `--text` and without. For a mix, ours also take a share of the
size of llama.cpp's Q4_K_M, as in text:90%. A row that ends in + is the same file, measured with the
float embedding and head, which shows what the layer blocks alone lose.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import language
import timing
from transformers import AutoTokenizer

import nuq_observers as nuq
from nuq_observers.targets.gguf import mixes, reading

THEIRS, OURS = ("llama", "imatrix"), ("text", "sampled")
ROW = rf"({'|'.join(THEIRS + OURS)}):({'|'.join(mixes.MIXES)}|\d+%)(\+?)"
USUAL = "q4_k_m"


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr * (command[0] != "llama-bench")


class Files:
    """Makes each file once, in `folder`."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.model, self.calibration = arguments.model, arguments.calibration
        self.template, self.folder = arguments.template, folder

    def made(self, way: str, kind: str) -> Path:
        if not (path := self.folder / f"{way}-{kind.upper()}.gguf").exists():
            (self._ours if way in OURS else self._theirs)(way, kind, path)
        return path

    def float_file(self) -> Path:
        if not (path := self.template or self.folder / "float.gguf").exists():
            tokenizer = AutoTokenizer.from_pretrained(self.model)
            nuq.gguf.export(language.load_model(self.model), tokenizer, path)
        return path

    def _ours(self, way: str, kind: str, path: Path) -> None:
        options: list[object] = ["--format", kind]
        if kind.endswith("%"):
            size = self.made("imatrix", USUAL).stat().st_size * int(kind[:-1]) / 100
            options = ["--size", f"{size / 1e3:.0f}kB"]
        options += ["--text", self.calibration] * (way == "text")
        options += ["--template", self.template] * bool(self.template)
        run(sys.executable, "-m", "nuq_observers", "quantize", self.model, "--out", path, *options)

    def _theirs(self, way: str, kind: str, path: Path) -> None:
        options = ["--imatrix", self._importance_matrix()] if way == "imatrix" else []
        partial = path.with_suffix(".part")
        run("llama-quantize", *options, self.float_file(), partial, kind, timing.THREADS)
        partial.rename(path)

    def _importance_matrix(self) -> Path:
        """From all the windows that `nuq quantize` takes, the held-out ones too."""
        if not (path := self.folder / "imatrix.gguf").exists():
            tokenizer, text = AutoTokenizer.from_pretrained(self.model), self.folder / "seen.txt"
            whole = self.calibration.read_text("utf-8")
            batches = nuq.hf.text_batches(tokenizer, whole, tokens=10240)
            rows = (row for batch in batches for row in batch["input_ids"])
            text.write_text("".join(map(tokenizer.decode, rows)), "utf-8")
            options = "-f", text, "-o", path, "--process-output", "--no-ppl", *_windows()
            run("llama-imatrix", "-m", self.float_file(), *options)
        return path


def _windows() -> list[object]:
    return ["-c", language.WINDOW, "-b", language.WINDOW, "-t", timing.THREADS, "--no-escape"]


def in_llama_cpp(files: Files, path: Path, text: Path, count: int) -> list[str]:
    """Its own KL from the float file, on the second halves of the first windows, and its speed."""
    logits, options = files.folder / f"float-{count}.logits", ["--chunks", count, *_windows()]
    options += ["--kl-divergence-base", logits]
    if not logits.exists():
        run("llama-perplexity", "-m", files.float_file(), "-f", text, *options)
    log = run("llama-perplexity", "-m", path, "--kl-divergence", *options)
    sizes = "-p", 0, "-n", 64, "-t", timing.THREADS
    (speed,) = json.loads(run("llama-bench", "-m", path, *sizes, "-o", "json"))
    return [f"{float(re.search(r'Mean +KLD: +([0-9.]+)', log)[1]):.4f}", f"{speed['avg_ts']:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="+", help="such as text:q4_k_m. Each of ours brings its peer")
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text to evaluate on")
    parser.add_argument("--calibration", type=Path, required=True, help="other text")
    parser.add_argument("--model", default=language.MODEL)
    parser.add_argument("--template", type=Path, help="a float file from llama.cpp's converter")
    parser.add_argument("--windows", type=int, default=16, help="of each text, to evaluate on")
    parser.add_argument("--run", action="store_true", help="also measure each file in llama.cpp")
    parser.add_argument("--folder", type=Path, default=Path("build/gguf"), help="keeps the files")
    arguments = parser.parse_args()
    if not all(asked := [re.fullmatch(ROW, row) for row in arguments.rows]):
        parser.error("a row is WAY:MIX, such as text:q4_k_m")
    peers = {}
    for way, kind, float_ends in (own.groups() for own in asked):
        peer = "imatrix", USUAL if kind.endswith("%") else kind, float_ends
        peers |= {peer: peer, (way, kind, float_ends): peer}
    (folder := arguments.folder / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    files, name, count = Files(arguments, folder), arguments.model, arguments.windows
    made = {row: files.made(*row[:2]) for row in peers}
    timing.set_up()
    manual = language.spread(language.manual(name), count)
    texts = language.read_windows(arguments.text, count, name), manual
    model, found = language.load_model(name), {}
    original = language.Remembered(model)

    def measure() -> Iterator[list[object]]:
        for row, path in made.items():
            (way, kind, float_ends), template = row, None if row[0] in OURS else files.template
            quantized = nuq.dequantize(reading.load(model, path, template=template), inplace=True)
            for end in mixes.ends_of(model) if float_ends else ():
                quantized.set_submodule(end, model.get_submodule(end))
            found[row] = [language.quality(original, quantized, ids).kl for ids in texts]
            del quantized  # A large model fits in memory only twice.
            ratios = (own / peer for own, peer in zip(found[row], found[peers[row]], strict=True))
            cells = [f"{way}:{kind}{float_ends}", f"{path.stat().st_size / 1e6:.1f}"]
            cells += [*(f"{kl:.4f}" for kl in found[row]), ", ".join(f"{r:.2f}" for r in ratios)]
            cells += in_llama_cpp(files, path, arguments.text, count) if arguments.run else []
            yield cells

    header = ["", "MB", "KL", "KL on Python's manual", "Both, over those of `imatrix`"]
    timing.print_table(header + ["KL in llama.cpp", "Tokens/s"] * arguments.run, measure())


if __name__ == "__main__":
    main()
