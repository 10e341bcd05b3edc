"""FakeQuantize: an observer, a rounding and a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers._support import ao, checks, seals
from nuq_observers._support.tracing import is_capturing, is_traced, statistics_mode
from nuq_observers.formats import Grid
from nuq_observers.nn import members, passes
from nuq_observers.nn.basis import Basis
from nuq_observers.nn.buffers import keeping_dtype
from nuq_observers.nn.equalization import Equalization
from nuq_observers.observers import calls, equalizer, equalizer_calls
from nuq_observers.observers.activations import InputQuantizer
from nuq_observers.observers.base import (
    NonUniformObserverBase,
    equalizer_of,
    quantizer_of,
    refuse_own_levels,
    role_for,
)
from nuq_observers.observers.factory import StockFlowMember, from_torchs_options
from nuq_observers.observers.fitted import OptimalObserver
from nuq_observers.observers.grid import BUFFERS
from nuq_observers.observers.modes import NOTHING_LEARNED, Learned, Mode, Phase
from nuq_observers.observers.quantizer import Quantizer
from nuq_observers.observers.weights import WeightQuantizer, as_matrix, normalised

SWITCHES = "observer_enabled", "fake_quant_enabled"
# The sign of the buffer `_last_switch` is that of `fake_quant_enabled`. Each change makes it so
# much larger that it decides the sign of any average. After six changes the majority does.
_LOUDER, _LOUDEST = 2.0**20, 2.0**120


class FakeQuantize(StockFlowMember, ao.FakeQuantizeBase):
    """Rounds onto an observer's levels, with a straight-through gradient.

    In `train()`, the levels are refitted on a schedule. A weight's scales follow the weight on
    every call, and its gradient is never masked. An activation's gradient is zero where a static
    scale clips it.

    In `eval()`, rounding is to nearest. Before the first training step, batches in `eval()`
    calibrate the levels. That step starts the statistics afresh, and from then on validation
    changes nothing.

    With the CUDA kernels, a step between refits causes no host-device synchronisation. A CUDA graph
    cannot refit, so it can capture only a module whose fit is frozen or learned.

    Args:
        observer: an observer class, or the result of its `with_args()`.
        refit_every: the number of training steps between refits. None refits at steps 0, 1, 2, 4, 8
            and 16, while the data changes fastest, and then every 32 steps.
        learn_scale: trains the scale, and so the clip, with the gradient of APoT and LSQ. Clipped
            weights then get no gradient. A weight learns a factor for each of its scales, and an
            activation learns one factor.
        learn_levels: trains the gaps between the levels. With this or `learn_scale`, the first
            training step makes the last fit.
        normalize: rounds ``(w - mean) / std`` in place of a weight, as the APoT paper does. This
            changes what the layer computes, so use it only before a BatchNorm.
        **observer_options: passed on to `observer`. Torch's own options are translated: `quant_min`
            and `quant_max` to `bits` and `signed`, `qscheme` and `ch_axis` to `axis`, and
            `averaging_constant` to `momentum`.
    """

    _max_bits = checks.MAX_BITS
    activation_post_process: NonUniformObserverBase
    _last_switch: Tensor
    _saved_switch: Tensor | None = None  # In a state_dict, where an average may be kept in place.

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        refuse_own_levels(cls, FakeQuantize)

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
        options = from_torchs_options(observer_options)
        built = None if isinstance(observer, nn.Module) else observer(**options)
        if not isinstance(built, NonUniformObserverBase):
            raise TypeError(
                f"observer must be one of our observer classes or its with_args(), got {observer!r}"
            )
        checks.integer("bits", built.bits, 1, self._max_bits)
        if learn_levels and quantizer_of(built).spec.level_bits is not None:
            raise ValueError(
                "learn_levels would move the levels off their integers (level_bits): learn the "
                "scale alone"
            )
        if learn_scale or learn_levels:
            quantizer_of(built).spec.format.require_native("learn_scale or learn_levels")
        # torch.ao finds observer state by this name.
        self.activation_post_process = built
        if refit_every is not None:
            refit_every = checks.integer("refit_every", refit_every, 1)
        self.refit_every = refit_every
        self.normalize = checks.flag("normalize", normalize)
        self._add_parameters(learn_scale, learn_levels)
        self._make_switches_float()
        # Mirrors of the base class's buffers: a branch on a tensor cannot be compiled.
        self._observing = self._quantizing = True
        self._note_switch(0.0)
        bind(self, None)

    @property
    def dtype(self) -> torch.dtype:
        return self.activation_post_process.dtype

    @property
    def equalization(self) -> Equalization | None:
        """The shift and the scale that even out an activation's channels, or None."""
        units = equalizer_calls.in_use(members.children(self)["activation_post_process"])
        if units is None:
            return None
        return Equalization(*units[:4], members.buffers(self).get("bias"), not self._quantizing)

    def enable_observer(self, enabled: bool = True) -> None:
        """Switches the recording of statistics, and with it refitting, on or off."""
        self._observing = bool(enabled)
        self.observer_enabled = torch.full_like(self.observer_enabled, self._observing)
        quantizer_of(self.activation_post_process).switch(mode_of(self))

    def disable_observer(self) -> None:
        """Freezes the levels and the scales."""
        self.enable_observer(False)

    def enable_fake_quant(self, enabled: bool = True) -> None:
        """Switches rounding on or off."""
        self._switch(bool(enabled))
        quantizer_of(self.activation_post_process).switch(mode_of(self))

    def disable_fake_quant(self) -> None:
        """Lets values pass unrounded. `convert` then leaves it float, unless all layers are so."""
        self.enable_fake_quant(False)

    def calculate_levels(self) -> tuple[Tensor, Tensor | None]:
        """The ``(levels, scale)`` in use. A weight's scales are those of the last call."""
        return self._grid()[:2]

    def forward(self, x: Tensor) -> Tensor:
        checks.float_tensor("x", x)
        if x.numel() == 0 or x.is_meta:
            return x
        observer = members.children(self)["activation_post_process"]
        quantizer = quantizer_of(observer)
        if torch.compiler.is_compiling():  # The graph must not depend on whether there is a fit.
            if isinstance(x, nn.Parameter) and quantizer.role is None:
                quantizer = torch.compiler.disable(bind)(self, "weight", shape=as_matrix(x).shape)
        elif not quantizer.stored.exists or quantizer.role is None:
            quantizer = bind(self, role_for(x), like=x)
        if not (self.training or is_traced() or is_capturing(x)):
            stored = quantizer.stored  # A frozen module must not make the host wait for a GPU.
            if self._observing or not self._quantizing or stored.was_written_to:
                refresh_switch(self)
        mode, learned = mode_of(self), self._learned(x.device)
        if not quantizer.spec.is_weight:
            return equalizer_calls.call(observer, x, mode, learned)
        x = normalised(x) if self.normalize else x
        matrix = as_matrix(x)
        if (columns := members.buffers(self).get("column_scale")) is None:
            out = calls.call(observer, matrix, mode, learned)
        else:
            basis = Basis(1, columns)
            out = basis.out_of(calls.call(observer, basis.into(matrix), mode, learned))
            out = out if mode.quantizing else matrix
        if matrix is x or not mode.quantizing:
            return x if out is matrix else out
        if x.is_contiguous():
            return out.view(x.shape)
        return torch.empty_like(x).copy_(out.reshape(x.shape))

    def train(self, mode: bool = True) -> "FakeQuantize":
        if not mode:  # An exporter may come next, and cannot look at the buffers.
            quantizer_of(self.activation_post_process).refresh()
        refresh_switch(self)
        passes.note_switching_model(self.activation_post_process)
        return super().train(mode)

    def _grid(self) -> Grid:
        return quantizer_of(self.activation_post_process).grid(self._learned())

    def _add_parameters(self, learn_scale: bool, learn_levels: bool) -> None:
        # Both are logarithms of factors on the fit. So they exist before any data does, weight
        # decay pulls them back to the fit, and no step can reorder the levels.
        gain, gaps = torch.zeros(1), torch.zeros(2**self.activation_post_process.bits - 1)
        self.log_gain = nn.Parameter(gain) if checks.flag("learn_scale", learn_scale) else None
        self.log_gaps = nn.Parameter(gaps) if checks.flag("learn_levels", learn_levels) else None

    def _learned(self, device: torch.device | None = None) -> Learned:
        if not (parameters := members.parameters(self)):
            return NOTHING_LEARNED
        gain, gaps = parameters.get("log_gain"), parameters.get("log_gaps")
        if gain is None and gaps is None:
            return NOTHING_LEARNED
        moved = [p if p is None or p.device == device else p.to(device) for p in (gain, gaps)]
        return Learned(*moved)

    def _size_parameters(self) -> None:
        """Gives the parameters their shapes in place, as an optimizer may already hold them."""
        quantizer = quantizer_of(self.activation_post_process)
        levels, scale, _ = quantizer.stored.padded()
        gain = scale.shape if quantizer.spec.is_weight and scale.dim() else (1,)
        gaps = (*levels.shape[:-1], levels.shape[-1] - 1)
        for parameter, shape in ((self.log_gain, gain), (self.log_gaps, gaps)):
            if parameter is not None and parameter.shape != shape:
                with statistics_mode():
                    parameter.data, parameter.grad = parameter.new_zeros(shape), None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FakeQuantize":
        """The parameters keep their dtype in a cast."""
        stored = quantizer_of(self.activation_post_process).stored
        stored.expect_dtype(fn(stored.padded()[1].new_empty(0)).dtype)
        last = self._last_switch
        super()._apply(keeping_dtype(fn), recurse)
        if last is not self._last_switch:  # `to_empty` would leave any number there.
            self._note_switch(0.0 if last.is_meta else float(last))
        return self

    def _shipped(self, weight: Tensor) -> tuple[Tensor, Grid]:
        quantizer = quantizer_of(self.activation_post_process)
        if not isinstance(quantizer, WeightQuantizer):
            raise TypeError(f"{quantizer.name} stands on a weight, but has role={quantizer.role!r}")
        quantizer.refresh()
        if self.normalize:
            narrow = weight.to(quantizer.trained_dtype(weight))
            weight = normalised(narrow).to(weight.dtype)
        weight = basis_of(self).into(quantizer.as_trained(weight))
        return weight, quantizer.grid(self._learned(), weight)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # A tool may have averaged these buffers. They are stored as torch stores them.
        for name, is_on in zip(SWITCHES, (self._observing, refresh_switch(self)), strict=True):
            key = prefix + name
            destination[key] = torch.full_like(destination[key], is_on, dtype=torch.uint8)
        key, saved = prefix + "fake_quant_enabled", self._saved_switch
        if saved is None or saved.device != destination[key].device:
            with statistics_mode():
                self._saved_switch = destination[key].clone()
        destination[key] = self._saved_switch

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (columns := state_dict.get(prefix + "column_scale")) is not None:
            scale_columns(self, columns)
        if (bias := state_dict.get(prefix + "bias")) is not None:
            self.register_buffer("bias", bias.to(self.observer_enabled.device, copy=True))
        for name, parameter in self.named_parameters(recurse=False):
            saved = state_dict.get(prefix + name, parameter)
            if parameter.shape != saved.shape and parameter.shape in ((1,), saved.shape[-1:]):
                parameter.data = parameter.new_zeros(saved.shape)  # It had no size yet.
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._make_switches_float()  # With assign=True they are the stored ones.
        if not self.observer_enabled.is_meta:
            self._observing = bool(self.observer_enabled)
            self._switch(bool(self.fake_quant_enabled))

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._make_switches_float()
        if "_last_switch" not in members.buffers(self):
            self._note_switch(0.0)
        bind(self, None)

    def _switch(self, is_on: bool) -> None:
        size = 1.0 if self._last_switch.is_meta else max(1.0, abs(float(self._last_switch)))
        size = min(size * (1 if is_on == refresh_switch(self) else _LOUDER), _LOUDEST)
        self._quantizing, self._saved_switch = is_on, None
        self.fake_quant_enabled = torch.full_like(self.fake_quant_enabled, is_on)
        self._note_switch(size if is_on else -size)

    def _note_switch(self, value: float) -> None:
        """Zero stands for the present position."""
        value, device = value or (1 if self._quantizing else -1), self.fake_quant_enabled.device
        with statistics_mode():
            last = torch.full((1,), value, dtype=torch.float32, device=device)
        self.register_buffer("_last_switch", last, persistent=False)

    def _make_switches_float(self) -> None:
        """On a GPU, torch's AveragedModel cannot average integer buffers."""
        for name in SWITCHES:
            setattr(self, name, getattr(self, name).float())


