"""The module that every observer is. It is thin: a `Quantizer` owns what it learns."""

import copy
import copyreg
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from nuq_observers._support import ao, checks
from nuq_observers._support.tracing import statistics_mode
from nuq_observers.fit.clipping import checked_clip
from nuq_observers.formats import Granularity
from nuq_observers.nn import members
from nuq_observers.nn.layers import shallow_copy
from nuq_observers.observers import equalizer, state, tickets
from nuq_observers.observers.activations import InputQuantizer
from nuq_observers.observers.equalizer import Channels, Equalizer
from nuq_observers.observers.factory import StockFlowMember
from nuq_observers.observers.grid import BUFFERS, StoredFit
from nuq_observers.observers.modes import NOTHING_LEARNED, OBSERVING
from nuq_observers.observers.options import OPTIONAL, Spec
from nuq_observers.observers.quantizer import Quantizer
from nuq_observers.observers.weights import WeightQuantizer, as_matrix

Constructor = TypeVar("Constructor", bound=Callable[..., None])


def _refusing_torchs_fake_quantize(constructor: Constructor) -> Constructor:
    @functools.wraps(constructor)
    def construct(self: Any, *args: Any, **keywords: Any) -> None:
        if "is_dynamic" in keywords:  # It alone passes this.
            raise TypeError(
                f"torch's FakeQuantize rounds onto a uniform grid, and cannot use "
                f"{type(self).__name__}: use nuq.FakeQuantize (nuq_observers.FakeQuantize)"
            )
        constructor(self, *args, **keywords)

    return cast(Constructor, construct)


