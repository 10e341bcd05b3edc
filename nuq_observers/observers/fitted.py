"""Observers whose levels follow the data."""

import numpy as np

from nuq_observers.fit import methods
from nuq_observers.fit.distribution import Distribution
from nuq_observers.observers.base import NonUniformObserverBase


class _FittedObserver(NonUniformObserverBase):
    _fits_levels = True
    _method: str

    def _place_levels(self, data: Distribution, signed: bool, pins: list[float]) -> np.ndarray:
        return methods.fit(data, self._method, 2**self.bits, self._options.stochastic, pins)

    def _gains_from_sign(self) -> bool:
        return True


class OptimalObserver(_FittedObserver):
    """The levels with the least error on the histogram, found exactly. The usual choice."""

    _method = "optimal"


class QuantileObserver(_FittedObserver):
    """Levels that each take an equal share of the values."""

    _method = "quantile"


class ALQObserver(_FittedObserver):
    """Adaptive levels by coordinate descent (Faghri et al., NeurIPS 2020)."""

    _method = "alq"


class AMQObserver(_FittedObserver):
    """Exponential levels with the base that suits the data (Faghri et al., NeurIPS 2020)."""

    _method = "amq"

    def _gains_from_sign(self) -> bool:
        return False
