"""Fits that know the layers' inputs, with and without error feedback."""

import copy
import itertools
import math
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import OBSERVERS, assert_same_bits, label, mlp, optimal, relative_error, snapshot
from torch import nn
from transformers.pytorch_utils import Conv1D

import nuq_observers as nuq
from nuq_observers._support import memory
from nuq_observers.fit import feedback
from nuq_observers.model.watchers import LiveBytes
from nuq_observers.nn.kinds import kind_of, weight_view

GROUPS = nuq.qconfig(optimal(bits=3, group_size=16))
LAYERS = {
    "Linear": (lambda: nn.Linear(48, 24), (48,)),
    "Conv1D": (lambda: Conv1D(24, 48), (48,)),
    "Conv1d": (lambda: nn.Conv1d(8, 12, 4, padding="same", padding_mode="circular"), (8, 9)),
    "Conv2d": (lambda: nn.Conv2d(8, 12, (3, 2), (2, 1), 1, (1, 2), groups=2), (8, 7, 6)),
    "depthwise": (lambda: nn.Conv2d(8, 128, 5, padding=2, groups=8), (8, 6, 6)),
    "Conv3d": (lambda: nn.Conv3d(8, 6, 2), (8, 3, 4, 3)),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(8, 6, 3, 1, 3), (8, 12)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, 2, dilation=2), (8, 4, 5)),
}
every_layer = pytest.mark.parametrize(("build", "shape"), LAYERS.values(), ids=LAYERS)


def realistic(count, *shape):
    """Correlated features of very different sizes: calibration data, and data to judge on."""
    size = math.prod(shape)
    x = torch.randn(2 * count, 6) @ torch.randn(6, size) + 0.5 * torch.randn(2 * count, size) + 2
    sizes = torch.logspace(-1, 1, shape[0])[torch.randperm(shape[0])]
    return (x.view(-1, *shape) * sizes.view(-1, *[1] * (len(shape) - 1))).chunk(2)


def quantized(model, qconfig=GROUPS, batches=None, **options):
    return nuq.quantize_model(model, qconfig, batches, progress=False, **options)


@torch.no_grad()
def three_errors(model, qconfig, seen, unseen):
    """Without data, calibrated, and with error feedback."""
    ways = {}, {"batches": seen.chunk(4), "error_feedback": False}, {"batches": seen.chunk(4)}
    return [relative_error(quantized(model, qconfig, **way)(unseen), model(unseen)) for way in ways]


@every_layer
def test_input_rows_times_the_matrix_are_the_layers_output(build, shape):
    layer, x = build().requires_grad_(False), torch.randn(3, *shape)
    layer.bias.zero_()
    rows = kind_of(layer).input_rows(layer, x)
    matrix = weight_view(layer, layer.weight).to_matrix(layer.weight)
    out = (rows @ matrix.unflatten(0, (len(rows), -1)).mT).transpose(0, 1).flatten(1)
    torch.testing.assert_close(out, layer(x).movedim(1, -1).flatten(0, -2))
    sampled = kind_of(layer).input_rows(layer, x, 0.5)
    assert (sampled[0, :, None] == rows[0]).all(-1).any(-1).all()


@every_layer
def test_each_step_makes_every_kind_of_layer_better(build, shape):
    blind, calibrated, fed_back = three_errors(build(), GROUPS, *realistic(512, *shape))
    assert fed_back < 0.8 * calibrated and calibrated < blind


@pytest.mark.parametrize("observer", OBSERVERS, ids=label)
@pytest.mark.parametrize(
    "grid",
    [{}, {"axis": 0}, {"axis": 1}, {"group_size": 20}, {"per_channel_levels": True}],
    ids=str,
)
def test_each_step_makes_every_observer_better(observer, grid):
    qconfig = nuq.qconfig(observer.with_args(**grid))
    layer = nn.Linear(200, 12)
    nn.init.normal_(layer.weight)
    blind, calibrated, fed_back = three_errors(layer, qconfig, *realistic(1024, 200))
    assert fed_back < 0.7 * min(blind, calibrated)
    if "group_size" in grid:
        assert calibrated < 0.7 * blind


def test_prepare_and_convert_equal_quantize_model_without_feedback_and_resume():
    model, (seen, _) = mlp(), realistic(64, 16)
    prepared, resumed = nuq.prepare(model, GROUPS), nuq.prepare(model, GROUPS)
    prepared(seen[:32])
    resumed.load_state_dict(copy.deepcopy(prepared).half().state_dict() | model.state_dict())
    resumed(seen[32:])
    expected = quantized(model, GROUPS, seen.chunk(2), error_feedback=False)
    assert_same_bits(nuq.convert(resumed)[2].weight, expected[2].weight)
    assert not torch.equal(expected[2].weight, quantized(model)[2].weight)


