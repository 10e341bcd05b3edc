"""Scales, minima and codes, solved together."""

import pytest
import torch
from helpers import Experts, assert_same_bits, relative_error
from torch import nn

import nuq_observers as nuq
from nuq_observers.fit import feedback, joint
from nuq_observers.formats import FORMATS

NAMES = [name for name, format in FORMATS.items() if not format.is_native]


def problem(columns=512):
    x = torch.randn(2048, 64) @ torch.randn(64, columns) / 8 + torch.randn(2048, columns) / 2
    return torch.randn(32, columns) / 20, x


def solved(name, weight, x):
    format, hessian = FORMATS[name], feedback.Hessian((x.T @ x)[None], None, len(x))
    return joint.Solver(hessian, 0, format, format.codebook.table()).round(weight)


def quantized(layer, name, x, **options):
    qconfig = nuq.qconfig(nuq.FixedLevelsObserver.with_args(levels=name, **options))
    return nuq.quantize_model(nn.Sequential(layer), qconfig, [x], progress=False)[0]


@pytest.mark.parametrize("name", NAMES)
def test_it_beats_gptq_onto_scales_that_were_set_before(name):
    (weight, x), layer = problem(), nn.Linear(512, 32, bias=False)
    layer.weight.data = weight
    ours, plain = (quantized(layer, name, x[256:], clip=clip) for clip in (None, "max"))
    x = x[:256]
    assert relative_error(ours(x), layer(x)) < 0.9 * relative_error(plain(x), layer(x))


@pytest.mark.parametrize("name", NAMES)
def test_what_it_chooses_can_be_stored_exactly_at_any_size(name):
    (weight, x), format = problem(256), FORMATS[name]
    weight *= torch.logspace(-8, 7, 32)[:, None]
    weight[0], weight[20], weight[21], weight[22, 16:] = 0, weight[20].abs(), -weight[21].abs(), 0
    rounded = solved(name, weight, x)
    assert_same_bits(format.scales.round(rounded.scale).abs(), rounded.scale.abs())
    assert (format.minima or format.scales).round(rounded.minimum).equal(rounded.minimum)
    values = rounded.values(format.codebook.table(), format.granularity.group_size)
    assert values.isfinite().all() and not values[0].any()
    assert relative_error(values[12:24], weight[12:24]) < 0.5


def test_rows_go_in_parts_and_the_last_group_may_be_short(monkeypatch):
    weight, x = problem(72)
    whole = solved("q5_1", weight, x)
    monkeypatch.setattr(joint, "_ROWS", 12)
    assert whole.codes.eq(solved("q5_1", weight, x).codes).float().mean() > 0.99
    assert relative_error(whole.values(torch.arange(32.0), 32), weight) < 0.01


def test_pruned_zeros_stay_where_there_is_a_level_for_them():
    (weight, x), layer = problem(256), nn.Linear(256, 32, bias=False)
    layer.weight.data = weight * (is_kept := torch.rand_like(weight) < 0.5)
    assert not (packed := quantized(layer, "q6_k", x)).weight[~is_kept].any()
    assert relative_error(packed(x), layer(x)) < 1e-3
    with pytest.raises(ValueError, match="pruned"):
        quantized(layer, "q4_k", x)


def test_each_expert_and_each_group_of_a_convolution_has_its_own_inputs():
    rows = torch.rand(1000, 4).repeat(1, 64) * 3.8 + torch.rand(1000, 256) / 8
    pixels = torch.randn(512, 8) @ torch.randn(8, 512) + torch.randn(512, 512) / 4
    for layer, x in ((Experts(256, 256), rows), (nn.Conv1d(512, 8, 1, groups=2), pixels.T[None])):
        ours, blind = (quantized(layer, "q2_k", own) for own in (x, torch.rand_like(x) * 4))
        assert relative_error(ours(x), layer(x)) < 0.2 * relative_error(blind(x), layer(x))
