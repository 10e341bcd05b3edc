"""GPTQ: rounds a matrix so that its layer's output, not each weight, stays close.

With H the second moments of the inputs, rounding W to Q costs ``trace((W - Q) H (W - Q)^T)``.
Tensors here are (groups, rows, columns): each group of a convolution has inputs of its own.
"""

import copy
import dataclasses
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from nuq_observers._kernels.loader import kernels_for
from nuq_observers.formats import Blocks, scales

_BLOCK = 96  # Columns that one native sweep covers. Matrix products carry its errors further.
_DAMPING = 0.01
# Times the root of the scarcity. Other text has other correlations, and a text repeats its tokens.
_TEXT_DAMPING = 0.8
_STEADY_DAMPING = 0.004  # The spacing of bfloat16.
_RESCUE = 1e-6  # Of the largest energy: about the rounding error of sums in float32.
_RESTORED = 0.3
_DRIFT_SHARE = 0.75
# Least squares shrinks an output by the noise in it, and over many layers the signal would fade.
# So it gets back this part of its power, in logarithms, within these gains.
_POWER_SHARE, _GAINS = 0.75, (0.8, 1.25)
_ROUNDS = 2
# A row tries as many scales as it has room for among this many columns, within these octaves.
_SEARCHED, _MOST_STARTS, _OCTAVES = 1024, 48, (-0.3, 0.7)


