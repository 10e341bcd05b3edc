import pickle

import pytest
import torch

from nuq_observers.fit import methods
from nuq_observers.fit.distribution import Distribution
from nuq_observers.fit.record import record
from nuq_observers.fit.summary import Summary


def summarise(*batches, **options):
    summary = Summary()
    for batch in batches:
        record(summary, batch, **options)
    return summary


def test_merged_summaries_equal_one_summary():
    parts = torch.randn(5000), torch.randn(3000).relu() * 100, torch.zeros(7)
    merged = Summary()
    for part in parts:
        merged.merge(summarise(part))
    torch.testing.assert_close(merged.state(), summarise(torch.cat(parts)).state(), rtol=0, atol=0)


@pytest.mark.parametrize("other_centre", [300.02, 0])
def test_summaries_with_other_pivots_merge_to_within_a_bin(other_centre):
    a, b = 300 + torch.randn(5000) * 0.05, other_centre + torch.randn(5000) * 0.05
    merged = summarise(a)
    merged.merge(summarise(b))
    for summary in (merged, summarise(a, b)):
        totals = summary.bins.sum(0).tolist()
        assert totals == pytest.approx([10_000, torch.cat([a, b]).double().sum().item()], rel=1e-12)
        levels = torch.from_numpy(methods.fit(Distribution.of(summary), "optimal", 16, False))
        assert (b[:, None] - levels).square().amin(1).mean() < 0.05**2 * 0.02


def test_counts_beyond_float32():
    summary = summarise(torch.ones(2**24), torch.ones(3))
    assert summary.filled()[1].tolist() == [[2**24 + 3, 2**24 + 3]]


def test_momentum_is_the_weight_of_the_newest_batch():
    summary = summarise(torch.full((10,), -1.0), torch.tensor([-1.0, 0.0] * 5), momentum=0.25)
    assert summary.bins[-1, 0] / summary.bins[:, 0].sum() == 0.125


def test_it_is_small_when_stored():
    summary = summarise(torch.randn(10**6))
    stored = pickle.dumps(summary)
    assert len(stored) < 100_000
    assert torch.equal(pickle.loads(stored).bins, summary.bins)
