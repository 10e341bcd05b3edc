"""Calibration data as people have it."""

import itertools
import json

import pytest
import tiny
import tokenizers
import torch
import transformers
from helpers import assert_same_bits, mlp, optimal
from torch import nn

import nuq_observers as nuq

QCONFIG = nuq.qconfig(optimal(bits=3, group_size=16), optimal(bits=8))
SMALL = {"vocab_size": tiny.VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER = transformers.BertConfig(**SMALL, hidden_size=32, intermediate_size=32)
both_ways = pytest.mark.parametrize("error_feedback", [False, True])


def state(model, batches, **options):
    skip = ["lm_head"] * hasattr(model, "lm_head")
    result = nuq.quantize_model(model, QCONFIG, batches, skip=skip, progress=False, **options)
    return {key: tensor.tolist() for key, tensor in result.state_dict().items()}


@both_ways
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("build", [tiny.model, lambda: transformers.BertModel(ENCODER)])
def test_padding_is_left_out(build, side, error_feedback):
    model, ids, lengths = build().eval(), tiny.tokens(4, 16), [3, 9, 9, 16]
    mask = torch.arange(16) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    padded = (
        [
            transformers.BatchEncoding(
                {"input_ids": ids.where(mask, pad), "attention_mask": mask.long()}
            )
        ]
        for pad in (0, 7)
    )
    bare = [ids[rows][mask[rows]].view(len(rows), -1) for rows in ([0], [1, 2], [3])]
    bare = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in bare]
    first, *others = (state(model, b, error_feedback=error_feedback) for b in (*padded, bare))
    assert all(other == first for other in others)


def test_padding_on_both_sides_of_an_encoder_decoder():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=tiny.VOCABULARY, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config).eval()
    ids, labels = tiny.tokens(1, 12), tiny.tokens(1, 12, seed=1)
    padded = {
        "input_ids": ids,
        "attention_mask": (torch.arange(12) < 9)[None].long(),
        "labels": labels.where(torch.arange(12) < 5, -100),
    }
    bare = {"input_ids": ids[:, :9], "attention_mask": torch.ones(1, 9), "labels": labels[:, :5]}
    assert state(model, [padded]) == state(model, [bare])


def test_a_model_that_needs_its_padding_says_so():
    class Fixed(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x * attention_mask)

    batch = {"x": torch.randn(8, 16), "attention_mask": (torch.arange(16) < 12).expand(8, -1)}
    with pytest.warns(UserWarning, match="padding counts in calibration"):
        state(Fixed(16, 4), [batch])
    batch["attention_mask"] = torch.zeros(8, 16)
    with pytest.raises(ValueError, match="all padding"):
        state(Fixed(16, 4), [batch])


@both_ways
def test_batches_that_share_memory(error_feedback):
    model, batches, buffer = mlp(), list(torch.randn(4, 32, 16)), torch.empty(32, 16)
    reused = (buffer.copy_(batch) for batch in batches)
    options = {"error_feedback": error_feedback}
    assert state(model, reused, **options) == state(model, batches, **options)


def test_no_cache_is_kept_and_the_models_setting_stays():
    model, caches = tiny.model(), []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: caches.append(
            any(isinstance(value, transformers.Cache) for value in kwargs.values())
        ),
        with_kwargs=True,
    )
    result = nuq.quantize_model(model, QCONFIG, tiny.batches(2), skip="lm_head", progress=False)
    assert caches and not any(caches)
    for each in (model, result):
        each(tiny.tokens())
        assert caches.pop()


def test_batches_move_to_the_models_device():
    devices = []
    layer = nn.Linear(16, 4, device="meta")
    layer.register_forward_pre_hook(lambda _, args: devices.append(args[0].device.type))
    with pytest.raises(ValueError, match="meta device"):
        nuq.quantize_model(layer, nuq.qconfig(optimal()), [torch.ones(2, 16)], error_feedback=False)
    assert devices == ["meta"]


def test_nuqconfig_takes_batches_and_does_not_save_them(tmp_path):
    source, qconfig = tiny.saved(tmp_path / "float"), nuq.qconfig(optimal(group_size=32))
    config = nuq.hf.NuqConfig(4, 32, calibration=iter(tiny.batches(2)), column_scales=False)
    model = tiny.Auto.from_pretrained(source, quantization_config=config)
    plain = tiny.Auto.from_pretrained(source)
    expected = nuq.quantize_model(plain, qconfig, tiny.batches(2), skip="lm_head")
    assert_same_bits(tiny.logits(model), tiny.logits(expected))
    model.save_pretrained(tmp_path / "packed")
    stored = json.loads((tmp_path / "packed" / "config.json").read_text())["quantization_config"]
    assert stored.pop("column_scales") is False
    assert stored == {"quant_method": "nuq_observers", "bits": 4, "group_size": 32, "skip": []}
    assert "calibration" not in repr(config)


@pytest.fixture
def tokenizer():
    """Each number is a word, and is its own id. 1 and 2 go around a text."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(5000)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "< $A >", special_tokens=[("<", 1), (">", 2)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=64)


def numbers(first, last):
    return " ".join(map(str, range(first, last)))


def test_text_batches_are_windows_from_all_over_the_text(tokenizer):
    batches = nuq.hf.text_batches(tokenizer, numbers(3, 4963), tokens=1000)
    rows = [row for batch in batches for row in batch["input_ids"].tolist()]
    assert sum(map(len, rows)) == 1000 and max(map(len, rows)) == 64
    assert all(row == [1, *range(row[1], row[-2] + 1), 2] for row in rows)
    starts = sorted(row[1] for row in rows)
    assert min(gaps := [b - a for a, b in itertools.pairwise([*starts, 4963])]) >= 62
    assert max(gaps) < 600 and all(batch["attention_mask"].all() for batch in batches)


@pytest.mark.parametrize("form", ["".join, list])
def test_a_long_text_is_sampled_to_its_end(tokenizer, form):
    """It is ten times as long as what is tokenized."""
    lines = [f"{number} " * 40 for number in range(1000, 4300)]
    rows = torch.cat(
        [b["input_ids"] for b in nuq.hf.text_batches(tokenizer, form(lines), tokens=256, window=8)]
    )
    assert rows.shape == (32, 8) and rows[:, 3].float().histc(4, 1000, 4300).min() >= 6


def test_text_batches_from_many_strings(tokenizer):
    with pytest.warns(UserWarning, match="only 12 of the 100 tokens"):
        batches = nuq.hf.text_batches(tokenizer, ["3 4 5", " ", "6 7 8 9 10"], tokens=100)
    assert [b["input_ids"].tolist() for b in batches] == [
        [[1, *range(6, 11), 2]],
        [[1, 3, 4, 5, 2]],
    ]
    endless = nuq.hf.text_batches(tokenizer, itertools.repeat("3 4 5"), tokens=20)
    assert endless[0]["input_ids"].shape == (4, 5)


@pytest.mark.parametrize(
    ("text", "options", "error", "message"),
    [
        ("", {}, ValueError, "the text is empty"),
        (itertools.repeat(""), {"tokens": 10}, ValueError, "the text is empty"),
        (b"3 4", {}, TypeError, "string or strings"),
        ([{"text": "3"}], {}, TypeError, "data set's column"),
        ("3", {"tokens": 0}, ValueError, "tokens must be"),
        ("3", {"window": 2}, ValueError, "no room"),
    ],
)
def test_bad_text(tokenizer, text, options, error, message):
    with pytest.raises(error, match=message):
        nuq.hf.text_batches(tokenizer, text, **options)