def test_the_first_sweep_is_gptq(backend, monkeypatch):
    """Against the optimal brain surgeon's update, with the inverse taken afresh at each column."""
    monkeypatch.setattr(feedback, "_ROUNDS", 0)
    monkeypatch.setattr(feedback, "_BLOCK", 8)
    x, weight, levels = realistic(256, 20)[0], torch.randn(6, 20), nuq.levels.nf4()
    hessian = feedback.Hessian((x.T @ x)[None], None, len(x))
    blocks = feedback.Blocks(weight.shape, None, None)
    grid = feedback.Landing(levels, torch.tensor(3.0), blocks, torch.float32, False)
    codes, _ = feedback.round_with_feedback(weight[None], hessian, grid)

    order, expected = hessian.order[0], weight.double()[:, hessian.order[0]]
    for j in range(20):
        inverse = hessian.matrix[0, j:, j:].double().inverse()
        error = expected[:, j] - nuq.fake_quantize(expected[:, j], levels, 3.0)
        expected[:, j:] -= torch.outer(error, inverse[0] / inverse[0, 0])
    torch.testing.assert_close(levels[codes.long()][:, order] * 3, expected.float())


def test_later_layers_make_up_for_earlier_ones(monkeypatch):
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 8))
    seen, unseen = torch.randn(2, 2048, 32)
    with_drift = three_errors(model, GROUPS, seen, unseen)[2]
    monkeypatch.setattr(feedback, "_DRIFT_SHARE", 0)
    assert with_drift < 0.9 * three_errors(model, GROUPS, seen, unseen)[2]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[:1],
        lambda x: x[:1].expand(64, -1),
        lambda x: x * (torch.arange(48) % 2),
        lambda x: x * 0,
        lambda x: x * 1e30,
        lambda x: x * 1e-30,
        lambda x: x.where(torch.rand(x.shape) > 0.01, math.nan),
    ],
    ids=["one sample", "rank one", "dead inputs", "zeros", "huge", "tiny", "nan"],
)
@pytest.mark.parametrize("error_feedback", [False, True])
def test_poor_calibration_data_does_little_harm(spoil, error_feedback):
    layer, x = nn.Linear(48, 64, bias=False), torch.randn(256, 48)
    result = quantized(layer, GROUPS, [spoil(x)], error_feedback=error_feedback)
    blind = relative_error(quantized(layer).weight, layer.weight)
    assert relative_error(result.weight, layer.weight) < 3 * blind


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes_survive_a_reload(dtype, tmp_path):
    model, x = mlp().to(dtype), torch.randn(64, 16).to(dtype)
    with torch.inference_mode():
        result = quantized(model, nuq.qconfig(optimal(axis=0), optimal(bits=8)), [x])
    nuq.save(result, tmp_path / "model")
    assert_same_bits(nuq.load(model, tmp_path / "model")(x), result(x))
    assert relative_error(result(x), model(x)) < 0.02


def test_pruned_weights_stay_zero():
    layer, (seen, _) = nn.Linear(48, 24), realistic(128, 48)
    layer.weight.data[:, ::2] = layer.weight.data[3] = 0
    assert not quantized(layer, GROUPS, [seen]).weight[layer.weight == 0].any()


class Awkward(nn.Module):
    """Keeps a value on itself, switches modes, and takes a route that depends on the batch."""

    def __init__(self):
        super().__init__()
        self.last, self.left, self.right, self.first = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        self.kept = x
        with torch.autocast("cpu", torch.bfloat16):
            x = self.first(input=x)
            assert torch.is_autocast_enabled("cpu")
        assert not torch.is_autocast_enabled("cpu")
        return self.last((self.left if len(x) % 2 else self.right)(x.float() + self.kept))


def test_any_model_runs_in_lockstep_and_is_left_as_it_was():
    model = Awkward()
    before = snapshot(model)
    result = quantized(model, GROUPS, [torch.randn(n, 16) for n in (30, 31, 32)])
    assert {row["method"] for row in nuq.report(model, result)} == {"Optimal, GPTQ"}
    assert snapshot(model) == before and torch.is_grad_enabled()


