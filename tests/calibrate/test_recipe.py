"""Column scales, output-aware rounding, and the recipe that turns them on."""

import io
from types import SimpleNamespace

import pytest
import safetensors
import safetensors.torch
import torch
import torch.ao.quantization as ao
from helpers import Residual, Tied, assert_same_bits, mlp, optimal, relative_error, snapshot, train
from torch import nn
from torch.nn import functional as F

import nuq_observers as nuq
from nuq_observers.calibrate import curvature
from nuq_observers.calibrate.pipeline import Job
from nuq_observers.calibrate.recipe import Recipe
from nuq_observers.model.rules import Rules
from nuq_observers.model.workspace import Workspace

THREE = nuq.qconfig(optimal(bits=3, group_size=32))


def quantized(model, batches=None, qconfig=THREE, **options):
    return nuq.quantize_model(model, qconfig, batches, progress=False, **options)


def uneven(dtype=torch.float32):
    """Small columns meet large inputs, as in a trained layer."""
    layer, sizes = nn.Linear(64, 96), torch.logspace(-1, 1, 64)[torch.randperm(64)]
    layer.weight.data *= sizes
    return nn.Sequential(layer).to(dtype), (torch.randn(2, 1024, 64) / sizes).to(dtype)


@pytest.mark.parametrize("how", ["no data", "calibrated", "error feedback"])
def test_column_scales_help_and_are_counted(how):
    model, (x, unseen) = uneven()
    batches, options = None if how == "no data" else [x], {"error_feedback": how != "calibrated"}
    plain, scaled = (quantized(model, batches, column_scales=on, **options) for on in (False, True))
    errors = [relative_error(each(unseen), model(unseen)) for each in (plain, scaled)]
    assert errors[1] < 0.5 * errors[0]
    reports = nuq.report(model, plain), nuq.report(model, scaled)
    assert reports[1].bits_per_weight == pytest.approx(reports[0].bits_per_weight + 16 / 96)
    assert "column scales" in reports[1][0]["method"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("options", [{"column_scales": True}, {"recipe": "best"}], ids=str)
def test_the_packed_product_is_that_of_the_weight_and_the_file_keeps_it(dtype, options, tmp_path):
    model, (x, _) = uneven(dtype)
    result = quantized(model, [x], **options)
    for rows in (x[:1], x):
        expected = F.linear(rows.double(), result[0].weight.double(), model[0].bias.double())
        assert relative_error(result(rows), expected) < 20 * torch.finfo(dtype).eps ** 2 + 1e-12
    nuq.save(result, path := tmp_path / "model")
    assert_same_bits(nuq.load(model, path)(x), result(x))


def test_damaged_column_scales_are_refused(tmp_path):
    model, x = mlp(), torch.randn(64, 16)
    nuq.save(quantized(model, [x], column_scales=True), path := tmp_path / "model")
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = safetensors.torch.load(path.read_bytes())
    for damaged in (torch.ones(15), torch.full((16,), torch.nan)):
        tensors["0.weight_packed.column_scale"] = damaged.bfloat16()
        path.write_bytes(safetensors.torch.save(tensors, metadata))
        with pytest.raises(ValueError, match="damaged: column_scale must"):
            nuq.load(model, path)
    with pytest.raises(RuntimeError, match="only one of it and the layer has column scales"):
        quantized(model).load_state_dict(quantized(model, column_scales=True).state_dict())


@pytest.mark.parametrize("learn", [False, True])
def test_qat_goes_on_from_column_scales(learn):
    model, (x, _) = uneven()
    start = quantized(model, [x], column_scales=True, output_aware=True)
    qconfig = nuq.qconfig(nuq.FakeQuantize.with_args(bits=3, group_size=32, learn_scale=learn))
    prepared = nuq.prepare_qat(model, qconfig, start=start)
    assert_same_bits(nuq.convert(prepared)[0].weight, start[0].weight)
    torch.testing.assert_close(prepared(x), start(x))
    train(prepared, [x] * 3, 1e-3).eval()
    resumed = nuq.prepare_qat(model, qconfig).eval()
    resumed.load_state_dict(prepared.state_dict())
    shipped = nuq.convert(prepared)
    assert not shipped[0].weight.equal(start[0].weight)
    for each in (prepared, resumed):
        assert each[0].weight_fake_quant(each[0].weight).equal(shipped[0].weight)


def test_the_curvature_is_that_of_the_closed_form():
    """Behind a linear map A, the squared error has the curvature A^T A."""
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3))
    batches = list(enumerate(torch.randn(8, 2048, 4)))
    found = curvature.measure(Workspace(model), ["0"], batches, progress=False)["0"]
    assert (
        relative_error(found.bands[0] / found.samples, model[1].weight.T @ model[1].weight) < 1e-3
    )


