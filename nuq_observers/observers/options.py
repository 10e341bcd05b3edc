"""The options that all observers share, and what they come to for a weight or an activation."""

import dataclasses
from typing import Any

import torch

from nuq_observers import _checks
from nuq_observers._kernels import scales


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
    offset: bool | None = None
    level_bits: int | None = None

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
        offset: Any,
        level_bits: Any,
    ) -> "Options":
        _checks.one_of("signed", signed, (None, True, False))
        _checks.one_of("rounding", rounding, _checks.ROUNDINGS)
        axis, group_size = _checks.granularity(axis, group_size)
        if _checks.flag("per_channel_levels", per_channel_levels) and axis is None:
            axis = 0
        if scale_dtype is None:
            scale_dtype = torch.float32 if group_size is None else torch.bfloat16
        _checks.one_of("scale_dtype", scale_dtype, _checks.SCALE_DTYPES)
        signed = None if signed is None else bool(signed)
        momentum = None if momentum is None else _checks.share("momentum", momentum)
        if (
            offset is not None
            and _checks.flag("offset", offset)
            and (axis, group_size) != (None, None)
        ):
            raise ValueError(
                "offset=True needs one scale for the tensor: no axis and no group_size"
            )
        if level_bits is not None:
            level_bits = _checks.integer("level_bits", level_bits, 2, 16)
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
            offset,
            level_bits,
        )

    def resolved(self, is_weight: bool, gains_from_sign: bool, is_overridden: bool) -> "Spec":
        stochastic = self.rounding == "stochastic"
        is_whole = self.axis is None and self.group_size is None
        clip = clip_with_data = self.clip
        if self.clip is None:
            by_absmax = stochastic or (self.group_size is not None and not is_weight)
            clip_with_data = "max" if by_absmax else "mse"
            # Without data, a search for the least weight error clips the largest weights, and makes
            # a worse model.
            clip = "max" if is_weight and not is_whole and self.bits >= 3 else clip_with_data
        assert clip is not None and clip_with_data is not None
        is_free = self.clip is None and not stochastic and self.scale_dtype is not scales.E8M0
        shared: dict[str, Any] = vars(self) | {"clip": clip}
        del shared["rounding"]
        return Spec(
            **shared,
            clip_with_data=clip_with_data,
            stochastic=stochastic,
            is_weight=is_weight,
            is_whole=is_whole,
            may_flip=is_free and gains_from_sign,
            is_overridden=is_overridden,
        )


@dataclasses.dataclass(frozen=True)
class Spec:
    """The options in force.

    Attributes:
        clip_with_data: the clip of a weight whose layer's inputs have been measured.
        is_whole: whether one scale serves the whole tensor.
        may_flip: whether scales may be negative, if the data is signed.
        is_overridden: whether the observer's class has a `calculate_levels` of its own.
    """

    bits: int
    signed: bool | None
    axis: int | None
    group_size: int | None
    per_channel_levels: bool
    scale_dtype: torch.dtype
    clip: str | float
    momentum: float | None
    clip_with_data: str | float
    stochastic: bool
    is_weight: bool
    is_whole: bool
    may_flip: bool
    is_overridden: bool
    offset: bool | None = None
    level_bits: int | None = None

    @property
    def is_per_channel(self) -> bool:
        return self.axis is not None and self.group_size is None

    @property
    def scales_by_rule(self) -> bool:
        """Whether a weight's scales must come from its range anew, and cannot just move with it."""
        is_strict = self.stochastic or self.scale_dtype.itemsize == 1
        return is_strict and self.clip == "max" and not self.is_overridden

    @property
    def bins_per_channel(self) -> int:
        """The most that an activation keeps, with a table for each channel."""
        return 32 << max(self.bits, 4)

    def with_data(self) -> "Spec":
        return dataclasses.replace(self, clip=self.clip_with_data)


def checked_clip(clip: Any) -> str | float | None:
    if clip is None or clip in ("max", "mse"):
        return clip
    if not (_checks.is_number(clip) and 1 < clip <= 100):
        raise ValueError(
            f"clip must be None, 'max', 'mse' or a percentile above 1 and at most 100, got {clip!r}"
        )
    return float(clip)
