"""Recurrent layers, and their cells."""

from typing import Any

from torch import Tensor, nn

from nuq_observers._support.tracing import is_traced
from nuq_observers.nn.dequantized import plain
from nuq_observers.nn.kinds.base import Kind, register
from nuq_observers.nn.layers import shallow_copy


class _WithoutCache(nn.Module):
    """nn.RNNBase caches a list of its weights, which here may live only as long as a call."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = shallow_copy(self)  # So that threads can share the layer.
        names = vars(self)["_flat_weights_names"]
        tensors = vars(call)["_flat_weights"] = [getattr(self, name) for name in names]
        if not is_traced():
            # cuDNN wants them all in one buffer, and moves them there. So it gets the call's own.
            tensors[:] = [t.clone() if isinstance(t, nn.Parameter) else plain(t) for t in tensors]
            nn.RNNBase.flatten_parameters(call)
        return super(_WithoutCache, call).forward(*args, **kwargs)

    def _init_flat_weights(self) -> None:
        self._flat_weights: list[Any] = []
        self._flat_weight_refs: list[Any] = []

    def _update_flat_weights(self) -> None:
        pass

    def flatten_parameters(self) -> None:
        pass

    def __setattr__(self, name: str, value: Any) -> None:
        # nn.RNNBase would write a new bias into its cache.
        if name in self.__dict__.get("_parameters", {}):
            nn.Module.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)


@register
class Cell(Kind):
    classes: tuple[type, ...] = (nn.RNNCellBase,)
    has_tensor_output = False
    hides_products = True

    def weight_names(self, layer: Any) -> list[str]:
        return ["weight_ih", "weight_hh"]

    def input_channels(self, layer: Any, axis: int) -> int | None:
        return layer.input_size if axis == -1 else None


@register
class Recurrent(Cell):
    classes = (nn.RNNBase,)

    def weight_names(self, layer: Any) -> list[str]:
        return [name for name in layer._flat_weights_names if name.startswith("weight")]

    def replace_weights(self, twin: Any, weights: dict[str, Tensor]) -> None:
        # cuDNN moves all that it is given into one buffer, so it must not get the real biases.
        others = [name for name in twin._flat_weights_names if name not in weights]
        super().replace_weights(twin, weights | {n: getattr(twin, n).clone() for n in others})
        twin._init_flat_weights()

    def packed_mixin(self, cls: Any) -> type | None:
        return _WithoutCache

    def after_packing(self, layer: Any) -> None:
        layer._init_flat_weights()