class Hessian:
    """What GPTQ knows of a layer's inputs. Columns are held by falling size.

    Args:
        moments: the sum of ``q^T q`` over samples q of the quantized model's inputs. It is
            damped in place.
        drift: the sum of ``(x - q)^T q``, where x is the float model's input.
        rotation: how many neighbouring columns a rotation has mixed.
        powers: of a convolution whose input is rounded, the sum of each row's squared outputs on x.
        dtype: that of the solver's large products. Only float32 serves several groups.
        is_text: whether the samples are tokens, whose correlations count for less.
        steady: further samples, as (groups, samples, columns), that are no matter of chance. They
            are hardly damped, so that errors along them are cancelled in full.
    """

    def __init__(
        self,
        moments: Tensor,
        drift: Tensor | None,
        samples: int,
        rotation: int = 1,
        powers: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        is_text: bool = False,
        steady: Tensor | None = None,
    ) -> None:
        self.pull: Tensor | None = None
        self.dtype, self._narrowed = dtype, dict[Any, Any]()
        diagonal = moments.diagonal(0, 1, 2)
        self.powers, self.undamped = powers, diagonal.clone()
        energy = 0.0 if steady is None else steady.square().sum(1)
        self.order = (diagonal + energy).argsort(dim=-1, descending=True, stable=True)
        # With few samples the correlations are mostly chance, and count for less.
        scarcity = diagonal.shape[-1] / max(samples, 1)
        # A rotation gathers alike inputs in a few columns. The others would then seem free to take
        # any error, so those below half the energy of their neighbours get a part of it back.
        mixed = diagonal.unflatten(1, (-1, rotation)).mean(2).repeat_interleave(rotation, 1)
        least = diagonal + _RESTORED * (mixed - 2 * diagonal)
        # Neighbouring pixels are rounded alike, so it takes many more of them to average that out.
        more = scarcity / 4 if powers is None else 2 * scarcity
        more = max(more, _TEXT_DAMPING * math.sqrt(scarcity) * is_text)
        diagonal.copy_(damped(diagonal, more).maximum(least) + _STEADY_DAMPING * energy)
        if steady is not None:
            moments.baddbmm_(steady.mT, steady)
        self.in_given_order, self.drift = moments, drift
        groups = torch.arange(len(moments), device=moments.device)[:, None, None]
        self.matrix = moments[groups, self.order[..., None], self.order[:, None]]
        self.drift_share = _DRIFT_SHARE / (1 + scarcity)

    @functools.cached_property
    def factor(self) -> Tensor:
        """The upper triangular R with ``R R^T = H``. If rounding spoiled H, it is damped more."""
        diagonal = self.matrix.diagonal(0, 1, 2)
        for attempt in itertools.count():
            factor, failed = torch.linalg.cholesky_ex(self.matrix.flip(1, 2))
            if not failed.any():
                break
            if not self.matrix.isfinite().all():
                raise ValueError("GPTQ met inputs or gradients whose squares are not finite")
            largest = diagonal.abs().amax(1, keepdim=True).clamp(min=1e-30)
            more = largest * (failed[:, None] > 0) * _RESCUE * 10**attempt
            diagonal += more
            self.in_given_order.diagonal(0, 1, 2).add_(more)
        return factor.flip(1, 2)

    def pulled(self, pull: Tensor) -> "Hessian":
        """The same, factor included, for a weight whose product with the drift is `pull`."""
        self.residual_importance()
        (twin := copy.copy(self)).pull = pull
        return twin

    def narrowed(self, square: Tensor) -> Tensor:
        """One of its own squares, in `dtype`."""
        if id(square) not in self._narrowed:
            self._narrowed[id(square)] = square.to(self.dtype)
        return self._narrowed[id(square)]

    def times(self, rows: Tensor, square: Tensor) -> Tensor:
        if self.dtype is torch.float32:
            return rows @ square
        return (rows[0].to(self.dtype) @ self.narrowed(square)[0]).float()[None]

    def panels(self, square: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each sweep's columns of a square: the rows above, in `dtype`, and their own."""
        if (key := (id(square), _BLOCK)) not in self._narrowed:
            diagonal, self._narrowed[key] = square.diagonal(0, 1, 2)[:, None], []
            for first in range(0, square.shape[2], _BLOCK):
                own = slice(first, first + _BLOCK)
                panel = square[:, : own.stop, own] / diagonal[..., own]
                self._narrowed[key].append((panel[0, :first].to(self.dtype), panel[:, own].clone()))
        return self._narrowed[key]

    def factor_in(self, order: Tensor, group: int) -> Tensor:
        """The `factor` of one group of inputs, with its columns in another order."""
        other = copy.copy(self)
        vars(other).pop("factor", None)
        other.in_given_order = square = self.in_given_order[group, None]
        other.matrix = square[:, order[:, None], order]
        return other.factor[0]

    def residual_importance(self) -> Tensor:
        """What an error in each column costs after the later columns have made up for it."""
        return self.restore(self.factor.diagonal(0, 1, 2).square()[:, None])[:, 0]

    def corrected(self, weight: Tensor) -> Tensor:
        """The weight that best gives the float model's output from the quantized model's input."""
        if (pull := self.pull if self.drift is None else weight @ self.drift) is None:
            return weight
        missing = self.arrange(pull)
        del pull
        for factor, upper in ((self.factor.mT, False), (self.factor, True)):
            missing = torch.linalg.solve_triangular(factor, missing, upper=upper, left=False)
        weight = weight + self.drift_share * self.restore(missing)
        if self.powers is None:
            return weight
        damping = self.in_given_order.diagonal(0, 1, 2) - self.undamped
        powers = ((weight @ self.in_given_order - weight * damping[:, None]) * weight).sum(2)
        gains = ((self.powers / powers) ** (_POWER_SHARE / 2)).nan_to_num(1, 1, 1).clamp(*_GAINS)
        return weight * gains[..., None]

    def arrange(self, matrix: Tensor) -> Tensor:
        return matrix.gather(2, self.order[:, None].expand_as(matrix))

    def restore(self, matrix: Tensor) -> Tensor:
        return torch.empty_like(matrix).scatter_(2, self.order[:, None].expand_as(matrix), matrix)


def damped(energy: Tensor, more: Tensor | float = 0.0) -> Tensor:
    """Each column's energy, raised so that none is zero.

    The floor follows the median of the live columns: a few huge inputs would make a share of the
    mean drown all the others.
    """
    ordered = energy.sort(descending=True).values
    middle = ordered.gather(1, (energy > 0).sum(1, keepdim=True) // 2)
    typical = torch.where(middle > 0, middle, energy.max().clamp(min=1e-30) * 1e-6)
    return energy + (_DAMPING + more) * (energy + typical)


@dataclasses.dataclass
class Landing:
    """Where a matrix of the shape `blocks.shape` may land."""

    levels: Tensor
    scale: Tensor
    blocks: Blocks
    scale_dtype: torch.dtype
    refits_scale: bool
    zeros: Tensor | None = None  # The weights that must stay zero.


def round_with_feedback(weight: Tensor, hessian: Hessian, grid: Landing) -> tuple[Tensor, Tensor]:
    """The codes, in the shape of the grid's matrix, and the scale.

    The first sweep is GPTQ (Frantar et al., arXiv 2210.17323). Each later round refits the scales
    to the codes, and then moves every code to its best level given all the others.
    """
    # In units of the largest weight no product overflows. A power of two changes no rounding.
    unit = 2.0 ** weight.abs().max().clamp(min=1e-37).log2().floor()
    best = _solved(weight / unit, hessian, grid, unit)
    codes, scale = best.codes, best.scale
    # A short row fits some scales far better than their neighbours, by chance.
    is_by_row = grid.refits_scale and grid.blocks.axis == 0 and not grid.blocks.has_groups
    if is_by_row and (starts := min(_SEARCHED // weight.shape[2], _MOST_STARTS)) > 1:
        least = best.errors()
        for factor in torch.logspace(*_OCTAVES, starts, 2, device="cpu").tolist():
            start = scales.round_scale(grid.scale * factor, grid.scale_dtype)
            other = _solved(weight / unit, hessian, dataclasses.replace(grid, scale=start), unit)
            wins = (errors := other.errors()) < least
            codes, least = other.codes.where(wins[..., None], codes), errors.where(wins, least)
            scale = other.scale.where(wins.view(scale.shape), scale)
    return hessian.restore(codes).reshape(grid.blocks.shape), scale


def _solved(weight: Tensor, hessian: Hessian, grid: Landing, unit: Tensor) -> "_Solver":
    solver = _Solver(weight, hessian, grid, unit)
    solver.sweep(solver.weight.clone(), solver.weight, hessian.factor)
    diagonal = hessian.matrix.diagonal(0, 1, 2)[:, None]
    for _ in range(_ROUNDS):
        if grid.refits_scale:
            solver.refit_scales()
        rounded = solver.rounded()
        target = hessian.times(solver.weight - rounded, hessian.matrix).div_(diagonal).add_(rounded)
        solver.sweep(target, rounded, hessian.matrix)
        del rounded, target
    return solver


class _Solver:
    def __init__(self, weight: Tensor, hessian: Hessian, grid: Landing, unit: Tensor) -> None:
        self.hessian, self.grid, self.unit, self.scale = hessian, grid, unit, grid.scale.clone()
        self.weight = hessian.arrange(weight)
        self.tables = grid.levels.expand(grid.blocks.shape[0], -1).unflatten(0, weight.shape[:2])
        self.zeros = None if grid.zeros is None else hessian.arrange(grid.zeros.view(weight.shape))
        self.codes = torch.empty_like(self.weight, dtype=torch.uint8)
        self._spread_scale()

    def rounded(self) -> Tensor:
        return self.chosen * self.steps

    def errors(self) -> Tensor:
        error = self.weight - self.rounded()
        return (self.hessian.times(error, self.hessian.matrix) * error).sum(2)

    def sweep(self, target: Tensor, base: Tensor, square: Tensor) -> None:
        """Rounds the targets from left to right. ``base - rounded`` moves the later ones.

        It does so by its row of `square`, over the diagonal.
        """
        if self.hessian.dtype is torch.float32:
            self._push(target, base, square)
        else:
            self._draw(target, base, square)
        if self.zeros is not None:
            zero_codes = self.tables.abs().argmin(2, keepdim=True).byte()
            self.codes = torch.where(self.zeros, zero_codes, self.codes)
        self.chosen = self.tables.gather(2, self.codes.long())

    def _push(self, target: Tensor, base: Tensor, square: Tensor) -> None:
        diagonal = square.diagonal(0, 1, 2)[:, None]
        run, levels = kernels_for(target.device).sweep, self.grid.levels.contiguous()
        for first in range(0, target.shape[2], _BLOCK):
            own, later = slice(first, first + _BLOCK), slice(first + _BLOCK, None)
            coupling = square[:, own, first:] / diagonal[..., first:]
            parts = target[..., own], base[..., own], self.steps[..., own], coupling[..., :_BLOCK]
            self.codes[..., own], change = run(*parts, levels)
            target[..., later].baddbmm_(change, coupling[..., _BLOCK:])

    def _draw(self, target: Tensor, base: Tensor, square: Tensor) -> None:
        """Columns get all earlier changes in one product, so that a narrow sum is rounded once."""
        run, levels = kernels_for(target.device).sweep, self.grid.levels.contiguous()
        changes = target.new_empty(target.shape[:0:-1], dtype=self.hessian.dtype)
        for above, coupling in self.hessian.panels(square):
            own = slice(first := len(above), first + _BLOCK)
            moved = target[..., own] + changes[:first].T @ above
            self.codes[..., own], change = run(
                moved, base[..., own], self.steps[..., own], coupling, levels
            )
            changes[own] = change[0].T

    def refit_scales(self) -> None:
        """Least squares for one group of columns after another, a batch of them at a time."""
        blocks, hessian = self.grid.blocks, self.hessian
        error = (self.weight - self.rounded()).to(hessian.dtype)
        chosen, error = map(hessian.restore, (self.chosen, error))
        scale = self.scale.view(blocks.shape[0] if self.scale.numel() > 1 else 1, -1)
        width = min(blocks.run, blocks.shape[1])
        whole = min(blocks.shape[1] // width, scale.shape[1])  # A short group goes by itself.
        ends = [*range(0, whole, _groups_at_once(scale, self.grid.scale_dtype)), whole]
        for first, end in itertools.pairwise(sorted({*ends, scale.shape[1]})):
            own, old = slice(first * width, end * width), scale[:, first:end]
            levels, coupling = chosen[..., own], hessian.in_given_order[:, own]
            if error.dtype is torch.float32:
                pull = error @ coupling.mT
            else:
                pull = (error[0] @ hessian.narrowed(hessian.in_given_order)[0, own].T).float()
            moves = _scale_moves(levels, pull, coupling[..., own], old != 0)
            best = scales.round_scale(old + moves * self.unit, self.grid.scale_dtype)
            best = torch.where(old == 0, old, best)
            step = ((best - old) / self.unit).expand(blocks.shape[0], -1)
            by_group = *error.shape[:2], end - first, -1
            remaining = error[..., own].view(by_group)
            remaining.addcmul_(levels.view(by_group), step.view(by_group), value=-1)
            old.copy_(best)
        self._spread_scale()

    def _spread_scale(self) -> None:
        blocks = self.grid.blocks
        steps = blocks.spread(self.scale / self.unit).expand(blocks.shape)
        self.steps = self.hessian.arrange(steps.reshape(self.weight.shape))
        if self.zeros is not None:
            self.steps.masked_fill_(self.zeros, 0)


def _groups_at_once(scale: Tensor, scale_dtype: torch.dtype) -> int:
    """A batch saves launches on a GPU. At this size it takes as much memory as the weight.

    Within a batch, no scale makes up for the rounding of another, which in 8 bits is coarse.
    """
    return 1 if scale.is_cpu or scale_dtype.itemsize == 1 else math.isqrt(scale.shape[1])


def _scale_moves(levels: Tensor, pull: Tensor, square: Tensor, is_free: Tensor) -> Tensor:
    """The best change of each group's scale, once the groups before it have made theirs.

    `pull` is the error times H, and `square` is H, both in the columns of `levels`. `is_free` and
    the result have a column for each group, and a row for each set of scales.
    """
    sets, count = is_free.shape
    gain = (levels * pull).reshape(sets, count, -1).sum(2)
    through = levels.unflatten(2, (count, -1)).transpose(1, 2) @ square.unflatten(1, (count, -1))
    curvature = through.mul_(levels[:, None]).transpose(1, 2).reshape(sets, count, count, -1).sum(3)
    if count == 1:
        return (gain / curvature[:, 0]).nan_to_num(0, 0, 0)
    is_free = is_free & (curvature.diagonal(0, 1, 2) > 0)
    identity = torch.eye(count, dtype=gain.dtype, device=gain.device)
    curvature = curvature.where(is_free[..., None], identity)
    moves = torch.linalg.solve_triangular(curvature, (gain * is_free)[..., None], upper=False)
    return moves[..., 0].nan_to_num(0, 0, 0)
