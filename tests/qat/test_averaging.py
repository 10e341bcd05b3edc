"""Tools that copy or average a model's weights and buffers."""

import copy

import lightning
import pytest
import torch
import torch.ao.quantization as ao
from helpers import assert_same_bits, mlp, optimal, relative_error, train
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, get_swa_multi_avg_fn

import nuq_observers as nuq

LEARNED = nuq.FakeQuantize.with_args(learn_scale=True, learn_levels=True)
NF4 = nuq.FixedLevelsObserver.with_args(levels=nuq.levels.nf4())
QCONFIGS = {
    "optimal": nuq.qconfig(optimal(axis=0), optimal(momentum=0.05)),
    "groups": nuq.qconfig(optimal(group_size=8), optimal(axis=-1)),
    "apot": nuq.qconfig(nuq.APoTObserver.with_args(axis=0), nuq.APoTObserver),
    "nf4": nuq.qconfig(NF4, NF4),
    "learned": nuq.qconfig(LEARNED.with_args(axis=0), LEARNED),
}
every_qconfig = pytest.mark.parametrize("qconfig", QCONFIGS.values(), ids=QCONFIGS)
TEACHER = torch.randn(16, 4, generator=torch.Generator().manual_seed(0)) * 2


def loss(model, x):
    return (model(x) - x @ TEACHER).square().mean()


def steps(model, count):
    """The weights grow several times over, so scales that stay behind are far off."""
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(count):
        optimizer.zero_grad()
        loss(model, torch.randn(64, 16)).backward()
        optimizer.step()
        yield


def error_of_conversion(prepared):
    """Against the float model with the same parameters. What is shipped is what `eval()` runs."""
    plain, x = mlp(), torch.randn(512, 16)
    plain.load_state_dict({key: prepared.state_dict()[key] for key in plain.state_dict()})
    converted = nuq.convert(prepared)
    assert_same_bits(converted(x), prepared.eval()(x))
    return relative_error(converted(x), plain(x)) ** 0.5


