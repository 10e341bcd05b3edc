"""Mixed precision: spends a budget of bits where they change the output most."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from tqdm import tqdm

from nuq_observers._support import ao, checks, ranks
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.calibrate import outputs, sensitivity
from nuq_observers.calibrate.pipeline import quantize_model
from nuq_observers.model import config, sites
from nuq_observers.model.pairs import width_of
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.rules import Rules
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import hooks, members
from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.packed import packed_weights

# For the names of the layers that share a choice: the bits and the sensitivity of each option.
_Options = dict[tuple[str, ...], list[tuple[int, float]]]


def allocate_bits(
    model: nn.Module,
    qconfig: Any,
    calibration: Iterable[Any],
    *,
    bits_per_weight: float,
    bits_per_activation: float | None = None,
    widths: Sequence[int] = (2, 3, 4, 5, 6),
    skip: Iterable[str] = (),
    metric: str | None = None,
    progress: bool = True,
) -> ao.QConfigMapping:
    """Mixed precision: chooses each layer's width so as to serve the model's output best.

    The model is quantized at every width. Each layer's sensitivity is measured as in `report`, and
    the bits go where they save the most.

    Args:
        model: a float model. It is not changed.
        qconfig: a QConfig or QConfigMapping, whose weight observers are tried at `widths`, or a
            list of QConfigs to choose among.
        calibration: batches, as for `quantize_model`. A few are enough.
        bits_per_weight: the budget: the average over the layers, including scales and tables.
        bits_per_activation: a second budget: the mean width of the quantized inputs, weighted by
            their sizes. With it, a layer's input gets a width of its own, or the activation
            observer of any QConfig in the list.
        widths: the numbers of bits to try.
        skip: names and globs of modules that stay float.
        metric: "kl" takes the output's last dimension for logits, and "mse" takes the output as it
            is. None is "kl" for an output with `logits` of several classes, and otherwise "mse".
        progress: shows progress bars.

    Returns:
        A QConfigMapping for `quantize_model`, `prepare` or `prepare_qat`.
    """
    require_float_model(model)
    checks.one_of("metric", metric, outputs.METRICS)
    checks.positive("bits_per_weight", bits_per_weight)
    if bits_per_activation is not None:
        checks.positive("bits_per_activation", bits_per_activation)
    listed = qconfig if isinstance(qconfig, list) else None
    if not (widths if listed is None else listed):
        raise ValueError("there is nothing to choose from: widths or the list of QConfigs is empty")
    widths = [checks.bits(width) for width in widths]

    with statistics_mode():
        ranks.require_replicas(model.parameters())
        space = Workspace(model)
        if space.weights.are_offloaded:
            raise ValueError("allocate_bits needs the model's gradients, so it cannot be offloaded")
        chosen = (rules := Rules.of(listed[0] if listed else qconfig, skip)).select(model)
        if not (batches := list(space.batches(calibration))):
            raise ValueError("the calibration data is all padding: its attention_mask is zero")
        located = sites.of_layers(model, chosen)
        tied = _tied(model, sites.weights_by_layer(located))
        weights: _Options = {names: [] for names in tied}
        inputs: _Options = {(site.path,): [] for site in located if not site.is_weight}
        if bits_per_activation is None:
            inputs = {}
        elif not inputs:
            raise ValueError("bits_per_activation is given, and the qconfig quantizes no input")
        roles = {"weight": weights, "activation": inputs}
        trials: list[dict[str, Any]] = [dict.fromkeys(chosen, each) for each in listed or ()]
        trials = trials or [_at_width(chosen, roles, width) for width in widths]
        for trial in tqdm(trials, "Trying widths", disable=not progress):
            sizes = _try(model, trial, batches, metric, weights, inputs)

    result = dict(trials[0])
    for names, best in spend(weights, "bits_per_weight", bits_per_weight, sum(tied.values())):
        result |= {name: trials[best][name] for name in names}
    if bits_per_activation is not None:
        for (name,), best in spend(inputs, "bits_per_activation", bits_per_activation, sizes):
            result[name] = result[name]._replace(activation=trials[best][name].activation)
    return _mapping(model, result, rules.as_mapping(model))


def _mapping(model: nn.Module, chosen: dict[str, Any], mapping: Any) -> ao.QConfigMapping:
    for name, layer in model.named_modules():  # A name would also reach the layers inside.
        if weight_names(layer):
            mapping.set_module_name(name, chosen.get(name))
    return mapping


def _tied(model: nn.Module, layers: Iterable[str]) -> dict[tuple[str, ...], int]:
    """The names of the layers that share their weights, with the number of those."""
    units: dict[frozenset[nn.Parameter], list[str]] = {}
    for name in layers:
        own = sites.layer_weights(name, model.get_submodule(name))
        units.setdefault(frozenset(own.values()), []).append(name)
    if not units:
        raise ValueError("the qconfig quantizes no weight, so there are no bits to allocate")
    return {tuple(names): sum(w.numel() for w in own) for own, names in units.items()}


def _at_width(chosen: dict[str, Any], roles: dict[str, _Options], width: int) -> dict[str, Any]:
    result = dict(chosen)
    for role, options in roles.items():
        for names in options:
            factory = _with_bits(getattr(chosen[names[0]], role), width)
            result |= {name: result[name]._replace(**{role: factory}) for name in names}
    return result


def _with_bits(constructor: Any, width: int) -> Any:
    try:
        name = "b" if "b" in getattr(constructor, "arguments", ()) else "bits"
        factory = constructor.with_args(**{name: width})
        observer = config.observer_of(factory())
    except (TypeError, ValueError):
        observer = None
    if observer is None or observer.bits != width:
        raise ValueError(
            f"{constructor!r} cannot have {width} bits: pass a list of QConfigs instead"
        )
    return factory


def _try(
    model: nn.Module,
    trial: dict[str, Any],
    batches: list[Any],
    metric: str | None,
    weights: _Options,
    inputs: _Options,
) -> int:
    """Adds an option to each of `weights` and `inputs`. Returns how many values the inputs have."""
    data, mapping = [batch for _, batch in batches], _mapping(model, trial, ao.QConfigMapping())
    quantized = quantize_model(model, mapping, data, error_feedback=False, progress=False)
    of_ranks = ranks.gather("sensitivities", sensitivity.measure(model, quantized, batches, metric))
    if obstacle := max(found.obstacle for found in of_ranks):
        raise outputs.NoGradientError(f"allocate_bits needs gradients, and {obstacle}")

    def findings(names: tuple[str, ...]) -> list[sensitivity.Finding]:
        return [found.layers[name] for found in of_ranks for name in names if name in found.layers]

    def effect(names: tuple[str, ...], key: str) -> float:
        return sum(own.sensitivities().get(key, 0.0) for own in findings(names))

    for names, options in weights.items():
        layer = quantized.get_submodule(names[0])
        stored: Any = packed_weights(layer) or sites.layer_weights(names[0], layer)
        bits = 8 * sum(weight.nbytes for weight in stored.values())
        options.append((bits, effect(names, "weight_sensitivity")))
    total = 0
    for names, options in inputs.items():
        quantizer = members.children(quantized.get_submodule(names[0])).get(hooks.ACTIVATION)
        if (width := width_of(quantizer)) is None:
            raise ValueError("with bits_per_activation, every QConfig needs an activation observer")
        total += (size := sum(own.activations for own in findings(names)))
        options.append((width * size, effect(names, "input_sensitivity")))
    return total


def spend(
    units: _Options, name: str, budget: float, count: int
) -> Iterable[tuple[tuple[str, ...], int]]:
    """Starts from the cheapest options, and keeps buying what saves the most for its bits."""
    options = list(units.values())
    chosen = [own.index(min(own)) for own in options]
    spare = budget * count - sum(min(own)[0] for own in options)
    if spare < 0:
        least = budget - spare / count
        raise ValueError(f"{name} is {budget}, and the narrowest choice takes {least:.3f}")
    offers: list[tuple[float, int, int, int]] = []

    def offer(unit: int) -> None:
        bits, effect = options[unit][chosen[unit]]
        for index, (more, less) in enumerate(options[unit]):
            if more > bits and less < effect:
                heapq.heappush(offers, ((less - effect) / (more - bits), unit, chosen[unit], index))

    for unit in range(len(options)):
        offer(unit)
    while offers:
        _, unit, old, new = heapq.heappop(offers)
        price = options[unit][new][0] - options[unit][old][0]
        if chosen[unit] == old and price <= spare:
            chosen[unit], spare = new, spare - price
            offer(unit)
    return zip(units, chosen, strict=True)
