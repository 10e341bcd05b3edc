"""All that `nuq quantize` decides before it reads a weight, and the plan that it shows."""

import argparse
import dataclasses
import math
from pathlib import Path
from typing import Any

import psutil
import torch

import nuq_observers as nuq
from nuq_observers import hf
from nuq_observers._support import memory
from nuq_observers.adapters.hf import options as configs
from nuq_observers.adapters.hf import text
from nuq_observers.adapters.hf.sampling import Request
from nuq_observers.calibrate.pipeline import Job
from nuq_observers.calibrate.recipe import Recipe
from nuq_observers.cli import export, paths, texts
from nuq_observers.cli.arguments import GGUF_BITS, UsageError
from nuq_observers.cli.footprint import Shape
from nuq_observers.cli.models import Place, Source, Way
from nuq_observers.cli.progress import duration
from nuq_observers.cli.timing import Timer
from nuq_observers.formats import FORMATS
from nuq_observers.model.rules import Rules
from nuq_observers.nn import history
from nuq_observers.storage import shards
from nuq_observers.targets import compressed_tensors
from nuq_observers.targets.gguf import blocks

HELD_OUT = 5  # One batch in this many measures the result, and takes no part in calibration.
_LEAST = 640  # Tokens of text, so that there are two batches.
# A text gets half as many tokens again from the model. Short windows take few steps to sample.
_OWN_SHARE, _OWN_WINDOW = 0.4, 64
_GROUP = 64  # Of fitted levels. Each has a scale of 16 bits.


