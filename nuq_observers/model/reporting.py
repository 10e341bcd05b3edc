"""What quantization did to each layer of a model."""

import collections
import functools
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers._support.devices import in_float64
from nuq_observers._support.pickling import pickled
from nuq_observers._support.records import Records
from nuq_observers.model.folding import gain_and_shift
from nuq_observers.model.plan import SWITCHED_OFF
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.rules import adapters
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import PackedLayer
from nuq_observers.nn.fused import fused_layer
from nuq_observers.nn.history import History, in_words, tally
from nuq_observers.nn.kinds import experts, kind_of, weight_names
from nuq_observers.nn.layers import GraphWeight, holds_a_matrix
from nuq_observers.nn.offload import Weights
from nuq_observers.nn.packed import WRITTEN, all_packed_weights, packed_weights, require_packed

_NORM = nn.modules.batchnorm._BatchNorm


@pickled
class Report(Records):
    """A plain record for each layer, ready for ``pandas.DataFrame``. It prints as a table.

    Attributes:
        bits_per_weight: over the quantized weights, each counted once, with scales and tables.
        quantized_share: the share of all the model's weights that is quantized.
        nbytes: the size of the whole converted model, with what stays float.
        steps: on how many tensors each step ran, and for each reason was left out.
    """

    bits_per_weight = quantized_share = math.nan
    nbytes = 0
    steps: Sequence[dict[str, Any]] = ()
    _columns = (
        ("layer", "layer", ""),
        ("method", "method", ""),
        ("weights", "weights", ","),
        ("bits_per_weight", "bits", ".2f"),
        ("weight_error", "weight error", ".2%"),
        ("output_error", "output error", ".2%"),
        ("note", "note", ""),
    )

    def _remarks(self) -> list[str]:
        return in_words(self.steps)

    def _total(self) -> str:
        packed = sum(record["method"] != "float" for record in self)
        bits = f"{self.bits_per_weight:.2f} bits a weight"
        return (
            f"{packed} of {len(self)} layers are quantized, at {bits}. They hold "
            f"{self.quantized_share:.1%} of the weights, and the whole model takes "
            f"{self.nbytes:,} bytes."
        )


def report(model: nn.Module, quantized: nn.Module, batches: Iterable[Any] | None = None) -> Report:
    """Compares a converted model with its float original, layer by layer. Neither is changed.

    An error is the norm of the difference over the norm of the original. A BatchNorm that was
    folded into a layer counts as a part of the original layer.

    Args:
        model: the float model.
        quantized: the converted model.
        batches: as for `quantize_model`. With them, each layer also gets an output error, for which
            both of its versions receive the float model's input.

    Returns:
        A list with a dict for each layer, which prints as a table and suits ``pandas.DataFrame``.
        Its attributes `bits_per_weight`, `quantized_share` and `nbytes` describe the whole model,
        and `steps` tells what was done to it.
    """
    require_float_model(model)
    require_packed("quantized", quantized)
    space, quantized = Workspace(model), Workspace(quantized).model
    model, result, pairs = space.model, Report(), {}
    norms, roles = _folded_norms(model, quantized), _roles(quantized)
    with torch.no_grad():
        for name, layer in quantized.named_modules():
            if isinstance(layer, PackedLayer):
                original = _original(model, name, layer)
                result.append(_packed_record(name, original, layer, norms.get(name), space.weights))
                if not isinstance(layer, GraphWeight):  # It is given no input.
                    pairs[name] = original, norms.get(name), layer
            elif weight_names(layer) or holds_a_matrix(layer):
                result.append(_float_record(name, layer, quantized, roles.get(name)))
        errors = {} if batches is None else _output_errors(space, pairs, batches)
    for record in result:
        record["output_error"] = errors.get(record["layer"])
    weights = all_packed_weights(quantized)
    count = sum(weight.matrix.shape.numel() for weight in weights)
    result.steps = tally(weight.history for weight in weights)
    result.bits_per_weight = 8 * sum(weight.nbytes for weight in weights) / max(count, 1)
    result.quantized_share = count / max(count + sum(p.numel() for p in quantized.parameters()), 1)
    result.nbytes = sum(t.nbytes for t in (*quantized.parameters(), *quantized.buffers()))
    return result


def _folded_norms(model: nn.Module, quantized: nn.Module) -> dict[str, Any]:
    """By layer, each BatchNorm of the float model that the converted one lacks.

    It belongs to the layer of its width before it, or to the one whose name has the same number.
    """
    converted, norms, before = dict(quantized.named_modules()), {}, {}
    for name, module in model.named_modules():
        if isinstance(layer := converted.get(name), PackedLayer):
            before[name] = next(iter(packed_weights(layer).values())).view.matrix_shape[0]
        elif isinstance(module, _NORM) and not isinstance(layer, _NORM):
            fitting = [n for n, width in reversed(before.items()) if width == module.num_features]
            alike = [n for n in fitting if _numbered(n) == _numbered(name)]
            if fitting:
                norms[owner := (alike or fitting)[0]] = module
                del before[owner]
    return norms


