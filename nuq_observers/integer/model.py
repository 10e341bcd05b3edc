"""A model of integer operators, and its safetensors file, which docs/format.md describes."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers import levels
from nuq_observers._support import checks, extras
from nuq_observers._support.records import Records
from nuq_observers.formats import code_bits
from nuq_observers.integer import c_export, operators
from nuq_observers.integer.operators import Accumulator, Codes, Graph, Operator, Product, require
from nuq_observers.integer.simulation import check_input, encode_input, walk
from nuq_observers.integer.tables import Table
from nuq_observers.model.conversion import ConvertsElsewhere
from nuq_observers.storage import files, loading
from nuq_observers.storage.files import AnyPath

FORMAT_VERSION = 1
_KEY = "nuq_observers_integer"
_VALUES_AT_ONCE = 2**22  # `run` takes a large batch in parts, as a convolution unfolds its input.


class Cost(Records):
    """A record for each operator that computes, for one sample. It prints as a table."""

    _columns = (
        ("layer", "layer", ""),
        ("operator", "operator", ""),
        ("weight_bits", "weight bits", ","),
        ("other_bits", "other bits", ","),
        ("accumulator_bits", "accumulator", "d"),
        ("output_bits", "output", "d"),
        ("multiplications", "multiplications", ","),
        ("shifts_and_adds", "or shifts and adds", ","),
    )

    def _total(self) -> str:
        weights, others, products, terms = (
            sum(record[key] or 0 for record in self)
            for key in ("weight_bits", "other_bits", "multiplications", "shifts_and_adds")
        )
        return (
            f"It stores {math.ceil((weights + others) / 8):,} bytes. A sample takes {products:,} "
            f"multiplications, or {terms:,} shifts and adds."
        )


class IntegerModel(ConvertsElsewhere):
    """Goes from codes to codes in integer arithmetic alone, on the CPU.

    Only `convert` and `load` make one. Calling it on floats chains `encode`, `run` and `decode`.

    Attributes:
        input_shape: that of one input sample.
        output_shape: that of one output sample.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        input_table: Table,
        operators: Sequence[Operator],
        output_table: Table,
        accumulator_bits: int = 32,
    ) -> None:
        self.input_shape, self._operators = tuple(input_shape), list(operators)
        self._tables = input_table, output_table
        self._tensors = _checked(self.input_shape, self._tables, self._operators, accumulator_bits)
        self.output_shape = self._tensors[-1].shape

    def __call__(self, x: Tensor) -> Tensor:
        """``decode(run(encode(x)))``"""
        return self.decode(self.run(self.encode(x)))

    def encode(self, x: Tensor) -> Tensor:
        """The codes of a batch of floats, as uint8."""
        check_input(x, self.input_shape)
        return encode_input(x.cpu(), self._tables[0])

    def run(self, codes: Tensor) -> Tensor:
        """The output's codes, for a batch of the input's."""
        codes = _as_codes(codes, self._tensors[0])
        if not len(codes):
            return codes.new_empty(0, *self.output_shape)
        largest = max(math.prod(tensor.shape) for tensor in self._tensors)
        parts = codes.split(max(_VALUES_AT_ONCE // largest, 1))
        return torch.cat([walk(self._operators, part, lambda op, x: op.run(*x)) for part in parts])

    def decode(self, codes: Tensor) -> Tensor:
        """What the output's codes stand for, in float32."""
        return self._tables[1].decode(_as_codes(codes, self._tensors[-1]))

    def cost(self) -> Cost:
        """What each operator stores, and what one sample takes. Weights of zero cost no arithmetic.

        A weight costs one multiplication, or one shift and add for each of its `levels.shifts`.
        """
        pairs = zip(self._operators, self._tensors[1:], strict=True)
        return Cost(_record(op, out) for op, out in pairs if hasattr(op, "tables"))

    def save(self, path: AnyPath) -> None:
        """Writes one safetensors file, whole or not at all."""
        tensors: dict[str, Tensor] = {}
        manifest = {
            "version": FORMAT_VERSION,
            "input_shape": self.input_shape,
            "input": _described(self._tables[0], "input", tensors),
            "output": _described(self._tables[1], "output", tensors),
            "operators": [
                {"type": type(op).__name__}
                | {key: _described(own, f"{index}.{key}", tensors) for key, own in vars(op).items()}
                for index, op in enumerate(self._operators)
            ],
        }
        files.write(path, tensors, {_KEY: json.dumps(manifest, separators=(",", ":"))})

    @classmethod
    def load(cls, path: AnyPath) -> "IntegerModel":
        """Reads what `save` wrote, and checks all of it. It needs no float model."""
        with loading.open_shard(path) as file, loading.reading(path):
            if _KEY not in (file.metadata() or {}):
                raise ValueError(
                    "it is a safetensors file, but not one that IntegerModel.save wrote"
                )
            manifest = json.loads(file.metadata()[_KEY])
            checks.version(manifest["version"], FORMAT_VERSION)
            graph = [_stored_operator(entry, file) for entry in manifest["operators"]]
            first, last = (Table(*_stored(manifest[end], end, file)) for end in ("input", "output"))
            try:
                return cls(manifest["input_shape"], first, graph, last)
            except OverflowError as error:
                raise ValueError(str(error)) from None

    def export_c(
        self,
        folder: AnyPath,
        *,
        name: str = "model",
        shifts: bool = False,
        examples: Tensor | None = None,
    ) -> None:
        """Writes C99 that needs no library, no heap and no floating point, and a test bench.

        Args:
            name: that of the files, and the prefix of all that they declare.
            shifts: whether products are shifts and adds, and not multiplications.
            examples: a batch of floats for the golden vectors, beside extreme and random codes.
        """
        (shape, count), generator = self._tensors[0], torch.Generator().manual_seed(0)
        golden = [torch.full((1, *shape), code, device="cpu") for code in (0, count - 1)]
        golden.append(torch.randint(count, (2, *shape), generator=generator, device="cpu"))
        golden += [] if examples is None else [self.encode(examples)]
        inputs = torch.cat(golden).byte()
        graph = graph_of(self)
        c_export.write(folder, name, graph, checks.flag("shifts", shifts), inputs, self.run(inputs))

    def export_qonnx(self, path: AnyPath, *, batch_size: int = 1) -> None:
        """Writes a graph from codes to codes for the `qonnx` package. It needs `onnx`."""
        with extras.required("onnx"):
            from nuq_observers.integer import qonnx_export
        batch_size = checks.integer("batch_size", batch_size, 1)
        qonnx_export.write(path, graph_of(self), batch_size)

    def __repr__(self) -> str:
        shapes = f"{self.input_shape} to {self.output_shape}"
        return f"IntegerModel({len(self._operators)} operators, from {shapes})"


def graph_of(model: IntegerModel) -> Graph:
    return Graph(model._tensors, model._operators, model._tables)


def _checked(
    shape: tuple[int, ...], tables: Sequence[Table], graph: Sequence[Operator], bits: int
) -> list[Codes]:
    """The input, and each operator's output."""
    for integers, step in tables:
        operators.check_tensor("a table", integers, (len(integers),), -(2**16), 2**16)
        checks.table(integers.float())
        checks.positive("a table's step", step)
    tensors = [Codes(_checked_shape(shape), len(tables[0].integers))]
    for op in graph:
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
    require(len(graph) > 0 and tensors[-1].levels == len(tables[1].integers), "its output misfits")
    return tensors


def _checked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    size = math.prod(checks.integer("a size", size, 1) for size in shape)
    require(len(shape) <= 8, f"a sample may have 8 dimensions, got {len(shape)}")
    require(size <= operators.MAX_ELEMENTS, f"a sample's tensor may have 2**28 values, got {size}")
    return shape


def _as_codes(codes: Any, expected: Codes) -> Tensor:
    if not isinstance(codes, Tensor) or codes.is_floating_point() or codes.is_complex():
        found = codes.dtype if isinstance(codes, Tensor) else type(codes).__name__
        raise TypeError(f"codes must be a tensor of integers, as from encode, got {found}")
    if tuple(codes.shape[1:]) != expected.shape or not codes.dim():
        raise ValueError(
            f"codes must be a batch of the shape {expected.shape}, got {tuple(codes.shape)}"
        )
    if codes.numel() and not 0 <= int(codes.min()) <= int(codes.max()) < expected.levels:
        raise ValueError(f"codes must lie between 0 and {expected.levels - 1}")
    return codes.cpu().byte()


def _record(op: Any, out: Codes) -> dict[str, Any]:
    record: dict[str, Any] = dict.fromkeys(key for key, *_ in Cost._columns)
    record |= {"layer": op.name, "operator": type(op).__name__}
    arrays = c_export.arrays_of(op)
    record["other_bits"] = 8 * sum(a.nbytes for key, a in arrays.items() if key != "weights")
    record["output_bits"] = code_bits(out.levels)
    if isinstance(op, Accumulator):
        record["accumulator_bits"] = op.bits()
    if isinstance(op, Product):
        places = math.prod(op.shape) // op.channels
        uses = op.weight_codes().flatten().bincount(minlength=len(op.weight_table)) * places
        terms = torch.tensor([len(levels.binary_digits(n)) for n in op.weight_table.tolist()])
        record["weight_bits"] = op.channels * op.columns * op.weight_bits
        record["multiplications"] = int(uses[op.weight_table != 0].sum())
        record["shifts_and_adds"] = int((uses * terms).sum())
    return record


def _described(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Its entry in the manifest. Its tensors join `tensors`."""
    if isinstance(value, Tensor):
        tensors[name] = operators.narrowed(value)
        return {"tensor": name}
    if isinstance(value, tuple):
        return [_described(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
    return value


def _stored(entry: Any, key: str, file: Any) -> Any:
    """What `_described` was given. Only the packed weights stay narrow."""
    if isinstance(entry, dict):
        if (tensor := file.get_tensor(entry["tensor"])).is_floating_point():
            raise ValueError(f"{entry['tensor']} must hold integers, got {tensor.dtype}")
        return tensor.clone() if key == "weights" else tensor.to(torch.int64, copy=True)
    if key == "windows":
        return tuple(operators.Window(*window) for window in entry)
    return tuple(_stored(item, key, file) for item in entry) if isinstance(entry, list) else entry


def _stored_operator(entry: dict[str, Any], file: Any) -> Operator:
    cls = operators.OPERATORS[entry["type"]]
    return cls(*(_stored(entry[f.name], f.name, file) for f in dataclasses.fields(cls)))
