"""Pictures of levels. They need no display: call ``ax.figure.savefig(...)`` on the result."""

import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from nuq_observers import _checks
from nuq_observers._ranks import merge_across
from nuq_observers.fit.distribution import Distribution
from nuq_observers.flows.config import observer_of
from nuq_observers.observers.base import NonUniformObserverBase
from nuq_observers.observers.recorder import statistics_mode
from nuq_observers.qat import FakeQuantize

__all__ = ["levels", "mapping"]

Source = NonUniformObserverBase | FakeQuantize | Tensor

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
_BLUE, _ORANGE, _GREY = "#0072B2", "#D55E00", "#9A9A9A"
_BARS = 120
# The share of the height that the levels and the histogram fill. The legend stands above them.
_FILLED = 0.88


@dataclasses.dataclass
class _Picture:
    levels: np.ndarray
    data: Distribution | None
    title: str
    label: str

    @property
    def span(self) -> tuple[float, float]:
        ends = [self.levels[0], self.levels[-1]]
        if self.data is not None:
            ends += [self.data.low, self.data.high]
        return min(ends), max(ends)


def levels(source: Source, *, ax: Axes | None = None) -> Axes:
    """Draws the levels over the histogram of what was observed. A table alone has no histogram.

    With a scale for each channel or group, values are shown relative to their own block.
    """
    picture, ax = _picture(source), _axes(ax)
    if picture.data is None:
        ax.set_yticks([])
    else:
        _draw_histogram(picture.data, *picture.span, ax)
    width = 1.2 if len(picture.levels) <= 32 else 0.4
    count = f"{len(picture.levels)} levels"
    upright = ax.get_xaxis_transform()
    ax.vlines(picture.levels, 0, _FILLED, transform=upright, color=_ORANGE, lw=width, label=count)
    ax.update_datalim([(end, 1) for end in picture.span], updatey=False)
    ax.autoscale_view(scaley=False)
    ax.set_xlabel(picture.label)
    ax.set_title(picture.title, parse_math=False)
    ax.legend(loc="upper right", ncols=2, frameon=False)
    return ax


def mapping(source: Source, *, ax: Axes | None = None) -> Axes:
    """Draws the staircase of nearest rounding and its error, over the range that was observed."""
    picture = _picture(source)
    return draw_mapping(picture.levels, *picture.span, picture.title, ax, picture.label)


def draw_mapping(
    table: np.ndarray, low: float, high: float, title: str, ax: Axes | None, label: str = "value"
) -> Axes:
    ax, margin = _axes(ax), (high - low) * 0.03
    edges = np.r_[low - margin, (table[:-1] + table[1:]) / 2, high + margin]
    inputs, outputs = edges.repeat(2)[1:-1], table.repeat(2)
    width = 1.6 if len(table) <= 32 else 0.8
    ax.plot(inputs, outputs, color=_BLUE, lw=width, label="quantized", zorder=3)
    ax.plot(inputs, outputs - inputs, color=_ORANGE, lw=width * 0.7, label="error")
    ax.plot(edges[[0, -1]], edges[[0, -1]], color=_GREY, lw=0.8, ls="--", label="exact")
    ax.set(xlabel=label, ylabel="quantized value, and its error")
    ax.set_title(title, parse_math=False)
    ax.grid(alpha=0.25)
    ax.legend(loc="best")
    return ax


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(figsize=(7, 4), layout="constrained")[1] if ax is None else ax


def _picture(source: Source) -> _Picture:
    observer = observer_of(source)
    if observer is None:
        if isinstance(source, torch.nn.Module):
            raise TypeError(
                f"can plot an observer, a FakeQuantize or a table, got {type(source).__name__}"
            )
        table = _checks.table(source)
        if table.dim() != 1:
            raise ValueError(f"can plot one table at a time, got the shape {tuple(table.shape)}")
        return _Picture(table.detach().double().cpu().numpy(), None, "Levels", "value")

    with statistics_mode(), merge_across(None):  # Often one rank alone draws.
        if isinstance(source, FakeQuantize):
            table, stretch = source.calculate_levels()[0], observer._state.stretch
        elif observer._is_weight:
            table, stretch = observer._held()[0], observer._state.stretch
        else:
            table, _, stretch = observer._fit()
    if table.dim() != 1 or observer._state.summary.is_empty:
        raise ValueError(
            f"{observer._name} has a table for each channel, or took its levels from a converted "
            "model: plot a table from calculate_levels()"
        )
    block = "group" if observer.group_size is not None else "channel"
    end = "clip" if isinstance(observer._clip, float) else "largest value"
    return _Picture(
        np.sort(table.double().cpu().numpy() * stretch),
        Distribution.of(observer._state.summary),
        f"{observer._name}, {observer.bits} bits",
        "value" if observer._is_whole else f"value / its {block}'s {end}",
    )


def _draw_histogram(data: Distribution, low: float, high: float, ax: Axes) -> None:
    edges = np.linspace(low, high, _BARS + 1)
    # The summary's bins widen away from zero. Counting them as points would draw a comb.
    shares = np.diff(np.interp(edges, *_smooth_cumulative(data), left=0, right=1) * (edges > low))
    shares[-1] += 1 - shares.sum()
    ax.stairs(shares, edges, fill=True, color=_BLUE, alpha=0.45, label="observed")
    ax.set_ylabel("share of the values")
    filled = np.sort(shares[shares > 1e-12])
    if len(filled) > 1 and filled[-1] > 100 * np.median(filled):
        ax.set_yscale("log")
        bottom = max(filled[0] / 2, 1e-8)
        ax.set_ylim(bottom, bottom * (filled[-1] / bottom) ** (1.03 / _FILLED))
    else:
        ax.set_ylim(0, filled[-1] * 1.03 / _FILLED)


def _smooth_cumulative(data: Distribution) -> tuple[np.ndarray, np.ndarray]:
    """The distribution function, each point spread as far as its bin and neighbours allow."""
    points = data.points
    gaps = np.diff(points) / 2
    spread = np.minimum(abs(points) / 128, np.minimum(np.r_[0, gaps], np.r_[gaps, 0]))
    after = data.weights.cumsum()
    return np.c_[points - spread, points + spread].ravel(), np.c_[
        after - data.weights, after
    ].ravel()
