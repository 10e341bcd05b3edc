"""A forward pass as a coroutine, which can wait at a layer while others run."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nuq_observers.model.batches import Numbered, run_batch
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn.replicas import with_own_attributes

_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


class Call(NamedTuple):
    """The arguments of a layer, and among them its input."""

    x: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Runner:
    """One batch on its way through the model.

    Attributes:
        layer, call: where it waits, and with what. Both are None unless it waits.
    """

    def __init__(
        self, space: Workspace, keepers: set[nn.Module], batch: Numbered, quantized: bool
    ) -> None:
        from greenlet import greenlet

        self.quantized, self._space = quantized, space
        self.layer: str | None = None
        self.call: Any = None
        self._modes = _Modes()
        own, device = with_own_attributes(space.model, keepers, {}), space.device

        def run() -> None:
            run_batch(own, *batch, device)

        # Threads would do, but each would start a thread pool of its own.
        self._coroutine: Any = greenlet(run)
        self._coroutine.runner, self._coroutine.gr_context = self, contextvars.copy_context()

    @staticmethod
    def current() -> "Runner":
        from greenlet import getcurrent

        return getcurrent().runner

    def wait(self, layer: str, call: Call) -> None:
        """Called from inside the model. Returns when the runner is next advanced."""
        self.layer, self.call = layer, call
        self._coroutine.parent.switch()

    def advance(self) -> None:
        self._enter(self._coroutine.switch)
        self._space.trim()

    def stop(self) -> None:
        """Abandons the rest of the forward pass."""
        self._enter(self._coroutine.throw)

    def _enter(self, resume: Callable[[], Any]) -> None:
        self.layer = self.call = None
        outside = _Modes()
        self._modes.apply()
        try:
            with self._space.guard:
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