def test_layers_without_feedback_are_named():
    with pytest.warns(UserWarning, match="no GPTQ for 'left', because no batch"):
        quantized(Awkward(), GROUPS, [torch.randn(2, 16)])


def test_the_memory_budget():
    model, batches = mlp(), torch.randn(10, 100, 16)
    message = r"needs 0\.0\d+ GiB for layer '\d'.*memory_budget is 0\.000061 GiB"
    with pytest.raises(ValueError, match=message):
        quantized(model, GROUPS, list(batches), memory_budget=2**16)
    with pytest.warns(UserWarning, match="only 3 of 10 batches"):
        result = quantized(model, GROUPS, iter(batches), memory_budget=600_000)
    expected = quantized(model, GROUPS, list(batches[[0, 2, 5]]))
    assert_same_bits(result[2].weight, expected[2].weight)


def test_batches_that_do_not_all_fit_come_from_all_over_the_data():
    model, seen = mlp(), set()
    model[0].register_forward_pre_hook(lambda _, args: seen.add(int(args[0][0, 0])))
    batches = [torch.randn(100, 16).fill_diagonal_(number) for number in range(200)]
    with pytest.warns(UserWarning, match=r"only 1\d of 200 batches"):
        quantized(model, GROUPS, batches, memory_budget=2_200_000)
    assert torch.tensor([*sorted(seen), 200]).diff().max() <= 2 * 200 / len(seen)
    with pytest.warns(UserWarning, match="only 3 of 48 batches"):
        quantized(mlp(), GROUPS, itertools.cycle(batches), memory_budget=600_000)


@pytest.mark.parametrize("rows", [[8] + [2048] * 63, [2048, 8, 4096] * 20, [300] * 400], ids=len)
def test_the_tensors_of_unequal_batches_stay_within_the_budget(rows):
    model, budget = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)), 32 << 20
    batches = (torch.randn(count, 64) for count in rows)
    with pytest.warns(UserWarning, match="GPTQ uses only"), LiveBytes() as live:
        quantized(model, GROUPS, batches, memory_budget=budget)
    assert budget / 3 < live.peak < budget


def test_the_default_budget_follows_the_free_memory(monkeypatch):
    layer, batches = nn.Linear(14336, 4096, device="meta"), [torch.empty(1, 14336, device="meta")]
    monkeypatch.setattr(memory, "_CGROUPS", ())
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=4 << 30))
    with pytest.raises(ValueError, match=r"needs [5-7]\.\d+ GiB .* memory_budget is 3 GiB"):
        quantized(layer, GROUPS, batches)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, "memory.max", "anon")])
    assert memory.default_budget(None) == 3000
    (tmp_path / "memory.max").write_text("max\n")
    assert memory.default_budget(None) > 2**20


@pytest.mark.parametrize("error_feedback", [False, True])
@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "is empty"), ([torch.ones(2, 16), torch.ones(2, 5)], "rejected calibration batch 2")],
)
def test_bad_calibration_data_leaves_the_model_alone(batches, message, error_feedback):
    model = mlp()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        quantized(model, GROUPS, batches, error_feedback=error_feedback, inplace=True)
    assert snapshot(model) == before


@pytest.mark.parametrize("width", [224, 384])
def test_rotation_spreads_outliers_and_survives_saving(width, tmp_path):
    model, x = nn.Sequential(nn.Linear(width, 256)), torch.randn(2048, width)
    model[0].weight.data = torch.randn(256, width) ** 3
    qconfig = nuq.qconfig(nuq.OptimalObserver.with_args(bits=3, axis=0))
    plain, rotated = (
        nuq.quantize_model(model, qconfig, [x], rotate=rotate, progress=False)
        for rotate in (False, True)
    )
    assert relative_error(rotated(x), model(x)) < 0.8 * relative_error(plain(x), model(x))
    for rows in (x[:1], x[:50]):
        expected = nn.functional.linear(rows, rotated[0].weight, model[0].bias)
        assert relative_error(rotated(rows), expected) < 1e-11
    nuq.save(rotated, tmp_path / "model")
    assert nuq.load(model, tmp_path / "model")(x).equal(rotated(x))
    with pytest.raises(ValueError, match="rotate=True"):
        nuq.prepare_qat(model, qconfig, start=rotated)
    with pytest.raises(RuntimeError, match="its rotation is"):
        plain.load_state_dict(rotated.state_dict())
    with pytest.raises(ValueError, match="needs calibration"):
        nuq.quantize_model(model, qconfig, rotate=True)
