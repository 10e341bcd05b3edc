"""Attaches what watches or rounds a layer's activations, without changing its class."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from nuq_observers._support.pickling import pickled
from nuq_observers.nn import activation
from nuq_observers.nn.equalization import ACTIVATION, folded_into
from nuq_observers.nn.forwards import unhook
from nuq_observers.nn.inputs import InputEnergy
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.layers import float_class
from nuq_observers.nn.rounding import keep_calling, round_weights, stop_rounding

# This contains the quantizer's name, so that torch.ao's get_observer_state_dict keeps it.
INPUT_ENERGY = "energy_activation_post_process"
_HIDDEN_QCONFIG = "_hidden_qconfig"
_STOCK_HOOKS = ("_observer_forward_hook", "_observer_forward_pre_hook")


def attach_activation(layer: nn.Module, quantizer: nn.Module, side: str) -> None:
    """Runs `quantizer` on the "input" or the "output" of `layer`."""
    if side == "input":
        layer.register_forward_pre_hook(_quantize_input, with_kwargs=True)
    else:
        quantize_output(layer)
    if activation.is_folded(quantizer):
        layer.register_forward_hook(_add_shifted, prepend=True)
    layer.add_module(ACTIVATION, quantizer.train(layer.training))


def quantize_output(layer: nn.Module) -> None:
    if activation_side(layer) != "output":  # A Sequential calls its last child anyway.
        layer.register_forward_hook(_quantize_output, prepend=True)


def attach_input_energy(layer: nn.Module) -> None:
    """Has `layer` measure its inputs, by which conversion weights the fit."""
    layer.add_module(INPUT_ENERGY, InputEnergy(layer))
    layer.register_forward_pre_hook(_measure_input, with_kwargs=True)


def activation_side(layer: nn.Module) -> str | None:
    """Where a hook, ours or torch.ao's, runs the layer's activation quantizer."""
    before, after = layer._forward_pre_hooks.values(), layer._forward_hooks.values()
    if any(hook is _quantize_input or _is_stock(hook) for hook in before):
        return "input"
    hooked = any(hook is _quantize_output or _is_stock(hook) for hook in after)
    return "output" if hooked or type(layer).forward is nn.Sequential.forward else None


def hide_qconfig(layer: nn.Module) -> None:
    """Until the first call. torch.ao's prepare would swap an LSTM that has one for its own.

    Its convert, on the other hand, visits only the layers that do.
    """
    attributes = vars(layer)
    attributes[_HIDDEN_QCONFIG], attributes["qconfig"] = attributes.get("qconfig"), None
    layer.register_forward_pre_hook(_reveal_qconfig)


@pickled
def _reveal_qconfig(layer: nn.Module, args: Any) -> None:
    if _HIDDEN_QCONFIG in vars(layer):
        vars(layer)["qconfig"] = vars(layer).pop(_HIDDEN_QCONFIG)


def remove_hooks(layer: nn.Module) -> None:
    """Removes the hooks of this module and of torch.ao. The user's own stay."""
    _reveal_qconfig(layer, ())
    stop_rounding(layer)
    ours = _reveal_qconfig, _measure_input, _quantize_input, _quantize_output, keep_calling
    others = _add_shifted, _shadow_weights, _restore_weights
    unhook(layer, lambda hook: hook in ours or hook in others or _is_stock(hook))


def keep_tensors_dense(model: nn.Module) -> None:
    """Stops TransformerEncoder from sending nested tensors to layers that have hooks."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            hooked = any(m._forward_pre_hooks or m._forward_hooks for m in module.layers.modules())
            module.use_nested_tensor = module.use_nested_tensor and not hooked


def _is_stock(hook: Any) -> bool:
    return getattr(hook, "__name__", None) in _STOCK_HOOKS


def _input_names(layer: nn.Module) -> list[str]:
    cls: Any = getattr(layer, "_float_class", None) or float_class(layer)
    return list(inspect.signature(cls.forward).parameters)[1:][: _input_count(layer)]


def _input_count(layer: nn.Module) -> int:
    return max(kind_of(layer).inputs, 1)


def first_input(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get(_input_names(layer)[0])


@pickled
def _measure_input(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    energy = getattr(layer, INPUT_ENERGY)
    if kind_of(layer).is_stack:
        energy.add_experts(layer, args, kwargs)
    else:
        energy.add(layer, first_input(layer, args, kwargs))


@pickled
def _quantize_input(layer: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
    # When torch.ao swaps a module, it registers the hooks again without their keywords.
    mapped = map_inputs(layer, getattr(layer, ACTIVATION), args, kwargs or {})
    if (folded := folded_into(layer)) is not None and not folded.is_pending:
        mapped = map_inputs(layer, functools.partial(folded.for_padding, layer), *mapped)
    return mapped[0] if kwargs is None else mapped


@pickled
def _add_shifted(layer: nn.Module, args: Any, output: Tensor) -> Tensor | None:
    folded = folded_into(layer)
    return None if folded is None else folded.with_bias(output, folded.bias)


def map_inputs(
    layer: nn.Module, quantizer: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """The layer's arguments, with `quantizer` applied to those that its weights multiply."""
    done: list[tuple[Any, Any]] = []

    def quantized(x: Any) -> Any:
        # Self-attention passes one tensor three times, and recognises that by identity.
        for original, result in done:
            if original is x:
                return result
        is_sequence = isinstance(x, PackedSequence)
        result = x._replace(data=quantizer(x.data)) if is_sequence else quantizer(x)
        done.append((x, result))
        return result

    count = _input_count(layer)
    if len(args) < count:
        names = _input_names(layer)
        kwargs = {key: quantized(x) if key in names else x for key, x in kwargs.items()}
    return (*map(quantized, args[:count]), *args[count:]), kwargs


@pickled
def _quantize_output(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    return getattr(layer, ACTIVATION)(output)


# A QAT model that was pickled whole under format version 1 names these two hooks.


@pickled
def _shadow_weights(layer: nn.Module, args: Any) -> None:
    unhook(layer, lambda hook: hook in (_shadow_weights, _restore_weights))
    round_weights(layer, type(layer).__name__)
    # This call has looked up the float forward already, so it runs again.
    layer.register_forward_hook(_run_again, with_kwargs=True, prepend=True)


@pickled
def _restore_weights(layer: nn.Module, args: Any, output: Any) -> None:
    pass


def _run_again(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    unhook(layer, lambda hook: hook is _run_again)
    return layer.forward(*args, **kwargs)
