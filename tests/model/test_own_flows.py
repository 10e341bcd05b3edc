import copy
import math
import pickle

import pytest
import torch
import torch.ao.quantization as ao
from helpers import (
    OBSERVERS,
    Tied,
    assert_same_bits,
    first_output,
    label,
    mlp,
    optimal,
    relative_error,
    snapshot,
    train,
)
from torch import nn
from transformers.pytorch_utils import Conv1D

import nuq_observers as nuq
from nuq_observers.adapters import eager

WEIGHTS = nuq.qconfig(optimal(group_size=8))
BOTH = nuq.qconfig(optimal(group_size=8), optimal(bits=6))


class Doubled(nn.Linear):
    def forward(self, features):
        return super().forward(features) * 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, kdim=4, vdim=4, batch_first=True)

    def forward(self, x):
        return self.attention(x, key=x[..., :4], value=x[..., 4:])


LAYERS = {
    "Linear": (lambda: nn.Linear(20, 6), (5, 20)),
    "subclass": (lambda: Doubled(20, 6), (5, 20)),
    "Conv1d": (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect"), (2, 4, 9)),
    "Conv2d": (lambda: nn.Conv2d(4, 6, 3, groups=2, bias=False), (2, 4, 6, 6)),
    "Conv3d": (lambda: nn.Conv3d(2, 3, 2), (2, 2, 4, 4, 4)),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (2, 4, 5, 5)),
    "Conv1D": (lambda: Conv1D(6, 20), (5, 20)),
    "LSTM": (lambda: nn.LSTM(8, 6, 2, bidirectional=True), (5, 3, 8)),
    "GRUCell": (lambda: nn.GRUCell(8, 6), (5, 8)),
    "attention": (Attention, (3, 5, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), (3, 5, 8)),
}
every_layer = pytest.mark.parametrize(("build", "shape"), LAYERS.values(), ids=LAYERS)


def packed_names(model):
    return [
        name for name, module in model.named_modules() if isinstance(module, nuq.nn.PackedLayer)
    ]