class Work:
    """Whatever can be refused without the weights is refused here.

    Attributes:
        batches: those of the user's text. `request` samples the others by `writing`.
        way: how the float model runs while it is quantized and measured.
    """

    def __init__(
        self, options: argparse.Namespace, block_type: str | None, is_gguf: bool, unfinished: Path
    ) -> None:
        self.options, self.block_type, self.is_gguf = options, block_type, is_gguf
        self.unfinished, self.earlier = unfinished, shards.unfinished_job(unfinished) or {}
        self.place = place = Place(options)
        self.source = source = Source(
            options.model, options.trust_remote_code, revision=options.revision
        )
        self.tokenizer = source.tokenizer()
        self.target = _target(options, source.skeleton)
        # The free memory may have changed since, and a resumed run must go on as it began.
        is_old, streams = self.earlier.get("version") == 1, not place.fits(source)
        if self.earlier and not place.is_given:
            streams = is_old or self.earlier["device"] is not None
        self.way = Way(place.device, source.dtype if streams and is_old else torch.float32, streams)
        self.template, self.skip = export.for_quantizing(options, source, self.tokenizer, self.way)
        self.job = self._job()
        tokens, self.window = texts.sizes(options, source.config)
        self.tokens = tokens * HELD_OUT // (HELD_OUT - 1)
        self.batches = self._batches(is_old) if options.text else []
        sizes, self.added = (self.tokens, self.window), 0
        if self.batches and not is_old:
            self.added = int(_OWN_SHARE * text.count_tokens(self.batches))
            sizes = self.added, min(self.window, _OWN_WINDOW)
        self.request, self.writing = place.for_sampling(source, self.tokenizer, *sizes)
        if is_old:  # Release 0.2 kept no text, so the same is sampled again.
            self.request = Request(*sizes, repeats_0_2=True)
            self.writing = self.way._replace(device=torch.device("cpu"))

    def formats_of_ends(self, model: Any) -> tuple[str, ...]:
        """Of the embedding and the head. Empty if they stay float."""
        chosen = self.options.embedding
        if (head := chosen or (blocks.FOR_HEAD if self.block_type else "float")) == "float":
            return ()
        return head if _is_tied(model) else chosen or self.block_type or head, head

    def without_data(self, rules: Rules) -> Job:
        """For the embedding and the head. GPTQ would take the most memory on these."""
        reason = "the embedding and the head are rounded without data"
        barred = dict.fromkeys(history.STEPS, reason)
        recipe = Recipe.resolve("best", has_data=False, barred=barred)
        return Job(rules, recipe, progress=False, device=self.job.device)

    def plan(self) -> dict[str, Any]:
        options, skeleton, way = self.options, self.source.skeleton, self.way
        shape, ends = Shape(skeleton, self.job.rules), self.formats_of_ends(skeleton)
        ends = ends[_is_tied(skeleton) :]
        tokens = text.count_tokens(self.batches) or self.tokens
        seen, size = tokens - tokens // HELD_OUT, self._bytes(shape, ends)
        has_text = (self.unfinished / shards.TEXT).exists()
        samples = bool(self.added or not self.batches) and not has_text
        needed = self._memory(
            shape, seen + self.added, size, samples
        )  # Before the timing grows the process.
        stages = self._stages(shape, ends, tokens, seen, samples)
        return {
            "out": str(options.out),
            "format": self.block_type or options.format or f"{options.bits or 4}-bit fitted levels",
            "recipe": self.job.recipe.steps,
            "left_out": dict(self.job.recipe.left_out),
            "calibration": "text" if self.batches else "sampled",
            "calibration_tokens": seen,
            "added_tokens": self.added,
            "window": self.window,
            "device": str(way.device),
            "block_by_block": way.streams,
            "resumes": bool(self.earlier or has_text),
            "bytes": size,
            "float_bytes": shape.weights * self._stored_itemsize,
            "memory_bytes": needed,
            "seconds": round(sum(stages.values()), 1),
            "stages": {name: round(seconds, 1) for name, seconds in stages.items()},
        }

    @property
    def _stored_itemsize(self) -> int:
        return (self.source.dtype or torch.float32).itemsize

    def _job(self) -> Job:
        """The best recipe that the format and the memory allow."""
        place, skeleton, streams = self.place, self.source.skeleton, self.way.streams
        own, barred = (qconfig(self.block_type), blocks.BARRED) if self.block_type else (None, {})
        rules = configs.rules_of(hf.NuqConfig(self.options.bits or 4, _GROUP), skeleton, own)
        rules = export.within(rules, skeleton, self.template, self.skip)
        if self.target:
            rules, barred = self.target.rules, compressed_tensors.BARRED
        if streams and self.earlier.get("version") == 1:
            barred = {**shards.BARRED_IN_VERSION_1, **barred}
        recipe = Recipe.resolve("best", has_data=True, barred=barred)
        # Release 0.2 asked for its steps by name, and the stored job must match.
        required = tuple(self.earlier.get("inputs", {}).get(shards.REQUIRED, ()))
        recipe = dataclasses.replace(recipe, required=required)
        budget = place.budget - 4 * skeleton.num_parameters() * (not streams)
        if self.earlier and not place.is_given:
            budget = self.earlier["memory_budget"]
        return Job(rules, recipe, budget, False, place.device if streams else None)

    def _batches(self, is_old: bool) -> list[Any]:
        files, tokens = self.options.text, self.tokens
        pieces = texts.read(files, self.window)
        if is_old:  # Release 0.2 read only the start of the text.
            pieces = text.first(pieces, tokens)
        batches = text.batches_of(self.tokenizer, pieces, tokens, self.window)
        if text.count_tokens(batches) < _LEAST or len(batches) < 2:
            least = max(_LEAST, self.window + 128)
            raise ValueError(
                f"{texts.named(files)} is too short: give {least} tokens or more, or no --text"
            )
        text.warn_if_short(batches, tokens)
        return batches

    def _bytes(self, shape: Shape, ends: tuple[str, ...]) -> int:
        fitted, table = (self.options.bits or 4) + 16 / _GROUP, shape.vocabulary * shape.hidden
        fitted = self.target.format.bits_per_weight if self.target else fitted
        bits = shape.chosen * (FORMATS[own].bits_per_weight if (own := self.block_type) else fitted)
        bits += sum(table * FORMATS[name].bits_per_weight for name in ends)
        rest = shape.weights - shape.chosen - table * len(ends)
        return math.ceil(bits / 8 + rest * self._stored_itemsize)

    def _memory(self, shape: Shape, tokens: int, size: int, samples: bool) -> int:
        """The peak on the device."""
        way, writing, job = self.way, self.writing, self.job
        batch, is_host = max(self.window, text.BATCH_TOKENS), way.device.type == "cpu"
        work = min(shape.calibrating(job.recipe, tokens, batch, way.widest), job.memory_budget or 0)
        measuring = size * (is_host or not way.streams) + shape.logits(batch)
        peak = shape.held(way.widest, way.streams) + max(work, measuring)
        if samples:
            sizes = shape.config, writing.widest
            cache = self.request.rows(*sizes) * self.request.row_bytes(*sizes)
            peak = max(peak, shape.held(writing.widest, writing.streams) + cache)
        return int(peak + psutil.Process().memory_info().rss * is_host)

    def _stages(
        self, shape: Shape, ends: tuple[str, ...], tokens: int, seen: int, samples: bool
    ) -> dict[str, float]:
        """The seconds of each."""
        timer = Timer(shape, self.way.device, self.options.quiet and not self.options.dry_run)
        dtype, writing, table = self.way.widest, self.writing, shape.vocabulary * shape.hidden
        stages = {"Sampling": timer.sampling(self.request, writing)} if samples else {}
        done = min(len(list(self.unfinished.glob("packed-*"))) / shape.blocks, 1)
        quantizing = timer.quantizing(
            dataclasses.replace(self.job, memory_budget=None), seen + self.added, dtype
        )
        jobs = (self.without_data(Rules.of(qconfig(name))) for name in ends)
        return stages | {
            "Quantizing": timer.loading(dtype) + quantizing * (1 - done),
            "Packing": sum(timer.rounding(job, table) for job in jobs),
            "Evaluating": timer.evaluating(tokens - seen, dtype),
        }


