"""What an integer model stores and computes."""

import math
from typing import Any

import torch

from nuq_observers import levels
from nuq_observers._support.records import Records
from nuq_observers.formats import code_bits
from nuq_observers.integer.c.program import Program
from nuq_observers.integer.operators import Accumulator, Codes, Graph, Product


class Cost(Records):
    """A record for each operator that computes, for one sample. It prints as a table.

    Attributes:
        flash_bytes: the constants and the code of `export_c`, on a Cortex-M4 with GCC's ``-O2``.
        ram_bytes: its static memory and its stack. The inputs and the outputs are the caller's.
    """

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

    flash_bytes: int
    ram_bytes: int

    @classmethod
    def of(cls, graph: Graph) -> "Cost":
        program = Program(graph)
        cost = cls(
            _record(op, graph.tensors[number], program.constant_bytes[number])
            for number, op in graph.numbered()
            if hasattr(op, "tables")
        )
        cost.flash_bytes, cost.ram_bytes = program.flash_bytes, program.ram_bytes
        return cost

    def _total(self) -> str:
        products, terms = (
            sum(record[key] or 0 for record in self)
            for key in ("multiplications", "shifts_and_adds")
        )
        return (
            f"A sample takes {products:,} multiplications, or {terms:,} shifts and adds. As C on a "
            f"Cortex-M4, it takes about {self.flash_bytes:,} bytes of flash and {self.ram_bytes:,} "
            "of RAM."
        )


def _record(op: Any, out: Codes, constant_bytes: int) -> dict[str, Any]:
    record: dict[str, Any] = dict.fromkeys(key for key, *_ in Cost._columns)
    record |= {"layer": op.name, "operator": type(op).__name__}
    record["other_bits"] = 8 * constant_bytes
    record["output_bits"] = code_bits(out.levels)
    if isinstance(op, Accumulator):
        record["accumulator_bits"] = op.bits()
    if isinstance(op, Product):
        places = math.prod(op.shape) // op.channels
        uses = op.weight_codes().flatten().bincount(minlength=len(op.weight_table)) * places
        terms = torch.tensor([len(levels.binary_digits(n)) for n in op.weight_table.tolist()])
        record["weight_bits"] = op.channels * op.columns * op.weight_bits
        record["other_bits"] = max(record["other_bits"] - record["weight_bits"], 0)
        record["multiplications"] = int(uses[op.weight_table != 0].sum())
        record["shifts_and_adds"] = int((uses * terms).sum())
    return record
