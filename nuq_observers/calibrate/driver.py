"""Runs many batches through any model side by side, and stops them all at each layer.

A layer can so be quantized from all of its inputs before any batch goes on through it, at the cost
of one pass through the float model and one through the quantized one. Since no batch is ever ahead,
only the block around that layer needs its weights.
"""

import contextlib
import contextvars
import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nuq_observers._support import ranks
from nuq_observers.model.batches import Numbered, run_batch
from nuq_observers.model.watchers import unwatched
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import activation, hooks, inputs, members, watching
from nuq_observers.nn.equalization import Equalization
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.names import join
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import note_keepers, with_own_attributes

_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_KEPT_LAYERS = 8  # Of those that are packed already, this many stay dequantized between two stops.


class Call(NamedTuple):
    """The arguments of a layer, and among them its input."""

    x: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclasses.dataclass
class Stop:
    """A layer at which the batches wait.

    Attributes:
        calls: for each batch, the layer's call in the float model and in the quantized one.
        units: those that the layer is to take in. The calls are in the float layer's.
        packed: set it to the layer's new weights, with which the batches then go on.
    """

    name: str
    layer: nn.Module
    calls: list[tuple[Call, Call]]
    units: Equalization | None
    rounds_input: bool
    packed: dict[str, PackedWeight] = dataclasses.field(default_factory=dict)


