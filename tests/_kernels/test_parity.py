"""Every native backend against the reference, bit for bit."""

import itertools
import math
import random

import pytest
import torch
from backends import EMULATOR, assert_parity, gpu_kernels, native_backends, using
from helpers import DTYPES, seeded, spoil

import nuq_observers as nuq
from nuq_observers import ops
from nuq_observers._kernels import loader, self_check
from nuq_observers.fit.record import record
from nuq_observers.fit.summary import Summary
from nuq_observers.formats import Granularity

pytestmark = pytest.mark.parametrize("native", native_backends())
SHAPES = [(), (1,), (7,), (33, 65), (5, 3, 3, 3), (3, 2500), (4, 64, 32), (70_001,), (1100, 2)]


def random_case(rng, dtype):
    shape = rng.choice(SHAPES)
    axis = rng.choice([None, *range(len(shape))])
    count = rng.choice([2, 3, 4, 5, 8, 9, 15, 16, 17, 32, 33, 64, 65, 128, 255, 256])
    tables = (shape[axis],) if axis is not None and shape[axis] < 100 and rng.random() < 0.3 else ()
    levels = (torch.rand(*tables, count) + 0.01).cumsum(-1)
    options = {
        "axis": axis,
        "group_size": rng.choice([None, None, 1, 3, 16, 64, 1500]),
        "scale_dtype": rng.choice([torch.float32, torch.bfloat16, torch.float16]),
        "rounding": rng.choice(["nearest", "stochastic"]),
    }
    if tables and axis == len(shape) - 1:
        options["group_size"] = None
    x = (torch.randn(shape, dtype=torch.float64) * rng.choice([1e-6, 1, 1000])).to(dtype)
    return (
        x * (torch.rand(shape) < rng.choice([0.02, 1, 1])),
        levels - levels.mean() * rng.random(),
        options,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(10 if EMULATOR else 40))
def test_random_grids(native, dtype, seed):
    torch.manual_seed(seed)
    x, levels, options = random_case(random.Random(seed), dtype)
    hard, incoming = spoil(x).requires_grad_(), torch.randn_like(x)
    scale = nuq.quantize(x, levels, **options).scale
    scale = scale * torch.randn(scale.shape).to(scale.dtype)

    def compute():
        packed = nuq.quantize(x, levels, **options, generator=seeded())
        given = nuq.fake_quantize(hard, levels, scale, **options, generator=seeded())
        return (
            *(packed.data, packed.scale, packed.codes(), packed.dequantize()),
            nuq.fake_quantize(hard, levels, **options, generator=seeded()),
            given,
            *torch.autograd.grad(given, hard, incoming),
            *ops.block_range(hard.detach(), Granularity(options["axis"], options["group_size"])),
        )

    assert_parity(native, compute)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("scale", [1.0, 0.3, -7.1, 4.0, 1e-40, 1e30, -3e38])
