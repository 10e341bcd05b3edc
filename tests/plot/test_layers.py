"""The grid of a model's layers."""

import copy
import io
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.ao.quantization as ao
from helpers import Experts, mlp, optimal, snapshot, train
from torch import nn
from torch.ao.quantization.quantize_fx import prepare_fx, prepare_qat_fx

import nuq_observers as nuq

pytestmark = pytest.mark.filterwarnings("ignore:QConfig .*must specify")
WEIGHTS = nuq.qconfig(nuq.QuantileObserver)


def note(ax):
    """What stands under a panel, less its unit."""
    return re.sub(r"^value.*\n", "", ax.get_xlabel())


def panels(figure):
    """The name of each, and the first word of its note."""
    return [f"{ax.get_label()} {note(ax).split(',')[0]}" for ax in figure.axes]


def drawn_levels(ax):
    return np.array([segment[0, 0] for segment in ax.collections[0].get_segments()])


def prepared(flow, qat):
    config, model = nuq.qconfig(optimal(axis=0), optimal(bits=3), qat=qat), mlp().train(qat)
    if flow == "ours":
        return (nuq.prepare_qat if qat else nuq.prepare)(model, config)
    if flow == "fx":
        mapping, backend = ao.QConfigMapping().set_global(config), nuq.backend_config()
        prepare = prepare_qat_fx if qat else prepare_fx
        return prepare(model, mapping, (torch.randn(2, 16),), backend_config=backend)
    model.qconfig = config
    return (ao.prepare_qat if qat else ao.prepare)(model)


EXPECTED = {
    "ours": ["0 input", "0 weight", "2 input", "2 weight"],
    "eager": ["0 weight", "0 output", "2 weight", "2 output"],
    "fx": ["input_1 input", "0 weight", "0 output", "2 weight", "2 output"],
}


@pytest.mark.parametrize("qat", [False, True], ids=["PTQ", "QAT"])
@pytest.mark.parametrize("flow", EXPECTED)
def test_it_shows_what_conversion_keeps(flow, qat):
    model, batches = prepared(flow, qat), torch.randn(3, 64, 16) * torch.arange(16) / 8
    train(model, batches) if qat else model(batches)
    before, after = nuq.plot.layers(model), nuq.plot.layers(converted := nuq.convert(model))
    assert panels(before) == panels(after) == EXPECTED[flow]
    for name, early, late in zip(EXPECTED[flow], before.axes, after.axes, strict=True):
        ours, kept = drawn_levels(early), drawn_levels(late)
        np.testing.assert_allclose(ours / ours[-1], kept / kept[-1], atol=1e-6)
        assert early.patches[0].get_data()[0].sum() == pytest.approx(1)
        if name.endswith("weight"):
            assert kept.tolist() == converted.get_submodule(name[0]).packed().levels.tolist()


def test_the_histogram_of_a_weight_that_awaits_conversion():
    model = nuq.prepare(nn.Linear(200, 200), WEIGHTS)
    shares, edges, _ = nuq.plot.layers(model).axes[0].patches[0].get_data()
    values = model.weight.detach() / nuq.convert(model).packed().scale
    np.testing.assert_allclose(shares, np.histogram(values, edges)[0] / values.numel(), atol=1e-3)


@pytest.mark.parametrize("stage", ["PTQ", "calibrating", "learning"])
def test_the_model_goes_on_as_if_it_had_not_been_drawn(stage):
    learns = stage == "learning"
    quantizer = nuq.FakeQuantize.with_args(learn_scale=learns, learn_levels=learns)
    prepare = nuq.prepare if stage == "PTQ" else nuq.prepare_qat
    model, batches = prepare(mlp(), nuq.qconfig(quantizer, quantizer)), torch.randn(2, 64, 16)
    if stage == "calibrating":  # Its levels are now out of date, and asking would refit them.
        model.eval().apply(ao.disable_fake_quant)
    twin = copy.deepcopy(model)
    for each in (model, twin):
        train(each, batches) if learns else each(batches)
    buffers, random = [b.clone() for b in model.buffers()], torch.get_rng_state()
    nuq.plot.layers(model)
    assert all(map(torch.equal, model.buffers(), buffers)) and torch.get_rng_state().equal(random)
    assert snapshot(model) == snapshot(twin)
    assert snapshot(train(model.train(), batches)) == snapshot(train(twin.train(), batches))


