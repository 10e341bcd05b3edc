"""Cheap copies of a model's structure, and the plain model inside DDP or FSDP2."""

import copy
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nuq_observers.nn import forwards, offload
from nuq_observers.nn.layers import shallow_copy
from nuq_observers.nn.names import lineage
from nuq_observers.nn.rounding import RoundedForward
from nuq_observers.nn.watching import WatchedForward

Model = TypeVar("Model", bound=nn.Module)
_SHARED = set(vars(nn.Module())) - {"_modules", "_buffers"}


def copy_sharing(
    model: Model, shared: Iterable[object] = (), stand_ins: dict[int, Any] | None = None
) -> Model:
    """A deep copy of `model` that holds the very objects in `shared`.

    Args:
        stand_ins: what takes the place of other objects, by their identities.
    """
    # Pruning and weight_norm leave computed weights behind, which deepcopy refuses.
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach() for t in attributes if isinstance(t, Tensor) and not t.is_leaf}
    shared = [*shared, *offload.stores(model)]
    result = copy.deepcopy(model, memo | {id(item): item for item in shared} | (stand_ins or {}))
    for original, twin in zip(model.modules(), result.modules(), strict=True):
        forwards.rebind(twin, original)
    return result


def beside(model: Model, other: nn.Module) -> Model:
    """`model`, or a copy, with each layer on the device where `other` runs that layer."""
    wanted, present = _devices(other), _devices(model)
    moves = {}
    for name, _ in model.named_modules():
        moves[name] = next((wanted[path] for path in (*lineage(name), "") if path in wanted), None)
    if all(moves[name] in (None, device) for name, device in present.items()):
        return model
    if offload.Weights(model).are_offloaded:
        return model  # Its hooks bring each input to its layer.
    twin = copy_sharing(model)
    for name, module in twin.named_modules():
        if not name or moves[name] != moves[name.rpartition(".")[0]]:
            module.to(moves[name])
    return twin


def _devices(model: nn.Module) -> dict[str, torch.device]:
    """Where each module that holds any tensor has its first one."""
    weights, found = offload.Weights(model), dict[str, torch.device]()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        for path in (*lineage(name)[1:], ""):
            found.setdefault(path, weights.home(tensor))
    return {path: device for path, device in found.items() if device.type != "meta"}


def own_containers(module: Model, cls: type | None = None) -> Model:
    """A module with the same contents, in lists and dicts of its own."""
    twin: Any = object.__new__(cls or type(module))
    for key, value in vars(module).items():
        vars(twin)[key] = copy.copy(value) if isinstance(value, list | dict | set) else value
        if isinstance(value, RoundedForward | WatchedForward):
            vars(twin)[key] = value.bound_to(twin)
    return twin


def note_keepers(model: nn.Module) -> set[nn.Module]:
    """The modules on which a forward pass may keep notes, and those around them."""
    own = {m for m in model.modules() if not type(m).__module__.startswith("torch.nn.")}
    own |= {m for m in model.modules() if isinstance(m, nn.RNNBase) or "forward" in vars(m)}
    return {m for m in model.modules() if not own.isdisjoint(m.modules())}


def with_own_attributes(module: Any, keepers: set[nn.Module], copies: dict[Any, Any]) -> Any:
    """A copy for one of several passes. It shares the dicts of parameters, where weights swap."""
    if module in keepers and module not in copies:
        copies[module] = twin = shallow_copy(module)
        for key, value in vars(module).items():
            if isinstance(value, list | dict | set) and key not in _SHARED:
                vars(twin)[key] = copy.copy(value)
            elif isinstance(value, WatchedForward):
                vars(twin)[key] = value.bound_to(twin)
        for name, child in module._modules.items():
            twin._modules[name] = with_own_attributes(child, keepers, copies)
    return copies.get(module, module)


def unwrapped(model: Any) -> Any:
    """`model` without DDP, torch.compile or FSDP2. Sharded weights are gathered from all ranks."""
    while isinstance(model, nn.parallel.DistributedDataParallel) or (
        isinstance(model, nn.Module) and "_orig_mod" in model._modules
    ):
        (model,) = model.children()
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not isinstance(model, nn.Module):
        return model
    sharded = [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]
    for module in sharded:
        module.reshard()
    return _gathered(model, sharded, {}) if sharded else model


def _gathered(item: Any, sharded: list[Any], copies: dict[int, Any]) -> Any:
    if item is None or id(item) in copies:
        return copies.get(id(item))
    if isinstance(item, Tensor):
        if hasattr(item, "full_tensor"):
            copies[id(item)] = nn.Parameter(item.detach().full_tensor(), item.requires_grad)  # type: ignore[attr-defined]
        return copies.get(id(item), item)
    # FSDP2 gives a module a class whose bases are its own and the original.
    twin = own_containers(item, type(item).__bases__[-1] if item in sharded else None)
    copies[id(item)] = twin
    for members in (twin._parameters, twin._modules):
        members.update({key: _gathered(member, sharded, copies) for key, member in members.items()})
    of_calls = twin._forward_pre_hooks, twin._forward_hooks
    for hooks in (*of_calls, twin._state_dict_pre_hooks, twin._load_state_dict_pre_hooks):
        for key in [key for key, hook in hooks.items() if _is_fsdps(getattr(hook, "hook", hook))]:
            del hooks[key]
    for key in [key for key in vars(twin) if key.startswith(("__composable", "_is_fsdp", "_fsdp"))]:
        del vars(twin)[key]
    return twin


def _is_fsdps(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.")
