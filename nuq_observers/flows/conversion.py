"""Turns a prepared model, whoever prepared it, into one with packed weights."""

import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nuq_observers import _ao, _checks, _ranks
from nuq_observers.flows import config, graphs, memory, selection, uniform, weights
from nuq_observers.flows.plan import LayerPlan, Plan, Sink, fused_layer, naming
from nuq_observers.flows.preparation import SELECTED, SELECTED_NAMES
from nuq_observers.nn import ActivationQuantizer, PackedLayer, hooks
from nuq_observers.nn.inputs import Energy, split_energy
from nuq_observers.nn.kinds import kind_of, weight_names
from nuq_observers.nn.layers import holds_a_matrix
from nuq_observers.nn.names import join, warn_float
from nuq_observers.nn.offload import Weights
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import Model, unwrapped
from nuq_observers.nn.rounding import WEIGHT_SUFFIX
from nuq_observers.observers.base import quantizer_of
from nuq_observers.observers.modes import statistics_mode
from nuq_observers.qat import FakeQuantize


class ConvertsElsewhere:
    """Marks the models of `nuq.integer`, which has a `convert` of its own."""


def convert(prepared: Model, *, inplace: bool = False) -> Model:
    """Packs the weights of a prepared model, and freezes the levels of its activations.

    After QAT, the packed weights equal the fake-quantized weights of `eval()` bit for bit. A layer
    under `disable_fake_quant` stays float, unless all layers are so. On an error the model is
    unchanged, even with `inplace`.

    Args:
        prepared: the result of `prepare` or `prepare_qat`, ours or torch.ao's, eager or FX. A model
            inside DDP, FSDP2 or torch.compile comes back as a plain, unsharded one.
        inplace: changes `prepared` itself, and not a copy.
    """
    model = unwrapped(prepared)
    if isinstance(model, ConvertsElsewhere):
        raise ValueError("the model comes from nuq.integer: call nuq.integer.convert")
    if inplace and any(hasattr(p, "full_tensor") for p in prepared.parameters()):
        raise ValueError("a sharded model cannot be converted in place")
    if not graphs.is_prepared_graph(model):
        return plan_conversion(model).applied(model, inplace)
    if any(hasattr(child, "convert") for child in model.children()):
        raise ValueError("the model comes from prepare_pt2e: call torchao's convert_pt2e")
    graph = graphs.with_plain_layers(model)
    graph = _require_work(plan_layers(graph)).applied(graph, inplace)
    if inplace:
        vars(model).clear()
        vars(model).update(vars(graph))
        model.graph = graph.graph
    return model if inplace else graph


def plan_conversion(
    prepared: nn.Module,
    progress: bool = False,
    sink: Sink | None = None,
    source: Weights | None = None,
    scales_columns: bool = False,
) -> Plan:
    """`sink` takes each packed layer, and may hold some already. `source` gives the weights."""
    _checks.module("model", prepared)
    if not any(map(config.is_quantizer, prepared.modules())):
        raise ValueError("the model has no observers: call nuq.prepare or nuq.prepare_qat first")
    return _require_work(plan_layers(prepared, progress, sink, source, scales_columns))


def _require_work(plan: Plan) -> Plan:
    if not plan.layers and not plan.activations:
        raise ValueError("the model has nothing to quantize: check its qconfig")
    return plan


def plan_layers(
    prepared: nn.Module,
    progress: bool = False,
    sink: Sink | None = None,
    source: Weights | None = None,
    scales_columns: bool = False,
) -> Plan:
    sink, source = sink or Sink(), source or Weights(prepared)
    for name, module in prepared.named_modules():
        if type(module).__module__ == "torch.ao.nn.quantizable.modules.activation":
            raise TypeError(
                f"torch.ao's prepare replaced {name!r} with its own attention, which only its "
                "int8 conversion can finish: use nuq.prepare"
            )
    with statistics_mode():
        off = _switched_off(prepared)
        plan, names = Plan(activations=plan_activations(prepared, off)), _layers_to_pack(prepared)
        plan.switched_off = [name for name in names if _is_off(name, prepared, off)]
        warn_float(plan.switched_off, "their fake quantization is disabled")
        names = [name for name in names if name not in plan.switched_off]
        energies = input_energies(map(prepared.get_submodule, names))
        packed: dict[tuple[int, int], PackedWeight] = {}
        trim = memory.Trimmer()
        for name in tqdm(names, "Quantizing", unit="layer", disable=not progress):
            if name in sink.layers:
                planned = LayerPlan(sink.layers[name])
            else:
                with naming(name):
                    layer = prepared.get_submodule(name)
                    planned = _plan_layer(name, layer, packed, energies, source, scales_columns)
                sink.put(name, planned.weights)
                trim()
            outer = name.rpartition(".")[0]
            if _is_layer_then_relu(prepared.get_submodule(outer)):
                name, planned.fused_relu = outer, True
            plan.layers[name] = planned
    return plan


