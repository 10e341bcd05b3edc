"""Runs batches through a converted model, to see what its activation quantizers are given."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers._kernels.reference import is_ordinary
from nuq_observers.fit import clipping
from nuq_observers.fit.distribution import Distribution
from nuq_observers.fit.record import record
from nuq_observers.fit.summary import Summary
from nuq_observers.formats import compute_dtype
from nuq_observers.model.pairs import values_to_round
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import ActivationQuantizer
from nuq_observers.nn.activation import format_of
from nuq_observers.nn.kinds import weight_names
from nuq_observers.plot import pictures
from nuq_observers.plot.pictures import Picture


def observe(
    model: nn.Module, quantizers: Sequence[nn.Module], batches: Iterable[Any]
) -> dict[nn.Module, Picture | None]:
    """None stands for a quantizer that no batch reaches."""
    space, watchers = Workspace(model), {}
    numbered = list(space.batches(batches))  # Removing the padding may take a pass of its own.
    for name, module in model.named_modules():
        if module in quantizers:
            owner = model.get_submodule(name.rpartition(".")[0])
            watchers[module] = _Watcher(module, owner)
            space.model.get_submodule(name).register_forward_pre_hook(watchers[module])
    for batch in numbered:
        space.run(space.model, batch)
    return {module: watcher.picture() for module, watcher in watchers.items()}


@dataclasses.dataclass
class _Watcher:
    """`ends` has the least and the greatest value of each channel, by the number of channels."""

    quantizer: ActivationQuantizer
    owner: nn.Module
    summary: Summary = dataclasses.field(default_factory=Summary)
    ends: dict[int, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)

    def __call__(self, _: nn.Module, args: tuple[Tensor]) -> None:
        x = torch.atleast_1d(values_to_round(self.quantizer, args[0]))
        if not x.numel():
            return
        own, format = self.quantizer, format_of(self.quantizer)
        if self._one_scale() is None:
            blocks, scale = format.granularity.of(x.shape), own.scale
            if scale is None:
                scale = clipping.choose_scale(x, own.levels, format, own.clip, signed=own.signed)
            record(self.summary, x, blocks=blocks, unit=scale.to(compute_dtype(x.dtype)))
            return
        record(self.summary, x)
        # A graph does not say what its tensors are. Those of images and heads have four dimensions.
        axis = 1 if x.dim() > 3 else -1
        if weight_names(self.owner):
            axis = -1 - len(getattr(self.owner, "kernel_size", ()))
        rows = x.movedim(axis, 0).reshape(x.shape[axis], -1).float()
        low = rows.where(is_ordinary(rows), math.inf).amin(1)
        high = rows.where(is_ordinary(rows), -math.inf).amax(1)
        lowest, highest = self.ends.get(len(rows), (low, high))
        self.ends[len(rows)] = low.minimum(lowest), high.maximum(highest)

    def picture(self) -> Picture | None:
        if self.summary.is_empty:
            return None
        data, levels = Distribution.of(self.summary), self.quantizer.levels
        if (scale := self._one_scale()) is None:
            return Picture(pictures.rows(levels), data, "", "value / scale")
        label = "value" if self.quantizer.equalization is None else "equalized value"
        result = Picture(pictures.rows(levels, scale), data, "", label)
        if len(self.ends) == 1:  # A dimension whose length changes holds no channels.
            ends = torch.stack(next(iter(self.ends.values())), 1).cpu()
            result.ranges = ends[ends.isfinite().all(1)].numpy()
        return result

    def _one_scale(self) -> float | None:
        scale = self.quantizer.scale
        return float(scale) if scale is not None and scale.numel() == 1 else None
