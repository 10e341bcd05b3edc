"""GPTQ for attention, recurrences, embeddings, and weights that are tied or run twice."""

import pytest
import tiny
import torch
import torch.ao.quantization as ao
from helpers import Tied, assert_same_bits, optimal, relative_error
from torch import nn
from torch.nn.utils import rnn

import nuq_observers as nuq
from nuq_observers.calibrate import ahead

THREE = nuq.qconfig(optimal(bits=3, group_size=16))


def quantized(model, batches=None, qconfig=THREE, **options):
    return nuq.quantize_model(model, qconfig, batches, progress=False, **options)


class Calling(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


def packed(layer, x):
    lengths = [len(x) - column % 3 for column in range(x.shape[1])]
    return layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[0].data


KINDS = {
    "attention": (lambda: nn.MultiheadAttention(32, 2), lambda m, x: m(x, x, x)[0]),
    "cross-attention": (lambda: nn.MultiheadAttention(32, 2), lambda m, x: m(x[:3], x, x)[0]),
    "other widths": (
        lambda: nn.MultiheadAttention(32, 2, kdim=16, vdim=16, batch_first=True),
        lambda m, x: m(x, x[..., :16], x[..., 16:])[0],
    ),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(32, 2, 32, batch_first=True),
        nn.Module.__call__,
    ),
    "LSTM": (lambda: nn.LSTM(32, 32, 2, bidirectional=True), lambda m, x: m(x)[0]),
    "projected": (lambda: nn.LSTM(32, 32, proj_size=16), packed),
    "GRU": (lambda: nn.GRU(32, 32, batch_first=True), lambda m, x: m(x)[0]),
    "cell": (lambda: nn.RNNCell(32, 32), lambda m, x: m(x[0], m(x[1], m(x[2])))),
    "twice": (lambda: nn.Linear(32, 32), lambda m, x: m(m(x).tanh())),
    "convolution": (lambda: nn.Conv1d(32, 8, 2, groups=2), lambda m, x: m(x.mT) + m(x.mT.flip(0))),
}


def alike(*shape):
    return (torch.randn(*shape, 4) @ torch.randn(4, 32) + 0.2 * torch.randn(*shape, 32)) / 2


@pytest.mark.parametrize("kind", KINDS)
def test_data_halves_the_error_wherever_the_weights_are(kind):
    build, function = KINDS[kind]
    model, (unseen, *batches) = Calling(build(), function).eval(), alike(3, 12, 24)
    blind, ours, streamed = (
        quantized(model, *way) if way != 0 else quantized(model, batches, device="cpu")
        for way in ((), (batches,), 0)
    )
    with torch.no_grad():
        errors = [relative_error(each(unseen), model(unseen)) for each in (blind, ours)]
        assert errors[1] < 0.5 * errors[0]
        assert_same_bits(streamed(unseen), ours(unseen))
    assert all("GPTQ" in row["steps"] for row in nuq.report(model, ours))
    assert torch.backends.mkldnn.enabled and torch.backends.mha.get_fastpath_enabled()


def test_each_weight_gets_the_moments_of_its_own_inputs(monkeypatch):
    layers = nn.ModuleList([nn.MultiheadAttention(32, 2), nn.GRU(32, 32)])
    model = Calling(layers, lambda m, x: m[0](x[0], x[1], x[2])[0] + m[1](x[0])[0])
    x, found, pack = torch.randn(3, 9, 5, 32), {}, ahead._packed

    def noting(sums, *others):
        found[sums.uses[0].key] = sums.moments * sums.unit**2
        return pack(sums, *others)

    monkeypatch.setattr(ahead, "_packed", noting)
    quantized(model, [x])
    rows, states = x.flatten(1, 2), layers[1](x[0])[0][:-1].detach().flatten(0, 1)
    assert relative_error(found["in_proj_weight"], rows.mT @ rows) < 1e-10
    assert relative_error(found["weight_ih_l0"][0], rows[0].T @ rows[0]) < 1e-10
    assert relative_error(found["weight_hh_l0"][0], states.T @ states) < 1e-10


