"""A tensor that stands for an observer, since an operator can take nothing else of Python's."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from nuq_observers._support.tracing import statistics_mode

_NUMBERS = itertools.count()
_HOLDERS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def issue(holder: Any) -> Tensor:
    _HOLDERS[number := next(_NUMBERS)] = holder
    with statistics_mode():
        return torch.tensor([number], device="cpu")


def holder(ticket: Tensor) -> Any:
    return _HOLDERS[ticket.tolist()[0]]
