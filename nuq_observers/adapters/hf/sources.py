"""Opens a model by its name or folder. Weights come from safetensors only, and all of them must."""

import contextlib
import logging
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError
from transformers.utils.versions import require_version

from nuq_observers._support import extras
from nuq_observers.nn.names import list_names
from nuq_observers.storage.files import AnyPath
from nuq_observers.storage.loading import open_shard, shards_of


def require_no_adapter(name: AnyPath) -> None:
    """transformers would load it too, and then save nothing but the adapter."""
    if transformers.utils.find_adapter_config_file(str(name)) is not None:
        raise ValueError(
            f"{name} holds a PEFT adapter: save the result of merge_and_unload() first"
        )


def float_config(name: AnyPath, trust_remote_code: bool = False) -> Any:
    require_no_adapter(name)
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if getattr(config, "quantization_config", None) is not None:
        raise ValueError(f"{name} is quantized already: start from a float model")
    return config


def load(cls: Any, name: AnyPath, **options: Any) -> Any:
    with extras.required("accelerate", "transformers"):
        import accelerate  # noqa: F401
    if Path(name).is_dir() and not shards_of(name):
        raise FileNotFoundError(
            f"{name} has no model.safetensors. Pickled weights are never loaded"
        )
    for path in shards_of(name):  # transformers would not say which one is damaged.
        open_shard(path)
    # Mismatches are refused below, by name.
    options = {"trust_remote_code": False, "ignore_mismatched_sizes": True} | options
    model, info = cls.from_pretrained(
        name, use_safetensors=True, output_loading_info=True, **options
    )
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


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
