"""Ticks whose labels stay apart at any size, and that need no offset beside the axis."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import Formatter, Locator, MaxNLocator, NullLocator

from nuq_observers.plot import words

_STEPS = [1, 2, 5, 10]


def space(axis: Axis, linear: float | None = None, **options: Any) -> None:
    """`linear` is how far from zero an asinh axis is linear. `options` are those of `Spaced`."""
    axis.set_major_locator(Spaced(linear, **options))
    axis.set_major_formatter(Numbers())
    if axis.get_scale() != "linear":
        axis.set_minor_locator(NullLocator())


class Numbers(Formatter):
    """Each label is its whole value. An offset's text would stand where the legend does."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.format_ticks([x])[0]

    def format_ticks(self, values: Sequence[float]) -> list[str]:
        sizes = [abs(value) for value in values if value]
        if not sizes or (min(sizes) > 0.99e-3 and max(sizes) < 1e5):
            return [self.fix_minus(f"{value + 0.0:.10g}") for value in values]
        return [_scientific(value) for value in values]

    def format_data_short(self, value: float) -> str:
        return f"{value:g}"


def _scientific(value: float) -> str:
    if not value:
        return "0"
    mantissa, exponent = f"{value:.9e}".split("e")
    mantissa = mantissa.rstrip("0").rstrip(".")
    factor = mantissa[:-1] if mantissa in ("1", "-1") else mantissa + r"{\times}"
    return rf"$\mathdefault{{{factor}10^{{{int(exponent)}}}}}$"


class Spaced(Locator):
    """The densest round ticks whose labels have room.

    Args:
        most: the most intervals on a linear axis.
        overhang: how far a label may reach past an end of the axis, in units of its font's size.
    """

    axis: Any

    def __init__(
        self, linear: float | None, most: int = 8, overhang: float = math.inf, integer: bool = False
    ) -> None:
        self._linear, self._most, self._overhang, self._integer = linear, most, overhang, integer
        self._known: tuple[Any, list[float]] = None, []

    def __call__(self) -> list[float]:
        axis = self.axis
        low, high = sorted(axis.get_view_interval())
        box, font = axis.axes.bbox, axis.majorTicks[0].label1.get_fontproperties()
        length = (box.width if axis.axis_name == "x" else box.height) * 72 / axis.figure.dpi
        key = low, high, length, hash(font), axis.get_scale()
        if key != self._known[0]:  # One drawing asks dozens of times.
            self._known = key, self._choose(low, high, length, font)
        return self._known[1]

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        return MaxNLocator().nonsingular(v0, v1)

    def _choose(self, low: float, high: float, length: float, font: Any) -> list[float]:
        size, transform = font.get_size(), self.axis.get_transform()
        start, end = transform.transform([low, high])
        best: list[float] = []
        for ticks in self._candidates(low, high):
            slack = 1e-9 * (high - low) * (self.axis.get_scale() != "log")
            ticks = ticks[(ticks >= low - slack) & (ticks <= high + slack)]
            if not len(ticks):
                continue
            places = (transform.transform(ticks) - start) / (end - start) * length
            halves = np.full(len(ticks), 0.6 * size)
            if self.axis.axis_name == "x":
                labels = Numbers().format_ticks(ticks.tolist())
                halves = np.array([words.width(text, font, "$" in text) / 2 for text in labels])
            inside = np.maximum(halves - places, places + halves - length) <= self._overhang * size
            ticks, places, halves = ticks[inside], places[inside], halves[inside]
            apart = (np.diff(places) - halves[1:] - halves[:-1] >= 0.6 * size).all()
            if apart and len(ticks) > 1:
                return ticks.tolist()
            best = best or ticks[np.argsort(abs(ticks))[:1]].tolist()
        return best

    def _candidates(self, low: float, high: float) -> Iterator[np.ndarray]:
        scale, top = self.axis.get_scale(), math.floor(math.log10(max(-low, high, 1e-300)))
        if scale == "log" and low > 0:
            powers = 10.0 ** np.arange(top, math.ceil(math.log10(low)) - 1, -1)
            yield from (powers[::stride][::-1] for stride in range(1, len(powers)))
        elif scale != "linear" and self._linear is not None:
            powers = 10.0 ** np.arange(top, round(math.log10(self._linear)) - 1, -1)
            # The smallest powers may crowd zero, so each stride is also tried without them.
            strides = range(1, len(powers) + 1)
            for stride, left_out in itertools.product(strides, (0, 1)):
                kept = powers[: len(powers) - left_out * stride : stride]
                yield np.r_[-kept, 0, kept[::-1]]
        steps = []
        for count in range(self._most, 0, -1):
            steps.append(ticks := self._round_ticks(low, high, count))
            if len(ticks) > 2:
                yield ticks
        # Long labels have room only far apart. Any two still tell the axis's scale.
        fine = self._round_ticks(low, high, 10)
        yield from (np.array([-tick, 0, tick]) for tick in fine[::-1] if 0 < tick <= -low)
        yield from (ticks for ticks in reversed(steps) if len(ticks) == 2)
        pairs = sorted(itertools.combinations(fine, 2), key=lambda p: (0 not in p, p[0] - p[1]))
        yield from map(np.array, [*pairs, *steps])

    def _round_ticks(self, low: float, high: float, count: int) -> np.ndarray:
        locator = MaxNLocator(count, steps=_STEPS, integer=self._integer, min_n_ticks=1)
        ticks, slack = np.asarray(locator.tick_values(low, high)), 1e-9 * (high - low)
        ticks = ticks[(ticks >= low - slack) & (ticks <= high + slack)]
        return np.where(abs(ticks) < slack, 0, ticks)
