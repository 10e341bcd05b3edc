"""Fits levels to one tensor."""

import warnings

import torch
from torch import Tensor

from nuq_observers._support import checks
from nuq_observers._support.devices import float64_home
from nuq_observers.fit import methods
from nuq_observers.fit.distribution import Distribution
from nuq_observers.fit.record import record
from nuq_observers.fit.summary import MANTISSA_BITS, Summary


def fit_levels(
    x: Tensor,
    bits: int,
    *,
    method: str = "optimal",
    rounding: str = "nearest",
    weight: Tensor | None = None,
    bounds: tuple[float, float] | None = None,
) -> Tensor:
    """Fits at most ``2**bits`` levels to `x`, in its units: round onto them with ``scale=1.0``.

    NaN, infinities and attention masks are left out, with a warning.

    Args:
        x: a float tensor of any shape.
        bits: the width of a code, from 1 to 8.
        method: "optimal" (exact k-means), "quantile", "alq" or "amq".
        rounding: the rounding whose error is minimised. For "stochastic", the levels span all of
            the data.
        weight: how much each value's error counts. It broadcasts to the shape of `x`.
        bounds: fixes the first and the last level.

    Examples:
        >>> fit_levels(torch.tensor([0.0, 1.0, 2.0, 9.0, 11.0]), 1)
        tensor([ 1., 10.])
    """
    checks.float_tensor("x", x)
    bits = checks.bits(bits)
    checks.one_of("method", method, methods.METHODS)
    checks.one_of("rounding", rounding, checks.ROUNDINGS)
    pins = () if bounds is None else _checked_bounds(bounds)
    if weight is not None:
        weight = _checked_weight(weight, x)
        if not weight.all():  # Values that do not count must not stretch the range.
            x, weight = x[weight > 0], weight[weight > 0]

    # A cell should span many bins, so more levels need finer ones.
    summary = Summary(max(MANTISSA_BITS, bits + 3))
    record(summary, x, weight=weight)
    if summary.is_empty:
        raise ValueError("cannot fit levels: x has no finite value with a positive weight")
    if left_out := summary.take_left_out():
        warnings.warn(f"left {left_out} NaN, infinite or mask values out of the fit", stacklevel=2)
    data = Distribution.of(summary)
    if pins:
        data = data.clamped(*pins)
    levels = methods.fit(data, method, 2**bits, rounding == "stochastic", pins)
    return torch.from_numpy(levels).to(x.device)


def _checked_bounds(bounds: tuple[float, float]) -> tuple[float, ...]:
    try:
        pins = checks.table([float(bound) for bound in bounds]).tolist()
    except (TypeError, ValueError):
        pins = []
    if len(pins) != 2:
        raise ValueError(f"bounds must be two finite numbers, the lower first, got {bounds!r}")
    return tuple(pins)


def _checked_weight(weight: Tensor, x: Tensor) -> Tensor:
    if not isinstance(weight, Tensor) or weight.is_complex():
        raise TypeError(f"weight must be a real tensor, got {weight!r}")
    weight = weight.detach().to(float64_home(x.device)).double()
    if not (weight.isfinite() & (weight >= 0)).all():
        raise ValueError("weight must be finite and not negative")
    try:
        return weight.expand(x.shape)
    except RuntimeError:
        raise ValueError(
            f"weight of the shape {tuple(weight.shape)} does not broadcast to {tuple(x.shape)}"
        ) from None
