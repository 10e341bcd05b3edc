"""What training under the default settings must get right."""

import copy
import io
import pickle

import pytest
import torch
import torch.ao.quantization as ao
from helpers import mlp, optimal, relative_error, train
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import nuq_observers as nuq
from nuq_observers.nn import passes
from nuq_observers.observers import activations, quantizer
from nuq_observers.observers.sample import room_for

QCONFIG = nuq.qconfig(optimal(axis=0), optimal())
GRIDS = [{}, {"axis": 1}, {"group_size": 8}, {"axis": 1, "per_channel_levels": True}]


def test_stored_state_holds_no_run_of_the_training_data():
    rows = torch.randn(100, 16)
    model = train(nuq.prepare_qat(mlp(), QCONFIG), rows.view(50, 2, 16))
    for stored in (model.state_dict(), model):
        torch.save(stored, file := io.BytesIO())
        assert not any(row[:2].numpy().tobytes() in file.getvalue() for row in rows)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("options", [{}, {"momentum": 0.1, "refit_every": 40}], ids=str)
def test_a_checkpoint_at_any_step_changes_nothing(grid, options):
    plain, saved, resumed = (nuq.FakeQuantize(**grid, **options) for _ in range(3))
    for step, batch in enumerate(torch.randn(66, 200, 8) * torch.rand(66, 1, 1)):
        expected = plain(batch)
        assert saved(batch).equal(expected) and resumed(batch).equal(expected)
        if step % 7 == 3:
            (resumed := nuq.FakeQuantize(**grid, **options)).load_state_dict(saved.state_dict())
        elif step % 7 == 5:
            resumed = pickle.loads(pickle.dumps(resumed))
    for other in (saved, resumed):
        torch.testing.assert_close(other.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [*GRIDS, {"clip": "max"}, {"axis": 1, "clip": 99.9}], ids=str)
@pytest.mark.parametrize("centre", [0, 300])
def test_training_forgets_a_bad_batch(options, centre):
    batches, errors = torch.randn(450, 64, 4).relu() + centre, []
    for factor in (1, -100):
        module = nuq.FakeQuantize(**options, refit_every=112)
        for step, batch in enumerate(batches):
            module(batch * factor if step == 5 else batch)
        errors.append(relative_error(module.eval()(x := batches.flatten(0, 1)), x))
    assert errors[1] < 1.5 * errors[0] or errors[1] < 1e-7


def test_a_small_layer_holds_only_its_filled_bins():
    model = nuq.prepare_qat(nn.Linear(16, 16), QCONFIG)
    tensors = {}
    copy.deepcopy(train(model, torch.randn(5, 8, 16)), tensors)
    assert sum(t.nbytes for t in tensors.values() if torch.is_tensor(t)) < 50_000


