"""Reads the tensors of a GGUF file, whoever wrote it, to list them or to measure the model."""

import dataclasses
import json
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn

from nuq_observers._support import checks
from nuq_observers.model.plan import LayerPlan, Plan
from nuq_observers.nn import history, offload
from nuq_observers.nn.history import History
from nuq_observers.nn.layers import WeightView
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import Model, copy_sharing
from nuq_observers.packed import PackedTensor
from nuq_observers.storage import files
from nuq_observers.targets.gguf import header
from nuq_observers.targets.gguf.architectures import Layout
from nuq_observers.targets.gguf.blocks import TYPES
from nuq_observers.targets.gguf.writing import EMBEDDING, HEAD, STEPS_KEY


@dataclasses.dataclass
class Stored:
    """One tensor. Its data is still on the disk."""

    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    data: np.ndarray

    def packed(self, rows: Any = slice(None)) -> PackedTensor | None:
        """None if its type has no preset."""
        kind = TYPES.get(self.type.name.lower())
        if kind is None or self.data.ndim < 2:
            return None
        return kind.from_bytes(torch.tensor(self.data).flatten(0, -2)[rows])

    def values(self, rows: Any) -> Tensor:
        try:
            return torch.tensor(gguf.dequantize(self.data, self.type)).view(self.shape)[rows]
        except NotImplementedError as error:
            raise ValueError(f"the gguf package cannot decode {self.type.name}") from error


def contents(path: files.AnyPath) -> tuple[dict[str, Stored], list[dict[str, Any]]]:
    """The tensors, and if we wrote the file, the tally of the steps that made them."""
    stored, fields = _read(path)
    with checks.loading(str(path)):
        history.in_words(steps := json.loads(fields.get(STEPS_KEY, "[]")))
    return stored, steps


def _read(path: files.AnyPath) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The tensors, and the fields of the metadata."""
    files.check_source(path)
    try:
        tensors, fields = header.parse(np.memmap(path, mode="r"))
    except ValueError as error:
        raise ValueError(f"cannot load {path}: it is cut off, or not GGUF ({error})") from error
    return {name: Stored(*parts) for name, parts in tensors.items()}, fields


def load(model: Model, path: files.AnyPath, streams: bool = False) -> Model:
    """A float32 model with the file's weights. `model` gives the architecture, and is unchanged.

    With `streams`, a block's Linear whose type has no preset is decoded anew for each call.
    """
    layout = Layout(model.config)
    stored, fields = _read(path)
    _require_same_settings(path, fields, stored, layout)
    result = copy_sharing(model, [*model.parameters(), *model.buffers()])
    offload.remove_hooks(result)
    plan, read = Plan(), dict[str, Any]()
    for name, old in list(result.named_parameters(remove_duplicate=False)):
        key = layout.tensor_name(name)
        key = EMBEDDING if key == HEAD and key not in stored else key
        if key not in stored or stored[key].shape != old.shape:
            raise ValueError(
                f"{path} has no {key} of the shape {tuple(old.shape)}: it holds another model"
            )
        layer, _, attribute = name.rpartition(".")
        if key not in read:
            order = layout.row_order(key, len(old))
            rows = order.argsort() if torch.is_tensor(order) else order
            is_inner = old.dim() == 2 and key not in (EMBEDDING, HEAD)
            if streams and is_inner and stored[key].type.name.lower() not in TYPES:
                read[key] = _decode_for_calls(result.get_submodule(layer), stored[key], rows)
            else:
                read[key] = _weight(stored[key], rows).to("cpu" if old.is_meta else old.device)
        if isinstance(read[key], PackedWeight):
            plan.layers[layer] = LayerPlan({attribute: read[key]})
        else:
            setattr(result.get_submodule(layer), attribute, nn.Parameter(read[key], False))
    if unused := stored.keys() - read.keys() - layout.own_tensors().keys():
        raise ValueError(f"{path} has {min(unused)}, and the model does not: it holds another one")
    plan.apply(result)
    return result


def _require_same_settings(
    path: files.AnyPath, fields: dict[str, Any], stored: dict[str, Stored], layout: Layout
) -> None:
    pairs: dict[str, tuple[Any, Any]] = {
        key: (fields.get(key), own) for key, own in layout.settings().items()
    }
    for key, own in layout.own_tensors().items():
        pairs[key] = (
            stored[key].values(slice(None)).numpy() if key in stored else None,
            own.tolist(),
        )
    for key, (theirs, own) in pairs.items():
        are_numbers = not any(value is None or isinstance(value, str) for value in (theirs, own))
        if not (np.allclose(theirs, own, 1e-4, 0) if are_numbers else np.array_equal(theirs, own)):
            raise ValueError(
                f"{key} is {theirs} in {path}, and {own} in the model: it holds another one"
            )


def _decode_for_calls(layer: nn.Module, stored: Stored, rows: Any) -> Tensor:
    """Returns what the layer holds between calls."""

    def decode(layer: Any, args: Any) -> None:
        layer.weight.data = stored.values(rows).to(layer.weight)

    def forget(layer: Any, args: Any, output: Any) -> None:
        layer.weight.data = layer.weight.new_empty(0)

    layer.register_forward_pre_hook(decode)
    layer.register_forward_hook(forget)
    return torch.empty(0, device="cpu")


def _weight(stored: Stored, rows: Any) -> Tensor | PackedWeight:
    if (matrix := stored.packed(rows)) is None:
        return stored.values(rows)
    return PackedWeight(matrix, WeightView(stored.shape), History(stored.type.name))
