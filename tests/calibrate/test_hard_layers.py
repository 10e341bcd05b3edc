"""Weights and calibration data on which the plain algorithms go wrong."""

import pytest
import torch
from helpers import optimal, relative_error
from torch import nn

import nuq_observers as nuq
from nuq_observers.fit import feedback

GROUPS = optimal(bits=4, group_size=64)


def quantized(layer, weight=GROUPS, batches=None, **options):
    return nuq.quantize_model(layer, nuq.qconfig(weight), batches, progress=False, **options)


def normal_layer(columns=128, rows=32):
    layer = nn.Linear(columns, rows, bias=False)
    nn.init.normal_(layer.weight)
    return layer


@pytest.mark.parametrize("options", [{"rotate": True}, {"recipe": "best"}])
@pytest.mark.parametrize(("alike", "noise"), [(2, 1e-2), (8, 1e-3), (64, 0)])
def test_rotation_on_narrow_data_is_about_as_good_as_none(options, alike, noise):
    layer, later = normal_layer(), torch.randn(512, 128)
    seen = torch.randn(4096, 128 // alike).repeat_interleave(alike, 1)
    seen += noise * torch.randn(4096, 128)
    plain, rotated = (quantized(layer, GROUPS, [seen], **own)(later) for own in ({}, options))
    assert relative_error(rotated, layer(later)) < 1.2 * relative_error(plain, layer(later))


def test_huge_constant_inputs_under_rotation():
    layer, x = normal_layer(130), torch.randn(4096, 130) / 10
    x[:, :3] = 1e4
    assert relative_error(quantized(layer, GROUPS, [x], rotate=True)(x), layer(x)) < 0.05


def test_a_hessian_that_will_not_factor_is_damped_more():
    good, bad = torch.eye(3), torch.tensor([[1.0, 1.1, 0], [1.1, 1, 0], [0, 0, 2]])
    hessian = feedback.Hessian(torch.stack([good, bad]), None, 1000)
    product = hessian.factor @ hessian.factor.mT
    torch.testing.assert_close(product, hessian.matrix)
    torch.testing.assert_close(product[0], good, atol=0.03, rtol=0)
    torch.testing.assert_close(hessian.restore(product)[1, [1, 2, 0]], hessian.in_given_order[1])
    torch.testing.assert_close(product[1], bad[[2, 0, 1]][:, [2, 0, 1]], atol=0.3, rtol=0)
    with pytest.raises(ValueError, match="not finite"):
        feedback.Hessian(bad[None] * torch.nan, None, 1000).residual_importance()
