"""Mixes, sizes and several formats in `nuq quantize`."""

import collections
import functools
import json
import signal
from pathlib import Path

import gguf
import pytest
import torch
import writers

import nuq_observers as nuq
from nuq_observers import cli
from nuq_observers.adapters.hf import evaluation, sampling
from nuq_observers.cli import paths
from nuq_observers.targets.gguf import budget, ends, mixes

pytestmark = pytest.mark.filterwarnings("default::UserWarning")
TEXT = "--text", "text.txt", "--tokens", 512


@pytest.fixture
def quantize(run_for_json):
    Path("text.txt").write_text(writers.TEXT[:8000], "utf-8")
    return functools.partial(run_for_json, "quantize", "float", "--out", "x.gguf")


def types(path):
    found = {t.name: t.tensor_type.name.lower() for t in gguf.GGUFReader(path).tensors}
    return {name: own for name, own in found.items() if own != "f32"}


def test_bits_pick_a_mix_whose_plan_tells_its_types(quantize):
    writers.saved("float", num_hidden_layers=1, hidden_size=256, head_dim=64)
    plans = [quantize("--bits", bits, "--dry-run") for bits in range(2, 9)]
    assert (sizes := [plan["bytes"] for plan in plans]) == sorted(sizes)
    result = quantize("--bits", 2, *TEXT)
    assert result["format"] == "q2_k" and result["types"] == plans[0]["types"]
    assert result["types"] == collections.Counter(types("x.gguf").values())
    assert result["types"] == {"q2_k": 5, "q3_k": 2, "q4_0": 1, "q6_k": 1}
    ran = {row["step"]: row["tensors"] for row in result["steps"] if not row["reason"]}
    assert (ran["column scales"], ran["GPTQ"]) == (7, 8)


def test_several_formats_share_their_text_and_resume(quantize, monkeypatch):
    writers.saved("float", num_hidden_layers=1)
    calls, sample, sizes = [], sampling.Request.sample, ("--tokens", 512, "--window", 16)
    monkeypatch.setattr(
        sampling.Request, "sample", lambda *a, **k: calls.append(a) or sample(*a, **k)
    )
    command = "--format", "q8_0", "Q5_K", "q5_k_m", *sizes
    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "compare", lambda *_: signal.raise_signal(signal.SIGTERM))
        quantize(*command, code=130)
    first, second = quantize(*command)["outputs"]
    assert (first["out"], second["out"], len(calls)) == ("x-Q8_0.gguf", "x-Q5_K_M.gguf", 1)
    assert first["kl"] < second["kl"] and not list(Path().glob(".*"))
    quantize("--format", "q5_k_m", *sizes)
    assert Path("x.gguf").read_bytes() == Path("x-Q5_K_M.gguf").read_bytes()
    assert "x-Q8_0.gguf exists" in quantize("--format", "q4_0", "q8_0", code=1)


def test_a_choice_of_types_of_version_1_is_kept(quantize, monkeypatch):
    writers.saved("float", num_hidden_layers=1)
    stored = json.loads((Path(__file__).parents[1] / "data" / "types-v1.json").read_text())
    with monkeypatch.context() as patch:
        patch.setattr(budget, "choose", lambda *_: stored["types"])
        patch.setattr(evaluation, "compare", lambda *_: signal.raise_signal(signal.SIGTERM))
        quantize("--size", "90kB", *TEXT, code=130)
    monkeypatch.delattr(budget, "choose")
    kept = Path(".x.gguf.unfinished", paths.TYPES)
    stored["asked"][0] = json.loads(kept.read_text())["asked"][0]  # Tokenizers differ in size.
    kept.write_text(json.dumps(stored | {"version": 2}))
    assert "format version is 2" in quantize("--size", "90kB", *TEXT, code=1)
    kept.write_text(json.dumps(stored))
    assert quantize("--size", "90kB", *TEXT)["types"] == {"q8_0": 6, "q5_1": 3}


def test_a_size_is_kept_and_spent_where_it_counts(quantize, monkeypatch):
    model = writers.model(tie_word_embeddings=True)
    for layer in (model.model.layers[1].self_attn.o_proj, model.model.layers[1].mlp.down_proj):
        layer.weight.data /= 100  # The second block hardly matters.
    model.save_pretrained("float")
    writers.tokenizer().save_pretrained("float")
    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "compare", lambda *_: signal.raise_signal(signal.SIGTERM))
        quantize("--size", "90kB", *TEXT, code=130)
    monkeypatch.delattr(budget, "choose")
    assert 83_000 < quantize("--size", "0.09 MB", *TEXT)["bytes"] <= 90_000
    found = types("x.gguf")
    assert found["blk.0.attn_v.weight"] == "q8_0"
    assert {own for name, own in found.items() if "blk.1" in name} <= {"iq4_nl", "q5_0"}


def test_a_narrow_model_is_told_of_its_larger_type(quantize, capsys):
    writers.saved("float")
    assert not cli.main(["quantize", "float", "--out", "x.gguf", "--bits", "2", "--dry-run"])
    said = capsys.readouterr()
    assert "the larger q4_0" in said.err and "15 in q4_0, 1 in q8_0" in said.out


def test_sizes_that_cannot_be_had(quantize):
    writers.saved("float")
    assert "smallest file" in quantize("--size", "20kB", code=2)
    assert "such as 900MB" in quantize("--size", "12", code=2)
    assert "no --bits" in quantize("--size", "1GiB", "--bits", 4, code=2)
    assert "ends in .gguf" in quantize("--size", "1GB", "--out", "folder", code=2)
    assert "fit in --memory" in quantize("--size", "1GB", "--memory", 1, code=1)
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_makes_up_for_its_errors_some_rows_at_a_time(tied, monkeypatch):
    model = writers.model(num_hidden_layers=1, tie_word_embeddings=tied)
    model.model.norm.weight.data[::8] *= 8
    monkeypatch.setattr(ends, "_AT_ONCE", 64 * 200)
    ids = torch.randint(writers.SIZE, (8, 64))
    types = mixes.types_of_ends(mixes.MIXES["q4_0"], model, "q5_1")
    plain = nuq.quantize_model(
        model, nuq.model.rules.Rules(paths=mixes.qconfigs(types)), progress=False
    )
    weight, x = model.lm_head.weight.detach(), model.model(ids[4:])[0].detach()
    ends.pack(model, types, [{"input_ids": ids[:4]}], torch.device("cpu"))
    ours, blind = ((x @ (own.lm_head.weight - weight).T).norm() for own in (model, plain))
    assert ours < 0.7 * blind
    assert (model.lm_head.weight_packed is model.model.embed_tokens.weight_packed) == tied


def test_a_head_whose_input_does_not_bear_8_bits_gets_a_warning():
    model, ids = writers.model(num_hidden_layers=1), torch.randint(writers.SIZE, (2, 64))
    # The model computes the same, but one input now sets the step of its whole block.
    model.model.norm.weight.data[0] *= 1000
    model.lm_head.weight.data[:, 0] /= 1000
    types = mixes.types_of_ends(mixes.MIXES["q4_0"], model, "q5_1")
    with pytest.warns(UserWarning, match=r"adds about 0\.\d\d to the KL.*--embedding float"):
        ends.pack(model, types, [{"input_ids": ids}], torch.device("cpu"))
