"""Writes a model as one GGUF file. All that can refuse it comes before the first byte."""

import contextlib
import json
import math
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from nuq_observers.formats import FORMATS
from nuq_observers.model.config import is_quantizer
from nuq_observers.model.rules import adapters
from nuq_observers.nn import ActivationQuantizer
from nuq_observers.nn.history import tally
from nuq_observers.nn.packed import all_packed_weights
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import unwrapped
from nuq_observers.storage import files
from nuq_observers.targets.gguf import description, header, mixes
from nuq_observers.targets.gguf.architectures import Layout, Unsupported
from nuq_observers.targets.gguf.blocks import BLOCK, PRESETS, TYPES
from nuq_observers.targets.gguf.placement import EMBEDDING, HEAD, Place, Sources
from nuq_observers.targets.gguf.settings import Settings
from nuq_observers.targets.gguf.template import Template, of_origin, require_language_model
from nuq_observers.targets.gguf.vocabulary import Vocabulary

_FLOATS = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
STEPS_KEY, _ENDS = "quantize.nuq_observers.steps", (EMBEDDING, HEAD)
_STEPS_BYTES = 4096  # More than their tally takes.


class _Entry(NamedTuple):
    """A tensor of the file. It comes from the model, or else these are its bytes."""

    source: Place | np.ndarray
    shape: tuple[int, ...]
    type: Type


class _Bytes(np.ndarray[Any, Any]):
    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        """NumPy's own does not report a failure to write its last buffer."""
        file.write(self.data)


def export(
    model: nn.Module,
    tokenizer: Any,
    path: files.AnyPath,
    *,
    template: Template | files.AnyPath | None = None,
) -> None:
    """Writes a language model as one GGUF file, which appears whole or not at all.

    Args:
        model: a causal language model of transformers. Packed layers keep their codes and scales,
            so each must have been quantized with a `preset`. Float layers stay float.
        tokenizer: the model's tokenizer. It is stored with its chat template.
        path: the file to write.
        template: a float file of this model from llama.cpp's converter, for any architecture. It
            supplies the metadata, the tokenizer and the tensors' layout. A path is matched with the
            float model at the `name_or_path` of `model`, and a `Template` is matched already.
    """
    files.check_target(path)
    used = template.path if isinstance(template, Template) else template
    if used is not None and Path(used).resolve() == Path(path).resolve():
        raise ValueError(f"writing {path} would replace the template")
    contents = _Contents(model, tokenizer, template)
    with files.replacing(path) as partial:
        writer = gguf.GGUFWriter(partial, contents.metadata.architecture)
        try:
            contents.write(writer)
        finally:
            writer.close()


def check(model: nn.Module, tokenizer: Any, template: Template | None = None) -> list[str]:
    """Refuses a float model that `export` would refuse once it is packed. It reads no weight.

    Returns:
        The modules that must stay float.
    """
    sources = Sources(model) if template else _Contents(model, tokenizer, None).sources
    skip = template.skip if template else sources.others
    ends = sources.model.get_input_embeddings(), sources.model.get_output_embeddings()
    for name, source in sources.items():
        layer = name.rpartition(".")[0]
        if source.view and (layer not in skip or sources.model.get_submodule(layer) in ends):
            _require_whole_blocks(layer, source.matrix_shape[1])
    return skip


def bytes_beside(
    model: nn.Module, tokenizer: Any, template: Any, packed: Collection[str], itemsize: int
) -> int:
    """The most that a file takes beside the weights in `packed`, if floats have this `itemsize`."""
    contents = _Contents(model, tokenizer, template)
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(gguf.GGUFWriter(path := Path(folder, "header"), "")) as writer:
            contents.write_header(writer)
        size = path.stat().st_size + _STEPS_BYTES
    for source, shape, _ in contents.entries.values():
        size += gguf.GGUF_DEFAULT_ALIGNMENT
        if not isinstance(source, Place):
            size += source.nbytes
        elif source.parts[0].source not in packed:
            size += math.prod(shape) * (4 if source.is_float32 else itemsize)
    return size


class _BuiltIn:
    """What we write ourselves, where there is no template."""

    def __init__(self, sources: Sources, tokenizer: Any) -> None:
        self.model, layout = sources.model, Layout(sources.model.config)
        self.architecture, self.settings = layout.architecture.name, Settings(layout)
        if not type(self.model).__module__.startswith("transformers.models."):
            raise Unsupported(f"{type(self.model).__name__} has code of its own")
        description.require_keys(self.model.generation_config)
        self.vocabulary = Vocabulary(tokenizer, layout.config, self.model.generation_config)
        ends = [own.value for name, own in sources.items() if layout.tensor_name(name) in _ENDS]
        self.placement = layout.placement(sources, has_head=ends[0] is not ends[1])
        self.names = [*self.placement.places, *self.settings.own_tensors()]

    def copied(self, sources: Sources) -> header.Tensors:
        own = self.settings.own_tensors().items()
        return {name: (Type.F32, t.shape, t.view(torch.uint8).numpy()) for name, t in own}

    def describe(self, writer: gguf.GGUFWriter) -> None:
        description.describe(writer, self.model, self.vocabulary.strips_as_phi_3)
        self.settings.describe(writer)
        self.vocabulary.describe(writer)


