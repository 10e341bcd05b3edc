"""The report's estimate, against models in which one thing at a time is really rounded."""

import copy

import pytest
import torch
import torch.ao.quantization as ao
from helpers import mlp, optimal, snapshot
from torch import nn
from torch.ao.quantization.quantize_fx import prepare_fx
from torch.nn import functional as F

import nuq_observers as nuq

WEIGHTS, BOTH = nuq.qconfig(optimal()), nuq.qconfig(optimal(), optimal())


def nearest(model, qconfig, x):
    return nuq.quantize_model(model, qconfig, [x], error_feedback=False, progress=False)


@torch.no_grad()
def harm(model, other, x, metric="mse"):
    exact, actual = model.eval()(x), other.eval()(x)
    if metric == "mse":
        return float((actual - exact).square().sum() / exact.square().sum())
    logs = actual.log_softmax(1), exact.log_softmax(1)
    return float(F.kl_div(*logs, reduction="batchmean", log_target=True))


def with_one(model, name, module):
    (model := copy.deepcopy(model)).set_submodule(name, module)
    return model


def by_name(report, key="sensitivity"):
    return {row["layer"]: row[key] for row in report}


def classifier():
    layers = nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(128, 64), nn.Tanh(), nn.Linear(64, 40)).eval()
    model[1].weight.data.uniform_(2, 5)
    return model


@pytest.mark.parametrize("metric", ["mse", "kl"])
def test_it_is_what_each_layer_does_alone(metric):
    model, x = classifier(), torch.randn(256, 8, 4, 4)
    quantized = nearest(model, BOTH, x)
    before = snapshot(model), snapshot(quantized), torch.get_rng_state().tolist()
    with torch.inference_mode():
        report = nuq.report(model, quantized, x.split(100), metric=metric)
    assert before == (snapshot(model), snapshot(quantized), torch.get_rng_state().tolist())
    assert all(parameter.grad is None for parameter in model.parameters())
    for row in report:
        layer, original = (each.get_submodule(row["layer"]) for each in (quantized, model))
        (rounded := copy.deepcopy(original)).weight.data = layer.weight + 0
        parts = {
            "sensitivity": layer,
            "weight_sensitivity": rounded,
            "input_sensitivity": nn.Sequential(layer.activation_post_process, original),
        }
        for key, module in parts.items():
            expected = harm(model, with_one(model, row["layer"], module), x, metric)
            assert row[key] == pytest.approx(expected, rel=0.25)


def test_a_folded_batch_norm_changes_nothing():
    model, x = classifier(), torch.randn(256, 8, 4, 4)
    quantized = nearest(folded := nuq.fold_batch_norm(model, x), BOTH, x)
    ours, expected = (by_name(nuq.report(each, quantized, [x])) for each in (model, folded))
    assert ours == pytest.approx(expected, rel=1e-3)


def test_a_layer_is_not_blamed_for_making_up_for_another():
    model, x = mlp(), torch.randn(2048, 16) + 1
    coarse, fine = nuq.qconfig(optimal(), optimal(bits=1)), nuq.qconfig(optimal(bits=8))
    mapping = ao.QConfigMapping().set_module_name("0", coarse).set_module_name("2", fine)
    quantized = nuq.quantize_model(model, mapping, [x], progress=False)
    report = nuq.report(model, quantized, [x])
    assert report[1]["sensitivity"] < harm(model, with_one(model, "2", quantized[2]), x) / 20
    assert report.worth_widening == ["0"] and str(report).endswith("the inputs of '0'")


def test_it_prints_the_worst_first_and_keeps_the_models_order():
    model, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))), torch.randn(64, 32)
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    mapping = ao.QConfigMapping()
    for name, bits in enumerate((8, 2, 5, 2)):
        mapping.set_module_name(str(name), nuq.qconfig(optimal(bits=bits)))
    report = nuq.report(model, nearest(model, mapping, x), [x])
    printed = [line[0] for line in str(report).splitlines()[1:5]]
    assert list(by_name(report)) == list("0123") and printed[2:] == ["2", "0"]
    assert report.worth_widening == printed[:2]
    assert str(report).endswith(f"the weights of {printed[0]!r}, {printed[1]!r}")


