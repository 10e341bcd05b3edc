"""Runs a user's batches through a model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

Numbered = tuple[int, Any]


def each_batch(batches: Iterable[Any]) -> Iterator[Numbered]:
    """The batches, numbered from 1. One tensor or dict is one batch."""
    if isinstance(batches, Tensor | Mapping):
        batches = [batches]
    if isinstance(batches, str) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(f"the calibration data must be batches, got {type(batches).__name__}")
    number = 0
    for number, batch in enumerate(batches, 1):
        yield number, batch
    if number == 0:
        raise ValueError("the calibration data is empty: pass batches, or None to do without")


def run_batch(model: nn.Module, number: int, batch: Any) -> Any:
    # A batch may run several times, and a model may change its input.
    batch = pytree.tree_map_only(
        Tensor, Tensor.clone, dict(batch) if isinstance(batch, Mapping) else batch
    )
    try:
        if isinstance(batch, Mapping):
            return model(**batch)
        return model(*batch if isinstance(batch, tuple | list) else [batch])
    except Exception as error:
        message = f"the model rejected calibration batch {number}: {error}\n{_advice(model, batch)}"
        raise ValueError(message) from error


def _advice(model: nn.Module, batch: Any) -> str:
    if not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(batch)):
        return 'The batch has no tensor. Tokenize text first, with return_tensors="pt".'
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if has_decoder and not (isinstance(batch, dict) and {"labels", "decoder_input_ids"} & {*batch}):
        return "An encoder-decoder model also needs decoder_input_ids or labels, in a dict."
    return "A batch is a tensor, a tuple of arguments or a dict of keywords, without labels."
