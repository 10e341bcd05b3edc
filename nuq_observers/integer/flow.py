"""Gives each tensor of a traced model its quantizer, and converts the result."""

import functools
import operator
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import qat
from nuq_observers._support import ao, checks
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.integer import equalizing, simulation, tracing
from nuq_observers.integer.model import IntegerModel
from nuq_observers.integer.simulation import Calibration, PreparedModel
from nuq_observers.integer.stages import Function, Product, Softmax, Sum
from nuq_observers.integer.stages.network import Network
from nuq_observers.integer.wide import WideObserver
from nuq_observers.model import config, optimizers
from nuq_observers.model.entries import NAME, REGEX, TYPE, Entry
from nuq_observers.model.plan import naming
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.rules import Place, Rules
from nuq_observers.nn.names import list_names
from nuq_observers.nn.replicas import unwrapped
from nuq_observers.observers.base import quantizer_of, settings_of
from nuq_observers.observers.fixed import FixedLevelsObserver

Example = Tensor | Sequence[Tensor]
_LEVEL_BITS = 8
_COVERED = (
    "An integer model has entries for layers, operator.add, and tensors with codes of their own."
)


def prepare(
    model: nn.Module, qconfig: Any, example: Example, *, error_feedback: bool = True
) -> PreparedModel:
    """Prepares a copy for post-training quantization: run batches through it, then `convert`.

    A layer's QConfig applies to its weight and its input. The model's input and output, sums, and
    other tensors that no weight multiplies get 8 bits.

    Args:
        model: a float model that takes tensors. It may return tuples, lists and dicts of tensors.
        qconfig: a QConfig or a QConfigMapping. A mapping may also name "input", "output", an
            operator by its name in `IntegerModel.cost`, or all sums by the type `operator.add`.
        example: one batch, or a tuple with one for each input. Later batches may differ from it
            only in their number of samples.
        error_feedback: rounds the weights by GPTQ, as in `nuq.quantize_model`.
    """
    prepared = _prepare(model, qconfig, example, checks.flag("error_feedback", error_feedback))
    for module in prepared.modules():
        if isinstance(module, qat.FakeQuantize):
            module.disable_fake_quant()
    return prepared.eval()


def prepare_qat(model: nn.Module, qconfig: Any, example: Example) -> PreparedModel:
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
        for tensor, stage in (network := simulation.network_of(prepared)).numbered():
            with naming(stage.name):
                operators.append(stage.operator([tables[i] for i in stage.inputs], tables[tensor]))
    inputs = list(zip(simulation.shapes_of(prepared), tables, strict=False))
    outputs = [(tensor, tables[tensor]) for tensor in network.outputs]
    return IntegerModel(inputs, operators, outputs, accumulator_bits)


def _prepare(model: nn.Module, qconfig: Any, example: Any, feedback: bool | None) -> PreparedModel:
    """`feedback` is None for QAT."""
    require_float_model(model)
    rules = Rules.of(qconfig)
    examples = list(example) if isinstance(example, tuple | list) and example else [example]
    for x in examples:
        checks.float_tensor("example", x)
        if x.dim() < 2 or not x.numel():
            raise ValueError(f"example must be a batch of samples, got the shape {tuple(x.shape)}")
    with torch.inference_mode(False):
        network, layout, absorbed = tracing.trace(model, examples)
    stages, owners = network.stages, network.owners()
    if absorbed and feedback is None:
        warnings.warn(
            f"these parameters will not train as such: {list_names(absorbed)}. A computed weight "
            "becomes a plain one, without its parametrization. Any other becomes a constant.",
            stacklevel=3,
        )
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    layers = {
        index: _layer_config(rules, model, stage)
        for index, stage in enumerate(stages)
        if isinstance(stage, Product)
    }
    used = rules.reaching(
        Place.of(model, [s.module_name]) for s in stages if isinstance(s, Product)
    )
    used |= {Entry(NAME, stages[index].name) for index in layers}
    # This is the flow's setting for sums, which one mapping gives to models with and without them.
    used |= {Entry(TYPE, operator.add), Entry(TYPE, torch.add)}
    chosen = dict(_activations(rules, network, layers, modules, used))
    constructors = {t: own or _default(network, t, layers.values()) for t, own in chosen.items()}
    rules.check(model, used, _COVERED, ["input", "output", *(stage.name for stage in stages)])
    quantizers = {
        owner: _built(constructor, "activation", getattr(network.stage_of(owner), "name", "input"))
        for owner, constructor in constructors.items()
    }
    qconfigs = {}
    for index, stage in enumerate(stages):
        stage.quantizer = quantizers.get(index + network.inputs)
        if isinstance(stage, Product):
            weight = _for_integers(layers[index].weight, offset=False)
            stage.weight_quantizer = _built(weight, "weight", stage.name)
            qat.bind(stage.weight_quantizer, None, shape=stage.layer.weight.flatten(1).shape)
            activation = constructors[owners[stage.inputs[0]]]
            qconfigs[index] = ao.QConfig(activation=activation, weight=weight)
    equalizing.plan(network, {tensor for tensor, own in chosen.items() if own is None})
    recipe = None if feedback is None else Calibration(qconfigs, feedback)
    shapes, first = zip(
        *((tuple(x.shape[1:]), quantizers[i]) for i, x in enumerate(examples)), strict=True
    )
    return PreparedModel(shapes, first, network, layout, recipe).to(examples[0].device)


