"""Gives each tensor of a traced model its quantizer, and converts the result."""

import functools
import operator
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import qat
from nuq_observers._support import ao, checks
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.integer import equalizing, simulation, tracing
from nuq_observers.integer.model import IntegerModel
from nuq_observers.integer.simulation import Calibration, PreparedModel
from nuq_observers.integer.stage import Stage
from nuq_observers.integer.stages import Product, Sum
from nuq_observers.model import config, optimizers
from nuq_observers.model.entries import NAME, REGEX, TYPE, Entry
from nuq_observers.model.plan import naming
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.rules import Place, Rules
from nuq_observers.nn.names import list_names
from nuq_observers.nn.replicas import unwrapped
from nuq_observers.observers.base import quantizer_of, settings_of
from nuq_observers.observers.fixed import FixedLevelsObserver

_LEVEL_BITS = 8
_COVERED = (
    "An integer model has entries for layers, operator.add, and tensors with codes of their own."
)


def prepare(
    model: nn.Module, qconfig: Any, example: Tensor, *, error_feedback: bool = True
) -> PreparedModel:
    """Prepares a copy for post-training quantization: run batches through it, then `convert`.

    A layer's QConfig applies to its weight and its input. The model's input and output, sums, and
    other tensors that no weight multiplies get 8 uniform bits.

    Args:
        model: a float model that takes one tensor and returns one.
        qconfig: a QConfig or a QConfigMapping. A mapping may also name "input", "output", an
            operator by its name in `IntegerModel.cost`, or all sums by the type `operator.add`.
        example: one batch. Later batches may differ from it only in their number of samples.
        error_feedback: rounds the weights by GPTQ, as in `nuq.quantize_model`.
    """
    prepared = _prepare(model, qconfig, example, checks.flag("error_feedback", error_feedback))
    for module in prepared.modules():
        if isinstance(module, qat.FakeQuantize):
            module.disable_fake_quant()
    return prepared.eval()


def prepare_qat(model: nn.Module, qconfig: Any, example: Tensor) -> PreparedModel:
    """Prepares a copy for quantization-aware training. The arguments are those of `prepare`."""
    prepared = _prepare(model, qconfig, example, None).train(model.training)
    optimizers.note_copy(model, prepared)
    return prepared


def convert(
    prepared: PreparedModel, *, accumulator_bits: int = 32, progress: bool = True
) -> IntegerModel:
    """Makes the integer model, whose codes equal those of `prepared` in `eval()` on every input.

    Args:
        prepared: the result of `prepare` or `prepare_qat`. The calibration of the first ends here.
        accumulator_bits: the width of the chip's sums. An operator that could overflow it on any
            input is an error.
        progress: shows progress bars.
    """
    checks.integer("accumulator_bits", accumulator_bits, 2, 32)
    if not isinstance(prepared := unwrapped(prepared), PreparedModel):
        raise TypeError(
            f"the model must be from integer.prepare or prepare_qat, got {type(prepared).__name__}"
        )
    with statistics_mode():
        prepared.freeze(progress=progress)
        simulation.require_rounding(prepared)
        tables, operators = simulation.tables_of(prepared), []
        simulation.require_settled(prepared)
        for stage, table in zip(prepared.stages, tables[1:], strict=True):
            with naming(stage.name):
                operators.append(stage.operator([tables[i] for i in stage.inputs], table))
    inputs, outputs = [(prepared.input_shape, tables[0])], [(len(operators), tables[-1])]
    return IntegerModel(inputs, operators, outputs, accumulator_bits)


def _prepare(model: nn.Module, qconfig: Any, example: Any, feedback: bool | None) -> PreparedModel:
    """`feedback` is None for QAT."""
    require_float_model(model)
    rules = Rules.of(qconfig)
    if isinstance(example, tuple | list) and len(example) == 1:
        example = example[0]
    checks.float_tensor("example", example)
    if example.dim() < 2 or not example.numel():
        raise ValueError(
            f"example must be a batch of samples, got the shape {tuple(example.shape)}"
        )
    with torch.inference_mode(False):
        stages, absorbed = tracing.trace(model, example)
    if absorbed and feedback is None:
        warnings.warn(
            f"these parameters will not train as such: {list_names(absorbed)}. A scalar becomes a "
            "constant. A computed weight becomes a plain one, without its parametrization.",
            stacklevel=3,
        )
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    layers = {
        index: _layer_config(rules, model, stage)
        for index, stage in enumerate(stages)
        if isinstance(stage, Product)
    }
    # The tensor whose codes each one has.
    owners = [0]
    for number, stage in enumerate(stages, 1):
        owners.append(owners[stage.inputs[0]] if stage.moves_codes else number)
    used = rules.reaching(
        Place.of(model, [s.module_name]) for s in stages if isinstance(s, Product)
    )
    used |= {Entry(NAME, stages[index].name) for index in layers}
    # This is the flow's setting for sums, which one mapping gives to models with and without them.
    used |= {Entry(TYPE, operator.add), Entry(TYPE, torch.add)}
    constructors = dict(_activations(rules, stages, layers, owners, modules, used))
    rules.check(model, used, _COVERED, ["input", "output", *(stage.name for stage in stages)])
    quantizers = {
        owner: _built(constructor, "activation", stages[owner - 1].name if owner else "input")
        for owner, constructor in constructors.items()
    }
    qconfigs = {}
    for index, stage in enumerate(stages):
        stage.quantizer = quantizers.get(index + 1)
        if isinstance(stage, Product):
            weight = _for_integers(layers[index].weight, offset=False)
            stage.weight_quantizer = _built(weight, "weight", stage.name)
            qat.bind(stage.weight_quantizer, None, shape=stage.layer.weight.flatten(1).shape)
            activation = constructors[owners[stage.inputs[0]]]
            qconfigs[index] = ao.QConfig(activation=activation, weight=weight)
    equalizing.plan(stages)
    recipe = None if feedback is None else Calibration(qconfigs, feedback)
    return PreparedModel(example.shape[1:], quantizers[0], stages, recipe).to(example.device)


