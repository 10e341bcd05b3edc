"""Registers operators, and calls their kernels directly where nobody could tell."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from nuq_observers._support import torch_c
from nuq_observers._support.tracing import exports_to_onnx, is_exporting, is_transformed
from nuq_observers.formats import Granularity

LIBRARY = torch.library.Library("nuq", "DEF")
# A schema has no tuples. Where it has these two, the Python function takes one `Granularity`.
GRANULARITY = "int? axis, int? group_size"

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_UNDER_TRANSFORMS: dict[str, Any] = {}


def operator(
    schema: str, fake: Callable[..., Any], serves_inference: bool = False
) -> Callable[[Kernel], Kernel]:
    """Registers the decorated function for every device. Its arguments become positional.

    Args:
        serves_inference: whether torch.compile gets a twin without derivatives under `no_grad`.
            Their Python wrapper costs as much as a small product, on every call.
    """

    at = schema.partition(GRANULARITY)[0].count(",") if GRANULARITY in schema else None

    def grouping(function: Callable[..., Any]) -> Callable[..., Any]:
        if at is None:
            return function
        return lambda *flat: function(*flat[:at], Granularity(*flat[at : at + 2]), *flat[at + 2 :])

    def define(schema: str, kernel: Kernel) -> tuple[str, Any]:
        name = LIBRARY.define(schema)
        LIBRARY.impl(name, grouping(kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(f"nuq::{name}", grouping(fake), lib=LIBRARY)
        return name, getattr(torch.ops.nuq, name).default

    def register(kernel: Kernel) -> Kernel:
        name, dispatched = define(schema, kernel)
        twin = define(f"inference_{schema}", kernel)[1] if serves_inference else None

        @functools.wraps(kernel)
        def call(*arguments: Any) -> Any:
            if torch.compiler.is_compiling() or needs_dispatcher(arguments):
                if exports_to_onnx():
                    return kernel(*arguments)
                if at is not None:
                    arguments = *arguments[:at], *arguments[at], *arguments[at + 1 :]
                if name in _UNDER_TRANSFORMS and is_transformed():
                    return _UNDER_TRANSFORMS[name].apply(*arguments)
                if twin is not None and _compiles_for_inference():
                    return twin(*arguments)
                return dispatched(*arguments)
            return kernel(*arguments)

        return cast(Kernel, call)

    return register


def _compiles_for_inference() -> bool:
    # An exported program may be differentiated later.
    return torch.compiler.is_compiling() and not torch.is_grad_enabled() and not is_exporting()


def differentiate(
    name: str,
    backward: Callable[..., Any],
    jvp: Callable[..., Any],
    setup_context: Callable[..., None] = lambda ctx, inputs, output: None,
) -> None:
    """Gives an operator its derivatives.

    What `register_autograd` attaches survives export, but torch.func refuses it and forward mode
    takes it for zero. Those two get a Function.
    """
    torch.library.register_autograd(
        f"nuq::{name}", backward, setup_context=setup_context, lib=LIBRARY
    )
    dispatched = getattr(torch.ops.nuq, name).default

    def forward(*arguments: Any) -> Any:
        return dispatched(*arguments)

    def set_up(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        setup_context(ctx, inputs, output)
        ctx.save_for_forward(*(value for value in inputs if isinstance(value, Tensor)))
        ctx.others = [_TENSOR if isinstance(value, Tensor) else value for value in inputs]

    def tangent(ctx: Any, *tangents: Any) -> Any:
        tensors = iter(ctx.saved_tensors)
        inputs = [next(tensors) if value is _TENSOR else value for value in ctx.others]
        return jvp(inputs, tangents)

    methods = {"forward": forward, "setup_context": set_up, "backward": backward, "jvp": tangent}
    members = {key: staticmethod(method) for key, method in methods.items()}
    _UNDER_TRANSFORMS[name] = type(
        name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True}
    )


def same_tangent(inputs: list[Any], tangents: tuple[Any, ...]) -> Tensor:
    return tangents[0].clone()


def needs_dispatcher(arguments: tuple[Any, ...]) -> bool:
    """Whether autograd, a tracer, a mode or a tensor subclass must see the call.

    The way through the dispatcher and back into Python costs as much as rounding 100,000 values.
    """
    recording = torch.is_grad_enabled()
    for argument in arguments:
        if type(argument) in _ORDINARY:
            if (recording and argument.requires_grad) or argument.is_meta or argument.is_neg():
                return True
        elif type(argument) not in _PLAIN and isinstance(argument, Tensor):
            return True
    return bool(
        torch_c.dispatch_mode_count()
        or torch_c.function_mode_count()
        or is_transformed()
        or torch_c.is_jit_tracing()
    )


_PLAIN = frozenset([type(None), int, bool, torch.dtype, Granularity])
_ORDINARY = frozenset([Tensor, torch.nn.Parameter])
_TENSOR = object()
