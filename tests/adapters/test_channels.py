"""Channels of unequal size, in the flows where a quantizer undoes its units itself."""

import copy
import io

import pytest
import torch
import torch.ao.quantization as ao
from helpers import assert_same_bits, optimal, train
from torch import nn
from torch.ao.quantization.quantize_fx import prepare_fx, prepare_qat_fx
from torch.nn import functional as F
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import nuq_observers as nuq
from nuq_observers.compat import APoTFakeQuantize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:The tensor attr")
SIZES = torch.logspace(-1.5, 1.5, 8)
APOT = nuq.FakeQuantize.with_args(observer=nuq.APoTObserver, bits=4)
README = ao.QConfig(activation=APOT, weight=APOT.with_args(axis=0))
INPUTS = nuq.qconfig(None, optimal())


def along(vector, x):
    return vector.view(-1, *[1] * (x.dim() - 2))


def uneven(*shape):
    x = torch.randn(64, 8, *shape)
    return x * along(SIZES, x)


def worst_error(actual, expected):
    """That of the worst channel. One table for all would round the quiet ones to a constant."""
    actual, expected = (y.detach().transpose(0, 1).flatten(1) for y in (actual, expected))
    return ((actual - expected).std(1) / expected.std(1)).max().item()


def spreading(layer):
    """Its output channels get very different sizes."""
    for parameter in layer.parameters():
        parameter.data *= SIZES.view(-1, *[1] * (parameter.dim() - 1))
    return layer


def fused(is_qat):
    pair = nn.Sequential(spreading(nn.Conv2d(8, 8, 1, bias=False)), nn.ReLU()).train(is_qat)
    return (ao.fuse_modules_qat if is_qat else ao.fuse_modules)(pair, [["0", "1"]])


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.sum = spreading(nn.LayerNorm(8)), torch.ao.nn.quantized.FloatFunctional()

    def forward(self, x):
        return self.sum.add(self.norm(x), x * SIZES)


MODULES = {
    "LayerNorm": (lambda _: [spreading(nn.LayerNorm(8))], ()),
    "BatchNorm": (lambda _: [spreading(nn.BatchNorm2d(8))], (3, 3)),
    "GroupNorm": (lambda _: [nn.Conv2d(8, 8, 1), spreading(nn.GroupNorm(2, 8))], (3, 3)),
    "activation": (lambda _: [spreading(nn.BatchNorm2d(8)), nn.LeakyReLU(0.5)], (3, 3)),
    "fused": (lambda is_qat: [fused(is_qat)], (3, 3)),
    "FloatFunctional": (lambda _: [Sum()], ()),
}


