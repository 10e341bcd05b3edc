"""Error feedback for layer after layer, each on what the quantized ones before it give."""

import collections
import functools
import operator
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nuq_observers import _ranks
from nuq_observers._kernels.reference import hadamard
from nuq_observers.fit.feedback import Hessian
from nuq_observers.flows import weights
from nuq_observers.flows.batches import Numbered, run_batch
from nuq_observers.flows.lockstep import Runner, stopping
from nuq_observers.flows.plan import naming
from nuq_observers.nn import hooks, inputs
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.names import list_names
from nuq_observers.nn.packed import PackedWeight, rotation_width
from nuq_observers.observers.modes import statistics_mode

# More samples than this for each column of a weight would take time, and teach little.
_SAMPLES_PER_COLUMN = 32
# A layer's Hessian, drift, factor and their temporaries, in float32 squares of its columns.
_SQUARES_HELD = 8
# A waiting batch holds about this many times its layer's input and output, in the two models.
_ACTIVATIONS_HELD = 4


class Survey:
    """What one batch shows of a prepared model: the order of its layers, and their sizes."""

    def __init__(self, prepared: nn.Module, number: int, batch: Any) -> None:
        self.layers = {
            name: layer
            for name, layer in prepared.named_modules()
            if hooks.INPUT_ENERGY in layer._modules
        }
        self.calls: collections.Counter[str] = collections.Counter()
        self.activation_bytes = 0
        handles = [
            layer.register_forward_hook(functools.partial(self._count, name), with_kwargs=True)
            for name, layer in self.layers.items()
        ]
        run_batch(prepared, number, batch)
        for handle in handles:
            handle.remove()
        # Every rank must take the layers in one order.
        surveys = _ranks.gather("the order of layers", self.calls)
        self.calls = functools.reduce(operator.or_, surveys)
        users = collections.Counter(
            id(p) for m in prepared.modules() for p in m._parameters.values()
        )
        # Later calls of such a weight would need its result before all of its inputs were known.
        self.reused = [
            name
            for name, layer in self.layers.items()
            if self.calls[name] > 1 or users[id(layer.weight)] > 1
        ]

    def order(self) -> list[str]:
        """The layers for error feedback. Those that this batch did not reach keep their places."""
        called = iter(self.calls)
        names = [next(called) if self.calls[name] else name for name in self.layers]
        return [name for name in names if name not in self.reused]

    def batches_within(self, budget: int) -> int:
        """How many such batches can wait at a layer, beside its Hessian."""
        sizes = {
            name: getattr(self.layers[name], hooks.INPUT_ENERGY).sums.shape for name in self.order()
        }
        needs = {
            name: 4 * _SQUARES_HELD * groups * side**2 for name, (groups, side) in sizes.items()
        }
        largest, each = max(needs, key=needs.__getitem__), _ACTIVATIONS_HELD * self.activation_bytes
        if needs[largest] + each > budget:
            raise ValueError(
                f"error feedback needs {needs[largest] + each} bytes for layer {largest!r} and one "
                f"batch, and memory_budget is {budget}. Raise it, or pass error_feedback=False."
            )
        return (budget - needs[largest]) // max(each, 1)

    def _count(self, name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.calls[name] += 1
        tensors = hooks.first_input(layer, args, kwargs), output
        size = sum(t.nbytes for t in tensors if isinstance(t, Tensor))
        self.activation_bytes = max(self.activation_bytes, size)


def quantize_in_order(
    model: nn.Module,
    prepared: nn.Module,
    activations: dict[str, nn.Module],
    order: list[str],
    batches: list[Numbered],
    rotate: bool,
    progress: bool,
) -> dict[str, PackedWeight]:
    """The packed weight of each layer in `order` that the batches reach.

    Args:
        model: a float copy of the model, which this takes apart.
        activations: each layer's input quantizer.
    """
    pending, packed = dict.fromkeys(order), {}

    def stop_here(name: str, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        runner = Runner.current()
        if runner.quantized and name in activations:
            args, kwargs = hooks.map_inputs(layer, activations[name], args, kwargs)
        if name in pending and inputs.fits(layer, x := hooks.first_input(layer, args, kwargs)):
            runner.wait(name, x)
        return args, kwargs

    for name in {*order, *activations}:
        hook = functools.partial(stop_here, name)
        model.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)
    hooks.keep_tensors_dense(model)
    pairs = [[Runner(model, *batch, quantized) for quantized in (False, True)] for batch in batches]
    runners, measure = [runner for pair in pairs for runner in pair], _Measurer()
    with stopping(runners):
        for runner in runners:
            runner.advance()
        for _ in tqdm(order, "Error feedback", unit="layer", disable=not progress):
            reached = set().union(
                *_ranks.gather("the next layer", {runner.layer for runner in runners})
            )
            if reached.isdisjoint(pending):
                break
            name = next(name for name in pending if name in reached)
            layer: Any = model.get_submodule(name)
            with (
                naming(name),
                statistics_mode(),
                torch.autocast(layer.weight.device.type, enabled=False),
            ):
                columns = hooks.input_shape(layer)[1]
                rotation = rotation_width(columns) if rotate and kind_of(layer).is_dense else 1
                hessian, observed = (
                    measure(layer, name, pairs, rotation),
                    prepared.get_submodule(name),
                )
                packed[name] = weights.pack_with_feedback(observed, hessian, rotation)
            del pending[name], hessian
            if pending:
                _pass(layer, packed[name], [runner for runner in runners if runner.layer == name])
    return packed


def _pass(layer: nn.Module, packed: PackedWeight, waiting: list[Runner]) -> None:
    """Lets the runners go on through a layer, each with its own model's weight."""
    original, rounded = layer._parameters["weight"], nn.Parameter(packed.dequantize(), False)
    for runner in waiting:
        layer._parameters["weight"] = rounded if runner.quantized else original
        runner.advance()
    layer._parameters["weight"] = original


class _Measurer:
    """Builds a layer's Hessian. Layers with the very same inputs, such as q, k and v, share it."""

    def __init__(self) -> None:
        self.inputs: list[tuple[Tensor, int]] = []
        self.hessian: Hessian | None = None

    def __call__(self, layer: Any, name: str, pairs: list[list[Runner]], rotation: int) -> Hessian:
        both = [
            (plain.input if plain.layer == name else quantized.input, quantized.input)
            for plain, quantized in pairs
            if quantized.layer == name
        ] or [(plain.input, plain.input) for plain, _ in pairs if plain.layer == name]
        # Convolutions may cut one input into different patches.
        shareable = kind_of(layer).is_dense and not any(x.is_inference() for _, x in both)
        marks = [(x, x._version) for _, x in both] if shareable else []
        same = len(marks) == len(self.inputs) and all(
            x is y and version == other
            for (x, version), (y, other) in zip(marks, self.inputs, strict=True)
        )
        if self.hessian is None or not all(_ranks.gather(name, bool(marks and same))):
            self.inputs, self.hessian = marks, None
            self.hessian = _measure(layer, both, rotation)
        return self.hessian


def _measure(layer: Any, both: list[tuple[Tensor, Tensor]], rotation: int) -> Hessian:
    kind, (groups, columns) = kind_of(layer), hooks.input_shape(layer)
    wanted = max(_SAMPLES_PER_COLUMN * columns, 4096)
    count = sum(kind.sample_count(layer, x) for _, x in both)
    largest = max((float(inputs.ordinary_part(x).abs().max()) for _, x in both), default=0)
    counts, sizes = zip(*_ranks.gather("the sizes of inputs", (count, largest)), strict=True)
    share, unit = wanted / sum(counts), max(sizes) or 1.0

    def rows(x: Tensor) -> Tensor:
        return (kind.input_rows(layer, inputs.ordinary_part(x), share) / unit).float()

    moments = layer.weight.new_zeros(groups, columns, columns, dtype=torch.float32)
    drift, samples = torch.zeros_like(moments), 0
    for plain, quantized in both:
        own = rows(quantized)
        moments.baddbmm_(own.mT, own)
        samples += own.shape[1]
        if plain is not quantized and plain.shape == quantized.shape:
            difference = rows(plain).sub_(own)
            # A router may have sent the two models different tokens, which cannot be compared.
            if 0 < difference.norm() < own.norm():
                drift.baddbmm_(difference.mT, own)
    _ranks.add_up(moments)
    _ranks.add_up(drift)
    if rotation > 1:
        moments, drift = (hadamard(hadamard(t, rotation).mT, rotation).mT for t in (moments, drift))
    return Hessian(moments, drift if drift.any() else None, sum(_ranks.gather("samples", samples)))


def warn_without_feedback(survey: Survey, packed: dict[str, PackedWeight]) -> None:
    unreached = [name for name in survey.order() if name not in packed]
    for names, reason in (
        (survey.reused, "their weights are used more than once in a pass"),
        (unreached, "no batch called them"),
    ):
        if names:
            message = f"no error feedback for {list_names(names)}, because {reason}."
            warnings.warn(message, stacklevel=2)
