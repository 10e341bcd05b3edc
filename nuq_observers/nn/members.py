"""The members of `nn.Module` that have no public form. Outside `nn`, only the adapters use them."""

import collections
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from nuq_observers.nn.names import join


def parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own dict. Writing to it passes every hook and check by, as do the next two."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_transient(module: nn.Module, key: str) -> bool:
    """Whether a buffer is left out of the state_dict."""
    return key in module._non_persistent_buffers_set


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def drop_load_hook(module: nn.Module, unwanted: Any) -> None:
    own = module._load_state_dict_pre_hooks
    for key in [key for key, hook in own.items() if getattr(hook, "hook", None) is unwanted]:
        del own[key]


def drop_state_hook(module: nn.Module, unwanted: Any) -> None:
    own = module._state_dict_hooks
    for key in [key for key, hook in own.items() if hook is unwanted]:
        del own[key]


def parameter_owners(model: nn.Module) -> collections.Counter[int]:
    """How many times the model's modules hold each parameter, by its identity."""
    return collections.Counter(id(p) for m in model.modules() for p in m._parameters.values())


def tensor_slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """(name, owner, attribute, tensor) for every name of every parameter and buffer."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield join(prefix, key), module, key, tensor