def refresh_switch(module: FakeQuantize) -> bool:
    """Whether `module` rounds. A copy or an average of a model's buffers follows that model."""
    saved = module._saved_switch
    switches = [module._last_switch] + ([] if saved is None else [saved])
    if switches[0].is_meta or all(map(seals.is_sealed, switches)):
        return module._quantizing
    last = float(module._last_switch)
    if saved is not None and not saved.is_meta and bool(saved) != module._quantizing:
        module._quantizing = bool(saved)
        module._note_switch(abs(last) if module._quantizing else -abs(last))
    elif abs(last) > 0 and (last > 0) != module._quantizing:
        module._quantizing, module._saved_switch = last > 0, None
    for switch in switches:
        seals.seal(switch)
    return module._quantizing


def mode_of(module: FakeQuantize) -> Mode:
    return Mode(module.training, module._observing, module._quantizing, module.refit_every)


def learned_of(module: FakeQuantize) -> Learned:
    return module._learned()


def is_calibrating(module: FakeQuantize) -> bool:
    """Whether a batch in `eval()` would move its levels."""
    quantizer = quantizer_of(module.activation_post_process)
    mode = mode_of(module)._replace(training=False)
    return quantizer.phase(mode, module._learned()) is Phase.CALIBRATING


def last_grid(module: FakeQuantize) -> Grid:
    """What the last call rounded onto. Unlike `grid_of`, this never refits."""
    quantizer = quantizer_of(module.activation_post_process)
    return quantizer.traced_grid(None, mode_of(module), module._learned())


