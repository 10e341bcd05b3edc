"""A plot's title, and the legend under it."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy

from nuq_observers.plot import words

LEGEND: dict[str, Any] = {
    "frameon": False,
    "borderpad": 0,
    "handlelength": 1.2,
    "handletextpad": 0.4,
    "columnspacing": 1.1,
}


def add(ax: Axes, title: str, *, legend: bool = False) -> Axes:
    ax.set_title(title, loc="center", fontsize="medium", parse_math=False)
    height = 0.0
    if legend:
        made = ax.legend(
            loc="lower right", bbox_to_anchor=(1, 1), ncols=3, fontsize="small", **LEGEND
        )
        height = 1.5 * made.prop.get_size()
    # matplotlib lifts a title over inset axes. A pad would not outlast the user's `set_title`.
    lifted = offset_copy(ax.transAxes, ax.figure, y=height, units="points")  # type: ignore[arg-type]
    spacer = ax.inset_axes((0, 0.99, 1, 0.01), transform=lifted, navigate=False)
    spacer.set_axis_off()
    spacer.set_axes_locator(_WrapsTitle(ax, spacer.get_axes_locator()))
    return ax


class _WrapsTitle:
    """A locator runs before each drawing. `wrap=True` would parse names as mathtext."""

    def __init__(self, ax: Axes, locator: Any) -> None:
        self._ax, self._locator = ax, locator
        self._whole = self._shown = ""

    def __call__(self, spacer: Any, renderer: Any) -> Any:
        title, room = self._ax.title, self._ax.bbox.width * 72 / self._ax.figure.dpi
        if title.get_text() != self._shown:
            self._whole = title.get_text()
        if not title.get_parse_math():  # A formula cannot be broken.
            length = words.capacity(self._whole, float(title.get_fontsize()), room)
            self._shown = words.wrapped(self._whole, length)
            title.set_text(self._shown)
        return self._locator(spacer, renderer)
