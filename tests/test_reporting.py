import json
from collections import OrderedDict

import pytest
import torch
from helpers import Tied, mlp, optimal, snapshot
from torch import nn

import nuq_observers as nuq

CONFIG = nuq.qconfig(optimal(group_size=16))


def test_the_figures_are_the_layers_own(tmp_path):
    model, x = mlp(), torch.randn(8, 16)
    nuq.save(nuq.quantize_model(model, CONFIG, [x], progress=False), tmp_path / "model")
    quantized = nuq.load(model, tmp_path / "model")
    before = snapshot(model), snapshot(quantized)
    report, hidden = nuq.report(model, quantized, [x]), model[:2](x)

    def error(actual, expected):
        return pytest.approx(((actual - expected).norm() / expected.norm()).item(), rel=1e-4)

    assert json.loads(json.dumps(report))[1] == {
        "layer": "2",
        "method": "Optimal, error feedback",
        "weights": 128,
        "bits_per_weight": 4 + 16 / 16 + 16 * 32 / 128,
        "weight_error": error(quantized[2].weight, model[2].weight),
        "output_error": error(quantized[2](hidden), model[2](hidden)),
        "note": "",
    }
    assert (snapshot(model), snapshot(quantized)) == before
    assert str(report).endswith("2 of 2 layers are quantized, at 6.60 bits a weight.")


def test_it_says_why_a_layer_stayed_float():
    model = Tied()
    model.odd, model.spare = nn.Bilinear(4, 4, 4), nn.Linear(4, 4)
    quantized = nuq.quantize_model(model, CONFIG, skip=["head", "odd", "spare"], progress=False)
    notes = {row["layer"]: row["note"] for row in nuq.report(model, quantized)}
    words = {
        "embed": "QConfigMapping",
        "head": "tied to embed",
        "odd": "Bilinear",
        "spare": "skipped",
    }
    assert all(word in notes[name] for name, word in words.items()) and notes["first"] == ""


def test_names_stay_text():
    model = nn.Sequential(OrderedDict({"<b>$x$\n": nn.Linear(16, 4)}))
    report = nuq.report(model, nuq.quantize_model(model, CONFIG, progress=False))
    assert "&lt;b&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()
    assert len(str(report).splitlines()) == 3


def test_the_wrong_models_are_refused():
    quantized = nuq.quantize_model(mlp(), CONFIG, progress=False)
    with pytest.raises(ValueError, match="no packed layer"):
        nuq.report(mlp(), mlp())
    with pytest.raises(ValueError, match="no float layer '0' of that shape"):
        nuq.report(mlp(8), quantized)
