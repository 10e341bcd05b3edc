"""Tells a module of the pass around it: whether its model is being trained, and who is running."""

import weakref

import torch
from torch import nn

from nuq_observers._support import ao
from nuq_observers._support.interpreter import callers, method_owners

_CALLS, _SWITCHES = ({(nn.Module.__module__, name)} for name in ("_call_impl", "train"))
# For each observer, the model whose mode tells training from validation.
_models = weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]()


def note_model(model: nn.Module, part: nn.Module) -> None:
    for module in part.modules():
        if isinstance(module, ao.ObserverBase):
            _models[module] = weakref.ref(model)


def note_switching_model(observer: nn.Module) -> None:
    """A copy or a pickle of a model, or a wrapper, shows itself by its `train()` or `eval()`."""
    known, models = model_of(observer), [f.f_locals["self"] for f in callers(_SWITCHES)]
    if models and (known is None or any(model is known for model in models)):
        _models[observer] = weakref.ref(models[-1])


def model_of(observer: nn.Module) -> nn.Module | None:
    return _models[observer]() if observer in _models else None


def is_training_pass(observer: nn.Module) -> bool:
    """Whether a layer trains in the observer's model, or in the outermost module being called."""
    calls = callers(_CALLS)
    names = calls[-1].f_locals if calls else {}
    # The answers last as long as that call, or each layer would search the whole model.
    answers = names["nuq answers"] = names.get("nuq answers", {})
    for model in (names.get("self"), model_of(observer)):
        if model is None:
            continue
        if id(model) not in answers:
            answers[id(model)] = has_training_layer(model)
        if answers[id(model)]:
            _models[observer] = weakref.ref(model)  # Its `eval()` is enough for validation.
            return True
    return False


def passes_hooks_by(layer: nn.Module) -> bool:
    """Whether its `forward` was called directly, and so its input is not in its weight's units."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return all(call.f_locals["self"] is not layer for call in callers(_CALLS)[:1])


def is_read_by_another(layer: nn.Module) -> bool:
    """Whether a method of some other module is asking, such as a `forward` or a `decode`."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return next((m for m in method_owners() if isinstance(m, nn.Module)), layer) is not layer


def has_training_layer(module: nn.Module) -> bool:
    """Dropout does not count, since some validation leaves it on."""
    if module.training and any(
        p is not None and p.requires_grad for p in module._parameters.values()
    ):
        return True
    return any(
        child is not None
        and not isinstance(child, ao.FakeQuantizeBase)
        and has_training_layer(child)
        for child in module._modules.values()
    )
