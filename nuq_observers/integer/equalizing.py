"""Evens out the channels of each tensor whose scales the operators around it can take in.

Such a tensor's codes stand for ``x / scale``. Its producer has the division in each channel's
multiplier. The layers that read it have the scales in their weights, and other readers in their
multipliers, factors or tables. Only tables can take in shifts too, as padding must stay zero.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers import qat
from nuq_observers.fit.channel_moments import Moments, Units
from nuq_observers.integer.stages import (
    Accumulating,
    Function,
    Move,
    Product,
    Softmax,
    Source,
    Stage,
    Sum,
)
from nuq_observers.integer.stages.base import units_of
from nuq_observers.integer.stages.calls import is_straight, passes_scales
from nuq_observers.integer.stages.network import Network
from nuq_observers.model import config
from nuq_observers.model.equalizing import rows_have_scales
from nuq_observers.nn.equalization import channel_sizes
from nuq_observers.observers import equalizer_calls
from nuq_observers.observers.base import equalize, equalizer_of
from nuq_observers.observers.equalizer import Channels

# Scales must halve the error. A smaller gain is lost on other data, where quiet channels clip.
_GAIN = 0.5
# A wide tensor has little error, so scales that cost the chip time must save this much of it, and
# those that cost a table for each channel this much.
_WIDE, _GAIN_FOR_TIME, _GAIN_FOR_ROWS = 8, 1 / 4, 1 / 64


class _Reader(NamedTuple):
    """`numbers` is the channel of each element that the stage meets, or None if they mix."""

    stage: Any
    position: int
    numbers: Tensor | None
    is_padded: bool = False


def plan(network: Network, defaults: set[int]) -> None:
    """Tells the quantizers where their channels are, and the stages whose scales they take in.

    Args:
        defaults: the tensors whose codebook the user has left open.
    """
    keeps_sums_plain = not has_inner_curves(network)
    for tensor, stage in network.numbered():
        if isinstance(stage, Softmax) and tensor in defaults:
            stage.free_table()
        if stage.moves_codes or isinstance(stage, Softmax):
            continue
        for axis in [stage.axis] if stage.has_axis else range(len(stage.shape)):
            numbers = torch.arange(stage.shape[axis], device="cpu")
            numbers = numbers.view(-1, *[1] * (len(stage.shape) - 1 - axis)).expand(stage.shape)
            readers = list(_readers(network, tensor, numbers))
            has_layer = any(isinstance(reader.stage, Product) for reader in readers)
            # A join has one scale for each part, and so gains nothing from more.
            gains = not (_joins(stage) or all(_joins(r.stage) for r in readers))
            is_open = has_layer or (gains and _has_channels(stage))
            if keeps_sums_plain and stage.quantizer.activation_post_process.bits >= _WIDE:
                is_open &= not any(map(_adds, [stage, *(reader.stage for reader in readers)]))
            if is_open and stage.shape[axis] > 1 and _connect(stage, axis, readers):
                break
        if _joins(stage) and not has_layer and tensor in defaults:
            stage.free_table()
        if _joins(stage):
            stage.parts = _parts(network, stage)


def has_inner_curves(network: Network) -> bool:
    """Whether a layer follows a function such as hardswish, which no channel's scale can pass.

    Without one, free scales keep 8 uniform bits accurate, and those suit every runtime's kernels.
    """
    curved = set[int]()
    for tensor, stage in network.numbered():
        follows = not curved.isdisjoint(stage.inputs)
        if follows and isinstance(stage, Product):
            return True
        if follows or not all(map(is_straight, getattr(stage, "calls", ()))):
            curved.add(tensor)
    return False


def _adds(stage: Any) -> bool:
    return type(stage) is Sum and len(stage.inputs) > 1


def _joins(stage: Any) -> bool:
    return isinstance(stage, Function) and len(stage.inputs) > 1


def _has_channels(stage: Any) -> bool:
    """Constants alone may as well vary with the place in a picture."""
    only_constants = getattr(stage, "constants", None) is not None and stage.norm is None
    return stage.has_axis and (isinstance(stage, Product) or not only_constants)


def _parts(network: Network, stage: Any) -> list[int]:
    """The lengths of what it joins. A join within it counts as its own parts."""
    return [
        part
        for inner, length in zip(map(network.stage_of, stage.inputs), stage.lengths, strict=True)
        for part in (inner.parts if _joins(inner) and inner.axis == stage.axis else [length])
    ]


def _readers(network: Network, tensor: int, numbers: Tensor | None) -> Iterator[_Reader]:
    """What computes on these codes."""
    if tensor in network.outputs:
        yield _Reader(None, 0, None)
    for own, stage in network.numbered():
        for position in (i for i, other in enumerate(stage.inputs) if other == tensor):
            met = None if numbers is None or _is_tied(network, stage) else stage.channels(numbers)
            if isinstance(stage, Move):
                for reader in _readers(network, own, met):
                    yield reader._replace(is_padded=reader.is_padded or stage.pads)
            else:
                yield _Reader(stage, position, met)


def _is_tied(network: Network, stage: Stage) -> bool:
    """The uses of one weight share its codes, so it cannot take in the scales of each input."""
    weights = [own.layer.weight for own in network.stages if isinstance(own, Product)]
    return isinstance(stage, Product) and sum(own is stage.layer.weight for own in weights) > 1


def _connect(stage: Any, axis: int, readers: list[_Reader]) -> bool:
    """Whether all readers can take in scales along this axis. If not, nothing changes."""
    axes: dict[Stage, int] = {}
    found, gain = [], _GAIN_FOR_TIME if isinstance(stage, Function) and not _joins(stage) else _GAIN
    for reader, position, numbers, _ in readers:
        if numbers is None:
            return False
        if isinstance(reader, Function):
            gain = min(gain, _GAIN_FOR_ROWS if reader.needs_rows(position) else _GAIN_FOR_TIME)
        elif hasattr(reader, "calls") and not passes_scales(reader.calls[position]):
            return False
        elif _adds(reader):
            gain = min(gain, _GAIN_FOR_TIME)
        settled = reader.axis if reader.has_axis else axes.get(reader)
        for own in range(numbers.dim()) if settled is None else [settled]:
            rows = numbers.movedim(own, 0).reshape(numbers.shape[own], -1)
            if (rows == rows[:, :1]).all():
                axes[reader] = own
                found.append((reader, position, Source(stage.quantizer, rows[:, 0].clone())))
                break
        else:
            return False
    for reader, position, source in found:
        reader.sources = {**reader.sources, position: source}
    for each, own in (*axes.items(), (stage, axis)):
        each.axis, each.has_axis = own, True
    layers, length = [each for each in axes if isinstance(each, Product)], stage.shape[axis]
    learns = any(True for layer in layers for _ in layer.weight_quantizer.parameters())
    group = max((_group_size(layer, length) for layer in layers), default=length)
    observer = stage.quantizer.activation_post_process
    gain = gain if (is_wide := observer.bits >= _WIDE) else _GAIN
    shifts = isinstance(stage, Accumulating) and all(map(_takes_shifts, readers))
    channels = Channels(length, axis - len(stage.shape), True, shifts=shifts, first_gain=gain)
    equalize(observer, channels._replace(is_learned=learns, group_size=group, by_range=is_wide))
    return True


def _takes_shifts(reader: _Reader) -> bool:
    has_rows = isinstance(reader.stage, Function) and reader.stage.needs_rows(reader.position)
    return has_rows and not reader.is_padded


def _group_size(stage: Any, length: int) -> int:
    """How many neighbouring channels meet under the same scales of the layer's weight."""
    is_in_order = stage.sources[0].channels.cpu().equal(torch.arange(length, device="cpu"))
    by_groups = is_in_order and rows_have_scales(stage.weight_quantizer)
    return stage.layer.weight.shape[1] if by_groups else length


