"""Mixed precision: spends a budget of bits where they change the output most."""

import heapq
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nuq_observers._support import ao, checks, ranks
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.calibrate import curvature, outputs
from nuq_observers.model import config, sites, weights
from nuq_observers.model.batches import Numbered
from nuq_observers.model.conversion import input_energies
from nuq_observers.model.plan import naming
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.rules import Rules
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn.inputs import Energy
from nuq_observers.nn.kinds import weight_names

# The names of layers that share their weights, and so a choice, with those weights.
_Unit = tuple[list[str], dict[str, nn.Parameter]]


def allocate_bits(
    model: nn.Module,
    qconfig: Any,
    calibration: Iterable[Any],
    *,
    bits_per_weight: float,
    widths: Sequence[int] = (2, 3, 4, 5, 6),
    skip: Iterable[str] = (),
    metric: str | None = None,
    progress: bool = True,
) -> ao.QConfigMapping:
    """Mixed precision: chooses each layer's width so as to serve the model's output best.

    Each weight is rounded at every width. Backward passes of random probes then measure how far
    those errors move the output, and the bits go where they save the most.

    Args:
        model: a float model. It is not changed.
        qconfig: a QConfig or QConfigMapping, whose weight observers are tried at `widths`, or a
            list of QConfigs to choose among.
        calibration: batches, as for `quantize_model`. A few are enough.
        bits_per_weight: the budget: the average over the layers, including scales and tables.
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
    listed = qconfig if isinstance(qconfig, list) else None
    if not (widths if listed is None else listed):
        raise ValueError("there is nothing to choose from: widths or the list of QConfigs is empty")
    widths = [checks.bits(width) for width in widths]

    with statistics_mode():
        ranks.require_replicas(model.parameters())
        space = Workspace(model)
        if space.weights.are_offloaded:
            raise ValueError("allocate_bits needs the model's gradients, so it cannot be offloaded")
        prepared, chosen = space.prepared(rules := Rules.of(listed[0] if listed else qconfig, skip))
        mapping, units = rules.as_mapping(model), _units(prepared, chosen)
        for name, layer in prepared.named_modules():  # A name would also reach the layers inside.
            if weight_names(layer):
                mapping.set_module_name(name, chosen.get(name))
        choices = [listed or _at_widths(chosen[names[0]], widths) for names, _ in units]
        parameters = [weight for _, own in units for weight in own.values()]
        if not (batches := list(space.batches(calibration))):
            raise ValueError("the calibration data is all padding: its attention_mask is zero")
        fisher = _fisher(space, prepared, parameters, batches, metric, progress)
        energies, options = input_energies(map(prepared.get_submodule, chosen)), []
        bar = tqdm(units, "Trying widths", disable=not progress)
        for (names, own), configs in zip(bar, choices, strict=True):
            layer = prepared.get_submodule(names[0])
            with naming(names[0]):
                options.append([_try(layer, own, each, energies, fisher) for each in configs])

    bought = _spend(options, bits_per_weight, sum(weight.numel() for weight in parameters))
    for (names, _), configs, best in zip(units, choices, bought, strict=True):
        for name in names:
            mapping.set_module_name(name, configs[best])
    return mapping


def _units(model: nn.Module, chosen: dict[str, Any]) -> list[_Unit]:
    units: dict[frozenset[int], _Unit] = {}
    for name in sites.weights_by_layer(sites.of_layers(model, chosen)):
        own = sites.layer_weights(name, model.get_submodule(name))
        units.setdefault(frozenset(map(id, own.values())), ([], own))[0].append(name)
    if not units:
        raise ValueError("the qconfig quantizes no weight, so there are no bits to allocate")
    return list(units.values())


def _at_widths(qconfig: Any, widths: Sequence[int]) -> list[Any]:
    configs = []
    for width in widths:
        try:
            name = "b" if "b" in getattr(qconfig.weight, "arguments", ()) else "bits"
            factory = qconfig.weight.with_args(**{name: width})
            observer = config.observer_of(factory())
        except ValueError:
            observer = None
        if observer is None or observer.bits != width:
            raise ValueError(
                f"{qconfig.weight!r} cannot have {width} bits: pass a list of QConfigs instead"
            )
        configs.append(qconfig._replace(weight=factory))
    return configs


def _fisher(
    space: Workspace,
    prepared: nn.Module,
    parameters: list[nn.Parameter],
    batches: list[Numbered],
    metric: str | None,
    progress: bool,
) -> dict[int, Tensor]:
    """For each weight, how much the square of a small error in each value moves the output."""
    totals = {id(p): torch.zeros_like(p, dtype=torch.float32) for p in parameters}
    for parameter in parameters:  # They are the workspace's own, and the caller's may be frozen.
        parameter.requires_grad_()
    bar = tqdm(batches, "Measuring", unit="batch", disable=not progress)
    for gradients in curvature.probe_gradients(space, prepared, bar, parameters, metric, 0):
        for total, gradient in zip(totals.values(), gradients, strict=True):
            if gradient is not None:
                total += gradient.to_dense().float().square().nan_to_num(0, 0, 0)
    for total in totals.values():
        ranks.add_up(total)
    return totals


def _try(
    layer: nn.Module,
    own: dict[str, nn.Parameter],
    qconfig: Any,
    energies: dict[int, Energy],
    fisher: dict[int, Tensor],
) -> tuple[int, float]:
    """The most bits that a layer takes under `qconfig`, and the effect of its errors."""
    bits, effect = 0, 0.0
    for key, weight in own.items():
        energy = energies.get(id(weight))
        packed = weights.pack_fitted(layer, key, weight.detach(), qconfig.weight, energy)
        error = (packed.dequantize() - weight).float()
        bits += 8 * packed.nbytes
        effect += float((fisher[id(weight)] * error.square()).sum())
    return bits, effect


def _spend(options: list[list[tuple[int, float]]], bits_per_weight: float, count: int) -> list[int]:
    """Starts from the cheapest options, and keeps buying what saves the most for its bits."""
    chosen = [own.index(min(own)) for own in options]
    spare = bits_per_weight * count - sum(min(own)[0] for own in options)
    if spare < 0:
        least = bits_per_weight - spare / count
        raise ValueError(
            f"bits_per_weight is {bits_per_weight}, and the narrowest choice takes {least:.3f}"
        )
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
    return chosen
