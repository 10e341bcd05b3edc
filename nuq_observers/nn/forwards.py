"""Keeps a `forward` that was set on an instance right, when its module is copied or converted."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from nuq_observers.nn.names import lineage

# accelerate's hooks take the place of `forward`, and call the first.
SLOTS = "_old_forward", "forward"


def slot(module: nn.Module) -> str:
    return SLOTS[SLOTS[0] not in vars(module)]


def rebind(twin: nn.Module, original: nn.Module) -> None:
    """A deep copy shares functions, so wrappers of the original's methods would still run it."""
    for name, value in list(vars(twin).items()):
        if (method := _wrapped_method(value, original)) is not None:
            if method.__func__ is getattr(type(twin), name, None):
                del vars(twin)[name]
            else:
                vars(twin)[name] = types.MethodType(method.__func__, twin)


def change_class(module: nn.Module, cls: type) -> None:
    """A `forward` on the instance that was only the old class's own becomes the new one's."""
    name, old = slot(module), type(module).forward
    module.__class__ = cls
    if _function(module) is old:
        del vars(module)[name]
        if name != "forward":
            vars(module)[name] = types.MethodType(cls.forward, module)  # type: ignore[attr-defined]


def is_the_classes(module: nn.Module) -> bool:
    """Whether a call ends in the class's `forward`, and does nothing else that we cannot see."""
    return slot(module) not in vars(module) or _function(module) is type(module).forward


def require_copyable(model: nn.Module, layers: Iterable[str]) -> None:
    """Refuses a model whose copy would run one of the original's `layers`."""
    for name in sorted({around for layer in layers for around in (*lineage(layer), "")}):
        module = model.get_submodule(name)
        forward = vars(module).get(slot(module))
        if isinstance(forward, functools.partial):
            is_closure = not any(argument is module for argument in forward.args)
            forward = forward.func if is_closure else None
        if isinstance(forward, types.FunctionType) and _wrapped_method(forward, module) is None:
            raise ValueError(
                f"{f'module {name!r}' if name else 'the model'} has a forward set on the instance, "
                "which would still run the float layers. Set it after quantizing, or bind it "
                "with types.MethodType."
            )


def unhook(module: nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if is_unwanted(hook)]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


def _function(module: nn.Module) -> Any:
    forward = vars(module).get(slot(module))
    forward = _wrapped_method(forward, module) or forward
    return getattr(forward, "__func__", None)


def _wrapped_method(function: Any, module: nn.Module) -> Any:
    """The method of `module` inside a wrapper of torch.compile's or accelerate's, or None."""
    marks = "_torchdynamo_orig_callable", "_accelerate_added_attribute"
    if not isinstance(function, types.FunctionType) or not any(hasattr(function, m) for m in marks):
        return None
    method = inspect.unwrap(function, stop=inspect.ismethod)
    return method if getattr(method, "__self__", None) is module else None
