"""Lays out the grid of layers. All lengths are in points.

Constrained layout would measure each of hundreds of panels four times, and cannot reflow them.
"""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import LayoutEngine
from matplotlib.legend import Legend
from matplotlib.transforms import Bbox

from nuq_observers.plot import words
from nuq_observers.plot.fitting import EDGE, fit_legend

# In units of the font's size: a line of text, a panel with all its text, and the least that has
# room for its ticks.
_LINE, _WIDE, _HIGH, _NARROW, _LOW = 1.3, 13.5, 10.0, 8.0, 6.5
_NOTES = 0.875  # The size of ticks and notes, against that of names.
_GREY = "#555555"


def _smaller(size: float) -> float:
    return max(_NOTES * size, min(size, words.SMALLEST))


@dataclasses.dataclass
class Tile:
    """A panel's axes and its text.

    Attributes:
        mark: goes before the name where the note has no room.
    """

    ax: Axes
    name: str
    mark: str
    note: str
    unit: str


class Sheet(LayoutEngine):
    """Places the tiles in rows, and gives each as much of its text as it has room for."""

    _adjust_compatible = _colorbar_gridspec = False

    def __init__(
        self,
        figure: Figure,
        tiles: list[Tile],
        legend: Legend | None,
        upright: str,
        footnote: str,
        columns: int | None,
        size: float,
    ) -> None:
        super().__init__()
        self._tiles, self._legend, self._columns, self._size = tiles, legend, columns, size
        units = {tile.unit for tile in tiles} - {""}
        self._footnote, self._has_units = footnote, len(units) > 1
        across = units.pop() if len(units) == 1 else ""
        style: dict[str, Any] = {"fontsize": size, "parse_math": False}
        self._across = figure.text(0.5, 0, across, ha="center", va="bottom", **style)
        self._upright = figure.text(0, 0.5, upright, va="center", rotation=90, **style)
        self._foot = figure.text(0, 0, footnote, va="bottom", color=_GREY, **style)
        self._captions = words.Caption(self._across), words.Caption(self._upright)
        self._notes = [
            tile.ax.text(0, 1, "", color=_GREY, transform=tile.ax.transAxes, **style)
            for tile in tiles
        ]
        self._titles = [""] * len(tiles)

    def set(self) -> None:
        """It has no parameters."""

    def natural_height(self, width: float) -> float:
        left, bottom, top = self._margins()
        columns = self._columns or max(int((width - left) / (_WIDE * self._size)), 1)
        columns = min(columns, len(self._tiles))
        wide = (width - left) / columns
        high = max((_HIGH + _LINE * self._has_units) * self._size, min(0.6 * wide, 170))
        return bottom + top + high * math.ceil(len(self._tiles) / columns)

    def execute(self, fig: Any) -> None:
        width, height = (72 * fig.get_size_inches()).tolist()
        left, bottom, top = self._margins()
        heading = height - self._under_heading(fig, height)
        across, down = width - left - EDGE, max(height - bottom - top - heading, 1)
        count, high = len(self._tiles), _HIGH + _LINE * self._has_units

        def roominess(columns: int) -> float:
            return min(across / columns / _WIDE, down / math.ceil(count / columns) / high)

        columns = min(self._columns or max(range(1, count + 1), key=roominess), count)
        wide, tall = across / columns, down / math.ceil(count / columns)
        size = min(max(1.1 * roominess(columns), words.SMALLEST), self._size)
        is_full = wide >= _NARROW * size and tall >= (_LOW + _LINE * self._has_units) * size
        is_named = tall >= 2 * _LINE * size and wide >= 3 * size
        if not is_named:
            warnings.warn(
                f"the figure is too small to name {count} panels: enlarge it, or draw fewer with "
                "only=.",
                stacklevel=1,
            )
        cells = [
            (left + column * wide, bottom + down - (row + 1) * tall, wide, tall)
            for row, column in (divmod(index, columns) for index in range(count))
        ]
        self._fill(cells, (width, height), size, is_full, is_named)
        self._frame(width, height, heading, (left + across / 2, bottom + down / 2))

    def _fill(
        self,
        cells: list[tuple[float, float, float, float]],
        page: tuple[float, float],
        size: float,
        is_full: bool,
        is_named: bool,
    ) -> None:
        """A tile that is not full has neither ticks nor a note."""
        small, room = _smaller(size), cells[0][2] - 0.5 * size
        font, small_font = (words.font_of(self._foot, points) for points in (size, small))
        left, below, right, above = 1.0, 1.0, 1.0, _LINE * size * is_named + 1
        if is_full:
            left, right = 3.1 * small + 5, small
            below = 5 + _LINE * small * (1 + self._has_units) + 0.5 * size
            above = _LINE * (size + small) + 0.4 * small
        for tile, title in zip(self._tiles, self._titles, strict=True):
            if tile.ax.get_title() != title:  # The user has renamed it.
                tile.name = tile.ax.get_title()
        marks = [tile.mark * (not is_full) for tile in self._tiles]
        spare = room - max(words.width(mark, font) for mark in marks)
        names = words.shortened([tile.name for tile in self._tiles], font, spare)
        self._titles = [(mark + name) * is_named for mark, name in zip(marks, names, strict=True)]
        parts = zip(self._tiles, cells, self._titles, self._notes, strict=True)
        for tile, (x, y, wide, tall), title, note in parts:
            if (ax := tile.ax).figure is None:  # The user has removed it.
                continue
            inner = max(wide - left - right, 1), max(tall - below - above, 1)
            ax.set_position(Bbox.from_bounds(*np.divide((x + left, y + below, *inner), page * 2)))
            ax.set_in_layout(True)  # Else bbox_inches="tight" could crop it.
            ax.tick_params(labelsize=small)
            ax.xaxis.set_visible(is_full)
            ax.yaxis.set_visible(is_full)
            (unit,) = words.shortened([tile.unit * self._has_units], small_font, room)
            middle = min(inner[0] / 2, wide - left - words.width(unit, small_font) / 2)
            ax.set_xlabel(unit, x=middle / inner[0], fontsize=small, labelpad=1)
            ax.set_title(title, loc="center", y=1, pad=0, ha="left", parse_math=False)
            note.set_text(words.first_clauses(tile.note, small_font, room) * is_full)
            for text, own, drop in ((ax.title, font, 0), (note, small_font, _LINE * small)):
                # Flush with the axes, or as much further left as it needs to end within its tile.
                start = min(room - left - words.width(text.get_text(), own), 0) / inner[0]
                rise = (above - size - drop) / inner[1]
                text.set(position=(start, 1 + rise), fontsize=own.get_size())

    def _margins(self) -> tuple[float, float, float]:
        """Left of all tiles, below them and above them."""
        line = _LINE * self._size
        left = EDGE + line * bool(self._upright.get_text())
        bottom = EDGE + line * (bool(self._across.get_text()) + bool(self._footnote))
        return left, bottom, EDGE + (line + 0.4 * self._size) * (self._legend is not None)

    def _under_heading(self, figure: Figure, height: float) -> float:
        """How high the grid may reach, under a `suptitle`."""
        bottoms = [
            text.get_window_extent().y0 * 72 / figure.dpi
            for text in figure.texts
            if text.get_text() and text.get_position()[1] > 0.9
        ]
        return float(min([height, *bottoms]))

    def _frame(
        self, width: float, height: float, heading: float, middle: tuple[float, float]
    ) -> None:
        room = width - 2 * EDGE
        if self._legend is not None:
            fit_legend(self._legend, self._size, room)
            self._legend.set_bbox_to_anchor((0.5, 1 - (heading + EDGE) / height))
        font = words.font_of(self._foot, _smaller(self._size))
        footnote = self._footnote
        if words.width(footnote, font) > room:
            more = ", \N{HORIZONTAL ELLIPSIS}"
            start = words.first_clauses(footnote[:500], font, room - words.width(more, font))
            footnote = start + more if start else footnote.partition(":")[0]
        self._foot.set(text=footnote, size=font.get_size(), position=(EDGE / width, EDGE / height))
        lift = EDGE + _LINE * self._size * bool(footnote)
        self._across.set_position((middle[0] / width, lift / height))
        self._upright.set_position((EDGE / width, middle[1] / height))
        for caption, length in zip(self._captions, (width, height), strict=True):
            caption.fit(0.9 * length)