def _layer_config(rules: Rules, model: nn.Module, stage: Product) -> Any:
    own = rules.paths.get(stage.name) or rules.for_layer(model, [stage.module_name])
    if own is None or config.stays_float(own.weight, "weight"):
        raise ValueError(
            f"layer {stage.name!r} has no observer for its weight, and an integer model has no "
            "float layers: give it 8 bits in a QConfigMapping"
        )
    return own


def _activations(
    rules: Rules, network: Network, layers: dict[int, Any], modules: list[str], used: set[Entry]
) -> Iterator[tuple[int, Any]]:
    """Each tensor with codes of its own, and the user's observer for it or None. Adds to `used`."""
    owners, stages = network.owners(), network.stages
    for tensor in sorted(set(owners)):
        stage, ends = network.stage_of(tensor), _ends(network, tensor)
        names = [end for end in ends if end not in modules]  # A module's own name comes first.
        if stage is not None and not isinstance(stage, Product):
            names.append(stage.name)
        is_sum = type(stage) is Sum and len(stage.inputs) > 1
        used.update(named := _named(rules, names, is_sum))
        chosen = [rules.entries[entry] for entry in named[:1]]
        if not chosen and not ends and not is_sum:
            chosen = [own for i, own in layers.items() if owners[stages[i].inputs[0]] == tensor]
        given = [own.activation for own in chosen if _observer(own) is not None]
        widest = max(given, key=lambda make: _observed(make).bits, default=None)
        yield tensor, widest and _for_integers(widest, offset=True)


def _ends(network: Network, tensor: int) -> list[str]:
    """Whether it is an "input" or an "output". An input stays one when constants normalize it."""
    owners, stage = network.owners(), network.stage_of(tensor)
    is_input = stage is None or (
        type(stage) is Sum
        and stage.norm is None
        and [owners[own] < network.inputs for own in stage.inputs] == [True]
    )
    return ["input"] * is_input + ["output"] * any(owners[own] == tensor for own in network.outputs)


def _default(network: Network, tensor: int, qconfigs: Iterable[Any]) -> Any:
    """The model's ends are not clipped, and nor are logits, of which the largest count most."""
    owners = network.owners()
    logits = {owners[stage.inputs[0]] for stage in network.stages if isinstance(stage, Softmax)}
    clip = "max" if tensor in logits or _ends(network, tensor) else "mse"
    momentums = (quantizer_of(o).spec.momentum for o in map(_observer, qconfigs) if o)
    options = {"clip": clip, "momentum": next(momentums, None)}
    if not equalizing.has_inner_curves(network):
        levels = torch.arange(256, device="cpu")
        return FixedLevelsObserver.with_args(levels=levels, offset=True, **options)
    layers = (s for s in network.stages if isinstance(s, Product) and owners[s.inputs[0]] == tensor)
    terms = max((stage.layer.weight[0].numel() for stage in layers), default=0)
    of_function = isinstance(network.stage_of(tensor), Function)
    return WideObserver.with_args(of_function=of_function, terms=terms, **options)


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
