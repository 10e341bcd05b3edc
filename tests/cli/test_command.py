"""The command `nuq`."""

import html.parser
import itertools
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
import safetensors.torch
import scipy.stats
import tiny
import torch
import transformers
import writers
from helpers import assert_same_bits, optimal, run_python

import nuq_observers as nuq
from nuq_observers import cli
from nuq_observers._kernels import abi, cpu, cuda
from nuq_observers.adapters.hf import evaluation, sampling
from nuq_observers.calibrate import pipeline, solver
from nuq_observers.cli import planning, progress, timing
from nuq_observers.cli.models import load_saved
from nuq_observers.storage import shards
from nuq_observers.storage.files import write

pytestmark = pytest.mark.filterwarnings("default::UserWarning")
SHORT = "--text", "text.txt", "--tokens", 1024


@pytest.fixture(autouse=True)
def folder(command_folder):
    writers.saved("float", dtype=torch.bfloat16, tie_word_embeddings=True)
    Path("text.txt").write_text(writers.TEXT[:20_000], "utf-8")


@pytest.fixture
def run(capsys):
    def succeeding(*arguments):
        capsys.readouterr()
        code, output = cli.main(list(map(str, arguments))), capsys.readouterr()
        assert code == 0, output.err
        return json.loads(output.out) if "--json" in arguments else output.out

    return succeeding


@pytest.fixture
def fails(capsys):
    def failing(cause, *arguments, code=1, leaves=()):
        capsys.readouterr()
        before = files()
        if arguments[:1] in (("quantize",), ("evaluate",)):
            arguments = *arguments, "--quiet"
        assert cli.main(list(map(str, arguments))) == code
        output = capsys.readouterr()
        (line,) = output.err.splitlines()
        assert line.startswith("nuq: error: ") and cause in line and not output.out
        assert {p: data for p, data in files().items() if p.parts[0] not in leaves} == before

    return failing


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def types(path):
    return {t.name: t.tensor_type.name for t in gguf.GGUFReader(path).tensors}


def test_quantizing_to_gguf_beats_plain_rounding(run):
    result = run("quantize", "float", "--out", "x.gguf", "--text", "text.txt", "--json")
    assert result["bytes"] == Path("x.gguf").stat().st_size and not result["block_by_block"]
    assert result["tokens"] == pytest.approx(8192 / 4, rel=0.01)
    found = types("x.gguf")
    assert (found["blk.0.attn_q.weight"], found["token_embd.weight"]) == ("IQ4_NL", "Q8_0")
    model, preset = tiny.Auto.from_pretrained("float"), nuq.qconfig(nuq.gguf.preset("iq4_nl"))
    plain = nuq.quantize_model(model, preset, skip=["lm_head"], progress=False)
    nuq.gguf.export(plain, writers.tokenizer(), "plain.gguf")
    ours, theirs = (run("evaluate", "float", p, *SHORT, "--json") for p in ("x.gguf", "plain.gguf"))
    assert ours["kl"] < 0.8 * theirs["kl"]
    # The figure that it printed is that of the file, on the batches that it held out.
    text, model = Path("text.txt").read_text("utf-8"), model.float()
    batches = nuq.hf.text_batches(writers.tokenizer(), text, tokens=10240, window=256)
    held_out = [batch["input_ids"] for batch in batches[1::5]]
    quality = evaluation.compare(model, load_saved(Path("x.gguf"), model), held_out)
    assert quality.kl == pytest.approx(result["kl"], rel=0.01)


def test_a_folder_from_sampled_text(run):
    said = run("quantize", "float", "--out", "packed", "--bits", 3, "--tokens", 1024, "--quiet")
    assert "KL divergence" in said and "the model's own text" in said
    model = tiny.Auto.from_pretrained("packed")
    weight = model.model.layers[0].mlp.up_proj.weight_packed
    assert weight.matrix.bits == 3 and weight.history.method.endswith(
        "output-aware, column scales, rotated"
    )
    assert model.dtype is torch.bfloat16 and tiny.logits(model).isfinite().all()
    assert transformers.AutoTokenizer.from_pretrained("packed").chat_template == writers.CHAT
    assert 0 < run("evaluate", "float", "packed", "--tokens", 512, "--json")["kl"] < 0.2


