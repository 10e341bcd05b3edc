"""Bucket quantizers whose table follows the gradients."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nuq_observers._support import checks
from nuq_observers.compress import buckets
from nuq_observers.compress.base import ordinary_values
from nuq_observers.compress.message import Reader, Writer
from nuq_observers.compress.mixture import Mixture
from nuq_observers.compress.options import FamilyOptions, TableOptions
from nuq_observers.fit import channels, methods
from nuq_observers.fit.distribution import Distribution
from nuq_observers.fit.record import record
from nuq_observers.fit.summary import MANTISSA_BITS, Summary
from nuq_observers.formats import Blocks


class Adaptive(buckets.BucketQuantizer):
    """Starts from the exponential table. Each message carries its own, so none goes stale.

    Attributes:
        left_out: how many NaN, infinite or mask values `observe` has met.
    """

    def __init__(self, name: str, options: Any, by_l2: bool) -> None:
        self._end: float = getattr(options, "interval", 1.0)
        self._count = 2**options.bits - options.zero
        start = (buckets.exponential(options) * self._end).unique().numpy()
        super().__init__(name, options, self._filled(start), by_l2)
        self._seen, self.left_out = self._nothing_seen(), 0
        self._variance: float | None = None

    def observe(self, x: Tensor) -> None:
        """Adds a tensor to what the next `refit` uses."""
        values, unusual = ordinary_values(x)
        if len(unusual) and not self.left_out:
            left = f"{len(unusual)} NaN, infinite or mask values"
            warnings.warn(f"{self.name} leaves {left} out of its fit", stacklevel=2)
        self.left_out += len(unusual)
        self._seen.merge(self._look_at(values))

    def refit(self) -> None:
        """Fits the levels to what was observed since the last fit. Without that, they stay."""
        if self._seen.is_empty:
            if self._variance is None:
                raise RuntimeError(
                    f"{self.name} has nothing to fit: observe a tensor with a rounded bucket "
                    "that is not zero"
                )
            return
        data = self._distribution().clamped(-self._end, self._end)
        pins = [-self._end, self._end, *[0.0] * self._options.zero]
        levels = self._filled(self._fit(data, pins))
        energy = float(data.weights @ data.points**2)
        self._variance = max(float(data.error(levels.double().numpy(), True)), 0) / energy
        self._levels, self._seen = levels, self._nothing_seen()

    def state_dict(self) -> dict[str, Any]:
        fit = {"levels": self.levels, "variance": self._variance, "left_out": self.left_out}
        return {**super().state_dict(), **fit, "seen": self._seen.state()}

    def _restore(self, state: Mapping[str, Any]) -> None:
        levels, seen = checks.table(state["levels"]).cpu().clone(), self._nothing_seen()
        if levels.shape != (self._count,) or not levels[[0, -1]].equal(self._levels[[0, -1]]):
            raise ValueError(f"its levels are not {self._count} from {-self._end} to {self._end}")
        seen.load_state(state["seen"])
        variance = None if state["variance"] is None else float(state["variance"])
        self.left_out = checks.integer("left_out", state["left_out"], 0)
        self._levels, self._seen, self._variance = levels, seen, variance

    def _look_at(self, values: Tensor) -> Any:
        """What one tensor adds to the next fit."""
        seen = self._nothing_seen()
        if len(values):
            end, size = self._cut(len(values))
            scale = self._scale(values[:end], self._levels.to(values.device), size)
            if scale.any():
                self._record(seen, values[:end], scale, size)
        return seen

    def _fitted_variance(self) -> float:
        if self._variance is None:
            raise RuntimeError(f"{self.name} has no fit yet: observe and refit, or pass a tensor")
        return self._variance

    def _filled(self, levels: np.ndarray) -> Tensor:
        """Always as many levels, so that a reader knows the width. More only lower the variance."""
        return torch.from_numpy(channels.stack_tables([levels + np.float32(0)], self._count)[0])

    def _table_to(self, writer: Writer) -> Tensor:
        writer.values((levels := self._levels)[1:-1])
        return levels

    def _table_from(self, reader: Reader) -> Tensor:
        inner = reader.values(torch.float32, self._count - 2)
        bottom, top = self._levels[[0, -1]].to(inner.device).split(1)
        return torch.cat([bottom, inner, top])

    # What a method provides

    def _nothing_seen(self) -> Any:
        raise NotImplementedError

    def _record(self, seen: Any, values: Tensor, scale: Tensor, size: int) -> None:
        raise NotImplementedError

    def _distribution(self) -> Distribution:
        raise NotImplementedError

    def _fit(self, data: Distribution, pins: list[float]) -> np.ndarray:
        raise NotImplementedError


def look_at(compressor: Adaptive, x: Tensor) -> Any:
    """What `x` would add to the next fit. It changes nothing, as a step may yet overflow."""
    return compressor._look_at(ordinary_values(x)[0])


def refit_with(compressor: Adaptive, looks: Iterable[Any]) -> None:
    for look in looks:
        compressor._seen.merge(look)
    if not compressor._seen.is_empty:
        compressor.refit()


def has_fit(compressor: Adaptive) -> bool:
    return compressor._variance is not None


class Optimal(Adaptive):
    """The table with the least variance on the histogram of the gradients themselves."""

    _Options = TableOptions

    def __init__(self, name: str, options: TableOptions) -> None:
        super().__init__(name, options, by_l2=False)

    def _nothing_seen(self) -> Summary:
        return Summary(max(MANTISSA_BITS, self._options.bits + 3))

    def _record(self, seen: Summary, values: Tensor, scale: Tensor, size: int) -> None:
        record(seen, values, blocks=Blocks(values.shape, None, size), unit=scale, capped=False)

    def _distribution(self) -> Distribution:
        return Distribution.of(self._seen)

    def _fit(self, data: Distribution, pins: list[float]) -> np.ndarray:
        return methods.fit(data, "optimal", self._count, True, pins)


class NormalModel(Adaptive):
    """ALQ and AMQ (Faghri et al., NeurIPS 2020), which take buckets for truncated normals."""

    _Options = FamilyOptions

    def __init__(self, name: str, options: FamilyOptions) -> None:
        self._method, self._pooled = name.removesuffix("_nb"), not name.endswith("_nb")
        super().__init__(name, options, by_l2=True)

    def _nothing_seen(self) -> Mixture:
        return Mixture()

    def _record(self, seen: Mixture, values: Tensor, scale: Tensor, size: int) -> None:
        seen.record(values, scale, size, self._pooled)

    def _distribution(self) -> Distribution:
        return self._seen.distribution(self._end)

    def _fit(self, data: Distribution, pins: list[float]) -> np.ndarray:
        if self._method == "amq":
            return methods.fit(data, "amq", self._count, True, pins)
        descent = {"sweeps": self._options.cd_epochs, "symmetric": self._options.symmetric}
        return methods.fit(data, "alq", self._count, True, pins, **descent)
