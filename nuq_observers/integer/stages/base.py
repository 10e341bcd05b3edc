"""The bases of the modules of a prepared model. Each has three forms.

`forward` works on floats, for training. `exact` takes codes to codes with sums that are exact, as
`eval()` does. `operator` gives the integer operator whose codes are the same.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from nuq_observers._support.devices import in_float64, sent
from nuq_observers.integer import operators
from nuq_observers.integer.operators import Requantizer, Shape, Window
from nuq_observers.integer.operators.base import along
from nuq_observers.integer.operators.requantizer import MAX_BIAS
from nuq_observers.integer.tables import LEAST_STEP, Table
from nuq_observers.model.norms import gain_and_shift
from nuq_observers.nn.equalization import Equalization

Tables = Sequence[Table]
Place = tuple[str, tuple[int, ...], Shape]  # An operator's name, inputs and shape.


def units_of(quantizer: Any) -> Equalization | None:
    return None if quantizer is None else quantizer.equalization


def padded(x: Tensor, windows: Sequence[Window], shape: Shape, fill: float) -> Tensor:
    """Just what these windows read for an output of this shape."""
    for back, (window, count) in enumerate(zip(windows[::-1], shape[::-1], strict=False)):
        dim, later = x.dim() - 1 - back, (0, 0) * back
        if window.spacing > 1:
            x = F.pad(x.unsqueeze(dim + 1), (*later, 0, window.spacing - 1)).flatten(dim, dim + 1)
        after = window.span(count) - window.padding - x.shape[dim]
        if window.padding or after:
            x = F.pad(x, (*later, window.padding, after), value=fill)
    return x


class Source(NamedTuple):
    """The quantizer whose scales a stage takes in, and its channel for each of the stage's."""

    quantizer: Any
    channels: Tensor


class Stage(nn.Module):
    """`name`, `inputs` and `shape` are those of its operator.

    Attributes:
        quantizer: that of its output. A stage that only moves codes has none.
        axis: that of the output's channels.
        has_axis: whether that is settled.
        sources: by the position of each input that may come divided by scales.
        parts: the lengths of the runs of its channels that share a scale, if they do.
    """

    moves_codes, axis, has_axis = False, 0, False
    sources: Mapping[int, Source] = {}
    parts: Sequence[int] = ()

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.name, self.inputs, self.shape = place
        self.quantizer: Any = None

    def exact(self, codes: Sequence[Tensor], tables: Tables, out: Table) -> Tensor:
        return self.operator(tables, out).run(*codes)

    def operator(self, tables: Tables, out: Table) -> operators.Operator:
        raise NotImplementedError

    def channels(self, numbers: Tensor) -> Tensor | None:
        """Where it meets each channel of an input, or None if it cannot keep their scales apart.

        Args:
            numbers: the channel of each element of a sample.
        """
        return None

    def free_table(self) -> None:
        """Lets it choose its output's levels, if it knows better ones than a quantizer would."""

    @property
    def has_table(self) -> bool:
        return False

    def table(self, tables: Tables, own: Table) -> Table:
        """If it `has_table`, that of its output. `own` is its quantizer's."""
        raise NotImplementedError

    def input_units(self, position: int = 0) -> Equalization | None:
        source = self.sources.get(position)
        if source is None or (units := units_of(source.quantizer)) is None:
            return None
        channels = sent(source.channels, units.scale.device)
        shift = None if units.shift is None else units.shift[channels]
        return units._replace(
            scale=units.scale[channels], shift=shift, axis=self.axis - len(self.shape)
        )

    def _restored(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The inputs in the model's own units."""
        pairs = zip(inputs, map(self.input_units, range(len(inputs))), strict=True)
        return [x if units is None else units.undo(x) for x, units in pairs]

    def _input_scales(self, position: int) -> Tensor:
        return _scales(self.input_units(position))

    def _channel_scales(self) -> Tensor:
        return _scales(units_of(self.quantizer))

    def extra_repr(self) -> str:
        return f"name={self.name!r}, inputs={self.inputs}, shape={self.shape}"


def _scales(units: Equalization | None) -> Tensor:
    """What the channels are divided by, in float64 on the CPU. A single 1 if they are even."""
    return (torch.ones(1, device="cpu") if units is None else units.scale.cpu()).double()


def shifts_of(units: Equalization | None) -> Tensor:
    shift = None if units is None else units.shift
    return (torch.zeros(1, device="cpu") if shift is None else shift.cpu()).double()


class Accumulating(Stage):
    """A sum of integers, and then a bias, a BatchNorm, constants, and a clamp such as ReLU.

    BatchNorm trains as it is. In `eval()` its gain joins the step of each channel, and its shift
    the bias. So it costs nothing, and the weights are rounded without it.
    """

    clamp = -math.inf, math.inf
    norm_rests = False

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.norm: Any = None

    @property
    def constants(self) -> Tensor | None:
        """Two rows: a gain and a shift for each channel."""
        return getattr(self, "affine", None)

    def append(self, gain: Tensor, shift: Tensor) -> None:
        """Has the result multiplied by `gain`, and `shift` added."""
        if (own := self.constants) is not None:
            gain, shift = own[0] * gain, own[1] * gain + shift
        self.register_buffer("affine", torch.stack([gain, shift]).float())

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
        if (own := self.constants) is not None:
            gain, shift = (along(row.to(y), self.axis, self.shape) for row in own)
            y = y * gain + shift
        if step is not None and factor is not None:
            with torch.no_grad():
                (whole, size), exact = self._rescaling(step * factor), self._gain_and_shift()[1]
            y = y + along((whole * size - exact).to(y.dtype).to(y.device), self.axis, self.shape)
        return y if self.clamp == Accumulating.clamp else F.hardtanh(y, *self.clamp)

    def _common(
        self, integers: Sequence[Tensor], step: Tensor, out: Table
    ) -> tuple[str, tuple[int, ...], Shape, tuple[Tensor, ...], int, Requantizer]:
        """An accumulator's arguments, from its inputs' tables and what 1 stands for in its sums."""
        requantizer = self._requantizer(step, out)
        return self.name, self.inputs, self.shape, tuple(integers), self.axis, requantizer

    def _requantizer(self, step: Tensor, out: Table) -> Requantizer:
        (bias, step), scales = self._rescaling(step), self._channel_scales()
        if not torch.cat([bias, step]).isfinite().all():
            raise ValueError(f"{self.name!r} has a bias or a BatchNorm that is not finite")
        shifts = shifts_of(units_of(self.quantizer))
        ends = (scales.new_tensor(self.clamp) - shifts[:, None]) / scales[:, None]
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
            gain, shift = gain_and_shift(self.norm, self._bias())
        else:
            shift = in_float64(self._bias().detach())
            gain = torch.ones_like(shift)
        if (own := self.constants) is not None:
            own = in_float64(own).to(gain.device)
            gain, shift = gain * own[0], shift * own[0] + own[1]
        if (units := units_of(self.quantizer)) is not None and units.shift is not None:
            shift = shift - in_float64(units.shift).to(shift.device)
        return gain, shift

    def _bias(self) -> Tensor:
        return torch.zeros(1, device=next(self.buffers(), torch.empty(0, device="cpu")).device)

    def _float_sums(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | float | None]:
        """With the bias. And their step over the input's, unless that is too fine to matter."""
        raise NotImplementedError
