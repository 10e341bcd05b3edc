"""Each kind of hard input, against everything that rounds a tensor, on every backend.

Those that need a model are in flows/, those that need ranks in ranks_job.py and
compress/hook_job.py, and the CUDA source meets these values in kernels/test_parity.py.
"""

import copy
import dataclasses
import math
import pickle
import random
import warnings
from collections.abc import Callable
from functools import partial

import fuzz
import pytest
import torch
from helpers import DTYPES, OBSERVERS, assert_same_bits, label, relative_error, seeded

import nuq_observers as nuq
from nuq_observers import bfp, compress

NF4 = nuq.levels.nf4()


@dataclasses.dataclass
class Subject:
    """`build()` gives a function that learns what it needs from a tensor, and rounds it."""

    build: Callable
    clamps: bool = False  # Whether infinities go to the end levels, rather than stay.
    constant_error: float | None = 1e-6  # None if its definition cannot return a constant.
    has_blocks: bool = False


def observing(factory, **options):
    return partial(nuq.FakeQuantize, factory, **options)


def compressing(name):
    def round_trip(x):
        compressor = compress.create(name, **{"bucket_size": 64} if name in BUCKETS else {})
        if hasattr(compressor, "refit"):
            compressor.observe(x)
            if x.nan_to_num(0, 0, 0).any():
                compressor.refit()
        data = compressor.compress(x, seeded()).to_tensor()
        unaligned = torch.cat([data[:1], data])[1:]
        return compressor.decompress(compress.Message.from_tensor(unaligned))

    return lambda: round_trip


def stepping(build):
    def step(x):
        parameter = torch.nn.Parameter(x.clone(), x.is_floating_point() or x.is_complex())
        optimizer, parameter.grad = build([parameter]), torch.zeros_like(x)
        optimizer.step()
        return parameter.detach()

    return lambda: step


WHOLE = {"qsgd": 1e-6, "sparse": None, "top_k": None, "one_bit": 1e-6, "bucket_uniform": 1e-6}
BUCKETS = [name for name in compress.METHODS if name not in WHOLE]
BY_LARGEST = ("qinf", "nuq2inf", "trn", "optimal", "none")
TILES = {"mant_bits": 5, "tile": 8}
SUBJECTS = {
    **{label(f): Subject(observing(f, role="activation"), True) for f in OBSERVERS},
    **{
        f"{label(f)} in groups": Subject(
            observing(f, role="weight", group_size=16), True, has_blocks=True
        )
        for f in OBSERVERS
    },
    "a table for each channel": Subject(
        observing(nuq.OptimalObserver, bits=2, per_channel_levels=True), True
    ),
    **{n: Subject(observing(bfp.preset(n)), True, None) for n in ("mxfp4", "mxfp8_e5m2", "nvfp4")},
    "fake_quantize": Subject(
        lambda: partial(nuq.fake_quantize, levels=NF4, group_size=16), True, has_blocks=True
    ),
    **{
        name: Subject(
            compressing(name),
            False,
            WHOLE.get(name, 1e-6 if name in BY_LARGEST else None),
            name in BUCKETS,
        )
        for name in compress.METHODS
    },
    "bfp.quantize": Subject(lambda: partial(bfp.quantize, **TILES), has_blocks=True),
    "BFPSGD": Subject(stepping(partial(bfp.BFPSGD, **TILES)), has_blocks=True),
    "BFPAdam": Subject(
        stepping(partial(bfp.BFPAdam, weight_mant_bits=15, eps=1e-4, **TILES)), has_blocks=True
    ),
    "BFPASGD": Subject(stepping(partial(bfp.BFPASGD, lambd=0, **TILES)), has_blocks=True),
    "weights on a table": Subject(
        stepping(lambda p: bfp.RoundedOptimizer(torch.optim.SGD(p), levels=NF4))
    ),
}


@pytest.fixture(params=SUBJECTS)
def subject(request, backend):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(NaN, infinite or mask|nearly all values)")
        yield SUBJECTS[request.param]


def test_values_that_are_not_finite_and_masks(subject):
    clean, bad = torch.randn(8, 64), [math.nan, math.inf, -math.inf, torch.finfo().min]
    x, others = clean.clone(), torch.ones(8, 64, dtype=torch.bool)
    x[2, :4], others[2, :4] = torch.tensor(bad), False
    result, expected = subject.build()(x), subject.build()(clean * others)
    error = relative_error(expected[others], clean[others])
    assert relative_error(result[others], clean[others]) <= 1.25 * error
    if subject.clamps:
        assert result[2, 0].isnan() and result[2, 1] >= result[2, 4:16].max()
        assert result[2, 2] == result[2, 3] <= result[2, 4:16].min()
    else:
        assert_same_bits(result[2, :4], torch.tensor(bad))


