"""Tells a module in `eval()` whether the model around it is being trained."""

import inspect

from torch import nn

from nuq_observers._support import ao


def is_training_pass() -> bool:
    """Whether the outermost module that is now being called has a layer that trains.

    torch.ao's flows tell a quantizer nothing of its model, so only the call stack can.
    """
    frame, outermost = inspect.currentframe(), None
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            outermost = frame
        frame = frame.f_back
    model = outermost and outermost.f_locals.get("self")
    return isinstance(model, nn.Module) and has_training_layer(model)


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
