"""Convolutions, plain and transposed."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers.nn.kinds.base import OneWeight, even_share, register
from nuq_observers.nn.layers import forward_owner


@register
class Convolution(OneWeight):
    classes = (
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
    has_input_rows = True

    def transposed_groups(self, layer: Any) -> int:
        return layer.groups if layer.transposed else 0

    def input_groups(self, layer: Any) -> int:
        return layer.groups

    def input_channels(self, layer: Any, axis: int) -> int | None:
        return layer.in_channels if axis in (1, -1 - len(layer.kernel_size)) else None

    def output_channels(self, layer: Any, axis: int) -> int | None:
        return self.input_channels(layer, axis) and layer.out_channels

    def channel_axis(self, layer: Any) -> int | None:
        return -1 - len(layer.kernel_size)

    def columns_per_channel(self, layer: Any) -> int:
        return math.prod(layer.kernel_size)

    def pads_with_zeros(self, layer: Any) -> bool:
        return layer.padding_mode == "zeros" and any(layer._reversed_padding_repeated_twice)

    def is_plain(self, layer: Any) -> bool:
        cls: Any = getattr(type(layer), "_float_class", type(layer))
        is_torchs = cls._conv_forward.__module__ == nn.Conv2d.__module__
        return forward_owner(cls) in self.classes and is_torchs

    def fits(self, layer: Any, x: Tensor) -> bool:
        dims = len(layer.kernel_size)
        return x.dim() - dims in (1, 2) and x.shape[-dims - 1] == layer.in_channels

    def input_rows(self, layer: Any, x: Tensor, share: float = 1.0) -> Tensor:
        dims = len(layer.kernel_size)
        windows = _padded(layer, x.reshape(-1, *x.shape[-dims - 1 :]))
        for dim, (size, dilation) in enumerate(zip(layer.kernel_size, layer.dilation, strict=True)):
            stride = 1 if layer.transposed else layer.stride[dim]
            windows = windows.unfold(2 + dim, dilation * (size - 1) + 1, stride)[..., ::dilation]
        windows = even_share(windows.movedim(1, 1 + dims), 1 + dims, share)
        if layer.transposed:
            windows = windows.flip(list(range(-dims, 0)))
        return windows.reshape(windows.shape[: -1 - dims].numel(), layer.groups, -1).transpose(0, 1)

    def sample_count(self, layer: Any, x: Tensor) -> int:
        stride = math.prod(layer.stride)
        places = x.numel() // layer.in_channels * (stride if layer.transposed else 1 / stride)
        return max(int(places), 1)

    def column_sums(self, layer: Any, x: Tensor) -> Tensor:
        is_batched = x.dim() == len(layer.kernel_size) + 2
        return super().column_sums(layer, x.sum(0) if is_batched else x)


def _padded(layer: Any, x: Tensor) -> Tensor:
    if not layer.transposed:
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        return F.pad(x, layer._reversed_padding_repeated_twice, mode)
    # A transposed convolution is an ordinary one, on its input with zeros between the values.
    sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], layer.stride, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *sizes)
    places: Any = ..., *(slice(None, None, stride) for stride in layer.stride)
    spread[places] = x
    padding = []
    for dim in reversed(range(len(sizes))):
        margin = layer.dilation[dim] * (layer.kernel_size[dim] - 1) - layer.padding[dim]
        padding += [margin, margin + layer.output_padding[dim]]
    return F.pad(spread, padding)
