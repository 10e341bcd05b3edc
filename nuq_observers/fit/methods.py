"""The four ways to place levels on a distribution."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from nuq_observers._kernels.loader import kernels_for
from nuq_observers.fit.distribution import Distribution

_MAX_SWEEPS, _SWEEPS_OF_A_REFIT = 1000, 32
_POINTS_A_LEVEL = 24
_RATE_CHANGES = 0, -0.04, 0.04, -0.25, 0.25
# Clips to try, as shares of the largest magnitude. They reach far down, for data with outliers.
_CLIP_SHARES = np.r_[2 ** -np.arange(0, 6, 1 / 8), 2 ** -np.arange(6, 24, 1 / 2)]


def fit(
    data: Distribution,
    method: str,
    count: int,
    stochastic: bool,
    pins: Sequence[float] = (),
    previous: np.ndarray | None = None,
    **options: Any,
) -> np.ndarray:
    """From 2 to `count` sorted, distinct float32 levels.

    Args:
        pins: values that must be levels, most important first, in case there is no room for all.
            Stochastic rounding also pins the ends of the data, or it would be biased.
        previous: the levels of a like distribution. With them, the fit is a quicker one.
        options: the method's own.
    """
    pins = np.array(pins, np.float32).tolist()
    if previous is not None and method in ("alq", "amq"):
        options["start"] = np.sort(previous.astype(np.float64))
    elif previous is not None and method == "optimal":
        data = data.coarsened(_POINTS_A_LEVEL * max(count, 8))
    data = data.including(pins)
    wanted = [data.low, data.high, *pins] if stochastic else pins
    pinned = np.sort(list(dict.fromkeys(wanted))[:count])
    if method != "amq" and len(data.points) <= count:
        levels = data.points
    else:
        levels = METHODS[method](data, count, stochastic, pinned, **options)
    return at_least_two(np.unique(levels.astype(np.float32)))


def at_least_two(levels: np.ndarray) -> np.ndarray:
    if len(levels) == 1:
        levels = np.unique(np.array([0, levels[0] or 1], np.float32))
    return levels + np.float32(0)


def best_stretch(
    data: Distribution, table: np.ndarray, stochastic: bool, refine: bool = True
) -> tuple[float, float]:
    """The positive factor on `table` that gives the least error, and that error."""
    stretches = _CLIP_SHARES * (data.reach or 1) / abs(table).max()
    errors = data.error(stretches[:, None] * table, stochastic)
    if refine:
        near_best = stretches[errors.argmin()] * 2 ** np.linspace(-0.5, 0.5, 129)
        stretches = np.r_[stretches[0], near_best]
        errors = data.error(stretches[:, None] * table, stochastic)
    # Covering the data exactly wins a tie, so that constants come back as they were.
    best = 0 if errors[0] <= errors.min() + 1e-12 * abs(errors).max() else errors.argmin()
    return float(stretches[best]), float(errors[best])


def _optimal(data: Distribution, count: int, stochastic: bool, pins: np.ndarray) -> np.ndarray:
    """The exact minimum of the error on the histogram."""
    solve = kernels_for(torch.device("cpu")).optimal_levels
    return solve(data.points, data.weights, np.isin(data.points, pins), count, stochastic)


def _quantile(data: Distribution, count: int, stochastic: bool, pins: np.ndarray) -> np.ndarray:
    """Levels with equal mass between them, or for nearest rounding around them."""
    steps = np.arange(count)
    shares = steps / (count - 1) if stochastic else (steps + 0.5) / count
    # No point may hold more than one step of mass, or several levels would land on it.
    heaviest = np.sort(data.weights)[::-1]
    room = count - stochastic - np.arange(count - stochastic)
    caps = heaviest[::-1].cumsum()[::-1][: len(room)] / room
    cap = caps[np.argmax(heaviest[: len(room)] <= caps)] or heaviest[heaviest > 0].min()
    mass = data.weights.clip(max=cap).cumsum()
    indices = np.searchsorted(mass[:-1], shares * mass[-1])
    # Points are discrete, so neighbours can still collide. Push them apart.
    indices = np.minimum(np.maximum.accumulate(indices - steps), len(mass) - count) + steps
    return _with_pins(data.points[indices], pins)


def _alq(
    data: Distribution,
    count: int,
    stochastic: bool,
    pins: np.ndarray,
    sweeps: int | None = None,
    symmetric: bool = False,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """Coordinate descent (Faghri et al., NeurIPS 2020): from three starts, or from `start`."""
    if symmetric:
        data = data.mirrored()

    def kept_symmetric(levels: np.ndarray) -> np.ndarray:
        return (levels - levels[::-1]) / 2 if symmetric else levels

    starts: tuple[np.ndarray, ...] = (
        _quantile(data, count, stochastic, pins),
        _with_pins(np.linspace(data.low, data.high, count), pins),
        _with_pins(_powers(0.5, count, data.low, data.high, zero=count % 2 == 1), pins),
    )
    if start is not None and len(start := np.unique(start)) == count:
        # A level that the data has left behind would never move again, so one fresh start stays.
        fresh = np.interp((np.arange(count) + 0.5) / count, data.level_shares(), data.points)
        starts, sweeps = (_with_pins(start, pins), _with_pins(fresh, pins)), _SWEEPS_OF_A_REFIT
    sweep = _variance_sweep if stochastic else _lloyd_sweep
    ends = []
    for levels in map(kept_symmetric, starts):
        free = ~np.isin(levels, pins)
        for _ in range(_MAX_SWEEPS if sweeps is None else sweeps):
            levels, previous = kept_symmetric(sweep(data, levels, free)), levels
            if np.array_equal(levels, previous):
                break
        ends.append(levels)
    return min(ends, key=lambda levels: float(data.error(levels, stochastic)))


def _lloyd_sweep(data: Distribution, levels: np.ndarray, free: np.ndarray) -> np.ndarray:
    mass, first, _ = data.cells(levels)
    means = data.centre + first / np.where(mass > 0, mass, 1)
    return np.where(free & (mass > 0), means, levels)


def _variance_sweep(data: Distribution, levels: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Moves each level to where the variance between its neighbours is least."""
    levels = levels.copy()
    for parity in (1, 2):  # Levels two apart do not affect each other.
        i = np.arange(parity, len(levels) - 1, 2)
        a, b = levels[i - 1], levels[i + 1]
        up_to_b = data.sums_below(b)
        mass, first, _ = up_to_b - data.sums_below(a)
        best = data.point_at(up_to_b[0] - (first - (a - data.centre) * mass) / (b - a))
        levels[i] = np.where(free[i] & (a < best) & (best < b), best, levels[i])
    return levels


