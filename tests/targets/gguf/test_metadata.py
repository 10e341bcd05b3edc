"""The keys and tensors of the built-in architectures. in_llama_cpp.py has the converter's too."""

import json

import gguf
import pytest
import tiny
import torch
import transformers
import writers
from helpers import assert_same_bits

import nuq_observers as nuq
from nuq_observers.adapters.hf.splitting import as_stored
from nuq_observers.targets.gguf import header, reading


@pytest.fixture
def export(tmp_path):
    def exported(model=None, tokenizer=None):
        model = model or writers.model(num_hidden_layers=1)
        nuq.gguf.export(model, tokenizer or writers.tokenizer(), path := tmp_path / "x.gguf")
        tensors, fields = header.read(path)
        values = {name: torch.tensor(header.values(own)) for name, own in tensors.items()}
        return values, {key.removeprefix("tokenizer.ggml."): v.value for key, v in fields.items()}

    return exported


def packed(model):
    skip = ["lm_head", *(["*vision*", "*projector"] * hasattr(model.config, "vision_config"))]
    return nuq.quantize_model(
        model, nuq.qconfig(nuq.gguf.preset("q4_0")), skip=skip, progress=False
    )


@pytest.mark.parametrize(
    "name", ["mixtral", "qwen3_moe", "gemma2", "gemma3_text", "gemma3", "phi3"]
)
def test_a_file_reads_back_as_the_model(name, export, tmp_path):
    original = writers.with_vision() if name == "gemma3" else writers.model(name)
    export(model := packed(original))
    reloaded = reading.load(original, tmp_path / "x.gguf")
    assert len(nuq.nn.packed.all_packed_weights(reloaded)) >= 8
    torch.testing.assert_close(tiny.logits(reloaded), tiny.logits(model))


def test_experts_are_split_and_stacked(export, tmp_path):
    model = packed(writers.model("mixtral", torch.bfloat16, num_hidden_layers=1))
    (tensors, found), experts = export(model), model.float().model.layers[0].mlp.experts
    for name, expected in zip(("gate", "up"), experts.gate_up_proj.chunk(2, 1), strict=True):
        assert_same_bits(tensors[f"blk.0.ffn_{name}_exps.weight"], expected.clone())
    assert_same_bits(tensors["blk.0.ffn_down_exps.weight"], experts.down_proj.clone())
    assert (found["llama.expert_count"], found["llama.expert_used_count"]) == (8, 2)
    assert reading.contents(tmp_path / "x.gguf")[0]["blk.0.ffn_gate_inp.weight"].type.name == "F32"


def test_gemmas_norms_are_shifted_in_float32(export):
    model = writers.model("gemma2", torch.bfloat16, num_hidden_layers=1)
    (tensors, found), block = export(model, writers.tokenizer("gemma")), model.model.layers[0]
    for name, norm in {
        "ffn_norm": block.pre_feedforward_layernorm,
        "post_attention_norm": block.post_attention_layernorm,
    }.items():
        assert_same_bits(tensors[f"blk.0.{name}.weight"], norm.weight.data.float() + 1)
    assert found["gemma2.attention.sliding_window"] == 24 and not found["add_space_prefix"]
    assert found["gemma2.context_length"] == 512


def test_the_long_rope_of_phi_3(export):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    rope |= {"short_factor": [1.0, 2.0], "long_factor": [3.0, 4.0]}
    model = writers.model("phi3", rope_parameters=rope, original_max_position_embeddings=128)
    tensors, found = export(model)
    assert tensors["rope_factors_long.weight"].tolist() == [3, 4]
    assert found["phi3.rope.dimension_count"] == 4
    assert found["phi3.rope.scaling.attn_factor"] == pytest.approx((1 + 2 / 7) ** 0.5)
    with pytest.warns(UserWarning, match="differ after 64 tokens"):
        export(writers.model("phi3", sliding_window=64))


def test_settings_that_change_the_outputs_are_written_or_refused(export, tmp_path):
    model = writers.model(num_hidden_layers=1, is_causal=False)
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=7, repetition_penalty=1.5)
    found = export(model)[1]
    sampling = {k.split(".")[2]: v for k, v in found.items() if k.startswith("general.sampling")}
    assert sampling == {"temp": 0.5, "top_k": 7, "penalty_repeat": 1.5}
    assert found["llama.attention.causal"] is False
    with pytest.raises(ValueError, match="causal is False"):
        reading.load(writers.model(num_hidden_layers=1), tmp_path / "x.gguf")
    model.generation_config.no_repeat_ngram_size = 3
    with pytest.raises(ValueError, match="no key for no_repeat_ngram_size=3"):
        export(model)


