"""What 4-bit weights and activations cost a sentence encoder and a vision transformer.

MiniLM calibrates and evaluates on different sentences of Python's manual, and DINOv2 on different
collages. Weights have a scale for each channel, and activations one for the tensor.
"""

import argparse
import copy
import functools
import itertools
import random
import re
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import timing
import torch
from collages import collages
from torch import Tensor, nn
from torch.ao import quantization as ao
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

import nuq_observers as nuq

MINILM, DINOV2 = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
OBSERVERS = {"fitted": nuq.OptimalObserver, "APoT": nuq.APoTObserver}
APOT = nuq.FakeQuantize.with_args(observer=nuq.APoTObserver, bits=4)
README = ao.QConfig(activation=APOT, weight=APOT.with_args(axis=0))
ROWS = "layers", "products", "both", "readme", "dinov2"
Batches = list[dict[str, Tensor]]


def sentences(count: int = 128) -> list[Batches]:
    """Batches for calibration, and for evaluation."""
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    every = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,'-]{40,300}\.", text)))
    chosen = random.Random(0).sample(every, 2 * count)
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    batches = [
        dict(tokenizer(chosen[i : i + 16], padding=True, return_tensors="pt"))
        for i in range(0, len(chosen), 16)
    ]
    return [batches[::2], batches[1::2]]


def embed(model: nn.Module, batches: Batches) -> Tensor:
    tokens = (model(**b).last_hidden_state * b["attention_mask"][..., None] for b in batches)
    return torch.cat([own.sum(1) for own in tokens])


def calibrated(prepared: nn.Module, batches: Batches) -> nn.Module:
    for batch in batches:
        prepared(**batch)
    return nuq.convert(prepared.eval())


def w4a4(observer: Any) -> ao.QConfig:
    return nuq.qconfig(observer.with_args(bits=4, axis=0), observer.with_args(bits=4))


def minilm(rows: list[str], count: int) -> Iterator[list[str]]:
    model, (seen, unseen) = AutoModel.from_pretrained(MINILM).eval(), sentences()
    expected, seen = embed(model, unseen), seen[: max(count // 16, 1)]
    in_one_call = functools.partial(nuq.quantize_model, model, calibration=seen, progress=False)

    def row(label: str, quantized: nn.Module) -> list[str]:
        cosine = F.cosine_similarity(embed(quantized, unseen), expected).mean()
        return [f"MiniLM, {label}", f"{cosine:.3f}"]

    labels = {"layers": "W4A4", "products": "attention alone", "both": "W4A4 and attention"}
    for kind in (kind for kind in labels if kind in rows):
        for name, observer in OBSERVERS.items():
            mapping = ao.QConfigMapping().set_global(None if kind == "products" else w4a4(observer))
            if kind != "layers":
                mapping.set_object_type(F.scaled_dot_product_attention, w4a4(observer))
            yield row(f"{labels[kind]}, {name}", in_one_call(mapping))
    if "readme" in rows:
        marked = copy.deepcopy(model)
        marked.qconfig = README
        # QAT takes no optimizer step, so its rows show where training starts.
        flows: dict[str, Callable[[], nn.Module]] = {
            "torch.ao's `prepare`": lambda: ao.prepare(marked),
            "torch.ao's `prepare_qat`": lambda: ao.prepare_qat(copy.deepcopy(marked).train()),
            "`nuq.prepare`": lambda: nuq.prepare(model, README),
            "`nuq.prepare_qat`": lambda: nuq.prepare_qat(model, README).train(),
        }
        for name, prepare in flows.items():
            yield row(f"the README's QConfig, {name}", calibrated(prepare(), seen))
        yield row("the README's QConfig, `quantize_model`", in_one_call(README))


def dinov2(counts: list[int]) -> Iterator[list[str]]:
    model, (seen, unseen) = AutoModel.from_pretrained(DINOV2).eval(), collages(*counts)

    def class_tokens(candidate: nn.Module) -> Tensor:
        return torch.cat([candidate(batch).last_hidden_state[:, 0] for batch in unseen.split(8)])

    qconfig, batches = w4a4(nuq.OptimalObserver), seen.split(8)
    quantized = nuq.quantize_model(model, qconfig, batches, skip="embeddings", progress=False)
    cosine = F.cosine_similarity(class_tokens(quantized), class_tokens(model)).mean()
    yield ["DINOv2-small's class token, W4A4, fitted", f"{cosine:.3f}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument(
        "--pictures", nargs=2, type=int, default=[128, 64], metavar=("SEEN", "UNSEEN")
    )
    parser.add_argument("--sentences", type=int, default=128, help="to calibrate on, up to 128")
    parser.add_argument("--threads", type=int, default=timing.THREADS)
    options = parser.parse_args()
    timing.set_up(threads=options.threads)
    of_minilm = minilm(options.rows, options.sentences) if set(options.rows) != {"dinov2"} else ()
    of_dinov2 = dinov2(options.pictures) if "dinov2" in options.rows else ()
    timing.print_table(["Model", "Cosine to float"], itertools.chain(of_minilm, of_dinov2))


if __name__ == "__main__":
    main()
