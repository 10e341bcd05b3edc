"""Writes a converted model as one safetensors file. docs/format.md describes it."""

import json
import os
from typing import Any

import torch
from torch import nn

from nuq_observers import packed
from nuq_observers._support import checks
from nuq_observers.model import products
from nuq_observers.model.config import is_quantizer
from nuq_observers.model.sites import FORWARD, activation_site
from nuq_observers.nn import ActivationQuantizer, PackedLayer, activation, members
from nuq_observers.nn.layers import PACKED_SUFFIX
from nuq_observers.nn.members import tensor_slots
from nuq_observers.nn.names import join
from nuq_observers.nn.offload import Weights
from nuq_observers.nn.packed import packed_weights
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.storage import files

FORMAT_VERSION = 3
MANIFEST_KEY = "nuq_observers"
# The tensors that a packed weight or an activation quantizer may have.
PARTS = *packed.PARTS, "rotation", "column_scale", *activation.EQUALIZATION
# In a transformers folder. transformers lists this key when it fails on the stubs of weights.
HINT = "import nuq_observers.hf before loading this model"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Saves a converted model as one safetensors file, for `load`.

    The file appears whole or not at all. Tied tensors are stored once.
    """
    checks.module("model", model)
    files.check_target(path)
    manifest = describe(model) | {"aliases": aliases(model)}
    source = Weights(model)
    tensors = {
        name: source.fetch(tensor, torch.device("cpu"))
        for name, _, _, tensor in tensor_slots(model)
        if name not in manifest["aliases"]
    }
    files.write(path, tensors, {MANIFEST_KEY: json.dumps(manifest, separators=(",", ":"))})


def describe(model: nn.Module) -> dict[str, Any]:
    layers, activations, identities = {}, {}, []
    for name, module in model.named_modules(remove_duplicate=False):
        if is_quantizer(module):
            raise ValueError(
                f"the model still has an observer at {name!r}: call nuq.convert first. To resume "
                "training later, save its state_dict()."
            )
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(
                f"cannot save {name!r}: it has extra state, which need not be a tensor"
            )
        if isinstance(module, PackedLayer):
            layers[name] = describe_layer(packed_weights(module), module.fused_relu)
        elif isinstance(module, ActivationQuantizer):
            site = activation_site(model, name)
            side = site.operand if site.operation == FORWARD else None
            activations[name] = {"side": side, **activation.describe(module)}
        elif type(module) is nn.Identity or _may_be_rest_of_norm(module):
            identities.append(name)
    if not layers and not activations:
        raise ValueError("the model has no quantized layer: call nuq.convert or nuq.quantize_model")
    return {
        "version": FORMAT_VERSION,
        "layers": layers,
        "activations": activations,
        "products": products.layout(model),
        "identities": identities,
        "graph": isinstance(model, torch.fx.GraphModule),
        "transient": [
            name for name, owner, key, _ in tensor_slots(model) if members.is_transient(owner, key)
        ],
    }


def _may_be_rest_of_norm(module: nn.Module) -> bool:
    """`without_norm` keeps the names of the children, where a Sequential usually has numbers."""
    return type(module) is nn.Sequential and "0" not in members.children(module)


def describe_layer(weights: dict[str, PackedWeight], fused_relu: bool) -> dict[str, Any]:
    return {"weights": {key: own.describe() for key, own in weights.items()}, "relu": fused_relu}


def tensor_names(manifest: dict[str, Any]) -> set[str]:
    """The names that the packed weights and activation quantizers of a manifest may have."""
    weights = (
        join(name, key + PACKED_SUFFIX)
        for name, layer in manifest["layers"].items()
        for key in layer["weights"]
    )
    return {f"{owner}.{part}" for owner in (*weights, *manifest["activations"]) for part in PARTS}


def bookkeeping(manifest: dict[str, Any]) -> set[str]:
    """The names in a file that are no float tensor of the model's own."""
    stubs = (join(name, key) for name, own in manifest["layers"].items() for key in own["weights"])
    return {*tensor_names(manifest), *stubs, *manifest["transient"], HINT}


def aliases(model: nn.Module) -> dict[str, str]:
    """The first name of a tensor, for each of its other names."""
    first: dict[int, str] = {}
    names = {name: first.setdefault(id(tensor), name) for name, _, _, tensor in tensor_slots(model)}
    return {name: source for name, source in names.items() if name != source}
