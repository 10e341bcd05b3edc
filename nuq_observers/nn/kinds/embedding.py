"""nn.Embedding."""

from typing import Any

from torch import Tensor, nn

from nuq_observers.nn.kinds.base import OneWeight, register
from nuq_observers.nn.layers import PACKED_SUFFIX


class _FromCodes(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        if self.max_norm is not None or input.is_nested:
            return super().forward(input)
        return getattr(self, "weight" + PACKED_SUFFIX).rows(input)


@register
class Embedding(OneWeight):
    classes = (nn.Embedding,)
    inputs = 0
    must_be_named = True

    def packed_mixin(self, cls: Any) -> type | None:
        return _FromCodes if cls.forward is nn.Embedding.forward else None
