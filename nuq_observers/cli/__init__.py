"""The command `nuq`. Results go to standard output, and all else to standard error."""

import contextlib
import importlib
import io
import json
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from nuq_observers.cli import arguments

_FAILED, _BAD_USAGE, _INTERRUPTED = 1, 2, 130
_EXPECTED = OSError, ValueError, TypeError, ImportError, MemoryError, torch.OutOfMemoryError
# The library's messages speak of its keywords, where a user of the command has flags.
_FLAGS = {
    r", use smaller batches, or pass error_feedback=False": "",
    r"Use smaller batches, or in calibration a lower": "Lower --window or",
    r"(?<= )memory_budget\b": "--memory",
    r"(?<= )device='(.*?)'": r"--device \1",
    r"its calibration batches": "its calibration text (--text, --tokens, --window)",
    r"its layers or their qconfig": "its format (--bits, --format, --size)",
    r"its rotate or column_scales": "its required steps",
    r'nuq\.gguf\.preset\("(\w+)"\), and without [\w, ]+': r"--format \1",
    r"as template=": "as --template",
    r"load it with a language modelling head, .* text_batches": "pass --text",
}
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    if argv is None and _HUGE_PAGES.is_dir():  # Large tensors then cost torch far fewer faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with contextlib.redirect_stderr(_Lossy(sys.stderr, OSError)):
        return _main(argv)


class _Lossy:
    """A stream that drops what it is given, from the first error of this kind on."""

    def __init__(self, stream: Any, kind: type[OSError]) -> None:
        self.stream, self.kind = stream or io.StringIO(), kind

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except self.kind:  # Python would otherwise fail again as it flushes at exit.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)

    def flush(self) -> None:
        self.write("")


def _main(argv: Sequence[str] | None) -> int:
    options = None
    try:
        options = arguments.parse(argv)
        if not getattr(options, "quiet", True):  # Importing transformers takes seconds.
            print(f"Opening {options.model}, and planning the work.", file=sys.stderr)
        with warnings.catch_warnings(), _interruptible(), contextlib.redirect_stdout(sys.stderr):
            warnings.showwarning = _show_warning
            # Each command imports what it needs, so `check` works without the extras.
            command = importlib.import_module(f"{__name__}.{options.command}")
            result = command.run(options)
        text = json.dumps(result, indent=2) if options.json else command.describe(result)
        print(text, file=_Lossy(sys.stdout, BrokenPipeError))  # `head` may have seen enough.
        return _FAILED if result.get("ok") is False else 0
    except KeyboardInterrupt:
        resumes = ". The same command resumes" * (getattr(options, "command", "") == "quantize")
        _say("interrupted", f"nothing was written under the final name{resumes}")
        return _INTERRUPTED
    except Exception as error:
        if options is not None and options.debug:
            raise
        is_expected = isinstance(error, _EXPECTED) and str(error)
        _say("error", error if is_expected else f"{error!r}. --debug shows where this came from.")
        return _BAD_USAGE if isinstance(error, arguments.UsageError) else _FAILED


def _say(kind: str, message: object) -> None:
    line = " ".join(str(message).split())
    for keywords, flags in _FLAGS.items():
        line = re.sub(keywords, flags, line)
    tqdm.write(f"nuq: {kind}: {line}", sys.stderr)  # It keeps clear of the bar.


def _show_warning(message: object, *place: Any, **more: Any) -> None:
    _say("warning", message)


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """A scheduler's SIGTERM then cleans up as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
