"""The dynamic programme of csrc/cpu/optimal.cpp in NumPy, for installs without a compiler."""

from collections.abc import Callable

import numpy as np


def running_moments(points: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """A centre, and the (3, n + 1) running sums of weight * (point - centre)**p for p = 0, 1, 2.

    The sums run outwards from the weighted median. Summed from one end, a far outlier would swamp
    the digits that the bulk of the data needs.
    """
    mass = weights.cumsum()
    median = int(np.searchsorted(mass, mass[-1] / 2))
    offset = points - points[median]
    terms = np.stack([weights, weights * offset, weights * offset * offset])
    sums = np.zeros((3, len(points) + 1))
    sums[:, median + 1 :] = terms[:, median:].cumsum(1)
    sums[:, :median] = -terms[:, :median][:, ::-1].cumsum(1)[:, ::-1]
    return float(points[median]), sums


def optimal_levels(
    points: np.ndarray, weights: np.ndarray, pinned: np.ndarray, count: int, stochastic: bool
) -> np.ndarray:
    """The best `count` levels for more than `count` increasing points. Pinned points are levels."""
    centre, sums = running_moments(points, weights)
    offset = points - centre
    # last_pin[j] is the last pinned point before point j, or -1.
    last_pin = np.maximum.accumulate(np.r_[-1, np.where(pinned, np.arange(len(points)), -1)])

    def variance(i: np.ndarray, j: np.ndarray) -> np.ndarray:
        (mass, first, second), a, b = sums[:, j] - sums[:, i + 1], offset[i], offset[j]
        return (a + b) * first - a * b * mass - second

    if stochastic:
        return points[_cheapest_path(last_pin[:-1].clip(0), variance, count - 1)]

    def cell_error(i: np.ndarray, j: np.ndarray) -> np.ndarray:
        (mass, first, second), pin = sums[:, j] - sums[:, i], offset[last_pin[j]]
        free = np.where(mass > 0, second - first * first / np.where(mass > 0, mass, 1), 0)
        error = np.where(last_pin[j] < i, free, second - pin * (2 * first - pin * mass))
        return np.where(j - i == 1, 0, error)

    # A cell starts after the last pin but one, so that it holds at most one.
    path = _cheapest_path(last_pin[last_pin.clip(0)] + 1, cell_error, count)
    i, j = path[:-1], path[1:]
    mass, first, _ = sums[:, j] - sums[:, i]
    means = np.where(mass > 0, centre + first / np.where(mass > 0, mass, 1), points[i])
    return np.where(last_pin[j] >= i, points[last_pin[j]], means.clip(points[i], points[j - 1]))


def _cheapest_path(
    earliest: np.ndarray, cost: Callable[[np.ndarray, np.ndarray], np.ndarray], hops: int
) -> np.ndarray:
    """The nodes of the cheapest path from first to last. A hop to j starts from earliest[j] on."""
    nodes = len(earliest)
    starts = np.zeros((hops, nodes), dtype=np.int64)
    before, reached = np.zeros(nodes), 0
    for hop in range(hops):
        latest_start, hops_left = reached, hops - 1 - hop
        reached = min(int(np.searchsorted(earliest, reached, "right")), nodes - hops_left) - 1
        after = np.zeros(nodes)
        # Each column is a span of ends, and the span of their best starts. All halve together.
        spans = np.array([[hop + 1 if hops_left else reached], [reached], [hop], [latest_start]])
        while spans.size:
            first, last, low, high = spans
            end = first + (last - first) // 2
            stop = np.minimum(high, end - 1)
            begin = np.minimum(np.maximum(low, earliest[end]), stop)
            sizes = stop - begin + 1
            heads = sizes.cumsum() - sizes
            tried = np.arange(sizes.sum()) + (begin - heads).repeat(sizes)
            totals = before[tried] + cost(tried, end.repeat(sizes))
            after[end] = np.minimum.reduceat(totals, heads)
            winners = np.where(totals == after[end].repeat(sizes), tried, nodes)
            starts[hop, end] = best = np.minimum.reduceat(winners, heads)
            spans = np.hstack([[first, end - 1, low, best], [end + 1, last, best, high]])
            spans = spans[:, spans[0] <= spans[1]]
        before = after
    path = [nodes - 1]
    for hop in reversed(range(hops)):
        path.append(starts[hop, path[-1]])
    return np.array(path[::-1])
