"""The observer of the tensors that get 8 bits by default, in a network with inner curves."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nuq_observers.fit.integers import restricted
from nuq_observers.observers.base import equalizer_of
from nuq_observers.observers.fixed import FixedLevelsObserver

_COUNT, _CELLS = 256, 1024
# The width of uneven levels. Sums with few terms have room for more.
_LEVEL_BITS, _FINE_BITS, _FEW_TERMS = 11, 13, 32
# Uneven levels cost the chip a table, a search and wider sums, so they must leave less than this
# share of the mean error. On bell-shaped data they leave two thirds.
_GAIN = 1 / 2
_EVEN_SHARE = 1 / 4  # Of the levels, for values that calibration has not seen.


class WideObserver(FixedLevelsObserver):
    """Uniform levels, unless long tails would leave few of them for most of the values.

    Args:
        of_function: whether it rounds an elementwise function. That piles values up where it is
            flat, and scales for each channel set the piles apart. With such scales any gain counts.
        terms: the most that a layer which reads it adds up.
    """

    def __init__(self, of_function: bool = False, terms: int = 0, **options: Any) -> None:
        own = {"offset": True, "level_bits": _FINE_BITS if 0 < terms <= _FEW_TERMS else _LEVEL_BITS}
        super().__init__(torch.arange(_COUNT, device="cpu"), **options | own)
        self.of_function = of_function

    def place_levels(self, values: Tensor, weights: Tensor) -> Tensor:
        uniform, points = super().place_levels(values, weights), values.double().numpy()
        if self._options["clip"] != "mse":
            return uniform
        if _COUNT // 2 < len(points) <= _COUNT and weights.min() == weights.max():
            gaps = np.diff(points)  # These are the levels of an average of models.
            return uniform if gaps.max() < 2 * gaps.min() else values
        if len(points) < 2 * _COUNT:  # Too few to show a density.
            return uniform
        uneven = torch.from_numpy(_by_density(points, weights.numpy(), self._options["level_bits"]))
        new, old = ((_distances(values, own) * weights).sum() for own in (uneven, uniform))
        has_piles = self.of_function and getattr(equalizer_of(self), "units", None) is not None
        return uneven if new < (1 if has_piles else _GAIN) * old else uniform

    def _settings(self) -> dict[str, Any]:
        """Those of a uniform table, so that a state of release 0.2 loads."""
        own = {key: value for key, value in super()._settings().items() if key != "level_bits"}
        return own | {"observer": FixedLevelsObserver.__name__}


def _by_density(points: np.ndarray, weights: np.ndarray, bits: int) -> np.ndarray:
    """They crowd more than the squared error asks for, as the errors of a pile add up."""
    ends = min(points[0], 0), max(points[-1], 0)
    mass, edges = np.histogram(points, _CELLS, ends, weights=weights * (points != 0))
    shares = (1 - _EVEN_SHARE) * mass**0.75 / (mass**0.75).sum() + _EVEN_SHARE / _CELLS
    levels = np.interp(np.linspace(0, 1, _COUNT), np.r_[0, shares.cumsum()], edges)
    levels[abs(levels).argmin()] = 0
    return restricted(levels, bits)


def _distances(values: Tensor, levels: Tensor) -> Tensor:
    return (values - levels[torch.bucketize(values, (levels[1:] + levels[:-1]) / 2)]).abs().double()
