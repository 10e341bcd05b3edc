"""A layer's inputs, as the rows that its weight's matrix multiplies."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers._kernels.blocks import compute_dtype
from nuq_observers._kernels.reference import all_ordinary, is_ordinary
from nuq_observers.nn.layers import is_linear
from nuq_observers.observers.recorder import statistics_mode

_CONVOLUTION = nn.modules.conv._ConvNd


def has_input_rows(layer: nn.Module) -> bool:
    return is_linear(layer) or isinstance(layer, _CONVOLUTION)


def fits(layer: Any, x: Any) -> bool:
    """Whether `x` is what the weight multiplies. A subclass's forward may take something else."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.is_nested or x.numel() == 0:
        return False
    if isinstance(layer, _CONVOLUTION):
        dims = len(layer.kernel_size)
        return x.dim() - dims in (1, 2) and x.shape[-dims - 1] == layer.in_channels
    return x.shape[-1:] == (layer.weight.shape[isinstance(layer, nn.Linear)],)


def ordinary_part(x: Tensor) -> Tensor:
    """`x`, with zero for NaN, infinities and masks."""
    x = x.detach()
    return x if all_ordinary(x) else x.where(is_ordinary(x), 0)


def input_rows(layer: Any, x: Tensor, share: float = 1.0) -> Tensor:
    """(groups, samples, columns). A `share` below 1 takes that part of the samples, evenly."""
    if isinstance(layer, _CONVOLUTION):
        dims = len(layer.kernel_size)
        windows = _padded(layer, x.reshape(-1, *x.shape[-dims - 1 :]))
        for dim, (size, dilation) in enumerate(zip(layer.kernel_size, layer.dilation, strict=True)):
            stride = 1 if layer.transposed else layer.stride[dim]
            windows = windows.unfold(2 + dim, dilation * (size - 1) + 1, stride)[..., ::dilation]
        windows, groups = windows.movedim(1, 1 + dims), layer.groups
    else:
        windows, dims, groups = x.reshape(-1, x.shape[-1]), 0, 1
    places = windows.shape[: 1 + dims]
    if share < 1:
        # Steps of the golden ratio fall into no pattern with the rows of an image.
        count = math.prod(places)
        steps = torch.arange(math.ceil(count * share), dtype=torch.float64) * (5**0.5 - 1) / 2
        windows = windows[torch.unravel_index((steps.frac() * count).long().to(x.device), places)]
        places = windows.shape[:1]
    if getattr(layer, "transposed", False):
        windows = windows.flip(list(range(-dims, 0)))
    return windows.reshape(math.prod(places), groups, -1).transpose(0, 1)


def sample_count(layer: Any, x: Tensor) -> int:
    """About how many samples `input_rows` would give."""
    if not isinstance(layer, _CONVOLUTION):
        return x.numel() // x.shape[-1]
    stride = math.prod(layer.stride)
    return max(
        int(x.numel() // layer.in_channels * (stride if layer.transposed else 1 / stride)), 1
    )


def _padded(layer: Any, x: Tensor) -> Tensor:
    if not layer.transposed:
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        return F.pad(x, layer._reversed_padding_repeated_twice, mode)
    # A transposed convolution is an ordinary one, on its input with zeros between the values.
    sizes = [
        (size - 1) * stride + 1 for size, stride in zip(x.shape[2:], layer.stride, strict=True)
    ]
    spread = x.new_zeros(*x.shape[:2], *sizes)
    places: Any = ..., *(slice(None, None, stride) for stride in layer.stride)
    spread[places] = x
    padding = []
    for dim in reversed(range(len(sizes))):
        margin = layer.dilation[dim] * (layer.kernel_size[dim] - 1) - layer.padding[dim]
        padding += [margin, margin + layer.output_padding[dim]]
    return F.pad(spread, padding)


class InputEnergy(nn.Module):
    """Sums the squares of what each column of a weight multiplies, over the calibration batches."""

    def __init__(self, groups: int, columns: int) -> None:
        super().__init__()
        # Not a buffer, which `.half()` would round and DDP would overwrite.
        with statistics_mode():
            self.sums = torch.zeros(groups, columns, dtype=torch.float64, device="cpu")

    def add(self, layer: nn.Module, x: Any) -> None:
        if not fits(layer, x) or x.is_meta:
            return
        with statistics_mode():
            x = ordinary_part(x).to(compute_dtype(x.dtype))
            unit = x.abs().max().clamp(min=1e-30)  # Squares must not overflow.
            squares = (x / unit).float().square_()
            if isinstance(layer, _CONVOLUTION) and x.dim() == len(layer.kernel_size) + 2:
                squares = squares.sum(0)
            sums = input_rows(layer, squares).sum(1)
            self.sums += sums.cpu().double() * float(unit) ** 2

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "sums"] = self.sums.clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        *_, missing_keys, _, errors = args
        sums = state_dict.get(key := prefix + "sums")
        if sums is None:
            missing_keys.append(key)
        elif sums.shape != self.sums.shape or not (sums.isfinite() & (sums >= 0)).all():
            errors.append(f"{key} must be {tuple(self.sums.shape)} finite sums of squares")
        else:
            self.sums.copy_(sums)
