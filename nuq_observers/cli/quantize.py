"""`nuq quantize`: from a float model to a GGUF file or a transformers folder."""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import nuq_observers as nuq
from nuq_observers import hf as hf  # It comes first, to name a missing package.
from nuq_observers.adapters.hf import folders, splitting
from nuq_observers.cli import evaluate, paths, planning, texts
from nuq_observers.cli.arguments import UsageError
from nuq_observers.cli.models import Source
from nuq_observers.cli.planning import Work
from nuq_observers.cli.progress import Progress
from nuq_observers.model.rules import Rules
from nuq_observers.nn import history
from nuq_observers.nn.packed import all_packed_weights
from nuq_observers.storage import files, loading


def run(options: argparse.Namespace) -> dict[str, Any]:
    started, out, is_gguf = time.perf_counter(), options.out, options.out.suffix.lower() == ".gguf"
    if out.suffix.lower() in (".safetensors", ".bin", ".pt", ".onnx"):
        raise UsageError(f"--out must name a .gguf file or a folder, and not a {out.suffix} file")
    block_type, unfinished = planning.block_type(options, is_gguf), _beside(out, "unfinished")
    inputs = options.model, options.template, *options.text
    paths.check_output(out, options.force, *inputs, is_folder=not is_gguf)
    texts.require_files(options.text)
    if options.dry_run:
        return Work(options, block_type, is_gguf, unfinished).plan()
    with files.sole_writer(out, _beside(out, "nuq-lock")):
        plan = (work := Work(options, block_type, is_gguf, unfinished)).plan()
        if not options.quiet:
            print(planning.describe(plan))
        with (progress := Progress(plan["stages"])).shown(options.quiet):
            result = _quantize(work, progress)
    settled = {key: plan[key] for key in ("out", "format", "block_by_block", "calibration")}
    return settled | result | {"seconds": round(time.perf_counter() - started, 1)}


def _beside(out: Path, suffix: str) -> Path:
    return out.resolve().with_name(f".{out.resolve().name}.{suffix}")


def _quantize(work: Work, progress: Progress) -> dict[str, Any]:
    """All that is done goes into a folder that outlives a failure, so that the command resumes."""
    options, source, folder, way = work.options, work.source, work.unfinished, work.way
    batches = work.batches or _sampled(work, progress)
    held_out = batches[1 :: planning.HELD_OUT]
    del batches[1 :: planning.HELD_OUT]
    batches += _sampled(work, progress) if work.added else []
    with source.opened(way, folder.parent) as model:
        progress.begin("Quantizing")
        folders.fill_folder(model, folder, work.job, batches, True, progress.report)
        progress.begin("Packing")
        quantized = Source(str(folder), options.trust_remote_code, is_float=False).load()
        quantized.name_or_path = model.name_or_path
        if not way.streams:
            quantized.to(way.device)
        _pack_ends(quantized, work)
        if work.target:
            work.target.share_global_scales(quantized)
        quality = evaluate.measure(model, quantized, held_out, work.place, way.streams, progress)
    del model

    progress.begin("Writing")
    dtype = _restore_dtype(quantized, source.dtype)
    paths.check_output(options.out, options.force, is_folder=not work.is_gguf)
    size = _write(quantized, work, dtype)
    paths.clear_unfinished(folder, options.out)
    weights = all_packed_weights(quantized)
    return {
        "steps": history.tally(weight.history for weight in weights),
        "bytes": size,
        "float_bytes": source.skeleton.num_parameters() * dtype.itemsize,
        "bits_per_weight": _bits_per_weight(weights, quantized),
        **quality,
    }


def _sampled(work: Work, progress: Progress) -> Any:
    request = work.request
    sample = functools.partial(request.sample, seed=0, report=progress.report)
    with work.source.opened(work.writing, work.unfinished.parent) as model:
        progress.begin("Sampling")
        asked = request.tokens, request.window, work.tokenizer.chat_template
        return folders.own_text(model, work.unfinished, sample, *asked)


def describe(result: dict[str, Any]) -> str:
    if "stages" in result:
        return planning.describe(result)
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


def _write(model: Any, work: Work, dtype: torch.dtype) -> int:
    """Returns the bytes written."""
    tokenizer, out = work.tokenizer, work.options.out
    if work.is_gguf:
        nuq.gguf.export(model, tokenizer, out, template=work.template)
        return paths.size_of(out)
    keys = loading.INDEX, "model.safetensors"
    with files.replacing_files(out, keys, paths.earlier_model(out)) as folder:
        if work.target:
            work.target.write(model, folder, dtype)
        else:
            model.save_pretrained(folder)
        splitting.as_stored(tokenizer).save_pretrained(folder)
        return paths.size_of(folder)


def _pack_ends(model: Any, work: Work) -> None:
    if formats := work.formats_of_ends(model):
        ends = nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])
        rules = Rules(paths=dict(zip("01", map(planning.qconfig, formats), strict=True)))
        work.without_data(rules).run(ends, None, inplace=True)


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
