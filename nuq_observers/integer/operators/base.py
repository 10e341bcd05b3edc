"""What all operators share, and a graph of them."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers.integer.tables import Table

Shape = tuple[int, ...]
MAX_ELEMENTS = 2**28  # Of one sample's tensor or of one weight, so that C's int can index them.


class Codes(NamedTuple):
    """A tensor between operators: its shape, and how many different codes it has."""

    shape: Shape
    levels: int


@dataclasses.dataclass(eq=False)
class Operator:
    """`inputs` are numbers of tensors. The model's inputs come first, then each result in turn."""

    name: str
    inputs: tuple[int, ...]
    shape: Shape

    def check(self, given: Sequence[Codes]) -> int:
        """Returns the output's number of levels."""
        require(len(given) == 1, "it takes one input")
        return given[0].levels

    def run(self, *codes: Tensor) -> Tensor:
        raise NotImplementedError


class Graph(NamedTuple):
    """A checked model.

    Attributes:
        inputs: the table of each, which are the first of `tensors`.
        outputs: the number and the table of each.
    """

    tensors: Sequence[Codes]
    operators: Sequence[Operator]
    inputs: Sequence[Table]
    outputs: Sequence[tuple[int, Table]]

    def numbered(self) -> list[tuple[int, Any]]:
        """Each operator, after the number of its result."""
        return list(enumerate(self.operators, len(self.inputs)))


def walk(
    steps: Sequence[Any],
    inputs: Sequence[Any],
    outputs: Sequence[int],
    run: Callable[[Any, list[Any]], Any],
) -> list[Any]:
    """Runs stages or operators in turn, and drops each result after its last use."""
    last_use = {tensor: step for step in steps for tensor in step.inputs if tensor not in outputs}
    results = dict(enumerate(inputs))
    for number, step in enumerate(steps, len(inputs)):
        results[number] = run(step, [results[tensor] for tensor in step.inputs])
        for tensor in {tensor for tensor in step.inputs if last_use.get(tensor) is step}:
            del results[tensor]
    return [results[tensor] for tensor in outputs]


def along(vector: Tensor, axis: int, shape: Shape) -> Tensor:
    """A value for each channel, or one for all, in a shape that broadcasts to samples."""
    return vector.reshape(-1, *[1] * (len(shape) - 1 - axis))


def end_names(kind: str, count: int) -> list[str]:
    """What exported code calls the inputs, or the outputs."""
    return [f"{kind}{number}" for number in range(count)] if count > 1 else [kind]


def identifier(number: int, name: str) -> str:
    """For an operator in exported code. The number makes it unique, and no keyword."""
    return f"op{number}_{re.sub('[^A-Za-z0-9]+', '_', name)[-32:].strip('_')}".rstrip("_")


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.to(codes.device)[codes.long()]


def narrowed(tensor: Tensor) -> Tensor:
    """In the narrowest type that holds its values."""
    low, high = int(tensor.min()), int(tensor.max())
    types = torch.uint8, torch.int8, torch.int16, torch.int32
    holding = (t for t in types if torch.iinfo(t).min <= low <= high <= torch.iinfo(t).max)
    return tensor.to(next(holding))


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def check_tensor(name: str, tensor: Any, shape: Shape, low: int, high: int) -> None:
    fits = isinstance(tensor, Tensor) and (tensor.dtype, tensor.shape) == (torch.int64, shape)
    require(fits and tensor.numel() > 0, f"{name} must be integers of the shape {shape}")
    require(low <= tensor.min() and tensor.max() <= high, f"{name} must lie in [{low}, {high}]")
