"""Each method against its definition."""

import copy
import io
import json
import math

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from helpers import assert_same_bits, relative_error, seeded

from nuq_observers import compress
from nuq_observers._kernels.loader import kernels_for

ADAPTIVE = ["alq", "alq_nb", "amq", "amq_nb", "optimal"]
TABLES = ["q", "qinf", "nuq", "nuq2", "nuq2inf", *ADAPTIVE]
UNBIASED = [
    *[(name, {"bits": 3, "bucket_size": 96}) for name in (*TABLES, "trn", "rotated")],
    ("nuq2inf", {"interval": 0.3, "zero": True}),
    ("alq", {"interval": 0.1, "symmetric": True}),
    ("qinf", {"bits": 1, "bucket_size": 100, "ignore_small_buckets": True}),
    ("rotated", {"bits": 2, "bucket_size": None}),
    ("qsgd", {}),
    ("sparse", {"p": 0.2}),
]


def gradient(count=256):
    return torch.randn(count) * torch.randn(count).exp()


def round_trip(compressor, x, generator=None):
    data = compressor.compress(x, generator).to_tensor()
    return compressor.decompress(compress.Message.from_tensor(data))


def fitted(name, x, **options):
    compressor = compress.create(name, **options)
    if name in ADAPTIVE:
        compressor.observe(x)
        compressor.refit()
    return compressor


@pytest.mark.parametrize(("name", "options"), UNBIASED, ids=str)
def test_unbiased_with_the_predicted_variance(name, options):
    x, draws = gradient(), 400
    compressor = fitted(name, x, **options)
    errors = torch.stack([round_trip(compressor, x) - x for _ in range(draws)]).double()
    assert compressor.unbiased
    squares = errors.square().sum(1) / x.square().sum()
    allowed = 5 * squares.std() / draws**0.5 + (name == "rotated") * 0.05 * squares.mean()
    assert abs(squares.mean() - compressor.expected_variance(x)) < allowed
    # Without a bias, the mean's squared error is a sum of chi-squared terms with this mean.
    variances = errors.var(0) / draws
    excess = errors.mean(0).square().sum() - variances.sum()
    assert excess < 5 * (2 * variances.square().sum()).sqrt()


@pytest.mark.parametrize("size", [32, 512])
def test_rotated_is_unbiased_on_a_sparse_vector(size):
    x = torch.cat([torch.tensor([1, 1, 0.1]), torch.zeros(size - 3)])
    compressor = compress.create("rotated", bits=2)
    mean = torch.stack([round_trip(compressor, x) for _ in range(600)]).mean(0)
    assert relative_error(mean, x) < 2 * compressor.expected_variance() / 600


@pytest.mark.parametrize("size", [512, 100])
def test_the_rotation_is_orthogonal(size):
    identity, seed = torch.eye(size, dtype=torch.float64), torch.tensor(5)
    rotated, back = torch.empty_like(identity), torch.empty_like(identity)
    for row, out, again in zip(identity, rotated, back, strict=True):
        kernels_for(row.device).rotate(row, size, seed, False, out)
        kernels_for(row.device).rotate(out, size, seed, True, again)
    torch.testing.assert_close(rotated @ rotated.T, identity)
    torch.testing.assert_close(back, identity)
    if size == 512:  # Undoing the last transform leaves signs around the first.
        hadamard = torch.from_numpy(scipy.linalg.hadamard(size)).double()
        torch.testing.assert_close((rotated @ hadamard).abs(), torch.ones_like(identity))


