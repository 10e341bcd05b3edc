"""The call of `place_levels`, and how the built-in observers answer it.

They know more than the hook's arguments tell, and their answer has a form that its result cannot:
a table and a factor. Both travel in the `Request`. A subclass that changes the values on their way
in, or the levels on their way out, is taken at its word.
"""

import contextvars
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nuq_observers.fit import integers, methods
from nuq_observers.fit.distribution import Distribution
from nuq_observers.formats import scales
from nuq_observers.levels import steps_in
from nuq_observers.observers.options import Spec

Hook = Callable[[Tensor, Tensor], Tensor]
FIXED, FITTED, USERS = "a fixed table", "a built-in method", "a user's hook"
# With this share of exact zeros in the data, zero becomes a level.
_MANY_ZEROS = 0.01
_FEW_ZEROS = 16
# An offset that nobody asked for must leave less than this share of the squared error.
_CLEAR_GAIN = 0.75


class Placed(NamedTuple):
    """The levels to store, the factor that takes them to the data's units, and what made them."""

    table: np.ndarray
    stretch: float
    source: str


@dataclasses.dataclass
class Request:
    """A distribution that needs levels.

    Attributes:
        previous: the last levels in the data's units, for a quick fit that may start from them.
        keeps_zeros: whether they are a pruned weight's. They may weigh little or nothing in `data`.
    """

    spec: Spec
    data: Distribution
    signed: bool
    previous: np.ndarray | None = None
    keeps_zeros: bool = False
    _asked: tuple[Tensor, Tensor] | None = None
    _answer: tuple[Tensor, Placed] | None = None

    @classmethod
    def of(cls, spec: Spec, values: Tensor, weights: Tensor) -> "Request":
        """The request that these arguments of the hook came from, or else a new one."""
        current = _current.get()
        if current is not None and current._asked is not None:
            pairs = zip((values, weights), current._asked, strict=True)
            if all(given is asked and not asked._version for given, asked in pairs):
                return current
        points, mass = (t.detach().cpu().double().numpy() for t in (values, weights))
        if points.ndim != 1 or points.shape != mass.shape or not mass.sum() > 0:
            raise ValueError("values and weights must be two vectors of one length, with weight")
        data = Distribution(points, mass)
        return cls(spec, data, data.low < 0 if spec.signed is None else spec.signed)

    @property
    def has_many_zeros(self) -> bool:
        return self.keeps_zeros or self.data.zero_share >= _MANY_ZEROS

    def ask(self, hook: Hook) -> Placed:
        self._asked = values, weights = tuple(  # type: ignore[assignment]
            torch.from_numpy(array.astype(np.float32))
            for array in (self.data.points, self.data.weights)
        )
        token = _current.set(self)
        try:
            levels = hook(values, weights)
        finally:
            _current.reset(token)
        if self._answer is not None and levels is self._answer[0] and not levels._version:
            return self._restricted(self._answer[1])
        return self._restricted(self._normalised(_checked(levels, self.spec.bits, hook), USERS))

    def fit(self, method: str) -> Tensor:
        """Answers with the levels of one of `methods.METHODS`."""
        spec, data = self.spec, self.data
        pins = [0.0] if self.has_many_zeros else []
        if spec.clip != "mse":
            # The largest weights matter far more to a model than their share of the error says.
            flipped = spec.is_weight and spec.may_flip and self.signed and not spec.is_whole
            ends = [end for end in (data.high, data.low) if abs(end) == data.reach]
            pins += [data.high, 0.0] if flipped else ends
        levels = methods.fit(data, method, 2**spec.bits, spec.stochastic, pins, self.previous)
        return self._answered(levels, self._normalised(levels, FITTED))

    def stretch(
        self, table: np.ndarray, unsigned: Callable[[], Tensor] | None = None, shifts: bool = False
    ) -> Tensor:
        """Answers with a fixed table, stretched over the data. An offset moves `unsigned`.

        With `shifts` it may do so unasked, for a clear gain, and if many zeros stay exact.
        """
        spec, data = self.spec, self.data
        if (spec.offset or shifts) and data.low < 0:
            moved = table if unsigned is None else unsigned().numpy()
            clips, share = spec.clip == "mse", _CLEAR_GAIN if shifts else 1
            best = integers.with_best_offset(data, table, moved, clips, spec.stochastic, share)
            if not (shifts and self.has_many_zeros and 0 in table and 0 not in best):
                table = best
        stretch = data.reach / float(abs(table).max())
        if spec.clip == "mse":
            stretch, error = methods.best_stretch(data, table, spec.stochastic)
            if spec.may_flip and self.signed:
                flipped, flipped_error = methods.best_stretch(data, -table[::-1], spec.stochastic)
                stretch = -flipped if flipped_error < error else stretch
        return self._answered(np.sort(table * np.float32(stretch)), Placed(table, stretch, FIXED))

    def _restricted(self, placed: Placed) -> Placed:
        bits = self.spec.level_bits
        if bits is None or (placed.source is FIXED and steps_in(placed.table)):
            return placed
        return placed._replace(table=integers.restricted(placed.table, bits))

    def _answered(self, levels: np.ndarray, placed: Placed) -> Tensor:
        self._answer = torch.from_numpy(levels.copy()), placed
        return self._answer[0]

    def _normalised(self, levels: np.ndarray, source: str) -> Placed:
        extent = float(abs(levels).max())
        if source is USERS:  # A power of two changes none of their bits.
            extent = 2.0 ** np.ceil(np.log2(extent)).clip(max=127)
        if self.spec.is_whole:  # Here the stretch is the scale, so the levels absorb its rounding.
            size = torch.tensor(extent, dtype=torch.float32, device="cpu")
            extent = float(scales.round_scale(size, self.spec.format.scales.dtype, up=True))
        return Placed(np.unique(levels / np.float32(extent)), float(extent), source)


_current: contextvars.ContextVar[Request | None] = contextvars.ContextVar("request", default=None)


def is_pruned(matrix: Tensor) -> bool:
    """Whether it has more zeros than chance, padding or an earlier quantization explain."""
    zeros = matrix == 0
    count, (rows, columns) = int(zeros.count_nonzero()), matrix.shape
    if count < (least := max(_MANY_ZEROS * matrix.numel(), _FEW_ZEROS)):
        return False
    count -= columns * bool(zeros.all(1).any()) + rows * bool(zeros.all(0).any())
    # In a weight that lay on a grid, zero is one level of many, and the others repeat as often.
    repeats = int(((matrix[:, 1:] == matrix[:, :-1]) & ~zeros[:, 1:]).count_nonzero())
    return count >= least and repeats < count**2 / matrix.numel()


def _checked(levels: Tensor, bits: int, hook: Hook) -> np.ndarray:
    name = hook.__qualname__
    try:
        table = torch.as_tensor(levels).detach().to("cpu", torch.float32).numpy()
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name} must return a tensor of levels, got {levels!r}") from None
    if table.ndim != 1 or not np.isfinite(table).all():
        raise ValueError(f"{name} must return a vector of finite levels, got {levels!r}")
    if not 1 <= len(table := np.unique(table)) <= 2**bits:
        raise ValueError(f"{name} must return 1 to {2**bits} levels, got {len(table)}")
    return methods.at_least_two(table)