@pytest.mark.parametrize("memory", [(), ("--memory", 1)], ids=["in memory", "block by block"])
def test_export_gives_the_file_that_quantize_would(run, memory):
    writers.saved("untied", "qwen3", "qwen2")
    for out in ("direct.gguf", "packed"):
        result = run(
            "quantize", "untied", "--out", out, "--format", "Q5_0", *SHORT, *memory, "--json"
        )
        assert result["block_by_block"] == bool(memory)
    run("export", "packed", "--out", "folder.gguf")
    nuq.save(tiny.Auto.from_pretrained("packed"), "one.safetensors")
    run("export", "one.safetensors", "--base", "untied", "--out", "file.gguf")
    direct, *others = (
        {t.name: t.data.tobytes() for t in gguf.GGUFReader(f"{name}.gguf").tensors}
        for name in ("direct", "folder", "file")
    )
    assert others == [direct, direct]
    found = types("direct.gguf")
    assert (found["token_embd.weight"], found["output.weight"]) == ("Q5_0", "Q8_0")
    assert not list(Path().glob(".*"))
    first, *rest = (
        run("evaluate", "untied", path, *SHORT, *memory, "--json")["kl"]
        for path in ("direct.gguf", "packed", "one.safetensors")
    )
    assert first > 0 and rest == [first, first]


def test_a_new_process_reads_our_folders(run):
    run("quantize", "float", "--out", "packed", "--format", "q4_0", *SHORT)
    run_python("", "-m", "nuq_observers", "export", "packed", "--out", "x.gguf")
    run_python("", "-m", "nuq_observers", "evaluate", "float", "packed", *SHORT)


@pytest.mark.parametrize(
    "package, commands",
    [
        ("gguf", ["inspect x.gguf", "evaluate float x.gguf", "quantize float --out y.gguf"]),
        ("transformers", ["quantize a --out b", "evaluate a b", "export a --out b"]),
    ],
)
def test_a_missing_package_is_named_by_the_commands_that_need_it(package, commands):
    Path("x.gguf").touch()
    code = """
import sys
sys.modules[sys.argv[1]] = None
from nuq_observers import cli
assert [cli.main(command.split()) for command in ["check", *sys.argv[2:]]] == [0, 1, 1, 1]
"""
    assert run_python(code, package, *commands).stderr.count(f"`pip install {package}`") == 3


@pytest.mark.parametrize(
    "options",
    [(*SHORT, "--memory", 1), ("--tokens", 512, "--window", 16)],
    ids=["text, block by block", "sampled, in memory"],
)
def test_an_interrupted_run_resumes(options, run, fails, monkeypatch):
    command = "quantize", "float", "--out", "x.gguf", *map(str, options)
    run(*command)
    expected, put, names = Path("x.gguf").read_bytes(), shards.ShardSink.put, []
    Path("x.gguf").unlink()

    def counting(sink, name, weights):
        names.append(name)
        if len(names) == 10:
            signal.raise_signal(signal.SIGTERM)
        put(sink, name, weights)

    monkeypatch.setattr(shards.ShardSink, "put", counting)
    assert cli.main(command) == 130 and not Path("x.gguf").exists()
    monkeypatch.setattr(sampling.Request, "sample", lambda *_, **__: pytest.fail("it sampled"))
    Path("other.txt").write_text(writers.TEXT[:-20_000:-1], "utf-8")
    fails("its calibration text", *command, "--window", 32)
    fails("its calibration text", *command, "--text", "other.txt")
    fails("its calibration text", *command[:4], *options[4:], "--tokens", 2048)
    fails("its format", *command, "--bits", 8)
    # With less memory free, a new run would go block by block.
    monkeypatch.setattr("nuq_observers._support.memory.default_budget", lambda device: 2**30)
    run(*command)
    assert len(names) == 10 + 7 and Path("x.gguf").read_bytes() == expected
    assert not list(Path().glob(".*"))


def test_a_run_that_is_interrupted_after_its_last_block_repeats_none(run, monkeypatch):
    command = "quantize", "float", "--out", "x.gguf", *map(str, SHORT), "--memory", "1"
    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "compare", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert cli.main(command) == 130
    monkeypatch.delattr(shards.ShardSink, "put")
    monkeypatch.setattr(pipeline.Sink, "put", lambda *_: pytest.fail("a layer was quantized again"))
    monkeypatch.setattr("nuq_observers.cli.quantize.ends.pack", lambda *_: None)
    assert run(*command, "--json")["kl"] < 0.05


