import copy
import io
import re
from pathlib import Path

import pytest
import torch
from helpers import mlp, run_python
from torch import nn

import nuq_observers as nuq
from nuq_observers import bfp

PAIRS = [
    (bfp.BFPSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}),
    (bfp.BFPAdam, torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    (bfp.BFPASGD, torch.optim.ASGD, {"t0": 2}),
]
each_pair = pytest.mark.parametrize(("ours", "theirs", "options"), PAIRS)
X = torch.linspace(-3, 3, 128).view(8, 16).sin()


def run(model, optimizer, steps, closure=False):
    def evaluate():
        optimizer.zero_grad()
        (loss := model(X.to(model[0].weight.dtype)).square().mean()).backward()
        return loss

    for _ in range(steps):
        optimizer.step(evaluate) if closure else (evaluate(), optimizer.step())
    return weights(model)


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def test_the_worked_example():
    results = []
    for wide in (15, None):
        w = nn.Parameter(torch.tensor([0.5, -0.25]))
        optimizer = bfp.BFPSGD([w], 0.01, mant_bits=3, weight_mant_bits=wide, rounding="nearest")
        w.grad = torch.tensor([0.1, 0.2])
        for _ in range(100):
            optimizer.step()
        results.append(w.tolist())
    # Without a wide copy, 0.499 clamps to 7 / 16, and no later step is large enough to count.
    assert results == [[0.375, -0.4375], [0.4375, -0.25]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("ours", "theirs"), [pair[:2] for pair in PAIRS])
def test_by_default_weights_grow_as_they_do_in_float(ours, theirs, dtype):
    w, exact = (nn.Parameter(torch.full((64,), 0.875, dtype=d)) for d in (dtype, torch.float32))
    w.grad, exact.grad = -torch.ones_like(w), -torch.ones_like(exact)
    for optimizer in (ours([w], 2e-3, mant_bits=7), theirs([exact], 2e-3)):
        for _ in range(150):
            optimizer.step()
    assert exact.min() > 1.17 and (w - exact).abs().max() < 2**-6


def test_a_run_without_a_master_copy_resumes_without_one():
    first = bfp.BFPAdam((model := mlp()).parameters(), mant_bits=4, weight_mant_bits=None)
    run(model, first, 2)
    resumed = bfp.BFPAdam((twin := copy.deepcopy(model)).parameters(), mant_bits=4)
    resumed.load_state_dict(copy.deepcopy(first.state_dict()))
    assert run(twin, resumed, 3).equal(run(model, first, 3))


def test_stochastic_rounding_keeps_small_updates():
    w = nn.Parameter(torch.full((20_000,), 0.5))
    optimizer = bfp.BFPSGD([w], 0.01, mant_bits=3, weight_mant_bits=None)
    w.grad = torch.full_like(w, -0.1)
    for _ in range(20):
        optimizer.step()
    assert w.mean().item() == pytest.approx(0.52, abs=2e-3)


@each_pair
@pytest.mark.parametrize("closure", [False, True])
def test_fp32_is_torchs_optimizer(ours, theirs, options, closure):
    twin = copy.deepcopy(model := mlp())
    optimizer = ours(model.parameters(), 0.05, num_format="fp32", **options)
    plain = theirs(twin.parameters(), 0.05, **options)
    assert run(model, optimizer, 4, closure).equal(run(twin, plain, 4, closure))
    states = copy.deepcopy((optimizer.state_dict(), plain.state_dict()))
    plain.load_state_dict(states[0])
    optimizer.load_state_dict(states[1])
    assert run(model, optimizer, 2).equal(run(twin, plain, 2))


