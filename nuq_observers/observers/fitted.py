"""Observers whose levels follow the data."""

from torch import Tensor

from nuq_observers.observers.base import NonUniformObserverBase
from nuq_observers.observers.placement import Request


class _FittedObserver(NonUniformObserverBase):
    _gains_from_sign = _fits_freely = True
    _method: str

    def place_levels(self, values: Tensor, weights: Tensor) -> Tensor:
        return Request.of(self._quantizer.spec, values, weights).fit(self._method)


class OptimalObserver(_FittedObserver):
    """The levels with the least squared error on the histogram. It is the usual choice.

    This is k-means in one dimension, solved exactly. It takes the options of
    `NonUniformObserverBase`.
    """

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
    _gains_from_sign = _fits_freely = False
