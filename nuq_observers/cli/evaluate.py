"""`nuq evaluate`: a saved model against its float original."""

import argparse
import warnings
from typing import Any

import torch
from torch import Tensor

from nuq_observers import hf
from nuq_observers.adapters.hf import evaluation
from nuq_observers.adapters.hf.text import CHARACTERS_PER_TOKEN, as_batches
from nuq_observers.cli import paths
from nuq_observers.cli.models import Place, Source, load_saved

_SEED = 1  # Calibration samples with 0, so this text is new to the quantized model.


def run(options: argparse.Namespace) -> dict[str, Any]:
    paths.is_gguf(options.quantized)  # A wrong path fails before anything is downloaded.
    text = options.text and paths.read_text(options.text, options.tokens * CHARACTERS_PER_TOKEN)
    place = Place(options)
    source = Source(options.model, options.trust_remote_code, revision=options.revision)
    batches = text and _batches(text, source, options)
    with source.opened(place) as model:
        quantized = load_saved(options.quantized, model, options.trust_remote_code)
        quantized = quantized.to(place.device if place.fits(source) else "cpu", torch.float32)
        if not batches:
            sampling = {"tokens": options.tokens, "progress": not options.quiet}
            own = hf.sample_batches(model, generator=torch.manual_seed(_SEED), **sampling)
            batches = [batch["input_ids"] for batch in own]
        quality = evaluation.compare(model, quantized, batches, not options.quiet)
    return {"text": str(options.text) if text else None, **quality._asdict()}


def describe(result: dict[str, Any]) -> str:
    origin = result["text"] or "the float model's own text"
    return f"{figures(result)}\nMeasured on {result['tokens']:,} tokens of {origin}."


def figures(result: dict[str, Any]) -> str:
    perplexity, before = result["perplexity"], result["float_perplexity"]
    return (
        f"KL divergence    {result['kl']:.4f}\n"
        f"Perplexity       {perplexity:.2f}, and {before:.2f} in float\n"
        f"Top-1 agreement  {result['top_1_agreement']:.1%}"
    )


def window_of(source: Source) -> int:
    longest = getattr(source.config.get_text_config(), "max_position_embeddings", None)
    return min(longest or evaluation.WINDOW, evaluation.WINDOW)


def _batches(text: str, source: Source, options: argparse.Namespace) -> tuple[Tensor, ...]:
    window = window_of(source)
    count = options.tokens // window
    rows = evaluation.spread(evaluation.windows(source.tokenizer(), text, window), count)
    if not len(rows):
        raise ValueError(f"{options.text} is too short: give {window} tokens or more, or no --text")
    if len(rows) < count:
        message = f"the text has only {rows.numel()} of the {options.tokens} tokens."
        warnings.warn(message, stacklevel=1)
    return as_batches(rows)
