"""Observers that stretch a fixed table over the data."""

from typing import Any

import numpy as np
from torch import Tensor

from nuq_observers import _checks
from nuq_observers import levels as tables
from nuq_observers._kernels.blocks import code_bits
from nuq_observers.fit.distribution import Distribution
from nuq_observers.observers.base import NonUniformObserverBase


class FixedLevelsObserver(NonUniformObserverBase):
    """Any table, such as ``nuq.levels.nf4()``. Only the scale is learned."""

    def __init__(self, levels: Tensor, *, bits: int | None = None, **options: Any) -> None:
        table = _checks.table(levels).detach().cpu().numpy().copy()
        if table.ndim != 1:
            raise ValueError(f"levels must be one table, of the shape (K,), got {table.shape}")
        needed = code_bits(len(table))
        if bits is not None and _checks.bits(bits) < needed:
            raise ValueError(f"{len(table)} levels need bits of at least {needed}, got {bits}")
        super().__init__(needed, **options)
        self._table = table

    def _place_levels(self, data: Distribution, signed: bool, pins: list[float]) -> np.ndarray:
        return self._table.copy()

    def _gains_from_sign(self) -> bool:
        table = self._table
        return table[0] < 0 < table[-1] and not np.array_equal(table, -table[::-1])

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "levels": self._table.tolist()}

    def extra_repr(self) -> str:
        return super().extra_repr().partition(", levels=")[0]


class ExponentialObserver(NonUniformObserverBase):
    """Powers of `base`.

    Args:
        zero: whether a signed table holds zero. None says so if 1% of the data is exactly zero.
    """

    def __init__(
        self, bits: int = 4, base: float = 0.5, *, zero: bool | None = None, **options: Any
    ) -> None:
        super().__init__(bits, **options)
        _checks.one_of("zero", zero, (None, True, False))
        tables.exponential(self.bits, base, self._options.signed is not False, bool(zero))
        self.base, self.zero = float(base), zero

    def _place_levels(self, data: Distribution, signed: bool, pins: list[float]) -> np.ndarray:
        zero = 0 in pins and self.bits > 1 if self.zero is None else self.zero
        return tables.exponential(self.bits, self.base, signed, zero).numpy()

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "base": self.base, "zero": self.zero}
