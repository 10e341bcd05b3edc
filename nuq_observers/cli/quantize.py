"""`nuq quantize`: from a float model to a GGUF file or a transformers folder."""

import argparse
import dataclasses
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import nuq_observers as nuq
from nuq_observers import hf
from nuq_observers._support import extras
from nuq_observers.adapters.hf import evaluation
from nuq_observers.adapters.hf import options as configs
from nuq_observers.adapters.hf.folders import fill_folder
from nuq_observers.adapters.hf.text import CHARACTERS_PER_TOKEN
from nuq_observers.calibrate.pipeline import Job
from nuq_observers.calibrate.recipe import Recipe
from nuq_observers.cli import evaluate, paths
from nuq_observers.cli.arguments import GGUF_BITS, UsageError
from nuq_observers.cli.models import Place, Source
from nuq_observers.formats import FORMATS
from nuq_observers.model.rules import Rules
from nuq_observers.nn import history
from nuq_observers.nn.packed import all_packed_weights
from nuq_observers.storage import files, loading, shards
from nuq_observers.targets.gguf import blocks

_STREAMS = "the model exceeds --memory, and block by block there is no backward pass"
_LEAST = 640  # Tokens of text, so that there are two batches.
_HELD_OUT = 5  # One batch in this many measures the result, and takes no part in calibration.


def run(options: argparse.Namespace) -> dict[str, Any]:
    out, is_gguf = options.out, options.out.suffix.lower() == ".gguf"
    if out.suffix.lower() in (".safetensors", ".bin", ".pt", ".onnx"):
        raise UsageError(f"--out must name a .gguf file or a folder, and not a {out.suffix} file")
    block_type = _block_type(options, is_gguf)
    paths.check_output(out, options.force, options.model, options.text, is_folder=not is_gguf)
    with files.sole_writer(out, _beside(out, "nuq-lock")):
        return _quantize(options, block_type, is_gguf)


def _beside(out: Path, suffix: str) -> Path:
    return out.resolve().with_name(f".{out.resolve().name}.{suffix}")


def _quantize(options: argparse.Namespace, block_type: str | None, is_gguf: bool) -> dict[str, Any]:
    started, out, progress = time.perf_counter(), options.out, not options.quiet
    tokens = options.tokens * _HELD_OUT // (_HELD_OUT - 1)
    text = options.text and paths.read_text(options.text, tokens * CHARACTERS_PER_TOKEN)
    place = Place(options)
    source = Source(options.model, options.trust_remote_code, revision=options.revision)
    tokenizer = source.tokenizer()
    if is_gguf:
        _require_gguf(source.skeleton, tokenizer)
    job = _job(options, block_type, source, place)
    window = evaluate.window_of(source)
    if text and len(tokenizer.tokenize(text[: _LEAST * CHARACTERS_PER_TOKEN])) < _LEAST:
        raise ValueError(f"{options.text} is too short: give {_LEAST} tokens or more, or no --text")
    batches = text and hf.text_batches(tokenizer, text, tokens=tokens, window=window)

    unfinished = _beside(out, "unfinished")
    with source.opened(place, unfinished.parent) as model:
        if progress:
            print(job.recipe)
        batches = batches or hf.sample_batches(model, tokens=tokens, progress=progress)
        held_out = [batch["input_ids"] for batch in batches[1::_HELD_OUT]]
        del batches[1::_HELD_OUT]
        if place.fits(source):
            job.memory_budget = place.budget - sum(p.nbytes for p in model.parameters())
            quantized = job.run(model, batches)
        else:  # The folder outlives a failure, so that the same command resumes.
            if earlier := shards.unfinished_job(unfinished):
                # Release 0.2 asked for its steps by name, and the stored job must match.
                required = tuple(earlier["inputs"].get(shards.REQUIRED, ()))
                job.recipe = dataclasses.replace(job.recipe, required=required)
            fill_folder(model, unfinished, job, batches, stays_resumable=True)
            quantized = Source(str(unfinished), options.trust_remote_code, is_float=False).load()
            quantized.name_or_path = model.name_or_path
        _pack_ends(quantized, block_type, options.embedding)
        quality = evaluation.compare(model, quantized, held_out, progress)

    dtype = _restore_dtype(quantized, source.dtype)
    paths.check_output(out, options.force, is_folder=not is_gguf)
    size = _write(quantized, tokenizer, out, is_gguf)
    if (unfinished / shards.JOB).exists():
        with files.scratch_in(unfinished.parent) as scratch:  # Half of it would bar the next run.
            unfinished.rename(scratch / "done")
    weights = all_packed_weights(quantized)
    return {
        "out": str(out),
        "format": block_type or f"{options.bits or 4}-bit fitted levels",
        "block_by_block": not place.fits(source),
        "calibration": "text" if text else "sampled",
        "steps": history.tally(weight.history for weight in weights),
        "bytes": size,
        "float_bytes": source.skeleton.num_parameters() * dtype.itemsize,
        "bits_per_weight": _bits_per_weight(weights, quantized),
        "seconds": round(time.perf_counter() - started, 1),
        **quality._asdict(),
    }


