"""Calibration on the model's own text, and the recipe through transformers."""

import json
import re

import pytest
import tiny
import torch
import transformers
import writers
from helpers import assert_same_bits, relative_error, snapshot

import nuq_observers as nuq
from nuq_observers.adapters.hf import sampling
from nuq_observers.storage import shards


def sampled(model, **options):
    return nuq.hf.sample_batches(
        model, **{"tokens": 256, "window": 16, "progress": False} | options
    )


def ids(batches):
    return torch.cat([batch["input_ids"] for batch in batches])


def test_it_is_seeded_and_leaves_the_model_and_torchs_generator_alone():
    model = tiny.model(attention_dropout=0.5).train()
    model.generation_config.update(num_beams=2, repetition_penalty=9.0, max_new_tokens=3)
    before, state = snapshot(model), torch.get_rng_state()
    first = ids(sampled(model))
    assert torch.get_rng_state().equal(state) and snapshot(model) == before
    assert model.generation_config.num_beams == 2
    model.generation_config = transformers.GenerationConfig(bos_token_id=0)
    assert first.shape == (16, 16) and first.equal(ids(sampled(model.eval())))
    assert not first.equal(ids(sampled(model, generator=torch.Generator().manual_seed(1))))


def test_tokens_follow_the_models_own_distribution():
    """Their mean surprise is then its mean entropy. Greedy or uniform tokens are far off."""
    tokens = ids(sampled(model := tiny.model(initializer_range=0.3), tokens=4096))
    with torch.no_grad():
        shares = model(tokens).logits[:, :-1].log_softmax(-1)
    surprise, entropy = -shares.gather(2, tokens[:, 1:, None]), -(shares.exp() * shares).sum(-1)
    assert abs(surprise.mean() - entropy.mean()) < 0.1 and entropy.mean() < 3


@pytest.mark.parametrize("role", ["bos_token_id", "eos_token_id", "pad_token_id"])
def test_a_model_that_would_write_empty_documents_writes_text(role):
    """SmolLM2-1.7B follows its start token with the same again, at a chance of 99.8%."""
    model = tiny.model()
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size))
    model.lm_head.bias.data[5] = 20
    model.generation_config = transformers.GenerationConfig()
    assert (ids(sampled(model))[:, 1:] == 5).all()
    setattr(model.generation_config, role, 5)
    is_mark = ids(sampled(model)) == 5
    assert is_mark[:, 1:].equal(~is_mark[:, :-1])


def test_every_window_begins_as_the_tokenizers_texts_do():
    model, tokenizer = writers.model(), writers.tokenizer("llama-bpe")
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(writers.SIZE))
    model.lm_head.bias.data[9], tokenizer.chat_template = 20, None
    rows = ids(sampled(model, tokenizer=tokenizer))
    assert (rows[:, 0] == tokenizer("a")["input_ids"][0]).all()
    assert (rows[1::2, 1] == 9).all() and len(rows[::2, 1].unique()) > 5


def test_attention_for_one_query_is_torchs():
    query, (key, value) = torch.randn(3, 6, 1, 8).bfloat16(), torch.randn(2, 3, 2, 9, 8).bfloat16()
    attend = torch.nn.functional.scaled_dot_product_attention
    for options in ({}, {"scale": 1.0}, {"attn_mask": torch.arange(9)[None] < 4}):
        with sampling._OneQuery():
            actual = attend(query, key, value, enable_gqa=True, **options)
        assert relative_error(actual, attend(query, key, value, enable_gqa=True, **options)) < 1e-3


def test_a_chat_model_writes_both_sides_of_conversations():
    model, tokenizer = writers.model(), writers.tokenizer("gpt-2")
    bias = torch.zeros(writers.SIZE).index_fill(0, torch.tensor([0, 1]), -99)
    bias[tokenizer.eos_token_id] = 4  # It ends a message every ten tokens or so.
    model.lm_head.bias = torch.nn.Parameter(bias)
    tokenizer.chat_template += "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    rows = ids(sampled(model, tokens=512, window=64, tokenizer=tokenizer))
    for text in tokenizer.batch_decode(rows[1::2]):
        *whole, _ = text.split("</s>")
        roles = [re.fullmatch(r"(?s)<s>(\w+): .*", message)[1] for message in whole]
        assert roles and roles == (["user", "assistant"] * 9)[: len(roles)]
    assert "<s>assistant: " in text and len(set(map(str, rows[1::2]))) == 4
    plain = ids(sampled(model, tokens=512, window=64))
    assert rows[::2].equal(plain[::2])
    tokenizer.chat_template = "{{ raise_exception('No.') }}"
    with pytest.warns(UserWarning, match="no conversations .* No"):
        assert ids(sampled(model, tokens=512, window=64, tokenizer=tokenizer)).equal(plain)


