"""GGUF files, as the gguf package reads them. in_llama_cpp.py runs them."""

import gguf
import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
import writers
from helpers import assert_same_bits, optimal
from tokenizers import normalizers, pre_tokenizers
from torch.ao.quantization import QConfigMapping

import nuq_observers as nuq
from nuq_observers.formats import FORMATS
from nuq_observers.targets.gguf import reading

NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{key}_proj": f"attn_{key}" for key in "qkv"},
    **{f"self_attn.{key}_norm": f"attn_{key}_norm" for key in "qk"},
    **{f"mlp.{key}_proj": f"ffn_{key}" for key in ("gate", "up", "down")},
}


def config(name="iq4_nl"):
    return nuq.qconfig(nuq.gguf.preset(name))


def quantized(model, qconfig=None, batches=None, **options):
    options = {"skip": ["lm_head"], "progress": False} | options
    return nuq.quantize_model(model, qconfig or config(), batches, **options)


def exported(model, folder, tokenizer=None):
    nuq.gguf.export(model, tokenizer or writers.tokenizer(), folder / "model.gguf")
    return gguf.GGUFReader(folder / "model.gguf")


def fields(reader):
    return {key: field.contents() for key, field in reader.fields.items()}


def assert_holds(reader, model):
    """Every tensor, bit for bit, and no other."""
    stored = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    is_packed = any(isinstance(m, nuq.nn.PackedLayer) for m in model.modules())
    plain = nuq.dequantize(model.to(torch.float32)) if is_packed else model.float()
    for name, expected in plain.named_parameters():
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        if model.config.model_type in ("llama", "mistral") and name.split(".")[-2:-1] in (
            ["attn_q"],
            ["attn_k"],
        ):
            width = model.config.head_dim
            rows = [r // width * width + r % width // 2 + r % 2 * width // 2 for r in range(64)]
            expected = expected[rows[: len(expected)]]
        assert_same_bits(stored.pop(name), expected.detach())
    assert not stored


@pytest.mark.parametrize("name", [n for n in nuq.gguf.PRESETS if FORMATS[n].is_native])
@pytest.mark.parametrize("way", ["blind", "output-aware", "qat"])
def test_each_block_type_holds_our_very_weights(name, way, tmp_path):
    model = writers.model(num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.weight.data[3] = 0
    if way == "qat":
        learned = nuq.FakeQuantize.with_args(observer=nuq.gguf.preset(name), learn_scale=True)
        model = nuq.prepare_qat(model, nuq.qconfig(learned)).train()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for batch in tiny.batches(3):
            model(**batch, labels=batch["input_ids"]).loss.backward()
            optimizer.step()
        trained, model = tiny.logits(model.eval()), nuq.convert(model)
        assert_same_bits(tiny.logits(model), trained)
    else:
        batches = None if way == "blind" else tiny.batches(1)
        model = quantized(model, config(name.upper()), batches, output_aware=bool(batches))
    reader = exported(model, tmp_path)
    assert_holds(reader, model)
    types = {t.tensor_type.name for t in reader.tensors if "ffn_up" in t.name}
    assert types == {name.upper()}
    assert name.upper() in gguf.LlamaFileType(fields(reader)["general.file_type"]).name
    reloaded = reading.load(writers.model(num_hidden_layers=1), tmp_path / "model.gguf")
    assert isinstance(reloaded.model.layers[0].mlp.up_proj, nuq.nn.PackedLayer)
    assert_same_bits(tiny.logits(reloaded), tiny.logits(model))


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("embedding", [None, "q8_0"])
def test_architectures(architecture, tied, embedding, tmp_path):
    biases = {"attention_bias": True, "mlp_bias": True} if architecture == "llama" else {}
    original = writers.model(architecture, torch.bfloat16, tie_word_embeddings=tied, **biases)
    mapping = QConfigMapping().set_global(config())
    for name in ("model.embed_tokens", "lm_head"):
        mapping.set_module_name(name, embedding and config(embedding))
    model = quantized(original, mapping, skip=[])
    reader = exported(model, tmp_path)
    assert_holds(reader, model)
    types = {t.name: t.tensor_type.name for t in reader.tensors}
    assert types["token_embd.weight"] == (embedding or "bf16").upper()
    assert ("output.weight" in types) != tied and types["output_norm.weight"] == "F32"
    own, found = architecture.replace("mistral", "llama"), fields(reader)
    assert found["general.architecture"] == own
    assert [found[f"{own}.attention.{key}"] for key in ("head_count", "head_count_kv")] == [4, 2]
    reloaded = reading.load(original, tmp_path / "model.gguf")
    assert_same_bits(tiny.logits(reloaded), tiny.logits(model))


def test_a_distilled_model_a_reloaded_one_and_a_float_one(tmp_path):
    original = writers.model()
    tuned = nuq.distill(quantized(original), original, tiny.batches(9), steps=16, progress=False)
    tuned.save_pretrained(tmp_path / "packed")
    for model in (tuned, tiny.Auto.from_pretrained(tmp_path / "packed"), original.half()):
        assert_holds(exported(model, tmp_path), model)


@pytest.mark.parametrize("kind", writers.TOKENIZERS)
def test_tokenizers(kind, tmp_path):
    model, tokenizer = writers.model(), writers.tokenizer(kind)
    model.generation_config.eos_token_id = [7, 2]
    found = fields(exported(model, tmp_path, tokenizer))
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in found.items()}
    assert (own["model"], own["pre"]) == (
        ("llama", "default") if kind == "sentencepiece" else ("gpt2", kind)
    )
    count = len(tokenizer)
    assert own["tokens"][:count] == tokenizer.convert_ids_to_tokens(range(count))
    assert len(set(own["tokens"])) == writers.SIZE
    kinds = [gguf.TokenType(own["token_type"][i]).name for i in (1, count - 2, count - 1, count)]
    assert kinds == ["CONTROL", "NORMAL", "USER_DEFINED", "UNUSED"]
    assert [own[f"{key}_token_id"] for key in ("bos", "eos", "eot", "eom")] == [1, 2, 2, 7]
    assert own["add_bos_token"] == (kind in ("llama-bpe", "tekken", "sentencepiece"))
    assert found["tokenizer.chat_template"] == writers.CHAT


def test_the_frequencies_of_llama_3(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    reader = exported(writers.model(rope_parameters=rope), tmp_path)
    (factors,) = (t.data for t in reader.tensors if t.name == "rope_freqs.weight")
    np.testing.assert_allclose(factors[[0, 3, 7]], [1, 8, 8], rtol=1e-6)
    assert 1 < factors[1] < factors[2] < 8


def test_a_sliding_window_limits_the_context(tmp_path):
    with pytest.warns(UserWarning, match="window's 128 tokens"):
        reader = exported(writers.model("mistral", sliding_window=128), tmp_path)
    assert fields(reader)["llama.context_length"] == 128


def rope(**more):
    return {"rope_parameters": {"rope_theta": 1e4, "factor": 2.0, **more}}


def with_preset(**more):
    return nuq.qconfig(nuq.gguf.preset("q4_0").with_args(**more))


REFUSED = {
    r'not those of a block type.*preset\("iq4_nl"\)': lambda m: quantized(
        m, nuq.qconfig(optimal(group_size=32))
    ),
    r'preset\("q8_0"\)': lambda m: quantized(m, nuq.qconfig(optimal(bits=6))),
    r'rotated.*preset\("q4_0"\)': lambda m: quantized(
        m, with_preset(), tiny.batches(1), rotate=True
    ),
    "has column scales": lambda m: quantized(m, column_scales=True),
    "float16 for every 32": lambda m: quantized(m, with_preset(group_size=64)),
    "a scale of torch.float16": lambda m: quantized(m, with_preset(scale_dtype=torch.bfloat16)),
    "quantized activation": lambda m: quantized(
        m, nuq.qconfig(nuq.gguf.preset("q4_0"), optimal()), tiny.batches(1)
    ),
    "call nuq.convert": lambda m: nuq.prepare_qat(m, config()),
    "with adapters": lambda m: peft.get_peft_model(quantized(m), peft.LoraConfig()),
    "causal language model": lambda m: m.model,
    "float64": lambda m: m.double(),
    "meta device": lambda m: m.to("meta"),
    "no multiple of 32": lambda m: quantized(writers.model(intermediate_size=80)),
    "only llama, .* as template=": lambda m: writers.model("olmo2"),
    "norm_topk_prob=False": lambda m: writers.model("qwen3_moe", norm_topk_prob=False),
    "no place for .*mlp.gate_proj": lambda m: writers.model("qwen3_moe", mlp_only_layers=[0]),
    "query_pre_attn_scalar=9": lambda m: writers.model("gemma2", query_pre_attn_scalar=9),
    "softcapping=None": lambda m: writers.model("gemma2", final_logit_softcapping=None),
    "head is not tied": lambda m: writers.model("gemma2", tie_word_embeddings=False),
    "attention=True": lambda m: writers.model("gemma3_text", use_bidirectional_attention=True),
    "layer_types=": lambda m: writers.model(
        "gemma3_text", layer_types=["full_attention", "sliding_attention"]
    ),
    "hidden_act='gelu'": lambda m: writers.model(hidden_act="gelu"),
    "head_dim=32": lambda m: writers.model("qwen2", head_dim=32),
    "no place for .*q_proj.bias": lambda m: writers.model("qwen3", attention_bias=True),
    "rope_type='dynamic'": lambda m: writers.model(**rope(rope_type="dynamic")),
    "beta_fast=16": lambda m: writers.model(**rope(rope_type="yarn", beta_fast=16.0)),
    "441 tokens, and the model only 96": lambda m: tiny.model(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_model_that_gguf_cannot_hold(cause, tmp_path):
    model = REFUSED[cause](writers.model(num_hidden_layers=1))
    (path := tmp_path / "model.gguf").write_text("earlier")
    with pytest.raises((ValueError, TypeError), match=cause):
        nuq.gguf.export(model, writers.tokenizer(), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_a_tokenizer_that_llama_cpp_lacks(tmp_path):
    lower, spaced, pieces = (writers.tokenizer(k) for k in ("gpt-2", "gpt-2", "sentencepiece"))
    lower.backend_tokenizer.normalizer = normalizers.Lowercase()
    spaced.backend_tokenizer.pre_tokenizer = pre_tokenizers.Digits(individual_digits=True)
    for cause, tokenizer in {
        "Lowercase": lower,
        "splits text by": spaced,
        "as SentencePiece would": transformers.LlamaTokenizer(pieces.get_vocab(), []),
        "WordPiece": transformers.BertTokenizer(),
        "got str": "name",
    }.items():
        with pytest.raises((ValueError, TypeError), match=cause):
            exported(writers.model(), tmp_path, tokenizer)
    assert not list(tmp_path.iterdir())


def test_an_interrupted_export_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", interrupt)
    with pytest.raises(KeyboardInterrupt):
        exported(writers.model(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_blocks_with_codes_that_we_never_write_are_read_as_floats():
    for name, code in (("Q8_0", 128), ("MXFP4", 8)):
        kind = gguf.GGMLQuantizationType[name]
        data = gguf.quantize(np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64), kind)
        stored = reading.Stored(kind, (2, 64), data)
        assert_same_bits(stored.packed().dequantize(), stored.values(slice(None)))
        data[0, 5] = code
        assert stored.packed() is None
