"""Plans the conversion of a prepared model, once an adapter has found its sites."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from nuq_observers._support import ao, memory, ranks
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.model import config, equalizing, norms, sites, weights
from nuq_observers.model.plan import LayerPlan, Plan, naming
from nuq_observers.model.sites import Site
from nuq_observers.nn import ActivationQuantizer, activation, fused, hooks
from nuq_observers.nn.equalization import Equalization
from nuq_observers.nn.history import CALIBRATION, QAT, STEPS, UNMEASURED
from nuq_observers.nn.inputs import Energy, split_energy
from nuq_observers.nn.names import join, warn_float
from nuq_observers.nn.offload import Weights
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.observers import uniform
from nuq_observers.observers.base import quantizer_of
from nuq_observers.observers.statistics import NoDataError

_LEFT_OUT = dict.fromkeys(STEPS, "only quantize_model runs it") | {CALIBRATION: UNMEASURED}
_SWAPPED = (
    "No hook calls it: if the layer was swapped for another after prepare, swap it first, and "
    "then prepare the model."
)


class ConvertsElsewhere:
    """Marks the models of `nuq.integer`, which has a `convert` of its own."""


def plan_conversion(
    prepared: nn.Module, constructors: dict[Site, Any], only: Collection[str] | None = None
) -> Plan:
    """`constructors` has the weights to pack. Each builds an observer, unless QAT has one.

    Args:
        only: the layers that get their weights, for a plan that is only to be looked at.
    """
    with statistics_mode():
        off, layers = _switched_off(prepared), sites.weights_by_layer(constructors)
        plan = Plan(activations=plan_activations(prepared, off))
        for path, own in list(layers.items()):
            states = {trained_quantizer(prepared, Site(path, key)) in off for key in own}
            if len(states) > 1:
                raise ValueError(
                    f"cannot convert layer {path!r}: fake quantization is disabled for only some "
                    "of its weights, and a layer is packed whole"
                )
            if states.pop():
                plan.switched_off.append(path)
                del layers[path]
        warn_float(plan.switched_off, "their fake quantization is disabled")
        plan.layers = {path: LayerPlan({}) for path in layers}
        wanted = [path for path in layers if only is None or path in only]
        units = folded_units(prepared, plan, layers, off)
        source = Weights(prepared)
        plan.layers.update(packed_layers(prepared, layers, wanted, source, units))
        plan_biases(prepared, plan, source, lambda path: plan.layers[path].weights)
    for weight in (weight for layer in plan.layers.values() for weight in layer.weights.values()):
        if QAT not in weight.history.steps:
            weight.history = weight.history.explained(_LEFT_OUT)
    return plan


def trained_quantizer(prepared: nn.Module, site: Site) -> Any:
    quantizer = site.quantizer_in(prepared)
    return quantizer if isinstance(quantizer, ao.FakeQuantizeBase) else None


def _switched_off(model: nn.Module) -> set[nn.Module]:
    """The FakeQuantize modules that conversion leaves out.

    With all of them off, they were used to calibrate, and that is no choice among layers.
    """
    modules = [m for m in model.modules() if isinstance(m, ao.FakeQuantizeBase)]
    off: set[nn.Module] = set(filter(config.is_switched_off, modules))
    if len(off) < len(modules):
        return off
    if any(quantizer_of(observer).steps for observer in filter(None, map(config.observer_of, off))):
        warnings.warn(
            "all fake quantization is disabled, so the converted model is not the trained one.",
            stacklevel=2,
        )
    return set()


def plan_activations(
    prepared: nn.Module, off: Collection[nn.Module] = ()
) -> dict[Site, ActivationQuantizer]:
    planned = {}
    for site, quantizer in sites.observed_activations(prepared).items():
        if quantizer not in off:
            with naming(join(site.path, site.child).removesuffix(hooks.ACTIVATION).rstrip(".")):
                try:
                    planned[site] = freeze(quantizer)
                except NoDataError as error:
                    if site.operation != hooks.ACTIVATION:
                        raise
                    raise NoDataError(f"{error} {_SWAPPED}") from None
    return planned


def folded_units(
    prepared: nn.Module, plan: Plan, packed: Collection[str], off: Collection[nn.Module] = ()
) -> dict[str, Equalization]:
    """What each packed layer takes in. The plan's quantizers are made to suit that."""
    for site, module in sites.observed_activations(prepared).items():
        if not equalizing.is_folded(module):
            continue
        if module in off and site.path in packed and module.equalization is not None:
            plan.activations[site] = freeze(module)
            activation.only_equalize(plan.activations[site])
        elif site in plan.activations and site.path not in packed:
            plan.activations[site] = activation.in_float_units(plan.activations[site])
    found = {site.path: own.equalization for site, own in plan.activations.items()}
    return {path: units for path, units in found.items() if units is not None and units.is_folded}


