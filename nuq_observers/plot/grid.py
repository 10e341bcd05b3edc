"""A grid of a model's layers."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn

from nuq_observers._support import checks
from nuq_observers.formats import code_bits
from nuq_observers.integer import IntegerModel, PreparedModel
from nuq_observers.nn.replicas import unwrapped
from nuq_observers.plot import canvas, heading, integers, models, tables, words
from nuq_observers.plot.pictures import Picture, bits_text, clipped_text

_LARGEST_TYPE, _GREY = 7.0, "#555555"
_WIDE, _HIGH = 15.5, 13.0  # A panel with all its text, in units of the font's size.
_FAR = 4  # Data that reaches this many times as far as its levels would crowd them.


def layers(
    model: nn.Module | IntegerModel,
    batches: Iterable[Any] | None = None,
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
        model: a converted, prepared or QAT model, from our flows, torch.ao's or `nuq.integer`.
        batches: as for `quantize_model`. A converted model runs them. Each activation then shows
            its histogram, its clipped share, and the range of each channel.
        only: names and globs of the modules to draw, with all that they contain. None draws all.
        role: "weight" or "activation" draws those alone. None draws both.
        columns: panels in a row. None takes as many as suit the width.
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
    inventory = _inventory(unwrapped(model))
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
    return _grid(found, inventory.pictures(found, batches), floats, columns, width, log)


def _inventory(model: Any) -> Any:
    if isinstance(model, IntegerModel):
        return integers.Converted(model)
    return integers.Prepared(model) if isinstance(model, PreparedModel) else models.Inventory(model)


def _grid(
    panels: list[models.Panel],
    drawn: list[Picture | None],
    floats: list[str],
    columns: int | None,
    width: float,
    log: bool | None,
) -> Figure:
    size, page = min(rcParams["font.size"], _LARGEST_TYPE), 72 * width  # In points.
    columns = min(columns or max(int((page - 2 * size) / (_WIDE * size)), 1), len(panels))
    rows, wide = math.ceil(len(panels) / columns), (page - 3 * size) / columns
    has_ranges = any(picture is not None and picture.ranges is not None for picture in drawn)
    height = rows * (1 + has_ranges / 4) * max(_HIGH * size, min(0.6 * wide, 170)) + 5 * size
    figure = plt.figure(figsize=(width, height / 72))
    # The layout leaves no room for the width of titles, which may reach past their axes.
    figure.set_layout_engine("constrained", rect=(0, 0, 1 - size / page, 1))
    cells = figure.add_gridspec(rows, columns)

    names = [words.plain(panel.name) or "(the model)" for panel in panels]
    length = words.capacity(max(names, key=len), size, wide - size)
    has_activations = any(panel.side != "weight" for panel in panels)
    entries: dict[str, Any] = {}
    for i, name in enumerate(words.shortened(names, length)):
        panel, picture = panels[i], drawn[i]
        ax = figure.add_subplot(cells[i], label=panel.name)
        ax.set_title(name, loc="center", y=1, pad=5, fontsize=size, parse_math=False)
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(length=2, pad=2.5, labelsize=size)
        if picture is None:
            ax.set(xticks=[], yticks=[])
        else:
            entries |= _draw(ax, picture, _linear_reach(panel, picture, log))

    units = {ax.get_xlabel() for ax in figure.axes} - {""}
    shared = units.pop() if len(units) == 1 else ""
    for ax, panel, picture in zip(figure.axes, panels, drawn, strict=True):
        note = ", ".join([panel.side] * has_activations + _facts(picture))
        note = textwrap.fill(note, words.capacity(note, size, wide - size))
        unit = "" if shared else ax.get_xlabel()
        ax.set_xlabel(f"{unit}\n{note}".strip(), fontsize=size, color=_GREY, labelpad=2)
    if any(picture is not None and picture.has_shares for picture in drawn):
        figure.supylabel(tables.SHARE, fontsize=size)

    # Constrained layout would put the legend on a suptitle or a supxlabel, so it holds their text.
    lines = [shared, _footnote(floats, size, page - 2 * size)]
    options = heading.LEGEND | {
        "ncols": 6 if width > 5 else 3,
        "fontsize": size,
        "title_fontsize": size,
    }
    legend = figure.legend(entries.values(), entries, loc="outside lower center", **options)
    legend.set_title("\n".join(filter(None, lines)))
    legend.get_title().set(parse_math=False, multialignment="center")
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
    ax.set(xlabel=canvas.label(picture.label, linear), ylabel="")
    return entries


def _facts(picture: Picture | None) -> list[str]:
    if picture is None:
        return ["no data seen"]
    count = picture.tables.shape[1]
    if picture.counts is None:
        clipped = [] if picture.clipped is None else [clipped_text(picture.clipped)]
        return [f"{count} levels", *(text.replace(" ", "\N{NO-BREAK SPACE}") for text in clipped)]
    unused = [f"{picture.unused} unused"] * (picture.unused > 0)
    bits = code_bits(count)
    size = bits_text(bits) if math.log2(count) == bits else f"{count} levels"
    return [size, *unused, f"entropy {picture.entropy:.2f}"]


def _footnote(floats: list[str], size: float, room: float) -> str:
    if not floats:
        return ""
    count = "1 float weight is" if len(floats) == 1 else f"{len(floats)} float weights are"
    whole = f"{count} not drawn: " + ", ".join(map(words.plain, floats))
    length = words.capacity(whole[:200], size, room)
    return textwrap.shorten(whole, length, placeholder=" " + words.GAP, break_long_words=False)
