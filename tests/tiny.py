"""Tiny models of transformers' architectures, with random weights."""

import torch
import transformers

Auto = transformers.AutoModelForCausalLM
VOCABULARY = 96
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
MIXTURES = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96},
}


def model(architecture="llama", dtype=torch.float32, **more):
    options = _SIZES | MIXTURES.get(architecture, {}) | more
    config = transformers.AutoConfig.for_model(architecture, **options)
    return Auto.from_config(config, dtype=dtype).eval()


def saved(folder, architecture="llama", **more):
    model(architecture, **more).save_pretrained(folder, max_shard_size="100KB")
    return folder


def tokens(rows=2, length=32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (rows, length), generator=generator)


def batches(count=4):
    return [{"input_ids": tokens(4, 64, seed)} for seed in range(1, count + 1)]


@torch.no_grad()
def logits(model):
    return model(input_ids=tokens()).logits
