import copy

import pytest
import torch
import torch.ao.quantization as ao
from torch import nn
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e

import nuq_observers as nuq

QCONFIG = nuq.qconfig(nuq.APoTObserver, nuq.APoTObserver)
X = torch.linspace(-1, 1, 64).view(8, 8).sin()
FLOWS = {
    "prepare_qat": lambda model: nuq.prepare_qat(model, QCONFIG),
    "folded": lambda model: nuq.prepare_qat(nuq.fold_batch_norm(model, X), QCONFIG),
    "integer": lambda model: nuq.integer.prepare_qat(model, QCONFIG, X),
    "torch's": lambda model: ao.prepare_qat(configured(model, QCONFIG)),
    "torch's, by keyword": lambda model: ao.prepare_qat(model=configured(model, QCONFIG)),
}
LEARNING = nuq.qconfig(*[nuq.FakeQuantize.with_args(learn_scale=True)] * 2)
SHARING = {
    "prepare_qat": lambda model: nuq.prepare_qat(model, LEARNING, inplace=True),
    "torch's": lambda model: ao.prepare_qat(configured(model, LEARNING), inplace=True),
    "fx": lambda model: prepare_qat_fx(model, ao.QConfigMapping().set_global(LEARNING), (X,)),
    "pt2e": lambda model: prepare_qat_pt2e(
        torch.export.export(model, (X,)).module(), nuq.pt2e.NonUniformQuantizer(LEARNING)
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def configured(model, qconfig):
    model.qconfig = qconfig
    return model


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
@pytest.mark.parametrize("flow", ["prepare_qat", "torch's"])
@pytest.mark.parametrize("later_steps", [0, 2])
def test_it_is_refused_after_float_training_too(style, flow, later_steps):
    optimizer = torch.optim.Adam((model := net()).parameters())
    step(model, optimizer, style)
    prepared = FLOWS[flow](model)
    for _ in range(later_steps):
        step(model, optimizer, style)
    before = copy.deepcopy(model.state_dict())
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


def test_a_teachers_optimizer_may_idle_before_the_students_has_stepped():
    idle = torch.optim.SGD((teacher := net()).parameters(), 0.1)
    student = nuq.prepare_qat(teacher, QCONFIG)
    own, before = torch.optim.SGD(student.parameters(), 0.1), student[0].weight.clone()
    student(X).square().mean().backward()
    idle.step(), own.step()
    assert not before.equal(student[0].weight)


@pytest.mark.parametrize("flow", SHARING)
@pytest.mark.parametrize("remedy", [None, "another optimizer", "freezing"])
def test_learned_scales_need_an_optimizer(flow, remedy):
    optimizer = torch.optim.Adam((model := net()).parameters())
    prepared = SHARING[flow](model)
    gains = [p for name, p in prepared.named_parameters() if name.endswith("log_gain")]
    if remedy is None:
        with pytest.raises(RuntimeError, match=r"no optimizer holds.*learn_scale"):
            step(prepared, optimizer)
        return
    for gain in gains:
        gain.requires_grad_(remedy != "freezing")
    other = torch.optim.Adam(gains if remedy != "freezing" else net().parameters())
    step(prepared, optimizer), other.step()
    assert any(gain.any() for gain in gains) == (remedy != "freezing")
