"""What users' own training loops do to a prepared model."""

import concurrent.futures
import copy
import gc
import types
import warnings
import weakref

import pytest
import torch
import torch.ao.quantization as ao
from helpers import Residual, assert_same_bits, mlp, optimal, relative_error, snapshot, train
from torch import nn

import nuq_observers as nuq

QCONFIG = nuq.qconfig(optimal(axis=0), optimal())


def trained(qconfig=QCONFIG, steps=5):
    return train(nuq.prepare_qat(mlp(), qconfig), torch.randn(steps, 32, 16))


class Interrupted(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if x.isnan().any():
            raise KeyboardInterrupt
        return super().forward(x)


def test_an_interrupt_leaves_the_parameters():
    layer = nuq.prepare_qat(Interrupted(16, 4), nuq.qconfig(optimal(bits=2)))
    weight, values = layer.weight, layer.weight.clone()
    with pytest.raises(KeyboardInterrupt):
        layer(torch.full((16,), torch.nan))
    assert layer.weight is weight and layer.state_dict()["weight"].equal(values)
    assert_same_bits(layer(x := torch.randn(16)), nuq.convert(layer)(x))
    assert layer.calls == 1


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("build", [mlp, lambda: nn.LSTM(16, 8)], ids=["mlp", "lstm"])
def test_threads_share_a_model(steps, build):
    model = train(nuq.prepare_qat(build(), QCONFIG), torch.randn(steps, 32, 16)).eval()
    parameters, x = dict(model.named_parameters()), torch.randn(256, 16)
    expected = copy.deepcopy(model)(x)[0]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda _: model(x)[0], range(64)))
    assert all(model.get_parameter(name) is tensor for name, tensor in parameters.items())
    for output in outputs:
        torch.testing.assert_close(output, expected)


def test_a_deleted_model_frees_its_memory_at_once():
    model = trained()
    tensors = [weakref.ref(t) for t in (*model.parameters(), *model.buffers())]
    gc.collect(), gc.disable()
    try:
        del model
        assert not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()


@pytest.mark.parametrize("flow", ["ours", "torch's"])
def test_a_layer_without_fake_quantization_stays_float(flow, tmp_path):
    model, x = mlp(), torch.randn(8, 16)
    if flow == "ours":
        prepared = nuq.prepare_qat(model, QCONFIG)
    else:
        (prepared := copy.deepcopy(model)).qconfig = nuq.qconfig(optimal(), optimal(), qat=True)
        prepared = ao.prepare_qat(prepared)
    prepared[0].apply(ao.disable_fake_quant)
    with pytest.warns(UserWarning, match="stay float: '0', because their fake quantization is dis"):
        converted = nuq.convert(train(prepared, [x] * 3).eval())
    assert_same_bits(converted(x), prepared(x))
    assert nuq.report(model, converted)[0]["note"] == "its fake quantization was disabled"
    nuq.save(converted, tmp_path / "model")
    assert_same_bits(nuq.load(model, tmp_path / "model")(x), prepared(x))


def test_calibrating_with_all_fake_quantization_off_still_packs():
    model, x = nuq.prepare_qat(mlp(), QCONFIG).apply(ao.disable_fake_quant), torch.randn(64, 16)
    model.eval()(x)
    assert isinstance(nuq.convert(model)[0], nuq.nn.PackedLayer)
    with pytest.warns(UserWarning, match="not the trained one"):
        nuq.convert(train(model.train(), [x]))


def test_a_warm_up_in_float_calibrates_what_is_then_learned():
    module = nuq.FakeQuantize(clip="max", learn_scale=True).apply(ao.disable_fake_quant)
    for size in (1, 5, 1):
        module(torch.rand(100) * size)
    module.enable_fake_quant()
    assert 4 < module(torch.tensor([0.1, 0.5, 4.5])).max() <= 5


