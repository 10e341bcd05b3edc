"""Takes levels and a histogram from whatever the user passes."""

import dataclasses
from typing import Any

import numpy as np
import torch

from nuq_observers._support import checks
from nuq_observers._support.ranks import merge_across
from nuq_observers.fit.distribution import Distribution
from nuq_observers.model.config import observer_of
from nuq_observers.nn import ActivationQuantizer, PackedLayer
from nuq_observers.nn.basis import Basis
from nuq_observers.nn.packed import packed_weights
from nuq_observers.observers.base import quantizer_of
from nuq_observers.packed import PackedTensor
from nuq_observers.qat import grid_of


@dataclasses.dataclass
class Picture:
    tables: np.ndarray  # A row for each channel, or one for all.
    data: Distribution | None
    title: str
    label: str
    counts: np.ndarray | None = None  # How many values have each code.
    ranges: np.ndarray | None = None  # The least and the greatest value, in a row for each channel.

    @property
    def reach(self) -> tuple[float, float]:
        """Half a step past the outer levels. Values beyond that count as clipped."""
        table = np.unique(self.tables)
        steps = np.diff(table) if len(table) > 1 else [0]
        return table[0] - steps[0] / 2, table[-1] + steps[-1] / 2

    @property
    def clipped(self) -> float | None:
        """The share of the histogram that is out of reach, if one table serves all of it."""
        if self.data is None or len(self.tables) > 1:
            return None
        (low, high), points = self.reach, self.data.points
        return float(self.data.weights[(points < low) | (points > high)].sum())

    @property
    def has_shares(self) -> bool:
        return self.data is not None or self.counts is not None

    @property
    def usage(self) -> np.ndarray:
        """The share of the values that have each code."""
        assert self.counts is not None
        return self.counts / max(self.counts.sum(), 1)

    @property
    def unused(self) -> int:
        return int((self.usage == 0).sum())

    @property
    def entropy(self) -> float:
        used = self.usage[self.usage > 0]
        return float((used * np.log2(1 / used)).sum())

    @property
    def span(self) -> tuple[float, float]:
        ends = [] if self.data is None else [self.data.low, self.data.high]
        return min([self.tables.min(), *ends]), max([self.tables.max(), *ends])

    @property
    def values(self) -> Distribution:
        """What the axis must resolve."""
        return self.data or Distribution(self.tables.ravel(), np.ones(self.tables.size))

    def of_channel(self, channel: int) -> "Picture":
        channel = checks.integer("channel", channel, 0, len(self.tables) - 1)
        title = self.title + f", channel {channel}" * (len(self.tables) > 1)
        return dataclasses.replace(self, tables=self.tables[[channel]], title=title)


def rows(levels: Any, factor: float = 1.0) -> np.ndarray:
    return np.sort(np.atleast_2d(checks.table(levels).detach().cpu().double().numpy()) * factor)


def clipped_text(share: float) -> str:
    percent = "<0.01" if share < 1e-4 else f"{100 * share:.{2 + (share > 0.99)}g}"
    return f"{percent}% clipped" if share else "none clipped"


def bits_text(bits: int) -> str:
    return f"{bits} bit" + "s" * (bits > 1)


def of_packed(packed: PackedTensor, basis: Basis | None = None, counted: bool = True) -> Picture:
    """`counted` says whether to read the codes."""
    if packed.data.is_meta:
        raise ValueError("cannot draw packed weights that are offloaded or on the meta device")
    counts, basis = None, basis or Basis()
    if counted:
        counts = packed.codes().flatten().bincount(minlength=packed.levels.shape[-1]).cpu().numpy()
    label = "rotated " * (basis.rotation > 1) + "value / scale"
    label += "s" * (basis.column_scale is not None)
    if counted and packed.levels.dim() == 2:
        label = "level, mean of the channels"
    return Picture(rows(packed.levels), None, f"Levels, {bits_text(packed.bits)}", label, counts)


def picture(source: Any, counted: bool = False) -> Picture:
    if isinstance(source, PackedLayer):
        weights = packed_weights(source)
        if "weight" not in weights:
            raise ValueError(
                f"this layer's packed weights are {list(weights)}: pass layer.packed(name), or "
                "draw them all with plot.layers"
            )
        return of_packed(source.packed(), weights["weight"].basis, counted)
    if isinstance(source, PackedTensor):
        return of_packed(source, None, counted)
    if isinstance(source, ActivationQuantizer):
        return Picture(rows(source.levels), None, "Levels", "value / scale")
    if (observer := observer_of(source)) is None:
        if isinstance(source, torch.nn.Module):
            raise TypeError(
                "can plot an observer, a FakeQuantize, a converted layer or a table, got "
                f"{type(source).__name__}. For a whole model, use plot.layers."
            )
        try:
            return Picture(rows(source), None, "Levels", "value")
        except ValueError as error:
            advice = "To see a weight or an activation, use plot.compare, or an observer of it."
            raise ValueError(f"this is not a table: {error}. {advice}") from None

    quantizer = quantizer_of(observer)
    spec, summary = quantizer.spec, quantizer.statistics.summary
    with merge_across(None):  # Often one rank alone draws.
        table, scale, *_, stretch = grid_of(source)
    stretch = float(scale) if spec.is_whole and scale is not None else stretch
    title = f"{quantizer.name}, {bits_text(observer.bits)}"
    if summary.is_empty:  # It took its levels from a converted model.
        return Picture(rows(table), None, title, "value / scale")
    block = "group" if spec.has_groups else "channel"
    end = "clip" if isinstance(spec.clip, float) else "absmax"
    label = "value" if spec.is_whole else f"value / {block}'s {end}"
    return Picture(rows(table, stretch), Distribution.of(summary), title, label)
