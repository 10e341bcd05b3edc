"""Finds the channels of a quantizer that undoes their shifts and scales itself."""

from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers._support.pickling import pickled
from nuq_observers.model import config
from nuq_observers.nn import forwards
from nuq_observers.nn.kinds import kind_of, weight_names
from nuq_observers.observers.base import (
    await_channels,
    equalize,
    equalizer_of,
    quantizer_of,
    tell_length,
)
from nuq_observers.observers.equalizer import Channels

_NORMS: dict[int, Any] = {
    -2: nn.InstanceNorm1d,
    -3: (nn.BatchNorm2d, nn.InstanceNorm2d),
    -4: (nn.BatchNorm3d, nn.InstanceNorm3d),
}


def expect(quantizer: Any, channels: Channels | None) -> bool:
    """Returns whether it may now have units."""
    if (observer := config.observer_of(quantizer)) is not None and channels is not None:
        equalize(observer, channels)
    return observer is not None and equalizer_of(observer) is not None


def of_module(module: Any, side: str) -> Channels | None:
    """`side` is "input" or "output"."""
    kind = kind_of(module)
    if (axis := kind.channel_axis(module)) is not None:
        length = (kind.input_channels if side == "input" else kind.output_channels)(module, axis)
        return Channels(length, axis) if length else None
    if isinstance(module, nn.Sequential) and type(module).__module__.startswith("torch.ao."):
        return of_module(module[0], side)  # What is fused to a layer keeps its channels.
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and side == "output":
        return Channels(module.embedding_dim, -1)
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        shape = module.normalized_shape
        axis = -len(shape) if len(shape) > 2 else -1
        return Channels(shape[axis], axis)
    axis = next((axis for axis, norm in _NORMS.items() if isinstance(module, norm)), None)
    return None if axis is None else Channels(module.num_features, axis)


def by_order(model: nn.Module, module: nn.Module, is_entry: bool) -> Channels | None:
    """A guess for an activation function or a stub: those of the layer before it, or after it.

    A quantizer gives up channels that a batch turns out not to have.
    """
    modules = list(model.modules())
    place = modules.index(module)
    others = modules[place:] + modules[:place] if is_entry else modules[:place][::-1]
    found = (of_module(other, "input" if is_entry else "output") for other in others)
    return None if weight_names(module) else next(filter(None, found), None)


def expect_later(quantizer: nn.Module, scales: bool) -> None:
    """They lie along the last axis. The first batch or a stored state tells how many they are."""
    observer = config.observer_of(quantizer)
    if observer is not None and quantizer_of(observer).spec.is_whole:
        await_channels(observer, Channels(0, -1, scales=scales))
        quantizer.register_forward_pre_hook(_count_channels)


@pickled
def _count_channels(quantizer: nn.Module, args: tuple[Tensor, ...]) -> None:
    def count() -> None:
        forwards.unhook(quantizer, lambda hook: hook is _count_channels)
        tell_length(config.observer_of(quantizer), int(args[0].shape[-1]))

    (torch.compiler.disable(count) if torch.compiler.is_compiling() else count)()
