"""What training under the default settings must get right."""

import copy
import io
import pickle

import pytest
import torch
from helpers import mlp, optimal, relative_error, train
from torch import nn

import nuq_observers as nuq

QCONFIG = nuq.qconfig(optimal(axis=0), optimal())
GRIDS = [{}, {"axis": 1}, {"group_size": 8}, {"axis": 1, "per_channel_levels": True}]


def test_stored_state_holds_no_run_of_the_training_data():
    rows = torch.randn(100, 16)
    model = train(nuq.prepare_qat(mlp(), QCONFIG), rows.view(50, 2, 16))
    for stored in (model.state_dict(), model):
        torch.save(stored, file := io.BytesIO())
        assert not any(row[:2].numpy().tobytes() in file.getvalue() for row in rows)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("options", [{}, {"momentum": 0.1, "refit_every": 40}], ids=str)
def test_a_checkpoint_at_any_step_changes_nothing(grid, options):
    plain, saved, resumed = (nuq.FakeQuantize(**grid, **options) for _ in range(3))
    for step, batch in enumerate(torch.randn(66, 200, 8) * torch.rand(66, 1, 1)):
        expected = plain(batch)
        assert saved(batch).equal(expected) and resumed(batch).equal(expected)
        if step % 7 == 3:
            (resumed := nuq.FakeQuantize(**grid, **options)).load_state_dict(saved.state_dict())
        elif step % 7 == 5:
            resumed = pickle.loads(pickle.dumps(resumed))
    for other in (saved, resumed):
        torch.testing.assert_close(other.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("options", [*GRIDS, {"clip": "max"}, {"axis": 1, "clip": 99.9}], ids=str)
@pytest.mark.parametrize("centre", [0, 300])
def test_training_forgets_a_bad_batch(options, centre):
    batches, errors = torch.randn(650, 64, 8).relu() + centre, []
    for factor in (1, -100):
        module = nuq.FakeQuantize(**options, refit_every=64)
        for step, batch in enumerate(batches):
            module(batch * factor if step == 5 else batch)
        errors.append(relative_error(module.eval()(x := batches.flatten(0, 1)), x))
    assert errors[1] < 1.5 * errors[0] or errors[1] < 1e-7


def test_a_small_layer_holds_only_its_filled_bins():
    model = nuq.prepare_qat(nn.Linear(16, 16), QCONFIG)
    tensors = {}
    copy.deepcopy(train(model, torch.randn(5, 8, 16)), tensors)
    assert sum(t.nbytes for t in tensors.values() if torch.is_tensor(t)) < 200_000
