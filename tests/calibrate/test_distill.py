"""`nuq.distill`."""

import copy

import pytest
import tiny
import torch
from helpers import Residual, Tied, assert_same_bits, mlp, optimal, relative_error, snapshot
from torch import nn

import nuq_observers as nuq

TWO = nuq.qconfig(optimal(bits=2, group_size=8))


def task(qconfig=TWO, dtype=torch.float32, **options):
    model, x = mlp().to(dtype), (torch.randn(17, 128, 16) + 1).to(dtype)
    batches = list(x[1:]) if options else None
    return model, nuq.quantize_model(model, qconfig, batches, progress=False, **options), x


def distilled(*arguments, **options):
    return nuq.distill(*arguments, **{"steps": 40, "progress": False} | options)


def layout(model):
    return {name: (t.shape, t.dtype) for name, t in model.state_dict().items()}


QCONFIGS = {
    "groups": TWO,
    "channel tables": nuq.qconfig(optimal(bits=2, per_channel_levels=True)),
    "one scale": nuq.qconfig(optimal(bits=4)),
    "columns": nuq.qconfig(optimal(bits=3, axis=1)),
    "mxfp4": nuq.qconfig(nuq.bfp.preset("mxfp4")),
    "nvfp4": nuq.qconfig(nuq.bfp.preset("nvfp4")),
}


