"""A float file from llama.cpp's converter, which gives an export all but its weights."""

import collections
import re
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import nn

from nuq_observers._support import checks
from nuq_observers.adapters.hf import sources as models
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.names import warn_float
from nuq_observers.nn.packed import all_packed_weights
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import unwrapped
from nuq_observers.storage import files, shards
from nuq_observers.targets.gguf import header, matching, placement
from nuq_observers.targets.gguf.architectures import ARCHITECTURES, Layout, Names
from nuq_observers.targets.gguf.blocks import BLOCK
from nuq_observers.targets.gguf.placement import Sources
from nuq_observers.targets.gguf.settings import Settings

_CONSTANTS = "rope_"  # The converter works these tensors out from the configuration.
# These tell of the template's own bytes.
_NOT_COPIED = re.compile(r"general\.(architecture|alignment|file_type|quantiz)|quantize\.|split\.")


class Template:
    """A float GGUF file, matched row by row with its float model. Pass it to `export`.

    Make it before you quantize: a file that does not match is then refused before the work.

    Args:
        path: the file, as llama.cpp's `convert_hf_to_gguf.py` writes it in f32, f16 or bf16.
        model: the float model that it was made from. It may be offloaded.

    Attributes:
        skip: the layers that cannot be packed in this file, for the `skip` of `quantize_model`.
        joined: the groups of layers that share a tensor in this file, and so need the same type.
    """

    def __init__(self, path: files.AnyPath, model: nn.Module) -> None:
        checks.module("model", model)
        if all_packed_weights(plain := unwrapped(model)):
            raise ValueError("a Template takes the float model, and this one has packed layers")
        require_language_model(plain)
        self.path, sources = Path(path).absolute(), Sources(plain)
        tensors, self._entries = header.read(path)
        self._stamp, self.architecture = _stamp(path), str(self._field("general.architecture"))
        with checks.loading(f"the template {path}"):
            self._require_whole_and_float(tensors)
            own = self._without_counterpart(tensors, sources)
            names = Names(self.architecture, max(matching.block_of(n) or 0 for n in tensors) + 1)
            try:
                rest = {name: tensor for name, tensor in tensors.items() if name not in own}
                found = matching.match(rest, sources, names)
            except ValueError as error:
                raise ValueError(
                    f"{error} Convert this very model, and load it in the dtype of its files"
                ) from error
        self._require_same_settings(plain.config, tensors)
        self.placement, self.names, kept = found, list(tensors), found.kept
        self._digests = {name: _digest(sources, name) for name in kept}
        self.skip = _unpackable(sources, kept) + sources.others
        fused = (own.parts for own in self.placement.places.values() if own.parts[1:])
        groups = (dict.fromkeys(name.rpartition(".")[0] for name, _ in own) for own in fused)
        self.joined = [group for group in dict.fromkeys(map(tuple, groups)) if group[1:]]

    def describe(self, writer: gguf.GGUFWriter) -> None:
        own = {key: v for key, v in self._entries.items() if not _NOT_COPIED.match(key)}
        writer.kv_data[0].update(own)
        writer.add_string(placement.KEY, self.placement.to_json())

    def copied(self, sources: Sources) -> header.Tensors:
        """The tensors that an export of `sources` takes as they are. It refuses another model."""
        if name := self.placement.misfit(sources):
            raise ValueError(f"{name} is not as in the model that {self.path} was matched with")
        for name, source in sources.items():
            if isinstance(source.value, PackedWeight) and name.rpartition(".")[0] in self.skip:
                raise ValueError(
                    f"{self.path} cannot hold {name} packed: quantize with "
                    "skip=nuq.gguf.Template(path, model).skip"
                )
        for name, digest in self._digests.items():
            if _digest(sources, name) != digest:
                raise ValueError(
                    f"{name} has changed, and only llama.cpp's converter knows its form in the file"
                )
        if not (names := [name for name in self.names if name not in self.placement.places]):
            return {}
        if _stamp(self.path) != self._stamp:
            raise ValueError(f"the template {self.path} has changed since it was matched")
        tensors = header.read(self.path)[0]
        return {name: tensors[name] for name in names}

    def _field(self, key: str, default: Any = None) -> Any:
        return self._entries[key].value if key in self._entries else default

    def _require_whole_and_float(self, tensors: header.Tensors) -> None:
        if self._field("split.count", 1) > 1:
            raise ValueError("it is one of several parts: join them with llama-gguf-split --merge")
        if not tensors or "general.architecture" not in self._entries:
            raise ValueError("it holds no model")
        for name, (kind, shape, data) in tensors.items():
            if kind not in matching.DTYPES:
                raise ValueError(f"{name} is {kind.name}: convert with --outtype bf16, f16 or f32")
            if not (shape and data.size):
                raise ValueError(f"{name} is empty")
        for key, entry in self._entries.items():
            if entry.type is gguf.GGUFValueType.ARRAY and not entry.value:
                raise ValueError(f"{key} is empty")
        if self._field("tokenizer.ggml.add_eos_token") is True:
            raise ValueError(
                "its tokenizer ends every text with a token, and llama.cpp then aborts: convert "
                "the model without add_eos_token"
            )

    def _without_counterpart(self, tensors: header.Tensors, sources: Sources) -> set[str]:
        """Also blocks that predict further tokens, which transformers does not load."""
        count = self._field(f"{self.architecture}.block_count", 0)
        extra = range(count - self._field(f"{self.architecture}.nextn_predict_layers", 0), count)
        unloaded = {matching.block_of(name) for name in tensors} - {
            *map(matching.block_of, sources)
        }
        blocks = {block for block in unloaded if block is not None and block in extra}
        return {n for n in tensors if n.startswith(_CONSTANTS) or matching.block_of(n) in blocks}

    def _require_same_settings(self, config: Any, tensors: header.Tensors) -> None:
        """A model can have the template's weights and another RoPE. We can tell for our own."""
        known = ARCHITECTURES.get(config.get_text_config().model_type)
        if known is None or known.name != self.architecture:
            return
        try:
            settings = Settings(Layout(config))
        except ValueError:  # A newer llama.cpp may have the setting.
            return
        settings.require_same(self.path, self._entries, tensors)


