"""What training may move in a converted model, without changing its size or its format.

A tunable's parameters start at zero and are relative, as those of QAT are, so that one learning
rate suits every model.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import ops, qat
from nuq_observers._kernels import step
from nuq_observers._kernels.reference import hadamard
from nuq_observers._support import ranks
from nuq_observers.formats import Granularity, Grid, ScaleRule, compute_dtype
from nuq_observers.nn import ActivationQuantizer, activation, members
from nuq_observers.nn.basis import COLUMN_DTYPE, LEAST_COLUMN_SCALE
from nuq_observers.nn.equalization import Equalization
from nuq_observers.nn.history import GPTQ
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.packed import PackedTensor, from_codes

_CODE_RATE = 10  # In gaps between levels.


def moves_codes(weight: PackedWeight, is_block: bool) -> bool:
    """After GPTQ the codes make up for each other, so a whole model moves only 2-bit ones."""
    return weight.matrix.bits <= (2 if GPTQ in weight.history.steps and not is_block else 4)


class Tunable(nn.Module):
    def take_gradients(self) -> bool:
        """After a backward pass of the student. Returns whether its parameters have any."""
        raise NotImplementedError

    def refresh(self) -> None:
        """After its parameters have moved."""

    def store(self) -> None:
        """Writes it into the converted model."""
        raise NotImplementedError

    def rates(self) -> dict[nn.Parameter, float]:
        """Relative to the learning rate."""
        return dict.fromkeys(self.parameters(), 1.0)


def _gradient_of_all_ranks(tensor: Tensor) -> Tensor | None:
    gradient, tensor.grad = tensor.grad, None
    if ranks.are_several():  # Adam does not mind that it is a sum.
        gradient = torch.zeros_like(tensor) if gradient is None else gradient
        ranks.add_up(gradient := gradient.to_dense().contiguous())
    return gradient


class Leaf(Tunable):
    """`forward` gives the value of `leaf`, a tensor that the student computes with."""

    leaf: Tensor

    def __init__(self, leaf: Tensor) -> None:
        super().__init__()
        vars(self)["leaf"] = leaf.requires_grad_()  # So it is no parameter of this module.

    def take_gradients(self) -> bool:
        if (gradient := _gradient_of_all_ranks(self.leaf)) is not None:
            self().backward(gradient.to_dense())
        return gradient is not None

    @torch.no_grad()
    def refresh(self) -> None:
        self.leaf.copy_(self())

    def _zeros(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(self.leaf.new_zeros(shape, dtype=torch.float32))


class Vector(Leaf):
    """A bias, or the gain of a norm."""

    def __init__(self, leaf: Tensor, stored: Tensor) -> None:
        super().__init__(leaf)
        self.stored, self.start = stored.detach(), stored.detach().clone()
        size = self.start.float().abs()
        self.size, self.change = (size + size.mean()) / 2, self._zeros(*leaf.shape)

    def forward(self) -> Tensor:
        return (self.start + self.change * self.size).to(self.leaf.dtype)

    def store(self) -> None:
        self.stored.copy_(self())


class Weight(Leaf):
    """Its scales and minima, any column scales, fitted levels, and where it pays the codes.

    Args:
        zeros: the weights that were pruned, whose codes stay.
    """

    def __init__(
        self, leaf: Tensor, stored: PackedWeight, zeros: Tensor | None, is_block: bool
    ) -> None:
        super().__init__(leaf)
        self.stored, self.start, self.columns = stored, stored.matrix, stored.column_scale
        start, width = self.start, stored.rotation_width
        self.blocks = start.format.granularity.of(start.shape)
        self.scale = start.scale.to(compute_dtype(start.dtype))
        # As a product, the rotation is several times as fast, both ways.
        self.rotation = hadamard(torch.eye(width).to(self.scale), width) if width > 1 else None
        # After GPTQ, integer scales suit their codes and stay. Only their float16 moves.
        self.span = start.format.scales.span if GPTQ in stored.history.steps else 1
        self.log_gain = self._zeros(
            *self.scale.shape[:-1], *(n // self.span for n in self.scale.shape[-1:])
        )
        self.minimum = start.minimum
        self.log_minima = None if self.minimum is None else self._zeros(*self.log_gain.shape)
        gaps = *start.levels.shape[:-1], start.levels.shape[-1] - 1
        self.log_gaps = self._zeros(*gaps) if start.format.codebook.is_free else None
        self.log_columns = None if self.columns is None else self._zeros(len(self.columns))
        self.codes, self.zeros = start.codes(), zeros
        # What the codes are the nearest levels to, in units of the scale.
        moves = moves_codes(stored, is_block)
        self.latent = nn.Parameter(self._looked_up(start.levels)) if moves else None

    def rates(self) -> dict[nn.Parameter, float]:
        rates = super().rates()
        if self.latent is not None:
            rates[self.latent] = _CODE_RATE * float(self.start.levels.diff().median())
        return rates

    def give_up_codes(self) -> None:
        """They go back to what they were, and stay."""
        self.latent, self.codes = None, self.start.codes()
        self.refresh()

    def forward(self) -> Tensor:
        levels, scale = self._grid()
        chosen = self._looked_up(levels)
        if self.latent is not None:
            chosen = chosen + (self.latent - self.latent.detach())
        values = chosen * self.blocks.spread(scale)
        values = ops.with_minima(values, self.start.format, self._minima(), values.dtype)
        return self._as_weight(values)

    @torch.no_grad()
    def refresh(self) -> None:
        if self.latent is not None:
            levels = self.start.levels
            self.latent.clamp_(levels.min(), levels.max())
            tables = Granularity(self._table_axis)
            codes = ops.encode(self.latent, levels, levels.new_ones(()), tables, None)
            self.codes = codes if self.zeros is None else self.codes.where(self.zeros, codes)
        self.leaf.copy_(self._as_weight(self._packed().dequantize().to(self.scale.dtype)))

    @property
    def has_free_rows(self) -> bool:
        """Whether each row can be scaled exactly."""
        format = self.start.format
        is_plain = format.is_native and format.scales.dtype is torch.float32
        return is_plain and self.blocks.axis == 0 and not self.blocks.has_groups

    def store(self, row_gains: Tensor | None = None) -> None:
        self.stored.hold(self._packed(row_gains))
        if self.columns is not None:
            self.stored.column_scale = self._columns().to(COLUMN_DTYPE)

    @property
    def _table_axis(self) -> int | None:
        return self.blocks.axis if self.start.levels.dim() == 2 else None

    def _grid(self) -> tuple[Tensor, Tensor]:
        levels, scale = self.start.levels, self._gained(self.scale, self.log_gain)
        if self.log_gaps is not None:
            levels = step.learned_levels(levels, self.log_gaps)[0]
        return levels, self.start.format.scales.round_through(scale)

    def _minima(self) -> Tensor | None:
        if (rule := self.start.format.minima) is None:
            return None
        return rule.round_through(self._gained(self.minimum, self.log_minima))

    def _gained(self, values: Any, log_gain: Any) -> Tensor:
        log_gain = log_gain if self.span == 1 else log_gain.repeat_interleave(self.span, -1)
        return step.gained(values.to(self.scale.dtype), log_gain)

    def _columns(self) -> Tensor:
        columns: Any = self.columns
        gained = step.gained(columns.float(), self.log_columns).clamp(LEAST_COLUMN_SCALE, 1)
        return ScaleRule(COLUMN_DTYPE).round_through(gained)

    def _packed(self, row_gains: Tensor | None = None) -> PackedTensor:
        start, (levels, scale) = self.start, self._grid()
        scale = scale if row_gains is None else scale * row_gains
        data = start.data if self.latent is None else ops.pack(self.codes, start.bits)
        if start.stored_scale.itemsize > 2:  # A cast of the model has left them as they were.
            scale = scale.to(start.stored_scale.dtype)
        grid = Grid(levels, scale, start.format)
        return from_codes(data, grid, self._minima(), start.shape, start.dtype)

    def _looked_up(self, levels: Tensor) -> Tensor:
        codes = self.codes.T if self._table_axis == 1 else self.codes
        values = levels.expand(len(codes), -1).gather(1, codes.long())
        return values.T if self._table_axis == 1 else values

    def _as_weight(self, matrix: Tensor) -> Tensor:
        if self.rotation is not None:
            matrix = (matrix.reshape(-1, len(self.rotation)) @ self.rotation).view(matrix.shape)
        if self.columns is not None:
            matrix = matrix * self._columns()
        return self.stored.view.from_matrix(matrix).to(self.leaf.dtype)


class Activation(Tunable):
    """It stands in the student for a quantizer with static scales, and learns as QAT does.

    The scale of a channel moves too where that costs nothing: where the quantizer undoes it, or
    the rows of a depthwise weight can.

    In a block nothing moves once GPTQ has fitted the weight to this rounding. A straight-through
    gradient does not see a channel's common values slide off their levels.

    Args:
        weight: that of `layer`, which holds the quantizer.
    """

    stored: ActivationQuantizer
    layer: Any
    weight: Any

    def __init__(
        self, stored: ActivationQuantizer, layer: Any, weight: Weight | None, is_block: bool
    ) -> None:
        super().__init__()
        vars(self).update(stored=stored, layer=layer, weight=weight)
        format, own = activation.format_of(stored), members.buffers(stored)
        self.rounding = qat.FakeQuantize(
            bits=format.codebook.bits,
            axis=stored.axis,
            per_channel_levels=format.codebook.per_channel,
            scale_dtype=stored.scale_dtype,
            role="activation",
            learn_scale=True,
            learn_levels=format.codebook.is_free,
        ).to(stored.levels.device)
        qat.adopt(self.rounding, own["levels"].clone(), own["scale"].clone(), None)
        self.units = units = copy.deepcopy(stored.equalization)
        self.log_channels = None
        self.first = self.weight.leaf.detach().clone() if self._adds_shift_back else None
        if is_block and weight is not None and GPTQ in weight.stored.history.steps:
            self.requires_grad_(False)
        elif units is not None:
            is_depthwise = kind_of(layer).input_groups(layer) == len(units.scale)
            if not units.is_folded or (is_depthwise and weight and weight.has_free_rows):
                self.log_channels = nn.Parameter(torch.zeros_like(units.scale))

    @property
    def equalization(self) -> Equalization | None:
        """The bias keeps the shift's product as it was. A large shift would swamp all gradients."""
        units: Any = self.units
        if not self._adds_shift_back:
            return units
        change = self.weight.stored.view.to_matrix(self.first - self.weight.leaf)
        bias = units.bias + units.shifted(self.layer, units.unfold(self.layer, change))
        return units._replace(bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.units is None else self.units.apply(x)
        if not activation.rounds(self.stored):
            return x
        if (gains := self._gains()) is None:
            rounded = self.rounding(x)
        else:
            rounded = gains.undo(self.rounding(gains.apply(x)))
        return rounded if self.units is None else self.units.finish(rounded)

    def take_gradients(self) -> bool:
        for parameter in self.parameters():
            parameter.grad = _gradient_of_all_ranks(parameter)
        return any(parameter.grad is not None for parameter in self.parameters())

    def store(self) -> None:
        """After the weight's own."""
        own, units = members.buffers(self.stored), self.equalization
        for name, value in zip(("levels", "scale"), self.rounding.calculate_levels(), strict=True):
            own[name].copy_(value)
        if units is not None and units.bias is not None:
            own["bias"].copy_(units.bias)
        if units is not None and (gains := self._gains()) is not None:
            own["channel_scale"].copy_(units.scale * gains.scale)
            if units.is_folded:
                rows = len(self.weight.scale) // len(gains.scale)
                self.weight.store(gains.scale.repeat_interleave(rows))

    @property
    def _adds_shift_back(self) -> bool:
        has_bias = self.units is not None and self.units.is_folded and self.units.bias is not None
        return has_bias and kind_of(self.layer).pads_with_zeros(self.layer)

    def _gains(self) -> Equalization | None:
        if self.log_channels is None or self.units is None:
            return None
        return Equalization(self.log_channels.exp(), None, self.units.axis, False)
