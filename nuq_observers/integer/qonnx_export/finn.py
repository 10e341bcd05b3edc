"""The form for FINN, which is exact in float32. MultiThreshold does all that is not linear."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from nuq_observers.integer.operators import Accumulator, Softmax
from nuq_observers.integer.operators.accumulators import SOFTMAX_ONE
from nuq_observers.integer.qonnx_export.builder import GENERAL, Builder, Value, type_of, within

_EXACT_BITS = 25  # float32 holds every integer of this width, sign included.
_MOST_THRESHOLDS = 255  # FINN replaces more by a float multiplication, if they are nearly even.


class FinnBuilder(Builder):
    def compute(self, kind: str, inputs: list[Any], out: Value, **options: Any) -> Value:
        if (bits := 1 + (max(out.high, -out.low) + 1).bit_length()) > _EXACT_BITS:
            raise OverflowError(
                f"{self.operator!r} needs an accumulator of {bits} bits, and QONNX's float32 "
                f"holds {_EXACT_BITS}. Give its weight or its input fewer bits. For fitted levels, "
                "lower level_bits."
            )
        return self.node(kind, inputs, out, **options)

    def slide(
        self, kind: str, x: Value, weight: Tensor | None, out: Value, **options: Any
    ) -> Value:
        """FINN's own transposes cancel these."""
        inputs = [
            self.transposed(x, (2, 0, 1)),
            *([] if weight is None else [self.numbers(weight)]),
        ]
        first = out._replace(shape=(out.shape[2], *out.shape[:2]))
        y = self.transposed(self.compute(kind, inputs, first, **options), (1, 2, 0))
        return y._replace(order=out.order)

    def linear(self, x: Value, matrix: Tensor) -> Value:
        """FINN's Python finds the channels only in vectors and in images."""
        if len(x.shape) == 1:
            return super().linear(x, matrix)
        y = super().linear(self.image(x), matrix)
        return self.reshaped(y, (*x.shape[:-1], len(matrix)), x.order)

    def requantize(self, op: Accumulator, x: Value, signs: Tensor, offset: Tensor) -> Value:
        own, thresholds = op.thresholds()
        x = self.affine(x, own * signs)
        return self._count(x, (thresholds - (own * offset)[:, None]).clamp(x.low, x.high + 1))

    def look_up(self, x: Value, table: Tensor) -> Value:
        """A step of 3 between two codes is a threshold that stands three times."""
        steps, terms = table.diff(), []
        slope = steps.amin(1).clamp(min=0) + steps.amax(1).clamp(max=0)
        is_short = (steps >= 0).all() and steps.sum(1).max() <= _MOST_THRESHOLDS
        if is_short and (steps != slope[:, None]).any():
            slope = torch.zeros_like(slope)
        for factor, digits in _digits(steps - slope[:, None]):
            heights = digits.cumsum(1)
            wanted = torch.arange(1, int(heights.max()) + 1).repeat(len(heights), 1)
            counts = self._count(x, torch.searchsorted(heights, wanted) + 1)
            terms.append(self.affine(counts, factor))
        if slope.any() or not terms:
            terms.append(self.affine(x, slope))
        total = functools.reduce(functools.partial(self.join, "Add"), terms)
        return within(self.affine(within(total, table - table[:, :1]), 1, table[:, 0]), table)

    def softmax(self, op: Softmax, x: Value) -> Value:
        """In int64, as float32 would round the quotient."""
        row, last = x._replace(shape=(*x.shape[:-1], 1)), len(op.powers) - 1
        wide = functools.partial(self.node, container=TensorProto.INT64)
        top = self.node("ReduceMax", [x], row, axes=[-1])
        below = self.node("Sub", [top, x], x._replace(low=0, high=x.high - x.low))
        below = wide("Cast", [below], x, to=TensorProto.INT64)
        below = wide("Min", [below, self.constant(torch.tensor([last]))], x)
        powers = wide("Gather", [self.constant(op.powers), below], x)
        total = wide("ReduceSum", [powers, self.constant(torch.tensor([-1]))], row)
        scaled = wide("Mul", [powers, self.constant(torch.tensor([SOFTMAX_ONE]))], x)
        out = x._replace(low=0, high=SOFTMAX_ONE)
        return self.node("Cast", [wide("Div", [scaled, total], x)], out, to=TensorProto.FLOAT)

    def _count(self, x: Value, thresholds: Tensor) -> Value:
        out, rank = x._replace(low=0, high=thresholds.shape[1]), len(x.shape)
        options = {"out_dtype": type_of(0, out.high), "domain": GENERAL}
        layout = "N" + "DDDDDHW"[8 - rank :] + "C"
        inputs = [x, self.constant(thresholds.float())]  # No integer type, as FINN may divide them.
        return self.node("MultiThreshold", inputs, out, data_layout=layout, **options)


def _digits(steps: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Factors and small steps, whose products add up to `steps`."""
    for factor in (1, -1):
        rest = (steps * factor).clamp(min=0)
        while rest.any():
            bases = (2**bits for bits in range(8, 0, -1))
            base = next(b for b in bases if (rest % b).sum(1).max() <= _MOST_THRESHOLDS)
            if (rest % base).any():
                yield factor, rest % base
            rest, factor = rest // base, factor * base
