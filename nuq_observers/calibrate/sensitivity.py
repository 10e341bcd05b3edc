"""How far the rounding in each layer moves the model's output, for all layers at once.

Let a layer's output change by d. To second order the distance between the model's outputs is then
the mean of ``(g . d)^2``, where g is the gradient at that layer of a random probe of the output.
One backward pass through the float model gives the g of every layer.

GPTQ and training also move a weight on purpose, to make up for the errors of other layers. On the
float model's input that would count against it, many times over. So such a weight is blamed for no
more than rounding noise on its levels would do.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers import ops
from nuq_observers._support.devices import in_float64, seeded
from nuq_observers.calibrate import curvature, outputs
from nuq_observers.model.batches import Numbered
from nuq_observers.model.pairs import Pair, floats_in, lone_quantizers, pairs_of
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import hooks, members
from nuq_observers.nn.history import DISTILLATION, GPTQ, QAT
from nuq_observers.nn.layers import PACKED_SUFFIX, GraphWeight
from nuq_observers.nn.names import aliases
from nuq_observers.nn.packed import packed_weights

# What is measured, as sums of the changes that a layer's output can undergo.
_SUMS = ("input",), ("weight",), ("noise",), ("input", "weight"), ("input", "noise")
_RUN = 32  # Tokens. Errors further apart count as unrelated, which steadies the estimate.


class Error:
    difference = size = 0.0

    def add(self, actual: Tensor, expected: Tensor) -> None:
        expected = in_float64(expected)
        self.difference += float((actual.to(expected.device) - expected).square().sum())
        self.size += float(expected.square().sum())

    def relative(self) -> float:
        if not self.size:
            return math.inf if self.difference else 0.0
        return math.sqrt(self.difference / self.size)


@dataclasses.dataclass
class Finding:
    """Of one layer, or of a quantizer that belongs to none.

    Attributes:
        error: that of its own output.
        activations: how many values its activation quantizer has rounded.
        squares: for each of `_SUMS`. Empty if no gradient came.
    """

    error: Error = dataclasses.field(default_factory=Error)
    calls: int = 0
    activations: int = 0
    squares: dict[tuple[str, ...], float] = dataclasses.field(default_factory=dict)

    def sensitivities(self) -> dict[str, float]:
        if not (squares := self.squares):
            return {}
        part = "noise" if 0 < squares["noise",] < squares["weight",] < math.inf else "weight"
        return {
            "sensitivity": squares["input", part],
            "weight_sensitivity": squares[part,],
            "input_sensitivity": squares["input",],
        }


class Findings(NamedTuple):
    """`obstacle` says why no layer has a sensitivity."""

    layers: dict[str, Finding]
    metric: str | None = None
    obstacle: str = ""


class _Tap(NamedTuple):
    """The gradient of `zeros` is that of a layer's output, which rounding changes by `changes`."""

    name: str
    zeros: Tensor
    changes: dict[str, Tensor]


def measure(
    model: nn.Module, quantized: nn.Module, batches: Sequence[Numbered], metric: str | None
) -> Findings:
    """Where gradients cannot be had, it still measures each layer's own error."""
    obstacle = "the float model is offloaded, and a backward pass needs all its weights"
    if not (comparison := _Comparison(model, quantized)).space.streams:
        try:
            return comparison.with_gradients(batches, metric)
        except outputs.NoGradientError as error:
            obstacle, comparison = str(error), _Comparison(model, quantized)
    for batch in batches:
        comparison.run(batch)
    return Findings(comparison.found, None, obstacle)