def describe(result: dict[str, Any]) -> str:
    size, before = (paths.megabytes(result[key]) for key in ("bytes", "float_bytes"))
    steps = "".join(f"{line}\n" for line in history.in_words(result["steps"]))
    origin = "the text" if result["calibration"] == "text" else "the model's own text"
    return (
        f"Wrote {result['out']} as {result['format']}, in {result['seconds']:.0f} s.\n"
        f"{steps}Size             {size}, from {before}. The weights take "
        f"{result['bits_per_weight']:.2f} bits each.\n"
        f"{evaluate.figures(result)}\n"
        f"Measured on {result['tokens']:,} tokens of {origin}, which calibration did not see."
    )


def _write(model: Any, tokenizer: Any, out: Path, is_gguf: bool) -> int:
    """Returns the bytes written."""
    if is_gguf:
        nuq.gguf.export(model, tokenizer, out)
        return paths.size_of(out)
    keys = loading.INDEX, "model.safetensors"
    with files.replacing_files(out, keys, paths.earlier_model(out)) as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return paths.size_of(folder)


def _job(options: argparse.Namespace, block_type: str | None, source: Source, place: Place) -> Job:
    """The best recipe that the format and the memory allow."""
    qconfig, barred = (_qconfig(block_type), blocks.BARRED) if block_type else (None, {})
    if streams := not place.fits(source):
        barred = {history.OUTPUT_AWARE: _STREAMS, **barred}
    rules = configs.rules_of(hf.NuqConfig(options.bits or 4), source.skeleton, qconfig)
    recipe = Recipe.resolve("best", has_data=True, streams=streams, barred=barred)
    budget, device = place.budget if place.is_given else None, place.device if streams else None
    return Job(rules, recipe, budget, not options.quiet, device)


def _pack_ends(model: Any, block_type: str | None, chosen: str | None) -> None:
    """The embedding and the head, without data. GPTQ would take the most memory on these."""
    head = chosen or (blocks.FOR_HEAD if block_type else "float")
    if head == "float":
        return
    ends: Any = nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
    embedding = head if ends[0].weight is ends[1].weight else chosen or block_type or head
    rules = Rules(paths={"0": _qconfig(embedding), "1": _qconfig(head)})
    barred = dict.fromkeys(history.STEPS, "the embedding and the head are rounded without data")
    recipe = Recipe.resolve("best", has_data=False, streams=False, barred=barred)
    Job(rules, recipe, progress=False).run(ends, None, inplace=True)


def _qconfig(block_type: str) -> Any:
    return nuq.qconfig(blocks.preset(block_type))


def _block_type(options: argparse.Namespace, is_gguf: bool) -> str | None:
    """None stands for fitted levels."""
    bits, name = options.bits, options.format
    if name is None and is_gguf and (name := blocks.FOR_BITS.get(bits or 4)) is None:
        raise UsageError(f"GGUF takes --bits {GGUF_BITS}. For {bits} bits, let --out name a folder")
    if name is not None and bits not in (None, own := FORMATS[name].codebook.bits):
        raise UsageError(f"--format {name} has {own} bits, and --bits is {bits}")
    return name


def _require_gguf(model: Any, tokenizer: Any) -> None:
    with extras.required("gguf"):
        from nuq_observers.targets.gguf import writing

    try:
        writing.check(model, tokenizer)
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
