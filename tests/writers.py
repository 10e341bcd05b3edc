"""Tiny language models with real tokenizers, of each kind that llama.cpp has."""

import functools
import json
from pydoc_data.topics import topics

import tiny
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

SIZE = 448  # More than the tokens, as in Qwen.
TEXT = "".join(topics[name] for name in ("specialnames", "strings", "integers", "floating"))
CHAT = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_LLAMA_3 = PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The step before the bytes, whether whole words skip the merges, and whether <s> comes first.
_BYTE_LEVEL = {
    "gpt-2": (None, False, False),
    "smollm": ("digits", False, False),
    "llama-bpe": (_LLAMA_3, True, True),
    "dbrx": (_LLAMA_3, False, False),
    "qwen2": (PRETOKENIZE_REGEX, False, False),
    "tekken": (_TEKKEN, True, True),
}
TOKENIZERS = *_BYTE_LEVEL, "sentencepiece"
_GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 24}
# What llama.cpp can run, where transformers' defaults are not that.
_SETTINGS = {
    "mistral": {"sliding_window": None},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _GEMMA,
    "phi3": {"original_max_position_embeddings": 512},
}


def tokenizer(kind="llama-bpe"):
    if kind in ("sentencepiece", "phi-3", "gemma"):
        vocabulary, merges = _pieces()
        cls = transformers.GemmaTokenizer if kind == "gemma" else transformers.LlamaTokenizer
        more = {"pad_token": "<unk>", "mask_token": "<mask>"} if kind == "gemma" else {}
        made = cls(dict(vocabulary), list(merges), legacy=True, **_SPECIAL, **more)
        made.add_bos_token = True
    else:
        backend = Tokenizer.from_str(_byte_level(kind))
        made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL)
    if kind == "phi-3":
        ends = [transformers.AddedToken(t, rstrip=True, special=True) for t in ("</s>", "<|end|>")]
        made.add_tokens([*ends, "<|endoftext|>"], special_tokens=True)
    made.add_tokens([transformers.AddedToken("<think>", rstrip=kind == "phi-3")])
    made.chat_template = CHAT
    return made


@functools.cache
def _byte_level(kind):
    split, keeps_words, starts = _BYTE_LEVEL[kind]
    steps = [pre_tokenizers.ByteLevel(False, use_regex=split in (None, "digits"))]
    if split == "digits":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif split:
        steps.insert(0, pre_tokenizers.Split(Regex(split), "isolated"))
    made = Tokenizer(models.BPE(ignore_merges=keeps_words))
    made.decoder = decoders.ByteLevel()
    # Trained on whole lines, its tokens cross every border, so that a wrong split shows.
    made.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    _train(made, 440, ["12345 isNaN it's a.\n/b\n"] * 400, pre_tokenizers.ByteLevel.alphabet())
    made.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if starts:
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made.to_str()


@functools.cache
def _pieces():
    """As transformers converts a SentencePiece model: every split of a piece is a merge."""
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    _train(made, 180, [], [])
    pieces = list(json.loads(made.to_str())["model"]["vocab"])[3:]
    tokens = [*_SPECIAL.values(), *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    splits = ((piece[:i], piece[i:]) for piece in pieces for i in range(1, len(piece)))
    merges = [pair for pair in splits if set(pair) <= set(pieces)]
    return [(token, index) for index, token in enumerate(tokens)], merges


def _train(made, size, more, alphabet):
    options = {"special_tokens": list(_SPECIAL.values()), "initial_alphabet": alphabet}
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    made.train_from_iterator([*TEXT.splitlines(), *more], trainer)


def model(architecture="llama", dtype=torch.float32, **more):
    """No two values of a norm or a bias are equal, so that their order shows."""
    sizes = {"vocab_size": SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    sizes |= _SETTINGS.get(architecture, {})
    made = tiny.model(architecture, dtype, **{"max_position_embeddings": 512} | sizes | more)
    for vector in (p for p in made.parameters() if p.dim() == 1):
        vector.data += 0.3 * torch.randn_like(vector)
    return made


def with_vision():
    """The larger models of Gemma 3."""
    tower = {"hidden_size": 24, "intermediate_size": 40, "image_size": 8, "patch_size": 4}
    tower |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    text = model("gemma3_text", layer_types=["sliding_attention", "full_attention"])
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=tower, mm_tokens_per_image=4
    )
    made = tiny.Auto.from_config(config).eval()
    made.model.language_model.load_state_dict(text.model.state_dict())
    return made


def saved(folder, architecture="llama", kind="llama-bpe", **more):
    model(architecture, **more).save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    return folder
