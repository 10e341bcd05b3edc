from types import SimpleNamespace

import pytest
import torch
from helpers import Residual, assert_same_bits, optimal, snapshot
from torch import nn

import nuq_observers as nuq

NORM = nn.modules.batchnorm._BatchNorm


def trained(model):
    for norm in (m for m in model.modules() if isinstance(m, NORM) and m.track_running_stats):
        for tensor in (*norm.parameters(), norm.running_mean):
            tensor.data.normal_()
        norm.running_var.uniform_(0.1, 2)
    return model.eval()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (Residual, (3, 6, 6)),
        (lambda: nn.Sequential(nn.Linear(4, 6, False), nn.BatchNorm1d(6, affine=False)), (4,)),
        (lambda: nn.Sequential(nn.Conv1d(4, 6, 3, groups=2), nn.BatchNorm1d(6)), (4, 5)),
        (
            lambda: nn.Sequential(nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6)),
            (4, 2, 2),
        ),
    ],
)
def test_folding_keeps_the_function_and_the_file_loads_into_the_unfolded(build, shape, tmp_path):
    model, x = trained(build()), torch.randn(8, *shape)
    before, folded = snapshot(model), nuq.fold_batch_norm(model, x)
    assert snapshot(model) == before and not any(isinstance(m, NORM) for m in folded.modules())
    torch.testing.assert_close(folded(x), model(x))
    qconfig = nuq.qconfig(optimal(bits=8, axis=0))
    with pytest.warns(UserWarning) if build is Residual else torch.no_grad():
        quantized = nuq.quantize_model(folded, qconfig, [x], progress=False)
    nuq.save(quantized, tmp_path / "model")
    assert_same_bits(nuq.load(model, tmp_path / "model")(x), quantized(x))
    assert max(row["weight_error"] or 0 for row in nuq.report(model, quantized)) < 0.05


class Tangled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.norm, self.function = (
            *(nn.Linear(4, 4) for _ in "ab"),
            nn.BatchNorm1d(4),
            function,
        )

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.norm(y := m.a(x)) + y,
        lambda m, x: torch.stack([m.norm(y := m.a(x)), y]),
        lambda m, x: m.norm(m.a(x)) + m.a(x),
        lambda m, x: m.norm(m.a(x)) + m.norm(m.b(x)),
        lambda m, x: m.norm(m.a(x).relu_()),
        lambda m, x: m.norm(m.a(x[:, None].expand(-1, 4, -1))),
        lambda m, x: m.a(x),
        lambda m, x: m.norm(m.a(x)) @ m.a.weight,
        lambda m, x: m.norm(m.a(x)) + m.a.forward(x),
        lambda m, x: m.norm(m.a(x)) * m.norm.weight,
    ],
    ids=[
        "two users",
        "in a list",
        "two calls",
        "two sources",
        "in place",
        "other axis",
        "unused",
        "tied decoder",
        "past the hooks",
        "the norm's gain",
    ],
)
def test_what_cannot_be_folded_stays_and_is_named(function):
    model, x = trained(Tangled(function)), torch.randn(8, 4)
    with pytest.warns(UserWarning, match="these BatchNorms stay: 'norm'"):
        assert nuq.fold_batch_norm(model, x)(x).equal(model(x))


def test_an_output_that_leaves_in_any_object_keeps_its_value():
    model = trained(Tangled(lambda m, x: SimpleNamespace(raw=(y := m.a(x)), normed=m.norm(y))))
    with pytest.warns(UserWarning, match="these BatchNorms stay: 'norm'"):
        assert nuq.fold_batch_norm(model, x := torch.randn(8, 4))(x).raw.equal(model(x).raw)


class NormThenActivation(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Dropout(), nn.Hardswish(inplace=True)

    def forward(self, x):
        known = self.running_mean, self.running_var, self.weight, self.bias
        return self.act(self.drop(nn.functional.batch_norm(x, *known, eps=self.eps)))


class NormThenClamp(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).clamp(max=6)


def test_a_subclass_leaves_its_activation_unless_no_child_holds_that(tmp_path):
    layers = nn.Conv2d(3, 4, 1, bias=False), NormThenActivation(4), nn.Conv2d(4, 4, 1)
    model, x = trained(nn.Sequential(*layers, NormThenClamp(4))), torch.randn(8, 3, 6, 6)
    with pytest.warns(UserWarning, match="these BatchNorms stay: '3'. "):
        folded = nuq.fold_batch_norm(model, torch.zeros_like(x))
    assert not isinstance(folded[1], NORM) and isinstance(folded[1].act, nn.Hardswish)
    torch.testing.assert_close(folded(x), model(x))
    quantized = nuq.quantize_model(folded, nuq.qconfig(optimal(axis=0)), progress=False)
    nuq.save(quantized, tmp_path / "model.safetensors")
    assert_same_bits(nuq.load(model, tmp_path / "model.safetensors")(x), quantized(x))
