"""Pairs each layer of a converted model with its float original, and tells how they differ."""

import dataclasses
import functools
import operator
import re
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers.formats import code_bits
from nuq_observers.model.norms import NORM, gain_and_shift
from nuq_observers.nn import ActivationQuantizer, PackedLayer, activation, hooks, members
from nuq_observers.nn.equalization import folded_into
from nuq_observers.nn.fused import fused_layer
from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.layers import GraphWeight
from nuq_observers.nn.packed import packed_weights


def rounded_weight(layer: nn.Module, key: str) -> Tensor:
    """A packed weight, in the float layer's units and shape."""
    weight, units = packed_weights(layer)[key].dequantize(), folded_into(layer)
    return weight if units is None else units.float_weight(layer, weight)


def rounded_input(quantizer: ActivationQuantizer, x: Tensor) -> Tensor:
    """What becomes of `x`, in the float layer's units."""
    return activation.in_float_units(quantizer)(x)


def values_to_round(quantizer: ActivationQuantizer, x: Tensor) -> Tensor:
    """What the levels, times their scale, apply to when the quantizer is given `x`."""
    return x if (units := quantizer.equalization) is None else units.apply(x)


@dataclasses.dataclass
class Pair:
    """A layer whose weight or activation is rounded.

    Attributes:
        original: None for a weight that a traced graph computed.
        norm: the float model's BatchNorm, if it is folded into the layer.
    """

    original: Any
    layer: Any
    norm: Any
    quantizer: ActivationQuantizer | None

    @property
    def rounds_output(self) -> bool:
        return hooks.activation_side(self.layer) == "output"

    @property
    def channel_axis(self) -> int:
        """That of its output."""
        return -1 - len(getattr(self.layer, "kernel_size", ()))

    def matrices(self, key: str, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The rounded weight and the float `weight`, with the BatchNorm in both."""
        view = packed_weights(self.layer)[key].view
        expected = view.to_matrix(weight)
        if self.norm is not None:
            expected = expected * gain_and_shift(self.norm, None)[0][:, None].float().to(
                weight.device
            )
        return view.to_matrix(rounded_weight(self.layer, key)), expected

    def finished(self, y: Tensor) -> Tensor:
        """An output of the original, after what is fused into the converted layer."""
        if self.norm is not None:
            gain, shift = self._gain_and_shift(y)
            y = (y * gain + shift).to(y.dtype)
        return y.relu() if getattr(self.layer, "fused_relu", False) else y

    def unfolded(self, change: Tensor) -> Tensor:
        """A change of the converted layer's output, as one of the original's."""
        if self.norm is None:
            return change
        gain = self._gain_and_shift(change)[0]
        return (change / gain).where(gain != 0, 0)

    def on_rounded_input(self, args: Any, kwargs: Any) -> list[Tensor]:
        """The outputs with the float weight."""
        assert self.quantizer is not None
        rounding: Any = functools.partial(rounded_input, self.quantizer)
        args, kwargs = hooks.map_inputs(self.layer, rounding, args, kwargs)
        return list(map(self.finished, floats_in(self.original(*args, **kwargs))))

    def _gain_and_shift(self, y: Tensor) -> list[Tensor]:
        parts = gain_and_shift(self.norm, None)
        return [part.float().to(y.device).view(-1, *[1] * (y.dim() - 2)) for part in parts]


def width_of(quantizer: Any) -> int | None:
    """The bits of an activation's codes."""
    is_ours = isinstance(quantizer, ActivationQuantizer) and activation.rounds(quantizer)
    return code_bits(quantizer.levels.shape[-1]) if is_ours else None


def floats_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point()]


def pairs_of(model: nn.Module, quantized: nn.Module) -> dict[str, Pair]:
    norms, pairs = _folded_norms(model, quantized), {}
    for name, layer in quantized.named_modules():
        own = members.children(layer).get(hooks.ACTIVATION)
        own = own if isinstance(own, ActivationQuantizer) else None
        if isinstance(layer, PackedLayer) or (weight_names(layer) and own is not None):
            pairs[name] = Pair(_original(model, name, layer), layer, norms.get(name), own)
    return pairs


def lone_quantizers(quantized: nn.Module, pairs: dict[str, Pair]) -> dict[str, ActivationQuantizer]:
    """Those that belong to no layer with a weight, such as a graph's or an attention's."""
    return {
        name: module
        for name, module in quantized.named_modules()
        if isinstance(module, ActivationQuantizer) and name.rpartition(".")[0] not in pairs
    }


def _folded_norms(model: nn.Module, quantized: nn.Module) -> dict[str, Any]:
    """By layer, each BatchNorm of the float model that the converted one lacks.

    It belongs to the layer of its width before it, or to the one whose name has the same number.
    """
    converted, norms, before = dict(quantized.named_modules()), {}, {}
    for name, module in model.named_modules():
        if isinstance(layer := converted.get(name), PackedLayer):
            before[name] = next(iter(packed_weights(layer).values())).view.matrix_shape[0]
        elif isinstance(module, NORM) and not isinstance(layer, NORM):
            fitting = [n for n, width in reversed(before.items()) if width == module.num_features]
            alike = [n for n in fitting if _numbered(n) == _numbered(name)]
            if fitting:
                norms[owner := (alike or fitting)[0]] = module
                del before[owner]
    return norms


def _numbered(name: str) -> tuple[str, list[str]]:
    parent, _, own = name.rpartition(".")
    return parent, re.findall(r"\d+", own)


def _original(model: nn.Module, name: str, layer: nn.Module) -> Any:
    try:
        if not isinstance(layer, GraphWeight):
            found = fused_layer(found := model.get_submodule(name)) or found
        elif layer.origin is None:
            return None
        else:
            found = GraphWeight(operator.attrgetter(layer.origin)(model), layer.transposed_groups)
        shapes = {key: weight.view.shape for key, weight in packed_weights(layer).items()}
        if all(getattr(found, key).shape == shape for key, shape in shapes.items()):
            return found
    except AttributeError:
        pass
    raise ValueError(
        f"model has no float layer {name!r} of that shape: pass the model that was quantized"
    )
