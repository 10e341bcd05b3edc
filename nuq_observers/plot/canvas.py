"""What the plots share: colours, axes, the scale for heavy tails, and the histogram."""

import math

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator, SymmetricalLogLocator

from nuq_observers import _checks
from nuq_observers.fit.distribution import Distribution

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#9A9A9A"
# The share of the height that the levels and the histogram fill. The legend stands above them.
FILLED = 0.88
_BARS = 120
_HEAVY, _MOST_DECADES = 12, 5


def axes(ax: Axes | None, height: float = 4) -> Axes:
    return plt.subplots(figsize=(7, height), layout="constrained")[1] if ax is None else ax


def linear_reach(values: Distribution, log: bool | None) -> float | None:
    """How far from zero a logarithmic axis stays linear. None is for an axis that is all linear."""
    _checks.one_of("log", log, (None, True, False))
    nonzero = values.weights * (values.points != 0)
    if log is False or not nonzero.any():
        return None
    sizes = Distribution(values.points, nonzero)
    if log is None and values.reach < _HEAVY * sizes.magnitude_quantile(0.75):
        return None
    typical = max(sizes.magnitude_quantile(0.5), values.reach / 10**_MOST_DECADES)
    return 10.0 ** math.floor(math.log10(typical))


def scale_axis(ax: Axes, which: str, linear: float | None) -> None:
    if linear is not None:
        # Unlike symlog it has no kink, which would show as a peak in a histogram.
        getattr(ax, f"set_{which}scale")("asinh", linear_width=linear / 2)
        getattr(ax, f"{which}axis").set_major_locator(
            SymmetricalLogLocator(base=10, linthresh=linear)
        )
        getattr(ax, f"{which}axis").set_minor_locator(NullLocator())


def evenly(ax: Axes, low: float, high: float, count: int) -> np.ndarray:
    """Points that look evenly spaced on the x axis."""
    transform = ax.xaxis.get_transform()
    first, last = transform.transform([low, high])
    points = transform.inverted().transform(np.linspace(first, last, count))
    return np.r_[low, points[1:-1], high]


def shares(data: Distribution, edges: np.ndarray) -> np.ndarray:
    """The share of the values between each two edges, which span them all."""
    # The summary's bins widen away from zero. Counting them as points would draw a comb, so each
    # is spread as far as its bin and its neighbours allow.
    points, after, gaps = data.points, data.weights.cumsum(), np.diff(data.points) / 2
    spread = np.minimum(abs(points) / 128, np.minimum(np.r_[0, gaps], np.r_[gaps, 0]))
    at, shares_at = np.c_[points - spread, points + spread], np.c_[after - data.weights, after]
    below = np.interp(edges[1:-1], at.ravel(), shares_at.ravel(), left=0, right=1)
    return np.diff(np.r_[0, below, 1])


def draw_histogram(data: Distribution, low: float, high: float, ax: Axes) -> None:
    heights = shares(data, edges := evenly(ax, low, high, _BARS + 1))
    ax.stairs(heights, edges, fill=True, color=BLUE, alpha=0.45, label="observed")
    ax.set_ylabel("share of the values")
    filled = np.sort(heights[heights > 1e-12])
    if len(filled) > 1 and filled[-1] > 50 * np.median(filled):
        ax.set_yscale("log")
        bottom = max(filled[0] / 2, 1e-8)
        ax.set_ylim(bottom, bottom * (filled[-1] / bottom) ** (1.03 / FILLED))
    else:
        ax.set_ylim(0, filled[-1] * 1.03 / FILLED)


def label_rows(ax: Axes, names: list[str]) -> None:
    """Names from the top down, as plain text."""
    plain = [name if name.isprintable() else repr(name) for name in names]
    ax.set_yticks(range(len(names)), plain, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
