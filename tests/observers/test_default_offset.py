import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_bits, relative_error
from torch import nn

import nuq_observers as nuq

UNIFORM = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-7, 8))
fixed = pytest.mark.parametrize("factory", [nuq.APoTObserver, UNIFORM], ids=["APoT", "uniform"])


def gelu():
    return F.gelu(torch.randn(200, 100) - 1)


def fit(factory, x, **options):
    (observer := factory(**options))(x)
    return observer.calculate_levels()


@fixed
def test_an_activation_is_shifted_by_default(factory):
    x = gelu()
    default, plain = (
        relative_error(nuq.fake_quantize(x, *fit(factory, x, offset=on)), x) for on in (None, False)
    )
    assert default < 0.6 * plain


@fixed
def test_what_was_asked_for_stays(factory):
    cases = [(nn.Parameter(gelu()), {}), (gelu(), {"signed": True}), (gelu(), {"axis": 1})]
    for x, options in (*cases, (torch.randn(20_000), {})):
        default, plain = (fit(factory, x, offset=on, **options) for on in (None, False))
        torch.testing.assert_close(default, plain, rtol=0, atol=0)


@pytest.mark.parametrize("mean", [0, 1, 2, 3])
def test_padding_stays_zero(mean):
    (x := torch.randn(20_000) + mean)[:400] = 0
    assert 0 in fit(nuq.APoTObserver, x)[0]


@fixed
def test_state_keeps_the_default_that_it_was_stored_under(factory):
    (new := factory())(x := gelu())
    state = new.state_dict()
    header = json.loads(bytes(state["header"].int().tolist()))
    del header["shifts"]
    older = state | {"header": torch.tensor([*json.dumps(header).encode()]).float()}
    assert older["header"].shape == state["header"].shape
    loaded, again = factory(), factory()
    for stored, offset in ((older, False), (state, True)):
        loaded.load_state_dict(stored)
        again.load_state_dict(pickle.loads(pickle.dumps(loaded)).state_dict())
        assert_same_bits(again.calculate_levels()[0], fit(factory, x, offset=offset)[0])
