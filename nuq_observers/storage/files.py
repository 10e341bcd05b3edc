"""Writes a file whole or not at all, and tells why a path cannot be used."""

import contextlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

AnyPath = str | os.PathLike[str]
_PARTIAL, _LOCK = ".nuq-partial-", "lock"


def check_source(path: AnyPath) -> None:
    if Path(path).is_dir():
        raise FileNotFoundError(f"cannot load {path}: it is a folder, and no such file")
    if not Path(path).exists():
        raise FileNotFoundError(f"cannot load {path}: there is no such file")
    if not Path(path).is_file():
        raise FileNotFoundError(f"cannot load {path}: it is not a regular file")
    Path(path).open("rb").close()  # safetensors reports every failure to open as a missing file.


def check_target(path: AnyPath) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the folder {target.parent} does not exist")
    if target.is_dir():
        raise IsADirectoryError(f"cannot save to {path}: it is a folder")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it is a pipe or a device, not a regular file")
    if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(f"cannot save to {path}: the file is read-only")
    return target


def write(path: AnyPath, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Equal contents give equal bytes. The tensors must be on the CPU."""
    distinct = _distinct(tensors)
    with replacing(path) as partial:
        save_file(distinct, partial, {"format": "pt", **metadata})
        _sort_metadata(partial)


@contextlib.contextmanager
def replacing(path: AnyPath) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is whole."""
    target = check_target(path)
    with _scratch_beside(target, path) as scratch:
        (partial := scratch / "file").touch()
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        _settle(partial, mode)
        partial.replace(target)


@contextlib.contextmanager
def replacing_folder(path: AnyPath) -> Iterator[Path]:
    """A folder to fill, which takes the place of `path`, and of all in it, once it is whole."""
    target = Path(path).resolve()
    with _scratch_beside(target, path) as scratch:
        (partial := scratch / "new").mkdir()
        yield partial
        for file in filter(Path.is_file, partial.iterdir()):
            _settle(file, partial.stat().st_mode & 0o666)
        try:
            if target.exists():
                target.rename(scratch / "old")
            partial.rename(target)
        finally:
            if not target.exists() and (scratch / "old").exists():
                (scratch / "old").rename(target)


def _settle(path: Path, mode: int) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    path.chmod(mode)  # safetensors would leave it readable by its owner alone.


@contextlib.contextmanager
def _scratch_beside(target: Path, path: AnyPath) -> Iterator[Path]:
    """A folder even for one file, since safetensors has temporary files of its own."""
    from filelock import FileLock

    clear_leftovers(target.parent)
    folder = target.with_name(_PARTIAL + uuid.uuid4().hex)
    try:
        folder.mkdir()
        with FileLock(folder / _LOCK):
            yield folder
    except SafetensorError as error:
        raise OSError(f"cannot save to {path}: {error}") from error
    except OSError as error:
        raise OSError(error.errno, f"cannot save to {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_leftovers(parent: Path) -> None:
    """Removes what killed saves left behind. A save that is still running holds its lock."""
    from filelock import FileLock

    for folder in parent.glob(_PARTIAL + "*"):
        with contextlib.suppress(OSError):  # The lock's timeout is one, too.
            if any(entry.name != _LOCK for entry in folder.iterdir()):
                with FileLock(folder / _LOCK, timeout=0):
                    shutil.rmtree(folder)


def _distinct(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    distinct, storages = {}, set()
    for name, tensor in tensors.items():
        if tensor.is_meta:
            raise ValueError(f"cannot save {name!r}: it is on the meta device, and has no values")
        address = (tensor := tensor.contiguous()).untyped_storage().data_ptr()
        # safetensors refuses two views of one storage.
        distinct[name] = tensor.clone() if address in storages else tensor
        storages.add(address)
    return distinct


def _sort_metadata(path: Path) -> None:
    """safetensors writes the metadata's keys in a random order."""
    with path.open("rb+") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= size
        file.seek(8)
        file.write(text.ljust(size))