# Switches


def _switched_off(model: nn.Module) -> set[nn.Module]:
    """The FakeQuantize modules that conversion leaves out.

    With all of them off, they were used to calibrate, and that is no choice among layers.
    """
    modules = [m for m in model.modules() if isinstance(m, _ao.FakeQuantizeBase)]
    off: set[nn.Module] = set(filter(config.is_switched_off, modules))
    if len(off) < len(modules):
        return off
    if any(quantizer_of(observer).steps for observer in filter(None, map(config.observer_of, off))):
        warnings.warn(
            "all fake quantization is disabled, so the converted model is not the trained one.",
            stacklevel=2,
        )
    return set()


def _is_off(name: str, model: nn.Module, off: set[nn.Module]) -> bool:
    layer = model.get_submodule(name)
    states = {_trained_quantizer(layer, key) in off for key in weight_names(layer)}
    if len(states) > 1:
        raise ValueError(
            f"cannot convert layer {name!r}: fake quantization is disabled for only some of its "
            "weights, and a layer is packed whole"
        )
    return states.pop()


# Activations


def plan_activations(
    prepared: nn.Module, off: Collection[nn.Module] = ()
) -> dict[str, tuple[ActivationQuantizer, str | None]]:
    planned = {}
    for name, owner, quantizer in _activation_quantizers(prepared):
        if quantizer in off:
            continue
        hooked = name.rpartition(".")[2] == hooks.ACTIVATION
        with naming(name.removesuffix(hooks.ACTIVATION).rstrip(".")):
            planned[name] = freeze(quantizer), hooks.activation_side(owner) if hooked else None
    return planned


def _activation_quantizers(model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    for owner_name, owner in model.named_modules():
        if config.is_quantizer(owner):
            continue
        of_weights = [key + WEIGHT_SUFFIX for key in weight_names(owner)]
        for key, child in owner._modules.items():
            placeholder = isinstance(child, _ao.PlaceholderObserver)
            if (
                child is not None
                and config.is_quantizer(child)
                and not placeholder
                and key not in of_weights
            ):
                yield join(owner_name, key), owner, child


def freeze(module: Any) -> ActivationQuantizer:
    observer = config.observer_of(module)
    if observer is None:
        return uniform.freeze(module)
    spec = quantizer_of(observer).spec
    if spec.is_weight:
        raise TypeError("it quantizes a weight of a layer whose type is not supported")
    return ActivationQuantizer(
        *module.calculate_levels(),
        axis=spec.axis,
        group_size=spec.group_size,
        scale_dtype=spec.scale_dtype,
        clip=spec.clip,
        signed=spec.signed is not False,
    )


# Weights


def _trained_quantizer(layer: nn.Module, key: str) -> Any:
    quantizer = layer._modules.get(key + WEIGHT_SUFFIX)
    return quantizer if isinstance(quantizer, _ao.FakeQuantizeBase) else None


def _asks_for_packing(layer: nn.Module, layer_config: Any, inherited: Any) -> bool:
    if layer_config is None or config.stays_float(layer_config.weight, "weight"):
        return False
    # torch.ao hands a qconfig to every module. An Embedding must have been given its own.
    named = inherited is not None and inherited.weight != layer_config.weight
    return hasattr(layer, SELECTED) or named or not kind_of(layer).must_be_named


def _layers_to_pack(model: nn.Module) -> list[str]:
    trained: list[str] = []
    unsupported: list[str] = []
    others: dict[str, Any] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLayer) or config.is_quantizer(layer):
            continue
        keys, layer_config = weight_names(layer), getattr(layer, "qconfig", None)
        inherited = getattr(model.get_submodule(name.rpartition(".")[0]), "qconfig", None)
        if any(_trained_quantizer(layer, key) for key in keys):
            trained.append(name)
        elif keys and _asks_for_packing(layer, layer_config, inherited):
            others[name] = layer_config
        elif not keys and holds_a_matrix(layer) and _asks_for_packing(layer, layer_config, None):
            unsupported.append(name)
    selection.warn_unsupported(model, unsupported, "")
    replaced = [name for name in _replaced_layers(model) if trained or name not in others]
    warn_float(replaced, "they were put in after prepare. Change the model first, then prepare it")
    reason = "torch.ao's prepare_qat left them out of training. nuq.prepare_qat covers them"
    if trained:
        warn_float([name for name in others if name not in replaced], reason)
        return trained
    stock = [name for name in others if not hasattr(model.get_submodule(name), SELECTED)]
    if model.training and any(isinstance(others[name].weight(), FakeQuantize) for name in stock):
        warnings.warn(
            "no weight was fake-quantized in training, so all are fitted now.", stacklevel=2
        )
    adapters = selection.adapters(model)
    others = {name: own for name, own in others.items() if name not in adapters}
    return list(selection.without_float_ties(model, others))


