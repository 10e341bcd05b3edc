"""Calibration batches from text."""

import collections
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nuq_observers._support import checks

CHARACTERS_PER_TOKEN = 256  # It reads this many for each token wanted, to have a choice.
_BATCH_TOKENS = 512
_GOLDEN = (5**0.5 - 1) / 2


def text_batches(
    tokenizer: Any, text: str | Iterable[str], *, tokens: int = 8192, window: int = 256
) -> list[dict[str, Tensor]]:
    """Makes calibration batches without padding, from windows that are spread evenly over `text`.

    Each window has the tokenizer's special tokens, and lies within one string. Only the first ``256
    * tokens`` characters are read, so `text` may be endless.

    Args:
        tokenizer: a tokenizer of transformers.
        text: a string, or an iterable of strings.
        tokens: how many the batches hold together. A shorter text gives a warning.
        window: the longest sequence, if the tokenizer allows that many tokens.
    """
    checks.integer("tokens", tokens, 1)
    window = min(checks.integer("window", window, 1), tokenizer.model_max_length)
    before, after = special_tokens(tokenizer)
    if (room := window - len(before) - len(after)) < 1:
        raise ValueError(f"a window of {window} has no room beside the special tokens")
    strings = _read(text, tokens * CHARACTERS_PER_TOKEN)
    encoded = tokenizer(strings, add_special_tokens=False, verbose=False) if strings else {}
    windows = [
        ids[start : start + room]
        for ids in encoded.get("input_ids", ())
        for start in range(0, len(ids), room)
    ]
    if not windows:
        raise ValueError("the text is empty")
    by_length, left = collections.defaultdict(list), tokens
    for index in sorted(range(len(windows)), key=lambda index: index * _GOLDEN % 1):
        if left > 0:
            ids = before + windows[index][: max(left - (window - room), 1)] + after
            by_length[len(ids)].append(ids)
            left -= len(ids)
    if left > 0:
        warnings.warn(f"the text has only {tokens - left} of the {tokens} tokens.", stacklevel=2)
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for _, rows in sorted(by_length.items(), reverse=True)
        for ids in as_batches(torch.tensor(rows))
    ]


def as_batches(windows: Tensor) -> tuple[Tensor, ...]:
    return windows.split(max(_BATCH_TOKENS // windows.shape[1], 1))


def _read(text: str | Iterable[str], limit: int) -> list[str]:
    strings = []
    for string in [text] if isinstance(text, str) or not isinstance(text, Iterable) else text:
        if not isinstance(string, str):
            raise TypeError(
                f"text must be a string or strings, got {type(string).__name__}. Read a file "
                "first, and pass a data set's column."
            )
        if string.strip():
            strings.append(string[:limit])
        if (limit := limit - max(len(string), 1)) <= 0:
            break
    return strings


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before and after a text."""
    bare, whole = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]
