"""nn.Embedding."""

from typing import Any

from torch import Tensor, nn

from nuq_observers.nn.kinds.base import OneWeight, register
from nuq_observers.nn.layers import PACKED_SUFFIX, shallow_copy


class _FromCodes(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        weight = getattr(self, "weight" + PACKED_SUFFIX)
        if self.max_norm is None and not input.is_nested:
            return weight.rows(input)
        call = shallow_copy(self)  # It writes to its weight, which must not unpack the layer.
        vars(call)["weight"] = weight.dequantize()
        return super(_FromCodes, call).forward(input)


@register
class Embedding(OneWeight):
    classes = (nn.Embedding,)
    inputs = 0
    must_be_named = looks_up = True

    def packed_mixin(self, cls: Any) -> type | None:
        return _FromCodes if cls.forward is nn.Embedding.forward else None
