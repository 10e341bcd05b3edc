"""How often a packed weight uses each code."""

import numpy as np
import pytest
import torch
from helpers import optimal
from torch import nn

import nuq_observers as nuq


def converted(observer, **options):
    model = nn.Sequential(nn.Linear(64, 24))
    batches = [torch.randn(128, 64)] if options else None
    return nuq.quantize_model(model, nuq.qconfig(observer), batches, progress=False, **options)


def assert_shows(ax, packed):
    levels = torch.atleast_2d(packed.levels).double().mean(0).numpy()
    codes = packed.codes()
    shares = np.array([(codes == code).double().mean() for code in range(len(levels))])
    used, *unused = (line.get_xydata() for line in ax.lines)
    np.testing.assert_allclose(used, np.c_[levels, shares][shares > 0], atol=1e-12)
    crosses = [x for points in unused for x in points[:, 0]]
    np.testing.assert_allclose(crosses, levels[shares == 0], atol=1e-12)
    tops = np.array([stem[1, 1] for stem in ax.collections[0].get_segments()])
    np.testing.assert_allclose(tops, np.where(shares > 0, shares, ax.get_ylim()[0]))
    assert ax.get_ylim()[0] < shares[shares > 0].min() and shares.max() < ax.get_ylim()[1]


@pytest.mark.parametrize(
    ("observer", "options", "label"),
    [
        (optimal(group_size=16), {}, "value / scale"),
        (nuq.APoTObserver.with_args(bits=2, k=1), {}, "value / scale"),
        (nuq.QuantileObserver.with_args(bits=8), {}, "value / scale"),
        (optimal(bits=2, per_channel_levels=True), {}, "level, mean of the channels"),
        (optimal(axis=0), {"rotate": True, "column_scales": False}, "rotated value / scale"),
        (optimal(axis=0), {"rotate": False, "column_scales": True}, "value / scales"),
    ],
    ids=["groups", "ternary", "8 bits", "tables", "rotated", "column scales"],
)
def test_the_shares_are_those_of_the_codes(observer, options, label):
    model = converted(observer, **options)
    assert_shows(ax := nuq.plot.levels(model[0]), model[0].packed())
    assert_shows(nuq.plot.layers(model).axes[0], model[0].packed())
    assert ax.get_xlabel() == label


def test_unused_codes_and_negative_scales():
    x, levels = torch.tensor([[1.0, 1, 0, 0], [-1, -1, -1, -1]]), torch.tensor([-1.0, 0, 0.5, 1])
    packed = nuq.quantize(x, levels, torch.tensor([1.0, -1]), axis=0)
    assert_shows(ax := nuq.plot.levels(packed), packed)
    assert ax.lines[0].get_xydata().tolist() == [[0, 0.25], [1, 0.75]]
    assert [t.get_text() for t in ax.get_legend().get_texts()] == ["2 of 4 codes used", "2 unused"]
    assert ax.get_title() == "2-bit codes, entropy 0.81 bits"


def test_a_code_used_once_is_not_lost_beside_a_common_one():
    x = torch.cat([torch.zeros(100_000), torch.tensor([-1.0, 1])])
    packed = nuq.quantize(x, nuq.levels.nf4())
    assert_shows(ax := nuq.plot.levels(packed), packed)
    assert ax.get_yscale() == "log"


def test_a_layer_of_several_weights():
    layer = nuq.quantize_model(nn.LSTM(4, 4), nuq.qconfig(optimal()), progress=False)
    with pytest.raises(ValueError, match=r"'weight_hh_l0'\]: pass layer.packed\(name\)"):
        nuq.plot.levels(layer)
    for ax, name in zip(nuq.plot.layers(layer).axes, ("weight_ih_l0", "weight_hh_l0"), strict=True):
        assert ax.get_label() == name
        assert_shows(ax, layer.packed(name))
