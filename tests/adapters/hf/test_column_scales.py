"""`NuqConfig` scales columns unless it is told not to, or was stored before it did."""

import copy
import pickle

import pytest
import tiny
import torch
import transformers
from helpers import assert_same_bits, optimal, relative_error

import nuq_observers as nuq

OF_0_2 = {"quant_method": "nuq_observers", "bits": 3, "group_size": 32, "skip": []}


@pytest.fixture
def source(tmp_path):
    model = tiny.model(num_hidden_layers=1)
    for weight in (p for p in model.model.layers.parameters() if p.dim() == 2):
        weight.data *= torch.randn(weight.shape[1]).exp() / 2
    model.save_pretrained(tmp_path / "float")
    return tmp_path / "float"


def loaded(source, config):
    return tiny.Auto.from_pretrained(source, quantization_config=config)


def by_hand(source, **options):
    model, qconfig = tiny.Auto.from_pretrained(source), nuq.qconfig(optimal(bits=3, group_size=32))
    return nuq.quantize_model(model, qconfig, skip="lm_head", progress=False, **options)


def test_the_default_has_them_and_is_closer(source, tmp_path):
    model, plain = loaded(source, nuq.hf.NuqConfig(3, 32)), by_hand(source)
    assert_same_bits(tiny.logits(model), tiny.logits(by_hand(source, column_scales=True)))
    models = model, plain, tiny.Auto.from_pretrained(source)
    weights = [m.model.layers[0].mlp.up_proj.weight for m in models]
    # A small column counts as much as a large one.
    scaled, unscaled, exact = (weight / weights[2].norm(dim=0) for weight in weights)
    assert relative_error(scaled, exact) < 0.8 * relative_error(unscaled, exact)
    for each, expected in ((model, True), (plain, False)):
        each.save_pretrained(tmp_path / "packed")
        stored = tiny.Auto.from_pretrained(tmp_path / "packed").config.quantization_config
        assert stored.column_scales is expected


def test_a_stored_config_keeps_its_meaning(source):
    old = nuq.hf.NuqConfig.__new__(nuq.hf.NuqConfig)
    vars(old).update(copy.deepcopy(OF_0_2))
    off, expected = nuq.hf.NuqConfig(3, 32, column_scales=False), tiny.logits(by_hand(source))
    for config in (
        off,
        OF_0_2,
        nuq.hf.NuqConfig.from_dict(OF_0_2),
        pickle.loads(pickle.dumps(old)),
    ):
        assert_same_bits(tiny.logits(loaded(source, config)), expected)
    assert nuq.hf.NuqConfig.from_dict(nuq.hf.NuqConfig().to_dict()).column_scales


def test_a_model_without_a_linear_needs_none(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    options = {"quantization_config": nuq.hf.NuqConfig(group_size=None)}
    model = transformers.ResNetModel.from_pretrained(tmp_path, **options)
    assert any(isinstance(module, nuq.nn.PackedLayer) for module in model.modules())
