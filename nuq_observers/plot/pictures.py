"""Takes levels and a histogram from whatever the user passes."""

import dataclasses
from typing import Any

import numpy as np
import torch

from nuq_observers import _checks
from nuq_observers._ranks import merge_across
from nuq_observers.fit.distribution import Distribution
from nuq_observers.flows.config import observer_of
from nuq_observers.nn import ActivationQuantizer, PackedLayer
from nuq_observers.observers.recorder import statistics_mode
from nuq_observers.packed import PackedTensor
from nuq_observers.qat import FakeQuantize


@dataclasses.dataclass
class Picture:
    tables: np.ndarray  # A row for each channel, or one for all.
    data: Distribution | None
    title: str
    label: str

    @property
    def span(self) -> tuple[float, float]:
        ends = [] if self.data is None else [self.data.low, self.data.high]
        return min([self.tables.min(), *ends]), max([self.tables.max(), *ends])

    @property
    def values(self) -> Distribution:
        """What the axis must resolve."""
        return self.data or Distribution(self.tables.ravel(), np.ones(self.tables.size))

    def of_channel(self, channel: int) -> "Picture":
        channel = _checks.integer("channel", channel, 0, len(self.tables) - 1)
        title = self.title + f", channel {channel}" * (len(self.tables) > 1)
        return dataclasses.replace(self, tables=self.tables[[channel]], title=title)


def rows(levels: Any, factor: float = 1.0) -> np.ndarray:
    return np.sort(np.atleast_2d(_checks.table(levels).detach().double().cpu().numpy()) * factor)


def picture(source: Any) -> Picture:
    if isinstance(source, PackedLayer):
        source = source.packed()
    if isinstance(source, PackedTensor):
        return Picture(rows(source.levels), None, f"Levels, {source.bits} bits", "value / scale")
    if isinstance(source, ActivationQuantizer):
        return Picture(rows(source.levels), None, "Levels", "value / scale")
    if (observer := observer_of(source)) is None:
        if isinstance(source, torch.nn.Module):
            raise TypeError(
                "can plot an observer, a FakeQuantize, a converted layer or a table, got "
                f"{type(source).__name__}"
            )
        try:
            return Picture(rows(source), None, "Levels", "value")
        except ValueError as error:
            advice = "To see a weight or an activation, use plot.compare, or an observer of it."
            raise ValueError(f"this is not a table: {error}. {advice}") from None

    with statistics_mode(), merge_across(None):  # Often one rank alone draws.
        if isinstance(source, FakeQuantize):
            table, stretch = source.calculate_levels()[0], observer._state.stretch
        elif observer._is_weight:
            table, stretch = observer._held()[0], observer._state.stretch
        else:
            table, _, stretch = observer._fit()
    title, summary = f"{observer._name}, {observer.bits} bits", observer._state.summary
    if summary.is_empty:  # It took its levels from a converted model.
        return Picture(rows(table), None, title, "value / scale")
    block = "group" if observer.group_size is not None else "channel"
    end = "clip" if isinstance(observer._clip, float) else "largest value"
    label = "value" if observer._is_whole else f"value / its {block}'s {end}"
    return Picture(rows(table, stretch), Distribution.of(summary), title, label)