def test_a_users_file_in_the_unfinished_folder_stays(run, fails, monkeypatch):
    command, compare = ("quantize", "float", "--out", "x.gguf", *SHORT), evaluation.compare
    mine = Path(".x.gguf.unfinished/notes.py")
    monkeypatch.setattr(evaluation, "compare", lambda *own: mine.touch() or compare(*own))
    run(*command)
    assert list(mine.parent.iterdir()) == [mine]
    fails("is not empty", *command, "--force")


def test_the_plan_comes_first_and_a_dry_run_needs_no_weights(run, capsys, monkeypatch):
    command = "quantize", "float", "--out", "packed", "--format", "q4_0", "--tokens", "512"
    capsys.readouterr()
    assert cli.main([*command, "--text", "text.txt", "--json"]) == 0
    actual, said = json.loads((output := capsys.readouterr()).out), output.err
    assert re.match(r"(?s)Opening float.*\nRecipe .*\nSize .*\nMemory .*\nTime .* left", said)
    assert not re.search(r"(layer|batch)/s", said)  # The library's bars stay away.
    Path("float/model.safetensors").unlink()
    monkeypatch.setattr(timing, "_TRIVIAL", 0)
    before, plans = files(), []
    for tick in (100, 300):  # Two machines, on which anything takes this long.
        clock = SimpleNamespace(perf_counter=itertools.count(0, tick).__next__)
        monkeypatch.setattr(timing, "time", clock)
        plans.append(plan := run(*command, "--force", "--dry-run", "--json"))
    assert files() == before and plan["float_bytes"] == actual["float_bytes"]
    stored = safetensors.torch.load_file("packed/model.safetensors").values()
    assert plan["bytes"] == pytest.approx(sum(tensor.nbytes for tensor in stored), rel=0.04)
    assert plan["recipe"] == [row["step"] for row in actual["steps"] if not row["reason"]]
    fast, slow = (own["stages"] for own in plans)
    assert len(fast) == 4 and all(fast.values())
    assert slow == pytest.approx({stage: 3 * own for stage, own in fast.items()}, abs=0.5)