@pytest.mark.parametrize("grid", [{"group_size": 32}, {"axis": 0}, {}], ids=str)
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_output_aware_rounding_hides_errors_from_a_narrow_head(grid, kind):
    model = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 8))
    x = torch.randn(2, 1024, 64)
    if kind == "convolution":
        model, x = nn.Sequential(nn.Conv1d(32, 96, 2), nn.Conv1d(96, 8, 1)), x.view(2, -1, 32, 16)
    qconfig = nuq.qconfig(optimal(bits=3, **grid))
    plain, aware = (
        relative_error(
            quantized(model, x[:1].unbind(), qconfig, skip="1", output_aware=on)(x[1]), model(x[1])
        )
        for on in (False, True)
    )
    assert aware < 0.5 * plain


def test_the_recipe_keeps_pruned_weights():
    model, x = mlp(), torch.randn(256, 16)
    pruned = torch.rand_like(model[0].weight) < 0.5
    model[0].weight.data[pruned] = 0
    result = quantized(model, [x], recipe="best")
    assert not result[0].weight[pruned].any()


@pytest.mark.filterwarnings("ignore:.*(stay float|no GPTQ)")
@pytest.mark.parametrize(
    ("build", "x"),
    [
        (Residual, torch.linspace(-2, 2, 8 * 108).sin().view(8, 3, 6, 6)),
        (Tied, torch.arange(60).view(3, 20) % 20),
        (lambda: nn.TransformerEncoderLayer(16, 2, 32), torch.arange(960.0).sin().view(20, 3, 16)),
    ],
)
def test_the_recipe_takes_any_model_in_any_grad_mode(build, x):
    model, qconfig = build().eval(), nuq.qconfig(optimal(bits=6, axis=0))
    before = snapshot(model)
    with torch.inference_mode():
        result = quantized(model, [x.clone()], qconfig, recipe="best")
    assert snapshot(model) == before and all(p.grad is None for p in model.parameters())
    assert relative_error(result(x), model(x)) < 0.01
    torch.save(result, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x).equal(result(x))


class Wrapped(nn.Module):
    def __init__(self, function, outputs=4):
        super().__init__()
        self.body, self.head, self.function = nn.Linear(64, 96), nn.Linear(96, outputs), function

    def forward(self, x):
        return self.function(self, x)


def test_a_single_logit_is_compared_by_its_square():
    model = Wrapped(lambda m, x: SimpleNamespace(logits=m.head(m.body(x))), outputs=1)
    x, unseen = torch.randn(2, 1024, 64)
    plain, aware = (
        relative_error(each(unseen).logits, model(unseen).logits)
        for each in (quantized(model, [x], skip="head", output_aware=on) for on in (False, True))
    )
    assert aware < 0.5 * plain
    with pytest.raises(ValueError, match="needs several logits"):
        nuq.allocate_bits(model, THREE, [x], bits_per_weight=5, metric="kl", progress=False)


def test_the_recipe_does_without_gradients_that_the_model_withholds():
    model, x = Wrapped(lambda m, x: m.head(torch.no_grad()(m.body)(x))), torch.randn(64, 64)
    methods = [row["method"] for row in nuq.report(model, quantized(model, [x], recipe="best"))]
    assert "GPTQ" in methods[0] and "output-aware" in methods[1]
    model.function = lambda m, x: m.head(m.body(x)).argmax(1)
    with pytest.warns(UserWarning, match="does without output_aware.* differentiably"):
        quantized(model, [x], recipe="best")
    with pytest.raises(ValueError, match="differentiably"):
        quantized(model, [x], output_aware=True)


