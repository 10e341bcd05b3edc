"""`nuq evaluate`: a saved model against its float original."""

import argparse
import contextlib
import itertools
import warnings
from typing import Any

import torch

from nuq_observers import hf as hf  # It comes first, to name a missing package.
from nuq_observers.adapters.hf import evaluation, text
from nuq_observers.cli import paths, texts
from nuq_observers.cli.arguments import TOKENS, UsageError
from nuq_observers.cli.footprint import Shape
from nuq_observers.cli.models import Place, Source, Way, load_saved
from nuq_observers.cli.progress import Progress
from nuq_observers.cli.timing import Timer

_SEED = 1  # Calibration samples with 0, so this text is new to the quantized model.


def run(options: argparse.Namespace) -> dict[str, Any]:
    # A wrong path fails before anything is downloaded.
    if not paths.is_gguf(options.quantized) and options.template:
        raise UsageError("--template is for a GGUF file")
    texts.require_files(options.text)
    place = Place(options)
    source = Source(options.model, options.trust_remote_code, revision=options.revision)
    tokens, window = texts.sizes(options, source.config)
    way, shape = Way(place.device, torch.float32, not place.fits(source)), Shape(source.skeleton)
    timer, stages = Timer(shape, place.device, options.quiet), {}
    if options.text:
        batches = _batches(options, source.tokenizer(), tokens, window)
    else:
        request, writing = place.for_sampling(source, _any_tokenizer(source), tokens, window)
        stages["Sampling"] = timer.sampling(request, writing)
    stages["Evaluating"] = timer.evaluating(tokens, torch.float32)
    with (progress := Progress(stages)).shown(options.quiet), source.opened(way) as model:
        trusts = options.trust_remote_code
        quantized = load_saved(options.quantized, model, trusts, way.streams, options.template)
        quantized = quantized.to("cpu" if way.streams else place.device, torch.float32)
        if not options.text:
            with contextlib.nullcontext(model) if writing == way else source.opened(writing) as own:
                progress.begin("Sampling")
                batches = request.sample(own, _SEED, progress.report)
            del own
        progress.begin("Evaluating")
        quality = measure(model, quantized, batches, place, way.streams, progress)
    return {"text": texts.named(options.text) or None, **quality}


def measure(
    model: Any, quantized: Any, batches: list[Any], place: Place, streams: bool, progress: Progress
) -> dict[str, Any]:
    ids = [batch["input_ids"] for batch in batches]
    if streams:  # Each batch reads all the weights, so few and large ones are quicker.
        most = place.budget // Shape(model).logits(2)
        alike = (torch.cat([*own]) for _, own in itertools.groupby(ids, lambda own: own.shape[1]))
        ids = [batch for rows in alike for batch in text.as_batches(rows, min(most, TOKENS))]
    return evaluation.compare(model, quantized, progress.each(ids), place.device)._asdict()


def describe(result: dict[str, Any]) -> str:
    origin = result["text"] or "the float model's own text"
    return f"{figures(result)}\nMeasured on {result['tokens']:,} tokens of {origin}."


def figures(result: dict[str, Any]) -> str:
    perplexity, before = result["perplexity"], result["float_perplexity"]
    error = result["kl_standard_error"]
    spread = "" if error is None else f", with a standard error of {error:.4f}"
    return (
        f"KL divergence    {result['kl']:.4f}{spread}\n"
        f"Perplexity       {perplexity:.2f}, and {before:.2f} in float\n"
        f"Top-1 agreement  {result['top_1_agreement']:.1%}"
    )


def _any_tokenizer(source: Source) -> Any:
    """Sampling needs one only for its chat template."""
    try:
        return source.tokenizer()
    except (OSError, ValueError) as error:
        warnings.warn(f"no conversations are sampled: {error}", stacklevel=1)
        return None


def _batches(options: argparse.Namespace, tokenizer: Any, tokens: int, window: int) -> list[Any]:
    pieces = texts.read(options.text, window)
    batches = text.batches_of(tokenizer, pieces, tokens, window, others=True)
    if text.count_tokens(batches) < (least := min(window, evaluation.WINDOW)):
        raise ValueError(
            f"{texts.named(options.text)} is too short: give {least} tokens or more, or no --text"
        )
    text.warn_if_short(batches, tokens)
    return batches
