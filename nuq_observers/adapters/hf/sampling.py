"""Calibration batches from text that the model writes itself."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

from nuq_observers._support import checks
from nuq_observers.adapters.hf.text import as_batches
from nuq_observers.nn import offload
from nuq_observers.nn.replicas import copy_sharing, unwrapped

_ROWS = 40  # Windows that are written side by side.
_SEED_TOKENS = 8


def sample_batches(
    model: Any,
    *,
    tokens: int = 8192,
    generator: torch.Generator | None = None,
    window: int = 256,
    progress: bool = True,
) -> list[dict[str, Tensor]]:
    """Makes calibration batches from text that `model` samples at temperature 1.

    The model's generation_config is not used. Half of the windows start from a random token, and
    half from the model's start token. An encoder-decoder model first answers random tokens, and
    that answer then becomes the encoder's input.

    Args:
        model: a model of transformers that can generate text from text.
        tokens: how many the batches hold together, rounded up to whole windows.
        generator: the source of randomness. None gives the same text on every call.
        window: the length of a sequence, if the model allows that many tokens.
        progress: shows a progress bar.
    """
    checks.integer("tokens", tokens, 2)
    checks.integer("window", window, 2)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    model = unwrapped(model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper.
    writer = _Writer(model, generator or torch.Generator().manual_seed(0))
    config = writer.model.config.get_text_config()
    window = min(window, tokens, getattr(config, "max_position_embeddings", None) or window)
    count, rows = math.ceil(tokens / window), []
    with tqdm(None, "Sampling", count * window, unit="token", disable=not progress) as writer.bar:
        for done in range(0, count, _ROWS):
            rows.append(writer.windows(min(_ROWS, count - done), window))
    columns = {key: as_batches(torch.cat([row[key] for row in rows])) for key in rows[0]}
    batches = (dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True))
    return [batch | {"attention_mask": torch.ones_like(batch["input_ids"])} for batch in batches]


def can_write(model: Any) -> bool:
    is_model = isinstance(model, transformers.PreTrainedModel)
    return is_model and model.can_generate() and model.main_input_name == "input_ids"


class _Writer:
    """It also serves as the logits processor, which makes a greedy search sample."""

    bar: Any

    def __init__(self, model: Any, generator: torch.Generator) -> None:
        if not can_write(model):
            raise TypeError(
                f"{type(model).__name__} cannot generate text from text: load it with a language "
                "modelling head, or calibrate on batches of your own, as from text_batches"
            )
        self.model = copy_sharing(model, [*model.parameters(), *model.buffers()]).eval()
        self.generator, own = generator, model.generation_config
        self.device = offload.Weights(self.model).home(next(self.model.parameters()))
        self.first_token, self.banned = own.bos_token_id, []
        if model.config.is_encoder_decoder:  # After its end, it writes only padding.
            ends = (ids for ids in (own.eos_token_id, own.pad_token_id) if ids is not None)
            self.banned = [int(i) for ids in ends for i in torch.tensor(ids).view(-1)]
        starts = {key: getattr(own, key) for key in ("bos_token_id", "decoder_start_token_id")}
        self.model.generation_config = transformers.GenerationConfig(**starts, use_cache=True)

    def windows(self, count: int, length: int) -> dict[str, Tensor]:
        if self.model.config.is_encoder_decoder:
            half = max(length // 2, 2)
            source = self._continued(self._random(count, _SEED_TOKENS), half + 1)[:, 1:]
            return {"input_ids": source, "decoder_input_ids": self._continued(source, half)}
        first = self._random(count, 1)
        if self.first_token is not None:
            first[1::2] = self.first_token
        return {"input_ids": self._continued(first, length)}

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        if logits.isnan().any():
            raise ValueError("the model's logits hold NaN, so it cannot write text")
        self.bar.update(len(logits))
        logits[:, self.banned] = -math.inf
        noise = torch.empty(logits.shape, device=self.generator.device)
        return logits - noise.exponential_(generator=self.generator).log().to(logits.device)

    def _random(self, *shape: int) -> Tensor:
        size, generator = self.model.config.get_text_config().vocab_size, self.generator
        return torch.randint(size, shape, generator=generator, device=generator.device)

    def _continued(self, ids: Tensor, length: int) -> Tensor:
        ids = ids.to(self.device)
        mask, processors = torch.ones_like(ids), transformers.LogitsProcessorList([self])
        options = {"attention_mask": mask, "max_length": length, "logits_processor": processors}
        return self.model.generate(ids, **options).cpu()
