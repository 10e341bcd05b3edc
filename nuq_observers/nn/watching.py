"""Shows a module the products that its own `forward` runs, without a change to its code.

A function mode is on for just as long as the outermost watched `forward` runs. It hands each
function to the innermost one, and to none while a layer with weights runs.
"""

import contextlib
import inspect
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode_stack,
    _pop_mode,
    _push_mode,
)

from nuq_observers._support.pickling import PACKAGE, pickled
from nuq_observers.nn import forwards, rounding
from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.layers import PACKED_SUFFIX
from nuq_observers.nn.operands import FUSED, MATMULS, Call, operands_of


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = self.calls[-1] if self.calls else None
        if call is None or ((func in MATMULS or func in FUSED) and _is_replayed()):
            return func(*args, **kwargs or {})
        return call.run(func, args, kwargs or {})


def _is_replayed() -> bool:
    """Whether compiled code is the caller. After a graph break it meets the mode a second time."""
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    while frame is not None and frame.f_code is not WatchedForward.__call__.__code__:
        if "<eval_with_key>" in frame.f_code.co_filename or "extern_kernels" in frame.f_globals:
            return True
        frame = frame.f_back
    return False


def _current() -> _Watch | None:
    for mode in _get_current_function_mode_stack():
        if isinstance(mode, _Watch):
            return mode
    return None


@pickled
class WatchedForward:
    """Stands as a module's `forward`. Hooks would leave the mode on after an interrupt.

    Attributes:
        own: the `forward` that the instance had.
        finder: until conversion, what gives new products their quantizers.
    """

    def __init__(self, module: nn.Module, name: str, own: Any, finder: Any) -> None:
        self.module, self.name, self.own, self.finder = weakref.ref(module), name, own, finder

    @property
    def __wrapped__(self) -> Any:
        """transformers reads the signature."""
        module: Any = self.module()
        is_method = isinstance(self.own, types.MethodType)
        return self.own if is_method else types.MethodType(type(module).forward, module)

    @property
    def __code__(self) -> Any:
        """torch.export reads this."""
        return self.__wrapped__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (module := self.module()) is None:
            raise RuntimeError(f"module {self.name!r} is gone: copy it with copy.deepcopy")
        if self.finder is not None and torch.compiler.is_compiling() and not self.finder.is_known:
            self.finder.refuse_export()
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if (watch := _current()) is not None:
            return self._run(watch, module, args, kwargs)
        watch = _Watch()
        with watch:
            return self._run(watch, module, args, kwargs)

    def _run(self, watch: _Watch, module: nn.Module, args: Any, kwargs: Any) -> Any:
        depth = len(watch.calls)
        finds = self.finder is not None and not torch.compiler.is_compiling()
        watch.calls.append(None)
        try:
            if finds:
                watch.calls[-1] = self.finder.begin(module, watch.calls)
            elif operands_of(module) is not None:
                watch.calls[-1] = Call(module, self.name)
            if self.own is None:
                result = type(module).forward(module, *args, **kwargs)
            else:
                result = self.own(*args, **kwargs)
            if finds:
                call, watch.calls[depth] = watch.calls[depth], None
                call.end()
            return result
        finally:
            while len(watch.calls) > depth:
                watch.calls.pop()

    def bound_to(self, module: nn.Module) -> "WatchedForward":
        own = (
            self.own.bound_to(module) if isinstance(self.own, rounding.RoundedForward) else self.own
        )
        return WatchedForward(module, self.name, own, self.finder)

    def __reduce__(self) -> tuple[Any, ...]:
        return WatchedForward, (self.module(), self.name, self.own, self.finder)


def may_multiply(module: nn.Module) -> bool:
    """Whether its own code may run products without weights. That of torch.nn and ours does not."""
    if isinstance(module, nn.MultiheadAttention):
        return True
    home = next(cls for cls in type(module).__mro__ if "forward" in vars(cls)).__module__
    return home.partition(".")[0] not in ("torch", PACKAGE) and not _has_weights(module)


def watch(model: nn.Module, finders: dict[str, Any]) -> None:
    """Watches the modules with these paths. Those inside them keep their products to themselves."""
    tops = {model.get_submodule(path): finder for path, finder in finders.items()}
    inside = {module for top in tops for module in top.modules()}
    for name, module in model.named_modules():
        if module in inside and may_multiply(module):
            forwards.rebind(module, module)
            own = vars(module).get(slot := forwards.slot(module))
            vars(module)[slot] = WatchedForward(module, name, own, tops.get(module))
        if module in inside and _has_weights(module):
            module.register_forward_pre_hook(_look_away, prepend=True)
            module.register_forward_hook(_look_back, always_call=True)


def unwatch(model: nn.Module) -> None:
    for module in model.modules():
        forwards.unhook(module, lambda hook: hook in (_look_away, _look_back))
        for slot in forwards.SLOTS:
            if isinstance(forward := vars(module).get(slot), WatchedForward):
                del vars(module)[slot]
                if forward.own is not None or slot != "forward":
                    vars(module)[slot] = forward.own or forward.__wrapped__


def finder_of(module: nn.Module) -> Any:
    forward = vars(module).get(forwards.slot(module))
    return forward.finder if isinstance(forward, WatchedForward) else None


@contextlib.contextmanager
def resuming(modes: list[Any]) -> Iterator[None]:
    """For a coroutine, as all share the thread's modes. `modes` holds its own while it waits."""
    depth = len(_get_current_function_mode_stack())
    for mode in modes:
        _push_mode(mode)
    try:
        yield
    finally:
        modes[:] = _get_current_function_mode_stack()[depth:]
        for _ in modes:
            _pop_mode()


def _has_weights(module: nn.Module) -> bool:
    return bool(weight_names(module)) or any(key.endswith(PACKED_SUFFIX) for key in module._modules)


@pickled
def _look_away(layer: nn.Module, args: Any) -> None:
    if (watch := _current()) is not None:
        watch.calls.append(None)


@pickled
def _look_back(layer: nn.Module, args: Any, output: Any) -> None:
    if (watch := _current()) is not None:
        watch.calls.pop()
