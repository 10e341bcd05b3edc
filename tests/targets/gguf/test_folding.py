"""Column scales that go into the layers before."""

import pytest
import tiny
import torch
import writers
from helpers import assert_same_bits, relative_error

import nuq_observers as nuq
from nuq_observers.adapters.hf import sources
from nuq_observers.targets.gguf import folding

_LLAMA = {"input_layernorm", "v_proj", "post_attention_layernorm", "up_proj"}
# What takes scales, in each architecture.
SOURCES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "gemma2": _LLAMA - {"post_attention_layernorm"} | {"pre_feedforward_layernorm"},
    "phi3": {"input_layernorm", "qkv_proj", "post_attention_layernorm", "gate_up_proj"},
    "gpt2": {"ln_1", "c_attn", "ln_2"},  # Nothing passes its GELU.
    "olmo2": {"v_proj", "up_proj"},  # Its norms come after.
    "mixtral": {"input_layernorm", "v_proj"},
}


def uneven(architecture="llama", **options):
    model = writers.model(architecture, **options)
    for matrix in (p for p in model.base_model.parameters() if p.dim() == 2):
        matrix.data *= torch.randn(matrix.shape[1]).mul(0.5).exp().to(matrix)
    return model


@pytest.mark.parametrize("architecture", SOURCES)
def test_the_model_computes_the_same_and_the_original_stays(architecture):
    model = uneven(architecture)
    before, folded = tiny.logits(model), nuq.gguf.fold_column_scales(model)
    assert_same_bits(tiny.logits(model), before)
    assert relative_error(tiny.logits(folded), before) < 1e-9
    found = [fold.source for fold in folding.find(model)]
    assert sorted(name.split(".")[-1] for name in found) == sorted(2 * [*SOURCES[architecture]])
    assert not any(
        folded.get_submodule(n).weight.equal(model.get_submodule(n).weight) for n in found
    )


def test_it_is_more_accurate_once_quantized():
    model, qconfig = uneven(), nuq.qconfig(nuq.gguf.preset("q4_0"))
    plain, folded = (
        nuq.quantize_model(own, qconfig, skip=["lm_head"], progress=False)
        for own in (model, nuq.gguf.fold_column_scales(model))
    )
    errors = [relative_error(tiny.logits(own), tiny.logits(model)) for own in (folded, plain)]
    assert errors[0] < 0.8 * errors[1]


def test_norms_still_fit_their_checkpoint_and_a_silent_channel_stays():
    model = uneven(dtype=torch.bfloat16).float()
    model.model.layers[0].input_layernorm.weight.data[5] = 0
    model.model.layers[0].mlp.down_proj.weight.data[:, 7] = 0
    before = tiny.logits(model)
    assert nuq.gguf.fold_column_scales(model, inplace=True) is model
    assert all(p.bfloat16().float().equal(p) for p in model.parameters() if p.dim() == 1)
    assert relative_error(tiny.logits(model), before) < 1e-9


def test_an_offloaded_model_is_folded_as_it_is_read(tmp_path):
    (model := uneven("qwen2")).save_pretrained(tmp_path / "float")
    expected = nuq.gguf.fold_column_scales(model).state_dict()
    with sources.on_disk(tiny.Auto, tmp_path / "float", tmp_path / "scratch") as offloaded:
        for own, state in (
            (nuq.gguf.fold_column_scales(offloaded), expected),
            (offloaded, model.state_dict()),
        ):
            weights = nuq.nn.offload.Weights(own)
            for name, parameter in own.named_parameters():
                assert_same_bits(weights.fetch(parameter), state[name])
            assert relative_error(tiny.logits(own), tiny.logits(model)) < 1e-9
