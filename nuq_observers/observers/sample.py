"""The sample that training steps write on the device, and its way into the statistics."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nuq_observers._kernels import step
from nuq_observers.fit.channels import add_values
from nuq_observers.fit.record import block_weights, check_size, update_pivot
from nuq_observers.observers.options import Spec
from nuq_observers.observers.statistics import FADE, Statistics

BATCHES, _VALUES_A_BATCH = 32, 1024
_WIDEST_GROUP = 128


class Sample(NamedTuple):
    """A ring of batches, as `Step` describes it."""

    values: Tensor
    counts: Tensor

    @classmethod
    def between_refits(cls, spec: Spec, channels: int, device: torch.device) -> "Sample":
        """The largest ring, whose shape stored state has."""
        return cls.zeros(BATCHES, *_rows(spec, channels, _VALUES_A_BATCH), device)

    @classmethod
    def of_one_batch(cls, spec: Spec, x: Tensor) -> "Sample":
        """One batch, with enough values for a fit of its own."""
        wanted = 2**16 if spec.bits <= 4 else 2**17
        if spec.per_channel_levels:
            wanted = max(wanted, x.shape[spec.granularity.axis or 0] * spec.bins_per_channel)
        return cls.zeros(1, *room_for(spec, x.shape, wanted), x.device)

    @classmethod
    def zeros(cls, batches: int, rows: int, width: int, device: torch.device) -> "Sample":
        shape = batches, rows, step.SAMPLE_HEADER + width
        values = torch.zeros(shape, dtype=torch.float32, device=device)
        return cls(values, values.new_zeros(2, dtype=torch.int64))

    @property
    def room(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[2] - step.SAMPLE_HEADER


def room_for(spec: Spec, shape: torch.Size, values: int = _VALUES_A_BATCH) -> tuple[int, int]:
    """The rows and the width that such a batch fills. More of either gives the same statistics."""
    blocks = spec.granularity.of(shape)
    (rows, width), runs = _rows(spec, math.prod(blocks.scale_shape), values), step.run_count(blocks)
    return min(rows, runs), min(
        width, step.runs(blocks)[1] * (1 if spec.has_groups else -(-runs // rows))
    )


def can_sample(spec: Spec) -> bool:
    """A few values cannot give a block's percentile, and a sampled group has lost its channel."""
    by_percentile = isinstance(spec.clip, float) and not spec.is_whole
    return not by_percentile and not (spec.per_channel_levels and spec.has_groups)


