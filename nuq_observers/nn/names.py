"""The names of a model's layers: matching them, and listing them in messages."""

import collections
import fnmatch
import warnings
from collections.abc import Iterable

from torch import nn

_NAMES_SHOWN = 5


def aliases(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Every name of each module."""
    found: dict[nn.Module, list[str]] = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        found[module].append(name)
    return dict(found)


def join(*names: str) -> str:
    """A dotted path. The model's own name is empty."""
    return ".".join(filter(None, names))


def lineage(name: str) -> list[str]:
    """`name`, then the names of the modules around it."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def skipped(modules: dict[nn.Module, list[str]], patterns: str | Iterable[str]) -> set[str]:
    names = [name for own in modules.values() for name in own]
    return matching(names, patterns, "skip", "module", names[-1])


def matching(
    names: list[str], patterns: str | Iterable[str], option: str, noun: str, example: str
) -> set[str]:
    """The names that the patterns match, and those inside them. The other arguments word errors."""
    known, matched = {outer for name in names for outer in lineage(name)}, set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{option} takes module names and globs, got {pattern!r}")
        found = {name for name in known if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not found:
            raise ValueError(
                f"{option}={pattern!r} matches no {noun}. Names look like {example!r}."
            )
        matched |= found
    return {name for name in names if matched.intersection(lineage(name))}


def warn_float(names: list[str], reason: str) -> None:
    if names:
        message = f"these layers stay float: {list_names(names)}, because {reason}."
        warnings.warn(message, stacklevel=2)


def list_names(names: list[str] | list[int]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more
