"""GPTQ that chooses each group's scale, minimum and codes together.

Minima, and scales that are small integers, are too coarse to be refitted after the rounding. So the
groups are taken one after another. Each tries many stored values on its weights as the earlier
groups' errors have moved them, and keeps those that leave the least error under the Hessian.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from nuq_observers._kernels.loader import kernels_for
from nuq_observers.fit.feedback import Hessian
from nuq_observers.formats import Format, ScaleRule

_TRIALS = 16
# How far a group's extreme values may lie outside its end levels, in steps. The first is the most
# that a trial clips. The second is usual with minima, and sets the float16 above their integers.
_MOST_CLIPPED, _USUAL = 0.7, 0.2
_ROWS = 4096  # At a time, as each is held once for every trial.


class Rounded(NamedTuple):
    codes: Tensor
    scale: Tensor
    minimum: Tensor  # Zeros, if the format has none.

    def values(self, levels: Tensor, group: int) -> Tensor:
        columns = self.codes.shape[1]
        scale, minimum = (own.repeat_interleave(group, 1)[:, :columns] for own in self[1:])
        return levels[self.codes.int()] * scale + minimum


class Solver:
    """For rows whose inputs are number `which` of a `Hessian`'s."""

    def __init__(self, hessian: Hessian, which: int, format: Format, levels: Tensor) -> None:
        self.format, self.levels, self.size = format, levels, format.granularity.group_size or 1
        energy = hessian.in_given_order[which].diagonal()
        groups = energy.split(self.size)
        # Groups whose inputs are large come first, and so do the large inputs within each.
        means = torch.stack([own.mean() for own in groups])
        sequence, by_size = (own.argsort(descending=True, stable=True) for own in (means, energy))
        self.sequence: list[int] = sequence.tolist()
        self.order = by_size[sequence.argsort()[by_size // self.size].argsort(stable=True)]
        self.ends = [0, *itertools.accumulate(len(groups[i]) for i in self.sequence)]
        factor = hessian.factor_in(self.order, which)
        self.factor = factor.div_(factor.diagonal().max())
        self.trials = _trials(format, len(levels)).to(levels)

    def round(self, weight: Tensor, zeros: Tensor | None = None) -> Rounded:
        """`zeros` are the weights that must stay zero, which takes a level there and no minima."""
        rows = (slice(first, first + _ROWS) for first in range(0, len(weight), _ROWS))
        parts = [self._round(weight[own], None if zeros is None else zeros[own]) for own in rows]
        return Rounded(*map(torch.cat, zip(*parts, strict=True)))

    def _round(self, weight: Tensor, zeros: Tensor | None) -> Rounded:
        format, factor = self.format, self.factor
        usual = self.levels.new_full((2, 1), _USUAL * bool(format.minima))
        groups = format.granularity.of(weight.shape).gather(weight, 0)
        first_scale, first_minimum = (own[..., 0] for own in self._proposed(groups, *usual))
        scales = _Choices(format.scales, first_scale)
        minima = format.minima and _Choices(format.minima, first_minimum)
        errors = weight[:, self.order]  # Until their group's turn, the weights themselves.
        codes = torch.empty_like(errors, dtype=torch.uint8)
        for group, (first, end) in zip(self.sequence, itertools.pairwise(self.ends), strict=True):
            own = slice(first, end)
            pull = errors[:, :first] @ factor[:first, own]
            shift = torch.linalg.solve_triangular(factor[own, own], pull, upper=True, left=False)
            target = errors[:, own] + shift
            proposed, minimum = self._proposed(target, *self.trials)
            scale = scales.nearest(proposed, group)
            if minima:  # The middle of the range stays where it was meant to be.
                minimum = minima.nearest(minimum + (proposed - scale) * self.levels.mean(), group)
            kept = None if zeros is None else zeros[:, self.order[own]]
            best, codes[:, own], left = self._best(target, scale, minimum, factor[own, own], kept)
            errors[:, own] = left - shift
            scales.choose(scale.gather(1, best), group)
            if minima:
                minima.choose(minimum.gather(1, best), group)
        codes = codes[:, self.order.argsort()]
        if zeros is not None:
            codes = torch.where(zeros, self.levels.abs().argmin().byte(), codes)
        return Rounded(codes, scales.chosen, minima.chosen if minima else first_minimum)

    def _proposed(self, groups: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """A scale and a minimum for each of the `_trials`."""
        (low, high), levels = groups.aminmax(dim=-1, keepdim=True), self.levels
        if (rule := self.format.minima) is None:
            step = levels[1] - levels[0]
            end = torch.where(second > 0, levels[-1] + first * step, levels[0] - first * step)
            scale = torch.where(-low > high, low, high) / end
            return scale, torch.zeros_like(scale)
        # Integers under one factor all have its sign.
        low = low if rule.bits is None else low.clamp(max=0)
        scale = (high - low) / (levels[-1] + first + second)
        minimum = low + first * scale
        return scale, minimum if rule.bits is None else minimum.clamp(max=0)

    def _best(
        self, target: Tensor, scale: Tensor, minimum: Tensor, factor: Tensor, zeros: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """GPTQ within the group, for every trial. For each row: the best, its codes and errors."""
        rest = target[:, None] - minimum[..., None]
        steps = scale[..., None].expand_as(rest)
        steps = steps if zeros is None else steps.masked_fill(zeros[:, None], 0)
        flat, steps = (own.reshape(1, -1, len(factor)) for own in (rest, steps))
        coupling = (factor / factor.diagonal())[None]
        found = kernels_for(target.device).sweep(flat, flat, steps, coupling, self.levels)
        codes, errors = (own.view_as(rest) for own in found)
        best = (errors @ factor).norm(dim=2).argmin(1, keepdim=True)
        each = best[..., None].expand(-1, 1, len(factor))
        return best, codes.gather(1, each)[:, 0], errors.gather(1, each)[:, 0]


def _trials(format: Format, count: int) -> Tensor:
    """With minima, each says how many steps to clip at the bottom and at the top.

    Otherwise it says how many to clip of the largest value, and whether that goes to the top. With
    a greater `count` of levels, it costs less to leave some unused.
    """
    if format.minima is not None:
        clips = torch.linspace(-count / 64, _MOST_CLIPPED, math.isqrt(_TRIALS), device="cpu")
        return torch.cartesian_prod(clips, clips).T
    clips = torch.linspace(-0.3 - count / 32, _MOST_CLIPPED, _TRIALS // 2, device="cpu")
    return torch.cartesian_prod(clips, clips.new_tensor([0, 1])).T


class _Choices:
    """What can be stored as the groups' scales, or as their minima.

    Among integers, the largest of a span sets the float16 that they share, as in `ScaleRule`. So it
    has no choice, unless it is the first of them to be asked.

    Args:
        usual: what each group is expected to need, as (rows, groups).
    """

    def __init__(self, rule: ScaleRule, usual: Tensor) -> None:
        self.rule, self.alone, self.chosen = rule, rule._replace(span=1), torch.empty_like(usual)
        spans = usual.unflatten(1, (-1, rule.span))
        self.leader = spans.abs().argmax(2, keepdim=True)
        self.largest = self.alone.round(spans.gather(2, self.leader))
        self.begun: set[int] = set()
        if rule.bits is not None:
            self.unit, self.reach = self._factors(self.largest)

    def nearest(self, wanted: Tensor, group: int) -> Tensor:
        if (bits := self.rule.bits) is None:
            return self.rule.round(wanted)
        span, place = divmod(group, self.rule.span)
        unit, reach, least = self.unit[:, span], self.reach[:, span], self.rule.least
        integers = (wanted / unit).round().clamp(-reach, reach).clamp(least, least + 2**bits - 1)
        own = self.largest[:, span] if span in self.begun else self.alone.round(wanted)
        return torch.where(self.leader[:, span] == place, own, integers * unit)

    def choose(self, value: Tensor, group: int) -> None:
        self.chosen[:, group] = value[:, 0]
        span, place = divmod(group, self.rule.span)
        if self.rule.bits is not None and span not in self.begun:
            self.begun.add(span)
            largest = value.where(self.leader[:, span] == place, self.largest[:, span])
            self.largest[:, span] = largest
            self.unit[:, span], self.reach[:, span] = self._factors(largest)

    def _factors(self, largest: Tensor) -> tuple[Tensor, Tensor]:
        integer, wide = self.alone.factors(largest)
        return wide.float().view_as(largest), integer.abs().view_as(largest)
