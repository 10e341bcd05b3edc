"""A fixed-size, mergeable, weighted histogram.

A value's bin is the leading bits of ``float32(value - pivot)``: sign, exponent and a few bits of
mantissa. Such bins need no range in advance, resolve the bulk however far the outliers lie, and
merge exactly. The pivot is zero except for data far from zero, such as 300 +- 0.05. Each bin keeps
a weight and a weighted sum, so its mean is exact. Exact zeros have a bin of their own.
"""

import math

import numpy as np
import torch
from torch import Tensor

from nuq_observers._kernels.reference import bin_indices
from nuq_observers._support.devices import float64_home
from nuq_observers._support.pickling import pickled

MANTISSA_BITS = 7


def merge_range(known: Tensor, batch: Tensor, momentum: float | None = None) -> None:
    """Updates (least, greatest) in place. An empty range is (inf, -inf)."""
    if momentum is None:
        known[0].clamp_(max=batch[0])
        known[1].clamp_(min=batch[1])
        return
    averaged = known * (1 - momentum) + batch * momentum
    merge_range(known, batch)
    torch.where(averaged.abs() < math.inf, averaged, known, out=known)


def narrow_range(known: Tensor, share: float) -> None:
    """Moves both ends towards their middle, in place. An empty range stays."""
    narrowed = known * (1 - share / 2) + known.flip(0) * (share / 2)
    torch.where(narrowed.isfinite(), narrowed, known, out=known)