def _layer_config(rules: Rules, model: nn.Module, stage: Product) -> Any:
    own = rules.paths.get(stage.name) or rules.for_layer(model, [stage.module_name])
    if own is None or config.stays_float(own.weight, "weight"):
        raise ValueError(
            f"layer {stage.name!r} has no observer for its weight, and an integer model has no "
            "float layers: give it 8 bits in a QConfigMapping"
        )
    return own


def _activations(
    rules: Rules,
    stages: list[Stage],
    layers: dict[int, Any],
    owners: list[int],
    modules: list[str],
    used: set[Entry],
) -> Iterator[tuple[int, Any]]:
    """Each tensor that has codes of its own, and its observer's constructor. It adds to `used`."""
    for tensor in sorted(set(owners)):
        stage = stages[tensor - 1] if tensor else None
        ends = ["input"] * (tensor == 0) + ["output"] * (tensor == owners[-1])
        names = [end for end in ends if end not in modules]  # A module's own name comes first.
        if stage is not None and not isinstance(stage, Product):
            names.append(stage.name)
        is_sum = isinstance(stage, Sum) and len(stage.inputs) > 1
        used.update(named := _named(rules, names, is_sum))
        chosen = [rules.entries[entry] for entry in named[:1]]
        if not chosen and not ends and not is_sum:
            chosen = [own for i, own in layers.items() if owners[stages[i].inputs[0]] == tensor]
        if given := [own.activation for own in chosen if _observer(own) is not None]:
            widest = max(given, key=lambda make: _observed(make).bits)
            yield tensor, _for_integers(widest, offset=True)
        else:
            yield tensor, _uniform("max" if ends else "mse", layers.values())


def _uniform(clip: str, qconfigs: Iterable[Any]) -> Any:
    momentums = (quantizer_of(o).spec.momentum for o in map(_observer, qconfigs) if o)
    levels, momentum = torch.arange(256, device="cpu"), next(momentums, None)
    return FixedLevelsObserver.with_args(levels=levels, offset=True, clip=clip, momentum=momentum)


def _named(rules: Rules, names: list[str], is_sum: bool) -> list[Entry]:
    """The entries for this very tensor. The first prevails."""
    found = [Entry(NAME, name) for name in rules.paths if name in names]
    if is_sum:
        found += [Entry(REGEX, key) for key in rules.patterns if re.fullmatch(key, names[-1])]
        found += [Entry(TYPE, f) for f in (operator.add, torch.add) if f in rules.operations]
    return found


def _observer(qconfig: Any) -> Any:
    if qconfig is None or config.stays_float(qconfig.activation, "activation"):
        return None
    return _observed(qconfig.activation)


def _observed(constructor: Any) -> Any:
    if (observer := config.observer_of(built := constructor())) is None:
        raise TypeError(f"an integer model cannot use {type(built).__name__}: {config.USE_OURS}")
    return observer


def _for_integers(constructor: Any, offset: bool) -> Any:
    """With this flow's defaults, for the options that the caller has left open."""
    observer = _observed(constructor)
    defaults = {"level_bits": _LEVEL_BITS}
    if offset and quantizer_of(observer).spec.is_whole:
        defaults["offset"] = True
    settings = settings_of(observer)
    left_open = {key: value for key, value in defaults.items() if key not in settings}
    return functools.partial(constructor, **left_open)


def _built(constructor: Any, role: str, name: str) -> Any:
    module: Any = config.build(constructor, role, name, qat=True)
    spec = quantizer_of(module.activation_post_process).spec
    axes = (None, 0, -2) if role == "weight" else (None,)
    if spec.has_groups or spec.granularity.axis not in axes or spec.per_channel_levels:
        scales = (
            "one scale, or one for each output channel (axis=0)" if spec.is_weight else "one scale"
        )
        raise ValueError(
            f"the {role} of {name!r} must have one table and {scales}, since products under "
            "different scales cannot be added as integers"
        )
    return module
