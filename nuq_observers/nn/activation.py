"""What an activation's observer becomes on conversion."""

import copy
import itertools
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
from nuq_observers.nn.equalization import Equalization

_OPTIONS = "axis", "group_size", "clip", "signed"
EQUALIZATION = "channel_scale", "channel_shift", "bias"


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
    _channel_axis: int | None = None
    _is_folded, _rounds, _has_free_levels = False, True, False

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
        if (units := self.equalization) is None:
            return self._round(x)
        return units.finish(self._round(units.apply(x)))

    @property
    def equalization(self) -> Equalization | None:
        """The shift and the scale that even out the channels, or None if they were even."""
        own = members.buffers(self)
        if (scale := own.get("channel_scale")) is None or self._channel_axis is None:
            return None
        place = self._channel_axis, self._is_folded
        return Equalization(scale, own.get("channel_shift"), *place, own.get("bias"))

    def _round(self, x: Tensor) -> Tensor:
        if not self._rounds:
            return x
        levels, scale = self.levels, self.scale
        masked = scale is not None
        if scale is not None:
            scale = scale.to(compute_dtype(x.dtype))
        else:
            scale = clipping.choose_scale(x, levels, format_of(self), self.clip, signed=self.signed)
        granularity = Granularity(self.axis, self.group_size)
        return ops.round_to_grid(x, levels, scale, granularity, None, masked)

    def extra_repr(self) -> str:
        usual = f"levels={self.levels.shape[-1]}, axis={self.axis}, group_size={self.group_size}"
        return usual + ", equalized=True" * (self.equalization is not None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Whether channels are evened out depends on the data, so it follows the state."""
        own = members.buffers(self)
        if prefix + "levels" in state_dict and self._channel_axis is not None:
            given = {name: state_dict.get(prefix + name) for name in EQUALIZATION}
            try:
                _check_equalization(given)
            except ValueError as error:
                raise RuntimeError(f"cannot load {prefix.rstrip('.')}: {error}") from error
            device = own["levels"].device
            own |= {name: t if t is None else t.to(device, copy=True) for name, t in given.items()}
        super()._load_from_state_dict(state_dict, prefix, *args)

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


def equalize(
    quantizer: ActivationQuantizer, axis: int, is_folded: bool, *vectors: Tensor | None
) -> None:
    """`vectors` are the first of `EQUALIZATION`. Without them, a later state may bring some."""
    given = dict(itertools.zip_longest(EQUALIZATION, vectors))
    _check_equalization(given)
    quantizer._channel_axis = checks.integer("channel_axis", axis, -5, -1)
    quantizer._is_folded = checks.flag("is_folded", is_folded)
    for name, vector in given.items():
        quantizer.register_buffer(name, vector if vector is None else vector.detach().clone())


def in_float_units(quantizer: ActivationQuantizer) -> ActivationQuantizer:
    """One that rounds alike, for a layer that has not taken in its equalization."""
    twin = copy.copy(quantizer)
    twin._is_folded = False
    return twin


def is_folded(module: object) -> bool:
    return isinstance(module, ActivationQuantizer) and module._is_folded


def rounds(quantizer: ActivationQuantizer) -> bool:
    return quantizer._rounds


def only_equalize(quantizer: ActivationQuantizer) -> None:
    """For one that was switched off in training, whose layer's weight holds its scales."""
    quantizer._rounds = False


def _check_equalization(vectors: dict[str, Any]) -> None:
    scale, shift, bias = (vectors[name] for name in EQUALIZATION)
    for name, vector in ((name, t) for name, t in vectors.items() if t is not None):
        if vector.dim() != 1 or not vector.is_floating_point() or not vector.isfinite().all():
            raise ValueError(f"{name} must be a vector of finite floats")
    if scale is not None and not (scale > 0).all():
        raise ValueError("channel_scale must be positive")
    has_room = scale is not None and shift is not None and scale.shape == shift.shape
    if not has_room and (shift is not None or bias is not None):
        raise ValueError("channel_shift needs a channel_scale of its length, and bias needs both")


def free_levels(quantizer: ActivationQuantizer) -> None:
    """Notes that they were fitted one by one, so that training may move them."""
    quantizer._has_free_levels = True


def format_of(quantizer: ActivationQuantizer) -> Format:
    granularity = Granularity(quantizer.axis, quantizer.group_size)
    codebook = Codebook.like(members.buffers(quantizer)["levels"], quantizer._has_free_levels)
    return Format(codebook, granularity, ScaleRule(quantizer.scale_dtype))


def describe(quantizer: ActivationQuantizer) -> dict[str, Any]:
    """Its entry in a manifest."""
    options = {key: getattr(quantizer, key) for key in _OPTIONS}
    dtype = checks.dtype_name(quantizer.scale_dtype)
    entry = {"static": quantizer.scale is not None, **options, "scale_dtype": dtype}
    entry["free_levels"] = quantizer._has_free_levels
    if quantizer._channel_axis is not None:
        own = [name for name, _ in quantizer.named_buffers() if name in EQUALIZATION]
        place = {"axis": quantizer._channel_axis, "is_folded": quantizer._is_folded}
        entry["equalization"] = {**place, "tensors": own, "rounds": quantizer._rounds}
    return entry


def read(entry: dict[str, Any], tensor: Callable[[str], Tensor]) -> ActivationQuantizer:
    options = {key: entry[key] for key in _OPTIONS}
    options["scale_dtype"] = checks.named_dtype(entry["scale_dtype"])
    scale = tensor("scale") if entry["static"] else None
    quantizer = ActivationQuantizer(tensor("levels"), scale, **options)
    quantizer._has_free_levels = checks.flag("free_levels", entry.get("free_levels", False))
    if (own := entry.get("equalization")) is not None:
        vectors = (tensor(name) if name in own["tensors"] else None for name in EQUALIZATION)
        equalize(quantizer, own["axis"], own["is_folded"], *vectors)
        quantizer._rounds = checks.flag("rounds", own["rounds"])
    return quantizer
