"""Calibration batches from text that the model writes itself."""

import collections
import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from nuq_observers._support import checks, memory
from nuq_observers._support.devices import seeded
from nuq_observers.adapters.hf import sources
from nuq_observers.adapters.hf.text import as_batches, chat, special_tokens
from nuq_observers.nn.replicas import unwrapped

# Windows are written side by side: this many rows or tokens at least, and more if there is room.
_ROWS, _TOKENS, ROOM = 40, 40 * 256, 4 << 30
_SEED_TOKENS = 8
_MARK = "NUQMESSAGE"


def sample_batches(
    model: Any,
    *,
    tokens: int = 8192,
    generator: torch.Generator | None = None,
    window: int = 256,
    progress: bool = True,
    tokenizer: Any = None,
    device: torch.device | str | None = None,
) -> list[dict[str, Tensor]]:
    """Makes calibration batches from text that `model` samples at temperature 1.

    The model's generation_config is not used. Half of the windows start from a random token, and
    half from the model's start token. No document is empty. An encoder-decoder model first answers
    random tokens, and that answer then becomes the encoder's input.

    Args:
        model: a model of transformers that can generate text from text.
        tokens: how many the batches hold together, rounded up to whole windows.
        generator: the source of randomness. None gives the same text on every call.
        window: the length of a sequence, if the model allows that many tokens.
        progress: shows a progress bar.
        tokenizer: what it puts before a text also precedes the random tokens. If it has a chat
            template, the other windows are conversations, of which the model writes both sides.
        device: runs the model on this device, one block at a time if it is elsewhere.
    """
    checks.integer("tokens", tokens, 2)
    checks.integer("window", window, 2)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    request = Request(tokens, window, tokenizer, None if device is None else checks.device(device))
    with tqdm(None, "Sampling", 100, unit="%", disable=not progress) as bar:
        return request.sample(model, generator or 0, lambda s: bar.update(int(100 * s) - bar.n))


def can_write(model: Any) -> bool:
    is_model = isinstance(model, transformers.PreTrainedModel)
    return is_model and model.can_generate() and model.main_input_name == "input_ids"


def cache_width(config: Any) -> int:
    """The keys that one block keeps for a token. It keeps as many values."""
    heads = getattr(config, "num_attention_heads", None) or 1
    each = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
    return int(each * (getattr(config, "num_key_value_heads", None) or heads))


