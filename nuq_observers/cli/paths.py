"""The files that a user names."""

import contextlib
import itertools
import json
import os
import re
from pathlib import Path

from nuq_observers.storage import files, shards
from nuq_observers.targets.compressed_tensors import STEPS_KEY

TYPES = ".nuq-types.json"  # What an unfinished run has chosen for a size.
_GGUF_MAGIC = b"GGUF"
_WEIGHTS = r"model\.safetensors(\.index\.json)?|(model-\d{5}-of|packed|float)-\d{5}\.safetensors"
# transformers would read these as part of the next model. The user may have written them.
_SETTINGS = (
    r"(generation_config|special_tokens_map|added_tokens|tokenizer|chat_template)\.json"
    r"|(chat_template|additional_chat_templates/.*)\.jinja"
)


def is_gguf(path: Path) -> bool:
    if path.is_dir():
        return False
    files.check_source(path)
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC


def check_output(path: Path, force: bool, *inputs: object, is_folder: bool = False) -> None:
    """Refuses now what would fail after the work, or would destroy something."""
    target = path.resolve()
    for source in (Path(str(name)) for name in inputs if name is not None):
        if source.exists() and target.exists() and source.samefile(target):
            raise ValueError(f"writing {path} would replace the input {source}")
    if not is_folder or not target.exists():
        files.check_target(path)
    elif not target.is_dir():
        raise NotADirectoryError(f"{path} is a file. The name of a GGUF file must end in .gguf")
    elif not os.access(target, os.W_OK):
        raise PermissionError(f"cannot save to {path}: the folder is read-only")
    elif all(entry.name.startswith(".nuq-") for entry in target.iterdir()):
        force = True
    elif not _holds_our_model(target):
        raise FileExistsError(
            f"{path} is not empty, and --force replaces only a folder with a model that "
            "nuq_observers quantized"
        )
    if target.exists() and not force:
        raise FileExistsError(f"{path} exists: pass --force to replace it")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot save to {path}: the folder {target.parent} is read-only")


def earlier_model(folder: Path) -> dict[str, str | None]:
    """Its files, each with a free name to keep it under. The weights have None."""
    stale: dict[str, str | None] = {}
    for name in (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()):
        if re.fullmatch(_WEIGHTS, name):
            stale[name] = None
        elif re.fullmatch(_SETTINGS, name):
            names = (name + ".old" * count for count in itertools.count(1))
            stale[name] = next(own for own in names if not os.path.lexists(folder / own))
    return stale


def clear_unfinished(folder: Path, out: Path) -> None:
    """Removes only what the command put there. The job goes late, so a part is still resumable."""
    ours = rf"{_WEIGHTS}|(generation_)?config\.json"
    names = [path.name for path in folder.iterdir() if re.fullmatch(ours, path.name)]
    for code in folder.glob("*.py"):  # A model's own code is in the output too.
        if (out / code.name).is_file() and (out / code.name).read_bytes() == code.read_bytes():
            names.append(code.name)
    for name in (*names, shards.JOB, shards.TEXT, TYPES):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Someone has put files of their own into it.
        folder.rmdir()


def size_of(path: Path) -> int:
    parts = path.iterdir() if path.is_dir() else [path]
    return sum(part.stat().st_size for part in parts if part.is_file())


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size:,} bytes"


def _holds_our_model(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        method = config["quantization_config"]["quant_method"]
        return method == "nuq_observers" or STEPS_KEY in config
    except (OSError, ValueError, KeyError, TypeError):
        return False
