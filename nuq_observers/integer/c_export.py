"""Writes an integer model as C99: its constants, and calls of the functions in kernels.h."""

import contextlib
import importlib.resources
import math
import re
import string
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nuq_observers.integer import operators as ops
from nuq_observers.integer.operators import Graph, as_pair, as_planes, narrowed
from nuq_observers.levels import binary_digits
from nuq_observers.storage import files

_TYPES = {
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
}
_PER_LINE = 16


def write(
    folder: files.AnyPath, name: str, graph: Graph, shifts: bool, inputs: Tensor, outputs: Tensor
) -> None:
    if not isinstance(name, str) or not re.fullmatch(
        r"(?!nuq_|std(io|int|def)$|(string|features)$)[a-z]\w{0,40}", name, re.A | re.I
    ):
        raise ValueError(
            f"name must be a C identifier that is not a standard header's, and does not begin with "
            f"nuq_, got {name!r}"
        )
    source, ram = _source(name, graph, shifts)
    words: dict[str, object] = {"name": name, "NAME": name.upper(), "ram": ram}
    ends = graph.tensors[0], graph.tensors[-1]
    for end, codes, table in zip(("input", "output"), ends, graph.tables, strict=True):
        words |= {f"{end}_shape": codes.shape, f"{end}_size": math.prod(codes.shape)}
        words |= {f"{end}_step": f"{table.step:.9g}", f"{end}_count": codes.levels}
    words["count"] = len(inputs)
    words["vectors"] = _array("golden_inputs", inputs) + "\n" + _array("golden_outputs", outputs)
    texts = {
        "nuq_kernels.h": _resource("kernels.h"),
        f"{name}.h": string.Template(_resource("model.h.in")).substitute(words),
        f"{name}.c": source,
        f"{name}_test.c": string.Template(_resource("test_bench.c.in")).substitute(words),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file in texts:
        files.check_target(Path(folder, file))
    with contextlib.ExitStack() as stack:  # All are written before any replaces an older one.
        for file, text in texts.items():
            partial = stack.enter_context(files.replacing(Path(folder, file)))
            partial.write_text(text, encoding="ascii")


def arrays_of(op: Any) -> dict[str, Tensor]:
    """The constants of an operator, in the types in which they are stored."""
    return {
        f"{key}{index if isinstance(value, tuple) else ''}": narrowed(item)
        for key, value in vars(op).items()
        for index, item in enumerate(value if isinstance(value, tuple) else [value])
        if isinstance(item, Tensor)
    }


def _source(name: str, graph: Graph, shifts: bool) -> tuple[str, int]:
    """The text, and the bytes of RAM that it reserves."""
    tensors, operators, tables = graph
    places, size = _places(graph)
    row = max((op.columns for op in operators if isinstance(op, ops.Product)), default=0)
    parts = [f'/* Written by nuq_observers. */\n\n#include "{name}.h"\n\n#include "nuq_kernels.h"']
    for end, table in zip(("input", "output"), tables, strict=True):
        parts.append(_array(f"{name}_{end}_levels", table.integers.int(), "const"))
    parts += [f"static uint8_t nuq_{key}[{n}];" for key, n in (("arena", size), ("row", row)) if n]
    calls = []
    for number, op in enumerate(operators, 1):
        given = [(places[index], tensors[index].shape) for index in op.inputs]
        layer = _Layer(identifier(number, op.name), op, given, places[number])
        calls += layer.calls(shifts)
        parts += layer.parts
    if tensors[0].levels < 256:
        check = f"if (input[i] >= {tensors[0].levels}) return 1;"
        calls.insert(0, f"for (int32_t i = 0; i < {name.upper()}_INPUT_SIZE; ++i) {check}")
    copy = f"output[i] = ({places[-1]})[i];"
    calls.append(f"for (int32_t i = 0; i < {name.upper()}_OUTPUT_SIZE; ++i) {copy}")
    body = "".join(f"    {line}\n" for line in (*calls, "return 0;"))
    parts.append(f"int {name}_run(const uint8_t *input, uint8_t *output) {{\n{body}}}\n")
    return "\n\n".join(parts), size + row


def identifier(number: int, name: str) -> str:
    """The number makes it unique, and keeps it from being a keyword."""
    return f"op{number}_{re.sub('[^A-Za-z0-9]+', '_', name)[-32:].strip('_')}".rstrip("_")


class _Layer:
    """`parts` collects the definitions that `calls` needs."""

    def __init__(self, name: str, op: Any, given: list[tuple[str, Any]], out: str) -> None:
        self.name, self.op, self.given, self.out = name, op, given, out
        self.arrays, self.size = arrays_of(op), math.prod(op.shape)
        self.parts: list[str] = []

    def calls(self, shifts: bool) -> list[str]:
        op, (x, shape), out = self.op, self.given[0], self.out
        if isinstance(op, ops.Product):
            return [self.product(shifts)]
        if isinstance(op, ops.Sum):
            levels = ", ".join(self.array(f"tables{i}") for i in range(len(self.given)))
            inputs = "(const uint8_t *const[])" + _braces(*(place for place, _ in self.given))
            arguments = self.constant("nuq_array", "levels[]", _braces(levels)), len(self.given)
            return [_call("nuq_sum", inputs, *arguments, self.rounding_at(), out, self.size)]
        if isinstance(op, ops.AveragePool):
            planes, *lengths = as_planes(shape, min(2, len(shape)))
            spans = [
                self.pointer("nuq_spans", f"along{i}", self.array(f"spans{i}"), n, len(op.spans[i]))
                for i, n in enumerate(lengths)
            ]
            levels = "&" + self.constant("nuq_array", "levels", self.array("tables0"))
            return [_call("nuq_average_pool", x, levels, planes, *spans, self.rounding_at(), out)]
        if isinstance(op, ops.MaxPool):
            planes, (down, across) = as_planes(shape, len(op.windows))[0], self.windows()
            down = "&" + self.constant("nuq_window", "along0", down)
            across = "&" + self.constant("nuq_window", "along1", across)
            return [_call("nuq_max_pool", x, planes, down, across, out)]
        if isinstance(op, ops.Lookup):
            return self.lookups()
        if isinstance(op, ops.Permute):
            layout = [(shape[dim], math.prod(shape[dim + 1 :])) for dim in op.order]
            self.arrays["sizes"] = narrowed(torch.tensor(layout, device="cpu"))
            own = "&" + self.constant("nuq_array", "layout", self.array("sizes"))
            return [_call("nuq_permute", x, own, len(shape), out, self.size)]
        return []

    def product(self, shifts: bool) -> str:
        op, name = self.op, self.name
        if shifts:
            cases = "".join(
                f"    case {code}: return {_shifted(level)};\n"
                for code, level in enumerate(op.weight_table.tolist())
                if level
            )
            body = f"    switch (code) {{\n{cases}    default: return 0;\n    }}"
        else:
            body = f"    return {self.plain('weight_table')}[code] * x;"
        self.parts.append(
            f"static inline int32_t {name}_times(uint8_t code, int32_t x) {{\n{body}\n}}"
        )
        self.parts.append(f"NUQ_DEFINE_PRODUCT({name}_product, {name}_times)")
        kernel = math.prod(window.size for window in op.windows)
        rows = 1 if op.windows else self.size // op.channels
        sizes = op.weight_bits, rows, op.groups, op.columns // kernel, op.channels // op.groups
        members = self.plain("weights"), *sizes, *self.windows(), self.array("tables0")
        layer = self.pointer("nuq_product", "layer", *members, self.rounding())
        return _call(f"{name}_product", layer, self.given[0][0], self.out, "nuq_row")

    def lookups(self) -> list[str]:
        runs, offset, calls = math.prod(self.op.shape[: self.op.axis]), 0, []
        for index, (x, shape) in enumerate(self.given):
            table, length = self.plain(f"tables{index}"), math.prod(shape) // runs
            out = f"{self.out} + {offset}"
            calls.append(_call("nuq_lookup", x, table, runs, length, self.size // runs, out))
            offset += length
        return calls

    def windows(self) -> list[str]:
        dims = len(self.op.windows)
        lengths, counts = (as_planes(s, dims)[1:] for s in (self.given[0][1], self.op.shape))
        each = zip(lengths, counts, as_pair(self.op.windows), strict=True)
        return [_braces(length, count, *window) for length, count, window in each]

    def rounding(self) -> str:
        arrays, op = map(self.array, ("signs", "bias", "thresholds")), self.op
        return _braces(*arrays, *op.thresholds.shape, math.prod(op.shape[op.axis + 1 :]))

    def rounding_at(self) -> str:
        return "&" + self.constant("nuq_rounding", "rounding", self.rounding())

    def plain(self, key: str) -> str:
        self.parts.append(_array(f"{self.name}_{key}", self.arrays[key]))
        return f"{self.name}_{key}"

    def array(self, key: str) -> str:
        name = self.plain(key)
        return _braces(*(name if self.arrays[key].dtype is t else "NULL" for t in _TYPES))

    def constant(self, kind: str, key: str, value: str) -> str:
        self.parts.append(f"static const {kind} {self.name}_{key} = {value};")
        return f"{self.name}_{key.removesuffix('[]')}"

    def pointer(self, kind: str, key: str, *members: object) -> str:
        return "&" + self.constant(kind, key, _braces(*members))


def _places(graph: Graph) -> tuple[list[str], int]:
    """Where each tensor lies, and the size of the arena. Each takes the first gap that holds it."""
    tensors, operators, _ = graph
    owners = [0]
    for number, op in enumerate(operators, 1):
        owners.append(owners[op.inputs[0]] if isinstance(op, ops.Reshape) else number)
    last_use = {owners[i]: number for number, op in enumerate(operators, 1) for i in op.inputs}
    last_use[owners[-1]] = len(tensors)
    spans: dict[int, tuple[int, int]] = {}
    for number in sorted(set(owners) - {0}):
        size, start = math.prod(tensors[number].shape), 0
        for first, end in sorted(s for own, s in spans.items() if last_use.get(own, 0) >= number):
            start = max(start, end) if first < start + size else start
        spans[number] = start, start + size
    places = [f"nuq_arena + {spans[owner][0]}" if owner else "input" for owner in owners]
    return places, max((end for _, end in spans.values()), default=0)


def _shifted(level: int) -> str:
    terms = " + ".join(f"nuq_shift(x, {by})" if by else "x" for by in binary_digits(level))
    return terms if level > 0 else f"-({terms})"


def _array(name: str, tensor: Tensor, storage: str = "static const") -> str:
    values = list(map(str, tensor.flatten().tolist()))
    lines = (", ".join(values[i : i + _PER_LINE]) for i in range(0, len(values), _PER_LINE))
    body = "".join(f"    {line},\n" for line in lines)
    return f"{storage} {_TYPES[tensor.dtype]} {name}[{len(values)}] = {{\n{body}}};"


def _braces(*members: object) -> str:
    return f"{{{', '.join(map(str, members))}}}"


def _call(function: str, *arguments: object) -> str:
    return f"{function}({', '.join(map(str, arguments))});"


def _resource(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="ascii")
