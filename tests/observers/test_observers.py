import copy
import math
import pickle
import warnings

import pytest
import torch
from helpers import (
    DTYPES,
    FITTED,
    GRANULARITIES,
    OBSERVERS,
    apply_levels,
    label,
    observed,
    relative_error,
)

import nuq_observers as nuq

every_observer = pytest.mark.parametrize("factory", OBSERVERS, ids=label)
every_granularity = pytest.mark.parametrize("options", GRANULARITIES, ids=str)
every_role = pytest.mark.parametrize("role", ["weight", "activation"])


def assert_same_levels(a, b):
    torch.testing.assert_close(a.calculate_levels(), b.calculate_levels(), rtol=0, atol=0)


@every_observer
@every_granularity
@every_role
class TestEveryObserver:
    @pytest.mark.parametrize("clip", [None, "max", "mse", 99.0])
    def test_quantizes_well(self, factory, options, role, clip):
        x = torch.randn(32, 64) * torch.logspace(-0.3, 0.3, 32)[:, None]
        observer = factory(**options, role=role, clip=clip)
        assert observer(x) is x
        levels, scale = observer.calculate_levels()
        assert len(levels) <= 16
        assert (scale is None) == (role == "activation" and "group_size" in options)
        # Quantiles spend no levels on the tails, and pay for it.
        limit = 0.1 if factory is nuq.QuantileObserver else 0.06
        assert relative_error(apply_levels(observer, x), x) < limit

    @pytest.mark.parametrize("size", [1e-30, 1e-8, 1e30])
    def test_magnitude_does_not_matter(self, factory, options, role, size):
        x = torch.randn(32, 64)
        errors = [
            relative_error(observed(factory, t, **options, role=role), t) for t in (x, x * size)
        ]
        assert errors[1] == pytest.approx(errors[0], rel=0.05)

    @pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
    @pytest.mark.parametrize("value", [0.0, 2.5, -0.75])
    def test_constants_come_back(self, factory, options, role, value, rounding):
        x = torch.full((4, 20), value)
        torch.testing.assert_close(
            observed(factory, x, **options, role=role, rounding=rounding), x, atol=0, rtol=1e-6
        )

    def test_zeros_come_back(self, factory, options, role):
        x = torch.randn(32, 64) * (torch.rand(32, 64) > 0.05)
        x[3], x[4] = 0, -x[4].abs()
        assert (observed(factory, x, **options, role=role)[x == 0] == 0).all()

    @pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, torch.finfo().min])
    def test_non_finite_values_and_masks_are_left_out(self, factory, options, role, bad):
        x = torch.randn(8, 56)
        clean, dirty = factory(**options, role=role), factory(**options, role=role)
        clean(x)
        with pytest.warns(UserWarning, match="left 64 NaN") as caught:
            dirty(torch.cat([x, torch.full((8, 8), bad)], 1))
            assert_same_levels(clean, dirty)
            dirty(torch.cat([x, torch.full((8, 1), bad)], 1))
        assert len(caught) == 1 and dirty.left_out == 72

    @pytest.mark.parametrize("steps", [0, 1, 3])
    def test_resumes_bit_for_bit(self, factory, options, role, steps):
        batches = torch.randn(6, 8, 32) * torch.arange(1, 7)[:, None, None]
        unbroken, loaded = (factory(**options, role=role, momentum=0.3) for _ in range(2))
        for batch in batches[:steps]:
            unbroken(batch)
        loaded.load_state_dict(unbroken.state_dict())
        resumed = [loaded, copy.deepcopy(unbroken), pickle.loads(pickle.dumps(unbroken)).half()]
        for observer in (unbroken, *resumed):
            for batch in batches[steps:]:
                observer(batch)
            assert_same_levels(observer, unbroken)

    def test_too_early(self, factory, options, role):
        observer = factory(**options, role=role)
        observer(torch.empty(0, 4))
        with pytest.raises(RuntimeError, match="has seen no data. Run calibration"):
            observer.calculate_levels()


@pytest.mark.parametrize("factory", OBSERVERS[:-1], ids=label)
@every_granularity
@every_role
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_more_bits_are_better(factory, options, role, rounding):
    x = torch.randn(32, 64)
    shared = {**options, "role": role, "rounding": rounding}
    errors = [relative_error(observed(factory, x, bits=bits, **shared), x) for bits in (1, 3, 8)]
    assert errors[0] > errors[2] and errors[1] >= errors[2] * 0.98


