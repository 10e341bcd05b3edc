"""What an activation's observer becomes on conversion."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers.fit import clipping
from nuq_observers.fit.clipping import checked_clip
from nuq_observers.formats import Codebook, Format, Granularity, ScaleRule, compute_dtype
from nuq_observers.nn import members
from nuq_observers.nn.buffers import ExactBuffers

_OPTIONS = "axis", "group_size", "clip", "signed"


class ActivationQuantizer(ExactBuffers):
    """Rounds an activation to the nearest of fixed levels. `convert` makes one from an observer.

    Args:
        levels: a float32 table, or one for each channel along `axis`.
        scale: the static scales. With None, each call computes its own.
        axis: the dimension whose channels have their own scales or tables.
        group_size: how many values along the last dimension share a scale.
        scale_dtype: computed scales are rounded to this dtype.
        clip: how scales are computed: "max", "mse" or a percentile.
        signed: whether negative values count in computed scales.
    """

    levels: Tensor
    scale: Tensor | None

    def __init__(
        self,
        levels: Tensor,
        scale: Tensor | None,
        *,
        axis: int | None = None,
        group_size: int | None = None,
        scale_dtype: torch.dtype = torch.float32,
        clip: str | float = "max",
        signed: bool = True,
    ) -> None:
        super().__init__()
        checks.one_of("scale_dtype", scale_dtype, checks.SCALE_DTYPES)
        self.axis, self.group_size = Granularity.checked(axis, group_size)
        self.scale_dtype, self.clip, self.signed = scale_dtype, checked_clip(clip) or "max", signed
        self.register_buffer("levels", levels)
        self.register_buffer("scale", scale)
        self._check(dict(self.named_buffers()))

    def forward(self, x: Tensor) -> Tensor:
        checks.float_tensor("x", x)
        levels, scale = self.levels, self.scale
        masked = scale is not None
        if scale is not None:
            scale = scale.to(compute_dtype(x.dtype))
        else:
            scale = clipping.choose_scale(x, levels, format_of(self), self.clip, signed=self.signed)
        granularity = Granularity(self.axis, self.group_size)
        return ops.round_to_grid(x, levels, scale, granularity, None, masked)

    def extra_repr(self) -> str:
        return f"levels={self.levels.shape[-1]}, axis={self.axis}, group_size={self.group_size}"

    def _check(self, buffers: dict[str, Tensor]) -> None:
        levels, scale = buffers["levels"], buffers.get("scale")
        if checks.table(levels) is not levels or (levels.dim() == 2 and self.axis is None):
            raise TypeError(
                f"levels must be one float32 table, or one for each channel of an axis, got "
                f"{levels.dtype} {tuple(levels.shape)}"
            )
        if scale is not None:
            checks.float_tensor("scale", scale)
            if not scale.isfinite().all():
                raise ValueError("scale must be finite")
            if scale.numel() != 1 and (self.axis is None or scale.dim() != 1):
                raise ValueError(
                    f"with axis={self.axis}, scale cannot have the shape {tuple(scale.shape)}"
                )


def format_of(quantizer: ActivationQuantizer) -> Format:
    granularity = Granularity(quantizer.axis, quantizer.group_size)
    codebook = Codebook.like(members.buffers(quantizer)["levels"])
    return Format(codebook, granularity, ScaleRule(quantizer.scale_dtype))


def describe(quantizer: ActivationQuantizer) -> dict[str, Any]:
    """Its entry in a manifest."""
    options = {key: getattr(quantizer, key) for key in _OPTIONS}
    dtype = checks.dtype_name(quantizer.scale_dtype)
    return {"static": quantizer.scale is not None, **options, "scale_dtype": dtype}


def read(entry: dict[str, Any], tensor: Callable[[str], Tensor]) -> ActivationQuantizer:
    options = {key: entry[key] for key in _OPTIONS}
    options["scale_dtype"] = checks.named_dtype(entry["scale_dtype"])
    scale = tensor("scale") if entry["static"] else None
    return ActivationQuantizer(tensor("levels"), scale, **options)
