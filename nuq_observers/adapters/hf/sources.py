"""Opens a model by its name or folder, and runs it. All weights must come from safetensors."""

import contextlib
import json
import logging
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers.utils.versions import require_version

from nuq_observers._support import extras
from nuq_observers.model.workspace import Workspace, blocks
from nuq_observers.nn.names import list_names
from nuq_observers.nn.packed import all_packed_weights
from nuq_observers.nn.replicas import copy_sharing
from nuq_observers.storage.files import AnyPath
from nuq_observers.storage.loading import INDEX, open_shard, reading, shards_of

_WEIGHTS = "model.safetensors"


def commit_of(name: AnyPath, revision: str | None = None) -> str | None:
    """Where all files come from, even if the branch moves. None for a folder.

    For a commit, transformers never asks the hub for a pull request that converts the weights.
    """
    if (is_folder := Path(name).is_dir()) and revision is not None:
        raise ValueError(f"{name} is a folder, and has no revisions: give a name on the hub")
    config = _fetch(name, "config.json", revision, is_needed=True)
    if config and not is_folder:
        revision = config.parent.name  # As the hub's cache is laid out.
    # transformers would load an adapter too, and then save nothing but the adapter.
    if _fetch(name, "adapter_config.json", revision):
        raise ValueError(
            f"{name} holds a PEFT adapter: save the result of merge_and_unload() first"
        )
    if config is None:
        raise FileNotFoundError(f"{name} holds no model: it has no config.json")
    return revision


def float_config(name: AnyPath, revision: str | None = None, **options: Any) -> Any:
    options = {"trust_remote_code": False, "revision": commit_of(name, revision)} | options
    config = transformers.AutoConfig.from_pretrained(name, **options)
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError(f"{name} is quantized already: start from a float model")
    return config


def load(cls: Any, name: AnyPath, revision: str | None = None, **options: Any) -> Any:
    with extras.required("accelerate", "transformers"):
        import accelerate  # noqa: F401
    _require_safetensors(name, revision := commit_of(name, revision))
    for path in shards_of(name):  # transformers would not say which one is damaged.
        open_shard(path)
    # Mismatches are refused below, by name.
    options = {"trust_remote_code": False, "ignore_mismatched_sizes": True} | options
    options |= {"revision": revision, "use_safetensors": True, "use_kernels": False}
    model, info = cls.from_pretrained(name, output_loading_info=True, **options)
    if info["missing_keys"]:
        raise ValueError(f"the files of {name} lack {min(info['missing_keys'])!r}")
    if info["mismatched_keys"]:
        key, stored, needed = min(info["mismatched_keys"])
        raise ValueError(
            f"{key!r} of {name} has the shape {tuple(stored)}, and its configuration asks for "
            f"{tuple(needed)}"
        )
    if unused := sorted(info["unexpected_keys"]):
        message = f"{type(model).__name__} has no use for {list_names(unused)} of {name}."
        warnings.warn(message, stacklevel=2)
    return model


@contextlib.contextmanager
def on_disk(cls: Any, name: AnyPath, scratch: Path, **options: Any) -> Iterator[Any]:
    """The model, with its weights left in their files.

    Args:
        scratch: where transformers writes those that it has to rearrange, as for experts.
    """
    # Older ones mix up the tensors of a model whose tied weights are on the disk.
    require_version("accelerate>=1.15", "pip install --upgrade accelerate")
    # accelerate would warn of the offloading, which the caller never sees.
    (logger := logging.getLogger("accelerate.big_modeling")).addFilter(_is_error)
    try:
        yield load(cls, name, device_map={"": "disk"}, offload_folder=scratch, **options)
    except SafetensorError as error:
        raise OSError(f"cannot read {name}, or write to {scratch.parent}: {error}") from error
    finally:
        logger.removeFilter(_is_error)
        shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def running(model: Any, device: torch.device | None) -> Iterator[tuple[Any, torch.device]]:
    """A copy in `eval()` that borrows the weights, and the device of its inputs.

    Weights that are on the disk, or not on `device`, come one block at a time.
    """
    if all(parameter.device == device for parameter in model.parameters()):
        device = None
    if device is not None and all_packed_weights(model):
        yield _visiting(model, device), device
        return
    space = Workspace(model, device)
    assert space.device is not None
    with space.loading(space.model):
        yield space.model, space.device


def _visiting(model: Any, device: torch.device) -> Any:
    """Codes are buffers, which a `Workspace` would move all at once."""
    stand_ins = {id(p): torch.nn.Parameter(p.data, False) for p in model.parameters()}
    model = copy_sharing(model, model.buffers(), stand_ins).eval()

    def enter(block: Any, args: Any) -> None:
        block.to(device)

    def leave(block: Any, args: Any, output: Any) -> None:
        block.cpu()

    inside = {module for block in blocks(model).values() for module in block.modules()}
    for module in (module for module in model.modules() if module not in inside):
        module._apply(lambda tensor: tensor.to(device), recurse=False)
    for block in blocks(model).values():
        block.register_forward_pre_hook(enter, prepend=True)
        block.register_forward_hook(leave)
    return model


def _fetch(name: AnyPath, file: str, revision: str | None, is_needed: bool = False) -> Path | None:
    """None if the file is absent. Unless it is needed, also if it is out of reach."""
    options: Any = {"revision": revision, "_raise_exceptions_for_missing_entries": is_needed}
    try:
        path = transformers.utils.cached_file(name, file, **options)
    except OSError as error:
        if isinstance(error.__cause__, GatedRepoError):
            raise PermissionError(
                f"{name} is gated: ask for access at https://huggingface.co/{name}, and log in "
                "with `hf auth login` or set HF_TOKEN"
            ) from error
        reason = str(error).splitlines()[0]
        raise OSError(f"{name} is no folder, and the hub does not give it: {reason}") from error
    return None if path is None else Path(path)


def _require_safetensors(name: AnyPath, revision: str | None) -> None:
    """`use_safetensors` does not cover the files that a configuration or an index names."""
    config, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=revision)
    usual = _WEIGHTS if _fetch(name, _WEIGHTS, revision) else INDEX
    for file in (files := [*_named_weights(config), usual]):
        parts = [file]
        if file.endswith(".safetensors.index.json"):
            if (index := _fetch(name, file, revision)) is None:
                continue
            with reading(index):
                parts = [str(p) for p in json.loads(index.read_bytes())["weight_map"].values()]
        if others := [part for part in parts if not part.endswith(".safetensors")]:
            raise ValueError(f"{name} has weights in {others[0]}. Pickled weights are never loaded")
    if not any(_fetch(name, file, revision) for file in files):
        raise FileNotFoundError(f"{name} has no {_WEIGHTS}. Pickled weights are never loaded")


def _named_weights(config: dict[str, Any]) -> Iterator[str]:
    """At any depth, as a model may be built from a part of its configuration."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _named_weights(value)
        elif key == "transformers_weights" and value is not None:
            yield str(value)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
