import copy
import json
from collections import OrderedDict

import pytest
import torch
import torch.ao.quantization as ao
from helpers import Residual, Tied, mlp, optimal, snapshot
from torch import nn
from torch.ao.quantization.quantize_fx import prepare_qat_fx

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

    alone = (quantized[2](hidden) - model(x)).square().sum() / model(x).square().sum()
    assert json.loads(json.dumps(report))[1] == {
        "layer": "2",
        "method": "Optimal, GPTQ",
        "weights": 128,
        "bits_per_weight": 4 + 16 / 16 + 16 * 32 / 128,
        "weight_error": error(quantized[2].weight, model[2].weight),
        "output_error": error(quantized[2](hidden), model[2](hidden)),
        "sensitivity": pytest.approx(alone.item(), rel=0.1),
        "weight_sensitivity": report[1]["sensitivity"],
        "input_sensitivity": 0,
        "bits_per_activation": None,
        "note": "",
        "steps": ["calibration", "GPTQ"],
        "left_out": dict.fromkeys(
            ["output-aware rounding", "column scales", "rotation"], "not asked for"
        ),
    }
    assert (snapshot(model), snapshot(quantized)) == before
    assert str(nuq.report(model, quantized)).endswith(
        f"2 of 2 layers are quantized, at 6.60 bits a weight. They hold {640 / 676:.1%} of the "
        f"weights, and the whole model takes {640 * 6.6 / 8 + 36 * 4:.0f} bytes."
    )


@pytest.mark.filterwarnings("ignore:QConfig .*must specify", "ignore:these layers stay float")
@pytest.mark.parametrize("is_fx", [False, True])
def test_errors_for_every_layer_after_fused_qat(is_fx):
    model, x = Residual(), torch.randn(16, 3, 6, 6)
    model.stem[1].weight.data.uniform_(0.2, 3)
    qconfig = nuq.qconfig(nuq.FakeQuantize.with_args(bits=8, axis=0), nuq.FakeQuantize)
    model = model if is_fx else model.stem
    if is_fx:
        mapping = ao.QConfigMapping().set_global(qconfig)
        prepared = prepare_qat_fx(copy.deepcopy(model), mapping, (x,))
    else:
        prepared = ao.fuse_modules_qat(model, [["0", "1", "2"]])
        prepared.qconfig = qconfig
        prepared = ao.prepare_qat(prepared)
    model(x), prepared(x)
    rows = nuq.report(model.eval(), nuq.convert(prepared.eval()), [x])
    folded = [row for row in rows if "BatchNorm" in row["note"]]
    assert len(folded) == 1 + is_fx and all(
        0 < row["weight_error"] < 0.05 for row in rows if row["method"].endswith("QAT")
    )
    assert any("passes mix to a function" in row["note"] for row in rows) == is_fx
    assert all(0 < row["output_error"] < 0.3 for row in folded)


def test_the_totals_count_what_stays_float():
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16 * 9, bias=False))
    report = nuq.report(model, nuq.quantize_model(model, CONFIG, skip="1", progress=False))
    assert report.quantized_share == 0.1 and report.nbytes == 128 + 32 + 64 + 9 * 256 * 4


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
    assert len(str(report).splitlines()) == 1 + 1 + 2 + 1  # Heading, layer, reasons and total.


def test_the_wrong_models_are_refused():
    quantized = nuq.quantize_model(mlp(), CONFIG, progress=False)
    with pytest.raises(ValueError, match="no packed layer"):
        nuq.report(mlp(), mlp())
    with pytest.raises(ValueError, match="no float layer '0' of that shape"):
        nuq.report(mlp(8), quantized)
