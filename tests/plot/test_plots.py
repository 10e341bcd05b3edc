import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from helpers import GRANULARITIES, OBSERVERS, label
from torch import nn

import nuq_observers as nuq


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


def test_names_stay_text_on_rows_that_a_larger_figure_gains():
    report = [{"layer": f"${i}_{{$", "weight_error": i, "output_error": None} for i in range(30)]
    ax = nuq.plot.errors(report, ax=plt.subplots(figsize=(3.3, 2))[1])
    for height in (2, 8):
        ax.figure.set_figheight(height)
        ax.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in ax.get_yticklabels()] == [row["layer"] for row in report]


def test_only_a_lone_plot_without_a_layout_is_given_one():
    settings = dict(plt.rcParams)
    lone, tight, pair = plt.subplots(), plt.subplots(layout="tight"), plt.subplots(2)
    engine = tight[0].get_layout_engine()
    for figure, _ in (lone, tight, pair):
        nuq.plot.levels(nuq.levels.nf4(), ax=figure.axes[0])
    assert lone[0].get_constrained_layout() and tight[0].get_layout_engine() is engine
    assert pair[0].get_layout_engine() is None and dict(plt.rcParams) == settings


def test_errors():
    with pytest.raises(RuntimeError, match="no data"):
        nuq.plot.levels(nuq.OptimalObserver())
    with pytest.raises(TypeError, match="got Linear"):
        nuq.plot.mapping(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="use plot.compare"):
        nuq.plot.levels(torch.randn(9, 9))
    with pytest.raises(TypeError, match="nuq.report"):
        nuq.plot.errors(nn.Linear(2, 2))
    assert not plt.get_fignums()


def test_a_table_for_each_channel():
    observer = nuq.OptimalObserver(2, per_channel_levels=True)
    observer(nn.Parameter(torch.randn(5, 200)))
    tables = observer.calculate_levels()[0]
    np.testing.assert_allclose(drawn_levels(nuq.plot.levels(observer)), tables.flatten())
    staircase = nuq.plot.mapping(observer, channel=3).lines[0].get_ydata()
    np.testing.assert_allclose(np.unique(staircase), tables[3])
    with pytest.raises(ValueError, match="channel must be an integer from 0 to 4"):
        nuq.plot.mapping(observer, channel=5)


def test_heavy_tails_get_a_logarithmic_axis():
    scales = []
    for x in (torch.randn(20_000), torch.randn(20_000) ** 5):
        observer = nuq.OptimalObserver(8)
        observer(x)
        scales.append((ax := nuq.plot.levels(observer)).get_xscale())
        shares, edges, _ = ax.patches[0].get_data()
        np.testing.assert_allclose(shares, np.histogram(x, edges)[0] / len(x), atol=1e-3)
    assert scales == ["linear", "asinh"]
    assert nuq.plot.mapping(observer, log=False).get_xscale() == "linear"


@pytest.mark.parametrize("wrap", [nn.Parameter, torch.clone], ids=label)
def test_methods_side_by_side(wrap):
    x, nf4 = torch.randn(16, 64), nuq.FixedLevelsObserver.with_args(levels=nuq.levels.nf4())
    methods = {
        "$whole_{$": nf4.with_args(clip="max"),
        "groups": nf4.with_args(clip="max", group_size=16, scale_dtype=torch.float32),
        "rows": nuq.OptimalObserver.with_args(per_channel_levels=True),
    }
    ax = nuq.plot.compare(wrap(x), methods)
    ax.figure.savefig(io.BytesIO())
    np.testing.assert_allclose(drawn_levels(ax), nuq.levels.nf4() * x.abs().max(), rtol=1e-6)
    shown = [float(text.get_text()[:-1]) for text in ax.child_axes[0].get_yticklabels()]
    for percent, size in zip(shown, (None, 16), strict=False):
        error = (nuq.fake_quantize(x, nuq.levels.nf4(), group_size=size) - x).norm() / x.norm()
        assert percent == pytest.approx(100 * error.item(), rel=0.01)


def test_errors_by_layer():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))
    model.add_module("$a_{$", nn.Linear(8, 8))
    quantized = nuq.quantize_model(model, nuq.qconfig(nuq.APoTObserver), skip="1", progress=False)
    report = nuq.report(model, quantized, [torch.randn(9, 8)])
    (ax := nuq.plot.errors(report)).figure.savefig(io.BytesIO())
    assert [text.get_text() for text in ax.get_yticklabels()] == ["0", "2", "$a_{$"]
    ends = [bar.get_x() + bar.get_width() for bar in ax.patches]
    assert ends == pytest.approx([report[i]["sensitivity"] for i in (0, 2, 3)])
    ax = nuq.plot.errors([row | {"sensitivity": None} for row in report])
    assert list(ax.lines[1].get_xdata()) == [100 * report[i]["output_error"] for i in (0, 2, 3)]
    many = [{"layer": str(i), "weight_error": i % 50, "output_error": None} for i in range(100)]
    assert min(nuq.plot.errors(many).lines[0].get_xdata()) == 3000
    assert len(drawn_levels(nuq.plot.levels(quantized[0]))) == 15


def test_sensitivities_by_part():
    keys = "layer", "sensitivity", "weight_sensitivity", "input_sensitivity"
    rows = ("a", 30.0, 4.0, 25.0), ("b", None, None, None), ("c", np.inf, np.inf, 0.0)
    ax = nuq.plot.errors([dict(zip(keys, row, strict=True), weight_error=0.1) for row in rows])
    ax.figure.savefig(io.BytesIO())
    assert [(line.get_label(), line.get_xdata()[0]) for line in ax.lines] == [
        ("weight", 4),
        ("input", 25),
    ]
    assert [text.get_text() for text in ax.texts] == [" unknown", " infinite"]


def test_levels_over_a_run():
    quantizer, snapshots = nuq.FakeQuantize(bits=2, refit_every=1, momentum=1), []
    for x in (torch.tensor([1.0, 2]), torch.randn(100), torch.randn(100) * 9):
        quantizer(x)
        snapshots.append(quantizer.calculate_levels())
    lines = np.array([line.get_xydata() for line in nuq.plot.history(snapshots, [0, 5, 9]).lines])
    assert lines[0, :, 0].tolist() == [0, 5, 9] and np.isnan(lines[2:, 0, 1]).all()
    np.testing.assert_allclose(lines[:, 2, 1], torch.mul(*snapshots[2]), rtol=1e-6)
    assert list(nuq.plot.history(snapshots[:1]).get_xticks()) == [0]
