"""A forward pass as a coroutine, which can wait at a layer while others run."""

import contextlib
import contextvars
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nuq_observers.flows.batches import Numbered, run_batch
from nuq_observers.flows.workspace import Workspace
from nuq_observers.nn.layers import shallow_copy

_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_SHARED = set(vars(nn.Module())) - {"_modules", "_buffers"}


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
        own, device = _with_own_attributes(space.model, keepers, {}), space.device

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


def note_keepers(model: nn.Module) -> set[nn.Module]:
    """The modules on which a forward pass may keep notes, and those around them."""
    own = {m for m in model.modules() if not type(m).__module__.startswith("torch.nn.")}
    own |= {m for m in model.modules() if isinstance(m, nn.RNNBase) or "forward" in vars(m)}
    return {m for m in model.modules() if not own.isdisjoint(m.modules())}


def _with_own_attributes(module: Any, keepers: set[nn.Module], copies: dict[Any, Any]) -> Any:
    """A copy for one runner. It shares the dicts of parameters, where the driver swaps weights."""
    if module in keepers and module not in copies:
        copies[module] = twin = shallow_copy(module)
        for key, value in vars(module).items():
            if isinstance(value, list | dict | set) and key not in _SHARED:
                vars(twin)[key] = copy.copy(value)
        for name, child in module._modules.items():
            twin._modules[name] = _with_own_attributes(child, keepers, copies)
    return copies.get(module, module)
