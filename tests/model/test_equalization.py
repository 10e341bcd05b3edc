"""Channels of unequal size or mean, under one scale for the tensor."""

import copy
import gzip
import io
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
import torch.ao.quantization as ao
import torch.distributed.checkpoint as dcp
from helpers import assert_same_bits, mlp, optimal, relative_error, seeded, snapshot, train
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import nuq_observers as nuq

DATA = Path(__file__).parents[1] / "data"
FITTED = nuq.qconfig(optimal(axis=0), optimal())
APOT = nuq.qconfig(nuq.APoTObserver.with_args(axis=0), nuq.APoTObserver)
LEARNS = nuq.FakeQuantize.with_args(learn_scale=True)
LEARNED = nuq.qconfig(LEARNS.with_args(axis=0), LEARNS)
SIZES = torch.logspace(-1.5, 1.5, 16)
MEANS = 4 * SIZES * torch.randn(16, generator=seeded())
LAYERS = {
    "linear": (lambda: nn.Linear(16, 12), ()),
    "without bias": (lambda: nn.Linear(16, 12, False), ()),
    "padded": (lambda: nn.Conv2d(16, 12, 3, padding=1, bias=False), (5, 5)),
    "depthwise": (lambda: nn.Conv2d(16, 32, 3, 2, 1, groups=16), (6, 6)),
    "grouped": (lambda: nn.Conv1d(16, 8, 3, groups=4, padding=1, padding_mode="reflect"), (7,)),
    "transposed": (lambda: nn.ConvTranspose1d(16, 8, 2, 2, groups=2), (6,)),
}


def uneven(shape=(), count=128, shifted=True):
    along = (-1, *[1] * len(shape))
    return torch.randn(count, 16, *shape) * SIZES.view(along) + MEANS.view(along) * shifted


def case(name):
    """Every channel matters alike, as after a BatchNorm that the weights make up for."""
    build, shape = LAYERS[name]
    layer, shifted = build(), name != "transposed"
    weight = layer.weight.data
    if name == "transposed":
        weight /= SIZES.view(-1, 1, 1)
    else:
        groups = getattr(layer, "groups", 1)
        by_groups = weight.view(groups, len(weight) // groups, 16 // groups, -1)
        by_groups /= SIZES.view(groups, 1, -1, 1)
    return nn.Sequential(layer), lambda count=128: uneven(shape, count, shifted)


def error(model, quantized, x):
    """Relative to how much the output varies."""
    expected = model(x)
    return ((quantized(x) - expected).norm() / (expected - expected.mean(0)).norm()).item()


def by_ptq(model, qconfig, data):
    return nuq.quantize_model(model, qconfig, [data() for _ in range(4)], progress=False)


def by_prepare(model, qconfig, data):
    prepared = nuq.prepare(model, qconfig)
    for x in data().split(8):
        assert_same_bits(prepared(x), model(x))
    return nuq.convert(prepared)


def trained(model, qconfig, data, steps=3):
    return train(
        nuq.prepare_qat(model, qconfig).train(), [data() for _ in range(steps)], 0.0
    ).eval()


def by_qat(model, qconfig, data):
    converted = nuq.convert(prepared := trained(model, qconfig, data))
    assert_same_bits(converted(x := data()), prepared(x))
    for each in (converted, prepared) if converted[0].activation_post_process.equalization else ():
        assert_same_bits(each[0].forward(x), each(x))
    return converted


@pytest.mark.parametrize("flow", [by_ptq, by_prepare, by_qat])
@pytest.mark.parametrize("name", LAYERS)
def test_quiet_channels_survive_and_the_weight_is_on_its_codebook(name, flow, tmp_path):
    model, data = case(name)
    before, quantized, x = snapshot(model), flow(model, FITTED, data), data()
    assert snapshot(model) == before
    # Four bits leave a tenth of a Gaussian, on each side. One table for the raw input leaves all.
    assert error(model, quantized, x) < 0.3
    layer = quantized[0]
    assert len(layer.activation_post_process(x).unique()) <= 16
    rows = layer.weight if name != "transposed" else layer.weight[:8].transpose(0, 1)
    assert max(len(row.unique()) for row in rows) <= 16

    nuq.save(quantized, tmp_path / "model.safetensors")
    assert_same_bits(nuq.load(model, tmp_path / "model.safetensors")(x), quantized(x))
    torch.save(quantized, file := io.BytesIO())
    assert_same_bits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), quantized(x))
    plain = nuq.dequantize(quantized)
    assert plain.state_dict().keys() == model.state_dict().keys()
    assert error(model, plain, x) < 0.3