@pytest.mark.parametrize("grid", [*GRIDS, {"group_size": 5}, {"group_size": 200}], ids=str)
def test_a_sample_that_grows_with_the_batches_records_what_the_largest_does(grid, monkeypatch):
    sizes = [1, 1, 3, 2, 5, 4, 64, 65, 1, 9, 130, 2, 600, 7] * 3
    batches = [torch.randn(size, 8) * (1 + size % 3) for size in sizes]
    plain, resumed, largest = (nuq.FakeQuantize(**grid) for _ in range(3))
    with monkeypatch.context() as patch:
        patch.setattr(activations, "room_for", lambda spec, _: room_for(spec, (2**14, 8)))
        expected = [largest(batch) for batch in batches]
    for batch, out in zip(batches, expected, strict=True):
        resumed.load_state_dict(resumed.state_dict())
        assert plain(batch).equal(out) and resumed(batch).equal(out)
    for other in (plain, resumed):
        torch.testing.assert_close(other.state_dict(), largest.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("flow", ["ours", "torch's", "only the head trains"])
def test_a_part_that_stays_in_eval_is_fitted_to_the_training_data_alone(flow):
    (model := mlp()).qconfig = nuq.qconfig(optimal(axis=0), optimal(), qat=True)
    usual = ao.prepare_qat(model) if flow == "torch's" else nuq.prepare_qat(mlp(), QCONFIG)
    model, batches = copy.deepcopy(usual), torch.randn(12, 32, 16)
    for epoch in batches.split(6):
        model.eval()(batches[0] * 10)
        model = pickle.loads(pickle.dumps(model))
        model[2].train() if flow == "only the head trains" else model.train()[0].eval()
        for batch in epoch:
            model(batch), usual(batch)
    model.eval()(batches[0] * 10)
    own, expected = (m[0].activation_post_process.calculate_levels() for m in (model, usual))
    torch.testing.assert_close(
        own, expected, rtol=0.1 * (flow == "torch's"), atol=0.05 * (flow == "torch's")
    )


@pytest.mark.parametrize("flow", ["ours", "torch's", "a copy", "a wrapper"])
def test_it_is_so_if_the_part_is_called_directly_too(flow):
    (model := mlp()).qconfig = nuq.qconfig(optimal(axis=0), optimal(), qat=True)
    if flow == "a wrapper":
        model = nn.Sequential(nuq.prepare_qat(nn.Linear(16, 4), QCONFIG), nn.Linear(4, 4)).train()
    else:
        model = ao.prepare_qat(model) if flow == "torch's" else nuq.prepare_qat(mlp(), QCONFIG)
        model = copy.deepcopy(model).train() if flow == "a copy" else model
    part, batches = model[0].eval(), torch.randn(5, 32, 16)
    with torch.no_grad():
        trained = [part(batch) for batch in batches][-1]
    model.eval()
    part(batches[0] * 10)
    assert part(batches[-1]).equal(trained)


def test_validation_needs_only_the_model_that_was_trained_in_eval():
    model, batches = nuq.prepare_qat(mlp(), QCONFIG), torch.randn(4, 32, 16)
    pair = nn.ModuleList([model, mlp()]).train()
    model[0].eval()
    trained = [model(batch) for batch in batches][-1]
    model.eval()(batches[0] * 10)
    assert pair[1].training and model(batches[-1]).equal(trained)


def test_a_calibration_pass_searches_its_model_once(monkeypatch):
    model = nuq.prepare_qat(nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))), QCONFIG).eval()
    searched, search = [], passes.has_training_layer
    monkeypatch.setattr(passes, "has_training_layer", lambda m: searched.append(m) or search(m))
    model(x := torch.randn(8, 4)), model(x)
    assert searched.count(model) == 2


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_follows_the_latest_switch_of_a_layer(use_buffers):
    live, x = train(nuq.prepare_qat(mlp(), QCONFIG), torch.randn(2, 8, 16)), torch.randn(8, 16)
    average = AveragedModel(live, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=use_buffers)
    for switch in (ao.enable_fake_quant, ao.disable_fake_quant) * 2:
        live[0].apply(switch)
        average.update_parameters(train(live, [x]))
        layer = average.eval().module[0]
        is_float = layer(x).equal(nn.functional.linear(x, layer.weight, layer.bias))
        assert is_float == (switch is ao.disable_fake_quant)
    with pytest.warns(UserWarning, match="stay float: '0'"):
        assert nuq.convert(average.module)[0].weight.equal(layer.weight)


def test_an_average_in_the_tensors_of_a_state_dict_follows_a_switch():
    live, x = train(nuq.prepare_qat(mlp(), QCONFIG), torch.randn(2, 8, 16)), torch.randn(8, 16)
    average = copy.deepcopy(live).eval()
    train(live, [x])[0].apply(ao.disable_fake_quant)
    for old, new in zip(average.state_dict().values(), live.state_dict().values(), strict=True):
        old.copy_(0.9 * old + 0.1 * new)
    with pytest.warns(UserWarning, match="stay float: '0',"):
        assert nuq.convert(average)[0].weight.equal(average[0].weight)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("grid", [{}, {"group_size": 8}], ids=str)
def test_checkpointing_a_layer_that_runs_many_times(reentrant, grid):
    qconfig = nuq.qconfig(optimal(axis=0), optimal(**grid))
    plain = nuq.prepare_qat(nn.Linear(16, 16), qconfig)
    recomputed = copy.deepcopy(plain)

    def twice(layer, x):
        return layer(layer(x).tanh() * 3)

    def in_segment(layer, x):
        return checkpoint(twice, layer, x, use_reentrant=reentrant)

    for x in torch.randn(6, 8, 16):
        gradients = []
        for layer, run in ((plain, twice), (recomputed, in_segment)):
            y = leaf = x.clone().requires_grad_()
            for _ in range(3):
                y = run(layer, y)
            y.square().sum().backward()
            gradients.append((leaf.grad, layer.weight.grad))
            layer.weight.data += x[0] / 20
        assert max(map(relative_error, *gradients)) < 1e-11
    torch.testing.assert_close(recomputed.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("role", ["weight", "activation"])
def test_a_cuda_graph_captures_only_what_needs_no_refit(role, monkeypatch):
    fitted, learned = (nuq.FakeQuantize(role=role, learn_scale=learn) for learn in (False, True))
    x = torch.randn(8, 16)
    expected = fitted(x), learned(x)
    monkeypatch.setattr(quantizer, "is_capturing", lambda x: True)
    with pytest.raises(RuntimeError, match="CUDA graph would never refit.*disable_observer"):
        fitted(x)
    fitted.disable_observer()
    torch.testing.assert_close((fitted(x), learned(x)), expected)
