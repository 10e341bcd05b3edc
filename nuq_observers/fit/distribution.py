"""A summary as weighted points, with the partial moments that price any table in O(K log n)."""

import functools
from collections.abc import Sequence

import numpy as np

from nuq_observers._kernels.reference_optimal import running_moments
from nuq_observers.fit.summary import Summary

# Bins that momentum has faded this far no longer have a meaningful mean.
_FADED = 1e-200


class Distribution:
    """Increasing points, each a float32 value, with weights that sum to one."""

    def __init__(self, points: np.ndarray, weights: np.ndarray) -> None:
        distinct, inverse = np.unique(points.astype(np.float32), return_inverse=True)
        self.points = distinct.astype(np.float64) + 0.0
        self.weights = np.bincount(inverse, weights / weights.sum())

    @functools.cached_property
    def _moments(self) -> tuple[float, np.ndarray]:
        return running_moments(self.points, self.weights)

    @property
    def centre(self) -> float:
        return self._moments[0]

    @property
    def sums(self) -> np.ndarray:
        return self._moments[1]

    @classmethod
    def of(cls, summary: Summary) -> "Distribution":
        """The mean of each bin, and the ends of the range as points without weight."""
        weights, totals = summary.filled()[1].numpy().T
        if not len(weights):  # Only blocks of zeros were seen, and those have no weight.
            return cls(np.zeros(1), np.ones(1))
        kept = weights > weights.max() * _FADED
        ends = summary.ends.tolist()
        means = (totals[kept] / weights[kept]).clip(*ends)
        return cls(np.r_[means, ends], np.r_[weights[kept], 0, 0])

    @property
    def low(self) -> float:
        return float(self.points[0])

    @property
    def high(self) -> float:
        return float(self.points[-1])

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)

    @property
    def zero_share(self) -> float:
        return float(self.weights[self.points == 0].sum())

    def clamped(self, low: float, high: float) -> "Distribution":
        return Distribution(self.points.clip(low, high), self.weights)

    def coarsened(self, count: int) -> "Distribution":
        """With neighbours merged into about `count` points, densest where optimal levels are.

        The ends and zero stay as they are.
        """
        if len(self.points) <= count:
            return self
        signs = np.sign(self.points).astype(int)
        cells = (self.level_shares() * count).astype(np.int64) * 3 + signs
        cells -= cells[0]
        mass, totals = (np.bincount(cells, w) for w in (self.weights, self.weights * self.points))
        means = (totals[mass > 0] / mass[mass > 0]).clip(self.low, self.high)
        return Distribution(np.r_[means, self.low, self.high], np.r_[mass[mass > 0], 0, 0])

    def level_shares(self) -> np.ndarray:
        """About what share of many optimal levels lies up to each point.

        Their density is the cube root of the data's (Panter and Dite).
        """
        shares = np.cbrt(self.weights * np.gradient(self.points) ** 2).cumsum()
        return shares / shares[-1]

    def mirrored(self) -> "Distribution":
        """With half of each point's weight on its negative."""
        return Distribution(np.r_[self.points, -self.points], np.tile(self.weights, 2))

    def including(self, values: Sequence[float]) -> "Distribution":
        """With `values` as further points without weight."""
        if np.isin(values, self.points).all():
            return self
        return Distribution(np.r_[self.points, values], np.r_[self.weights, np.zeros(len(values))])

    def magnitude_quantile(self, share: float) -> float:
        if share >= 1:
            return self.reach
        magnitudes = Distribution(abs(self.points), self.weights)
        return float(magnitudes.point_at(magnitudes.sums[0, 0] + share))

    def point_at(self, running_mass: np.ndarray | float) -> np.ndarray:
        """The inverse of the distribution function, on the scale of ``sums[0]``."""
        return self.points[np.searchsorted(self.sums[0, 1:-1], running_mass)]

    def sums_below(self, edges: np.ndarray) -> np.ndarray:
        """The running moments, about `centre`, of the points up to and including each edge."""
        return self.sums[:, np.searchsorted(self.points, edges, "right")]

    def cells(self, levels: np.ndarray) -> np.ndarray:
        """The moments of the points nearest to each level. Tables run along the last axis."""
        outer = np.full((*levels.shape[:-1], 1), np.inf)
        middles = (levels[..., :-1] + levels[..., 1:]) / 2
        return np.diff(self.sums_below(np.concatenate([-outer, middles, outer], -1)))

    def error(self, levels: np.ndarray, stochastic: bool) -> np.ndarray:
        """The expected squared error of rounding onto each table."""
        at = levels - self.centre
        if not stochastic:
            return _error_about(self.cells(levels), at).sum(-1)
        below = self.sums_below(levels)
        (mass, first, second), a, b = np.diff(below), at[..., :-1], at[..., 1:]
        inside = ((a + b) * first - a * b * mass - second).sum(-1)
        start, end = (self.sums[:, i].reshape(3, *[1] * (levels.ndim - 1)) for i in (0, -1))
        under = _error_about(below[..., 0] - start, at[..., 0])
        return inside + under + _error_about(end - below[..., -1], at[..., -1])


def _error_about(moments: np.ndarray, level: np.ndarray) -> np.ndarray:
    mass, first, second = moments
    return second - level * (2 * first - level * mass)
