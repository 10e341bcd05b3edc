"""`nuq inspect`: what a saved model holds. It needs no architecture, and reads layer by layer."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from nuq_observers._support import checks, extras
from nuq_observers._support.records import Records
from nuq_observers.cli import page, paths
from nuq_observers.nn import history
from nuq_observers.nn.layers import PACKED_SUFFIX
from nuq_observers.nn.names import join
from nuq_observers.packed import PackedTensor
from nuq_observers.storage import checkpoint, files, loading
from nuq_observers.targets import compressed_tensors

Record = dict[str, Any]


def run(options: argparse.Namespace) -> dict[str, Any]:
    path = options.path
    if options.html is not None:
        paths.check_output(options.html, options.force, path)
    layers, steps = _gguf_layers(path) if paths.is_gguf(path) else _safetensors_layers(path)
    weights, size = (sum(layer[key] for layer in layers) for key in ("weights", "bytes"))
    result = {
        "path": str(path),
        "bytes": paths.size_of(path),
        "weights": weights,
        "bits_per_weight": 8 * size / max(weights, 1),
        "steps": steps,
        "layers": layers,
    }
    if options.html is not None:
        with files.replacing(options.html) as partial:
            partial.write_text(page.render(result, _total(result)), "utf-8", "backslashreplace")
    return result


def describe(result: dict[str, Any]) -> str:
    table = _Table(layer | {"shape": page.shape(layer)} for layer in result["layers"])
    table.total, table.steps = _total(result), result["steps"]
    return repr(table)


class _Table(Records):
    total = ""
    steps: list[Record]
    _columns = (
        ("name", "tensor", ""),
        ("format", "format", ""),
        ("shape", "shape", ""),
        ("bits_per_weight", "bits", ".2f"),
        ("bytes", "bytes", ","),
    )

    def _remarks(self) -> list[str]:
        return history.in_words(self.steps)

    def _total(self) -> str:
        return self.total


def _total(result: dict[str, Any]) -> str:
    return (
        f"{len(result['layers'])} tensors hold {result['weights']:,} weights, at "
        f"{result['bits_per_weight']:.2f} bits each. "
        f"On disk that is {paths.megabytes(result['bytes'])}."
    )


def _record(
    name: str, kind: str, shape: tuple[int, ...], size: int, matrix: PackedTensor | None = None
) -> Record:
    """With a table for each channel, the levels are the means of those tables."""
    count = math.prod(shape)
    record = {"name": name, "format": kind, "shape": list(shape), "weights": count, "bytes": size}
    record |= {"bits_per_weight": 8 * size / max(count, 1), "levels": None, "code_counts": None}
    if matrix is not None:
        levels = torch.atleast_2d(matrix.levels).mean(0)
        counts = matrix.codes().flatten().bincount(minlength=len(levels))
        record |= {"levels": levels.tolist(), "code_counts": counts.tolist()}
    return record


def _gguf_layers(path: Path) -> tuple[list[Record], list[Record]]:
    with extras.required("gguf"):
        from nuq_observers.targets.gguf import reading

    tensors, steps = reading.contents(path)
    records = [
        _record(n, t.type.name, t.shape, t.data.nbytes, t.packed()) for n, t in tensors.items()
    ]
    return records, steps


def _safetensors_layers(path: Path) -> tuple[list[Record], list[Record]]:
    if not (names := loading.shards_of(path) if path.is_dir() else [path]):
        raise FileNotFoundError(f"{path} holds no model.safetensors")
    records, histories = [], []
    with loading.open_shards(names) as shards, loading.reading(path):
        owners = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118
        if any(checkpoint.MANIFEST_KEY in (shard.metadata() or {}) for shard in shards):
            reader = loading.Reader(shards)
            for name, weight in _packed_weights(reader):
                kind = f"{weight.matrix.bits}-bit {weight.history.method}"
                records.append(_record(name, kind, weight.view.shape, weight.nbytes, weight.matrix))
                histories.append(weight.history)
            for name in checkpoint.bookkeeping(reader.manifest):
                owners.pop(name, None)
        steps = history.tally(histories)
        if description := compressed_tensors.description_of(path):
            history.in_words(steps := description.get(compressed_tensors.STEPS_KEY, []))
            for name, kind, size, matrix in compressed_tensors.take_layers(description, owners):
                records.append(_record(name, kind, tuple(matrix.shape), size, matrix))
        for name, shard in owners.items():
            tensor = shard.get_tensor(name)
            kind = checks.dtype_name(tensor.dtype)
            records.append(_record(name, kind, tuple(tensor.shape), tensor.nbytes))
    return sorted(records, key=lambda own: _in_reading_order(own["name"])), steps


def _packed_weights(reader: loading.Reader) -> Iterator[tuple[str, Any]]:
    for layer, entry in reader.manifest["layers"].items():
        for key, described in entry["weights"].items():
            name = join(layer, key)
            if f"{name}{PACKED_SUFFIX}.codes" in reader.files:  # Else it is tied to another.
                yield name, reader.weight(name + PACKED_SUFFIX, described)
                reader.forget()


def _in_reading_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in name.split(".")]
