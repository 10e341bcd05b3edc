"""`recipe="best"` with quantized activations."""

import copy

import pytest
import torch
from helpers import assert_same_bits, optimal, relative_error, snapshot
from torch import nn

import nuq_observers as nuq
from nuq_observers.calibrate import reconstruction, training, tunables
from nuq_observers.model.workspace import Workspace

QCONFIG = nuq.qconfig(optimal(bits=3, axis=0), optimal(bits=3))
APOT = nuq.qconfig(nuq.APoTObserver.with_args(bits=3, axis=0), nuq.APoTObserver.with_args(bits=3))


class Inverted(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(6, 12, 1), nn.Conv2d(12, 6, 1)
        self.depthwise = nn.Conv2d(12, 12, 3, padding=1, groups=12, bias=False)
        self.wide.weight.data *= torch.logspace(-1, 1, 12).view(-1, 1, 1, 1)
        self.wide.bias.data += 3

    def forward(self, x, *, gain=1.0):
        return self.narrow(self.depthwise(self.wide(x).relu()).tanh()) * gain


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList([Inverted(), Inverted()]), nn.Conv2d(6, 4, 1)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x, gain=2.0)
        return self.head(x)


def best(model, qconfig, batches, **options):
    return nuq.quantize_model(model, qconfig, batches, recipe="best", progress=False, **options)


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(reconstruction, "_MOST_STEPS", 64)


@pytest.mark.parametrize("qconfig", [QCONFIG, APOT])
def test_it_improves_on_nearest_rounding_and_stays_in_its_format(qconfig, tmp_path):
    model, (*batches, x) = Network().eval(), torch.randn(9, 32, 6, 6, 6)
    plain = nuq.quantize_model(model, qconfig, batches, error_feedback=False, progress=False)
    before, trained = snapshot(model), copy.deepcopy(plain)
    with torch.no_grad():
        reconstruction.reconstruct(trained, Workspace(model), list(enumerate(batches)), False)
    assert snapshot(model) == before
    assert relative_error(trained(x), model(x)) < 0.9 * relative_error(plain(x), model(x))
    assert "reconstruction" in nuq.report(model, trained)[0]["steps"]
    pairs = [(m.blocks[0].depthwise, m.blocks[0].depthwise.packed()) for m in (trained, plain)]
    (layer, packed), (old_layer, old) = pairs
    assert packed.nbytes == old.nbytes
    codes = [[t for n, t in m.named_buffers() if n.endswith("codes")] for m in (trained, plain)]
    assert qconfig is not APOT or not all(map(torch.equal, *codes))
    assert packed.levels.equal(old.levels) == (qconfig is APOT)
    levels = [m.activation_post_process.levels for m in (layer, old_layer)]
    assert torch.equal(*levels) == (qconfig is APOT)
    nuq.save(trained, tmp_path / "model.safetensors")
    assert_same_bits(nuq.load(model, tmp_path / "model.safetensors")(x), trained(x))


class Sparse(nn.Module):
    """GPTQ spends its care on outputs that the ReLU then drops."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)
        self.up.weight.data *= 4
        self.up.bias.data -= 1

    def forward(self, x):
        return self.down(self.up(x).relu())


def test_the_recipe_gives_the_same_in_place_and_from_an_iterator():
    model, (*batches, x) = nn.Sequential(Sparse(), nn.Linear(8, 4)), torch.randn(9, 32, 8, 8)
    qconfig, twin = nuq.qconfig(optimal(bits=2, axis=0), optimal(bits=5)), copy.deepcopy(model)
    trained = best(model, qconfig, batches)
    assert best(twin, qconfig, iter(batches), inplace=True) is twin
    assert_same_bits(twin(x), trained(x))
    assert all("reconstruction" in nuq.report(model, m)[0]["steps"] for m in (trained, twin))


def test_the_recipe_improves_on_gptq(monkeypatch):
    """The gain on a single model depends on the last bits of GPTQ's sums."""
    models = [nn.Sequential(Sparse(), nn.Linear(8, 4)) for _ in range(4)]
    *batches, x = torch.randn(9, 32, 8, 8)
    qconfig = nuq.qconfig(optimal(bits=2, axis=0), optimal(bits=8))

    def error():
        return sum(relative_error(best(model, qconfig, batches)(x), model(x)) for model in models)

    trained = error()
    monkeypatch.setattr(reconstruction, "reconstruct", lambda *_: None)
    assert trained < 0.95 * error()


def test_what_is_stored_is_what_the_student_computes():
    """With other scales for a depthwise layer's channels, and other weights under its shift."""
    model, x = nn.Sequential(Inverted()).eval(), torch.randn(64, 6, 5, 5)
    converted = nuq.quantize_model(model, QCONFIG, [x], progress=False)
    assert converted[0].depthwise.activation_post_process.equalization.shift is not None
    with torch.no_grad():
        start, student = converted(x), training._Student(converted, Workspace(model), False)
        assert relative_error(student.space.model(x), start) < 1e-8
        for each in student.tunables:
            for parameter in each.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
            each.refresh()
        student.store()
        assert any(isinstance(each, tunables.Activation) for each in student.tunables)
        assert relative_error(student.space.model(x), converted(x)) < 1e-4
        assert relative_error(start, converted(x)) > 1e-2


@pytest.mark.filterwarnings("ignore:no GPTQ", "ignore:the recipe does without")
def test_the_report_tells_why_it_did_not_run():
    model, batches = Network().eval(), list(torch.randn(2, 8, 6, 4, 4))
    for options, reason in (
        ({"error_feedback": False}, "it needs GPTQ"),
        ({"device": "cpu"}, "it needs the whole model in memory"),
    ):
        record = nuq.report(model, best(model, QCONFIG, batches, **options))[0]
        assert reason in record["left_out"]["reconstruction"]
    model.blocks[1] = model.blocks[0]
    record = nuq.report(model, best(model, QCONFIG, batches))[0]
    assert "does not run once" in record["left_out"]["reconstruction"]


def test_a_block_keeps_the_rounding_that_gptq_has_fitted_its_weights_to():
    model, x = nn.Sequential(Inverted()).eval(), torch.randn(16, 6, 5, 5)
    converted = nuq.quantize_model(model, QCONFIG, [x], progress=False)
    start, teacher = copy.deepcopy(converted), Workspace(model)
    with torch.no_grad():
        student = training._Student(converted, teacher, True)
        student.learn(training.Lessons(teacher, [(1, x)], nn.functional.mse_loss), (1, x), 1.0)
        student.store()
    old, new = (m[0].depthwise for m in (start, converted))
    assert not old.weight.equal(new.weight)
    y = model[0].wide(x).relu()
    torch.testing.assert_close(new.activation_post_process(y), old.activation_post_process(y))
