"""Saving, loading and pickling an integer model."""

import json

import chips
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
    tensors = safetensors.torch.load_file(tmp_path / "first")
    stored = sum(t.nbytes for key, t in tensors.items() if key[0].isdigit())
    counted = sum(
        -(-(row["weight_bits"] or 0) // 8) + row["other_bits"] // 8 for row in model.cost()
    )
    assert stored == counted


def first(manifest, kind):
    return next(op for op in manifest["operators"] if op["type"] == kind)


DAMAGE = {
    "version is 2.*upgrade": lambda m, t: m.update(version=2),
    "manifest is damaged": lambda m, t: m["operators"][0].update(type="Softmax"),
    "an input must be": lambda m, t: m["operators"][0].update(inputs=[3]),
    "does not fit its input": lambda m, t: m["operators"][0].update(groups=2),
    "2\\*\\*28 values": lambda m, t: m.update(input_shape=[3, 2**20, 2**20]),
    "stride must be": lambda m, t: first(m, "MaxPool")["windows"][0].__setitem__(1, 0),
    "need 108 bytes": lambda m, t: t.update({"0.weights": t["0.weights"][1:].clone()}),
    "code has no level": lambda m, t: t["0.weights"].fill_(255),
    "not sorted": lambda m, t: t.update({"0.thresholds": t["0.thresholds"].flip(1)}),
    "accumulator of 33 bits": lambda m, t: t.update({"0.bias": torch.full((8,), 2**31)}),
    "must hold integers": lambda m, t: t.update({"0.bias": t["0.bias"].float()}),
    "step must be": lambda m, t: m["output"].__setitem__(1, "*/"),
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