def _rows(spec: Spec, channels: int, values: int) -> tuple[int, int]:
    if size := spec.granularity.group_size:
        width = min(size, _WIDEST_GROUP)
        return values // max(width, step.SAMPLE_HEADER), width
    rows = channels if spec.is_per_channel else step.STRIPES
    return rows, max(values // rows, 2 << spec.bits if spec.per_channel_levels else 1)


def drain(
    sample: Sample, spec: Spec, into: Statistics, dtype: torch.dtype, recentres: bool = False
) -> int:
    """Moves the batches into the statistics, on the host. Returns how many values were left out.

    Each sampled value stands for its share of its row. A row's least and greatest value count once
    each, so that no outlier is missed.

    Unless it `recentres` the histogram, draining in two parts gives the bits of draining once. A
    checkpoint relies on that: it holds the first part as statistics, and leaves its slots zero.
    """
    batches, left_out = sample.counts.tolist()
    kept = min(batches, len(sample.values))
    ring = sample.values.cpu().numpy()[np.arange(batches - kept, batches) % max(kept, 1)]
    sample.counts.zero_()
    if not len(ring := ring[ring.any((1, 2))]):
        return left_out
    header = ring[..., : step.SAMPLE_HEADER]
    low, high, own_low, own_high, length, share = header.transpose(2, 0, 1).copy()
    if not spec.is_per_channel:
        low, high = low.min(1), high.max(1)
    if dtype is torch.float64 and (low <= high).any():
        check_size(float(low.min()), float(high.max()))
    into.check_channels(spec, torch.from_numpy(np.stack([low[0], high[0]])))
    ranges = _running_range(into.range, low, high, spec.momentum)
    into.range = torch.from_numpy(ranges[-1]).to(dtype, copy=True)
    into.seen += int((length * share.astype(np.float64)).round().sum())

    values, weights = _weighted_values(ring)
    unit = None
    if spec.is_per_channel:
        unit = _absmax(spec, ranges[:, 0], ranges[:, 1])
        into.unit = torch.from_numpy(unit[-1]).to(dtype, copy=True)
    elif not spec.is_whole:
        unit = _absmax(spec, own_low, own_high)
    if unit is not None:
        divisor = np.where(unit == 0, 1, unit).astype(np.float32)
        with np.errstate(over="ignore"):
            values = values / divisor[..., None]
            own_low, own_high = own_low / divisor, own_high / divisor
        weights *= block_weights(torch.from_numpy(unit), batches=len(unit)).numpy()[..., None]
    summary = into.summary.to(torch.device("cpu"))
    ends = _running_range(summary.ends, own_low.min(1), own_high.max(1), spec.momentum)
    # As in `record`, a batch without ordinary values fades nothing, and the first has all weight.
    has_values = own_low.min(1) <= own_high.max(1)
    faded = np.where(has_values, 1 - (spec.momentum or FADE), 1)
    if spec.momentum:
        weights[has_values.cumsum() > summary.is_empty] *= spec.momentum
    counted = (weights > 0) & (abs(values) < -step.MISSING)
    values, weights = np.where(counted, values, 0), np.where(counted, weights, 0)
    if recentres:
        update_pivot(summary, torch.from_numpy(values[counted]))
    summary.add_batches(values.reshape(len(ring), -1), weights.reshape(len(ring), -1), faded)
    summary.ends.copy_(torch.from_numpy(ends[-1]))
    if spec.per_channel_levels:
        for own, value, weight, factor in zip(counted, values, weights, faded, strict=True):
            rows, at, mass = map(torch.from_numpy, (own.nonzero()[0], value[own], weight[own]))
            into.keep_channels(spec, add_values(into.channels, rows, at, mass, factor))
    return left_out


def _weighted_values(ring: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's two ends and its values, with how many values each stands for."""
    length, share, width = ring[..., 4:5], ring[..., 5:6], ring.shape[-1] - step.SAMPLE_HEADER
    values = np.concatenate([ring[..., 2:4], ring[..., step.SAMPLE_HEADER :]], -1)
    each = np.maximum(length.astype(np.float64) / width, 1)
    weights = np.where(values == step.MISSING, 0, each)
    # An end that was picked stands for itself alone.
    low, high = values[..., :1], values[..., 1:2]
    picked = (values[..., 2:] == low) | (values[..., 2:] == high)
    is_rare = (picked.sum(-1, keepdims=True) == 1) & (each > 1)
    weights[..., 2:] *= ~(picked & is_rare)
    weights[..., :2] = (length > width) & (low <= high)
    return values, weights * share


def _absmax(spec: Spec, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.maximum(0 if spec.signed is False else -low, high).clip(0)


def _running_range(
    known: Tensor | None, low: np.ndarray, high: np.ndarray, momentum: float | None
) -> np.ndarray:
    """The range after each batch, as `Statistics.record` finds it in training.

    Each is rounded to float32, so that it is the same after a way through stored state.
    """
    ranges = np.stack([-low, high], 1)
    signs = np.array([-1, 1], np.float32).reshape(2, *[1] * (low.ndim - 1))
    last = (
        np.full_like(ranges[0], -np.inf) if known is None else known.float().cpu().numpy() * signs
    )
    has_gaps = not (np.isfinite(ranges).all() and np.isfinite(last).all())
    # Numpy takes longer over a Python number than over these few values.
    share = momentum or FADE / 2
    kept, taken = (np.full_like(last, factor) for factor in (1 - share, share))
    with np.errstate(invalid="ignore"):
        for batch in ranges:
            if momentum:
                moved = last * kept + batch * taken
            else:
                moved = np.maximum(last * kept - last[::-1] * taken, batch)
            if has_gaps:
                is_known = np.isfinite(batch) & np.isfinite(moved)
                moved = np.where(is_known, moved, np.maximum(last, batch))
            batch[:] = last = moved
    return ranges * signs
