"""Plots of errors: of methods on one tensor, and of the layers of a model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from nuq_observers._kernels.reference import is_ordinary
from nuq_observers._support import checks
from nuq_observers._support.devices import in_float64
from nuq_observers._support.ranks import merge_across
from nuq_observers.calibrate.reporting import UNITS
from nuq_observers.fit.distribution import Distribution
from nuq_observers.fit.record import record
from nuq_observers.fit.summary import Summary
from nuq_observers.formats import Blocks
from nuq_observers.model import config
from nuq_observers.observers import fitter
from nuq_observers.observers.base import quantizer_of
from nuq_observers.observers.weights import as_matrix
from nuq_observers.plot import canvas, heading, pictures, ticks
from nuq_observers.plot.canvas import BLUE, GREY, ORANGE
from nuq_observers.qat import FakeQuantize

_MOST_LAYERS, _MOST_DECADES = 40, 6


def compare(
    x: Tensor, methods: Mapping[str, Any], *, log: bool | None = None, ax: Axes | None = None
) -> Axes:
    """Fits several methods to one tensor, and draws each one's levels and error over its histogram.

    The error is the norm of the difference over the norm of `x`. Where a method has many scales or
    tables, the levels drawn are those of the block with the median scale. The histogram's heights
    are square roots, so that its tails show.

    Args:
        x: an `nn.Parameter` is taken for a weight, and any other tensor for an activation.
        methods: observer classes or their `with_args()`, by the name to show.
        log: whether values go on a logarithmic axis. None does that for heavy tails.
        ax: the axes to draw into. None makes a new figure.

    Returns:
        The axes.
    """
    checks.float_tensor("x", x)
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError(f"methods must be a dict of names and observer classes, got {methods!r}")
    role = "weight" if isinstance(x, torch.nn.Parameter) else "activation"
    x = as_matrix(x.detach()) if role == "weight" else x.detach()
    with torch.no_grad(), merge_across(None):
        built = (config.build(method, role, None, qat=True) for method in methods.values())
        results = [_try(quantizer, x) for quantizer in built]
    record(summary := Summary(), x)
    data = Distribution.of(summary)

    linear, ax = canvas.linear_reach(data, log), canvas.axes(ax, 1.4 + 0.45 * len(results))
    canvas.scale_axis(ax, "x", linear)
    if data.low < data.high:
        edges = canvas.evenly(ax, data.low, data.high, 121)
        heights = np.sqrt(canvas.shares(data, edges).clip(0))
        behind: Any = {"color": GREY, "alpha": 0.35, "transform": ax.get_xaxis_transform()}
        ax.stairs(heights / heights.max(), edges, fill=True, **behind)
    for row, (table, _) in enumerate(results):
        ax.vlines(table, row - 0.32, row + 0.32, color=BLUE, lw=1.3 if len(table) <= 32 else 0.4)
    right = ax.secondary_yaxis("right")
    right.tick_params(length=0)
    percents = [f"{100 * error:#.3g}".rstrip(".") + "%" for _, error in results]
    ticks.name_rows(ax.yaxis, list(map(str, methods)), range(len(results)), share=0.4)
    ticks.name_rows(right.yaxis, percents, range(len(results)))
    ax.set(xlabel=canvas.label("value", linear), ylim=(len(results) - 0.5, -0.5))
    return heading.add(ax, "Levels and relative error")


def _try(quantizer: Any, x: Tensor) -> tuple[np.ndarray, float]:
    if not isinstance(quantizer, FakeQuantize):
        raise TypeError(f"a method must be one of our observer classes, got {quantizer!r}")
    rounded, ordinary = quantizer.eval()(x), is_ordinary(x)
    exact, observer = in_float64(x[ordinary]), quantizer.activation_post_process
    difference = in_float64(rounded[ordinary]) - exact
    error = float(difference.norm() / exact.norm()) if exact.any() else 0.0
    levels, scale = quantizer.calculate_levels()
    if scale is None:
        spec = quantizer_of(observer).spec
        scale = fitter.scale_for(spec, x, levels, False, spec.stochastic)
    place = scale.abs().flatten().argsort()[scale.numel() // 2]
    if levels.dim() == 2:
        blocks = Blocks(x.shape, observer.axis, None)
        channel = blocks.along_axis(torch.arange(len(levels)), scale.dim())
        levels = levels[channel.expand(scale.shape).flatten()[place.cpu()]]
    return pictures.rows(levels, float(scale.flatten()[place]))[0], error


def errors(report: Sequence[Mapping[str, Any]], *, ax: Axes | None = None) -> Axes:
    """Draws the sensitivity of each layer in a `report`, or in a part of one.

    Where inputs are quantized, marks show the weight's and the input's own. A report that has no
    sensitivities shows each layer's weight and output error instead.

    Of more than 40 layers it shows the 40 worst, in the model's order. Where the rows are too
    close for all their names, the worst layers keep theirs.

    Args:
        report: what `nuq.report` returned, or a list of its records.
        ax: the axes to draw into. None makes a new figure.

    Returns:
        The axes.
    """
    if not isinstance(report, Sequence):
        raise TypeError(f"report must come from nuq.report, got {type(report).__name__}")
    known = ("sensitivity", "output_error", "weight_error")
    keys = [key for key in known if any(r.get(key) is not None for r in report)]
    if not keys:
        raise ValueError("the report has no layer with an error to draw")
    measured = [r for r in report if any(r[key] is not None for key in keys)]
    worst = sorted(range(len(measured)), key=lambda i: -(measured[i][keys[0]] or 0))
    kept = sorted(worst := worst[:_MOST_LAYERS])
    shown = [measured[i] for i in kept]
    ax = canvas.axes(ax, 1.4 + 0.2 * len(shown))
    if any(r.get("sensitivity") not in (None, 0, math.inf) for r in shown):
        title, most = "Sensitivity by layer", "most sensitive"
        ax.set_xlabel(UNITS.get(getattr(report, "metric", ""), "sensitivity") + " (log)")
        _draw_sensitivities(shown, ax)
    else:
        title, most = "Error by layer", "worst"
        _mark(shown, {"weight_error": "weight", "output_error": "output"}, 100, ax)
        ax.set(xlabel="relative error, %", xlim=(0, 1.06 * max(ax.dataLim.x1, 0) or 1))
    names = [r["layer"] or "(the model)" for r in shown]
    ticks.name_rows(ax.yaxis, names, [kept.index(i) for i in worst], share=0.6)
    ticks.number(ax.xaxis)
    ax.set(ylim=(len(shown) - 0.5, -0.5), axisbelow=True)
    ax.grid(alpha=0.25)
    title = f"The {len(shown)} {most} of {len(measured)}" if shown != measured else title
    return heading.add(ax, title, legend=True)


def _mark(records: Sequence[Any], labels: dict[str, str], factor: float, ax: Axes) -> None:
    for (key, label), colour, marker in zip(labels.items(), (BLUE, ORANGE), "oD", strict=True):
        values = factor * np.array([r[key] for r in records], float)
        if not np.isnan(values).all():
            ax.plot(values, range(len(records)), marker, ms=4, mew=0, color=colour, label=label)


def _draw_sensitivities(records: Sequence[Any], ax: Axes) -> None:
    totals = np.array([r["sensitivity"] for r in records], float)
    known = totals[np.isfinite(totals) & (totals > 0)]
    ax.set_xscale("log", nonpositive="mask")
    if any(r["input_sensitivity"] for r in records):
        _mark(records, {"weight_sensitivity": "weight", "input_sensitivity": "input"}, 1, ax)
    high = 2 * max(known.max(), ax.dataLim.x1)
    low = max(min(known.min() / 10, ax.dataLim.minposx / 2), high / 10**_MOST_DECADES)
    widths = np.nan_to_num(totals, posinf=high).clip(low) - low
    ax.barh(range(len(records)), widths, 0.7, low, color=GREY, alpha=0.5, label="layer")
    ax.set_xlim(low, high)
    for row in np.flatnonzero(~np.isfinite(totals)).tolist():
        ax.text(low, row, " unknown" if np.isnan(totals[row]) else " infinite", va="center", size=7)
