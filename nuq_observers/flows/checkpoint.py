"""Writes a converted model as one safetensors file. docs/format.md describes it."""

import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import _checks
from nuq_observers.flows import files
from nuq_observers.flows.config import is_quantizer
from nuq_observers.nn import ActivationQuantizer, PackedLayer, hooks
from nuq_observers.nn.layers import PACKED_SUFFIX
from nuq_observers.nn.names import join
from nuq_observers.nn.offload import Weights
from nuq_observers.nn.packed import packed_weights
from nuq_observers.nn.packed_weight import PackedWeight

FORMAT_VERSION = 2
MANIFEST_KEY = "nuq_observers"
# The tensors that a packed weight or an activation quantizer may have.
PARTS = "codes", "levels", "scale", "tensor_scale", "rotation", "column_scale"
# In a transformers folder. transformers lists this key when it fails on the stubs of weights.
HINT = "import nuq_observers.hf before loading this model"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Saves a converted model as one safetensors file, for `load`.

    The file appears whole or not at all. Tied tensors are stored once.
    """
    _checks.module("model", model)
    files.check_target(path)
    manifest = describe(model) | {"aliases": aliases(model)}
    source = Weights(model)
    tensors = {
        name: source.fetch(tensor, torch.device("cpu"))
        for name, _, _, tensor in tensor_slots(model)
        if name not in manifest["aliases"]
    }
    files.write(path, tensors, {MANIFEST_KEY: json.dumps(manifest, separators=(",", ":"))})


def tensor_slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """(name, owner, attribute, tensor) for every name of every parameter and buffer."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield join(prefix, key), module, key, tensor


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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
            owner, _, attribute = name.rpartition(".")
            side = hooks.activation_side(model.get_submodule(owner))
            activations[name] = _describe_activation(
                module, side if attribute == hooks.ACTIVATION else None
            )
        elif type(module) is nn.Identity:
            identities.append(name)
    if not layers and not activations:
        raise ValueError("the model has no quantized layer: call nuq.convert or nuq.quantize_model")
    return {
        "version": version_for(layers),
        "layers": layers,
        "activations": activations,
        "identities": identities,
        "graph": isinstance(model, torch.fx.GraphModule),
        "transient": [
            name
            for name, owner, key, _ in tensor_slots(model)
            if key in owner._non_persistent_buffers_set
        ],
    }


def version_for(layers: dict[str, Any]) -> int:
    """Only experts and column scales need version 2. Earlier releases read all other files."""
    weights = (weight for layer in layers.values() for weight in layer["weights"].values())
    return 1 + any(weight.keys() & {"is_stack", "has_column_scale"} for weight in weights)


def describe_layer(packed: dict[str, PackedWeight], fused_relu: bool) -> dict[str, Any]:
    weights = {
        key: {
            "shape": weight.view.shape,
            "transposed_groups": weight.view.transposed_groups,
            "dtype": _dtype_name(weight.dtype),
            "axis": weight.axis,
            "group_size": weight.group_size,
            "method": weight.method,
        }
        | ({"is_stack": True, "note": weight.note} if weight.view.is_stack else {})
        | ({} if weight.column_scale is None else {"has_column_scale": True})
        for key, weight in packed.items()
    }
    return {"weights": weights, "relu": fused_relu}


def _describe_activation(quantizer: ActivationQuantizer, side: str | None) -> dict[str, Any]:
    return {
        "side": side,
        "static": quantizer.scale is not None,
        "axis": quantizer.axis,
        "group_size": quantizer.group_size,
        "scale_dtype": _dtype_name(quantizer.scale_dtype),
        "clip": quantizer.clip,
        "signed": quantizer.signed,
    }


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