def test_options_that_cannot_apply_are_refused():
    model, x = mlp(), torch.randn(64, 16)
    for message, subject, batches, options in (
        ("output_aware=True .* needs calibration", model, None, {"output_aware": True}),
        ("recipe must be one of", model, [x], {"recipe": "good"}),
        ("column_scales=True needs a Linear", nn.Conv1d(4, 4, 8), None, {"column_scales": True}),
    ):
        with pytest.raises(ValueError, match=message):
            quantized(subject, batches, **options)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.grouped = nn.GRUCell(8, 8), nn.Conv1d(4, 4, 1, groups=2)
        self.stock, self.twice, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.odd = nn.Linear(7, 8)

    def forward(self, x):
        x = self.grouped(self.cell(x).view(-1, 4, 2)).flatten(1)
        return self.odd(self.twice(self.twice(self.stock(x)))[:, :7])


@pytest.mark.filterwarnings("ignore:no GPTQ", "ignore:Please use quant_min")
def test_each_step_that_is_left_out_has_the_reason_that_holds():
    model, stock = Assorted(), nuq.qconfig(ao.default_weight_observer)
    mapping = ao.QConfigMapping().set_global(THREE).set_module_name("stock", stock)
    result = quantized(model, [torch.randn(64, 8)], mapping, recipe="best")
    reasons = {row["layer"]: row["left_out"] for row in nuq.report(model, result)}
    assert {name: (len(own), *dict.fromkeys(own.values())) for name, own in reasons.items()} == {
        "cell": (3, "it does not cover this kind of layer"),
        "grouped": (3, "it does not cover this kind of layer"),
        "stock": (5, "it has one of torch's observers"),
        "twice": (0,),
        "unused": (4, "its inputs were not measured", "no batch called them", "it needs GPTQ"),
        "odd": (1, "its width is odd"),
    }


def test_a_tied_embedding_is_the_reason_that_a_head_has_no_column_scales():
    model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 20))
    model[1].weight = model[0].weight
    mapping = ao.QConfigMapping().set_global(THREE).set_module_name("0", THREE)
    row = nuq.report(model, quantized(model, None, mapping, recipe="best"))[1]
    assert row["left_out"]["column scales"] == "it does not cover a layer that shares the weight"


@pytest.mark.filterwarnings("ignore:no GPTQ", "ignore:GPTQ uses only")
def test_the_budget_is_named_if_it_may_have_kept_batches_from_a_layer():
    model = Wrapped(lambda m, x: m.body(x) if len(x) < 100 else m.head(m.body(x)))
    result = quantized(model, [torch.randn(8, 64), torch.randn(20_000, 64)], memory_budget=2**22)
    reason = nuq.report(model, result)[1]["left_out"]["GPTQ"]
    assert reason == "no batch within memory_budget called them"


def test_a_rotated_and_a_pruned_layer_do_not_share_a_hessian():
    model = Wrapped(lambda m, x: m.body(x) + m.head(x))
    model.head, x = nn.Linear(64, 96), torch.randn(512, 64) * torch.logspace(-1, 1, 64)
    model.head.weight.data[:, ::4] = 0
    barred = dict.fromkeys(["column scales", "output-aware rounding"], "no room")
    recipe = Recipe.resolve("best", has_data=True, barred=barred)
    both, alone = (
        Job(Rules.of(THREE, skip), recipe, progress=False).run(model, [x]) for skip in ((), "body")
    )
    assert_same_bits(both.head.weight, alone.head.weight)


def test_the_attention_that_torch_ao_puts_in_is_refused():
    model = nn.Sequential(torch.ao.nn.quantizable.MultiheadAttention(16, 2))
    with pytest.raises(TypeError, match="replaced '0' with its own attention"):
        quantized(model)
