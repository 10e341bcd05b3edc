"""What the plots share: colours, axes, the scale for heavy tails, and the histogram."""

import math

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from nuq_observers._support import checks
from nuq_observers.fit.distribution import Distribution
from nuq_observers.plot import ticks

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#9A9A9A"
GREEN, PALE_BLUE = "#009E73", "#8CC0DC"
_BARS = 120
_HEAVY, _MOST_DECADES = 12, 5


def axes(ax: Axes | None, height: float = 4) -> Axes:
    if ax is None:
        return plt.subplots(figsize=(7, height), layout="constrained")[1]
    figure = ax.figure.figure  # That around a subfigure.
    if figure.get_layout_engine() is None and figure.axes == [ax] and ax.get_subplotspec():
        figure.set_layout_engine("constrained")  # Else a small figure would cut off the labels.
    return ax


def linear_reach(values: Distribution, log: bool | None) -> float | None:
    """How far from zero a logarithmic axis stays linear. None is for an axis that is all linear."""
    checks.one_of("log", log, (None, True, False))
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
    ticks.number(getattr(ax, f"{which}axis"), linear)


def label(quantity: str, linear: float | None) -> str:
    """Two or three ticks may not show that an axis is logarithmic."""
    return quantity + " (log)" * (linear is not None)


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


def scale_shares(ax: Axes, heights: np.ndarray, filled: float) -> float:
    """Has the greatest share fill that much of the height. Returns the bottom of the axis."""
    heights, bottom = np.sort(heights[heights > 1e-12]), 0.0
    top = heights[-1] if len(heights) else 1.0
    if len(heights) > 1 and top > 50 * np.median(heights):
        ax.set_yscale("log")
        bottom = max(heights[0] / 2, 1e-8)
        ax.set_ylim(bottom, bottom * (top / bottom) ** (1 / filled))
    else:
        ax.set_ylim(0, top / filled)
    # What stands above the shares has nothing to do with this axis.
    ticks.number(ax.yaxis, most=1.2 * top if filled < 0.7 else 1.0)
    return bottom


def draw_histogram(data: Distribution, low: float, high: float, ax: Axes, filled: float) -> Artist:
    heights = shares(data, edges := evenly(ax, low, high, _BARS + 1))
    bars = ax.stairs(heights, edges, fill=True, color=PALE_BLUE, zorder=2.2, label="observed")
    scale_shares(ax, heights, filled)
    return bars
