"""The forward pass of a data-parallel model, as its quantizers see it."""

import contextvars
from typing import NamedTuple


class Pass(NamedTuple):
    """During one, a quantizer never talks to other ranks, and only proposes its refits.

    Attributes:
        due: the values of `refit_every` that refit in this pass.
        rereads: whether buffers may have come from a rank with another fit.
    """

    due: frozenset[int | None] = frozenset()
    rereads: bool = False


current: contextvars.ContextVar[Pass | None] = contextvars.ContextVar("pass", default=None)
