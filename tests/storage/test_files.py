"""Whatever stops a writer, the files that were there stay."""

import itertools
from pathlib import Path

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