def _amq(
    data: Distribution,
    count: int,
    stochastic: bool,
    pins: np.ndarray,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """The exponential table with the best base and, if no end is pinned, the best clip."""
    from scipy.optimize import minimize_scalar  # SciPy is slow to import.

    if data.low == data.high:
        return data.points
    zero = 0 in pins and count > 2
    stretchable = not pins.any()
    low, high = data.low, data.high
    if stretchable:
        low, high = -data.reach if low < 0 else 0, data.reach if high > 0 else 0

    def attempt(log_rate: float, refine: bool = True) -> tuple[float, np.ndarray]:
        table = _powers(math.exp(-math.exp(log_rate)), count, low, high, zero)
        if not stretchable:
            return float(data.error(table, stochastic)), table
        stretch, error = best_stretch(data, table, stochastic, refine)
        return error, table * stretch

    # The error has several minima in the base, so a coarse scan picks the valley to search.
    grid, step = np.linspace(-7, 3, 41, retstep=True)
    # From the last fit, only the bases near its own are tried.
    sizes = np.zeros(0) if start is None else start[start > max(low, 0)] - max(low, 0)
    if len(sizes) > 1 and sizes[-1] > sizes[-2]:
        rate = math.log(math.log(sizes[-1] / sizes[-2]))
        return min((attempt(rate + change) for change in _RATE_CHANGES), key=lambda a: a[0])[1]
    best = min(grid, key=lambda log_rate: attempt(log_rate, refine=False)[0])
    found = minimize_scalar(
        lambda r: attempt(r)[0], bounds=(best - step, best + step), method="bounded"
    )
    return attempt(found.x)[1]


def _powers(base: float, count: int, low: float, high: float, zero: bool) -> np.ndarray:
    """An exponential table from `low` to `high`, densest at zero or at the end nearer to it."""
    if low >= 0:
        return np.r_[low, low + (high - low) * base ** np.arange(count - 1)[::-1]]
    if high <= 0:
        return -_powers(base, count, -high, -low, zero)[::-1]
    powers = base ** np.arange((count - zero) // 2)
    return np.r_[low * powers, np.zeros(int(zero)), high * powers[::-1]]


def _with_pins(levels: np.ndarray, pins: np.ndarray) -> np.ndarray:
    """`levels`, with the one nearest to each pin moved onto it."""
    levels = np.unique(levels)
    free = ~np.isin(levels, pins)
    for pin in pins[~np.isin(pins, levels)]:
        i = np.where(free, abs(levels - pin), np.inf).argmin()
        levels[i], free[i] = pin, False
    return np.sort(levels)


METHODS: dict[str, Callable[..., np.ndarray]] = {
    "optimal": _optimal,
    "quantile": _quantile,
    "alq": _alq,
    "amq": _amq,
}
