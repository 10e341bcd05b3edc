"""The QLoRA recipe, with the real peft, accelerate and Trainer."""

import re
import runpy
import string
from pathlib import Path

import peft
import pytest
import tiny
import tokenizers
import torch
import transformers
from helpers import assert_same_bits, optimal, relative_error

import nuq_observers as nuq

WRITE = "a packed weight was written to"
TARGETS = ["q_proj", "v_proj", "down_proj"]


@pytest.fixture
def source(tmp_path):
    return tiny.saved(tmp_path / "float", tie_word_embeddings=True)


def packed(source, dtype=torch.float32):
    config = nuq.hf.NuqConfig(4, 32)
    return tiny.Auto.from_pretrained(source, quantization_config=config, dtype=dtype)


def adapted(model, **options):
    config = peft.LoraConfig(r=4, target_modules=TARGETS, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


def fine_tune(model, folder):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        learning_rate=2e-2,
        per_device_train_batch_size=2,
        gradient_checkpointing=True,
        save_steps=3,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    data = [{"input_ids": row, "labels": row} for row in tiny.tokens()]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    return model.eval()


def loss(model):
    with torch.no_grad():
        return model(input_ids=tiny.tokens(), labels=tiny.tokens()).loss


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_train_save_the_adapter_and_merge(source, dtype, use_dora, tmp_path):
    def base():
        return peft.prepare_model_for_kbit_training(packed(source, dtype))

    model = adapted(base(), use_dora=use_dora)
    before = loss(model)
    fine_tune(model, tmp_path / "run")
    expected = tiny.logits(model)
    assert loss(model) < 0.9 * before
    assert sum(isinstance(m, nuq.nn.PackedLayer) for m in model.modules()) == 14

    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")
    assert_same_bits(tiny.logits(again), expected)

    # The packed product rounds no weight to bfloat16 here, and the merge must not either.
    with pytest.warns(UserWarning, match=WRITE):
        merged = model.merge_and_unload()
    assert relative_error(tiny.logits(merged), expected) < 1e-9
    merged.save_pretrained(tmp_path / "merged")
    reloaded = tiny.Auto.from_pretrained(tmp_path / "merged", dtype=torch.float32)
    assert relative_error(tiny.logits(reloaded), expected) < 1e-9

    nuq.dequantize(merged).save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()
    plain = tiny.Auto.from_pretrained(tmp_path / "plain")
    assert relative_error(tiny.logits(plain), expected) < 1e-9
    assert loss(nuq.quantize_model(plain, nuq.qconfig(optimal(bits=8)), skip="lm_head")) < before


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_starts_that_move_part_of_the_weight_into_the_adapter(source, start, tmp_path):
    expected = tiny.logits(base := packed(source))
    with pytest.warns(UserWarning, match=WRITE):
        model = adapted(base, init_lora_weights=start)
    assert relative_error(tiny.logits(model), expected) < 1e-9
    # Packing what is left of each weight gives QPiSSA.
    model = nuq.dequantize(model, inplace=True)
    skip = "*lm_head"
    nuq.quantize_model(model, nuq.qconfig(optimal(bits=8)), skip=skip, inplace=True, progress=False)
    assert relative_error(tiny.logits(model), expected) < 0.01
    assert loss(fine_tune(model, tmp_path)) < 0.9 * loss(packed(source))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_and_unmerging(source, safe_merge):
    plain = tiny.logits(base := packed(source))
    expected = tiny.logits(model := adapted(base, init_lora_weights=False))
    with pytest.warns(UserWarning, match=WRITE):
        model.merge_adapter(safe_merge=safe_merge)
    assert relative_error(tiny.logits(model), expected) < 1e-9 < relative_error(plain, expected)
    model.unmerge_adapter()
    with model.disable_adapter():
        assert relative_error(tiny.logits(model), plain) < 1e-9


def test_dequantizing_first_merges_without_a_warning(source):
    expected = tiny.logits(model := adapted(packed(source), init_lora_weights=False))
    merged = nuq.dequantize(model).merge_and_unload()
    assert relative_error(tiny.logits(merged), expected) < 1e-9
    assert_same_bits(tiny.logits(model), expected)


def test_transformers_own_dequantize(source, tmp_path):
    expected = tiny.logits(model := packed(source))
    model = model.dequantize()
    assert type(model.model.layers[0].mlp.up_proj) is torch.nn.Linear
    model.save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()
    reloaded = tiny.Auto.from_pretrained(tmp_path / "plain")
    assert relative_error(tiny.logits(reloaded), expected) < 1e-9


def test_adapters_stay_float_and_reload(source, tmp_path):
    model = adapted(tiny.Auto.from_pretrained(source), init_lora_weights=False)
    qconfig = nuq.qconfig(optimal(bits=4, group_size=32))
    result = nuq.quantize_model(model, qconfig, skip="*lm_head", column_scales=True, progress=False)
    packed_names = [n for n, m in result.named_modules() if isinstance(m, nuq.nn.PackedLayer)]
    assert len(packed_names) == 14 and not any("lora" in name for name in packed_names)
    result.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(packed(source), tmp_path / "adapter")
    assert_same_bits(tiny.logits(again), tiny.logits(result))


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    characters = sorted({*string.ascii_letters, *string.digits, " ", "-"})
    vocabulary = {text: index for index, text in enumerate(["<end>", *characters])}
    spelling = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=spelling, eos_token="<end>")
    tokenizer.save_pretrained(source := tiny.saved(tmp_path / "float"))
    arguments = "--model", source, "--steps", 30, "--output", tmp_path
    monkeypatch.setattr("sys.argv", ["qlora.py", *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[3] / "tutorials/qlora.py"), run_name="__main__")
    losses = re.findall(r"loss ([\d.]+),", capsys.readouterr().out)
    start, trained, merged, packed_again = map(float, losses)
    assert merged == pytest.approx(trained, abs=0.002) and max(trained, packed_again) < 0.9 * start
