"""What an integer model stores and computes."""

import math
from typing import Any

import torch

from nuq_observers import levels
from nuq_observers._support.records import Records
from nuq_observers.formats import code_bits
from nuq_observers.integer.operators import Accumulator, Codes, Graph, Product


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

    @classmethod
    def of(cls, graph: Graph) -> "Cost":
        return cls(
            _record(op, graph.tensors[n]) for n, op in graph.numbered() if hasattr(op, "tables")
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


def _record(op: Any, out: Codes) -> dict[str, Any]:
    record: dict[str, Any] = dict.fromkeys(key for key, *_ in Cost._columns)
    record |= {"layer": op.name, "operator": type(op).__name__}
    record["other_bits"] = 0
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
