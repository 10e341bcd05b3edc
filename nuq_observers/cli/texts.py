"""The text that a user names: plain files, and JSON Lines."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from nuq_observers.adapters.hf import evaluation, text
from nuq_observers.adapters.hf.text import Piece
from nuq_observers.cli.arguments import LEAST_WINDOWS, TOKENS, UsageError

_JSON_LINES = ".jsonl", ".ndjson", ".json"
_NO_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that are not UTF-8 are read as surrogates.


def sizes(options: argparse.Namespace, config: Any) -> tuple[int, int]:
    """The tokens, and the length of a window."""
    longest = getattr(config.get_text_config(), "max_position_embeddings", None)
    window = options.window or min(longest or evaluation.WINDOW, evaluation.WINDOW)
    if longest and window > longest:
        raise UsageError(f"--window is {window}, and the model takes {longest} tokens at most")
    least = LEAST_WINDOWS * window
    if window > evaluation.WINDOW and (options.tokens or least) < least:
        raise UsageError(f"--window {window} needs --tokens {least} or more")
    return options.tokens or max(TOKENS, least), window


def require_files(paths: list[Path]) -> None:
    """A pipe can be read only once, so this opens none."""
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise OSError(f"cannot read {path}: {error.strerror}") from error


def named(paths: list[Path]) -> str:
    return ", ".join(map(str, paths))


def read(paths: list[Path], window: int) -> Iterator[Piece]:
    for path in paths:
        parse, is_empty = _records if path.suffix.lower() in _JSON_LINES else _plain, True
        try:
            with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                for piece in parse(file, path, window):
                    own = piece.content
                    is_empty = is_empty and isinstance(own, str) and not own.strip()
                    yield piece
        except OSError as error:
            raise OSError(f"cannot read {path}: {error.strerror}") from error
        if is_empty:
            raise ValueError(f"{path} holds no text")


def _plain(file: TextIO, path: Path, window: int) -> Iterator[Piece]:
    line, continues = 1, False
    while part := file.read(text.PIECE * window):
        _require_text(part, path, line)
        yield Piece(part, continues=continues)
        line, continues = line + part.count("\n"), True


def _require_text(part: str, path: Path, line: int) -> None:
    if found := _NO_TEXT.search(part):
        line += part.count("\n", 0, found.start())
        fault = "holds NUL bytes, as UTF-16 does" if found[0] == "\0" else "is not UTF-8 text"
        raise ValueError(f"{path}, line {line} {fault}: save the file as UTF-8 text")


def _records(file: TextIO, path: Path, window: int) -> Iterator[Piece]:
    for number, line in enumerate(file, 1):
        _require_text(line, path, number)
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{place} is not JSON ({error.msg}, at column {error.pos + 1}). JSON Lines has one "
                "object on each line"
            ) from error
        record = record if isinstance(record, dict) else {}
        if record.get("messages") is not None:
            yield Piece(_messages(record["messages"], place), place)
        elif isinstance(record.get("text"), str):
            yield from text.cut(_whole(record["text"], place), window)
        else:
            raise ValueError(f'{place} must be an object with a string "text", or with "messages"')


def _messages(messages: Any, place: str) -> list[dict[str, Any]]:
    def is_message(own: Any) -> bool:
        has_role = isinstance(own, dict) and isinstance(own.get("role"), str)
        return has_role and (own.get("content") is not None or "tool_calls" in own)

    if not (messages and isinstance(messages, list) and all(map(is_message, messages))):
        raise ValueError(f'{place}: "messages" must list objects with a "role" and a "content"')
    return [own | {"content": _content(own.get("content"), place)} for own in messages]


def _content(content: Any, place: str) -> str:
    """A template for plain strings would print a list of parts, or None, as Python does."""
    parts = content if isinstance(content, list) else [] if content is None else [content]
    strings = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(string, str) for string in strings):
        raise ValueError(f'{place} has a "content" that is not text')
    return _whole("".join(map(str, strings)), place)


def _whole(string: str, place: str) -> str:
    if found := re.search("[\ud800-\udfff]", string):
        raise ValueError(f"{place} has {found[0]!a}, which is only half of a character")
    return string
