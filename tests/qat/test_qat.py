import copy
import math
import pickle

import pytest
import safetensors.torch
import torch
import torch.ao.quantization as ao
from helpers import GRANULARITIES, OBSERVERS, label, mlp, optimal, relative_error, train
from torch import nn
from torch.utils.checkpoint import checkpoint

import nuq_observers as nuq


def qat_model(**options):
    config = nuq.qconfig(optimal(group_size=8, **options), optimal(momentum=0.1, **options))
    return nuq.prepare_qat(mlp(), config)


@pytest.mark.parametrize("factory", OBSERVERS, ids=label)
@pytest.mark.parametrize("options", GRANULARITIES, ids=str)
def test_a_weights_scales_follow_it_between_refits(factory, options):
    quantizer, weight = (
        nuq.FakeQuantize(factory, refit_every=100, **options),
        nn.Parameter(torch.randn(8, 32)),
    )
    first = quantizer(weight)
    assert torch.equal(quantizer(weight), first)
    weight.data /= 64
    assert torch.equal(quantizer(weight), first / 64)


@pytest.mark.parametrize(
    ("refit_every", "expected"), [(None, [0, 1, 2, 4, 8, 16, 32, 64]), (30, [0, 30, 60])]
)
@pytest.mark.parametrize("role", ["weight", "activation"])
def test_the_schedule(refit_every, expected, role):
    quantizer, refits, last = (
        nuq.FakeQuantize(refit_every=refit_every, role=role),
        [],
        torch.empty(0),
    )
    for step in range(70):
        quantizer(torch.randn(200))
        levels = quantizer.calculate_levels()[0]
        refits += [] if torch.equal(levels, last) else [step]
        last = levels
    assert refits == expected


def test_only_activations_are_masked():
    x = torch.cat([torch.randn(5000), torch.tensor([30.0])])
    for role, outlier_gradient in (("weight", 1), ("activation", 0)):
        leaf = x.clone().requires_grad_()
        nuq.FakeQuantize(nuq.APoTObserver, role=role, clip=99.9)(leaf).sum().backward()
        assert leaf.grad[-1] == outlier_gradient and leaf.grad.mean() > 0.99