def test_rotated_has_the_levels_of_lloyd_and_max():
    three = compress.create("rotated", bits=3)
    expected = torch.tensor([0.245094, 0.756005, 1.343909, 2.151946])
    torch.testing.assert_close(three.levels[4:], expected, rtol=0, atol=1e-3)
    for bits, mse in {1: 0.363380, 2: 0.117482, 3: 0.034548, 4: 0.009501}.items():
        variance = compress.create("rotated", bits=bits).expected_variance()
        assert variance == pytest.approx(mse / (1 - mse), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "levels", "order"),
    [
        ("q", {"bits": 3}, [0, 1 / 3, 2 / 3, 1], 2),
        ("q", {"bits": 2, "zero": False}, [1 / 3, 1], 2),
        ("nuq", {"bits": 1}, [-1, 1], 2),
        ("qinf", {"bits": 3, "zero": True}, [0, 1 / 3, 2 / 3, 1], math.inf),
        ("nuq", {"bits": 3, "multiplier": 0.25}, [0, 1 / 16, 1 / 4, 1], 2),
        ("nuq2", {"bits": 2}, [scipy.stats.norm.ppf(2 / 3) / 10, 1], 2),
        ("nuq2inf", {"bits": 2, "zero": True}, [0, 1], math.inf),
        ("trn", {}, [0, 1], math.inf),
        ("alq", {"bits": 3}, [1 / 8, 1 / 4, 1 / 2, 1], 2),
    ],
)
def test_values_land_on_the_table_times_the_norm(name, options, levels, order):
    x, compressor = gradient(250), compress.create(name, bucket_size=100, **options)
    assert compressor.levels[-len(levels) :].tolist() == pytest.approx(levels)
    for result, bucket in zip(round_trip(compressor, x).split(100), x.split(100), strict=True):
        distances = (result / bucket.norm(order))[:, None] - compressor.levels
        assert distances.abs().amin(1).max() < 1e-6


def test_a_small_last_bucket_can_travel_as_it_is():
    x, compressor = gradient(250), compress.create("q", bucket_size=100, ignore_small_buckets=True)
    result = round_trip(compressor, x)
    assert result[200:].equal(x[200:]) and not (result[:200] == x[:200]).any()
    assert round_trip(compressor, x[:99]).equal(x[:99])


def test_qsgd_takes_whole_steps():
    steps = round_trip(compress.create("qsgd"), x := gradient(3000)) / x.abs().max() * 6
    assert (steps - steps.round()).abs().max() < 1e-5 and steps.abs().max() == 6


def test_sparse_keeps_by_the_optimal_chances():
    x, compressor = torch.tensor([1.0, -1, 4, 20]), compress.create("sparse", p=0.75)
    results = {tuple(round_trip(compressor, x).tolist()) for _ in range(60)}
    assert results == {(a, b, 4, 20) for a in (0, 2) for b in (0, -2)}
    mostly_zero = gradient() * (torch.rand(256) < 0.5)
    assert round_trip(compressor, mostly_zero).equal(mostly_zero)
    kept = round_trip(compress.create("sparse", p=0.05), gradient(40_000)).count_nonzero()
    assert abs(kept - 2000) < 5 * 2000**0.5


@pytest.mark.parametrize(
    ("count", "k", "kept"), [(100, 0.07, 7), (100, 0.071, 8), (5, 1, 5), (70_000, 1e-4, 7)]
)
def test_top_k(count, k, kept):
    x = gradient(count)
    expected = x * (x.abs() >= x.abs().sort().values[-kept])
    assert round_trip(compress.create("top_k", k=k), x).equal(expected)


def test_one_bit():
    x = torch.tensor([1.0, -2, 0, 5])
    assert round_trip(compress.create("one_bit"), x).tolist() == [5, -5, 5, 5]
    assert round_trip(compress.create("one_bit", scale="mean"), x).tolist() == [2, -2, 2, 2]


def test_bucket_uniform():
    x, compressor = torch.arange(4.0), compress.create("bucket_uniform", num_levels=2)
    assert round_trip(compressor, x).tolist() == [0.75, 0.75, 2.25, 2.25]
    assert compressor.bin_edges(x).tolist() == [0, 1.5, 3]
    assert (compressor.cost(x), compressor.error(x)) == (4 + 64, 0.3125)


@pytest.mark.parametrize("count", [1, 3, 16, 257, 70_000])
def test_bucket_uniform_takes_any_number_of_bins(count):
    x, compressor = gradient(5000).double(), compress.create("bucket_uniform", num_levels=count)
    edges = np.linspace(float(x.min()), float(x.max()), count + 1)
    bins = np.digitize(x, edges[1:-1])
    np.testing.assert_allclose(round_trip(compressor, x), (edges[bins] + edges[bins + 1]) / 2)
    assert 0 < compressor.compress(x).nbytes - compressor.cost(x) / 8 < 32