def test_the_layer_is_a_plain_product_of_two_codebooks():
    model, data = case("linear")
    layer, x = by_ptq(model, APOT, data)[0], data()
    quantizer = layer.activation_post_process
    units = quantizer.equalization
    rounded = nuq.fake_quantize((x - units.shift) / units.scale, quantizer.levels, quantizer.scale)
    torch.testing.assert_close(units.bias, model[0].weight @ units.shift)
    torch.testing.assert_close(layer(x), F.linear(rounded, layer.weight, layer.bias) + units.bias)
    ratios = layer.weight / layer.packed().scale[:, None]
    assert (ratios[..., None] - nuq.levels.apot(4)).abs().amin(-1).max() < 1e-6


@pytest.mark.parametrize("flow", [by_ptq, by_prepare, by_qat])
def test_even_channels_are_left_alone(flow):
    quantized = flow(nn.Sequential(nn.Linear(16, 8)), FITTED, lambda: torch.randn(128, 16) + 3)
    assert quantized[0].activation_post_process.equalization is None


def test_many_zeros_stay_exact():
    model, _ = case("linear")
    quantized = by_ptq(model, FITTED, lambda: uneven(shifted=False).relu())
    assert quantized[0].activation_post_process.equalization is not None
    assert_same_bits(quantized(torch.zeros(1, 16))[0], model[0].bias.detach())


def test_a_float_weight_and_a_tied_one_keep_their_units():
    model, data = case("linear")
    quantized = by_ptq(model, nuq.qconfig(None, optimal()), data)
    assert quantized[0].weight.equal(model[0].weight) and error(model, quantized, data()) < 0.2
    tied = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    tied[1].weight = tied[0].weight
    assert relative_error(by_prepare(tied, FITTED, data)[0].weight, tied[0].weight) < 0.1


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = case("linear")[0][0]

    def forward(self, x):
        return self.layer(x) + F.linear(x, self.layer.weight, self.layer.bias)


def test_a_model_that_also_reads_the_weight_itself():
    model = Decoder()
    quantized, x = by_ptq(model, FITTED, uneven), uneven()
    assert error(model, quantized, x) < 0.2
    compiled = torch.compile(quantized, backend="eager", fullgraph=True)
    for other in (compiled, torch.export.export(quantized, (x,)).module()):
        torch.testing.assert_close(other(x), quantized(x))
    with pytest.raises(RuntimeError, match=r"Call nuq\.dequantize first"):
        quantized.layer.weight.data += 1


