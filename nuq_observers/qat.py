"""FakeQuantize: an observer, a rounding and a gradient."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import _ao, _checks, ops
from nuq_observers._kernels.blocks import compute_dtype
from nuq_observers.observers.base import NonUniformObserverBase, as_matrix
from nuq_observers.observers.factory import StockFlowMember
from nuq_observers.observers.fitted import OptimalObserver
from nuq_observers.observers.recorder import statistics_mode

_REFIT_EVERY = 32
_CALL_DEPTH = 8


class FakeQuantize(StockFlowMember, _ao.FakeQuantizeBase):
    """Rounds onto an observer's levels going forward, and passes the gradient straight back.

    In training, the levels are refitted on a schedule. A weight's scales follow it on every step,
    and its gradient is never masked. An activation's is zero where a static scale clips it.
    In `eval()` rounding is to nearest, and batches calibrate only until the first training step:
    from then on, validation changes nothing.

    On a GPU, a step between refits never makes the host wait. A step that is captured in a CUDA
    graph never refits, and keeps the levels that it was captured with.

    Args:
        observer: an observer class or factory.
        refit_every: training steps between refits. None refits at steps 0, 1, 2, 4, 8 and 16,
            while the data moves fastest, and then every 32.
        observer_options: passed on to `observer`.
    """

    def __init__(
        self,
        observer: Callable[..., NonUniformObserverBase] = OptimalObserver,
        *,
        refit_every: int | None = None,
        **observer_options: Any,
    ) -> None:
        super().__init__()
        built = None if isinstance(observer, nn.Module) else observer(**observer_options)
        if not isinstance(built, NonUniformObserverBase):
            raise TypeError(
                f"observer must be one of our observer classes or its with_args(), got {observer!r}"
            )
        _checks.bits(built.bits)
        # torch.ao finds observer state by this name.
        self.activation_post_process = built
        self.refit_every = (
            None if refit_every is None else _checks.integer("refit_every", refit_every, 1)
        )
        # Mirrors of the base class's buffers: a branch on a tensor cannot be compiled.
        self._observing = self._quantizing = True
        self._captured: list[object] = []

    @property
    def dtype(self) -> torch.dtype:
        return self.activation_post_process.dtype

    def enable_observer(self, enabled: bool = True) -> None:
        self._observing = bool(enabled)
        self.observer_enabled = torch.full_like(self.observer_enabled, self._observing)

    def disable_observer(self) -> None:
        self.enable_observer(False)

    def enable_fake_quant(self, enabled: bool = True) -> None:
        self._quantizing = bool(enabled)
        self.fake_quant_enabled = torch.full_like(self.fake_quant_enabled, self._quantizing)

    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    def calculate_levels(self) -> tuple[Tensor, Tensor | None]:
        """The ``(levels, scale)`` in use. This never refits."""
        levels, scale = self.activation_post_process._held()
        return levels.clone(), None if scale is None else scale.clone()

    def forward(self, x: Tensor) -> Tensor:
        _checks.float_tensor("x", x)
        if x.numel() == 0:
            return x
        observer = self.activation_post_process
        if self._observing and (self.training or observer._state.steps == 0):
            self._observe(x)
        if not self._quantizing:
            return x

        levels, scale = observer._held(x.device)
        options, is_weight = observer._options, observer._is_weight
        values = as_matrix(x) if is_weight else x
        stochastic = self.training and options.stochastic
        masked = scale is not None and not is_weight
        if scale is None:
            scale = observer._scale_for(values, levels, stochastic)
        elif scale.dtype is not compute_dtype(x.dtype):
            scale = scale.to(compute_dtype(x.dtype))
        seed = ops.draw_seed(x) if stochastic else None
        out = ops.round_to_grid(
            values, levels, scale, options.axis, options.group_size, seed, masked
        )
        if values is x:
            return out
        return (
            out.view(x.shape)
            if x.is_contiguous()
            else torch.empty_like(x).copy_(out.reshape(x.shape))
        )

    def _observe(self, x: Tensor) -> None:
        # Activation checkpointing reruns forward inside backward, and must meet the same levels.
        if torch._C._current_graph_task_id() != -1:
            return
        observer = self.activation_post_process
        if observer._state.role is None and self._serves_as_weight_fake_quant():
            observer._assume_role("weight")
        capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
        due = self.training and not capturing and self._is_due(observer._state.steps)
        # While only calibrating, no training depends on the old levels. The next use refits.
        calibrating = not observer._is_weight and not (self.training and self._quantizing)
        if due or calibrating or observer._state.levels is None:
            if capturing:
                raise RuntimeError("a CUDA graph cannot fit levels: train for a step before it")
            observer(x)
            if not observer._is_weight:
                observer._state.levels = None
        else:
            with statistics_mode():
                if observer._is_weight:
                    observer._follow_weight(as_matrix(x.detach()))
                else:
                    observer._record(x.detach(), wait=False)
        if capturing:  # The graph goes on reading these tensors after a refit has replaced them.
            self._captured.append(copy.copy(observer._state))
        observer._state.steps += self.training

    def _is_due(self, step: int) -> bool:
        if self.refit_every is None:
            return step % _REFIT_EVERY == 0 or step.bit_count() == 1
        return step % self.refit_every == 0

    def _serves_as_weight_fake_quant(self) -> bool:
        """Whether the calling module holds this one as its `weight_fake_quant`.

        Under a plain QConfig nothing else tells: torch.ao's fused Conv-BN passes a product of its
        weight, which looks like any activation. This runs once, and only if no role was given.
        """
        frame = inspect.currentframe()
        for _ in range(_CALL_DEPTH):
            if frame is None or (frame := frame.f_back) is None:
                break
            caller = frame.f_locals.get("self")
            if isinstance(caller, nn.Module) and caller is not self:
                return caller._modules.get("weight_fake_quant") is self
        return False

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if not self.observer_enabled.is_meta:
            self._observing = bool(self.observer_enabled)
            self._quantizing = bool(self.fake_quant_enabled)
