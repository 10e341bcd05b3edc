"""Reads the weights that accelerate's hooks keep on the disk or the host, without importing it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from nuq_observers.nn.forwards import SLOTS
from nuq_observers.nn.kinds import weight_names

_DISPATCH = "accelerate.big_modeling"


class Weights:
    """The values of a model's parameters and buffers, wherever they are.

    Attributes:
        device: where `fetch` puts them. With None, that is where their layers run.
    """

    def __init__(self, model: nn.Module, device: torch.device | None = None) -> None:
        self.device = device
        # The tensor is held, so that no other takes its identity.
        self._offloaded: dict[int, tuple[Tensor, Callable[[], Tensor], torch.device]] = {}
        for name, module in model.named_modules():
            for hook in filter(_offloads, _hooks(module)):
                for key, tensor in _tensors(module, hook.place_submodules):
                    if tensor.is_meta:
                        read = functools.partial(_read, hook.weights_map, name, key)
                        place = torch.device(hook.execution_device)
                        self._offloaded[id(tensor)] = tensor, read, place

    @property
    def are_offloaded(self) -> bool:
        return bool(self._offloaded)

    def home(self, tensor: Tensor) -> torch.device:
        """Where its layer runs in the model."""
        return self._offloaded[id(tensor)][2] if id(tensor) in self._offloaded else tensor.device

    def fetch(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        device = device or self.device or self.home(tensor)
        if id(tensor) in self._offloaded:
            return self._offloaded[id(tensor)][1]().to(device).to(tensor.dtype)  # Widened there.
        return tensor.detach() if tensor.is_meta else tensor.detach().to(device)


def stores(model: nn.Module) -> list[object]:
    """What holds the offloaded weights, which a copy of the model must share."""
    return [hook.weights_map for m in model.modules() for hook in _hooks(m) if _offloads(hook)]


def change(layer: nn.Module, key: str, function: Callable[[Tensor], Tensor]) -> None:
    """Applies `function` to a parameter: at once, or if it is offloaded, whenever it is read."""
    if not (parameter := getattr(layer, key)).is_meta:
        parameter.data.copy_(function(parameter.data))
    elif (hook := next(filter(_offloads, _hooks(layer)), None)) is None:
        raise ValueError(f"cannot change the {key} of a {type(layer).__name__} that has no values")
    else:
        hook.weights_map = _Changed(hook.weights_map, key, function)


@dataclasses.dataclass(eq=False)
class _Changed(Mapping[str, Tensor]):
    store: Any
    key: str
    function: Callable[[Tensor], Tensor]

    def __getitem__(self, key: str) -> Tensor:
        return self.function(self.store[key]) if key == self.key else self.store[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.store)

    def __len__(self) -> int:
        return len(self.store)


def retie(model: nn.Module) -> None:
    """A call unties the placeholders of offloaded weights. transformers has a list of the ties.

    That list follows the configuration, even where the files hold two different weights.
    """
    for module in model.modules():
        for target, source in vars(module).get("all_tied_weights_keys", {}).items():
            (owner, key), (other, other_key) = (_slot(module, name) for name in (target, source))
            own, shared = owner.get(key), other.get(other_key)
            if own is None or shared is None or own is shared:
                continue
            if not (own.is_meta and shared.is_meta):
                continue
            first, second = map(Weights(model, torch.device("cpu")).fetch, (own, shared))
            if first.is_meta or second.is_meta or first.equal(second):
                owner[key] = shared


def load_rest(model: nn.Module, packed: Collection[str]) -> dict[int, Any] | None:
    """The offloaded tensors by their identities, but for the weights of the layers in `packed`."""
    if not stores(model):
        return None
    retie(model)
    weights, loaded = Weights(model), {}
    for name, module in model.named_modules():
        for key, tensor in _tensors(module, recurse=False):
            if tensor.is_meta and not (name in packed and key in weight_names(module)):
                # A copy, so that the model does not depend on the file staying as it is.
                value = weights.fetch(tensor).clone()
                if isinstance(tensor, nn.Parameter):
                    value = nn.Parameter(value, tensor.requires_grad)
                loaded[id(tensor)] = value
    return loaded


def end(model: nn.Module, loaded: dict[int, Any]) -> None:
    """Puts in what `load_rest` gave. Hooks stay only where the model spans several devices."""
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            tensors.update({key: loaded[id(t)] for key, t in tensors.items() if id(t) in loaded})
    devices = {t.device for _, t in _tensors(model, recurse=True)}
    if len(devices) == 1:
        remove_hooks(model)
        return
    for module in model.modules():
        for hook in filter(_offloads, _hooks(module)):
            hook.offload, hook.weights_map = False, None
        if "hf_device_map" in vars(module):
            vars(module)["hf_device_map"] = {
                name.rpartition(".")[0]: t.device for name, t in _tensors(module, recurse=True)
            }


def remove_hooks(model: nn.Module) -> None:
    for module in model.modules():
        attributes = vars(module)
        attributes.pop("hf_device_map", None)
        if attributes.pop("_hf_hook", None) is not None and SLOTS[0] in attributes:
            forward = attributes["forward"] = attributes.pop(SLOTS[0])
            if getattr(forward, "__func__", None) is type(module).forward:
                del attributes["forward"]
        for key, value in list(attributes.items()):  # Its wrappers of `to` and `cuda`.
            if inspect.isfunction(value) and value.__globals__.get("__name__") == _DISPATCH:
                del attributes[key]


def _hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _offloads(hook: Any) -> bool:
    return bool(getattr(hook, "offload", False))


def _tensors(module: nn.Module, recurse: bool) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=recurse)
    yield from module.named_buffers(recurse=recurse)


def _slot(model: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    owner, _, key = name.rpartition(".")
    return model.get_submodule(owner)._parameters, key


def _read(store: Any, layer: str, key: str) -> Tensor:
    try:
        return store[key]
    except (OSError, KeyError, SafetensorError) as error:
        raise OSError(
            f"cannot read the offloaded {key} of {layer!r}: its file is missing or cut off "
            f"({error})"
        ) from error
