"""Reads a checkpoint into a float model's architecture, checking it before any kernel sees it."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from nuq_observers._support import checks
from nuq_observers.model.norms import without_norm
from nuq_observers.model.plan import LayerPlan, Plan
from nuq_observers.model.sites import INPUT, Site, layer_weights
from nuq_observers.nn import activation, forwards, hooks, members, offload, watching
from nuq_observers.nn.fused import fused_layer
from nuq_observers.nn.kinds import weight_view
from nuq_observers.nn.layers import PACKED_SUFFIX, WeightView
from nuq_observers.nn.members import tensor_slots
from nuq_observers.nn.names import join
from nuq_observers.nn.operands import OPERANDS, Operands
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.storage import files
from nuq_observers.storage.checkpoint import FORMAT_VERSION, MANIFEST_KEY

# What torch.ao's fuse_modules replaces with an Identity.
_FUSED_AWAY = (nn.modules.batchnorm._BatchNorm, nn.ReLU)
_ELSEWHERE = "It was saved from another architecture."
INDEX = "model.safetensors.index.json"


def open_shard(path: files.AnyPath) -> Any:
    files.check_source(path)
    with reading(path):
        return safe_open(path, "pt")


@contextlib.contextmanager
def open_shards(paths: Iterable[files.AnyPath]) -> Iterator[list[Any]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(open_shard(path)) for path in paths]


def shards_of(folder: files.AnyPath) -> list[Path]:
    """The weights' files in a folder of transformers."""
    if not (index := Path(folder, INDEX)).is_file():
        return list(Path(folder).glob("model.safetensors"))
    with reading(index):
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [Path(folder, name) for name in sorted(names)]


