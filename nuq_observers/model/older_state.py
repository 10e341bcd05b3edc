"""Loads the state of a prepared model from format version 1, under which experts stayed float."""

import warnings
from typing import Any

from torch import nn

from nuq_observers._support.pickling import pickled
from nuq_observers.model.config import is_quantizer
from nuq_observers.nn import hooks, members
from nuq_observers.nn.kinds import kind_of


def accept_float_experts(prepared: nn.Module) -> None:
    if any(kind_of(module).is_stack for module in prepared.modules()):
        prepared.register_load_state_dict_pre_hook(_leave_float)


def stop_accepting(module: nn.Module) -> None:
    members.drop_load_hook(module, _leave_float)


@pickled
def _leave_float(model: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
    """The model then is the one that was saved, as if `skip` had named the experts."""
    stacks = {name: m for name, m in model.named_modules() if kind_of(m).is_stack}
    added = {
        f"{prefix}{name}.{key}.".lstrip("."): (stack, key)
        for name, stack in stacks.items()
        for key, child in stack.named_children()
        if is_quantizer(child) or key == hooks.INPUT_ENERGY
    }
    own = model.state_dict(prefix=prefix).keys()
    missing = own - state.keys()
    if not missing or missing != {key for key in own if key.startswith(tuple(added))}:
        return
    warnings.warn(
        "this state was saved while the experts were float, so they stay float. To quantize them, "
        "prepare the float model with its trained weights.",
        stacklevel=2,
    )
    for stack, key in added.values():
        hooks.remove_hooks(stack)
        vars(stack)["qconfig"] = None
        delattr(stack, key)
