"""Plots of one quantizer's levels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from nuq_observers.fit.distribution import Distribution
from nuq_observers.formats import code_bits
from nuq_observers.plot import canvas, heading, pictures, ticks
from nuq_observers.plot.canvas import BLUE, GREEN, GREY, ORANGE

SHARE = "share of values"
_MOST_CHANNELS, _FEW_LEVELS = 96, 32
_RUG, _RANGES = 0.08, 0.3  # The shares of the height for the levels' marks, and for the channels.


def levels(source: Any, *, log: bool | None = None, ax: Axes | None = None) -> Axes:
    """Draws an observer's levels over its histogram, or how often a packed weight uses each code.

    With a scale for each channel or group, values are shown relative to their own block. An
    observer with a table for each channel shows up to 96 of them, as rows of marks. A packed
    weight with such tables shows each code at the mean of its levels.

    Args:
        source: an observer, a FakeQuantize, a converted layer, a PackedTensor or a table.
        log: whether values go on a logarithmic axis. None does that for heavy tails.
        ax: the axes to draw into. None makes a new figure.

    Returns:
        The axes.
    """
    picture = pictures.picture(source, counted=True)
    linear, ax = canvas.linear_reach(picture.values, log), canvas.axes(ax)
    canvas.scale_axis(ax, "x", linear)
    draw_levels(picture, ax)
    title = picture.title
    if picture.counts is not None:
        bits = code_bits(len(picture.counts))
        title = f"{bits}-bit codes, entropy {picture.entropy:.2f} bits"
    clipped = f", {pictures.clipped_text(picture.clipped)}" if picture.clipped else ""
    ax.set_xlabel(canvas.label(picture.label, linear) + clipped)
    return heading.add(ax, title, legend=True)


def draw_levels(picture: pictures.Picture, ax: Axes, weight: float = 1.0) -> dict[str, Artist]:
    """`weight` scales lines and markers. Returns what was drawn, by its name in a shared legend."""
    if picture.has_shares:
        ax.set_ylabel(SHARE)
    else:
        ax.set_yticks([])
    if picture.counts is not None:
        return _draw_usage(picture, ax, weight)
    drawn, (channels, count) = {}, picture.tables.shape
    shown = picture.tables[:: -(-channels // _MOST_CHANNELS)]
    top, bottom = 0.97, 0.0
    if picture.data is not None:  # Marks stand above the histogram, so that they cannot hide it.
        bottom = top - _RUG * min(len(shown), 3)
        filled = bottom - 0.03 - (_RANGES + 0.03) * (picture.ranges is not None)
        drawn["observed"] = canvas.draw_histogram(picture.data, *picture.span, ax, filled)
    edges = np.linspace(top, bottom, len(shown) + 1)
    which = f"{len(shown)} of " * (len(shown) < channels) + f"{channels} channels"
    style: Any = {"transform": ax.get_xaxis_transform(), "color": ORANGE}
    drawn["levels"] = ax.vlines(
        shown.ravel(),
        edges[1:].repeat(count),
        edges[:-1].repeat(count),
        lw=weight * (1.1 if count <= _FEW_LEVELS else 0.4),
        label=f"{count} levels" + f", {which}" * (channels > 1),
        **style,
    )
    if bottom and channels == 1 and count <= _FEW_LEVELS:
        ax.vlines(shown[0], 0, bottom, lw=weight * 0.7, alpha=0.35, **style)
    if picture.clipped:
        (left, right), (low, high) = picture.span, picture.reach
        tails = [(a, b - a) for a, b in ((left, low), (high, right)) if a < b]
        style |= {"color": GREY, "alpha": 0.2, "lw": 0, "zorder": 0}
        drawn["clipped"] = ax.broken_barh(tails, (0, 1), **style)
    if picture.ranges is not None:
        drawn["channel ranges"] = _draw_ranges(picture.ranges, bottom - 0.03, ax)
    ax.update_datalim([(end, 1) for end in picture.span], updatey=False)
    ax.autoscale_view(scaley=False)
    return drawn


def _draw_ranges(ranges: np.ndarray, top: float, ax: Axes) -> Artist:
    """A bar for each channel, with the widest lowest."""
    ranges, step = ranges[np.diff(ranges)[:, 0].argsort()], _RANGES / max(len(ranges), 1)
    # A bar's top and bottom. NaN ends it, where there is room for a gap.
    ends = [0, 0.6, np.nan] if len(ranges) <= _FEW_LEVELS else [0, 1]
    heights = top - step * (np.arange(len(ranges))[:, None] + ends).ravel()
    low, high = ranges.repeat(len(ends), 0).T
    style: Any = {"transform": ax.get_xaxis_transform(), "color": GREEN, "alpha": 0.6, "lw": 0.4}
    return ax.fill_betweenx(heights, low, high, zorder=2.2, **style)


def _draw_usage(picture: pictures.Picture, ax: Axes, weight: float) -> dict[str, Artist]:
    places, shares = picture.tables.mean(0), picture.usage
    used, is_few = shares > 0, len(shares) <= _FEW_LEVELS
    bottom = canvas.scale_shares(ax, shares, 0.93)
    thickness = weight * (1.6 if is_few else 0.5)
    ax.vlines(places, bottom, shares.clip(bottom), color=BLUE, lw=thickness)
    # A dot tells a code that is rare from one that is unused.
    dots: Any = {"color": BLUE, "ms": weight * (4.5 if is_few else 1.8), "mew": 0, "clip_on": False}
    label = f"{used.sum()} of {len(used)} codes used"
    (line,) = ax.plot(places[used], shares[used], "o", label=label, **dots)
    drawn: dict[str, Artist] = {"used code": line}
    if not used.all():
        (drawn["unused code"],) = ax.plot(
            places[~used],
            np.zeros(picture.unused),
            "x",
            color=ORANGE,
            ms=weight * (6 if is_few else 4),
            mew=weight * (1.5 if is_few else 0.8),
            transform=ax.get_xaxis_transform(),
            clip_on=False,
            zorder=3,
            label=f"{picture.unused} unused",
        )
    return drawn


def mapping(
    source: Any, *, channel: int = 0, log: bool | None = None, ax: Axes | None = None
) -> Axes:
    """Draws the staircase of nearest rounding and its error, over the range that was observed.

    Args:
        source: an observer, a FakeQuantize, a converted layer, a PackedTensor or a table.
        channel: which table to draw, where each channel has its own.
        log: whether values go on a logarithmic axis. None does that for heavy tails.
        ax: the axes to draw into. None makes a new figure.

    Returns:
        The axes.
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
    ax.set_xlabel(canvas.label(picture.label, linear))
    ax.set_ylabel(canvas.label("output and error", linear))
    ax.grid(alpha=0.25)
    return heading.add(ax, picture.title, legend=True)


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
        channel: which table to draw, where each channel has its own.
        log: whether levels go on a logarithmic axis. None does that for heavy tails.
        ax: the axes to draw into. None makes a new figure.

    Returns:
        The axes.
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
            factor = float(scale if whole else scale.cpu().double().abs().mean())
            label = "level \N{MULTIPLICATION SIGN} " + ("scale" if whole else "mean scale")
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
    ticks.number(ax.xaxis, integer=True)
    ax.set(xlabel="step", ylabel=canvas.label(label, linear))
    return heading.add(ax, own.title)