@pytest.mark.parametrize("name", [*TABLES, "rotated"])
@pytest.mark.parametrize(("bits", "count"), [(3, 8192), (4, 8192), (2, 100_001), (8, 400_000)])
def test_a_message_is_little_more_than_its_codes(name, bits, count):
    message = compress.create(name, bits=bits, bucket_size=8192).compress(gradient(count))
    assert message.nbytes == len(message.to_tensor()) <= 1.03 * bits * count / 8


def test_the_generator_decides_all_that_is_random():
    x, before = gradient(), torch.get_rng_state()
    for name in ("q", "rotated", "sparse"):
        results = [round_trip(compress.create(name), x, seeded(seed)) for seed in (1, 1, 2)]
        assert results[0].equal(results[1]) and not results[0].equal(results[2])
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("name", ["alq", "alq_nb"])
def test_alq_finds_the_optimum_for_a_normal(name):
    """Buckets of 10,000 Gaussian values have a deviation of 0.01. The figures are by quadrature."""
    compressor = fitted(name, torch.randn(200_000), bits=3, bucket_size=10_000, symmetric=True)
    expected = torch.tensor([0.0044026, 0.0145296, 0.0340504, 1])
    torch.testing.assert_close(compressor.levels[4:], expected, rtol=0.03, atol=0)
    assert compressor.levels.equal(-compressor.levels.flip(0))
    assert compressor.expected_variance() == pytest.approx(0.2249964, rel=0.01)


def test_amq_finds_the_best_base():
    levels = fitted("amq", torch.randn(200_000), bits=3, bucket_size=10_000).levels
    assert (levels[4:-1] / levels[5:]).tolist() == pytest.approx([0.1493547] * 3, rel=0.01)


def test_the_mixture_follows_the_buckets_with_large_norms():
    x = torch.randn(64, 1024) * 1e-3
    x[:8] = 1 + torch.randn(8, 1024) / 10
    pooled, weighted = (fitted(name, x, bits=3).expected_variance(x) for name in ("alq", "alq_nb"))
    assert weighted < pooled / 10


def test_sweeps_can_be_capped():
    x = torch.randn(20_000)
    variances = [fitted("alq", x, cd_epochs=n).expected_variance() for n in (0, 2, None)]
    assert variances[0] > variances[1] > variances[2]


def test_optimal_beats_every_table_and_knows_its_variance():
    x = (gradient(64 * 1024).view(64, -1) * torch.randn(64, 1).exp()).flatten()
    best = fitted("optimal", x, bits=3)
    assert best.expected_variance() == pytest.approx(best.expected_variance(x), rel=0.01)
    others = [fitted(name, x, bits=3, zero=True) for name in TABLES[:-1]]
    assert best.expected_variance(x) < min(other.expected_variance(x) for other in others)


@pytest.mark.parametrize("name", ADAPTIVE)
@pytest.mark.parametrize(("bits", "zero"), [(1, False), (2, True), (4, True), (6, False)])
def test_fitted_tables_span_any_later_gradient(name, bits, zero):
    for x in (gradient(3000), torch.ones(3000), torch.tensor([-2.0])):
        levels = fitted(name, x, bits=bits, zero=zero).levels
        assert len(levels) == 2**bits - zero and levels[[0, -1]].tolist() == [-1, 1]
        assert not zero or 0 in levels


@pytest.mark.parametrize("name", ADAPTIVE)
def test_a_refit_forgets_older_data_and_spoils_no_message(name):
    x, compressor = gradient(3000), compress.create(name)
    with pytest.raises(RuntimeError, match="nothing to fit"):
        compressor.refit()
    message = compressor.compress(x)
    before = compressor.decompress(message)
    for data in (torch.rand(3000), x):
        compressor.observe(data)
        compressor.refit()
    assert compressor.levels.equal(fitted(name, x).levels)
    assert compressor.decompress(message).equal(before)


@pytest.mark.parametrize("name", compress.METHODS)
def test_state_is_valid_at_any_moment(name):
    x, compressor = gradient(3000), compress.create(name)
    actions = [lambda c: c.observe(x), lambda c: c.observe(x.abs()), lambda c: c.refit()]
    twins = []
    for action in [*actions * (name in ADAPTIVE), lambda c: None]:
        torch.save(compressor.state_dict(), file := io.BytesIO())
        twins += [compress.create(name), copy.deepcopy(compressor)]
        twins[-2].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for each in (compressor, *twins):
            action(each)
    for twin in twins:
        assert_same_bits(round_trip(twin, x, seeded()), round_trip(compressor, x, seeded()))


