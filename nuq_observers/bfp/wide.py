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
        # How the parameter was last rounded from the values.
        self._last: tuple[WeightFormat, Tensor] | None = None

    def publish(self, weight_format: WeightFormat, seed: Tensor) -> None:
        weight_format.round_into(self.parameter, self.values, seed)
        self._last = weight_format, seed

    def adopt_changes(self) -> None:
        """Takes over the values that something else has written to the parameter."""
        parameter = self.parameter.detach()
        self.values = self.values.to(parameter.device)
        # Only the values can tell, as a write through `.data` changes no version.
        published = torch.empty_like(parameter)
        if self._last is None:
            published.copy_(self.values)
        else:
            self._last[0].round_into(published, self.values, self._last[1].to(parameter.device))
        if not published.equal(parameter):
            self.values.copy_(self.values.where(published == parameter, parameter))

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
        if "format" in state:
            seed = torch.tensor(checks.integer("seed", state["seed"], 0, 2**62))
            copy._last = WeightFormat(**state["format"]), seed
        return copy
