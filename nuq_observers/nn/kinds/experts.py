"""The experts of a mixture, held as 3-D parameters in the manner of transformers 5."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers._support.tracing import is_traced
from nuq_observers.nn.kinds.base import Kind, kind_of, register
from nuq_observers.nn.layers import PACKED_SUFFIX, WeightView, shallow_copy
from nuq_observers.nn.names import join
from nuq_observers.nn.stacks import LazyStack

_UP, DOWN = ("gate_up_proj", "gate_proj", "up_proj"), "down_proj"


class _FromCodes(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A graph cannot depend on the routing, so it decodes every expert.
        if is_traced():
            return super().forward(*args, **kwargs)
        packed = {key: getattr(self, key + PACKED_SUFFIX) for key in _shapes(self)}
        dtype = vars(self).get("_input_dtype")
        call = _one_at_a_time(self, {key: _from_codes(w, dtype) for key, w in packed.items()})
        return super(_FromCodes, call).forward(*args, **kwargs)


@register
class Experts(Kind):
    is_stack = True

    def covers(self, layer: nn.Module) -> bool:
        return DOWN in (shapes := _shapes(layer)) and len(shapes) > 1

    def weight_names(self, layer: Any) -> list[str]:
        return list(_shapes(layer))

    def transposed_groups(self, layer: Any) -> int:
        if (stated := getattr(layer, "is_transposed", None)) is not None:
            return int(stated)
        (name, up), *_, (_, down) = _shapes(layer).items()
        if name == "gate_up_proj":  # It has twice as many outputs as `down_proj` has inputs.
            return int(up[1] != 2 * down[2])
        hidden = (getattr(layer, key, None) for key in ("hidden_dim", "hidden_size"))
        return int(up[1] != up[2] and up[1] in hidden)

    def input_groups(self, layer: Any) -> int:
        return _shapes(layer)[DOWN][0]

    def fits(self, layer: Any, x: Tensor) -> bool:
        return True

    def packed_mixin(self, cls: Any) -> type | None:
        return _FromCodes


def show_inputs(
    layer: Any,
    args: Any,
    kwargs: Any,
    see: Callable[[str, int, Tensor], None],
    weights: dict[str, Tensor] | None = None,
) -> None:
    """Runs the float `layer`, and shows each weight's name, expert and rows of input.

    Args:
        weights: those to use in place of its own.
    """

    def stack(key: str) -> LazyStack:
        weight = (weights or {}).get(key, getattr(layer, key))
        view = kind_of(layer).view(layer, weight)

        def multiply(expert: int, x: Tensor, bias: Tensor | None) -> Tensor:
            see(key, expert, x.reshape(-1, x.shape[-1]))
            return F.linear(x, weight[expert].T if view.transposed_groups else weight[expert], bias)

        read = lambda expert: weight if expert is None else weight[expert]  # noqa: E731
        return LazyStack(view, weight.dtype, weight.device, read, multiply)

    call = _one_at_a_time(layer, {key: stack(key) for key in _shapes(layer)})
    type(layer).forward(call, *args, **kwargs)


def routers(model: nn.Module) -> list[str]:
    """The names of the modules beside a mixture's experts that choose among them."""
    found = []
    for name, module in model.named_modules():
        children = dict(module.named_children())
        if "experts" in children or any(kind_of(child).is_stack for child in children.values()):
            own = (key for key in children if "router" in key or key.endswith("gate"))
            found += [join(name, key) for key in own]
    return found


def _shapes(layer: nn.Module) -> dict[str, tuple[int, ...]]:
    parameters, children = (getattr(layer, key, {}) for key in ("_parameters", "_modules"))
    shapes = {}
    for key in (*_UP, DOWN):
        if key + PACKED_SUFFIX in children:
            shapes[key] = children[key + PACKED_SUFFIX].view.shape
        elif parameters.get(key) is not None and parameters[key].dim() == 3:
            shapes[key] = tuple(parameters[key].shape)
    return shapes


def _from_codes(weight: Any, dtype: torch.dtype | None) -> LazyStack:
    view: WeightView = weight.view
    dtype = dtype or weight.dtype

    def read(expert: int | None) -> Tensor:
        if expert is None:
            return weight.dequantize(dtype)
        rounded = weight.slab(view.rows_of(expert), dtype).dequantize()
        return view.of_expert.from_matrix(weight.basis.out_of(rounded))

    def multiply(expert: int, x: Tensor, bias: Tensor | None) -> Tensor:
        return weight.linear(x, bias, view.rows_of(expert))

    return LazyStack(view, dtype, weight.codes.device, read, multiply)


def _one_at_a_time(layer: nn.Module, stacks: dict[str, LazyStack]) -> Any:
    """A copy for one call, which takes its loop over the experts and not a grouped product."""
    call = shallow_copy(layer)
    vars(call).update(stacks)
    if "config" in vars(layer):
        vars(call)["config"] = _Eager(vars(layer)["config"])
    return call


class _Eager:
    _experts_implementation = "eager"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)
