"""What the codes of one tensor stand for."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers import levels as fixed
from nuq_observers import ops, qat
from nuq_observers._support import checks
from nuq_observers._support.devices import in_float64, sent
from nuq_observers.formats import WHOLE
from nuq_observers.observers.base import quantizer_of

LEAST_STEP = 2.0**-60  # For a tensor or a channel of zeros, whose scale is zero.
_KNOWN: Any = weakref.WeakKeyDictionary()


class Table(NamedTuple):
    """Sorted integers, each standing for itself times `step`."""

    integers: Tensor
    step: float

    @classmethod
    def of(cls, levels: Tensor, scale: Tensor) -> "Table":
        integers, step = in_steps(levels, scale)
        if step < 0:
            integers = -integers.flip(0)
        # The rounding kernels take the step in float32.
        return cls(integers, float(step.abs().clamp(min=LEAST_STEP).float()))

    def encode(self, x: Tensor) -> Tensor:
        """The code of the nearest level. It never falls as `x` rises."""
        step = x.new_full((), self.step, dtype=torch.float32)
        return ops.encode(x.float(), sent(self.integers.float(), x.device), step, WHOLE, None)

    def decode(self, codes: Tensor) -> Tensor:
        return sent(self.integers.float() * self.step, codes.device)[codes.long()]

    def values(self) -> Tensor:
        return self.integers.double() * self.step

    def with_zero(self) -> "Table":
        """Zero takes the place of the nearest level."""
        return self._replace(integers=self.integers.index_fill(0, self.integers.abs().argmin(), 0))


def in_steps(levels: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The levels as integers on the CPU, and in float64 what one stands for under each scale."""
    integers, size = _integers_and_size(levels)
    return integers, in_float64(scale.detach()) * size


def _integers_and_size(levels: Tensor) -> tuple[Tensor, float]:
    integers = fixed.integers(levels)
    return integers, float(levels.abs().max()) / int(integers.abs().max())


@torch.no_grad()
def step_in_use(quantizer: qat.FakeQuantize) -> Tensor:
    levels, scale, *_ = qat.last_grid(quantizer)
    assert scale is not None
    size = until_refit([quantizer], "size", lambda: _integers_and_size(levels)[1])
    return in_float64(scale.detach()) * size


def until_refit(quantizers: Sequence[Any], name: str, work_out: Callable[[], Any]) -> Any:
    """Keeps the result with the last quantizer, as reading their fits makes the host wait."""
    fits = [quantizer_of(each.activation_post_process).stored for each in quantizers]
    state, known = [(id(fit), fit.changes) for fit in fits], _KNOWN.setdefault(fits[-1], {})
    if name not in known or known[name][0] != state:
        known[name] = state, work_out()
    return known[name][1]


def check_batches(batches: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> None:
    if len(batches) != len(shapes):
        raise TypeError(f"the model has {len(shapes)} inputs, got {len(batches)}")
    for x, shape in zip(batches, shapes, strict=True):
        checks.float_tensor("x", x)
        if tuple(x.shape[1:]) != shape:
            found = tuple(x.shape)
            raise ValueError(f"x must be a batch of samples of the shape {shape}, got {found}")
    if len(lengths := {len(x) for x in batches}) > 1:
        raise ValueError(f"the inputs must have equally many samples, got {sorted(lengths)}")


def one_or_all(items: Iterable[Any]) -> Any:
    """What stands for a model's inputs or outputs: the only one, or a tuple."""
    found = tuple(items)
    return found[0] if len(found) == 1 else found


def encode_input(x: Tensor, table: Table) -> Tensor:
    if x.isnan().any():
        raise ValueError("x holds NaN, which has no code")
    return table.encode(x.detach())