@pickled
class Summary:
    """What an observer remembers. `nuq_observers.fit.record` adds tensors to it.

    Its tensors follow the data onto a GPU and are updated in place, so that recording never makes
    the host wait. After `compact` it holds only the filled bins, until `bins` is next used.

    Attributes:
        ends: the least and the greatest value.
        left_out: how many values were not ordinary, since `take_left_out`.
    """

    def __init__(self, mantissa_bits: int = MANTISSA_BITS) -> None:
        self.mantissa_bits = mantissa_bits
        self.pivot = 0.0
        with torch.inference_mode(False):
            self.ends = torch.tensor([math.inf, -math.inf], dtype=torch.float64, device="cpu")
            self.left_out = torch.zeros((), dtype=torch.int64, device="cpu")
        # Allocated on first use, because torch.ao builds and discards many observers.
        self._bins: Tensor | None = None
        self._filled: tuple[Tensor, Tensor] | None = None

    @property
    def low(self) -> float:
        return self.ends.tolist()[0]

    @property
    def high(self) -> float:
        return self.ends.tolist()[1]

    @property
    def is_empty(self) -> bool:
        return self.low > self.high

    @property
    def bins(self) -> Tensor:
        """(weight, weighted sum) of every bin."""
        if self._bins is None:
            with torch.inference_mode(False):
                self._bins = self.ends.new_zeros((512 << self.mantissa_bits) + 1, 2)
            if (filled := self._filled) is not None:
                self._filled = None
                self._add(*filled)
        return self._bins

    def to(self, device: torch.device) -> "Summary":
        """Moves next to data on `device`, if that has float64."""
        if device != self.ends.device:
            device = float64_home(device)
            self.ends, self.left_out = self.ends.to(device), self.left_out.to(device)
            self._bins = None if self._bins is None else self._bins.to(device)
        return self

    def take_left_out(self) -> int:
        if count := int(self.left_out):
            self.left_out.zero_()
        return count

    def filled(self) -> tuple[Tensor, Tensor]:
        """The indices and the contents of the bins that have weight, on the CPU."""
        if self._filled is not None:
            return self._filled[0].clone(), self._filled[1].clone()
        bins = (self.ends.new_empty(0, 2) if self._bins is None else self._bins).cpu()
        indices = torch.from_numpy((bins.numpy()[:, 0] > 0).nonzero()[0])
        return indices, bins[indices]

    def compact(self) -> None:
        """Frees the empty bins, which take a megabyte. On a GPU the host would have to wait."""
        if self._bins is not None and self._bins.is_cpu:
            with torch.inference_mode(False):
                self._filled, self._bins = self.filled(), None

    def add_batches(self, values: np.ndarray, weights: np.ndarray, kept: np.ndarray) -> None:
        """For each row, multiplies the contents by its `kept`, and adds its values. `ends` stay.

        The bits are the same, however the rows are spread over calls.
        """
        old, moments = (tensor.numpy() for tensor in self._filled or self.filled())
        new = bin_indices(torch.from_numpy(values), self.pivot, self.mantissa_bits).numpy()
        is_used = np.zeros((512 << self.mantissa_bits) + 1, bool)
        is_used[old] = is_used[new] = True
        indices, places = is_used.nonzero()[0], np.empty(len(is_used), np.intp)
        places[indices] = np.arange(len(indices))
        # A weight and a weighted sum travel as one complex number.
        totals, terms = np.zeros(len(indices), complex), np.stack([weights, weights * values], -1)
        totals[places[old]], pairs = moments.view(complex)[:, 0], totals.view(float)
        for own, term, factor in zip(places[new], terms.view(complex)[..., 0], kept, strict=True):
            pairs *= factor
            np.add.at(totals, own, term)
        present = totals.real > 0
        moments = totals[present].view(float).reshape(-1, 2)
        self._filled = torch.from_numpy(indices[present]), torch.from_numpy(moments)
        self._bins = None

    def move_pivot(self, pivot: float) -> None:
        """Bins the contents again. Each bin moves whole, so values shift by less than a bin."""
        if pivot != self.pivot:
            _, moments = self.filled()
            self.pivot, self._bins, self._filled = pivot, None, None
            self._add_moments(moments)

    def merge(self, other: "Summary") -> None:
        """Adds `other` to this summary: exactly if the pivots agree, otherwise to within a bin."""
        if other.is_empty:
            return
        self.move_pivot(other.pivot if self.is_empty else self.common_pivot(other.pivot))
        indices, moments = other.filled()
        if (other.pivot, other.mantissa_bits) == (self.pivot, self.mantissa_bits):
            self._add(indices, moments)
        else:
            self._add_moments(moments)
        merge_range(self.ends, other.ends.to(self.ends.device))

    def common_pivot(self, pivot: float) -> float:
        """A pivot that serves both this summary and data that suits `pivot`."""
        return self.pivot if abs(pivot - self.pivot) <= abs(self.pivot) / 2 else 0.0

    def state(self, most: int | None = None) -> dict[str, Tensor]:
        """The filled bins alone, which are a few thousand.

        Beyond `most`, those nearest to the pivot become one.
        """
        indices, moments = self.filled()
        if most is not None and len(indices) > most:
            is_zero = indices == 512 << self.mantissa_bits
            sizes = (indices % (256 << self.mantissa_bits)).masked_fill(is_zero, 2**31)
            order, surplus = sizes.argsort(stable=True), len(indices) - most
            moments[order[surplus]] += moments[order[:surplus]].sum(0)
            indices, moments = indices[order[surplus:]], moments[order[surplus:]]
        limits = torch.tensor([self.pivot, self.low, self.high], dtype=torch.float64, device="cpu")
        return {"bins": indices.int(), "moments": moments, "limits": limits}

    def load_state(self, state: dict[str, Tensor]) -> None:
        indices, moments, limits = (state[key].cpu() for key in ("bins", "moments", "limits"))
        if indices.dim() != 1 or moments.shape != (len(indices), 2) or limits.shape != (3,):
            raise ValueError("the histogram's tensors disagree in size")
        if moments.dtype != torch.float64 or not moments.isfinite().all():
            raise ValueError("the histogram's contents are not finite float64 numbers")
        if ((indices < 0) | (indices > 512 << self.mantissa_bits)).any():
            raise ValueError("the histogram has bins out of range")
        self.pivot, self._bins, self._filled = float(limits[0]), None, None
        self.ends.copy_(limits[1:])
        if len(indices):
            self._add(indices.long(), moments)
            self.compact()

    def __getstate__(self) -> tuple[int, int, dict[str, Tensor]]:
        return self.mantissa_bits, int(self.left_out), self.state()

    def __setstate__(self, state: tuple[int, int, dict[str, Tensor]]) -> None:
        Summary.__init__(self, state[0])
        self.left_out.fill_(state[1])
        self.load_state(state[2])

    def _add_moments(self, moments: Tensor) -> None:
        means = moments[:, 1] / moments[:, 0]
        self._add(bin_indices(means, self.pivot, self.mantissa_bits), moments)

    def _add(self, indices: Tensor, moments: Tensor) -> None:
        self.bins.index_add_(0, indices.to(self.ends.device), moments.to(self.ends.device))
