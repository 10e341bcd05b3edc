"""llama.cpp's mixes. in_llama_cpp.py compares them all with the plans of llama-quantize."""

import gguf
import pytest
import tiny
import torch
import writers
from helpers import assert_same_bits

import nuq_observers as nuq
from nuq_observers.targets.gguf import mixes, reading

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def planned(name, architecture="llama", **options):
    with torch.device("meta"):
        model = tiny.model(architecture, **WIDE | options)
    chosen, layers = mixes.MIXES[name], mixes.inner_layers(model)
    return mixes.types_of(chosen, model, layers) | mixes.types_of_ends(chosen, model)


def test_q4_k_m_widens_the_ends_and_every_third_block_between():
    types = planned("q4_k_m", num_hidden_layers=16)
    blocks = 0, 1, 4, 7, 10, 13, 14, 15
    layers = [f"model.layers.{i}.{own}_proj" for i in blocks for own in ("self_attn.v", "mlp.down")]
    wider = {name.removesuffix(".weight") for name, own in types.items() if own == "q6_k"}
    assert wider == {*layers, "lm_head"}
    assert types["model.layers.0.self_attn.o_proj.weight"] == "q5_0"  # It has 64 columns.
    assert types["model.embed_tokens.weight"] == "q4_k"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("q2_k", {"q4_0"}), ("iq4_xs", {"iq4_nl"}), ("q5_k_m", {"q5_1"}), ("q6_k", set())],
)
def test_rows_that_256_does_not_divide_fall_back(name, expected):
    types = planned(name, hidden_size=96, intermediate_size=160, tie_word_embeddings=True)
    assert set(types.values()) == expected | {"q8_0"}
    assert types["model.embed_tokens.weight"] == types["lm_head.weight"] == "q8_0"


def test_roles_are_found_in_other_architectures():
    with torch.device("meta"):
        model = tiny.model("gpt2", hidden_size=256, num_hidden_layers=1)
    types = mixes.types_of(mixes.MIXES["q3_k_m"], model, mixes.inner_layers(model))
    assert list(types.values()) == ["q5_k", "q4_k", "q3_k", "q4_k"]


@pytest.mark.parametrize("way", ["blind", "GPTQ", "QAT"])
def test_the_weights_of_experts_get_types_of_their_own(way):
    model = tiny.model("mixtral", **WIDE | {"num_local_experts": 2, "hidden_size": 64})
    mapping = nuq.gguf.mix(model, "Q4_K")
    for name in mixes.ends_of(model):
        mapping.set_module_name(name, None)
    if way == "QAT":
        (prepared := nuq.prepare_qat(model, mapping).train())(tiny.tokens())
        packed = nuq.convert(prepared)
    else:
        batches = tiny.batches(1) if way == "GPTQ" else None
        packed = nuq.quantize_model(model, mapping, batches, progress=False)
    experts = packed.model.layers[0].mlp.experts
    assert [own.matrix.bits for own in (experts.gate_up_proj_packed, experts.down_proj_packed)] == [
        5,
        6,
    ]


@pytest.mark.parametrize("name", ["q2_k", "q3_k_l", "iq4_xs", "q4_k_m", "q5_k_s", "q5_1"])
def test_a_file_holds_the_mix_and_is_called_after_it(name, tmp_path):
    model, path = writers.model(**WIDE), tmp_path / "model.gguf"
    packed = nuq.quantize_model(model, nuq.gguf.mix(model, name), progress=False)
    nuq.gguf.export(packed, writers.tokenizer(), path)
    reader = gguf.GGUFReader(path)
    label = gguf.LlamaFileType(reader.fields["general.file_type"].contents())
    assert label.name == f"MOSTLY_{name.upper()}"
    for tensor, layer in (
        ("output", packed.lm_head),
        ("blk.0.ffn_up", packed.model.layers[0].mlp.up_proj),
    ):
        (stored,) = (own for own in reader.tensors if own.name == f"{tensor}.weight")
        values = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        assert_same_bits(values, layer.packed().dequantize())
    assert_same_bits(tiny.logits(reading.load(model, path)), tiny.logits(packed))


def test_what_is_no_mix_or_no_language_model():
    with pytest.raises(ValueError, match="q4_k_m"):
        nuq.gguf.mix(tiny.model(), "q4_k_xl")
    with pytest.raises(TypeError, match="causal language model"):
        nuq.gguf.mix(torch.nn.Linear(256, 4), "q4_k_m")
