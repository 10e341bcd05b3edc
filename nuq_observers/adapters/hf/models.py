"""Keeps transformers' record of a model's quantization true to the layers that it holds."""

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from nuq_observers.adapters.hf.options import NuqConfig
from nuq_observers.adapters.hf.quantizer import Quantizer
from nuq_observers.nn import ActivationQuantizer, PackedLayer
from nuq_observers.nn.packed import all_packed_weights, packed_weights


def update_all(model: nn.Module) -> None:
    """For each of transformers' models inside `model`."""
    _extend_transformers()
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            _update(part)


@functools.cache
def _extend_transformers() -> None:
    """A model is not told when only one of its layers is packed, so it looks when it is asked."""
    save, count = PreTrainedModel.save_pretrained, PreTrainedModel.num_parameters

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        _update(self)
        return save(self, *args, **kwargs)

    @functools.wraps(count)
    def num_parameters(
        self: Any, only_trainable: bool = False, exclude_embeddings: bool = False
    ) -> int:
        tables = [m for m in self.modules() if exclude_embeddings and isinstance(m, nn.Embedding)]
        left_out = {weight for table in tables for weight in packed_weights(table).values()}
        packed = () if only_trainable else set(all_packed_weights(self)) - left_out
        codes = sum(weight.matrix.shape.numel() for weight in packed)
        return count(self, only_trainable, exclude_embeddings) + codes

    PreTrainedModel.save_pretrained = save_pretrained
    PreTrainedModel.num_parameters = num_parameters


def _update(model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    is_quantized = any(isinstance(m, PackedLayer | ActivationQuantizer) for m in model.modules())
    if is_quantized and not isinstance(quantizer, Quantizer):
        # This describes the first layer. The file's manifest has the truth about all.
        options = NuqConfig(column_scales=False)
        if (first := next(iter(all_packed_weights(model)), None)) is not None:
            is_scaled = first.column_scale is not None
            options = NuqConfig(first.matrix.bits, first.matrix.group_size, column_scales=is_scaled)
        model.config.quantization_config, model.hf_quantizer = options, Quantizer(options)
    elif is_quantized:  # A part that shares the configuration may have cleared it.
        model.config.quantization_config = quantizer.quantization_config  # type: ignore[union-attr]
    elif isinstance(quantizer, Quantizer):
        quantizer.remove_quantization_config(model)
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                vars(part.config).pop("_is_quantized", None)
