"""Measures a quantized language model against its float original."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import nuq_observers as nuq

MODEL = "HuggingFaceTB/SmolLM2-135M"
WINDOW = 256
# As bitsandbytes rounds, but with 16-bit scales, so that it takes the same 4.25 bits a weight.
NF4 = nuq.FixedLevelsObserver.with_args(levels=nuq.levels.nf4(), group_size=64, clip="max")


class Quality(NamedTuple):
    kl: float
    perplexity: float


def fitted(bits: int) -> object:
    return nuq.OptimalObserver.with_args(bits=bits, group_size=64)


def uniform(bits: int) -> object:
    """The strongest uniform grid: all 2^bits integers, under a scale that may be negative."""
    half = 2 ** (bits - 1)
    levels = torch.arange(1 - half, half + 1) / half
    return nuq.FixedLevelsObserver.with_args(levels=levels, group_size=64)


def load_model(name: str | Path = MODEL) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def read_windows(path: Path, count: int | None, model_name: str = MODEL) -> Tensor:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL bytes, as UTF-16 does: save it as UTF-8")
    return windows(text, count, model_name)


def windows(text: str, count: int | None, model_name: str = MODEL) -> Tensor:
    """`count` windows of tokens, or with None all."""
    tokenizer = AutoTokenizer.from_pretrained(model_name, model_max_length=10**9)
    tokens = torch.tensor(tokenizer(text)["input_ids"])
    every = tokens[: len(tokens) // WINDOW * WINDOW].view(len(tokens) // WINDOW, WINDOW)
    return every if count is None else spread(every, count)


def spread(every: Tensor, count: int) -> Tensor:
    """`count` of the windows, spread evenly over the text."""
    if len(every) < count:
        raise SystemExit(
            f"the text has {len(every)} windows of {WINDOW} tokens, and {count} are needed"
        )
    return every[:: len(every) // count][:count]


def batches(tokens: Tensor) -> list[dict[str, object]]:
    return [{"input_ids": batch} for batch in tokens.split(2)]


class Judge:
    """Remembers the float model's last hidden states, which are far smaller than its logits."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, tokens: Tensor) -> None:
        self.batches = tokens.split(2)
        self.head = model.get_output_embeddings()
        self.hidden = [model.base_model(batch).last_hidden_state for batch in self.batches]
        losses = (
            nn.functional.cross_entropy(
                self.head(hidden[:, :-1]).flatten(0, 1), batch[:, 1:].flatten(), reduction="sum"
            )
            for batch, hidden in zip(self.batches, self.hidden, strict=True)
        )
        self.perplexity = math.exp(sum(losses) / tokens[:, 1:].numel())

    @torch.no_grad()
    def __call__(self, model: nn.Module) -> Quality:
        """The mean KL divergence from the float model for each token, and the perplexity."""
        kl = loss = count = 0.0
        for batch, hidden in zip(self.batches, self.hidden, strict=True):
            expected = self.head(hidden[:, :-1]).log_softmax(-1)
            actual = model(batch).logits[:, :-1].log_softmax(-1)
            loss -= actual.gather(-1, batch[:, 1:, None]).sum().item()
            kl -= actual.sub_(expected).mul_(expected.exp_()).sum().item()
            count += batch[:, 1:].numel()
        return Quality(kl / count, math.exp(loss / count))


def quantize(
    model: nn.Module, observer: object, data: object = None, **options: object
) -> nn.Module:
    """Every Linear but the head, which is tied to the embedding."""
    return nuq.quantize_model(model, nuq.qconfig(observer), data, skip=["lm_head"], **options)


def bits_per_weight(model: nn.Module) -> float:
    """Over the quantized layers, with all their scales and tables."""
    layers = [m for m in model.modules() if isinstance(m, nuq.nn.PackedLayer)]
    size = sum(tensor.nbytes for layer in layers for tensor in layer.weight_packed.buffers())
    return 8 * size / sum(layer.packed().shape.numel() for layer in layers)