def test_the_time_left_follows_the_pace(monkeypatch):
    clock = [0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    bar = progress.Progress({"First": 100, "Second": 7})
    bar.begin("First")
    assert bar.left() == 107
    for percent in range(40, 71):  # It resumes at 40%, and is three times as slow as expected.
        clock[0] += 3
        bar.report(percent / 100)
    assert bar.left() == pytest.approx(90 + 7, rel=0.1)
    clock[0] += 1000
    assert bar.left() > 7 + 30


def test_evaluating_block_by_block_gives_the_same_figures(run):
    nuq.gguf.export(writers.model(), writers.tokenizer(), "x.gguf")  # No type has a preset.
    command = "evaluate", "float", "x.gguf", *SHORT, "--window", 64, "--json"
    whole, streamed = run(*command), run(*command, "--memory", 1)
    assert whole.pop("text") == streamed.pop("text") and whole["tokens"] == 16 * 63
    assert streamed == pytest.approx(whole, rel=1e-5)
    model = load_saved(Path("x.gguf"), writers.model(), streams=True)
    tiny.logits(model)
    assert sum(p.numel() for p in model.model.layers.parameters()) == 4 * 64  # Only the norms.


def test_a_run_of_release_0_2_resumes(run, monkeypatch):
    model = writers.model()
    model.model.layers[1].mlp.up_proj.weight.data[:, ::2] = 0
    model.save_pretrained("float")
    command = "quantize", "float", "--out", "packed", *map(str, SHORT), "--memory", "1"
    with monkeypatch.context() as patch:
        patch.setattr(shards.ShardSink, "put", lambda *_: signal.raise_signal(signal.SIGTERM))
        patch.setattr(planning, "_OWN_SHARE", 0)  # Release 0.2 added no text of its own.
        assert cli.main(command) == 130
    job = shards.unfinished_job(folder := Path(".packed.unfinished")) | {"version": 1}
    del job["inputs"]["recipe"], job["inputs"][shards.REQUIRED]
    job["inputs"]["error_feedback or rotate"] = [True, True]
    job["inputs"]["column_scales or recipe"] = [True, None]
    write(folder / shards.JOB, {}, {"nuq_observers_part": json.dumps(job)})
    assert "pruned zeros" in run(*command)


def test_the_memory_changes_nothing_in_the_result(run):
    writers.saved("narrow", dtype=torch.bfloat16)
    for name, memory in (("whole", ()), ("streamed", ("--memory", 1))):
        result = run("quantize", "narrow", "--out", f"{name}.gguf", *SHORT, *memory, "--json")
        assert result["block_by_block"] == bool(memory)
    assert {"step": "output-aware rounding", "reason": None, "tensors": 14} in result["steps"]
    assert Path("whole.gguf").read_bytes() == Path("streamed.gguf").read_bytes()


def configure(folder, file="config.json", **changes):
    path = Path(folder, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("memory", [(), ("--memory", 1)], ids=["in memory", "block by block"])
def test_checkpoints_that_differ_from_their_configuration(run, memory):
    writers.saved("odd", dtype=torch.bfloat16)
    configure("odd", tie_word_embeddings=True, dtype=None)
    options = "--bits", 8, "--embedding", "float", *SHORT, *memory, "--json"
    assert run("quantize", "odd", "--out", "x.gguf", *options)["kl"] < 1e-3
    assert types("x.gguf")["output.weight"] == "BF16"


def test_an_embedding_with_a_buffer_of_its_own_reloads(run):
    writers.saved("gemma", "gemma3_text")
    run("quantize", "gemma", "--out", "packed", "--format", "q8_0", *SHORT)
    assert tiny.Auto.from_pretrained("packed").model.embed_tokens.embed_scale == 8
    assert run("evaluate", "gemma", "packed", *SHORT, "--json")["kl"] < 1e-3


def test_export_takes_from_the_base_what_the_saved_model_lacks(run):
    writers.saved("base", kind="sentencepiece", tie_word_embeddings=True)
    configure("base", "generation_config.json", eos_token_id=[2, 7])
    run("export", "float", "--base", "base", "--out", "own.gguf")
    assert gguf.GGUFReader("own.gguf").fields["tokenizer.ggml.pre"].contents() == "llama-bpe"
    preset, model = nuq.qconfig(nuq.gguf.preset("q4_0")), tiny.Auto.from_pretrained("base")
    nuq.save(nuq.quantize_model(model, preset, skip=["lm_head"], progress=False), "saved")
    run("export", "saved", "--base", "base", "--out", "x.gguf")
    assert gguf.GGUFReader("x.gguf").fields["tokenizer.ggml.eom_token_id"].contents() == 7


def test_a_checkpoint_that_does_not_suit_the_model(fails, capsys):
    command = "quantize", "float", "--out", "packed", *map(str, SHORT), "--quiet"
    configure("float", intermediate_size=128)
    fails("its configuration asks for (64, 128)", *command)
    configure("float", intermediate_size=96, num_hidden_layers=1)
    assert cli.main(command) == 0
    assert (
        "nuq: warning: LlamaForCausalLM has no use for 'model.layers.1" in capsys.readouterr().err
    )
    Path("float/adapter_config.json").write_text("{}")
    fails("PEFT adapter", *command, "--force")


def test_the_measures_are_those_of_torch_and_transformers():
    first, second, ids = writers.model(), writers.model(), tiny.tokens(4)
    quality = evaluation.compare(first, second, ids.split(3))
    with torch.no_grad():
        outputs = [model(ids, labels=ids) for model in (first, second)]
    p, q = (torch.distributions.Categorical(logits=out.logits[:, :-1]) for out in outputs)
    expected = (
        torch.distributions.kl_divergence(p, q).mean().item(),
        *(math.exp(out.loss) for out in reversed(outputs)),
        (p.mode == q.mode).float().mean().item(),
        4 * 31,
    )
    assert quality[:-1] == pytest.approx(expected, rel=1e-5)
    by_window = torch.distributions.kl_divergence(p, q).mean(1)
    assert quality.kl_standard_error == pytest.approx(scipy.stats.sem(by_window), rel=1e-3)
    assert evaluation.compare(first, second, [ids[:1], ids[:, :1]]).kl_standard_error is None
    assert evaluation.compare(first, first, [ids])[::3] == (0, 1)


def test_nothing_is_replaced_unasked(run, fails):
    for out in ("x.gguf", "packed"):
        command = "quantize", "float", "--out", out, *SHORT, "--bits", 8
        run(*command)
        fails("pass --force", *command)
        before = files()
        run(*command, "--embedding", "q4_0", "--force")
        assert files() != before and files().keys() == before.keys()
    Path("thesis").mkdir()
    Path("thesis/chapter.tex").touch()
    fails("is not empty", "quantize", "float", "--out", "thesis", "--force")
    fails("replace the input", "quantize", "float", "--out", "float", "--force")
    fails("is not empty", "quantize", "float", "--out", ".", "--force")
    fails("replace the input", "inspect", "x.gguf", "--html", "x.gguf", "--force")
    fails("must end in .gguf", "quantize", "float", "--out", "text.txt", "--force")
    fails("pass --force", "inspect", "x.gguf", "--html", "text.txt")
    fails("pass --force", "export", "packed", "--out", "x.gguf")
    fails("--format q8_0", "export", "packed", "--out", "x.gguf", "--force")


def test_a_failed_save_keeps_the_old_folder(run, fails, monkeypatch):
    run(*(command := ("quantize", "float", "--out", "packed", *SHORT, "--quiet", "--force")))

    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", full)
    fails("No space left", *command, "--bits", 2, leaves=[".packed.unfinished"])


def test_force_replaces_only_the_earlier_model(run):
    nuq.hf.quantize_to_folder("float", "packed", progress=False)  # Its shards have other names.
    Path("packed/runs").mkdir()
    own = {"notes.txt": writers.TEXT, "runs/config.json": "{}", "lora.safetensors": "weights"}
    for name, text in (own | {"chat_template.jinja": "Mine"}).items():
        Path("packed", name).write_text(text, "utf-8")
    Path("float/chat_template.jinja").unlink()
    for out in ("packed", "fresh"):
        run("quantize", "float", "--out", out, "--text", "packed/notes.txt", *SHORT[2:], "--force")
    found, fresh = (
        {str(p.relative_to(out)): p.read_bytes() for p in Path(out).rglob("*") if p.is_file()}
        for out in ("packed", "fresh")
    )
    load = safetensors.torch.load  # The order of the metadata varies.
    ours, expected = (load(each.pop("model.safetensors")) for each in (found, fresh))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    own["chat_template.jinja.old"] = "Mine"  # Under its name, it would be part of the new model.
    assert found == fresh | {name: text.encode() for name, text in own.items()}


@pytest.mark.parametrize("more, code", [((), 0), (("--bits", "1"), 2)])
def test_a_closed_pipe_changes_nothing(more, code):
    reader, writer = os.pipe()
    os.close(reader)
    command = "quantize", "float", "--out", "x.gguf", *map(str, SHORT), *more
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run(
            [sys.executable, "-m", "nuq_observers", *command], stdout=pipe, stderr=pipe
        )
    assert (done.returncode, Path("x.gguf").exists()) == (code, code == 0)


def test_a_second_run_on_an_output_is_refused(run, fails, monkeypatch):
    command = "quantize", "float", "--out", "x.gguf", *SHORT, "--quiet"
    compare = evaluation.compare

    def with_a_second_run(*arguments):
        monkeypatch.setattr(evaluation, "compare", compare)
        fails("another run is writing x.gguf", *command, "--bits", 8)
        return compare(*arguments)

    monkeypatch.setattr(evaluation, "compare", with_a_second_run)
    run(*command, "--memory", 1)
    assert types("x.gguf")["blk.0.attn_q.weight"] == "IQ4_NL" and not list(Path().glob(".*"))


def test_the_next_run_clears_what_a_killed_one_left(run):
    writers.saved("mixtral", "mixtral")
    command = "quantize", "mixtral", "--out", "packed", *map(str, SHORT), "--memory", "1"
    code = """
import signal, sys
from nuq_observers import cli
from nuq_observers.storage import shards
shards.ShardSink.put = lambda *_: signal.raise_signal(signal.SIGKILL)
cli.main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", code, *command]).returncode == -signal.SIGKILL
    assert list(Path().glob(".nuq-*/**/*experts*"))
    run(*command)
    assert not list(Path().rglob(".*"))


def test_advice_names_the_flags_and_no_keywords(run, capsys, monkeypatch):
    def said(*arguments):
        capsys.readouterr()
        cli.main(list(map(str, arguments)))
        text = capsys.readouterr().err
        assert not re.search(r"memory_budget|qconfig|column_scales|nuq\.|=|\bcall\b", text)
        return text

    command = "quantize", "float", "--out", "x.gguf", "--text", "text.txt", "--quiet", "--memory"
    assert "--memory" in said(*command, 0.01)
    with monkeypatch.context() as patch:
        patch.setattr(solver, "bytes_for_weights", lambda layer: 2**31)
        assert said(*command, 1, "--force").endswith("and --memory is 1 GiB. Raise it.\n")
    with monkeypatch.context() as patch:
        patch.setattr(shards.ShardSink, "put", lambda *_: signal.raise_signal(signal.SIGTERM))
        said(*command, 1, "--force")
    for flag, value in (("--bits", 8), ("--tokens", 1024)):
        advice = said(*command, 1, "--force", flag, value)
        assert flag in advice and ".x.gguf.unfinished" in advice
    run("quantize", "float", "--out", "packed", *SHORT)
    assert "with --format iq4_nl" in said("export", "packed", "--out", "y.gguf")


def test_mistakes_get_one_line(fails):
    def quantize(cause, *more, model="float", code=1):
        fails(cause, "quantize", model, "--out", "x.gguf", *more, code=code)

    fails("required: COMMAND", code=2)
    quantize("has 5 bits", "--bits", 4, "--format", "q5_0", code=2)
    quantize("invalid choice", "--format", "q4_k_xl", code=2)
    quantize("--tokens: must be from", "--tokens", "many", code=2)
    quantize("takes 512 tokens at most", "--window", 513, code=2)
    quantize("needs --tokens 2048", "--window", 512, "--tokens", 1024, code=2)
    quantize("--device gpu", "--device", "gpu")
    quantize("does not exist", "--out", "absent/x.gguf")
    quantize("is no folder", model="./absent")
    quantize("is a file", model="text.txt")
    quantize("no config.json", "--out", "float/x.gguf", model=".")
    for cause, content in {
        "holds no text": b" \n",
        "not UTF-8": "café".encode("cp1252"),
        "NUL bytes": "text".encode("utf-16-le"),
        "too short": b"A few words.",
    }.items():
        Path("bad.txt").write_bytes(content)
        quantize(cause, "--text", "bad.txt")
    quantize("cannot read absent.txt", "--text", "absent.txt")
    quantize("without .gguf gives", model=writers.saved("olmo2", "olmo2"))
    quantize("as --template", model="olmo2")
    quantize("no multiple of 32", model=writers.saved("narrow", intermediate_size=80))
    writers.model().save_pretrained("bare")
    quantize("tokenizer", model="bare")
    transformers.BertConfig().save_pretrained("bert")
    quantize("causal language models only", model="bert")
    shutil.copytree("float", "pickled")
    Path("pickled/model.safetensors").rename("pickled/pytorch_model.bin")
    quantize("never loaded", model="pickled")
    quantize("never loaded", "--memory", 1, model="pickled")

    nuq.gguf.export(writers.model(num_hidden_layers=3), writers.tokenizer(), "deep.gguf")
    fails("holds another", "evaluate", "float", "deep.gguf")
    nuq.gguf.export(writers.model(rms_norm_eps=0.1), writers.tokenizer(), "other.gguf")
    fails("layer_norm_rms_epsilon is 0.1", "evaluate", "float", "other.gguf")
    quantize("not a .safetensors file", "--out", "x.safetensors", code=2)
    fails("GGUF file already", "export", "deep.gguf", "--out", "x.gguf")
    fails("with --base", "export", "float/model.safetensors", "--out", "x.gguf", code=2)
    fails("--base names a model", "export", "bare", "--out", "x.gguf")
    fails("no such file", "inspect", "absent")
    fails("not a safetensors file", "inspect", "text.txt")
    whole = Path("deep.gguf").read_bytes()
    for size in (0, 3, 20, 3000, len(whole) - 100):
        Path("cut.gguf").write_bytes(whole[:size])
        fails("cut off", "inspect", "cut.gguf")


def test_remote_code_runs_only_when_asked(run, fails, tmp_path):
    config = json.loads(Path("float/config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    Path("float/config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    Path("float/own.py").write_text(
        "import transformers\nopen('ran', 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    command = "quantize", "float", "--out", "packed", *map(str, SHORT), "--json"
    fails("--trust-remote-code", *command)
    fails("--trust-remote-code", "export", "float", "--out", "x.gguf")
    fails("--trust-remote-code", "evaluate", "float", "float")
    result = subprocess.run(
        [Path(sys.executable).with_name("nuq"), *command, "--trust-remote-code"],
        capture_output=True,
        env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["kl"] > 0 and Path("ran").exists()


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


def test_inspecting_a_file_with_odd_names(run):
    names = "<script>alert(1)</script>", "a&b $x$ 层", "two\nlines"
    model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 8) for name in names})
    packed = nuq.quantize_model(model, nuq.qconfig(optimal(bits=3, group_size=32)), progress=False)
    nuq.save(packed, "model.safetensors")
    result = run("inspect", "model.safetensors", "--html", "page.html", "--json")
    layers = {layer["name"]: layer for layer in result["layers"]}
    assert layers.keys() == {f"{name}.{key}" for name in names for key in ("weight", "bias")}
    for name in names:
        layer, matrix = layers[f"{name}.weight"], packed[name].packed()
        assert_same_bits(torch.tensor(layer["levels"]), matrix.levels)
        assert layer["code_counts"] == [int((matrix.codes() == code).sum()) for code in range(8)]
        assert layer["bytes"] == 512 * 3 // 8 + 16 * 2 + 8 * 4
    page = Page("page.html")
    assert page.tags.count("svg") == 3 and "script" not in page.tags and page.links == ["data:,"]
    assert {f"{name}.weight" for name in names[:2]} <= set(page.texts)
    assert len(run("inspect", "model.safetensors").splitlines()) == 1 + 6 + 2 + 1


def test_inspecting_counts_each_weight_once(run):
    run("quantize", "float", "--out", "packed", "--format", "iq4_nl", *SHORT)
    run("export", "packed", "--out", "x.gguf")
    results = [run("inspect", path, "--json") for path in ("float", "packed", "x.gguf")]
    count = tiny.Auto.from_pretrained("float").num_parameters()
    assert [result["weights"] for result in results] == [count] * 3
    ours, theirs = (
        sorted(filter(None, (own["code_counts"] for own in r["layers"]))) for r in results[1:]
    )
    assert ours == theirs and len(ours) == 15


def test_check_names_a_kernel_that_differs(run, monkeypatch, capsys):
    result = run("check", "--json")
    assert result["versions"]["torch"] == torch.__version__
    assert result["in_use"]["cpu"] == nuq.backend()
    assert all(len(backend["faults"]) > 10 for backend in result["backends"])
    unpack = cpu.Cpu.unpack
    monkeypatch.setattr(cpu.Cpu, "unpack", lambda *arguments: unpack(*arguments).flip(0))
    assert cli.main(["check"]) == 1
    assert "FAILED: unpack differs" in capsys.readouterr().out


def test_check_reports_a_gpu_whose_kernels_cannot_run(monkeypatch, capsys):
    if torch.cuda.is_available():
        pytest.skip("they can")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A GPU")
    monkeypatch.setattr(nuq, "backend", lambda device: "reference")
    monkeypatch.setattr(cuda.Cuda, "_call", lambda *arguments: abi.BAD_LEVELS)
    assert cli.main(["check"]) == 1
    assert "cuda:0, cuda    FAILED" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["", "quantize", "evaluate", "inspect", "export", "check"])
def test_the_examples_of_the_help_are_valid(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command.split(), "--help"])
    examples = capsys.readouterr().out.partition("examples:\n")[2].splitlines()
    assert examples and all(cli.arguments.parse(line.split()[1:]) for line in examples)
    assert set(cli.arguments.FORMATS) >= set(nuq.gguf.PRESETS)
