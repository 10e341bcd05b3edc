"""A mixture of normal distributions, one for each bucket, in a state of bounded size."""

import math

import numpy as np
import torch
from torch import Tensor

from nuq_observers._kernels import reference
from nuq_observers.compress.base import each_bucket
from nuq_observers.fit.channels import add_rows
from nuq_observers.fit.distribution import Distribution
from nuq_observers.formats import Blocks

# Edges of bins on one side of zero, in units of the truncation, about 1% apart.
_EDGES = np.geomspace(2.0**-20, 1, 1200)
_NARROWEST = 1e-3  # A deviation, as a share of the root mean square.


class Mixture:
    """Buckets that are much alike share a component, which keeps their total moments.

    It has the methods of a `Summary`.
    """

    def __init__(self) -> None:
        # A row for each component: its key, weight, and weighted mean and mean square.
        self._rows = torch.zeros(0, 4, dtype=torch.float64, device="cpu")

    @property
    def is_empty(self) -> bool:
        return not len(self._rows)

    def record(self, values: Tensor, scale: Tensor, size: int, pooled: bool) -> None:
        """If `pooled`, all buckets make one component. Otherwise each weighs as its scale."""

        def moments(rows: Tensor) -> Tensor:
            mean, square = rows.mean(1), rows.square().mean(1)
            return torch.stack([torch.full_like(mean, rows.shape[1]), mean, square], 1)

        scaled = reference.divide(values, scale, Blocks(values.shape, None, size))
        length, mean, square = each_bucket(moments, size, scaled)[scale > 0].cpu().double().T
        weight = length if pooled else length * scale[scale > 0].cpu().double()
        key = (4 * mean / square.sqrt()).round() + 16 * square.log2().round()
        rows = torch.stack([key * (not pooled), weight, weight * mean, weight * square], 1)
        self._rows = add_rows(torch.cat([self._rows, rows]))

    def merge(self, other: "Mixture") -> None:
        self._rows = add_rows(torch.cat([self._rows, other._rows]))

    def distribution(self, end: float) -> Distribution:
        """With each component truncated to [-end, end]."""
        _, weight, mean, square = self._rows.T[..., None]
        mean, square = mean / weight, square / weight
        deviation = (square - mean.square()).maximum(_NARROWEST**2 * square).sqrt()
        edges = torch.from_numpy(end * np.r_[-_EDGES[::-1], 0, _EDGES])
        mass = torch.erfc((mean - edges) / (deviation * math.sqrt(2))).diff().clamp(min=0)
        total = (weight / weight.max() * mass / mass.sum(1, keepdim=True)).sum(0)
        middles = (edges[1:] + edges[:-1]) / 2
        return Distribution(middles.numpy(), total.numpy())

    def state(self) -> dict[str, Tensor]:
        return {"components": self._rows.clone()}

    def load_state(self, state: dict[str, Tensor]) -> None:
        rows = state["components"].cpu()
        if rows.shape[1:] != (4,) or not rows.isfinite().all() or not (rows[:, 1::2] > 0).all():
            raise ValueError("its mixture is not rows of four finite numbers with positive weights")
        self._rows = rows.double().clone()
