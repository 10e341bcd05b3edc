"""A format: all that decides how a tensor is stored, as one value."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers._support import checks
from nuq_observers.formats.blocks import WHOLE, Granularity, code_bits
from nuq_observers.formats.scales import E4M3, E8M0, ScaleRule


class Codebook(NamedTuple):
    """What a code stands for.

    Attributes:
        per_channel: whether each channel has a table of its own.
        is_free: whether levels may move. Other tables have a form that hardware or a file needs.
        levels: those of a named format. Otherwise a tensor beside the codes has them.
    """

    bits: int
    per_channel: bool = False
    is_free: bool = False
    levels: tuple[float, ...] | None = None

    @classmethod
    def like(cls, levels: Tensor, is_free: bool = False) -> "Codebook":
        return cls(code_bits(int(levels.shape[-1])), levels.dim() == 2, is_free)

    def table(self) -> Tensor:
        return torch.tensor(self.levels, dtype=torch.float32, device="cpu")


class Format(NamedTuple):
    """Each value is ``levels[code] * scale``, plus its block's minimum if there are `minima`."""

    codebook: Codebook
    granularity: Granularity = WHOLE
    scales: ScaleRule = ScaleRule()
    minima: ScaleRule | None = None

    @property
    def is_native(self) -> bool:
        """Whether the kernels know all of it. For others, PyTorch prepares scales and minima."""
        return self.minima is None and self.scales.bits is None

    @property
    def bits_per_weight(self) -> float:
        """Without what is stored once for a channel or a tensor."""
        beside = sum(rule.bits_each for rule in (self.scales, self.minima) if rule)
        return self.codebook.bits + beside / (self.granularity.group_size or torch.inf)

    @property
    def parts(self) -> list[str]:
        """The names of the tensors that hold it."""
        names = ["codes", "levels", "scale"] + ["tensor_scale"] * (self.scales.dtype is E4M3)
        names += ["super_scale"] * (self.scales.bits is not None)
        if self.minima is not None:
            names += ["minimum"] + ["super_minimum"] * (self.minima.bits is not None)
        return names

    def check(self, shape: Sequence[int], what: str = "the tensor") -> None:
        width = (self.granularity.group_size or 1) * self.scales.span
        if self.scales.bits is not None and (not shape or shape[-1] % width):
            raise ValueError(
                f"the format takes rows of a multiple of {width} values, and {what} has the shape "
                f"{tuple(shape)}"
            )

    def require_native(self, what: str) -> None:
        if not self.is_native:
            raise ValueError(f"a format with minima or integer scales does not take {what}")

    def holds(self, other: "Format", levels: Tensor) -> bool:
        """Whether a tensor of the format `other`, with these levels, is of this named one."""
        own, theirs = ((f.granularity.group_size, f.scales, f.minima) for f in (self, other))
        return own == theirs and self.codebook.table().equal(levels.cpu())

    def describe(self) -> dict[str, Any]:
        """In JSON, what its tensors do not show."""
        entry = {**self.granularity._asdict(), "free_levels": self.codebook.is_free}
        for key, rule in (("scales", self.scales), ("minima", self.minima)):
            if rule is not None and not self.is_native:
                entry[key] = {"bits": rule.bits, "span": rule.span, "signed": rule.signed}
        return entry

    @classmethod
    def read(cls, entry: Mapping[str, Any], levels: Tensor, scale: Tensor) -> "Format":
        """The inverse of `describe`, with the stored levels and scales."""
        is_free = checks.flag("free_levels", entry.get("free_levels", False))
        codebook = Codebook.like(levels, is_free)
        granularity = Granularity.checked(entry["axis"], entry["group_size"])
        if "scales" not in entry:
            rule = ScaleRule(E8M0 if scale.dtype is torch.uint8 else scale.dtype)
            return cls(codebook, granularity, rule)
        scales, minima = _rule(**entry["scales"]), entry.get("minima")
        minima = None if minima is None else _rule(**minima)
        if not granularity.has_groups or (minima or scales).span != scales.span:
            raise ValueError("minima and integer scales need groups, and one span for both")
        return cls(codebook, granularity, scales, minima)


class Grid(NamedTuple):
    """What values are rounded onto. The scale is None if each call computes its own.

    Attributes:
        stretch: takes an observer's levels to the units of its histogram.
    """

    levels: Tensor
    scale: Tensor | None
    format: Format
    stretch: float = 1.0


def _rule(bits: Any, span: Any, signed: Any) -> ScaleRule:
    bits, span = None if bits is None else checks.bits(bits), checks.integer("span", span, 1)
    if (bits or 8) * span % 8 or (bits is None and span > 1):
        raise ValueError(f"{span} integers of {bits} bits do not fill whole bytes")
    return ScaleRule(torch.float16, bits, span, checks.flag("signed", signed))
