import ml_dtypes
import numpy as np
import pytest
import torch

from nuq_observers import levels

PAPER_APOT = {
    2: [0, 1, 2, 4],
    3: [0, 1, 2, 3, 4, 6, 8, 10],
    4: [0, 1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32, 33, 36, 48],
    5: [*range(9), 10, 12, 14, 16, 17, 20, 21, 24, 28, 32, 34, 36, 38,
        48, 52, 64, 65, 68, 69, 72, 76, 96, 100],
}  # fmt: skip


@pytest.mark.parametrize(("bits", "numerators"), PAPER_APOT.items())
def test_apot_matches_the_paper(bits, numerators):
    expected = torch.tensor(numerators) / numerators[-1]
    torch.testing.assert_close(levels.apot(bits, signed=False), expected)
    torch.testing.assert_close(levels.apot(bits + 1), torch.cat([-expected[1:].flip(0), expected]))


def test_apot_spans_uniform_to_powers_of_two():
    torch.testing.assert_close(levels.apot(4, k=1, signed=False), levels.uniform(4, signed=False))
    assert torch.equal(levels.apot(4, k=3), levels.exponential(4, zero=True))
    assert torch.equal(levels.apot(2), levels.ternary())
    assert len(levels.apot(5, k=3, signed=False)) == 32


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("bits", range(1, 9))
def test_tables_are_sorted_distinct_and_fit_their_bits(bits, signed):
    tables = [levels.uniform(bits, signed), levels.exponential(bits, 0.1, signed)]
    for table in tables + [levels.apot(bits, k, signed) for k in range(1, 10)]:
        assert table.dtype is torch.float32 and 2 <= len(table) <= 2**bits
        assert (table.diff() > 0).all()
        assert (table[0], table[-1]) == (-1 if signed else 0, 1)


def test_uniform_and_exponential_values():
    torch.testing.assert_close(levels.uniform(2), torch.tensor([-1, -1 / 3, 1 / 3, 1]))
    torch.testing.assert_close(levels.uniform(3, zero=True), torch.arange(-3, 4) / 3)
    assert levels.exponential(2, signed=False).tolist() == [0, 0.25, 0.5, 1]
    assert levels.exponential(3, zero=True).tolist() == [-1, -0.5, -0.25, 0, 0.25, 0.5, 1]


def test_nf4_is_made_of_normal_quantiles():
    quantile, offset = torch.distributions.Normal(0, 1).icdf, 0.9677083
    negative, positive = (quantile(torch.linspace(offset, 0.5, count)) for count in (8, 9))
    expected = torch.cat([-negative[:-1], positive.flip(0)])
    torch.testing.assert_close(levels.nf4(), expected / expected.max())


@pytest.mark.parametrize(
    ("name", "dtype", "bits"),
    [
        ("e2m1", ml_dtypes.float4_e2m1fn, 4),
        ("e2m3", ml_dtypes.float6_e2m3fn, 6),
        ("e3m2", ml_dtypes.float6_e3m2fn, 6),
        ("e4m3", ml_dtypes.float8_e4m3fn, 8),
        ("e5m2", ml_dtypes.float8_e5m2, 8),
    ],
)
def test_minifloats_match_ml_dtypes(name, dtype, bits):
    values = np.arange(2**bits).astype(np.uint8).view(dtype).astype(np.float32)
    assert levels.minifloat(name).tolist() == np.unique(values[np.isfinite(values)]).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: levels.uniform(0), "from 1 to 8, got 0"),
        (lambda: levels.apot(9), "from 1 to 8, got 9"),
        (lambda: levels.apot(4, k=0), "k must be"),
        (lambda: levels.uniform(1, zero=True), "at least 2"),
        (lambda: levels.exponential(4, base=2), "between 0 and 1, got 2"),
        (lambda: levels.minifloat("e1m1"), "'e2m1'.*got 'e1m1'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
