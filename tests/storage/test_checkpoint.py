import errno
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.ao.quantization as ao
from helpers import Tied, assert_same_bits, mlp, optimal, snapshot
from torch import nn

import nuq_observers as nuq
from nuq_observers.storage import files

CONFIG = nuq.qconfig(nuq.APoTObserver.with_args(group_size=8), optimal())


@pytest.fixture
def path(tmp_path):
    model = nuq.quantize_model(mlp(), CONFIG, torch.randn(8, 16), progress=False)
    nuq.save(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["nuq_observers"])
    tensors = safetensors.torch.load(path.read_bytes())
    change(manifest, tensors)
    path.write_bytes(safetensors.torch.save(tensors, {"nuq_observers": json.dumps(manifest)}))


@pytest.mark.parametrize("quantize_embedding", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_ties_are_stored_once_and_restored(tmp_path, device, quantize_embedding):
    mapping, tokens = ao.QConfigMapping().set_global(CONFIG), torch.arange(20)
    mapping.set_module_name(*("embed", CONFIG) if quantize_embedding else ("head", None))
    model = nuq.quantize_model(Tied(), mapping, tokens, error_feedback=False, progress=False)
    nuq.save(model, tmp_path / "tied")
    stored = safetensors.torch.load_file(tmp_path / "tied")
    assert not any(name.startswith(("second", "head.weight")) for name in stored)
    with torch.device(device):
        fresh = Tied()
    loaded = nuq.load(fresh, tmp_path / "tied")
    tied = "weight_packed" if quantize_embedding else "weight"
    assert (
        getattr(loaded.head, tied) is getattr(loaded.embed, tied) and loaded.first is loaded.second
    )
    assert_same_bits(loaded(tokens), model(tokens))


def test_size_on_disk_and_in_memory(tmp_path):
    layer = nuq.quantize_model(
        nn.Linear(256, 256, bias=False), nuq.qconfig(optimal(group_size=64)), progress=False
    )
    nuq.save(layer, tmp_path / "layer")
    payload = 32 * 1024 + 2 * 1024 + 64
    assert sum(tensor.nbytes for tensor in layer.state_dict().values()) == payload
    history = json.dumps(layer.weight_packed.history._asdict())
    assert (tmp_path / "layer").stat().st_size < payload + len(history) + 600


def test_the_file_decides_the_dtype(tmp_path):
    model, x = (
        nuq.quantize_model(mlp().bfloat16(), nuq.qconfig(optimal()), progress=False),
        torch.randn(2, 16).bfloat16(),
    )
    nuq.save(model, str(tmp_path / "half"))
    assert_same_bits(nuq.load(mlp(), str(tmp_path / "half"))(x), model(x))


def test_a_failed_save_keeps_the_earlier_file(path, monkeypatch):
    def fill_the_disk(tensors, target, metadata):
        Path(target).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before, model = path.read_bytes(), nuq.load(mlp(), path)
    monkeypatch.setattr(files, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        nuq.save(model, path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o640)
    nuq.save(nuq.load(mlp(), link), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_a_read_only_file_and_a_pipe_are_not_replaced(path):
    model, before = nuq.load(mlp(), path), path.stat().st_ino
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        nuq.save(model, path)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match="a pipe"):
        nuq.save(model, pipe)
    with pytest.raises(OSError, match="not a regular file"):
        nuq.load(mlp(), pipe)
    assert path.stat().st_ino == before and pipe.is_fifo()


def test_an_unreadable_file_is_not_called_missing(path, monkeypatch):
    def refuse(self, *arguments):  # Permissions do not bind root.
        raise PermissionError(errno.EACCES, "Permission denied", str(self))

    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(PermissionError, match="Permission denied"):
        nuq.load(mlp(), path)


def test_the_next_save_clears_what_a_killed_one_left(path):
    code = """
import sys, torch
from nuq_observers.storage import files
files.save_file = lambda *arguments: (print(flush=True), input())
files.write(sys.argv[1], {}, {})
"""
    model, pipes = nuq.load(mlp(), path), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as saving:
        saving.stdout.readline()
        nuq.save(model, path)
        assert len(list(path.parent.iterdir())) == 2  # That one is still running.
        saving.kill()
    nuq.save(model, path)
    assert list(path.parent.iterdir()) == [path]


def test_equal_models_give_equal_files(path):
    for _ in range(6):
        nuq.save(nuq.load(mlp(), path), copy := path.with_name("copy"))
        assert copy.read_bytes() == path.read_bytes()


def test_only_converted_models_are_saved(path):
    for model, message in (
        (mlp(), "no quantized layer"),
        (nuq.prepare(mlp(), CONFIG), "nuq.convert first"),
    ):
        with pytest.raises(ValueError, match=message):
            nuq.save(model, path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        nuq.save(nuq.load(mlp(), path), path.parent / "nowhere" / "model")


def weight_entry(manifest):
    return manifest["layers"]["0"]["weights"]["weight"]


DAMAGE = {
    "version is 4.*upgrade": lambda m, t: m.update(version=4),
    "need 256 bytes": lambda m, t: t.update(
        {"0.weight_packed.codes": t["0.weight_packed.codes"][1:].clone()}
    ),
    "code 15 has no level": lambda m, t: t["0.weight_packed.codes"].fill_(255),
    "sorted and distinct": lambda m, t: t["0.weight_packed.levels"].neg_(),
    "non-finite": lambda m, t: t["0.weight_packed.scale"].fill_(math.nan),
    "needs a scale": lambda m, t: weight_entry(m).update(group_size=4),
    r"shape \(1000000000000, 16\) in the file": lambda m, t: weight_entry(m).update(
        shape=[10**12, 16]
    ),
    "got 'int8'": lambda m, t: weight_entry(m).update(dtype="int8"),
    "manifest is damaged": lambda m, t: m.pop("layers"),
    "lacks '2.bias'": lambda m, t: t.pop("2.bias"),
    "has 'extra', and the model does not": lambda m, t: t.update(extra=torch.ones(1)),
    "scale must be finite": lambda m, t: t["2.activation_post_process.scale"].fill_(math.inf),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused(path, message):
    rewrite(path, DAMAGE[message])
    before = snapshot(model := mlp())
    with pytest.raises(ValueError, match=message):
        nuq.load(model, path)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "model",
    [
        mlp(width=8),
        mlp()[:2],
        mlp().append(nn.LayerNorm(4)),
        nn.Sequential(nn.ReLU(), nn.ReLU(), nn.ReLU()),
        nn.Sequential(nn.Linear(16, 32, bias=False), nn.ReLU(), nn.Linear(32, 4)),
    ],
)
def test_another_architecture_is_refused(path, model):
    with pytest.raises(ValueError, match="another architecture"):
        nuq.load(model, path)


def test_other_files_are_refused(path):
    whole = path.read_bytes()
    for length in (0, 5, 100, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut off"):
            nuq.load(mlp(), path)
    torch.save(mlp().state_dict(), path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        nuq.load(mlp(), path)
    safetensors.torch.save_file(mlp().state_dict(), path)
    with pytest.raises(ValueError, match="not one that nuq.save wrote"):
        nuq.load(mlp(), path)
    with pytest.raises(FileNotFoundError, match="no such file"):
        nuq.load(mlp(), path.with_name("missing"))