def test_later_layers_make_up_for_one_that_was_solved_ahead():
    model = nn.Sequential(Calling(nn.Linear(32, 64), lambda m, x: m(x) + m(x)), nn.Linear(64, 64))
    mapping = ao.QConfigMapping().set_global(THREE)
    mapping.set_module_name("1", nuq.qconfig(optimal(bits=8, axis=0)))
    x, unseen = torch.randn(2, 1024, 32)
    both, first = quantized(model, [x], mapping), quantized(model, [x], skip="1")
    errors = [relative_error(each(unseen), model(unseen)) for each in (both, first)]
    assert errors[0] < 0.7 * errors[1]


def with_embedding(name):
    return ao.QConfigMapping().set_global(THREE).set_module_name(name, THREE)


def test_an_embedding_hides_its_errors_from_what_reads_it():
    model, tokens = nn.Sequential(nn.Embedding(99, 32), nn.Linear(32, 4)), torch.arange(99)
    blind, ours = (
        relative_error(quantized(model, own, with_embedding("0"), skip="1")(tokens), model(tokens))
        for own in (None, [tokens[:50].repeat(8)])
    )
    assert ours < 0.3 * blind


def test_a_tied_head_and_embedding_stay_one_weight(tmp_path):
    model, options = Tied(), {"recipe": "best", "qconfig": with_embedding("embed")}
    result = quantized(model, [torch.arange(20).repeat(9)], **options)
    assert result.head.weight_packed is result.embed.weight_packed
    (row,) = (row for row in nuq.report(model, result) if row["layer"] == "embed")
    assert row["steps"] == ["calibration", "GPTQ"]
    model = tiny.model(tie_word_embeddings=True, num_hidden_layers=1)
    mapping = ao.QConfigMapping().set_module_name("lm_head", THREE)
    mapping.set_module_name("model.embed_tokens", THREE)
    nuq.hf.quantize_to_folder(model, tmp_path, mapping, tiny.batches(2), progress=False)
    blind, ours = (
        relative_error(tiny.logits(each), tiny.logits(model))
        for each in (quantized(model, None, mapping), tiny.Auto.from_pretrained(tmp_path))
    )
    assert ours < 0.9 * blind


def test_a_table_that_cannot_be_solved_is_named():
    model = Calling(nn.Embedding(4000, 32), lambda m, x: m(x).argmax(1))
    model.other, tokens = nn.Linear(32, 32), torch.arange(9)
    with pytest.warns(UserWarning, match="no GPTQ for 'layer', because no gradient reached"):
        quantized(model, [tokens], with_embedding("layer"), skip="other")
    with pytest.warns(UserWarning, match="'layer', because they need more than memory_budget"):
        quantized(model, [tokens], with_embedding("layer"), skip="other", memory_budget=2**20)


def test_experts_gain_from_column_scales_and_from_the_curvature():
    model = tiny.model("mixtral", num_hidden_layers=1, num_local_experts=2)
    experts, (*batches, unseen) = model.model.layers[0].mlp.experts, tiny.batches(5)
    sizes = torch.logspace(-1, 1, 64)[torch.randperm(64)]
    experts.gate_up_proj.data /= sizes
    model.model.layers[0].post_attention_layernorm.weight.data *= sizes
    model.lm_head.weight.data = torch.randn(96, 4) @ torch.randn(4, 64) / 20
    errors, skip = [], ["lm_head", "*.self_attn"]
    for options in ({}, {"column_scales": True}, {"column_scales": True, "output_aware": True}):
        result = quantized(model, batches, skip=skip, **options)
        errors.append(relative_error(result(**unseen).logits, model(**unseen).logits))
    assert errors[1] < 0.7 * errors[0] and errors[2] < 0.9 * errors[1]
    assert relative_error(tiny.logits(result), tiny.logits(nuq.dequantize(result))) < 1e-10
