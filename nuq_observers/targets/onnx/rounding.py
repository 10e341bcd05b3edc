"""An activation's rounding, in standard operators that pass over it only a few times."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers._kernels.reference import nearest_thresholds
from nuq_observers.nn import ActivationQuantizer
from nuq_observers.targets.onnx.products import Lattice, NoOperator, lattice_of
from nuq_observers.targets.onnx.writer import FLOAT, INT32, Writer

_CELLS = 256


class Rounding:
    """A quantizer with one table and one scale.

    Attributes:
        grid: its values as ``(places - zero) * step``, with places from 0 to at most 255, or None.
        zero_point: the place to which it rounds zero.
    """

    def __init__(self, quantizer: ActivationQuantizer) -> None:
        assert quantizer.scale is not None
        self.levels, self.scale = quantizer.levels.cpu().unique(), float(quantizer.scale)
        self.thresholds = nearest_thresholds(self.levels)
        self.grid: Lattice | None = None
        self._written: dict[Any, Any] = {}
        try:
            bits, places, zero, step = lattice_of(self.levels, (8,))
        except NoOperator:
            return
        first, stride = int(places[0]), math.gcd(*places.diff().tolist())
        step *= stride * self.scale
        self.grid = Lattice(bits, (places - first) // stride, (zero - first) / stride, step)
        self.zero_point = np.uint8(self.grid.places[(self.thresholds < 0).sum()])

    @property
    def is_uint8(self) -> bool:
        """Whether QuantizeLinear alone does it."""
        if self.grid is None or len(self.levels) < 256:
            return False
        return self.grid.step > 0 and self.grid.zero == self.zero_point

    def repeats(self, other: "Rounding | None") -> bool:
        return other is not None and other.scale == self.scale and other.levels.equal(self.levels)

    def dequantized(self, write: Writer, codes: Any) -> Any:
        assert self.grid is not None
        return write("DequantizeLinear", codes, self.grid.step, self.zero_point)

    def codes(self, write: Writer, x: Any) -> Any:
        """The places of the rounded values, as uint8."""
        if x not in self._written:
            self._written[x] = self._codes(write, x)
        return self._written[x]

    def _codes(self, write: Writer, x: Any) -> Any:
        assert self.grid is not None
        _, places, zero, step = self.grid
        if (top := int(places[-1])) >= len(places):
            return self._choose(write, x, places.byte())
        if rest := zero - int(self.zero_point):
            x = write("Add", x, float(np.float32(rest) * np.float32(step)))
        codes = write("QuantizeLinear", x, step, self.zero_point)
        return write.clip_bytes(codes, 0, top)

    def values(self, write: Writer, x: Any) -> Any:
        """Behind a DequantizeLinear, ONNX Runtime would round a float layer's weight to int8."""
        if self.grid is None or int(self.grid.places[-1]) >= len(self.levels):
            return self._choose(write, x, self.levels * self.scale)
        places = write("Cast", self.codes(write, x), to=FLOAT)
        places = write("Sub", places, float(self.grid.zero)) if self.grid.zero else places
        return write("Mul", places, self.grid.step)

    def _choose(self, write: Writer, x: Any, table: Tensor) -> Any:
        """The entry for each value's level. Even cells narrow it down, and a search ends it."""
        x, size = write("Neg", x) if self.scale < 0 else x, abs(self.scale)
        edges = self.thresholds.double() * size
        # On a grid, cells of half a step hold no threshold. Zero is common, so it must be no tie.
        grid, (low, high) = self.grid, (float(end) * size for end in self.levels[[0, -1]])
        if grid is not None and 2 * grid.places[-1] <= _CELLS and edges.abs().min() > 1e-30 * size:
            width, reach = abs(grid.step) / 2, 0.0
        else:
            width, reach = (high - low) / (_CELLS - 1), 0.51
        first = low + width / 2
        centres = first + width * torch.arange(_CELLS, dtype=torch.float64)
        least, most = (torch.searchsorted(edges, centres + s * reach * width) for s in (-1, 1))
        cell = write("QuantizeLinear", write("Sub", x, first), width, np.uint8(0))
        cell = write("Cast", cell, to=INT32)
        if not (steps := int((most - least).max()).bit_length()):
            return write.look_up(table[least], cell)
        bounds = edges.float()
        bounds = bounds.where(bounds <= edges, bounds.nextafter(torch.tensor(-math.inf)))
        bounds, index = (
            F.pad(bounds, (0, 2**steps), value=math.inf),
            write.look_up(least.int(), cell),
        )
        for stride in (2**step for step in reversed(range(steps))):
            bound = write.look_up(bounds[stride - 1 :], index)
            above = write("Cast", write("Greater", x, bound), to=INT32)
            index = write("Add", index, write("Mul", above, np.int32(stride)))
        return write.look_up(table, index)