def test_the_name_and_the_card(export, tmp_path):
    model, folder = writers.model(num_hidden_layers=1), tmp_path / "my-phi3-copy"
    folder.mkdir()
    model.name_or_path = str(folder)
    (folder / "README.md").write_text("---\nlicense: mit\nversion: 1.5\ntags: [a, 2]\n---\n")
    found = export(model)[1]
    assert [found[f"general.{key}"] for key in ("license", "version")] == ["mit", "1.5"]
    # With "phi3" in its name, llama.cpp would take the file's tokenizer for that model's.
    assert found["general.name"] == "My Phi 3 Copy"
    assert export(model, writers.tokenizer("phi-3"))[1]["general.name"] == "My Phi3 Copy"
    (folder / "README.md").write_text("---\na: [\n---\n")
    with pytest.warns(UserWarning, match="nothing from .*README.md"):
        assert "general.license" not in export(model)[1]


def test_every_end_token_has_a_role(export):
    model, tokenizer = writers.model(num_hidden_layers=1), writers.tokenizer()
    tokenizer.add_tokens(names := ["<a>", "<|im_end|>", "<b>", "<turn>"], special_tokens=True)
    a, known, b, turn = tokenizer.convert_tokens_to_ids(names)
    tokenizer.chat_template = writers.CHAT.replace("</s>", " <turn>\n")
    model.generation_config.eos_token_id = [a, known, 2, b, turn]
    found = export(model, tokenizer)[1]
    assert [found[f"{key}_token_id"] for key in ("eos", "eot", "eom", "fim_pad")] == [2, turn, a, b]
    model.generation_config.eos_token_id.append(0)
    with pytest.raises(ValueError, match="would not stop at '<unk>'"):
        export(model, tokenizer)


def test_text_is_split_as_tokenizer_json_says(export, tmp_path):
    """GPT2Tokenizer drops the step for digits, as it does for SmolLM2."""
    (original := writers.tokenizer("smollm")).save_pretrained(tmp_path)
    loaded = transformers.GPT2Tokenizer.from_pretrained(tmp_path, **original.special_tokens_map)
    before = loaded("12345")
    assert export(tokenizer=loaded)[1]["pre"] == "smollm"
    assert as_stored(loaded)("12345") == original("12345") and loaded("12345") == before
    stored = json.loads((path := tmp_path / "tokenizer.json").read_text())
    stored["model"]["vocab"]["another"] = 440
    path.write_text(json.dumps(stored))
    assert as_stored(loaded) is loaded


@pytest.mark.parametrize("rule", ["lstrip", "rstrip", "single_word"])
def test_an_added_token_that_looks_at_its_neighbours(rule, export):
    tokenizer = writers.tokenizer()
    tokenizer.add_tokens([transformers.AddedToken("<x>", **{rule: True})])
    with pytest.raises(ValueError, match=r"single_word for '<x>'.* template="):
        export(tokenizer=tokenizer)


def test_a_tokenizer_that_ends_every_text(export):
    tokenizer = writers.tokenizer("sentencepiece")
    tokenizer.add_eos_token = True
    with pytest.raises(ValueError, match=r"aborts.*add_eos_token"):
        export(tokenizer=tokenizer)


def test_the_oddities_of_gemmas_tokenizers(export):
    """The tab has no byte, some tokens only look special, and that for images has no row."""
    stored = json.loads(writers.tokenizer("gemma").backend_tokenizer.to_str())["model"]
    vocabulary = {token.replace("<0x09>", "\t"): i for token, i in stored["vocab"].items()}
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer = transformers.GemmaTokenizer(vocabulary, [*map(tuple, stored["merges"])], **names)
    tokenizer.add_tokens(["<unused0>", "▁▁"])
    model = writers.model("gemma3_text", vocab_size=len(tokenizer), num_hidden_layers=1)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    with pytest.warns(UserWarning, match="leaves out '<image>'"):
        found = export(model, tokenizer)[1]
    kinds = dict(zip(found["tokens"], map(gguf.TokenType, found["token_type"]), strict=True))
    assert [kinds[token].name for token in (b"<unused0>", b"  ")] == ["CONTROL", "USER_DEFINED"]
