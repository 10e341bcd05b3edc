"""Stops an optimizer from before a model's preparation, if parameters would then never train."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers

from nuq_observers._support import interpreter
from nuq_observers.qat import FakeQuantize


class _Seen(NamedTuple):
    """A tensor as it was. A weak reference to the tensor itself would stop `swap_tensors`."""

    storage: weakref.ref[Any]
    version: int

    @classmethod
    def of(cls, tensor: Tensor | None) -> "_Seen | None":
        if type(tensor) not in (Tensor, nn.Parameter) or tensor is None:
            return None
        if tensor.layout is not torch.strided or tensor.is_inference():
            return None
        return cls(weakref.ref(tensor.untyped_storage()), tensor._version)


# By their identities, the parameters that a model came from, and their last known gradients.
_Sources = dict[int, tuple[_Seen | None, _Seen | None]]
# A model is watched until an optimizer is known to train it.
_watched = weakref.WeakKeyDictionary[nn.Module, _Sources]()
_unrelated = weakref.WeakSet[Any]()


def note_copy(model: nn.Module, copy: nn.Module) -> None:
    """`copy` may also be `model` itself, or share its parameters."""
    _watched[copy] = _watched.get(model, {}) | _as_they_are(model.parameters())
    _unrelated.clear()
    _watch_steps()


def _as_they_are(parameters: Iterable[Tensor]) -> _Sources:
    return {id(p): (_Seen.of(p), _Seen.of(p.grad)) for p in parameters if p.is_leaf}


@functools.cache
def _watch_steps() -> None:
    optimizers.register_optimizer_step_pre_hook(functools.partial(_check, False))
    optimizers.register_optimizer_step_post_hook(functools.partial(_check, True))


def _check(is_over: bool, optimizer: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not _watched or optimizer in _unrelated:
        return
    # A closure computes the gradients within the step.
    has_gradients = is_over == any(map(callable, (*args[1:], *kwargs.values())))
    held = _held_by(optimizer)
    for model, sources in list(_watched.items()):
        old = [held[key] for key in held.keys() & sources.keys()]
        if has_gradients and _is_trained(model, sources, held, old):
            _watched.pop(model, None)
        elif is_over:  # The float model may go on training for a while.
            sources |= _as_they_are(p for p in old if _is(p, sources[id(p)][0]))
    if is_over and all(held.keys().isdisjoint(sources) for sources in list(_watched.values())):
        _unrelated.add(optimizer)


def _is_trained(
    model: nn.Module, sources: _Sources, held: dict[int, Tensor], old: list[Tensor]
) -> bool:
    """`held` has the parameters of the optimizer that steps, and `old` those among `sources`."""
    if any(id(p) in held for p in model.parameters()):
        return not old or _learns(model, held)
    old = [p for p in old if _is(p, sources[id(p)][0])]
    if not old or all(p.grad is None for p in model.parameters()):
        return False
    if any(_has_new_gradient(p, sources[id(p)][1]) for p in old):
        return False
    if not _have_an_optimizer(model.parameters()):
        raise RuntimeError(
            "this optimizer holds the parameters of the original model, but the gradients "
            "went to the copy that prepare_qat or fold_batch_norm returned, so nothing would "
            "train. Build the optimizer from the copy's parameters()."
        )
    return True


def _learns(model: nn.Module, held: dict[int, Tensor]) -> bool:
    """Whether the parameters that preparation has added are known to have an optimizer."""
    quantizers = (module for module in model.modules() if isinstance(module, FakeQuantize))
    added = [p for q in quantizers for p in q.parameters() if p.requires_grad]
    if not added or any(id(p) in held for p in added):
        return True
    if all(p.grad is None for p in added):
        return False
    if not _have_an_optimizer(added):
        raise RuntimeError(
            "no optimizer holds the parameters that prepare_qat added for learn_scale or "
            "learn_levels, so they would not train. Build the optimizer from the prepared model's "
            "parameters(), or freeze them with requires_grad_(False)."
        )
    return True


def _held_by(optimizer: Any) -> dict[int, Tensor]:
    groups = getattr(optimizer, "param_groups", ())  # Its constructor may have failed.
    return {id(p): p for group in groups for p in group["params"]}


def _have_an_optimizer(parameters: Iterable[Tensor]) -> bool:
    """It may be one that has not stepped yet."""
    keys = set(map(id, parameters))
    return bool(interpreter.instances(optimizers.Optimizer, lambda o: bool(keys & {*_held_by(o)})))


def _is(tensor: Tensor, seen: _Seen | None) -> bool:
    now = _Seen.of(tensor)
    return seen is not None and now is not None and now.storage() is seen.storage()


def _has_new_gradient(parameter: Tensor, before: _Seen | None) -> bool:
    if (gradient := parameter.grad) is None or before is None or not _is(gradient, before):
        return gradient is not None
    return gradient._version != before.version and bool(gradient.any())
