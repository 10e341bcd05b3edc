import pytest
import torch
import torch.ao.quantization as ao
import transformers
from helpers import assert_same_bits, optimal, run_python
from torch import nn

import nuq_observers as nuq

TOKENS = torch.arange(24).view(2, 12)
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
Auto = transformers.AutoModelForCausalLM


@pytest.fixture(params=["llama", "gpt2"])
def folder(request, tmp_path):
    more = (
        {"intermediate_size": 96, "tie_word_embeddings": True} if request.param == "llama" else {}
    )
    Auto.from_config(
        transformers.AutoConfig.for_model(request.param, **SIZES, **more)
    ).save_pretrained(tmp_path / "float")
    return tmp_path / "float"


def assert_reloads(model, folder, **options):
    model.save_pretrained(folder, **options)
    reloaded, info = Auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert reloaded.state_dict().keys() == model.state_dict().keys()
    assert_same_bits(reloaded(TOKENS).logits, model(TOKENS).logits)
    return reloaded


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_quantize_generate_save_and_reload_twice(folder, dtype, tmp_path):
    model = Auto.from_pretrained(folder, quantization_config=nuq.hf.NuqConfig(3, 32), dtype=dtype)
    assert {m.packed().bits for m in model.modules() if isinstance(m, nuq.nn.PackedLayer)} == {3}
    reloaded = assert_reloads(model, tmp_path / "first")
    assert reloaded.lm_head.weight is reloaded.get_input_embeddings().weight
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(reloaded.generate(TOKENS, **options), model.generate(TOKENS, **options))
    assert_reloads(reloaded, tmp_path / "second", max_shard_size="20KB")


@pytest.mark.filterwarnings("ignore:no GPTQ for 'lm_head'")
def test_a_model_from_quantize_model_with_a_packed_embedding(folder, tmp_path):
    model, qconfig = (
        Auto.from_pretrained(folder),
        nuq.qconfig(optimal(group_size=32), optimal(bits=8)),
    )
    mapping = ao.QConfigMapping().set_global(qconfig).set_object_type(nn.Embedding, qconfig)
    quantized = nuq.quantize_model(model, mapping, [TOKENS], progress=False)
    reloaded = assert_reloads(quantized, tmp_path / "packed")
    assert reloaded.lm_head.weight_packed is reloaded.get_input_embeddings().weight_packed
    assert not hasattr(model.config, "quantization_config")


def test_reloading_builds_no_float_weight(folder, tmp_path):
    Auto.from_pretrained(folder, quantization_config=nuq.hf.NuqConfig()).save_pretrained(
        tmp_path / "packed"
    )
    shapes = set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if torch.is_tensor(out) and not out.is_meta and out.is_floating_point():
                shapes.add(tuple(out.shape))
            return out

    with Watch():
        Auto.from_pretrained(tmp_path / "packed")
    assert shapes and (64, 64) not in shapes


def test_without_the_package_loading_fails_and_says_why(tmp_path):
    model = Auto.from_config(transformers.GPT2Config(**SIZES))
    nuq.quantize_model(
        model, nuq.qconfig(optimal()), skip=["lm_head"], progress=False
    ).save_pretrained(tmp_path)
    code = """
import sys, transformers
try: transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
except RuntimeError: print("refused")
"""
    result = run_python(code, tmp_path)
    assert result.stdout.strip() == "refused" and "import nuq_observers.hf" in result.stderr


def test_bad_options_fail_at_once():
    with pytest.raises(ValueError, match="bits must be an integer from 1 to 8"):
        nuq.hf.NuqConfig(bits=9)
    with pytest.raises(TypeError, match="groupsize"):
        nuq.hf.NuqConfig(groupsize=3)


def test_mixed_precision_on_logits(folder):
    model, qconfig = Auto.from_pretrained(folder), nuq.qconfig(optimal(group_size=32))
    options = {"bits_per_weight": 4, "skip": ["lm_head"], "progress": False}
    mapping = nuq.allocate_bits(model, qconfig, [{"input_ids": TOKENS}], **options)
    report = nuq.report(model, nuq.quantize_model(model, mapping, progress=False), [TOKENS])
    assert 3.9 < report.bits_per_weight <= 4
    assert len({round(row["bits_per_weight"]) for row in report if row["method"] != "float"}) > 1


def test_a_rejected_batch_says_what_is_missing():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
    model = transformers.T5Model(transformers.T5Config(**sizes))
    for batch, advice in (("text", "Tokenize"), (torch.ones(1, 3).long(), "decoder_input_ids")):
        with pytest.raises(ValueError, match=advice):
            nuq.quantize_model(model, nuq.qconfig(nuq.OptimalObserver), [batch], progress=False)
