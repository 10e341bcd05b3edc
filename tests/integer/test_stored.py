"""Saving, loading and pickling an integer model."""

import json
import pickle

import chips
import graphs
import pytest
import safetensors
import safetensors.torch
import torch

from nuq_observers import integer

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
cases = pytest.mark.parametrize("case", chips.CASES, ids=chips.label)


@cases
def test_saving_and_loading(case, tmp_path):
    model, x = chips.converted(case)[2], chips.hard_inputs(case[0])
    model.save(tmp_path / "first")
    loaded = integer.IntegerModel.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert loaded(x).equal(model(x)) and loaded.cost() == model.cost()
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_every_operator_is_saved_and_pickled(tmp_path):
    model, codes = graphs.random_model(0, chains=12)
    model.save(tmp_path / "model")
    for loaded in integer.IntegerModel.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert all(map(torch.equal, loaded.run(*codes), model.run(*codes)))


def first(manifest, kind):
    return next(op for op in manifest["operators"] if op["type"] == kind)


BIAS, SHIFT, LIMITS, THRESHOLDS = (f"0.requantizer.{field}" for field in (0, 2, 3, 4))
DAMAGE = {
    "version is 3.*upgrade": lambda m, t: m.update(version=3),
    "manifest is damaged": lambda m, t: m["operators"][0].update(type="Attention"),
    "an input must be": lambda m, t: m["operators"][0].update(inputs=[3]),
    "an output must be": lambda m, t: m["outputs"][0].__setitem__(0, 99),
    "does not fit its codes": lambda m, t: m["outputs"][0].__setitem__(0, 1),
    "does not fit its input": lambda m, t: m["operators"][0].update(groups=2),
    "2\\*\\*28 values": lambda m, t: m["inputs"][0].__setitem__(0, [3, 2**20, 2**20]),
    "stride must be": lambda m, t: first(m, "MaxPool")["windows"][0].__setitem__(1, 0),
    "need 108 bytes": lambda m, t: t.update({"0.weights": t["0.weights"][1:].clone()}),
    "code has no level": lambda m, t: t["0.weights"].fill_(255),
    "not sorted": lambda m, t: t.update({THRESHOLDS: t[THRESHOLDS].flip(1)}),
    "limits must lie": lambda m, t: t[LIMITS].fill_(200),
    "shift must lie": lambda m, t: t[SHIFT].fill_(64),
    "bias must lie": lambda m, t: t.update({BIAS: torch.full((8,), 2**31)}),
    "accumulator of 3. bits": lambda m, t: t.update(
        {key: t[key].long().sign() * 2**15 for key in ("0.tables.0", "0.weight_table")}
    ),
    "must hold integers": lambda m, t: t.update({BIAS: t[BIAS].float()}),
    "step must be": lambda m, t: m["outputs"][0][1].__setitem__(1, "*/"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused(message, tmp_path):
    chips.converted(chips.CASES[0])[2].save(path := tmp_path / "model")
    with safetensors.safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["nuq_observers_integer"])
    DAMAGE[message](manifest, tensors := safetensors.torch.load(path.read_bytes()))
    path.write_bytes(
        safetensors.torch.save(tensors, {"nuq_observers_integer": json.dumps(manifest)})
    )
    with pytest.raises(ValueError, match=message):
        integer.IntegerModel.load(path)
