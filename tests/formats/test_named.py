"""Every row of the table of named formats, from a tensor to a trained and saved model."""

import copy
import json
import pickle

import gfloat
import gfloat.formats
import ggml
import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.ao.quantization as ao
from helpers import DTYPES, Experts, assert_same_bits, relative_error, train
from torch import nn

import nuq_observers as nuq
from nuq_observers.formats import FORMATS

each_format = pytest.mark.parametrize("name", FORMATS)
NOT_NATIVE = [name for name, format in FORMATS.items() if not format.is_native]
MICROSCALING = {"mxfp4": "mxfp4_e2m1", "mxfp6": "mxfp6_e2m3", "mxfp8": "mxfp8_e4m3"}


def weights(rows=24):
    return torch.randn(rows, 512) * torch.logspace(-3, 1, rows)[:, None]


def qconfig(name, **options):
    return nuq.qconfig(nuq.FixedLevelsObserver.with_args(levels=name, **options))


def outside(name, x, packed):
    """Another library's values, and its bits per weight."""
    if name in ggml.TYPES and name not in MICROSCALING:
        count, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]]
        return ggml.decoded(name, packed), 8 * size / count
    if name.startswith("mx"):
        info = getattr(gfloat.formats, f"format_info_{MICROSCALING.get(name, name)}")
        rule = gfloat.compute_scale_amax
        blocks = [gfloat.quantize_block(info, b, rule) for b in x.double().view(-1, 32).numpy()]
        return torch.tensor(np.stack(blocks)).float().view_as(x), 8 * info.block_size_bytes / 32
    if name == "nvfp4":
        from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

        theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
        size = theirs.qdata.nbytes + theirs.scale.nbytes
        return theirs.dequantize(torch.float32), 8 * size / x.numel()
    from bitsandbytes import functional

    codes, state = functional.quantize_4bit(x, blocksize=64, quant_type=name)
    size = codes.nbytes + state.absmax.nbytes
    return functional.dequantize_4bit(codes, state), 8 * size / x.numel()


@each_format
def test_round_trip_size_and_another_library(name, backend):
    packed = nuq.quantize(x := weights(8), name)
    assert_same_bits(packed.dequantize(), nuq.fake_quantize(x, name))
    values, bits = outside(name, x, packed)
    assert packed.dequantize().equal(values)
    once = packed.levels.nbytes + 4 * (packed.tensor_scale is not None)
    assert 8 * (packed.nbytes - once) / x.numel() == FORMATS[name].bits_per_weight == bits
    assert relative_error(values, x) < 4 / 4 ** min(packed.bits, 5)


@pytest.mark.parametrize("name", NOT_NATIVE)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_of_any_size_are_packed_as_they_were_rounded(name, dtype):
    sizes = torch.cat([torch.zeros(1), torch.logspace(-9, 3.5, 39)])[:, None]
    x = torch.randn(40, 256) * sizes
    for values in (x, x.abs() + sizes, -x.abs(), x.where(torch.rand_like(x) < 0.01, 0)):
        values = values.to(dtype).requires_grad_()
        rounded = nuq.fake_quantize(values, name)
        packed = pickle.loads(pickle.dumps(nuq.quantize(values, name)))
        assert_same_bits(packed.dequantize(), rounded.detach())
        assert rounded.isfinite().all() and not rounded[0].any()
        assert torch.autograd.grad(rounded.sum(), values)[0].eq(1).all()


@pytest.mark.parametrize("name", ["q6_k", "iq4_xs"])
def test_a_subnormal_factor_does_not_clip_the_largest_scales(name):
    x, sizes = torch.randn(8, 256), torch.logspace(-4.5, -3, 16)
    errors = [relative_error(nuq.fake_quantize(x * size, name), x * size) for size in sizes]
    assert max(errors) < 1.5 * relative_error(nuq.fake_quantize(x, name), x)


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "q4_k", "q6_k"])
@pytest.mark.parametrize("least", [0, -1])
def test_rounding_integer_scales_again_changes_nothing(name, least):
    rule, sizes = FORMATS[name].scales, torch.logspace(-9, 8, 50_000)[:, None]
    rounded = rule.round(torch.empty(len(sizes), rule.span).uniform_(least, 1) * sizes)
    assert_same_bits(rule.round(rounded), rounded)