@every_layer
@pytest.mark.parametrize("config", [WEIGHTS, BOTH], ids=["weights", "both"])
def test_the_shipped_model_is_the_trained_one(build, shape, config, tmp_path):
    model, x = build(), torch.randn(shape)
    prepared = train(nuq.prepare_qat(model, config), torch.randn(4, *shape)).eval()
    assert dict(prepared.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    converted = nuq.convert(prepared)
    assert all(parameter.dim() == 1 for parameter in converted.parameters())
    nuq.save(converted, tmp_path / "model")
    with torch.device("meta"):
        empty = build().eval()
    # Torch picks its matmul by which operands need gradients, so these must match too.
    expected = first_output(prepared.requires_grad_(False)(x.requires_grad_()))
    for shipped in (
        converted,
        nuq.load(empty, tmp_path / "model"),
        pickle.loads(pickle.dumps(converted)),
    ):
        assert_same_bits(first_output(shipped(x)), expected)
        with torch.no_grad():  # Attention and recurrent layers take other paths here.
            torch.testing.assert_close(first_output(shipped(x)), expected)


@every_layer
def test_post_training_quantization(build, shape):
    model, x = build().eval(), torch.randn(shape)
    before, prepared = snapshot(model), nuq.prepare(model, BOTH)
    assert torch.equal(first_output(prepared(x)), first_output(model(x)))
    converted, in_one_call = (
        nuq.convert(prepared),
        nuq.quantize_model(model, BOTH, [x], error_feedback=False, progress=False),
    )
    assert (
        0
        < relative_error(first_output(converted(x)).detach(), first_output(model(x)).detach())
        < 0.03
    )
    torch.testing.assert_close(in_one_call.state_dict(), converted.state_dict())
    assert snapshot(model) == before
    for name, weight in model.named_parameters():
        owner, _, key = name.rpartition(".")
        assert (
            relative_error(
                getattr(converted.get_submodule(owner), key).detach(), weight.detach() + 1e-30
            )
            < 0.02
            or not weight.any()
        )


@pytest.mark.parametrize("factory", OBSERVERS, ids=label)
@pytest.mark.parametrize(
    "options",
    [{}, {"axis": -1}, {"group_size": 8, "clip": "mse"}, {"rounding": "stochastic"}],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_weights_equal_the_fake_quantized_ones(factory, options, dtype):
    config, batches = (
        nuq.qconfig(*[factory.with_args(**options)] * 2),
        torch.randn(5, 8, 16, dtype=dtype),
    )
    prepared = train(nuq.prepare_qat(mlp().to(dtype), config), batches[1:])
    converted = nuq.convert(prepared)
    assert_same_bits(converted(batches[0]), prepared.eval()(batches[0]))
    assert_same_bits(converted[0].weight, prepared[0].weight_fake_quant(prepared[0].weight))


def test_axis_zero_means_output_channels_for_transposed_weights():
    layer = nn.ConvTranspose1d(4, 6, 8, groups=2, bias=False)
    sizes = 10.0 ** torch.arange(6)
    layer.weight.data = (layer.weight.data.view(2, 2, 3, 8).sign() * sizes.view(2, 1, 3, 1)).view(
        4, 3, 8
    )
    config = nuq.qconfig(optimal(axis=0, clip="max"))
    assert torch.equal(nuq.convert(nuq.prepare(layer, config)).packed().scale, sizes)


def test_packed_sequences_padding_masks_and_keywords():
    lstm, x = nn.LSTM(4, 4), nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    quantized = nuq.quantize_model(lstm, BOTH, [{"input": x}], progress=False)
    assert relative_error(quantized(x)[0].data.detach(), lstm(x)[0].data.detach()) < 0.02

    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1
    ).eval()
    batch = {
        "src": torch.randn(2, 3, 8),
        "src_key_padding_mask": torch.tensor([[0, 0, 1], [0, 0, 0]]).bool(),
    }
    quantized = nuq.quantize_model(encoder, BOTH, batch, progress=False)
    assert relative_error(quantized(**batch)[1].detach(), encoder(**batch)[1].detach()) < 0.02


def test_skip_and_mappings():
    model = nn.Sequential(mlp(), mlp(), nn.Embedding(4, 8))

    def chosen(config, **options):
        return packed_names(nuq.convert(nuq.prepare(model, config, **options)))

    assert chosen(WEIGHTS) == ["0.0", "0.2", "1.0", "1.2"]
    assert chosen(WEIGHTS, skip=["0", "*.2"]) == ["1.0"]
    assert chosen(ao.QConfigMapping().set_global(WEIGHTS).set_module_name("1", None)) == [
        "0.0",
        "0.2",
    ]
    assert chosen(ao.QConfigMapping().set_object_type(nn.Embedding, WEIGHTS)) == ["2"]
    assert chosen(ao.QConfigMapping().set_module_name_regex(r".\.0", WEIGHTS)) == ["0.0", "1.0"]


def test_a_weight_tied_to_a_float_layer_stays_float():
    with pytest.warns(UserWarning, match="stay float: 'head'"):
        quantized = nuq.quantize_model(Tied(), WEIGHTS, progress=False)
    assert packed_names(quantized) == ["first"] and quantized.second is quantized.first
    assert quantized.head.weight is quantized.embed.weight


def test_tied_weights_that_would_differ_are_refused():
    mapping = (
        ao.QConfigMapping()
        .set_global(WEIGHTS)
        .set_module_name("embed", nuq.qconfig(optimal(bits=2)))
    )
    with pytest.raises(ValueError, match="'embed' and 'head' share a weight"):
        nuq.prepare(Tied(), mapping)


def test_an_unsupported_layer_is_not_skipped_silently():
    with pytest.warns(UserWarning, match="stay float: '1'.*not supported"):
        nuq.prepare(nn.Sequential(nn.Linear(2, 2), nn.Bilinear(2, 2, 2)), WEIGHTS)


def test_inplace_keeps_the_object_and_the_users_hooks():
    model, calls = mlp(), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    assert nuq.convert(nuq.prepare(model, WEIGHTS, inplace=True), inplace=True) is model
    model(torch.randn(1, 16))
    assert calls == [1] and packed_names(model) == ["0", "2"]


def test_the_result_shares_no_tensor_with_the_original():
    model = mlp()
    before = snapshot(model)
    for parameter in nuq.quantize_model(model, WEIGHTS, progress=False).parameters():
        parameter.data += 1
    assert snapshot(model) == before


def test_casting_a_converted_model_keeps_its_precision():
    converted = nuq.quantize_model(mlp(), BOTH, torch.randn(8, 16), progress=False)
    cast = copy.deepcopy(converted).half()
    torch.testing.assert_close(
        dict(cast.named_buffers()), dict(converted.named_buffers()), rtol=0, atol=0
    )
    assert torch.equal(cast[0].weight, converted[0].weight.half())
    assert cast(torch.randn(2, 16).half()).dtype is torch.float16


def test_a_converted_model_compiles_whole():
    converted, x = (
        nuq.quantize_model(mlp(), BOTH, torch.randn(8, 16), progress=False),
        torch.randn(2, 16),
    )
    assert torch.equal(
        torch.compile(converted, fullgraph=True, backend="aot_eager")(x), converted(x)
    )


def test_a_converted_state_dict_must_have_the_same_width():
    four, other, eight = (
        nuq.quantize_model(mlp(), nuq.qconfig(optimal(bits=b)), progress=False) for b in (4, 4, 8)
    )
    four.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="8 bits, but the layer has 4"):
        four.load_state_dict(eight.state_dict())
    assert torch.equal(four[0].weight, other[0].weight)


