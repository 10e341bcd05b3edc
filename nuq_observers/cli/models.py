"""The models that a user names, and whether they fit in memory."""

import argparse
import contextlib
import functools
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import nuq_observers as nuq
from nuq_observers import hf as hf  # Without it, transformers cannot load our folders.
from nuq_observers._support import checks, extras, memory
from nuq_observers.adapters.hf import sources
from nuq_observers.adapters.hf.sampling import ROOM, Request
from nuq_observers.cli import paths
from nuq_observers.fit import narrow
from nuq_observers.storage import files
from nuq_observers.targets import compressed_tensors

with extras.required("transformers"):
    import transformers
    from transformers import AutoModelForCausalLM
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

# In memory, each weight takes four bytes, and half as many again go to the work and its result.
_BYTES_PER_WEIGHT, _LEAST_WORK = 6, 2 << 30


class Source:
    """A causal language model's configuration and tokenizer. No weight is read until asked.

    Attributes:
        skeleton: the model on the meta device.
    """

    def __init__(
        self, name: str, trusts: bool = False, is_float: bool = True, revision: str | None = None
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if Path(name).is_file():
            raise ValueError(f"{name} is a file: give a model's folder, or its name on the hub")
        self.name, commit = name, sources.commit_of(name, revision)
        self.options: dict[str, Any] = {"trust_remote_code": trusts, "revision": commit}
        with self._explaining():
            read = sources.float_config if is_float else transformers.AutoConfig.from_pretrained
            self.config = config = read(name, **self.options)
            self._require_causal()
            self.dtype = config.dtype  # It may be None.
            self.skeleton = self._without_weights().eval()
        with contextlib.suppress(OSError):  # Not every model has one. It may name more end tokens.
            own = transformers.GenerationConfig.from_pretrained(name, revision=commit or "main")
            self.skeleton.generation_config = own

    def tokenizer(self) -> Any:
        with self._explaining():
            try:
                found = transformers.AutoTokenizer.from_pretrained(self.name, **self.options)
            except (ValueError, TypeError) as error:
                raise ValueError(f"cannot load the tokenizer of {self.name}: {error}") from error
        # Without its files, transformers makes one that knows only the special tokens.
        if len(found) <= len(found.all_special_ids) + 1:
            raise FileNotFoundError(f"{self.name} holds no tokenizer")
        if len(found) > (size := self.skeleton.get_input_embeddings().weight.shape[0]):
            warnings.warn(
                f"the tokenizer has {len(found)} tokens, and the model only {size}. A text with "
                "one of the others will fail.",
                stacklevel=1,
            )
        return found

    def load(self, **options: Any) -> Any:
        return sources.load(AutoModelForCausalLM, self.name, **self.options, **options)

    @contextlib.contextmanager
    def opened(self, way: "Way", scratch: Path | None = None) -> Iterator[Any]:
        options = {"dtype": way.dtype or "auto"}
        if not way.streams:
            yield self.load(**options, device_map={"": way.device})
            return
        options |= self.options
        with (
            files.scratch_in(scratch or Path(tempfile.gettempdir())) as folder,
            sources.on_disk(AutoModelForCausalLM, self.name, folder, **options) as model,
        ):
            yield model

    def _without_weights(self) -> Any:
        own = getattr(self.config, "auto_map", {}).get(AutoModelForCausalLM.__name__)
        build = functools.partial(AutoModelForCausalLM.from_config, trust_remote_code=False)
        if own and self.options["trust_remote_code"]:  # from_config would take the newest code.
            cls: Any = get_class_from_dynamic_module(own, self.name, **self.options)
            build = cls._from_config
        with torch.device("meta"):
            return build(self.config)

    def _require_causal(self) -> None:
        config = self.config
        known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        is_remote = AutoModelForCausalLM.__name__ in getattr(config, "auto_map", {})
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if (known is None and not is_remote) or config.is_encoder_decoder or is_encoder:
            raise ValueError(
                f"{self.name} is a {config.model_type} model, and the command takes causal "
                "language models only. nuq.quantize_model takes any"
            )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if "trust_remote_code" in str(error):
                raise ValueError(
                    f"{self.name} needs Python code of its own, which runs only with "
                    "--trust-remote-code"
                ) from error
            raise


class Way(NamedTuple):
    """How a float model runs.

    Attributes:
        dtype: None is that of its files.
        streams: whether it stays on the disk, and comes to `device` one block at a time.
    """

    device: torch.device
    dtype: torch.dtype | None
    streams: bool

    @property
    def widest(self) -> torch.dtype:
        return self.dtype or torch.float32


class Place:
    """The device that does the work, and the bytes that it may take."""

    def __init__(self, options: argparse.Namespace) -> None:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = checks.device(options.device or default)
        given = options.memory and int(options.memory * 2**30)
        self.is_given, self.budget = bool(given), given or memory.default_budget(self.device)

    def fits(self, source: Source) -> bool:
        return _BYTES_PER_WEIGHT * source.skeleton.num_parameters() + _LEAST_WORK <= self.budget

    def for_sampling(
        self, source: Source, tokenizer: Any, tokens: int, window: int
    ) -> tuple[Request, Way]:
        """In the model's own dtype, unless this CPU would have to emulate that."""
        request = Request(tokens, window, tokenizer, self.device, min(ROOM, self.budget // 4))
        is_slow = self.device.type == "cpu" and not narrow.is_native(source.dtype, self.device)
        way = Way(
            self.device, torch.float32 if is_slow and self.fits(source) else source.dtype, False
        )
        config, dtype = source.config.get_text_config(), way.widest
        cache = request.rows(config, dtype) * request.row_bytes(config, dtype)
        need = cache + source.skeleton.num_parameters() * dtype.itemsize
        return request, way._replace(streams=need > self.budget)


def load_saved(
    path: Path, model: Any, trusts: bool = False, streams: bool = False, template: Any = None
) -> Any:
    """A saved model of any kind. `model` gives the architecture that a single file lacks."""
    if path.is_dir():
        source = Source(str(path), trusts, is_float=False)
        return source.load(**compressed_tensors.loading_options(path, source.config))
    if not paths.is_gguf(path):
        return nuq.load(model, path)
    with extras.required("gguf"):
        from nuq_observers.targets.gguf import reading

    return reading.load(model, path, streams, template)
