"""Stages as a graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nuq_observers.integer.operators.base import walk


class Network(NamedTuple):
    """Its tensors are numbered: first the `inputs`, and then the result of each stage."""

    inputs: int
    stages: Sequence[Any]
    outputs: tuple[int, ...]

    def numbered(self) -> list[tuple[int, Any]]:
        return list(enumerate(self.stages, self.inputs))

    def stage_of(self, tensor: int) -> Any:
        return self.stages[tensor - self.inputs] if tensor >= self.inputs else None

    def owners(self) -> list[int]:
        """For each tensor, the one whose codes it has."""
        owners = list(range(self.inputs))
        for number, stage in self.numbered():
            owners.append(owners[stage.inputs[0]] if stage.moves_codes else number)
        return owners

    def walk(self, inputs: Sequence[Any], run: Callable[[Any, list[Any]], Any]) -> list[Any]:
        return walk(self.stages, inputs, self.outputs, run)
