"""Models that other libraries have wrapped, cast or written to."""

import contextvars
import copy
import pickle
import types
import warnings
from pathlib import Path

import accelerate.hooks
import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import Tied, assert_same_bits, mlp, optimal, relative_error, snapshot, torchrun
from torch import nn
from torch.ao.quantization import QConfigMapping

import nuq_observers as nuq
from nuq_observers import bfp

QCONFIG = nuq.qconfig(optimal(bits=3, group_size=16))
WRITE = "a packed weight was written to"


def quantized(model, batches=None, qconfig=QCONFIG, **options):
    return nuq.quantize_model(model, qconfig, batches, progress=False, **options)


# Writes


def add_in_place(layer):
    layer.weight.data += 1


def set_a_row(layer):
    layer.weight[1] = 5


def replace_the_data(layer):
    layer.weight.data = layer.weight.data * 2


def write_twice(layer):
    weight = layer.weight
    weight.mul_(2)
    weight.T[0].zero_()


WRITES = {
    "zero_": lambda layer: layer.weight.data.zero_(),
    "init": lambda layer: nn.init.constant_(layer.weight, 0.5),
    "random init": lambda layer: nn.init.kaiming_uniform_(layer.weight),
    "reset": lambda layer: layer.reset_parameters(),
    "copy_": lambda layer: layer.weight.copy_(torch.ones(32, 16)),
    "view": lambda layer: layer.weight.detach().view(-1)[::3].neg_(),
    "chunk": lambda layer: layer.weight.chunk(2)[1].fill_(1),
    "out": lambda layer: torch.ones(32, 16, out=layer.weight.data),
    "foreach": lambda layer: torch._foreach_add_([layer.weight], 1.0),
    **{f.__name__: f for f in (add_in_place, set_a_row, replace_the_data, write_twice)},
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_packed_weight_takes_effect(write, mode, tmp_path):
    model, x = quantized(plain := mlp()), torch.randn(4, 16)
    expected = nuq.dequantize(model)
    with mode():
        torch.manual_seed(1)
        write(expected[0])
        torch.manual_seed(1)
        with pytest.warns(UserWarning, match=WRITE):
            write(model[0])
    nuq.save(model, tmp_path / "file")
    for each in (model, nuq.load(plain, tmp_path / "file")):
        assert_same_bits(each(x), expected(x))
    assert nuq.report(plain, model)[0]["note"] == "its packed weight was written to"


def test_a_write_that_cannot_take_effect_raises():
    layer = quantized(nn.Linear(16, 4))
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy()[0] = 1
    with pytest.raises(AttributeError, match="nuq.dequantize"):
        layer.weight = nn.Parameter(torch.ones(4, 16))
    first, second = layer.weight, layer.weight
    with pytest.warns(UserWarning, match=WRITE):
        first.zero_()
    with pytest.raises(RuntimeError, match="Read it again"):
        second.add_(1)


def test_reading_a_packed_weight_changes_nothing():
    layer = quantized(nn.Linear(16, 4))
    weight, expected = layer.weight, layer.packed().dequantize()
    for result in (
        weight + 0,
        weight.clone(),
        copy.deepcopy(weight),
        pickle.loads(pickle.dumps(weight)),
    ):
        assert type(result) is torch.Tensor and result.equal(expected)
        result.zero_()
    assert np.asarray(weight).tolist() == expected.tolist() and repr(weight) == repr(expected)
    assert isinstance(layer, nuq.nn.PackedLayer)


@pytest.mark.parametrize("error_feedback", [False, True])
def test_a_forward_pass_that_writes_a_parameter(error_feedback):
    model = nn.Sequential(nn.Embedding(20, 16, max_norm=1), nn.Linear(16, 4))
    before, batches = snapshot(model), [torch.arange(20), torch.arange(10)]
    result = quantized(model, batches, error_feedback=error_feedback)
    nuq.report(model, result, batches)
    assert snapshot(model) == before and result[0].weight.equal(model[0].weight)
    model(batches[0])
    expected = quantized(model, batches, error_feedback=error_feedback)
    assert relative_error(result[1].weight, expected[1].weight) < 1e-6


# Forwards on the instance


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def compile_layer(model):
    compile_forward(model[0])
    return model


def hook_every_module(model):
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.AlignDevicesHook("cpu"))
    return model


def bind_a_method(model):
    model.forward = types.MethodType(lambda self, x: nn.Sequential.forward(self, x), model)
    return model


