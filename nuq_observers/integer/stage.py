"""The bases of the modules of a prepared model. Each has three forms.

`forward` works on floats, for training. `exact` takes codes to codes with sums that are exact, as
`eval()` does. `operator` gives the integer operator whose codes are the same.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers._support.devices import in_float64
from nuq_observers.integer import operators
from nuq_observers.integer.operators import Requantizer, Shape
from nuq_observers.integer.operators.base import along, look_up
from nuq_observers.integer.operators.requantizer import MAX_BIAS
from nuq_observers.integer.tables import LEAST_STEP, Table
from nuq_observers.model.norms import gain_and_shift
from nuq_observers.nn.equalization import Equalization

Tables = Sequence[Table]
Place = tuple[str, tuple[int, ...], Shape]  # An operator's name, inputs and shape.


def units_of(quantizer: Any) -> Equalization | None:
    return None if quantizer is None else quantizer.equalization


class Stage(nn.Module):
    """`name`, `inputs` and `shape` are those of its operator.

    Attributes:
        quantizer: that of its output. A stage that only moves codes has none.
        axis: that of the output's channels.
    """

    moves_codes, axis = False, 0

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.name, self.inputs, self.shape = place
        self.quantizer: Any = None

    def exact(self, codes: Sequence[Tensor], tables: Tables, out: Table) -> Tensor:
        return self.operator(tables, out).run(*codes)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        raise NotImplementedError

    def _channel_scales(self) -> Tensor:
        """What the output's channels are divided by, in float64 on the CPU. A single 1 if even."""
        units = units_of(self.quantizer)
        return (torch.ones(1, device="cpu") if units is None else units.scale.cpu()).double()

    def extra_repr(self) -> str:
        return f"name={self.name!r}, inputs={self.inputs}, shape={self.shape}"


class Accumulating(Stage):
    """A sum of integers, and then a bias, a BatchNorm and a clamp such as ReLU.

    BatchNorm trains as it is. In `eval()` its gain joins the step of each channel, and its shift
    the bias. So it costs nothing, and the weights are rounded without it.
    """

    clamp = -math.inf, math.inf
    norm_rests = False

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.norm: Any = None

    def train(self, mode: bool = True) -> "Accumulating":
        super().train(mode)
        if self.norm_rests:
            self.norm.eval()
        return self

    def forward(self, *inputs: Tensor, step: Tensor | None = None) -> Tensor:
        """With the `step` of its input, the bias is rounded as the chip's is."""
        y, factor = self._float_sums(inputs)
        if self.norm is not None:
            y = self.norm(y)
        if step is not None and factor is not None:
            with torch.no_grad():
                (whole, size), exact = self._rescaling(step * factor), self._gain_and_shift()[1]
            y = y + along((whole * size - exact).to(y.dtype).to(y.device), self.axis, self.shape)
        return y if self.clamp == Accumulating.clamp else F.hardtanh(y, *self.clamp)

    def exact(self, codes: Sequence[Tensor], tables: Tables, out: Table) -> Tensor:
        integers, step = self._integers(tables)
        values = [look_up(t.double(), c) for t, c in zip(integers, codes, strict=True)]
        sums = self._exact_sums(values).reshape(len(codes[0]), *self.shape)
        return self._requantizer(step, out).codes(sums.long(), self.axis)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        integers, step = self._integers(tables)
        place = self.name, self.inputs, self.shape
        return self._operator(*place, tuple(integers), self.axis, self._requantizer(step, out))

    def _requantizer(self, step: Tensor, out: Table) -> Requantizer:
        (bias, step), scales = self._rescaling(step), self._channel_scales()
        if not torch.cat([bias, step]).isfinite().all():
            raise ValueError(f"{self.name!r} has a bias or a BatchNorm that is not finite")
        ends = scales.new_tensor(self.clamp) / scales[:, None]
        return Requantizer.of(bias, step.cpu() / scales, ends, out)

    def _rescaling(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """A channel's value is ``(sum + bias) * step``. Both are float64, and the bias is whole."""
        gain, shift = self._gain_and_shift()
        step, shift = torch.broadcast_tensors(step.to(gain.device).view(-1) * gain, shift)
        # A nearly dead channel gets the step that its bias needs. Its sums hardly count then.
        least = (shift.abs() / MAX_BIAS).clamp(min=LEAST_STEP)
        step = step.abs().maximum(least).copysign(step)
        return (shift / step).round(), step

    def _gain_and_shift(self) -> tuple[Tensor, Tensor]:
        if self.norm is not None:
            return gain_and_shift(self.norm, self._bias())
        shift = in_float64(self._bias().detach())
        return torch.ones_like(shift), shift

    def _bias(self) -> Tensor:
        return torch.zeros(1, device="cpu")

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        """With the bias. And their step over the input's, unless that is too fine to matter."""
        raise NotImplementedError

    def _integers(self, tables: Tables) -> tuple[list[Tensor], Tensor]:
        """The integer for each code of each input, and what 1 stands for in the sums."""
        raise NotImplementedError

    def _exact_sums(self, values: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def _operator(self, *common: Any) -> operators.Accumulator:
        raise NotImplementedError
