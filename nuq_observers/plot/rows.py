"""Names down the side of a plot."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from nuq_observers.plot import words

_LEADING = 1.25  # The height of a row, in units of the font's size.
_MARKER = 5.0


class Rows:
    """Labels rows from the top down. Where they are too close, only some keep their names.

    Args:
        share: how much of the plot's width the names may take.
        ranking: the rows, those that most need a name first.
        beside: an axes on the right, and its label for each row.
        dots: lines whose markers shrink with the rows.
    """

    def __init__(
        self,
        ax: Axes,
        names: Sequence[str],
        share: float,
        *,
        ranking: Sequence[int] | None = None,
        beside: tuple[Any, Sequence[str]] | None = None,
        dots: Sequence[Line2D] = (),
    ) -> None:
        self._ax, self._names, self._share = ax, list(map(words.plain, names)), share
        self._ranking, self._beside, self._dots = ranking or range(len(names)), beside, dots
        self._size = float(ax.yaxis.majorTicks[0].label1.get_fontsize())
        self._fitted_to: Any = None
        self._show(list(range(len(names))), self._names, self._size)
        ax.set_ylim(len(names) - 0.5, -0.5)

    def fit(self, room: float) -> None:
        """`room` is the width of the whole plot, in points."""
        ax = self._ax
        low, high = sorted(ax.get_ylim())
        pitch = ax.bbox.height * 72 / ax.figure.dpi / (high - low)
        is_users = ax.yaxis.get_major_formatter() is not self._formatter
        if is_users or self._fitted_to == (key := (room, pitch, low)):
            return
        self._fitted_to, room = key, room * self._share
        label = ax.yaxis.majorTicks[0].label1
        widest = max(words.width(name, words.font_of(label, self._size)) for name in self._names)
        size = min(self._size * max(0.98 * room / max(widest, 1), 0.7), pitch / _LEADING)
        size = min(max(size, words.SMALLEST), self._size)
        rows: list[int] = []
        for row in self._ranking:
            is_free = all(abs(row - other) * pitch >= 0.999 * _LEADING * size for other in rows)
            if is_free and low <= row <= high:
                rows.append(row)
        self._show(
            sorted(rows), words.shortened(self._names, words.font_of(label, size), room), size
        )
        for line in self._dots:
            line.set_markersize(min(max(0.7 * pitch, 2), _MARKER))

    def _show(self, rows: list[int], names: Sequence[str], size: float) -> None:
        for ax, labels in filter(None, [(self._ax, names), self._beside]):
            ax.set_yticks(rows, [labels[row] for row in rows], parse_math=False, fontsize=size)
        self._formatter = self._ax.yaxis.get_major_formatter()
