"""The stage of Linear layers and convolutions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from nuq_observers import ops, qat
from nuq_observers.formats import code_bits
from nuq_observers.integer import operators
from nuq_observers.integer.operators import Window
from nuq_observers.integer.operators.base import look_up
from nuq_observers.integer.stages.base import Accumulating, Place, Tables, padded
from nuq_observers.integer.tables import Table, in_steps, step_in_use
from nuq_observers.model.config import is_switched_off


class Product(Accumulating):
    """`layer` is a plain Linear, Conv1d or Conv2d, and `module_name` where the model calls it.

    Its input comes divided by `input_units`, and what is rounded is the weight times those.

    Attributes:
        pads: whether the stage pads and spaces the input as `windows` say, and the layer does not.
    """

    pads, has_axis = False, True

    def __init__(
        self, place: Place, layer: Any, windows: Sequence[Window], module_name: str
    ) -> None:
        super().__init__(place)
        self.layer, self.windows, self.module_name = layer, tuple(windows), module_name
        self.axis = 0 if windows else len(self.shape) - 1
        self.weight_quantizer: Any = None

    def channels(self, numbers: Tensor) -> Tensor | None:
        return None if self.weight_quantizer.normalize else numbers

    def mean_sums(self, x: Tensor) -> Tensor:
        """Of each channel, with the bias, and less a BatchNorm's mean."""
        mean = self._float_sums([x])[0].movedim(self.axis + 1, 0).flatten(1).float().mean(1)
        return mean if self.norm is None else mean - self.norm.running_mean

    def shipped(self) -> tuple[Tensor, Any]:
        """The matrix that is rounded, and its grid."""
        matrix = self._folded(self.layer.weight.detach()).flatten(1)
        return qat.shipped(self.weight_quantizer, matrix)

    def _padded(self, x: Tensor) -> Tensor:
        return padded(x, self.windows, self.shape, 0) if self.pads else x

    def _folded(self, weight: Tensor) -> Tensor:
        units = self.input_units()
        return weight if units is None else units.fold(self.layer, weight.flatten(1))

    def _bias(self) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        return weight.new_zeros(len(weight)) if bias is None else bias

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.windows:
            return self.layer._conv_forward(
                self._padded(x), weight.view_as(self.layer.weight), bias
            )
        return F.linear(x, weight, bias)

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        if self.weight_quantizer is None:
            return self.layer(self._padded(inputs[0])), None
        weight = self.layer.weight
        if (mask := getattr(self, "mask", None)) is not None:  # Pruned weights get no gradient.
            weight = weight * mask
        weight = self._folded(weight)
        if is_switched_off(self.weight_quantizer):
            return self._multiply(inputs[0], weight, self.layer.bias), None
        y = self._multiply(inputs[0], self.weight_quantizer(weight), self.layer.bias)
        return y, step_in_use(self.weight_quantizer)

    def _weight(self) -> tuple[Tensor, Tensor, Tensor]:
        """Its codes as a matrix, their integers, and each channel's step."""
        matrix, grid = self.shipped()
        if not matrix.isfinite().all():
            raise ValueError(f"{self.name!r} has a weight that is not finite")
        assert grid.scale is not None
        codes = ops.encode(matrix, grid.levels, grid.scale, grid.format.granularity, None)
        return codes, *in_steps(grid.levels, grid.scale)

    def exact(self, codes: Sequence[Tensor], tables: Tables, out: Table) -> Tensor:
        own, integers, step = self._weight()
        x = look_up(tables[0].integers.double(), codes[0])
        # Rounding mends an algorithm that goes through a transform.
        sums = self._multiply(x, look_up(integers.double(), own.to(x.device)), None).round()
        return self._requantizer(step * tables[0].step, out).codes(sums.long(), self.axis)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        codes, integers, step = self._weight()
        common = self._common([tables[0].integers], step * tables[0].step, out)
        packed, groups = ops.pack(codes, code_bits(len(integers))), getattr(self.layer, "groups", 1)
        geometry = codes.shape[1], groups, self.windows
        return operators.Product(*common, packed.cpu(), integers, *geometry)