def test_all_windows_are_written_side_by_side():
    model, sizes = tiny.model(), []
    model.lm_head.register_forward_hook(lambda layer, args, out: sizes.append(len(out)))
    sampled(model, tokens=800, window=4)
    assert sizes == [200] * 3


def test_an_encoder_decoder_and_a_short_context():
    sizes = {
        "vocab_size": 50,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
    }
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    batches = sampled(model := transformers.T5ForConditionalGeneration(config).eval())
    assert ids(batches).shape == (16, 8) and ids(batches).min() > 1
    assert not batches[0]["decoder_input_ids"][:, 0].any()
    qconfig = nuq.qconfig(nuq.OptimalObserver.with_args(axis=0))
    result = nuq.quantize_model(
        model, qconfig, batches, skip="lm_head", recipe="best", progress=False
    )
    assert relative_error(result(**batches[0]).logits, model(**batches[0]).logits) < 0.05
    config = transformers.GPT2Config(n_positions=12, n_embd=16, n_layer=1, n_head=2)
    assert ids(sampled(transformers.GPT2LMHeadModel(config))).shape == (22, 12)


def test_a_model_that_cannot_write_is_refused():
    model = tiny.model()
    for subject in (model.model, torch.nn.Linear(2, 2)):
        with pytest.raises(TypeError, match="cannot generate text"):
            sampled(subject)
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="logits hold NaN"):
        sampled(model)


def test_the_config_samples_and_the_folder_reloads(tmp_path):
    source = tiny.saved(tmp_path / "float")
    original, options = tiny.Auto.from_pretrained(source), {"skip": "lm_head", "progress": False}
    qconfig = nuq.qconfig(nuq.OptimalObserver.with_args(bits=3, group_size=32))
    blind = nuq.quantize_model(original, qconfig, **options)
    batches = nuq.hf.sample_batches(original, progress=False)
    tokens = tiny.tokens(64)  # On fewer, an error varies by a fifth with the sampled text.
    exact = original(tokens).logits
    for own in ({"calibration": "sampled", "column_scales": False}, {"recipe": "best"}):
        config = nuq.hf.NuqConfig(3, 32, **own)
        model = tiny.Auto.from_pretrained(source, quantization_config=config)
        alike = nuq.quantize_model(original, qconfig, batches, recipe=own.get("recipe"), **options)
        assert_same_bits(tiny.logits(model), tiny.logits(alike))
        errors = [relative_error(each(tokens).logits, exact) for each in (model, blind)]
        assert errors[0] < 0.7 * errors[1]
    model.save_pretrained(tmp_path / "best")
    assert_same_bits(tiny.logits(tiny.Auto.from_pretrained(tmp_path / "best")), tiny.logits(model))
    saved = json.loads((tmp_path / "best" / "config.json").read_text())["quantization_config"]
    assert saved.keys() == {"bits", "group_size", "skip", "quant_method", "column_scales"}


def test_block_by_block_it_samples_and_scales_columns_alike(tmp_path, monkeypatch):
    source = tiny.saved(tmp_path / "float", max_position_embeddings=16, num_hidden_layers=1)
    config = nuq.hf.NuqConfig(4, 32, recipe="best")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(shards.ShardSink, "begin", lambda *_: 1 / 0)
        nuq.hf.quantize_to_folder(source, tmp_path / "packed", config, progress=False)
    monkeypatch.setattr("nuq_observers.adapters.hf.folders.sample_batches", lambda *_, **__: 1 / 0)
    nuq.hf.quantize_to_folder(source, tmp_path / "packed", config, progress=False)
    assert not list(tmp_path.glob("packed/.*"))
    model = tiny.Auto.from_pretrained(source)
    options = {"skip": "lm_head", "recipe": "best", "progress": False}
    qconfig = nuq.qconfig(nuq.OptimalObserver.with_args(group_size=32))
    expected = nuq.quantize_model(model, qconfig, nuq.hf.sample_batches(model), **options)
    assert_same_bits(
        tiny.logits(tiny.Auto.from_pretrained(tmp_path / "packed")), tiny.logits(expected)
    )
