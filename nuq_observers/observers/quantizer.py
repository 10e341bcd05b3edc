"""The owner of everything that an observer or a FakeQuantize learns."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import step
from nuq_observers._kernels.step import Step
from nuq_observers._support import checks
from nuq_observers._support.tracing import is_capturing, is_recomputing, statistics_mode
from nuq_observers.fit.schedule import is_due
from nuq_observers.formats import Grid, compute_dtype, scales
from nuq_observers.observers import fitter, teams
from nuq_observers.observers.grid import NARROW_DTYPES, Fit, StoredFit, narrowness
from nuq_observers.observers.modes import NOTHING_LEARNED, Learned, Mode, Phase
from nuq_observers.observers.options import Spec
from nuq_observers.observers.recomputation import CallLog
from nuq_observers.observers.sample import Sample
from nuq_observers.observers.statistics import ChannelCountError, NoDataError, Statistics

_EVALUATING = Mode(training=False, observing=True, quantizing=True, refit_every=None)


class Quantizer:
    """A spec, statistics and a fit, and the phase that decides what a call does to them.

    `WeightQuantizer` and `InputQuantizer` add what differs between the two roles.

    Attributes:
        role: None until the first tensor or a flow tells.
        steps: calls in training.
        passes: those of a DDP wrapper in training, which counts them in its first quantizer.
        is_stale: whether the statistics hold batches that the next use must fit.
        proposal: a refit that waits for the other ranks.
    """

    def __init__(self, observer: Any, spec: Spec, role: str | None, stored: StoredFit) -> None:
        self.spec, self.role, self.stored = spec, role, stored
        self.statistics = Statistics.empty(spec)
        self.layer: str | None = None
        self.steps = self.passes = self.left_out = 0
        self.is_stale = self.is_recalibrating = self.warned_of_collapse = False
        self.proposal: Any = None
        self._was_training: bool | None = None
        self.calls = CallLog()
        self._step = ops.RepeatedStep()
        self.belong_to(observer)

    def belong_to(self, observer: Any) -> None:
        # In a cycle, each of a large model's observers would hold its scales for too long.
        self._observer, self._lock = weakref.ref(observer), threading.RLock()
        self._class_name = type(observer).__name__

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_observer": None, "_lock": None}

    @property
    def observer(self) -> Any:
        return self._observer and self._observer()

    # What each role provides

    def observe(self, x: Tensor) -> None:
        """Takes in every value of `x`."""
        raise NotImplementedError

    def expect(self, shape: Sequence[int]) -> None:
        """Gives the state its final shapes, for tensors of this one."""
        raise NotImplementedError

    def observed_grid(self) -> Grid:
        """What the observer's `calculate_levels` returns."""
        raise NotImplementedError

    def settle(self, proposals: list[Any]) -> None:
        """Refits from what the ranks have proposed."""
        raise NotImplementedError

    def known(self) -> Statistics:
        """The statistics, with the batches that wait to enter them. It changes nothing."""
        return self.statistics

    def _calibrate(self, x: Tensor, mode: Mode) -> None:
        raise NotImplementedError

    def _train(self, x: Tensor, mode: Mode, due: bool) -> Sample | None:
        """Does a training step's work on the host, and returns the sample that it is to add to."""
        raise NotImplementedError

    def _scale_rule(
        self, x: Tensor | None, mode: Mode, learned: Learned
    ) -> tuple[int, Tensor | None]:
        """A rule of the step, and the scales if they are given and not the fitted ones."""
        raise NotImplementedError

    def _from_average(self, x: Tensor | None, learned: Learned) -> Fit:
        return fitter.placed_again(self.spec, self.stored.mean(), self.observer.place_levels)

    def _trains_in_eval(self, mode: Mode) -> bool:
        return False

    def _refit_if_stale(self) -> None:
        pass

    def _before_rounding(self, x: Tensor, mode: Mode, learned: Learned) -> Tensor:
        return x

    def _after_rounding(self, scale: Tensor, mode: Mode) -> None:
        pass

    # A call

    @property
    def is_trained(self) -> bool:
        return self.steps > 0 or self.stored.status.trained > 0

    @property
    def needs_fit(self) -> bool:
        """Whether the next training step must fit, whatever the schedule says."""
        return self.proposal is None and (self.is_stale or not self.stored.status.trained)

    def phase(self, mode: Mode, learned: Learned) -> Phase:
        if self.is_recalibrating:
            return Phase.CALIBRATING
        if not mode.observing or (not mode.training and self.is_trained):
            return Phase.FROZEN
        status = self.stored.status
        learns = learned.log_gain is not None or learned.log_gaps is not None
        if status.adopted or (learns and status.trained):
            return Phase.LEARNING
        return Phase.TRAINING if mode.training else Phase.CALIBRATING

    def masks(self, learned: Learned) -> bool:
        """Whether clipped values get no gradient."""
        spec = self.spec
        return learned.log_gain is not None if spec.is_weight else not spec.has_groups

    def step(
        self, x: Tensor, mode: Mode, learned: Learned, seed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """One call, without gradients: what `ops.step` returns, or None if it does not round."""
        stored = self.stored
        if x.device != stored.device:
            self.move(x.device)
        if is_recomputing():  # Activation checkpointing must meet the same levels again.
            with stored.as_of(self.calls.repeat()):
                return self._round(x, mode, learned, seed, None)
        if self._must_look(mode) and not is_capturing(x):
            self.refresh()
        self._was_training = mode.training
        if stored.is_averaged and (stored.aside is None or mode.training):
            with statistics_mode():
                (stored.write if mode.training else stored.hold)(self._from_average(x, learned))
        trains = mode.training or self._trains_in_eval(mode)
        phase = self.phase(
            mode if trains == mode.training else mode._replace(training=True), learned
        )
        sample, team = None, teams.current()
        calibrates = phase is Phase.CALIBRATING and not self.spec.is_weight
        if is_capturing(x) and (phase is Phase.TRAINING or calibrates):
            raise RuntimeError(
                f"a CUDA graph would never refit the levels of {self.name}. Train for some steps "
                "and apply torch.ao.quantization.disable_observer, or use learn_scale=True, or "
                "torch.compile(mode='reduce-overhead'), which leaves the refits outside its graphs."
            )
        if phase is Phase.TRAINING and team is not None and not team.settles and self.needs_fit:
            phase = Phase.CALIBRATING
        if phase is Phase.CALIBRATING:
            with self._lock:
                with statistics_mode():
                    self._calibrate(x, mode)
                return self._round(x, mode, learned, seed, None)
        if phase is Phase.TRAINING:
            sample = self._train(x, mode, self._is_due(mode))
        if trains and mode.observing:
            self.steps += 1
        return self._round(x, mode, learned, seed, sample)

    def _is_due(self, mode: Mode) -> bool:
        every, team = mode.refit_every, teams.current()
        return is_due(self.steps, every) if team is None else every in team.due

    def _must_look(self, mode: Mode) -> bool:
        """Whether the buffers may hold another's fit. Looking makes the host wait for a GPU."""
        stored = self.stored
        if mode.training != self._was_training or stored.padded()[0].dtype is not torch.float32:
            return True
        if not mode.training:
            may_differ = (mode.observing or stored.is_averaged) and not stored.is_sealed
            return may_differ or stored.was_written_to
        team = teams.current()
        return stored.was_written_to if team is None else team.rereads

    def _round(
        self, x: Tensor, mode: Mode, learned: Learned, seed: Tensor | None, sample: Sample | None
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        if not mode.quantizing:
            return None
        if self.is_stale and self.proposal is None:
            self._refit_if_stale()
        if not self.stored.exists:
            raise self.too_early()
        if self.is_recalibrating:  # What was learned belongs to the fit that is replaced.
            learned = NOTHING_LEARNED
        elif learned is not NOTHING_LEARNED:
            learned = self._as_trained(learned, mode.training)
        x, spec = self._before_rounding(x, mode, learned), self.spec
        (levels, scale, absmax), real = self.stored.padded(), compute_dtype(x.dtype)
        rule, given = self._scale_rule(x, mode, learned)
        scale = scale if given is None else given
        if scale.dtype is not real:
            scale, absmax = scale.to(real), absmax.to(real)
        if not spec.format.is_native:
            return self._round_around_kernel(x, Step(levels, scale, absmax, rule=rule), mode)
        # Given scales have been rounded already.
        is_rounded = rule == step.GIVEN and learned.log_gain is None
        rounded_to = real if is_rounded else spec.format.scales.dtype
        fitted = scale if rule <= step.FOLLOW else None, absmax if rule == step.FOLLOW else None
        values, counts = sample or (None, None)
        job = Step(levels, *fitted, *learned, seed, values, counts, rule, rounded_to)
        result = self._step(x, job, spec.granularity)
        self._after_rounding(result[2], mode)
        return result

    def _round_around_kernel(self, x: Tensor, job: Step, mode: Mode) -> Any:
        """For minima and integer scales, which a native step does not know. Nothing is learned."""
        scale: Any = job.scale if job.rule == step.GIVEN else self._measured_scale(x, job)
        grid = Grid(self.stored.fit().levels, scale, self.spec.format)
        out = ops.round_onto(x, grid, None, False)
        self._after_rounding(scale, mode)
        return out, torch.stack([job.levels, torch.zeros_like(job.levels)]), scale.clone()

    def _measured_scale(self, x: Tensor, job: Step) -> Tensor:
        format, blocks = self.spec.format, self.spec.granularity.of(x.shape)
        ranges = ops.block_range(ops.above_minima(x.detach(), format), format.granularity)
        if format.scales.bits is None:
            job = job._replace(scale_dtype=format.scales.dtype)
            return step.measured_scale(job, *ranges, job.levels, blocks)
        assert job.scale is not None and job.absmax is not None
        # A scale that was rounded to the integer zero could not follow its block as that grows.
        starts_afresh = (job.scale == 0) & (scales.magnitude(*ranges) > job.absmax)
        job = job._replace(absmax=job.absmax.masked_fill(starts_afresh, 0))
        return format.scales.round(step.measured_scale(job, *ranges, job.levels, blocks))

    def absmax_of(self, x: Tensor) -> Tensor:
        rest = ops.above_minima(x.detach(), self.spec.format)
        return scales.magnitude(*ops.block_range(rest, self.spec.granularity))

    def _as_trained(self, learned: Learned, training: bool = False) -> Learned:
        """Float32 parameters, rounded as they were in training, where FSDP2 may cast them."""
        gain, gaps = learned
        given, stored = (gaps if gain is None else gain), self.stored
        if given is None:
            return learned
        if training and stored.status.narrow_parameters != narrowness(given.dtype):
            stored.mark(narrow_parameters=narrowness(given.dtype))
        dtype = NARROW_DTYPES[int(stored.status.narrow_parameters)] or torch.float32
        if given.dtype is dtype is torch.float32:
            return learned
        return Learned(*(None if p is None else p.to(dtype).float() for p in learned))

    # The grid in use

    def grid(self, learned: Learned = NOTHING_LEARNED, x: Tensor | None = None) -> Grid:
        """A copy of what `eval()` rounds onto. A weight's scales are for `x`, or the last seen."""
        with statistics_mode():
            self.refresh()
            if self.stored.is_averaged and (x is not None or self.stored.aside is None):
                self.stored.hold(self._from_average(x, learned))
            self._refit_if_stale()
            if x is not None and x.device != self.stored.device:
                self.move(x.device)
            grid = self.traced_grid(x, _EVALUATING, learned)
            if x is None and self.stored.is_averaged and self.spec.is_weight:
                self.stored.aside = None  # The weight itself will give a better one.
            scale, stretch = None if grid.scale is None else grid.scale.clone(), grid.stretch
            if x is None and (log_gain := self._as_trained(learned).log_gain) is not None:
                stretch *= float(log_gain.median().exp())
            return grid._replace(levels=grid.levels.clone(), scale=scale, stretch=stretch)

    @property
    def is_ready(self) -> bool:
        """Whether `traced_grid` would give what an eager call uses."""
        stored = self.stored
        is_unread = not torch.compiler.is_dynamo_compiling() and stored.was_written_to_since_read
        return not (is_unread or self.is_stale or (stored.is_averaged and stored.aside is None))

    def traced_grid(self, x: Tensor | None, mode: Mode, learned: Learned) -> Grid:
        """The same in operators that can be traced and differentiated. It changes nothing."""
        stored, spec = self.stored, self.spec
        if not stored.exists:
            raise self.too_early()
        levels, scale, absmax, stretch = stored.fit()
        assert scale is not None and absmax is not None
        log_gain, log_gaps = learned = self._as_trained(learned)
        if log_gaps is not None:
            levels = step.learned_levels(levels, log_gaps.to(levels.device))[0]
        rule, given = self._scale_rule(x, mode, learned)
        scale = scale if given is None else given
        if x is not None:
            scale, absmax = (t.to(compute_dtype(x.dtype)) for t in (scale, absmax))
        if rule != step.GIVEN and x is not None:
            scale = self._measured_scale(x, Step(levels.detach(), scale, absmax, rule=rule))
        elif log_gain is not None:
            log_gain = log_gain.to(scale.device)
            scale = fitter.learned_scale(spec, x, levels.detach(), scale, log_gain)
        is_dynamic = rule != step.GIVEN and x is None
        return Grid(levels, None if is_dynamic else scale, spec.format, stretch)

    # Changing the fit

    def adopt(self, levels: Tensor, scale: Tensor | None, weight: Tensor | None = None) -> None:
        """Takes over the fit of a converted model, and never refits."""
        absmax = None if weight is None else self.absmax_of(weight)
        self.stored.write(Fit(levels, scale, absmax), adopted=1)

    def follow(self, counts: tuple[int, int], buffers: list[Tensor]) -> None:
        """Takes over the fit and the place in the schedule of another rank."""
        self.steps, self.passes = counts
        pairs = zip(buffers, self.stored.tensors(), strict=True)
        if not all(theirs.equal(own.cpu()) for theirs, own in pairs):
            self.stored.replace(buffers)
            self._forget_own_fit()

    def refresh(self) -> None:
        """Takes note of a fit that was copied or averaged into the buffers."""
        with self._lock:
            if self.stored.read():
                self._forget_own_fit()

    def _forget_own_fit(self) -> None:
        self.is_stale = not self.stored.exists and not self.statistics.is_empty

    def switch(self, mode: Mode) -> None:
        """A frozen module must have its levels before it is compiled or exported."""
        self.refresh()
        if mode.quantizing and not mode.observing and self.spec.bits <= checks.MAX_BITS:
            self._refit_if_stale()

    def _fit(self, known: Statistics, quick: bool = False, **weight: Any) -> Fit:
        if known.is_empty:
            raise self.too_early(known)
        stored, hook = self.stored, self.observer.place_levels
        goes_on = quick and stored.status.trained and stored.aside is None
        previous = stored.fit() if goes_on else None
        fit, is_collapsed = fitter.fit(self.spec, known, hook, previous, **weight)
        if is_collapsed and not self.warned_of_collapse:
            self.warned_of_collapse = True
            self.warn(
                "puts nearly all values on one level, most likely because of outliers. "
                "Try a percentile clip, groups, or OptimalObserver."
            )
        return fit

    # Bookkeeping

    def record(self, x: Tensor, known: Statistics, **options: Any) -> None:
        if x.device != self.stored.device and not x.is_meta:
            self.move(x.device)
        try:
            known.record(self.spec, x.detach(), **options)
        except ChannelCountError as error:
            raise ValueError(f"{self.name} {error}") from None

    def collect_left_out(self, more: int = 0) -> None:
        """Adds up the values that were left out, and warns of the first."""
        more += self.statistics.summary.take_left_out()
        self.left_out += more
        if more and self.left_out == more:
            self.warn(f"left {more} NaN, infinite or mask values out of its statistics")

    def count_left_out(self) -> int:
        self.collect_left_out()
        return self.left_out

    def move(self, device: torch.device) -> None:
        self.stored.move(device)
        self.refresh()
        self._step = ops.RepeatedStep()

    @property
    def name(self) -> str:
        return self._class_name + ("" if self.layer is None else f" of layer {self.layer!r}")

    def warn(self, message: str) -> None:
        warnings.warn(f"{self.name} {message}", stacklevel=2)

    def too_early(self, known: Statistics | None = None) -> NoDataError:
        what = "only NaN, infinite or mask values" if (known or self.statistics).seen else "no data"
        return NoDataError(
            f"{self.name} has seen {what}. Run calibration or training batches through it with "
            "its observer enabled, or leave the layer float with skip=."
        )
