"""The form for hls4ml, which has no MultiThreshold. Quant nodes give it every fixed-point type."""

import math
from typing import Any

import torch
from torch import Tensor

from nuq_observers.integer.operators import Accumulator, Codes, Softmax, Window
from nuq_observers.integer.qonnx_export.builder import (
    GENERAL,
    Builder,
    Value,
    bits_of,
    slid,
    vector_of,
    within,
)

_CHANNELS_LAST = "qonnx.custom_op.channels_last"


class Hls4mlBuilder(Builder):
    pools_may_overlap = False  # Not when it streams.
    annotates_types = False  # Before its Quant, a tensor may hold fractions.

    def __init__(self, batch: int) -> None:
        super().__init__(batch)
        # Codes that count thresholds. A table of them can start from what was compared.
        self._compared: dict[str, tuple[Value, Tensor]] = {}

    def input(self, name: str, codes: Codes) -> Value:
        x = super().input(f"{name}_codes", codes)  # It reserves the name "input".
        return self._floored(x, x)

    def compute(self, kind: str, inputs: list[Any], out: Value, **options: Any) -> Value:
        """The Quant also keeps hls4ml from merging constants, which it does in float32."""
        return self._floored(self.node(kind, inputs, out, **options), out)

    def numbers(self, tensor: Tensor) -> str:
        whole, step = tensor.double(), 1.0
        while (whole != whole.floor()).any():
            whole, step = whole * 2, step / 2
        out = Value(self.constant(tensor.float()), tuple(tensor.shape), (), 0, 0)
        return self._floored(out, within(out, whole), step, is_constant=True).name

    def slide(
        self, kind: str, x: Value, weight: Tensor | None, out: Value, **options: Any
    ) -> Value:
        inputs: list[Any] = [x]
        if weight is not None:  # hls4ml ignores dilations.
            down, across = options["dilations"]
            height, width = weight.shape[2:]
            size = (height - 1) * down + 1, (width - 1) * across + 1
            spread = weight.new_zeros(len(weight), *size, weight.shape[1])
            spread[:, ::down, ::across] = weight.permute(0, 2, 3, 1)
            options |= {"kernel_shape": size, "dilations": [1, 1]}
            inputs += map(self.numbers, (spread, options.pop("bias", torch.zeros(len(weight)))))
        return self.compute(kind, inputs, out, domain=_CHANNELS_LAST, **options)

    def linear(self, x: Value, matrix: Tensor) -> Value:
        """hls4ml's MatMul takes only vectors."""
        if len(x.shape) == 1:
            return super().linear(x, matrix)
        y = self.convolve(self.image(x), matrix[..., None, None], [Window()] * 2, (0, 0))
        return self.reshaped(y, (*x.shape[:-1], len(matrix)), x.order)

    def affine(self, x: Value, factor: Tensor | int = 1, offset: Tensor | int = 0) -> Value:
        factor, offset = vector_of(factor), vector_of(offset)
        if (factor == 1).all() and not offset.any():
            return x
        return self._line(x, factor, offset, torch.tensor([[x.low], [x.high]]) * factor + offset)

    def join(self, kind: str, x: Value, y: Value) -> Value:
        """hls4ml does not broadcast."""
        shape = tuple(map(max, x.shape, y.shape))
        return super().join(kind, self._repeated(x, shape), self._repeated(y, shape))

    def requantize(self, op: Accumulator, x: Value, signs: Tensor, offset: Tensor) -> Value:
        bias, multiplier, shift, limits, thresholds = op.requantizer
        rough = (bias := (bias + offset) * signs).float().long()  # Constants are float32.
        x = self.affine(self.affine(x, 1, rough), 1, bias - rough)
        factor, count = multiplier * signs / 2.0 ** shift.double(), thresholds.shape[1]
        gaps = thresholds.diff().unique().tolist() or [1]
        if len(thresholds) == len(gaps) == 1 and gaps[0].bit_count() == 1:
            start = 1 - thresholds[0, :1].double() / gaps[0]
            return self._clamped(x, factor / gaps[0], start, *limits.T)
        # A limit makes the thresholds below it always reached, and those above it never.
        beyond = 2 ** int(thresholds.abs().max()).bit_length()
        x = self._line(x, factor, torch.zeros(1), torch.tensor([-beyond, beyond - 1]))
        places, (low, high) = torch.arange(count), limits.T[..., None]
        thresholds = thresholds.where(places >= low, -beyond).where(places < high, beyond)
        codes = self._stairs(x, thresholds, torch.arange(count + 1)[None])
        self._compared[codes.name] = x, thresholds
        return codes

    def look_up(self, x: Value, table: Tensor) -> Value:
        steps = table.diff()
        if (steps == steps[:, :1]).all():
            return self.affine(x, steps[:, 0], table[:, 0])
        if x.name in self._compared:
            source, thresholds = self._compared[x.name]
            return self._stairs(source._replace(order=x.order), thresholds, table)
        if len(table) == 1 and (line := _line_through(table[0])) is not None:
            return self.affine(self._line(x, *line, table - table[0, 0]), 1, table[0, 0])
        return self._stairs(x, torch.arange(1, table.shape[1])[None], table)

    def softmax(self, op: Softmax, x: Value) -> Value:
        raise ValueError(f"{op.name!r} is a softmax, and hls4ml has no exact one. Leave it out.")

    def _stairs(self, x: Value, thresholds: Tensor, table: Tensor) -> Value:
        """The table at the number of thresholds reached. Each comparison is a bit of its own."""
        count, steps = thresholds.shape[1], table.diff()
        column = self.reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1], 1))
        bits = column._replace(shape=(*column.shape[:2], count), low=0, high=1)
        ones, out = torch.ones(count, 1).long(), within(column, table)
        if len(thresholds) == 1:
            bits = self._pointwise(column, ones, 1 - thresholds[0], bits)
        else:
            copies = self.linear(column, ones)
            bits = self.compute("Add", [copies, self.numbers(1 - thresholds)], bits)
        if len(table) == 1:
            return self.reshaped(self._pointwise(bits, steps, table[:, 0], out), x.shape, x.order)
        terms = within(bits, torch.cat([steps, 0 * steps]))
        terms = self.compute("Mul", [bits, self.numbers(steps)], terms)
        y = self.reshaped(self.linear(terms, ones.T), x.shape, x.order)
        return within(self.affine(y, 1, table[:, 0]), table)

    def _clamped(
        self, x: Value, factor: Tensor, offset: Tensor, low: Tensor, high: Tensor
    ) -> Value:
        """A type saturates only at zero and below a power of two, so each limit is moved there."""
        most = 2 ** bits_of(0, int((high - low).max())) - 1
        ends, room = torch.tensor([0, most]), most - (high - low)
        x = self._line(x, factor, offset - low, ends)
        if room.any():
            x = self._line(x, torch.ones(1), room, ends)
        return within(self.affine(x, 1, low - room), torch.cat([low, high]))

    def _line(self, x: Value, factor: Tensor, offset: Tensor, ends: Tensor) -> Value:
        """``x * factor + offset``, rounded down, and saturated in the type that holds `ends`.

        For a Mul or an Add, hls4ml would store a constant for each pixel.
        """
        image, channels = self.image(x), x.shape[-1]
        factor, offset = factor.expand(channels)[:, None], offset.expand(channels)
        y = self._pointwise(image, factor, offset, within(image, ends))
        return self.reshaped(y, x.shape, x.order)

    def _pointwise(self, x: Value, matrix: Tensor, bias: Tensor, out: Value) -> Value:
        options = slid(x, [Window()] * 2, (0, 0))[1] | {"group": x.shape[2] // matrix.shape[1]}
        return self.slide("Conv", x, matrix[..., None, None], out, bias=bias, **options)

    def _repeated(self, x: Value, shape: tuple[int, ...]) -> Value:
        order = x.order
        for axis, have, size in zip(order, x.shape, shape, strict=True):
            if have != size:
                x = self.arranged(x, sorted(order, key=axis.__eq__))
                x = self.linear(x, torch.ones(size, 1).long())
        return self.arranged(x, order)

    def _floored(self, x: Value, out: Value, step: float = 1.0, **options: Any) -> Value:
        sizes = step, 0.0, bits_of(out.low, out.high)
        inputs = [x, *(self.constant(torch.tensor(size).float()) for size in sizes)]
        options |= {"signed": int(out.low < 0), "narrow": 0, "rounding_mode": "FLOOR"}
        return self.node("Quant", inputs, out, domain=GENERAL, **options)


def _line_through(table: Tensor) -> tuple[Tensor, Tensor] | None:
    """A slope and an offset in float32 that round down to `table` less its first value."""
    heights, places = (table - table[0]).double(), torch.arange(len(table))
    runs = places[:, None] - places
    rises = (heights[:, None] - heights)[runs > 0]
    least, most = ((rises - 1) / runs[runs > 0]).max(), ((rises + 1) / runs[runs > 0]).min()
    slope = ((least + most) / 2).float().double()
    offset = (heights - slope * places).max().float().double()
    fits = (slope * places + offset).floor().equal(heights)
    return (slope[None], offset[None]) if fits else None
