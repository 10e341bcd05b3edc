"""Writes a file whole or not at all, and tells why a path cannot be used."""

import contextlib
import errno
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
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
    with _saving(path), scratch_in(target.parent) as scratch:
        (partial := scratch / "file").touch()
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        _settle(partial, mode)
        partial.replace(target)


@contextlib.contextmanager
def replacing_files(
    path: AnyPath, keys: Collection[str], stale: Mapping[str, str | None] | None = None
) -> Iterator[Path]:
    """A folder to fill. Once all its files are whole, they join those in the folder `path`.

    Args:
        keys: the files without which no reader takes the folder. They leave first, and come last.
        stale: files that must give up their names, each with a new one, or None to delete it.
    """
    target, stale = Path(path).resolve(), stale or {}
    with _saving(path), scratch_in(target if target.exists() else target.parent) as scratch:
        (new := scratch / "new").mkdir()
        yield new
        names = [str(file.relative_to(new)) for file in new.rglob("*") if file.is_file()]
        for name in names:
            model = target / name if (target / name).is_file() else new
            _settle(new / name, model.stat().st_mode & 0o666)
        if not target.exists():
            new.rename(target)
            return
        moves = []
        for name in sorted({*names, *stale}, key=lambda name: name not in keys):
            if (target / name).is_dir():
                raise OSError(errno.EISDIR, f"{name} is a folder")
            if os.path.lexists(target / name):
                kept = None if name in names else stale[name]
                moves.append((target / name, target / kept if kept else scratch / "old" / name))
        moves += [(new / name, target / name) for name in sorted(names, key=keys.__contains__)]
        _move_all(moves)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Or none, if one fails."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(_move_back, source, target)
            source.rename(target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        target.rename(source)


def _settle(path: Path, mode: int) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    path.chmod(mode)  # safetensors would leave it readable by its owner alone.


@contextlib.contextmanager
def _saving(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"cannot save to {path}: {error}") from error
    except OSError as error:
        if "cannot save to" in str(error):  # One save within another.
            raise
        raise OSError(error.errno, f"cannot save to {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """A temporary folder. If its process is killed, the next one made in `parent` removes it."""
    from filelock import FileLock

    _clear_leftovers(parent)
    folder = parent / (_PARTIAL + uuid.uuid4().hex)
    try:
        folder.mkdir(0o700)
        with FileLock(folder / _LOCK):
            (work := folder / "work").mkdir()
            yield work
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def sole_writer(path: AnyPath, lock: Path) -> Iterator[None]:
    """Refuses at once if another run holds `lock`. That of a killed run is free."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(lock, timeout=0).acquire()
    except Timeout:
        raise OSError(f"another run is writing {path}: wait for it, or stop it") from None
    with held:
        own = lock.stat()
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Its folder may have been deleted and begun again.
                if os.path.samestat(own, lock.stat()):
                    lock.unlink()


def _clear_leftovers(parent: Path) -> None:
    """A folder in use is locked, or holds nothing but the lock that is about to be taken."""
    from filelock import FileLock

    for folder in parent.glob(_PARTIAL + "*"):
        with contextlib.suppress(OSError):  # The lock's timeout is one, too.
            if not folder.is_symlink() and any(own.name != _LOCK for own in folder.iterdir()):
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