class NonUniformObserverBase(StockFlowMember, ao.ObserverBase):
    """The base of all observers. An observer returns its input unchanged, and fits levels to it.

    To write your own observer, override `place_levels`. NaN, infinities and attention masks are
    left out of the statistics, and counted in `left_out`. The first of them gives a warning.

    Args:
        bits: the width of a code, from 1 to 8, including the sign.
        signed: whether the levels include negative values. None chooses unsigned levels if no
            negative value was seen.
        axis: gives each channel along this dimension its own scale.
        group_size: gives each group of this many values along the last dimension its own scale. An
            activation's group scales are computed on each call.
        per_channel_levels: gives each channel along `axis` its own table of levels. `axis` then
            defaults to 0.
        scale_dtype: the dtype in which scales are stored. None is bfloat16 with `group_size`, and
            float32 without it.
        clip: how the scale is chosen: "max" (absmax), "mse" (the least squared error), or a
            percentile of the magnitudes, such as 99.9. None is "max" for stochastic rounding, for
            an activation's groups, and for weights of 3 bits or more that have channel or group
            scales and no calibration data. Elsewhere None is "mse".
        rounding: "nearest", or "stochastic" during training. A converted model always rounds to
            nearest.
        momentum: the weight of the newest batch in the statistics. None weights all batches
            equally in calibration, and lets them fade by 5% a step in training.
        offset: lets a fixed table be its unsigned form shifted down, if that suits the data better
            than the signed form, as it does after GELU. None does so for an activation with one
            scale and no `signed`, if that saves a quarter of the squared error. For activations in
            `nuq.integer`, None is True.
        level_bits: restricts the levels to integers of this width, times one step. A fixed table
            whose levels are already in integer ratios is not changed. None sets no limit, except in
            `nuq.integer`, where it is 8.
        role: "weight" or "activation". The flows set it. A weight is seen as the matrix (output
            channels, the rest), and only its latest value counts. An activation's statistics
            accumulate. None takes an `nn.Parameter` for a weight, and any other tensor for an
            activation.
        dtype: the tag that torch.ao's flows read. It does not affect the levels.
        factory_kwargs: accepted because torch.ao passes it, and ignored.
    """

    _max_bits = checks.MAX_BITS
    # Whether the two sides of the table can differ, so that a negative scale is of use.
    _gains_from_sign = False
    # Whether the levels are fitted one by one, so that distillation may move them.
    _fits_freely = False
    _quantizer: Quantizer
    _awaited: Channels | None = None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        refuse_own_levels(cls, NonUniformObserverBase)

    @_refusing_torchs_fake_quantize
    def __init__(
        self,
        bits: int = 4,
        *,
        signed: bool | None = None,
        axis: int | None = None,
        group_size: int | None = None,
        per_channel_levels: bool = False,
        scale_dtype: torch.dtype | None = None,
        clip: str | float | None = None,
        rounding: str = "nearest",
        momentum: float | None = None,
        role: str | None = None,
        dtype: torch.dtype | None = None,
        factory_kwargs: dict[str, Any] | None = None,
        offset: bool | None = None,
        level_bits: int | None = None,
    ) -> None:
        super().__init__(dtype or ao.ACTIVATION_TAG)
        checks.one_of("role", role, (None, "weight", "activation"))
        bits = checks.integer("bits", bits, 1, self._max_bits)
        checks.one_of("signed", signed, (None, True, False))
        checks.one_of("rounding", rounding, checks.ROUNDINGS)
        axis, group_size = Granularity.checked(axis, group_size)
        if checks.flag("per_channel_levels", per_channel_levels) and axis is None:
            axis = 0
        if scale_dtype is None:
            scale_dtype = torch.float32 if group_size is None else torch.bfloat16
        checks.one_of("scale_dtype", scale_dtype, checks.SCALE_DTYPES)
        is_whole = axis is None and group_size is None
        if offset is not None and checks.flag("offset", offset) and not is_whole:
            raise ValueError(
                "offset=True needs one scale for the tensor: no axis and no group_size"
            )
        if level_bits is not None:
            level_bits = checks.integer("level_bits", level_bits, 2, 16)
        self._options: dict[str, Any] = {
            "bits": bits,
            "signed": None if signed is None else bool(signed),
            "axis": axis,
            "group_size": group_size,
            "per_channel_levels": bool(per_channel_levels),
            "scale_dtype": scale_dtype,
            "clip": checked_clip(clip),
            "rounding": rounding,
            "momentum": None if momentum is None else checks.share("momentum", momentum),
            "offset": offset,
            "level_bits": level_bits,
        }
        self._dtype_given = dtype is not None
        self._start(role)

    @property
    def bits(self) -> int:
        return self._options["bits"]

    @property
    def axis(self) -> int | None:
        return self._options["axis"]

    @property
    def group_size(self) -> int | None:
        return self._options["group_size"]

    @property
    def scale_dtype(self) -> torch.dtype:
        return self._options["scale_dtype"]

    @property
    def left_out(self) -> int:
        """How many NaN, infinite or mask values have passed."""
        return self._quantizer.count_left_out()

    def forward(self, x: Tensor) -> Tensor:
        """Adds `x` to the statistics, and returns it unchanged."""
        checks.float_tensor("the observed tensor", x)
        if x.numel():
            quantizer = quantizer_of(self, role_for(x))
            seen = as_matrix(x.detach()) if quantizer.spec.is_weight else x.detach()
            if (own := equalizer_of(self)) is not None and not own.channels.is_folded:
                cast(InputQuantizer, quantizer).equalize(x, OBSERVING, NOTHING_LEARNED, None)
            with statistics_mode():
                quantizer.observe(own.current.observed(seen) if own and own.current else seen)
        return x

    def calculate_levels(self) -> tuple[Tensor, Tensor | None]:
        """Fits levels and scales to what has been seen.

        Returns:
            ``(levels, scale)``, to pass to `fake_quantize` with this observer's `axis` and
            `group_size`. The scale is None for an activation's groups, whose scales are computed on
            each call. A named format's minima are not among them: they come from the values.
        """
        return self._quantizer.observed_grid()[:2]

    def place_levels(self, values: Tensor, weights: Tensor) -> Tensor:
        """Chooses levels for a histogram. Override it to write an observer for both PTQ and QAT.

        With a scale for each channel or group, each value has been divided by the absmax of its
        block. A percentile `clip` has already been applied.

        Args:
            values: the histogram's points: increasing, in float32 and on the CPU. The first and the
                last are the ends of the range.
            weights: how much each point counts. They sum to one, and some may be zero.

        Returns:
            At most ``2**bits`` levels, in the units of `values`.
        """
        raise NotImplementedError(f"{type(self).__name__} must override place_levels")

    def extra_repr(self) -> str:
        settings = {key: value for key, value in self._settings().items() if key != "observer"}
        return ", ".join(f"{key}={value}" for key, value in settings.items() if value is not None)

    def _settings(self) -> dict[str, Any]:
        """What saved state must agree on."""
        used = {k: v for k, v in self._options.items() if v is not None or k not in OPTIONAL}
        scale_dtype = checks.dtype_name(self.scale_dtype)
        return {"observer": type(self).__name__, **used, "scale_dtype": scale_dtype}

    # The quantizer

    def _start(self, role: str | None) -> None:
        """Buffers that came from a pickle stay, since other objects or processes may share them."""
        stored = StoredFit(members.buffers(self), 2 ** min(self.bits, checks.MAX_BITS))
        self._quantizer, self._ticket = self._new_quantizer(role, stored), tickets.issue(self)

    def _new_quantizer(self, role: str | None, stored: StoredFit) -> Quantizer:
        is_weight = role == "weight"
        if is_weight and not self._dtype_given:
            self.dtype = ao.WEIGHT_TAG
        spec = Spec(self._options, is_weight, self._fits_freely, self._gains_from_sign)
        if role == "activation":
            spec.format.require_native("activations")
        return (WeightQuantizer if is_weight else InputQuantizer)(self, spec, role, stored)

    def _assume_role(self, role: str) -> None:
        old = self._quantizer
        if role == "weight":
            self._quantizer = self._new_quantizer(role, old.stored)
            self._quantizer.layer, self._quantizer.statistics = old.layer, old.statistics
        else:
            old.spec.format.require_native("activations")
            old.role = role

    # Copies and pickles

    def __reduce_ex__(self, protocol: Any) -> Any:
        attributes = {k: v for k, v in self.__getstate__().items() if k != "_ticket"}
        attributes["_quantizer"] = state.to_pickle(self._quantizer, self._settings())
        attributes["_channels"] = getattr(equalizer_of(self), "channels", None)
        return copyreg.__newobj__, (type(self),), attributes  # type: ignore[attr-defined]

    def __copy__(self) -> Any:
        return shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        with statistics_mode():
            twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        own = attributes.pop("_state", None) or attributes.pop("_quantizer")
        layer, is_older = attributes.pop("_layer", None), type(attributes["_options"]) is not dict
        channels = attributes.pop("_channels", None)
        super().__setstate__(attributes)
        if isinstance(own, Quantizer) and not is_older:  # A deep copy.
            self._quantizer, self._ticket = own, tickets.issue(self)
            if own.observer is None:  # Copies of shallow copies share one.
                own.belong_to(self)
            own.move(own.stored.device)
            return
        self._options = vars(self._options) if is_older else self._options
        self._start(getattr(own, "role", None))
        self._quantizer.layer = layer
        if channels is not None:
            equalize(self, channels)
        with statistics_mode():
            self._restore(state.from_pickle(own, self._quantizer))

    # Devices

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The state follows `.to(device)` with its values and precision, even in `to_empty`."""
        quantizer = self._quantizer
        device = fn(torch.empty(0, device=quantizer.stored.device)).device
        if device.type != "meta":
            quantizer.move(device)
        own = {id(buffer) for buffer in self._own_buffers().values()}
        return super()._apply(lambda tensor: tensor if id(tensor) in own else fn(tensor), recurse)

    def _own_buffers(self) -> dict[str, Tensor]:
        own = members.buffers(self)
        return {name: own[name] for name in (*BUFFERS, equalizer.BUFFER) if name in own}

    def _replicate_for_data_parallel(self) -> Any:
        raise RuntimeError("nn.DataParallel's threads would share one observer: use DDP instead")

    # state_dict

    def __getattr__(self, name: str) -> Any:
        # torch.distributed.checkpoint looks up each key of a state_dict as an attribute.
        if name in state.OTHER_KEYS and "_quantizer" in vars(self):
            tensors = state.to_tensors(self._quantizer, self._settings())
            if name in tensors:
                return tensors[name]
        return super().__getattr__(name)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        tensors = state.to_tensors(self._quantizer, self._settings())
        destination.update({prefix + key: tensor for key, tensor in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        given = {k.removeprefix(prefix): t for k, t in state_dict.items() if k.startswith(prefix)}
        try:
            if equalizer.BUFFER in given:
                tell_length(self, given[equalizer.BUFFER].shape[-1])
            keys = state.keys_of(given, self._quantizer)
            if absent := [prefix + key for key in keys if key not in given]:
                missing_keys += absent
                return
            with statistics_mode():
                self._restore(state.from_tensors(given, self._quantizer, self._settings()))
        except (KeyError, TypeError, ValueError, IndexError) as error:
            # Raised here, because torch.ao's load_observer_state_dict drops error_msgs.
            where = prefix.rstrip(".") or self._quantizer.name
            raise RuntimeError(f"cannot load the observer state of {where}: {error}") from error
        # What remains is a subclass's, or unexpected.
        own = *keys, equalizer.MOMENTS  # A partial load of older state leaves that key in.
        rest = {prefix + key: tensor for key, tensor in given.items() if key not in own}
        rest |= {prefix + name: buffer for name, buffer in self._own_buffers().items()}
        lists = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, *lists)

    def _restore(self, saved: state.Saved) -> None:
        saved.restore(quantizer_of(self, saved.role))


def quantizer_of(observer: NonUniformObserverBase, role: str | None = None) -> Quantizer:
    """The way to an observer's state, from anywhere else. It takes `role` if it has none yet."""
    if role is not None and observer._quantizer.role is None:
        observer._assume_role(role)
    return observer._quantizer


