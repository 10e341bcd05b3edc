"""Puts observers or FakeQuantize modules on the layers of any model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from nuq_observers import _checks
from nuq_observers.flows import binding, config, older_state, selection, warm_start
from nuq_observers.nn import ActivationQuantizer, PackedLayer, forwards, hooks
from nuq_observers.nn.kinds import kind_of, never_called, weight_view
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.nn.rounding import WEIGHT_SUFFIX, check_forward, round_weights
from nuq_observers.observers.base import settings_of
from nuq_observers.observers.factory import FloatObserver
from nuq_observers.qat import FakeQuantize, bind

# Tells our choice of a layer from torch.ao's, which hands a qconfig to every module.
SELECTED = "_nuq_selected"
# On the model itself, so that conversion can tell which of them have been replaced since.
SELECTED_NAMES = "_nuq_selected_names"


def prepare(
    model: Model, qconfig: Any, *, skip: Iterable[str] = (), inplace: bool = False
) -> Model:
    """Prepares a model for post-training quantization: run batches through it, then `convert`.

    The weight and the input of each layer are quantized. Outputs do not change until conversion.
    The batches also show which inputs of a layer are large, and its weight's levels are fitted to
    suit them.

    Args:
        model: a float model.
        qconfig: a QConfig, or a QConfigMapping for different settings in different layers.
        skip: names and globs of modules that stay float, with all that they contain.
        inplace: changes `model` itself, and not a copy.
    """
    return _prepare(model, qconfig, skip, inplace, qat=False)


def prepare_qat(
    model: Model,
    qconfig: Any,
    *,
    skip: Iterable[str] = (),
    inplace: bool = False,
    start: nn.Module | None = None,
) -> Model:
    """Prepares a model for quantization-aware training: train the result, then `convert`.

    Layers keep their classes, and parameters their names. Build the optimizer from the result,
    which is a copy unless `inplace` is set.

    Args:
        model: a float model.
        qconfig: a QConfig, or a QConfigMapping for different settings in different layers.
        skip: names and globs of modules that stay float, with all that they contain.
        inplace: changes `model` itself, and not a copy.
        start: a converted or a QAT copy of `model`, from which training continues. A layer of it
            with more bits than `qconfig` gives its weights, and the levels are fitted anew. A
            converted layer of the same width gives its codes, scales and levels, which are then
            never refitted.
    """
    return _prepare(model, qconfig, skip, inplace, qat=True, start=start)


def require_float_model(model: Any) -> None:
    _checks.module("model", model)
    if any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
        raise ValueError("the model is sharded: prepare it first, and then call fully_shard")
    for name, module in model.named_modules():
        if isinstance(module, PackedLayer | ActivationQuantizer) or config.is_quantizer(module):
            state = "prepared" if config.is_quantizer(module) else "quantized"
            raise ValueError(
                f"the model is already {state} (at {name!r}): start from a float model"
            )


def _prepare(
    model: Model,
    qconfig: Any,
    skip: Iterable[str],
    inplace: bool,
    qat: bool,
    start: nn.Module | None = None,
) -> Model:
    require_float_model(model)
    chosen = selection.select(model, qconfig, skip)
    uncalled = never_called(model)

    # Everything that can fail comes before the first change.
    weight_quantizers = _weight_quantizers(model, chosen, qat)
    input_quantizers = {}
    for name, layer_config in chosen.items():
        layer = model.get_submodule(name)
        if layer not in uncalled and kind_of(layer).inputs:
            input_quantizers[name] = config.build(layer_config.activation, "activation", name, qat)
            binding.expect_channels(layer, input_quantizers[name], "input")
    rounding = _layers_that_round(model, weight_quantizers) if qat else []
    for name in rounding:
        check_forward(model.get_submodule(name), name)

    if not inplace:
        forwards.require_copyable(model, chosen)

    values = {}
    if start is not None:
        values = warm_start.plan(start, model, weight_quantizers, input_quantizers)

    model = model if inplace else copy_sharing(model)
    warm_start.fill(model, values)
    for name, layer_config in chosen.items():
        layer = model.get_submodule(name)
        vars(layer).update({"qconfig": layer_config, SELECTED: True})
        if (quantizer := input_quantizers.get(name)) is not None:
            hooks.attach_activation(layer, _beside(layer, quantizer), "input")
        else:  # It marks the model as prepared, and makes torch.ao's convert refuse it.
            layer.add_module(hooks.ACTIVATION, FloatObserver())
        if qat and weight_quantizers[name]:
            attach_weight_quantizers(layer, weight_quantizers[name])
        elif (
            name in input_quantizers
            and (kind_of(layer).has_input_rows or kind_of(layer).is_stack)
            and any(map(config.observer_of, weight_quantizers[name].values()))
        ):
            hooks.attach_input_energy(layer)
    for name in rounding:
        round_weights(model.get_submodule(name), name)
    vars(model)[SELECTED_NAMES] = list(chosen)
    hooks.keep_tensors_dense(model)
    older_state.accept_float_experts(model)
    return model


def attach_weight_quantizers(layer: nn.Module, quantizers: dict[str, Any]) -> None:
    for key, quantizer in quantizers.items():
        layer.add_module(key + WEIGHT_SUFFIX, _beside(layer, quantizer).train(layer.training))


def _layers_that_round(model: nn.Module, quantizers: dict[str, Any]) -> list[str]:
    rounded = {model.get_submodule(name) for name, own in quantizers.items() if own}
    return [
        name
        for name, layer in model.named_modules()
        if layer in rounded
        or any(getattr(layer, k) in rounded for k in kind_of(layer).inner_layers)
    ]


def _beside(layer: nn.Module, quantizer: nn.Module) -> nn.Module:
    parameter = next(layer.parameters())
    if parameter.dtype is torch.float64 and config.observer_of(quantizer):
        quantizer.double()
    return quantizer if parameter.is_meta else quantizer.to(parameter.device)


def _weight_quantizers(
    model: nn.Module, chosen: dict[str, Any], qat: bool
) -> dict[str, dict[str, nn.Module]]:
    """A quantizer for each weight of each layer. Tied weights share theirs."""
    quantizers: dict[str, dict[str, nn.Module]] = {name: {} for name in chosen}
    first_use: dict[int, tuple[str, Any, nn.Module]] = {}
    for name, layer_config in chosen.items():
        if config.stays_float(layer_config.weight, "weight"):
            continue
        layer = model.get_submodule(name)
        if qat and getattr(layer, "sparse", False):
            raise ValueError(f"layer {name!r} has sparse gradients, which QAT cannot take")
        for key, weight in selection.layer_weights(name, layer).items():
            quantizer = config.build(layer_config.weight, "weight", name, qat)
            assert quantizer is not None
            view = weight_view(layer, weight)
            use = _sized(quantizer, view.matrix_shape), view
            first, first_way, shared = first_use.setdefault(id(weight), (name, use, quantizer))
            if use != first_way:
                raise ValueError(
                    f"layers {first!r} and {name!r} share a weight, but would quantize it "
                    "differently. Give them one QConfig, or leave them float with skip=."
                )
            quantizers[name][key] = shared
    if first_use and not any(config.observer_of(use[2]) for use in first_use.values()):
        name, _, quantizer = next(iter(first_use.values()))
        raise TypeError(
            f"the weight of layer {name!r} has a {type(quantizer).__name__}, and no weight has "
            f"anything but torch's: {config.USE_OURS}"
        )
    return quantizers


def _sized(quantizer: nn.Module, shape: tuple[int, int]) -> Any:
    """Gives a weight's quantizer its final shapes, and returns its settings."""
    if (observer := config.observer_of(quantizer)) is None:
        return repr(quantizer)
    if observer.axis is not None and not -2 <= observer.axis < 2:
        raise ValueError(
            "a weight is seen as (output channels, the rest), so axis must be 0 or 1, "
            f"got {observer.axis}"
        )
    if isinstance(quantizer, FakeQuantize):
        bind(quantizer, None, shape=shape)
    return settings_of(observer)
