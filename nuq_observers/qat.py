"""FakeQuantize: an observer, a rounding and a gradient."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import _ao, _checks, learning, ops
from nuq_observers._kernels.blocks import compute_dtype
from nuq_observers.fit.schedule import is_due
from nuq_observers.observers.base import NonUniformObserverBase, as_matrix
from nuq_observers.observers.factory import StockFlowMember
from nuq_observers.observers.fitted import OptimalObserver
from nuq_observers.observers.recorder import statistics_mode

_CALL_DEPTH = 8


def _is_capturing(x: Tensor) -> bool:
    eager = x.is_cuda and not torch.compiler.is_compiling()
    return eager and torch.cuda.is_current_stream_capturing()


class FakeQuantize(StockFlowMember, learning.Learner, _ao.FakeQuantizeBase):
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
        learn_scale: trains the scale, which is the clip, by the gradient of APoT and LSQ. Clipped
            weights then get no gradient. A weight has a factor for each scale, an activation one.
        learn_levels: trains the gaps between the levels. With either, the first training step
            makes the last fit.
        normalize: rounds ``(w - mean) / std`` in place of a weight, as APoT does. This changes what
            the layer computes, so it is for layers that a BatchNorm follows.
        observer_options: passed on to `observer`.
    """

    _max_bits = _checks.MAX_BITS

    def __init__(
        self,
        observer: Callable[..., NonUniformObserverBase] = OptimalObserver,
        *,
        refit_every: int | None = None,
        learn_scale: bool = False,
        learn_levels: bool = False,
        normalize: bool = False,
        **observer_options: Any,
    ) -> None:
        super().__init__()
        built = None if isinstance(observer, nn.Module) else observer(**observer_options)
        if not isinstance(built, NonUniformObserverBase):
            raise TypeError(
                f"observer must be one of our observer classes or its with_args(), got {observer!r}"
            )
        _checks.integer("bits", built.bits, 1, self._max_bits)
        # torch.ao finds observer state by this name.
        self.activation_post_process = built
        self.refit_every = (
            None if refit_every is None else _checks.integer("refit_every", refit_every, 1)
        )
        self.normalize = _checks.flag("normalize", normalize)
        self._add_parameters(learn_scale, learn_levels)
        self._check_role()
        # Mirrors of the base class's buffers: a branch on a tensor cannot be compiled.
        self._observing = self._quantizing = True
        self._captured: list[object] = []

    @property
    def dtype(self) -> torch.dtype:
        return self.activation_post_process.dtype

    def enable_observer(self, enabled: bool = True) -> None:
        self._observing = bool(enabled)
        self.observer_enabled = torch.full_like(self.observer_enabled, self._observing)
        self._fit_if_frozen()

    def disable_observer(self) -> None:
        self.enable_observer(False)

    def enable_fake_quant(self, enabled: bool = True) -> None:
        self._quantizing = bool(enabled)
        self.fake_quant_enabled = torch.full_like(self.fake_quant_enabled, self._quantizing)
        self._fit_if_frozen()

    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    def calculate_levels(self) -> tuple[Tensor, Tensor | None]:
        """The ``(levels, scale)`` in use. This never refits."""
        with statistics_mode():
            levels, scale = self._grid(None)
            return levels.clone(), None if scale is None else scale.clone()

    def forward(self, x: Tensor) -> Tensor:
        _checks.float_tensor("x", x)
        if x.numel() == 0:
            return x
        observer = self.activation_post_process
        if observer._state.role is None:
            self._learn_role(x)
        if self.normalize or self.log_gain is not None:
            self._check_role()
            x = self._as_rounded(x)
        if _is_capturing(x):  # The graph goes on using these after a refit has replaced them.
            known = observer._state
            self._captured.append((dict(vars(known)), dict(vars(known.summary))))
        if self._observing and torch.compiler.is_compiling():
            torch.compiler.disable(self._observe)(x)  # Fitting runs on the host.
        elif self._observing:
            self._observe(x)
        if not self._quantizing:
            return x

        options, is_weight = observer._options, observer._is_weight
        levels, scale = self._grid(x) if self._parameters else observer._held(x.device)
        values = as_matrix(x) if is_weight else x
        stochastic = self.training and options.stochastic
        masked = scale is not None and (not is_weight or self.log_gain is not None)
        if scale is None:
            scale = observer._scale_for(values, levels.detach(), stochastic)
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

    def _as_rounded(self, weight: Tensor) -> Tensor:
        return learning.normalised(weight) if self.normalize else weight

    def _adopt(self, levels: Tensor, scale: Tensor | None, weight: Tensor | None) -> None:
        """Takes over the fit of a converted model, and never refits."""
        observer = self.activation_post_process
        known = observer._state
        known.adopted, known.levels = True, levels.clone()
        known.scale, known.fitted_scale = (
            None if scale is None else scale.clone() for _ in range(2)
        )
        known.fitted_reach = None if weight is None else observer._reach(weight)
        self._size_parameters(levels.shape[:-1], None if scale is None else scale.shape)

    def _fit_if_frozen(self) -> None:
        """A frozen module must have its levels before it is compiled or exported."""
        observer = self.activation_post_process
        has_data = not observer._state.summary.is_empty and observer.bits <= _checks.MAX_BITS
        if self._quantizing and not self._observing and has_data:
            observer._held()

    def _learn_role(self, x: Tensor) -> None:
        is_weight = isinstance(x, nn.Parameter) or self._serves_as_weight_fake_quant()
        self.activation_post_process._assume_role("weight" if is_weight else "activation")

    def _check_role(self) -> None:
        observer = self.activation_post_process
        if observer._state.role != "activation":
            return
        if self.normalize:
            raise ValueError("normalize is for weights, and this FakeQuantize has an activation")
        if self.log_gain is not None and observer.group_size is not None:
            raise ValueError("an activation's group scales are computed on each call, not learned")

    def _observe(self, x: Tensor) -> None:
        # Activation checkpointing reruns forward inside backward, and must meet the same levels.
        if torch._C._current_graph_task_id() != -1:
            return
        observer = self.activation_post_process
        if not self.training and observer._state.steps > 0:
            return
        learns = self.log_gain is not None or self.log_gaps is not None
        known = observer._state
        if known.adopted or (learns and known.steps > 0):
            if observer._is_weight and self.log_gain is None and self.training:
                self._follow(x)
            known.steps += self.training
            return
        capturing = _is_capturing(x)
        due = self.training and not capturing and is_due(known.steps, self.refit_every)
        # While only calibrating, no training depends on the old levels. The next use refits.
        calibrating = not observer._is_weight and not (self.training and self._quantizing)
        if due or calibrating or observer._state.levels is None:
            if capturing:
                raise RuntimeError("a CUDA graph cannot fit levels: train for a step before it")
            observer(x)
            if not observer._is_weight:
                observer._state.levels = None
        elif observer._is_weight:
            self._follow(x)
        else:
            with statistics_mode():
                observer._record(x.detach(), wait=False)
        observer._state.steps += self.training
        if self._quantizing:
            observer._held()  # Here, the fit stays out of compiled code.

    def _follow(self, weight: Tensor) -> None:
        known = self.activation_post_process._state
        before = known.scale
        with statistics_mode():
            self.activation_post_process._follow_weight(as_matrix(weight.detach()))
            if self._captured and before is not None and known.scale is not None:
                known.scale = before.copy_(known.scale)  # Graphs and eager steps share one tensor.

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

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        if not self.observer_enabled.is_meta:
            self._observing = bool(self.observer_enabled)
            self._quantizing = bool(self.fake_quant_enabled)
