"""The commands' arguments and help."""

import argparse
import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import nuq_observers
from nuq_observers.targets.compressed_tensors import SCHEMES
from nuq_observers.targets.gguf import blocks, mixes

FORMATS = mixes.NAMES
TOKENS, LEAST_WINDOWS = 8192, 4
_UNITS = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_MODEL = "HuggingFaceTB/SmolLM2-135M"
_SAVED = "a GGUF file, a transformers folder, or a file from nuq.save"
_EXAMPLES = {
    "quantize": [
        f"{_MODEL} --out model.gguf",
        f"{_MODEL} --out model.gguf --format q4_k_m q6_k --text notes.txt chats.jsonl",
        f"{_MODEL} --out model.gguf --size 100MB",
        f"{_MODEL} --out model.gguf --dry-run",
        "./float --out ./packed --bits 3",
        "./float --out ./for-vllm --format w4a16",
    ],
    "evaluate": [f"{_MODEL} model.gguf --text test.txt", "./float ./packed --json"],
    "inspect": ["model.gguf", "./packed --html layers.html"],
    "export": ["./packed --out model.gguf", f"model.safetensors --base {_MODEL} --out model.gguf"],
    "check": ["--json"],
}


class UsageError(ValueError):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    try:
        return _parser("+").parse_args(argv)
    except UsageError as error:
        with contextlib.suppress(UsageError):  # In `--text FILE MODEL`, the model is no text.
            return _parser(1).parse_args(argv)
        raise error


def _parser(files: int | str) -> _Parser:
    firsts = [f"{name} {lines[0]}" for name, lines in _EXAMPLES.items()]
    parser = _Parser("nuq", **_help("Quantizes language models.", firsts))
    parser.add_argument("--version", action="version", version=nuq_observers.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    quantize, evaluate = (functools.partial(add, files=files) for add in (_quantize, _evaluate))
    for name, add, summary in (
        ("quantize", quantize, "quantize a model into a GGUF file or a transformers folder"),
        ("evaluate", evaluate, "measure KL, perplexity and top-1 agreement against float"),
        ("inspect", _inspect, "list a saved model's layers, bits and sizes"),
        ("export", _export, "turn a saved model into GGUF, without rounding it again"),
        ("check", None, "print versions, and compare each kernel with the reference"),
    ):
        examples = [f"{name} {line}" for line in _EXAMPLES[name]]
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, **_help(description, examples))
        if add is not None:
            add(command.add_argument)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument("--debug", action="store_true", help="show an error's traceback")
    return parser


def _help(description: str, examples: list[str]) -> dict[str, Any]:
    return {
        "description": description,
        "epilog": "\n  nuq ".join(["examples:", *examples]),
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,  # A later option must not break a script that shortened another.
    }


Add = Callable[..., object]


def _quantize(add: Add, files: int | str) -> None:
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("--out", type=Path, required=True, metavar="PATH", help="a .gguf file, or else a folder")
    add("--bits", type=int, choices=range(2, 9), metavar="N", help="2 to 8 (default: 4)")
    block_type = f"one or more of llama.cpp's mixes: {', '.join(mixes.MIXES)}"
    block_type += " (default: by --bits, or fitted levels in a folder)"
    block_type += f", or for folders that vLLM loads, of {', '.join(SCHEMES)}"
    several = {"nargs": files, "action": "extend", "metavar": "NAME", "dest": "formats"}
    add("--format", type=str.lower, choices=(*FORMATS, *SCHEMES), help=block_type, **several)
    size = "the most that a GGUF file may take, such as 1.1GB. Each tensor's type is then chosen"
    add("--size", type=_bytes, help=f"{size} by its measured effect")
    ends = (
        "the block type of the embedding and the head, or float (default: as in the mix, and float "
        "beside fitted levels)"
    )
    types = "float", *blocks.PRESETS
    add("--embedding", type=str.lower, choices=types, metavar="TYPE", help=ends)
    _template(add)
    _text(add, "calibrate", files)
    add("--dry-run", action="store_true", help="print the recipe, size, time and memory, and stop")
    _force(add)


def _evaluate(add: Add, files: int | str) -> None:
    add("model", help="the float model: a name on the Hugging Face hub, or a folder")
    add("quantized", type=Path, help=_SAVED)
    _template(add, "for another tool's file of an architecture that is not built in")
    _text(add, "evaluate", files)


def _inspect(add: Add) -> None:
    add("path", type=Path, help=_SAVED)
    add("--html", type=Path, metavar="FILE", help="also write a page of levels and code usage")
    _force(add)


def _export(add: Add) -> None:
    add("path", type=Path, help="a transformers folder, or a file from nuq.save")
    add("--out", type=Path, required=True, metavar="FILE", help="the GGUF file")
    base = "the float model's name or folder, for what the saved model lacks"
    add("--base", metavar="MODEL", help=base)
    _template(add)
    _hub(add)
    _force(add)


def _text(add: Add, purpose: str, files: int | str) -> None:
    """And the other options of the commands that run a model."""
    text = (
        f'what to {purpose} on: plain UTF-8 files, or .jsonl files with "text" or "messages" '
        "(default: the model writes its own)"
    )
    add("--text", type=Path, nargs=files, action="extend", default=[], metavar="FILE", help=text)
    tokens = f"how many to {purpose} on (default: {TOKENS}, and at least {LEAST_WINDOWS} windows)"
    add("--tokens", type=_between(int, 512, 2**22), metavar="N", help=tokens)
    window = "the tokens of one sequence (default: 256, if the model takes that many)"
    add("--window", type=_between(int, 16, 2**20), metavar="N", help=window)
    add("--device", help="such as cpu or cuda:1 (default: cuda if there is one)")
    memory = "what the work may take on that device (default: three quarters of what is free)"
    add("--memory", type=_between(float, 0.01, 2**20), metavar="GIB", help=memory)
    _hub(add)
    add("--quiet", action="store_true", help="show no progress")


def _template(add: Add, purpose: str = "which lets GGUF take any architecture") -> None:
    origin = "the model as a float GGUF file from llama.cpp's converter"
    add("--template", type=Path, metavar="FILE", help=f"{origin}, {purpose}")


def _hub(add: Add) -> None:
    revision = "a branch, tag or commit of the float model on the hub (default: main)"
    add("--revision", metavar="NAME", help=revision)
    add("--trust-remote-code", action="store_true", help="run Python code that the model brings")


def _force(add: Add) -> None:
    add("--force", action="store_true", help="replace the output if it exists")


def _bytes(text: str) -> int:
    found = re.fullmatch(rf"(\d{{1,15}}\.?\d*) ?({'|'.join(_UNITS)})", text.lower())
    if found is None:
        raise argparse.ArgumentTypeError(f"must be a size such as 900MB or 1.1GiB, got {text!r}")
    return round(float(found[1]) * _UNITS[found[2]])


def _between(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, got {text!r}")
        return value

    return number
