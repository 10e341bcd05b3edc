"""Runs many batches through any model side by side, and stops them all at each layer.

Each batch is a coroutine. A layer can so be quantized from all of its inputs before any batch goes
on through it, at the cost of one forward pass, and with no knowledge of the model's structure.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers.flows.batches import run_batch
from nuq_observers.nn.replicas import own_containers

_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


class Runner:
    """One batch on its way through the model.

    Attributes:
        layer, input: where it waits, and with what. Both are None unless it waits.
    """

    def __init__(self, model: nn.Module, number: int, batch: Any, quantized: bool) -> None:
        from greenlet import greenlet

        self.quantized = quantized
        self.layer: str | None = None
        self.input: Any = None
        self._modes = _Modes()
        own = _with_own_attributes(model, {})

        def run() -> None:
            run_batch(own, number, batch)

        # Threads would do, but each would start a thread pool of its own.
        self._coroutine: Any = greenlet(run)
        self._coroutine.runner = self

    @staticmethod
    def current() -> "Runner":
        from greenlet import getcurrent

        return getcurrent().runner

    def wait(self, layer: str, x: Tensor) -> None:
        """Called from inside the model. Returns when the runner is next advanced."""
        self.layer, self.input = layer, x
        self._coroutine.parent.switch()

    def advance(self) -> None:
        self._enter(self._coroutine.switch)

    def stop(self) -> None:
        """Abandons the rest of the forward pass."""
        self._enter(self._coroutine.throw)

    def _enter(self, resume: Callable[[], Any]) -> None:
        self.layer = self.input = None
        outside = _Modes()
        self._modes.apply()
        try:
            resume()
        finally:
            self._modes = _Modes()
            outside.apply()


@contextlib.contextmanager
def stopping(runners: list[Runner]) -> Iterator[None]:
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


def _with_own_attributes(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """A copy with the same parameters and hooks, on which a forward pass may keep its own notes."""
    if module not in copies:
        copies[module] = twin = own_containers(module)
        twin._parameters = module._parameters  # Error feedback swaps the weights in it.
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else _with_own_attributes(child, copies)
    return copies[module]