class _Comparison:
    """Runs the float layers, and each converted layer beside its original."""

    def __init__(self, model: nn.Module, quantized: nn.Module) -> None:
        self.space, self.other = Workspace(model), Workspace(quantized)
        converted = self.other.model
        pairs = pairs_of(self.space.model, converted)
        lone = lone_quantizers(converted, pairs)
        self.found = {name: Finding() for name in (*pairs, *lone)}
        self.taps: list[_Tap] = []
        self.is_comparing = False
        # The weights whose gradients tell of their use outside a call, as by MultiheadAttention.
        self.read: dict[Tensor, tuple[str, Pair, str]] = {}
        self.neighbours: dict[str, dict[str, Tensor]] = {}
        self.pairs = {name: pair for name, pair in pairs.items() if pair.original is not None}

        # Only the converted model calls lone quantizers. It can stand for the float one, once it
        # has the float layers. So can a layer inside another, which must not count twice.
        self.host = converted if lone and not self.space.streams else self.space.model
        names = aliases(converted)
        for name, pair in reversed(self.pairs.items()):
            if pair.quantizer is not None and pair.rounds_output:
                pair.layer.add_module(hooks.ACTIVATION, nn.Identity())  # `_changes` applies it.
            if not isinstance(pair.layer, GraphWeight):
                pair.original.register_forward_pre_hook(functools.partial(self._enter, pair))
                compare = functools.partial(self._compare, name, pair)
                pair.original.register_forward_hook(compare, with_kwargs=True)
            elif pair.norm is not None:
                continue  # The graph has lost the BatchNorm, so it keeps this weight.
            for alias in filter(None, names[pair.layer]):
                converted.set_submodule(alias, pair.original)
        for name, quantizer in lone.items():
            quantizer.register_forward_hook(functools.partial(self._bypass, name))

    def run(self, batch: Numbered) -> Any:
        self.taps = []
        with self.other.guard if self.host is self.other.model else contextlib.nullcontext():
            return self.space.run(self.host, batch)

    def with_gradients(self, batches: Sequence[Numbered], metric: str | None) -> Findings:
        for name, pair in self.pairs.items():
            for key in packed_weights(pair.layer) if pair.norm is None else ():
                weight = members.parameters(pair.original).get(key)
                if type(weight) is nn.Parameter and not weight.is_inference():  # A borrowed one.
                    self.read.setdefault(weight.requires_grad_(), (name, pair, key))
        generator = seeded(self.space.device, 0)
        self.neighbours = {n: _neighbours(p.layer, generator) for n, p in self.pairs.items()}
        passes = math.ceil(curvature.LEAST_PASSES / max(len(batches), 1))
        size, as_logits = 0.0, False
        for batch in batches:
            try:
                with self.space.differentiating():
                    output = self.run(batch)
            except ValueError as error:  # If the batch is at fault, it fails again without them.
                message = f"the model fails when gradients are on: {error.__cause__}"
                raise outputs.NoGradientError(message) from error
            (leaves, as_logits), taps = outputs.differentiable(output, metric), list(self.taps)
            for _ in range(passes):
                probes = [outputs.probe(leaf.detach(), as_logits, generator) for leaf in leaves]
                self._weigh(taps, leaves, probes)
            # The KL divergence is half the square, and a mean over the rows.
            sizes = (2 * y[..., 0].numel() if as_logits else y.float().norm() ** 2 for y in leaves)
            size += passes * float(sum(sizes))
            del output, leaves, taps
        for own in self.found.values():
            for parts, square in own.squares.items():
                own.squares[parts] = math.inf if math.isnan(square) else square / (size or 1)
        return Findings(self.found, "kl" if as_logits else "mse")

    def _weigh(self, taps: list[_Tap], leaves: list[Tensor], probes: list[Tensor]) -> None:
        try:
            inputs = [*(tap.zeros for tap in taps), *self.read]
            found = torch.autograd.grad(leaves, inputs, probes, True, allow_unused=True)
        except RuntimeError as error:
            raise outputs.failed_backward(error) from error
        # All the calls of a layer add up before the square is taken.
        dots: dict[tuple[str, Any], dict[str, Any]] = collections.defaultdict(dict)
        for tap, gradient in zip(taps, found, strict=False):
            if gradient is not None and gradient.numel():
                gradient = gradient.float().nan_to_num(0, 0, 0)
                axis = self.pairs[tap.name].channel_axis if tap.name in self.pairs else -1
                for part, change in tap.changes.items():
                    dot = _sums_by_sample(gradient * change, axis, leaves[0].shape)
                    own = dots[tap.name, dot.shape]
                    own[part] = own.get(part, 0) + dot
        for weight, gradient in zip(self.read, found[len(taps) :], strict=True):
            if gradient is not None:
                name, pair, key = self.read[weight]
                actual, expected = pair.matrices(key, weight)
                view = packed_weights(pair.layer)[key].view
                gradient = view.to_matrix(gradient.to_dense().float().nan_to_num(0, 0, 0))
                dot = (gradient * (actual - expected)).sum(1)[None]
                dots[name, key] = {"weight": dot} | (
                    {"noise": dot} if self.neighbours[name] else {}
                )
        for (name, _), own in dots.items():
            squares = self.found[name].squares
            for parts in _SUMS:
                terms: Any = [in_float64(own[part]) for part in parts if part in own]
                if "input" in parts and "input" in own:
                    # A weight's rows are rounded apart, but one input feeds all channels.
                    terms = [term.sum(1) for term in terms]
                square = float(sum(terms[1:], terms[0]).square().sum()) if terms else 0.0
                squares[parts] = squares.get(parts, 0.0) + square

    def _enter(self, pair: Pair, *call: Any, is_inside: bool = True) -> None:
        for weight in pair.original.parameters(recurse=False):
            if weight in self.read:
                weight.requires_grad_(not is_inside)

    def _compare(self, name: str, pair: Pair, _: Any, args: Any, kwargs: Any, output: Any) -> Any:
        self._enter(pair, is_inside=False)
        if self.is_comparing:
            return None
        self.is_comparing, wants_changes = True, torch.is_grad_enabled()
        with torch.no_grad():
            exact = [pair.finished(y) for y in floats_in(output)]
            changes = self._changes(name, pair, args, kwargs, exact, wants_changes)
        self.is_comparing = False
        output = self._tapped(name, output, changes)
        return pair.finished(output) if self.host is self.other.model else output

    def _changes(
        self, name: str, pair: Pair, args: Any, kwargs: Any, exact: list[Tensor], are_wanted: bool
    ) -> dict[str, list[Tensor]]:
        """What each rounding adds to the `exact` outputs. It also keeps the layer's own error."""
        own, quantizer, changes = self.found[name], pair.quantizer, {}
        before, actual = exact, (after := floats_in(pair.layer(*args, **kwargs)))
        if quantizer is not None and pair.rounds_output:
            own.activations += exact[0].numel()
            actual = list(map(quantizer, after))
            changes["input"] = _between(pair, actual, after)
        elif quantizer is not None:
            own.activations += floats_in(hooks.first_input(pair.layer, args, kwargs))[0].numel()
            before = pair.on_rounded_input(args, kwargs) if are_wanted else exact
            changes["input"] = _between(pair, before, exact)
        own.error.add(actual[0], exact[0])
        own.calls += 1
        if are_wanted and packed_weights(pair.layer):
            changes["weight"] = _between(pair, after, before)
        if are_wanted and (codes := self.neighbours.get(name)):
            moved = floats_in(torch.func.functional_call(pair.layer, codes, args, kwargs))
            changes["noise"] = [_noise(d, pair.channel_axis) for d in _between(pair, moved, after)]
        return changes

    def _bypass(self, name: str, _: Any, args: Any, rounded: Tensor) -> Any:
        own, x = self.found[name], args[0].detach()
        own.error.add(rounded.detach(), x)
        own.calls, own.activations = own.calls + 1, own.activations + x.numel()
        return self._tapped(name, args[0], {"input": [_change(rounded.detach(), x)]})

    def _tapped(self, name: str, output: Any, changes: dict[str, list[Tensor]]) -> Any:
        """`changes` has one for each float tensor in `output`."""
        remaining = zip(*changes.values(), strict=True)

        def tap(y: Tensor) -> Tensor:
            if not (y.is_floating_point() and torch.is_grad_enabled()):
                return y
            zeros = y.new_zeros(()).expand_as(y).requires_grad_()
            self.taps.append(_Tap(name, zeros, dict(zip(changes, next(remaining), strict=True))))
            return y + zeros

        return pytree.tree_map_only(Tensor, tap, output)


