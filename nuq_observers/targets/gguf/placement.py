"""Which rows of a model's tensors make up each tensor of a file."""

import base64
import json
import math
import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nuq_observers._support import checks
from nuq_observers.nn import offload
from nuq_observers.nn.kinds import weight_names, weight_view
from nuq_observers.nn.layers import WeightView
from nuq_observers.nn.names import join, lineage
from nuq_observers.nn.packed import packed_weights
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import copy_sharing

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
KEY, _VERSION = "quantize.nuq_observers.placement", 1


class Source(NamedTuple):
    """One of a model's tensors, as a matrix. That of a vector has one column.

    Attributes:
        view: only a weight that can be packed has one.
    """

    value: Tensor | PackedWeight
    view: WeightView | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape if self.view else tuple(self.value.shape)  # type: ignore[arg-type]

    @property
    def is_vector(self) -> bool:
        return self.view is None and sum(size > 1 for size in self.shape) <= 1

    @property
    def matrix_shape(self) -> tuple[int, int]:
        if self.view:
            return self.view.matrix_shape
        columns = 1 if self.is_vector else self.shape[-1]
        return math.prod(self.shape) // columns, columns

    def to_matrix(self, values: Tensor) -> Tensor:
        return self.view.to_matrix(values) if self.view else values.reshape(self.matrix_shape)

    def from_matrix(self, matrix: Tensor) -> Tensor:
        return self.view.from_matrix(matrix) if self.view else matrix.reshape(self.shape)


class Sources(dict[str, Source]):
    """The tensors of a language model, by each of their names, without those of a vision tower.

    Attributes:
        model: a copy that shares them.
        others: the modules that are no part of the language model.
    """

    def __init__(self, model: Any) -> None:
        self.model: Any = copy_sharing(model, [*model.parameters(), *model.buffers()])
        offload.retie(self.model)
        self._weights, self.others = offload.Weights(self.model, torch.device("cpu")), []
        if self.model.config.get_text_config() is not self.model.config:
            self.others = _beside_the_text(self.model)
        stored = self.model.state_dict(keep_vars=True).keys()
        for path, module in self.model.named_modules(remove_duplicate=False):
            if isinstance(module, PackedWeight) or set(self.others) & set(lineage(path)):
                continue
            own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            for key, value in (item for item in own if join(path, item[0]) in stored):
                if not value.is_floating_point():
                    continue
                view = weight_view(module, value) if key in weight_names(module) else None
                self[join(path, key)] = Source(value, view)
            for key, weight in packed_weights(module).items():
                self[join(path, key)] = Source(weight, weight.view)

    def matrix(self, name: str) -> Tensor:
        """The values of a float one, on the CPU."""
        source: Any = self[name]
        if (values := self._weights.fetch(source.value)).is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values")
        return source.to_matrix(values)


def _beside_the_text(model: Any) -> list[str]:
    text = model.get_decoder(), model.get_output_embeddings()
    paths = [path for path, module in model.named_modules() if module in text]
    around = {""} | {outer for path in paths for outer in lineage(path)[1:]}
    near = (path for path, _ in model.named_modules() if path.rpartition(".")[0] in around)
    return [path for path in near if path not in {*paths, *around}]


class Part(NamedTuple):
    """Rows of the matrix of the source that has this name."""

    source: str
    rows: Tensor


class Place(NamedTuple):
    """A tensor of the file.

    Attributes:
        parts: its rows, one run after the other.
        shift: what the file adds to each value.
        is_float32: whether llama.cpp may take no narrower float type.
    """

    shape: tuple[int, ...]
    parts: tuple[Part, ...]
    shift: int = 0
    is_float32: bool = False


class Placement(NamedTuple):
    """All tensors of a file that come from the model.

    Attributes:
        tied: the sources that the file lacks, with the one that stands for each.
        kept: the sources that the file holds in a form that only llama.cpp's converter knows.
    """

    places: dict[str, Place]
    tied: dict[str, str]
    kept: tuple[str, ...] = ()

    def to_json(self) -> str:
        places = {
            name: {
                "shape": place.shape,
                "parts": [(source, len(rows), _squeezed(rows)) for source, rows in place.parts],
                "shift": place.shift,
            }
            for name, place in self.places.items()
        }
        return json.dumps({"version": _VERSION, **self._asdict(), "places": places})

    @classmethod
    def from_json(cls, text: str, sources: Sources) -> "Placement":
        stored = json.loads(text)
        if (version := stored["version"]) != _VERSION:
            raise ValueError(f"its placement has version {version}: upgrade nuq_observers")
        places = {
            name: Place(
                tuple(place["shape"]),
                tuple(_part(sources, *part) for part in place["parts"]),
                checks.integer("shift", place["shift"], 0, 1),
            )
            for name, place in stored["places"].items()
        }
        return cls(places, dict(stored["tied"]), tuple(map(str, stored["kept"])))

    def misfit(self, sources: Sources) -> str | None:
        """The first name that keeps this from being a placement of `sources`."""
        placed = {*self.kept, *self.tied}
        for place in self.places.values():
            for name, rows in place.parts:
                count, columns = sources[name].matrix_shape if name in sources else (0, 0)
                size = columns * sum(len(part.rows) for part in place.parts)
                if size != math.prod(place.shape) or not 0 <= rows.min() <= rows.max() < count:
                    return name
                placed.add(name)
        needed = (
            n for n, own in sources.items() if isinstance(own.value, nn.Parameter | nn.Module)
        )
        named = *self.kept, *self.tied, *self.tied.values()
        return min({*needed} - placed | {*named} - sources.keys(), default=None)


def all_rows(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device="cpu")


def _squeezed(rows: Tensor) -> str:
    """The steps between rows repeat, so millions of them take a few bytes."""
    steps = np.diff(rows.numpy(), prepend=0).astype("<i4")
    return base64.b64encode(zlib.compress(steps.tobytes())).decode()


def _part(sources: Sources, name: str, count: int, text: str) -> Part:
    if name not in sources or checks.integer("rows", count, 1) > sources[name].matrix_shape[0]:
        raise ValueError(f"{name} is not as in the model: it holds another one")
    try:
        steps = zlib.decompressobj().decompress(base64.b64decode(text), 4 * count)
    except zlib.error as error:
        raise ValueError(f"the rows of {name} are damaged") from error
    return Part(name, torch.from_numpy(np.frombuffer(steps, "<i4", count).cumsum(dtype=np.int32)))
