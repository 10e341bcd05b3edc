"""An equalizer's calls: in eager mode, and as operators under torch.compile, as in `calls`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nuq_observers._support.tracing import is_exporting, is_tracing, is_transformed
from nuq_observers.nn import members
from nuq_observers.nn.equalization import Equalization
from nuq_observers.observers import calls, equalizer, tickets
from nuq_observers.observers.base import (
    NonUniformObserverBase,
    equalizer_of,
    quantizer_of,
    ticket_of,
)
from nuq_observers.observers.modes import Learned, Mode
from nuq_observers.ops.registry import LIBRARY


def call(observer: NonUniformObserverBase, x: Tensor, mode: Mode, learned: Learned) -> Tensor:
    """As `calls.call`, for an activation."""
    if (own := equalizer_of(observer)) is not None and not own.channels.is_folded:
        follow(observer, x, mode, learned)
    applies = own is not None and (own.channels.is_folded or own.fits(x))
    if not applies or (units := in_use(observer)) is None:
        return calls.call(observer, x, mode, learned)
    out = calls.call(
        observer, (units.observed if mode.observing else units.apply)(x), mode, learned
    )
    return units.finish(out) if mode.quantizing else x


def follow(
    observer: NonUniformObserverBase,
    x: Tensor,
    mode: Mode,
    learned: Learned,
    weights: Callable[[], Tensor] | None = None,
) -> None:
    """Lets the channels' units follow `x`, before its call. `weights` gives those of `Moments`."""
    if not torch.compiler.is_compiling():
        if not (is_transformed() or is_tracing()):
            quantizer: Any = quantizer_of(observer)
            quantizer.equalize(x, mode, learned, weights)
    elif not (is_transformed() or is_exporting()):
        gain, gaps = (None if p is None else p.detach() for p in learned)
        sizes = weights() if weights is not None and mode.observing else None
        torch.ops.nuq.equalize(x.detach(), ticket_of(observer), gain, gaps, sizes, *mode)


def in_use(observer: NonUniformObserverBase) -> Equalization | None:
    """That of the latest call. A compiled graph must not depend on whether there is one."""
    if (own := equalizer_of(observer)) is None:
        return None
    if not torch.compiler.is_compiling() or is_transformed() or is_exporting():
        return own.in_use
    like = members.buffers(observer)[equalizer.BUFFER]
    scale, shift = torch.ops.nuq.equalization(ticket_of(observer), own.channels.length, like.device)
    return Equalization(scale, shift, own.channels.axis, own.channels.is_folded)


def _equalize_by_ticket(x: Tensor, ticket: Tensor, gain: Any, gaps: Any, *others: Any) -> None:
    quantizer: Any = quantizer_of(tickets.holder(ticket))
    sizes, *mode = others
    weights = None if sizes is None else lambda: sizes
    quantizer.equalize(x, Mode(*mode), Learned(gain, gaps), weights)


def _units_by_ticket(ticket: Tensor, length: int, device: torch.device) -> Tensor:
    rows, own = _even_units(ticket, length, device), equalizer_of(tickets.holder(ticket))
    if own is not None and (units := own.in_use) is not None:
        rows[0], rows[1] = units.scale, 0 if units.shift is None else units.shift
    return rows


def _even_units(ticket: Tensor, length: int, device: torch.device) -> Tensor:
    return torch.arange(1, -1, -1, dtype=torch.float32, device=device)[:, None].repeat(1, length)


LIBRARY.define(
    "equalize(Tensor x, Tensor(a!) ticket, Tensor? log_gain, Tensor? log_gaps, Tensor? weights, "
    "bool training, bool observing, bool quantizing, int? refit_every) -> ()",
    tags=(torch.Tag.cudagraph_unsafe,),
)
LIBRARY.impl("equalize", _equalize_by_ticket, "CompositeExplicitAutograd")
torch.library.register_fake("nuq::equalize", lambda *_: None, lib=LIBRARY)
LIBRARY.define(
    "equalization(Tensor(a!) ticket, int length, Device device) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
LIBRARY.impl("equalization", _units_by_ticket, "CompositeExplicitAutograd")
torch.library.register_fake("nuq::equalization", _even_units, lib=LIBRARY)