@pytest.mark.parametrize("prepare", [nuq.prepare, nuq.prepare_qat])
def test_experts(prepare):
    model = prepare(nn.ModuleDict({"moe": Experts()}), WEIGHTS)
    model["moe"](torch.randn(16, 32))
    for each in (model, nuq.convert(model)):
        axes = nuq.plot.layers(each).axes
        assert [ax.get_label() for ax in axes] == ["moe.up_proj", "moe.down_proj"]
        assert [len(drawn_levels(ax)) for ax in axes] == [16, 16]


def test_fused_layers_and_torchs_own_observers():
    model = ao.fuse_modules(mlp().eval(), [["0", "1"]])
    model.qconfig = nuq.qconfig(optimal(), ao.MinMaxObserver)
    (model := ao.prepare(model))(torch.randn(9, 16))
    figure = nuq.plot.layers(model)
    assert panels(figure) == EXPECTED["eager"]
    assert [len(drawn_levels(ax)) for ax in figure.axes] == [16, 256, 16, 256]


@pytest.mark.parametrize("prepare", [nuq.prepare, nuq.prepare_qat])
def test_nothing_is_left_out_in_silence(prepare):
    names = "$a_{$", "idle", "skipped"
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})
    model = prepare(model, nuq.qconfig(optimal(), optimal()), skip="skipped")
    model[names[0]](torch.randn(9, 4))
    (figure := nuq.plot.layers(model)).savefig(io.BytesIO())
    assert [ax.get_title() for ax in figure.axes] == [names[0], names[0], "idle", "idle"]
    assert note(figure.axes[2]) == "input, no data seen"
    assert (len(figure.axes[3].collections) == 0) == (prepare is nuq.prepare_qat)
    footnote = figure.legends[0].get_title().get_text().splitlines()[-1]
    assert footnote == "1 float weight is not drawn: skipped"


def test_choosing_layers():
    model = nn.ModuleDict({"a": mlp(), "b": mlp(), "ab": mlp()})
    model = nuq.prepare(model, nuq.qconfig(nuq.QuantileObserver, nuq.QuantileObserver))

    def names(**options):
        return [ax.get_label() for ax in nuq.plot.layers(model, **options).axes]

    assert names(only="a", role="weight", limit=2) == ["a.0", "a.2"]
    assert names(only=["b.2", "a*.0"], role="activation") == ["a.0", "b.2", "ab.0"]
    for columns, rows in ((1, 2), (None, 1)):
        axes = nuq.plot.layers(model, only="b.0", columns=columns).axes
        assert len({ax.get_position().y0 for ax in axes}) == rows


def test_offloaded_weights_are_refused():
    with pytest.raises(ValueError, match="offloaded or on the meta device"):
        nuq.plot.layers(nuq.quantize_model(mlp(), WEIGHTS).to("meta"))


def shares_of_codes(ax):
    return np.array([segment[1, 1] for segment in ax.collections[0].get_segments()])


def test_integer_models():
    config, x = nuq.qconfig(nuq.APoTObserver, nuq.APoTObserver), torch.randn(64, 16)
    (model := nuq.integer.prepare(mlp().eval(), config, x))(x)
    assert note(nuq.plot.layers(model).axes[1]) == "weight, no data seen"
    chip = nuq.integer.convert(model, progress=False)
    before, after = nuq.plot.layers(model), nuq.plot.layers(chip, x.split(40))
    assert panels(before) == ["input input", "0 weight", "0 output", "2 weight", "2 output"]
    assert panels(after) == EXPECTED["ours"] == panels(nuq.plot.layers(chip))
    counts = chip.encode(x).flatten().bincount(minlength=len(drawn_levels(after.axes[0])))
    np.testing.assert_allclose(shares_of_codes(after.axes[0]), counts / x.numel(), rtol=1e-6)
    np.testing.assert_allclose(shares_of_codes(after.axes[1]), shares_of_codes(before.axes[1]))


