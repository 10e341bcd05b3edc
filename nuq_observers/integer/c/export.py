"""Writes the files of a model's C: its header, its source, the kernels and a test bench."""

import contextlib
import importlib.resources
import itertools
import math
import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from nuq_observers.integer.c.program import Program, array_text
from nuq_observers.integer.operators import Graph, Shape
from nuq_observers.integer.operators.base import end_names
from nuq_observers.integer.tables import Table
from nuq_observers.storage import files

_KERNELS = "tensors.h", "products.h", "others.h"


class _End(NamedTuple):
    """An input or an output, by the name of its parameter."""

    name: str
    shape: Shape
    table: Table

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def write(
    folder: files.AnyPath,
    name: str,
    graph: Graph,
    shifts: bool,
    golden_inputs: Sequence[Tensor],
    golden_outputs: Sequence[Tensor],
) -> None:
    if not isinstance(name, str) or not re.fullmatch(
        r"(?!nuq_|std(io|int|def)$|(string|features|arm_acle)$)[a-z]\w{0,40}", name, re.A | re.I
    ):
        raise ValueError(
            f"name must be a C identifier that is not a standard header's, and does not begin with "
            f"nuq_, got {name!r}"
        )
    program = Program(graph)
    inputs = _ends("input", graph, list(enumerate(graph.inputs)))
    outputs = _ends("output", graph, graph.outputs)
    declared = [f"const uint8_t *{end.name}" for end in inputs]
    declared += [f"uint8_t *{end.name}" for end in outputs]
    vectors = {"golden_inputs": golden_inputs, "golden_outputs": golden_outputs}
    words = {
        "name": name,
        "NAME": name.upper(),
        "ends": "\n\n".join(_declaration(name, end) for end in (*inputs, *outputs)),
        "signature": f"int {name}_run({', '.join(declared)})",
        "ram": program.arena_bytes,
        "count": len(golden_inputs[0]),
        "input_size": sum(end.size for end in inputs),
        "output_size": sum(end.size for end in outputs),
        "arguments": ", ".join([*_parts("input", inputs), *_parts("output", outputs)]),
        "vectors": "\n\n".join(_vectors(*item) for item in vectors.items()),
    }
    texts = {
        "nuq_kernels.h": "\n".join(map(_resource, _KERNELS)),
        f"{name}.h": string.Template(_resource("model.h.in")).substitute(words),
        f"{name}.c": _source(name, str(words["signature"]), program, shifts, inputs, outputs),
        f"{name}_test.c": string.Template(_resource("test_bench.c.in")).substitute(words),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file in texts:
        files.check_target(Path(folder, file))
    with contextlib.ExitStack() as stack:  # All are written before any replaces an older one.
        for file, text in texts.items():
            partial = stack.enter_context(files.replacing(Path(folder, file)))
            partial.write_text(text, encoding="ascii")


def _ends(kind: str, graph: Graph, tables: Sequence[tuple[int, Table]]) -> list[_End]:
    pairs = zip(end_names(kind, len(tables)), tables, strict=True)
    return [_End(name, graph.tensors[number].shape, table) for name, (number, table) in pairs]


def _declaration(model: str, end: _End) -> str:
    levels, prefix = f"{model}_{end.name}_levels", f"{model}_{end.name}".upper()
    return (
        f"/* Its shape is {end.shape}. Code i stands for {levels}[i] * {end.table.step:.9g}. */\n"
        f"#define {prefix}_SIZE {end.size}\n"
        f"#define {prefix}_LEVELS {len(end.table.integers)}\n"
        f"extern const int32_t {levels}[{prefix}_LEVELS];"
    )


def _source(
    name: str,
    signature: str,
    program: Program,
    shifts: bool,
    inputs: list[_End],
    outputs: list[_End],
) -> str:
    head = "/* Written by nuq_observers. */", f'#include "{name}.h"', program.settings(shifts)
    levels = (
        array_text(f"const int32_t {name}_{end.name}_levels", "int32_t", end.table.integers)
        for end in (*inputs, *outputs)
    )
    checks = (
        f"for (int32_t i = 0; i < {end.size}; ++i) if ({end.name}[i] >= {count}) return 1;"
        if (count := len(end.table.integers)) < 256
        else f"(void){end.name};"  # A model need not read all its inputs.
        for end in inputs
    )
    body = "".join(f"    {line}\n" for line in (*checks, *program.calls, "return 0;"))
    parts = *head, '#include "nuq_kernels.h"', *levels, *program.definitions()
    return "\n\n".join([*parts, f"{signature} {{\n{body}}}\n"])


def _parts(buffer: str, ends: list[_End]) -> list[str]:
    """In the test bench, a sample's inputs follow each other, and so do its outputs."""
    starts = itertools.accumulate((end.size for end in ends[:-1]), initial=0)
    return [f"{buffer} + {start}" if start else buffer for start in starts]


def _vectors(name: str, batches: Sequence[Tensor]) -> str:
    samples = torch.cat([batch.flatten(1) for batch in batches], 1)
    return array_text(f"static const uint8_t {name}", "uint8_t", samples)


def _resource(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="ascii")
