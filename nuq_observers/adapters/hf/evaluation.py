"""How close a quantized language model stays to its float original."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from nuq_observers.adapters.hf.text import special_tokens
from nuq_observers.nn import offload

WINDOW = 256


class Quality(NamedTuple):
    """Means over every token of a window but the first.

    Attributes:
        kl: the divergence from the float model's prediction, in nats.
        top_1_agreement: the share of tokens for which both models find the same one most likely.
    """

    kl: float
    perplexity: float
    float_perplexity: float
    top_1_agreement: float
    tokens: int


def windows(tokenizer: Any, text: str, window: int = WINDOW) -> Tensor:
    """The text's whole windows, each of which starts as the tokenizer starts a text."""
    start = torch.tensor(special_tokens(tokenizer)[0], dtype=torch.int64)
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    count, room = len(ids) // (window - len(start)), window - len(start)
    rows = torch.tensor(ids[: count * room], dtype=torch.int64).view(count, room)
    return torch.cat([start.expand(count, -1), rows], 1)


def spread(rows: Tensor, count: int) -> Tensor:
    """`count` of the rows at even steps, or all if there are fewer."""
    return rows[:: max(len(rows) // count, 1)][:count]


@torch.no_grad()
def compare(
    model: Any, quantized: Any, batches: Sequence[Tensor], progress: bool = False
) -> Quality:
    """Both are causal language models in `eval()`, and a batch is token ids without padding."""
    sums, count = torch.zeros(4, dtype=torch.float64, device="cpu"), 0
    for ids in tqdm(batches, "Evaluating", unit="batch", disable=not progress):
        expected, actual = _log_shares(model, ids), _log_shares(quantized, ids)
        if actual.shape != expected.shape:
            raise ValueError(
                f"the models' vocabularies differ, with {expected.shape[-1]} and "
                f"{actual.shape[-1]} tokens"
            )
        actual, labels = actual.to(expected.device), ids[:, 1:, None].to(expected.device)
        losses = [-shares.gather(-1, labels).sum() for shares in (actual, expected)]
        agreements = (actual.argmax(-1) == expected.argmax(-1)).sum()
        kl = -actual.sub_(expected).mul_(expected.exp_()).sum()
        sums += torch.stack([kl, *losses, agreements]).cpu()
        count += labels.numel()
    divergence, loss, float_loss, agreement = (sums / count).tolist()
    if not math.isfinite(divergence):
        raise ValueError("a model's logits hold NaN or infinity")
    perplexities = (math.exp(min(mean, 700)) for mean in (loss, float_loss))
    return Quality(max(divergence, 0.0), next(perplexities), next(perplexities), agreement, count)


def _log_shares(model: Any, ids: Tensor) -> Tensor:
    ids = ids.to(offload.Weights(model).home(next(model.parameters())))
    return model(input_ids=ids, use_cache=False).logits[:, :-1].float().log_softmax(-1)