@pytest.mark.parametrize("role", ["weight", "activation"])
def test_validation_changes_nothing_and_rounds_to_nearest(role):
    quantizer, x = nuq.FakeQuantize(role=role, rounding="stochastic"), torch.randn(500)
    assert not torch.equal(quantizer(x), quantizer(x))
    state = quantizer.state_dict()
    quantizer.eval()(x * 100)
    torch.testing.assert_close(quantizer.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(quantizer(x), nuq.fake_quantize(x, *quantizer.calculate_levels()))


def test_eval_batches_calibrate_before_training():
    quantizer, observer = nuq.FakeQuantize().eval(), nuq.OptimalObserver()
    for batch in torch.randn(5, 100):
        quantizer(batch), observer(batch)
    torch.testing.assert_close(
        quantizer.calculate_levels(), observer.calculate_levels(), rtol=0, atol=0
    )


def test_torchs_switches_work_and_survive_a_reload():
    quantizer, x = nuq.FakeQuantize(), torch.randn(100)
    quantizer.apply(ao.disable_fake_quant)
    assert quantizer(x) is x
    quantizer.apply(ao.enable_fake_quant).apply(ao.disable_observer)
    loaded = nuq.FakeQuantize()
    loaded.load_state_dict(quantizer.state_dict())
    assert loaded(x * 100).max() <= x.max()
    assert loaded.apply(ao.enable_observer)(x * 100).max() > 50


def test_frozen_on_non_finite_values():
    quantizer = nuq.FakeQuantize()
    quantizer(torch.randn(100))
    quantizer.disable_observer()
    levels, scale = quantizer.calculate_levels()
    out = quantizer(torch.tensor([math.nan, math.inf, -math.inf]))
    assert out[0].isnan() and torch.equal(out[1:], levels[[-1, 0]] * scale)


def test_frozen_before_any_data_names_the_layer():
    model = qat_model().apply(ao.disable_observer)
    with pytest.raises(RuntimeError, match="layer '0' has seen no data"):
        model(torch.randn(2, 16))
    assert isinstance(model[0].weight, nn.Parameter)


@pytest.mark.parametrize("clip", [None, "mse", 95.0])
def test_grouped_activations_get_new_scales_on_each_call(clip):
    quantizer, x = nuq.FakeQuantize(group_size=32, clip=clip), torch.randn(16, 64)
    quantizer(x)
    other = torch.randn(3, 5, 50) * 1000
    assert relative_error(quantizer.eval()(other), other) < 0.03


def test_training_after_calibration_in_inference_mode():
    model, batches = qat_model(), torch.randn(3, 8, 16)
    with torch.inference_mode():
        model(batches[0])
    frozen = copy.deepcopy(model).apply(ao.disable_observer)
    for trained in (model, frozen):
        before = trained[0].weight.clone()
        assert not torch.equal(train(trained, batches)[0].weight, before)


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_resumed_run_equals_an_unbroken_one(steps):
    batches, model = torch.randn(6, 8, 16), qat_model()
    train(model, batches[:steps])
    loaded = qat_model()
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    for resumed in [loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model]:
        train(resumed, batches[steps:])
        torch.testing.assert_close(resumed.state_dict(), loaded.state_dict(), rtol=0, atol=0)


def test_torchs_observer_state_dict_holds_all_the_levels():
    model, x = train(qat_model(), torch.randn(3, 8, 16)), torch.randn(4, 16)
    fresh = qat_model()
    fresh.load_state_dict(dict(model.named_parameters()), strict=False)
    ao.load_observer_state_dict(fresh, ao.get_observer_state_dict(model))
    assert torch.equal(fresh.eval()(x), model.eval()(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(reentrant):
    plain, x = qat_model(rounding="stochastic"), torch.randn(8, 16, requires_grad=True)
    recomputed = copy.deepcopy(plain)
    for run in (plain, lambda x: checkpoint(recomputed, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(x).square().sum().backward()
    assert torch.equal(plain[0].weight.grad, recomputed[0].weight.grad)
    torch.testing.assert_close(plain.state_dict(), recomputed.state_dict(), rtol=0, atol=0)


def test_casting_and_autocast_keep_the_levels():
    model, x = train(qat_model(), torch.randn(2, 8, 16)).eval(), torch.randn(4, 16)
    before = model[2].activation_post_process.calculate_levels()
    with torch.autocast("cpu"):
        assert model(x).dtype is torch.bfloat16
    assert model.bfloat16()(x.bfloat16()).dtype is torch.bfloat16
    torch.testing.assert_close(
        model[2].activation_post_process.calculate_levels(), before, rtol=0, atol=0
    )


def test_a_foreign_observer_is_refused():
    with pytest.raises(TypeError, match="MinMaxObserver"):
        nuq.FakeQuantize(ao.MinMaxObserver)


class HostReads(torch.overrides.TorchFunctionMode):
    """Collects the calls that would make the host wait for a GPU."""

    WAITING = "item tolist numpy cpu nonzero unique median nanmedian bincount masked_select tensor"

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        parts = index if isinstance(index, tuple) else (index,)
        if (
            (name in self.WAITING.split() and (kwargs or {}).get("device") != "cpu")
            or name in ("__bool__", "__int__", "__float__", "__index__")
            or any(torch.is_tensor(part) and part.dtype is torch.bool for part in parts)
        ):
            self.calls.append(name)
        return function(*args, **kwargs or {})


@pytest.mark.skipif(nuq.backend() == "reference", reason="the reference checks its tables")
@pytest.mark.parametrize("role", ["weight", "activation"])
@pytest.mark.parametrize("grid", GRANULARITIES, ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": 0.1}, {"clip": 99.0}, {"clip": "mse"}, {"rounding": "stochastic"}],
    ids=str,
)
def test_only_a_refit_reads_values_on_the_host(role, grid, options):
    module = nuq.FakeQuantize(role=role, refit_every=8, **grid, **options)
    x = torch.randn(8, 32, requires_grad=True)
    with HostReads() as refit:
        module(x)
    with HostReads() as between:
        module(x * 2).sum().backward()
    assert refit.calls and not between.calls


def test_values_left_out_between_refits_are_reported_at_the_next():
    module = nuq.FakeQuantize(refit_every=2)
    module(torch.randn(64))
    module(torch.tensor([1.0, float("nan")]))
    with pytest.warns(UserWarning, match="left 1 NaN"):
        module(torch.randn(64))
    assert module.activation_post_process.left_out == 1


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "iq4_xs"])
def test_an_integer_scale_of_zero_follows_its_block_between_refits(name):
    observer = nuq.FixedLevelsObserver.with_args(levels=name)
    quantizer = nuq.FakeQuantize(observer, role="weight", refit_every=100)
    weight = torch.randn(4, 256)
    quantizer(weight * torch.where(torch.arange(256) < 32, 1e-4, 1))
    assert not quantizer.calculate_levels()[1][:, 0].any()
    assert relative_error(quantizer(weight)[:, :32], weight[:, :32]) < 0.05


def test_integer_scales_of_zero_stay_while_a_start_is_unchanged():
    layer, x = torch.nn.Linear(256, 256), torch.randn(512, 256)
    layer.weight.data *= torch.logspace(-3, 0, 16).repeat_interleave(16)
    qconfig = nuq.qconfig(nuq.FixedLevelsObserver.with_args(levels="q3_k"))
    start = nuq.quantize_model(layer, qconfig, [x], progress=False)
    prepared = nuq.prepare_qat(layer, qconfig, start=start).eval()
    assert nuq.convert(prepared).weight.equal(start.weight)
