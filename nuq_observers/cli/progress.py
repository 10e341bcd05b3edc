"""One bar for a whole run, with the time that is left."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
_TRUST = 0.05  # The estimate counts as much as having timed this share of a stage.
_IN_A_TERMINAL, _IN_A_LOG = 1, 30  # Seconds between redraws.


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


class Progress:
    """It starts from the estimated seconds of each stage, and corrects them by the pace."""

    def __init__(self, stages: dict[str, float]) -> None:
        self.later = dict(stages)
        self.begin("Loading")
        self._started = self._reported

    def begin(self, stage: str) -> None:
        self.stage, self._first = stage, (0.0, 0.0)
        self._left = self._expected = self.later.pop(stage, 0.0)
        self._reported = time.monotonic()

    def report(self, share: float) -> None:
        """The pace counts from the first report, as preparations or resumed work come before."""
        self._reported = now = time.monotonic()
        since, start = self._first = self._first if self._first[1] else (now, share)
        pace = (now - since + _TRUST * self._expected) / (share - start + _TRUST)
        self._left = pace * (1 - share)

    def each(self, items: Sequence[Item]) -> Iterator[Item]:
        for done, item in enumerate(items, 1):
            yield item
            self.report(done / len(items))

    def left(self) -> float:
        """Between reports it counts down, but never to the end of the stage."""
        own = max(self._left - (time.monotonic() - self._reported), self._left / 2)
        return own + sum(self.later.copy().values())

    @contextlib.contextmanager
    def shown(self, quiet: bool) -> Iterator[None]:
        """A thread draws it, since one step of the work can take minutes."""
        if quiet:
            yield
            return
        layout, ended = "{desc:<10} {percentage:3.0f}%|{bar}| {elapsed}{postfix}", threading.Event()

        def draw() -> None:
            spent, left = time.monotonic() - self._started, self.left()
            bar.n, bar.desc = spent / (spent + left + 1e-3), self.stage
            bar.set_postfix_str(f"about {duration(left)} left")

        def keep_drawing() -> None:
            while not ended.wait(_IN_A_TERMINAL if sys.stderr.isatty() else _IN_A_LOG):
                draw()

        with tqdm(None, self.stage, 1, leave=False, bar_format=layout) as bar:
            draw()
            (thread := threading.Thread(target=keep_drawing, daemon=True)).start()
            try:
                yield
            finally:
                ended.set()
                thread.join()
