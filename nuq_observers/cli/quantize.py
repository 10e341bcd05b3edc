"""`nuq quantize`: from a float model to a GGUF file or a transformers folder."""

import argparse
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import nuq_observers as nuq
from nuq_observers import _ao
from nuq_observers.cli import evaluate, paths
from nuq_observers.cli.arguments import UsageError
from nuq_observers.cli.models import Place, Source
from nuq_observers.flows import files
from nuq_observers.flows.calibration import Options
from nuq_observers.hf import evaluation
from nuq_observers.hf import options as configs
from nuq_observers.hf.folders import fill_folder
from nuq_observers.hf.text import CHARACTERS_PER_TOKEN
from nuq_observers.nn.packed import all_packed_weights

_FORMAT_FOR_BITS = {4: "iq4_nl", 5: "q5_0", 8: "q8_0"}
_HEAD_FORMAT = "q8_0"
_LEAST = 640  # Tokens of text, so that there are two batches.
_HELD_OUT = 5  # One batch in this many measures the result, and takes no part in calibration.


def run(options: argparse.Namespace) -> dict[str, Any]:
    started, out, progress = time.perf_counter(), options.out, not options.quiet
    is_gguf = out.suffix.lower() == ".gguf"
    if out.suffix.lower() in (".safetensors", ".bin", ".pt", ".onnx"):
        raise UsageError(f"--out must name a .gguf file or a folder, and not a {out.suffix} file")
    block_type = _block_type(options, is_gguf)
    inputs = options.model, options.text
    paths.check_output(out, options.force, *inputs, is_folder=not is_gguf)
    tokens = options.tokens * _HELD_OUT // (_HELD_OUT - 1)
    text = options.text and paths.read_text(options.text, tokens * CHARACTERS_PER_TOKEN)
    place, source = Place(options), Source(options.model, options.trust_remote_code)
    tokenizer = source.tokenizer()
    if is_gguf:
        _require_gguf(source.skeleton, tokenizer)
    recipe = _Recipe(options, block_type, source.skeleton)
    window = evaluate.window_of(source)
    if text and len(tokenizer.tokenize(text[: _LEAST * CHARACTERS_PER_TOKEN])) < _LEAST:
        raise ValueError(f"{options.text} is too short: give {_LEAST} tokens or more, or no --text")
    batches = text and nuq.hf.text_batches(tokenizer, text, tokens=tokens, window=window)

    unfinished = out.resolve().with_name(f".{out.resolve().name}.unfinished")
    with source.opened(place, unfinished.parent) as model:
        batches = batches or nuq.hf.sample_batches(model, tokens=tokens, progress=progress)
        held_out = [batch["input_ids"] for batch in batches[1::_HELD_OUT]]
        del batches[1::_HELD_OUT]
        if place.fits(source):
            quantized = recipe.in_memory(model, batches, place)
        else:
            quantized = recipe.block_by_block(model, batches, place, unfinished)
        recipe.pack_ends(quantized)
        quality = evaluation.compare(model, quantized, held_out, progress)

    dtype = _restore_dtype(quantized, source.dtype)
    paths.check_output(out, options.force, *inputs, is_folder=not is_gguf)
    if is_gguf:
        nuq.gguf.export(quantized, tokenizer, out)
    else:
        with files.replacing_folder(out) as folder:
            quantized.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
    shutil.rmtree(unfinished, ignore_errors=True)
    weights = all_packed_weights(quantized)
    return {
        "out": str(out),
        "format": block_type or f"{recipe.config.bits}-bit fitted levels",
        "block_by_block": not place.fits(source),
        "calibration": "text" if text else "sampled",
        "bytes": paths.size_of(out),
        "float_bytes": source.skeleton.num_parameters() * dtype.itemsize,
        "bits_per_weight": _bits_per_weight(weights, quantized),
        "seconds": round(time.perf_counter() - started, 1),
        **quality._asdict(),
    }


def describe(result: dict[str, Any]) -> str:
    size, before = (paths.megabytes(result[key]) for key in ("bytes", "float_bytes"))
    origin = "the text" if result["calibration"] == "text" else "the model's own text"
    return (
        f"Wrote {result['out']} as {result['format']}, in {result['seconds']:.0f} s.\n"
        f"Size             {size}, from {before}. The weights take "
        f"{result['bits_per_weight']:.2f} bits each.\n"
        f"{evaluate.figures(result)}\n"
        f"Measured on {result['tokens']:,} tokens of {origin}, which calibration did not see."
    )


