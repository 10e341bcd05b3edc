"""Models prepared by torch.ao's own eager functions."""

import pickle

import pytest
import torch
import torch.ao.quantization as ao
from helpers import assert_same_bits, mlp, optimal, relative_error, snapshot, train
from torch import nn

import nuq_observers as nuq

FUSIONS = [["conv", "norm", "relu"], ["hidden", "hidden_relu"]]
APOT = nuq.FakeQuantize.with_args(observer=nuq.APoTObserver, b=4, k=2)
QAT_CONFIGS = {
    "tagged": nuq.qconfig(optimal(group_size=8), optimal(momentum=0.1), qat=True),
    "plain": ao.QConfig(activation=APOT, weight=APOT.with_args(group_size=8)),
    "weights only": nuq.qconfig(optimal(axis=0), qat=True),
    "torch's activations": nuq.qconfig(optimal(axis=0), ao.FakeQuantize, qat=True),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stub, self.add = ao.QuantStub(), torch.ao.nn.quantized.FloatFunctional()
        self.conv, self.norm, self.relu = (
            nn.Conv2d(3, 8, 3, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(),
        )
        self.hidden, self.hidden_relu = nn.Linear(8, 8), nn.ReLU()
        self.layer_norm, self.head, self.squash = nn.LayerNorm(8), nn.Linear(8, 4), nn.Tanh()

    def forward(self, x):
        x = self.relu(self.norm(self.conv(self.stub(x)))).mean((2, 3))
        x = self.add.add(x, self.hidden_relu(self.hidden(x)))
        return self.squash(self.head(self.layer_norm(x)))


def with_qconfig(model, config):
    model.qconfig = config
    return model


def images(count):
    return torch.randn(count, 16, 3, 6, 6)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("config", QAT_CONFIGS.values(), ids=QAT_CONFIGS)
def test_qat(config, fused, tmp_path):
    def build():
        return ao.fuse_modules_qat(Net(), FUSIONS) if fused else Net()

    prepared = train(ao.prepare_qat(with_qconfig(build(), config)), images(6)).eval()
    prepared.apply(ao.disable_observer)
    converted, x = nuq.convert(prepared), images(1)[0]
    shown = []
    prepared.conv.weight_fake_quant.register_forward_hook(lambda _, args, out: shown.append(out))
    torch.testing.assert_close(converted(x), prepared(x))
    assert_same_bits(converted.conv.weight, shown[0])
    assert converted.conv.packed().scale.shape in [(8,), (8, 4)]
    assert not any(
        isinstance(m, ao.ObserverBase | ao.FakeQuantizeBase) for m in converted.modules()
    )
    assert all(parameter.dim() == 1 for parameter in converted.parameters())

    nuq.save(converted, tmp_path / "model")
    for fresh in (build(), Net()):
        assert_same_bits(nuq.load(fresh.eval(), tmp_path / "model")(x), converted(x))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        nuq.qconfig(optimal(bits=6, axis=0), optimal(bits=6)),
        nuq.qconfig(optimal(bits=6, axis=0)),
        ao.QConfig(activation=nuq.OptimalObserver, weight=nuq.ALQObserver),
    ],
    ids=["both", "weights only", "bare classes"],
)
def test_ptq(config, fused, tmp_path):
    model, batches = Net().eval(), images(4)
    prepared = ao.prepare(with_qconfig(ao.fuse_modules(model, FUSIONS) if fused else model, config))
    for batch in batches:
        prepared(batch)
    converted, x = nuq.convert(prepared), batches[0]
    assert isinstance(converted.conv, nuq.nn.PackedLayer) and isinstance(
        converted.head, nuq.nn.PackedLayer
    )
    assert 0 < relative_error(converted(x).detach(), model(x).detach()) < 0.06
    nuq.save(converted, tmp_path / "model")
    assert_same_bits(nuq.load(Net().eval(), tmp_path / "model")(x), converted(x))


def test_stock_flows_quantize_outputs_and_ours_inputs():
    config, x = nuq.qconfig(optimal(), optimal(bits=2)), torch.randn(50, 16)
    for prepared, distinct in (
        (ao.prepare(with_qconfig(mlp(), config)), False),
        (nuq.prepare(mlp(), config), True),
    ):
        pickle.loads(pickle.dumps(prepared))(x)
        prepared(x)
        assert (len(nuq.convert(prepared)(x)[:, 0].unique()) > 4) == distinct


@pytest.mark.parametrize(
    "layer", [lambda: nn.Linear(6, 6), lambda: nn.Conv2d(3, 3, 1)], ids=["Linear", "Conv2d"]
)
@pytest.mark.parametrize("config", QAT_CONFIGS.values(), ids=QAT_CONFIGS)
@pytest.mark.parametrize(
    ("prepare", "reference"),
    [(ao.prepare, False), (ao.prepare, True), (ao.prepare_qat, False), (nuq.prepare_qat, False)],
)
def test_stock_convert_refuses(prepare, config, layer, reference):
    model = nn.Sequential(layer())
    prepared = (
        prepare(model, config)
        if prepare is nuq.prepare_qat
        else prepare(with_qconfig(model, config))
    )
    prepared(images(1)[0])
    before = snapshot(prepared)
    with pytest.raises(RuntimeError, match="nuq.convert"):
        ao.convert(prepared, is_reference=reference)
    assert snapshot(prepared) == before


def test_a_layer_that_stock_qat_left_out_stays_as_it_was_trained():
    model = with_qconfig(nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(5, 5)), QAT_CONFIGS["tagged"])
    prepared, x = train(ao.prepare_qat(model), torch.randn(2, 3, 4, 5)).eval(), torch.randn(3, 4, 5)
    with pytest.warns(UserWarning, match="stay float: '0'.*nuq.prepare_qat covers them"):
        assert torch.equal(nuq.convert(prepared)(x), prepared(x))
