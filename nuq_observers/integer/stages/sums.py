"""The stages that add up integers without a weight."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers._support.devices import in_float64
from nuq_observers.integer import operators
from nuq_observers.integer.operators.accumulators import SOFTMAX_ONE, pooled
from nuq_observers.integer.operators.base import look_up
from nuq_observers.integer.stages.base import Accumulating, Place, Tables
from nuq_observers.integer.stages.calls import WIDEST, Call, evaluate, in_one_step, on_levels
from nuq_observers.integer.tables import LEAST_STEP, Table

_SUM_STEPS = 2**14  # The largest input of a sum becomes this, so that the sum of two has 17 bits.
# The largest integer that is multiplied, and the largest term with a factor. Sums then have 24
# bits at most, which a float32 holds too.
_OPERAND, _TERM = 2**11 - 1, 2**21
# A softmax's exponents are coarsened to this step, if its table would be longer than this.
_NAT_STEP, _POWERS = 1 / 64, 512

Sums = tuple[Tensor, Tensor | float | None]


class OfCalls(Accumulating):
    """It combines any elementwise function of each input. The inputs broadcast."""

    def __init__(self, place: Place, calls: Sequence[Call]) -> None:
        super().__init__(place)
        self.calls = list(calls)

    def channels(self, numbers: Tensor) -> Tensor | None:
        return numbers

    def _floats(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(map(evaluate, self.calls, self._restored(inputs)))

    def _values(self, tables: Tables) -> list[Tensor]:
        pairs = zip(self.calls, tables, strict=True)
        values = [on_levels(self.name, call, table.values()) for call, table in pairs]
        if not torch.cat(values).isfinite().all():
            raise ValueError(f"{self.name!r} adds or multiplies a value that is infinite")
        return values

    def _operands(self, tables: Tables) -> tuple[list[Tensor], list[Tensor]]:
        """Small integers for each input, and what 1 stands for in each of its channels."""
        integers, steps = [], []
        for position, (values, table) in enumerate(zip(self._values(tables), tables, strict=True)):
            whole, step = (values / table.step).round().long(), values.new_tensor(table.step)
            if whole.abs().max() > _OPERAND or not values.equal(whole * step):
                (whole,), step = in_one_step([values], _OPERAND)
            integers.append(whole)
            steps.append(step * self._input_scales(position))
        return integers, steps


class Sum(OfCalls):
    """With one input it only carries a BatchNorm or constants."""

    def _float_sums(self, inputs: Sequence[Tensor]) -> Sums:
        first, *others = self._floats(inputs)
        return sum(others, first), None

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        if len(tables) > 1 and any(map(self.input_units, range(len(tables)))):
            return self._with_factors(*self._operands(tables), out)
        steps = _SUM_STEPS
        if len(tables) == 1:  # A multiple of the input's integers leaves them exact.
            top = int(tables[0].integers.abs().max())
            steps = WIDEST // top * top or WIDEST
        integers, step = in_one_step(self._values(tables), steps)
        return operators.Sum(*self._common(integers, step * self._input_scales(0), out))

    def _with_factors(
        self, integers: list[Tensor], steps: list[Tensor], out: Table
    ) -> operators.Operator:
        """The factors bring the inputs' steps to one for each channel."""
        own = torch.stack([step.expand(self.shape[self.axis]) for step in steps])
        tops = torch.stack([each.abs().max() for each in integers]).clamp(min=_TERM / WIDEST)
        step = ((own.abs() * tops[:, None]).amax(0) / _TERM).clamp(min=LEAST_STEP)
        factors = (own / step).round().long().clamp(-WIDEST, WIDEST)
        return operators.Sum(*self._common(integers, step, out), tuple(map(torch.clone, factors)))


class PRelu(Sum):
    """Its input comes twice. The part below zero has each channel's slope in its factors."""

    has_axis = True

    def __init__(self, place: Place, call: Call, slope: nn.Parameter) -> None:
        above, below = (Call("relu", (own,), {}) for own in (call, Call("neg", (call,), {})))
        super().__init__(place, [above, below])
        self.slope = slope

    def _float_sums(self, inputs: Sequence[Tensor]) -> Sums:
        x = evaluate(self.calls[0].args[0], self._restored(inputs[:1])[0])
        return F.prelu(x, self.slope.to(x.dtype)), None

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        integers, (above, below) = self._operands(tables)
        return self._with_factors(integers, [above, -below * self.slope.detach().cpu()], out)


class Multiply(OfCalls):
    def _float_sums(self, inputs: Sequence[Tensor]) -> Sums:
        return torch.mul(*self._floats(inputs)), None

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        integers, steps = self._operands(tables)
        return operators.Multiply(*self._common(integers, steps[0] * steps[1], out))


class Softmax(Accumulating):
    """Along `axis`. It has no channels."""

    def __init__(self, place: Place, axis: int) -> None:
        super().__init__(place)
        self.axis = axis

    def _float_sums(self, inputs: Sequence[Tensor]) -> Sums:
        return inputs[0].softmax(self.axis + 1), None

    def free_table(self) -> None:
        self.chooses_table = True

    @property
    def has_table(self) -> bool:
        return getattr(self, "chooses_table", False)

    def table(self, tables: Tables, own: Table) -> Table:
        """From 0 to 1, as a prediction may be surer than any that calibration saw."""
        return Table(torch.arange(256, device="cpu"), 2.0**-8)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        integers, step = tables[0]
        if step < _NAT_STEP and integers[-1] - integers[0] > _POWERS:
            integers, step = (tables[0].values() / _NAT_STEP).round().long(), _NAT_STEP
        last = min(int(integers[-1] - integers[0]), math.ceil(math.log(4 * SOFTMAX_ONE) / step))
        below = torch.arange(last + 1, dtype=torch.float64, device="cpu")
        powers = ((-step * below).exp() * SOFTMAX_ONE).round().long()
        common = self._common([integers], below.new_tensor(1 / SOFTMAX_ONE), out)
        return operators.Softmax(*common, powers)


class AveragePool(Accumulating):
    def __init__(self, place: Place, spans: Sequence[Tensor], divisor: int) -> None:
        super().__init__(place)
        self.spans, self.divisor = tuple(spans), divisor

    def channels(self, numbers: Tensor) -> Tensor | None:
        count, first, second = (self._sums(numbers[None].double() ** n)[0] for n in range(3))
        mean = (first / count).nan_to_num().round()
        return mean.long() if first.equal(mean * count) and second.equal(mean * first) else None

    def _sums(self, x: Tensor) -> Tensor:
        return pooled(x, self.spans).reshape(len(x), *self.shape)

    def _float_sums(self, inputs: Sequence[Tensor]) -> Sums:
        (y,) = self._restored([self._sums(inputs[0] / self.divisor)])
        if self.norm is None and self.constants is None:
            return y, None
        units = self.input_units()
        return y, (1 if units is None else in_float64(units.scale)) / self.divisor

    def _step(self, table: Table) -> Tensor:
        return table.step / self.divisor * self._input_scales(0)

    def exact(self, codes: Sequence[Tensor], tables: Tables, out: Table) -> Tensor:
        sums = self._sums(look_up(tables[0].integers.double(), codes[0]))
        return self._requantizer(self._step(tables[0]), out).codes(sums.long(), self.axis)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        common = self._common([tables[0].integers], self._step(tables[0]), out)
        return operators.AveragePool(*common, tuple(spans.clone() for spans in self.spans))
