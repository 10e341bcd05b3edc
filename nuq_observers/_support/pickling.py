"""Has pickles name our classes and hooks by a documented module, so that their files can move.

A name that was given here is in users' files, and must stay.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

Item = TypeVar("Item", bound=Callable[..., Any])
PACKAGE = __name__.partition(".")[0]
_INTERNAL: dict[tuple[str, str], Any] = {}


def publish(home: str, *classes: Any) -> None:
    """For those that the module `home` has under their own names."""
    for cls in classes:
        cls.__module__ = home


def pickled(item: Item, home: str = PACKAGE, name: str | None = None) -> Item:
    """For what is not public. `home` must have a `finder` as its `__getattr__`."""
    item.__module__, item.__qualname__ = home, _private(name or item.__name__)
    _INTERNAL[home, item.__qualname__] = item
    return item


def finder(home: str) -> Callable[[str], Any]:
    return functools.partial(find, home)


def find(home: str, name: str) -> Any:
    if (home, name) not in _INTERNAL:
        raise AttributeError(f"module {home!r} has no attribute {name!r}")
    return _INTERNAL[home, name]


def stand_in(module: str, home: str, names: list[str]) -> None:
    """Lets older pickles find these in a module that is gone. `home` loads only if they do."""

    def moved(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return vars(importlib.import_module(home)).get(name) or find(home, _private(name))

    sys.modules[module] = ModuleType(module)
    vars(sys.modules[module])["__getattr__"] = moved


def _private(name: str) -> str:
    return "_" + name.lstrip("_")
