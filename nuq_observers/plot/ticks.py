"""Locators and formatters whose labels stay apart on a short axis."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams, ticker
from matplotlib.axis import Axis

from nuq_observers.plot import words


def _apart(axis: Any, ticks: Sequence[float], gap: float) -> list[float]:
    """Takes ticks in their order, but none whose label is within `gap` ems of one that it took."""
    is_across, view = axis.axis_name == "x", sorted(axis.get_view_interval())
    start, end, *places = axis.get_transform().transform([*view, *ticks])
    points = (axis.axes.bbox.width if is_across else axis.axes.bbox.height) * 72 / axis.figure.dpi
    em = axis.majorTicks[0].label1.get_fontsize() * (end - start) / points
    taken: dict[float, tuple[float, float]] = {}
    for tick, place in zip(ticks, places, strict=True):
        characters = len(f"{-abs(tick):.10g}")  # With a sign, so that both sides get like ticks.
        half = em * (gap + (0.62 * characters if is_across else 1)) / 2
        is_free = all(abs(place - other) >= half + reach for other, reach in taken.values())
        if is_free and start <= place <= end:
            taken[tick] = place, half
    return sorted(taken)


@functools.lru_cache(maxsize=4096)  # One drawing asks dozens of times.
def _round_ticks(low: float, high: float, count: int, integer: bool) -> list[float]:
    options: Any = {"integer": True, "min_n_ticks": 1} if integer else {}
    ticks = ticker.MaxNLocator(count, steps=[1, 2, 5, 10], **options).tick_values(low, high)
    return [0 if abs(t) < 1e-9 * (high - low) else t for t in ticks if low <= t <= high]


class _Numbers(ticker.Locator):
    """matplotlib's own locators take no account of how long a label is."""

    axis: Any

    def __init__(self, powers: Sequence[float], integer: bool, most: float) -> None:
        self._powers, self._integer, self._most = powers, integer, most

    def __call__(self) -> Sequence[float]:
        return [tick for tick in self._in_view() if tick <= self._most]

    def _in_view(self) -> Sequence[float]:
        if len(ticks := _apart(self.axis, self._powers, 0.5)) > 1:
            return ticks
        low, high = sorted(self.axis.get_view_interval())
        choices = [_round_ticks(low, high, count, self._integer) for count in (8, 5, 3, 2)]
        roomy = (t for t in choices if len(t) > 1 and t == _apart(self.axis, t, 0.5))
        return next(roomy, choices[0][:1] + choices[0][1:][-1:])


def number(
    axis: Axis, linear: float | None = None, integer: bool = False, most: float = math.inf
) -> None:
    """`linear` is how far from zero an asinh axis is linear. No tick stands beyond `most`."""
    decades = sorted(range(-30, 10), key=abs) if axis.get_scale() == "log" else []
    powers = [10.0**decade for decade in decades if 10.0**decade <= most]
    if linear is not None:
        powers = [0, *(sign * linear * 10**up for up in range(7, -1, -1) for sign in (1, -1))]
    axis.set_major_locator(_Numbers(powers, integer, most))
    axis.set_minor_locator(ticker.NullLocator())
    # Each label is its whole value, as an offset would stand where the legend does.
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:.10g}"))


class _Rows(ticker.Locator):
    def __init__(self, ranking: Sequence[int]) -> None:
        self._ranking = ranking

    def __call__(self) -> Any:
        return np.asarray(_apart(self.axis, self._ranking, 0.15))


class _Names(ticker.Formatter):
    def __init__(self, names: Sequence[str], share: float) -> None:
        self._names, self._share = list(map(words.plain, names)), share

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self._names[round(x)] if 0 <= round(x) < len(self._names) else ""

    def format_ticks(self, values: list[float]) -> list[str]:
        axis: Any = self.axis
        for tick in axis.get_major_ticks(len(values)):  # New ticks do not inherit this.
            tick.label1.set_parse_math(False)
        # The room is that before any layout, as it would else shrink with the names that fill it.
        figure, spec = axis.figure, axis.axes.get_subplotspec()
        cell = spec.get_position(figure) if spec else axis.axes.get_position()
        room = self._share * cell.width * figure.bbox.width * 72 / figure.dpi
        size = axis.majorTicks[0].label1.get_fontsize()
        length = words.capacity(max(self._names, key=len), size, room)
        short = dict(enumerate(words.shortened(self._names, length)))
        return [short.get(round(value), "") for value in values]


def name_rows(axis: Axis, names: Sequence[str], ranking: Sequence[int], share: float = 1) -> None:
    """Where rows are close, the first of `ranking` are named. Names take `share` of the width."""
    axis.set_major_locator(_Rows(ranking))
    axis.set_major_formatter(_Names(names, share))
    axis.set_tick_params(labelsize=min(rcParams["font.size"], 8 if len(names) <= 12 else 7))
