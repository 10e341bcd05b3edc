"""Writes a converted model as one safetensors file. docs/format.md describes it."""

import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from nuq_observers.flows.config import is_quantizer
from nuq_observers.nn import ActivationQuantizer, PackedLayer, hooks
from nuq_observers.nn.layers import PACKED_SUFFIX
from nuq_observers.nn.packed import packed_weights

FORMAT_VERSION = 1
MANIFEST_KEY = "nuq_observers"
# The tensors that a packed weight or an activation quantizer may have.
PARTS = "codes", "levels", "scale", "tensor_scale", "rotation"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Saves a converted model. The file appears whole or not at all, and tied tensors once."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {path}: it is a folder")
    manifest = describe(model) | {"aliases": aliases(model)}
    tensors = _distinct_tensors(model, manifest["aliases"])
    metadata = {"format": "pt", MANIFEST_KEY: json.dumps(manifest, separators=(",", ":"))}

    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        save_file(tensors, partial, metadata)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)  # safetensors would leave it readable by its owner alone.
        partial.replace(target)
    except SafetensorError as error:
        raise OSError(f"cannot save to {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def tensor_slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """(name, owner, attribute, tensor) for every name of every parameter and buffer."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield join(prefix, key), module, key, tensor


def join(*names: str) -> str:
    return ".".join(filter(None, names))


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
            layers[name] = _describe_layer(module)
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
        "version": FORMAT_VERSION,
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


def _describe_layer(layer: PackedLayer) -> dict[str, Any]:
    weights = {
        key: {
            "shape": weight.view.shape,
            "transposed_groups": weight.view.transposed_groups,
            "dtype": _dtype_name(weight.dtype),
            "axis": weight.axis,
            "group_size": weight.group_size,
            "method": weight.method,
        }
        for key, weight in packed_weights(layer).items()
    }
    return {"weights": weights, "relu": layer.fused_relu}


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


def aliases(model: nn.Module) -> dict[str, str]:
    """The first name of a tensor, for each of its other names."""
    first: dict[int, str] = {}
    names = {name: first.setdefault(id(tensor), name) for name, _, _, tensor in tensor_slots(model)}
    return {name: source for name, source in names.items() if name != source}


def _distinct_tensors(model: nn.Module, other_names: dict[str, str]) -> dict[str, Tensor]:
    tensors, storages = {}, set()
    for name, _, _, tensor in tensor_slots(model):
        if tensor.is_meta:
            raise ValueError(f"cannot save {name!r}: it is on the meta device, and has no values")
        if name in other_names:
            continue
        stored = tensor.detach().cpu().contiguous()
        address = stored.untyped_storage().data_ptr()
        # safetensors refuses two views of one storage.
        tensors[name] = stored.clone() if address in storages else stored
        storages.add(address)
    return tensors
