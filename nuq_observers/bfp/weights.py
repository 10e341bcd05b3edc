"""How an optimizer's parameter group keeps its weights."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels.reference import is_ordinary
from nuq_observers._support import checks
from nuq_observers.formats import Blocks, Granularity, compute_dtype
from nuq_observers.observers.weights import as_matrix


@dataclasses.dataclass
class WeightFormat:
    """`RoundedOptimizer` describes the fields."""

    mant_bits: int | None = None
    weight_mant_bits: int | None = None
    tile: int = 0
    rounding: str = "stochastic"
    num_format: str = "bfp"
    levels: Tensor | None = None
    scale: float | None = None
    axis: int | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        checks.one_of("num_format", self.num_format, ("bfp", "fp32"))
        checks.one_of("rounding", self.rounding, checks.ROUNDINGS)
        self.tile = checks.integer("tile", self.tile, 0)
        for name in ("mant_bits", "weight_mant_bits"):
            if getattr(self, name) is not None:
                setattr(self, name, checks.mant_bits(name, getattr(self, name)))
        if (self.weight_mant_bits or 23) < (self.mant_bits or 0):
            raise ValueError(
                f"weight_mant_bits is the wider copy's, and must be at least mant_bits, "
                f"{self.mant_bits}, got {self.weight_mant_bits}"
            )
        if self.rounds and (self.mant_bits is None) == (self.levels is None):
            raise ValueError("give either mant_bits or levels, or pass num_format='fp32'")
        if self.levels is not None:
            self.levels = checks.table(self.levels).detach()
            self.axis, self.group_size = Granularity.checked(self.axis, self.group_size)
            if self.scale is not None:
                self.scale = checks.positive("scale", self.scale)
        elif (self.scale, self.axis, self.group_size) != (None,) * 3:
            raise ValueError("scale, axis and group_size belong to levels, which are not given")

    @classmethod
    def of(cls, group: Mapping[str, Any]) -> "WeightFormat":
        return cls(**{name: group[name] for name in OPTIONS})

    @property
    def rounds(self) -> bool:
        return self.num_format != "fp32"

    @property
    def has_wide_copy(self) -> bool:
        return self.rounds and self.weight_mant_bits is not None

    def check(self, parameter: Tensor) -> None:
        if self.rounds:
            checks.readable("a parameter", parameter)
        if self.rounds and self.levels is not None:
            shape = _as_matrix(parameter).shape
            Blocks(shape, self.axis, self.group_size).check(self.levels.shape)

    def round_wide(self, wide: Tensor, seed: Tensor) -> None:
        assert self.weight_mant_bits is not None
        key = self._if_stochastic(seed)
        ops.block_float_into(wide, wide, self.weight_mant_bits, self.tile, key)

    def round_into(self, out: Tensor, x: Tensor, seed: Tensor) -> None:
        key = self._if_stochastic(seed)
        if self.mant_bits is not None:
            ops.block_float_into(out, x, self.mant_bits, self.tile, key)
            return
        assert self.levels is not None
        matrix, levels = _as_matrix(x), self.levels.to(x.device)
        granularity = Granularity(self.axis, self.group_size)
        if self.scale is None:  # A scale that clips would shrink the weights at every step.
            scale = ops.block_scale(matrix, levels, granularity, torch.float32, True)
        else:
            scale = x.new_full((), self.scale, dtype=compute_dtype(x.dtype))
        rounded = ops.round_to_grid(matrix, levels, scale, granularity, key, False)
        out.copy_(rounded.reshape(x.shape).where(is_ordinary(x), x))

    def _if_stochastic(self, seed: Tensor) -> Tensor | None:
        return seed if self.rounding == "stochastic" else None


OPTIONS = tuple(field.name for field in dataclasses.fields(WeightFormat))
_NEARLY_OURS = re.compile("bits|^mant|tile|^round(?!ing_state)|^seed$")


def refuse_misspelt(group: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    """torch lets a group hold any key, so only one that is nearly ours can be told from a label."""
    for key in group.keys() - known.keys():
        if _NEARLY_OURS.search(str(key)) or difflib.get_close_matches(str(key), OPTIONS, 1, 0.85):
            raise ValueError(f"a group has {key!r}, and the options are {', '.join(OPTIONS)}")


def _as_matrix(x: Tensor) -> Tensor:
    return as_matrix(torch.atleast_1d(x))
