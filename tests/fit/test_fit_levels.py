import itertools
import math

import ckwrap
import numpy as np
import pytest
import torch

import nuq_observers as nuq
from nuq_observers.fit import methods
from nuq_observers.fit.distribution import Distribution

METHODS = list(methods.METHODS)
SHAPES = {
    "gaussian": lambda n: torch.randn(n),
    "laplace": lambda n: torch.distributions.Laplace(0, 1).sample((n,)),
    "student": lambda n: torch.distributions.StudentT(3).sample((n,)),
    "far from zero": lambda n: 300 + 0.05 * torch.randn(n),
    "outliers": lambda n: torch.cat([torch.randn(n) * 1e-3, torch.tensor([-1e6, 1e4])]),
    "relu": lambda n: torch.randn(n).relu(),
}
# By quadrature, for N(0, sigma) truncated to [-1, 1]: the least variance of any table with its
# ends at -1 and 1, and of any exponential table.
VARIANCES = {
    (0.01, 3): (2.249964e-05, 5.457061e-05),
    (0.1, 2): (1.696331e-02, 1.696331e-02),
    (0.1, 4): (2.915558e-04, 5.501237e-04),
    (0.3, 3): (8.997360e-03, 1.056644e-02),
    (0.3, 4): (1.874940e-03, 2.757637e-03),
}


def mse(x, levels):
    return (nuq.fake_quantize(x, levels, 1.0).double() - x).square().mean().item()


def errors(x, levels, stochastic):
    if not stochastic:
        return ((x[:, None] - levels) ** 2).min(1)
    upper = np.searchsorted(levels, x).clip(1, len(levels) - 1)
    return (x - levels[upper - 1]) * (levels[upper] - x)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "outliers"])
def test_optimal_matches_ckwrap(shape):
    x = SHAPES[shape](20_000)
    for bits in (2, 4):
        exact = torch.tensor(ckwrap.ckmeans(x.double().numpy(), 2**bits).centers)
        assert mse(x, nuq.fit_levels(x, bits)) <= mse(x, exact) * 1.001


@pytest.mark.usefixtures("backend")
def test_far_outliers_cost_one_level_each_and_no_precision():
    bulk, outliers = torch.randn(20_000) * 1e-3, torch.tensor([-1e30, 1e4])
    exact = torch.tensor(ckwrap.ckmeans(bulk.double().numpy(), 14).centers)
    levels = nuq.fit_levels(torch.cat([bulk, outliers]), 4)
    assert torch.equal(levels[[0, -1]], outliers) and mse(bulk, levels) <= mse(bulk, exact) * 1.001


def test_optimal_reaches_lloyd_max():
    x = torch.distributions.Normal(0, 1).icdf((torch.arange(10**6) + 0.5) / 10**6)
    for bits, least in enumerate([0.363380, 0.117482, 0.034548, 0.009501, 0.002505], 1):
        assert mse(x, nuq.fit_levels(x, bits)) == pytest.approx(least, rel=1e-3)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_optimal_with_pins_matches_brute_force(seed, stochastic):
    rng = np.random.default_rng(seed)
    data = Distribution(rng.normal(size=10), rng.random(10) * (rng.random(10) < 0.8))
    x, count = data.points, 5
    pins = rng.choice(x, seed % 4, replace=False).tolist()

    def tables():
        if stochastic:
            yield from (
                np.r_[x[0], inner, x[-1]] for inner in itertools.combinations(x[1:-1], count - 2)
            )
            return
        for cuts in itertools.combinations(range(1, 10), count - 1):
            cells = zip(np.split(x, cuts), np.split(data.weights + 1e-30, cuts), strict=True)
            yield np.array(
                [next((p for p in pins if p in c), np.average(c, weights=w)) for c, w in cells]
            )

    least = min(errors(x, t, stochastic) @ data.weights for t in tables() if np.isin(pins, t).all())
    levels = methods.fit(data, "optimal", count, stochastic, pins)
    assert np.isin(pins, levels).all()
    assert errors(x, levels.astype(float), stochastic) @ data.weights == pytest.approx(
        least, rel=1e-6
    )


