"""Evens out the channels of each tensor whose scales the operators around it can take in.

Such a tensor's codes stand for ``x / scale``. Its producer has the division in each channel's
thresholds, and the layers that read it have the scales in their weights. There are no shifts, as
padding must stay zero.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers import qat
from nuq_observers.fit.channel_moments import Moments, Units
from nuq_observers.integer.operators import MaxPool
from nuq_observers.integer.stage import Stage, units_of
from nuq_observers.integer.stages import Function, Move, Product, Source
from nuq_observers.model import config
from nuq_observers.model.equalizing import rows_have_scales
from nuq_observers.nn.equalization import channel_sizes
from nuq_observers.observers import equalizer_calls
from nuq_observers.observers.base import equalize, equalizer_of
from nuq_observers.observers.equalizer import Channels

# With fewer bits, thresholds for each channel take little room where one row of them would do.
_WIDE = 8
# Scales must halve the error. A smaller gain is lost on other data, where quiet channels clip.
_GAIN = 0.5


def plan(stages: Sequence[Any]) -> None:
    """Tells the quantizers where their channels are, and the layers whose scales they take in."""
    for tensor, stage in enumerate(stages, 1):
        for axis in _axes(stage):
            numbers = torch.arange(stage.shape[axis], device="cpu")
            numbers = numbers.view(-1, *[1] * (len(stage.shape) - 1 - axis)).expand(stage.shape)
            found = list(_readers(stages, tensor, numbers))
            if all(channels is not None for _, channels in found):
                _connect(stage, axis, found)
                break


def _axes(stage: Any) -> list[int]:
    """Those along which the stage's operator can have thresholds for each channel."""
    if stage.moves_codes or (isinstance(stage, Function) and len(stage.inputs) > 1):
        return []
    if isinstance(stage, Product) or getattr(stage, "norm", None) is not None:
        axes = [stage.axis]
    else:
        axes = list(range(len(stage.shape))) * (
            stage.quantizer.activation_post_process.bits < _WIDE
        )
    return [axis for axis in axes if stage.shape[axis] > 1]


def _readers(stages: Sequence[Any], tensor: int, numbers: Tensor) -> Iterator[tuple[Any, Any]]:
    """What computes on these codes, and the channel in each of its columns, or else None.

    `numbers` is the channel of each element of a sample.
    """
    if tensor == len(stages):
        yield None, None
    for own, stage in enumerate(stages, 1):
        if tensor not in stage.inputs:
            continue
        if isinstance(stage, Move) and (moved := _moved(stage, numbers)) is not None:
            yield from _readers(stages, own, moved)
        elif isinstance(stage, Product) and not stage.weight_quantizer.normalize:
            rows = numbers.movedim(stage.axis, 0).reshape(numbers.shape[stage.axis], -1)
            yield stage, rows[:, 0].clone() if (rows == rows[:, :1]).all() else None
        else:
            yield stage, None


def _moved(stage: Move, numbers: Tensor) -> Tensor | None:
    """None if a maximum is taken over several channels."""
    operator: Any = stage.operator([], None)  # type: ignore[arg-type]
    moved, top = operator.run(numbers[None])[0], numbers.max()
    mixes = isinstance(operator, MaxPool) and not moved.equal(
        top - operator.run(top - numbers[None])[0]
    )
    return None if mixes else moved


def _connect(stage: Any, axis: int, readers: list[tuple[Product, Tensor]]) -> None:
    learns = any(True for layer, _ in readers for _ in layer.weight_quantizer.parameters())
    length = stage.shape[axis]
    for layer, channels in readers:
        layer.source = Source(stage.quantizer, channels)
    group = max(_group_size(layer, length) for layer, _ in readers)
    own = Channels(length, axis - len(stage.shape), True, shifts=False, first_gain=_GAIN)
    observer = stage.quantizer.activation_post_process
    equalize(observer, own._replace(is_learned=learns, group_size=group))
    stage.axis = axis


def _group_size(stage: Any, length: int) -> int:
    """How many neighbouring channels meet under the same scales of the layer's weight."""
    is_in_order = stage.source.channels.cpu().equal(torch.arange(length, device="cpu"))
    by_groups = is_in_order and rows_have_scales(stage.weight_quantizer)
    return stage.layer.weight.shape[1] if by_groups else length


# In a forward pass


def readers_of(stages: Sequence[Stage]) -> dict[Any, list[Product]]:
    """For each quantizer, the layers that take in its scales."""
    found = collections.defaultdict(list)
    for stage in stages:
        if isinstance(stage, Product) and stage.source is not None:
            found[stage.source.quantizer].append(stage)
    return found


def rounded(quantizer: Any, readers: list[Product], x: Tensor) -> Tensor:
    """`x` as its readers take it, also while the quantizer is switched off."""
    if readers and x.numel():
        mode, learned = qat.mode_of(quantizer), qat.learned_of(quantizer)
        if not all(qat.mode_of(layer.weight_quantizer).observing for layer in readers):
            mode = mode._replace(observing=False)  # The weight's scales could not follow.
        length = x.shape[_equalizer(quantizer).channels.axis]
        sizes = functools.partial(_weight_sizes, readers, length)
        equalizer_calls.follow(quantizer.activation_post_process, x, mode, learned, sizes)
    x, units = quantizer(x), units_of(quantizer)
    return units.apply(x) if units is not None and units.is_pending else x


def _weight_sizes(readers: list[Any], length: int) -> Tensor:
    """A depthwise layer's scales take in any units, so it has no say beside another layer."""
    squares = torch.zeros(length, dtype=torch.float32, device="cpu")
    for stage in [s for s in readers if _group_size(s, length) > 1] or readers:
        sizes = channel_sizes(stage.layer, rows_have_scales(stage.weight_quantizer))
        squares.index_add_(0, stage.source.channels.cpu(), sizes.square().cpu())
    return squares.sqrt()


def _equalizer(quantizer: Any) -> Any:
    return equalizer_of(quantizer.activation_post_process)


# For GPTQ


def pinned(constructor: Any, stage: Product) -> Any:
    """Builds the layer's input quantizer, in the integer model's units and never in others."""
    observer: Any = config.observer_of(constructor())
    length = stage.layer.weight.shape[1] * getattr(stage.layer, "groups", 1)
    equalize(observer, Channels(length, stage.axis - len(stage.shape), is_folded=True))
    if (own := equalizer_of(observer)) is not None:
        units = stage.input_units()
        own.write(units and Units(units.scale.cpu(), None), is_pinned=True)
        if stage.source and (moments := _equalizer(stage.source.quantizer).moments):
            own.moments = Moments(*(row[stage.source.channels.cpu()] for row in moments))
    return observer
