"""What a quantizer is asked to do in a call, and the phase that follows from it."""

import enum
from typing import NamedTuple

from torch import Tensor


class Mode(NamedTuple):
    """A FakeQuantize's switches."""

    training: bool
    observing: bool
    quantizing: bool
    refit_every: int | None


OBSERVING = Mode(training=False, observing=True, quantizing=False, refit_every=None)


class Learned(NamedTuple):
    """A FakeQuantize's parameters."""

    log_gain: Tensor | None = None
    log_gaps: Tensor | None = None


NOTHING_LEARNED = Learned()


class Phase(enum.Enum):
    CALIBRATING = "every value is recorded, and the next use fits the levels"
    TRAINING = "a sample is recorded, and the levels are refitted on a schedule"
    LEARNING = "the fit stays, and gradients may adjust it"
    FROZEN = "nothing is recorded or fitted, as in validation"
