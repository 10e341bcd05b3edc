"""How a user's subclass decides the levels."""

import pytest
import torch
from helpers import OBSERVERS, assert_same_bits, label, mlp, observed, train
from torch import nn

import nuq_observers as nuq


class Thirds(nuq.NonUniformObserverBase):
    def place_levels(self, values, weights):
        return values.abs().max() * torch.tensor([-0.6, -0.3, 0, 0.3, 0.6])


class Unsigned(nuq.OptimalObserver):
    def place_levels(self, values, weights):
        return super().place_levels(values, weights).clamp(min=0)


@pytest.mark.parametrize("role", ["weight", "activation"])
@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("clip", [None, "max"])
def test_levels_are_in_the_units_of_the_values(role, axis, clip):
    x, options = torch.randn(4, 200), {"role": role, "axis": axis, "clip": clip}
    absmax = x.abs().max() if axis is None else x.abs().amax(1, keepdim=True)
    for out in (observed(Thirds, x, **options), nuq.FakeQuantize(Thirds, **options)(x)):
        torch.testing.assert_close(out, (x / absmax / 0.3).round().clamp(-2, 2) * absmax * 0.3)


def test_the_hook_gets_a_histogram():
    class Watching(Thirds):
        def place_levels(self, values, weights):
            seen.extend([values, weights])
            return super().place_levels(values, weights)

    seen, x = [], torch.randn(5000) + 1
    observed(Watching, x)
    values, weights = seen
    assert (values.diff() > 0).all() and values[[0, -1]].tolist() == [x.min(), x.max()]
    torch.testing.assert_close(
        torch.stack([weights.sum(), weights @ values]), torch.tensor([1, x.mean()])
    )


@pytest.mark.parametrize("factory", OBSERVERS, ids=label)
def test_built_in_observers_answer_the_same_hook(factory):
    values, observer = torch.randn(300).sort().values, factory()
    observer(values)
    levels, scale = observer.calculate_levels()
    placed = observer.place_levels(values, torch.ones(300) / 300)
    torch.testing.assert_close(placed, (levels * scale).sort().values, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("cls", [Thirds, Unsigned])
def test_a_subclass_holds_in_ptq_and_qat_alike(cls):
    layer, x = nn.Linear(16, 8), torch.randn(64, 16)
    qconfig = nuq.qconfig(cls, cls)
    ptq, qat = nuq.prepare(layer, nuq.qconfig(None, cls)), nuq.prepare_qat(layer, qconfig)
    ptq(x), qat(x)
    weight = nuq.quantize_model(layer, nuq.qconfig(cls), progress=False).weight
    assert_same_bits(nuq.convert(qat).weight, weight)
    assert_same_bits(
        qat.eval().activation_post_process(x), nuq.convert(ptq).activation_post_process(x)
    )
    assert len(weight.unique()) <= 10
    model = train(nuq.prepare_qat(mlp(), qconfig), [x] * 5).eval()
    assert_same_bits(nuq.convert(model)(x), model(x))
    assert nuq.convert(model)[0].packed().levels.numel() <= 10


@pytest.mark.parametrize(
    ("levels", "error", "message"),
    [
        (torch.arange(17.0), ValueError, "1 to 16 levels, got 17"),
        (torch.tensor([0, torch.nan]), ValueError, "finite levels"),
        (torch.ones(2, 2), ValueError, "a vector"),
        (None, TypeError, "a tensor of levels"),
    ],
)
def test_wrong_levels_name_the_hook(levels, error, message):
    class Wrong(nuq.NonUniformObserverBase):
        def place_levels(self, values, weights):
            return levels

    with pytest.raises(error, match=f"Wrong.place_levels must return.*{message}"):
        observed(Wrong, torch.randn(10))


@pytest.mark.parametrize("base", [nuq.APoTObserver, nuq.FakeQuantize])
def test_an_override_that_nothing_would_call_is_refused(base):
    with pytest.raises(TypeError, match="Own overrides calculate_levels.*place_levels"):
        type("Own", (base,), {"calculate_levels": lambda self: None})


def test_distillation_goes_by_what_an_observer_is_and_not_by_its_name(tmp_path):
    model, batches = mlp(), list(torch.randn(8, 64, 16))
    optimal = type("OptimalObserver", (nuq.APoTObserver,), {})
    for cls, are_tuned in ((type("Own", (nuq.OptimalObserver,), {}), True), (optimal, False)):
        packed = nuq.quantize_model(model, nuq.qconfig(cls.with_args(bits=3)), progress=False)
        nuq.save(packed, tmp_path / "model")
        for start in (packed, nuq.load(model, tmp_path / "model")):
            tuned = nuq.distill(start, model, batches, steps=16, progress=False)
            assert tuned[0].packed().levels.equal(start[0].packed().levels) != are_tuned