@pytest.mark.parametrize("name", ["q4_k", "q5_1"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_attention_mask_counts_in_no_scale_or_minimum(name, dtype):
    x, is_masked = weights().to(dtype), torch.arange(512) % 7 == 0
    masked, missing = (
        nuq.fake_quantize(x.masked_fill(is_masked, value), name)[:, ~is_masked]
        for value in (torch.finfo(dtype).min, torch.nan)
    )
    assert_same_bits(masked, missing)


def test_minima_serve_values_that_are_far_from_zero():
    x = weights() + weights().abs().amax(1, keepdim=True) * -4
    errors = [relative_error(nuq.fake_quantize(x, name), x) for name in ("q5_1", "q5_0")]
    assert errors[0] < errors[1] / 10


@each_format
def test_a_model_is_trained_calibrated_and_stored(name, tmp_path):
    model, batches = nn.Sequential(nn.Linear(256, 264)), list(torch.randn(5, 64, 256).cumsum(2))
    trained = train(nuq.prepare_qat(model, qconfig(name)), batches, 1e-3).eval()
    converted, x = nuq.convert(trained), batches[0][:2]
    assert_same_bits(converted[0].weight, trained[0].weight_fake_quant(trained[0].weight).detach())
    plain, gptq = (
        nuq.quantize_model(model, qconfig(name), own, progress=False) for own in (None, batches)
    )
    errors = [relative_error(each(batches[0]), model(batches[0])) for each in (gptq, plain)]
    assert errors[0] < errors[1] / 2
    for each in (converted, plain, gptq):
        nuq.save(each, tmp_path / "model")
        for twin in (nuq.load(model, tmp_path / "model"), pickle.loads(pickle.dumps(each))):
            assert_same_bits(twin(x), each(x))
            assert FORMATS[name].holds((packed := twin[0].packed()).format, packed.levels)
        torch.testing.assert_close(
            each(x), nn.functional.linear(x, each[0].weight, each[0].bias), atol=1e-4, rtol=1e-4
        )
        assert name not in ggml.TYPES or ggml.decoded(name, packed).equal(each[0].weight)


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "q5_1"])
def test_the_other_flows_take_minima_and_integer_scales(name):
    model, batches = nn.Sequential(nn.Linear(256, 8)), list(torch.randn(8, 64, 256).cumsum(2) / 16)
    x, options = batches[0], {"progress": False}
    best = nuq.quantize_model(model, qconfig(name), batches, recipe="best", **options)
    tuned = nuq.distill(
        nuq.quantize_model(model, qconfig(name), **options), model, batches, **options
    )
    assert ggml.decoded(name, tuned[0].packed()).equal(tuned[0].weight)
    assert max(relative_error(each(x), model(x)) for each in (best, tuned)) < 0.01
    assert_same_bits(torch.export.export(best, (x,)).module()(x), best(x))

    trained = train(nuq.prepare_qat(model, qconfig(name)), batches[:3])
    compiled = torch.compile(copy.deepcopy(trained), fullgraph=True, backend="aot_eager")
    resumed = nuq.prepare_qat(model, qconfig(name))
    resumed.load_state_dict(trained.state_dict())
    first, *others = (train(each, batches[3:]).eval() for each in (trained, compiled, resumed))
    assert all(other(x).equal(first(x)) for other in others)
    frozen = train(first.apply(ao.disable_observer).train(), batches).eval()
    assert_same_bits(nuq.convert(frozen)(x), frozen(x))

    mapping = ao.QConfigMapping().set_module_name("", qconfig(name))
    table = nuq.quantize_model(nn.Embedding(9, 256), mapping, **options)
    assert_same_bits(table(tokens := torch.tensor([[7, 0], [3, 7]])), table.weight[tokens])
    x = torch.rand(2000, 256) * 4
    packed = nuq.quantize_model(experts := Experts(256, 256), qconfig(name), [x], **options)
    assert relative_error(packed(x), nuq.dequantize(packed)(x)) < 1e-10
    assert relative_error(packed(x), experts(x)) < 0.01


def test_what_such_a_format_cannot_do_is_refused():
    x, layer, observer = (
        weights(),
        nn.Linear(256, 4),
        nuq.FixedLevelsObserver.with_args(levels="q4_k"),
    )
    start = nuq.quantize_model(layer, qconfig("q4_k"), progress=False)
    for message, call in {
        "name must be one of 'nf4'": lambda: nuq.quantize(x, "q4_z"),
        "sets axis, group_size": lambda: nuq.quantize(x, "nf4", group_size=8),
        "multiple of 256 .*the tensor": lambda: nuq.fake_quantize(x[:, :96], "q6_k"),
        "multiple of 256 .*layer '0'": lambda: nuq.prepare(
            nn.Sequential(nn.Linear(96, 4)), qconfig("q4_k")
        ),
        "a given scale": lambda: nuq.fake_quantize(x, "q5_1", 1.0),
        "non-finite values: x": lambda: nuq.quantize(x / 0, "q4_k"),
        "group_size=64": lambda: observer(group_size=64),
        "rounding='stochastic'": lambda: observer(rounding="stochastic"),
        "take activations": lambda: nuq.qconfig(None, observer),
        "activations": lambda: observer()(x),
        "learn_scale": lambda: nuq.FakeQuantize(observer, learn_scale=True),
        "has minima": lambda: nuq.prepare_qat(layer, qconfig("q4_k"), start=start),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    ("message", "damage"),
    [
        ("lacks .*super_minimum", lambda entry, parts: parts.pop("super_minimum")),
        ("super_scale must have", lambda e, parts: parts.update(super_scale=torch.ones(4, 1))),
        ("minimum must have", lambda e, parts: parts.update(minimum=parts["minimum"][:3])),
        ("non-finite", lambda entry, parts: parts["super_minimum"].fill_(torch.inf)),
        ("whole bytes", lambda entry, parts: entry["scales"].update(span=3)),
        ("one span", lambda entry, parts: entry["minima"].update(span=4)),
        ("need groups", lambda entry, parts: entry.update(group_size=None)),
    ],
)
def test_damaged_scales_and_minima_are_refused(message, damage, tmp_path):
    model, path = nn.Linear(256, 4, bias=False), tmp_path / "model"
    nuq.save(nuq.quantize_model(model, qconfig("q4_k"), progress=False), path)
    with safetensors.safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["nuq_observers"])
    parts = {k.partition(".")[2]: t for k, t in safetensors.torch.load(path.read_bytes()).items()}
    damage(manifest["layers"][""]["weights"]["weight"], parts)
    tensors = {f"weight_packed.{key}": part for key, part in parts.items()}
    path.write_bytes(safetensors.torch.save(tensors, {"nuq_observers": json.dumps(manifest)}))
    with pytest.raises(ValueError, match=message):
        nuq.load(model, path)
