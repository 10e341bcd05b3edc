"""What distillation may move in a converted model, without changing its size or its format.

Each tunable owns one `leaf`, a tensor that the float student computes with. Its parameters start at
zero and are relative, as those of QAT are, so that one learning rate suits every model.
"""

from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import ops
from nuq_observers._kernels import step
from nuq_observers._kernels.reference import hadamard
from nuq_observers.formats import Granularity, Grid, ScaleRule, compute_dtype
from nuq_observers.nn import ActivationQuantizer
from nuq_observers.nn.basis import COLUMN_DTYPE, LEAST_COLUMN_SCALE
from nuq_observers.nn.history import GPTQ
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.packed import PackedTensor, from_codes

_CODE_RATE = 10  # In gaps between levels.


def moves_codes(weight: PackedWeight) -> bool:
    """After GPTQ the codes make up for each other, and moving them singly pays only at 2 bits."""
    return weight.matrix.bits <= (2 if GPTQ in weight.history.steps else 4)


class Tunable(nn.Module):
    """`forward` gives the leaf's value, and `store` writes it into the converted model."""

    leaf: Tensor

    def __init__(self, leaf: Tensor) -> None:
        super().__init__()
        vars(self)["leaf"] = leaf.requires_grad_()  # So it is no parameter of this module.

    def store(self) -> None:
        raise NotImplementedError

    @torch.no_grad()
    def refresh(self) -> None:
        self.leaf.copy_(self())

    def rates(self) -> dict[nn.Parameter, float]:
        """Relative to the learning rate."""
        return dict.fromkeys(self.parameters(), 1.0)

    def _zeros(self, *shape: int) -> nn.Parameter:
        return nn.Parameter(self.leaf.new_zeros(shape, dtype=torch.float32))


class Vector(Tunable):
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


class ActivationScale(Tunable):
    def __init__(self, leaf: Tensor, stored: ActivationQuantizer) -> None:
        super().__init__(leaf)
        self.stored, self.start = stored, leaf.detach().clone()
        self.log_gain = self._zeros(leaf.numel())

    def forward(self) -> Tensor:
        gained = step.gained(self.start, self.log_gain)
        return ScaleRule(self.stored.scale_dtype).round_through(gained)

    def store(self) -> None:
        self.stored.scale = self()


class Weight(Tunable):
    """Its scales, any column scales, fitted levels, and where it pays the codes.

    Args:
        zeros: the weights that were pruned, whose codes stay.
    """

    def __init__(self, leaf: Tensor, stored: PackedWeight, zeros: Tensor | None) -> None:
        super().__init__(leaf)
        self.stored, self.start, self.columns = stored, stored.matrix, stored.column_scale
        start, width = self.start, stored.rotation_width
        self.blocks = start.format.granularity.of(start.shape)
        self.scale = start.scale.to(compute_dtype(start.dtype))
        self.minimum = start.minimum  # It stays.
        # As a product, the rotation is several times as fast, both ways.
        self.rotation = hadamard(torch.eye(width).to(self.scale), width) if width > 1 else None
        self.log_gain = self._zeros(*self.scale.shape)
        gaps = *start.levels.shape[:-1], start.levels.shape[-1] - 1
        self.log_gaps = self._zeros(*gaps) if start.format.codebook.is_free else None
        self.log_columns = None if self.columns is None else self._zeros(len(self.columns))
        self.codes, self.zeros = start.codes(), zeros
        # What the codes are the nearest levels to, in units of the scale.
        self.latent = nn.Parameter(self._looked_up(start.levels)) if moves_codes(stored) else None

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
        values = ops.with_minima(values, self.start.format, self.minimum, values.dtype)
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

    def store(self) -> None:
        self.stored.hold(self._packed())
        if self.columns is not None:
            self.stored.column_scale = self._columns().to(COLUMN_DTYPE)

    @property
    def _table_axis(self) -> int | None:
        return self.blocks.axis if self.start.levels.dim() == 2 else None

    def _grid(self) -> tuple[Tensor, Tensor]:
        levels, scale = self.start.levels, step.gained(self.scale, self.log_gain)
        if self.log_gaps is not None:
            levels = step.learned_levels(levels, self.log_gaps)[0]
        return levels, self.start.format.scales.round_through(scale)

    def _columns(self) -> Tensor:
        columns: Any = self.columns
        gained = step.gained(columns.float(), self.log_columns).clamp(LEAST_COLUMN_SCALE, 1)
        return ScaleRule(COLUMN_DTYPE).round_through(gained)

    def _packed(self) -> PackedTensor:
        start, (levels, scale) = self.start, self._grid()
        data = start.data if self.latent is None else ops.pack(self.codes, start.bits)
        if start.stored_scale.itemsize > 2:  # A cast of the model has left them as they were.
            scale = scale.to(start.stored_scale.dtype)
        grid = Grid(levels, scale, start.format)
        return from_codes(data, grid, self.minimum, start.shape, start.dtype)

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
