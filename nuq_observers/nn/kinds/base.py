"""What the flows need to know of a kind of layer, and the registry of kinds."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers._support.pickling import pickled
from nuq_observers.nn.layers import WeightView


class Kind:
    """As it stands, this describes a module that cannot be quantized.

    Attributes:
        classes: the layers of this kind, with their subclasses.
        inputs: how many of the first arguments the weights multiply.
        inner_layers: children whose weights the layer reads, and which it never calls.
        must_be_named: whether a global QConfig passes it by.
        has_input_rows: whether `fits`, `input_rows` and `sample_count` serve, as GPTQ needs.
        is_dense: whether those rows are the input's own, so that it can be rotated or shared.
        is_stack: whether each weight is a matrix for each expert, with inputs of its own.
        hides_products: whether it multiplies matrices by inputs that only its operators show.
        looks_up: whether its outputs are rows of its weight.
    """

    classes: tuple[type, ...] = ()
    inputs = 1
    inner_layers: tuple[str, ...] = ()
    must_be_named = False
    has_tensor_output = True
    has_input_rows = False
    is_dense = False
    is_stack = False
    hides_products = False
    looks_up = False

    def covers(self, layer: nn.Module) -> bool:
        return isinstance(layer, self.classes)

    def weight_names(self, layer: Any) -> list[str]:
        return []

    def transposed_groups(self, layer: Any) -> int:
        """See `WeightView`."""
        return 0

    def view(self, layer: Any, weight: Tensor) -> WeightView:
        return WeightView(tuple(weight.shape), self.transposed_groups(layer), self.is_stack)

    def input_groups(self, layer: Any) -> int:
        """How many runs of the matrix's rows have inputs of their own."""
        return 1

    def input_channels(self, layer: Any, axis: int) -> int | None:
        """The input's length along `axis`, if the layer decides it."""
        return None

    def output_channels(self, layer: Any, axis: int) -> int | None:
        return None

    def channel_axis(self, layer: Any) -> int | None:
        """That of the input's and the output's channels, from the end, if it is one product."""
        return None

    def columns_per_channel(self, layer: Any) -> int:
        return 1

    def pads_with_zeros(self, layer: Any) -> bool:
        return False

    def is_plain(self, layer: Any) -> bool:
        """Whether the class's forward is that product with a bias, and nothing else."""
        return False

    def replace_weights(self, twin: Any, weights: dict[str, Tensor]) -> None:
        """Makes `twin`, a shallow copy of a layer that lives for one call, use `weights`."""
        for name, weight in weights.items():
            if name not in twin._parameters:  # Pruning turns a weight into a plain attribute.
                object.__setattr__(twin, name, weight)
        object.__setattr__(twin, "_parameters", {**twin._parameters, **weights})

    def packed_mixin(self, cls: Any) -> type | None:
        """What a packed layer of this class runs. With None it reads dequantized weights."""
        return None

    def after_packing(self, layer: Any) -> None:
        """Drops whatever still holds the float weights."""

    def fits(self, layer: Any, x: Tensor) -> bool:
        """Whether `x` has the shape of what the weight multiplies."""
        raise NotImplementedError

    def input_rows(self, layer: Any, x: Tensor, share: float = 1.0) -> Tensor:
        """(groups, samples, columns). A `share` below 1 takes that part of the samples, evenly."""
        raise NotImplementedError

    def sample_count(self, layer: Any, x: Tensor) -> int:
        """About how many samples `input_rows` would give."""
        raise NotImplementedError

    def column_sums(self, layer: Any, x: Tensor) -> Tensor:
        """`input_rows`, summed over the samples."""
        return self.input_rows(layer, x).sum(1)


class OneWeight(Kind):
    def weight_names(self, layer: Any) -> list[str]:
        return ["weight"]


_KINDS: list[Kind] = []
_OTHER = Kind()


def register(kind: type[Kind]) -> type[Kind]:
    _KINDS.append(pickled(kind)())
    return kind


def kind_of(layer: nn.Module) -> Kind:
    return next((kind for kind in _KINDS if kind.covers(layer)), _OTHER)


def weight_names(layer: nn.Module) -> list[str]:
    """The weights that `layer` multiplies by. Empty if it is not a layer that can be quantized."""
    return kind_of(layer).weight_names(layer)


def weight_view(layer: nn.Module, weight: Tensor) -> WeightView:
    return kind_of(layer).view(layer, weight)


def never_called(model: nn.Module) -> set[nn.Module]:
    """The layers whose weights only their parents read."""
    return {getattr(m, key) for m in model.modules() for key in kind_of(m).inner_layers}


def even_share(windows: Tensor, dims: int, share: float) -> Tensor:
    """A `share` of the places along the first `dims` dimensions. Below 1, they become one."""
    if share >= 1:
        return windows
    # Steps of the golden ratio fall into no pattern with the rows of an image.
    places = windows.shape[:dims]
    count = math.prod(places)
    steps = torch.arange(math.ceil(count * share), dtype=torch.float64) * (5**0.5 - 1) / 2
    return windows[torch.unravel_index((steps.frac() * count).long().to(windows.device), places)]
