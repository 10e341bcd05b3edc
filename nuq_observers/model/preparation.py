"""Puts observers or FakeQuantize modules on the layers of any model."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from nuq_observers._support import checks
from nuq_observers._support.pickling import pickled
from nuq_observers.model import config, equalizing, optimizers, products, sites, warm_start
from nuq_observers.model.rules import Rules
from nuq_observers.model.sites import INPUT, Site
from nuq_observers.model.weights import require_zeros_kept
from nuq_observers.nn import ActivationQuantizer, PackedLayer, forwards, hooks, members, passes
from nuq_observers.nn.kinds import kind_of, never_called, weight_names, weight_view
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.nn.rounding import WEIGHT_SUFFIX, check_forward, round_weights
from nuq_observers.observers.base import quantizer_of, settings_of
from nuq_observers.observers.factory import FloatObserver
from nuq_observers.qat import FakeQuantize, bind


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
    require_float_model(model)
    finders = products.finders(model, rules := Rules.of(qconfig, skip), qat=False)
    return products.attach(attach(model, rules.select(model), inplace, qat=False), finders)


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
    require_float_model(model)
    finders = products.finders(model, rules := Rules.of(qconfig, skip), qat=True)
    prepared = attach(model, rules.select(model), inplace, qat=True, start=start)
    products.attach(prepared, finders, start)
    optimizers.note_copy(model, prepared)
    passes.note_model(prepared, prepared)
    return prepared


def require_float_model(model: Any) -> None:
    checks.module("model", model)
    if any(hasattr(parameter, "full_tensor") for parameter in model.parameters()):
        raise ValueError("the model is sharded: prepare it first, and then call fully_shard")
    for name, module in model.named_modules():
        if isinstance(module, PackedLayer | ActivationQuantizer) or config.is_quantizer(module):
            state = "prepared" if config.is_quantizer(module) else "quantized"
            raise ValueError(
                f"the model is already {state} (at {name!r}): start from a float model"
            )


def attach(
    model: Model, chosen: dict[str, Any], inplace: bool, qat: bool, start: nn.Module | None = None
) -> Model:
    """`chosen` has the QConfig of each layer. All that can fail comes before the first change."""
    quantizers = _quantizers(model, sites.of_layers(model, chosen), qat)
    weights, uncalled = sites.weights_by_layer(quantizers), never_called(model)
    rounded = set(map(model.get_submodule, weights)) if qat else set()
    rounding = [
        path
        for path, layer in model.named_modules()
        if rounded & {layer, *(getattr(layer, key) for key in kind_of(layer).inner_layers)}
    ]
    for path in rounding:
        check_forward(model.get_submodule(path), path)
    if not inplace:
        forwards.require_copyable(model, chosen)
    values = {} if start is None else warm_start.plan(start, model, quantizers)
    called = {path for path in weights if model.get_submodule(path) not in uncalled}

    model = model if inplace else copy_sharing(model)
    warm_start.fill(model, values)
    sites.mark(model, chosen)
    for path in chosen:
        layer, own = model.get_submodule(path), weights.get(path, {})
        if (quantizer := quantizers.get(Site(path, INPUT))) is not None:
            equalizing.watch_input(layer, quantizer)
            hooks.attach_activation(layer, _beside(layer, quantizer), INPUT)
        else:  # It marks the model as prepared, and makes torch.ao's convert refuse it.
            layer.add_module(hooks.ACTIVATION, FloatObserver())
        has_rows = kind_of(layer).has_input_rows or kind_of(layer).is_stack
        if qat:
            attach_weight_quantizers(layer, own)
        elif path in called and has_rows and any(map(config.observer_of, own.values())):
            hooks.attach_input_energy(layer)
    for path in rounding:
        round_weights(model.get_submodule(path), path)
    hooks.keep_tensors_dense(model)
    if any(kind_of(module).is_stack for module in model.modules()):
        model.register_load_state_dict_pre_hook(_leave_float)
    return model


def detach(module: nn.Module) -> None:
    """Removes what preparation added. A quantizer that its owner calls leaves an Identity."""
    children = members.children(module)
    removable = [key + WEIGHT_SUFFIX for key in weight_names(module)]
    if sites.is_marked(module) or hooks.activation_side(module) is not None:
        removable.append(hooks.ACTIVATION)
    if not isinstance(children.get(hooks.ACTIVATION), ActivationQuantizer):  # Done before.
        hooks.remove_hooks(module)
    equalizing.stop_watching(module)
    children.pop(hooks.INPUT_ENERGY, None)
    members.drop_load_hook(module, _leave_float)
    sites.unmark(module)
    for name, child in list(children.items()):
        if not config.is_quantizer(child):
            if child is not None:
                detach(child)
        elif name in removable:
            del children[name]
        else:
            children[name] = nn.Identity()


def attach_weight_quantizers(layer: nn.Module, quantizers: dict[str, Any]) -> None:
    for key, quantizer in quantizers.items():
        layer.add_module(key + WEIGHT_SUFFIX, _beside(layer, quantizer).train(layer.training))


def expect_channels(layer: nn.Module, module: Any, side: str) -> None:
    """Sizes the state of an activation's quantizer, if `layer` decides its number of channels."""
    observer = config.observer_of(module)
    if side == "output":
        equalizing.expect_output(layer, module)
    if observer is None or (axis := observer.axis) is None:
        return
    kind = kind_of(layer)
    channels = (kind.input_channels if side == "input" else kind.output_channels)(layer, axis)
    if channels is None or quantizer_of(observer).role == "weight":
        return
    shape = (channels,) * (abs(axis) + 1)
    if observer is module:
        quantizer_of(observer).expect(shape)
    else:
        bind(module, None, shape=shape)


