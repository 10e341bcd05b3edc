"""Refuses an entry of a QConfigMapping that would change nothing."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from nuq_observers.observers.base import NonUniformObserverBase
from nuq_observers.observers.factory import Factory
from nuq_observers.qat import FakeQuantize

NAME, REGEX, TYPE = "set_module_name", "set_module_name_regex", "set_object_type"


class Entry(NamedTuple):
    method: str
    key: Any

    def __str__(self) -> str:
        return f"{self.method}({getattr(self.key, '__name__', None) or repr(self.key)})"


def require_used(
    entries: Mapping[Entry, Any], used: Collection[Entry], modules: Mapping[str, bool], can: str
) -> None:
    """A None asks for float, and what is not quantized is so. But its name must be no slip.

    Args:
        used: those that reach something, even if another entry or `skip` prevails there.
        modules: for each name, whether there is a layer inside.
        can: what this flow quantizes.
    """
    for entry, qconfig in entries.items():
        if entry in used:
            continue
        if entry.method == NAME and entry.key not in modules:
            raise ValueError(
                f"the QConfigMapping names {entry.key!r}, and the model has no such module"
            )
        if qconfig is None and entry.method == REGEX:
            matched = [
                has_layer for name, has_layer in modules.items() if re.match(entry.key, name)
            ]
            is_harmless = bool(matched) and not any(matched)
        else:
            is_harmless = qconfig is None or _is_torchs_default(entry, entries)
        if not is_harmless:
            hint = " A regex must match a layer's own name, from its start." * (
                entry.method == REGEX
            )
            raise ValueError(
                f"the QConfigMapping's entry {entry} matches nothing that can be quantized. "
                f"{can}{hint}"
            )


def is_ours(qconfig: Any) -> bool:
    """It builds nothing, as torch's observers may warn when they are built."""
    ours = NonUniformObserverBase | FakeQuantize
    return any(
        isinstance(half, Factory) or (isinstance(half, type) and issubclass(half, ours))
        for half in qconfig or ()
    )


def _is_torchs_default(entry: Entry, entries: Mapping[Entry, Any]) -> bool:
    """Whether it came with `get_default_qconfig_mapping`, which describes no one model."""
    if entry.method != TYPE or is_ours(entries[entry]):
        return False
    from torch.ao.quantization import get_default_qconfig_mapping

    defaults = {Entry(TYPE, key) for key in get_default_qconfig_mapping().object_type_qconfigs}
    return entry in defaults and defaults <= entries.keys()
