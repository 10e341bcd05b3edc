"""A model of integer operators, and the checks that every one passes."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers._support import checks, extras
from nuq_observers.integer import storage
from nuq_observers.integer.c import export as c_export
from nuq_observers.integer.cost import Cost
from nuq_observers.integer.operators import Accumulator, Codes, Graph, Operator, Shape
from nuq_observers.integer.operators.accumulators import MAX_LEVEL
from nuq_observers.integer.operators.base import MAX_ELEMENTS, check_tensor, require, walk
from nuq_observers.integer.tables import Table, check_batches, encode_input, one_or_all
from nuq_observers.model.conversion import ConvertsElsewhere
from nuq_observers.storage import files, loading
from nuq_observers.storage.files import AnyPath

_KEY = "nuq_observers_integer"
_VALUES_AT_ONCE = 2**22  # `run` takes a large batch in parts, as a convolution unfolds its input.


class IntegerModel(ConvertsElsewhere):
    """Goes from codes to codes in integer arithmetic alone, on the CPU.

    Only `convert` and `load` make one. Calling it on floats chains `encode`, `run` and `decode`.
    With several inputs or outputs, these take one argument for each, and return a tuple.

    Attributes:
        input_shape: that of one input sample, or a tuple with that of each input.
        output_shape: the same for the outputs.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[Shape, Table]],
        operators: Sequence[Operator],
        outputs: Sequence[tuple[int, Table]],
        accumulator_bits: int = 32,
    ) -> None:
        self._graph = _checked(inputs, list(operators), list(outputs), accumulator_bits)
        self._inputs = self._graph.tensors[: len(inputs)]
        self._outputs = [self._graph.tensors[number] for number, _ in outputs]
        self.input_shape = one_or_all(codes.shape for codes in self._inputs)
        self.output_shape = one_or_all(codes.shape for codes in self._outputs)

    def __call__(self, x: Tensor, *others: Tensor) -> Any:
        """``decode(run(encode(x)))``"""
        return self.decode(*self._run(self._encode((x, *others))))

    def encode(self, x: Tensor, *others: Tensor) -> Any:
        """The codes of a batch of floats, as uint8."""
        return one_or_all(self._encode((x, *others)))

    def run(self, codes: Tensor, *others: Tensor) -> Any:
        """The output's codes, for a batch of the input's."""
        return one_or_all(self._run(_as_codes((codes, *others), self._inputs)))

    def decode(self, codes: Tensor, *others: Tensor) -> Any:
        """What the output's codes stand for, in float32."""
        pairs = zip(self._graph.outputs, _as_codes((codes, *others), self._outputs), strict=True)
        return one_or_all(table.decode(own) for (_, table), own in pairs)

    def cost(self) -> Cost:
        """What each operator stores, and what one sample takes. Weights of zero cost no arithmetic.

        A weight costs one multiplication, or one shift and add for each of its `levels.shifts`.
        The result's `flash_bytes` and `ram_bytes` are what `export_c` takes on a Cortex-M4.
        """
        return Cost.of(self._graph)

    def save(self, path: AnyPath) -> None:
        """Writes one safetensors file, whole or not at all."""
        manifest, tensors = storage.described(self._graph)
        files.write(path, tensors, {_KEY: json.dumps(manifest, separators=(",", ":"))})

    @classmethod
    def load(cls, path: AnyPath) -> "IntegerModel":
        """Reads what `save` wrote, and checks all of it. It needs no float model."""
        with loading.open_shard(path) as file, loading.reading(path):
            if _KEY not in (file.metadata() or {}):
                raise ValueError(
                    "it is a safetensors file, but not one that IntegerModel.save wrote"
                )
            try:
                return cls(*storage.restored(json.loads(file.metadata()[_KEY]), file.get_tensor))
            except OverflowError as error:
                raise ValueError(str(error)) from None

    def export_c(
        self,
        folder: AnyPath,
        *,
        name: str = "model",
        shifts: bool = False,
        examples: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        """Writes C99 that needs no library, no heap and no floating point, and a test bench.

        Args:
            name: that of the files, and the prefix of all that they declare.
            shifts: whether products with weights are shifts and adds. That is a reference for a
                chip's design, and far slower on a processor.
            examples: a batch of floats for the golden vectors, beside extreme and random codes.
                With several inputs, a tuple of batches.
        """
        generator = torch.Generator().manual_seed(0)
        inputs = [_hard_codes(codes, generator) for codes in self._inputs]
        if examples is not None:
            own = self._encode(examples if isinstance(examples, tuple | list) else [examples])
            inputs = list(map(torch.cat, zip(inputs, own, strict=True)))
        shifts = checks.flag("shifts", shifts)
        c_export.write(folder, name, self._graph, shifts, inputs, self._run(inputs))

    def export_qonnx(self, path: AnyPath, *, batch_size: int = 1, target: str = "finn") -> None:
        """Writes a QONNX graph from codes to codes. It needs `onnx`.

        Args:
            target: "finn", for FINN and for the `qonnx` package's executor, or "hls4ml".
        """
        with extras.required("onnx"):
            from nuq_observers.integer import qonnx_export
        checks.one_of("target", target, tuple(qonnx_export.BUILDERS))
        batch_size = checks.integer("batch_size", batch_size, 1)
        with torch.device("cpu"):
            qonnx_export.write(path, self._graph, batch_size, target)

    def _encode(self, batches: Sequence[Any]) -> list[Tensor]:
        check_batches(batches, [codes.shape for codes in self._inputs])
        return [encode_input(x.cpu(), t) for x, t in zip(batches, self._graph.inputs, strict=True)]

    def _run(self, codes: list[Tensor]) -> list[Tensor]:
        if not len(codes[0]):
            return [codes[0].new_empty(0, *output.shape) for output in self._outputs]
        tensors, operators, _, outputs = self._graph
        count = max(_VALUES_AT_ONCE // max(math.prod(tensor.shape) for tensor in tensors), 1)
        results = [
            walk(operators, part, [number for number, _ in outputs], lambda op, x: op.run(*x))
            for part in zip(*(own.split(count) for own in codes), strict=True)
        ]
        return list(map(torch.cat, zip(*results, strict=True)))

    def __getstate__(self) -> dict[str, Any]:
        return dict(zip(("manifest", "tensors"), storage.described(self._graph), strict=True))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "manifest" in state:
            parts = storage.restored(state["manifest"], lambda name: state["tensors"][name].cpu())
        else:
            parts = storage.of_older_pickle(state)
        IntegerModel.__init__(self, *parts)

    def __repr__(self) -> str:
        shapes = f"{self.input_shape} to {self.output_shape}"
        return f"IntegerModel({len(self._graph.operators)} operators, from {shapes})"


def graph_of(model: IntegerModel) -> Graph:
    return model._graph


def _checked(
    inputs: Sequence[tuple[Shape, Table]],
    operators: list[Operator],
    outputs: list[tuple[int, Table]],
    bits: int,
) -> Graph:
    require(all((inputs, operators, outputs)), "it has no input, no operator or no output")
    for _, (integers, step) in (*inputs, *outputs):
        check_tensor("a table", integers, (len(integers),), -MAX_LEVEL, MAX_LEVEL)
        checks.table(integers.float())
        checks.positive("a table's step", step)
    tensors = [Codes(_checked_shape(tuple(shape)), len(own.integers)) for shape, own in inputs]
    for op in operators:
        try:
            _checked_shape(op.shape)
            require(isinstance(op.name, str) and len(op.inputs) > 0, "it has no name or no input")
            given = [tensors[checks.integer("an input", i, 0, len(tensors) - 1)] for i in op.inputs]
            tensors.append(Codes(op.shape, op.check(given)))
        except ValueError as error:
            raise ValueError(f"operator {op.name!r} is not valid: {error}") from None
        if isinstance(op, Accumulator) and op.bits() > bits:
            raise OverflowError(
                f"{op.name!r} needs an accumulator of {op.bits()} bits, and the limit is {bits}. "
                "Give its weight or its input fewer bits, or levels that span fewer powers of "
                "two. For fitted levels, lower level_bits."
            )
    for number, table in outputs:
        codes = tensors[checks.integer("an output", number, 0, len(tensors) - 1)]
        require(codes.levels == len(table.integers), "an output's table does not fit its codes")
    return Graph(tensors, operators, [table for _, table in inputs], outputs)


def _checked_shape(shape: Shape) -> Shape:
    size = math.prod(checks.integer("a size", size, 1) for size in shape)
    require(1 <= len(shape) <= 8, f"a sample may have 1 to 8 dimensions, got {len(shape)}")
    require(size <= MAX_ELEMENTS, f"a sample's tensor may have 2**28 values, got {size}")
    return shape


def _as_codes(batches: Sequence[Any], expected: Sequence[Codes]) -> list[Tensor]:
    if len(batches) != len(expected):
        raise TypeError(f"this takes {len(expected)} tensors of codes, got {len(batches)}")
    for codes, (shape, levels) in zip(batches, expected, strict=True):
        if not isinstance(codes, Tensor) or codes.is_floating_point() or codes.is_complex():
            found = codes.dtype if isinstance(codes, Tensor) else type(codes).__name__
            raise TypeError(f"codes must be a tensor of integers, as from encode, got {found}")
        if tuple(codes.shape[1:]) != shape or len(codes) != len(batches[0]):
            raise ValueError(
                f"codes must be a batch of the shape {shape}, and all batches equally long, "
                f"got {tuple(codes.shape)}"
            )
        if codes.numel() and not 0 <= int(codes.min()) <= int(codes.max()) < levels:
            raise ValueError(f"codes must lie between 0 and {levels - 1}")
    return [codes.cpu().byte() for codes in batches]


def _hard_codes(codes: Codes, generator: torch.Generator) -> Tensor:
    """Four samples: all of the least code, all of the greatest, and two of random ones."""
    batch = torch.randint(codes.levels, (4, *codes.shape), generator=generator, device="cpu")
    batch[0], batch[1] = 0, codes.levels - 1
    return batch.byte()
