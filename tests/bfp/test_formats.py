import math
import pickle
from fractions import Fraction

import gfloat
import gfloat.formats
import numpy as np
import pytest
import torch
from helpers import DTYPES, assert_same_bits, mlp, relative_error, seeded, train

import nuq_observers as nuq
from nuq_observers import bfp

E8M0, E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn
GFLOAT = {
    "mxfp4": gfloat.formats.format_info_mxfp4_e2m1,
    "mxfp6": gfloat.formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": gfloat.formats.format_info_mxfp6_e3m2,
    "mxfp8": gfloat.formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_mxfp8_e5m2,
}


def by_definition(block, bits):
    values = block.flatten().tolist()
    step = Fraction(2) ** (math.frexp(max(map(abs, values)))[1] - bits)
    top = 2**bits - 1
    rounded = [float(max(-top, min(top, round(Fraction(v) / step))) * step) for v in values]
    return torch.tensor(rounded, dtype=block.dtype).view(block.shape)


def test_the_worked_examples(backend):
    x = torch.tensor([[0.1, 0.2, 3], [0.3, -0.4, 5], [10, 0.7, 0.01]])
    expected = [[0.125, 0.1875, 3], [0.3125, -0.375, 5], [10, 0, 0.009765625]]
    assert bfp.quantize(x, 3, tile=2).tolist() == expected
    assert bfp.quantize(torch.tensor([0.3, -0.7, 0.05, 1.5]), 3).tolist() == [0.25, -0.75, 0, 1.5]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [1, 3, 7, 15, 23])
