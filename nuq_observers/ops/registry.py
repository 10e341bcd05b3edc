"""Registers operators, and calls their kernels directly where nobody could tell."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from nuq_observers._kernels.tracing import exports_to_onnx

LIBRARY = torch.library.Library("nuq", "DEF")

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


def operator(schema: str, fake: Callable[..., Any]) -> Callable[[Kernel], Kernel]:
    """Registers the decorated function for every device. Its arguments become positional."""

    def register(kernel: Kernel) -> Kernel:
        name = LIBRARY.define(schema)
        LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"nuq::{name}", fake, lib=LIBRARY)
        dispatched = getattr(torch.ops.nuq, name).default

        @functools.wraps(kernel)
        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling() or _needs_dispatcher(arguments):
                return (kernel if exports_to_onnx() else dispatched)(*arguments)
            return kernel(*arguments)

        return cast(Kernel, call)

    return register


def _needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """Whether autograd, a tracer, a mode or a tensor subclass must see the call.

    The way through the dispatcher and back into Python costs as much as rounding 100,000 values.
    """
    recording = torch.is_grad_enabled()
    for argument in arguments:
        if type(argument) is Tensor:
            if (recording and argument.requires_grad) or argument.is_meta or argument.is_neg():
                return True
        elif type(argument) not in _PLAIN and isinstance(argument, Tensor):
            return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


_PLAIN = frozenset([type(None), int, bool, torch.dtype])
