"""Calibration batches from text."""

import collections
import datetime
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers._support import checks

CHARACTERS_PER_TOKEN = 256  # It tokenizes this many for each token wanted, to have a choice.
PIECE = 32  # Characters for each token of a window. A long text is thinned out in such pieces.
BATCH_TOKENS = 512
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and fall in step with no pattern.
_TODAY = datetime.datetime(2025, 1, 1)  # Templates write the date, and a run may resume tomorrow.


class Piece(NamedTuple):
    """A part of a document, or the messages of a whole conversation.

    Attributes:
        place: where it comes from, for errors.
        continues: whether it belongs to the same document as the piece before.
    """

    content: str | list[dict[str, Any]]
    place: str = "the text"
    continues: bool = False

    @property
    def size(self) -> int:
        own = self.content
        return len(own) if isinstance(own, str) else sum(len(m["content"]) + 1 for m in own)


def text_batches(
    tokenizer: Any, text: str | Iterable[str], *, tokens: int = 8192, window: int = 256
) -> list[dict[str, Tensor]]:
    """Makes calibration batches without padding, from windows that are spread evenly over `text`.

    Each window has the tokenizer's special tokens, and lies within one string. An iterable that has
    no length may be endless, so only its first ``256 * tokens`` characters are read.

    Args:
        tokenizer: a tokenizer of transformers.
        text: a string, or an iterable of strings.
        tokens: how many the batches hold together. A shorter text gives a warning.
        window: the longest sequence, if the tokenizer allows that many tokens.
    """
    checks.integer("tokens", tokens, 1)
    window = min(checks.integer("window", window, 1), tokenizer.model_max_length)
    strings = [text] if isinstance(text, str) or not isinstance(text, Iterable) else text
    pieces = (piece for string in strings for piece in cut(string, window))
    if not isinstance(strings, Sized):
        pieces = first(pieces, tokens)
    batches = batches_of(tokenizer, pieces, tokens, window)
    warn_if_short(batches, tokens)
    return batches


def cut(string: str, window: int) -> Iterator[Piece]:
    if not isinstance(string, str):
        raise TypeError(
            f"text must be a string or strings, got {type(string).__name__}. Read a file "
            "first, and pass a data set's column."
        )
    for start in range(0, max(len(string), 1), size := PIECE * window):
        yield Piece(string[start : start + size], continues=start > 0)


def first(pieces: Iterable[Piece], tokens: int) -> Any:
    """As many of the pieces of plain text as `batches_of` takes without thinning them out."""
    left = tokens * CHARACTERS_PER_TOKEN
    for piece in pieces:
        yield piece._replace(content=piece.content[:left])
        if (left := left - max(piece.size, 1)) <= 0:
            return


def batches_of(
    tokenizer: Any, pieces: Iterable[Piece], tokens: int, window: int, others: bool = False
) -> list[dict[str, Tensor]]:
    """With `others`, it prefers the windows that it would otherwise take last."""
    before, after = special_tokens(tokenizer)
    if (room := window - len(before) - len(after)) < 1:
        raise ValueError(f"a window of {window} has no room beside the special tokens")
    documents, is_thinned = _documents(pieces, tokens * CHARACTERS_PER_TOKEN)
    strings = [_written(tokenizer, piece) for piece in documents]
    encoded = tokenizer(strings, add_special_tokens=False, verbose=False) if strings else {}
    windows = []
    for piece, ids in zip(documents, encoded.get("input_ids", ()), strict=True):
        if isinstance(piece.content, list) and ids[: len(before)] == before:
            ids = ids[len(before) :]  # The template has written them too.
        end = len(ids) - len(ids) % room if is_thinned and len(ids) > room else len(ids)
        windows += [ids[start : start + room] for start in range(0, end, room)]
    if not windows:
        raise ValueError("the text is empty")
    by_length, left = collections.defaultdict(list), tokens
    for index in sorted(range(len(windows)), key=lambda index: index * _GOLDEN % 1, reverse=others):
        if left > 0:
            ids = before + windows[index][: max(left - (window - room), 1)] + after
            by_length[len(ids)].append(ids)
            left -= len(ids)
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for _, rows in sorted(by_length.items(), reverse=True)
        for ids in as_batches(torch.tensor(rows))
    ]


def count_tokens(batches: Iterable[dict[str, Tensor]]) -> int:
    return sum(batch["input_ids"].numel() for batch in batches)


def warn_if_short(batches: list[dict[str, Tensor]], tokens: int) -> None:
    if (found := count_tokens(batches)) < tokens:
        warnings.warn(f"the text has only {found} of the {tokens} tokens.", stacklevel=3)


def as_batches(windows: Tensor, tokens: int = BATCH_TOKENS) -> tuple[Tensor, ...]:
    return windows.split(max(tokens // windows.shape[1], 1))


def special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before and after a text."""
    bare, whole = (tokenizer("a", add_special_tokens=flag)["input_ids"] for flag in (False, True))
    start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]


def chat(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> str:
    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template")
    options |= {"tokenize": False, "strftime_now": _TODAY.strftime}
    try:
        return str(tokenizer.apply_chat_template(messages, **options))
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the model's chat template fails: {error}") from error


def _written(tokenizer: Any, piece: Piece) -> str:
    try:
        return piece.content if isinstance(piece.content, str) else chat(tokenizer, piece.content)
    except ValueError as error:
        raise ValueError(f"{piece.place} is a conversation, and {error}") from error


def _documents(pieces: Iterable[Piece], limit: int) -> tuple[list[Piece], bool]:
    """About `limit` characters at most, from all over the pieces, and whether any were left out."""
    kept, size, share = list[tuple[float, Piece]](), 0, 1.0
    for index, piece in enumerate(pieces):
        if (mark := index * _GOLDEN % 1) < share and piece.size:
            kept.append((mark, piece))
            size += min(piece.size, limit // 8)  # A huge conversation must not crowd out the rest.
        while size > limit:
            share /= 2
            kept = [(mark, own) for mark, own in kept if mark < share]
            size = sum(min(own.size, limit // 8) for _, own in kept)
    runs: list[list[Any]] = []
    for _, piece in kept:
        if piece.continues and share == 1:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    whole = (Piece("".join(p.content for p in run)) if run[1:] else run[0] for run in runs)
    return [p for p in whole if isinstance(p.content, list) or p.content.strip()], share < 1
