"""Stops an optimizer that holds a model's parameters while its copy is the one being trained."""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import optimizer as optimizers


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


# For each copy, the parameters that it came from and their gradients then, by their identities.
_sources = weakref.WeakKeyDictionary[nn.Module, dict[int, tuple[_Seen | None, _Seen | None]]]()
_cleared = weakref.WeakSet[Any]()


def note_copy(model: nn.Module, copy: nn.Module) -> None:
    if copy is not model:
        own = {id(p): (_Seen.of(p), _Seen.of(p.grad)) for p in model.parameters() if p.is_leaf}
        _sources[copy] = _sources.get(model, {}) | own
        _cleared.clear()
        _watch_steps()


@functools.cache
def _watch_steps() -> None:
    optimizers.register_optimizer_step_pre_hook(functools.partial(_check, False))
    optimizers.register_optimizer_step_post_hook(functools.partial(_check, True))


def _check(is_over: bool, optimizer: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _cleared:
        return
    # A closure computes the gradients within the step.
    if is_over != any(map(callable, (*args[1:], *kwargs.values()))):
        return
    held = {id(p): p for group in optimizer.param_groups for p in group["params"]}
    is_clear = True
    for copy, sources in list(_sources.items()):
        old = [key for key in held.keys() & sources.keys() if _is(held[key], sources[key][0])]
        if not old or any(_has_new_gradient(held[key], sources[key][1]) for key in old):
            continue
        if any(id(p) in held for p in copy.parameters()):
            continue
        if any(p.grad is not None for p in copy.parameters()):
            raise RuntimeError(
                "this optimizer holds the parameters of the original model, but the gradients "
                "went to the copy that prepare_qat or fold_batch_norm returned, so nothing would "
                "train. Build the optimizer from the copy's parameters()."
            )
        is_clear = False
    if is_clear:
        _cleared.add(optimizer)


def _is(tensor: Tensor, seen: _Seen | None) -> bool:
    now = _Seen.of(tensor)
    return seen is not None and now is not None and now.storage() is seen.storage()


def _has_new_gradient(parameter: Tensor, before: _Seen | None) -> bool:
    if (gradient := parameter.grad) is None or before is None or not _is(gradient, before):
        return gradient is not None
    return gradient._version != before.version and bool(gradient.any())