@each_pair
@pytest.mark.parametrize("wide", [None, 12])
def test_a_step_is_torchs_and_then_a_rounding(ours, theirs, options, wide):
    twin = copy.deepcopy(model := mlp())
    rounding = {"mant_bits": 5, "weight_mant_bits": wide, "tile": 8, "rounding": "nearest"}
    optimizer = ours(model.parameters(), 0.05, **rounding, **options)
    plain = theirs(twin.parameters(), 0.05, **options)
    schedules = [torch.optim.lr_scheduler.StepLR(o, 1, 0.7) for o in (optimizer, plain)]
    for _ in range(4):
        for own, other in zip(model.parameters(), twin.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        gradients = [p.grad.clone() for p in model.parameters()]
        for each in (optimizer, plain, *schedules):
            each.step()
        for own, other, gradient in zip(
            model.parameters(), twin.parameters(), gradients, strict=True
        ):
            other.data = bfp.quantize(other.data, wide or 5, tile=8)
            assert own.equal(bfp.quantize(other, 5, tile=8)) and own.grad.equal(gradient)
            assert optimizer.state[own].keys() == plain.state[other].keys()


@each_pair
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("first", [0, 1, 3])
def test_a_resumed_run_equals_an_unbroken_one(ours, theirs, options, dtype, first):
    def build(model, seed):
        return ours(
            model.parameters(), 0.05, mant_bits=4, weight_mant_bits=12, seed=seed, **options
        )

    optimizer = build(model := mlp().to(dtype), 1)
    run(model, optimizer, first)
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    runs = [copy.deepcopy((model, optimizer))]
    for order in (1, -1):
        runs.append((fresh := mlp().to(dtype), build(fresh, 2)))
        states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        for part, state in list(zip(runs[-1], states, strict=True))[::order]:
            part.load_state_dict(state)
    expected = run(model, optimizer, 3)
    assert all(run(*pair, 3).equal(expected) for pair in runs)


def test_torchs_distributed_checkpoint_keeps_the_whole_state():
    from torch.distributed.checkpoint import state_dict as tools

    model, fresh = mlp(), mlp()
    ours, other = (
        bfp.BFPAdam(m.parameters(), mant_bits=3, weight_mant_bits=9) for m in (model, fresh)
    )
    run(model, ours, 3)
    tools.set_optimizer_state_dict(
        fresh, other, copy.deepcopy(tools.get_optimizer_state_dict(model, ours))
    )
    fresh.load_state_dict(model.state_dict())
    assert run(fresh, other, 3).equal(run(model, ours, 3))


def test_a_wide_copy_can_come_and_go_in_half_precision():
    plain = torch.optim.Adam((model := mlp().bfloat16()).parameters())
    run(model, plain, 1)
    optimizer = bfp.RoundedOptimizer(plain, 7, weight_mant_bits=15)
    for number_format, dtype in (("bfp", torch.float32), ("fp32", torch.bfloat16)):
        optimizer.param_groups[0]["num_format"] = number_format
        run(model, optimizer, 1)
        assert optimizer.state[model[0].weight]["exp_avg"].dtype is dtype


def test_weights_on_a_lopsided_table_do_not_shrink():
    w, options = nn.Parameter(torch.tensor([3.5, -1, 0.2])), {"rounding": "nearest"}
    optimizer = bfp.RoundedOptimizer(torch.optim.SGD([w]), levels=torch.arange(-8.0, 8), **options)
    w.grad = torch.zeros(3)
    for _ in range(5):
        optimizer.step()
    assert w.tolist() == [3.5, -1, 0]


def test_replicas_agree_whatever_their_global_seeds():
    model, results = mlp(), []
    for seed in range(2):
        torch.manual_seed(seed)
        replica, before = copy.deepcopy(model), torch.get_rng_state()
        results.append(run(replica, bfp.BFPAdam(replica.parameters(), mant_bits=4), 3))
        assert torch.get_rng_state().equal(before)
    other = run(model, bfp.BFPAdam(model.parameters(), mant_bits=4, seed=1), 3)
    assert results[0].equal(results[1]) and not results[0].equal(other)


def test_groups_have_their_own_formats():
    model = mlp()
    groups = [{"params": [model[0].weight], "mant_bits": 2}, {"params": [model[2].weight]}]
    optimizer, frozen = bfp.BFPSGD(groups, 0.1, mant_bits=6), model[2].bias.requires_grad_(False)
    optimizer.add_param_group({"params": [model[0].bias], "num_format": "fp32"})
    optimizer.add_param_group({"params": [frozen]})
    before = frozen.clone()
    run(model, optimizer, 2)
    assert len(model[0].weight.unique()) <= 7 < len(model[2].weight.unique())
    assert model[2].weight.equal(bfp.quantize(model[2].weight, 6))
    assert not model[0].bias.equal(bfp.quantize(model[0].bias, 15)) and frozen.equal(before)


@pytest.mark.parametrize("untracked", [False, True])
def test_what_others_write_to_a_parameter_stays(untracked):
    optimizer = bfp.BFPSGD((model := mlp()).parameters(), 1e-6, mant_bits=7)
    run(model, optimizer, 2)
    nn.init.constant_(model[0].weight.data if untracked else model[0].weight, 0.25)
    run(model, optimizer, 1)
    assert (model[0].weight - 0.25).abs().max() < 0.005


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler(fused):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 1024.0)
    twin, options = copy.deepcopy(model), {"mant_bits": 6, "weight_mant_bits": 15, "fused": fused}
    optimizer = bfp.BFPAdam(model.parameters(), **options)
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model(X).square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weights(model).equal(run(twin, bfp.BFPAdam(twin.parameters(), **options), 2))


