"""Whatever stops a writer, the files that were there stay."""

import contextlib
import itertools
import resource
from pathlib import Path

import pytest
import torch
import writers
from torch import nn

import nuq_observers as nuq
from nuq_observers import cli
from nuq_observers.storage import files


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_folder_is_restored_wherever_its_replacement_is_interrupted(tmp_path, monkeypatch):
    for name in ("config", "index", "shard", "notes"):
        (tmp_path / name).write_text("old")
    before, rename = contents(tmp_path), Path.rename
    after = {"config": b"new", "index": b"new", "part": b"new", "notes": b"old"}

    def interrupted(source, target):
        if (tmp_path / "index").exists():  # A killed process would leave no mixture that loads.
            assert {p.name: p.read_bytes() for p in tmp_path.glob("[!.]*")} in (before, after)
        rename(source, target)
        if next(moves) == last:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    for last in itertools.count():  # noqa: B007
        moves = itertools.count()
        try:
            with files.replacing_files(tmp_path, ["index"], {"shard": None}) as new:
                for name in ("config", "index", "part"):
                    (new / name).write_text("new")
            break
        except KeyboardInterrupt:
            assert contents(tmp_path) == before
    assert last == 6 and contents(tmp_path) == after


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def packed():
    qconfig = nuq.qconfig(nuq.gguf.preset("q4_0"))
    return nuq.quantize_model(nn.Sequential(nn.Linear(512, 96, False)), qconfig, progress=False)


def integer():
    x, qconfig = torch.randn(8, 64), nuq.qconfig(nuq.APoTObserver, nuq.APoTObserver)
    prepared = nuq.integer.prepare(nn.Sequential(nn.Linear(64, 256)).eval(), qconfig, x)
    prepared(x)
    return nuq.integer.convert(prepared)


def html(path):
    source = str(path.parent.with_name("model.safetensors"))
    if not Path(source).exists():
        nuq.save(packed(), source)
    cli.main(["inspect", source, "--html", str(path), "--force", "--debug"])


class Folded(nn.Sequential):
    """The exporter folds the constant into an array of NumPy, and writes that last."""

    def forward(self, x):
        return super().forward(x).repeat(1, 80) + torch.arange(7680.0)


WRITERS = {
    "checkpoint": lambda path: nuq.save(packed(), path),
    "gguf": lambda path: nuq.gguf.export(
        writers.model(tie_word_embeddings=True), writers.tokenizer(), path
    ),
    "onnx": lambda path: nuq.export_onnx(
        Folded(*packed()).eval(), (torch.ones(1, 512),), path, verbose=False
    ),
    "integer": lambda path: integer().save(path),
    "qonnx": lambda path: integer().export_qonnx(path),
    "c": lambda path: integer().export_c(path.parent),
    "html": html,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_write_that_is_a_few_bytes_short_fails_and_replaces_nothing(name, tmp_path):
    (folder := tmp_path / "out").mkdir()
    torch.manual_seed(0)
    WRITERS[name](folder / "file")
    size = max(map(len, contents(folder).values()))
    for path in folder.iterdir():
        path.write_text("old")
    before = contents(folder)
    torch.manual_seed(0)
    with pytest.raises(OSError, match="cannot save to .*too large"), files_of_at_most(size - 5):
        WRITERS[name](folder / "file")
    assert contents(folder) == before
