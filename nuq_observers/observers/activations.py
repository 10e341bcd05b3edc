"""The quantizer of an activation: its statistics accumulate over batches and ranks."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import step
from nuq_observers._support import ranks, torch_c
from nuq_observers._support.tracing import is_capturing, is_recomputing, statistics_mode
from nuq_observers.formats import Blocks, Grid, compute_dtype
from nuq_observers.nn.passes import is_training_pass, model_of
from nuq_observers.observers import fitter, recomputation, teams
from nuq_observers.observers.equalizer import Equalizer, Part
from nuq_observers.observers.grid import Fit
from nuq_observers.observers.modes import Learned, Mode, Phase
from nuq_observers.observers.quantizer import Quantizer
from nuq_observers.observers.sample import BATCHES, Sample, can_sample, drain, room_for
from nuq_observers.observers.statistics import ChannelCountError, Statistics, merged

# With fewer in the sample, a refit takes many more values from its own batch.
_ENOUGH_BATCHES = 15


class InputQuantizer(Quantizer):
    """Calibration records every value, and training a sample.

    Attributes:
        sample: what training has seen since the last refit.
        is_provisional: whether the statistics came from `eval()` batches alone. Before the first
            step those may have been validation data, so training starts afresh. After it, they
            mark a part that stays in `eval()` while its model trains.
        equalizer: if a flow has told it where the channels are. All else here is in its units.
        will_train: whether a FakeQuantize holds it, so that its stored state has room for a sample.
    """

    sample: Sample | None = None
    equalizer: Equalizer | None = None
    _sampled_shape: torch.Size | None = None  # The sample has room for such a batch.
    is_provisional = will_train = _saw_float = False

    def expect(self, shape: Sequence[int]) -> None:
        spec = self.spec
        channels = Blocks(shape, spec.granularity.axis).scale_shape
        self.stored.reshape(channels * spec.per_channel_levels, channels * spec.is_per_channel)

    def observe(self, x: Tensor, trains: bool = False) -> None:
        with self._lock:
            self._drain(compute_dtype(x.dtype))
            self.record(x, self.statistics, trains=trains)
            self.is_stale, self.is_provisional = True, False
            self.collect_left_out()

    def equalize(
        self, x: Tensor, mode: Mode, learned: Learned, weights: Callable[[], Tensor] | None
    ) -> None:
        """Before each call. The units change only where that call will refit the levels."""
        if (own := self.equalizer) is None:
            return
        if x.device != self.stored.device:
            self.move(x.device)
        if is_recomputing():
            own.in_use = (own.calls.repeat() or [own.current])[0]
            return
        if self._must_look(mode) and not is_capturing(x):
            self.refresh()
        if not (own.fits(x) or own.channels.is_folded):
            self._give_up_channels(own, x, self.phase(mode, learned))
        stays = own.is_pinned or (own.channels.is_learned and self.steps)
        stays = stays or self._keeps_units or (self.is_recalibrating and not mode.observing)
        if not (stays or is_capturing(x)) and own.fits(x):
            trains = mode.training or (self.will_train and self._trains_in_eval(mode))
            phase = self.phase(mode._replace(training=trains), learned)
            if phase is Phase.CALIBRATING or (
                phase is Phase.TRAINING and (self.needs_fit or self._is_due(mode))
            ):
                with self._lock, statistics_mode():
                    self._follow(own, x, weights() if weights else None, mode, phase)
        own.in_use = own.current
        if recomputation.may_be_repeated():
            own.calls.add(torch_c.next_node_number(), [own.current])

    @property
    def _keeps_units(self) -> bool:
        """Whether `recalibrate` must, as the weights have been trained in them."""
        return self.is_recalibrating and self.is_trained

    def _give_up_channels(self, own: Equalizer, x: Tensor, phase: Phase) -> None:
        """They were a guess, or the module serves in several places."""
        if own.is_pinned or self._keeps_units or phase is Phase.FROZEN:
            if own.current is not None:
                own.current.check(x)
            return
        had_units = own.units is not None
        own.write(None, is_pinned=True)
        if had_units:
            with statistics_mode():
                self._start_afresh(own.rows)
                self.record(x.detach(), self.statistics)

    def _follow(
        self, own: Equalizer, x: Tensor, weights: Tensor | None, mode: Mode, phase: Phase
    ) -> None:
        rows, batch = own.rows, own.measure(x, weights, phase is Phase.CALIBRATING)
        # Such a call merges its fit. The units must be agreed before they are applied to `x`.
        merges = mode.quantizing and teams.current() is None and not self.is_recalibrating
        purpose = f"the channels of {self.name}"
        if phase is Phase.CALIBRATING:
            has_jumped = own.calibrate(batch, self.spec.momentum)
            if merges:
                has_jumped |= not own.agree([own.part], self._gathered(purpose, own.part), True)[0]
        else:
            rows = own.rows = None
            if self.is_provisional and not self.steps:
                own.moments = None
                own.write(None)
            earlier, own.moments = own.moments, batch
            part = own.part, earlier
            parts = self._gathered(purpose, part) if merges else [part]
            has_jumped = own.train([now for now, _ in parts], [m for _, m in parts], self.steps)
        if has_jumped:
            self._start_afresh(rows)

    def _start_afresh(self, rows: Tensor | None) -> None:
        self._drain(self.stored.padded()[1].dtype)
        self.statistics, self.is_stale = self._of_rows(rows), True

    def _of_rows(self, rows: Tensor | None) -> Statistics:
        """Statistics in the present units, to stand for a histogram in others."""
        known, units = Statistics.empty(self.spec), self.equalizer and self.equalizer.current
        if rows is not None:
            rows = rows.to(self.stored.device)
            self.record(units._replace(axis=-1).apply(rows) if units else rows, known)
        return known

    def observed_grid(self) -> Grid:
        with statistics_mode():
            fit = self._fit(self._of_all_ranks())
        device = self.stored.device
        scale = None if fit.scale is None else fit.scale.to(device)
        return Grid(fit.levels.to(device), scale, self.spec.format, fit.stretch)

    def settle(self, proposals: list[Any]) -> None:
        parts, channels, in_training = zip(*proposals, strict=True)
        self.stored.release()
        fit = self._fit(self._joined(parts, channels, not any(in_training)), quick=True)
        self.stored.write(fit, trained=max(self.stored.status.trained, *in_training))
        self.is_stale = False

    def switch(self, mode: Mode) -> None:
        super().switch(mode)
        # Batches that ran before the rounding was switched on were meant to calibrate.
        self.is_provisional &= not (mode.quantizing and self._saw_float)

    def count_left_out(self) -> int:
        return super().count_left_out() + (int(self.sample.counts[1]) if self.sample else 0)

    def move(self, device: torch.device) -> None:
        super().move(device)
        if self.equalizer is not None:
            self.equalizer.move(device)
        if self.sample is not None:
            with statistics_mode():
                self.sample = Sample(*(tensor.to(device) for tensor in self.sample))

    def replace_sample(self, sample: Sample | None) -> None:
        self.sample, self._sampled_shape = sample, None
        self.move(self.stored.device)

    def known(self) -> Statistics:
        own = self.statistics
        if self.sample is not None and int(self.sample.counts[0]):
            with statistics_mode():
                pending = Sample(self.sample.values, self.sample.counts.clone())
                drain(pending, self.spec, own := copy.deepcopy(own), self.stored.padded()[1].dtype)
        return own

    @contextlib.contextmanager
    def recalibrating(self) -> Iterator[None]:
        """Calls in this context calibrate from nothing. Without `keep`, it is all undone."""
        names = "statistics", "sample", "is_stale", "is_provisional", "left_out"
        before = {name: getattr(self, name) for name in names}
        self.statistics, self.sample = Statistics.empty(self.spec), None
        self.is_recalibrating = True
        if (own := None if self.is_trained else self.equalizer) is not None:
            channels, is_pinned = own.part, own.is_pinned
            own.moments = own.rows = None
        try:
            yield
        finally:
            if self.is_recalibrating:
                vars(self).update(before)
                self.is_recalibrating = False
                self.stored.release()
                if own is not None:
                    own.moments, units, own.rows = channels
                    if units is not own.units or is_pinned != own.is_pinned:
                        own.write(units, is_pinned)

    def recalibrated_fit(self) -> Fit | None:
        """None if no rank's batches came here."""
        known = self._of_all_ranks()
        return self._fit(known) if known.seen else None

    def keep(self, fit: Fit) -> None:
        self.stored.write(fit, trained=1, adopted=0)
        self.is_recalibrating = self.is_stale = self.is_provisional = False

    def _of_all_ranks(self) -> Statistics:
        """Each rank keeps its own statistics, so that no batch counts twice."""
        return self._merged(self.name, self.known())

    def _merged(self, purpose: str, own: Statistics) -> Statistics:
        parts = self._gathered(purpose, (own.on_host(), self._channels))
        statistics, channels = zip(*parts, strict=True)
        return own if len(parts) == 1 else self._joined(statistics, channels, not self.steps)

    def _gathered(self, purpose: str, own: Any) -> list[Any]:
        """FSDP2 does not tell a quantizer of its replicas, so in QAT it looks among all ranks."""
        model = None if ranks.is_chosen() else model_of(self.observer)
        with ranks.by_default(ranks.everyone() if self.will_train else None):
            if not ranks.are_several():
                return [own]
            parts = ranks.gather(purpose, (mark := ranks.fingerprint(model), own))
        return [part for other, part in parts if other == mark]

    @property
    def _channels(self) -> Part:
        return Part() if self.equalizer is None else self.equalizer.part

    def _joined(self, parts: Any, channels: Any, follows: bool) -> Statistics:
        """The ranks agree on their units, and what was recorded in far other ones starts afresh."""
        if self.equalizer is not None and not self._keeps_units:
            is_kept, *are_kept = self.equalizer.agree(
                [self._channels, *channels], channels, follows
            )
            parts = [
                part if is_near else self._of_rows(theirs.rows).on_host()
                for part, theirs, is_near in zip(parts, channels, are_kept, strict=True)
            ]
            if not is_kept:
                self._start_afresh(self.equalizer.rows)
        return merged(self.spec, parts)

    def _forget_own_fit(self) -> None:
        super()._forget_own_fit()
        if self.equalizer is not None:
            self.equalizer.read()

    def _refit_if_stale(self) -> None:
        if not self.is_stale:
            return
        team, stored = teams.current(), self.stored
        with statistics_mode():
            if team is None and not self.is_recalibrating:
                stored.write(self._fit(self._of_all_ranks()))
                self.is_stale = False
            elif team is None or not team.settles:
                stored.hold(self._fit(self.statistics))
            else:
                self._propose(in_training=False, is_urgent=not stored.exists)

    def _propose(self, in_training: bool, is_urgent: bool) -> None:
        """If it `is_urgent`, this rank's own fit serves until the ranks have settled on one."""
        self.proposal = self.statistics.on_host(), self._channels, in_training
        if is_urgent:
            self.stored.hold(self._fit(self.statistics))
            self.is_stale = True

    def _calibrate(self, x: Tensor, mode: Mode) -> None:
        is_provisional = not mode.training and (self.is_provisional or not self.statistics.seen)
        self.observe(x)
        self.is_provisional, self._saw_float = is_provisional, not mode.quantizing

    def _trains_in_eval(self, mode: Mode) -> bool:
        """A part that was never in `train()` takes its steps when the rest of its model does."""
        is_such = self.is_provisional if self.steps else not self.is_trained
        may_train = is_such and mode.observing and not self.is_recalibrating
        return may_train and is_training_pass(self.observer)

    def _train(self, x: Tensor, mode: Mode, due: bool) -> Sample | None:
        if self.is_provisional and not self.steps:
            self.statistics = Statistics.empty(self.spec)
        sample = self._take_step(x, mode, due)
        self.is_provisional = not mode.training
        return sample

    def _take_step(self, x: Tensor, mode: Mode, due: bool) -> Sample | None:
        needs_fit = self.needs_fit
        may_be_full = self.steps % BATCHES == 0
        if not (due or needs_fit or may_be_full) and self.sample is not None and mode.quantizing:
            return self.sample if x.shape == self._sampled_shape else self._new_sample(x)
        spec = self.spec
        with statistics_mode():
            if not mode.quantizing:  # No training depends on the levels yet.
                self.observe(x)
            elif due or needs_fit:
                self._refit_on(x)
            elif not can_sample(spec):
                self.record(x, self.statistics, wait=False, trains=True)
            else:
                if may_be_full:
                    self._drain(compute_dtype(x.dtype))
                return self._new_sample(x)
        return None

    def _refit_on(self, x: Tensor) -> None:
        spec, stored, real = self.spec, self.stored, compute_dtype(x.dtype)
        if can_sample(spec):
            sample = self._new_sample(x)
            has_enough = int(sample.counts[0]) >= _ENOUGH_BATCHES
            self._drain(real)
            sample = sample if has_enough else Sample.of_one_batch(spec, x)
            levels = torch.arange(2, dtype=torch.float32, device=x.device)
            job = step.Step(levels, sample=sample.values, counts=sample.counts, rounds=False)
            ops.step(x, *job, spec.granularity)
            self._drain(real, sample)
        else:
            self.observe(x, trains=True)
        if teams.current() is not None:
            self._propose(in_training=True, is_urgent=self.is_stale or not stored.status.trained)
            return
        known = self._merged(f"{self.name} in step {self.steps}", self.statistics)
        stored.write(self._fit(known, quick=True), trained=1)
        self.is_stale = False

    def _new_sample(self, x: Tensor) -> Sample:
        """The ring is as large as the largest batch needs. It grows as through a checkpoint."""
        old, self._sampled_shape = self.sample, x.shape
        rows, width = map(max, room_for(self.spec, x.shape), old.room if old else (0, 0))
        if old is not None and old.room == (rows, width):
            return old
        with statistics_mode():
            self.statistics, new = self.known(), Sample.zeros(BATCHES, rows, width, x.device)
        self.sample = new._replace(counts=old.counts) if old else new
        return self.sample

    def _drain(self, dtype: torch.dtype, latest: Sample | None = None) -> None:
        """Empties the ring, or takes in the `latest` batch, which alone may move the pivot."""
        if (sample := latest or self.sample) is None:
            return
        try:
            self.collect_left_out(drain(sample, self.spec, self.statistics, dtype, bool(latest)))
        except ChannelCountError as error:
            raise ValueError(f"{self.name} {error}") from None

    def _scale_rule(
        self, x: Tensor | None, mode: Mode, learned: Learned
    ) -> tuple[int, Tensor | None]:
        spec = self.spec
        if not spec.has_groups:
            return step.GIVEN, None
        cover = mode.training and spec.stochastic
        if x is None or (spec.clip == "max" and spec.signed is not False):
            return step.COVER if cover else step.ABSMAX, None
        levels = self.stored.fit().levels
        if learned.log_gaps is not None:
            levels = step.learned_levels(levels, learned.log_gaps.detach())[0]
        return step.GIVEN, fitter.scale_for(spec, x, levels, False, cover)

    def _from_average(self, x: Tensor | None, learned: Learned) -> Fit:
        fit = super()._from_average(x, learned)
        return fit._replace(scale=None) if self.spec.has_groups else fit


def differ_in_units(proposals: list[Any]) -> bool:
    """Whether the ranks that made these have shown their layer's weight in different units."""
    scales = [part.units and part.units.scale.tolist() for _, part, _ in proposals]
    return any(scale != scales[0] for scale in scales)
