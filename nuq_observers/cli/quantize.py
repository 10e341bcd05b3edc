"""`nuq quantize`: from a float model to a GGUF file or a transformers folder."""

import argparse
import collections
import contextlib
import functools
import time
from typing import Any

import torch
from torch import nn

import nuq_observers as nuq
from nuq_observers import hf as hf  # It comes first, to name a missing package.
from nuq_observers.adapters.hf import folders, splitting
from nuq_observers.cli import evaluate, mixing, outputs, paths, planning, texts
from nuq_observers.cli.models import Source
from nuq_observers.cli.planning import Work
from nuq_observers.cli.progress import Progress
from nuq_observers.nn import history
from nuq_observers.nn.packed import all_packed_weights
from nuq_observers.storage import files, loading
from nuq_observers.targets.gguf import ends, folding

_SETTLED = "out", "format", "block_by_block", "calibration"


def run(options: argparse.Namespace) -> dict[str, Any]:
    """With several formats, the result has each one's under `outputs`."""
    started, asked = time.perf_counter(), outputs.each(options)
    inputs = options.model, options.template, *options.text
    for own in asked:
        outputs.block_type(own)  # It refuses options that do not go together.
        paths.check_output(own.out, options.force, *inputs, is_folder=not outputs.is_gguf(own))
    texts.require_files(options.text)
    with contextlib.ExitStack() as exits:
        for own in () if options.dry_run else asked:
            exits.enter_context(files.sole_writer(own.out, outputs.beside(own.out, "nuq-lock")))
        works = [first := Work(asked[0]), *map(first.for_output, asked[1:])]
        plans = [work.plan(work is first) for work in works]
        if options.dry_run:
            return _joined(plans)
        if not options.quiet:
            print(describe(_joined(plans)))
        stages = [_as_stages(work, plan["stages"]) for work, plan in zip(works, plans, strict=True)]
        with (progress := Progress(dict(collections.ChainMap(*stages)))).shown(options.quiet):
            results = _quantize(works, progress)
    seconds = {"seconds": round(time.perf_counter() - started, 1)}
    settled = ({key: plan[key] for key in _SETTLED} for plan in plans)
    return _joined([own | result | seconds for own, result in zip(settled, results, strict=True)])


def _joined(each: list[dict[str, Any]]) -> dict[str, Any]:
    return {"outputs": each} if each[1:] else each[0]


def _stage(work: Work, name: str) -> str:
    is_shared = name == "Sampling" or len(work.options.formats or ()) < 2
    return name if is_shared else f"{name} {work.options.format}"


def _as_stages(work: Work, seconds: dict[str, float]) -> dict[str, float]:
    return {_stage(work, name): own for name, own in seconds.items()}


def _quantize(works: list[Work], progress: Progress) -> list[dict[str, Any]]:
    """All that is done goes into folders that outlive a failure, so that the command resumes."""
    first, way = works[0], works[0].way
    batches = first.batches or _sampled(first, progress)
    held_out = batches[1 :: planning.HELD_OUT]
    del batches[1 :: planning.HELD_OUT]
    batches += _sampled(first, progress) if first.added else []
    with first.source.opened(way, first.unfinished.parent) as model:
        # The folded model computes the same, so it also serves as the float one.
        folding.apply(model, folds := folding.find(model, first.template) if first.folds else [])
        if first.options.size is not None:
            progress.begin("Choosing")
            first.choose_types(model, batches)
        for work in works:
            progress.begin(_stage(work, "Quantizing"))
            folders.fill_folder(model, work.unfinished, work.job, batches, True, progress.report)
        results = [_finish(work, model, folds, batches, held_out, progress) for work in works]
    for work in works:
        paths.clear_unfinished(work.unfinished, work.options.out)
    return results


def _finish(
    work: Work, model: Any, folds: Any, batches: Any, held_out: Any, progress: Progress
) -> dict[str, Any]:
    options, source, way = work.options, work.source, work.way
    progress.begin(_stage(work, "Packing"))
    quantized = Source(str(work.unfinished), options.trust_remote_code, is_float=False).load()
    quantized.name_or_path = model.name_or_path
    if not way.streams:
        quantized.to(way.device)
    folding.note(quantized, folds)
    if types := work.types.of_ends(quantized):
        ends.pack(quantized, types, batches, way.device)
    if work.target:
        work.target.share_global_scales(quantized)
    progress.begin(_stage(work, "Evaluating"))
    quality = evaluate.measure(model, quantized, held_out, work.place, way.streams, progress)

    progress.begin("Writing")
    dtype = _restore_dtype(quantized, source.dtype)
    paths.check_output(options.out, options.force, is_folder=not work.is_gguf)
    size = _write(quantized, work, dtype)
    weights = all_packed_weights(quantized)
    return {
        "types": work.types.counts(model),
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
    if "outputs" in result:
        return "\n\n".join(map(describe, result["outputs"]))
    if "stages" in result:
        return planning.describe(result)
    size, before = (paths.megabytes(result[key]) for key in ("bytes", "float_bytes"))
    steps = "".join(f"{line}\n" for line in history.in_words(result["steps"]))
    steps += f"Tensors          {mixing.in_words(result['types'])}\n" * bool(result["types"])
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