@every_qconfig
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("head_start", [0, 1])
def test_averaged_model(qconfig, use_buffers, head_start):
    live = nuq.prepare_qat(mlp(), qconfig)
    training = steps(live, 150)
    for _ in range(head_start):
        next(training)
    average = AveragedModel(live, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    for _ in training:
        average.update_parameters(live)
    assert error_of_conversion(average.module) < 1.5 * error_of_conversion(live)


@every_qconfig
@pytest.mark.parametrize("through", ["the tensors", "load_state_dict"])
def test_an_average_over_the_state_dict(qconfig, through):
    live = nuq.prepare_qat(mlp(), qconfig)
    average = copy.deepcopy(live).eval()
    kept = copy.deepcopy(live.state_dict())
    for step, _ in enumerate(steps(live, 100)):
        mean = average.state_dict() if through == "the tensors" else kept
        for old, new in zip(mean.values(), live.state_dict().values(), strict=True):
            old.copy_(0.9 * old + 0.1 * new if old.is_floating_point() else new)
        if step % 25 == 3:  # Validation must leave no trace, while the mean is still mostly zeros.
            if through == "load_state_dict":
                average.load_state_dict(kept)
            average(torch.randn(8, 16) * 100)
    if through == "load_state_dict":
        average.load_state_dict(kept)
    assert error_of_conversion(average) < 1.5 * error_of_conversion(live)
    next(steps(average.train(), 1))
    assert loss(average.eval(), torch.randn(512, 16)) < 3 * loss(live, torch.randn(512, 16))


def test_the_average_that_torch_takes_on_a_gpu():
    """There it is a foreach operator, which refuses integer buffers."""
    live = nuq.prepare_qat(mlp(), QCONFIGS["optimal"])
    average = AveragedModel(live, multi_avg_fn=get_swa_multi_avg_fn(), use_buffers=True)
    live.load_state_dict(copy.deepcopy(live.state_dict()), assign=True)
    for _ in steps(live, 20):
        average.update_parameters(live)
    assert error_of_conversion(average.module) < 1.5 * error_of_conversion(live)
    assert live.state_dict()["0.weight_fake_quant.observer_enabled"].dtype is torch.uint8


def test_an_average_of_apot_tables_is_an_apot_table():
    live = nuq.prepare_qat(mlp(), QCONFIGS["apot"])
    average = AveragedModel(live, use_buffers=True)
    for _ in steps(live, 20):
        average.update_parameters(live)
    converted = nuq.convert(average.module)
    assert_same_bits(converted[0].packed().levels, nuq.levels.apot(4))
    assert_same_bits(converted[2].activation_post_process.levels, nuq.levels.apot(4, signed=False))


@pytest.mark.parametrize("qconfig", [QCONFIGS["optimal"], QCONFIGS["groups"]])
def test_a_mean_of_two_runs_of_one_length(qconfig):
    soup = nuq.prepare_qat(mlp(), qconfig)
    runs = [copy.deepcopy(soup) for _ in range(2)]
    for run in runs:
        list(steps(run, 40))
    first, second = (run.state_dict() for run in runs)
    soup.load_state_dict({key: (first[key] + second[key]) / 2 for key in first})
    errors = [relative_error(nuq.convert(m)[0].weight, m[0].weight) for m in (soup, *runs)]
    assert errors[0] < 1.5 * max(errors[1:])


def test_an_average_in_float64_and_a_copy_made_in_inference_mode():
    live, x = nuq.prepare_qat(mlp().double(), QCONFIGS["optimal"]), torch.randn(3, 8, 16).double()
    average = AveragedModel(live, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    for batch in x:
        average.update_parameters(train(live, [batch]))
    with torch.inference_mode():
        assert_same_bits(copy.deepcopy(average).eval()(x), nuq.convert(average.module)(x))


def test_an_export_never_misses_an_average():
    live, x = nuq.prepare_qat(mlp(), QCONFIGS["optimal"]), torch.randn(8, 16)
    next(training := steps(live, 20))
    average = AveragedModel(live, use_buffers=True).eval()
    for _ in training:
        average.update_parameters(live)
    with pytest.raises(RuntimeError, match="averaged buffers.*run one batch"):
        torch.export.export(average.module, (x,))
    expected = average(x)
    assert_same_bits(torch.export.export(average.module, (x,)).module()(x), expected)


def test_an_average_is_switched_on_with_the_live_model():
    live = nuq.prepare_qat(mlp(), QCONFIGS["optimal"]).apply(ao.disable_fake_quant)
    average = AveragedModel(live).eval()
    next(steps(live.apply(ao.enable_fake_quant), 1))
    average.update_parameters(live)
    assert_same_bits(average(x := torch.randn(8, 16)), live.eval()(x))


def test_a_learned_scale_follows_the_weight_until_training_begins():
    model = nuq.prepare_qat(nn.Linear(16, 8), nuq.qconfig(LEARNED.with_args(axis=0))).eval()
    model(x := torch.randn(4, 16))
    before = nuq.convert(model).weight
    model.weight.data *= 8
    assert_same_bits(nuq.convert(model).weight, before * 8)
    assert_same_bits(nuq.convert(model)(x), model(x))


def test_an_average_keeps_its_switches():
    average = AveragedModel(
        live := nuq.prepare_qat(mlp(), QCONFIGS["optimal"]),
        use_buffers=True,
        avg_fn=lambda old, new, _: old * 0.9 + new * 0.0999,
    )
    for _ in steps(live, 3):
        average.update_parameters(live)
    (loaded := nuq.prepare_qat(mlp(), QCONFIGS["optimal"])).load_state_dict(
        average.module.state_dict()
    )
    assert_same_bits(loaded.eval()(x := torch.randn(8, 16)), nuq.convert(average.module)(x))


@pytest.mark.parametrize("frozen", [False, True])
def test_scales_belong_to_the_weight_that_is_converted(frozen):
    model = nuq.prepare_qat(nn.Linear(16, 8), nuq.qconfig(optimal(axis=0)))
    model(torch.randn(4, 16))
    before = nuq.convert(model).weight
    model.weight.data *= 8
    model.apply(ao.disable_observer if frozen else ao.enable_observer)
    assert_same_bits(nuq.convert(model).weight, before * 8)


def test_frozen_scales_stay():
    quantizer, weight = nuq.FakeQuantize(axis=0), nn.Parameter(torch.randn(8, 16))
    first = quantizer(weight)
    quantizer.disable_observer()
    assert_same_bits(quantizer(weight), first)
    weight.data *= 8
    assert quantizer(weight).abs().max() == first.abs().max()
    quantizer.enable_observer()
    assert_same_bits(quantizer.eval()(weight), first * 8)


class Regression(lightning.LightningModule):
    def __init__(self, qconfig):
        super().__init__()
        self.model = nuq.prepare_qat(mlp(), qconfig)

    def training_step(self, x, index):
        return loss(self.model, x)

    def validation_step(self, x, index):
        self.model(x)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def fit(folder, callbacks=(), epochs=4, resume=None, **options):
    torch.manual_seed(1)
    module, data = Regression(QCONFIGS["optimal"]), torch.randn(30, 64, 16)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=list(callbacks),
        default_root_dir=folder,
        **quiet | options,
    )
    loaders = (torch.utils.data.DataLoader(d, batch_size=None) for d in (data, data[:2] * 10))
    trainer.fit(module, *loaders, ckpt_path=resume)
    return module.model, trainer.checkpoint_callback.best_model_path


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
class TestLightning:
    def test_weight_averaging(self, tmp_path):
        callback = WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.9))
        averaged, live = fit(tmp_path / "a", [callback])[0], fit(tmp_path / "b")[0]
        assert not averaged[0].weight.equal(live[0].weight)
        assert error_of_conversion(averaged) < 1.5 * error_of_conversion(live)

    def test_the_sanity_check_leaves_no_trace(self, tmp_path):
        checked, plain = (fit(tmp_path / str(n), num_sanity_val_steps=n)[0] for n in (2, 0))
        x = torch.randn(64, 16)
        assert_same_bits(nuq.convert(checked)(x), nuq.convert(plain)(x))

    def test_resuming(self, tmp_path):
        resumed = fit(tmp_path / "a", resume=fit(tmp_path / "b", epochs=2)[1])[0]
        unbroken = fit(tmp_path / "c")[0]
        torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