@contextlib.contextmanager
def reading(path: files.AnyPath) -> Iterator[None]:
    try:
        with torch.inference_mode(False), torch.device("cpu"):
            yield
    except SafetensorError as error:
        raise ValueError(
            f"cannot load {path}: it is cut off, or not a safetensors file ({error})"
        ) from error
    except (KeyError, IndexError, AttributeError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: its manifest is damaged ({error!r})") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error


class Reader:
    def __init__(self, shards: list[Any], key: str = MANIFEST_KEY) -> None:
        text = next(filter(None, ((shard.metadata() or {}).get(key) for shard in shards)), None)
        if text is None:
            raise ValueError("it is a safetensors file, but not one that nuq.save wrote")
        self.manifest = json.loads(text)
        checks.version(self.manifest["version"], FORMAT_VERSION)
        self.files = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118
        # The stored name behind every name.
        self.sources = {name: name for name in self.files} | self.manifest["aliases"]
        self.tensors: dict[str, Tensor] = {}
        self.weights: dict[str, PackedWeight] = {}

    def forget(self) -> None:
        """Lets go of what has been read."""
        self.tensors.clear()
        self.weights.clear()

    def build(self, model: Model) -> Model:
        if self.manifest["graph"] and not isinstance(model, torch.fx.GraphModule):
            raise ValueError("it holds an FX model: pass the result of the same prepare_fx call")
        result = copy_sharing(model, [*model.parameters(), *model.buffers()])
        if offload.stores(result):
            offload.remove_hooks(result)
        plan = self.plan(result, self.drop_fused_away(result))
        forwards.require_copyable(result, plan.layers)
        plan.apply(result)
        self.fill(result)
        return result

    def plan(
        self, model: nn.Module, unfused: bool = False, place: Callable[[str], str | None] = str
    ) -> Plan:
        """`place` gives the model's name for a module of the file, or None to leave it out."""
        plan, planned = Plan(), set()
        for name, entry in self.manifest["layers"].items():
            if (own := place(name)) is not None and (module := _module(model, own)) not in planned:
                planned.add(module)
                plan.layers[own] = self.layer(name, entry, module, unfused)
        operands, hooked = self._operands(model, plan, place), set()
        for name, entry in self.manifest["activations"].items():
            owner_name, _, attribute = name.rpartition(".")
            if (own := operands.pop(owner_name, None)) is not None:
                site = Site(own, INPUT)
            elif (own := place(owner_name)) is None or self._is_second_name(name):
                continue
            else:
                owner, side = _module(model, own), entry["side"]
                sides = ("input", "output", None) if attribute == hooks.ACTIVATION else (None,)
                checks.one_of("side", side, sides)
                if side is None:
                    _module(model, join(own, attribute))
                if (owner, attribute) in hooked:
                    continue
                hooked.add((owner, attribute))
                site = Site.of_activation(join(own, attribute), side)
            plan.activations[site] = self._checked(name, activation.read, entry)
        plan.place_activations(model, _device)
        return plan

    def _operands(
        self, model: nn.Module, plan: Plan, place: Callable[[str], str | None]
    ) -> dict[str, str]:
        """Plans the products. Returns the name that each operand will have in the model."""
        found = {}
        for name, kinds in self.manifest.get("products", {}).items():
            if (own := place(name)) is None:
                continue
            if not watching.may_multiply(_module(model, own)):
                raise ValueError(f"the model runs no products in {name!r}. {_ELSEWHERE}")
            plan.operands[own] = kinds
            for child, _ in Operands(kinds).named_children():
                found[join(name, OPERANDS, child)] = join(own, OPERANDS, child)
        return found

    def _is_second_name(self, name: str) -> bool:
        """Whether this is an operand's quantizer, in a module that the model has twice."""
        levels = f"{name}.levels"
        is_operand = name.split(".")[-3:-2] == [OPERANDS] and bool(self.manifest.get("products"))
        return is_operand and self.sources[levels] != levels

    def drop_fused_away(self, model: nn.Module) -> bool:
        """Lets a checkpoint of a fused model load into the model as its constructor makes it."""
        names = self.manifest["identities"]
        fused_away = [n for n in names if isinstance(_module(model, n, False), _FUSED_AWAY)]
        for name in fused_away:
            model.set_submodule(name, without_norm(model.get_submodule(name)))
        return bool(fused_away)

    def layer(
        self, name: str, entry: dict[str, Any], module: nn.Module, unfused: bool
    ) -> LayerPlan:
        inner = fused_layer(module)
        layer = module if inner is None else inner
        floats = layer_weights(name, layer)
        if not floats or floats.keys() != entry["weights"].keys():
            raise ValueError(
                f"it has the weights {list(entry['weights'])} for {name!r}, where the model has a "
                f"{type(layer).__name__}. {_ELSEWHERE}"
            )
        plan = LayerPlan({}, checks.flag("relu", entry["relu"]))
        for key, weight in floats.items():
            described, view = entry["weights"][key], weight_view(layer, weight)
            if WeightView.read(described) != view:
                raise ValueError(
                    f"{join(name, key)} has the shape {tuple(described['shape'])} in the file, and "
                    f"{view.shape} in the model's {type(layer).__name__}. {_ELSEWHERE}"
                )
            packed = self.weight(join(name, key + PACKED_SUFFIX), described)
            plan.weights[key] = packed.to(_device(weight))
        lacks_bias = "bias" in members.parameters(layer) and layer.bias is None
        if lacks_bias and (unfused or inner is not None) and join(name, "bias") in self.sources:
            rows = view.matrix_shape[0]
            plan.bias = torch.empty(rows, device=_device(weight), requires_grad=True)
        return plan

    def weight(self, name: str, entry: dict[str, Any]) -> PackedWeight:
        read = functools.partial(PackedWeight.read, has_rotation=f"{name}.rotation" in self.sources)
        own = self._checked(name, read, entry)
        shared = self.weights.setdefault(self.sources[f"{name}.codes"], own)
        if shared.view != own.view:
            raise ValueError(f"{name} shares its codes with a weight of another shape")
        return shared

    def _checked(self, name: str, read: Callable[..., Any], entry: dict[str, Any]) -> Any:
        try:
            return read(entry, lambda part: self.tensor(f"{name}.{part}"))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is damaged: {error}") from error

    def fill(self, model: nn.Module) -> None:
        """Gives every other parameter and buffer the file's value, with the file's ties."""
        slots = list(tensor_slots(model))
        unused = self.sources.keys() - {slot[0] for slot in slots} - set(self.manifest["transient"])
        if unused:
            raise ValueError(f"it has {min(unused)!r}, and the model does not. {_ELSEWHERE}")
        made: dict[tuple[str, bool], Tensor] = {}
        filled: dict[tuple[nn.Module, str], str] = {}
        for name, owner, key, old in slots:
            # Buffers outside the state_dict may be caches, which are there or sized by use.
            cache = members.is_transient(owner, key)
            stored_shape = self.tensor(name).shape if name in self.sources else None
            if cache and stored_shape != old.shape and not old.is_meta:
                setattr(owner, key, old.clone())
                continue
            new, source = self.tensor(name), self.sources[name]
            if filled.setdefault((owner, key), source) != source:
                raise ValueError(
                    f"the model shares the module of {name!r}, and the file does not. {_ELSEWHERE}"
                )
            is_alike = new.shape == old.shape and new.is_floating_point() == old.is_floating_point()
            if not cache and not is_alike:
                raise ValueError(
                    f"{name} is {new.dtype} {tuple(new.shape)} in the file, and {old.dtype} "
                    f"{tuple(old.shape)} in the model. {_ELSEWHERE}"
                )
            is_parameter, new = key in members.parameters(owner), new.to(_device(old))
            new = nn.Parameter(new, old.requires_grad) if is_parameter else new
            setattr(owner, key, made.setdefault((source, is_parameter), new))

    def tensor(self, name: str) -> Tensor:
        if name not in self.sources:
            raise ValueError(f"it lacks {name!r}. {_ELSEWHERE}")
        source = self.sources[name]
        if source not in self.tensors:
            # A copy, so that the model does not depend on the file staying as it is.
            self.tensors[source] = self.files[source].get_tensor(source).clone()
        return self.tensors[source]


def _module(model: nn.Module, name: str, required: bool = True) -> Any:
    try:
        return model.get_submodule(name)
    except AttributeError:
        if required:
            raise ValueError(
                f"it has a layer {name!r}, and the model does not. {_ELSEWHERE}"
            ) from None
        return None


def _device(tensor: Tensor | None) -> torch.device:
    return torch.device("cpu") if tensor is None or tensor.is_meta else tensor.device
