"""Models by name, from a hub that is a function here. No socket is opened."""

import fnmatch
import hashlib
import json
import shutil
import socket
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
import writers
from huggingface_hub import constants
from huggingface_hub.utils import _http

import nuq_observers as nuq
from nuq_observers import cli

NAME, INDEX = "someone/model", "model.safetensors.index.json"
SHORT = "--text", "text.txt", "--tokens", "512", "--quiet"
in_both_ways = pytest.mark.parametrize("memory", ["64", "1"], ids=["in memory", "block by block"])


class Hub:
    """Each folder in the current one is a branch."""

    def __init__(self):
        self.http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
        self.requests, self.is_gated = [], False

    def client(self):
        return self.http.Client(transport=self.http.MockTransport(self.answer))

    def answer(self, request):
        self.requests.append(f"{request.method} {request.url.path}")
        verb, _, rest = request.url.path.partition(NAME)[2].strip("/").partition("/")
        revision, _, file = rest.partition("/")
        commits = {_digest(p.name.encode()): p for p in Path().iterdir() if p.is_dir()}
        folder = commits.get(revision, Path(revision or "main"))
        headers = {"X-Repo-Commit": (commit := _digest(folder.name.encode()))}
        if not folder.is_dir():
            return self.http.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if verb in ("", "revision"):
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            return self.http.Response(200, json={"id": NAME, "sha": commit, "siblings": siblings})
        if verb == "tree" and not file:
            listing = [
                {"type": "file", "path": p.name, "size": p.stat().st_size}
                | {"oid": _digest(p.read_bytes())}
                for p in folder.iterdir()
            ]
            return self.http.Response(200, json=listing)
        if self.is_gated:
            return self.http.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if not (folder / file).is_file():
            return self.http.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        data = (folder / file).read_bytes()
        return self.http.Response(200, headers=headers | {"ETag": _digest(data)}, content=data)


def _digest(data):
    return hashlib.sha1(data).hexdigest()


def forbidden(what):
    return lambda *_, **__: pytest.fail(f"it {what}")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    writers.saved("main", num_hidden_layers=1)
    Path("text.txt").write_text(writers.TEXT[:8000], "utf-8")
    monkeypatch.setattr(socket.socket, "connect", forbidden("opened a socket"))
    monkeypatch.setattr(torch, "load", forbidden("unpickled a file"))
    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", forbidden("asked for a PR"))
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    modules, verbosity = str(tmp_path / "modules"), transformers.logging.get_verbosity()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.setattr(sys, "path", list(sys.path))
    huggingface_hub.set_client_factory((made := Hub()).client)
    yield made
    huggingface_hub.set_client_factory(_http.default_client_factory)
    transformers.logging.set_verbosity(verbosity)
    assert all(request.startswith(("GET ", "HEAD ")) for request in made.requests)


@pytest.fixture
def run(capsys):
    def running(*arguments, code=0):
        capsys.readouterr()
        given, output = cli.main([*arguments, "--json"]), capsys.readouterr()
        assert given == code, output.err
        return output.err if code else json.loads(output.out)

    return running


def configure(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", [NAME, "main"], ids=["hub", "folder"])
@pytest.mark.parametrize("way", ["alone", "named", "in the index", "in a named index"])
def test_pickled_weights_are_never_reached(name, way, hub, run):
    tensors = safetensors.torch.load_file(weights := Path("main/model.safetensors"))
    pickle = "pytorch_model.bin" if way == "alone" else "adapter_model.bin"
    torch.save(tensors, Path("main", pickle))
    index = json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, pickle)})
    if way == "named":
        configure("main", transformers_weights=pickle)
    elif way == "in a named index":
        Path(f"main/other.{INDEX}").write_text(index)
        configure("main", transformers_weights=f"other.{INDEX}")
    else:
        weights.unlink()
        if way == "in the index":
            Path("main", INDEX).write_text(index)
    assert "never loaded" in run("quantize", name, "--out", "x.gguf", *SHORT, code=1)
    with pytest.raises((OSError, ValueError), match="never loaded"):
        nuq.hf.quantize_to_folder(name, "packed")
    assert not fnmatch.filter(hub.requests, "*.bin")


