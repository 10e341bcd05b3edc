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

from nuq_observers.adapters.hf import text as texts
from nuq_observers.adapters.hf.splitting import as_stored
from nuq_observers.nn.names import list_names
from nuq_observers.targets.gguf.architectures import Unsupported

_SPACE, _MARKED = "▁", ["marked spaces"]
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
# The converter takes these added tokens for special ones, whatever the tokenizer says.
_LOOKS_SPECIAL = re.compile(
    r"<(\|.*\||\uff5c.*\uff5c|unused.*|pad|mask|2mass)>|\[@BOS@]", re.DOTALL
)
# llama.cpp stops at these by their text.
_KNOWN_ENDS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<end_of_turn>",
}
# In Phi-3, all added tokens but these drop the spaces that follow them.
_KEEP_SPACES_IN_PHI_3 = {"<unk>", "<s>", "<|endoftext|>"}
_ANSWER = "Nothing follows"


class Vocabulary:
    """It refuses a tokenizer that llama.cpp lacks.

    Attributes:
        strips_as_phi_3: whether llama.cpp must take the model for Phi-3, to split text rightly.
    """

    def __init__(self, tokenizer: Any, config: Any, generation_config: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TypeError(
                "tokenizer must be one of transformers that has a tokenizer.json, got "
                f"{type(tokenizer).__name__}"
            )
        self.tokenizer = tokenizer = as_stored(tokenizer)
        whole = json.loads(tokenizer.backend_tokenizer.to_str())
        model = whole["model"]
        affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model["type"] != "BPE" or affixes:
            raise _unknown(f"its model is {model['type']}" + " with affixes" * bool(affixes))
        self.merges = [own.split(" ") if isinstance(own, str) else own for own in model["merges"]]
        if model["dropout"] or tokenizer.split_special_tokens:
            raise _unknown("it has dropout, or splits its special tokens")
        self.tokens, self.types = _tokens(whole, config.vocab_size)
        self.strips_as_phi_3 = _strips_as_phi_3(whole["added_tokens"])
        self.before, after = texts.special_tokens(tokenizer)
        if after:
            raise ValueError(
                "llama.cpp aborts with a tokenizer that ends every text with a token: set its "
                "add_eos_token to False"
            )
        if len(self.before) > 1:
            raise _unknown("it starts a text with several tokens")
        self.special = self._special(config, generation_config)
        steps = [*_steps(whole["normalizer"]), *_steps(whole["pre_tokenizer"])]
        self.is_nfc, steps = "NFC" in steps, [step for step in steps if step != "NFC"]
        self.prepend_scheme = (whole["pre_tokenizer"] or {}).get("prepend_scheme")
        self.is_sentencepiece = model["byte_fallback"]
        self.adds_space = self.is_sentencepiece and "leading space" in steps
        if self.is_sentencepiece:
            self._check_sentencepiece(steps)
            self.splitter = "default"
        else:
            self.splitter = _splitter(steps, model["ignore_merges"])

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.splitter)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.is_sentencepiece:
            writer.add_token_scores(self._scores())
        else:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        writer.add_add_space_prefix(self.adds_space)
        writer.add_add_bos_token(bool(self.before))
        writer.add_add_eos_token(False)
        writer.add_add_sep_token(False)
        # The gguf package has no names for these yet.
        writer.add_bool(
            "tokenizer.ggml.clean_spaces", bool(self.tokenizer.clean_up_tokenization_spaces)
        )
        writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", self.prepend_scheme or "")
        if self.is_nfc:
            writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
        for key, token in self.special.items():
            writer.add_uint32(getattr(gguf.Keys.Tokenizer, f"{key.upper()}_ID"), token)
        if isinstance(template := self.tokenizer.chat_template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)

    def _special(self, config: Any, generation_config: Any) -> dict[str, int]:
        """By their roles. The tokenizer has the first word on each."""
        found, owners = {}, (self.tokenizer, config, generation_config)
        for role in ("bos", "eos", "unk", "sep", "pad", "mask"):
            named = (getattr(owner, f"{role}_token_id", None) for owner in owners)
            if ids := self._ids(self.before if role == "bos" else None, *named):
                found[role] = ids[0]
        ends = self._ids(*(getattr(owner, "eos_token_id", None) for owner in owners[::2]))
        if (turn := self._end_of_turn(ends)) is not None:
            found["eot"] = turn
        rest = [
            i for i in ends if i not in (found["eos"], turn) and self.tokens[i] not in _KNOWN_ENDS
        ]
        # llama.cpp has no list of ends. It also stops at the padding of an infill, its only use.
        roles = [role for role in ("eot", "eom", "fim_pad") if role not in found]
        if len(rest) > len(roles):
            names = list_names([self.tokens[i] for i in rest[len(roles) :]])
            raise ValueError(
                f"GGUF has room for four end tokens, so llama.cpp would not stop at {names}: "
                "shorten eos_token_id in the model's generation_config"
            )
        return found | dict(zip(roles, rest, strict=False))

    def _end_of_turn(self, ends: list[int]) -> int | None:
        """The token that the chat template puts right after an answer, if it is a special one."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]
        try:
            _, found, tail = texts.chat(self.tokenizer, chat).rpartition(_ANSWER)
        except ValueError:  # There is no template, or it is not for such a chat.
            return None
        ids = self._ids(self.tokenizer(tail.strip(), add_special_tokens=False)["input_ids"])
        is_special = found and ids and (ids[0] in ends or self.types[ids[0]] is TokenType.CONTROL)
        return ids[0] if is_special else None

    def _ids(self, *sources: int | list[int] | None) -> list[int]:
        ids = (i for source in sources for i in (source if isinstance(source, list) else [source]))
        return [i for i in dict.fromkeys(ids) if i is not None and 0 <= i < len(self.tokens)]

    def _scores(self) -> list[float]:
        """llama.cpp first joins the neighbours whose token has the highest score."""
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
        return [-float(ranks.get(token, len(self.merges))) for token in self.tokens]

    def _check_sentencepiece(self, steps: list[str]) -> None:
        # Gemma splits at spaces when none is left.
        if [step for step in steps if step != "leading space"] not in (
            _MARKED,
            [*_MARKED, "spaces"],
        ):
            raise _unknown(f"its steps are {steps}")
        known = set(self.tokens)  # Gemma 2 has the tab itself, in place of its byte.
        if not all(f"<0x{i:02X}>" in known or (i < 128 and chr(i) in known) for i in range(256)):
            raise _unknown("some bytes have no token")
        typed = zip(self.tokens, self.types, strict=True)
        pieces = {token for token, kind in typed if kind is TokenType.NORMAL}
        splits = ((piece[:i], piece[i:]) for piece in pieces for i in range(1, len(piece)))
        joined = {pair for pair in splits if pieces.issuperset(pair)}
        if missing := joined - set(map(tuple, self.merges)):
            raise _unknown(f"it does not merge {min(missing)}, as SentencePiece would")


def _tokens(whole: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    """`size` is the rows of the embedding, which may be more than the tokens."""
    model, found = whole["model"], {}
    for text, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and _BYTE.fullmatch(text)
        found[index] = text, TokenType.BYTE if is_byte else TokenType.NORMAL
    for token in whole["added_tokens"]:
        text = token["content"]
        is_special = token["special"] or _LOOKS_SPECIAL.fullmatch(text)
        kind = TokenType.CONTROL if is_special else TokenType.USER_DEFINED
        if model["byte_fallback"] and not is_special:
            text = text.replace(_SPACE, " ")
        found[token["id"]] = text, kind
    beyond = [own for index, own in found.items() if index >= size]
    if any(kind is not TokenType.CONTROL for _, kind in beyond):
        raise ValueError(
            f"the tokenizer has {max(found) + 1} tokens, and the model only {size}: pass the "
            "model's own, or call resize_token_embeddings before quantizing"
        )
    if beyond:  # As the token for images in the smaller Gemma 3.
        names = list_names([text for text, _ in beyond])
        warnings.warn(f"the file leaves out {names}, which the model has no row for.", stacklevel=2)
    rows = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _strips_as_phi_3(added: list[dict[str, Any]]) -> bool:
    """No key tells llama.cpp that a token takes the spaces beside it. It knows only Phi-3's way."""
    rules = "lstrip", "rstrip", "single_word"
    odd = {token["content"]: own for token in added if (own := [*filter(token.get, rules)])}
    names = {token["content"] for token in added}
    is_phi_3 = odd == dict.fromkeys(names - _KEEP_SPACES_IN_PHI_3, ["rstrip"])  # noqa: RUF024
    if odd and not (is_phi_3 and names >= {"</s>", *_KEEP_SPACES_IN_PHI_3}):
        raise _unknown(f"it sets {', '.join(rules[:2])} or {rules[2]} for {list_names(list(odd))}")
    return bool(odd)


def _steps(step: dict[str, Any] | None) -> list[str]:
    """What a normalizer or a pre-tokenizer does. A split is its regular expression."""
    match step:
        case None:
            return []
        case {"type": "NFC"}:  # Older llama.cpp skips this, and nearly all text is NFC already.
            return ["NFC"]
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
        case {"type": "Split", "pattern": {"String": " "}, "invert": False}:
            return ["spaces"]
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
    return Unsupported(f"llama.cpp would not tokenize as this tokenizer does: {reason}")
