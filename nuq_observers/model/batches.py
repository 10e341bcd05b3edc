"""Runs a user's batches through a model."""

import collections
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nuq_observers._support import memory

Numbered = tuple[int, Any]
_NO_LABEL = -100


def each_batch(batches: Iterable[Any]) -> Iterator[Numbered]:
    """The batches, numbered from 1. One tensor or dict is one batch."""
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if isinstance(batches, str) or not is_iterable:
        raise TypeError(f"the calibration data must be batches, got {type(batches).__name__}")
    number = 0
    for number, batch in enumerate(batches, 1):
        yield number, _copied(batch, None)  # A loader may fill the same memory with the next.
    if number == 0:
        raise ValueError("the calibration data is empty: pass batches, or None to do without")


def without_padding(
    batches: Iterable[Numbered], run: Callable[[int, Any], Any], has_decoder: bool
) -> Iterator[Numbered]:
    """Cuts each batch with zeros in its `attention_mask` into batches that hold only its tokens.

    Args:
        run: tries the first such batch. A model may need its inputs to have a fixed length.
    """
    accepts = None
    for number, batch in batches:
        pieces = _unpadded(batch, has_decoder) if accepts is not False else None
        if pieces and accepts is None:
            try:
                run(number, pieces[0])
                accepts = True
            except ValueError as error:
                run(number, batch)
                warnings.warn(
                    "padding counts in calibration, because the model rejects a batch without "
                    f"it: {error.__cause__}",
                    stacklevel=2,
                )
                pieces, accepts = None, False
        yield from ((number, piece) for piece in ([batch] if pieces is None else pieces))


def _unpadded(batch: Any, has_decoder: bool) -> list[dict[str, Any]] | None:
    """The rows, grouped by their numbers of tokens. None if there is no padding to remove."""
    if not isinstance(batch, dict):
        return None
    masks = {key: _token_mask(batch, key, has_decoder) for key in batch}
    masks = {key: mask for key, mask in masks.items() if mask is not None}
    if all(mask.all() for mask in masks.values()) or masks.keys() <= {"attention_mask"}:
        return None
    rows = collections.defaultdict(list)
    for row, lengths in enumerate(zip(*(m.sum(1).tolist() for m in masks.values()), strict=False)):
        if all(lengths):
            rows[lengths].append(row)
    count = len(next(iter(masks.values())))

    def cut(key: str, value: Any, own: list[int]) -> Any:
        if not isinstance(value, Tensor) or value.shape[:1] != (count,):
            return value
        if key not in masks:
            return value[own]
        return value[own][masks[key][own].to(value.device)].unflatten(0, (len(own), -1))

    return [
        {key: cut(key, value, own) for key, value in batch.items()}
        for _, own in sorted(rows.items())
    ]


def _token_mask(batch: dict[str, Any], key: str, has_decoder: bool) -> Any:
    value, mask = batch[key], batch.get("attention_mask")
    if has_decoder and (key == "labels" or key.startswith("decoder_")):
        mask = batch.get("decoder_attention_mask")
        if mask is None and isinstance(labels := batch.get("labels"), Tensor):
            mask = labels != _NO_LABEL
    if not (isinstance(value, Tensor) and isinstance(mask, Tensor)) or mask.dim() != 2:
        return None
    is_binary = ((mask == 0) | (mask == 1)).all()  # An additive mask means the opposite.
    return mask != 0 if is_binary and value.shape[:2] == mask.shape else None


def _copied(batch: Any, device: torch.device | None) -> Any:
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    return pytree.tree_map_only(Tensor, lambda t: t.detach().to(device, copy=True), batch)


def run_batch(model: nn.Module, number: int, batch: Any, device: torch.device | None) -> Any:
    """The batch moves to `device`, unless a part of it is there: the rest may belong elsewhere."""
    places = {leaf.device for leaf in pytree.tree_leaves(batch) if isinstance(leaf, Tensor)}
    # A batch may run several times, and a model may change its input.
    batch = _copied(batch, None if device in places else device)
    try:
        if isinstance(batch, Mapping):
            return model(**batch)
        return model(*batch if isinstance(batch, tuple | list) else [batch])
    except Exception as error:
        memory.check_not_exhausted(error, f"batch {number}")
        message = f"the model rejected calibration batch {number}: {error}\n{_advice(model, batch)}"
        raise ValueError(message) from error


def is_text(batch: Numbered) -> bool:
    """Whether it holds nothing but token ids and their masks."""
    given = batch[1]
    if isinstance(given, Mapping):
        given = [value for key, value in given.items() if "mask" not in str(key)]
    dtypes = {leaf.dtype for leaf in pytree.tree_leaves(given) if isinstance(leaf, Tensor)}
    return bool(dtypes) and dtypes <= {torch.int64, torch.int32}


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _advice(model: nn.Module, batch: Any) -> str:
    if not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(batch)):
        return 'The batch has no tensor. Tokenize text first, with return_tensors="pt".'
    keys = batch if isinstance(batch, dict) else ()
    if is_encoder_decoder(model) and {"labels", "decoder_input_ids"}.isdisjoint(keys):
        return "An encoder-decoder model also needs decoder_input_ids or labels, in a dict."
    return "A batch is a tensor, a tuple of arguments or a dict of keywords, without labels."