@pytest.mark.parametrize("prepare", [nuq.prepare, nuq.prepare_qat])
def test_a_branch_that_never_ran_is_named(prepare):
    prepared = prepare(mlp(), BOTH)
    prepared[0](torch.randn(2, 16))
    before = snapshot(prepared)
    with pytest.raises(RuntimeError, match="layer '2'.*no data.*skip="):
        nuq.convert(prepared, inplace=True)
    assert snapshot(prepared) == before


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, r"layer '2': weight has a non-finite.*nan at \(1, 3\)"),
        ({"calibration": []}, ValueError, "calibration data is empty"),
        (
            {"calibration": [torch.ones(1, 16), torch.ones(3)]},
            ValueError,
            "rejected calibration batch 2",
        ),
        ({"qconfig": BOTH}, RuntimeError, "layer '0'.*no data"),
        ({"qconfig": nuq.OptimalObserver}, TypeError, "QConfig or a QConfigMapping"),
        ({"qconfig": ao.default_qconfig}, TypeError, "MinMaxObserver"),
        ({"qconfig": nuq.qconfig(optimal(axis=2))}, ValueError, "axis must be 0 or 1, got 2"),
        ({"qconfig": ao.QConfigMapping().set_module_name("7", WEIGHTS)}, ValueError, "names '7'"),
        ({"skip": ["*"]}, ValueError, "no layer was selected"),
        ({"skip": ["haed"]}, ValueError, "'haed' matches no module"),
    ],
)
def test_errors_leave_the_model_intact(arguments, error, message):
    model = mlp()
    model[2].weight.data[1, 3] = math.nan
    before = snapshot(model)
    with pytest.raises(error, match=message):
        nuq.quantize_model(model, **{"qconfig": WEIGHTS, **arguments}, inplace=True, progress=False)
    assert snapshot(model) == before


def test_steps_out_of_order():
    prepared = nuq.prepare(mlp(), WEIGHTS)
    for call, message in (
        (lambda: nuq.convert(mlp()), "call nuq.prepare"),
        (lambda: nuq.prepare(prepared, WEIGHTS), "already prepared"),
        (lambda: nuq.prepare(nuq.convert(prepared), WEIGHTS), "already quantized"),
        (
            lambda: nuq.prepare(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), WEIGHTS),
            "parametrization",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_progress_bars(capsys):
    nuq.quantize_model(mlp(), BOTH, torch.randn(3, 2, 16).unbind())
    shown = capsys.readouterr().err
    assert "Calibrating: 100%" in shown and "Quantizing: 100%" in shown


def test_a_plan_for_one_layer_counts_the_inputs_of_those_tied_to_it():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    model[2].weight = model[0].weight
    prepared = nuq.prepare(model, nuq.qconfig(nuq.OptimalObserver.with_args(bits=3)))
    prepared(torch.randn(64, 16) * torch.logspace(-1, 1, 16))
    planned = eager.plan(prepared, only=["2"]).layers["2"].weights["weight"]
    assert planned.dequantize().equal(nuq.convert(prepared)[2].weight)
