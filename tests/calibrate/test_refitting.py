"""What GPTQ does for a layer whose input is rounded."""

import pytest
import torch
from helpers import optimal, relative_error
from torch import nn

import nuq_observers as nuq

WEIGHT = optimal(bits=8, axis=0)


def mixed_channels(count):
    """Half come from a ReLU, and half lie far from zero. No one shift by the median suits both."""
    x = torch.randn(count, 8)
    return torch.cat([x[:, :4].relu(), 5 + x[:, 4:]], 1)


def quantizers(activation, x):
    """As the observer has fitted it, and after GPTQ."""
    model, qconfig = nn.Sequential(nn.Linear(8, 64, dtype=x.dtype)), nuq.qconfig(WEIGHT, activation)
    options = {"calibration": x.split(512), "progress": False}
    both = (nuq.quantize_model(model, qconfig, error_feedback=f, **options) for f in (False, True))
    return model, *both


@pytest.mark.parametrize("observer", [nuq.OptimalObserver, nuq.APoTObserver])
def test_each_channel_gets_to_use_all_levels(observer):
    model, plain, refitted = quantizers(observer.with_args(bits=3), mixed_channels(2048))
    x, (old, new) = mixed_channels(4096), (m[0].activation_post_process for m in (plain, refitted))
    before, after = (own.equalization.undo(own(x)) for own in (old, new))
    assert (after - x).square().mean() < 0.9 * (before - x).square().mean()
    assert relative_error(refitted(x), model(x)) < relative_error(plain(x), model(x))
    assert len(new(x).unique()) <= 8
    assert after[x == 0].abs().max() < 1e-6
    assert new.levels.equal(old.levels) == (observer is nuq.APoTObserver)
    if observer is nuq.OptimalObserver:  # Max's table: 8 levels leave 0.0345 of a Gaussian.
        assert (after - x)[:, 4:].square().mean() < 1.25 * 0.0345


@pytest.mark.parametrize(
    ("activation", "count"),
    [
        (optimal(bits=3, clip="max"), 1024),
        (optimal(bits=3, signed=False), 1024),
        (optimal(bits=7), 4096),
        (optimal(bits=3), 255),
    ],
)
def test_options_wide_codes_and_few_values_keep_the_observers_fit(activation, count):
    _, *both = quantizers(activation, x := mixed_channels(count))
    assert torch.equal(*(model[0].activation_post_process(x) for model in both))


def test_shifts_suit_the_type_that_subtracts_them():
    """bfloat16 has steps of 1/2 at 100, and what a shift loses there would bias every output."""
    x = (mixed_channels(2048) + 100 * (torch.arange(8) >= 4)).bfloat16()
    _, plain, refitted = quantizers(optimal(bits=3), x)
    old, new = (m[0].activation_post_process for m in (plain, refitted))
    assert not new.levels.equal(old.levels)
    shift = new.equalization.shift[4:]
    assert shift.equal(shift.bfloat16().float())


def test_the_signal_does_not_fade_over_many_convolutions():
    """Each 2-bit input loses 12% of its power, so eight would leave about a third."""
    model = nn.Sequential(*(nn.Conv2d(8, 8, 1, bias=False) for _ in range(8)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    *batches, x = torch.randn(3, 16, 8, 16, 16)
    qconfig = nuq.qconfig(WEIGHT, optimal(bits=2))
    quantized = nuq.quantize_model(model, qconfig, batches, progress=False)
    assert 0.7 < quantized(x).var() / model(x).var() < 1.05