@every_observer
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes_and_layouts_agree(factory, dtype):
    x = torch.randn(64, 32).bfloat16().float().T
    a, b = factory(), factory()
    a(x.contiguous()), b(x.to(dtype))
    torch.testing.assert_close(
        a.calculate_levels(), b.calculate_levels(), check_dtype=False, rtol=1e-5, atol=1e-6
    )


@every_observer
def test_batches_accumulate(factory):
    batches, streamed, whole = torch.randn(5, 400), factory(), factory()
    for batch in batches:
        streamed(batch)
    whole(batches)
    assert_same_levels(streamed, whole)


@every_observer
@every_granularity
def test_a_weight_has_no_history(factory, options):
    weight, used, fresh = (
        torch.nn.Parameter(torch.randn(8, 32)),
        factory(**options),
        factory(**options),
    )
    used(torch.nn.Parameter(torch.rand(8, 32) * 100))
    used(weight), fresh(weight)
    assert_same_levels(used, fresh)


@every_observer
@pytest.mark.parametrize("axis", [None, 0])
def test_momentum_forgets(factory, axis):
    observer, x = factory(momentum=0.5, axis=axis), torch.randn(4, 500)
    observer(x * 100)
    for _ in range(40):
        observer(x)
    fresh = relative_error(observed(factory, x, axis=axis), x)
    assert relative_error(apply_levels(observer, x), x) == pytest.approx(fresh, rel=0.05)


@every_observer
@pytest.mark.parametrize("axis", [None, 0])
@every_role
def test_clips(factory, axis, role):
    x = torch.distributions.StudentT(4).sample((3, 20_000)) * torch.tensor([[1], [2], [3]])
    sizes = x.abs() if axis == 0 else x.abs().flatten()
    for clip, expected in (("max", sizes.amax(-1)), (99.0, sizes.quantile(0.99, -1))):
        observer = factory(axis=axis, clip=clip, role=role)
        observer(x)
        levels, scale = observer.calculate_levels()
        torch.testing.assert_close(levels.abs().max() * scale, expected, rtol=0.01, atol=0)
    errors = [
        relative_error(observed(factory, x, axis=axis, clip=c, role=role), x)
        for c in ("mse", "max")
    ]
    assert errors[0] < errors[1] or factory is nuq.QuantileObserver


@pytest.mark.parametrize("factory", OBSERVERS[:-1], ids=label)
def test_signedness(factory):
    def least(x, **options):
        return observed(factory, x, **options).min()

    observer, x = factory(), torch.randn(1000)
    observer(x.abs())
    assert observer.calculate_levels()[0].min() >= 0
    assert least(x) < 0 and least(x, signed=False) == 0


@every_observer
@every_granularity
@every_role
def test_stochastic_levels_cover_the_data(factory, options, role):
    x, observer = torch.randn(4, 32), factory(**options, role=role, rounding="stochastic")
    observer(x)
    draws = torch.stack([apply_levels(observer, x, rounding="stochastic") for _ in range(20)])
    assert (draws.mean(0) - x).abs().max() < x.abs().max() / 4
    levels, scale = observer.calculate_levels()
    if scale is not None:
        scaled = x / (
            scale.repeat_interleave(16, 1) if "group_size" in options else scale.reshape(-1, 1)
        )
        assert levels[0] <= scaled.min() and scaled.max() <= levels[-1]


@pytest.mark.parametrize("factory", FITTED[:3], ids=label)
class TestFittedLevels:
    def test_resolve_the_bulk_beside_an_outlier(self, factory):
        bulk, observer = torch.rand(10_000) * 1e3, factory()
        for batch in (torch.rand(100) * 1e-9, bulk, torch.tensor([1e6])):
            observer(batch)
        assert relative_error(apply_levels(observer, bulk), bulk) < 0.002

    def test_an_outlier_harms_only_its_own_group(self, factory):
        x = torch.randn(64, 64)
        spoiled = x.clone()
        spoiled[0, 0] = 1e6
        errors = [
            relative_error(observed(factory, t, group_size=16, role="weight")[1:], x[1:])
            for t in (x, spoiled)
        ]
        assert errors[1] < errors[0] * 1.25

    @pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
    def test_resolve_data_far_from_zero(self, factory, scale_dtype):
        x = 301 + torch.randn(5000) * 0.05
        assert (observed(factory, x, scale_dtype=scale_dtype) - x).square().mean() < 0.05**2 * 0.03

    def test_a_few_distinct_values_come_back(self, factory):
        x = torch.tensor([-3.1, 0.2, 0.21, 9.0])[torch.randint(4, (100,))]
        torch.testing.assert_close(observed(factory, x), x, rtol=1e-6, atol=0)


