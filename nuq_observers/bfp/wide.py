"""The wider copy of a parameter, which takes the optimizer's steps."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from nuq_observers._support import checks
from nuq_observers.bfp.weights import WeightFormat
from nuq_observers.formats import compute_dtype


class WideCopy:
    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.values = parameter.detach().to(compute_dtype(parameter.dtype), copy=True)
        # How the parameter was last rounded from the values, and its version after that.
        self._last: tuple[WeightFormat, Tensor] | None = None
        self._version: int | None = parameter._version

    def publish(self, weight_format: WeightFormat, seed: Tensor) -> None:
        weight_format.round_into(self.parameter, self.values, seed)
        self._last, self._version = (weight_format, seed), self.parameter._version

    def adopt_changes(self) -> None:
        """Takes over the values that something else has written to the parameter."""
        parameter = self.parameter.detach()
        self.values = self.values.to(parameter.device)
        if self._version == parameter._version:
            return
        published = torch.empty_like(parameter).copy_(self.values)
        if self._last is not None:
            self._last[0].round_into(published, self.values, self._last[1].to(parameter.device))
        self.values.copy_(self.values.where(published == parameter, parameter))
        self._version = parameter._version

    def state(self) -> dict[str, Any]:
        if self._last is None:
            return {"values": self.values}
        options = dataclasses.asdict(self._last[0])
        return {"values": self.values, "format": options, "seed": int(self._last[1])}

    @classmethod
    def restored(cls, parameter: Tensor, state: dict[str, Any]) -> "WideCopy":
        checks.float_tensor("a wide copy", values := state["values"])
        if values.shape != parameter.shape:
            raise ValueError(
                f"it has a weight of the shape {tuple(values.shape)} for a parameter of the shape "
                f"{tuple(parameter.shape)}"
            )
        copy = cls(parameter)
        copy.values.copy_(values)
        copy._version = None  # The model may be loaded before the optimizer, or after it.
        if "format" in state:
            seed = torch.tensor(checks.integer("seed", state["seed"], 0, 2**62))
            copy._last = WeightFormat(**state["format"]), seed
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_version": None}
