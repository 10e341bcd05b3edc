"""Finds the fit of the call that activation checkpointing repeats, as refits may have followed.

Autograd numbers its nodes in the order of the forward pass. The node that asks for a recomputation
so tells the segment, whose calls come again in their first order.
"""

import collections
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch

from nuq_observers._support import torch_c

_MOST_CALLS = 1024  # Some are never repeated, and must not pile up.


@dataclasses.dataclass
class _Call:
    number: int
    segment: weakref.ref[Any] | None
    fit: Any
    was_repeated: bool = False


def _segment() -> Callable[..., Any] | None:
    """The hook of the innermost non-reentrant checkpoint."""
    hooks = torch_c.saved_tensors_hooks(False)
    is_ours = hooks and getattr(hooks[1], "__module__", None) == "torch.utils.checkpoint"
    return hooks[1] if is_ours else None


def may_be_repeated() -> bool:
    """A reentrant checkpoint is an autograd.Function, in which forward gradients are off."""
    in_function = not torch_c.has_forward_gradients() and not torch.is_inference_mode_enabled()
    return in_function or _segment() is not None


class CallLog:
    """The checkpointed calls of one quantizer."""

    def __init__(self) -> None:
        self._calls = collections.deque[_Call](maxlen=_MOST_CALLS)
        self._asker: tuple[int, int] | None = None
        self._waiting: list[_Call] = []

    def add(self, number: int, fit: Any) -> None:
        """`number` is autograd's next one, as the call began."""
        if self._asker is not None:
            kept = [call for call in self._calls if not call.was_repeated]
            self._calls, self._asker = collections.deque(kept, _MOST_CALLS), None
        while self._calls and (oldest := self._calls[0].segment) and oldest() is None:
            self._calls.popleft()
        segment = _segment()
        self._calls.append(_Call(number, segment and weakref.ref(segment), fit))

    def repeat(self) -> Any:
        if not self._calls or (node := torch_c.current_node()) is None:
            return None
        number = torch_c.number_of(node)
        if (asker := (torch_c.current_backward_pass(), number)) != self._asker:
            self._asker = asker
            if _segment() is None:  # The node was made just before its segment.
                self._waiting = [call for call in self._calls if call.number > number]
            else:  # It lies in its segment, after the calls that it needs.
                before = [call.segment for call in self._calls if call.number <= number]
                self._waiting = [call for call in self._calls if [call.segment] == before[-1:]]
        if not self._waiting:
            return None
        (call := self._waiting.pop(0)).was_repeated = True
        return call.fit

    def __reduce__(self) -> tuple[Any, ...]:
        return CallLog, ()
