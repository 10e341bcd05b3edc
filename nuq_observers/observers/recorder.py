"""The half of an observer that holds its options, and records and stores what it sees."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nuq_observers import _ao, _checks, ops
from nuq_observers._kernels import scales
from nuq_observers._kernels.blocks import Blocks
from nuq_observers.fit.channels import record_channels
from nuq_observers.fit.record import record
from nuq_observers.observers import clipping, state
from nuq_observers.observers.factory import StockFlowMember
from nuq_observers.observers.options import Options
from nuq_observers.summary import MANTISSA_BITS, Summary, merge_range


def statistics_mode() -> contextlib.AbstractContextManager[Any]:
    """No gradients, and no inference tensors either: what is learned must serve training later."""
    return _out_of_inference() if torch.is_inference_mode_enabled() else torch.no_grad()


@contextlib.contextmanager
def _out_of_inference() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


class Recorder(StockFlowMember, _ao.ObserverBase):
    """`NonUniformObserverBase` describes the arguments."""

    _max_bits = _checks.MAX_BITS
    _device = torch.device("cpu")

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
    ) -> None:
        super().__init__(dtype or _ao.ACTIVATION_TAG)
        _checks.one_of("role", role, (None, "weight", "activation"))
        bits = _checks.integer("bits", bits, 1, self._max_bits)
        self._options = Options.checked(
            bits,
            signed,
            axis,
            group_size,
            per_channel_levels,
            scale_dtype,
            clip,
            rounding,
            momentum,
        )
        self._state = state.State(Summary(max(MANTISSA_BITS, min(bits, 8) + 1)), None)
        self._dtype_given = dtype is not None
        self._layer: str | None = None
        self._assume_role(role)

    @property
    def bits(self) -> int:
        return self._options.bits

    @property
    def axis(self) -> int | None:
        return self._options.axis

    @property
    def group_size(self) -> int | None:
        return self._options.group_size

    @property
    def scale_dtype(self) -> torch.dtype:
        return self._options.scale_dtype

    @property
    def left_out(self) -> int:
        """How many NaN, infinite or mask values have passed."""
        self._settle()
        return self._state.left_out

    def extra_repr(self) -> str:
        settings = {key: value for key, value in self._settings().items() if key != "observer"}
        return ", ".join(f"{key}={value}" for key, value in settings.items() if value is not None)

    def _gains_from_sign(self) -> bool:
        """Whether the two sides of the table can differ, so that a negative scale is of use."""
        return False

    def _settings(self) -> dict[str, Any]:
        """What saved state must agree on."""
        options = dataclasses.asdict(self._options)
        options["scale_dtype"] = str(self.scale_dtype).removeprefix("torch.")
        return {"observer": type(self).__name__, **options}

    # Policy

    def _assume_role(self, role: str | None) -> None:
        self._state.role = self._state.role or role
        if self._is_weight and not self._dtype_given:
            self.dtype = _ao.WEIGHT_TAG

    @property
    def _is_weight(self) -> bool:
        return self._state.role == "weight"

    @property
    def _is_whole(self) -> bool:
        return self.axis is None and self.group_size is None

    @property
    def _clip(self) -> str | float:
        """The clip in force.

        Without data, a search for the least weight error clips the largest weights, and makes a
        worse model.
        """
        if self._options.clip is not None:
            return self._options.clip
        if self._options.stochastic or (self.group_size is not None and not self._is_weight):
            return "max"
        blind = self._is_weight and not self._state.calibrated
        return "max" if blind and not self._is_whole and self.bits >= 3 else "mse"

    @property
    def _signed(self) -> bool:
        if self._options.signed is not None:
            return self._options.signed
        return self._state.range is not None and bool((self._state.range[0] < 0).any())

    @property
    def _flips(self) -> bool:
        """Whether scales may be negative, which spares the table one of its two ends."""
        free = self._options.clip is None and not self._options.stochastic
        return (
            free
            and self.scale_dtype is not scales.E8M0
            and self._gains_from_sign()
            and self._signed
        )

    # Recording

    def _record(self, x: Tensor, wait: bool = True, importance: Tensor | None = None) -> None:
        """Adds a batch. Without `wait`, nothing in it makes the host wait for the device."""
        if x.device != self._device and not x.is_meta:
            self._move(x.device)
        known, blocks = self._state, Blocks(x.shape, self.axis, self.group_size)
        if self._options.per_channel_levels:
            blocks.check((x.shape[blocks.axis or 0], 2))
        low, high = ranges = ops.block_range(x, self.axis, self.group_size)
        if self._options.signed is False:
            low = low.clamp(min=0)
        per_channel = self.axis is not None and self.group_size is None
        if self.group_size is None:
            self._merge_range(torch.stack(ranges))
        else:
            ends = torch.stack([ranges[0].min(), ranges[1].max()])
            tables = self._options.per_channel_levels  # Then the range remembers their number.
            self._merge_range(ends[:, None].repeat(1, x.shape[self.axis or 0]) if tables else ends)

        unit = None
        if not blocks.is_whole:
            if per_channel and not isinstance(self._clip, float):
                low, high = self._reachable_range()
            unit = clipping.block_unit(
                x, blocks, low, high, self._clip, self._is_weight and self._flips
            )
            if per_channel:
                unit = self._merged_unit(unit, x.numel())
                known.unit = unit if known.unit is None else known.unit.to(unit).copy_(unit)
        options: dict[str, Any] = {"weight": importance, "momentum": self._options.momentum}
        record(known.summary, x, blocks=blocks, unit=unit, ranges=ranges, wait=wait, **options)
        if self._options.per_channel_levels and unit is not None:
            known.channels = record_channels(known.channels, x, blocks, unit, **options)
        known.seen += x.numel()
        if wait:
            self._settle()

    def _settle(self) -> None:
        """Collects the count of left-out values from the device, and warns of the first."""
        known, left_out = self._state, self._state.summary.take_left_out()
        known.left_out += left_out
        if left_out and known.left_out == left_out:
            self._warn(f"left {left_out} NaN, infinite or mask values out of its statistics")

    def _merge_range(self, batch: Tensor) -> None:
        known = self._state
        if known.range is None:
            known.range = batch
        elif known.range.shape == batch.shape:
            known.range = known.range.to(batch)
            merge_range(known.range, batch, self._options.momentum)
        else:
            raise ValueError(
                f"{self._name} has seen {known.range.shape[-1]} channels along axis {self.axis}, "
                f"and now gets {batch.shape[-1]}"
            )

    def _merged_unit(self, unit: Tensor, count: int) -> Tensor:
        """Percentiles of batches cannot be merged, so each channel keeps their running mean."""
        old = self._state.unit
        if old is None or not isinstance(self._clip, float):
            return unit
        old, share = old.to(unit), self._options.momentum or count / (self._state.seen + count)
        return torch.where((old == 0) | (unit == 0), old + unit, old.lerp(unit, share))

    def _reachable_range(self) -> tuple[Tensor, Tensor]:
        assert self._state.range is not None
        low, high = self._state.range
        return low.clamp(min=0) if self._options.signed is False else low, high

    # Messages

    @property
    def _name(self) -> str:
        layer = "" if self._layer is None else f" of layer {self._layer!r}"
        return f"{type(self).__name__}{layer}"

    def _warn(self, message: str) -> None:
        warnings.warn(f"{self._name} {message}", stacklevel=2)

    # Devices

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Recorder":
        """The state follows `.to(device)`, and keeps its dtypes."""
        device = fn(torch.empty(0, device=self._device)).device
        if device.type != "meta":
            self._move(device)
        return super()._apply(fn, recurse)

    def _move(self, device: torch.device) -> None:
        self._device = device
        with statistics_mode():
            self._state.move(device)

    def _replicate_for_data_parallel(self) -> "Recorder":
        raise RuntimeError("nn.DataParallel's threads would share one observer: use DDP instead")

    # state_dict

    def __getattr__(self, name: str) -> Any:
        # torch.distributed.checkpoint looks up each key of a state_dict as an attribute.
        if name in state.KEYS and "_state" in vars(self):
            return self._state.to_tensors(self._settings())[name]
        return super().__getattr__(name)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._settle()
        tensors = self._state.to_tensors(self._settings())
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
        keys = [prefix + key for key in state.KEYS]
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in keys]
        if absent := [key for key in keys if key not in state_dict]:
            missing_keys += absent
            return
        try:
            with statistics_mode():
                tensors = {key: state_dict[prefix + key] for key in state.KEYS}
                self._state = self._state.restored(tensors, self._settings())
        except (KeyError, TypeError, ValueError) as error:
            # Raised here, because torch.ao's load_observer_state_dict drops error_msgs.
            where = prefix.rstrip(".") or self._name
            raise RuntimeError(f"cannot load the observer state of {where}: {error}") from error
        self._move(self._device)
        self._assume_role(None)