def test_against_exact_fractions(dtype, bits):
    limits = torch.finfo(dtype)
    for size in (1, limits.tiny / 64, limits.max / 8):
        x = (torch.randn(7, 3, 4, dtype=torch.float64) * size).to(dtype)
        assert bfp.quantize(x, bits).equal(by_definition(x, bits))
        bands = [band.split(5, 1) for band in x.flatten(1).split(5)]
        squares = torch.cat([torch.cat([by_definition(s, bits) for s in b], 1) for b in bands])
        assert bfp.quantize(x, bits, tile=5).equal(squares.view(x.shape))
        runs = torch.cat([by_definition(run, bits) for run in x.flatten().split(5)])
        assert bfp.quantize(x.flatten(), bits, tile=5).equal(runs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_rounding_again_changes_nothing(dtype, rounding):
    x = torch.randn(50, 70).to(dtype).index_fill(1, torch.tensor([3]), 4.0)
    for bits, tile in ((1, 0), (3, 8), (7, 24), (12, 1)):
        once = bfp.quantize(x, bits, tile=tile, rounding=rounding)
        assert_same_bits(bfp.quantize(once, bits, tile=tile, rounding=rounding), once)


def test_stochastic_rounding_is_unbiased_below_the_top_step():
    x = torch.tensor([0.95, 0.3, -0.01, -0.7]).repeat(50_000, 1)
    result = bfp.quantize(x, 3, rounding="stochastic", generator=seeded())
    assert result.mean(0).tolist() == pytest.approx([0.875, 0.3, -0.01, -0.7], abs=1.2e-3)
    assert result.equal(bfp.quantize(x, 3, rounding="stochastic", generator=seeded()))


def test_values_that_are_not_finite_stay_and_spoil_nothing(backend):
    specials = [math.nan, math.inf, -math.inf, torch.finfo().min]
    x = torch.tensor([0.3, -0.7, *specials])
    assert_same_bits(bfp.quantize(x, 3), torch.tensor([0.25, -0.75, *specials]))


def test_any_shape_and_layout():
    for shape in ((), (0,), (3, 0), (1, 1, 1)):
        assert bfp.quantize(torch.zeros(shape), 3, tile=2).equal(torch.zeros(shape))
    x = torch.randn(6, 5, 4, 3)
    for view in (x.mT, x[::2], x[:1].expand(6, 5, 4, 3), x.to(memory_format=torch.channels_last)):
        result = bfp.quantize(view, 4, tile=4)
        assert result.equal(bfp.quantize(view.contiguous(), 4, tile=4))
        assert result.stride() == torch.empty_like(view).stride()


def test_the_operators():
    x = torch.randn(4, 9, requires_grad=True)
    for op in (torch.ops.nuq.block_float, torch.ops.nuq.block_float_gradient):
        torch.library.opcheck(op, (x, 3, 2, torch.tensor(1)))
    assert torch.autograd.grad(bfp.quantize(x, 2), x, x)[0].equal(x)


@pytest.mark.parametrize(
    "options", [{"mant_bits": 0}, {"mant_bits": 24}, {"tile": -1}, {"rounding": "stoch"}], ids=str
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        bfp.quantize(torch.ones(3), **{"mant_bits": 3} | options)


def spread_out(rows=12):
    """bfloat16 values make ties common."""
    x = torch.randn(rows, 64) * torch.logspace(-4, 4, rows)[:, None]
    return torch.cat([x, x.bfloat16().float(), torch.zeros(1, 64)])


def as_weight_and_activation(name, x):
    layer = torch.nn.Linear(*x.shape[::-1], bias=False)
    layer.weight.data = x
    yield nuq.quantize_model(layer, nuq.qconfig(bfp.preset(name)), progress=False).weight
    yield nuq.FakeQuantize(bfp.preset(name))(x)


@pytest.mark.parametrize("name", GFLOAT)
def test_microscaling_equals_gfloat(name):
    x = spread_out()
    blocks = x.double().view(-1, 32).numpy()
    expected = [gfloat.quantize_block(GFLOAT[name], b, gfloat.compute_scale_amax) for b in blocks]
    for result in as_weight_and_activation(name, x):
        np.testing.assert_array_equal(result.view(-1, 32), np.stack(expected))


@pytest.mark.parametrize(
    ("name", "element"),
    [
        *[("mxfp4", torch.float4_e2m1fn_x2), ("mxfp6_e2m3", "fp6_e2m3")],
        *[("mxfp6_e3m2", "fp6_e3m2"), ("mxfp8_e4m3", E4M3), ("mxfp8_e5m2", torch.float8_e5m2)],
    ],
)
def test_microscaling_equals_torchao(name, element):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    expected = MXTensor.to_mx(x := spread_out(200), element, 32).dequantize(torch.float32)
    assert all(result.equal(expected) for result in as_weight_and_activation(name, x))


@pytest.mark.parametrize("seed", range(8))
def test_nvfp4_equals_torchao(seed):
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    x = torch.randn(40, 64, generator=seeded(seed)) * torch.logspace(-6, 1, 40)[:, None]
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    expected = theirs.dequantize(torch.float32)
    assert all(result.equal(expected) for result in as_weight_and_activation("nvfp4", x))


@pytest.mark.parametrize("scale_dtype", [E8M0, E4M3], ids=str)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scales_of_eight_bits_are_stored_exactly(scale_dtype, rounding, dtype):
    levels = nuq.levels.minifloat("e2m1")
    options = {"group_size": 16, "scale_dtype": scale_dtype, "rounding": rounding}
    for seed in range(20):
        x = (torch.randn(5, 40) * torch.randn(5, 1).exp()).to(dtype)
        packed = nuq.quantize(x, levels, **options, generator=seeded(seed))
        for scale in (None, packed.scale):
            rounded = nuq.fake_quantize(x, levels, scale, **options, generator=seeded(seed))
            assert_same_bits(packed.dequantize(), rounded)
        assert packed.nbytes == 100 + 15 + 60 + (scale_dtype is E4M3) * max(dtype.itemsize, 4)
        if rounding == "stochastic":
            assert (6 * packed.scale.repeat_interleave(16, 1)[:, :40] >= x.abs()).all()


def test_a_power_of_two_has_no_sign():
    with pytest.raises(ValueError, match="no sign"):
        nuq.fake_quantize(torch.ones(3), [0, 1], -2.0, scale_dtype=E8M0)


@pytest.mark.parametrize("scale_dtype", [E8M0, E4M3], ids=str)
@pytest.mark.parametrize("granularity", [{}, {"axis": 0}, {"group_size": 8}], ids=str)
def test_fitted_levels_take_them_too(scale_dtype, granularity):
    model, x = mlp(), torch.randn(256, 16)
    qconfig = nuq.qconfig(nuq.OptimalObserver.with_args(scale_dtype=scale_dtype, **granularity))
    for data in (None, [x]):
        quantized = nuq.quantize_model(model, qconfig, data, progress=False)
        assert relative_error(quantized(x), model(x)) < 0.05
    trained = train(nuq.prepare_qat(model, qconfig), x.split(64)).eval()
    assert nuq.convert(trained)(x).equal(trained(x))


@pytest.mark.parametrize(
    ("name", "bits"), [("mxfp4", 4.25), ("mxfp6", 6.25), ("mxfp8", 8.25), ("nvfp4", 4.5)]
)
def test_presets_train_convert_and_reload_at_their_true_size(name, bits, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(512, 256)), torch.randn(64, 512)
    qconfig = nuq.qconfig(bfp.preset(name), bfp.preset(name))
    trained = train(nuq.prepare_qat(model, qconfig), x.split(16)).eval()
    assert nuq.convert(trained)[0].weight.equal(trained[0].weight_fake_quant(trained[0].weight))
    for quantized in (
        nuq.convert(trained),
        nuq.quantize_model(model, qconfig, [x], progress=False),
    ):
        nuq.save(quantized, path := tmp_path / "model")
        restored = pickle.loads(pickle.dumps(nuq.load(model, path)))
        assert restored(x).equal(quantized(x)) and restored(x[:1]).equal(quantized(x[:1]))
        assert 0 < path.stat().st_size - 512 * 256 * bits / 8 < 4500
        assert 0 < restored[0].packed().nbytes - 512 * 256 * bits / 8 <= 1024
    assert relative_error(restored(x), model(x)) < 0.05
