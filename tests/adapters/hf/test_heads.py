"""What a user is about to train stays float."""

import peft
import pytest
import tiny
import torch
import transformers
from helpers import assert_same_bits
from packaging.version import Version

import nuq_observers as nuq

Classifier = transformers.AutoModelForSequenceClassification


def loaded(cls, folder, **options):
    return cls.from_pretrained(folder, quantization_config=nuq.hf.NuqConfig(4, 32), **options)


def packed(model):
    return {name for name, m in model.named_modules() if isinstance(m, nuq.nn.PackedLayer)}


@pytest.mark.parametrize("is_in_the_checkpoint", [False, True])
def test_a_classifier_learns_with_lora(is_in_the_checkpoint, tmp_path):
    source = tiny.saved(tmp_path / "float", initializer_range=0.02)
    if is_in_the_checkpoint:
        Classifier.from_pretrained(source).save_pretrained(source := tmp_path / "classifier")
    model = peft.prepare_model_for_kbit_training(loaded(Classifier, source))
    adapters = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="SEQ_CLS")
    model = peft.get_peft_model(model, adapters)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        (loss := model(input_ids=tiny.tokens(16, 8), labels=torch.arange(16) % 2).loss).backward()
        optimizer.step()
    assert loss < 0.005 and len(packed(model)) == 14


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_missing_and_mismatched_weights_stay_float(is_offloaded, tmp_path):
    source = tiny.saved(tmp_path / "float", num_hidden_layers=2)
    options = {"num_hidden_layers": 3, "intermediate_size": 128, "ignore_mismatched_sizes": True}
    if is_offloaded:
        places = dict.fromkeys(("model.layers.1", "model.layers.2", "lm_head"), "cpu")
        places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
        options = {"num_hidden_layers": 3, "offload_folder": tmp_path / "offload"}
        options["device_map"] = places | {"model.layers.0": "disk"}
    elif Version(transformers.__version__) < Version("5.23"):
        with pytest.raises(ValueError, match="another shape in the checkpoint"):
            loaded(tiny.Auto, source, **options)
        return
    model = loaded(tiny.Auto, source, **options)
    _, info = tiny.Auto.from_pretrained(source, output_loading_info=True, **options)
    fresh = {*info["missing_keys"], *(key for key, _, _ in info["mismatched_keys"])}
    layers = {name for name, _ in model.named_modules() if name.endswith("_proj")}
    assert packed(model) == {name for name in layers if f"{name}.weight" not in fresh}
    assert len(packed(model)) == (14 if is_offloaded else 8)
    model.save_pretrained(tmp_path / "packed")
    reloaded = tiny.Auto.from_pretrained(tmp_path / "packed")
    assert_same_bits(tiny.logits(reloaded), tiny.logits(model))


def test_a_new_pooler_inside_the_base_model_stays_float(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 96}
    config = transformers.BertConfig(**sizes, num_attention_heads=2)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    names = packed(loaded(Classifier, tmp_path))
    assert len(names) == 6 and all(name.startswith("bert.encoder.") for name in names)
