"""Everything that an observer learns, and its form in a state_dict."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nuq_observers import _checks, _ranks
from nuq_observers.fit.channels import add_rows
from nuq_observers.summary import Summary, merge_range

FORMAT_VERSION = 1
_NUMBERS = {
    "role": (str, type(None)),
    "steps": int,
    "seen": int,
    "left_out": int,
    "stretch": float,
    "calibrated": bool,
    "adopted": bool,
}
_TENSORS = ("range", "unit", "channels", "levels", "scale", "fitted_scale", "fitted_reach")
KEYS = ("header", "bins", "moments", "limits", *_TENSORS)


@dataclasses.dataclass
class State:
    """Kept outside the module's buffers, which `.half()` would round and DDP would overwrite."""

    summary: Summary
    role: str | None
    steps: int = 0  # Training steps that a FakeQuantize has taken.
    seen: int = 0
    left_out: int = 0
    range: Tensor | None = None  # The least and the greatest value, for each channel with `axis`.
    unit: Tensor | None = None  # What each channel's values were divided by in the summary.
    channels: Tensor | None = None  # The histogram of each channel, for `per_channel_levels`.
    calibrated: bool = False  # Whether a weight's columns were weighted by their inputs.
    adopted: bool = False  # Whether the fit came from a converted model, and is never replaced.

    # The fit in use. `stretch` takes the levels to the summary's units.
    levels: Tensor | None = None
    scale: Tensor | None = None
    stretch: float = 1.0
    # A weight's scales and largest magnitudes when it was last fitted.
    fitted_scale: Tensor | None = None
    fitted_reach: Tensor | None = None

    def move(self, device: torch.device) -> None:
        self.summary.to(device)
        for name in _TENSORS:
            if name != "channels" and (tensor := getattr(self, name)) is not None:
                setattr(self, name, tensor.to(device))

    def to_tensors(self, settings: dict[str, Any]) -> dict[str, Tensor]:
        """Always the same keys, and only tensors, so that strict loading and safetensors work."""
        tensors = {name: getattr(self, name) for name in _TENSORS}
        header = {
            "version": FORMAT_VERSION,
            "settings": settings,
            "absent": [name for name, tensor in tensors.items() if tensor is None],
            **{name: getattr(self, name) for name in _NUMBERS},
        }
        return {
            "header": torch.tensor(list(json.dumps(header).encode()), dtype=torch.uint8),
            **self.summary.state(),
            **{name: torch.empty(0) if t is None else t.clone() for name, t in tensors.items()},
        }

    def merged_across_ranks(self, name: str, averages_units: bool) -> "State":
        """A state that has seen every rank's data. This one keeps its own, so none counts twice."""
        tensors = (None if t is None else t.cpu() for t in (self.range, self.unit, self.channels))
        gathered = _ranks.gather(name, (self.summary, self.seen, *tensors))
        summaries, counts, *parts = zip(*gathered, strict=True)
        ranges, units, channels = ([t for t in part if t is not None] for part in parts)
        merged = State(Summary(self.summary.mantissa_bits), self.role, seen=sum(counts))
        for summary in summaries:
            merged.summary.merge(summary)
        if ranges:
            merged.range = ranges[0]
            for other in ranges[1:]:
                merge_range(merged.range, other)
            merged.range = merged.range.to(self.summary.ends.device)
        if units:
            merged.unit = (
                torch.stack(units).mean(0) if averages_units else torch.stack(units).amax(0)
            )
        if channels:
            merged.channels = add_rows(torch.cat(channels))
        return merged

    def restored(self, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> "State":
        """A new state from `tensors`, which an observer with the same settings must have saved."""
        header = json.loads(bytes(tensors["header"].tolist()))
        _checks.version(header["version"], FORMAT_VERSION)
        for name, saved in header["settings"].items():
            if saved != settings.get(name):
                raise ValueError(
                    f"it has {name}={saved!r}, but the observer has {settings.get(name)!r}"
                )
        for name, kind in _NUMBERS.items():
            if not isinstance(header[name], kind):  # type: ignore[arg-type]
                raise ValueError(f"its {name} is {header[name]!r}")
        if None not in (self.role, header["role"]) and self.role != header["role"]:
            raise ValueError(f"it has role={header['role']!r}, but the observer has {self.role!r}")

        state = State(
            Summary(self.summary.mantissa_bits), **{name: header[name] for name in _NUMBERS}
        )
        state.role = state.role or self.role
        state.summary.load_state(dict(tensors))
        for name in set(_TENSORS).difference(header["absent"]):
            _checks.float_tensor(name, tensors[name])
            setattr(state, name, tensors[name].detach().clone())
        if state.levels is not None:
            state.levels = _checks.table(state.levels)
        if state.channels is not None and state.channels.shape[1:] != (3,):
            raise ValueError(f"its channels have the shape {tuple(state.channels.shape)}")
        return state
