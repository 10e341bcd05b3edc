"""Reads the tensors of a GGUF file, whoever wrote it, to list them or to measure the model."""

import collections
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
from nuq_observers.nn.kinds import weight_names
from nuq_observers.nn.names import join
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import Model
from nuq_observers.packed import PackedTensor
from nuq_observers.storage import files
from nuq_observers.targets.gguf import header, placement
from nuq_observers.targets.gguf.architectures import Layout
from nuq_observers.targets.gguf.blocks import TYPES
from nuq_observers.targets.gguf.placement import EMBEDDING, HEAD, Placement, Source, Sources
from nuq_observers.targets.gguf.settings import Settings
from nuq_observers.targets.gguf.template import Template
from nuq_observers.targets.gguf.writing import STEPS_KEY

_F32 = gguf.GGMLQuantizationType.F32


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
        return torch.tensor(header.values((self.type, self.shape, self.data)))[rows]


def contents(path: files.AnyPath) -> tuple[dict[str, Stored], list[dict[str, Any]]]:
    """The tensors, and if we wrote the file, the tally of the steps that made them."""
    tensors, fields = header.read(path)
    with checks.loading(str(path)):
        history.in_words(steps := json.loads(getattr(fields.get(STEPS_KEY), "value", "[]")))
    return {name: Stored(*parts) for name, parts in tensors.items()}, steps


def load(
    model: Model, path: files.AnyPath, streams: bool = False, template: files.AnyPath | None = None
) -> Model:
    """A float32 model with the file's weights. `model` gives the architecture, and is unchanged.

    Args:
        streams: whether a block's weight whose type has no preset is decoded anew for each call.
        template: the float file that another tool quantized, for an architecture that we lack.
    """
    sources, (tensors, fields) = Sources(model), header.read(path)
    placed = _placement(path, tensors, fields, sources, template)
    runs, ends = collections.defaultdict(list), set()
    for key, place in placed.places.items():
        if key not in tensors or tensors[key][1] != place.shape:
            raise ValueError(
                f"{path} has no {key} of the shape {place.shape}: it holds another model"
            )
        kind, _, data = tensors[key]
        sizes = [len(part.rows) for part in place.parts]
        pieces = np.split(data.reshape(sum(sizes), -1), np.cumsum(sizes)[:-1])
        for (name, rows), own in zip(place.parts, pieces, strict=True):
            stored = Stored(kind, (len(rows), sources[name].matrix_shape[1]), own)
            runs[name].append((stored, rows, place.shift))
            ends |= {name} if key in (EMBEDDING, HEAD) else set()
    read = {name: _gathered(sources, name, own) for name, own in runs.items()}
    read |= {name: read[twin] for name, twin in placed.tied.items()}
    return _filled(sources, read, read.keys() - ends - placed.tied.keys() if streams else set())


def _placement(
    path: Any, tensors: header.Tensors, fields: dict[str, Any], sources: Sources, template: Any
) -> Placement:
    if template is not None:
        matched = Template(template, sources.model)
        placed, known = matched.placement, set(matched.names)
        for name, (kind, _, data) in matched.copied(sources).items():
            if name not in tensors or not np.array_equal(data, tensors[name][2]):
                raise ValueError(
                    f"{name} of {path} is not the template's {kind.name} tensor, and only "
                    "llama.cpp's converter knows its form"
                )
    elif placement.KEY in fields:
        with checks.loading(str(path)):
            placed, known = Placement.from_json(fields[placement.KEY].value, sources), set(tensors)
            if misfit := placed.misfit(sources):
                raise ValueError(f"{misfit} is not as in the model: it holds another one")
    else:
        settings = Settings(layout := Layout(sources.model.config))
        settings.require_same(path, fields, tensors)
        placed = layout.placement(sources, has_head=HEAD in tensors)
        known = {*placed.places, *settings.own_tensors()}
    if unused := tensors.keys() - known:
        raise ValueError(f"{path} has {min(unused)}, and the model does not: it holds another one")
    return placed


Rows = tuple[Stored, Tensor]  # A matrix, and its row for each of the model's.


def _gathered(sources: Sources, name: str, runs: list[tuple[Stored, Tensor, int]]) -> Rows:
    """From the runs that the file has of one source, each with its rows there and its shift."""
    parts, rows, shifts = zip(*runs, strict=True)
    order, shape = torch.cat(rows).argsort(), sources[name].matrix_shape
    is_whole = torch.cat(rows)[order].equal(placement.all_rows(shape[0]))
    if is_whole and not any(shifts) and len({part.type for part in parts}) == 1:
        data = np.concatenate([part.data for part in parts]) if parts[1:] else parts[0].data
        return Stored(parts[0].type, shape, data), order
    # The rows that the converter cut off stay the float model's.
    values = torch.empty(shape) if is_whole else sources.matrix(name).to(torch.float32, copy=True)
    for part, own, shift in runs:
        values[own] = part.values(slice(None)) - shift
    return Stored(_F32, shape, values.view(torch.uint8).numpy()), placement.all_rows(shape[0])


def _filled(sources: Sources, read: dict[str, Rows], streamed: set[str]) -> Any:
    """The copy of the model in `sources`, with what was read, and else with its own values."""
    result, plan, made = sources.model, Plan(), dict[int, Any]()
    weights = offload.Weights(result, torch.device("cpu"))
    offload.remove_hooks(result)
    for path, layer in list(result.named_modules(remove_duplicate=False)):
        own = dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
        values: dict[str, Any] = {}
        for key, old in own.items():
            name, device = join(path, key), "cpu" if old.is_meta else old.device
            if name not in read:
                value = weights.fetch(old, torch.device(device))
                values[key] = value.float() if value.is_floating_point() else value
                continue
            (stored, rows), source = read[name], sources[name]
            if name in streamed and source.view and stored.type.name.lower() not in TYPES:
                values[key] = _decode_for_calls(layer, key, source, stored, rows)
                continue
            if id(read[name]) not in made:
                made[id(read[name])] = _weight(source, stored, rows).to(device)
            values[key] = made[id(read[name])]
        packed = {key: own for key, own in values.items() if isinstance(own, PackedWeight)}
        if packed and packed.keys() == set(weight_names(layer)):
            plan.layers[path] = LayerPlan(packed)
            values = {key: own for key, own in values.items() if key not in packed}
        for key, value in values.items():  # A layer's weights are packed all together, or not.
            value = value.dequantize() if key in packed else value
            is_parameter = isinstance(own[key], nn.Parameter)
            setattr(layer, key, nn.Parameter(value, False) if is_parameter else value)
    plan.apply(result)
    return result


def _decode_for_calls(
    layer: nn.Module, key: str, source: Source, stored: Stored, rows: Tensor
) -> Tensor:
    """Returns what the layer holds between calls."""

    def decode(layer: Any, args: Any) -> None:
        weight = getattr(layer, key)
        weight.data = source.from_matrix(stored.values(rows)).to(weight)

    def forget(layer: Any, args: Any, output: Any) -> None:
        weight = getattr(layer, key)
        weight.data = weight.new_empty(0)

    layer.register_forward_pre_hook(decode)
    layer.register_forward_hook(forget)
    return torch.empty(0, device="cpu")


def _weight(source: Source, stored: Stored, rows: Tensor) -> Tensor | PackedWeight:
    if source.view is None or (matrix := stored.packed(rows)) is None:
        return source.from_matrix(stored.values(rows))
    return PackedWeight(matrix, source.view, History(stored.type.name))
