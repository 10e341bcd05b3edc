"""What a quantizer is asked to do in a call, and the phase that follows from it."""

import contextlib
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Mode(NamedTuple):
    """A FakeQuantize's switches."""

    training: bool
    observing: bool
    quantizing: bool
    refit_every: int | None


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


def statistics_mode() -> contextlib.AbstractContextManager[Any]:
    """No gradients, and no inference tensors either: what is learned must serve training later."""
    return _out_of_inference() if torch.is_inference_mode_enabled() else torch.no_grad()


@contextlib.contextmanager
def _out_of_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield
