"""Connects two lower modules to the adapters that are built on them, and that load on first use."""

import sys
from typing import Any

from torch import nn

from nuq_observers.flows import plan
from nuq_observers.observers import apot


def connect() -> None:
    plan.LISTENERS.append(_update_transformers)
    apot.draw_with(_draw_apot)


def _update_transformers(model: nn.Module) -> None:
    """Left alone, transformers would write a file that it reloads with random weights."""
    if "transformers.modeling_utils" in sys.modules:
        from nuq_observers.hf.models import update_all

        update_all(model)


def _draw_apot(table: Any, title: str, ax: Any) -> Any:
    from nuq_observers.plot.pictures import Picture
    from nuq_observers.plot.tables import draw_mapping

    return draw_mapping(Picture(table[None], None, title, "value"), False, ax)
