"""A quantizer's state in a state_dict, and the reading of every released version of it.

The keys and the shapes never depend on the data, and all numbers are finite floats, so that tools
which average two state_dicts can take these too. docs/format.md describes them.
"""

import dataclasses
import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers._support import checks
from nuq_observers._support.devices import in_float64
from nuq_observers.fit.channel_moments import Moments
from nuq_observers.observers import equalizer
from nuq_observers.observers.activations import InputQuantizer
from nuq_observers.observers.grid import BUFFERS, UNANCHORED, Fit, Status, padded
from nuq_observers.observers.options import OPTIONAL, Spec
from nuq_observers.observers.quantizer import Quantizer
from nuq_observers.observers.sample import Sample, can_sample
from nuq_observers.observers.statistics import Statistics
from nuq_observers.observers.weights import WeightQuantizer

FORMAT_VERSION = 3  # Only a quantizer that may even out channels writes it. Others write 2.
_HISTOGRAM = "bins", "moments", "limits"
_STATISTICS = "range", "unit", "channels"
_KEYS_OF_2 = ("header", "counters", *_HISTOGRAM, *_STATISTICS, "sample", "counts", "trained_scale")
_TENSORS_OF_1 = (*_STATISTICS, "levels", "scale", "fitted_scale", "fitted_reach")
_KEYS = {1: ("header", *_HISTOGRAM, *_TENSORS_OF_1), 2: (*BUFFERS, *_KEYS_OF_2)}
_KEYS[3] = (*_KEYS[2], equalizer.BUFFER, equalizer.MOMENTS)
OTHER_KEYS = (*_KEYS_OF_2, equalizer.MOMENTS)
# What a pickle keeps of a quantizer beside its state.
_NOTES = "layer", "latest_scale", "warned_of_collapse", "_saw_float"
_OCTAVES = 64  # As many as the stored histogram has room for, counting both signs.


class _Counters(NamedTuple):
    steps: float
    passes: float
    stamp: float  # A checksum of the steps and the histogram.
    square: float  # A mean of different states fails to match it.
    seen: float
    left_out: float
    is_weight: float
    is_activation: float
    is_stale: float
    is_provisional: float
    has_range: float
    has_unit: float
    has_trained_scale: float


@dataclasses.dataclass
class Saved:
    """State that has been read and checked, so that restoring it cannot fail."""

    role: str | None
    steps: int
    left_out: int
    statistics: Statistics
    buffers: list[Tensor] | None
    is_stale: bool
    passes: int = 0
    is_provisional: bool = False
    sample: Sample | None = None
    trained_scale: Tensor | None = None
    channel_units: Tensor | None = None
    channel_moments: Moments | None = None
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    def restore(self, quantizer: Quantizer) -> None:
        stored = quantizer.stored
        stored.replace(self.buffers or [torch.zeros_like(tensor) for tensor in stored.tensors()])
        quantizer.steps, quantizer.passes = self.steps, self.passes
        quantizer.left_out = self.left_out
        quantizer.statistics, quantizer.proposal = self.statistics, None
        if isinstance(quantizer, WeightQuantizer):
            quantizer.latest_scale = quantizer.trained_scale = self.trained_scale
        if isinstance(quantizer, InputQuantizer):
            quantizer.is_stale, quantizer.is_provisional = self.is_stale, self.is_provisional
            if (own := quantizer.equalizer) is not None:
                own.moments, own.rows = self.channel_moments, None
                if self.channel_units is None:  # What was fitted without them keeps its meaning.
                    own.write(None, is_pinned=stored.exists or not self.statistics.is_empty)
                else:
                    own.replace(self.channel_units)
            quantizer.replace_sample(self.sample)
        vars(quantizer).update(self.notes)


class State:
    """What a pickled observer of version 1 holds. Pickle finds it by this name."""


