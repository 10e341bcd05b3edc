"""The native kernels on a CUDA device, of which any one can be disabled."""

import ctypes
import functools
import math
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nuq_observers._kernels import abi
from nuq_observers._kernels.native import Native
from nuq_observers._kernels.reference_product import Matrix, ProductForm
from nuq_observers._kernels.reference_step import Kernels
from nuq_observers._support import torch_c
from nuq_observers.formats import code_bits

TENSOR_CORE_PRODUCT = "linear_on_tensor_cores"
_TENSOR_CORE_ROWS, _CHUNK = 64, 64
_SLAB_SIZE = 2**24  # Fewer weights would leave the device waiting for the host between slabs.


class Cuda(Native):
    """The kernels on one device. They run on torch's current stream.

    Attributes:
        disabled: what is wrong with each kernel that is not used.
    """

    longest_run = 2**12

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        super().__init__(library, "cuda")
        self._index = index
        self.disabled: dict[str, str] = {}

    def disable(self, kernel: str, fault: str) -> None:
        """The reference takes over that kernel's work, and still calls the other kernels."""
        self.disabled[kernel] = fault
        if kernel not in ("linear", TENSOR_CORE_PRODUCT):  # `linear` chooses among the products.
            method = "prepare_step" if kernel == "step" else kernel
            setattr(self, method, types.MethodType(getattr(Kernels, method), self))

    @functools.cached_property
    def has_tensor_cores(self) -> bool:
        answer = ctypes.c_int()
        self._check(self._call(self._library.nuq_has_tensor_cores, ctypes.addressof(answer)))
        return bool(answer.value)

    def fused_rows(self, bits: int, has_one_table: bool) -> int:
        return 0 if "linear" in self.disabled else 8

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        if (
            weight.dtype is torch.float64
            or TENSOR_CORE_PRODUCT in self.disabled
            or not _suits_tensor_cores(x, weight)
            or not self.has_tensor_cores
        ):
            return super().linear(x, weight, bias)
        if x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        run = self._product(self._library.nuq_linear_on_tensor_cores, ProductForm.of(x, weight))
        return run(x, weight.packed, weight.levels, weight.scale, bias)

    def accumulate_repeatably(self, *arguments: Any) -> None:
        """The kernel adds floats atomically, so the order, and with it the last bits, may vary."""
        Kernels.accumulate(self, *arguments)

    def _slabs(self, weight: Matrix) -> Iterator[tuple[slice, Tensor]]:
        """Each slab overwrites the last.

        The buffer belongs to one call, so torch's allocator keeps streams and CUDA graphs apart.
        """
        if "dequantize" in self.disabled:
            yield from super()._slabs(weight)
            return
        buffer = None
        for rows, (packed, levels, scale, blocks, dtype) in weight.slabs(_SLAB_SIZE):
            if buffer is None:
                buffer = packed.new_empty(blocks.shape, dtype=dtype)
            out = buffer[: blocks.shape[0]]
            yield rows, self._dequantize_into(out, packed, levels, scale, blocks)

    def _call(self, function: Any, *arguments: Any) -> int:
        # The library makes its device current, and the guard undoes that.
        with torch.cuda.device(self._index):
            stream = torch_c.cuda_stream(self._index)
            return function(abi.TARGET.pack(self._index, stream), *arguments)


def _suits_tensor_cores(x: Tensor, weight: Matrix) -> bool:
    packed, levels, _, blocks, _ = weight
    columns = blocks.shape[1]
    return (
        x.element_size() == 2
        and math.prod(x.shape[:-1]) <= _TENSOR_CORE_ROWS
        and levels.dim() == 1
        and 2 <= code_bits(len(levels)) <= 4
        and blocks.axis != 1
        and (columns | blocks.run) % _CHUNK == 0
        and columns < 2**30
        and packed.data_ptr() % 8 == 0
    )
