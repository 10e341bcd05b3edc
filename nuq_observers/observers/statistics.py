"""What a quantizer remembers of the values that it has seen."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers.fit import clipping
from nuq_observers.fit.channels import add_rows, bounded, record_channels
from nuq_observers.fit.record import record
from nuq_observers.fit.summary import MANTISSA_BITS, Summary, merge_range, narrow_range
from nuq_observers.observers.options import Spec

# Without a momentum, each training step takes this share off the earlier weights and the ranges.
# A range still widens at once, so that what is rare but recent is not clipped.
FADE = 0.05
_SMALL = 2**18  # Fewer values than this take less memory than all the bins.


@dataclasses.dataclass
class Statistics:
    """Kept outside the module's buffers, which DDP would overwrite with those of rank 0."""

    summary: Summary
    seen: int = 0
    range: Tensor | None = None  # The least and the greatest value, for each channel with `axis`.
    unit: Tensor | None = None  # What each channel's values were divided by in the summary.
    channels: Tensor | None = None  # The histogram of each channel, for `per_channel_levels`.

    @classmethod
    def empty(cls, spec: Spec) -> "Statistics":
        return cls(Summary(max(MANTISSA_BITS, min(spec.bits, 8) + 1)))

    @property
    def is_empty(self) -> bool:
        return self.range is None or self.summary.is_empty

    def is_signed(self, spec: Spec) -> bool:
        if spec.signed is not None:
            return spec.signed
        return self.range is not None and bool((self.range[0] < 0).any())

    def flips(self, spec: Spec) -> bool:
        """Whether scales may be negative, which spares the table one of its two ends."""
        return spec.may_flip and self.is_signed(spec)

    def reachable_range(self, spec: Spec) -> tuple[Tensor, Tensor]:
        assert self.range is not None
        low, high = self.range
        return low.clamp(min=0) if spec.signed is False else low, high

    def record(
        self,
        spec: Spec,
        x: Tensor,
        wait: bool = True,
        importance: Tensor | None = None,
        trains: bool = False,
    ) -> None:
        """Adds every value. Without `wait`, nothing here makes the host wait for the device."""
        blocks = spec.granularity.of(x.shape)
        if spec.per_channel_levels:
            blocks.check((x.shape[blocks.axis or 0], 2))
        low, high = ranges = ops.block_range(x, spec.granularity)
        if spec.signed is False:
            low = low.clamp(min=0)
        if not spec.has_groups:
            batch = torch.stack(ranges)
        else:
            batch = torch.stack([ranges[0].min(), ranges[1].max()])
            if spec.per_channel_levels:  # The range then remembers the number of tables.
                batch = batch[:, None].repeat(1, x.shape[spec.granularity.axis or 0])
        self.check_channels(spec, batch)
        if fade := FADE * (trains and spec.momentum is None):
            self._fade()
        if self.range is None:
            self.range = batch
        else:
            self.range = self.range.to(batch)
            merge_range(self.range, batch, spec.momentum)

        unit = None
        if not spec.is_whole:
            if spec.is_per_channel and not isinstance(spec.clip, float):
                low, high = self.reachable_range(spec)
            flip = spec.is_weight and self.flips(spec)
            unit = clipping.block_unit(x, blocks, low, high, spec.clip, flip)
            if spec.is_per_channel:
                unit = self._merged_unit(spec, unit, x.numel(), fade)
                self.unit = unit if self.unit is None else self.unit.to(unit).copy_(unit)
        options: Any = {"weight": importance, "momentum": spec.momentum}
        record(self.summary, x, blocks=blocks, unit=unit, ranges=ranges, wait=wait, **options)
        if spec.per_channel_levels and unit is not None:
            rows = record_channels(self.channels, x, blocks, unit, importance, spec.momentum)
            self.keep_channels(spec, rows)
        self.seen += x.numel()
        if wait and x.numel() < _SMALL:
            self.summary.compact()

    def keep_channels(self, spec: Spec, rows: Tensor) -> None:
        assert self.range is not None
        limit = self.range.shape[1] * spec.bins_per_channel
        self.channels = rows if spec.is_weight else bounded(rows, limit)

    def check_channels(self, spec: Spec, batch: Tensor) -> None:
        if self.range is not None and self.range.shape != batch.shape:
            raise ChannelCountError(
                f"has seen {self.range.shape[-1]} channels along axis {spec.granularity.axis}, "
                f"and now gets {batch.shape[-1]}"
            )

    def on_host(self) -> "Statistics":
        """The same, to be sent or fitted. It shares the summary."""
        ranges, unit = (None if t is None else t.cpu() for t in (self.range, self.unit))
        return dataclasses.replace(self, range=ranges, unit=unit)

    def _fade(self) -> None:
        if self.range is not None:
            narrow_range(self.range, FADE)
            narrow_range(self.summary.ends, FADE)
            self.summary.bins.mul_(1 - FADE)
        if self.channels is not None:
            self.channels = self.channels * self.channels.new_tensor([1, 1 - FADE, 1 - FADE])

    def _merged_unit(self, spec: Spec, unit: Tensor, count: int, fade: float) -> Tensor:
        """Percentiles of batches cannot be merged, so each channel keeps their running mean."""
        if self.unit is None or not isinstance(spec.clip, float):
            return unit
        old, share = self.unit.to(unit), spec.momentum or max(count / (self.seen + count), fade)
        return torch.where((old == 0) | (unit == 0), old + unit, old.lerp(unit, share))


class NoDataError(RuntimeError):
    """Levels were asked for before there was anything to fit them to."""


class ChannelCountError(ValueError):
    """Its message continues the name of a quantizer."""


def merged(spec: Spec, parts: Sequence[Statistics]) -> Statistics:
    """Statistics that have seen the data of all the parts. Those stay as they are."""
    total = Statistics.empty(spec)
    for part in parts:
        total.summary.merge(part.summary)
        total.seen += part.seen
        if part.range is not None and total.range is not None:
            merge_range(total.range, part.range)
        elif part.range is not None:
            total.range = part.range.clone()
    if units := [part.unit for part in parts if part.unit is not None]:
        stacked = torch.stack(units)
        total.unit = stacked.mean(0) if isinstance(spec.clip, float) else stacked.amax(0)
    if channels := [part.channels for part in parts if part.channels is not None]:
        total.channels = add_rows(torch.cat(channels))
    return total
