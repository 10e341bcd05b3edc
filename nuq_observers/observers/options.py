"""The options that all observers share."""

import dataclasses
import numbers
from typing import Any

import torch

from nuq_observers import _checks


@dataclasses.dataclass(frozen=True)
class Options:
    bits: int
    signed: bool | None
    axis: int | None
    group_size: int | None
    per_channel_levels: bool
    scale_dtype: torch.dtype
    clip: str | float | None
    rounding: str
    momentum: float | None

    @classmethod
    def checked(
        cls,
        bits: Any,
        signed: Any,
        axis: Any,
        group_size: Any,
        per_channel_levels: Any,
        scale_dtype: Any,
        clip: Any,
        rounding: Any,
        momentum: Any,
    ) -> "Options":
        _checks.one_of("signed", signed, (None, True, False))
        _checks.one_of("rounding", rounding, _checks.ROUNDINGS)
        axis, group_size = _checks.granularity(axis, group_size)
        _checks.one_of("per_channel_levels", per_channel_levels, (True, False))
        if per_channel_levels and axis is None:
            axis = 0
        if scale_dtype is None:
            scale_dtype = torch.float32 if group_size is None else torch.bfloat16
        _checks.one_of("scale_dtype", scale_dtype, _checks.SCALE_DTYPES)
        signed = None if signed is None else bool(signed)
        momentum = None if momentum is None else _checks.share("momentum", momentum)
        return cls(
            bits,
            signed,
            axis,
            group_size,
            bool(per_channel_levels),
            scale_dtype,
            checked_clip(clip),
            rounding,
            momentum,
        )

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"


def checked_clip(clip: Any) -> str | float | None:
    if clip is None or clip in ("max", "mse"):
        return clip
    if not _is_number_in(clip, 1, 100):
        raise ValueError(
            f"clip must be None, 'max', 'mse' or a percentile above 1 and at most 100, got {clip!r}"
        )
    return float(clip)


def _is_number_in(value: Any, above: float, at_most: float) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and above < value <= at_most
