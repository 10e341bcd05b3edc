"""All that `nuq quantize` decides before it reads a weight, and the plan that it shows."""

import argparse
import copy
import dataclasses
import math
import warnings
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
from nuq_observers.cli import export, mixing, outputs, paths, texts
from nuq_observers.cli.footprint import Shape
from nuq_observers.cli.models import Place, Source, Way
from nuq_observers.cli.progress import duration
from nuq_observers.cli.timing import Timer
from nuq_observers.formats import FORMATS
from nuq_observers.model.rules import Rules
from nuq_observers.nn import history
from nuq_observers.storage import shards
from nuq_observers.targets import compressed_tensors
from nuq_observers.targets.gguf import blocks, budget, mixes

HELD_OUT = 5  # One batch in this many measures the result, and takes no part in calibration.
_LEAST = 640  # Tokens of text, so that there are two batches.
# A text gets half as many tokens again from the model. Short windows take few steps to sample.
_OWN_SHARE, _OWN_WINDOW = 0.4, 64
_CHOOSING = 4  # Times what evaluating takes, on as many tokens.
_OLD_TYPES = {4: "iq4_nl", 5: "q5_0"}  # For --bits, in release 0.2.
_GROUP = 64  # Of fitted levels. Each has a scale of 16 bits.


class Work:
    """Whatever can be refused without the weights is refused here.

    Attributes:
        block_type: the name of a mix, or `mixing.BY_SIZE`. None for any other format.
        batches: those of the user's text. `request` samples the others by `writing`.
        way: how the float model runs while it is quantized and measured.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._aim_at(options)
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
        if options.size is not None and streams:
            raise ValueError(
                "--size measures each layer's effect, for which the model must fit in --memory: "
                "raise that, or name a --format"
            )
        self.types = self._types()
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

    def for_output(self, options: argparse.Namespace) -> "Work":
        """The same work for another format. It takes this one's text."""
        other = copy.copy(self)
        other._aim_at(options)
        other.target, other.types = _target(options, self.source.skeleton), other._types()
        other.job = other._job()
        return other

    def choose_types(self, model: Any, batches: list[Any]) -> None:
        """For `--size`."""
        from nuq_observers.targets.gguf import writing

        packed = self.types.inner | self.types.of_ends(model)
        known = self.tokenizer, self.template, packed, self._stored_itemsize
        kept, beside = self.unfinished / paths.TYPES, writing.bytes_beside(model, *known)
        self.types.choose(model, batches, beside, kept, bool(self.earlier))
        self.job = self._job()

    @property
    def folds(self) -> bool:
        """Whether column scales go into the layers before. A run of release 0.2 had none."""
        return bool(self.block_type) and self.earlier.get("version") != 1

    def plan(self, is_first: bool = True) -> dict[str, Any]:
        options, skeleton, way = self.options, self.source.skeleton, self.way
        shape, ends = Shape(skeleton, self.job.rules), self.types.of_ends(skeleton)
        tokens = text.count_tokens(self.batches) or self.tokens
        seen, size = tokens - tokens // HELD_OUT, self._bytes(shape, self.types.inner | ends)
        has_text = (self.unfinished / shards.TEXT).exists()
        samples = is_first and bool(self.added or not self.batches) and not has_text
        if options.size is not None:
            self.types.require_room(size)
            widest = budget.uniform(skeleton, [*self._layers(), *mixes.ends_of(skeleton)], "q8_0")
            packed = {name: widest[name] for name in self.types.inner | ends}
            size = min(options.size, self._bytes(shape, packed))
        recipe = self.job.recipe
        steps = recipe.steps + [history.COLUMN_SCALES] * self.folds
        # This comes before the timing grows the process.
        needed = self._memory(shape, seen + self.added, size, samples)
        stages = self._stages(shape, bool(ends), tokens, seen, samples)
        return {
            "out": str(options.out),
            "format": self.block_type or options.format or f"{options.bits or 4}-bit fitted levels",
            "types": self.types.counts(skeleton) if options.size is None else {},
            "recipe": steps,
            "left_out": {step: why for step, why in recipe.left_out.items() if step not in steps},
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

    def _aim_at(self, options: argparse.Namespace) -> None:
        self.options, self.is_gguf = options, outputs.is_gguf(options)
        self.block_type, self.unfinished = (
            outputs.block_type(options),
            outputs.beside(options.out, "unfinished"),
        )
        self.earlier = shards.unfinished_job(self.unfinished) or {}

    def _layers(self) -> list[str]:
        skeleton = self.source.skeleton
        rules = Rules.of(configs.rules_of(hf.NuqConfig(), skeleton), self.skip)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The work itself warns of layers that stay float.
            return list(rules.select(skeleton))

    def _types(self) -> mixing.Types:
        options, joined = self.options, self.template.joined if self.template else []
        known = self.source.skeleton, self._layers(), self.skip, joined
        types = mixing.Types(options, self.block_type, *known)
        if self.earlier.get("version") == 1 and types.mix:  # Release 0.2 had one type for all.
            usual = types.mix.usual
            usual = usual if options.format else _OLD_TYPES.get(options.bits or 4, usual)
            types.inner = dict.fromkeys(types.inner, usual)
        return types

    def _job(self) -> Job:
        """The best recipe that the format and the memory allow."""
        place, skeleton, streams = self.place, self.source.skeleton, self.way.streams
        mix, named = self.types.mix, mixes.qconfigs(self.types.inner)
        # Only the timing's narrow stand-in takes the default.
        own, barred = (qconfig(_like(mix.usual)), blocks.BARRED) if mix else (None, {})
        rules = configs.rules_of(hf.NuqConfig(self.options.bits or 4, _GROUP), skeleton, own)
        rules = dataclasses.replace(Rules.of(rules, self.skip), paths=named)
        if self.target:
            rules, barred = self.target.rules, compressed_tensors.BARRED
        if streams and self.earlier.get("version") == 1:
            barred = {**shards.BARRED_IN_VERSION_1, **barred}
        recipe = Recipe.resolve("best", has_data=True, barred=barred)
        # Release 0.2 asked for its steps by name, and the stored job must match.
        required = tuple(self.earlier.get("inputs", {}).get(shards.REQUIRED, ()))
        recipe = dataclasses.replace(recipe, required=required)
        room = place.budget - 4 * skeleton.num_parameters() * (not streams)
        if self.earlier and not place.is_given:
            room = self.earlier["memory_budget"]
        return Job(rules, recipe, room, False, place.device if streams else None)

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

    def _bytes(self, shape: Shape, types: dict[str, str]) -> int:
        skeleton, fitted = self.source.skeleton, (self.options.bits or 4) + 16 / _GROUP
        fitted = self.target.format.bits_per_weight if self.target else fitted
        typed = sum(weight.numel() for weight in set(map(skeleton.get_parameter, types)))
        others = 0 if self.block_type else shape.chosen
        rest = (shape.weights - typed - others) * self._stored_itemsize
        return math.ceil(budget.size_of(skeleton, types) + others * fitted / 8 + rest)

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
        self, shape: Shape, packs_ends: bool, tokens: int, seen: int, samples: bool
    ) -> dict[str, float]:
        """The seconds of each."""
        timer = Timer(shape, self.way.device, self.options.quiet and not self.options.dry_run)
        dtype, writing, table = self.way.widest, self.writing, shape.vocabulary * shape.hidden
        stages = {"Sampling": timer.sampling(self.request, writing)} if samples else {}
        done = min(len(list(self.unfinished.glob("packed-*"))) / shape.blocks, 1)
        quantizing = timer.quantizing(
            dataclasses.replace(self.job, memory_budget=None), seen + self.added, dtype
        )
        if self.options.size is not None and not self.earlier:
            stages["Choosing"] = _CHOOSING * timer.evaluating(min(seen, budget.TOKENS), dtype)
        # The head takes one pass, and then about half of what as many other weights take.
        tables = table * (2 - mixes.is_tied(self.source.skeleton))
        packing = (timer.evaluating(seen, dtype) + quantizing * tables / shape.chosen) / 2
        return stages | {
            "Quantizing": timer.loading(dtype) + quantizing * (1 - done),
            "Packing": packing * packs_ends,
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
        *[f"Tensors      {mixing.in_words(plan['types'])}"] * bool(plan["types"]),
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


def _target(options: argparse.Namespace, model: Any) -> compressed_tensors.Target | None:
    if options.format not in compressed_tensors.SCHEMES:
        return None
    return compressed_tensors.Target(options.format, model, configs.rules_of(hf.NuqConfig(), model))


def _like(block_type: str) -> str:
    """A type that is solved in the same way, and takes narrow rows."""
    return block_type if FORMATS[block_type].is_native else "q5_1"