def test_a_prepared_integer_models_weight_has_its_inputs_scales():
    model, x = nn.Sequential(nn.Linear(4, 8, False), nn.Linear(8, 16)), torch.randn(64, 4)
    model[0].weight.data *= (sizes := torch.logspace(-1, 1, 8))[:, None]
    model[1].weight.data /= sizes
    (model := nuq.integer.prepare(model, nuq.qconfig(nuq.APoTObserver, nuq.APoTObserver), x))(x)
    chip = nuq.integer.convert(model, progress=False)
    assert model.stages[0].quantizer.equalization is not None
    drawn = (shares_of_codes(nuq.plot.layers(each).axes[3]) for each in (model, chip))
    np.testing.assert_allclose(*drawn)


@pytest.mark.parametrize("bits", [3, 8])
def test_a_converted_models_activations_over_their_batches(bits):
    grid = nuq.FixedLevelsObserver.with_args(levels=nuq.levels.uniform(bits))
    x = torch.randn(40, 3, 5, 5) * torch.tensor([1, 0.1, 0.5])[:, None, None]
    model = nuq.quantize_model(nn.Conv2d(3, 2, 1), nuq.qconfig(optimal(), grid), [x / 2])
    before = snapshot(model)
    (ax,) = nuq.plot.layers(model, x.split(30), role="activation", log=False).axes
    levels, (shares, edges, _) = drawn_levels(ax), ax.patches[0].get_data()
    rounded, units = model.activation_post_process(x), model.activation_post_process.equalization
    assert (units is None) == (bits == 8)
    if units is not None:
        x = (x - units.shift[:, None, None]) / units.scale[:, None, None]
    np.testing.assert_allclose(levels[-1], rounded.max(), rtol=1e-6)
    np.testing.assert_allclose(shares, np.histogram(x.numpy(), edges)[0] / x.numel(), atol=2e-3)
    clipped = ((rounded - x).abs() > np.diff(levels).max() / 2).numpy().mean()
    assert float(re.search(r"(\S+)%", note(ax))[1]) == pytest.approx(100 * clipped, rel=0.1)
    bars = [path.vertices[:, 0] for path in ax.collections[-1].get_paths()]
    expected = [(float(x[:, c].min()), float(x[:, c].max())) for c in (1, 2, 0)]
    np.testing.assert_allclose([(bar.min(), bar.max()) for bar in bars], expected, rtol=1e-6)
    marks = ax.collections[0].get_segments()[0][:, 1].min()
    assert (ax.transScale + ax.transLimits).transform((0, shares.max()))[1] < marks
    assert snapshot(model) == before


@pytest.mark.parametrize("options", [{"axis": -1}, {"group_size": 8}])
def test_activations_with_many_scales(options):
    x, config = torch.randn(64, 16) * torch.logspace(1, 3, 16), optimal(clip="max", **options)
    model = nuq.quantize_model(mlp(), nuq.qconfig(optimal(), config), [x])
    edges = nuq.plot.layers(model, [x]).axes[0].patches[0].get_data()[1]
    assert 0.9 < abs(edges).max() < 1.5


def test_quantizers_of_no_layer_and_those_that_no_batch_reaches():
    model = nuq.quantize_model(mlp(), WEIGHTS)
    model.append(nuq.nn.ActivationQuantizer(nuq.levels.nf4(), torch.tensor(1.0)))
    model[1].idle = copy.deepcopy(model[3])
    figure = nuq.plot.layers(model, [torch.randn(9, 16)], role="activation")
    assert panels(figure) == ["1.idle activation", "3 activation"]
    assert ["no data seen" in note(ax) for ax in figure.axes] == [True, False]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"limit": 1}, ValueError, "2 panels to draw, and limit=1. Choose layers with only="),
        ({"only": "3"}, ValueError, "only='3' matches no layer"),
        ({"only": [0]}, TypeError, "names and globs"),
        ({"role": "activation"}, ValueError, "no quantized activation"),
        ({"role": "input"}, ValueError, "role must be one of"),
        ({"columns": 0}, ValueError, "columns must be"),
        ({"batches": [torch.ones(16)]}, ValueError, "batches are for a converted model"),
        ({"width": -1}, ValueError, "width must be"),
        ({"model": mlp()}, ValueError, "no observers and no packed layers"),
        ({"model": torch.ones(2)}, TypeError, "got Tensor"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        nuq.plot.layers(**{"model": nuq.prepare(mlp(), WEIGHTS)} | options)
    assert not plt.get_fignums()
