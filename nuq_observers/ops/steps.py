"""The two operators of a training step."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from nuq_observers._kernels.loader import kernels_for
from nuq_observers._kernels.step import ABSMAX, COVER, FOLLOW, GIVEN, SAMPLE_HEADER, Prepared, Step
from nuq_observers._support import checks
from nuq_observers.formats import Blocks, Granularity, compute_dtype
from nuq_observers.ops.operators import laid_out, like
from nuq_observers.ops.registry import GRANULARITY, needs_dispatcher, operator

Form = tuple[torch.Size, torch.dtype, torch.device] | None
Three = tuple[Tensor, Tensor, Tensor]


def _forms(*tensors: Tensor | None) -> tuple[Form, ...]:
    return tuple([None if t is None else (t.shape, t.dtype, t.device) for t in tensors])


def _require(name: str, form: Form, like: Form, dtype: torch.dtype, *counts: int) -> None:
    """If the tensor is there, it is beside `like`, and has this dtype and one of these sizes."""
    assert like is not None
    if form is not None and (form[1:] != (dtype, like[2]) or form[0].numel() not in counts):
        raise ValueError(
            f"for values of the shape {tuple(like[0])}, {name} must be {counts[-1]} numbers of "
            f"{dtype} on {like[2]}, got {tuple(form[0])} of {form[1]} on {form[2]}"
        )


def _blocks(x: Form, table: torch.Size, granularity: Granularity) -> Blocks:
    assert x is not None
    checks.one_of("the dtype", x[1], checks.FLOAT_DTYPES)
    checks.table_size(table)
    if not x[0].numel():
        raise ValueError("a step needs values, and the tensor is empty")
    blocks = granularity.of(x[0])
    blocks.check(table)
    return blocks


@functools.lru_cache(maxsize=1024)
def _checked_step(
    forms: Any, rule: int, granularity: Granularity, scale_dtype: torch.dtype
) -> Blocks:
    x, levels, scale, absmax, log_gain, log_gaps, seed, sample, counts = forms
    checks.one_of("rule", rule, (GIVEN, FOLLOW, ABSMAX, COVER))
    checks.one_of("scale_dtype", scale_dtype, checks.SCALE_DTYPES)
    blocks, table = _blocks(x, levels[0], granularity), levels[0]
    scale_count = math.prod(blocks.scale_shape)
    if (rule <= FOLLOW and scale is None) or (rule == FOLLOW and absmax is None):
        raise ValueError("the rule needs a fitted scale, and to follow, a fitted absmax")
    _require("levels", levels, x, torch.float32, table.numel())
    _require("the scale", scale, x, compute_dtype(x[1]), scale_count)
    _require("the absmax", absmax, x, compute_dtype(x[1]), scale_count)
    _require("log_gain", log_gain, x, torch.float32, 1, scale_count)
    _require("log_gaps", log_gaps, x, torch.float32, table[:-1].numel() * (table[-1] - 1))
    _require("the seed", seed, x, torch.int64, 1)
    _require("the counts", counts, x, torch.int64, 2)
    if sample is not None:
        _require("the sample", sample, x, torch.float32, sample[0].numel())
        if counts is None or len(sample[0]) != 3 or sample[0][2] <= SAMPLE_HEADER:
            raise ValueError(f"a sample needs counts, and rows of more than {SAMPLE_HEADER}")
    return blocks


def step_results(
    x: Tensor, table: tuple[int, ...], granularity: Granularity, rounds: bool
) -> Three:
    """Empty tensors of the shapes that `step` returns."""
    return (
        torch.empty_like(x) if rounds else x.new_empty(0),
        x.new_empty((2, *table), dtype=torch.float32),
        x.new_empty(granularity.of(x.shape).scale_shape, dtype=compute_dtype(x.dtype)),
    )


@operator(
    "step(Tensor x, Tensor levels, Tensor? scale, Tensor? absmax, Tensor? log_gain, "
    "Tensor? log_gaps, Tensor? seed, Tensor(a!)? sample, Tensor(b!)? counts, int rule, "
    f"ScalarType scale_dtype, bool rounds, {GRANULARITY}) -> (Tensor, Tensor, Tensor)",
    lambda x, levels, *others: step_results(x, levels.shape, others[-1], others[-2]),
)
def step(x: Tensor, *arguments: Any) -> Three:
    """Records a sample, finds the levels and scales in use, and rounds onto them.

    It takes the members of a `Step`, and then the granularity. It returns the rounded
    values, the tables stacked on their slopes, and the scales.
    """
    job = Step._make(arguments[:-1])
    blocks, run = _checked(x, job, arguments[-1]), kernels_for(x.device).step
    if x.is_contiguous():
        return run(x, blocks, job)
    (ordered,), blocks = laid_out(blocks, in_order := job.seed is not None, x)
    out, tables, scale = run(ordered, blocks, job)
    return like(x, out, blocks, in_order) if job.rounds else out, tables, scale


def _checked(x: Tensor, job: Step, granularity: Granularity) -> Blocks:
    tensors = job[:-3]
    if not all(t is None or t.is_contiguous() for t in tensors):
        raise ValueError("a step's levels, scales, parameters and sample must be contiguous")
    return _checked_step(_forms(x, *tensors), job.rule, granularity, job.scale_dtype)


class RepeatedStep:
    """`step`, for a caller whose tensors stay the same. It checks and packs their addresses once.

    On a small tensor that work would take longer than the kernel.
    """

    _last: tuple[Any, Prepared, list[Any]] | None = None

    def __call__(self, x: Tensor, job: Step, granularity: Granularity) -> Three:
        if needs_dispatcher((x,)) or not x.is_contiguous():
            return step(x, *job, granularity)
        kernels, last = kernels_for(x.device), self._last
        tensors = [t for t in (*job[:5], job.sample, job.counts) if t is not None]
        key = x.shape, x.dtype, x.device, kernels, job[-3:], [t.data_ptr() for t in tensors]
        if last is None or last[0] != key:
            blocks = _checked(x, job, granularity)
            if needs_dispatcher(job):
                return step(x, *job, granularity)
            # While their memory is held, no other tensor can come to have one of these addresses.
            memory = [t.untyped_storage() for t in tensors]
            last = self._last = key, kernels.prepare_step(x.dtype, blocks, job), memory
        return last[1](x, job.seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return RepeatedStep, ()


@functools.lru_cache(maxsize=1024)
def _checked_gradients(
    forms: Any, granularity: Granularity, masks: bool, gain_count: int
) -> Blocks:
    x, gradient, tables, scale, seed = forms
    blocks = _blocks(x, tables[0][1:], granularity)
    scale_count = math.prod(blocks.scale_shape)
    if gradient != x:
        raise ValueError("the gradient must have the shape, dtype and device of x")
    if gain_count not in ((0, 1, scale_count) if masks else (0,)):
        raise ValueError(f"gains need the mask, and one for all scales or each, got {gain_count}")
    _require("the tables", tables, x, torch.float32, 2 * tables[0][1:].numel())
    _require("the scale", scale, x, compute_dtype(x[1]), scale_count)
    _require("the seed", seed, x, torch.int64, 1)
    return blocks


def _empty_gradients(x: Tensor, gradient: Tensor, tables: Tensor, *others: Any) -> Three:
    masks, gain_count, of_gaps, _ = others[-4:]
    return (
        torch.empty_like(x) if masks else x.new_empty(0),
        tables.new_empty(gain_count),
        tables.new_empty(math.prod(tables.shape[1:-1]) * (tables.shape[-1] - 1) * of_gaps),
    )


@operator(
    "step_gradients(Tensor x, Tensor gradient, Tensor tables, Tensor scale, Tensor? seed, "
    f"{GRANULARITY}, bool masks, int gain_count, bool of_gaps, SymInt values) "
    "-> (Tensor, Tensor, Tensor)",
    _empty_gradients,
)
def step_gradients(
    x: Tensor,
    gradient: Tensor,
    tables: Tensor,
    scale: Tensor,
    seed: Tensor | None,
    granularity: Granularity,
    masks: bool,
    gain_count: int,
    of_gaps: bool,
    values: int,
) -> Three:
    """The gradients of `x`, the gains and the gaps, from what `step` returned. The last are flat.

    Args:
        values: how many LSQ counts, over all gains.
    """
    forms = _forms(x, gradient, tables, scale, seed)
    blocks = _checked_gradients(forms, granularity, masks, gain_count)
    run, in_order = kernels_for(x.device).step_gradients, seed is not None
    wanted: Any = masks, gain_count, of_gaps, values / max(gain_count, 1)
    grid: Any = tables.contiguous(), scale.contiguous(), seed
    if x.is_contiguous():
        return run(x, gradient.contiguous(), blocks, *grid, *wanted)
    (gradient, ordered), blocks = laid_out(blocks, in_order, gradient, x)
    masked, gains, gaps = run(ordered, gradient, blocks, *grid, *wanted)
    return like(x, masked, blocks, in_order) if masks else masked, gains, gaps