def _neighbours(layer: nn.Module, generator: torch.Generator) -> dict[str, Tensor]:
    """For weights that make up for other layers: codes that are each one level off, at random."""
    found = {}
    for key, weight in packed_weights(layer).items():
        if not {GPTQ, QAT, DISTILLATION}.isdisjoint(weight.history.steps):
            codes, last = weight.matrix.codes().byte(), weight.levels.shape[-1] - 1
            draws: Any = {"generator": generator, "device": generator.device}
            up = torch.randint(2, codes.shape, dtype=torch.bool, **draws)
            codes = torch.where(
                (up.to(codes.device) | (codes == 0)) & (codes < last), codes + 1, codes - 1
            )
            found[f"{key}{PACKED_SUFFIX}.codes"] = ops.pack(codes, weight.matrix.bits)
    return found


def _noise(step: Tensor, axis: int) -> Tensor:
    """What rounding does to an output that moves by `step` when each code is one level off."""
    rows = step.movedim(axis, -1)
    if rows.shape[:-1].numel() > 1:  # Making up for a channel's mean error is easy.
        rows = rows - rows.flatten(0, -2).mean(0)
    return rows.movedim(-1, axis) / 12**0.5  # The error is spread evenly over a step.


def _between(pair: Pair, actual: list[Tensor], expected: list[Tensor]) -> list[Tensor]:
    return [pair.unfolded(change) for change in map(_change, actual, expected)]


def _change(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual - expected).where(expected.isfinite(), 0)  # Masks pass a quantizer unchanged.


def _sums_by_sample(products: Tensor, axis: int, output: Sequence[int]) -> Tensor:
    """(samples, channels). Samples do not affect each other, so each is an estimate of its own."""
    if products.dim() < 1 - axis:
        products = products[None]
    *places, channels = (products := products.movedim(axis, -1)).shape
    if len(output) == 3 and places in ([*output[:2]], [output[0] * output[1]]):
        tokens = products.reshape(*output[:2], channels)
        return torch.cat([run.sum(1) for run in tokens.split(_RUN, 1)])
    samples = places[0] if places[:1] == [*output[:1]] != [] else 1
    return products.reshape(samples, -1, channels).sum(1)
