"""What an observer's options come to, for a weight or an activation."""

import copy
from typing import Any

from nuq_observers.formats import Codebook, Format, Granularity, ScaleRule, format_named, scales

# Unused, these are left out of the stored settings.
OPTIONAL = "offset", "level_bits", "format"


class Options:
    """What held the options in pickles of releases 0.1 and 0.2. Pickle finds it by this name."""


class Spec:
    """The options in force.

    Attributes:
        clip_with_data: the clip of a weight whose layer's inputs have been measured.
        may_flip: whether scales may be negative, if the data is signed.
        bins_per_channel: the most that an activation keeps, with a table for each channel.
    """

    def __init__(
        self, options: dict[str, Any], is_weight: bool, fits_freely: bool, gains_from_sign: bool
    ) -> None:
        self.is_weight = is_weight
        self.bits: int = options["bits"]
        self.signed: bool | None = options["signed"]
        self.momentum: float | None = options["momentum"]
        self.per_channel_levels: bool = options["per_channel_levels"]
        self.offset: bool | None = options.get("offset")
        self.level_bits: int | None = options.get("level_bits")
        self.stochastic: bool = options["rounding"] == "stochastic"
        self.bins_per_channel = 32 << max(self.bits, 4)

        self.granularity = Granularity(options["axis"], options["group_size"])
        self.is_whole, self.has_groups = self.granularity.is_whole, self.granularity.has_groups
        self.is_per_channel = not self.is_whole and not self.has_groups
        is_free = fits_freely and self.level_bits is None
        codebook = Codebook(self.bits, self.per_channel_levels, is_free)
        if "format" in options:
            self.format = format_named(options["format"])._replace(codebook=codebook)
        else:
            self.format = Format(codebook, self.granularity, ScaleRule(options["scale_dtype"]))

        given: str | float | None = options["clip"]
        by_absmax = self.stochastic or (self.has_groups and not is_weight)
        self.clip = self.clip_with_data = given or ("max" if by_absmax else "mse")
        # Without data, a search for the least weight error clips the largest weights, and makes a
        # worse model.
        if given is None and is_weight and not self.is_whole and self.bits >= 3:
            self.clip = "max"
        has_sign = self.format.scales.dtype is not scales.E8M0
        self.may_flip = gains_from_sign and has_sign and given is None and not self.stochastic

    @property
    def scales_by_rule(self) -> bool:
        """Whether a weight's scales must come from its range anew, and cannot just move with it."""
        return (self.stochastic or self.format.scales.dtype.itemsize == 1) and self.clip == "max"

    def with_data(self) -> "Spec":
        spec = copy.copy(self)
        spec.clip = self.clip_with_data
        return spec