def equalizer_of(observer: NonUniformObserverBase) -> Equalizer | None:
    return getattr(observer._quantizer, "equalizer", None)


def equalize(observer: NonUniformObserverBase, channels: Channels) -> None:
    """Lets an activation's observer with one scale even out these channels."""
    quantizer, options = quantizer_of(observer), observer._options
    is_open = isinstance(quantizer, InputQuantizer) and not (
        quantizer.equalizer or quantizer.stored.exists or quantizer.statistics.seen
    )
    if is_open and quantizer.spec.is_whole and channels.length > 1:
        # Each of these asks for levels that stand where the user has put them.
        is_placed = options["signed"] is False or options.get("offset") is False
        channels = channels._replace(shifts=channels.shifts and not is_placed)
        own = Equalizer(channels, observer.bits, members.buffers(observer))
        cast(InputQuantizer, quantizer).equalizer = own


def await_channels(observer: NonUniformObserverBase, channels: Channels) -> None:
    """Their length comes with `tell_length`, or with a stored state."""
    observer._awaited = channels


def tell_length(observer: Any, length: int) -> None:
    if (awaited := vars(observer).pop("_awaited", None)) is not None:
        equalize(observer, awaited._replace(length=length))


def role_for(x: Tensor) -> str:
    return "weight" if isinstance(x, nn.Parameter) else "activation"


def refuse_own_levels(cls: Any, base: Any) -> None:
    """Nothing would call the override, and the model would not be the one that it describes."""
    if cls.calculate_levels is not base.calculate_levels:
        raise TypeError(
            f"{cls.__name__} overrides calculate_levels: override an observer's place_levels"
        )


def settings_of(observer: NonUniformObserverBase) -> dict[str, Any]:
    return observer._settings()


def ticket_of(observer: NonUniformObserverBase) -> Tensor:
    return observer._ticket