def stops(
    space: Workspace,
    activations: dict[str, Any],
    order: list[str],
    batches: list[Numbered],
    refit: Callable[[str, list[Tensor]], None],
    solved: Collection[str],
    read: Callable[[str], dict[str, PackedWeight]],
) -> Generator[Stop, None, None]:
    """Each layer in `order` that the batches reach. Close it if you leave early.

    Args:
        activations: the input quantizer of each layer, and of each operand of a product.
        refit: may change a layer's quantizer, from the inputs that this is about to round.
        solved: the layers that are packed already, whose weights `read` gives.
    """
    model, pending = space.model, dict.fromkeys(order)

    def rounded(name: str, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        return hooks.map_inputs(layer, activation.in_float_units(activations[name]), args, kwargs)

    def stop_here(name: str, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        runner = _Runner.current()
        if name in pending and inputs.fits(layer, x := hooks.first_input(layer, args, kwargs)):
            return runner.wait(name, Call(x, args, kwargs))[1:]
        is_rounded = runner.quantized and name in activations
        return rounded(name, layer, args, kwargs) if is_rounded else None

    def stop_at(name: str) -> Stop:
        layer, own = model.get_submodule(name), activations.get(name)
        if own is not None:
            waiting = [runner for _, runner in pairs if runner.layer == name]
            refit(name, [runner.call.x for runner in waiting])
            for runner in waiting:
                args, kwargs = rounded(name, layer, *runner.call[1:])
                runner.call = Call(hooks.first_input(layer, args, kwargs), args, kwargs)
        return Stop(name, layer, _calls(name, pairs), units_of(own), own is not None)

    @functools.lru_cache(_KEPT_LAYERS)
    def stand_ins(name: str) -> dict[str, nn.Parameter]:
        with unwatched():
            return _stand_ins(
                model.get_submodule(name), read(name), units_of(activations.get(name))
            )

    with contextlib.ExitStack() as exits:
        for name in {*order, *activations}:
            layer, hook = model.get_submodule(name), functools.partial(stop_here, name)
            exits.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        exits.enter_context(space.loading(model))
        for name, layer in model.named_modules():
            own = name, *(join(name, key) for key in kind_of(layer).inner_layers)
            for path in filter(solved.__contains__, own):
                weights = functools.partial(stand_ins, path)
                exits.enter_context(_swapping(layer, model.get_submodule(path), weights))
        keepers = note_keepers(model)
        shared = space, space.narrowing(), keepers
        pairs = [[_Runner(*shared, b, quantized) for quantized in (False, True)] for b in batches]
        runners = [runner for pair in pairs for runner in pair]
        exits.enter_context(_stopping(runners))
        for runner in runners:
            runner.advance()
        while pending:
            reached = set().union(*ranks.gather("the next layer", {r.layer for r in runners}))
            if reached.isdisjoint(pending):
                break
            name = next(name for name in pending if name in reached)
            stand_ins.cache_clear()
            yield (stop := stop_at(name))
            del pending[name]
            stop.calls.clear()
            if pending:
                _pass(stop, [runner for runner in runners if runner.layer == name])


def units_of(quantizer: Any) -> Equalization | None:
    """Those that the weight behind an input's quantizer takes in."""
    is_folded = quantizer is not None and activation.is_folded(quantizer)
    return quantizer.equalization if is_folded else None


def _stand_ins(
    layer: nn.Module, packed: dict[str, PackedWeight], units: Equalization | None
) -> dict[str, nn.Parameter]:
    """The parameters with which the float layer does what the packed one will."""
    values = {}
    for key, weight in packed.items():
        device = members.parameters(layer)[key].device
        if weight.codes.device != device:  # Only the codes travel.
            weight = copy.deepcopy(weight).to(device)
        values[key] = weight.dequantize()
    if values and units is not None:
        values = units.stand_ins(layer, values["weight"])
    return {key: nn.Parameter(value, False) for key, value in values.items()}


@contextlib.contextmanager
def _swapping(caller: nn.Module, layer: nn.Module, weights: Callable[[], Any]) -> Iterator[None]:
    """While the quantized model is inside `caller`, `layer` has these weights."""
    parameters, plain = members.parameters(layer), dict[str, Any]()

    def enter(*call: Any) -> None:
        if _Runner.current().quantized and not plain:
            plain.update({key: parameters[key] for key in weights()})
            parameters.update(weights())

    def leave(*call: Any) -> None:
        parameters.update(plain)
        plain.clear()

    with caller.register_forward_pre_hook(enter), caller.register_forward_hook(leave, prepend=True):
        try:
            yield
        finally:
            leave()


def _calls(name: str, pairs: list[list["_Runner"]]) -> list[tuple[Call, Call]]:
    return [
        (plain.call if plain.layer == name else quantized.call, quantized.call)
        for plain, quantized in pairs
        if quantized.layer == name
    ] or [(plain.call, plain.call) for plain, _ in pairs if plain.layer == name]


def _pass(stop: Stop, waiting: list["_Runner"]) -> None:
    """Lets the runners go on through a layer, each with its own model's weights."""
    parameters = members.parameters(stop.layer)
    rounded = _stand_ins(stop.layer, stop.packed if waiting else {}, stop.units)
    plain = {key: parameters[key] for key in rounded}
    for runner in waiting:
        parameters.update(rounded if runner.quantized else plain)
        runner.advance()
    # The last one to leave a block may have unloaded it.
    parameters.update({key: plain[key] for key in rounded if parameters[key] is rounded[key]})


class _Runner:
    """One batch's forward pass, as a coroutine that can wait at a layer while others run.

    Attributes:
        layer, call: where it waits, and with what. Both are None unless it waits.
    """

    def __init__(
        self,
        space: Workspace,
        products: Any,
        keepers: set[nn.Module],
        batch: Numbered,
        quantized: bool,
    ) -> None:
        from greenlet import greenlet

        self.quantized, self._space, self._products = quantized, space, products
        self.layer: str | None = None
        self.call: Any = None
        self._modes, self._function_modes = _Modes(), list[Any]()
        own, device = with_own_attributes(space.model, keepers, {}), space.device

        def run(_: None) -> None:
            run_batch(own, *batch, device)

        # Threads would do, but each would start a thread pool of its own.
        self._coroutine: Any = greenlet(run)
        self._coroutine.runner, self._coroutine.gr_context = self, contextvars.copy_context()

    @staticmethod
    def current() -> "_Runner":
        from greenlet import getcurrent

        return getcurrent().runner

    def wait(self, layer: str, call: Call) -> Call:
        """Called from inside the model. Returns `self.call` when the runner is next advanced."""
        self.layer, self.call = layer, call
        return self._coroutine.parent.switch()

    def advance(self) -> None:
        self._enter(functools.partial(self._coroutine.switch, self.call))
        self._space.trim()

    def stop(self) -> None:
        """Abandons the rest of the forward pass."""
        self._enter(self._coroutine.throw)

    def _enter(self, resume: Callable[[], Any]) -> None:
        self.layer = self.call = None
        outside = _Modes()
        self._modes.apply()
        try:
            with self._products, self._space.guard, watching.resuming(self._function_modes):
                resume()
        finally:
            self._modes = _Modes()
            outside.apply()


@contextlib.contextmanager
def _stopping(runners: list[_Runner]) -> Iterator[None]:
    """Ends all runners on the way out, and with them any inference mode that a model entered."""
    with torch.inference_mode(False), torch.no_grad():
        try:
            yield
        finally:
            for runner in reversed(runners):
                runner.stop()


class _Modes:
    """What a forward pass may switch for a while. Torch does not keep it for each coroutine."""

    def __init__(self) -> None:
        self.grad = torch.is_grad_enabled()
        self.attention = {
            kind: getattr(torch.backends.cuda, f"{kind}_sdp_enabled")()
            for kind in _ATTENTION_KERNELS
        }
        self.autocast = {
            device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
        }

    def apply(self) -> None:
        torch.set_grad_enabled(self.grad)
        for kind, enabled in self.attention.items():
            getattr(torch.backends.cuda, f"enable_{kind}_sdp")(enabled)
        for device, (enabled, dtype) in self.autocast.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
