"""The forward pass of a data-parallel model, as its quantizers see it."""

from typing import NamedTuple

from torch.nn.parallel import DistributedDataParallel

from nuq_observers._support.pickling import pickled

PASS = "_nuq_pass"  # The attribute of the wrapper that describes its latest pass.


@pickled
class Pass(NamedTuple):
    """During one, a quantizer never talks to other ranks, and only proposes its refits.

    Attributes:
        settles: whether proposals will be taken up. Validation may run on one rank, or unevenly.
        due: the values of `refit_every` that refit in this pass.
        rereads: whether buffers may have come from a rank with another fit.
    """

    settles: bool = False
    due: frozenset[int | None] = frozenset()
    rereads: bool = False


def current() -> Pass | None:
    # DDP clears this even after an interrupt, which no forward hook is told of.
    wrapper = DistributedDataParallel._active_ddp_module
    return None if wrapper is None else vars(wrapper).get(PASS)
