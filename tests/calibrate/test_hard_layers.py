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
@pytest.mark.parametrize(("alike", "noise"), [(2, 1e-2), (8, 1e-3), (128, 1e-3)])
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


class Sink(nn.Module):
    """Like a language model, it has one direction that only a window's first token takes."""

    def __init__(self, size):
        super().__init__()
        self.layer = normal_layer(256)
        self.register_buffer("table", torch.randn(4096, 256))
        self.register_buffer("first", size * torch.randn(256) * (torch.arange(256) % 4 == 0))

    def forward(self, ids):
        x = self.table[ids.long()]
        x[:, 0] = self.first + x[:, 0] / 100
        return self.layer(x)


@pytest.mark.parametrize("options", [{}, {"rotate": True, "column_scales": True}], ids=len)
@pytest.mark.parametrize("size", [2, 30])
def test_the_first_token_of_text_comes_out_right_at_little_cost_to_the_others(size, options):
    model, (seen, later) = Sink(size), torch.randint(4096, (2, 32, 256))
    # As floats, the same batches are not taken for text.
    text, other = (quantized(model, GROUPS, [x], **options)(later) for x in (seen, seen.float()))
    exact = model(later)
    assert relative_error(text[:, 0], exact[:, 0]) < 0.5 * relative_error(other[:, 0], exact[:, 0])
    assert relative_error(text[:, 1:], exact[:, 1:]) < 1.1 * relative_error(
        other[:, 1:], exact[:, 1:]
    )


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


def pruned(layer):
    layer.weight.data[torch.rand_like(layer.weight) < 0.3] = 0
    return layer


WITHOUT_ZERO = [
    nuq.FixedLevelsObserver.with_args(levels=[-1, -0.3, 0.3, 1]),
    nuq.gguf.preset("iq4_nl"),
    nuq.FixedLevelsObserver.with_args(levels="q5_1"),
]
WAYS = [None, {"error_feedback": False}, {}, {"column_scales": True}, {"recipe": "best"}]


def in_way(layer, weight, way, sizes=1.0):
    batches = None if way is None else [torch.randn(256, 128) * sizes]
    return quantized(layer, weight, batches, **way or {})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("weight", WITHOUT_ZERO)
def test_a_format_that_would_lose_pruned_zeros_is_refused(weight, way):
    with pytest.raises(ValueError, match=r"pruned.*such as OptimalObserver, NF4 or GGUF's q4_0"):
        in_way(pruned(normal_layer()), weight, way)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "weight",
    [
        GROUPS,
        optimal(bits=2),
        optimal(bits=3, axis=0, per_channel_levels=True),
        optimal(bits=4, axis=0, level_bits=8),
        nuq.QuantileObserver.with_args(bits=3),
        nuq.FixedLevelsObserver.with_args(levels=nuq.levels.nf4(), group_size=64),
        nuq.gguf.preset("q4_0"),
    ],
)
def test_pruned_zeros_stay_even_where_their_inputs_hardly_count(weight, way):
    layer, sizes = normal_layer(), torch.logspace(-2, 2, 128)
    layer.weight.data[:, :64][torch.rand(32, 64) < 0.5] = 0
    assert not in_way(layer, weight, way, sizes).weight[layer.weight == 0].any()


@pytest.mark.parametrize("weight", WITHOUT_ZERO)
def test_qat_refuses_such_a_format_before_it_starts(weight):
    qconfig = nuq.qconfig(getattr(weight, "weight", weight))
    with pytest.raises(ValueError, match="layer '1': its weight is pruned"):
        model = nn.Sequential(normal_layer(), pruned(normal_layer(32)))
        nuq.prepare_qat(model, qconfig, inplace=True)
    assert not list(model.buffers())
    nn.init.zeros_(model[1].weight)  # As the last layer of a residual branch may start.
    nuq.prepare_qat(model, qconfig)


@pytest.mark.parametrize("way", [None, {}, "qat"])
@pytest.mark.parametrize(
    "weight",
    [
        optimal(bits=2, group_size=32),
        optimal(bits=4, axis=0),
        optimal(bits=2, group_size=32, level_bits=8),
        optimal(bits=2, axis=0, per_channel_levels=True, level_bits=8),
        nuq.ExponentialObserver.with_args(axis=0),
        nuq.AMQObserver.with_args(axis=0),
    ],
)
def test_a_few_pruned_zeros_stay_in_the_smallest_rows(weight, way):
    values = (layer := normal_layer()).weight.data.mul_(torch.logspace(-1, 1, 32)[:, None])
    values[values.abs() < values.abs().quantile(0.02)] = 0
    if way == "qat":
        (prepared := nuq.prepare_qat(layer, nuq.qconfig(weight)))(torch.randn(2, 128))
    result = nuq.convert(prepared) if way == "qat" else in_way(layer, weight, way)
    assert not result.weight[values == 0].any()


def test_rotation_spares_a_pruned_layer():
    model = nn.Sequential(pruned(normal_layer()), normal_layer(32))
    result = in_way(model, GROUPS, {"rotate": True})
    assert not result[0].weight[model[0].weight == 0].any()
    assert result[1].weight_packed.rotation


@pytest.mark.parametrize("zeros", ["chance", "a row", "a column", "an earlier grid"])
@pytest.mark.parametrize("weight", WITHOUT_ZERO)
def test_other_zeros_are_not_taken_for_pruning(weight, zeros):
    values = (layer := normal_layer(32, 16)).weight.data
    if zeros == "an earlier grid":
        values.mul_(2).round_()
    else:
        values[{"chance": (range(8), range(8)), "a row": 0, "a column": (..., 0)}[zeros]] = 0
    assert relative_error(quantized(layer, weight).weight, values) < 0.5