class _Contents:
    def __init__(self, model: nn.Module, tokenizer: Any, template: Any) -> None:
        plain = unwrapped(model) if isinstance(model, nn.Module) else model
        if isinstance(plain, nn.Module) and adapters(plain):
            raise ValueError(
                "GGUF cannot hold a model with adapters: merge them, as in "
                "nuq.dequantize(model).merge_and_unload(), and quantize the result"
            )
        require_language_model(plain)
        _require_no_quantizers(plain)
        self.model, self.sources = plain, Sources(plain)
        self.metadata: Template | _BuiltIn
        if template is None:
            self.metadata = _BuiltIn(self.sources, tokenizer)
        else:
            self.metadata = (
                template if isinstance(template, Template) else of_origin(template, plain)
            )
        copied, placement = self.metadata.copied(self.sources), self.metadata.placement
        for name, twin in placement.tied.items():
            if self.sources[name].value is not self.sources[twin].value:
                raise ValueError(f"the template has one tensor for {name} and {twin}: tie them")
        entries = {name: _entry(place, self.sources) for name, place in placement.places.items()}
        entries |= {name: _Entry(data, shape, kind) for name, (kind, shape, data) in copied.items()}
        self.entries = {name: entries[name] for name in self.metadata.names}

    def write_header(self, writer: gguf.GGUFWriter) -> None:
        for name, entry in self.entries.items():
            shape = gguf.quant_shape_to_byte_shape(entry.shape, entry.type)
            size = torch.Size(shape).numel()
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), size, entry.type)
        self._describe(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def write(self, writer: gguf.GGUFWriter) -> None:
        self.write_header(writer)
        for source, _, kind in self.entries.values():
            data = self._bytes(source, kind) if isinstance(source, Place) else source
            writer.write_tensor_data(data.view(_Bytes))

    def _bytes(self, place: Place, kind: Type) -> np.ndarray:
        parts = []
        for name, rows in place.parts:
            if isinstance(weight := self.sources[name].value, PackedWeight):
                parts.append(TYPES[kind.name.lower()].to_bytes(weight.matrix)[rows])
                continue
            values = self.sources.matrix(name)[rows]
            values = values.float() if kind is Type.F32 else values
            values = values + place.shift if place.shift else values  # Adding 0 would lose -0.
            parts.append(values.contiguous().view(torch.uint8))
        return (torch.cat(parts) if parts[1:] else parts[0]).numpy()

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        self.metadata.describe(writer)
        tensors = {name: (own.type.name.lower(), own.shape) for name, own in self.entries.items()}
        writer.add_file_type(gguf.LlamaFileType[mixes.file_type(tensors, self.model.config)])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if steps := tally(weight.history for weight in all_packed_weights(self.model)):
            writer.add_string(STEPS_KEY, json.dumps(steps))


def _require_whole_blocks(name: str, columns: int) -> None:
    if columns % BLOCK:
        raise ValueError(
            f"GGUF cannot hold {name!r} packed: its {columns} columns are no multiple of {BLOCK}"
        )


def _require_no_quantizers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if is_quantizer(module):
            raise ValueError(f"the model still has an observer at {name!r}: call nuq.convert first")
        if isinstance(module, ActivationQuantizer):
            raise ValueError(
                f"GGUF cannot hold the quantized activation {name!r}: quantize weights alone, as "
                'with nuq.qconfig(nuq.gguf.preset("iq4_nl"))'
            )


def _entry(place: Place, sources: Sources) -> _Entry:
    kinds = {name: _type(name, sources[name].value, place.is_float32) for name, _ in place.parts}
    if len(set(kinds.values())) > 1:
        found = ", ".join(f"{name} is {kind.name}" for name, kind in kinds.items())
        raise ValueError(f"the template joins layers into one tensor, which has one type: {found}")
    return _Entry(place, place.shape, kinds[place.parts[0].source])


def _type(name: str, source: Tensor | PackedWeight, is_float32: bool) -> Type:
    if isinstance(source, PackedWeight):
        return Type[_block_type(name, source).upper()]
    if source.dtype not in _FLOATS:
        raise TypeError(f"llama.cpp cannot run {name!r} in {source.dtype}: cast it to float32")
    # llama.cpp adds and multiplies by vectors in float32 only, which holds the others exactly.
    return Type.F32 if is_float32 else _FLOATS[source.dtype]


def _block_type(name: str, weight: PackedWeight) -> str:
    matrix = weight.matrix
    alike = [key for key in PRESETS if FORMATS[key].codebook.table().equal(matrix.levels.cpu())]
    alike.sort(key=lambda key: not FORMATS[key].holds(matrix.format, matrix.levels))
    faults = ["its levels are not those of a block type"] * (not alike)
    if alike and not (own := FORMATS[alike[0]]).holds(matrix.format, matrix.levels):
        faults.append(f"it lacks a scale of {own.scales.dtype} for every {BLOCK} weights")
    faults += ["it is rotated"] * (weight.rotation_width > 1)
    faults += ["it has column scales"] * (weight.column_scale is not None)
    if faults:
        nearest = next(key for key in PRESETS if TYPES[key].bits >= matrix.bits)
        raise ValueError(
            f"GGUF cannot hold {name!r}: {', and '.join(faults)}. Quantize the float model with "
            f'nuq.gguf.preset("{[*alike, nearest][0]}"), and without rotate, column_scales, recipe '
            "or learn_levels."
        )
    _require_whole_blocks(name, matrix.shape[1])
    return alike[0]