def _numbered(name: str) -> tuple[str, list[str]]:
    parent, _, own = name.rpartition(".")
    return parent, re.findall(r"\d+", own)


def _roles(model: nn.Module) -> dict[str, str]:
    routers = dict.fromkeys(experts.routers(model), "a router, which chooses the experts")
    return routers | dict.fromkeys(adapters(model), "an adapter, which PEFT trains and saves")


def _original(model: nn.Module, name: str, layer: nn.Module) -> Any:
    """None for a weight that a traced graph computed."""
    try:
        if not isinstance(layer, GraphWeight):
            found = fused_layer(found := model.get_submodule(name)) or found
        elif layer.origin is None:
            return None
        else:
            found = GraphWeight(operator.attrgetter(layer.origin)(model), layer.transposed_groups)
        shapes = {key: weight.view.shape for key, weight in packed_weights(layer).items()}
        if all(getattr(found, key).shape == shape for key, shape in shapes.items()):
            return found
    except AttributeError:
        pass
    raise ValueError(
        f"model has no float layer {name!r} of that shape: pass the model that was quantized"
    )


def _packed_record(
    name: str, original: Any, layer: Any, norm: Any, source: Weights
) -> dict[str, Any]:
    packed, error = packed_weights(layer), _Error()
    for key, weight in packed.items() if original is not None else ():
        expected = weight.view.to_matrix(source.fetch(getattr(original, key)))
        if norm is not None:
            expected = in_float64(expected) * gain_and_shift(norm, None)[0][:, None]
        error.add(weight.view.to_matrix(weight.dequantize()), expected)
    count = sum(math.prod(weight.view.shape) for weight in packed.values())
    bits = 8 * sum(weight.nbytes for weight in packed.values()) / max(count, 1)
    first = next(iter(packed.values())).history
    note = first.note if norm is None else "a BatchNorm is folded into it"
    if isinstance(layer, GraphWeight):
        note = f"the graph passes {layer.origin or 'a computed weight'} to a function"
    relative = None if original is None else error.relative()
    return _record(name, first._replace(note=note), count, bits, relative)


def _float_record(
    name: str, layer: nn.Module, model: nn.Module, role: str | None
) -> dict[str, Any]:
    own = [getattr(layer, key) for key in weight_names(layer)]
    own = own or list(layer.parameters(recurse=False))
    tied = (
        other_name
        for other_name, other in model.named_modules()
        if other is not layer
        and not set(map(id, own)).isdisjoint(map(id, other.parameters(recurse=False)))
    )
    if role is not None:
        note = role
    elif WRITTEN in vars(layer):
        note = "its packed weight was written to"
    elif not weight_names(layer):
        note = f"{type(layer).__name__} is not supported"
    elif SWITCHED_OFF in vars(layer):
        note = "its fake quantization was disabled"
    elif kind_of(layer).must_be_named:
        note = "an Embedding must be named in a QConfigMapping"
    elif (other := next(tied, None)) is not None:
        note = f"its weight is tied to {other}, which stays float"
    else:
        note = "skipped, or given no weight observer"
    count = sum(weight.numel() for weight in own)
    return _record(name, History("float", note=note), count, 8.0 * own[0].element_size(), None)


def _record(
    name: str, history: History, count: int, bits: float, error: float | None
) -> dict[str, Any]:
    keys = (key for key, *_ in Report._columns)
    values = name, history.method, count, bits, error, None, history.note
    steps = {"steps": list(history.steps), "left_out": dict(history.left_out)}
    return dict(zip(keys, values, strict=True)) | steps


def _output_errors(
    space: Workspace, pairs: dict[str, tuple[nn.Module, Any, Any]], batches: Iterable[Any]
) -> dict[str, float]:
    errors: dict[str, _Error] = collections.defaultdict(_Error)

    def compare(name: str, _: Any, args: Any, kwargs: Any, output: Any) -> None:
        _, norm, layer = pairs[name]
        expected, actual = (pytree.tree_leaves(out)[0] for out in (output, layer(*args, **kwargs)))
        expected = expected if norm is None else norm(expected)
        errors[name].add(actual, expected.relu() if layer.fused_relu else expected)

    numbered = list(space.batches(batches))  # Removing the padding may take a pass of its own.
    for name, (original, _, _) in pairs.items():
        original.register_forward_hook(functools.partial(compare, name), with_kwargs=True)
    for batch in numbered:
        space.run(space.model, batch)
    return {name: error.relative() for name, error in errors.items()}


class _Error:
    difference = size = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        expected = in_float64(expected)
        self.difference += float((actual.to(expected.device) - expected).square().sum())
        self.size += float(expected.square().sum())

    def relative(self) -> float:
        if not self.size:
            return math.inf if self.difference else 0.0
        return math.sqrt(self.difference / self.size)
