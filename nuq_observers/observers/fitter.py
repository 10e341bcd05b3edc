"""From statistics to levels and scales. Nothing here keeps state."""

import math

import numpy as np
import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import step
from nuq_observers.fit import channels, clipping, integers
from nuq_observers.fit.distribution import Distribution
from nuq_observers.formats import Blocks, scales
from nuq_observers.observers.grid import Fit
from nuq_observers.observers.options import Spec
from nuq_observers.observers.placement import FITTED, FIXED, USERS, Hook, Placed, Request, is_pruned
from nuq_observers.observers.statistics import Statistics

_NEARLY_ALL = 0.99
# The microscaling rule leaves a block's largest value between 1 and 2. Fitted levels end here.
_TOP_OF_OCTAVE = 1.75


def fit(
    spec: Spec,
    known: Statistics,
    hook: Hook,
    previous: Fit | None = None,
    weight: Tensor | None = None,
    importance: Tensor | None = None,
) -> tuple[Fit, bool]:
    """The fit, and whether it puts nearly all values on one level.

    Args:
        previous: makes the fit a quick one that starts there.
        weight: what was recorded, if it was a weight.
        importance: how much each of its values' errors counts.
    """
    assert known.range is not None
    signed, is_collapsed = known.is_signed(spec), False
    starts = None if previous is None else previous.levels.cpu().numpy() * previous.stretch
    zeros = weight is not None and weight.dim() == 2 and is_pruned(weight)
    if known.channels is None:
        recorded = Distribution.of(known.summary)
        levels, stretch, source = _place(spec, recorded, signed, hook, starts, zeros)
        is_collapsed = _is_collapsed(recorded, levels * np.float64(stretch))
    else:
        distributions = channels.distributions(known.channels, known.range.shape[1])
        each = [
            _place(spec, data, signed, hook, None if starts is None else starts[channel], zeros)
            for channel, data in enumerate(distributions)
        ]
        stretched = (table * np.float64(factor or 1) for table, factor, _ in each)
        tables = [np.unique(table.astype(np.float32)) for table in stretched]
        levels, stretch, source = channels.stack_tables(tables), 1.0, each[0].source
    if spec.format.scales.dtype is scales.E8M0 and source is not FIXED and not spec.is_whole:
        levels, stretch = levels * np.float32(_TOP_OF_OCTAVE), stretch / _TOP_OF_OCTAVE
    table = torch.from_numpy(levels).to(known.range.device)
    if weight is None:
        scale = None if spec.has_groups else _static_scale(spec, known, table, stretch, source)
        return Fit(table, scale, None, stretch), is_collapsed

    low, high = ops.block_range(weight, spec.granularity)
    if spec.is_whole:
        scale = _static_scale(spec, known, table, stretch, source)
    elif source is USERS and spec.clip != "mse" and not spec.scales_by_rule:
        blocks = spec.granularity.of(weight.shape)
        reachable = low.clamp(min=0) if spec.signed is False else low
        unit = clipping.block_unit(weight, blocks, reachable, high, spec.clip, known.flips(spec))
        scale = spec.format.scales.round(unit * stretch)
    else:
        scale = scale_for(spec, weight, table, known.flips(spec), spec.stochastic, importance)
    return Fit(table, scale, scales.magnitude(low, high), stretch), is_collapsed


def scale_for(
    spec: Spec, x: Tensor, levels: Tensor, flip: bool, cover: bool, importance: Tensor | None = None
) -> Tensor:
    """Each block's scale, from its own values."""
    options = {"signed": spec.signed is not False, "flip": flip, "cover": cover}
    return clipping.choose_scale(
        x, levels, spec.format, spec.clip, importance=importance, **options
    )


def learned_scale(
    spec: Spec, x: Tensor | None, levels: Tensor, scale: Tensor, log_gain: Tensor
) -> Tensor:
    """`scale` times the gain, in plain operators, with the gradient that the fused step gives it.

    `x` is what it will round, if that is known.
    """
    if x is not None and log_gain.requires_grad and torch.is_grad_enabled():
        fixed, blocks = log_gain.detach(), spec.granularity.of(x.shape)
        used = spec.format.scales.round(step.gained(scale, fixed))
        each = lsq_count(x, spec.is_weight) / fixed.numel()
        factor = step.lsq_factor(levels, used, blocks, fixed.numel(), each)
        log_gain = fixed + (log_gain - fixed) * factor.float()
    return spec.format.scales.round_through(step.gained(scale, log_gain))


def lsq_count(x: Tensor, is_weight: bool) -> int:
    """LSQ counts the values of a weight, or the features of one sample."""
    return x.numel() if is_weight or x.dim() < 2 else x.numel() // x.shape[0]


def placed_again(spec: Spec, mean: Fit, hook: Hook) -> Fit:
    """A mean of fits with its levels on the fixed table, if the observer has one."""
    if mean.levels.dim() == 2:
        return mean
    points = mean.levels.cpu().double().numpy()
    request = Request(spec, Distribution(points, np.ones(len(points))), -points[0] > points[-1] / 2)
    placed = request.ask(hook)
    if placed.source is FIXED:
        return mean._replace(levels=torch.from_numpy(placed.table))
    if spec.level_bits is not None:
        return mean._replace(levels=torch.from_numpy(integers.restricted(points, spec.level_bits)))
    return mean


def _place(
    spec: Spec,
    data: Distribution,
    signed: bool,
    hook: Hook,
    previous: np.ndarray | None,
    zeros: bool,
) -> Placed:
    if spec.signed is False and data.low < 0:
        data = data.clamped(0, math.inf)
    if spec.clip != "mse" and not spec.is_whole:
        data = data.clamped(-1, 1)
    elif isinstance(spec.clip, float):
        limit = data.magnitude_quantile(spec.clip / 100) or data.reach
        data = data.clamped(-limit, limit)
    return Request(spec, data, signed, previous, zeros).ask(hook)


def _static_scale(
    spec: Spec, known: Statistics, levels: Tensor, stretch: float, source: str
) -> Tensor:
    low, high = known.reachable_range(spec)
    if spec.clip == "max" and (source is FIXED or (source is FITTED and not spec.is_whole)):
        blocks, dtype = Blocks(low.shape, 0 if low.dim() else None), spec.format.scales.dtype
        return scales.scale_from_range(low, high, levels, blocks, dtype, spec.stochastic)
    unit = torch.ones_like(low) if known.unit is None else known.unit.to(low)
    return spec.format.scales.round(unit * stretch)


def _is_collapsed(data: Distribution, levels: np.ndarray) -> bool:
    if len(levels) == 2:
        return False
    counted = (data.points != 0) & (data.weights > 0)
    levels = np.sort(levels)
    cells = np.searchsorted((levels[:-1] + levels[1:]) / 2, data.points[counted])
    mass = np.bincount(cells, data.weights[counted], len(levels))
    points_on_fullest = (cells == mass.argmax()).sum()
    return bool(mass.max() > _NEARLY_ALL * mass.sum() and points_on_fullest > len(levels))