def test_wrong_state_is_refused_and_changes_nothing():
    state, compressor = fitted("optimal", gradient()).state_dict(), compress.create("optimal")
    for reason, wrong in {
        "bits=3": compress.create("optimal", bits=3).state_dict(),
        "name='alq'": compress.create("alq").state_dict(),
        "version is 2.*upgrade": state | {"version": 2},
        "sorted": state | {"levels": state["levels"].flip(0)},
        "from -1.0 to 1.0": state | {"levels": state["levels"] / 2},
        "lacks 'bins'": state | {"seen": {}},
    }.items():
        with pytest.raises(ValueError, match=reason):
            compressor.load_state_dict(wrong)
    assert compressor.levels.equal(compress.create("optimal").levels)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[("q", {"bits": 0}), ("rotated", {"bits": 9}), ("nuq", {"multiplier": 1})],
        *[("q", {"bucket_size": 0}), ("rotated", {"bucket_size": 8}), ("alq", {"cd_epochs": -1})],
        *[("q", {"zero": "yes"}), ("nuq2", {"interval": 0}), ("qsgd", {"n": 128})],
        *[("sparse", {"p": 1.5}), ("top_k", {"k": math.nan}), ("one_bit", {"scale": "l2"})],
        *[("bucket_uniform", {"num_levels": 0}), ("top_k", {"bits": 3}), ("alq", {"inv": 1})],
    ],
    ids=json.dumps,
)
def test_a_bad_option_is_named(name, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        compress.create(name, **options)


@pytest.mark.parametrize("name", ["qinf", "q"])
@pytest.mark.parametrize("place", [0, 150, 209], ids=["first", "in a bucket", "in the rest"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_unusual_value_that_the_packing_meets_changes_no_other(name, place, dtype):
    compressor = compress.create(name, bucket_size=100, ignore_small_buckets=True)
    x = gradient(209).to(dtype)
    expected = round_trip(compressor, x, seeded())
    for value in (math.nan, -math.inf, torch.finfo(dtype).min):
        given, wanted = (
            torch.cat([t[:place], x.new_tensor([value]), t[place:]]) for t in (x, expected)
        )
        assert_same_bits(round_trip(compressor, given, seeded()), wanted)


def _misleading(size):
    """Vectors of which an evenly spaced sample gives a wrong picture, and ones full of ties."""
    stride, noise = size // 2**14 | 1, torch.randn(size)
    sampled = torch.arange(size) % stride == 0
    yield from (noise * torch.where(sampled, factor, 1) for factor in (1, 100, 0.01, 0))
    yield from (noise.sign(), noise.round(), noise * sampled, noise * (noise > 2.5), noise**9)


@pytest.mark.parametrize("k", [1e-6, 0.03, 0.5, 1])
def test_top_k_whatever_its_sample_shows(k):
    for x in _misleading(100_000):
        order = x.abs().sort(descending=True, stable=True).indices[: math.ceil(k * len(x))]
        expected = torch.zeros_like(x).index_copy(0, order, x[order])
        assert round_trip(compress.create("top_k", k=k), x).equal(expected)


@pytest.mark.parametrize("p", [1e-3, 0.2, 0.8, 1])
def test_sparse_finds_the_threshold_whatever_its_sample_shows(p):
    for x in _misleading(100_000):
        sizes, wanted = x.abs().double().sort(descending=True).values, p * len(x)
        # With the i largest kept for sure, the threshold is the others' sum over the room left.
        tails = sizes.flip(0).cumsum(0).flip(0)[: math.ceil(wanted)]
        threshold = (tails / (wanted - torch.arange(len(tails)))).min().item()
        out = round_trip(compress.create("sparse", p=p), x)
        large = x.abs() > threshold * (1 + 1e-5)
        assert out[large].equal(x[large]) and (out * x >= 0).all()
        small = out[~large & (out != 0)].abs()
        torch.testing.assert_close(small, torch.full_like(small, threshold), rtol=2e-5, atol=0)
        expected = min(wanted, int(x.count_nonzero()))
        assert abs(int(out.count_nonzero()) - expected) < 5 * expected**0.5