@pytest.mark.parametrize("learn", [False, True])
@pytest.mark.parametrize("switch", [ao.enable_observer, ao.disable_observer])
def test_recalibration(learn, switch):
    activation = nuq.FakeQuantize.with_args(learn_scale=learn)
    model, batches = trained(nuq.qconfig(optimal(), activation)), torch.randn(3, 64, 16) * 10
    weights, observer = nuq.convert(model)[0].weight, nuq.OptimalObserver()
    nuq.recalibrate(model.apply(switch), batches.unbind())
    observer(batches)
    assert model.training and nuq.convert(model)[0].weight.equal(weights)
    model.eval()(batches[0] * 100)
    torch.testing.assert_close(
        model[0].activation_post_process.calculate_levels(), observer.calculate_levels()
    )


def test_a_failed_recalibration_changes_nothing():
    before = snapshot(model := trained())
    with pytest.raises(ValueError, match="rejected calibration batch 2"):
        nuq.recalibrate(model, [torch.randn(4, 16), torch.randn(3)])
    assert snapshot(model) == before


@pytest.mark.parametrize("learn", [False, True])
def test_validation_before_training_is_forgotten(learn):
    qconfig = nuq.qconfig(optimal(), nuq.FakeQuantize.with_args(learn_scale=learn))
    plain, batches = nuq.prepare_qat(mlp(), qconfig), torch.randn(3, 32, 16)
    (checked := copy.deepcopy(plain)).eval()(batches[0] * 10)
    train(checked.train(), batches), train(plain, batches)
    assert_same_bits(checked.eval()(batches[0]), plain.eval()(batches[0]))


def test_calibration_without_fake_quantization_is_kept():
    module = nuq.FakeQuantize(clip="max").apply(ao.disable_fake_quant).eval()
    module(torch.rand(100) * 10)
    module.train().enable_fake_quant()
    module(torch.rand(100))
    assert module.calculate_levels()[1] > 9


@pytest.mark.parametrize(
    ("torchs", "ours"),
    [
        (
            {"quant_min": -8, "quant_max": 7, "qscheme": torch.per_channel_symmetric, "ch_axis": 0}
            | {"averaging_constant": 0.01, "dtype": torch.qint8},
            {"bits": 4, "signed": True, "axis": 0, "momentum": 0.01},
        ),
        ({"quant_min": -3, "quant_max": 3}, {"bits": 3, "signed": True}),
        ({"quant_min": 0, "quant_max": 255, "reduce_range": True}, {"bits": 7}),
        ({"qscheme": torch.per_tensor_affine, "ch_axis": 0, "eps": 1e-4}, {}),
    ],
)
def test_torchs_own_options(torchs, ours):
    built = nuq.FakeQuantize(observer=nuq.APoTObserver, **torchs).activation_post_process
    assert repr(built) == repr(nuq.APoTObserver(**ours))


def test_torchs_options_that_cannot_hold():
    with pytest.raises(ValueError, match="mean bits=4, and bits is 3"):
        nuq.FakeQuantize(bits=3, quant_min=0, quant_max=15)
    with pytest.raises(TypeError, match=r"use nuq\.FakeQuantize"):
        ao.FakeQuantize.with_args(observer=nuq.APoTObserver)()


@pytest.mark.parametrize("flow", ["ours", "torch's"])
@pytest.mark.parametrize("engine", ["x86", "qnnpack"])
def test_torchs_int8_on_the_first_and_the_last_layer(flow, engine, tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 16), *mlp()), torch.randn(32, 16)
    int8, low = ao.get_default_qat_qconfig(engine), nuq.qconfig(optimal(), optimal(), qat=True)
    if flow == "ours":
        mapping = ao.QConfigMapping().set_global(low)
        prepared = nuq.prepare_qat(
            model, mapping.set_module_name("0", int8).set_module_name("3", int8)
        )
    else:
        prepared = copy.deepcopy(model)
        prepared.qconfig, prepared[0].qconfig, prepared[3].qconfig = low, int8, int8
        prepared = ao.prepare_qat(prepared)
    converted = nuq.convert(train(prepared, [x] * 5).apply(ao.disable_observer).eval())
    assert [converted[i].packed().bits for i in (0, 1, 3)] == [8, 4, 8]
    assert converted[0].weight.equal(prepared[0].weight_fake_quant(prepared[0].weight))
    nuq.save(converted, tmp_path / "model")
    torch.testing.assert_close(nuq.load(model, tmp_path / "model")(x), prepared(x))


