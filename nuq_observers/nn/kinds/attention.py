"""nn.MultiheadAttention."""

from typing import Any

from torch import nn

from nuq_observers.nn.kinds.base import Kind, register


@register
class Attention(Kind):
    classes = (nn.MultiheadAttention,)
    inputs = 3
    inner_layers = ("out_proj",)
    has_tensor_output = False
    hides_products = True

    def weight_names(self, layer: Any) -> list[str]:
        separate = ["q_proj_weight", "k_proj_weight", "v_proj_weight"]
        return ["in_proj_weight"] if layer._qkv_same_embed_dim else separate

    def input_groups(self, layer: Any) -> int:
        return 3 if layer._qkv_same_embed_dim else 1

    def input_channels(self, layer: Any, axis: int) -> int | None:
        return layer.embed_dim if axis == -1 else None
