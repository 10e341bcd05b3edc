"""A tokenizer of transformers as GGUF's metadata.

A file does not say how text is split before the merges. It names one of the ways that llama.cpp
has built in, so a tokenizer with any other is refused.
"""

import json
import re
import warnings
from typing import Any

import gguf
from gguf import TokenType

from nuq_observers.adapters.hf.text import special_tokens
from nuq_observers.nn.names import list_names

_SPACE = "▁"
_BYTE = re.compile("<0x[0-9A-F]{2}>")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_CAPITALS, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = "|".join(
    rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITALS}{a}{_SMALL}{b}" for a, b in ("*+", "+*")
)
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
# llama.cpp's name for each list of steps, and whether a word in the vocabulary skips the merges.
SPLITTERS = {
    "gpt-2": (["words as bytes"], False),
    "smollm": (["digits", "words as bytes"], False),
    "llama-bpe": ([_LLAMA_3, "bytes"], True),
    "dbrx": ([_LLAMA_3, "bytes"], False),
    "qwen2": ([rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}", "bytes"], False),
    "tekken": ([rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}", "bytes"], True),
}


class Vocabulary:
    """It refuses a tokenizer that llama.cpp lacks.

    Args:
        size: the rows of the embedding, which may be more than the tokens.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                "tokenizer must be one of transformers that has a tokenizer.json, got "
                f"{type(tokenizer).__name__}"
            )
        self.tokenizer, whole = tokenizer, json.loads(tokenizer.backend_tokenizer.to_str())
        model = whole["model"]
        affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model["type"] != "BPE" or affixes:
            raise _unknown(f"its model is {model['type']}" + " with affixes" * bool(affixes))
        self.merges = [own.split(" ") if isinstance(own, str) else own for own in model["merges"]]
        self.tokens, self.types = _tokens(whole, size)
        self.before, self.after = special_tokens(tokenizer)
        if len(self.before) > 1 or len(self.after) > 1:
            raise _unknown("it adds several tokens at one end of a text")
        steps = [*_steps(whole["normalizer"]), *_steps(whole["pre_tokenizer"])]
        self.is_sentencepiece = model["byte_fallback"]
        self.adds_space = self.is_sentencepiece and "leading space" in steps
        if self.is_sentencepiece:
            self._check_sentencepiece(steps)
            self.splitter = "default"
        else:
            self.splitter = _splitter(steps, model["ignore_merges"])

    def describe(self, writer: gguf.GGUFWriter, model: Any) -> None:
        tokenizer = self.tokenizer
        writer.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.splitter)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.is_sentencepiece:
            writer.add_token_scores(self._scores())
            writer.add_add_space_prefix(self.adds_space)
        else:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        writer.add_add_bos_token(bool(self.before))
        writer.add_add_eos_token(bool(self.after))
        first = self._ids(self.before, tokenizer.bos_token_id, model.config.bos_token_id)
        ends = self._ids(self.after, tokenizer.eos_token_id, model.generation_config.eos_token_id)
        for ids, setters in (
            (first, [writer.add_bos_token_id]),
            (ends, [writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id]),
            (self._ids(tokenizer.unk_token_id), [writer.add_unk_token_id]),
            (self._ids(tokenizer.pad_token_id), [writer.add_pad_token_id]),
        ):
            for token, add in zip(ids, setters, strict=False):
                add(token)
        if isinstance(template := tokenizer.chat_template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)

    def _ids(self, *sources: int | list[int] | None) -> list[int]:
        ids = (i for source in sources for i in (source if isinstance(source, list) else [source]))
        return [i for i in dict.fromkeys(ids) if i is not None and 0 <= i < len(self.tokens)]

    def _scores(self) -> list[float]:
        """llama.cpp first joins the neighbours whose token has the highest score."""
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
        return [-float(ranks.get(token, len(self.merges))) for token in self.tokens]

    def _check_sentencepiece(self, steps: list[str]) -> None:
        if [step for step in steps if step != "leading space"] != ["marked spaces"]:
            raise _unknown(f"its steps are {steps}")
        if self.types.count(TokenType.BYTE) != 256:
            raise _unknown("some bytes have no token")
        typed = zip(self.tokens, self.types, strict=True)
        pieces = {token for token, kind in typed if kind is TokenType.NORMAL}
        splits = ((piece[:i], piece[i:]) for piece in pieces for i in range(1, len(piece)))
        joined = {pair for pair in splits if pieces.issuperset(pair)}
        if missing := joined - set(map(tuple, self.merges)):
            raise _unknown(f"it does not merge {min(missing)}, as SentencePiece would")


def _tokens(whole: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    model, found = whole["model"], {}
    for text, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and _BYTE.fullmatch(text)
        found[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for token in whole["added_tokens"]:
        text = token["content"]
        kind = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        if model["byte_fallback"]:
            kind = TokenType.UNKNOWN if text == model["unk_token"] else kind
            text = text if token["special"] else text.replace(_SPACE, " ")
        found[token["id"]] = text, kind
    rules = "lstrip", "rstrip", "single_word"
    if odd := [token["content"] for token in whole["added_tokens"] if any(map(token.get, rules))]:
        warnings.warn(
            f"llama.cpp ignores {', '.join(rules)} of added tokens, so it may split the text "
            f"around {list_names(odd)} otherwise.",
            stacklevel=2,
        )
    if max(found) >= size:
        raise ValueError(
            f"the tokenizer has {max(found) + 1} tokens, and the model only {size}: pass the "
            "model's own, or call resize_token_embeddings before quantizing"
        )
    rows = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _steps(step: dict[str, Any] | None) -> list[str]:
    """What a normalizer or a pre-tokenizer does. A split is its regular expression."""
    match step:
        case None | {"type": "NFC"}:  # llama.cpp skips this, and nearly all text is NFC already.
            return []
        case {"normalizers": parts} | {"pretokenizers": parts}:
            return [name for part in parts for name in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ["words as bytes" if splits else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": text}, "behavior": "Isolated", "invert": False}:
            return [text]
        case {"type": "Split", "pattern": {"Regex": text}, "behavior": "Removed", "invert": True}:
            return [text]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return ["leading space"] * (scheme != "never") + ["marked spaces"]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["leading space"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["marked spaces"]
    raise _unknown(f"it has the step {json.dumps(step)[:120]}")


def _splitter(steps: list[str], keeps_words: bool) -> str:
    for name, known in SPLITTERS.items():
        if known == (steps, keeps_words):
            return name
    raise _unknown(f"it splits text by {steps}, with ignore_merges={keeps_words}")


def _unknown(reason: str) -> ValueError:
    return ValueError(
        f"llama.cpp would not tokenize as this tokenizer does: {reason}. Those of Llama, Mistral, "
        "Qwen, SmolLM and GPT-2 are supported"
    )
