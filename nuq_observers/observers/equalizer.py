"""Learns the shift and the scale of each channel that a quantizer with one scale sees."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nuq_observers._kernels.reference import all_ordinary, is_ordinary
from nuq_observers._support.pickling import pickled
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.fit import channel_moments
from nuq_observers.fit.channel_moments import Moments, Units
from nuq_observers.nn.equalization import Equalization
from nuq_observers.nn.kinds.base import even_share
from nuq_observers.observers.recomputation import CallLog

BUFFER, MOMENTS = "channel_units", "channel_moments"
# Other units must leave less than this share of the error. A histogram in the old ones is then of
# no more use, whereas it survives a smaller change.
_CLEAR_GAIN = 0.8
# New units round the weights anew, which undoes what training has gained. So later they need more.
_EARLY_STEPS, _LATE_GAIN = 16, 0.5
_LEAST_ROWS = 8  # Fewer often show differences that the channels do not have.
_KEPT_VALUES = 2**16


class Part(NamedTuple):
    """What one rank knows of the channels."""

    moments: Moments | None = None
    units: Units | None = None
    rows: Tensor | None = None


@pickled
class Channels(NamedTuple):
    """Where an activation has its channels, and what may be done to them.

    Attributes:
        is_folded: whether a layer takes the units in, and so has its say in them.
        rows_have_scales: whether that layer's weight has scales for each row.
        is_learned: whether it learns them, so that the first training step is the last choice.
        group_size: how many neighbouring channels meet under the same scales of that weight.
        first_gain: even channels stay so, unless others leave less than this share of the error.
        by_range: whether a channel counts as spread evenly over its range, as for many even levels.
    """

    length: int
    axis: int
    is_folded: bool = False
    scales: bool = True
    shifts: bool = True
    rows_have_scales: bool = False
    is_learned: bool = False
    group_size: int = 1
    first_gain: float = _CLEAR_GAIN
    by_range: bool = False


class Equalizer:
    """The buffer has the rows (mass, is pinned, scale, shift), and is zero before the first batch.

    So a mean of such buffers, over its mass, is a mean of the units, as with the fit.

    Attributes:
        units: None while the channels are about even.
        is_pinned: whether the units came with a converted model or older state, and never change.
        in_use: what the latest call applied, which under activation checkpointing may be older.
        rows: a sample of the calibration so far, which starts the histogram of new units. It is
            the user's data, and so is never stored.
    """

    rows: Tensor | None = None

    def __init__(self, channels: Channels, bits: int, buffers: dict[str, Tensor]) -> None:
        self.channels, self.bits, self.buffers = channels, bits, buffers
        self.moments: Moments | None = None
        self.calls = CallLog()
        with statistics_mode():
            empty = torch.zeros(4, channels.length, dtype=torch.float32, device="cpu")
            buffers.setdefault(BUFFER, empty.to(buffers["levels"].device))
        self.current: Equalization | None = None
        self.read()

    def read(self) -> None:
        """Takes note of units that were copied or averaged into the buffer."""
        with statistics_mode():
            buffer = self.buffers[BUFFER]
            stored = buffer.to("cpu", torch.float32)
            self.is_pinned, self.units = bool(2 * stored[1, 0] > stored[0, 0]), units_in(stored)
            self.current = None
            if self.units is not None:
                scale, shift = self.units.scale.to(buffer.device), self.units.shift
                shift = None if shift is None else shift.to(buffer.device)
                self.current = Equalization(
                    scale, shift, self.channels.axis, self.channels.is_folded
                )
        self.in_use = self.current

    def write(self, units: Units | None, is_pinned: bool = False) -> None:
        with statistics_mode():
            rows = torch.ones(4, self.channels.length, dtype=torch.float32, device="cpu")
            rows[1], rows[3] = is_pinned, 0
            if units is not None:
                rows[2], rows[3] = units.scale, 0 if units.shift is None else units.shift
        self.replace(rows)

    def replace(self, rows: Tensor) -> None:
        with statistics_mode():
            self.buffers[BUFFER] = self.buffers[BUFFER].float().copy_(rows)
        self.read()

    def move(self, device: torch.device) -> None:
        with statistics_mode():
            buffer = self.buffers[BUFFER].to(device)
            self.buffers[BUFFER] = buffer.clone() if buffer.is_inference() else buffer
        self.read()

    def fits(self, x: Tensor) -> bool:
        axis, length = self.channels.axis, self.channels.length
        return not x.is_nested and x.dim() >= -axis and x.shape[axis] == length

    def measure(self, x: Tensor, weights: Tensor | None, keeps_rows: bool) -> Moments | None:
        windows = x.detach().movedim(self.channels.axis, -1)[None]
        count = windows.shape[:-1].numel()
        share = channel_moments.rows_wanted(self.channels.length) / count
        rows = even_share(windows, windows.dim() - 1, share).reshape(-1, self.channels.length)
        if not all_ordinary(rows := rows.cpu()):  # A zero could be far from its channel's values.
            usual = rows.where(is_ordinary(rows), torch.nan).nanmedian(0).values.nan_to_num()
            rows = rows.where(is_ordinary(rows), usual)
        if keeps_rows:
            both = [_few(rows)] if self.rows is None else [self.rows, _few(rows)]
            self.rows = _few(torch.cat(both))
        if self.channels.by_range:
            top = rows.abs().amax(0)
            low, high = rows.aminmax(dim=0) if self.channels.shifts else (-top, top)
            rows = low + (high - low) * torch.linspace(0, 1, 9, device="cpu")[:, None]
        moments = Moments.of(rows, count, weights, self.channels.group_size)
        return moments if torch.stack(moments).isfinite().all() else None  # Float64 may overflow.

    def calibrate(self, batch: Moments | None, momentum: float | None) -> bool:
        """All batches count. Returns whether the units have changed by much."""
        earlier = self.moments and self.moments.faded(1 - (momentum or 0))
        self.moments = channel_moments.merged([earlier, batch])
        return self._improve([self.moments], _CLEAR_GAIN, follows=True)

    def train(self, parts: Sequence[Part], earlier: Sequence[Moments | None], step: int) -> bool:
        """The same from each rank's latest batch. That may be bad, so the last must gain too."""
        was_left = not self.agree([self.part, *parts], parts)[0]
        batches = [channel_moments.merged(own) for own in ([p.moments for p in parts], earlier)]
        gain = _CLEAR_GAIN if step <= _EARLY_STEPS else _LATE_GAIN
        return self._improve(batches, gain, follows=False) or was_left

    @property
    def part(self) -> Part:
        return Part(self.moments, self.units, self.rows)

    def agree(
        self, asking: Sequence[Part], parts: Sequence[Part], follows: bool = False
    ) -> list[bool]:
        """Takes the best of the parts' units. Returns which of `asking` are near enough to them."""
        total = channel_moments.merged([part.moments for part in parts])
        if self.is_pinned or total is None or len(parts) == 1:
            return [True] * len(asking)
        parts = [part for part in parts if part.moments is not None]
        self.write(min((part.units for part in parts), key=lambda u: total.error(u, self.bits)))
        can_restart = all(part.rows is not None for part in parts)
        self._improve([total], _CLEAR_GAIN * can_restart, follows)
        least = total.error(self.units, self.bits)
        return [_CLEAR_GAIN * total.error(part.units, self.bits) <= least for part in asking]

    def _improve(self, batches: Sequence[Moments | None], gain: float, follows: bool) -> bool:
        """Takes the best units for the first batch, if each is left with that share of its error.

        With `follows`, units that are in use take small changes too.
        """
        if batches[0] is None or batches[0].count[0] < _LEAST_ROWS:
            return False
        best = batches[0].best(self.bits, self.channels.scales, self.channels.shifts)
        errors = [[m.error(u, self.bits) for u in (best, self.units)] for m in batches if m]
        gain = min(gain, self.channels.first_gain) if self.units is None else gain
        jumps = all(new < gain * old for new, old in errors)
        is_near = all(new >= _CLEAR_GAIN * old for new, old in errors)
        if jumps or (follows and is_near and self.units is not None):
            self.write(best)
        return jumps

    def energy(self) -> Tensor | None:
        """The sum of squares of each channel of what is rounded."""
        if self.moments is None or (units := self.units) is None:
            return None
        shift = torch.zeros_like(units.scale) if units.shift is None else units.shift
        moments = self.moments.about(shift.double())
        return moments.count * moments.second.clamp(min=0) / units.scale.square()


def _few(rows: Tensor) -> Tensor:
    return even_share(rows, 1, _KEPT_VALUES / rows.numel())


def units_in(buffer: Tensor) -> Units | None:
    if not buffer[0, 0] > 0:
        return None
    scale, shift = buffer[2:] / buffer[0]
    is_even = (scale == 1).all() and not shift.any()
    return None if is_even else Units(scale, shift if shift.any() else None)
