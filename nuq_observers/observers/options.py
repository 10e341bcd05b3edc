"""The options that all observers share, and what they come to for a weight or an activation."""

import dataclasses
from typing import Any

import torch

from nuq_observers._support import checks
from nuq_observers.fit.clipping import checked_clip
from nuq_observers.formats import Codebook, Format, Granularity, ScaleRule, format_named, scales

# Unused, these are left out of the stored settings.
OPTIONAL = "offset", "level_bits", "format"


class Options:
    """What held the options in pickles of releases 0.1 and 0.2. Pickle finds it by this name."""


def checked(**given: Any) -> dict[str, Any]:
    """The options of `NonUniformObserverBase`, with their defaults filled in."""
    checks.one_of("signed", signed := given["signed"], (None, True, False))
    checks.one_of("rounding", given["rounding"], checks.ROUNDINGS)
    axis, group_size = Granularity.checked(given["axis"], given["group_size"])
    per_channel = checks.flag("per_channel_levels", given["per_channel_levels"])
    granularity = Granularity(0 if per_channel and axis is None else axis, group_size)
    scale_dtype, momentum, offset = given["scale_dtype"], given["momentum"], given["offset"]
    if scale_dtype is None:
        scale_dtype = torch.bfloat16 if granularity.has_groups else torch.float32
    checks.one_of("scale_dtype", scale_dtype, checks.SCALE_DTYPES)
    if offset is not None and checks.flag("offset", offset) and not granularity.is_whole:
        raise ValueError("offset=True needs one scale for the tensor: no axis and no group_size")
    if (level_bits := given["level_bits"]) is not None:
        level_bits = checks.integer("level_bits", level_bits, 2, 16)
    return given | {
        **granularity._asdict(),
        "signed": None if signed is None else bool(signed),
        "per_channel_levels": per_channel,
        "scale_dtype": scale_dtype,
        "clip": checked_clip(given["clip"]),
        "momentum": None if momentum is None else checks.share("momentum", momentum),
        "level_bits": level_bits,
    }


def format_of(options: dict[str, Any], fits_freely: bool) -> Format:
    is_free = fits_freely and options.get("level_bits") is None
    codebook = Codebook(options["bits"], options["per_channel_levels"], is_free)
    if "format" in options:
        return format_named(options["format"])._replace(codebook=codebook)
    granularity = Granularity(options["axis"], options["group_size"])
    return Format(codebook, granularity, ScaleRule(options["scale_dtype"]))


@dataclasses.dataclass(frozen=True)
class Spec:
    """The options in force.

    Attributes:
        clip_with_data: the clip of a weight whose layer's inputs have been measured.
        may_flip: whether scales may be negative, if the data is signed.
    """

    format: Format
    is_weight: bool
    clip: str | float
    clip_with_data: str | float
    stochastic: bool
    may_flip: bool
    signed: bool | None
    momentum: float | None
    offset: bool | None
    level_bits: int | None

    @classmethod
    def of(
        cls, format: Format, options: dict[str, Any], is_weight: bool, gains_from_sign: bool
    ) -> "Spec":
        stochastic, cut = options["rounding"] == "stochastic", format.granularity
        clip = with_data = given = options["clip"]
        if given is None:
            with_data = "max" if stochastic or (cut.has_groups and not is_weight) else "mse"
            # Without data, a search for the least weight error clips the largest weights, and makes
            # a worse model.
            clip = "max" if is_weight and not cut.is_whole and options["bits"] >= 3 else with_data
        is_free = given is None and not stochastic and format.scales.dtype is not scales.E8M0
        rest = map(options.get, ("signed", "momentum", "offset", "level_bits"))
        return cls(
            format, is_weight, clip, with_data, stochastic, is_free and gains_from_sign, *rest
        )

    @property
    def bits(self) -> int:
        return self.format.codebook.bits

    @property
    def per_channel_levels(self) -> bool:
        return self.format.codebook.per_channel

    @property
    def granularity(self) -> Granularity:
        return self.format.granularity

    @property
    def is_whole(self) -> bool:
        return self.format.granularity.is_whole

    @property
    def has_groups(self) -> bool:
        return self.format.granularity.group_size is not None

    @property
    def is_per_channel(self) -> bool:
        return not self.is_whole and not self.has_groups

    @property
    def scales_by_rule(self) -> bool:
        """Whether a weight's scales must come from its range anew, and cannot just move with it."""
        return (self.stochastic or self.format.scales.dtype.itemsize == 1) and self.clip == "max"

    @property
    def bins_per_channel(self) -> int:
        """The most that an activation keeps, with a table for each channel."""
        return 32 << max(self.bits, 4)

    def with_data(self) -> "Spec":
        return dataclasses.replace(self, clip=self.clip_with_data)
