"""The training step of every native backend against the reference."""

import random

import pytest
import torch
from backends import EMULATOR, native_backends, using
from helpers import DTYPES, assert_same_bits, spoil

from nuq_observers import ops
from nuq_observers._kernels import step
from nuq_observers.formats import Blocks, Granularity, compute_dtype

pytestmark = pytest.mark.parametrize("native", native_backends())
SHAPES = [(), (7,), (33, 65), (5, 3, 3, 3), (3, 2500), (4, 64, 32), (40_001,), (1100, 2), (1, 90)]
if EMULATOR:  # Each of its threads is a fiber, and a row of the sample takes a warp of them.
    SHAPES = [(), (7,), (9, 65), (5, 3, 3, 3), (2, 40, 17), (130, 2), (1, 90), (3, 11, 35)]


def random_step(rng, dtype):
    shape = rng.choice(SHAPES)
    axis, group_size = rng.choice([None, *range(len(shape))]), rng.choice([None, None, 3, 16, 1500])
    tables = (shape[axis],) if axis is not None and shape[axis] < 70 and rng.random() < 0.4 else ()
    if tables and axis == len(shape) - 1:
        group_size = None
    capacity = rng.choice([2, 4, 8, 16, 16, 32, 256])
    count = rng.choice([capacity, max(capacity - 1, 2), rng.randint(2, capacity)])
    levels = (torch.rand(*tables, count) + 0.01).cumsum(-1) / count * 4 - rng.choice([0, 1])
    levels = levels[..., torch.arange(capacity).clamp(max=count - 1)].contiguous()
    scale_shape, real = Blocks(shape, axis, group_size).scale_shape, compute_dtype(dtype)
    rule = rng.randrange(4)
    gains = rng.choice([None, (1,), scale_shape]) if rule == step.GIVEN else None
    per_channel = axis is not None and group_size is None
    rows, width = shape[axis] if per_channel else rng.choice([1, 16]), rng.choice([1, 8, 64])
    job = step.Step(
        levels,
        torch.randn(scale_shape, dtype=real),
        torch.randn(scale_shape, dtype=real).relu(),
        None if gains is None else torch.randn(gains) / 4,
        rng.choice([None, torch.randn(*tables, capacity - 1) * rng.choice([0.3, 3])]),
        rng.choice([None, torch.tensor(2**40 + 7)]),
        rng.choice([None, torch.zeros(2, rows, step.SAMPLE_HEADER + width)]),
        torch.zeros(2, dtype=torch.int64),
        rule,
        rng.choice([torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn]),
        rng.random() < 0.9,
    )
    return torch.randn(3, *shape, dtype=torch.float64).to(dtype), job, (axis, group_size)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(12 if EMULATOR else 60))
def test_random_steps(native, dtype, seed):
    torch.manual_seed(seed)
    batches, job, blocks = random_step(random.Random(seed), dtype)
    batches, incoming = spoil(batches), torch.randn(batches.shape[1:]).to(dtype)
    gain_count = 0 if job.log_gain is None else job.log_gain.numel()
    wanted = bool(gain_count or seed % 2), gain_count, job.log_gaps is not None, incoming.numel()

    def compute(backend):
        sample, counts = None if job.sample is None else job.sample.clone(), job.counts.clone()
        own = job._replace(sample=sample, counts=counts)
        with using(backend):
            results = [ops.step(x, *own, Granularity(*blocks)) for x in batches]
            grid = *results[-1][1:], job.seed, Granularity(*blocks)
            masked, *sums = ops.step_gradients(batches[-1], incoming, *grid, *wanted)
        return [*sum(results, ()), masked, counts, *[sample] * (sample is not None)], sums

    (exact, sums), (expected, expected_sums) = compute(native), compute("reference")
    for actual, right in zip(exact, expected, strict=True):
        assert_same_bits(actual, right)
    for actual, right in zip(sums, expected_sums, strict=True):
        size = float(right.abs().max()) if right.numel() else 0
        torch.testing.assert_close(actual, right, rtol=1e-3, atol=size * 1e-5)


@pytest.mark.parametrize("blocks", [(None, None), (0, None), (1, None), (None, 50)], ids=str)
def test_the_thread_count_changes_no_sum(native, blocks):
    x, incoming = torch.randn(2, *(60, 300) if EMULATOR else (150, 3000))
    scale, threads = torch.rand(Blocks(x.shape, *blocks).scale_shape) + 1, torch.get_num_threads()
    tables = torch.linspace(-1, 1, 16).repeat(2, 1)

    def compute(count):
        torch.set_num_threads(count)
        return ops.step_gradients(
            x, incoming, tables, scale, None, Granularity(*blocks), True, 1, True, 9
        )

    try:
        with using(native):
            torch.testing.assert_close(compute(3), compute(1), rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)
