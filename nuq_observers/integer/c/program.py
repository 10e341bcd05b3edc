"""A model's C: its constants, its calls, and the room that they take on a Cortex-M4."""

import collections
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nuq_observers.integer.c import arena, footprint, lowering
from nuq_observers.integer.c.steps import RUN, TILE, Array, InBits, Step, View
from nuq_observers.integer.operators import Graph
from nuq_observers.integer.operators.base import identifier

_WORD = 4  # Each member of a struct is one, on a processor of 32 bits.
_PER_LINE = 16


class Program:
    """All but the text of its constants, which `definitions` makes.

    Attributes:
        calls: the statements that run the model.
        constant_bytes: by the number of the tensor whose steps are the first to need them.
    """

    def __init__(self, graph: Graph) -> None:
        self._names = {number: identifier(number, op.name) for number, op in graph.numbered()}
        self._steps = lowering.steps_of(graph)
        arrays = [array for step in self._steps for array in _arrays_in(step.struct)]
        levels = (own.items for own in arrays if own.c_type == "nuq_value")
        self._value_bytes = 2 if all(int(table.abs().max()) < 2**15 for table in levels) else 4
        self._arena = arena.plan(self._steps, self._value_bytes)
        self._constants: dict[Any, tuple[str, str, Any]] = {}
        self.constant_bytes = collections.Counter[int]()
        self.calls = [self._call(step) for step in self._steps]
        kernels, self.arena_bytes = [step.kernel for step in self._steps], self._arena.size
        self.flash_bytes = self.constant_bytes.total() + footprint.code_bytes(kernels)
        self.ram_bytes = self.arena_bytes + footprint.stack_bytes(kernels)

    def settings(self, shifts: bool) -> str:
        """What the kernels need before they are included."""
        macros = {"VALUE_BITS": 8 * self._value_bytes, "SHIFTS": int(shifts), "RUN": RUN}
        return "\n".join(f"#define NUQ_{name} {number}" for name, number in macros.items())

    def definitions(self) -> Iterator[str]:
        if size := self.arena_bytes:
            values = f"nuq_value values[{size // self._value_bytes}]"
            yield f"static union {{ {values}; uint8_t bytes[{size}]; int32_t word; }} nuq_arena;"
        for name, c_type, items in self._constants.values():
            yield array_text(f"static const {c_type} {name}", c_type, items)

    def _call(self, step: Step) -> str:
        *inputs, out = map(self._address, (*step.inputs, step.output))
        if step.kernel == "combine":
            inputs = [f"(const uint8_t *const[]){_braces(inputs)}"]
        arguments = [self._constant(Array(step.c_type, [step.struct]), step), *inputs, out]
        if step.scratch is not None:
            offset = self._arena.scratch[step][0] // self._value_bytes
            arguments.append(f"nuq_arena.values + {offset}")
        return f"nuq_{step.kernel}({', '.join(arguments)});"

    def _address(self, view: View) -> str:
        return view.buffer.name or f"nuq_arena.bytes + {self._arena.offsets[view.buffer]}"

    def _constant(self, array: Array, step: Step) -> str:
        """Its name. Equal constants are stored once."""
        c_type, items = array
        if isinstance(items, Tensor):
            key: Any = c_type, items.numpy().tobytes(), items.dtype
            widths = {"uint8_t": 1, "int16_t": 2, "uint16_t": 2, "nuq_value": self._value_bytes}
            size = items.numel() * widths.get(c_type, _WORD)
        else:
            items = [self._member(struct, step) for struct in items]
            key = c_type, *items
            size = _WORD * sum(1 + struct.count(",") for struct in items)
        if key not in self._constants:
            self._constants[key] = (
                f"{self._names[step.number]}_{len(self._constants)}",
                c_type,
                items,
            )
            self.constant_bytes[step.number] += size
        return self._constants[key][0]

    def _member(self, member: Any, step: Step) -> str:
        if isinstance(member, Array):
            return self._constant(member, step)
        if isinstance(member, InBits):
            return f"{member.codes * self._arena.bits[member.buffer]}u"
        if isinstance(member, View):
            counts = 1, member.layout.storage_offset(), *member.layout.stride()
            member = tuple(InBits(member.buffer, int(count)) for count in counts)
        if isinstance(member, tuple):
            return _braces([self._member(inner, step) for inner in member])
        if member is TILE:
            return str(self._arena.scratch[step][1])
        return "NULL" if member is None else str(member)


def array_text(declaration: str, c_type: str, items: Any) -> str:
    """`items` is a tensor, or a list of initializers."""
    per_line = 1
    if isinstance(items, Tensor) and c_type == "nuq_channel":
        items, per_line = [_braces(list(map(str, row))) for row in items.tolist()], 3
    elif isinstance(items, Tensor):
        items, per_line = list(map(str, items.flatten().tolist())), _PER_LINE
    lines = (", ".join(items[i : i + per_line]) for i in range(0, len(items), per_line))
    body = "".join(f"    {line},\n" for line in lines)
    return f"{declaration}[{len(items)}] = {{\n{body}}};"


def _braces(members: list[str]) -> str:
    return f"{{{', '.join(members)}}}"


def _arrays_in(member: Any) -> Iterator[Array]:
    if isinstance(member, Array):
        yield member
    if isinstance(member, tuple | list):
        for inner in member:
            yield from _arrays_in(inner)