@pytest.mark.parametrize("base", [torch.optim.Adagrad, torch.optim.AdamW])
def test_any_optimizer_keeps_weights_on_any_table(base):
    model, levels = mlp(), nuq.levels.nf4()
    before, options = model(X).square().mean(), {"levels": levels, "scale": 0.5}
    optimizer = bfp.RoundedOptimizer(base(model.parameters(), 0.03), weight_mant_bits=23, **options)
    assert torch.isin(run(model, optimizer, 4, closure=True), levels * 0.5).all()
    assert model(X).square().mean() < before / 2


def test_a_closure_that_runs_many_times_sees_each_move():
    twin, options = copy.deepcopy(model := mlp().double()), {"max_iter": 4}
    base = torch.optim.LBFGS(model.parameters(), **options)
    optimizer = bfp.RoundedOptimizer(base, 23, weight_mant_bits=23, rounding="nearest")
    expected = run(twin, torch.optim.LBFGS(twin.parameters(), **options), 2, closure=True)
    torch.testing.assert_close(run(model, optimizer, 2, closure=True), expected, rtol=0, atol=1e-5)


def test_a_table_with_computed_scales_keeps_an_overflow_visible():
    w = nn.Parameter(torch.randn(4, 2, 8))
    optimizer = bfp.RoundedOptimizer(torch.optim.SGD([w]), levels=nuq.levels.ternary(), axis=0)
    w.grad = torch.zeros_like(w)
    w.grad[0, 0, 0] = torch.inf
    optimizer.step()
    assert w.isinf().sum() == 1 and [len(row.abs().unique()) for row in w] == [3, 2, 2, 2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"mant_bits": 0}, "mant_bits must be an integer from 1"),
        ({"mant_bits": 7, "weight_mant_bits": 6}, "at least mant_bits"),
        ({"mant_bits": None}, "mant_bits or levels"),
        ({"mant_bits": 7, "rounding": "stoch"}, "rounding must be"),
        ({"mant_bits": 7, "num_format": "fp16"}, "num_format must be"),
        ({"mant_bit": 7}, "mant_bit'"),
        ({"mant_bits": 7, "tile_size": 8}, "tile_size"),
    ],
)
def test_bad_options_are_refused_before_anything_changes(options, reason):
    model = mlp()
    with pytest.raises((ValueError, TypeError), match=reason):
        bfp.BFPAdam(model.parameters(), **options)
    optimizer = bfp.BFPAdam(model[0].parameters(), mant_bits=7)
    with pytest.raises(ValueError, match=reason):
        optimizer.add_param_group({"params": model[2].parameters(), **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("wide", [None, 15])
def test_a_refused_sparse_gradient_changes_nothing(wide):
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 2))
    model(torch.tensor([1, 3])).sum().backward()
    before, options = weights(model), {"mant_bits": 7, "weight_mant_bits": wide}
    optimizer = bfp.BFPAdam([{"params": m.parameters()} for m in model[::-1]], **options)
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert weights(model).equal(before) and not optimizer.state
    bfp.BFPSGD(model.parameters(), 0.1, **options).step()
    assert model[0].weight.equal(bfp.quantize(model[0].weight, 7))


def test_wrong_state_is_refused():
    optimizer = bfp.BFPAdam((model := mlp()).parameters(), mant_bits=4, weight_mant_bits=12)
    run(model, optimizer, 1)
    state, other = optimizer.state_dict(), bfp.BFPAdam(mlp(8).parameters(), mant_bits=7)
    with pytest.raises(ValueError, match="shape"):
        other.load_state_dict(state)
    state["param_groups"][0]["rounding_state"]["version"] = 2
    with pytest.raises(ValueError, match="version is 2.*upgrade"):
        other.load_state_dict(state)
    assert not other.state and other.param_groups[0]["mant_bits"] == 7


def test_the_tutorial():
    tutorial = Path(__file__).parents[2] / "tutorials/block_floating_point.py"
    accuracies = re.findall(r"([\d.]+)%", run_python(None, tutorial, "--epochs=3").stdout)
    assert len(accuracies) == 3 and min(map(float, accuracies)) > 75