def to_tensors(
    quantizer: Quantizer, settings: dict[str, Any], pads: bool = True
) -> dict[str, Tensor]:
    """All but the buffers, as copies. Unless it `pads` them, their shapes follow the data."""
    quantizer.collect_left_out()
    spec, known = quantizer.spec, quantizer.known()
    levels, scale, _ = quantizer.stored.padded()
    trained_scale = quantizer.trained_scale if isinstance(quantizer, WeightQuantizer) else None
    limit = _OCTAVES << known.summary.mantissa_bits if pads else None
    histogram = known.summary.state(limit)
    stamp = zlib.crc32(histogram["moments"].numpy().tobytes(), quantizer.steps) % 2**18
    counters = _Counters(
        *(quantizer.steps, quantizer.passes, stamp, stamp**2, known.seen, quantizer.left_out),
        *(quantizer.role == "weight", quantizer.role == "activation", quantizer.is_stale),
        isinstance(quantizer, InputQuantizer) and quantizer.is_provisional,
        *(t is not None for t in (known.range, known.unit, trained_scale)),
    )
    channels = levels.shape[:-1] or scale.shape * spec.is_per_channel
    channels = channels if known.range is None else known.range.shape[1:]
    rows = 0 if spec.is_weight else math.prod(channels) * spec.bins_per_channel
    sample = _sample(quantizer, math.prod(channels), pads)
    own, more = getattr(quantizer, "equalizer", None), {}
    if own is not None:
        none = torch.zeros(len(Moments._fields), own.channels.length, dtype=torch.float64).cpu()
        more[equalizer.MOMENTS] = none if own.moments is None else torch.stack(own.moments)
    header = json.dumps({"version": _version(quantizer), "settings": settings}).encode()
    with torch.device("cpu"):
        own_bins = torch.zeros(0, 3).double() if known.channels is None else known.channels
        return {
            "header": torch.tensor(list(header), dtype=torch.float32),
            "counters": torch.tensor(counters, dtype=torch.float64),
            "bins": _with_rows(histogram["bins"].float(), limit),
            "moments": _with_rows(histogram["moments"], limit),
            "limits": histogram["limits"].nan_to_num(),
            "range": _copy(known.range, (2, *channels)).cpu(),
            "unit": _copy(known.unit, tuple(channels) * spec.is_per_channel).cpu(),
            "channels": _with_rows(own_bins, rows * spec.per_channel_levels if pads else None),
            "sample": sample.values,
            "counts": in_float64(sample.counts),
            "trained_scale": _copy(trained_scale, scale.shape * spec.is_weight).to(scale.device),
            **more,
        }


def _version(quantizer: Quantizer) -> int:
    return 2 if getattr(quantizer, "equalizer", None) is None else FORMAT_VERSION


def _sample(quantizer: Quantizer, channels: int, pads: bool) -> Sample:
    """Only its counts: its values are training data."""
    sample = Sample(torch.zeros(0, device="cpu"), torch.zeros(2, dtype=torch.int64, device="cpu"))
    if not isinstance(quantizer, InputQuantizer) or not quantizer.will_train:
        return sample
    if pads:  # torch.distributed.checkpoint holds the files of release 0.2 to this shape.
        sample = Sample.between_refits(quantizer.spec, channels, quantizer.stored.device)
    return sample._replace(counts=(quantizer.sample or sample).counts)


def _copy(tensor: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    if tensor is None:
        return torch.zeros(shape, dtype=torch.float32)
    return tensor.detach().nan_to_num()


def _with_rows(tensor: Tensor, count: int | None) -> Tensor:
    spare = 0 if count is None else count - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(spare, *tensor.shape[1:])])


def keys_of(tensors: Mapping[str, Tensor], own: Quantizer) -> tuple[str, ...]:
    """Those of the version that the tensors have."""
    return _KEYS[_header(tensors)["version"] if "header" in tensors else _version(own)]