class _Recipe:
    """The best that the format allows. GGUF has no place for a rotation or for column scales."""

    def __init__(self, options: argparse.Namespace, block_type: str | None, model: Any) -> None:
        self.config = nuq.hf.NuqConfig(options.bits or 4)
        self.trusts = options.trust_remote_code
        self.qconfig = _qconfig(block_type) if block_type else configs.qconfig_of(self.config)
        self.common: Any = {
            "skip": configs.float_layers(self.config, model),
            "progress": not options.quiet,
        }
        self.block_type, self.embedding = block_type, options.embedding

    @property
    def is_fitted(self) -> bool:
        return self.block_type is None

    def in_memory(self, model: Any, batches: list[Any], place: Place) -> Any:
        steps: Any = {"recipe": "best"} if self.is_fitted else {"output_aware": True}
        budget = place.budget - sum(p.nbytes for p in model.parameters())
        steps |= self.common | {"memory_budget": budget}
        return nuq.quantize_model(model, self.qconfig, batches, **steps)

    def block_by_block(self, model: Any, batches: list[Any], place: Place, folder: Path) -> Any:
        """`folder` outlives a failure, so that the same command resumes."""
        options = Options(
            **self.common,
            error_feedback=True,
            rotate=self.is_fitted,
            column_scales=self.is_fitted,
            memory_budget=place.budget if place.is_given else None,
            device=place.device,
        )
        fill_folder(model, folder, self.qconfig, batches, options, stays_resumable=True)
        quantized = Source(str(folder), self.trusts, is_float=False).load()
        quantized.name_or_path = model.name_or_path
        return quantized

    def pack_ends(self, model: Any) -> None:
        """The embedding and the head, without data. GPTQ would take the most memory on these."""
        head = self.embedding or (_HEAD_FORMAT if self.block_type else "float")
        if head == "float":
            return
        ends: Any = nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
        embedding = head if ends[0].weight is ends[1].weight else self.embedding or self.block_type
        mapping = _ao.QConfigMapping().set_module_name("0", _qconfig(embedding or head))
        mapping.set_module_name("1", _qconfig(head))
        nuq.quantize_model(ends, mapping, inplace=True, progress=False)


def _qconfig(block_type: str) -> Any:
    return nuq.qconfig(nuq.gguf.preset(block_type))


def _block_type(options: argparse.Namespace, is_gguf: bool) -> str | None:
    """None stands for fitted levels."""
    bits, name = options.bits, options.format
    if name is None and is_gguf and (name := _FORMAT_FOR_BITS.get(bits or 4)) is None:
        raise UsageError(f"GGUF takes --bits 4, 5 or 8. For {bits} bits, let --out name a folder")
    if name is not None and bits not in (None, own := _qconfig(name).weight().bits):
        raise UsageError(f"--format {name} has {own} bits, and --bits is {bits}")
    return name


def _require_gguf(model: Any, tokenizer: Any) -> None:
    from nuq_observers.gguf import writing

    try:
        writing.Contents(model, tokenizer)
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                writing.require_whole_blocks(name, layer.in_features)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{error}. An --out without .gguf gives a transformers folder.") from error


def _restore_dtype(model: Any, stated: torch.dtype | None) -> torch.dtype:
    """Takes the float parameters back to the checkpoint's dtype, if that rounds none of them."""

    def holds(dtype: torch.dtype, parameter: nn.Parameter) -> bool:
        return parameter.data.to(dtype).to(parameter.dtype).equal(parameter)

    floats = [p for p in model.parameters() if p.is_floating_point()]
    narrow = (d for d in (torch.bfloat16, torch.float16) if all(holds(d, p) for p in floats))
    dtype = stated or next(narrow, torch.float32)
    for parameter in floats:
        if holds(dtype, parameter):
            parameter.data = parameter.data.to(dtype)
    return dtype


def _bits_per_weight(packed: list[Any], model: Any) -> float:
    size = sum(weight.nbytes for weight in packed) + sum(p.nbytes for p in model.parameters())
    return float(8 * size / model.num_parameters())