def _beside(layer: nn.Module, quantizer: nn.Module) -> nn.Module:
    parameter = next(layer.parameters())
    if parameter.dtype is torch.float64 and config.observer_of(quantizer):
        quantizer.double()
    return quantizer if parameter.is_meta else quantizer.to(parameter.device)


def _quantizers(model: nn.Module, constructors: dict[Site, Any], qat: bool) -> dict[Site, Any]:
    """Tied weights share theirs."""
    quantizers, first_use = {}, dict[int, tuple[str, Any, nn.Module]]()
    for site, constructor in constructors.items():
        path, layer = site.path, model.get_submodule(site.path)
        role = "weight" if site.is_weight else "activation"
        built: Any = config.build(constructor, role, path, qat)
        if not site.is_weight:
            expect_channels(layer, built, INPUT)
            quantizers[site] = built
            continue
        if qat and getattr(layer, "sparse", False):
            raise ValueError(f"layer {path!r} has sparse gradients, which QAT cannot take")
        view = weight_view(layer, weight := getattr(layer, site.operand))
        use = _sized(built, view.matrix_shape, path), view
        first, first_way, quantizers[site] = first_use.setdefault(id(weight), (path, use, built))
        if qat:
            require_zeros_kept(path, layer, site.operand, constructor)
        if use != first_way:
            raise ValueError(
                f"layers {first!r} and {path!r} share a weight, but would quantize it "
                "differently. Give them one QConfig, or leave them float with skip=."
            )
    owners = members.parameter_owners(model)
    for site in (site for site in quantizers if not site.is_weight):
        layer, of_weight = model.get_submodule(site.path), quantizers.get(Site(site.path, "weight"))
        is_tied = any(owners[id(weight)] > 1 for weight in layer.parameters(recurse=False))
        equalizing.expect_input(layer, quantizers[site], of_weight, is_tied)
    if first_use and not any(config.observer_of(use[2]) for use in first_use.values()):
        path, _, built = next(iter(first_use.values()))
        raise TypeError(
            f"the weight of layer {path!r} has a {type(built).__name__}, and no weight has "
            f"anything but torch's: {config.USE_OURS}"
        )
    return quantizers


def _sized(quantizer: nn.Module, shape: tuple[int, int], path: str) -> Any:
    """Gives a weight's quantizer its final shapes, and returns its settings."""
    if (observer := config.observer_of(quantizer)) is None:
        return repr(quantizer)
    if observer.axis is not None and not -2 <= observer.axis < 2:
        raise ValueError(
            "a weight is seen as (output channels, the rest), so axis must be 0 or 1, "
            f"got {observer.axis}"
        )
    quantizer_of(observer).spec.format.check(shape, f"layer {path!r}")
    if isinstance(quantizer, FakeQuantize):
        bind(quantizer, None, shape=shape)
    return settings_of(observer)


@pickled
def _leave_float(model: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """Loads a state of format version 1, under which experts stayed float.

    The model then is the one that was saved, as if `skip` had named the experts.
    """
    stacks = {name: m for name, m in model.named_modules() if kind_of(m).is_stack}
    added = {
        f"{prefix}{name}.{key}.".lstrip("."): (stack, key)
        for name, stack in stacks.items()
        for key, child in stack.named_children()
        if config.is_quantizer(child) or key == hooks.INPUT_ENERGY
    }
    own = model.state_dict(prefix=prefix).keys()
    missing = own - state.keys()
    if not missing or missing != {key for key in own if key.startswith(tuple(added))}:
        return
    warnings.warn(
        "this state was saved while the experts were float, so they stay float. To quantize them, "
        "prepare the float model with its trained weights.",
        stacklevel=2,
    )
    for stack, key in added.values():
        hooks.remove_hooks(stack)
        vars(stack)["qconfig"] = None
        delattr(stack, key)
