import pickle

import pytest
import torch

import nuq_observers as nuq

# What PyTorch's experimental observer returns for alpha = 1: gamma, the levels, their indices.
PYTORCH = {
    (2, 1, False): (2 / 3, [0, 1, 2, 3], [0, 1, 2, 3]),
    (2, 1, True): (2 / 3, [-3, -2, -1, -1, 0, 1, 1, 2, 3], [8, 7, 5, 6, 4, 2, 3, 1, 0]),
    (4, 2, False): (
        2 / 3,
        [0, 1, 2, 3, 4, 6, 8, 9, 12, 16, 18, 24, 32, 33, 36, 48],
        [0, 3, 12, 15, 2, 14, 8, 11, 10, 1, 13, 9, 4, 7, 6, 5],
    ),
}


@pytest.mark.parametrize(("b", "k", "signed"), PYTORCH)
def test_qparams_match_pytorchs(b, k, signed):
    observer = nuq.APoTObserver(b, k)
    observer.min_val, observer.max_val = torch.tensor([0.0]), torch.tensor([1.0])
    alpha, gamma, levels, indices = observer.calculate_qparams(signed)
    expected_gamma, numerators, expected_indices = PYTORCH[b, k, signed]
    assert (alpha.item(), gamma.item()) == pytest.approx((1, expected_gamma))
    torch.testing.assert_close(levels, torch.tensor(numerators) / numerators[-1])
    assert indices.tolist() == expected_indices


def test_the_range_follows_the_data():
    observer = nuq.APoTObserver(b=4, k=2)
    assert observer.min_val.numel() == 0 and (observer.b, observer.k, observer.n) == (4, 2, 2)
    observer(torch.tensor([-3.0, 1.0])), observer(torch.tensor([2.0]))
    assert (observer.min_val, observer.max_val) == (-3, 2)
    alpha, _, levels, _ = observer.calculate_qparams(signed=True)
    assert (alpha, len(levels), len(levels.unique())) == (3, 49, 39)
    assert len(observer.calculate_levels()[0]) == 15


def test_wide_tables_serve_qparams_alone():
    observer = nuq.APoTObserver(12, 4)
    observer(torch.nn.Parameter(torch.rand(3, 3)))
    assert len(observer.calculate_qparams(False)[2]) == 4096
    for call in (observer.calculate_levels, lambda: nuq.FakeQuantize(nuq.APoTObserver, b=12, k=4)):
        with pytest.raises(ValueError, match="from 1 to 8, got 12"):
            call()


def test_the_best_clip_on_gaussian_data():
    x, observer = torch.randn(200_000), nuq.APoTObserver(4, 2)
    observer(x)
    error = (nuq.fake_quantize(x, *observer.calculate_levels()) - x).square().mean()
    assert error == pytest.approx(0.0122, rel=0.02)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nuq.APoTObserver(4, bits=3), ValueError, "same option"),
        (lambda: nuq.APoTObserver(17), ValueError, "1 to 16, got 17"),
        (lambda: nuq.APoTObserver(3, 2).calculate_qparams(False), ValueError, "k to divide b"),
        (lambda: nuq.APoTObserver(16, 1).calculate_qparams(True), ValueError, "the limit is"),
        (lambda: nuq.APoTObserver().calculate_qparams(False), RuntimeError, "no data"),
        (lambda: nuq.APoTObserver().calculate_qparams(), RuntimeError, "nuq.convert"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("end", ["min_val", "max_val"])
def test_one_assigned_end_is_stored(end):
    observer, loaded = nuq.APoTObserver(), nuq.APoTObserver()
    setattr(observer, end, 0.5)
    loaded.load_state_dict(observer.state_dict())
    for twin in (loaded, pickle.loads(pickle.dumps(observer))):
        assert twin.min_val.equal(observer.min_val) and twin.max_val.equal(observer.max_val)