def describe(plan: dict[str, Any]) -> str:
    size, before = (paths.megabytes(plan[key]) for key in ("bytes", "float_bytes"))
    origin = "the text" if plan["calibration"] == "text" else "the model's own text"
    stages = (f"{name.lower()} {duration(own)}" for name, own in plan["stages"].items() if own >= 1)
    added = plan["added_tokens"]
    way = "block by block" if plan["block_by_block"] else "with the whole model in memory"
    lines = [
        f"Output       {plan['out']}, as {plan['format']}",
        f"Recipe       {', '.join(plan['recipe'])}",
        *(f"Left out     {step} ({reason})" for step, reason in plan["left_out"].items()),
        f"Calibration  {plan['calibration_tokens']:,} tokens of {origin}, in windows of "
        f"{plan['window']}" + f", and {added:,} of the model's own" * bool(added),
        f"Size         about {size}, from {before}",
        f"Memory       about {memory.gib(plan['memory_bytes'])} on {plan['device']}, {way}",
        f"Time         about {duration(plan['seconds'])} ({', '.join(stages) or 'nearly done'})",
    ]
    resumes = "An unfinished run is there. It is resumed if its text and settings are the same."
    return "\n".join(lines + [resumes] * plan["resumes"])


def qconfig(block_type: str) -> Any:
    return nuq.qconfig(blocks.preset(block_type))


def block_type(options: argparse.Namespace, is_gguf: bool) -> str | None:
    """None stands for fitted levels, or for a scheme of compressed-tensors."""
    bits, name = options.bits, options.format
    if name in compressed_tensors.SCHEMES:
        if is_gguf or bits not in (None, 4) or options.embedding not in (None, "float"):
            raise UsageError(f"--format {name} writes a folder, with 4 bits and a float embedding")
        return None
    if name is None and is_gguf and (name := blocks.FOR_BITS.get(bits or 4)) is None:
        raise UsageError(f"GGUF takes --bits {GGUF_BITS}. For {bits} bits, let --out name a folder")
    if name is not None and bits not in (None, own := FORMATS[name].codebook.bits):
        raise UsageError(f"--format {name} has {own} bits, and --bits is {bits}")
    return name


def _target(options: argparse.Namespace, model: Any) -> compressed_tensors.Target | None:
    if options.format not in compressed_tensors.SCHEMES:
        return None
    return compressed_tensors.Target(options.format, model, configs.rules_of(hf.NuqConfig(), model))


def _is_tied(model: Any) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight
