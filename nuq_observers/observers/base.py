"""The observer that every method shares: it records data, and turns it into levels and scales."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from nuq_observers import _checks, _ranks, ops
from nuq_observers._kernels import scales
from nuq_observers._kernels.blocks import Blocks
from nuq_observers.fit import channels, methods
from nuq_observers.fit.distribution import Distribution
from nuq_observers.observers import clipping, state
from nuq_observers.observers.recorder import Recorder, statistics_mode
from nuq_observers.summary import Summary

# With this share of exact zeros in the data, zero becomes a level.
_MANY_ZEROS = 0.01
_NEARLY_ALL = 0.99
# The microscaling rule leaves a block's largest value between 1 and 2. Fitted levels end here.
_TOP_OF_OCTAVE = 1.75


def as_matrix(weight: Tensor) -> Tensor:
    return weight.flatten(1) if weight.dim() > 2 else weight


class NonUniformObserverBase(Recorder):
    """Watches tensors pass, unchanged, and learns where the levels belong.

    NaN, infinities and attention masks are left out, counted in `left_out`, and warned of once.

    Args:
        bits: 1 to 8, the sign included.
        signed: None is unsigned if nothing negative was seen.
        axis: a scale for each channel along this dimension.
        group_size: a scale for each group along the last dimension.
        per_channel_levels: a table for each channel along `axis`, which is then 0 by default.
        scale_dtype: None is bfloat16 with `group_size`, and otherwise float32.
        clip: "max" (the largest magnitude), "mse" or a percentile of the magnitudes, such as 99.9.
            None takes what measures best for the granularity.
        rounding: "nearest", or "stochastic" in training.
        momentum: None accumulates. Otherwise, the weight of the newest batch.
        role: a "weight" is seen as (output channels, the rest), and only its latest value counts.
            An "activation" accumulates, and its group scales are computed on each call. The flows
            set this. None takes an `nn.Parameter` for a weight, and all else for an activation.
        dtype: the tag that torch.ao's flows read. It does not affect the levels.
    """

    # Whether the levels follow the data, rather than come from a table.
    _fits_levels = False
    _warned_of_collapse = False

    def forward(self, x: Tensor) -> Tensor:
        _checks.float_tensor("the observed tensor", x)
        if isinstance(x, nn.Parameter):
            self._assume_role("weight")
        if x.numel():
            with statistics_mode():
                if self._is_weight:
                    self._fit_weight(as_matrix(x.detach()))
                else:
                    self._assume_role("activation")
                    self._record(x.detach())
        return x

    def calculate_levels(self) -> tuple[Tensor, Tensor | None]:
        """``(levels, scale)``, to pass to `fake_quantize` with this observer's granularity.

        The scale is None for an activation's groups, whose scales are computed on each call.
        """
        with statistics_mode():
            levels, scale = self._held() if self._is_weight else self._fit()[:2]
            return levels.clone(), None if scale is None else scale.clone()

    # What a method provides

    def _place_levels(self, data: Distribution, signed: bool, pins: list[float]) -> np.ndarray:
        """A fixed table, or levels in the units of `data` that include `pins`."""
        raise NotImplementedError

    # Fitting

    def _fit(self) -> tuple[Tensor, Tensor | None, float]:
        """Levels for what has been recorded, the scales if they are static, and the stretch."""
        if self._is_weight or not _ranks.are_several():
            return self._fit_state()
        own = self._state
        self._state = own.merged_across_ranks(self._name, isinstance(self._clip, float))
        try:
            return self._fit_state()
        finally:
            self._state = own

    def _fit_state(self) -> tuple[Tensor, Tensor | None, float]:
        known = self._state
        if known.summary.is_empty or known.range is None:
            raise self._too_early()
        recorded = Distribution.of(known.summary)
        if known.channels is None:
            levels, stretch = self._fit_table(recorded)
            self._check_spread(recorded, levels * np.float64(stretch))
        else:
            each = map(
                self._fit_table, channels.distributions(known.channels, known.range.shape[1])
            )
            tables = [
                np.unique((table * np.float64(factor)).astype(np.float32)) for table, factor in each
            ]
            levels, stretch = channels.stack_tables(tables), 1.0
        if self.scale_dtype is scales.E8M0 and self._fits_levels and not self._is_whole:
            levels, stretch = levels * np.float32(_TOP_OF_OCTAVE), stretch / _TOP_OF_OCTAVE
        table = torch.from_numpy(levels).to(known.range.device)
        return table, self._static_scale(table, stretch), stretch

    def _fit_table(self, data: Distribution) -> tuple[np.ndarray, float]:
        clip = self._clip
        if self._options.signed is False and data.low < 0:
            data = data.clamped(0, math.inf)
        if clip != "mse" and not self._is_whole:
            data = data.clamped(-1, 1)
        elif isinstance(clip, float):
            limit = data.magnitude_quantile(clip / 100) or data.reach
            data = data.clamped(-limit, limit)
        levels, stretch = self._normalise(
            self._place_levels(data, self._signed, self._pins(data)), data
        )
        return levels, stretch or float(self._options.per_channel_levels)

    def _pins(self, data: Distribution) -> list[float]:
        flipped = self._is_weight and self._flips and not self._is_whole
        pins = [0.0] if data.zero_share >= _MANY_ZEROS else []
        if self._clip != "mse":
            # The largest weights matter far more to a model than their share of the error says.
            pins += (
                [data.high]
                if flipped
                else [e for e in (data.high, data.low) if abs(e) == data.reach]
            )
            if flipped and self._fits_levels:
                pins.append(0.0)
        return pins

    def _normalise(self, table: np.ndarray, data: Distribution) -> tuple[np.ndarray, float]:
        """The levels to store, and the factor that takes them to the units of `data`."""
        extent, stochastic = float(abs(table).max()), self._options.stochastic
        if self._fits_levels:
            if self._is_whole:  # Here the stretch is the scale, so the levels absorb its rounding.
                extent = float(scales.round_scale(torch.tensor(extent), self.scale_dtype, up=True))
            return np.unique(table / np.float32(extent)), extent
        if self._clip != "mse":
            return table, data.reach / extent
        stretch, error = methods.best_stretch(data, table, stochastic)
        if self._flips:
            flipped, flipped_error = methods.best_stretch(data, -table[::-1], stochastic)
            stretch = -flipped if flipped_error < error else stretch
        return table, stretch

    def _static_scale(self, levels: Tensor, stretch: float) -> Tensor | None:
        if self.group_size is not None:
            return None
        low, high = self._reachable_range()
        if self._clip == "max" and not (self._fits_levels and self._is_whole):
            blocks, cover = (
                Blocks(low.shape, 0 if low.dim() else None, None),
                self._options.stochastic,
            )
            return scales.scale_from_range(low, high, levels, blocks, self.scale_dtype, cover)
        unit = torch.ones_like(low) if self._state.unit is None else self._state.unit.to(low)
        return scales.round_scale(unit * stretch, self.scale_dtype)

    def _fit_weight(self, weight: Tensor, importance: Tensor | None = None) -> None:
        """`importance` says how much each value's error counts."""
        old = self._state
        fresh = state.State(
            Summary(old.summary.mantissa_bits), "weight", old.steps, 0, old.left_out
        )
        fresh.calibrated, self._state = importance is not None, fresh
        self._move(weight.device)
        try:
            self._record(weight, importance=importance)
            fresh.levels, fresh.scale, fresh.stretch = self._fit()
        except Exception:
            self._state = old
            raise
        if not self._is_whole:
            fresh.scale = self._scale_for(weight, fresh.levels, importance=importance)
        assert fresh.scale is not None
        fresh.fitted_scale, fresh.fitted_reach = fresh.scale.clone(), self._reach(weight)

    def _follow_weight(self, weight: Tensor) -> None:
        """Keeps the levels, and moves each scale in proportion to its block's largest magnitude."""
        known, (levels, _) = self._state, self._held(weight.device)
        assert known.fitted_scale is not None and known.fitted_reach is not None
        by_rule = self._options.stochastic or (self.scale_dtype.itemsize == 1 and not known.adopted)
        if self._clip == "max" and by_rule:
            known.scale = self._scale_for(weight, levels)
            return
        reach = self._reach(weight)
        before, scale = known.fitted_reach.to(reach), known.fitted_scale.to(reach)
        moved = torch.where(before > 0, scale * (reach / before), reach / levels.abs().max())
        known.scale = scales.round_scale(moved, self.scale_dtype)

    def _reach(self, weight: Tensor) -> Tensor:
        return scales.magnitude(*ops.block_range(weight, self.axis, self.group_size))

    def _scale_for(
        self,
        x: Tensor,
        levels: Tensor,
        stochastic: bool | None = None,
        importance: Tensor | None = None,
    ) -> Tensor:
        return clipping.choose_scale(
            *(x, levels, Blocks(x.shape, self.axis, self.group_size), self._clip, self.scale_dtype),
            signed=self._options.signed is not False,
            flip=self._is_weight and self._flips,
            cover=self._options.stochastic if stochastic is None else stochastic,
            importance=importance,
        )

    def _held(self, device: torch.device | None = None) -> tuple[Tensor, Tensor | None]:
        """The fit in use. There is a new one only after `_state.levels` has been cleared."""
        known = self._state
        if known.levels is None:
            with statistics_mode():
                known.levels, known.scale, known.stretch = self._fit()
        if device is not None and known.levels.device != device:
            self._move(device)
        return known.levels, known.scale

    # Messages

    def _too_early(self) -> RuntimeError:
        what = "only NaN, infinite or mask values" if self._state.seen else "no data"
        return RuntimeError(
            f"{self._name} has seen {what}. Run calibration or training batches through it with "
            "its observer enabled, or leave the layer float with skip=."
        )

    def _check_spread(self, data: Distribution, levels: np.ndarray) -> None:
        if self._warned_of_collapse or len(levels) == 2:
            return
        counted = (data.points != 0) & (data.weights > 0)
        levels = np.sort(levels)
        cells = np.searchsorted((levels[:-1] + levels[1:]) / 2, data.points[counted])
        mass = np.bincount(cells, data.weights[counted], len(levels))
        if mass.max() > _NEARLY_ALL * mass.sum() and (cells == mass.argmax()).sum() > len(levels):
            self._warned_of_collapse = True
            self._warn(
                "puts nearly all values on one level, most likely because of outliers. "
                "Try a percentile clip, groups, or OptimalObserver."
            )