@pytest.mark.parametrize("is_qat", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_outputs_in_eager_mode(name, is_qat):
    build, shape = MODULES[name]
    model, batches = nn.Sequential(*build(is_qat)).train(is_qat), torch.randn(4, 64, 8, *shape)
    model.qconfig = README
    prepared = (ao.prepare_qat if is_qat else ao.prepare)(model)
    for x in batches[:3]:
        prepared(x), model(x)
    converted, x = nuq.convert(prepared.eval()), batches[3]
    assert worst_error(converted(x), model.eval()(x)) < 0.5
    if is_qat:
        assert_same_bits(converted(x), prepared(x))


def test_a_stub_and_an_embedding():
    table = nn.Embedding.from_pretrained(uneven())
    stub = nn.Sequential(ao.QuantStub(), nn.Linear(8, 2))
    for model, x in ((nn.Sequential(table), torch.arange(64)), (stub, uneven())):
        model.qconfig = INPUTS
        (prepared := ao.prepare(model))(x)
        assert worst_error(nuq.convert(prepared)[0](x), model[0](x)) < 0.3


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("is_qat", [False, True])
def test_an_activation_that_serves_two_widths(is_qat, learns):
    shared = nn.LeakyReLU()
    model = nn.Sequential(spreading(nn.Linear(8, 8)), shared, nn.Linear(8, 1), shared)
    model.qconfig = nuq.qconfig(optimal(), APOT.with_args(learn_scale=learns))
    prepared = (ao.prepare_qat if is_qat else ao.prepare)(model.train(is_qat))
    for x in torch.randn(3, 64, 8):
        prepared(x)
    converted = nuq.convert(prepared)
    assert converted[1].activation_post_process.equalization is None
    assert converted(x).shape == (64, 1)


def test_other_channels_after_calibration_are_refused():
    model = nn.Sequential(spreading(nn.Linear(8, 8)), nn.LeakyReLU())
    model.qconfig = README
    (prepared := ao.prepare(model.eval()))(torch.randn(64, 8))
    for own in (nuq.convert(prepared), prepared.apply(ao.disable_observer)):
        with pytest.raises(ValueError, match="calibrated on 8 channels"):
            own[1](torch.randn(64, 1))


class Net(nn.Module):
    """The quiet channels matter as much as any, through a pool, a reshape and a mean."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1, groups=8, bias=False)
        self.pool, self.flat, self.head = nn.MaxPool2d(2), nn.Linear(8, 4), nn.Linear(8, 4)
        nn.init.ones_(self.conv.weight)
        for layer in (self.flat, self.head):
            layer.weight.data = torch.eye(8)[:4] / SIZES

    def forward(self, x):
        x = self.conv(x)
        return self.flat(torch.flatten(self.pool(x), 1)) + self.head(x.mean((2, 3)))


def by_fx(model, qconfig, is_qat):
    mapping, prepare = ao.QConfigMapping().set_global(qconfig), (prepare_fx, prepare_qat_fx)[is_qat]
    model = copy.deepcopy(model).train(is_qat)
    return prepare(model, mapping, (uneven(2, 2),), backend_config=nuq.backend_config())


def reloaded(model, x):
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    return torch.export.load(file).module()


@pytest.mark.parametrize("qconfig", [README, nuq.qconfig(optimal(axis=0), optimal())])
@pytest.mark.parametrize("is_qat", [False, True])
def test_fx(is_qat, qconfig, tmp_path):
    model, x = Net(), uneven(2, 2)
    prepared = by_fx(model, qconfig, is_qat)
    shapes = {key: tensor.shape for key, tensor in prepared.state_dict().items()}
    for _ in range(4):
        prepared(uneven(2, 2))
    converted = nuq.convert(prepared.eval())
    assert 0.05 < worst_error(converted(x), model(x)) < 0.5
    assert sum(isinstance(m, nuq.nn.PackedLayer) for m in converted.modules()) == 3
    if is_qat:
        assert_same_bits(converted(x), prepared(x))

    fresh = by_fx(model, qconfig, is_qat)
    nuq.save(converted, tmp_path / "model")
    assert_same_bits(nuq.load(fresh, tmp_path / "model")(x), converted(x))
    assert shapes.keys() == prepared.state_dict().keys()
    fresh.load_state_dict(prepared.state_dict())
    assert_same_bits(nuq.convert(fresh.eval())(x), converted(x))
    assert_same_bits(reloaded(converted, x)(x), converted(x))


@pytest.mark.parametrize("qconfig", [README, nuq.qconfig(optimal(axis=0), optimal())])
def test_fx_with_functions_and_a_concatenation(qconfig):
    class Joining(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.diag(SIZES))
            self.left, self.right = nn.Linear(8, 3), nn.Linear(8, 5)

        def forward(self, x):
            return F.linear(x, self.weight), torch.cat([self.left(x), self.right(x)], 1)

    model, x = Joining(), torch.randn(64, 8)
    (prepared := by_fx(model, qconfig, False))(x)
    spread, joined = (converted := nuq.convert(prepared))(x)
    assert sum(isinstance(m, nuq.nn.PackedLayer) for m in converted.modules()) == 3
    assert worst_error(spread, model(x)[0]) < 0.5 and len(joined.unique()) <= 16


@pytest.mark.parametrize("is_qat", [False, True])
def test_pt2e(is_qat):
    model, x = Net(), uneven(2, 2)

    def prepare():
        graph = torch.export.export(copy.deepcopy(model), (x,)).module()
        quantizer = nuq.pt2e.NonUniformQuantizer(nuq.qconfig(optimal(axis=0), optimal()))
        return (prepare_qat_pt2e if is_qat else prepare_pt2e)(graph, quantizer)

    prepared, fresh = prepare(), prepare()
    for _ in range(4):
        prepared(uneven(2, 2))
    fresh.load_state_dict(prepared.state_dict())
    expected = pt2e.move_exported_model_to_eval(prepared)(x) if is_qat else None
    converted = convert_pt2e(prepared)
    assert 0.05 < worst_error(converted(x), model(x)) < 0.4
    for other in (convert_pt2e(fresh), reloaded(converted, x)):
        assert_same_bits(other(x), converted(x))
    if is_qat:
        assert_same_bits(converted(x), expected)


@pytest.mark.parametrize("is_ours", [False, True])
def test_pytorchs_apot_fake_quantize_trains_what_is_converted(is_ours):
    model = nn.Sequential(spreading(nn.Linear(8, 8)))
    qconfig = ao.QConfig(activation=APoTFakeQuantize, weight=APoTFakeQuantize)
    model.qconfig = qconfig
    prepared = nuq.prepare_qat(model, qconfig) if is_ours else ao.prepare_qat(model)
    train(prepared, [x := uneven()], 0.0).eval().apply(ao.disable_observer)
    quantizer = prepared[0].activation_post_process
    assert quantizer.equalization is None
    torch.testing.assert_close(nuq.convert(prepared)(x), prepared(x))


def test_pytorchs_range_is_in_the_units_of_the_tensor():
    model = nn.Sequential(spreading(nn.Linear(8, 8)))
    model.qconfig = nuq.qconfig(None, nuq.APoTObserver)
    y = (prepared := ao.prepare(model))(torch.randn(256, 8))
    observer = prepared[0].activation_post_process
    assert 0.999 < observer.calculate_qparams(True)[0] / y.abs().max() < 2
    with pytest.raises(ValueError, match="before the first batch"):
        observer.max_val = 1


class Attention(nn.Module):
    """Its keys have a large mean, which the softmax ignores, and its values unequal sizes."""

    def __init__(self):
        super().__init__()
        self.first = nn.Identity()
        self.register_buffer("mean", 30 * torch.randn(2, 1, 4))

    def forward(self, x):
        x = self.first(x)
        heads = x.reshape(-1, 6, 2, 4).transpose(1, 2)
        values = (x * SIZES.to(x.dtype)).reshape(-1, 6, 2, 4).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads + self.mean, values)
        return mixed.transpose(1, 2).reshape(-1, 8)


PRODUCTS = ao.QConfigMapping().set_object_type(F.scaled_dot_product_attention, INPUTS)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model, x: nuq.prepare(model, PRODUCTS),
        lambda model, x: nuq.prepare_qat(model, PRODUCTS),
        lambda model, x: prepare_fx(model, PRODUCTS, (x,)),
        lambda model, x: prepare_qat_fx(model, PRODUCTS, (x,)),
    ],
    ids=["prepare", "prepare_qat", "prepare_fx", "prepare_qat_fx"],
)
def test_keys_and_values(prepare):
    model, (*batches, x) = Attention(), torch.randn(4, 32, 6, 8)
    prepared, fresh = prepare(model, x), prepare(model, x)
    for batch in batches:
        prepared(batch)
    converted = nuq.convert(prepared.eval())
    assert 0.05 < worst_error(converted(x), model(x)) < 0.35
    fresh.load_state_dict(prepared.state_dict())
    assert_same_bits(nuq.convert(fresh.eval())(x), converted(x))


def test_training_starts_from_the_units_of_keys_and_values():
    model, (*batches, x) = Attention(), torch.randn(4, 32, 6, 8)
    start = nuq.quantize_model(model, PRODUCTS, batches, progress=False)
    assert_same_bits(nuq.prepare_qat(model, PRODUCTS, start=start).eval()(x), start(x))
