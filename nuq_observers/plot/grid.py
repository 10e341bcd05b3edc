"""A grid of a model's layers."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn

from nuq_observers._support import checks
from nuq_observers.formats import code_bits
from nuq_observers.plot import canvas, fitting, models, tables, ticks, words
from nuq_observers.plot.pictures import Picture, bits_text
from nuq_observers.plot.sheet import Sheet, Tile

_LARGEST_TYPE = 8.0
_FAR = 4  # Data that reaches this many times as far as its levels would crowd them.
_MARKS = {"input": "in ", "output": "out "}


def layers(
    model: nn.Module,
    *,
    only: str | Iterable[str] | None = None,
    role: str | None = None,
    columns: int | None = None,
    width: float = 7.0,
    log: bool | None = None,
    limit: int = 256,
) -> Figure:
    """Draws a panel for each quantized weight and activation of a model, which stays as it is.

    A packed weight shows how often each code is used. The weights and activations of a prepared
    model show their levels over their histograms. A footnote names the layers that stay float.

    Args:
        model: a converted, prepared or QAT model, from our flows or from torch.ao's.
        only: names and globs of the modules to draw, with all that they contain. None draws all.
        role: "weight" or "activation" draws those alone. None draws both.
        columns: panels in a row. None takes as many as suit the figure, even after it is resized.
        width: that of the figure, in inches. Its height follows from the number of rows.
        log: whether values go on a logarithmic axis. None does that for heavy tails.
        limit: the most panels to draw.

    Returns:
        The figure. Its `axes` are the panels, and the `get_label()` of each is its full name.

    Raises:
        ValueError: if there are more panels than `limit`, or none.
    """
    checks.one_of("role", role, (None, "weight", "activation"))
    checks.one_of("log", log, (None, True, False))
    width, limit = checks.positive("width", width), checks.integer("limit", limit, 1)
    columns = None if columns is None else checks.integer("columns", columns, 1)
    inventory = models.Inventory(model)
    found = inventory.panels if only is None else models.chosen(inventory.panels, only)
    found = [p for p in found if role is None or (p.side == "weight") == (role == "weight")]
    floats = [panel.name for panel in found if panel.is_float]
    found = [panel for panel in found if not panel.is_float]
    if not found:
        where = "the model has" if only is None else "the chosen layers have"
        raise ValueError(f"{where} no quantized {role or 'weight or activation'} to draw")
    if len(found) > limit:
        raise ValueError(
            f"there are {len(found)} panels to draw, and limit={limit}. Choose layers with only=, "
            f"such as only={found[len(found) // 2].name!r}, or raise the limit."
        )
    drawn = inventory.pictures(found)

    figure, size = plt.figure(layout="none"), min(rcParams["font.size"], _LARGEST_TYPE)
    has_activations = any(panel.side != "weight" for panel in found)
    tiles, handles = [], dict[str, Any]()
    for panel, picture in zip(found, drawn, strict=True):
        ax = figure.add_axes((0, 0, 1, 1), label=panel.name)
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(length=2, pad=2.5)
        if picture is None:
            ax.set(xticks=[], yticks=[])
        else:
            handles |= _draw(ax, picture, _linear_reach(panel, picture, log))
        name, mark = words.plain(panel.name) or "(the model)", _MARKS.get(panel.side, "")
        note = ", ".join([panel.side] * has_activations + _facts(picture))
        tiles.append(Tile(ax, name, mark, note, ax.get_xlabel()))
    legend = None
    if handles:
        options = fitting.LEGEND | {"ncols": len(handles), "fontsize": size, "borderaxespad": 0}
        legend = figure.legend(list(handles.values()), list(handles), loc="upper center", **options)
    has_shares = any(p is not None and p.has_shares for p in drawn)
    sheet = Sheet(
        figure, tiles, legend, tables.SHARE * has_shares, _footnote(floats), columns, size
    )
    figure.set_size_inches(width, sheet.natural_height(72 * width) / 72)
    figure.set_layout_engine(sheet)
    sheet.execute(figure)
    return figure


def _linear_reach(panel: models.Panel, picture: Picture, log: bool | None) -> float | None:
    """A logarithmic axis splits a weight's bell in two, so it is only for levels that need it."""
    if log is None and panel.side == "weight" and picture.data is not None:
        levels = dataclasses.replace(picture, data=None).values
        if picture.data.reach < _FAR * levels.reach:
            return canvas.linear_reach(levels, log)
    return canvas.linear_reach(picture.values, log)


def _draw(ax: Axes, picture: Picture, linear: float | None) -> dict[str, Any]:
    """Returns the entries that it needs in the legend."""
    canvas.scale_axis(ax, "x", linear)
    entries = tables.draw_levels(picture, ax, weight=0.65)
    ticks.space(ax.xaxis, linear, most=5, overhang=1.4)
    if picture.has_shares:
        ticks.space(ax.yaxis, most=3)
    ax.set(xlabel=canvas.label(picture.label, linear), ylabel="")
    return entries


def _facts(picture: Picture | None) -> list[str]:
    """The most telling first, as a narrow panel has no room for the last."""
    if picture is None:
        return ["no data seen"]
    count = picture.tables.shape[1]
    if picture.counts is None:
        return [f"{count} levels"]
    unused = [f"{picture.unused} unused"] * (picture.unused > 0)
    bits = code_bits(count)
    size = bits_text(bits) if math.log2(count) == bits else f"{count} levels"
    return [size, *unused, f"entropy {picture.entropy:.2f}"]


def _footnote(floats: list[str]) -> str:
    """Its last clauses may be dropped, so it begins with the count."""
    if not floats:
        return ""
    count = "1 float weight is" if len(floats) == 1 else f"{len(floats)} float weights are"
    return f"{count} not drawn: " + ", ".join(words.plain(name) for name in floats)
