import copy

import pytest
import torch
import torch.ao.quantization as ao
from helpers import GRANULARITIES, assert_same_bits, mlp, optimal, relative_error, train
from torch import nn

import nuq_observers as nuq


def learning(observer=nuq.OptimalObserver, **options):
    return nuq.FakeQuantize.with_args(
        observer=observer, learn_scale=True, learn_levels=True, **options
    )


def test_sgd_moves_the_scale_as_torchs_lsq_does():
    table = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-3.0, 4), clip=90)
    module, x = (
        nuq.FakeQuantize(table, learn_scale=True, role="weight"),
        torch.randn(8, 50, requires_grad=True),
    )
    incoming = torch.randn(x.shape)
    gradients = torch.autograd.grad(module(x), [x, module.log_gain], incoming)
    step = module.calculate_levels()[1].reshape(1).requires_grad_()
    theirs = torch._fake_quantize_learnable_per_tensor_affine(
        x, step, torch.zeros(1), -3, 3, (x.numel() * 3) ** -0.5
    )
    expected = torch.autograd.grad(theirs, [x, step], incoming)
    torch.testing.assert_close((gradients[0], gradients[1] * step), expected)


def test_training_finds_the_best_levels_from_a_poor_start():
    x = torch.randn(1, 20_000)
    module = nuq.FakeQuantize(nuq.ExponentialObserver, bits=3, clip="max", learn_levels=True)
    optimizer, first = torch.optim.Adam(module.parameters(), 0.05), relative_error(module(x), x)
    for _ in range(300):
        optimizer.zero_grad()
        (module(x) - x).square().mean().backward()
        optimizer.step()
    assert relative_error(module(x), x) < 0.04 < first  # Lloyd and Max: 0.0345.


def test_no_step_can_disorder_the_levels_or_move_zero():
    module = learning(bits=8)()
    module(torch.randn(5000).relu())
    for size in (1, 100, float("nan")):
        module.log_gaps.data.normal_().mul_(size)
        levels = module.calculate_levels()[0]
        assert (levels.diff() > 0).all() and levels[0] == 0


@pytest.mark.parametrize("grid", [*GRANULARITIES, {"per_channel_levels": True}], ids=str)
@pytest.mark.parametrize("flow", ["ours", "stock"])
def test_learned_models_resume_and_ship_exactly(grid, flow):
    qconfig, model = nuq.qconfig(learning(bits=3, **grid), learning()), mlp()
    batches = torch.randn(6, 8, 16)

    def prepared():
        if flow == "ours":
            return nuq.prepare_qat(model, qconfig)
        (fresh := copy.deepcopy(model)).qconfig = qconfig
        return ao.prepare_qat(fresh)

    unbroken, resumed = train(prepared(), batches).eval(), prepared()
    resumed.load_state_dict(train(prepared(), batches[:3]).state_dict())
    assert_same_bits(train(resumed, batches[3:]).eval()(batches[0]), unbroken(batches[0]))
    assert_same_bits(nuq.convert(unbroken)(batches[0]), unbroken(batches[0]))
    learned = [p for name, p in unbroken.half().named_parameters() if "log_" in name]
    assert len(learned) == 8 and all(p.any() and p.dtype is torch.float32 for p in learned)


@pytest.mark.parametrize("wrap", [optimal, learning], ids=["frozen", "learned"])
def test_qat_goes_on_from_a_ptq_result(wrap):
    model, x = mlp(), torch.randn(64, 16)
    qconfig = nuq.qconfig(wrap(bits=3, group_size=8), wrap())
    start = nuq.quantize_model(model, qconfig, [x], progress=False)
    prepared = nuq.prepare_qat(model, qconfig, start=start)
    for training in (False, True):
        assert_same_bits(prepared.train(training)(x), start(x))
    assert (
        relative_error(prepared[0].weight, model[0].weight)
        < relative_error(start[0].weight, model[0].weight) / 2
    )
    trained = train(prepared, [x] * 100).eval()
    assert trained(x).square().mean() < start(x).square().mean() / 2
    assert_same_bits(nuq.convert(trained)(x), trained(x))


def test_a_start_that_does_not_fit_is_refused():
    start = nuq.quantize_model(mlp(), nuq.qconfig(optimal(group_size=8)), progress=False)
    with pytest.raises(ValueError, match="layer '0' of start has 4 bits"):
        nuq.prepare_qat(mlp(), nuq.qconfig(optimal(group_size=4)), start=start)
    with pytest.raises(ValueError, match=r"no packed weight of the shape \(8, 16\)"):
        nuq.prepare_qat(mlp(8), nuq.qconfig(optimal(group_size=8)), start=start)


def test_normalised_weights():
    weight = nuq.FakeQuantize.with_args(observer=nuq.APoTObserver, normalize=True, learn_scale=True)
    layer, x = nn.Linear(64, 32), torch.randn(4, 64)
    layer.weight.data += 5
    prepared = train(nuq.prepare_qat(layer, nuq.qconfig(weight)), [x], 1e-4).eval()
    converted = nuq.convert(prepared)
    assert_same_bits(converted(x), prepared(x))
    assert torch.std_mean(converted.weight) == pytest.approx((1, 0), abs=0.05)


@pytest.mark.parametrize(
    "options", [{"normalize": True}, {"learn_scale": True, "group_size": 8}], ids=str
)
def test_what_an_activation_cannot_do(options):
    with pytest.raises(ValueError, match="activation"):
        nuq.qconfig(None, nuq.FakeQuantize.with_args(**options))
