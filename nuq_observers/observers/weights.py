"""The quantizer of a weight: only its latest value counts, and its scales follow it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import step
from nuq_observers._support import checks
from nuq_observers._support.tracing import is_recomputing, statistics_mode
from nuq_observers.formats import Grid
from nuq_observers.observers import fitter, teams
from nuq_observers.observers.grid import (
    FOLLOWING,
    NARROW_DTYPES,
    PINNED,
    UNANCHORED,
    Fit,
    narrowness,
)
from nuq_observers.observers.modes import NOTHING_LEARNED, Learned, Mode
from nuq_observers.observers.quantizer import Quantizer
from nuq_observers.observers.statistics import Statistics


def as_matrix(weight: Tensor) -> Tensor:
    return weight.flatten(1) if weight.dim() > 2 else weight


def normalised(weight: Tensor) -> Tensor:
    """APoT's weight normalisation: zero mean and unit variance over the whole tensor."""
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    deviation, mean = torch.std_mean(wide, correction=0)
    return ((wide - mean) / deviation.where(deviation > 0, 1)).to(weight.dtype)


class WeightQuantizer(Quantizer):
    """It takes weights as matrices.

    Attributes:
        latest_scale, trained_scale: those of the last call, and of the last call in training.
    """

    latest_scale: Tensor | None = None
    trained_scale: Tensor | None = None

    def expect(self, shape: Sequence[int]) -> None:
        self.spec.format.check(shape)
        blocks = self.spec.granularity.of(shape)
        tables = (shape[blocks.axis or 0],) if self.spec.per_channel_levels else ()
        self.stored.reshape(tables, blocks.scale_shape)

    def observe(self, x: Tensor, importance: Tensor | None = None, has_data: bool = False) -> None:
        """`importance` says how much each value's error counts."""
        if self.spec.bits > checks.MAX_BITS:  # Only the range is of use, and a fit would refuse.
            self.record(x, self.statistics)
            self.collect_left_out()
            return
        if has_data:
            self.spec = self.spec.with_data()
        self._write(self._fit_to(x, importance=importance))

    def observed_grid(self) -> Grid:
        checks.bits(self.spec.bits)
        return self.grid()

    def settle(self, proposals: list[Any]) -> None:
        fit, status = proposals[0]
        self.stored.release()
        self._write(fit, **status)

    def switch(self, mode: Mode) -> None:
        super().switch(mode)
        if mode.observing and self.stored.status.anchor == PINNED:
            self.stored.mark(anchor=FOLLOWING)

    def as_trained(self, weight: Tensor) -> Tensor:
        dtype = self.trained_dtype(weight)
        return weight if dtype is weight.dtype else weight.to(dtype).to(weight.dtype)

    def trained_dtype(self, weight: Tensor) -> torch.dtype:
        """What training saw of the weight. FSDP2's mixed precision shows it a narrower copy."""
        dtype = NARROW_DTYPES[int(self.stored.status.narrow_weight)]
        return weight.dtype if dtype is None or weight.dtype.itemsize == 2 else dtype

    def _fit_to(self, weight: Tensor, quick: bool = False, importance: Tensor | None = None) -> Fit:
        self.spec.format.check(weight.shape)
        weight = ops.above_minima(weight.detach(), self.spec.format)
        known = Statistics.empty(self.spec)
        self.record(weight, known, importance=importance)
        self.collect_left_out(known.summary.take_left_out())
        known.summary.to(torch.device("cpu")).compact()
        fit = self._fit(known, quick, weight=weight, importance=importance)
        known.channels = None
        self.statistics = known.on_host()  # Plots and `min_val` still read them.
        return fit

    def _write(self, fit: Fit, **status: float) -> None:
        self.stored.write(fit, **{"anchor": FOLLOWING, **status})
        self._forget_own_fit()

    def _forget_own_fit(self) -> None:
        self.latest_scale = self.trained_scale = None

    def _calibrate(self, x: Tensor, mode: Mode) -> None:
        if not self.stored.exists:
            self._write(self._fit_to(x))

    def _train(self, x: Tensor, mode: Mode, due: bool) -> None:
        stored = self.stored
        is_first = not stored.exists or (mode.quantizing and not stored.status.trained)
        if not due and (not is_first or self.proposal is not None):
            return
        status = {"trained": max(stored.status.trained, mode.quantizing), "anchor": FOLLOWING}
        with statistics_mode():
            fit = self._fit_to(x, quick=True)
            if teams.current() is None:
                self._write(fit, **status)
                return
            self.proposal = fit, {**status, "narrow_weight": narrowness(x.dtype)}
            if is_first:
                stored.hold(fit)

    def _from_average(self, x: Tensor | None, learned: Learned) -> Fit:
        """Scales may change their sign at a refit, so their mean is of no use if there were any."""
        status = self.stored.status
        if x is None or status.adopted or any(p is not None for p in learned):
            return super()._from_average(x, learned)
        self.stored.mark(anchor=FOLLOWING)
        return self._fit_to(self.as_trained(x))

    def _before_rounding(self, x: Tensor, mode: Mode, learned: Learned) -> Tensor:
        stored = self.stored
        status = stored.status
        if not mode.training:
            x = self.as_trained(x)
        elif status.narrow_weight != narrowness(x.dtype):
            stored.mark(narrow_weight=narrowness(x.dtype))
        anchor = FOLLOWING if mode.observing else PINNED
        moves = status.anchor == UNANCHORED or (status.anchor, anchor) == (FOLLOWING, PINNED)
        if moves and learned.log_gain is None and stored.aside is None and not is_recomputing():
            with statistics_mode():
                scale, absmax = self.traced_grid(x, mode, learned).scale, self.absmax_of(x)
                stored.write(stored.fit()._replace(scale=scale, absmax=absmax), anchor=anchor)
        return x

    def _after_rounding(self, scale: Tensor, mode: Mode) -> None:
        if is_recomputing():
            return
        self.latest_scale = scale
        if mode.training:
            self.trained_scale = scale

    def _scale_rule(
        self, x: Tensor | None, mode: Mode, learned: Learned
    ) -> tuple[int, Tensor | None]:
        spec, status = self.spec, self.stored.status
        if status.anchor != FOLLOWING:
            return step.GIVEN, None
        if learned.log_gain is not None:
            if x is None or status.trained or status.adopted:
                return step.GIVEN, None
            # Until its training begins, a learned scale follows the weight like any other.
            return step.GIVEN, self.traced_grid(x, mode, NOTHING_LEARNED).scale
        if x is None:
            latest = self.latest_scale
            return step.GIVEN, None if latest is None else latest.detach().to(self.stored.device)
        if not spec.scales_by_rule or (status.adopted and not spec.stochastic):
            return step.FOLLOW, None
        if not spec.may_flip and spec.signed is not False:
            return step.COVER if spec.stochastic else step.ABSMAX, None
        levels, flip = self.stored.fit().levels, spec.may_flip and spec.signed is not False
        return step.GIVEN, fitter.scale_for(spec, x, levels, flip, spec.stochastic)
