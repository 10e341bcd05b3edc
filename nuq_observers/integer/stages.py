"""The modules of a prepared model, one for each kind of operator."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from nuq_observers import ops, qat
from nuq_observers.formats import code_bits
from nuq_observers.integer import operators
from nuq_observers.integer.operators import Requantizer, Window
from nuq_observers.integer.operators.accumulators import pooled
from nuq_observers.integer.operators.base import look_up
from nuq_observers.integer.operators.windows import as_pair, as_planes
from nuq_observers.integer.stage import Accumulating, Place, Stage, Tables, units_of
from nuq_observers.integer.tables import LEAST_STEP, Table, in_steps, step_in_use
from nuq_observers.model.config import is_switched_off
from nuq_observers.nn.equalization import Equalization

_SUM_STEPS = 2**14  # The largest input of a sum becomes this, so that the sum of two has 17 bits.


class Source(NamedTuple):
    """The quantizer whose scales a layer takes in, and its channel for each of the layer's."""

    quantizer: Any
    channels: Tensor


class Move(Stage):
    """A reshape, a permutation, max pooling, or a dropout, which moves nothing."""

    moves_codes = True

    def __init__(self, operator: operators.Operator, dropout: Any = None) -> None:
        super().__init__((operator.name, operator.inputs, operator.shape))
        self._operator, self.dropout = operator, dropout

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(pool := self._operator, operators.MaxPool):
            x = self._operator.run(x)
            return x if self.dropout is None else self.dropout(x)
        size, stride, dilation, padding, _ = zip(*as_pair(pool.windows), strict=True)
        x = x.reshape(len(x), *as_planes(tuple(x.shape[1:]), len(pool.windows)))
        _, height, width = as_planes(self.shape, len(pool.windows))
        x = F.max_pool2d(x, size, stride, padding, dilation, ceil_mode=True)
        return x[..., :height, :width].reshape(len(x), *self.shape)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        return dataclasses.replace(self._operator, inputs=self.inputs)


