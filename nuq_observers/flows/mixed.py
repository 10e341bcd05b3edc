"""Mixed precision: spends a budget of bits where they change the output most."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nuq_observers import _ao, _checks, _ranks
from nuq_observers.flows import config, outputs, selection, weights
from nuq_observers.flows.batches import Numbered
from nuq_observers.flows.conversion import input_energies
from nuq_observers.flows.plan import naming
from nuq_observers.flows.preparation import SELECTED, require_float_model
from nuq_observers.flows.workspace import Workspace
from nuq_observers.nn.inputs import Energy
from nuq_observers.nn.kinds import weight_names
from nuq_observers.observers.modes import statistics_mode

_PROBES = 8  # At least this many backward passes, however few the batches.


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
) -> _ao.QConfigMapping:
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
    _checks.one_of("metric", metric, outputs.METRICS)
    _checks.positive("bits_per_weight", bits_per_weight)
    listed = qconfig if isinstance(qconfig, list) else None
    if not (widths if listed is None else listed):
        raise ValueError("there is nothing to choose from: widths or the list of QConfigs is empty")
    widths = [_checks.bits(width) for width in widths]

    with statistics_mode():
        space = Workspace(model)
        if space.weights.are_offloaded:
            raise ValueError("allocate_bits needs the model's gradients, so it cannot be offloaded")
        prepared = space.prepared(listed[0] if listed else qconfig, skip)
        layers: dict[str, Any] = {n: m for n, m in prepared.named_modules() if SELECTED in vars(m)}
        mapping, units = _ao.QConfigMapping(), _units(layers)
        for name, layer in prepared.named_modules():  # A name would also reach the layers inside.
            if weight_names(layer):
                mapping.set_module_name(name, vars(layer).get("qconfig"))
        choices = [listed or _at_widths(layers[names[0]].qconfig, widths) for names, _ in units]
        parameters = [weight for _, own in units for weight in own.values()]
        if not (batches := list(space.batches(calibration))):
            raise ValueError("the calibration data is all padding: its attention_mask is zero")
        fisher = _fisher(space, prepared, parameters, batches, metric, progress)
        energies, options = input_energies(layers.values()), []
        for (names, own), configs in zip(
            tqdm(units, "Trying widths", disable=not progress), choices, strict=True
        ):
            with naming(names[0]):
                options.append([_try(layers[names[0]], own, c, energies, fisher) for c in configs])

    count = sum(weight.numel() for _, own in units for weight in own.values())
    for (names, _), configs, best in zip(
        units, choices, _spend(options, bits_per_weight, count), strict=True
    ):
        for name in names:
            mapping.set_module_name(name, configs[best])
    return mapping


def _units(layers: dict[str, Any]) -> list[tuple[list[str], dict[str, nn.Parameter]]]:
    """The names of layers that share their weights, and so a choice, with those weights."""
    units: dict[frozenset[int], tuple[list[str], dict[str, nn.Parameter]]] = {}
    for name, layer in layers.items():
        if not config.stays_float(layer.qconfig.weight, "weight"):
            own = selection.layer_weights(name, layer)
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
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters:  # They are the workspace's own, and the caller's may be frozen.
        parameter.requires_grad_()
    for batch in tqdm(batches, "Measuring", unit="batch", disable=not progress):
        with space.differentiating():
            leaves, as_logits = outputs.differentiable(space.run(prepared, batch), metric)
        for _ in range(math.ceil(_PROBES / len(batches))):
            probes = [outputs.probe(leaf.detach(), as_logits, generator) for leaf in leaves]
            gradients = torch.autograd.grad(
                leaves, parameters, probes, retain_graph=True, allow_unused=True
            )
            for total, gradient in zip(totals.values(), gradients, strict=True):
                if gradient is not None:
                    total += gradient.to_dense().float().square().nan_to_num(0, 0, 0)
    for total in totals.values():
        _ranks.add_up(total)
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
        packed = weights.pack_fitted(
            layer, key, weight.detach(), qconfig.weight, energies.get(id(weight))
        )
        bits += 8 * packed.nbytes
        effect += float(
            (fisher[id(weight)] * (packed.dequantize() - weight).float().square()).sum()
        )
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