# In a forward pass


def readers_of(stages: Sequence[Stage]) -> dict[Any, list[Stage]]:
    """For each quantizer, the stages that take in its scales."""
    found = collections.defaultdict(list)
    for stage in stages:
        for source in stage.sources.values():
            found[source.quantizer].append(stage)
    return found


def rounded(quantizer: Any, readers: list[Stage], x: Tensor, parts: Sequence[int] = ()) -> Tensor:
    """`x` as its readers take it, also while the quantizer is switched off.

    Args:
        parts: the lengths of runs of channels that share a scale, if they do.
    """
    if readers and x.numel():
        layers = [stage for stage in readers if isinstance(stage, Product)]
        mode, learned = qat.mode_of(quantizer), qat.learned_of(quantizer)
        if not all(qat.mode_of(layer.weight_quantizer).observing for layer in layers):
            mode = mode._replace(observing=False)  # The weight's scales could not follow.
        length = x.shape[axis := _equalizer(quantizer).channels.axis]
        sizes = functools.partial(_weight_sizes, layers, length, parts) if layers else None
        shown = _pooled(x.detach(), axis, parts) if parts and mode.observing else x
        equalizer_calls.follow(quantizer.activation_post_process, shown, mode, learned, sizes)
    x, units = quantizer(x), units_of(quantizer)
    return units.apply(x) if units is not None and units.is_pending else x


def _pooled(x: Tensor, axis: int, parts: Sequence[int]) -> Tensor:
    """Every channel of a part holds the same sample of all of them, and so gets the same scale."""
    rows = x.movedim(axis, -1)
    places = torch.arange(rows[..., 0].numel(), device=x.device).view(*rows.shape[:-1], 1)
    samples = [p.gather(-1, places % p.shape[-1]).expand_as(p) for p in rows.split(list(parts), -1)]
    return torch.cat(samples, -1).movedim(-1, axis)


def _weight_sizes(layers: list[Any], length: int, parts: Sequence[int]) -> Tensor:
    """A depthwise layer's scales take in any units, so it has no say beside another layer."""
    squares = torch.zeros(length, dtype=torch.float32, device="cpu")
    is_read = torch.zeros_like(squares, dtype=torch.bool)
    for stage in [s for s in layers if _group_size(s, length) > 1] or layers:
        sizes = channel_sizes(stage.layer, rows_have_scales(stage.weight_quantizer))
        squares.index_add_(0, channels := stage.sources[0].channels.cpu(), sizes.square().cpu())
        is_read[channels] = True
    squares = squares.where(is_read, squares[is_read].median())  # A slice leaves some to others.
    if parts:
        squares = torch.cat([part.mean().expand_as(part) for part in squares.split(list(parts))])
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
        if stage.sources and (moments := _equalizer(stage.sources[0].quantizer).moments):
            own.moments = Moments(*(row[stage.sources[0].channels.cpu()] for row in moments))
    return observer