WRAPPERS = [
    compile_forward,
    compile_layer,
    hook_every_module,
    bind_a_method,
    lambda model: torch.compile(model, backend="eager"),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("count", [0, 2])
def test_a_wrapped_forward_runs_the_packed_layers(wrap, inplace, count):
    # So large a layer multiplies from its codes, which gives other bits than the float product.
    model, x = mlp(8192), torch.randn(2, 16)
    model[2] = nn.Identity()
    batches = [torch.randn(64, 16) for _ in range(count)] or None
    expected = quantized(model, batches)
    result = quantized(wrap(model), batches, inplace=inplace)
    assert relative_error(result(x), expected(x)) < 1e-12
    if wrap in (hook_every_module, bind_a_method):
        assert_same_bits(result(x), expected(x))


@pytest.mark.parametrize("wrap", [compile_forward, hook_every_module, bind_a_method])
def test_a_wrapped_forward_in_qat_and_block_floating_point(wrap):
    model, x = mlp(), torch.randn(8, 16)
    for change in (
        lambda m: nuq.prepare_qat(m, QCONFIG),
        lambda m: bfp.apply(m, 3),
    ):
        expected = change(copy.deepcopy(model))(x)
        assert relative_error(expected, model(x)) > 1e-4
        assert_same_bits(change(wrap(copy.deepcopy(model)))(x), expected)


def test_a_compiled_layer_in_qat_and_block_floating_point():
    model, x = mlp(), torch.randn(8, 16)
    expected = bfp.apply(model, 3)(x)
    assert_same_bits(bfp.apply(compile_layer(model), 3)(x), expected)
    with pytest.raises(ValueError, match="layer '0' has a forward set on the instance"):
        nuq.prepare_qat(model, QCONFIG)


def test_a_closure_over_the_float_model_is_refused_by_name():
    model = nn.Sequential(mlp())
    original = model[0].forward
    model[0].forward = lambda x: original(x)
    with pytest.raises(ValueError, match="module '0' has a forward set on the instance"):
        quantized(model)


# Casts


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(16, 8), (2, 16)),
        (lambda: nn.Linear(512, 256, bias=False), (2, 512)),
        (lambda: nn.Conv2d(4, 8, 2), (1, 4, 3, 3)),
        (lambda: nn.GRUCell(16, 16), (2, 16)),
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0), (3, 2, 16)),
    ],
)
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_a_cast_through_data(build, shape, dtypes):
    model, x = quantized(build().to(dtypes[0])), torch.randn(shape).to(dtypes[1])
    expected = nuq.dequantize(model).to(dtypes[1])(x)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtypes[1])
    assert model(x).dtype is dtypes[1] and relative_error(model(x), expected) < 2e-4


def test_with_several_ranks():
    assert torchrun(Path(__file__).with_name("packed_job.py")).count("passed") == 2


# transformers


def test_blocks_quantized_one_by_one_reload_exactly(tmp_path):
    model = tiny.model()
    for block in model.model.layers:
        quantized(block, inplace=True)
    model.save_pretrained(tmp_path)
    assert_same_bits(tiny.logits(tiny.Auto.from_pretrained(tmp_path)), tiny.logits(model))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_another_head(architecture, tmp_path):
    model = quantized(tiny.model(architecture, tie_word_embeddings=True), skip="lm_head")
    model.save_pretrained(tmp_path / "causal")
    expected = model.base_model(tiny.tokens()).last_hidden_state
    for cls in (transformers.AutoModelForSequenceClassification, transformers.AutoModel):
        other = cls.from_pretrained(tmp_path / "causal")
        assert_same_bits(other.base_model(tiny.tokens()).last_hidden_state, expected)
    other.save_pretrained(tmp_path / "bare")
    assert_same_bits(tiny.logits(tiny.Auto.from_pretrained(tmp_path / "bare")), tiny.logits(model))


def test_sizes_count_the_codes(tmp_path):
    model = quantized(plain := tiny.model(), skip="lm_head")
    assert model.num_parameters() == plain.num_parameters()
    assert model.num_parameters(only_trainable=True) == sum(p.numel() for p in model.parameters())
    model.save_pretrained(tmp_path)
    size = model.get_memory_footprint()
    assert size == nuq.report(plain, model).nbytes < plain.get_memory_footprint() / 3
    fitting = tiny.Auto.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": 2 * size})
    assert_same_bits(tiny.logits(fitting), tiny.logits(model))
    with pytest.raises(ValueError, match="offload"):  # The float parameters alone would fit.
        limit = size - sum(buffer.nbytes for buffer in model.buffers()) // 2
        tiny.Auto.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": limit})


def test_a_context_variable_is_seen_in_calibration():
    gain = contextvars.ContextVar("gain")

    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * gain.get()

    gain.set(2.0)
    model = nn.Sequential(Scaled(16, 16), nn.Linear(16, 4))
    rows = nuq.report(model, quantized(model, [torch.randn(64, 16)]))
    assert all("GPTQ" in row["method"] for row in rows)


# Dequantizing


def test_dequantize_gives_plain_layers_with_their_ties():
    both = nuq.qconfig(optimal(), optimal(bits=8))
    mapping = QConfigMapping().set_global(both).set_object_type(nn.Embedding, both)
    tokens = torch.arange(20)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = quantized(plain := Tied(), [tokens], mapping)
    before, result = snapshot(model), nuq.dequantize(model)
    assert snapshot(model) == before and repr(result) == repr(plain)
    assert result.state_dict().keys() == plain.state_dict().keys()
    assert result.head.weight is result.embed.weight and result.head.weight.requires_grad
    assert_same_bits(result.first.weight.detach(), model.first.packed().dequantize())
    plain.load_state_dict(result.state_dict())
    assert_same_bits(result(tokens), plain(tokens))
    assert nuq.dequantize(model, inplace=True) is model and repr(model) == repr(plain)
    with pytest.raises(ValueError, match="nothing to dequantize"):
        nuq.dequantize(plain)


@pytest.mark.parametrize("build", [nn.LSTM, nn.GRU, nn.RNNCell])
def test_dequantize_recurrent_layers(build):
    model, x = quantized(build(16, 16)), torch.randn(3, 16)
    result = nuq.dequantize(model)
    assert type(result) is build
    assert_same_bits(result(x)[0], model(x)[0])
    result(x)[0].sum().backward()
    assert all(p.grad is not None for p in result.parameters())
