import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from helpers import GRANULARITIES, OBSERVERS, label
from torch import nn

import nuq_observers as nuq


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def drawn_levels(ax):
    return np.array([segment[0, 0] for segment in ax.collections[0].get_segments()])


@pytest.mark.parametrize(
    "build", [nuq.OptimalObserver, nuq.APoTObserver, nuq.FakeQuantize], ids=label
)
def test_levels_and_histogram_are_in_the_units_of_the_data(build):
    source, x = build(), torch.randn(50_000) * 40
    source(x)
    ax = nuq.plot.levels(source)
    levels, scale = source.calculate_levels()
    np.testing.assert_allclose(drawn_levels(ax), levels * scale, rtol=1e-5)
    shares, edges, _ = ax.patches[0].get_data()
    np.testing.assert_allclose(shares, np.histogram(x, edges)[0] / len(x), atol=5e-4)


def test_the_staircase_is_the_rounding_over_the_observed_range():
    observer, x = nuq.OptimalObserver(3), torch.randn(1000) * 40 + 500
    observer(x)
    staircase, error = (line.get_xydata() for line in nuq.plot.mapping(observer).lines[:2])
    assert 300 < staircase[0, 0] <= x.min() and x.max() <= staircase[-1, 0] < 700
    rounded = nuq.fake_quantize(x, *observer.calculate_levels())
    np.testing.assert_allclose(np.interp(x, *staircase.T), rounded, rtol=1e-6)
    np.testing.assert_allclose(np.interp(x, *error.T), rounded - x, atol=1e-3)


@pytest.mark.parametrize("factory", OBSERVERS, ids=label)
@pytest.mark.parametrize("options", GRANULARITIES, ids=str)
def test_every_observer_draws_on_the_given_axes(factory, options):
    _, axes = plt.subplots(2, 2)
    for row, x in zip(axes, (nn.Parameter(torch.randn(8, 32)), torch.zeros(8, 32)), strict=True):
        observer = factory(**options)
        observer(x)
        assert (
            nuq.plot.levels(observer, ax=row[0]) is row[0]
            and nuq.plot.mapping(observer, ax=row[1]) is row[1]
        )
        assert len(drawn_levels(row[0])) == len(observer.calculate_levels()[0])


def test_a_table():
    assert drawn_levels(nuq.plot.levels(nuq.levels.nf4())).tolist() == nuq.levels.nf4().tolist()
    assert nuq.plot.mapping(nuq.levels.minifloat("e2m1")).get_xlim()[1] > 6


def test_apot_visualization_spans_the_real_range():
    observer = nuq.APoTObserver(4, 2)
    observer(torch.tensor([-1.0, 20.0]))
    heights = observer.quant_levels_visualization(signed=True).lines[0].get_ydata()
    assert (heights.min(), heights.max(), len(set(heights))) == (-20, 20, 39)


def test_layer_names_stay_text():
    name = r"$\oops_{$"
    model = nuq.prepare(
        nn.ModuleDict({name: nn.Linear(4, 4)}), nuq.qconfig(None, nuq.OptimalObserver)
    )
    model[name](torch.randn(9, 4))
    ax = nuq.plot.levels(model[name].activation_post_process)
    ax.figure.savefig(io.BytesIO())
    assert "oops_{$" in ax.get_title()


def test_errors():
    with pytest.raises(RuntimeError, match="no data"):
        nuq.plot.levels(nuq.OptimalObserver())
    with pytest.raises(TypeError, match="got Linear"):
        nuq.plot.mapping(nn.Linear(2, 2))
    assert not plt.get_fignums()
