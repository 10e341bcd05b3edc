"""Plots of one quantizer's levels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from nuq_observers.fit.distribution import Distribution
from nuq_observers.plot import canvas, pictures
from nuq_observers.plot.canvas import BLUE, FILLED, GREY, ORANGE

_MOST_CHANNELS, _FEW_LEVELS = 96, 32


def levels(source: Any, *, log: bool | None = None, ax: Axes | None = None) -> Axes:
    """Draws the levels over the histogram of what was observed.

    With a scale for each channel or group, values are shown relative to their own block. With a
    table for each channel, up to 96 of them are rows of marks.

    Args:
        source: an observer or a FakeQuantize. Or, without a histogram, a table, a PackedTensor or a
            converted layer.
        log: whether values go on a logarithmic axis. None does that for heavy tails.
    """
    picture = pictures.picture(source)
    linear, ax = canvas.linear_reach(picture.values, log), canvas.axes(ax)
    canvas.scale_axis(ax, "x", linear)
    if picture.data is None:
        ax.set_yticks([])
    else:
        canvas.draw_histogram(picture.data, *picture.span, ax)
    channels, count = picture.tables.shape
    shown = picture.tables[:: -(-channels // _MOST_CHANNELS)]
    edges = np.linspace(FILLED, 0, len(shown) + 1)
    ax.vlines(
        shown.ravel(),
        edges[1:].repeat(count),
        edges[:-1].repeat(count),
        transform=ax.get_xaxis_transform(),
        color=ORANGE,
        lw=1.2 if count <= _FEW_LEVELS else 0.4,
        label=f"{count} levels" + f" in each of {len(shown)} channels" * (channels > 1),
    )
    ax.update_datalim([(end, 1) for end in picture.span], updatey=False)
    ax.autoscale_view(scaley=False)
    ax.set_xlabel(picture.label)
    ax.set_title(picture.title, parse_math=False)
    ax.legend(loc="upper right", ncols=2, frameon=False)
    return ax


def mapping(
    source: Any, *, channel: int = 0, log: bool | None = None, ax: Axes | None = None
) -> Axes:
    """Draws the staircase of nearest rounding and its error, over the range that was observed.

    The arguments are those of `levels`. `channel` picks one of several tables.
    """
    return draw_mapping(pictures.picture(source).of_channel(channel), log, ax)


def draw_mapping(picture: pictures.Picture, log: bool | None, ax: Axes | None) -> Axes:
    linear, ax = canvas.linear_reach(picture.values, log), canvas.axes(ax)
    for which in "xy":
        canvas.scale_axis(ax, which, linear)
    (table,), (low, high) = picture.tables, picture.span
    margin = (high - low) * 0.03 * (linear is None)
    edges = np.r_[low - margin, (table[:-1] + table[1:]) / 2, high + margin]
    # On a logarithmic axis the error's straight lines bend, and need points along them.
    steps = np.linspace(edges[:-1], edges[1:], 2 if linear is None else 24, axis=1)
    inputs, outputs = steps.ravel(), table.repeat(steps.shape[1])
    width = 1.6 if len(table) <= _FEW_LEVELS else 0.8
    ax.plot(inputs, outputs, color=BLUE, lw=width, label="quantized", zorder=3)
    ax.plot(inputs, outputs - inputs, color=ORANGE, lw=width * 0.7, label="error")
    ax.plot(edges[[0, -1]], edges[[0, -1]], color=GREY, lw=0.8, ls="--", label="exact")
    ax.set(xlabel=picture.label, ylabel="quantized value, and its error")
    ax.set_title(picture.title, parse_math=False)
    ax.grid(alpha=0.25)
    ax.legend(loc="upper left" if linear is None else "upper center")
    return ax


def history(
    snapshots: Sequence[Any],
    steps: Sequence[float] | None = None,
    *,
    channel: int = 0,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws how levels moved during training.

    Args:
        snapshots: what a FakeQuantize's `calculate_levels()` gave, step after step, or tables.
            Levels are multiplied by the mean size of the scales.
        steps: when each was taken. None counts from zero.
        channel, log: as for `mapping`.
    """
    steps = range(len(snapshots)) if steps is None else steps
    if not len(snapshots) or len(steps) != len(snapshots):
        raise ValueError(f"need a step for each snapshot, got {len(steps)} for {len(snapshots)}")
    tables, label = [], "level"
    for snapshot in snapshots:
        table, scale = snapshot if isinstance(snapshot, tuple) else (snapshot, None)
        factor = 1.0
        if scale is not None:
            whole = scale.numel() == 1
            factor = float(scale if whole else scale.double().abs().mean())
            label = "level times " + ("scale" if whole else "mean scale")
        own = pictures.Picture(pictures.rows(table, factor), None, "Levels in training", label)
        tables.append((own := own.of_channel(channel)).tables[0])
    every = np.concatenate(tables)
    linear, ax = canvas.linear_reach(Distribution(every, np.ones(len(every))), log), canvas.axes(ax)
    canvas.scale_axis(ax, "y", linear)
    # A fit can have fewer levels than the next, where the data had few distinct values.
    lines = np.full((len(tables), max(map(len, tables))), np.nan)
    for line, table in zip(lines, tables, strict=True):
        line[: len(table)] = table
    style = {"lw": 1.2 if lines.shape[1] <= _FEW_LEVELS else 0.4, "marker": "." * (len(lines) == 1)}
    ax.plot(steps, lines, color=BLUE, drawstyle="steps-post", **style)  # type: ignore[arg-type]
    ax.set(xlabel="step", ylabel=label, title=own.title)
    return ax