@pytest.mark.filterwarnings("ignore:.*(stay float|will run in float)")
@pytest.mark.parametrize("name", ["linear", "padded"])
def test_onnx_runtime_computes_the_same(name, tmp_path):
    import onnxruntime

    model, data = case(name)
    qconfig = nuq.qconfig(optimal(axis=0), optimal())
    quantized, x = by_ptq(model, qconfig, data).eval(), data(4)
    nuq.export_onnx(quantized, (x,), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (actual,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert relative_error(torch.from_numpy(actual), quantized(x)) < 1e-3


def test_a_converted_state_loads_whichever_model_had_units():
    model, data = case("without bias")
    plain = nn.Sequential(nn.Linear(16, 12, False))
    evened, even = by_ptq(model, FITTED, data), by_ptq(plain, FITTED, lambda: torch.randn(64, 16))
    x = data()
    for source, target in ((evened, even), (even, evened)):
        (target := copy.deepcopy(target)).load_state_dict(source.state_dict())
        assert_same_bits(target(x), source(x))
    state = evened.state_dict() | {"0.activation_post_process.channel_scale": torch.zeros(16)}
    with pytest.raises(RuntimeError, match="channel_scale must be positive"):
        even.load_state_dict(state)


@pytest.mark.parametrize("name", ["without bias", "padded"])
@pytest.mark.parametrize("qconfig", [FITTED, LEARNED])
def test_training_starts_from_the_converted_model(name, qconfig):
    model, data = case(name)
    quantized, x = by_ptq(model, FITTED, data), data()
    prepared = nuq.prepare_qat(model, qconfig, start=quantized)
    assert_same_bits(prepared.eval()(x), quantized(x))
    train(prepared.train(), [data() for _ in range(3)], 1e-8).eval()
    (again := nuq.prepare_qat(model, qconfig).eval()).load_state_dict(prepared.state_dict())
    for other in (again, nuq.convert(prepared)):
        assert_same_bits(other(x), prepared(x))
    with pytest.raises(ValueError, match="has evened out its input's channels"):
        nuq.prepare_qat(model, nuq.qconfig(optimal(axis=0)), start=quantized)


@pytest.mark.filterwarnings("ignore:.*stay float")
@pytest.mark.parametrize("off", ["activation_post_process", "weight_fake_quant"])
def test_a_quantizer_that_is_switched_off(off, tmp_path):
    model, data = case("padded")
    prepared, x = trained(model, LEARNED, data), data()
    both = error(model, prepared, x)
    getattr(prepared[0], off).disable_fake_quant()
    assert error(model, prepared, x) < 0.9 * both
    nuq.save(converted := nuq.convert(prepared), tmp_path / "model.safetensors")
    for each in (converted, nuq.load(model, tmp_path / "model.safetensors")):
        assert relative_error(each(x), prepared(x)) < 1e-5
    assert_same_bits(prepared.apply(ao.disable_fake_quant)(x), model(x))


@pytest.mark.filterwarnings("ignore:.*nearly all values on one level")
@pytest.mark.parametrize("bad", [0, 1, 16, 32])
def test_training_forgets_a_bad_batch(bad):
    model, data = case("linear")
    batches = [data(32) for _ in range(200)]
    batches[bad][:, :4] *= 1000
    assert error(model, train(nuq.prepare_qat(model, FITTED), batches, 0.0).eval(), data()) < 0.3


def test_noise_does_not_move_the_units_and_validation_leaves_no_trace():
    model, data = case("linear")
    prepared, other = (nuq.prepare_qat(model, FITTED) for _ in range(2))
    other.eval()(uneven().flip(1))
    batches = [data(16) for _ in range(200)]
    early = train(prepared, batches[:17], 0.0)[0].activation_post_process.equalization.scale
    assert train(prepared, batches[17:], 0.0)[0].activation_post_process.equalization.scale.equal(
        early
    )
    assert_same_bits(
        train(other.train(), batches, 0.0).eval()(batches[0]), prepared.eval()(batches[0])
    )


@pytest.mark.parametrize("stop", [1, 3, 20])
def test_resuming_is_exact(stop):
    model, data = case("linear")
    batches = [torch.randn(32, 16)] * 2 + [data(32) for _ in range(38)]
    unbroken = train(nuq.prepare_qat(model, FITTED), batches[:stop], 1e-6)
    (resumed := nuq.prepare_qat(model, FITTED)).load_state_dict(unbroken.state_dict())
    torch.save(unbroken, file := io.BytesIO())
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    first, *others = (train(m, batches[stop:], 1e-6).eval() for m in (unbroken, resumed, pickled))
    assert first[0].activation_post_process.equalization is not None
    for other in others:
        assert_same_bits(other(batches[-1]), first(batches[-1]))


def test_an_average_that_began_before_training():
    model, data = case("linear")
    prepared = nuq.prepare_qat(model, FITTED)
    average = AveragedModel(prepared, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(4):
        average.update_parameters(prepared)
        train(prepared, [data()], 0.0)
    converted, x = nuq.convert(average.module.eval()), data()
    assert error(model, converted, x) < 0.3
    assert_same_bits(converted(x), average(x))


def gradients(run, prepared, batches):
    for x in batches:
        prepared.zero_grad()
        run(x).square().mean().backward()
        yield prepared[0].weight.grad.clone()


def test_compiling_and_checkpointing_give_the_same_gradients():
    model, data = case("padded")
    batches = [torch.randn(4, 16, 5, 5), *(data(4) for _ in range(4))]
    eager, compiled, recomputed = (nuq.prepare_qat(model, FITTED) for _ in range(3))
    # The units change between the calls of one backward pass.
    twice = lambda run: lambda x: run(x) + run(x.flip(1))  # noqa: E731
    expected = list(gradients(twice(eager), eager, batches))
    runs = {
        compiled: torch.compile(compiled, backend="aot_eager", fullgraph=True),
        recomputed: lambda x: checkpoint(recomputed, x, use_reentrant=False),
    }
    for prepared, run in runs.items():
        for actual, wanted in zip(gradients(twice(run), prepared, batches), expected, strict=True):
            assert relative_error(actual, wanted) < 1e-5


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_of_0_2_keeps_its_meaning(tmp_path):
    saved = safetensors.torch.load(
        gzip.decompress((DATA / "learned-v2.safetensors.gz").read_bytes())
    )
    state = {k.removeprefix("learned/"): t for k, t in saved.items() if k.startswith("learned")}
    expected, learns = state.pop("output"), LEARNS.with_args(learn_levels=True)
    dcp.save(state, checkpoint_id=tmp_path)
    model = nuq.prepare_qat(mlp(4), nuq.qconfig(learns.with_args(axis=0), learns))
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(loaded := model.state_dict(), checkpoint_id=tmp_path, planner=planner)
    model.load_state_dict(loaded)
    torch.testing.assert_close(model.eval()(saved["input"]), expected)


@pytest.mark.parametrize("has_data", [False, True])
def test_a_batch_norm_counts_as_if_it_had_been_folded(has_data):
    """A few large rows of another shape would otherwise take all levels."""
    model = nn.Sequential(nn.Linear(256, 32, False), nn.BatchNorm1d(32)).eval()
    model[0].weight.data[:2] = 100 * torch.rand(2, 256).square()
    model[1].running_var.copy_(model[0].weight.detach().square().sum(1))
    x, qconfig = torch.randn(512, 256), nuq.qconfig(optimal(bits=3, axis=0))
    errors = [
        error(model, nuq.quantize_model(m, qconfig, [x] if has_data else None, progress=False), x)
        for m in (model, nuq.fold_batch_norm(model, x))
    ]
    assert errors[0] == pytest.approx(errors[1], rel=0.03)


def calibrated(model, batches):
    prepared = nuq.prepare(model, FITTED)
    for batch in batches:
        prepared(batch)
    return nuq.convert(prepared)


@pytest.mark.filterwarnings("ignore:.*out of its statistics")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, torch.finfo().min])
@pytest.mark.parametrize("prepare", [nuq.prepare, nuq.prepare_qat])
def test_nan_and_masks_count_in_no_statistic(prepare, bad):
    model = case("linear")[0]
    clean = lambda count=128: uneven(count=count) + 100 * MEANS  # noqa: E731
    batches = [clean().index_fill(0, torch.tensor(3), bad) for _ in range(3)]
    prepared = prepare(model, FITTED)
    for batch in batches:
        prepared(batch)
    assert error(model, nuq.convert(prepared), clean()) < 0.3


def test_new_units_from_a_small_last_batch_keep_the_earlier_data():
    model, x = nn.Sequential(nn.Linear(16, 12)), torch.randn(512, 16)
    x[-1] = 0.1 * x[-1].index_fill(0, torch.tensor(0), 300)
    quantized = calibrated(model, x.split(511))
    assert quantized[0].activation_post_process.equalization is not None
    assert error(model, quantized, x) < 1.2 * error(model, calibrated(model, [x]), x)


def test_single_rows_tell_noise_from_uneven_channels():
    quantized = calibrated(nn.Sequential(nn.Linear(64, 32)), torch.randn(16, 1, 64))
    assert quantized[0].activation_post_process.equalization is None
    model, data = case("linear")
    assert error(model, calibrated(model, data(64).split(1)), data()) < 0.3


def test_a_model_that_was_prepared_on_the_meta_device():
    model, data = case("linear")
    prepared, x = trained(model, FITTED, data), data()
    with torch.device("meta"):
        empty = nuq.prepare_qat(nn.Sequential(nn.Linear(16, 12)), FITTED).eval()
    empty.load_state_dict(prepared.state_dict(), assign=True)
    assert_same_bits(empty(x), prepared(x))


def test_an_offloaded_model():
    import accelerate

    model, data = case("linear")
    expected = calibrated(model, [x := data()])(x)
    assert_same_bits(calibrated(accelerate.cpu_offload(model, "cpu"), [x])(x), expected)


def test_any_method_of_the_model_reads_the_weight_for_a_float_input():
    model = Decoder()
    assert error(model, by_ptq(model, FITTED, uneven).forward, uneven()) < 0.2


@pytest.mark.filterwarnings("ignore:a packed weight was written to")
@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_starts_from_the_model_and_merges(use_dora):
    import peft

    model, data = case("linear")
    quantized, x = by_ptq(model, FITTED, data), data()
    expected = quantized(x)
    adapted = peft.get_peft_model(
        quantized, peft.LoraConfig(target_modules=["0"], use_dora=use_dora)
    )
    assert relative_error(adapted(x), expected) < 1e-10
    nn.init.normal_(quantized[0].lora_B.default.weight, std=0.02)
    tuned = adapted(x)
    assert relative_error(adapted.merge_and_unload()(x), tuned) < 0.02 * relative_error(
        expected, tuned
    )


def test_a_folder_of_transformers(tmp_path):
    model = tiny.model(num_hidden_layers=1)
    model.model.layers[0].input_layernorm.weight.data = SIZES.repeat(4)
    batches = tiny.batches(1)
    quantized = nuq.quantize_model(model, FITTED, batches, skip=["lm_head"], progress=False)
    quantized.save_pretrained(tmp_path / "saved")
    options = {"skip": ["lm_head"], "progress": False}
    nuq.hf.quantize_to_folder(model, tmp_path / "written", FITTED, batches, **options)
    for name in ("saved", "written"):
        loaded = tiny.Auto.from_pretrained(tmp_path / name)
        layer = loaded.model.layers[0].self_attn.q_proj
        assert layer.activation_post_process.equalization is not None
        assert_same_bits(tiny.logits(loaded), tiny.logits(quantized))


def test_recalibrating_evens_out_channels_until_training_has():
    model, data = case("linear")
    prepared, x = nuq.prepare_qat(model, FITTED).eval(), data()
    with pytest.raises(ValueError, match="batch 2"):
        nuq.recalibrate(prepared, [x, x[:, :3]])
    assert prepared[0].activation_post_process.equalization is None
    nuq.recalibrate(prepared, [data()])
    assert error(model, prepared, x) < 0.3
    before = prepared[0].activation_post_process.equalization.scale
    nuq.recalibrate(prepared, [x.flip(1)])
    assert prepared[0].activation_post_process.equalization.scale.equal(before)


@pytest.mark.parametrize("earlier", [None, optimal(bits=6)])
def test_learned_scales_go_on_in_the_units_that_they_had(earlier):
    model, data = case("linear")
    weight = LEARNS.with_args(axis=0)
    start = trained(model, nuq.qconfig(weight, earlier), data)
    prepared = nuq.prepare_qat(model, nuq.qconfig(weight, optimal()), start=start)
    train(prepared.train(), [data()], 0.0)
    assert_same_bits(nuq.convert(prepared)[0].weight, nuq.convert(start)[0].weight)


def test_learned_scales_start_anew_where_the_input_turns_float():
    model, data = case("linear")
    qconfig, x = nuq.qconfig(LEARNS.with_args(axis=0)), data()
    prepared = nuq.prepare_qat(model, qconfig, start=trained(model, LEARNED, data))
    assert_same_bits(train(prepared.train(), [x], 0.0)(x), trained(model, qconfig, data, 1)(x))


@pytest.mark.parametrize("flow", [by_prepare, by_qat])
def test_means_far_beyond_the_spread_are_taken_out_whole(flow):
    model = case("linear")[0]
    data = lambda count=32: uneven(count=count) + 100 * MEANS  # noqa: E731
    assert error(model, flow(model, FITTED, data), data(128)) < 0.3