def test_torchs_observers_on_one_layer_in_ptq():
    mapping = ao.QConfigMapping().set_global(QCONFIG)
    mapping.set_module_name("0", ao.get_default_qconfig("x86"))
    model = mlp()
    quantized = nuq.quantize_model(model, mapping, [torch.randn(64, 16)], progress=False)
    assert relative_error(quantized[0].weight, model[0].weight) < 1e-4


def test_plots_show_the_learned_scale():
    module = nuq.FakeQuantize(learn_scale=True)
    module(torch.randn(5000))
    module.log_gain.data.fill_(-0.7)
    top = module(torch.tensor([100.0])).item()
    assert nuq.plot.mapping(module).lines[0].get_ydata().max() == pytest.approx(top)
    marks = nuq.plot.levels(module).collections[0]
    assert marks.get_segments()[-1][0, 0] == pytest.approx(top)


@pytest.mark.parametrize("flow", ["ours", "torch's"])
def test_a_module_swapped_after_prepare(flow):
    (model := mlp()).qconfig = nuq.qconfig(optimal(), optimal(), qat=True)
    prepared = nuq.prepare_qat(mlp(), QCONFIG) if flow == "ours" else ao.prepare_qat(model)
    prepared[2] = nn.Linear(32, 5)
    with pytest.warns(UserWarning, match="stay float: '2', because they were put in after prepare"):
        nuq.convert(train(prepared, torch.randn(2, 8, 16)))


def test_weight_norm_after_prepare():
    nn.utils.parametrizations.weight_norm((model := trained())[0])
    with pytest.raises(
        ValueError, match="weight of layer '0' got a parametrization.*after prepare"
    ):
        model(torch.randn(4, 16))
    nn.utils.parametrize.remove_parametrizations(model[0], "weight")
    assert_same_bits(model.eval()(x := torch.randn(4, 16)), nuq.convert(model)(x))


def test_a_forward_set_on_the_instance():
    model, x = mlp(), torch.randn(4, 16)
    model[0].forward = types.MethodType(lambda self, x: x @ self.weight.T, model[0])
    prepared = nuq.prepare_qat(model, nuq.qconfig(optimal(bits=2)))
    assert_same_bits(prepared(x), nuq.convert(prepared)(x))
    model[0].forward = lambda x: x @ model[0].weight.T
    with pytest.raises(ValueError, match="layer '0' has a forward set on the instance"):
        nuq.prepare_qat(model, QCONFIG)


@pytest.mark.parametrize("earlier", ["prepared", "converted"])
def test_stepping_down_in_width(earlier):
    def qconfig(bits):
        observer = nuq.APoTObserver.with_args(bits=bits)
        return nuq.qconfig(observer.with_args(axis=0), observer)

    model, batches = Residual(), torch.randn(6, 8, 3, 6, 6)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "these layers stay float")
        wide = train(nuq.prepare_qat(model, qconfig(4)), batches, 0.5)
        start = wide if earlier == "prepared" else nuq.convert(wide)
        narrow = nuq.prepare_qat(model, qconfig(3), start=start)
        assert narrow.stem[1].running_mean.equal(wide.stem[1].running_mean)
        assert narrow.head.bias.equal(wide.head.bias)
        distances = [relative_error(m.head.weight, wide.head.weight) for m in (narrow, model)]
        assert distances[0] <= distances[1] / 2 * (earlier == "converted")
        converted = nuq.convert(train(narrow, batches).eval())
    assert converted.head.packed().bits == 3
    assert_same_bits(converted(batches[0]), narrow(batches[0]))


def test_a_layer_of_the_same_width_goes_on_with_what_it_learned():
    learned = nuq.qconfig(nuq.FakeQuantize.with_args(axis=0, learn_scale=True), optimal())
    first, x = trained(learned).eval(), torch.randn(8, 16)
    assert_same_bits(nuq.prepare_qat(mlp(), learned, start=first).eval()(x), first(x))
