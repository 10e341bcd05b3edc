"""Fits a plot's title, labels and legend to its size, each time that it is drawn.

What takes room from the axes is fitted to the plot's share of the figure, and not to the axes. A
layout engine therefore finds the same margins in each of its passes.
"""

from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.layout_engine import PlaceHolderLayoutEngine
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.transforms import Bbox, offset_copy

from nuq_observers.plot import words
from nuq_observers.plot.rows import Rows

EDGE = 3.0  # Points between any text and the edge of the figure.
# A legend of one row, without slack.
LEGEND: dict[str, Any] = {
    "frameon": False,
    "borderpad": 0,
    "handlelength": 1.2,
    "handletextpad": 0.4,
    "columnspacing": 1.1,
}


def finish(ax: Axes, title: str, *, legend: bool = False, rows: Rows | None = None) -> Axes:
    """Gives a plot its title, and a legend between that and the data."""
    ax.set_title(title, loc="center", parse_math=False)
    made = None
    if legend:
        made = ax.legend(
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            borderaxespad=0.45,
            ncols=len(ax.get_legend_handles_labels()[0]),
            fontsize="small" if rcParams["legend.fontsize"] == "medium" else None,
            **LEGEND,
        )
    ax.set_axes_locator(_Fitter(ax, made, rows))
    return ax


def fit_legend(legend: Legend, size: float, room: float) -> float:
    """Shrinks the labels, from `size` down, until the row fits. Returns its width."""
    texts = legend.get_texts()
    spacing = legend.handlelength + legend.handletextpad + legend.columnspacing
    fixed = legend.prop.get_size() * (len(texts) * spacing - legend.columnspacing)
    labels = sum(words.width(text.get_text(), words.font_of(text, size)) for text in texts)
    share = float(np.clip((room - fixed) / max(labels, 1), 0.5, 1))
    for text in texts:
        text.set_fontsize(size * share)
    return fixed + labels * share


class _Fitter:
    """An axes locator, which matplotlib calls before it measures or draws the axes."""

    def __init__(self, ax: Axes, legend: Legend | None, rows: Rows | None) -> None:
        self._ax, self._legend, self._rows = ax, legend, rows
        self._captions = [words.Caption(t) for t in (ax.title, ax.xaxis.label, ax.yaxis.label)]
        self._is_lifted = self._is_busy = False
        inner: Any = ax.get_axes_locator()
        self._inner: Any = inner._inner if isinstance(inner, _Fitter) else inner
        # Where the user put the axes, and where they stand after making room.
        self._home: Any = inner._home if isinstance(inner, _Fitter) else None
        self._moved: Any = inner._moved if isinstance(inner, _Fitter) else None

    def get_subplotspec(self) -> Any:
        """`tight_layout` asks this of a locator."""
        return getattr(self._inner or self._ax, "get_subplotspec", lambda: None)()

    def __call__(self, ax: Any, renderer: Any) -> Bbox:
        if renderer is not None and not self._is_busy:
            self._is_busy = True
            try:
                self._arrange(renderer)
            finally:
                self._is_busy = False
        return self._inner(ax, renderer) if self._inner else ax.get_position(original=True)

    def _arrange(self, renderer: Any) -> None:
        ax, figure = self._ax, self._ax.figure
        engine = figure.get_layout_engine()
        if self._inner or not (engine is None or isinstance(engine, PlaceHolderLayoutEngine)):
            self._fit_text()
            return
        # Nothing else will keep the labels on the figure, so the axes give way.
        if not np.array_equal(now := ax.get_position(original=True).extents, self._moved):
            self._home = now
        self._move(place := self._home)
        scale = np.tile(figure.bbox.size, 2)
        least = 0.2 * (place[2:] - place[:2])
        for _ in range(4):  # Smaller axes get other ticks.
            self._fit_text()
            own = [*ax.child_axes, *filter(None, [self._own_legend()])]
            taken: Any = ax.get_tightbbox(renderer, call_axes_locator=False, bbox_extra_artists=own)
            over = (figure.bbox.extents - taken.extents) * [1, 1, -1, -1]
            edge = EDGE * figure.dpi / 72
            over = np.where(over > -edge / 2, over + edge, 0)
            place = place + over * [1, 1, -1, -1] / scale
            if not over.any() or (place[2:] - place[:2] < least).any():
                return
            self._move(place)
        self._fit_text()

    def _move(self, extents: np.ndarray) -> None:
        is_in_layout = self._ax.get_in_layout()
        self._ax.set_position(Bbox.from_extents(*extents))
        self._ax.set_in_layout(is_in_layout)
        self._moved = extents

    def _own_legend(self) -> Legend | None:
        legend = self._legend
        return (
            legend if legend and legend is self._ax.get_legend() and legend.get_visible() else None
        )

    def _fit_text(self) -> None:
        ax, points = self._ax, 72 / self._ax.figure.dpi
        start, end = ax.bbox.intervalx * points
        left, right = _column(ax) * points + [EDGE, -EDGE]
        room = right - left
        left, right = min(left, start), max(right, end)

        def centre(width: float) -> float:
            """Over the middle of the axes, or as near to that as the column allows."""
            middle = min(max((start + end) / 2, left + width / 2), right - width / 2)
            return (middle - start) / max(end - start, 1e-9)

        *across, upright = self._captions
        for caption in across:
            width = caption.fit(room)
            if caption.text.get_horizontalalignment() == "center":
                caption.text.set_x(centre(width))
        upright.fit(ax.bbox.height * points + 2 * EDGE)
        if self._rows is not None:
            self._rows.fit(room)
        if (legend := self._own_legend()) is not None:
            size = legend.prop.get_size()
            legend.set_bbox_to_anchor((centre(fit_legend(legend, size, room)), 1))
            self._lift_titles(1.7 * size + 4)
        elif self._is_lifted:
            self._lift_titles(rcParams["axes.titlepad"])
        self._is_lifted = legend is not None

    def _lift_titles(self, height: float) -> None:
        ax: Any = self._ax
        lifted = offset_copy(ax.transAxes, ax.figure, y=height, units="points")
        for child in ax.get_children():
            if isinstance(child, Text) and child not in ax.texts:  # On the left and right too.
                child.set_transform(lifted)


def _column(ax: Axes) -> np.ndarray:
    """The left and right ends, in pixels, of the part of the figure that is this plot's."""
    spec, whole = ax.get_subplotspec(), ax.figure.bbox
    if spec is None or spec.get_topmost_subplotspec() != spec:
        margin = 0.25 * ax.figure.dpi
        return (ax.bbox.intervalx + np.array([-margin, margin])).clip(*whole.intervalx)
    edges = np.cumsum([0, *spec.get_gridspec().get_width_ratios()])  # type: ignore[misc]
    return whole.x0 + whole.width * edges[[spec.colspan.start, spec.colspan.stop]] / edges[-1]
