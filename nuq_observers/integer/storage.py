"""An integer model as one safetensors file. docs/format.md describes it."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from nuq_observers._support import checks
from nuq_observers.integer.operators import OPERATORS, Operator, Window, narrowed
from nuq_observers.integer.tables import Table
from nuq_observers.storage import files, loading

FORMAT_VERSION = 1
_KEY = "nuq_observers_integer"
_PACKED = "weights"
Result = TypeVar("Result")


def save(
    path: files.AnyPath, shape: Sequence[int], tables: Sequence[Table], graph: Sequence[Operator]
) -> None:
    tensors: dict[str, Tensor] = {}

    def described(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = narrowed(value)
            return {"tensor": name}
        if isinstance(value, tuple):
            return [described(f"{name}.{index}", item) for index, item in enumerate(value)]
        return value

    manifest = {
        "version": FORMAT_VERSION,
        "input_shape": shape,
        "input": described("input", tables[0]),
        "output": described("output", tables[1]),
        "operators": [
            {"type": type(op).__name__}
            | {key: described(f"{index}.{key}", value) for key, value in vars(op).items()}
            for index, op in enumerate(graph)
        ],
    }
    files.write(path, tensors, {_KEY: json.dumps(manifest, separators=(",", ":"))})


def load(path: files.AnyPath, build: Callable[..., Result]) -> Result:
    """`build` checks what it gets."""
    with loading.open_shard(path) as file, loading.reading(path):
        if _KEY not in (file.metadata() or {}):
            raise ValueError("it is a safetensors file, but not one that IntegerModel.save wrote")
        manifest = json.loads(file.metadata()[_KEY])
        checks.version(manifest["version"], FORMAT_VERSION)

        def value(key: str, entry: Any) -> Any:
            if isinstance(entry, dict):
                if (tensor := file.get_tensor(entry["tensor"])).is_floating_point():
                    raise ValueError(f"{entry['tensor']} must hold integers, got {tensor.dtype}")
                return tensor.clone() if key == _PACKED else tensor.to(torch.int64, copy=True)
            if key == "windows":
                return tuple(Window(*window) for window in entry)
            return tuple(value(key, item) for item in entry) if isinstance(entry, list) else entry

        graph = []
        for entry in manifest["operators"]:
            cls = OPERATORS[entry["type"]]
            graph.append(cls(*(value(f.name, entry[f.name]) for f in dataclasses.fields(cls))))
        first, last = (Table(*value(key, manifest[key])) for key in ("input", "output"))
        try:
            return build(manifest["input_shape"], first, graph, last)
        except OverflowError as error:
            raise ValueError(str(error)) from None
