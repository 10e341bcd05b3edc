"""Exported files in the real llama.cpp. `make test-llama-cpp` installs it, and runs this."""

import json
import math
import re
import subprocess

import numpy as np
import pytest
import torch
import transformers
import writers
from torch.ao.quantization import QConfigMapping

import nuq_observers as nuq

WINDOW, CHUNKS = 256, 2
HARD_TEXT = (
    "It's 12345678 isNaN, I'LL   go:\n\n  1.5e-3\ta.\n/b naïve 你好 🙂\r\n"
    "<think>x</s>y<s>z  \n" + writers.TEXT[:6000]
)
_STRETCHED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA_3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LINEAR = {"rope_type": "linear", "rope_theta": 5e2, "factor": 4.0}
_YARN = _STRETCHED | {"rope_type": "yarn"}
_TIED = {"tie_word_embeddings": True}
# The architecture, the tokenizer, the types of the blocks and of the embedding, and options.
MODELS = [
    ("llama", "smollm", "iq4_nl", "q8_0", _TIED),
    ("llama", "llama-bpe", "q4_0", None, {"rope_parameters": _LLAMA_3, "dtype": torch.bfloat16}),
    ("llama", "gpt-2", "mxfp4", "q5_0", {"attention_bias": True, "mlp_bias": True}),
    ("llama", "dbrx", "q8_0", None, {"rope_parameters": _LINEAR, **_TIED}),
    ("mistral", "sentencepiece", "q5_0", None, {"dtype": torch.float16}),
    ("mistral", "tekken", "iq4_nl", "iq4_nl", {"head_dim": 32}),
    ("qwen2", "qwen2", "q4_0", "q8_0", _TIED),
    ("qwen2", "qwen2", "iq4_nl", None, {"rope_parameters": _YARN}),
    ("qwen3", "qwen2", "iq4_nl", "q8_0", {"head_dim": 32}),
    ("qwen3", "qwen2", "q5_0", None, _TIED),
]


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", input="")
    assert result.returncode == 0, result.stderr[-2000:]
    return result


def packed(model, blocks, embedding):
    mapping = QConfigMapping().set_global(nuq.qconfig(nuq.gguf.preset(blocks)))
    for name in ("model.embed_tokens", "lm_head"):
        mapping.set_module_name(name, embedding and nuq.qconfig(nuq.gguf.preset(embedding)))
    return nuq.quantize_model(model, mapping, progress=False)


def assert_runs_alike(model, tokenizer, folder):
    nuq.gguf.export(model, tokenizer, path := folder / "model.gguf")
    (text := folder / "text").write_bytes(HARD_TEXT.encode())
    ids = json.loads(llama("tokenize", "-m", path, "-f", text, "--ids", "--no-escape").stdout)
    assert ids == tokenizer(HARD_TEXT)["input_ids"]

    text.write_text(writers.TEXT[:6000])
    sizes = "-c", WINDOW, "-b", WINDOW, "--chunks", CHUNKS, "--no-escape"
    log = llama("perplexity", "-m", path, "-f", text, *sizes, "--save-all-logits", folder / "out")
    reported = float(re.search(r"PPL = ([\d.]+)", log.stdout + log.stderr)[1])
    theirs = log_shares(folder / "out")
    # It starts each window as a text, and scores the second half.
    ids = tokenizer(writers.TEXT[:6000], return_tensors="pt")["input_ids"][0, : CHUNKS * WINDOW]
    ids = ids.view(CHUNKS, WINDOW)
    if start := tokenizer("")["input_ids"]:
        ids[:, 0] = start[0]
    with torch.no_grad():
        ours = model.float()(ids).logits[:, WINDOW // 2 : -1].log_softmax(-1)
    perplexity = math.exp(-ours.gather(2, ids[:, WINDOW // 2 + 1 :, None]).mean())
    # Random weights give about the same perplexity even in the wrong order. The predictions do not.
    kl = float((ours.exp() * (ours - theirs)).sum(2).mean())
    print(f"perplexity {perplexity:.3f}, and {reported:.3f} in llama.cpp, at a KL of {kl:.5f}")
    assert reported == pytest.approx(perplexity, rel=0.01)
    assert kl < 0.003


def log_shares(path):
    """After the tokens, a row for each prediction: a step, the least value, and 16-bit counts."""
    data = path.read_bytes()
    _, size, _ = np.frombuffer(data, np.int32, 3, offset=8)
    rows = np.frombuffer(data, np.uint16, offset=20 + 4 * CHUNKS * WINDOW)
    rows = rows.reshape(CHUNKS, WINDOW // 2 - 1, -1)
    step, least = np.split(rows[..., :4].copy().view(np.float32), 2, axis=2)
    return torch.from_numpy(rows[..., 4 : 4 + size] * step + least).log_softmax(2)


@pytest.mark.parametrize(("architecture", "kind", "blocks", "embedding", "options"), MODELS)
def test_a_tiny_model(architecture, kind, blocks, embedding, options, tmp_path):
    model = packed(writers.model(architecture, **options), blocks, embedding)
    assert_runs_alike(model, writers.tokenizer(kind), tmp_path)


def test_sentencepiece_keeps_a_space_at_the_start_where_transformers_drops_it(tmp_path):
    tokenizer = writers.tokenizer("sentencepiece")
    nuq.gguf.export(writers.model(), tokenizer, path := tmp_path / "model.gguf")
    ids = json.loads(llama("tokenize", "-m", path, "-p", " y", "--ids").stdout)
    assert ids == tokenizer("  y")["input_ids"] != tokenizer(" y")["input_ids"]


def test_smollm2_and_its_chat_template(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_runs_alike(model := packed(model, "iq4_nl", "q8_0"), tokenizer, tmp_path)
    question = "What is the capital of France?"
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=7, do_sample=False)[0, -7:]
    options = "--jinja", "--single-turn", "--temp", 0, "-n", 7, "-p", question
    said = llama("completion", "-m", tmp_path / "model.gguf", *options).stdout
    assert tokenizer.decode(answer) in said