def bind(
    module: FakeQuantize,
    role: str | None,
    *,
    shape: Sequence[int] | None = None,
    like: Tensor | None = None,
) -> Quantizer:
    """Tells `module` its role, if it has none, and the shape of what it will round."""
    quantizer = quantizer_of(module.activation_post_process, role)
    if isinstance(quantizer, InputQuantizer):
        quantizer.will_train = True
    if quantizer.role == "activation":
        if module.normalize:
            raise ValueError("normalize is for weights, and this FakeQuantize has an activation")
        if module.log_gain is not None and quantizer.spec.has_groups:
            raise ValueError("an activation's group scales are computed on each call, not learned")
    if like is not None:
        quantizer.refresh()
        shape = (as_matrix(like) if quantizer.spec.is_weight else like).shape
    if shape is not None:
        quantizer.expect(shape)
        module._size_parameters()
    return quantizer


def adopt(
    module: FakeQuantize, levels: Tensor, scale: Tensor | None, weight: Tensor | None
) -> None:
    """Has `module` take over the fit of a converted model, and never refit."""
    quantizer_of(module.activation_post_process).adopt(levels, scale, weight)
    module._size_parameters()


def scale_columns(module: FakeQuantize, scale: Tensor) -> None:
    """From now on `module` rounds its weight in units of these, which do not train."""
    module.register_buffer("column_scale", scale.to(module.observer_enabled.device, copy=True))


def basis_of(module: FakeQuantize) -> Basis:
    return Basis(1, members.buffers(module).get("column_scale"))


def follow(
    module: FakeQuantize,
    mode: Mode,
    role: str | None,
    counts: tuple[int, int],
    buffers: dict[str, Tensor],
) -> None:
    """Has `module` go on from where its replica on another rank is."""
    bind(module, role).follow(counts, [buffers[name] for name in BUFFERS])
    if (own := equalizer_of(module.activation_post_process)) is not None:
        own.replace(buffers[equalizer.BUFFER])
    module._size_parameters()
    module._observing = mode.observing
    module.observer_enabled = torch.full_like(module.observer_enabled, mode.observing)
    module._switch(mode.quantizing)


def shipped(module: FakeQuantize, weight: Tensor) -> tuple[Tensor, Grid]:
    """The values that `eval()` rounds for this weight's matrix, and what it rounds them onto."""
    return module._shipped(weight)


def grid_of(module: FakeQuantize | NonUniformObserverBase) -> Grid:
    """What `module.calculate_levels()` returns, with all that goes with it."""
    if isinstance(module, FakeQuantize):
        return module._grid()
    return quantizer_of(module).observed_grid()
