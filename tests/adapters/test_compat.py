import copy

import pytest
import torch
import torch.ao.quantization as ao
from helpers import assert_same_bits, mlp, relative_error, train

import nuq_observers as nuq
from nuq_observers import compat


def parameters(b=4, k=2, signed=False):
    observer = compat.APoTObserver(b=b, k=k)
    observer.min_val, observer.max_val = torch.tensor(0.0), torch.tensor(1.0)
    return observer.calculate_qparams(signed)


def test_pytorchs_example():
    x = torch.tensor([0, 0.0215, 0.1692, 0.385, 1, 0.0391])
    original, quantized = x.clone(), compat.quantize_APoT(x, *parameters())
    assert (
        quantized.int_repr().tolist() == [0, 3, 8, 13, 5, 12]
        and quantized.data.dtype is torch.int32
    )
    torch.testing.assert_close(
        compat.dequantize_APoT(quantized), torch.tensor([0, 1, 8, 18, 48, 2]) / 48
    )
    assert_same_bits(compat.quant_dequant_APoT(x, *parameters()), compat.dequantize_APoT(quantized))
    assert torch.equal(x, original)


@pytest.mark.parametrize(
    ("b", "k", "signed"), [(4, 2, False), (4, 2, True), (2, 1, True), (12, 4, False)]
)
def test_against_a_search_of_every_level(b, k, signed):
    alpha, _, levels, indices = parameters(b, k, signed)
    wide = levels.double()
    x = torch.cat([torch.randn(200), (wide[1:] + wide[:-1])[:300] / 2, torch.tensor([2.0, -2])])
    first_nearest = (x[:, None] - wide).abs().argmin(1)
    assert torch.equal(compat.float_to_apot(x, levels, indices, alpha), indices[first_nearest])
    assert compat.float_to_apot(2.0, levels, indices, alpha) == indices[-1]
    assert compat.apot_to_float(int(indices[3]), levels, indices) == levels[3]
    assert compat.quant_dequant_util(float(x[0]), levels, indices) == levels[first_nearest[0]]


def test_bad_values_and_codes():
    _, _, levels, indices = parameters()
    with pytest.raises(ValueError, match="NaN"):
        compat.quantize_APoT(torch.tensor([torch.nan]), *parameters())
    with pytest.raises(ValueError, match="16 is not one of the codes"):
        compat.apot_to_float(16, levels, indices)


def test_the_gradient_passes_within_alpha():
    x = torch.tensor([-1.5, -1, 0.3, 1, 2], requires_grad=True)
    compat.fake_quantize_function.apply(x, *parameters()).sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(("b", "k"), [(4, 2), (12, 4)])
def test_fake_quantize(b, k):
    module, x = compat.APoTFakeQuantize(b=b, k=k), torch.rand(100)
    assert_same_bits(
        module(x), compat.quant_dequant_APoT(x, *module.calculate_qparams(signed=False))
    )
    assert module.alpha == x.max()
    signed = torch.randn(1000)
    out = module(signed)
    assert (
        out.dtype is torch.float32
        and relative_error(out, signed) < 0.03
        and len(out.unique()) <= 2**b
    )

    module.disable_observer()
    (resumed := compat.APoTFakeQuantize(b=b, k=k)).load_state_dict(module.state_dict())
    assert_same_bits(resumed(signed * 2), module(signed * 2))
    (early := compat.APoTFakeQuantize(b=b, k=k)).disable_observer()
    with pytest.raises(RuntimeError, match="no data"):
        early(x)


def test_linear_multiplies_by_values():
    weight, x = torch.randn(6, 9), torch.randint(5, (3, 9))
    rounded = nuq.fake_quantize(weight, nuq.levels.apot(8))
    torch.testing.assert_close(compat.LinearAPoT(weight, 8, 2)(x), x.float() @ rounded.T)


@pytest.mark.parametrize("kind", ["apot", "apot_weight"])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_ready_qconfigs_train_and_convert(kind, bits):
    model, x = mlp(), torch.randn(8, 16)
    model.qconfig = getattr(compat, f"{kind}_qconfig_{bits}bit")
    prepared = train(ao.prepare_qat(model), [x] * 3).eval().apply(ao.disable_observer)
    converted = nuq.convert(copy.deepcopy(prepared))
    assert converted[0].packed().bits == bits
    torch.testing.assert_close(converted(x), prepared(x))
    with pytest.raises(RuntimeError, match="nuq.convert"):
        ao.convert(prepared)


def test_the_uniform_qconfig_is_torchs_own():
    weight = compat.uniform_qconfig_4bit.weight()
    assert type(weight) is ao.FakeQuantize and len(weight(torch.randn(999)).unique()) <= 16


def test_the_quantizer_tells_its_alpha():
    observer = compat.APoTObserver(4, 2)
    observer(torch.tensor([-2.5, 1.0]))
    assert compat.APoTQuantizer(*observer.calculate_qparams(False)).q_apot_alpha() == 2.5