class Call(NamedTuple):
    """An elementwise ATen operator by its name. Arguments may be other calls, or `ARGUMENT`."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


ARGUMENT = Call("", (), {})


def evaluate(call: Call, x: Tensor, known: dict[int, Tensor] | None = None) -> Tensor:
    known = {} if known is None else known
    if call.name and id(call) not in known:
        args, kwargs = pytree.tree_map_only(
            Call,
            lambda inner: evaluate(inner, x, known),
            (call.args, call.kwargs),
            is_leaf=lambda item: isinstance(item, Call),
        )
        known[id(call)] = getattr(torch.ops.aten, call.name)(*args, **kwargs)
    return known[id(call)] if call.name else x


class Function(Stage):
    """Any elementwise function of each input, joined along `axis`. It becomes tables.

    Channels with scales of their own share a table of integers, and are then requantized.
    """

    def __init__(self, place: Place, calls: Sequence[Call], axis: int = 0) -> None:
        super().__init__(place)
        self.calls, self.axis = list(calls), axis

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = [evaluate(call, x) for call, x in zip(self.calls, inputs, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis + 1)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        place = self.name, self.inputs, self.shape
        if units_of(self.quantizer) is not None:
            scales, values = self._channel_scales(), _on_levels(self.name, self.calls[0], tables[0])
            ends = scales[:, None] * out.values()[[0, -1]]
            integers, step = _in_one_step([values.clamp(ends.min(), ends.max())])
            bias, every = torch.zeros_like(scales), out.values()[None, [0, -1]]
            requantizer = Requantizer.of(bias, step / scales, every, out)
            return operators.Sum(*place, tuple(integers), self.axis, requantizer)
        mapped = tuple(
            out.encode(_on_levels(self.name, call, table)).long()
            for call, table in zip(self.calls, tables, strict=True)
        )
        return operators.Lookup(*place, mapped, self.axis, len(out.integers))


def _on_levels(name: str, call: Call, table: Table) -> Tensor:
    values = evaluate(call, table.values())
    if values.isnan().any():
        level = table.values()[values.isnan()][0]
        raise ValueError(f"{name!r} gives NaN for {level:g}, which is a level of its input")
    return values


def _in_one_step(values: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    step = (torch.cat(values).abs().max() / _SUM_STEPS).clamp(min=LEAST_STEP)
    return [(each / step).round().long() for each in values], step


class Sum(Accumulating):
    """Of any elementwise function of each input. With one input it only carries a BatchNorm."""

    def __init__(self, place: Place, calls: Sequence[Call]) -> None:
        super().__init__(place)
        self.calls = list(calls)

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        first, *others = (evaluate(call, x) for call, x in zip(self.calls, inputs, strict=True))
        return sum(others, first), None

    def _integers(self, tables: Tables) -> tuple[list[Tensor], Tensor]:
        values = [_on_levels(self.name, *pair) for pair in zip(self.calls, tables, strict=True)]
        if not torch.cat(values).isfinite().all():
            raise ValueError(f"{self.name!r} adds a value that is infinite")
        return _in_one_step(values)

    def _exact_sums(self, values: Sequence[Tensor]) -> Tensor:
        return sum(values[1:], values[0])

    def _operator(self, *common: Any) -> operators.Accumulator:
        return operators.Sum(*common)


class AveragePool(Accumulating):
    def __init__(self, place: Place, spans: Sequence[Tensor], divisor: int) -> None:
        super().__init__(place)
        self.spans, self.divisor = tuple(spans), divisor

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        sums = pooled(inputs[0] / self.divisor, self.spans)
        return sums.reshape(len(sums), *self.shape), None if self.norm is None else 1 / self.divisor

    def _integers(self, tables: Tables) -> tuple[list[Tensor], Tensor]:
        step = torch.tensor(tables[0].step / self.divisor, dtype=torch.float64, device="cpu")
        return [tables[0].integers], step

    def _exact_sums(self, values: Sequence[Tensor]) -> Tensor:
        return pooled(values[0], self.spans)

    def _operator(self, *common: Any) -> operators.Accumulator:
        return operators.AveragePool(*common, tuple(spans.clone() for spans in self.spans))  # type: ignore[call-arg]


class Product(Accumulating):
    """`layer` is a plain Linear, Conv1d or Conv2d, and `module_name` where the model calls it."""

    source: Source | None = None

    def __init__(
        self, place: Place, layer: Any, windows: Sequence[Window], module_name: str
    ) -> None:
        super().__init__(place)
        self.layer, self.windows, self.module_name = layer, tuple(windows), module_name
        self.axis = 0 if windows else len(self.shape) - 1
        self.weight_quantizer: Any = None

    def input_units(self) -> Equalization | None:
        """The input comes divided by these, and what is rounded is the weight times them."""
        if self.source is None or (units := units_of(self.source.quantizer)) is None:
            return None
        return units._replace(scale=units.scale[self.source.channels.to(units.scale.device)])

    def _folded(self, weight: Tensor) -> Tensor:
        units = self.input_units()
        return weight if units is None else units.fold(self.layer, weight.flatten(1))

    def _bias(self) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        return weight.new_zeros(len(weight)) if bias is None else bias

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.windows:
            return self.layer._conv_forward(x, weight.view_as(self.layer.weight), bias)
        return F.linear(x, weight, bias)

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        if self.weight_quantizer is None:
            return self.layer(inputs[0]), None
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
        matrix = self._folded(self.layer.weight.detach()).flatten(1)
        matrix, grid = qat.shipped(self.weight_quantizer, matrix)
        if not matrix.isfinite().all():
            raise ValueError(f"{self.name!r} has a weight that is not finite")
        assert grid.scale is not None
        codes = ops.encode(matrix, grid.levels, grid.scale, grid.format.granularity, None)
        return codes, *in_steps(grid.levels, grid.scale)

    def _integers(self, tables: Tables) -> tuple[list[Tensor], Tensor]:
        return [tables[0].integers], self._weight()[2] * tables[0].step

    def _exact_sums(self, values: Sequence[Tensor]) -> Tensor:
        codes, integers, _ = self._weight()
        weight = look_up(integers.double(), codes.to(values[0].device))
        # Rounding mends an algorithm that goes through a transform.
        return self._multiply(values[0], weight, None).round()

    def _operator(self, *common: Any) -> operators.Accumulator:
        codes, integers, _ = self._weight()
        packed = ops.pack(codes, code_bits(len(integers))).cpu()
        geometry = codes.shape[1], getattr(self.layer, "groups", 1), self.windows
        return operators.Product(*common, packed, integers, *geometry)  # type: ignore[call-arg]


STAGES: tuple[type, ...] = Move, Function, Sum, AveragePool, Product
