"""A histogram for each channel, for observers that fit a table to each.

It has a summary's bins, but holds only the filled ones, as rows of (key, weight, weighted sum).
The key is ``channel * bins + bin``.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nuq_observers._kernels import reference
from nuq_observers._support.devices import float64_home
from nuq_observers.fit.distribution import Distribution
from nuq_observers.fit.record import block_weights
from nuq_observers.formats import Blocks

_MANTISSA_BITS = 9
_BINS = (512 << _MANTISSA_BITS) + 1


def record_channels(
    rows: Tensor | None,
    x: Tensor,
    blocks: Blocks,
    unit: Tensor,
    weight: Tensor | None,
    momentum: float | None,
) -> Tensor:
    """`rows` with the values of `x` added. The arguments are those of `record`."""
    assert blocks.axis is not None
    home = float64_home(x.device)
    x, unit, weight = x.to(home), unit.to(home), None if weight is None else weight.to(home)
    scaled, ordinary = reference.divide(x, unit, blocks), reference.is_ordinary(x)
    weights = blocks.spread(block_weights(unit)).expand(x.shape)
    weights = (weights if weight is None else weights * weight)[ordinary]
    channels = blocks.along_axis(torch.arange(x.shape[blocks.axis], device=x.device))
    present = channels.expand(x.shape)[ordinary], scaled[ordinary], weights
    if rows is None or momentum is None or not len(weights):
        return add_values(rows, *present)
    return add_values(rows, *present[:2], weights * momentum, 1 - momentum)


def add_values(
    rows: Tensor | None, channels: Tensor, values: Tensor, weights: Tensor, faded: float = 1.0
) -> Tensor:
    """`rows`, with their weights multiplied by `faded`, and these values added."""
    keys = channels * _BINS + reference.bin_indices(values, 0, _MANTISSA_BITS)
    new = torch.stack([keys.double(), weights, weights * values], 1).cpu()
    if rows is None:
        return add_rows(new)
    return add_rows(torch.cat([rows * rows.new_tensor([1, faded, faded]), new]))


def bounded(rows: Tensor, limit: int) -> Tensor:
    """At most `limit` rows: neighbouring bins merge, keeping their mean, until so few remain."""
    width = 1
    while len(rows) > limit:
        width *= 2
        keys = rows[:, 0] - rows[:, 0] % _BINS % width
        rows = add_rows(torch.cat([keys[:, None], rows[:, 1:]], 1))
    return rows


def add_rows(rows: Tensor) -> Tensor:
    """One row for each key that has weight, in order."""
    keys, inverse = rows[:, 0].unique(return_inverse=True)
    moments = rows.new_zeros(len(keys), rows.shape[1] - 1).index_add_(0, inverse, rows[:, 1:])
    return torch.cat([keys[:, None], moments], 1)[moments[:, 0] > 0]


def distributions(rows: Tensor, count: int) -> Iterator[Distribution]:
    keys, weights, totals = rows.cpu().numpy().T
    edges = np.searchsorted(keys, np.arange(count + 1) * _BINS)
    for own in map(slice, edges[:-1], edges[1:]):
        if own.start == own.stop:  # Nothing but zeros.
            yield Distribution(np.zeros(1), np.ones(1))
        else:
            yield Distribution(totals[own] / weights[own], weights[own])


def stack_tables(tables: list[np.ndarray], count: int | None = None) -> np.ndarray:
    """One (C, K) array. A short table gets further levels in its widest gaps."""
    count = count or max(map(len, tables))
    for channel, table in enumerate(tables):
        while len(table) < count:
            i = np.diff(table).argmax()
            middle = table[i] / 2 + table[i + 1] / 2
            fits = table[i] < middle < table[i + 1]
            added = middle if fits else np.nextafter(table[-1], np.float32(np.inf))
            table = np.sort(np.r_[table, added])
        tables[channel] = table.astype(np.float32)
    return np.stack(tables)
