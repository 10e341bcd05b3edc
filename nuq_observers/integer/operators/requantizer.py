"""How an accumulator's sum becomes a code: a bias, a multiplier, a shift and one table."""

from typing import NamedTuple

import torch
from torch import Tensor

from nuq_observers.integer.operators.base import along, check_tensor, require
from nuq_observers.integer.tables import Table

MULTIPLIER_BITS = 24  # With its sign. In C it shares a word with the shift.
MAX_SHIFT = MULTIPLIER_BITS + 31
MAX_BIAS = 2**30


class Requantizer(NamedTuple):
    """A code is the number of `thresholds` that ``(sum + bias) * multiplier >> shift`` reaches.

    The first three have a value for each channel, or one for all. The others have such rows.

    Attributes:
        limits: the least and the greatest code, as after a ReLU.
        thresholds: one row, which only the output's levels decide. Version 1 had one for each
            channel.
    """

    bias: Tensor
    multiplier: Tensor
    shift: Tensor
    limits: Tensor
    thresholds: Tensor

    @classmethod
    def of(cls, bias: Tensor, step: Tensor, ends: Tensor, out: Table) -> "Requantizer":
        """It rounds ``(sum + bias) * step``, clamped to a row of `ends`, to the levels of `out`."""
        # In half steps of the output, the middle between two levels is an integer.
        bias, ratio = torch.broadcast_tensors(bias.cpu(), 2 * step.cpu() / out.step)
        shift = (MULTIPLIER_BITS - 1 - ratio.frexp().exponent).clamp(0, MAX_SHIFT).long()
        most = 2 ** (MULTIPLIER_BITS - 1) - 1
        multiplier = (ratio * 2**shift).round().clamp(-most, most).long()
        limits, middles = out.encode(ends.cpu()).long(), out.integers[1:] + out.integers[:-1]
        limits = limits[:1] if (limits == limits[0]).all() else limits
        return cls(bias.long(), multiplier, shift, limits, middles[None])

    @classmethod
    def comparing(cls, signs: Tensor, thresholds: Tensor) -> "Requantizer":
        """It counts the thresholds that ``sign * sum`` reaches."""
        limits = thresholds.new_tensor([[0, thresholds.shape[1]]])
        return cls(torch.zeros_like(signs), signs, torch.zeros_like(signs), limits, thresholds)

    def check(self, channels: int) -> int:
        """Returns the number of levels."""
        rows, most = self.bias.numel(), 2 ** (MULTIPLIER_BITS - 1) - 1
        require(self.thresholds.dim() == self.limits.dim() == 2, "its thresholds are no matrix")
        count, lengths = self.thresholds.shape[1], {len(self.limits), len(self.thresholds)}
        fits = rows in (1, channels) and lengths <= {1, rows}
        require(fits and 1 <= count < 256, "its thresholds do not fit its channels")
        check_tensor("bias", self.bias, (rows,), -MAX_BIAS, MAX_BIAS)
        check_tensor("multiplier", self.multiplier, (rows,), -most, most)
        check_tensor("shift", self.shift, (rows,), 0, MAX_SHIFT)
        check_tensor("limits", self.limits, (len(self.limits), 2), 0, count)
        shape = len(self.thresholds), count
        check_tensor("thresholds", self.thresholds, shape, 1 - 2**31, 2**31 - 1)
        for name in ("limits", "thresholds"):
            require(bool((getattr(self, name).diff() >= 0).all()), f"its {name} are not sorted")
        return count + 1

    def codes(self, sums: Tensor, axis: int) -> Tensor:
        """For a batch, whose samples have their channels along `axis`."""
        *vectors, limits, thresholds = (tensor.to(sums.device) for tensor in self)
        shape = tuple(sums.shape[1:])
        bias, multiplier, shift, low, high = (along(v, axis, shape) for v in (*vectors, *limits.T))
        scaled = (sums + bias).mul_(multiplier).bitwise_right_shift_(shift).movedim(axis + 1, 0)
        rows = scaled.reshape(len(thresholds), -1).contiguous()
        reached = torch.searchsorted(thresholds.contiguous(), rows, right=True, out_int32=True)
        return reached.byte().view(scaled.shape).movedim(0, axis + 1).clamp(low.byte(), high.byte())

    def on_sums(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The arguments of `comparing` that give the same codes, on sums within these bounds.

        They need no multiplier, as suits an FPGA. A code that no sum reaches has a threshold just
        beyond the bounds.
        """
        signs, low, high = torch.broadcast_tensors(1 - 2 * (self.multiplier < 0).long(), low, high)
        wanted = torch.arange(1, self.thresholds.shape[1] + 1, device="cpu")[:, None]
        ends = torch.stack([low * signs, high * signs])
        low, high = (end.repeat(len(wanted), 1) for end in (ends.amin(0), ends.amax(0) + 1))
        while (is_open := low < high).any():
            middle = (low + high) // 2
            reached = self.codes(middle * signs, 0) >= wanted
            low, high = low.where(reached | ~is_open, middle + 1), middle.where(reached, high)
        return signs.clone(), low.T.contiguous()
