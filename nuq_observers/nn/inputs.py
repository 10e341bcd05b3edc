"""What calibration measures of a layer's inputs."""

from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers._kernels.blocks import compute_dtype
from nuq_observers._kernels.reference import all_ordinary, is_ordinary
from nuq_observers.nn.kinds import kind_of
from nuq_observers.observers.modes import statistics_mode


def fits(layer: Any, x: Any) -> bool:
    """Whether `x` is what the weight multiplies. A subclass's forward may take something else."""
    is_plain = isinstance(x, Tensor) and x.is_floating_point() and not x.is_nested
    return is_plain and x.numel() > 0 and kind_of(layer).fits(layer, x)


def ordinary_part(x: Tensor) -> Tensor:
    """`x`, with zero for NaN, infinities and masks."""
    x = x.detach()
    return x if all_ordinary(x) else x.where(is_ordinary(x), 0)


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
            sums = kind_of(layer).column_sums(layer, (x / unit).float().square_())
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