def test_values_at_and_beside_every_threshold(native, dtype, scale):
    tables = (
        nuq.levels.nf4(),
        nuq.levels.minifloat("e5m2"),
        nuq.levels.exponential(8, 0.3),
        nuq.levels.apot(3),
        nuq.levels.uniform(4),
        nuq.levels.uniform(8),
        300 + nuq.levels.uniform(6) / 20,
        torch.tensor([-3e38, -3e-45, 0, 1e-45, 5e-45, 3e38]),
    )
    for levels in tables:
        wide = levels.to(dtype)
        x = torch.cat([wide, (wide[1:] + wide[:-1]) / 2]) * scale
        for _ in range(3):
            x = torch.cat(
                [x, x.nextafter(x.new_tensor(math.inf)), x.nextafter(x.new_tensor(-math.inf))]
            ).unique()
        x = x.repeat(40_000 // len(x))
        assert_parity(native, lambda x=x, levels=levels: [nuq.fake_quantize(x, levels, scale)])


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_one_scale_of_any_kind(native, dtype):
    limits = torch.finfo(dtype)
    ends = torch.tensor([0, limits.tiny * limits.eps, limits.tiny, limits.max, math.inf, math.nan])
    x = torch.cat([torch.randn(1001), ends, -ends]).to(dtype)
    scales = torch.tensor([0.7, 1e-45, 1e-38, 7e4, 3e38, 0, math.inf, math.nan])
    tables = nuq.levels.nf4(), nuq.levels.uniform(1), nuq.levels.ternary()
    cases = list(itertools.product(tables, torch.cat([scales, -scales])))
    assert_parity(native, lambda: [nuq.fake_quantize(x, *case) for case in cases])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_value(native, dtype):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    # With the table (0, 1) the output is the scale itself, narrowed. Some are ties.
    nudged = (
        x.float().nan_to_num(1, 1, 1).abs() * (1 + torch.randint(9, x.shape) * 2.0**-11)
    ).clamp(max=3e38)
    top = torch.full_like(x, math.inf)
    assert_parity(
        native,
        lambda: [
            *ops.block_range(x, Granularity(None, 1)),
            nuq.fake_quantize(top, [0, 1], nudged, group_size=1),
        ],
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("centre", [0, 300])
@pytest.mark.parametrize("weighted", [True, False])
def test_histograms(native, dtype, centre, weighted):
    x = torch.randn(200_003).relu() + centre
    x[:1000] *= -torch.logspace(-44, 2, 1000)
    x, weight = spoil(x.to(dtype)), torch.rand(len(x)) if weighted else None

    def histogram(backend):
        summary = Summary()
        with using(backend):
            record(summary, x, weight=weight)
        return summary.left_out, summary.pivot, summary.bins

    torch.testing.assert_close(histogram(native), histogram("reference"), rtol=1e-12, atol=0)


def test_the_thread_count_changes_nothing(native):
    x, weight, threads = torch.randn(300_001), torch.rand(300_001), torch.get_num_threads()

    def compute(count):
        torch.set_num_threads(count)
        record(summary := Summary(), x, weight=weight)
        options = {"group_size": 100, "rounding": "stochastic", "generator": seeded()}
        return summary.bins, nuq.quantize(x, nuq.levels.apot(3), **options).data

    try:
        with using(native):
            torch.testing.assert_close(compute(3), compute(1), rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("back", [False, True])
def test_changes_of_basis(native, dtype, back):
    cases = []
    for rows, columns, width in ((1, 64, 64), (3, 1088, 64), (5, 6, 2), (2, 520, 8), (40, 96, 32)):
        x = spoil(torch.randn(rows * columns + 1).to(dtype))[1:].view(rows, columns)
        scale = (2 ** (-10 * torch.rand(columns))).bfloat16()
        cases += [(x, scale, width), (x.nan_to_num(0, 0, 0), None, width), (x[:, 1:], scale[1:], 1)]

    def compute():
        kernels = loader.kernels_for(torch.device("cpu"))
        return [kernels.change_basis(*case, back) for case in cases]

    assert_parity(native, compute)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("bits", range(1, 9))
def test_products_with_packed_weights(native, dtype, bits):
    """On small integers every order of summation is exact, so even the product has equal bits."""
    rng = random.Random(bits)
    for columns, group_size, tables in (
        *[(64, 64, ()), (200, 24, ()), (576, 64, (9,))],
        *[(8, None, ()), (264, None, (9,)), (136, 128, ()), (36, 12, ())],
    ):
        count = rng.choice([2**bits, 2 ** (bits - 1) + 1])
        levels = torch.arange(count) - torch.randint(count, (*tables, 1)).float()
        axis = 0 if tables else rng.choice([0, None])
        weight = nuq.quantize(torch.randn(9, columns), levels, axis=axis, group_size=group_size)
        scale = torch.randint(-1, 2, weight.scale.shape).float()
        x = torch.randint(-1, 2, (rng.randint(1, 7) * columns + 1,)).to(dtype)[1:].view(-1, columns)
        bias = rng.choice([None, torch.randint(9, (9,)).to(dtype)])
        operands = (
            x,
            weight.data,
            levels,
            scale,
            Granularity(axis, group_size),
            weight.shape,
            dtype,
            bias,
            False,
        )
        assert_parity(native, lambda operands=operands: [ops.linear(*operands) + 0])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unaligned_tensors(native, dtype):
    x, levels = torch.randn(4097).to(dtype)[1:].view(8, 512), nuq.levels.nf4()
    packed = nuq.quantize(x, levels, group_size=64)
    grid, data = (
        (levels, packed.scale, packed.format.granularity),
        torch.cat([packed.data[:1], packed.data])[1:],
    )
    assert_parity(
        native,
        lambda: [
            nuq.fake_quantize(x, levels, group_size=64),
            ops.encode(x, *grid, None),
            nuq.quantize(x, levels, group_size=64).data,
            ops.mask_gradient(x.clone() * 2, *grid, x),
            ops.dequantize(data, *grid, x.shape, dtype),
            ops.unpack(data, 4, x.numel()),
            ops.pack(data, 8),
        ],
    )


def test_the_check_at_first_use_passes(native):
    with using(native):
        device = torch.device("cuda:0" if native == "cuda" else "cpu")
        kernels = gpu_kernels() if native == "cuda" else loader.kernels_for(device)
        faults = self_check.compare(kernels, device)
    assert {"quantize", "sweep", "linear"} <= set(faults) and not any(faults.values())
    assert ("linear_on_tensor_cores" in faults) == getattr(kernels, "has_tensor_cores", False)


@pytest.mark.parametrize("count", [2, 3, 16, 100, 256])
@pytest.mark.parametrize("tables", [(), (14,)], ids=str)
def test_the_sweep_of_error_feedback(native, count, tables):
    target, base, scale = torch.randn(3, 2, 7, 50)
    levels = (torch.rand(*tables, count) + 0.01).cumsum(-1) / count * 8 - 2
    arguments = target, base, scale * (scale.abs() > 0.2), torch.randn(2, 50, 50) / 9, levels
    assert_parity(native, lambda: loader.kernels_for(target.device).sweep(*arguments))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (30, 9), (3, 32), (2, 96), (17, 130)])
def test_sweeps_of_any_width_with_ties_and_non_finite_targets(native, rows, columns):
    target, base = torch.randint(-8, 9, (2, 2, rows, columns)) / 2
    coupling = torch.randint(-1, 2, (2, columns, columns)) * (torch.rand(columns) < 0.2) / 2
    arguments = spoil(target), base, torch.ones_like(base), coupling, torch.arange(-3.0, 5)
    assert_parity(native, lambda: loader.kernels_for(target.device).sweep(*arguments))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", range(1, 9))
def test_rounding_and_packing_in_one_pass(native, dtype, bits):
    levels, rng = nuq.levels.uniform(bits) + 0.01, random.Random(bits)
    cases = []
    for shape, axis, group_size in (
        *[((40, 1000), None, 64), ((5003,), None, 200), ((9, 333), 0, None)],
        *[((6, 40), 0, None), ((7, 30), None, 8), ((5,), None, None)],
    ):
        x, seed = spoil(torch.randn(shape).to(dtype)), rng.choice([None, torch.tensor(2**45 + 1)])
        cases.append((x, levels, None, Granularity(axis, group_size), torch.bfloat16, seed, 1.0))
    assert_parity(native, lambda: [part for case in cases for part in ops.quantize(*case)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_packing_notices_one_value_beyond_its_limit_anywhere(native, dtype):
    limit, levels = torch.tensor(2.0, dtype=dtype), nuq.levels.nf4()
    wrong = math.nan, -math.inf, limit.nextafter(limit + 1), -limit.nextafter(limit + 1), math.inf
    with using(native):
        for scale in (None, torch.ones((), dtype=torch.promote_types(dtype, torch.float32))):
            x, options = (
                limit.repeat(1101),
                (levels, scale, Granularity(None, 64), torch.float32, None, 2.0),
            )
            assert not ops.quantize(x, *options)[2] and not ops.quantize(-x, *options)[2]
            for place, value in zip((0, 63, 1023, 1024, 1100), wrong, strict=True):
                assert ops.quantize(x.index_fill(0, torch.tensor(place), value), *options)[2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("inverse", [False, True])
def test_rotations(native, dtype, inverse):
    def compute():
        for size, run in ((5, 64), (100, 32), (300, 128), (700, 300), (3100, 2048), (9000, 9000)):
            x = torch.randn(size + 1, dtype=dtype, generator=seeded())[1:]
            for out in (torch.empty_like(x), x):
                loader.kernels_for(x.device).rotate(x, run, torch.tensor(2**50 - 9), inverse, out)
                yield out

    assert_parity(native, lambda: list(compute()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(6 if EMULATOR else 30))
def test_block_floating_point(native, dtype, seed):
    rng, limits = random.Random(seed), torch.finfo(dtype)
    size = rng.choice([1, 1, limits.tiny / 16, limits.max / 4])
    x = spoil((torch.randn(rng.choice(SHAPES), dtype=torch.float64) ** 3 * size).to(dtype))

    def compute():
        for tile in (0, 1500, 24, 5 + seed):
            for key in (None, torch.tensor(2**40 + seed)):
                bits, out = 1 + (seed + tile) % 23, x.clone()
                loader.kernels_for(x.device).block_float(out, bits, tile, key, out)
                yield out

    assert_parity(native, lambda: list(compute()))
