"""The native kernels on the CPU, with those that only its library has."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nuq_observers._kernels import abi
from nuq_observers._kernels.native import Native
from nuq_observers._kernels.reference_product import ProductForm
from nuq_observers._support import devices
from nuq_observers.formats import code_bits, packed_size

_MOST_BY_PAIRS = 256  # Rows, for csrc/cpu/pair_product.h. Torch's products with AMX beat it.


class Cpu(Native):
    """The kernels of one instruction set."""

    longest_run = 2**16

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        super().__init__(library, name)
        self._target = abi.TARGET.pack(abi.INSTRUCTION_SETS[name], 0)

    def _fused_rows(self, form: ProductForm) -> int:
        bits, blocks = code_bits(form.table[-1]), form.blocks
        by_pairs = self.name == "avx512" and form.x_dtype is torch.bfloat16 and 2 <= bits <= 4
        by_pairs &= blocks.run % 32 == 0 or blocks.run == blocks.row
        if by_pairs and devices.cpu_has("avx512_bf16") and not devices.cpu_has("amx_bf16"):
            return _MOST_BY_PAIRS
        if len(form.table) == 1:
            return {"avx512": 32, "avx2": 64, "neon": 16}.get(self.name, 8)
        widest_in_registers = {"avx512": 8, "generic": 0}.get(self.name, 4)
        return 16 if bits <= widest_in_registers else 8

    def _call(self, function: Any, *arguments: Any) -> int:
        return function(self._target, *arguments)

    def mark_above(self, x: Tensor, threshold: float) -> tuple[Tensor, int, float]:
        x, bitmap = x.contiguous(), x.new_empty(packed_size(len(x), 1), dtype=torch.uint8)
        fields = len(x), abi.DTYPES[x.dtype], threshold, bitmap.data_ptr(), 0, 0
        job = ctypes.create_string_buffer(abi.MARKING.pack(*fields))
        self._check(self._library.nuq_mark_above(x.data_ptr(), job))
        *_, count, rest = abi.MARKING.unpack_from(job)
        return bitmap, count, rest

    def count_marked(self, bitmap: Tensor, size: int) -> int:
        return self._move_marked(bitmap, 0, size, None, None, False)

    def take_marked(self, x: Tensor | None, bitmap: Tensor, count: int, size: int) -> Tensor:
        out = bitmap.new_empty(count, dtype=torch.int64 if x is None else x.dtype)
        self._move_marked(bitmap, count, size, None if x is None else x.contiguous(), out, False)
        return out

    def put_marked(self, x: Tensor, bitmap: Tensor, count: int, size: int, out: Tensor) -> None:
        self._move_marked(bitmap, count, size, out, x.contiguous(), True)

    def _move_marked(
        self,
        bitmap: Tensor,
        count: int,
        size: int,
        whole: Tensor | None,
        marked: Tensor | None,
        scatters: bool,
    ) -> int:
        item_size, found = 0 if whole is None else whole.element_size(), ctypes.c_int64()
        addresses = map(abi.address, (bitmap, whole, marked))
        job = abi.SELECTION.pack(size, count, item_size, scatters, *addresses)
        self._check(self._library.nuq_move_marked(job, ctypes.addressof(found)))
        return found.value

    def optimal_levels(
        self,
        points: np.ndarray,
        weights: np.ndarray,
        pinned: np.ndarray,
        count: int,
        stochastic: bool,
    ) -> np.ndarray:
        inputs = (
            np.ascontiguousarray(points, np.float64),
            np.ascontiguousarray(weights, np.float64),
            np.ascontiguousarray(pinned, np.uint8),
        )
        out = np.empty(count)
        arguments = *(array.ctypes.data for array in inputs), len(points), count, stochastic
        self._check(self._library.nuq_optimal_levels(*arguments, out.ctypes.data))
        return out