def _header(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    header = json.loads(bytes(map(round, tensors["header"].tolist())))
    checks.version(header["version"], FORMAT_VERSION)
    return header


def from_tensors(tensors: Mapping[str, Tensor], own: Quantizer, settings: dict[str, Any]) -> Saved:
    """An observer with the same settings must have saved them."""
    header = _header(tensors)
    for name in dict.fromkeys(OPTIONAL) | header["settings"]:
        if (value := header["settings"].get(name)) != settings.get(name):
            raise ValueError(
                f"it has {name}={value!r}, but the observer has {settings.get(name)!r}"
            )
    copies = {key: tensors[key].detach().cpu().clone() for key in _KEYS[header["version"]]}
    saved = _read_1(header, copies, own) if header["version"] == 1 else _read_2(copies, own)
    if header["version"] == 3:
        _read_channels(copies, own, saved)
    if None not in (own.role, saved.role) and own.role != saved.role:
        raise ValueError(f"it has role={saved.role!r}, but the observer has {own.role!r}")
    return saved


def _read_2(tensors: dict[str, Tensor], own: Quantizer) -> Saved:
    for name, tensor in tensors.items():
        checks.float_tensor(name, tensor)
    counters = _Counters(*tensors["counters"].tolist())
    role = "weight" if counters.is_weight else "activation" if counters.is_activation else None
    steps, left_out = round(counters.steps), round(counters.left_out)
    buffers = _checked_buffers([tensors[name] for name in BUFFERS], own)
    saved = Saved(role, steps, left_out, Statistics.empty(own.spec), buffers, False)
    saved.passes = round(counters.passes)
    if abs(counters.square - counters.stamp**2) > 0.1:
        return saved  # A mean of histograms is of no use. The fit survives.
    filled = tensors["moments"][:, 0] > 0
    present = counters.has_range > 0.5, counters.has_unit > 0.5, bool(tensors["channels"].any())
    tensors["bins"] = tensors["bins"][filled].round()
    tensors["moments"] = tensors["moments"][filled]
    tensors["range"] = _with_infinities(tensors["range"])
    tensors["limits"][1:] = _with_infinities(tensors["limits"][1:])
    tensors["channels"] = tensors["channels"][tensors["channels"][:, 1] > 0]
    tensors["channels"][:, 0].round_()
    absent = [name for name, there in zip(_STATISTICS, present, strict=True) if not there]
    saved.statistics = _statistics(tensors, absent, round(counters.seen), own.spec)
    saved.is_stale, saved.is_provisional = counters.is_stale > 0.5, counters.is_provisional > 0.5
    if counters.has_trained_scale > 0.5:
        saved.trained_scale = tensors["trained_scale"]
    counts = tensors["counts"].round().long()
    if counts.shape != (2,) or (counts < 0).any():
        raise ValueError(f"its counts are {counts.tolist()}")
    if (ring := tensors["sample"].float()).numel() and (ring.any() or counts.any()):
        channels = math.prod(tensors["scale"].shape)
        fresh = Sample.between_refits(own.spec, channels, torch.device("meta"))
        if ring.shape != fresh.values.shape or not can_sample(own.spec):
            raise ValueError(f"its sample has the shape {tuple(ring.shape)}")
    if ring.any() or counts.any():
        saved.sample = Sample(ring if ring.any() else Sample.zeros(0, 0, 0, ring.device)[0], counts)
    return saved


def _read_channels(tensors: dict[str, Tensor], own: Quantizer, saved: Saved) -> None:
    units, moments = tensors[equalizer.BUFFER].float(), tensors[equalizer.MOMENTS].double()
    if (there := getattr(own, "equalizer", None)) is None:
        if equalizer.units_in(units) is not None:
            raise ValueError("it has evened out channels: prepare the model in the same way")
        return
    shapes = (4, there.channels.length), (len(Moments._fields), there.channels.length)
    is_finite = units.isfinite().all() and moments.isfinite().all()
    if (units.shape, moments.shape) != shapes or not is_finite:
        raise ValueError(f"its channel_units and channel_moments must be finite, and {shapes}")
    if units[0].any() and not (units[[0, 2]] > 0).all():
        raise ValueError("its channels' scales are not all positive")
    saved.channel_units, known = units, Moments(*moments)
    if (known.count > 0).all() and (known.group_size == there.channels.group_size).all():
        saved.channel_moments = known


def _with_infinities(ends: Tensor) -> Tensor:
    """An empty range is (inf, -inf), and was stored as the largest finite numbers.

    One end is finite if it alone was assigned, as `min_val` or `max_val`.
    """
    is_missing = (ends[0] > ends[1]) & (ends.abs() > 2.0**127)
    return ends.where(~is_missing, ends * math.inf)


def _checked_buffers(buffers: list[Tensor], own: Quantizer) -> list[Tensor] | None:
    levels, scale, absmax, described = buffers
    status = Status(*described.tolist())
    if not status.mass:
        return None
    if levels.shape[-1:] != (own.stored.capacity,) or scale.shape != absmax.shape:
        raise ValueError("its levels, scales and absmax disagree in size")
    if len(described) != len(Status()) or not described.isfinite().all():
        raise ValueError(f"its status is {described.tolist()}")
    checks.table_size(levels.shape)
    if not status.is_averaged:
        table = checks.table(levels[..., : round(status.level_count)])
        levels = padded(table, own.stored.capacity)
    return [levels.float(), scale, absmax, described.float()]


def _statistics(
    tensors: Mapping[str, Tensor], absent: list[str], seen: int, spec: Spec
) -> Statistics:
    known = Statistics.empty(spec)
    known.summary.load_state(dict(tensors))
    known.seen = seen
    for name in set(_STATISTICS).difference(absent):
        checks.float_tensor(name, tensors[name])
        setattr(known, name, tensors[name])
    if known.channels is not None and known.channels.shape[1:] != (3,):
        raise ValueError(f"its channels have the shape {tuple(known.channels.shape)}")
    return known


def _read_1(header: dict[str, Any], tensors: dict[str, Tensor], own: Quantizer) -> Saved:
    kinds = {"role": str | None, "steps": int, "seen": int, "left_out": int, "stretch": float}
    for name, kind in kinds.items():
        if not isinstance(header[name], kind):
            raise ValueError(f"its {name} is {header[name]!r}")
    known = _statistics(tensors, header["absent"], header["seen"], own.spec)
    is_weight = header["role"] == "weight"
    if known.channels is not None:
        rows, known.channels = known.channels, None
        if not is_weight:
            known.keep_channels(own.spec, rows)
    levels, scale = (None if n in header["absent"] else tensors[n] for n in ("levels", "scale"))
    buffers = None
    if levels is not None:
        if scale is not None:
            checks.float_tensor("scale", scale)
        # The stored scale is the one that the model used, but its weight's absmax was not stored.
        status = {"trained": header["steps"] > 0, "adopted": bool(header["adopted"])}
        fit = Fit(checks.table(levels), scale, None, header["stretch"])
        needs_absmax = is_weight and (status["adopted"] or not own.spec.scales_by_rule)
        buffers = own.stored.contents(fit, anchor=UNANCHORED * needs_absmax, **status)
    is_stale = levels is None and not known.is_empty
    return Saved(header["role"], header["steps"], header["left_out"], known, buffers, is_stale)


def to_pickle(quantizer: Quantizer, settings: dict[str, Any]) -> dict[str, Any]:
    quantizer.refresh()  # A fit that was copied into the buffers outdates some of the rest.
    notes = {key: value for key, value in vars(quantizer).items() if key in _NOTES}
    return {"tensors": to_tensors(quantizer, settings, pads=False), "notes": notes}


def from_pickle(pickled: Any, own: Quantizer) -> Saved:
    """Releases 0.1 and 0.2 pickled objects of their own, of which only the attributes are read."""
    if isinstance(pickled, dict):
        tensors = {**pickled["tensors"], **own.stored.buffers}
        saved = from_tensors(tensors, own, _header(tensors)["settings"])
        return dataclasses.replace(saved, notes=pickled["notes"])
    members = vars(pickled)
    if isinstance(pickled, State):
        absent = [name for name in _TENSORS_OF_1 if members[name] is None]
        tensors = {name: members[name].cpu() for name in _TENSORS_OF_1 if name not in absent}
        return _read_1({**members, "absent": absent}, tensors | members["summary"].state(), own)
    known = {f.name: members[f.name] for f in dataclasses.fields(Saved) if f.name in members}
    notes = {key: members[key] for key in _NOTES if key in members}
    return Saved(**known, buffers=own.stored.tensors(), notes=notes)
