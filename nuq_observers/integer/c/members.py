"""The structs that tell a kernel what codes stand for. tensors.h declares them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nuq_observers.formats import code_bits
from nuq_observers.integer.c.steps import Array, View
from nuq_observers.integer.operators import Accumulator, Product
from nuq_observers.integer.operators.requantizer import MULTIPLIER_BITS

_SMALL_TABLE = 16
_LEAST_CELLS = 64


def of_input(view: Any, table: Tensor) -> tuple[Any, ...]:
    """A long table starts at zero, so that tensors which differ in their offsets share it."""
    origin, span = int(table.min()), int(table.max() - table.min())
    if len(table) <= _SMALL_TABLE or max(int(table.abs().max()), span) >= 2**15:
        return view, Array("nuq_value", table), 0
    if code_bits(len(table)) == 8 and bool((table.diff() == 1).all()):
        return view, None, origin
    return view, Array("nuq_value", table - origin), origin


def of_weights(op: Product, taps: int) -> tuple[Any, ...]:
    """Each channel's codes start on a byte, and have the group's inputs last."""
    codes = op.weight_codes().view(op.channels, -1, taps).mT.reshape(op.channels, -1, 1).numpy()
    bits = np.unpackbits(codes, 2, op.weight_bits, "little").reshape(op.channels, -1)
    packed = torch.from_numpy(np.packbits(bits, 1, "little"))
    view = op.weight_bits, 0, 8 * packed.shape[1], 0, op.weight_bits
    unused = op.weight_table[-1:].repeat(2**op.weight_bits - len(op.weight_table))
    table = torch.cat([op.weight_table, unused]) if op.weight_bits == 4 else op.weight_table
    return Array("uint8_t", packed), of_input(view, table)


def of_output(view: View, op: Accumulator) -> tuple[Any, ...]:
    bias, multiplier, shift, limits, thresholds = op.requantizer
    channels = Array("nuq_channel", torch.stack([bias, multiplier * 256 + shift], 1))
    steps = int(len(bias) > 1), 2 * (len(limits) > 1), thresholds.shape[1] * (len(thresholds) > 1)
    head = view, channels, Array("uint8_t", limits)
    if not _fits_32_bits(op):
        is_short = int(thresholds.abs().max()) < 2**15
        own = Array("int16_t" if is_short else "int32_t", thresholds)
        return *head, *((own, None) if is_short else (None, own)), None, None, *steps, 0, 0
    origin, edges = int(thresholds[0, 0]), thresholds[0] - thresholds[0, 0]
    cell_bits = max(int(edges[:2].max()).bit_length() - 1, 0)
    if edges.equal(torch.arange(len(edges), device="cpu") << cell_bits):
        return *head, None, None, None, None, *steps, origin, cell_bits
    cell_bits = (int(edges[-1]) // max(2 * len(edges), _LEAST_CELLS)).bit_length()
    starts = torch.arange(0, int(edges[-1]) + 1, 2**cell_bits, device="cpu")
    cells = Array("uint8_t", torch.searchsorted(edges, starts, right=True))
    return *head, None, None, Array("uint16_t", edges), cells, *steps, origin, cell_bits


def _fits_32_bits(op: Accumulator) -> bool:
    """Whether the quick way gives the same codes. It saturates a sum before a shift to the left."""
    bias, multiplier, shift, _, thresholds = op.requantizer
    is_full = (shift >= MULTIPLIER_BITS) | (multiplier.abs() >= 2 ** (MULTIPLIER_BITS - 2))
    has_room = all(int((end + bias).abs().max()) < 2**31 for end in op.sum_range())
    low, high = int(thresholds.min()), int(thresholds.max())
    is_small = len(thresholds) == 1 and high - low < 2**16 and max(-low, high) < 2**20
    return is_small and has_room and bool(is_full.all())
