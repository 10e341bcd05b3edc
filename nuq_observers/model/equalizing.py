"""Tells activations' quantizers where their channels are, and has layers take in their scales."""

import functools
from typing import Any

from torch import Tensor, nn

from nuq_observers import qat
from nuq_observers._support import ranks
from nuq_observers._support.pickling import pickled
from nuq_observers.model import config
from nuq_observers.model.channels import expect, of_module
from nuq_observers.nn import ActivationQuantizer, activation, equalization, forwards, hooks, members
from nuq_observers.nn.equalization import Equalization
from nuq_observers.nn.kinds import kind_of, weight_view
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.rounding import WEIGHT_SUFFIX
from nuq_observers.observers import equalizer_calls
from nuq_observers.observers.base import equalize, equalizer_of, quantizer_of
from nuq_observers.observers.equalizer import Channels, Equalizer
from nuq_observers.observers.modes import NOTHING_LEARNED, OBSERVING

_WEIGHT = "weight" + WEIGHT_SUFFIX


def expect_input(layer: Any, module: Any, of_weight: Any, is_tied: bool) -> None:
    """`of_weight` is the weight's quantizer, or None if that stays float."""
    kind, observer = kind_of(layer), config.observer_of(module)
    if observer is None or (axis := kind.channel_axis(layer)) is None:
        return
    channels = Channels(kind.input_channels(layer, axis) or 0, axis)
    by_rows = of_weight is not None and rows_have_scales(of_weight)
    is_plain = kind.is_plain(layer) and forwards.is_the_classes(layer)
    if of_weight is not None and is_plain and not is_tied:
        if getattr(of_weight, "normalize", False):  # It would change what the layer computes.
            return
        learns = any(True for _ in of_weight.parameters())
        shifts = not getattr(layer, "transposed", False)  # Its outputs see different taps.
        group = channels.length // (kind.input_groups(layer) if by_rows else 1)
        folded = Channels(channels.length, axis, True, True, shifts, by_rows, learns, group)
        equalize(observer, folded)
    elif of_weight is None or (by_rows and kind.input_groups(layer) == channels.length):
        equalize(observer, channels)  # The weight, or the scale of each row, could take them in.


def expect_output(layer: Any, module: Any) -> None:
    """Whatever produces an output can also scale and shift each of its channels."""
    expect(module, of_module(layer, "output"))


def watch_input(layer: nn.Module, module: Any) -> None:
    """Before the quantizer itself is attached."""
    if is_folded(module):
        layer.register_forward_pre_hook(_follow_input, with_kwargs=True)


def stop_watching(layer: nn.Module) -> None:
    forwards.unhook(layer, lambda hook: hook is _follow_input)


def is_folded(module: Any) -> bool:
    return _folded_equalizer(module) is not None


def shapes_weight(module: Any) -> bool:
    """Whether it has chosen units that its layer's weight takes in."""
    return (own := _folded_equalizer(module)) is not None and own.current is not None


def _folded_equalizer(module: Any) -> Equalizer | None:
    observer = config.observer_of(module)
    own = None if observer is None else equalizer_of(observer)
    return own if own is not None and own.channels.is_folded else None


@pickled
def _follow_input(layer: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
    children, x = members.children(layer), hooks.first_input(layer, args, kwargs or {})
    observer = config.observer_of(module := children.get(hooks.ACTIVATION))
    if observer is None or (own := equalizer_of(observer)) is None:
        return
    if not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel() or x.is_meta:
        return
    mode, learned = OBSERVING, NOTHING_LEARNED
    if isinstance(module, qat.FakeQuantize):
        mode, learned = qat.mode_of(module), qat.learned_of(module)
    of_weight = children.get(_WEIGHT)
    if isinstance(of_weight, qat.FakeQuantize) and not qat.mode_of(of_weight).observing:
        mode = mode._replace(observing=False)  # The weight's scales could not follow.
    sizes = functools.partial(equalization.channel_sizes, layer, own.channels.rows_have_scales)
    equalizer_calls.follow(observer, x, mode, learned, sizes)


def rows_have_scales(module: Any) -> bool:
    if (observer := config.observer_of(module)) is None:
        return "per_channel" in str(getattr(module, "qscheme", None))
    return observer.group_size is not None or observer.axis in (0, -2)


# Conversion


def hand_over(module: Any, frozen: ActivationQuantizer) -> None:
    observer = config.observer_of(module)
    if observer is not None and (own := equalizer_of(observer)) is not None:
        vectors = () if own.current is None else own.current[:2]
        bias = [members.buffers(module).get("bias")] if vectors else []
        activation.equalize(frozen, own.channels.axis, own.channels.is_folded, *vectors, *bias)


def energy(layer: nn.Module) -> Tensor | None:
    """As `InputEnergy.sums`, but of the input that a folded weight multiplies, if it is another."""
    own = _folded_equalizer(members.children(layer).get(hooks.ACTIVATION))
    sums = None if own is None else own.energy()
    return None if sums is None else equalization.columns(layer, sums)[:, 0]


def folded_weight(layer: Any, weight: Tensor, units: Equalization | None) -> Tensor:
    if units is None:
        return weight
    view = weight_view(layer, weight)
    matrix = units.fold(layer, view.to_matrix(_as_trained(layer, weight)))
    return view.from_matrix(matrix).to(weight.dtype)


def fit_untrained(layer: Any, weight: Tensor, module: Any) -> None:
    """Each rank has calibrated this quantizer in units of its own, before they agreed on some."""
    if not ranks.are_several() or not isinstance(module, qat.FakeQuantize):
        return
    quantizer = quantizer_of(module.activation_post_process)
    if not (quantizer.is_trained or quantizer.stored.status.adopted):
        quantizer.observe(weight_view(layer, weight).to_matrix(weight))


def add_bias(layer: Any, weight: Tensor, packed: PackedWeight, frozen: ActivationQuantizer) -> None:
    if (units := frozen.equalization) is not None:
        weight, view = _as_trained(layer, weight), packed.view
        rounded = view.to_matrix(packed.dequantize().to(weight))
        bias = units.bias_for(layer, view.to_matrix(weight), rounded)
        bias = None if bias is None else bias.to(units.scale.device)
        activation.equalize(frozen, units.axis, True, units.scale, units.shift, bias)


def _as_trained(layer: nn.Module, weight: Tensor) -> Tensor:
    observer = config.observer_of(members.children(layer).get(_WEIGHT))
    quantizer: Any = observer and quantizer_of(observer)
    return weight.to(quantizer.trained_dtype(weight)) if quantizer else weight
