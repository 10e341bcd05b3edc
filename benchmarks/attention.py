"""What 4-bit operands in attention's products cost a sentence encoder, with all layers float.

It calibrates and evaluates on different sentences of Python's manual.
"""

import argparse
import random
import re
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.ao.quantization import QConfigMapping
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

import nuq_observers as nuq

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
OBSERVERS = {"fitted": nuq.OptimalObserver, "APoT": nuq.APoTObserver}


def sentences(name: str, count: int = 128) -> list[list[dict[str, Tensor]]]:
    """Batches for calibration, and for evaluation."""
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
    every = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,'-]{40,300}\.", text)))
    chosen, tokenizer = (
        random.Random(0).sample(every, 2 * count),
        AutoTokenizer.from_pretrained(name),
    )
    batches = [
        dict(tokenizer(chosen[i : i + 16], padding=True, return_tensors="pt"))
        for i in range(0, len(chosen), 16)
    ]
    return [batches[::2], batches[1::2]]


@torch.no_grad()
def embed(model: nn.Module, batches: list[dict[str, Tensor]]) -> Tensor:
    tokens = (model(**b).last_hidden_state * b["attention_mask"][..., None] for b in batches)
    return torch.cat([own.sum(1) for own in tokens])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    name = parser.parse_args().model
    model, (seen, unseen) = AutoModel.from_pretrained(name).eval(), sentences(name)
    expected = embed(model, unseen)
    for label, observer in OBSERVERS.items():
        qconfig = nuq.qconfig(None, observer.with_args(bits=4))
        mapping = QConfigMapping().set_object_type(F.scaled_dot_product_attention, qconfig)
        quantized = nuq.quantize_model(model, mapping, seen, progress=False)
        cosine = F.cosine_similarity(embed(quantized, unseen), expected).mean()
        print(f"{label}: a cosine of {cosine:.4f}")


if __name__ == "__main__":
    main()
