import copy
import io

import pytest
import torch
from helpers import (
    Residual,
    Tied,
    assert_same_bits,
    float_matrices,
    mlp,
    optimal,
    relative_error,
    run_python,
)
from torch import nn
from torchao.quantization import pt2e, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import nuq_observers as nuq

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:The tensor attr")
activations = pytest.mark.parametrize(
    "activation", [None, optimal(bits=6)], ids=["weights", "both"]
)


def exported(model, x):
    return torch.export.export(model, (x,)).module()


def quantizer(activation=None, qat=False):
    return nuq.pt2e.NonUniformQuantizer(nuq.qconfig(optimal(axis=0), activation, qat=qat))


def assert_only_packed(model):
    kinds = pt2e.ObserverBase | nuq.NonUniformObserverBase | nuq.FakeQuantize
    assert not float_matrices(model) and not any(isinstance(m, kinds) for m in model.modules())


@activations
def test_ptq(activation):
    model, x = Residual().eval(), torch.randn(8, 3, 6, 6)
    expected = model(x)
    prepared = prepare_pt2e(exported(model, x), quantizer(activation))
    prepared(x)
    with pytest.raises(ValueError, match="convert_pt2e"):
        nuq.convert(prepared)
    converted = convert_pt2e(prepared)
    assert_only_packed(converted)
    assert 0 < relative_error(converted(x), expected) < 0.02
    torch.export.save(torch.export.export(converted, (x,)), file := io.BytesIO())
    assert_same_bits(torch.export.load(file).module()(x), converted(x))


@activations
def test_qat(activation):
    x = torch.randn(8, 3, 6, 6)
    prepared = prepare_qat_pt2e(exported(Residual(), x), quantizer(activation, qat=True))
    optimizer, losses = torch.optim.SGD(prepared.parameters(), 0.1), []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(prepared(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    pt2e.move_exported_model_to_eval(prepared).apply(pt2e.disable_observer)
    expected, converted = prepared(x), convert_pt2e(prepared)
    assert_only_packed(converted)
    torch.testing.assert_close(converted(x), expected)


@pytest.mark.parametrize(
    "build", [lambda: nn.LSTM(8, 8), lambda: nn.TransformerEncoderLayer(8, 2, 16)]
)
def test_it_gives_the_weights_of_our_own_flow(build):
    model, x = build().eval(), torch.randn(4, 2, 8)
    expected = nuq.quantize_model(model, quantizer().qconfig, progress=False)(x)
    converted = convert_pt2e(prepare_pt2e(exported(model, x), quantizer()))
    assert_only_packed(converted)
    torch.testing.assert_close(converted(x), expected)


def test_what_stays_float_is_named():
    with pytest.warns(UserWarning, match="stay float: '.*weight'.*tied"):
        prepare_pt2e(exported(Tied(), torch.arange(20)), quantizer())
    with pytest.raises(ValueError, match="no linear"):
        prepare_pt2e(exported(nn.ReLU(), torch.ones(2)), quantizer())


def test_quantize_():
    model = mlp()
    expected = nuq.quantize_model(model, nuq.qconfig(optimal(bits=3, group_size=8)), progress=False)
    quantize_(model, nuq.pt2e.NonUniformWeightConfig(bits=3, group_size=8))
    assert_same_bits(model[2].weight, expected[2].weight)
    assert not float_matrices(model)


def test_missing_extras_give_the_install_command():
    code = """
import sys, nuq_observers as nuq
sys.modules["torchao"] = sys.modules["transformers"] = None
for name in ("pt2e", "hf"):
    try: getattr(nuq, name)
    except ImportError as error: print(error)
"""
    printed = run_python(code).stdout
    assert "pip install torchao" in printed and "pip install transformers" in printed


def test_weights_that_no_operator_takes_directly_are_named():
    class Hidden(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                x = self[0](x)
            return self[2](x @ self[1].weight.T)

    model = Hidden(*(nn.Linear(4, 4) for _ in range(3)))
    with pytest.warns(UserWarning, match="stay float: '0.weight', '1.weight', because"):
        prepare_pt2e(exported(model, torch.ones(2, 4)), quantizer())


@pytest.mark.parametrize("frozen", [(), (4,), (1, 4)], ids=str)
def test_qat_keeps_batch_norm_and_ends_in_eval(frozen):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, eps=0.3, momentum=0.5), nn.ReLU()),
        *(nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4, eps=0.1)),
    )
    nn.init.zeros_(model[1].weight[:1])
    for index in frozen:
        model[index].eval()
    # With one scale for the tensor, only the eager flow would fold its channels into the weight.
    x, qconfig = torch.randn(8, 3, 6, 6), nuq.qconfig(optimal(axis=0), optimal(bits=6, axis=1))
    eager = nuq.prepare_qat(model, qconfig)
    for quantizer in (m for m in eager.modules() if isinstance(m, nuq.FakeQuantize)):
        quantizer.train()
    graph = prepare_qat_pt2e(exported(model, x), nuq.pt2e.NonUniformQuantizer(qconfig))
    for step in range(4):
        torch.testing.assert_close(graph(x * (step + 1)), eager(x * (step + 1)))
        if step == 1 and len(frozen) < 2:  # Validation changes nothing.
            pt2e.move_exported_model_to_eval(graph)
            torch.testing.assert_close(graph(x * 50), copy.deepcopy(eager).eval()(x * 50))
            pt2e.move_exported_model_to_train(graph)
    converted, expected = convert_pt2e(graph), eager.eval()(x + 1)
    torch.testing.assert_close(converted(x + 1), expected)
    torch.testing.assert_close(pt2e.move_exported_model_to_eval(converted)(x + 1), expected)
    torch.export.save(torch.export.export(converted, (x,)), file := io.BytesIO())
    torch.testing.assert_close(torch.export.load(file).module()(x + 1), expected)


def test_qat_keeps_the_rate_of_dropout_and_ends_it():
    class Dropping(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            attended = nn.functional.scaled_dot_product_attention(y, y, y, dropout_p=0.5)
            return nn.functional.dropout(y, 0.1, self.training), attended

    x = torch.randn(2, 64, 16)
    graph = prepare_qat_pt2e(exported(Dropping(16, 16), x), quantizer())
    pt2e.move_exported_model_to_train(pt2e.move_exported_model_to_eval(graph))
    assert 0.05 < (graph(x)[0] == 0).float().mean() < 0.15
    assert not graph(x)[1].equal(graph(x)[1])
    converted = convert_pt2e(graph)
    torch.testing.assert_close(converted(x), converted(x))