def test_magnitude(subject):
    """By about 1e-30, 1e-8 and 1e30. Only a power of two leaves a shared exponent's grid alone."""
    x = torch.randn(8, 64)
    error = relative_error(subject.build()(x), x)
    for scaled in (x * 2.0**-100, x * 2.0**-27, x * 2.0**100):
        assert relative_error(subject.build()(scaled), scaled) == pytest.approx(error, rel=0.02)


def test_an_outlier(subject):
    x = torch.randn(64, 64)
    spoilt = x.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(1e6))
    result = subject.build()(spoilt)
    assert result.isfinite().all()
    if subject.has_blocks:
        error = relative_error(subject.build()(x)[8:], x[8:])
        assert relative_error(result[8:], x[8:]) <= 2 * error


def test_degenerate_data(subject):
    for shape in ((0,), (3, 0), (4, 40)):
        assert subject.build()(torch.zeros(shape)).equal(torch.zeros(shape))
    for x in (torch.full((4, 40), 2.5), torch.full((1, 1), -0.75), -torch.rand(4, 40)):
        result = subject.build()(x)
        assert result.shape == x.shape and result.isfinite().all()
        if subject.constant_error is not None and len(x.unique()) == 1:
            torch.testing.assert_close(result, x, rtol=subject.constant_error, atol=0)
    if "per_channel_levels" not in getattr(subject.build, "keywords", ()):
        assert subject.build()(torch.tensor(1.5)).shape == ()


def test_layout(subject):
    x = torch.randn(6 * 5 * 4 * 7 + 1)[1:].view(6, 5, 4, 7)
    for view in (
        x,
        x.mT,
        x[::2],
        x[:1].expand(6, 5, 4, 7),
        x.to(memory_format=torch.channels_last),
    ):
        before = view.clone(memory_format=torch.contiguous_format)
        assert_same_bits(subject.build()(view), subject.build()(before))
        assert view.equal(before)


def test_dtype(subject):
    x = torch.randn(8, 64).bfloat16().float()
    expected = subject.build()(x)
    for dtype in DTYPES[1:]:
        result = subject.build()(x.to(dtype))
        assert result.dtype is dtype
        assert relative_error(result, x) <= 1.2 * relative_error(expected, x) + 1e-5
    with torch.autocast("cpu"):
        assert_same_bits(subject.build()(x), expected)
    for wrong, name in ((x.long(), "int64"), (x.cfloat(), "complex64"), (x.to_sparse(), "sparse")):
        with pytest.raises(TypeError, match=name):
            subject.build()(wrong)


@pytest.mark.parametrize(
    "name", [n for n in SUBJECTS if isinstance(SUBJECTS[n].build(), torch.nn.Module)]
)
def test_modules_keep_their_state_through_modes_casts_and_copies(name):
    module, batches = SUBJECTS[name].build(), torch.randn(6, 8, 32)
    with torch.inference_mode():
        module.eval()(batches[0])
    for batch in batches[:3]:
        module.train()(batch.clone().requires_grad_()).sum().backward()
    loaded = SUBJECTS[name].build()
    loaded.load_state_dict(module.state_dict())
    twins = loaded, copy.deepcopy(module).half(), pickle.loads(pickle.dumps(module)).bfloat16()
    module.eval()(batches[0] * 100)
    for batch in batches[3:]:
        expected = module.train()(batch)
        assert all(twin(batch).equal(expected) for twin in twins)


@pytest.mark.parametrize("seed", range(20))
def test_rounding_is_monotonic_and_idempotent(seed, backend):
    torch.manual_seed(seed)
    levels = (torch.rand(random.Random(seed).randint(2, 256)) + 0.01).cumsum(0) - 5
    x, scale = (torch.randn(3000) * levels.abs().max()).sort().values, torch.randn(())
    rounded = nuq.fake_quantize(x, levels, scale)
    assert (rounded.diff() >= 0).all() and (bfp.quantize(x, 1 + seed).diff() >= 0).all()
    assert nuq.fake_quantize(rounded, levels, scale).equal(rounded)
    assert (levels[nuq.quantize(x, levels, scale).codes().long()] * scale).equal(rounded)


def test_damaged_checkpoints(tmp_path):
    assert 20 < fuzz.checkpoints(random.Random(0), 300, tmp_path) < 150


def test_damaged_messages():
    assert 100 < fuzz.messages(random.Random(0), 1500) < 1000