class Readers(nn.Module):
    """Outputs that are tuples, and weights that are used outside a call of their layer."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, batch_first=True)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.tied = nn.Linear(32, 32)

    def forward(self, x):
        x = x + self.attention(x, x, x)[0] + self.tied(x) / 9
        return F.linear(self.lstm(x)[1][0][0], self.tied.weight.T)


def test_tuples_and_weights_that_others_read():
    model, x = Readers(), torch.randn(256, 3, 32)
    report = nuq.report(model, quantized := nearest(model, WEIGHTS, x), [x])
    assert len(report) == 4
    for name, estimate in by_name(report).items():
        one = copy.deepcopy(model)
        for key, weight in one.get_submodule(name).named_parameters(recurse=False):
            weight.data = getattr(quantized.get_submodule(name), key) + 0
        assert estimate == pytest.approx(harm(model, one, x), rel=0.35)


class Product(nn.Module):
    def forward(self, x):
        left, right = (getattr(self, key, nn.Identity())(x) for key in ("left", "right"))
        return left @ right.mT


def test_quantizers_that_belong_to_no_layer():
    model, x = nn.Sequential(nn.Linear(8, 8), Product(), nn.Linear(6, 4)), torch.randn(256, 6, 8)
    quantized, alone = nearest(model, WEIGHTS, x), {}
    layers = by_name(nuq.report(model, quantized, [x]))
    for key, bits in (("left", 3), ("right", 6)):
        own = nuq.nn.ActivationQuantizer(nuq.levels.uniform(bits), torch.tensor(2.0))
        for each in (quantized, one := copy.deepcopy(model)):
            each[1].add_module(key, own)
        alone[f"1.{key}"] = harm(model, one, x)
    report = nuq.report(model, quantized, [x])
    assert list(by_name(report)) == ["0", "2", "1.left", "1.right"]
    assert by_name(report) == pytest.approx(layers | alone, rel=0.15)
    assert report.bits_per_activation == 4.5 and "2 of 2 layers" in str(report)
    assert "the quantizers of '1.left'" in str(report)


@pytest.mark.filterwarnings("ignore:QConfig .*must specify")
def test_a_graph_is_measured_around_the_float_model():
    model, x = classifier(), torch.randn(256, 8, 4, 4)
    mapping = ao.QConfigMapping().set_global(BOTH)
    graph = prepare_fx(copy.deepcopy(model), mapping, (x,), backend_config=nuq.backend_config())
    graph(x)
    report = nuq.report(model, graph := nuq.convert(graph), [x])
    first = next(row for row in report if row["method"] == "activation")
    rounding = nn.Sequential(graph.get_submodule(first["layer"]), model)
    assert first["sensitivity"] == pytest.approx(harm(model, rounding, x), rel=0.2)
    assert all(row["sensitivity"] > 0 for row in report)
    assert len(nuq.plot.layers(graph, only=first["layer"]).axes) == 1


def test_a_rounded_output_does_not_count_against_the_weight():
    model, x = mlp().eval(), torch.randn(256, 16)
    model.qconfig = nuq.qconfig(optimal(bits=6), optimal(bits=2))
    (prepared := ao.prepare(model))(x)
    row = nuq.report(model, quantized := nuq.convert(prepared), [x])[1]
    (rounded := copy.deepcopy(model))[2].weight.data = quantized[2].weight + 0
    assert row["weight_sensitivity"] == pytest.approx(harm(model, rounded, x), rel=0.1)
    whole = harm(model, with_one(model, "2", quantized[2]), x)
    assert row["sensitivity"] == pytest.approx(whole, rel=0.1)


class Ending(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.argmax(1), "does not depend differentiably"),
        (lambda x: torch.tensor(x.numpy()), "fails when gradients are on"),
        (lambda x: x.sigmoid().mul_(2), "the backward pass failed"),
    ],
)
def test_without_gradients_it_says_why(function, reason):
    model, x = mlp(), torch.randn(9, 16)
    expected = by_name(nuq.report(model, nearest(model, BOTH, x), [x]), "output_error")
    report = nuq.report(model.append(Ending(function)), nearest(model, BOTH, x), [x])
    assert by_name(report, "output_error") == expected and not report.worth_widening
    assert set(by_name(report).values()) == {None} and reason in str(report)
    with pytest.raises(ValueError, match=f"needs gradients, and .*{reason}"):
        nuq.allocate_bits(model, BOTH, [x], bits_per_weight=9, progress=False)


def test_a_layer_that_no_gradient_reaches():
    model, x = mlp().insert(1, Ending(torch.detach)), torch.randn(9, 16)
    report = nuq.report(model, nearest(model, BOTH, x), [x])
    assert report[0]["sensitivity"] is None and report.worth_widening == ["3"]
    assert "No gradient reaches '0'" in str(report)


def test_a_bad_batch_is_an_error():
    with pytest.raises(ValueError, match="rejected calibration batch 1"):
        nuq.report(model := mlp(), nearest(model, BOTH, torch.randn(9, 16)), [torch.ones(3)])
