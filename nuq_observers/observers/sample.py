"""The sample that training steps write on the device, and its way into the statistics."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nuq_observers._kernels import step
from nuq_observers.fit.channels import add_values
from nuq_observers.fit.record import block_weights, check_size, record
from nuq_observers.observers.options import Spec
from nuq_observers.observers.statistics import Statistics

_BATCHES, _VALUES_A_BATCH = 32, 1024
_WIDEST_GROUP = 128


class Sample(NamedTuple):
    """A ring of batches, as `Step` describes it."""

    values: Tensor
    counts: Tensor

    @classmethod
    def between_refits(cls, spec: Spec, channels: int, device: torch.device) -> "Sample":
        return cls._zeros(_BATCHES, *_rows(spec, channels, _VALUES_A_BATCH), device)

    @classmethod
    def of_one_batch(cls, spec: Spec, x: Tensor) -> "Sample":
        """One batch, with enough values for a fit of its own."""
        blocks = spec.granularity.of(x.shape)
        channels, runs = math.prod(blocks.scale_shape), step.run_count(blocks)
        wanted = 2**16 if spec.bits <= 4 else 2**17
        if spec.per_channel_levels:
            wanted = max(wanted, channels * spec.bins_per_channel)
        rows, width = _rows(spec, channels, wanted)
        if spec.has_groups:
            return cls._zeros(1, min(rows, runs), width, x.device)
        return cls._zeros(1, rows, min(width, -(-runs // rows) * step.runs(blocks)[1]), x.device)

    @classmethod
    def _zeros(cls, batches: int, rows: int, width: int, device: torch.device) -> "Sample":
        shape = batches, rows, step.SAMPLE_HEADER + width
        values = torch.zeros(shape, dtype=torch.float32, device=device)
        return cls(values, values.new_zeros(2, dtype=torch.int64))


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


def drain(sample: Sample, spec: Spec, into: Statistics, dtype: torch.dtype) -> int:
    """Moves the batches into the statistics, on the host. Returns how many values were left out.

    Each sampled value stands for its share of its row. A row's least and greatest value count once
    each, so that no outlier is missed.
    """
    batches, left_out = sample.counts.tolist()
    if not batches:
        return 0
    kept = min(batches, len(sample.values))
    ring = np.roll(sample.values[:kept].cpu().numpy(), -batches % kept - kept, 0)
    sample.counts.zero_()
    header = ring[..., : step.SAMPLE_HEADER]
    low, high, own_low, own_high, length, share = np.moveaxis(header, -1, 0)
    if not spec.is_per_channel:
        low, high = low.min(1), high.max(1)
    if dtype is torch.float64 and (low <= high).any():
        check_size(float(low.min()), float(high.max()))
    # A ring that has gone round has lost batches, and the others stand in for them.
    momentum = spec.momentum and 1 - (1 - spec.momentum) ** (batches / kept)
    into.check_channels(spec, torch.from_numpy(np.stack([low[0], high[0]])))
    ranges = _running_range(into.range, low, high, momentum)
    into.range = torch.from_numpy(ranges[-1]).to(dtype)
    into.seen += int((length * share.astype(np.float64)).sum() * batches / kept)

    values, weights = _weighted_values(ring)
    unit = None
    if spec.is_per_channel:
        unit = _absmax(spec, ranges[:, 0], ranges[:, 1])
        into.unit = torch.from_numpy(unit[-1]).to(dtype)
    elif not spec.is_whole:
        unit = _absmax(spec, own_low, own_high)
    if unit is not None:
        divisor = np.where(unit == 0, 1, unit).astype(np.float32)
        with np.errstate(over="ignore"):
            values = values / divisor[..., None]
            own_low, own_high = own_low / divisor, own_high / divisor
        weights *= block_weights(torch.from_numpy(unit)).numpy()[..., None]
    summary = into.summary.to(torch.device("cpu"))
    ends = _running_range(summary.ends, own_low.min(1), own_high.max(1), momentum)
    faded, shares = 1.0, np.full(kept, batches / kept)
    if momentum:  # As in `record`, a batch without ordinary values fades nothing.
        so_far = np.r_[not summary.is_empty, own_low.min(1) <= own_high.max(1)].cumsum()
        shares = (1 - momentum) ** (so_far[-1] - so_far) * np.where(so_far > 1, momentum, 1)
        faded, shares = shares[0], shares[1:]
        summary.bins.numpy()[:] *= faded
    weights *= shares[:, None, None]
    counted = weights > 0
    present = torch.from_numpy(values[counted]), torch.from_numpy(weights[counted])
    record(summary, present[0], weight=present[1])
    summary.ends.copy_(torch.from_numpy(ends[-1]))
    if spec.per_channel_levels:
        channels = torch.from_numpy(counted.nonzero()[1])
        into.keep_channels(spec, add_values(into.channels, channels, *present, faded))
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
    """What `merge_range` gives after each batch."""
    ranges = np.stack([-low, high], 1).astype(np.float64)
    signs = np.array([-1, 1]).reshape(2, *[1] * (low.ndim - 1))
    last = ranges[0] if known is None else known.cpu().numpy() * signs
    for batch in ranges:
        widest = np.maximum(last, batch)
        mean = widest if momentum is None else last * max(1 - momentum, 1e-300) + batch * momentum
        last = batch[:] = np.where(np.isfinite(mean), mean, widest)
    return ranges * signs
