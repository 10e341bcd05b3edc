"""Packs one weight by GPTQ."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers.calibrate.curvature import Curvature
from nuq_observers.fit import feedback, joint, two_sided
from nuq_observers.fit.feedback import Landing
from nuq_observers.formats import Format, Grid, code_bits, scales
from nuq_observers.model import config, weights
from nuq_observers.nn.basis import Basis
from nuq_observers.nn.history import GPTQ, OUTPUT_AWARE
from nuq_observers.nn.inputs import Energy
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.observers.base import NonUniformObserverBase, quantizer_of, settings_of
from nuq_observers.observers.factory import for_weight
from nuq_observers.packed import PackedTensor, from_codes


def pack_weight(
    layer: Any,
    weight: Tensor,
    constructor: Any,
    hessian: feedback.Hessian,
    basis: Basis,
    curvature: Curvature | None,
    gains: Tensor | None,
) -> PackedWeight:
    """`hessian` is of the inputs in `basis`."""
    view = weights.checked_view(layer, "weight", weight)
    target, zeros = _target(basis.into(view.to_matrix(weight).float()), hessian)
    step = GPTQ if curvature is None else OUTPUT_AWARE
    observer = config.build(constructor, "weight", None, qat=False)
    assert isinstance(observer, NonUniformObserverBase)
    if (whole := _joint_grid(observer, weight.device)) is not None:
        codes, scale, minima = _jointly(target, zeros, hessian, whole, curvature)
        matrix = _packed(codes, whole._replace(scale=scale), minima, weight.dtype)
        history = weights.history(observer, step, *basis.steps)
        return weights.with_zeros_of(weight, PackedWeight(matrix, view, history, basis))
    observer = weights.fitted_observer(
        constructor, target.flatten(0, 1), hessian.residual_importance(), gains
    )
    grid, landing = _landing(observer, target.flatten(0, 1))
    minimum = ops.minima_of(target.flatten(0, 1), grid.format)
    target, landing = _above(target, zeros, grid.format, minimum, landing)
    if curvature is None:
        codes, scale = feedback.round_with_feedback(target, hessian, landing)
    else:
        bands, samples = curvature.bands, curvature.samples
        codes, scale = two_sided.round_for_output(target[0], hessian, landing, bands, samples)
    history = weights.history(observer, step, *basis.steps)
    matrix = _packed(codes, grid._replace(scale=scale), minimum, weight.dtype)
    return weights.with_zeros_of(weight, PackedWeight(matrix, view, history, basis))


def pack_experts(
    layer: Any,
    key: str,
    weight: Tensor,
    constructor: Any,
    energy: Energy,
    hessians: Iterable[feedback.Hessian | None],
    basis: Basis,
    curvature: Curvature | None,
) -> PackedWeight:
    """The experts share their levels. One without a Hessian is rounded to the nearest of them."""
    view = weights.checked_view(layer, key, weight)
    matrix = basis.into(view.to_matrix(weight).float()) if basis.steps else view.to_matrix(weight)
    importance = weights.importance_of(energy)
    observer = weights.fitted_observer(for_weight(constructor, key), matrix, importance)
    grid, whole = _landing(observer, matrix)
    nearest, scale = weights.rounded(matrix, grid), whole.scale.clone()
    codes, minimum, blocks = nearest.codes(), nearest.minimum, whole.blocks
    refits = whole.refits_scale and not blocks.is_whole
    together = _joint_grid(observer, weight.device)
    minimum = None if minimum is None else minimum.float()
    for expert, hessian in enumerate(hessians):
        rows = view.rows_of(expert)
        if hessian is not None and together is not None:
            target, zeros = _target(matrix[rows].float(), hessian)
            codes[rows], scale[rows], minima = _jointly(target, zeros, hessian, together, curvature)
            if minimum is not None:
                minimum[rows] = minima
        elif hessian is not None:
            target, zeros = _target(matrix[rows].float(), hessian)
            levels, own = blocks.of_rows(whole.levels, scale, rows)
            own_blocks = blocks.granularity.of(zeros.shape)
            own_minimum = None if minimum is None else minimum[rows]
            part = Landing(levels, own, own_blocks, whole.scale_dtype, refits)
            target, part = _above(target, zeros, grid.format, own_minimum, part)
            if curvature is None:
                codes[rows], refitted = feedback.round_with_feedback(target, hessian, part)
            else:
                known = hessian, part, curvature.bands, curvature.samples
                codes[rows], refitted = two_sided.round_for_output(target[0], *known)
            own.copy_(refitted)
        del hessian
    packed = _packed(codes, grid._replace(scale=scale), minimum, weight.dtype)
    steps = GPTQ if curvature is None else OUTPUT_AWARE, *basis.steps
    history = weights.history(observer, *steps, energy=energy)
    return weights.with_zeros_of(weight, PackedWeight(packed, view, history, basis))


def _joint_grid(observer: NonUniformObserverBase, device: torch.device) -> Grid | None:
    """None unless the scales are too coarse to refit, and the observer leaves them to a search."""
    spec = quantizer_of(observer).spec
    if spec.format.is_native or spec.clip_with_data != "mse":
        return None
    levels = torch.tensor(settings_of(observer)["levels"], dtype=torch.float32, device=device)
    return Grid(levels, None, spec.format)


def _jointly(
    target: Tensor,
    zeros: Tensor,
    hessian: feedback.Hessian,
    grid: Grid,
    curvature: Curvature | None,
) -> joint.Rounded:
    levels, _, format, _ = grid
    keeps = format.minima is None and zeros.any() and (levels == 0).any()
    blocks = format.granularity.of(zeros.shape)
    codes = torch.empty_like(zeros, dtype=torch.uint8)
    result = joint.Rounded(codes, *target.new_empty(2, *blocks.scale_shape))

    def round_rows(solver: joint.Solver, rows: Tensor, own: Tensor) -> Tensor:
        kept = zeros[rows] if keeps else None
        rounded = solver.round(own if kept is None else own.masked_fill(kept, 0), kept)
        for whole, part in zip(result, rounded, strict=True):
            whole[rows] = part
        return rounded.values(levels, solver.size)

    numbers = torch.arange(len(zeros), device=zeros.device).view(target.shape[:2])
    for which, (rows, own) in enumerate(zip(numbers, target, strict=True)):
        rounder = functools.partial(round_rows, joint.Solver(hessian, which, format, levels))
        if curvature is None:
            rounder(rows, own)
        else:
            two_sided.in_stages(own, curvature.bands, curvature.samples, rounder)
    return result


def _target(matrix: Tensor, hessian: feedback.Hessian) -> tuple[Tensor, Tensor]:
    """What to round, by groups, and which weights are zero."""
    # Pruned weights stay pruned, and dead channels dead.
    grouped, zeros = matrix.unflatten(0, (len(hessian.order), -1)), matrix == 0
    return hessian.corrected(grouped).masked_fill(zeros.view(grouped.shape), 0), zeros


def _above(
    target: Tensor, zeros: Tensor, format: Format, minimum: Tensor | None, landing: Landing
) -> tuple[Tensor, Landing]:
    """The target less any minima. Without them, a level of zero can keep the zeros."""
    if minimum is not None:
        return ops.above(target.flatten(0, 1), format, minimum).view_as(target), landing
    keeps = zeros.any() and (landing.levels == 0).any(-1).all()
    return target, dataclasses.replace(landing, zeros=zeros if keeps else None)


def _landing(observer: NonUniformObserverBase, matrix: Tensor) -> tuple[Grid, Landing]:
    levels, scale, format, _ = grid = weights.grid_for(observer, matrix)
    blocks, rule = format.granularity.of(matrix.shape), format.scales
    assert scale is not None
    if levels.dim() == 2 and blocks.axis != 0:
        raise ValueError("GPTQ takes a table for each output channel: use axis=0")
    is_per_column = blocks.axis == 1 and not blocks.has_groups
    # Scales under a wider one cannot move one at a time.
    moves = rule.dtype is not scales.E4M3 and rule.bits is None and not is_per_column
    refits = moves and quantizer_of(observer).spec.clip == "mse"
    return grid, Landing(levels, scale, blocks, rule.dtype, refits)


def _packed(codes: Tensor, grid: Any, minimum: Tensor | None, dtype: torch.dtype) -> PackedTensor:
    data = ops.pack(codes, code_bits(grid.levels.shape[-1]))
    grid = grid._replace(scale=grid.scale.double()) if dtype is torch.float64 else grid
    return from_codes(data, grid, minimum, codes.shape, dtype)