def plan_biases(
    prepared: nn.Module, plan: Plan, source: Weights, read: Callable[[str], Any]
) -> None:
    """`read` gives a layer's packed weights, which the plan may not hold in memory."""
    for site, quantizer in plan.activations.items():
        units = quantizer.equalization
        if units and units.is_folded and units.shift is not None and plan.layers[site.path].weights:
            layer: Any = prepared.get_submodule(site.path)
            weight = source.fetch(layer.weight)
            equalizing.add_bias(layer, weight, read(site.path)["weight"], quantizer)


def freeze(module: Any) -> ActivationQuantizer:
    observer = config.observer_of(module)
    if observer is None:
        return uniform.freeze(module)
    spec = quantizer_of(observer).spec
    if spec.is_weight:
        raise TypeError("it quantizes a weight of a layer whose type is not supported")
    options = {**spec.granularity._asdict(), "scale_dtype": spec.format.scales.dtype}
    signed = spec.signed is not False
    frozen = ActivationQuantizer(
        *module.calculate_levels(), clip=spec.clip, signed=signed, **options
    )
    if spec.format.codebook.is_free:
        activation.free_levels(frozen)
    equalizing.hand_over(module, frozen)
    return frozen


def packed_layers(
    prepared: nn.Module,
    layers: dict[str, dict[str, Any]],
    wanted: Iterable[str],
    source: Weights,
    units: Mapping[str, Equalization],
    scales_columns: bool = False,
) -> Iterator[tuple[str, LayerPlan]]:
    """Those `wanted`, one at a time. `layers` has what builds the observer of each weight."""
    # The other layers count too, as they may share a weight with these.
    energies = input_energies(map(prepared.get_submodule, layers))
    packed: dict[tuple[int, int], PackedWeight] = {}  # Tied layers share theirs.
    trim, gains = memory.Trimmer(), norms.gains(prepared)
    for path in wanted:
        layer = prepared.get_submodule(path)
        plan = LayerPlan({}, fused.has_relu(layer))
        for key, constructor in layers[path].items():
            parameter, trained = getattr(layer, key), trained_quantizer(prepared, Site(path, key))
            with naming(path):
                weight, identity = source.fetch(parameter), (id(parameter), id(trained))
                weight = equalizing.folded_weight(layer, weight, units.get(path))
                if equalizing.is_folded(getattr(layer, hooks.ACTIVATION, None)):
                    equalizing.fit_untrained(layer, weight, trained)
                if fused.is_stock_qat(layer) and hasattr(layer, "bn"):
                    weight, plan.bias = fused.with_batch_norm(layer)
                if identity not in packed and trained is not None:
                    packed[identity] = weights.pack_trained(layer, key, weight, trained)
                elif identity not in packed:
                    fit = constructor, energies.get(id(parameter)), scales_columns, gains.get(path)
                    packed[identity] = weights.pack_fitted(layer, key, weight, *fit)
            plan.weights[key] = packed[identity].to(source.home(parameter))
        del weight
        yield path, plan
        trim()


def input_energies(layers: Iterable[Any]) -> dict[int, Energy]:
    """By the identity of each weight, summed over the layers that share it."""
    energies: dict[int, Energy] = {}
    layers, unmeasured = list(layers), set()
    sums = {
        m: getattr(m, hooks.INPUT_ENERGY).sums if (own := equalizing.energy(m)) is None else own
        for m in layers
        if hasattr(m, hooks.INPUT_ENERGY)
    }
    if sums:
        gathered = ranks.gather("the layers' inputs", list(sums.values()))
        sums = dict(zip(sums, map(sum, zip(*gathered, strict=True)), strict=True))
    for layer in layers:
        if layer in sums:
            for key, energy in split_energy(layer, sums[layer]).items():
                if (other := energies.get(identity := id(getattr(layer, key)))) is not None:
                    energy = energy._replace(sums=other.sums + energy.sums)
                energies[identity] = energy
        else:  # A tied embedding cares for all columns, whatever the head's inputs are.
            unmeasured |= set(map(id, layer.parameters(recurse=False)))
    return {key: energy for key, energy in energies.items() if key not in unmeasured}
