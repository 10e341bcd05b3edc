"""Products in bfloat16, and the work that a Linear's moments do without."""

import pytest
import torch
from helpers import optimal, relative_error
from torch import nn

import nuq_observers as nuq
from nuq_observers.calibrate.moments import ROWS, DenseMoments, Moments
from nuq_observers.fit import narrow
from nuq_observers.nn.basis import Basis


@pytest.mark.parametrize("rows", [8, 200], ids=["wide", "tall"])
@pytest.mark.parametrize("basis", [Basis(), Basis(64, torch.linspace(0.1, 1, 320))], ids=len)
def test_a_linears_moments_are_those_of_any_layer(rows, basis):
    weight, xs = torch.randn(rows, 320), [torch.randn(n, 320) + 1 for n in (700, 5, 2100)]
    both = [(xs[0] + 0.1 * torch.randn(700, 320), xs[0]), (xs[1], xs[1]), (1.1 * xs[2], xs[2])]
    expected = Moments.of(ROWS, None, both, (1, 320), weight.device).hessian(basis)
    target = basis.into(weight)[None]
    for dtype, bound in ((torch.float32, 1e-9), (torch.bfloat16, 1e-3)):
        actual = DenseMoments(both, weight, dtype).hessian(weight, basis)
        assert relative_error(actual.in_given_order, expected.in_given_order) < bound
        moves = (each.corrected(target) - target for each in (actual, expected))
        assert relative_error(*moves) < 10 * bound


@pytest.mark.parametrize("rows", [8, 200], ids=["wide", "tall"])
def test_a_first_token_counts_as_a_sixteenth_of_its_window(rows):
    weight, shapes = torch.randn(rows, 64), [(3, 256), (5, 64), (7, 15)]
    xs = [torch.randn(*shape, 64) for shape in shapes]
    both = [(x + 0.1 * torch.randn_like(x), x) for x in xs[:2]] + [(xs[2], xs[2])]
    # The same tokens without their windows, and the first ones again and again.
    flat = [
        tuple(torch.cat([x.flatten(0, 1), x[:, 0].repeat(again, 1)]) for x in pair)
        for pair, again in zip(both, (15, 3, 0), strict=True)
    ]
    actual, expected = (DenseMoments(own, weight, torch.float32, True) for own in (both, flat))
    assert len(actual.steady) == 8 and not len(expected.steady)
    assert relative_error(actual.own + actual.steady.T @ actual.steady, expected.own) < 1e-10
    assert relative_error(actual.drift, expected.drift) < 1e-10


def test_a_pass_sees_a_weight_that_has_changed():
    layer, x = nn.Linear(320, 256).requires_grad_(False), torch.randn(2, 16, 320)
    mode = narrow.NarrowProducts()
    for _ in range(2):
        with mode:
            actual = layer(x)
        assert actual.dtype is torch.float32 and 1e-7 < relative_error(actual, layer(x)) < 1e-4
        layer.weight.neg_()


@pytest.fixture
def narrowings(monkeypatch):
    """On any processor."""
    calls, narrowed = [], narrow.NarrowProducts._narrowed
    monkeypatch.setattr(narrow, "is_native", lambda *_: True)
    monkeypatch.setattr(
        narrow.NarrowProducts, "_narrowed", lambda *own: calls.append(1) or narrowed(*own)
    )
    return calls


def network():
    return nn.Sequential(nn.Linear(272, 272), nn.GELU(), nn.Linear(272, 272))


def test_narrow_products_cost_no_accuracy(narrowings, monkeypatch):
    model, qconfig = network(), nuq.qconfig(optimal(group_size=16))
    x = torch.randn(2, 600, 8) @ torch.randn(8, 272) + torch.randn(2, 600, 272)
    x[:, ::100, :2] = 1000  # As at the first token of a language model.
    errors = []
    for is_native in (True, False):
        monkeypatch.setattr(narrow, "is_native", lambda *_, own=is_native: own)
        narrowings.clear()
        result = nuq.quantize_model(model, qconfig, [x[0]], progress=False)
        assert (len(narrowings) > 2) == is_native
        errors.append(relative_error(result(x[1, 1:100]), model(x[1, 1:100])))
    assert errors[0] == pytest.approx(errors[1], rel=0.05)


def test_float32_stays_for_fine_codes_and_for_a_model_that_needs_it(narrowings):
    model, x = network(), torch.randn(64, 272)
    nuq.quantize_model(model, nuq.qconfig(optimal(bits=8, axis=0)), [x], progress=False)
    assert not narrowings
    model[0].bias.data -= 300 * model[0].weight.data.sum(1)
    nuq.quantize_model(model, nuq.qconfig(optimal(group_size=16)), [x + 300], progress=False)
    assert len(narrowings) == 2  # Those of the trial.