@pytest.mark.parametrize("method", ["optimal", "alq", "amq"])
@pytest.mark.parametrize(("sigma", "bits"), VARIANCES)
def test_stochastic_fits_reach_the_known_variances(sigma, bits, method):
    x = torch.linspace(-1, 1, 200_001, dtype=torch.float64)
    density = (-0.5 * (x / sigma) ** 2).exp()
    levels = nuq.fit_levels(
        x, bits, method=method, rounding="stochastic", weight=density, bounds=(-1, 1)
    )
    assert (levels[0], levels[-1], len(levels)) == (-1, 1, 2**bits)
    variance = np.average(errors(x.numpy(), levels.double().numpy(), True), weights=density)
    tolerance = 0.02 if method == "alq" else 0.001
    assert variance == pytest.approx(VARIANCES[sigma, bits][method == "amq"], rel=tolerance)


def test_alq_with_nearest_rounding_is_lloyds_iteration():
    x = torch.randn(100_000)
    assert mse(x, nuq.fit_levels(x, 3, method="alq")) == pytest.approx(
        mse(x, nuq.fit_levels(x, 3)), rel=0.01
    )


@pytest.mark.parametrize(
    ("rounding", "shares"),
    [("nearest", (torch.arange(8) + 0.5) / 8), ("stochastic", torch.arange(8) / 7)],
)
def test_quantiles(rounding, shares):
    x = torch.randn(100_000)
    levels = nuq.fit_levels(x, 3, method="quantile", rounding=rounding)
    torch.testing.assert_close(levels, x.quantile(shares), rtol=0.005, atol=1e-4)


def test_many_equal_values_waste_no_quantile():
    levels = nuq.fit_levels((torch.randn(10_000) - 1).relu(), 4, method="quantile")
    assert len(levels) == 16 and levels[0] == 0 and levels[1] > 0.01


def test_weights_act_as_repeats():
    x, repeats = torch.randn(300), torch.randint(4, (300,))
    torch.testing.assert_close(
        nuq.fit_levels(x, 3, weight=repeats), nuq.fit_levels(x.repeat_interleave(repeats), 3)
    )


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("method", METHODS)
class TestEveryMethod:
    @pytest.mark.parametrize("shape", SHAPES)
    def test_gives_a_valid_table(self, method, rounding, shape):
        x = SHAPES[shape](3000)
        for bits in (1, 3, 8):
            levels = nuq.fit_levels(x, bits, method=method, rounding=rounding)
            assert levels.dtype is torch.float32 and 2 <= len(levels) <= 2**bits
            assert (levels.diff() > 0).all()
            assert rounding == "nearest" or (levels[0], levels[-1]) == (x.min(), x.max())

    @pytest.mark.parametrize("bounds", [(-1, 1), (-9, 0.5), (0.25, 8)])
    def test_bounds_are_the_ends(self, method, rounding, bounds):
        for bits in (1, 3):
            levels = nuq.fit_levels(
                torch.randn(3000), bits, method=method, rounding=rounding, bounds=bounds
            )
            assert (levels[0], levels[-1]) == bounds

    @pytest.mark.parametrize("values", [[0.0], [-3.3], [0.0, 7.0]])
    def test_degenerate_data_comes_back(self, method, rounding, values):
        x = torch.tensor(values).repeat(10)
        assert mse(x, nuq.fit_levels(x, 2, method=method, rounding=rounding)) == 0

    @pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
    def test_magnitude_does_not_matter(self, method, rounding, size):
        x = torch.randn(3000)
        small, large = (
            nuq.fit_levels(t, 3, method=method, rounding=rounding) for t in (x, x * size)
        )
        torch.testing.assert_close(large / size, small)


def test_non_finite_values_are_left_out():
    x = torch.randn(1000)
    with pytest.warns(UserWarning, match="left 2 "):
        levels = nuq.fit_levels(torch.cat([x, torch.tensor([math.nan, -math.inf])]), 3)
    assert torch.equal(levels, nuq.fit_levels(x, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": 9}, "got 9"),
        ({"method": "kmeans"}, "'optimal'.*got 'kmeans'"),
        ({"bounds": (1, -1)}, "lower first"),
        ({"weight": -torch.ones(5)}, "not negative"),
        ({"weight": torch.ones(4)}, "does not broadcast"),
        ({"weight": torch.zeros(5)}, "no finite value"),
        ({"x": torch.empty(0)}, "no finite value"),
        ({"x": torch.tensor([1e300], dtype=torch.float64)}, "levels are float32"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        nuq.fit_levels(**{"x": torch.randn(5), "bits": 2, **arguments})
