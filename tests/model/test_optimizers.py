import copy

import pytest
import torch
from torch import nn

import nuq_observers as nuq

QCONFIG = nuq.qconfig(nuq.APoTObserver, nuq.APoTObserver)
X = torch.linspace(-1, 1, 64).view(8, 8).sin()
FLOWS = {
    "prepare_qat": lambda model: nuq.prepare_qat(model, QCONFIG),
    "folded": lambda model: nuq.prepare_qat(nuq.fold_batch_norm(model, X), QCONFIG),
    "integer": lambda model: nuq.integer.prepare_qat(model, QCONFIG, X),
}


def net():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def step(model, optimizer, style="plain"):
    def closure():
        (model if style == "model's zero_grad" else optimizer).zero_grad(style != "zeros")
        model(X).square().mean().backward()

    optimizer.step(closure if style == "closure" else closure())


@pytest.mark.parametrize("flow", FLOWS)
def test_an_optimizer_of_the_original_is_refused(flow):
    model = net()
    optimizer = torch.optim.Adam(model.parameters())
    model = FLOWS[flow](model)  # Only the optimizer still holds the original parameters.
    with pytest.raises(RuntimeError, match="parameters of the original model.*prepare_qat"):
        step(model, optimizer)


@pytest.mark.parametrize("style", ["plain", "zeros", "model's zero_grad", "closure"])
def test_it_is_refused_after_float_training_too(style):
    optimizer = torch.optim.Adam((model := net()).parameters())
    step(model, optimizer, style)
    prepared, before = nuq.prepare_qat(model, QCONFIG), copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="parameters of the original model"):
        step(prepared, optimizer, style)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("style", ["plain", "zeros", "model's zero_grad", "closure"])
def test_both_models_may_train_side_by_side(style):
    step(model := net(), old := torch.optim.SGD(model.parameters(), 0.1), style)
    prepared, before = nuq.prepare_qat(model, QCONFIG), model[0].weight.detach().clone()
    step(prepared, torch.optim.SGD(prepared.parameters(), 0.1), style)
    step(model, old, style)
    assert not before.equal(model[0].weight) and not before.equal(prepared[0].weight)


def test_in_place_it_trains():
    optimizer, before = torch.optim.Adam((model := net()).parameters()), model[0].weight.clone()
    step(nuq.prepare_qat(model, QCONFIG, inplace=True), optimizer)
    assert not before.equal(model[0].weight)
