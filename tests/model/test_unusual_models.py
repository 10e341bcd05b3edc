"""Models that do more than call one layer after another."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.ao.quantization as ao
from helpers import assert_same_bits, float_matrices, mlp, optimal
from torch import nn
from torch.ao.quantization.quantize_fx import prepare_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import prune

import nuq_observers as nuq

CONFIG = nuq.qconfig(optimal(axis=0))


def quantized(model, qconfig=CONFIG, batches=None, **options):
    return nuq.quantize_model(model, qconfig, batches, progress=False, **options)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()


def test_experts_that_stay_float_are_named():
    model = mlp().append(experts := nn.ModuleDict({"activation": nn.GELU()}))
    experts.stacked, model.positions = (nn.Parameter(torch.ones(3, 4, 4)) for _ in range(2))
    with pytest.warns(UserWarning, match="stay float: '3', because"):
        result = quantized(model)
    assert nuq.report(model, result)[-1]["weights"] == 48


def test_an_unsupported_layer_is_named_in_the_stock_flow_too():
    model = nn.ModuleList([nn.Linear(4, 4), nn.Bilinear(4, 4, 4)]).eval()
    model.qconfig = CONFIG
    with pytest.warns(UserWarning, match="stay float: '1'"):
        nuq.convert(ao.prepare(model))


def test_torchs_own_attention_is_refused():
    (model := encoder_layer()).qconfig = CONFIG
    with pytest.raises(TypeError, match="replaced 'self_attn'.*nuq.prepare"):
        nuq.convert(ao.prepare(model))


def test_error_feedback_with_a_padding_mask():
    model = nn.TransformerEncoder(encoder_layer(), 2)
    batch = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.arange(5).expand(2, 5) > 3}
    result = quantized(model, nuq.qconfig(optimal(), optimal(bits=8)), [batch])
    assert "GPTQ" in nuq.report(model, result)[-1]["method"]


def test_a_models_modes_and_its_changes_to_the_input_stay_inside():
    class Switching(nn.Sequential):
        @torch.inference_mode()
        def forward(self, x):
            with sdpa_kernel(SDPBackend.MATH):
                x = self[0](x.div_(255))
            return self[2](x)

    x = torch.ones(4, 16)
    result = quantized(Switching(*mlp()), CONFIG, [x, x], inplace=True)
    assert not torch.is_inference_mode_enabled() and torch.backends.cuda.flash_sdp_enabled()
    assert (x == 1).all() and not any(buffer.is_inference() for buffer in result.buffers())


def test_a_type_reaches_the_layers_inside_it():
    model = nn.Sequential(encoder_layer(), nn.Linear(8, 8)).eval()
    attention = ao.QConfigMapping().set_object_type(nn.MultiheadAttention, CONFIG)
    assert not any("attn" in name for name in float_matrices(quantized(model, attention)))
    rest = ao.QConfigMapping().set_global(CONFIG).set_object_type(nn.TransformerEncoderLayer, None)
    assert len(float_matrices(quantized(model, rest))) == 4
    linears = ao.QConfigMapping().set_object_type(nn.Linear, CONFIG)
    graph = nuq.convert(prepare_fx(model, linears, (torch.ones(1, 2, 8),)))
    assert float_matrices(graph) == ["0.self_attn.in_proj_weight"]


def test_the_report_knows_a_folded_batch_norm():
    model, x = (
        nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)).eval(),
        torch.ones(1, 2, 2, 2),
    )
    model[1].running_var.fill_(0.1)
    graph = nuq.convert(prepare_fx(model, ao.QConfigMapping().set_global(CONFIG), (x,)))
    folded, plain = nuq.report(model, graph, [x])
    assert folded["weight_error"] < 0.1 and folded["output_error"] < 0.1
    assert "BatchNorm" in folded["note"] and not plain["note"]
    assert plain["weight_error"] < 0.1


def test_a_layer_with_a_pruning_hook_can_be_skipped():
    prune.l1_unstructured((model := mlp())[0], "weight", 0.5)
    x = torch.randn(4, 16)
    assert_same_bits(quantized(model, CONFIG, [x], skip=["0"])[0](x), model[0](x))


def test_threads_can_share_a_converted_lstm():
    lstm, x = quantized(nn.LSTM(8, 8, 2)), torch.randn(3, 1, 8)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(out[0], lstm(x)[0]) for out in pool.map(lstm, [x] * 300))


def test_qat_refuses_sparse_gradients():
    mapping = ao.QConfigMapping().set_object_type(nn.Embedding, CONFIG)
    with pytest.raises(ValueError, match="sparse gradients"):
        nuq.prepare_qat(nn.Embedding(4, 4, sparse=True), mapping)
