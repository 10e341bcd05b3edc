"""A weight that a traced graph passes to a function."""

from typing import Any

from nuq_observers.nn.kinds.base import OneWeight, register
from nuq_observers.nn.layers import GraphWeight


@register
class Graph(OneWeight):
    classes = (GraphWeight,)
    inputs = 0

    def transposed_groups(self, layer: Any) -> int:
        return layer.transposed_groups