def of_origin(path: files.AnyPath, model: Any) -> Template:
    """Packed rows cannot be matched, so it opens the float model that `model` was loaded from."""
    files.check_source(path)
    if not all_packed_weights(model):
        return Template(path, model)
    advice = "pass template=nuq.gguf.Template(path, float_model)"
    if not (origin := model.name_or_path):
        raise ValueError(f"the model does not tell where its float weights are: {advice}")
    try:
        models.float_config(origin)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"a template is matched with the float model ({error}): {advice}"
        ) from error
    with (
        files.scratch_in(Path(tempfile.gettempdir())) as scratch,
        models.on_disk(type(model), origin, scratch, dtype=model.dtype) as opened,
    ):
        return Template(path, opened)


def require_language_model(model: Any) -> None:
    is_ours = hasattr(model, "generation_config") and hasattr(model, "get_output_embeddings")
    if not is_ours or model.get_output_embeddings() is None:
        raise TypeError(
            f"model must be a causal language model of transformers, got {type(model).__name__}"
        )


def _unpackable(sources: Sources, kept: tuple[str, ...]) -> list[str]:
    reasons = collections.defaultdict[str, dict[str, None]](dict)
    for name, source in (item for item in sources.items() if item[1].view):
        layer = sources.model.get_submodule(path := name.rpartition(".")[0])
        kind = kind_of(layer)
        if name in kept:
            reasons["the template does not keep their rows whole"][path] = None
        elif not (kind.is_dense or kind.is_stack or isinstance(layer, nn.Embedding)):
            reasons["llama.cpp packs only what it multiplies as a matrix"][path] = None
        elif source.matrix_shape[1] % BLOCK:
            reasons[f"their columns are no multiple of {BLOCK}"][path] = None
    for reason, layers in reasons.items():
        warn_float(list(layers), reason)
    return list(dict.fromkeys(path for layers in reasons.values() for path in layers))


def _digest(sources: Sources, name: str) -> str:
    return shards.digest([sources.matrix(name).to(torch.float32)])


def _stamp(path: files.AnyPath) -> tuple[int, int]:
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns
