"""What quantization did to each layer of a model."""

import collections
import html
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers.flows.batches import each_batch, run_batch
from nuq_observers.flows.calibration import working_copy
from nuq_observers.flows.plan import SWITCHED_OFF, fused_layer
from nuq_observers.flows.preparation import require_float_model
from nuq_observers.nn import PackedLayer
from nuq_observers.nn.hooks import keep_tensors_dense
from nuq_observers.nn.kinds import kind_of, weight_names
from nuq_observers.nn.layers import holds_a_matrix
from nuq_observers.nn.packed import packed_weights

# key: (heading, format). Numbers are aligned to the right.
_COLUMNS = {
    "layer": ("layer", ""),
    "method": ("method", ""),
    "weights": ("weights", ","),
    "bits_per_weight": ("bits", ".2f"),
    "weight_error": ("weight error", ".2%"),
    "output_error": ("output error", ".2%"),
    "note": ("note", ""),
}


class Report(list[dict[str, Any]]):
    """A plain record for each layer, ready for ``pandas.DataFrame``. It prints as a table.

    Attributes:
        bits_per_weight: over the quantized weights, each counted once, with scales and tables.
    """

    bits_per_weight = math.nan

    def __repr__(self) -> str:
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.rjust if style else str.ljust for _, style in _COLUMNS.values()]
        lines = (
            "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True))
            for row in rows
        )
        return "\n".join([*map(str.rstrip, lines), self._total()])

    def _repr_html_(self) -> str:
        head, *rows = ([html.escape(cell) for cell in row] for row in self._cells())
        body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
        # The classes keep a notebook from reading a name with dollar signs as mathematics.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><caption>{self._total()}</caption>'
            f"<tr><th>{'</th><th>'.join(head)}</th></tr>{body}</table>"
        )

    def _cells(self) -> list[list[str]]:
        def cell(value: Any, style: str) -> str:
            text = "" if value is None else format(value, style)
            return text if text.isprintable() else repr(text)

        rows = (
            [cell(record[key], style) for key, (_, style) in _COLUMNS.items()] for record in self
        )
        return [[heading for heading, _ in _COLUMNS.values()], *rows]

    def _total(self) -> str:
        packed = sum(record["method"] != "float" for record in self)
        bits = f"{self.bits_per_weight:.2f} bits a weight"
        return f"{packed} of {len(self)} layers are quantized, at {bits}."


def report(model: nn.Module, quantized: nn.Module, batches: Iterable[Any] | None = None) -> Report:
    """Compares a converted model with its float original, layer by layer. Neither is changed.

    Errors are the norm of the difference over the norm of the original. The output error needs
    `batches`, and is each layer's own: both versions of it get the float model's input.
    """
    require_float_model(model)
    if not isinstance(quantized, nn.Module) or not any(
        isinstance(m, PackedLayer) for m in quantized.modules()
    ):
        raise ValueError(
            "quantized has no packed layer: pass the result of convert or quantize_model"
        )
    model, quantized = working_copy(model), working_copy(quantized)
    result, pairs, fewer_norms = Report(), {}, _count_norms(quantized) < _count_norms(model)
    with torch.no_grad():
        for name, layer in quantized.named_modules():
            if isinstance(layer, PackedLayer):
                original = _original(model, name, layer)
                result.append(record := _packed_record(name, original, layer, fewer_norms))
                if record["weight_error"] is not None:
                    pairs[name] = model.get_submodule(name), layer
            elif weight_names(layer) or holds_a_matrix(layer):
                result.append(_float_record(name, layer, quantized))
        errors = {} if batches is None else _output_errors(model, pairs, batches)
    for record in result:
        record["output_error"] = errors.get(record["layer"])
    matrices = [
        w.matrix for w in {w for m in quantized.modules() for w in packed_weights(m).values()}
    ]
    result.bits_per_weight = (
        8 * sum(m.nbytes for m in matrices) / max(sum(m.shape.numel() for m in matrices), 1)
    )
    return result


def _count_norms(model: nn.Module) -> int:
    return sum(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules())


def _original(model: nn.Module, name: str, layer: nn.Module) -> nn.Module:
    try:
        found = model.get_submodule(name)
        found = fused_layer(found) or found
        if all(
            getattr(found, key).shape == w.view.shape for key, w in packed_weights(layer).items()
        ):
            return found
    except AttributeError:
        pass
    raise ValueError(
        f"model has no float layer {name!r} of that shape: pass the model that was quantized"
    )


def _packed_record(name: str, original: Any, layer: Any, fewer_norms: bool) -> dict[str, Any]:
    packed, error = packed_weights(layer), _Error()
    method = next(iter(packed.values())).method
    for key, weight in packed.items():
        error.add(weight.dequantize(), getattr(original, key))
    count = sum(math.prod(weight.view.shape) for weight in packed.values())
    bits = 8 * sum(weight.matrix.nbytes for weight in packed.values()) / max(count, 1)
    old, new = (getattr(module, "bias", None) for module in (original, layer))
    if (
        fewer_norms
        and isinstance(new, Tensor)
        and (old is None or not torch.equal(old.to(new), new))
    ):
        return _record(name, method, count, bits, None, "a BatchNorm is folded into it")
    return _record(name, method, count, bits, error.relative(), "")


def _float_record(name: str, layer: nn.Module, model: nn.Module) -> dict[str, Any]:
    own = [getattr(layer, key) for key in weight_names(layer)] or list(
        layer.parameters(recurse=False)
    )
    tied = (
        other_name
        for other_name, other in model.named_modules()
        if other is not layer
        and not set(map(id, own)).isdisjoint(map(id, other.parameters(recurse=False)))
    )
    if not weight_names(layer):
        note = f"{type(layer).__name__} is not supported"
    elif SWITCHED_OFF in vars(layer):
        note = "its fake quantization was disabled"
    elif kind_of(layer).must_be_named:
        note = "an Embedding must be named in a QConfigMapping"
    elif (other := next(tied, None)) is not None:
        note = f"its weight is tied to {other}, which stays float"
    else:
        note = "skipped, or given no weight observer"
    return _record(
        name, "float", sum(w.numel() for w in own), 8.0 * own[0].element_size(), None, note
    )


def _record(
    name: str, method: str, count: int, bits: float, error: float | None, note: str
) -> dict[str, Any]:
    return dict(zip(_COLUMNS, (name, method, count, bits, error, None, note), strict=True))


def _output_errors(
    model: nn.Module, pairs: dict[str, tuple[nn.Module, Any]], batches: Iterable[Any]
) -> dict[str, float]:
    errors: dict[str, _Error] = collections.defaultdict(_Error)
    for name, (original, layer) in pairs.items():

        def compare(
            _: Any, args: Any, kwargs: Any, output: Any, name: str = name, layer: Any = layer
        ) -> None:
            expected, actual = (
                pytree.tree_leaves(out)[0] for out in (output, layer(*args, **kwargs))
            )
            errors[name].add(actual, expected.relu() if layer.fused_relu else expected)

        original.register_forward_hook(compare, with_kwargs=True)
    keep_tensors_dense(model)
    for batch in each_batch(batches):
        run_batch(model, *batch)
    return {name: error.relative() for name, error in errors.items()}


class _Error:
    difference = size = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        expected = expected.double()
        self.difference += float((actual.to(expected) - expected).square().sum())
        self.size += float(expected.square().sum())

    def relative(self) -> float:
        if not self.size:
            return math.inf if self.difference else 0.0
        return math.sqrt(self.difference / self.size)
