import copy
import pickle

import pytest
import torch
import torch.ao.quantization as ao
from helpers import (
    Residual,
    assert_same_bits,
    float_matrices,
    mlp,
    optimal,
    relative_error,
    snapshot,
    train,
)
from torch import nn
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx, prepare_qat_fx
from transformers.pytorch_utils import Conv1D

import nuq_observers as nuq

pytestmark = pytest.mark.filterwarnings("ignore:QConfig .*must specify")
X = torch.randn(16, 3, 6, 6, generator=torch.Generator().manual_seed(0))
activations = pytest.mark.parametrize(
    "activation", [None, optimal(bits=6)], ids=["weights", "both"]
)


def mapping(activation, qat=False):
    return ao.QConfigMapping().set_global(nuq.qconfig(optimal(axis=0), activation, qat=qat))


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@activations
@pytest.mark.parametrize("ours", [True, False], ids=["our backend", "native backend"])
@pytest.mark.parametrize("inplace", [False, True])
def test_ptq(activation, ours, inplace, tmp_path):
    def prepare(model):
        backend = nuq.backend_config() if ours else None
        return prepare_fx(model, mapping(activation), (X,), backend_config=backend)

    model = Residual().eval()
    expected, prepared = model(X), prepare(model)
    prepared(X)
    converted = nuq.convert(prepared, inplace=inplace)
    assert (converted is prepared) == inplace
    assert not float_matrices(converted) and count(converted, nuq.nn.PackedLayer) == 5
    assert bool(count(converted, nuq.nn.ActivationQuantizer)) == (activation is not None)
    assert not count(converted, ao.ObserverBase)
    assert 0 < relative_error(converted(X), expected) < 0.02
    assert_same_bits(model(X), expected)  # prepare_fx shares its layers with the source.

    nuq.save(converted, tmp_path / "model")
    assert_same_bits(nuq.load(prepare(Residual().eval()), tmp_path / "model")(X), converted(X))
    assert_same_bits(copy.deepcopy(converted)(X), converted(X))
    with pytest.raises(ValueError, match="FX model"):
        nuq.load(Residual(), tmp_path / "model")


@activations
def test_qat(activation):
    prepared = prepare_qat_fx(
        Residual(), mapping(activation, True), (X,), backend_config=nuq.backend_config()
    )
    train(prepared, [X] * 4).eval()
    before, converted = snapshot(prepared), nuq.convert(prepared)
    assert snapshot(prepared) == before
    assert not float_matrices(converted) and not count(converted, nn.BatchNorm2d)
    torch.testing.assert_close(converted(X), prepared(X))


def test_qconfigs_by_name_type_and_regex():
    model = nn.Sequential(nn.Embedding(10, 16), *mlp(), nn.Linear(4, 4)).eval()
    configs = mapping(None).set_module_name("1", None).set_module_name("2", None)
    configs.set_module_name_regex("[4]", nuq.qconfig(optimal(bits=2)))
    tokens = torch.arange(10)
    converted = nuq.convert(prepare_fx(copy.deepcopy(model), configs, (tokens,)))
    assert float_matrices(converted) == ["0.weight", "1.0.weight"]
    assert [converted.get_submodule(name).packed().bits for name in "34"] == [4, 2]
    configs.set_object_type(nn.Embedding, nuq.qconfig(optimal(group_size=8)))
    assert float_matrices(nuq.convert(prepare_fx(model, configs, (tokens,)))) == ["1.0.weight"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm, self.gru = nn.Conv1d(5, 5, 1), nn.LSTM(8, 8), nn.GRU(8, 8)
        self.attention, self.norm = nn.MultiheadAttention(8, 2), nn.LayerNorm(8)
        self.head = self.alias = nn.Linear(8, 8)

    def forward(self, x):
        x = self.gru(self.lstm(self.conv(x))[0])[0]
        return self.alias(self.head(self.norm(self.attention(x, x, x)[0])))


@activations
def test_layers_that_torchs_own_qat_leaves_out(activation):
    x, backend = torch.randn(3, 5, 8), nuq.backend_config()
    custom = ao.fx.custom_config.PrepareCustomConfig()
    prepared = prepare_qat_fx(Recurrent(), mapping(activation, True), (x,), custom, backend)
    converted = nuq.convert(train(prepared, [x] * 3).eval())
    assert not float_matrices(converted)
    torch.testing.assert_close(converted(x), prepared(x))


def test_a_weight_that_the_graph_hides_is_named():
    prepared = prepare_fx(
        nn.Sequential(Conv1D(4, 4), nn.Linear(4, 4)).eval(), mapping(None), (torch.ones(1, 4),)
    )
    with pytest.warns(UserWarning, match="stay float: '0.weight'.*nuq.prepare covers"):
        nuq.convert(prepared)


@activations
@pytest.mark.parametrize("qat", [False, True])
def test_stock_convert_fx_refuses(activation, qat):
    prepare = prepare_qat_fx if qat else prepare_fx
    prepared = prepare(mlp().train(qat), mapping(activation, qat), (x := torch.randn(4, 16),))
    prepared(x)
    with pytest.raises(RuntimeError, match="nuq.convert"):
        convert_fx(prepared)


# torch.ao's eager functions, with our mappings


@pytest.mark.filterwarnings("ignore:these layers stay float.*not supported")
@activations
@pytest.mark.parametrize("fused", [False, True])
def test_stock_eager_convert_equals_ours(activation, fused):
    model = Residual().eval()
    model = ao.fuse_modules(model, ["stem.0", "stem.1", "stem.2"]) if fused else model
    model.qconfig = nuq.qconfig(optimal(axis=0), activation)
    prepared = ao.prepare(model)
    prepared(X)
    stock = ao.convert(prepared, mapping=nuq.module_mappings())
    assert float_matrices(stock) == ["mix"] and not count(stock, ao.ObserverBase)
    assert_same_bits(stock(X), nuq.convert(prepared)(X))


@activations
def test_stock_eager_qat_covers_every_layer(activation):
    model, x = (
        nn.Sequential(Recurrent(), Conv1D(6, 8), nn.ConvTranspose1d(5, 2, 2)),
        torch.randn(3, 5, 8),
    )
    del model[0].alias
    model[0].alias = nn.Identity()
    model.qconfig = nuq.qconfig(optimal(axis=0), activation, qat=True)
    prepared = train(ao.prepare_qat(model, nuq.qat_module_mappings()), [x] * 3).eval()
    for converted in (nuq.convert(prepared), ao.convert(prepared, nuq.module_mappings())):
        assert not float_matrices(converted)
        assert_same_bits(pickle.loads(pickle.dumps(converted))(x), prepared(x))


def test_stock_convert_keeps_aliases_and_a_norms_observer():
    model = nn.Sequential(shared := nn.Linear(8, 8), nn.LayerNorm(8), shared).eval()
    model.qconfig = nuq.qconfig(optimal(), optimal())
    (prepared := ao.prepare(model))(x := torch.randn(9, 8))
    stock = ao.convert(prepared, nuq.module_mappings())
    assert stock[0].weight_packed is stock[2].weight_packed
    assert_same_bits(stock(x), nuq.convert(prepared)(x))
