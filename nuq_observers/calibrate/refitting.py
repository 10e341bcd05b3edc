"""Fits a layer's input quantizer again, to what the quantized layers before it really give."""

from typing import Any

import torch
from torch import Tensor

from nuq_observers._support import ranks
from nuq_observers.fit import channel_fit
from nuq_observers.model import config
from nuq_observers.nn import ActivationQuantizer, activation, equalization, hooks, inputs
from nuq_observers.nn.kinds.base import even_share
from nuq_observers.nn.offload import Weights
from nuq_observers.observers.base import equalizer_of, quantizer_of
from nuq_observers.observers.fitted import OptimalObserver

_MOST_BITS = 6  # Wider codes lose more by clipping unseen data than a closer fit saves.
_ROWS_A_LEVEL = 32
_VALUES, _LEAST_ROWS = 2**22, 2**13  # That count.
_GAIN = 0.9  # Shifts cost an addition, so new ones must leave less than this share of the error.
_AFTER_GPTQ = 0.5  # About the share of a weight's rounding error that is left.


def refit(
    prepared: Any,
    weight_bits: int,
    frozen: ActivationQuantizer,
    seen: list[Tensor],
    source: Weights,
) -> None:
    """Changes `frozen`, unless its observer's options or too few values stand against that.

    Args:
        prepared: the layer, with the observer that `frozen` was made from.
        source: has its float weight.
    """
    observer = config.observer_of(getattr(prepared, hooks.ACTIVATION))
    if observer is None or (own := equalizer_of(observer)) is None or frozen.scale is None:
        return
    spec, channels, units = quantizer_of(observer).spec, own.channels, frozen.equalization
    is_open = spec.clip == "mse" and spec.bits <= _MOST_BITS
    if own.is_pinned or not (is_open and channels.scales and channels.shifts):
        return
    seen = [inputs.ordinary_part(x).movedim(channels.axis, -1)[None] for x in seen]
    count = sum(ranks.gather("samples", sum(x.shape[:-1].numel() for x in seen)))
    if count < _ROWS_A_LEVEL * 2**spec.bits or not frozen.scale > 0:
        return
    scale = torch.ones(channels.length, device="cpu") if units is None else units.scale
    shift = torch.zeros_like(scale) if units is None or units.shift is None else units.shift
    histograms = channel_fit.Histograms(frozen.levels * frozen.scale, scale, shift)
    share = max(_VALUES // channels.length, _LEAST_ROWS) / count
    for x in seen:
        histograms.add(even_share(x, x.dim() - 1, share).reshape(-1, channels.length))
    ranks.add_up(histograms.sums)
    costs, stiffness = None, 0.0
    if channels.is_folded and channels.group_size > 1:
        weight = source.fetch(prepared.weight)
        costs = equalization.sizes_of(prepared, weight, channels.rows_have_scales)
        stiffness = _AFTER_GPTQ * 4.0 ** (spec.bits - weight_bits)
    moves = type(observer).place_levels is OptimalObserver.place_levels
    moves = moves and spec.format.codebook.is_free
    found = channel_fit.fit(histograms, costs, stiffness, moves, next(prepared.parameters()).dtype)
    if found.error < (_GAIN if units is None or units.shift is None else 1):
        device = frozen.levels.device
        if moves:
            frozen.levels = found.table.to(device) / frozen.scale
        vectors = found.scale.to(device), found.shift.to(device)
        activation.equalize(frozen, channels.axis, channels.is_folded, *vectors)
