"""Runs many batches through any model side by side, and stops them all at each layer.

A layer can so be quantized from all of its inputs before any batch goes on through it, at the cost
of one pass through the float model and one through the quantized one. Since no batch is ever ahead,
only the block around that layer needs its weights.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Generator
from typing import Any

from torch import nn

from nuq_observers._support import ranks
from nuq_observers.calibrate.runners import Call, Runner, stopping
from nuq_observers.model.batches import Numbered
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import hooks, inputs, members
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import note_keepers


@dataclasses.dataclass
class Stop:
    """A layer at which the batches wait.

    Attributes:
        calls: for each batch, the layer's call in the float model and in the quantized one.
        packed: set it to the layer's new weights, with which the batches then go on.
    """

    name: str
    layer: nn.Module
    calls: list[tuple[Call, Call]]
    packed: dict[str, PackedWeight] = dataclasses.field(default_factory=dict)


def stops(
    space: Workspace, activations: dict[str, nn.Module], order: list[str], batches: list[Numbered]
) -> Generator[Stop, None, None]:
    """Each layer in `order` that the batches reach. Close it if you leave early.

    Args:
        activations: each layer's input quantizer.
    """
    model, pending = space.model, dict.fromkeys(order)

    def stop_here(name: str, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        runner = Runner.current()
        if runner.quantized and name in activations:
            args, kwargs = hooks.map_inputs(layer, activations[name], args, kwargs)
        if name in pending and inputs.fits(layer, x := hooks.first_input(layer, args, kwargs)):
            runner.wait(name, Call(x, args, kwargs))
        return args, kwargs

    with contextlib.ExitStack() as exits:
        for name in {*order, *activations}:
            layer, hook = model.get_submodule(name), functools.partial(stop_here, name)
            exits.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        hooks.keep_tensors_dense(model)
        exits.enter_context(space.loading(model))
        keepers = note_keepers(model)
        pairs = [
            [Runner(space, keepers, b, quantized) for quantized in (False, True)] for b in batches
        ]
        runners = [runner for pair in pairs for runner in pair]
        exits.enter_context(stopping(runners))
        for runner in runners:
            runner.advance()
        while pending:
            reached = set().union(*ranks.gather("the next layer", {r.layer for r in runners}))
            if reached.isdisjoint(pending):
                break
            name = next(name for name in pending if name in reached)
            yield (stop := Stop(name, model.get_submodule(name), _calls(name, pairs)))
            del pending[name]
            stop.calls.clear()
            if pending:
                _pass(stop, [runner for runner in runners if runner.layer == name])


def _calls(name: str, pairs: list[list[Runner]]) -> list[tuple[Call, Call]]:
    return [
        (plain.call if plain.layer == name else quantized.call, quantized.call)
        for plain, quantized in pairs
        if quantized.layer == name
    ] or [(plain.call, plain.call) for plain, _ in pairs if plain.layer == name]


def _pass(stop: Stop, waiting: list[Runner]) -> None:
    """Lets the runners go on through a layer, each with its own model's weights."""
    parameters = members.parameters(stop.layer)
    plain = {key: parameters[key] for key in stop.packed}
    rounded = {
        key: nn.Parameter(weight.dequantize().to(plain[key].device), False)
        for key, weight in (stop.packed.items() if waiting else ())
    }
    for runner in waiting:
        parameters.update(rounded if runner.quantized else plain)
        runner.advance()
    # The last one to leave a block may have unloaded it.
    parameters.update({key: plain[key] for key in rounded if parameters[key] is rounded[key]})