def test_from_pretrained_asks_for_no_conversion_of_a_model_that_we_quantize(monkeypatch):
    tensors = safetensors.torch.load_file(weights := Path("main/model.safetensors"))
    tensors, asked = {name: tensor.clone() for name, tensor in tensors.items()}, []
    torch.save(tensors, "main/pytorch_model.bin"), weights.unlink()
    monkeypatch.setattr(torch, "load", torch.serialization.load)
    monkeypatch.setattr(
        "transformers.modeling_utils.auto_conversion", lambda name, **_: asked.append(name)
    )

    def requests(**options):
        transformers.AutoModelForCausalLM.from_pretrained(NAME, **options)
        for thread in threading.enumerate():
            if "conversion" in thread.name:
                thread.join()
        return asked

    with pytest.raises(OSError, match="cannot be loaded with `safetensors`"):
        requests(quantization_config=nuq.hf.NuqConfig(), use_safetensors=True)
    assert requests(quantization_config=nuq.hf.NuqConfig()) == []
    assert requests() == [NAME]


def test_safetensors_under_another_name_are_read(run):
    Path("main/model.safetensors").rename("main/other.safetensors")
    configure("main", transformers_weights="other.safetensors")
    assert run("quantize", "main", "--out", "x.gguf", "--bits", "8", *SHORT)["kl"] < 1e-3


def test_a_gated_model_is_called_that(hub, run):
    hub.is_gated = True
    message = run("quantize", NAME, "--out", "x.gguf", code=1)
    assert f"{NAME} is gated" in message and "hf auth login" in message and "folder" not in message


def test_a_model_in_the_cache_needs_no_hub(hub, run, monkeypatch):
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    transformers.AutoTokenizer.from_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert run("quantize", NAME, "--out", "x.gguf", *SHORT)["kl"] < 0.1 and not hub.requests


@in_both_ways
def test_everything_comes_from_the_revision(memory, run):
    writers.saved("v2", kind="gpt-2", num_hidden_layers=2)
    transformers.GenerationConfig(eos_token_id=[2, 7]).save_pretrained("v2")
    options = "--memory", memory, *SHORT
    run("quantize", NAME, "--revision", "v2", "--out", "hub.gguf", *options)
    shutil.copytree("v2", "model")  # The file holds the model's name.
    run("quantize", "model", "--out", "folder.gguf", *options)
    assert Path("hub.gguf").read_bytes() == Path("folder.gguf").read_bytes()
    assert run("evaluate", NAME, "hub.gguf", "--revision", "v2", *options)["kl"] < 0.1


def test_the_revision_of_a_base_and_wrong_ones(run):
    writers.saved("v2", num_hidden_layers=2)
    preset = nuq.qconfig(nuq.gguf.preset("q4_0"))
    nuq.save(nuq.quantize_model(writers.model(), preset, skip=["lm_head"], progress=False), "saved")
    command = "export", "saved", "--out", "x.gguf", "--base"
    assert "v3" in run(*command, NAME, "--revision", "v3", code=1)
    assert "has no revisions" in run(*command, "v2", "--revision", "v2", code=1)
    assert run(*command, NAME, "--revision", "v2")["packed_tensors"] == 14


@in_both_ways
def test_remote_code_of_a_revision(memory, run):
    shutil.copytree("main", "v2")
    classes = {"AutoConfig": "settings.Config", "AutoModelForCausalLM": "own.Model"}
    configure("v2", model_type=f"own{memory}", auto_map=classes)
    Path("v2/settings.py").write_text(
        f"import transformers\nclass Config(transformers.LlamaConfig): model_type = 'own{memory}'\n"
    )
    Path("v2/own.py").write_text(
        "import transformers\nfrom .settings import Config\n"
        "class Model(transformers.LlamaForCausalLM): config_class = Config\n"
    )
    options = "--revision", "v2", "--memory", memory, *SHORT
    try:
        assert "--trust-remote-code" in run("quantize", NAME, "--out", "packed", *options, code=1)
        options = *options, "--trust-remote-code"
        run("quantize", NAME, "--out", "packed", "--bits", "8", *options)
        assert Path("packed/own.py").read_text() == Path("v2/own.py").read_text()
        assert not list(Path().glob(".*"))
        assert run("evaluate", NAME, "packed", *options)["kl"] < 1e-3
    finally:
        for module in fnmatch.filter(list(sys.modules), "transformers_modules*"):
            del sys.modules[module]
