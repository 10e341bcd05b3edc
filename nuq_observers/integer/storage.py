"""An integer model as a manifest and tensors. docs/format.md describes them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nuq_observers._support import checks
from nuq_observers.integer import operators
from nuq_observers.integer.operators import Graph, Operator, Requantizer
from nuq_observers.integer.operators.base import check_tensor, narrowed
from nuq_observers.integer.operators.requantizer import MAX_BIAS
from nuq_observers.integer.tables import Table

FORMAT_VERSION = 2
Read = Callable[[str], Tensor]


def described(graph: Graph) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    inputs = [(codes.shape, own) for codes, own in zip(graph.tensors, graph.inputs, strict=False)]
    manifest = {
        "version": FORMAT_VERSION,
        "inputs": _described(tuple(inputs), "inputs", tensors),
        "outputs": _described(tuple(graph.outputs), "outputs", tensors),
        "operators": [
            {"type": type(op).__name__}
            | {key: _described(own, f"{index}.{key}", tensors) for key, own in vars(op).items()}
            for index, op in enumerate(graph.operators)
        ],
    }
    return manifest, tensors


def restored(manifest: dict[str, Any], read: Read) -> tuple[Any, list[Operator], Any]:
    """The arguments of `IntegerModel`, not yet checked."""
    checks.version(manifest["version"], FORMAT_VERSION)
    graph = []
    for entry in manifest["operators"]:
        fields = {key: _stored(own, key, read) for key, own in entry.items()}
        graph.append(_operator(operators.OPERATORS[entry["type"]], fields, manifest["version"]))
    if manifest["version"] == 1:
        ends = [[manifest["input_shape"], manifest["input"]]], [[len(graph), manifest["output"]]]
    else:
        ends = manifest["inputs"], manifest["outputs"]
    inputs, outputs = ([(n, Table(*own)) for n, own in _stored(end, "", read)] for end in ends)
    return inputs, graph, outputs


def of_older_pickle(state: dict[str, Any]) -> tuple[Any, list[Operator], Any]:
    """Release 0.2 pickled a model's attributes, with the operators of version 1."""
    graph = [_operator(type(op), vars(op), 1) for op in state["_operators"]]
    first, last = state["_tables"]
    return [(state["input_shape"], first)], graph, [(len(graph), last)]


def _operator(cls: Any, fields: dict[str, Any], version: int) -> Operator:
    if issubclass(cls, operators.Accumulator) and version == 1:
        signs, bias, thresholds = fields["signs"], fields["bias"], fields["thresholds"]
        check_tensor("signs", signs, (len(thresholds),), -1, 1)
        check_tensor("bias", bias, (len(thresholds),), -(2**31), 2**31)
        # The bias now comes before the sign. What it cannot take moves the thresholds.
        own = (signs * bias).clamp(-MAX_BIAS, MAX_BIAS)
        moved = (thresholds - (bias - signs * own)[:, None]).clamp(1 - 2**31, 2**31 - 1)
        requantizer = Requantizer.comparing(signs, moved)._replace(bias=own)
        fields = fields | {"requantizer": requantizer, "factors": ()}
    return cls(*(fields[field.name] for field in dataclasses.fields(cls)))


def _described(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Its entry in the manifest. Its tensors join `tensors`."""
    if isinstance(value, Tensor):
        tensors[name] = narrowed(value)
        return {"tensor": name}
    if isinstance(value, tuple):
        return [_described(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
    return value


def _stored(entry: Any, key: str, read: Read) -> Any:
    """What `_described` was given. Only the packed weights stay narrow."""
    if isinstance(entry, dict):
        if (tensor := read(entry["tensor"])).is_floating_point():
            raise ValueError(f"{entry['tensor']} must hold integers, got {tensor.dtype}")
        return tensor.clone() if key == "weights" else tensor.to(torch.int64, copy=True)
    if key == "windows":
        return tuple(operators.Window(*window) for window in entry)
    if key == "requantizer":
        return Requantizer(*_stored(entry, "", read))
    return tuple(_stored(item, key, read) for item in entry) if isinstance(entry, list) else entry