def test_a_signed_scale_beats_nf4_on_gaussian_weights():
    x = torch.randn(512, 512)
    ours = observed(nuq.OptimalObserver, x, group_size=64, role="weight")
    assert relative_error(ours, x) < 0.9 * relative_error(
        nuq.fake_quantize(x, nuq.levels.nf4(), group_size=64), x
    )


def test_collapse_onto_one_level_is_warned_of_once():
    observer = nuq.APoTObserver(clip="max")
    observer(torch.cat([torch.randn(1000), torch.tensor([1e6])]))
    with pytest.warns(UserWarning, match="nearly all values on one level"):
        observer.calculate_levels()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        observer.calculate_levels()


def test_wrong_state_is_refused_and_changes_nothing():
    eight, four, x = nuq.OptimalObserver(8), nuq.OptimalObserver(4), torch.randn(100)
    eight(x), four(x)
    before, damaged = copy.deepcopy(four), four.state_dict()
    damaged["bins"] = damaged["bins"] + 10**6
    for state, message in (
        (eight.state_dict(), "bits=8, but the observer has 4"),
        (nuq.ALQObserver().state_dict(), "observer='ALQObserver'"),
        (damaged, "bins out of range"),
        ({}, "Missing key"),
    ):
        with pytest.raises(RuntimeError, match=message):
            four.load_state_dict(state)
        assert_same_levels(four, before)


def test_a_change_of_channel_count_is_refused():
    observer = nuq.OptimalObserver(axis=0)
    observer(torch.randn(3, 5))
    with pytest.raises(ValueError, match="seen 3 channels.*now gets 4"):
        observer(torch.randn(4, 5))


@pytest.mark.parametrize(
    "build", [nuq.OptimalObserver, nuq.OptimalObserver.with_args, nuq.FakeQuantize]
)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 0}, ValueError, "from 1 to 8, got 0"),
        ({"bits": 9}, ValueError, "from 1 to 8, got 9"),
        ({"bitz": 4}, TypeError, "bitz"),
        ({"clip": "min"}, ValueError, "'max', 'mse' or a percentile"),
        ({"clip": 0.999}, ValueError, "above 1 and at most 100, got 0.999"),
        ({"momentum": 0}, ValueError, "momentum.*got 0"),
        ({"group_size": -1}, ValueError, "got -1"),
        ({"signed": "yes"}, ValueError, "got 'yes'"),
        ({"role": "bias"}, ValueError, "got 'bias'"),
    ],
)
def test_bad_options_fail_at_once(build, options, error, message):
    with pytest.raises(error, match=message):
        build(**options)


def test_factories_compare_pickle_and_draw_no_random_numbers():
    before = torch.get_rng_state()
    factory = nuq.FixedLevelsObserver.with_args(levels=nuq.levels.nf4()).with_args(axis=0)
    assert pickle.loads(pickle.dumps(factory)) == factory != factory.with_args(axis=1)
    assert factory.__name__ == "FixedLevelsObserver" and factory(factory_kwargs=None).axis == 0
    assert torch.equal(torch.get_rng_state(), before)


def test_a_formats_name_compares_with_a_table_and_sets_the_default_dtype():
    named = nuq.FixedLevelsObserver.with_args(levels="nf4")
    for table in (nuq.levels.nf4(), nuq.levels.nf4().numpy()):
        assert named != named.with_args(levels=table) != named
    for name, dtype in {"mxfp4": torch.float8_e8m0fnu, "q4_k": torch.float16}.items():
        assert nuq.FixedLevelsObserver(name, scale_dtype=None).scale_dtype is dtype


def test_a_deep_copy_outlives_that_of_a_shallow_copy():
    (observer := nuq.OptimalObserver())(torch.randn(100))
    twin = copy.deepcopy([observer, copy.copy(observer)])[0]
    assert_same_levels(twin, observer)
