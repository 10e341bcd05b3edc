"""Measures a quantized language model against its float original."""

import functools
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import nuq_observers as nuq
from nuq_observers.adapters.hf import evaluation
from nuq_observers.adapters.hf.evaluation import WINDOW, Quality
from nuq_observers.adapters.hf.text import special_tokens

MODEL = "HuggingFaceTB/SmolLM2-135M"
# As bitsandbytes rounds, but with 16-bit scales, so that it takes the same 4.25 bits a weight.
NF4 = nuq.FixedLevelsObserver.with_args(levels=nuq.levels.nf4(), group_size=64, clip="max")


def fitted(bits: int) -> object:
    return nuq.OptimalObserver.with_args(bits=bits, group_size=64)


def uniform(bits: int) -> object:
    """The strongest uniform grid: all 2^bits integers, under a scale that may be negative."""
    half = 2 ** (bits - 1)
    levels = torch.arange(1 - half, half + 1) / half
    return nuq.FixedLevelsObserver.with_args(levels=levels, group_size=64)


def load_model(name: str | Path = MODEL, **settings: object) -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **settings).eval()


def read_windows(path: Path, count: int | None, model_name: str = MODEL) -> Tensor:
    try:
        return windows(path.read_text("utf-8-sig"), count, model_name)
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None


def windows(text: str, count: int | None, model_name: str = MODEL) -> Tensor:
    """`count` windows of tokens, or with None all."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    start = torch.tensor(special_tokens(tokenizer)[0], dtype=torch.int64)
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    room = WINDOW - len(start)
    rows = torch.tensor(ids[: len(ids) // room * room], dtype=torch.int64).view(-1, room)
    every = torch.cat([start.expand(len(rows), -1), rows], 1)
    return every if count is None else spread(every, count)


def manual(model_name: str = MODEL) -> Tensor:
    """Sixteen windows of another kind of text: Python's manual."""
    text = "".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    return windows(text, 16, model_name)


def code(model_name: str = MODEL) -> Tensor:
    """Sixteen windows of a third kind: the source of Python's standard library."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[::8]
    return windows("".join(path.read_text("utf-8") for path in paths), 16, model_name)


def added_text(tokens: int, model_name: str = MODEL) -> list[dict[str, Tensor]]:
    """What `nuq quantize` samples beside a text of this many tokens."""
    model = AutoModelForCausalLM.from_pretrained(model_name)
    return nuq.hf.sample_batches(model, tokens=tokens // 2, window=64, progress=False)


def spread(every: Tensor, count: int) -> Tensor:
    """`count` of the windows, spread evenly over the text."""
    if len(every) < count:
        raise SystemExit(
            f"the text has {len(every)} windows of {WINDOW} tokens, and {count} are needed"
        )
    return every[:: len(every) // count][:count]


def quality(model: nn.Module, quantized: nn.Module, tokens: Tensor) -> Quality:
    """As `nuq evaluate` measures it."""
    return evaluation.compare(model, quantized, tokens.split(2))


class Remembered(nn.Module):
    """Stands for the float model in `quality`, and runs it only once for each batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.head = model.get_output_embeddings()  # It tells the device.
        self.run = functools.cache(lambda rows: model(torch.tensor(rows), use_cache=False))

    def forward(self, input_ids: Tensor, use_cache: bool) -> object:
        return self.run(tuple(map(tuple, input_ids.tolist())))


def batches(tokens: Tensor) -> list[dict[str, object]]:
    return [{"input_ids": batch} for batch in tokens.split(2)]


def quantize(
    model: nn.Module, observer: object, data: object = None, **options: object
) -> nn.Module:
    """Every Linear but the head, which is tied to the embedding."""
    return nuq.quantize_model(model, nuq.qconfig(observer), data, skip=["lm_head"], **options)


def bits_per_weight(model: nn.Module) -> float:
    """Over the quantized layers, with all their scales and tables."""
    layers = [m for m in model.modules() if isinstance(m, nuq.nn.PackedLayer)]
    size = sum(tensor.nbytes for layer in layers for tensor in layer.weight_packed.buffers())
    return 8 * size / sum(layer.packed().shape.numel() for layer in layers)
