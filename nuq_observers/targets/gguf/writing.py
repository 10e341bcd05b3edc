"""Writes a model as one GGUF file. All that can refuse it comes before the first byte."""

import collections
import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor, nn

from nuq_observers.formats import FORMATS
from nuq_observers.model.config import is_quantizer
from nuq_observers.model.rules import adapters
from nuq_observers.nn import ActivationQuantizer, offload
from nuq_observers.nn.history import tally
from nuq_observers.nn.names import join
from nuq_observers.nn.packed import all_packed_weights, packed_weights
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import copy_sharing, unwrapped
from nuq_observers.storage import files
from nuq_observers.targets.gguf.architectures import Layout
from nuq_observers.targets.gguf.blocks import BLOCK, PRESETS, TYPES
from nuq_observers.targets.gguf.vocabulary import Vocabulary

_FLOATS = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
STEPS_KEY = "quantize.nuq_observers.steps"
EMBEDDING, HEAD = "token_embd.weight", "output.weight"


class _Entry(NamedTuple):
    source: Tensor | PackedWeight
    shape: tuple[int, ...]
    type: Type


class _Bytes(np.ndarray[Any, Any]):
    def tofile(self, file: Any, *_: Any, **__: Any) -> None:
        """NumPy's own does not report a failure to write its last buffer."""
        file.write(self.data)


def export(model: nn.Module, tokenizer: Any, path: files.AnyPath) -> None:
    """Writes a language model as one GGUF file, which appears whole or not at all.

    Args:
        model: a causal language model of transformers. Packed layers keep their codes and scales,
            so each must have been quantized with a `preset`. Float layers stay float.
        tokenizer: the model's tokenizer. It is stored with its chat template.
        path: the file to write.
    """
    files.check_target(path)
    contents = _Contents(model, tokenizer)
    with files.replacing(path) as partial:
        writer = gguf.GGUFWriter(partial, contents.layout.architecture.name)
        try:
            contents.write(writer)
        finally:
            writer.close()


def check(model: nn.Module, tokenizer: Any) -> None:
    """Refuses a float model that `export` would refuse once it is packed. It reads no weight."""
    _Contents(model, tokenizer)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            _require_whole_blocks(name, layer.in_features)


class _Contents:
    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        plain = unwrapped(model) if isinstance(model, nn.Module) else model
        if isinstance(plain, nn.Module) and adapters(plain):
            raise ValueError(
                "GGUF cannot hold a model with adapters: merge them, as in "
                "nuq.dequantize(model).merge_and_unload(), and quantize the result"
            )
        if not hasattr(plain, "lm_head") or not hasattr(plain, "generation_config"):
            raise TypeError(
                f"model must be a causal language model of transformers, got {type(plain).__name__}"
            )
        self.layout = Layout(plain.config)
        if not type(plain).__module__.startswith("transformers.models."):
            raise TypeError(f"{type(plain).__name__} has code of its own, which llama.cpp lacks")
        self.vocabulary = Vocabulary(tokenizer, plain.config.vocab_size)
        self.model = copy_sharing(plain, [*plain.parameters(), *plain.buffers()])
        offload.retie(self.model)
        self.entries = {
            self.layout.tensor_name(name): _entry(name, source)
            for name, source in _weights(self.model)
        }
        if self.entries[HEAD].source is self.entries[EMBEDDING].source:
            del self.entries[HEAD]
        self.entries |= {name: _entry(name, t) for name, t in self.layout.own_tensors().items()}

    def write(self, writer: gguf.GGUFWriter) -> None:
        for name, entry in self.entries.items():
            shape = gguf.quant_shape_to_byte_shape(entry.shape, entry.type)
            size = torch.Size(shape).numel()
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), size, entry.type)
        self._describe(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        weights = offload.Weights(self.model, torch.device("cpu"))
        for name, (source, shape, kind) in self.entries.items():
            if isinstance(source, PackedWeight):
                rows = TYPES[kind.name.lower()].to_bytes(source.matrix)
            elif (values := weights.fetch(source)).is_meta:
                raise ValueError(f"{name} is on the meta device, and has no values")
            else:
                values = values.float() if kind is Type.F32 else values.contiguous()
                rows = values.reshape(shape[0], -1).view(torch.uint8)
            rows = rows[self.layout.row_order(name, shape[0])].contiguous()
            writer.write_tensor_data(rows.numpy().view(_Bytes))

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_type(gguf.GGUFType.MODEL)
        if name := PurePath(self.model.name_or_path).name:
            writer.add_name(name)
        writer.add_size_label(gguf.size_label(*writer.get_total_parameter_count()))
        blocks = (entry for name, entry in self.entries.items() if name.startswith("blk."))
        usual = collections.Counter(e.type for e in blocks if len(e.shape) == 2).most_common()[0][0]
        label = getattr(TYPES.get(usual.name.lower()), "file_type", None) or usual.name
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if label == "F32" else f"MOSTLY_{label}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        if steps := tally(weight.history for weight in all_packed_weights(self.model)):
            writer.add_string(STEPS_KEY, json.dumps(steps))
        self.layout.describe(writer)
        self.vocabulary.describe(writer, self.model)


def _require_whole_blocks(name: str, columns: int) -> None:
    if columns % BLOCK:
        raise ValueError(
            f"GGUF cannot hold {name!r} packed: its {columns} columns are no multiple of {BLOCK}"
        )


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor | PackedWeight]]:
    for name, module in model.named_modules():
        if is_quantizer(module):
            raise ValueError(f"the model still has an observer at {name!r}: call nuq.convert first")
        if isinstance(module, ActivationQuantizer):
            raise ValueError(
                f"GGUF cannot hold the quantized activation {name!r}: quantize weights alone, as "
                'with nuq.qconfig(nuq.gguf.preset("iq4_nl"))'
            )
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False)) | packed_weights(module)
        yield from ((join(name, key), weight) for key, weight in own.items())


def _entry(name: str, source: Tensor | PackedWeight) -> _Entry:
    if isinstance(source, PackedWeight):
        return _Entry(source, source.view.matrix_shape, Type[_block_type(name, source).upper()])
    if source.dtype not in _FLOATS:
        raise TypeError(f"llama.cpp cannot run {name!r} in {source.dtype}: cast it to float32")
    # llama.cpp adds and multiplies by vectors in float32 only, which holds the others exactly.
    return _Entry(source, source.shape, _FLOATS[source.dtype] if source.dim() > 1 else Type.F32)


def _block_type(name: str, weight: PackedWeight) -> str:
    matrix = weight.matrix
    alike = [key for key in PRESETS if FORMATS[key].codebook.table().equal(matrix.levels.cpu())]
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