@pytest.mark.parametrize("name", QCONFIGS)
def test_it_gets_closer_on_unseen_data_at_the_same_size(name, tmp_path):
    model, quantized, x = task(QCONFIGS[name])
    before = snapshot(model), snapshot(quantized)
    result = distilled(quantized, model, x[1:].unbind(), steps=160)
    assert (snapshot(model), snapshot(quantized)) == before and layout(result) == layout(quantized)
    errors = [relative_error(each(x[0]), model(x[0])) for each in (quantized, result)]
    assert errors[1] < 0.8 * errors[0]
    nuq.save(result, tmp_path / "model")
    assert_same_bits(nuq.load(model, tmp_path / "model")(x[0]), result(x[0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_it_improves_on_the_best_recipe_with_activations(dtype):
    model, quantized, x = task(nuq.qconfig(TWO.weight, optimal(bits=4)), dtype, recipe="best")
    with torch.inference_mode():
        result = distilled(quantized, model, x[1:].unbind(), steps=100)
    expected = model(new := (torch.randn(4096, 16) + 1).to(dtype))
    assert relative_error(result(new), expected) < relative_error(quantized(new), expected)
    changed = [k for k, t in result.state_dict().items() if not t.equal(quantized.state_dict()[k])]
    parts = "levels", "scale", "column_scale"
    assert {"0.bias", "0.activation_post_process.scale"} <= set(changed)
    assert {f"0.weight_packed.{part}" for part in parts} <= set(changed)


@pytest.mark.parametrize(
    "weight", [nuq.APoTObserver.with_args(bits=3), optimal(bits=2, level_bits=6)]
)
def test_structured_tables_and_pruned_weights_stay(weight):
    model, x = mlp(), torch.randn(16, 128, 16) + 1
    model[0].weight.data[pruned := torch.rand_like(model[0].weight) < 0.3] = 0
    quantized = nuq.quantize_model(model, nuq.qconfig(weight.with_args(axis=0)), progress=False)
    result = distilled(quantized, model, x.unbind(), steps=200)
    old, new = quantized[0].packed(), result[0].packed()
    assert new.levels.equal(old.levels) and not new.codes().equal(old.codes())
    assert not result[0].weight[pruned].any()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(8, 16), nn.TransformerEncoderLayer(16, 2, 32)

    def forward(self, x):
        return self.attention(self.lstm(x)[0])


MODELS = {
    "convolutions": (Residual, lambda: torch.randn(16, 3, 6, 6)),
    "tied": (Tied, lambda: torch.randint(20, (4, 16))),
    "recurrent": (Recurrent, lambda: torch.randn(6, 8, 8)),
    "llama": (tiny.model, lambda: {"input_ids": torch.randint(tiny.VOCABULARY, (4, 32))}),
    "experts": (lambda: tiny.model("mixtral"), lambda: torch.randint(tiny.VOCABULARY, (4, 32))),
}


@pytest.mark.filterwarnings("ignore:.*stay float")
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_layer_learns(name):
    build, draw = MODELS[name]
    model, batches = build().eval(), [draw() for _ in range(25)]
    quantized = nuq.quantize_model(model, TWO, progress=False)
    result = distilled(quantized, model, batches[1:], steps=24, loss="mse")

    def output(each):
        out = each(**batches[0]) if isinstance(batches[0], dict) else each(batches[0])
        return getattr(out, "logits", out)

    errors = [relative_error(output(each), output(model)) for each in (quantized, result)]
    assert errors[1] < errors[0] and layout(result) == layout(quantized)
    assert [type(m) for m in result.modules()] == [type(m) for m in quantized.modules()]


def test_padding_that_a_nested_teacher_would_zero_is_not_learned():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    padding = torch.arange(12) >= torch.tensor([12, 3, 4, 5])[:, None]
    unseen, *batches = (
        {"src": x, "src_key_padding_mask": padding} for x in torch.randn(17, 4, 12, 16)
    )
    quantized = nuq.quantize_model(model, nuq.qconfig(optimal(bits=3, axis=0)), progress=False)
    before, after = (
        relative_error(each(**unseen)[~padding], model(**unseen)[~padding])
        for each in (quantized, distilled(quantized, model, batches))
    )
    assert after < before


def test_a_cast_through_data_and_an_expanded_buffer():
    model, quantized, x = task(dtype=torch.bfloat16)
    for parameter in quantized.parameters():
        parameter.data = parameter.data.float()
    quantized.register_buffer("ones", torch.ones(1).expand(3))
    result = distilled(quantized, model.float(), (x := x.float())[1:].unbind())
    assert relative_error(result(x[0]), model(x[0])) < relative_error(quantized(x[0]), model(x[0]))


def test_a_model_that_only_gets_worse_on_the_held_out_batch_comes_back_as_it_was():
    _, quantized, x = task()

    def loss(output, expected):  # Training pulls towards another target than the check has.
        return nn.functional.mse_loss(output, expected + 5 * output.requires_grad) + 1

    with pytest.warns(UserWarning, match="did not help"):
        result = distilled(quantized, nuq.dequantize(quantized), x.unbind(), steps=4, loss=loss)
    assert snapshot(result) == snapshot(quantized)


def test_held_out_batches_are_never_trained_on_and_progress_states_the_memory(capsys):
    (model, quantized, x), seen = task(), {False: set(), True: set()}

    def loss(output, expected):
        seen[output.requires_grad].add(float(expected.sum()))
        return nn.functional.mse_loss(output, expected)

    distilled(quantized, model, x[1:].unbind(), loss=loss, progress=True)
    assert (len(seen[False]), len(seen[True])) == (2, 14) and not seen[False] & seen[True]
    assert "GiB" in capsys.readouterr().err


def test_bad_input_is_named_and_changes_nothing(monkeypatch):
    model, quantized, x = task()
    before, batches = (snapshot(model), snapshot(quantized)), x.unbind()

    def exploding(output, expected):
        return (output - expected).square().mean() * (torch.inf if output.requires_grad else 1)

    for error, message, arguments, options in (
        (ValueError, "teacher does not match: its outputs", (quantized, model[:1], batches), {}),
        (ValueError, "teacher does not match: the model", (quantized, model[2:], batches), {}),
        (ValueError, "no packed layer", (copy.deepcopy(model), model, batches), {}),
        (ValueError, "is empty", (quantized, model, []), {}),
        (ValueError, "at least two batches", (quantized, model, x[0]), {}),
        (ValueError, "before any step", (quantized, model, (x * torch.nan).unbind()), {}),
        (ValueError, "loss must be one of", (quantized, model, batches), {"loss": "l1"}),
        (TypeError, "one element", (quantized, model, batches), {"loss": torch.sub}),
        (ValueError, "steps must be", (quantized, model, batches), {"steps": 0}),
        (
            RuntimeError,
            "diverged, to inf at step 1",
            (quantized, model, batches),
            {"loss": exploding},
        ),
    ):
        with pytest.raises(error, match=message):
            distilled(*arguments, **options)
    monkeypatch.setattr("nuq_observers._support.memory.default_budget", lambda device: 1000)
    with pytest.raises(ValueError, match="distill needs .* GiB"):
        distilled(quantized, model, batches)
    assert (snapshot(model), snapshot(quantized)) == before
