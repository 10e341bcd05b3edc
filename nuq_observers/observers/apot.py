"""Additive powers of two, with the interface of PyTorch's experimental observer beside our own."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nuq_observers import levels
from nuq_observers._support import checks
from nuq_observers.observers.base import equalizer_of
from nuq_observers.observers.fixed import FixedTable
from nuq_observers.observers.placement import Request

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_SUMS = 2**24


class APoTObserver(FixedTable):
    """Levels that are sums of powers of two (Li, Dong and Wang, arXiv 1909.13144).

    It also has the interface of PyTorch's experimental observer: `calculate_qparams`, `min_val`,
    `max_val` and `quant_levels_visualization`. A converted model uses the table of
    `calculate_levels`.

    Args:
        b: the width of a code, 4 by default. Widths from 9 to 16 work only with
            `calculate_qparams`.
        k: the bits of each term of a sum.
        dtype: the tag that torch.ao's flows read.
        bits: another name for `b`.
        **options: those of `NonUniformObserverBase`.
    """

    _max_bits = 16

    def __init__(
        self,
        b: int | None = None,
        k: int = 2,
        dtype: torch.dtype | None = None,
        *,
        bits: int | None = None,
        **options: Any,
    ) -> None:
        if b is not None and bits is not None and b != bits:
            raise ValueError(f"b and bits are the same option, got b={b} and bits={bits}")
        super().__init__(next(n for n in (b, bits, 4) if n is not None), dtype=dtype, **options)
        self.k = checks.integer("k", k, 1)
        self._shifts = True

    @property
    def b(self) -> int:
        return self.bits

    @property
    def n(self) -> int:
        """The number of terms in `calculate_qparams`."""
        return self.b // self.k

    @property
    def min_val(self) -> Tensor:
        """The least value seen or assigned. It is empty before either."""
        return self._end(0)

    @min_val.setter
    def min_val(self, value: Tensor | float) -> None:
        self._assign_end(0, value)

    @property
    def max_val(self) -> Tensor:
        """The greatest value seen or assigned. It is empty before either."""
        return self._end(1)

    @max_val.setter
    def max_val(self, value: Tensor | float) -> None:
        self._assign_end(1, value)

    def calculate_qparams(  # type: ignore[override]
        self, signed: bool | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """PyTorch's ``(alpha, gamma, quantization_levels, level_indices)``.

        `signed` gives every term its own sign, as PyTorch does, so those levels need more than `b`
        bits. `calculate_levels` gives the table that fits. Without `signed` the caller is
        torch.ao's convert, and is refused.
        """
        if signed is None:
            return super().calculate_qparams()
        return self._calculate_qparams(signed)

    def _calculate_qparams(
        self, signed: bool, min_val: Tensor | None = None, max_val: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if self.b % self.k:
            raise ValueError(
                f"calculate_qparams needs k to divide b, got b={self.b} and k={self.k}"
            )
        powers = 2**self.k - 1
        if (count := (powers * (1 + bool(signed)) + 1) ** self.n) > _MAX_SUMS:
            raise ValueError(
                f"b={self.b} and k={self.k} give {count} levels, and the limit is {_MAX_SUMS}"
            )
        if min_val is not None:
            self.min_val = min_val
        if max_val is not None:
            self.max_val = max_val
        if not (self.min_val.numel() and self.max_val.numel()):
            raise self._quantizer.too_early()

        alpha = torch.maximum(-self.min_val, self.max_val).float().cpu()
        gamma = alpha / sum(2.0**-i for i in range(self.n))
        sums = torch.zeros(1, dtype=torch.float64)
        for i in range(self.n):
            term = [2.0 ** -(i + j * self.n) for j in range(powers)]
            choices = [*term, 0, *(-p for p in reversed(term))] if signed else [0, *term]
            sums = (sums[:, None] + sums.new_tensor(choices)).flatten()
        quantization_levels, level_indices = (gamma * sums.float()).sort(stable=True)
        return alpha, gamma, quantization_levels, level_indices

    def quant_levels_visualization(self, signed: bool = False, ax: "Axes | None" = None) -> "Axes":
        """Plots the mapping from float values onto the levels of ``calculate_qparams(signed)``."""
        from nuq_observers.plot import pictures, tables  # matplotlib is slow to import.

        table = self.calculate_qparams(signed)[2].unique().double().numpy()
        picture = pictures.Picture(table[None], None, f"APoT, b={self.b}, k={self.k}", "value")
        return tables.draw_mapping(picture, False, ax)

    def place_levels(self, values: Tensor, weights: Tensor) -> Tensor:
        request = Request.of(self._quantizer.spec, values, weights)
        table = levels.apot(self.bits, self.k, request.signed)
        return self._stretch(request, table.numpy(), lambda: levels.apot(self.bits, self.k, False))

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "k": self.k}

    def _end(self, end: int) -> Tensor:
        if (known := self._quantizer.statistics.range) is None:
            return torch.empty(0)
        ends = known[end]
        if (own := equalizer_of(self)) is not None and own.current is not None:
            ends = own.current._replace(axis=-1).undo(ends)  # These bound what each channel saw.
        value = ends.max() if end else ends.min()
        return value if value.isfinite() else torch.empty(0)

    def _assign_end(self, end: int, value: Tensor | float) -> None:
        if not self._quantizer.spec.is_whole:
            raise ValueError(
                "min_val and max_val can be assigned only with one scale for the tensor"
            )
        if (own := equalizer_of(self)) is not None:
            if own.units is not None:
                raise ValueError(
                    "this observer has evened out its channels, which have ranges of their own: "
                    "assign min_val and max_val before the first batch"
                )
            own.write(None, is_pinned=True)
        known = self._quantizer.statistics.range
        ends = torch.tensor([math.inf, -math.inf]) if known is None else known.clone()
        ends[end] = float(value)
        self._quantizer.statistics.range = ends
