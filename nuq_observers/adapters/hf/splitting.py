"""How a tokenizer splits text before its merges.

A class of transformers such as GPT2Tokenizer keeps only the vocabulary of a tokenizer.json, and
splits text in its own way. SmolLM2 so loses the step that splits digits, which it was trained with.
"""

import copy
import json
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

_FILE = "tokenizer.json"


def as_stored(tokenizer: Any) -> Any:
    """`tokenizer`, or a copy that splits text as the file that it came from says."""
    # The generic class reads the whole file, so any difference is the caller's wish.
    is_generic = getattr(type(tokenizer), "model", None) is None
    if is_generic or (path := _file(tokenizer)) is None:
        return tokenizer
    stored, own = Tokenizer.from_file(str(path)), tokenizer.backend_tokenizer
    steps = [json.loads(each.to_str())["pre_tokenizer"] for each in (stored, own)]
    is_byte_level = all("ByteLevel" in json.dumps(step) for step in steps)
    if steps[0] == steps[1] or not is_byte_level or stored.get_vocab(False) != own.get_vocab(False):
        return tokenizer
    twin = copy.deepcopy(tokenizer)
    twin.backend_tokenizer.pre_tokenizer = stored.pre_tokenizer
    twin.backend_tokenizer.model.ignore_merges = stored.model.ignore_merges
    return twin


def _file(tokenizer: Any) -> Path | None:
    """A file of the vocabulary tells which revision in the hub's cache was loaded."""
    origin, beside = tokenizer.name_or_path, getattr(tokenizer, "vocab_file", None)
    if beside or not origin or Path(origin).exists():
        path = (Path(beside).parent if beside else Path(origin)) / _FILE
        return path if (beside or origin) and path.is_file() else None
    try:
        cached = try_to_load_from_cache(origin, _FILE)
    except ValueError:  # It was a folder, which has gone.
        return None
    return Path(cached) if isinstance(cached, str) else None
