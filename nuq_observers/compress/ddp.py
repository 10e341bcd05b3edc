"""The communication hook of DistributedDataParallel."""

import concurrent.futures
import contextlib
import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import reference
from nuq_observers._support import checks, devices
from nuq_observers.compress.adaptive import Adaptive, has_fit, look_at, refit_with
from nuq_observers.compress.base import Compressor, for_error_feedback, keeps_zeros
from nuq_observers.compress.exchange import Exchange
from nuq_observers.compress.segments import Segment, Segments
from nuq_observers.compress.wrapper import after_backward, find_wrapper
from nuq_observers.fit.schedule import is_due

STATE_VERSION = 1


@dataclasses.dataclass
class _Step:
    """What a step has done so far. It counts only if the step ends without an overflow."""

    waiting: list[tuple[Any, Tensor, set[Segment]]] = dataclasses.field(default_factory=list)
    residuals: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    seen: dict[int, Any] = dataclasses.field(default_factory=dict)
    is_finite: bool = True


class HookState:
    """The state of `hook`, as in ``ddp.register_comm_hook(HookState(compressor), hook)``.

    Each rank has its own. The hook opens a connection of its own among the ranks, which is closed
    when the state is deleted or the program ends.

    Args:
        compressor: the result of `create`.
        process_group: the ranks to average over. None takes DDP's group.
        error_feedback: adds what a step failed to send, its residual, to the next step's gradient.
            None turns it on for biased methods. An unbiased one keeps no residual that would
            grow from step to step.
        refit_every: the steps between an adaptive method's refits. None refits after steps 0, 1, 2,
            4, 8 and 16, and then every 32 steps.
        seed: that of the rounding noise, which also differs by rank and step. None takes torch's
            seed.

    Attributes:
        steps: the number of backward passes that were averaged.
        bytes_sent: what this rank has sent to the others, including headers.
    """

    def __init__(
        self,
        compressor: Compressor,
        process_group: Any = None,
        *,
        error_feedback: bool | None = None,
        refit_every: int | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(compressor, Compressor):
            raise TypeError(f"compressor must come from compress.create, got {compressor!r}")
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                f"process_group must be None or this rank's group, got {process_group!r}"
            )
        checks.one_of("error_feedback", error_feedback, (None, True, False))
        if error_feedback is None:
            error_feedback = not compressor.unbiased
        if refit_every is not None:
            refit_every = checks.integer("refit_every", refit_every, 1)
        self.compressor, self.process_group = compressor, process_group
        self.error_feedback, self.refit_every = bool(error_feedback), refit_every
        self._sender = for_error_feedback(compressor) if error_feedback else compressor
        self._seed = torch.initial_seed() if seed is None else checks.integer("seed", seed)
        self.steps = self.bytes_sent = 0
        # By the segment's number: its parameters' sizes, and its residual.
        self._sizes: dict[int, list[int]] = {}
        self._residuals: dict[int, Tensor] = {}
        self._start_afresh()

    def state_dict(self) -> dict[str, Any]:
        """This rank's state as of the last whole step, in tensors and plain values."""
        return {
            "version": STATE_VERSION,
            "compressor": self.compressor.state_dict(),
            "seed": self._seed,
            "steps": self.steps,
            "bytes_sent": self.bytes_sent,
            "sizes": {number: list(sizes) for number, sizes in self._sizes.items()},
            "residuals": {number: residual.clone() for number, residual in self._residuals.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """An error changes nothing. Another model's state is refused here or at the next step."""
        with checks.loading("the hook's state"):
            checks.version(state["version"], STATE_VERSION)
            seed = checks.integer("seed", state["seed"])
            counts = [checks.integer(key, state[key], 0) for key in ("steps", "bytes_sent")]
            sizes = {number: list(own) for number, own in state["sizes"].items()}
            residuals = {number: own.clone() for number, own in state["residuals"].items()}
            if residuals and not self.error_feedback:
                raise ValueError("it has residuals, and this hook has no error feedback")
            for number, residual in residuals.items():
                if residual.shape != (sum(sizes[number]),) or not residual.isfinite().all():
                    raise ValueError(f"residual {number} has the wrong size, or is not finite")
            for segment in self._segments.all:
                _check_sizes(segment, sizes)
        self.compressor.load_state_dict(state["compressor"])
        self._seed, (self.steps, self.bytes_sent) = seed, counts
        self._sizes, self._residuals = sizes, residuals

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no process group and no thread."""
        live: tuple[str, ...] = (
            "_worker",
            "_exchange",
            "_segments",
            "_step",
            "_error",
            "_stream",
            "_device",
        )
        live += ("_wrapper", "_unfinished")
        return {k: v for k, v in vars(self).items() if k not in live} | {"process_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def _start_afresh(self) -> None:
        # One thread does all the work, so every rank makes its calls in the order of the buckets.
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "nuq-compress")
        self._exchange: Exchange | None = None
        self._segments, self._step = Segments(), _Step()
        self._error: Exception | None = None
        self._stream: Any = None
        self._device: torch.device | None = None
        self._wrapper: Any = lambda: None
        self._unfinished: tuple[Tensor, bool | None] | None = None

    def _submit(self, bucket: Any) -> Any:
        buffer = bucket.buffer()
        for tensor in (buffer, *bucket.parameters()):  # DDP's buffer hides a complex dtype.
            checks.float_tensor("a gradient", tensor)
        if self._exchange is None:
            if (found := find_wrapper(self, bucket.parameters()[0])) is not None:
                self._wrapper = weakref.ref(found)
            group = self.process_group or getattr(found, "process_group", None)
            self._exchange, self._device = Exchange(self._sender, group), buffer.device
        if buffer.device != self._device:
            raise ValueError(f"the hook serves one device, got {self._device} and {buffer.device}")
        in_backward = after_backward(self._end_pass)
        counts_all = getattr(self._wrapper(), "_divide_by_initial_world_size", True)
        is_active, last = None if counts_all else in_backward, bucket.is_last()
        may_skip = getattr(self._wrapper(), "skip_all_reduce_unused_params", True)
        self._unfinished = (buffer, is_active) if may_skip and not last else None
        return self._enqueue(buffer, is_active, bucket.parameters(), bucket.gradients(), last)

    def _end_pass(self) -> None:
        """DDP may skip the last bucket, and would then wait for ever for the others."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished is not None:
            self._enqueue(*unfinished, [], [], True).wait()

    def _enqueue(self, buffer: Tensor, *contents: Any) -> Any:
        is_cuda = devices.is_cuda(buffer.device)
        future: Any = torch.futures.Future(devices=[buffer.device] if is_cuda else None)
        written = torch.cuda.current_stream(buffer.device).record_event() if is_cuda else None
        self._worker.submit(self._work, future, buffer, written, *contents)
        # DDP takes a failed future's error for its result, unless another future raises it.
        return future.then(lambda done: done.wait())

    # The worker's side

    def _work(self, future: Any, buffer: Tensor, written: Any, *contents: Any) -> None:
        step = self._step
        step.waiting.append((future, buffer, touched := set()))
        try:
            if self._error is not None:  # The ranks' calls no longer match.
                raise self._error
            with torch.no_grad(), self._stream_after(written, buffer.device):
                is_active, parameters, gradients, last = contents
                touched |= self._segments.add(parameters, gradients)
                for segment in self._segments.ready(last):
                    self._average(segment, step, is_active)
                if last:
                    self._finish(step)
                while step.waiting and not any(s.gradients for s in step.waiting[0][2]):
                    done, result, _ = step.waiting.pop(0)
                    done.set_result(result)
        except Exception as error:
            self._error = error
            while step.waiting:
                step.waiting.pop(0)[0].set_exception(error)

    def _stream_after(self, written: Any, device: torch.device) -> Any:
        """On a GPU, a stream beside the backward pass, which waits for the bucket."""
        if written is None:
            return contextlib.nullcontext()
        if self._stream is None:
            torch.cuda.set_device(device)
            self._stream = torch.cuda.Stream(device)
        self._stream.wait_event(written)
        return torch.cuda.stream(self._stream)

    def _average(self, segment: Segment, step: _Step, is_active: bool | None) -> None:
        """With `is_active`, the mean leaves out the ranks that have run out of data."""
        assert self._exchange is not None
        _check_sizes(segment, self._sizes)
        x, number, exchange = segment.gather(), segment.number, self._exchange
        if isinstance(self.compressor, Adaptive) and self._refits(self.compressor):
            step.seen[number] = look_at(self.compressor, x)
        # What no rank used gets no noise, which Adam would take for a gradient. Its residual waits.
        idle = segment.idle(x, exchange.anywhere, not keeps_zeros(self.compressor))
        if (residual := self._residuals.get(number)) is not None:
            x += (residual := residual.to(x))
            if idle is not None:
                x.masked_fill_(idle, 0)
        generator = ops.keyed_generator(x.device, self._seed, exchange.rank, self.steps, number)
        mean, owed = exchange.average(x, segment.dtype, generator, self.error_feedback)
        if owed is not None and self.compressor.unbiased and not exchange.is_stable(x):
            owed.zero_()
        if idle is not None:
            mean.masked_fill_(idle, 0)
            if owed is not None:
                owed = torch.where(idle, 0 if residual is None else residual, owed)
        if is_active is not None:
            own = torch.arange(exchange.world, device=x.device) == exchange.rank
            mean *= exchange.world / exchange.anywhere(own & is_active).sum()
        segment.scatter(mean := mean.to(segment.dtype))
        if owed is not None:
            step.residuals[number] = owed
        if step.is_finite and (step.residuals or step.seen):
            step.is_finite = reference.all_ordinary(mean)

    def _refits(self, compressor: Adaptive) -> bool:
        # Under GradScaler the first steps may all overflow.
        return is_due(self.steps, self.refit_every) or not has_fit(compressor)

    def _finish(self, step: _Step) -> None:
        if step.is_finite:
            self._residuals = self._residuals | step.residuals
            if isinstance(self.compressor, Adaptive) and step.seen:
                refit_with(self.compressor, (step.seen[number] for number in sorted(step.seen)))
        if self._exchange is not None:
            self.bytes_sent += self._exchange.bytes_sent
            self._exchange.bytes_sent = 0
        self._sizes = self._sizes | {own.number: own.sizes for own in self._segments.all}
        self._step, self.steps = _Step(), self.steps + 1


def _check_sizes(segment: Segment, known: dict[int, list[int]]) -> None:
    if known.get(segment.number, segment.sizes) != segment.sizes:
        raise ValueError(
            f"the hook's state is of another model: it has parameters of the sizes "
            f"{known[segment.number]} where this one has {segment.sizes}"
        )


def hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Averages a bucket of gradients over the ranks, in the background, by compressed messages."""
    if not isinstance(state, HookState):
        raise TypeError(f"the hook's state must be a compress.HookState, got {state!r}")
    return state._submit(bucket)
