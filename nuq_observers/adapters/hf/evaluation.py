"""How close a quantized language model stays to its float original."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers.adapters.hf import sources
from nuq_observers.adapters.hf.text import BATCH_TOKENS

WINDOW = 256


class Quality(NamedTuple):
    """Means over every token of a window but the first.

    Attributes:
        kl: the divergence from the float model's prediction, in nats.
        top_1_agreement: the share of tokens for which both models find the same one most likely.
        kl_standard_error: from the differences between windows, since the tokens of one are not
            independent. None if there is only one.
    """

    kl: float
    perplexity: float
    float_perplexity: float
    top_1_agreement: float
    tokens: int
    kl_standard_error: float | None


@torch.no_grad()
def compare(
    model: Any, quantized: Any, batches: Iterable[Tensor], device: torch.device | None = None
) -> Quality:
    """Both are causal language models in `eval()`, and a batch is token ids without padding.

    A model that is not on `device` goes there one block at a time.
    """
    windows = []
    with sources.running(model, device) as first, sources.running(quantized, device) as second:
        for ids in (ids for ids in batches if ids.shape[1] > 1):
            expected, actual = (
                own(input_ids=ids.to(place), use_cache=False).logits[:, :-1]
                for own, place in (first, second)
            )
            if actual.shape != expected.shape:
                raise ValueError(
                    f"the models' vocabularies differ, with {expected.shape[-1]} and "
                    f"{actual.shape[-1]} tokens"
                )
            for window in zip(expected, actual, ids[:, 1:, None], strict=True):
                parts = (own.to(expected.device).split(BATCH_TOKENS) for own in window)
                windows.append(torch.stack(list(map(_sums, *parts))).cpu().double().sum(0))
            del expected, actual, window, parts
    sums = torch.stack(windows)
    divergences, counts, count = sums[:, 0], sums[:, -1], int(sums[:, -1].sum())
    kl, loss, float_loss, agreement, _ = (sums.sum(0) / count).tolist()
    if not math.isfinite(kl):
        raise ValueError("a model's logits hold NaN or infinity")
    error = (
        math.sqrt(len(sums) * (divergences - kl * counts).var()) / count if windows[1:] else None
    )
    perplexity, float_perplexity = (math.exp(min(mean, 700)) for mean in (loss, float_loss))
    return Quality(max(kl, 0.0), perplexity, float_perplexity, agreement, count, error)


def _sums(expected: Tensor, actual: Tensor, labels: Tensor) -> Tensor:
    """The divergence, both losses, the agreements and the tokens."""
    expected, actual = expected.float().log_softmax(-1), actual.float().log_softmax(-1)
    losses = [-shares.gather(-1, labels).sum() for shares in (actual, expected)]
    agreements = (actual.argmax(-1) == expected.argmax(-1)).sum()
    kl = -actual.sub_(expected).mul_(expected.exp_()).sum()
    return torch.stack([kl, *losses, agreements, kl.new_tensor(len(labels))])
