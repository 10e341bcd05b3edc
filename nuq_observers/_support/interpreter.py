"""Asks the interpreter what torch does not tell: who is calling, and which objects exist."""

import gc
import inspect
from collections.abc import Callable, Container, Iterator
from types import FrameType
from typing import Any


def callers(functions: Container[tuple[str, str]]) -> list[FrameType]:
    """The running calls of these (module, function) pairs, from the innermost."""
    frame, found = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in functions:
            found.append(frame)
    return found


def method_owners() -> Iterator[Any]:
    """The `self` of each running method but `__getattr__`, from the innermost."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__getattr__":
            yield frame.f_locals.get("self")


def instances(cls: type, is_wanted: Callable[[Any], bool]) -> list[Any]:
    """It reads all of the process's objects, so it is for rare use."""
    classes = [cls]
    for each in classes:
        classes += type.__subclasses__(each)

    def search() -> list[Any]:
        return [o for o in gc.get_referrers(*classes) if type(o) in classes and is_wanted(o)]

    found = search()
    # `gc.freeze` hides objects. Its count is no sign of that, as Python 3.12 freezes some itself.
    if not found and not any(o is cls for o in gc.get_referrers(cls.__mro__)):
        gc.unfreeze()
        try:
            found = search()
        finally:
            gc.freeze()
    return found
