"""Run by test_hook.py on three ranks. A group of two covers the exchange without shards."""

import copy
import gc
import io
import math
import pickle
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from nuq_observers import compress
from nuq_observers.compress import segments


class Net(nn.Module):
    """Defined in another order than it runs, so that DDP's second buckets differ from its first."""

    def __init__(self):
        super().__init__()
        self.last, self.first, self.middle = nn.Linear(48, 4), nn.Linear(32, 48), nn.Linear(48, 48)

    def forward(self, x, skip=False):
        x = self.first(x).tanh()
        return self.last(x if skip else self.middle(x).tanh())


class Job:
    def __init__(self, group, name, dtype=torch.float32, ddp=None, hook=None, model=Net, **options):
        torch.manual_seed(0)
        self.group, self.dtype, self.model = group, dtype, model().to(dtype)
        self.ddp = DistributedDataParallel(
            self.model, process_group=group, bucket_cap_mb=0.005, **ddp or {}
        )
        if name is not None:
            compressor = compress.create(name, **options)
            self.state = compress.HookState(compressor, **hook or {})
            self.ddp.register_comm_hook(self.state, compress.hook)

    def loss(self, step, module=None, **options):
        generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
        x = torch.randn(16, 32, generator=generator).to(self.dtype)
        return (module or self.ddp)(x, **options).square().mean()

    def gradient(self, step, factor=1, **options):
        self.model.zero_grad()
        (self.loss(step, **options) * factor).backward()
        return self.agreed()

    def agreed(self):
        own = torch.cat([p.grad.flatten() for p in self.model.parameters() if p.grad is not None])
        each = [torch.empty_like(own) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(each, own, self.group)
        assert all(other.nan_to_num().equal(own.nan_to_num()) for other in each)
        return own.double()


def error(actual, expected):
    return float((actual - expected).square().sum() / expected.square().sum())


def every_method_gives_all_ranks_one_gradient(group):
    exact, world = Job(group, None).gradient(0), dist.get_world_size(group)
    for name in compress.METHODS:
        job = Job(group, name)
        assert job.state.error_feedback == (name in ("top_k", "one_bit", "bucket_uniform"))
        results = [job.gradient(0) for _ in range(2)]
        assert error(results[1], exact) < {"none": 1e-12, "rotated": 0.03}.get(name, 100), name
        if name == "optimal":  # It has refitted by itself.
            assert error(results[1], exact) < 2 * job.state.compressor.expected_variance()
            assert error(results[1], exact) < error(results[0], exact)
        if name == "qinf":
            ideal = 2 * len(exact) / 2 * 2 * (world - 1) / world
            assert ideal < job.state.bytes_sent < 1.2 * ideal and job.state.steps == 2


def noise_is_independent_across_ranks_and_steps(group):
    job, world = Job(group, "rotated", bits=2), dist.get_world_size(group)
    job.loss = lambda step: job.ddp(torch.linspace(-1, 1, 512).view(16, 32).sin()).square().mean()
    with job.ddp.no_sync():
        exact = job.gradient(0)
    results, variance = torch.stack([job.gradient(0) for _ in range(30)]), 0.133
    expected = variance / 2 if world == 2 else variance * (1 + (world - 1) / world**2)
    assert 0.8 < sum(error(result, exact) for result in results) / 30 / expected < 1.2
    assert error(results.mean(0), exact) < 1.5 * expected / 30


def error_feedback_loses_nothing(group):
    for name in ("top_k", "one_bit", "bucket_uniform"):
        job, plain = Job(group, name), Job(group, None)
        missing = sum(plain.gradient(step) - job.gradient(step) for step in range(4))
        residuals = job.state.state_dict()["residuals"]
        owed = torch.cat([residuals[number] for number in sorted(residuals)])
        assert len(residuals) > 1
        dist.all_reduce(owed, group=group)
        parts = missing.split([p.numel() for p in job.model.parameters()])[::-1]
        assert error(owed / dist.get_world_size(group), torch.cat(parts)) < 1e-9, name


def a_resumed_run_equals_an_unbroken_one(group):
    for name in ("one_bit", "optimal"):
        job, saved, results = Job(group, name, hook={"seed": 7}), [], []
        for step in range(5):
            torch.save(job.state.state_dict(), file := io.BytesIO())
            saved.append(file.getvalue())
            results.append(job.gradient(step))
        for first in (0, 1, 3):
            resumed = Job(group, name)
            resumed.state.load_state_dict(torch.load(io.BytesIO(saved[first]), weights_only=True))
            assert all(resumed.gradient(step).equal(results[step]) for step in range(first, 5))
            assert resumed.state.bytes_sent == job.state.bytes_sent
        for twin in (copy.deepcopy(job.state), pickle.loads(pickle.dumps(job.state))):
            assert repr(twin.state_dict()) == repr(job.state.state_dict())


def an_overflow_reaches_all_and_leaves_no_trace(group):
    for name in ("top_k", "one_bit", "optimal", "alq"):
        job = Job(group, name)
        scaler, optimizer = (
            torch.amp.GradScaler("cpu", 4.0),
            torch.optim.SGD(job.model.parameters()),
        )
        job.gradient(0)
        before = job.state.state_dict()
        spoil = job.model.first.bias.register_hook(
            lambda g: g * (math.inf if dist.get_rank() else 1)
        )
        scaler.scale(job.loss(1)).backward()
        scaler.step(optimizer)
        scaler.update()
        spoil.remove()
        assert scaler.get_scale() == 2
        for key in ("residuals", "compressor"):
            torch.testing.assert_close(
                _tensors(job.state.state_dict()[key]), _tensors(before[key]), rtol=0, atol=0
            )
        assert job.gradient(2).isfinite().all()


def _tensors(state):
    return [value for value in state.values() if torch.is_tensor(value)]


def accumulation_unused_parameters_and_half_precision(group):
    for dtype, options in (
        (torch.float16, {"find_unused_parameters": True}),
        (torch.bfloat16, {"find_unused_parameters": True, "gradient_as_bucket_view": True}),
        (torch.float64, {"static_graph": True}),
    ):
        results = []
        for name in (None, "rotated"):
            job = Job(group, name, dtype, options, **{"bits": 6} if name else {})
            unused = {"skip": "static_graph" not in options and dist.get_rank() == 0}
            job.gradient(0, **unused)
            with job.ddp.no_sync():
                job.loss(1).backward()
            job.loss(2, **unused).backward()
            results.append(job.agreed())
        assert error(results[1], results[0]) < 0.004 and job.state.steps == 2


def a_parameter_that_no_rank_used_keeps_its_residual_and_gets_no_noise(group):
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": True}
    for name in ("rotated", "top_k"):
        job = Job(group, name, ddp=options)
        job.gradient(0)
        before = job.state.state_dict()["residuals"]
        job.model.zero_grad(set_to_none=False)
        job.loss(1, skip=True).backward()
        assert not job.model.middle.weight.grad.any() and job.model.first.weight.grad.any()
    after = job.state.state_dict()["residuals"]  # The first segment is the middle layer.
    assert before[0].any() and after[0].equal(before[0]) and not after[1].equal(before[1])


class Tables(nn.Module):
    """Rows in three layouts, of which each rank uses its own, and an input that is always zero."""

    def __init__(self):
        super().__init__()
        self.plain, self.linear = nn.Embedding(50, 32), nn.Linear(32, 40)
        self.stacked = nn.Parameter(torch.randn(2, 50, 32))
        self.transposed = nn.Parameter(torch.randn(32, 50).T)

    def forward(self, x, first=0):
        ids = torch.arange(16) % 4 + 4 * dist.get_rank() + first
        hidden = x * (self.plain(ids) + self.stacked[1, ids] + self.transposed[ids])
        return self.linear(hidden * (torch.arange(32) > 0))


def rows_and_columns_without_a_gradient_get_none(group):
    plain = Job(group, None, model=Tables)
    exact = [plain.gradient(step, first=20 * step) for step in range(2)]
    for name in compress.METHODS:
        job = Job(group, name, model=Tables)
        results = [job.gradient(step, first=20 * step) for step in range(2)]
        assert not results[0][exact[0] == 0].any(), name
        assert name == "top_k" or not results[1][exact[1] == 0].any(), name
        assert error(results[1], exact[1]) < {"none": 1e-12, "rotated": 0.03}.get(name, 1e3), name
        if name == "rotated":
            assert job.state.bytes_sent < 2 * 4 * len(exact[0]) / 5


def a_residual_never_runs_away(group):
    exact = Job(group, None).gradient(0)
    for bits, name in ((2, "q"), (3, "rotated")):
        job = Job(group, name, hook={"error_feedback": True}, bits=bits)
        errors = [error(job.gradient(0), exact) for _ in range(8)]
        assert errors[-1] < 5 * errors[0]
    assert all(residual.any() for residual in job.state.state_dict()["residuals"].values())


def two_models_in_one_backward_pass(group):
    for _ in range(10):
        jobs = Job(group, "none"), Job(group, "none")
        (jobs[0].loss(0) + 100 * jobs[1].loss(0)).backward()
        assert error(jobs[1].agreed(), 100 * jobs[0].agreed()) < 1e-9


def float16_does_not_saturate_in_silence(group):
    job = Job(group, "q", torch.float16, bits=2, zero=True)
    sum((p.float() * 20_000).sum() for p in job.model.parameters()).add(0 * job.loss(0)).backward()
    assert job.agreed().isinf().any()


def the_hook_returns_before_the_other_ranks_arrive(group):
    job, pending = Job(group, None), []

    def hook(state, bucket):
        pending.append(compress.hook(state, bucket))
        if bucket.is_last() and dist.get_rank() == 0:
            assert not any(future.done() for future in pending)
            dist.barrier(group)  # Only now do the others start their backward pass.
        return pending[-1]

    job.ddp.register_comm_hook(compress.HookState(compress.create(), group), hook)
    loss = job.loss(0)
    if dist.get_rank():
        dist.barrier(group)
    loss.backward()
    job.agreed()


def the_hooks_connection_ends_with_it(group):
    gc.collect()
    with mock.patch.object(dist.ProcessGroupGloo, "abort") as abort:
        (job := Job(group, "none")).gradient(0)
        assert not abort.called
        del job
        # The hook's thread lets go of its last exchange only after that has given its result.
        deadline = time.monotonic() + 30
        while not abort.called and time.monotonic() < deadline:
            gc.collect()
    abort.assert_called_once()


def uneven_inputs(group):
    job = Job(group, "one_bit", ddp={"find_unused_parameters": True})
    with job.ddp.join():
        for step in range(1 + dist.get_rank()):
            job.loss(step).backward()
    assert job.state.steps == dist.get_world_size(group)


def a_mean_over_the_ranks_that_still_have_data(group):
    results = []
    for name in (None, "none"):
        job = Job(group, name)
        with job.ddp.join(divide_by_initial_world_size=False):
            for step in range(1 + dist.get_rank()):
                job.model.zero_grad()
                job.loss(step).backward()
        results.append(job.model.first.weight.grad)
    assert error(*results) < 1e-12


class Spare(nn.Module):
    """Its first layer, which is in DDP's last bucket, never runs."""

    def __init__(self, reentrant):
        super().__init__()
        self.spare, self.net, self.reentrant = nn.Linear(64, 64), Net(), reentrant

    def forward(self, x):
        if self.reentrant:
            hidden = checkpoint(self.net.first, x.requires_grad_(), use_reentrant=True)
            return self.net.last(checkpoint(self.net.middle, hidden, use_reentrant=True))
        return self.net(x)


def buckets_that_ddp_skips(group):
    for option in ("find_unused_parameters", "static_graph"):
        options, results = {option: True, "skip_all_reduce_unused_params": True}, []
        for name in (None, "none"):
            job = Job(group, name, ddp=options, model=lambda o=option: Spare(o == "static_graph"))
            results.append(torch.cat([job.gradient(step) for step in range(3)]))
        assert error(*results) < 1e-12 and job.model.spare.weight.grad is None
        assert option == "static_graph" or job.state.steps == 3


def a_frozen_wrapper_still_gives_its_group(group):
    job = Job(group, "none")
    gc.freeze()
    assert error(job.gradient(0), Job(group, None).gradient(0)) < 1e-12


def mistakes_are_errors(group):
    with pytest.raises(RuntimeError, match="another method or other options"):
        Job(group, "q", bits=2 + dist.get_rank()).gradient(0)
    job, other = Job(group, "top_k"), Job(group, "top_k")
    job.gradient(0)
    other.state.load_state_dict(job.state.state_dict() | {"sizes": {0: [1]}, "residuals": {}})
    with pytest.raises(RuntimeError, match="another model"):
        other.gradient(0)
    ddp = DistributedDataParallel(nn.Linear(2, 2, dtype=torch.cfloat), process_group=group)
    ddp.register_comm_hook(compress.HookState(compress.create(), group), compress.hook)
    with pytest.raises(TypeError, match="complex64"):
        ddp(torch.ones(2, dtype=torch.cfloat)).abs().sum().backward()


CHECKS = [
    every_method_gives_all_ranks_one_gradient,
    noise_is_independent_across_ranks_and_steps,
    error_feedback_loses_nothing,
    a_resumed_run_equals_an_unbroken_one,
    an_overflow_reaches_all_and_leaves_no_trace,
    accumulation_unused_parameters_and_half_precision,
    a_parameter_that_no_rank_used_keeps_its_residual_and_gets_no_noise,
    rows_and_columns_without_a_gradient_get_none,
    a_residual_never_runs_away,
    two_models_in_one_backward_pass,
    float16_does_not_saturate_in_silence,
    the_hook_returns_before_the_other_ranks_arrive,
    the_hooks_connection_ends_with_it,
    uneven_inputs,
    a_mean_over_the_ranks_that_still_have_data,
    buckets_that_ddp_skips,
    a_frozen_wrapper_still_gives_its_group,
    mistakes_are_errors,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    segments._FIRST_SIZE = 2000
    gc.freeze()  # Each hook then finds its wrapper sooner.
    pair = dist.new_group([0, 1])
    dist.new_group([1, 2])  # The pair now belongs to different numbers of groups.
    dist.new_group([0], use_local_synchronization=True)  # And now the ranks number them apart.
    for group in [None, pair] if dist.get_rank() < 2 else [None]:
        for check in CHECKS:
            check(group)
    dist.barrier()
    print("agreed")
    dist.destroy_process_group()
