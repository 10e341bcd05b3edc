"""Torch's own flows, for a user who sets no option."""

import copy
import pickle

import pytest
import torch
import torch.ao.quantization as ao
from helpers import assert_same_bits
from torch import nn
from torch.ao.quantization.quantize_fx import prepare_qat_fx

import nuq_observers as nuq

APOT = nuq.APoTObserver
X = torch.linspace(-9, 9, 1536).view(8, 3, 8, 8).square().sin()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stub, self.join = ao.QuantStub(), torch.ao.nn.quantized.FloatFunctional()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(288, 4)

    def forward(self, x):
        x = self.body(self.stub(x))
        return self.head(self.join.cat([x, x + 1], 1))


def eager(model, qconfig, prepare=ao.prepare_qat):
    (model := copy.deepcopy(model)).qconfig = qconfig
    return prepare(model)


def fx(model, qconfig):
    mapping = ao.QConfigMapping().set_global(qconfig)
    return prepare_qat_fx(copy.deepcopy(model), mapping, (X,), backend_config=nuq.backend_config())


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(X).square().mean().backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("flow", [eager, fx])
@pytest.mark.parametrize("halves", [(APOT, APOT), (None, APOT), (APOT, None)])
def test_bare_observers_train_quantized(flow, halves):
    model = Net()
    bare, wrapped = (trained(flow(model, nuq.qconfig(*halves, qat=on))) for on in (False, True))
    assert_same_bits(bare(X), wrapped(X))
    torch.testing.assert_close(nuq.convert(bare)(X), wrapped(X))  # FX folds the BatchNorm.
    assert not torch.allclose(bare(X), trained(model)(X), atol=1e-3)


def test_so_do_those_of_a_plain_qconfig_and_they_pickle():
    model = Net()
    bare = trained(eager(model, ao.QConfig(activation=APOT, weight=APOT)))
    wrapped = trained(eager(model, nuq.qconfig(APOT, APOT, qat=True)))
    assert_same_bits(pickle.loads(pickle.dumps(bare))(X), wrapped(X))


def test_in_ptq_they_still_round_nothing():
    model = Net()
    assert_same_bits(eager(model, nuq.qconfig(APOT, APOT), ao.prepare)(X), model(X))


def test_the_state_of_bare_observers_loads():
    source, target = (eager(Net(), nuq.qconfig(APOT, APOT)) for _ in range(2))
    for layer in list(source.modules()):  # As release 0.2 prepared it.
        for name, child in layer.named_children():
            if isinstance(child, nuq.FakeQuantize):
                layer._modules[name] = child.activation_post_process
    source(X)
    target.load_state_dict(source.state_dict())
    for name in ("head.activation_post_process", "stub.activation_post_process"):
        levels = (model.get_submodule(name).calculate_levels() for model in (source, target))
        torch.testing.assert_close(*levels)


@pytest.mark.parametrize("prepare", [ao.prepare, ao.prepare_qat])
def test_sync_batch_norm_after_prepare(prepare):
    plain = eager(Net(), nuq.qconfig(APOT, APOT), prepare)
    swapped = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    swapped = nn.SyncBatchNorm.convert_sync_batchnorm(swapped)
    assert_same_bits(*(nuq.convert(trained(model))(X) for model in (swapped, plain)))


def test_a_swap_that_loses_the_hook_is_named():
    model, norm = eager(Net(), nuq.qconfig(APOT, APOT)), nn.GroupNorm(2, 4)
    norm.activation_post_process = model.body[1].activation_post_process
    model.body[1] = norm
    with pytest.raises(RuntimeError, match="layer 'body.1'.*swapped for another after prepare"):
        nuq.convert(trained(model))


@pytest.mark.parametrize("flow", [eager, fx])
def test_a_fused_batch_norm_may_start_at_zero(flow):
    nn.init.zeros_((model := Net()).body[1].weight)
    fused = ao.fuse_modules_qat(model, [["body.0", "body.1"]]) if flow is eager else model
    prepared = trained(flow(fused, nuq.qconfig(APOT.with_args(axis=0))))
    assert prepared(X).isfinite().all() and not model.body[1].weight.any()