@dataclasses.dataclass(frozen=True)
class Request:
    """As for `sample_batches`. `room` is the bytes that the windows of one batch may take.

    Attributes:
        repeats_0_2: gives the very text of release 0.2, whose unfinished folders did not keep it.
    """

    tokens: int
    window: int
    tokenizer: Any = None
    device: torch.device | None = None
    room: int = ROOM
    repeats_0_2: bool = False

    def row_bytes(self, config: Any, dtype: torch.dtype) -> int:
        """The cache of one window, and the copies of one token's logits."""
        cache = 2 * getattr(config, "num_hidden_layers", 1) * cache_width(config) * self.window
        return int(cache * dtype.itemsize + 16 * config.vocab_size)

    def rows(self, config: Any, dtype: torch.dtype) -> int:
        least = min(_ROWS, math.ceil(_TOKENS / self.window))
        most = least if self.repeats_0_2 else max(least, self.room // self.row_bytes(config, dtype))
        return min(most, math.ceil(self.tokens / self.window))

    def sample(
        self, model: Any, seed: torch.Generator | int, report: Callable[[float], object]
    ) -> list[dict[str, Tensor]]:
        """`report` gets the share that is done."""
        model = unwrapped(model)
        model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's.
        if not can_write(model):
            raise TypeError(
                f"{type(model).__name__} cannot generate text from text: load it with a language "
                "modelling head, or calibrate on batches of your own, as from text_batches"
            )
        config = model.config.get_text_config()
        longest = getattr(config, "max_position_embeddings", None) or self.window
        window = min(self.window, self.tokens, longest)
        count = math.ceil(self.tokens / window)
        step = dataclasses.replace(self, window=window).rows(config, model.dtype)
        with sources.running(model, self.device) as (own, device):
            if isinstance(seed, int):  # A GPU would wait for the host's random numbers.
                seed = seeded(device, seed)
            writer = _Writer(own, device, seed, lambda done: report(done / (count * window)))
            writer.repeats_0_2 = self.repeats_0_2
            if self.tokenizer is not None:
                writer.start = special_tokens(self.tokenizer)[0][:1]
                if self.tokenizer.chat_template:
                    writer.turns = _turns(self.tokenizer, writer.ends, window)
            rows = [writer.windows(min(step, count - i), window) for i in range(0, count, step)]
        report(1.0)
        columns = {key: as_batches(torch.cat([row[key] for row in rows])) for key in rows[0]}
        parts = zip(*columns.values(), strict=True)
        batches = (dict(zip(columns, part, strict=True)) for part in parts)
        return [own | {"attention_mask": torch.ones_like(own["input_ids"])} for own in batches]


@dataclasses.dataclass(frozen=True)
class _Turns:
    """The tokens that a chat template puts around messages.

    Attributes:
        after: what follows the user's message, and what follows the assistant's.
        ends: the tokens by which the model ends a message.
        longest: the most tokens in a user's message, so that the window has room for an answer.
    """

    opening: list[int]
    after: tuple[list[int], list[int]]
    ends: set[int]
    longest: int


def _turns(tokenizer: Any, ends: list[int], window: int) -> _Turns | None:
    messages = [{"role": role, "content": _MARK} for role in ("user", "assistant", "user")]
    try:
        parts = chat(tokenizer, messages, add_generation_prompt=True).split(_MARK)
        if len(parts) != 4 or not all(parts[2:]):
            raise ValueError("the model's chat template does not set its messages apart")
    except ValueError as error:
        warnings.warn(f"no conversations are sampled, because {error}.", stacklevel=4)
        return None
    opening, _, to_user, to_assistant = tokenizer(parts, add_special_tokens=False)["input_ids"]
    if len(opening) > 2 * (kept := max(window // 8, 1)):  # A system prompt could fill the window.
        opening = opening[:kept] + opening[-kept:]
    marks = {to_user[0], to_assistant[0]} & tokenizer.added_tokens_decoder.keys()
    return _Turns(opening, (to_assistant, to_user), {*ends, *marks}, window // 4)


class _Conversation:
    """Few models are trained to write what stands between messages, so that is dictated."""

    def __init__(self, turns: _Turns) -> None:
        self.turns, self.dictated = turns, collections.deque(turns.opening)
        self.is_answer, self.length = False, 0

    def next_token(self, proposed: int) -> int:
        if not self.dictated:
            is_long = not self.is_answer and self.length >= self.turns.longest
            if proposed not in self.turns.ends and not is_long:
                self.length += 1
                return proposed
            self.dictated.extend(self.turns.after[self.is_answer])
            self.is_answer, self.length = not self.is_answer, 0
        return self.dictated.popleft()


class _Writer:
    """It also serves as the logits processor, which makes a greedy search sample."""

    def __init__(
        self, model: Any, device: torch.device, generator: torch.Generator, report: Any
    ) -> None:
        self.model, self.device, self.generator, self.report = model, device, generator, report
        own, self.done, self.trim = model.generation_config, 0, memory.Trimmer()
        self.first_token, self.ends = own.bos_token_id, _listed(own.eos_token_id)
        self.pads = _listed(own.pad_token_id)
        self.start: list[int] = []  # The tokenizer's. A model that always had one fails without it.
        self.turns: _Turns | None = None
        self.repeats_0_2 = False
        self.conversations: list[_Conversation] = []  # They take every second row.
        starts = {key: getattr(own, key) for key in ("bos_token_id", "decoder_start_token_id")}
        model.generation_config = transformers.GenerationConfig(**starts, use_cache=True)

    def windows(self, count: int, length: int) -> dict[str, Tensor]:
        if self.model.config.is_encoder_decoder:
            half = max(length // 2, 2)
            source = self._continued(self._random(count, _SEED_TOKENS), half + 1)[:, 1:]
            return {"input_ids": source, "decoder_input_ids": self._continued(source, half)}
        first = self._random(count, 1)
        if self.first_token is not None:
            first[1::2] = self.first_token
        if self.start:
            first[:] = self.start[0]
        if self.turns is not None:
            self.conversations = [_Conversation(self.turns) for _ in range(count // 2)]
        return {"input_ids": self._continued(self._dictated(first), length)}

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        if logits.amax().isnan():
            raise ValueError("the model's logits hold NaN, so it cannot write text")
        self.done += len(logits)
        self.report(self.done)
        self.trim()  # Each token leaves the holes of a cache that was a little shorter.
        if self.model.config.is_encoder_decoder:  # After its end, it writes only padding.
            logits[:, self.ends + self.pads] = -math.inf
        elif not self.repeats_0_2:
            self._keep_writing(ids, logits)
        chosen = self._drawn(logits)
        if self.conversations:
            chosen = self._dictated(chosen)
        return logits.scatter_(1, chosen, math.inf)

    def _keep_writing(self, ids: Tensor, logits: Tensor) -> None:
        """A model that has seen padding would fill whole windows with empty documents."""
        if self.start and ids.shape[1] == 1:
            logits[::2] = 0  # The random tokens.
        marks = ids.new_tensor(self.ends + self.pads + self.start + _listed(self.first_token))
        marks = marks[(marks >= 0) & (marks < logits.shape[1])]
        is_empty = torch.isin(ids[:, -1:], marks)
        logits[:, marks] = logits[:, marks].masked_fill(is_empty, -math.inf)

    def _drawn(self, logits: Tensor) -> Tensor:
        generator = self.generator
        if self.repeats_0_2:
            noise = torch.empty(logits.shape, device=generator.device).exponential_(
                generator=generator
            )
            return (logits - noise.log().to(logits.device)).argmax(1, keepdim=True)
        sums = logits.softmax(1).cumsum(1)
        marks = 1 - torch.rand(len(sums), 1, generator=generator, device=generator.device)
        return torch.searchsorted(sums, marks.to(sums.device) * sums[:, -1:])

    def _dictated(self, column: Tensor) -> Tensor:
        ids = column.tolist()
        for row, conversation in zip(ids[1::2], self.conversations, strict=False):
            row[0] = conversation.next_token(row[0])
        return column.new_tensor(ids)

    def _random(self, *shape: int) -> Tensor:
        size, generator = self.model.config.get_text_config().vocab_size, self.generator
        return torch.randint(size, shape, generator=generator, device=generator.device)

    def _continued(self, ids: Tensor, length: int) -> Tensor:
        ids = ids.to(self.device)
        mask, processors = torch.ones_like(ids), transformers.LogitsProcessorList([self])
        options = {"attention_mask": mask, "max_length": length, "logits_processor": processors}
        is_quick = self.device.type == "cpu" and not self.repeats_0_2
        with _OneQuery() if is_quick else contextlib.nullcontext():
            return self.model.generate(ids, **options).cpu()


class _OneQuery(TorchFunctionMode):
    """In bfloat16, the CPU's fused attention is several times slower for a new token than this."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention and len(args) == 3:
            query, key, value = args
            sees_all = kwargs.get("attn_mask") is None and not kwargs.get("is_causal")
            if sees_all and query.shape[2:-1] == (1,) and query.dtype is torch.bfloat16:
                scale = kwargs.get("scale") or query.shape[-1] ** -0.5
                # The heads that share their keys become the rows of one product.
                scores = query.reshape(*key.shape[:2], -1, query.shape[-1]) @ key.mT
                shares = (scores.float() * scale).softmax(-1).to(value.dtype)
                return (shares @ value).view(*query.shape[:-1], -1)
        return func(*args, **kwargs)


def _listed(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else torch.tensor(ids).view(-1).tolist()