def _replaced_layers(model: nn.Module) -> list[str]:
    modules = dict(model.named_modules())
    if SELECTED_NAMES in vars(model):
        return [
            name
            for name in vars(model)[SELECTED_NAMES]
            if name in modules and not any(SELECTED in vars(m) for m in modules[name].modules())
        ]
    return [  # torch.ao's prepare hands a qconfig, or None, to every module that it meets.
        name
        for name, layer in modules.items()
        if weight_names(layer)
        and not isinstance(layer, PackedLayer)
        and "qconfig" not in vars(layer)
        and vars(modules[name.rpartition(".")[0]]).get("qconfig") is not None
    ]


def _plan_layer(
    name: str,
    layer: nn.Module,
    packed: dict[tuple[int, int], PackedWeight],
    energies: dict[int, Energy],
    source: Weights,
    scales_columns: bool,
) -> LayerPlan:
    is_stock_qat = type(layer).__module__.startswith("torch.ao.")
    plan = LayerPlan({}, fused_relu=is_stock_qat and "ReLU" in type(layer).__name__)
    for key, parameter in selection.layer_weights(name, layer).items():
        weight, trained = source.fetch(parameter), _trained_quantizer(layer, key)
        if is_stock_qat and hasattr(layer, "bn"):
            weight, plan.bias = _fold_batch_norm(layer)
        identity = id(parameter), id(trained)
        if identity not in packed and trained is not None:
            packed[identity] = weights.pack_trained(layer, key, weight, trained)
        elif identity not in packed:
            constructor, energy = vars(layer)["qconfig"].weight, energies.get(id(parameter))
            packed[identity] = weights.pack_fitted(
                layer, key, weight, constructor, energy, scales_columns
            )
        plan.weights[key] = packed[identity].to(source.home(parameter))
    return plan


def input_energies(layers: Iterable[Any]) -> dict[int, Energy]:
    """By the identity of each weight, summed over the layers that share it."""
    energies: dict[int, Energy] = {}
    layers, unmeasured = list(layers), set()
    sums = {
        m: getattr(m, hooks.INPUT_ENERGY).sums for m in layers if hooks.INPUT_ENERGY in m._modules
    }
    if sums:
        gathered = _ranks.gather("the layers' inputs", list(sums.values()))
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


def _fold_batch_norm(layer: Any) -> tuple[Tensor, Tensor]:
    """The weight exactly as torch.ao's fused modules show it to FakeQuantize, and its bias."""
    norm = layer.bn
    factor = norm.weight / torch.sqrt(norm.running_var + norm.eps)
    shift = -norm.running_mean if layer.bias is None else layer.bias - norm.running_mean
    weight = layer.weight * factor.reshape(-1, *[1] * (layer.weight.dim() - 1))
    return weight, (shift * factor + norm.bias).requires_grad_(norm.bias.requires_grad)


def _is_layer_then_relu(module: nn.Module) -> bool:
    """Whether torch.ao fused these two, and observed only their joint output."""
    if fused_layer(module) is None or getattr(module, "qconfig", None) is None:
        return False
    rest = [child for child in module.children() if not config.is_quantizer(child)][1:]
    return type(module).forward is nn.Sequential.forward and [type(m) for m in rest] == [nn.ReLU]
