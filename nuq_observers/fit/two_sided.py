"""GPTQ for the model's output: later rows make up for the errors of earlier ones too.

With G the curvature of the model's loss in a layer's outputs, and H the second moments of its
inputs, an error E costs about ``trace(E^T G E H)``, as in YAQA (Tseng et al., arXiv 2505.22988).
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nuq_observers.fit import feedback

_STAGES = 8
_DAMPING = 0.3  # G is estimated from few probes, and the product of G and H is only a model.


class _Band:
    """A run of rows with a block of G. Those that matter most are rounded first."""

    def __init__(self, curvature: Tensor, first: int, weight: Tensor, samples: int) -> None:
        curvature = curvature[None] / curvature.diagonal().max().clamp(min=1e-30)
        diagonal = curvature.diagonal(0, 1, 2)
        diagonal.copy_(feedback.damped(diagonal, _DAMPING))
        square = feedback.Hessian(curvature, None, samples)
        self.factor, self.rows = square.factor[0], square.order[0] + first
        self.errors = weight[self.rows]

    def stage(self, number: int) -> slice:
        count = len(self.rows)
        return slice(count * number // _STAGES, count * (number + 1) // _STAGES)

    def target(self, own: slice) -> Tensor:
        """The weights of these rows, moved so as to cancel the errors of the rows before them."""
        earlier = slice(own.start)
        coupling = torch.linalg.solve_triangular(
            self.factor[own, own], self.factor[earlier, own], upper=True, left=False
        )
        return self.errors[own].addmm(coupling.T, self.errors[earlier])


def round_for_output(
    weight: Tensor,
    hessian: feedback.Hessian,
    grid: feedback.Landing,
    curvature: Sequence[Tensor],
    samples: int,
) -> tuple[Tensor, Tensor]:
    """As `feedback.round_with_feedback`, for a matrix and the diagonal blocks of its G."""
    blocks = grid.blocks
    codes, scale = torch.empty_like(weight, dtype=torch.uint8), grid.scale.clone()
    has_own_scales = blocks.has_groups or blocks.axis == 0

    def round_rows(rows: Tensor, target: Tensor) -> Tensor:
        levels, steps = blocks.of_rows(grid.levels, scale, rows)
        zeros = None if grid.zeros is None else grid.zeros[rows]
        target = target if zeros is None else target.masked_fill(zeros, 0)
        part = dataclasses.replace(
            grid,
            levels=levels,
            scale=steps,
            blocks=blocks.granularity.of(target.shape),
            refits_scale=grid.refits_scale and has_own_scales,
            zeros=zeros,
        )
        codes[rows], steps = feedback.round_with_feedback(target[None], hessian, part)
        if has_own_scales:
            scale[rows] = steps
        rounded = levels.expand(len(rows), -1).gather(1, codes[rows].long())
        return rounded * part.blocks.spread(steps)

    in_stages(weight, curvature, samples, round_rows)
    return codes, scale


def in_stages(
    weight: Tensor,
    curvature: Sequence[Tensor],
    samples: int,
    round_rows: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """`round_rows` gets the numbers of some rows and their targets, and gives their new values."""
    bands: list[_Band] = []
    for square in curvature:
        first = sum(len(band.rows) for band in bands)
        bands.append(_Band(square.to(weight.device), first, weight, samples))
    for number in range(_STAGES):
        parts = [(band, band.stage(number)) for band in bands]
        if not len(rows := torch.cat([band.rows[own] for band, own in parts])):
            continue
        target = torch.cat([band.target(own) for band, own in parts])
        rounded = round_rows(rows, target).split([o.stop - o.start for _, o in parts])
        for (band, own), values in zip(parts, rounded, strict=True):
            band.errors[own] -= values
