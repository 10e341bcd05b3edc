"""What quantization did to each layer of a model."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from nuq_observers._support import checks
from nuq_observers._support.pickling import pickled
from nuq_observers._support.records import Records
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.calibrate import outputs, sensitivity
from nuq_observers.model.pairs import Pair, lone_quantizers, pairs_of, width_of
from nuq_observers.model.plan import SWITCHED_OFF
from nuq_observers.model.preparation import require_float_model
from nuq_observers.model.rules import adapters
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import PackedLayer
from nuq_observers.nn.history import History, in_words, tally
from nuq_observers.nn.kinds import experts, kind_of, weight_names
from nuq_observers.nn.layers import GraphWeight, holds_a_matrix
from nuq_observers.nn.names import list_names
from nuq_observers.nn.offload import Weights
from nuq_observers.nn.packed import WRITTEN, all_packed_weights, packed_weights, require_packed
from nuq_observers.nn.replicas import beside

_COLUMNS = (
    ("layer", "layer", ""),
    ("method", "method", ""),
    ("weights", "weights", ","),
    ("bits_per_weight", "bits", ".2f"),
    ("bits_per_activation", "input bits", "d"),
    ("weight_error", "weight error", ".2%"),
    ("output_error", "output error", ".2%"),
    ("sensitivity", "sensitivity", ".2e"),
    ("weight_sensitivity", "of weight", ".1e"),
    ("input_sensitivity", "of input", ".1e"),
    ("note", "note", ""),
)
UNITS = {"kl": "KL divergence", "mse": "relative squared error"}
_FEW, _MOST_OF_THE_ERROR = 8, 0.8
_MINOR = 0.25  # A part that is below this share of the other is not worth widening.


@pickled
class Report(Records):
    """A plain record for each layer, in the model's order, and ready for ``pandas.DataFrame``.

    It prints as a table, with the most sensitive layer first.

    Attributes:
        bits_per_weight: over the quantized weights, each counted once, with scales and tables.
        bits_per_activation: over the values of the quantized activations. It needs batches.
        quantized_share: the share of all the model's weights that is quantized.
        nbytes: the size of the whole converted model, with what stays float.
        steps: on how many tensors each step ran, and for each reason was left out.
        metric: "kl" or "mse", which the sensitivities are in.
        unmeasured: why sensitivities are missing, if any are.
    """

    bits_per_weight = bits_per_activation = quantized_share = math.nan
    nbytes = 0
    steps: Sequence[dict[str, Any]] = ()
    metric: str | None = None
    unmeasured = ""

    @property
    def worth_widening(self) -> list[str]:
        """The fewest layers that have 80% of all the sensitivity, but at most 8. Worst first."""
        return [record["layer"] for record in self._worst()[0]]

    @property
    def _columns(self) -> Any:  # type: ignore[override]
        rows = self._rows()
        used = {key for row in rows for key, value in row.items() if value not in (None, "")}
        if "bits_per_activation" not in used:
            used -= {"weight_sensitivity", "input_sensitivity"}
        return [column for column in _COLUMNS if column[0] in {"layer", *used}]

    def _rows(self) -> list[dict[str, Any]]:
        blank = dict.fromkeys(("weights", "bits_per_weight"))
        rows = (record if record["weights"] else record | blank for record in self)
        return sorted(rows, key=lambda record: -(record.get("sensitivity") or 0))

    def _worst(self) -> tuple[list[dict[str, Any]], float]:
        """With their share of the sum."""
        ranked = [record for record in self._rows() if record.get("sensitivity")]
        sums = list(itertools.accumulate(record["sensitivity"] for record in ranked))
        if not sums:
            return [], 0.0
        count = min(1 + sum(part < _MOST_OF_THE_ERROR * sums[-1] for part in sums), _FEW)
        return ranked[:count], sums[count - 1] / sums[-1] if sums[-1] < math.inf else 1.0

    def _remarks(self) -> list[str]:
        return in_words(self.steps) + [self.unmeasured] * bool(self.unmeasured)

    def _total(self) -> str:
        layers = [record for record in self if record["method"] != "activation"]
        packed = sum(record["method"] != "float" for record in layers)
        bits = f"{self.bits_per_weight:.2f} bits a weight"
        return (
            f"{packed} of {len(layers)} layers are quantized, at {bits}. They hold "
            f"{self.quantized_share:.1%} of the weights, and the whole model takes "
            f"{self.nbytes:,} bytes."
        )

    def _advice(self) -> list[str]:
        worst, share = self._worst()
        if not worst:
            return []
        parts: dict[str, list[str]] = {}
        for record in worst:
            parts.setdefault(_at_fault(record), []).append(record["layer"])
        return [
            f"Sensitivity estimates the {UNITS[self.metric or 'mse']} of the model's output, with "
            "that layer alone quantized. Later layers can make up for a part of it.",
            f"To address {share:.0%} of the sum, give more bits to these (`worth_widening`):",
            *(f"  the {part} of {', '.join(map(repr, names))}" for part, names in parts.items()),
        ]


def _at_fault(record: dict[str, Any]) -> str:
    weight, inputs = (record[f"{part}_sensitivity"] or 0 for part in ("weight", "input"))
    if record["method"] == "activation":
        return "quantizers"
    if weight < _MINOR * inputs:
        return "inputs"
    return "weights" if inputs < _MINOR * weight else "weights and inputs"


def report(
    model: nn.Module,
    quantized: nn.Module,
    batches: Iterable[Any] | None = None,
    *,
    metric: str | None = None,
) -> Report:
    """Compares a converted model with its float original, layer by layer. Neither is changed.

    An error is the norm of the difference over the norm of the original. A layer's sensitivity
    estimates how far the model's output would move if that layer alone were quantized. A BatchNorm
    that was folded into a layer counts as a part of the original layer.

    Args:
        model: the float model.
        quantized: the converted model.
        batches: as for `quantize_model`. With them, each layer also gets an output error, for which
            both of its versions receive the float model's input, and a sensitivity. That takes a
            backward pass for each batch, and at least eight in all.
        metric: as for `allocate_bits`. "mse" is relative to the mean square of the output.

    Returns:
        A list with a dict for each layer, in the model's order, and then one for each activation
        quantizer that belongs to no layer. It suits ``pandas.DataFrame``, and prints as a table
        that is sorted by sensitivity. `worth_widening` names the worst layers. Its attributes
        `bits_per_weight`, `bits_per_activation`, `quantized_share` and `nbytes` describe the whole
        model, and `steps` tells what was done to it.
    """
    require_float_model(model)
    require_packed("quantized", quantized)
    checks.one_of("metric", metric, outputs.METRICS)
    with statistics_mode():
        space, result, quantized = Workspace(model), Report(), beside(quantized, model)
        pairs, roles = pairs_of(space.model, quantized), _roles(quantized)
        for name, layer in quantized.named_modules():
            if isinstance(layer, PackedLayer):
                result.append(_packed_record(name, pairs[name], space.weights))
            elif weight_names(layer) or holds_a_matrix(layer):
                result.append(_float_record(name, layer, quantized, roles.get(name)))
        lone = lone_quantizers(quantized, pairs)
        result += [_record(name, History("activation"), 0, 0.0, None) for name in lone]
        quantizers = {name: pair.quantizer for name, pair in pairs.items()} | lone
        for record in result:
            record["bits_per_activation"] = width_of(quantizers.get(record["layer"]))
        if batches is not None:
            numbered = list(space.batches(batches))
            _fill_in(result, sensitivity.measure(model, quantized, numbered, metric))
    weights = all_packed_weights(quantized)
    count = sum(weight.matrix.shape.numel() for weight in weights)
    result.steps = tally(weight.history for weight in weights)
    result.bits_per_weight = 8 * sum(weight.nbytes for weight in weights) / max(count, 1)
    result.quantized_share = count / max(count + sum(p.numel() for p in quantized.parameters()), 1)
    result.nbytes = sum(t.nbytes for t in (*quantized.parameters(), *quantized.buffers()))
    return result


def _fill_in(result: Report, found: sensitivity.Findings) -> None:
    missing, bits = [], 0
    for record in result:
        if (own := found.layers.get(record["layer"])) is None:
            continue
        record["output_error"] = own.error.relative() if own.calls else None
        bits += own.activations * (record["bits_per_activation"] or 0)
        record |= own.sensitivities()
        missing += [record["layer"]] * (not own.squares)
    if count := sum(own.activations for own in found.layers.values()):
        result.bits_per_activation = bits / count
    result.metric = found.metric
    if found.obstacle:
        result.unmeasured = "There are no sensitivities, because " + " ".join(
            found.obstacle.split()
        )
    elif missing:
        result.unmeasured = (
            f"No gradient reaches {list_names(missing)}, so no sensitivity is known."
        )


def _roles(model: nn.Module) -> dict[str, str]:
    routers = dict.fromkeys(experts.routers(model), "a router, which chooses the experts")
    return routers | dict.fromkeys(adapters(model), "an adapter, which PEFT trains and saves")


def _packed_record(name: str, pair: Pair, source: Weights) -> dict[str, Any]:
    packed, error = packed_weights(pair.layer), sensitivity.Error()
    for key in packed if pair.original is not None else ():
        error.add(*pair.matrices(key, source.fetch(getattr(pair.original, key))))
    count = sum(math.prod(weight.view.shape) for weight in packed.values())
    bits = 8 * sum(weight.nbytes for weight in packed.values()) / max(count, 1)
    first = next(iter(packed.values())).history
    note = first.note if pair.norm is None else "a BatchNorm is folded into it"
    if isinstance(pair.layer, GraphWeight):
        note = f"the graph passes {pair.layer.origin or 'a computed weight'} to a function"
    relative = None if pair.original is None else error.relative()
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
    return dict.fromkeys(key for key, *_ in _COLUMNS) | {
        "layer": name,
        "method": history.method,
        "weights": count,
        "bits_per_weight": bits,
        "weight_error": error,
        "note": history.note,
        "steps": list(history.steps),
        "left_out": dict(history.left_out),
    }
