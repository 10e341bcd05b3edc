"""One recipe for every way of asking, and what the report and the files say of it."""

import json

import gguf
import pytest
import tiny
import torch
import writers
from helpers import mlp, optimal
from torch import nn

import nuq_observers as nuq
from nuq_observers import cli, hf

THREE = nuq.qconfig(optimal(bits=3, group_size=32))
ALL = ["calibration", "GPTQ", "output-aware rounding", "column scales", "rotation"]


def said(model, quantized):
    rows = nuq.report(model, quantized)
    return {row["layer"]: (row["steps"], row["left_out"]) for row in rows if row["steps"]}


@pytest.mark.parametrize(
    ("options", "left_out", "reason"),
    [
        ({"recipe": "best"}, [], ""),
        ({}, ALL[2:], "not asked for"),
        ({"rotate": True}, ALL[2:4], "not asked for"),
        ({"recipe": "best", "device": "cpu"}, [], ""),
        ({"recipe": "best", "error_feedback": False}, [*ALL[1:3], ALL[4]], "error_feedback"),
        ({"recipe": "best", "batches": None}, [*ALL[:3], ALL[4]], "needs calibration batches"),
    ],
    ids=str,
)
def test_each_step_ran_or_has_a_reason_in_the_report_and_the_file(
    options, left_out, reason, tmp_path
):
    model, options = mlp(), dict(options)
    batches = options.pop("batches", [torch.randn(256, 16)])
    quantized = nuq.quantize_model(model, THREE, batches, progress=False, **options)
    nuq.save(quantized, tmp_path / "model")
    found = said(model, quantized)
    assert found == said(model, nuq.load(model, tmp_path / "model"))
    assert list(found) == ["0", "2"]
    for steps, reasons in found.values():
        assert steps == [step for step in ALL if step not in left_out]
        assert list(reasons) == left_out and all(reason in each for each in reasons.values())
    assert reason in str(nuq.report(model, quantized))
    weight = quantized[0].weight_packed
    assert (weight.rotation is not None) == ("rotation" not in left_out)
    assert (weight.column_scale is not None) == ("column scales" not in left_out)


def test_a_layer_gives_its_own_reason():
    model = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(14, 15), nn.Linear(15, 8), nn.Linear(8, 8))
    model[3].weight.data[:, ::2] = 0
    batches = [torch.randn(64, 4, 16)]
    quantized = nuq.quantize_model(model, THREE, batches, recipe="best", progress=False)
    reasons = [left_out.get("rotation") for _, left_out in said(model, quantized).values()]
    assert reasons == [
        "it does not cover this kind of layer",
        None,
        "its width is odd",
        "it would lose its pruned zeros",
    ]
    assert {"step": "rotation", "reason": None, "tensors": 1} in nuq.report(model, quantized).steps


def test_transformers_and_folders_resolve_it_as_quantize_model_does(tmp_path):
    source, batches = tiny.saved(tmp_path / "float"), tiny.batches(2)
    model, quiet = tiny.Auto.from_pretrained(source), {"progress": False}
    config = hf.NuqConfig(3, 32)
    hf.quantize_to_folder(source, tmp_path / "packed", config, batches, recipe="best", **quiet)
    options = {"skip": "lm_head", "recipe": "best", "device": "cpu", **quiet}
    expected = said(model, nuq.quantize_model(model, THREE, batches, **options))
    assert said(model, tiny.Auto.from_pretrained(tmp_path / "packed")) == expected
    assert len(expected) == 14
    loaded = tiny.Auto.from_pretrained(source, quantization_config=config)
    assert set(nuq.report(model, loaded)[1]["left_out"]) >= {"calibration", "GPTQ"}


@pytest.mark.filterwarnings("default::UserWarning")
def test_the_command_and_its_gguf_file_tell_the_steps(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    writers.saved("float", tie_word_embeddings=True)

    def steps(*arguments):
        assert cli.main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["steps"]

    printed = steps("quantize", "float", "--out", "x.gguf", "--tokens", "512")
    assert {"step": "output-aware rounding", "reason": None, "tensors": 14} in printed
    assert {"step": "rotation", "reason": "GGUF has no place for it", "tensors": 14} in printed
    stored = gguf.GGUFReader("x.gguf").get_field("quantize.nuq_observers.steps").contents()
    assert printed == json.loads(stored) == steps("inspect", "x.gguf")


def test_distillation_tunes_the_levels_of_a_subclass_and_adds_its_step(tmp_path):
    class Mine(nuq.OptimalObserver):
        pass

    model, batches = mlp(), list(torch.randn(4, 64, 16))
    qconfig = nuq.qconfig(Mine.with_args(bits=2, axis=0))
    nuq.save(nuq.quantize_model(model, qconfig, progress=False), tmp_path / "model")
    start = nuq.load(model, tmp_path / "model")
    tuned = nuq.distill(start, model, batches, steps=20, progress=False)
    assert not tuned[0].weight_packed.levels.equal(start[0].weight_packed.levels)
    assert nuq.report(model, tuned)[0]["steps"] == ["distillation"]
