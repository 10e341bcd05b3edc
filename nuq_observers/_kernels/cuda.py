"""The native kernels on a CUDA device, of which any one can be disabled."""

import ctypes
import functools
import types
from typing import Any

import torch
from torch import Tensor

from nuq_observers._kernels import abi
from nuq_observers._kernels.native import Native
from nuq_observers._kernels.reference_product import Matrix, Product, ProductForm, Slabs, by_slabs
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
        if kernel not in ("linear", TENSOR_CORE_PRODUCT):  # `_fused` chooses among the products.
            method = "prepare_step" if kernel == "step" else kernel
            setattr(self, method, types.MethodType(getattr(Kernels, method), self))

    @functools.cached_property
    def has_tensor_cores(self) -> bool:
        answer = ctypes.c_int()
        self._check(self._call(self._library.nuq_has_tensor_cores, ctypes.addressof(answer)))
        return bool(answer.value)

    def _fused_rows(self, form: ProductForm) -> int:
        return 0 if "linear" in self.disabled else 8

    def _fused(self, form: ProductForm) -> Product | None:
        is_out = TENSOR_CORE_PRODUCT in self.disabled or not _suits_tensor_cores(form)
        if is_out or not self.has_tensor_cores:
            return super()._fused(form)
        run = self._product(self._library.nuq_linear_on_tensor_cores, form)
        return lambda x, packed, *others: run(_aligned(x), _aligned(packed), *others)

    def prepare_in_basis(self, form: ProductForm, transposed: bool, width: int) -> Product:
        """Float16 keeps its dtype, and with it the tensor cores, though it may not fit the basis.

        A few inputs are scaled to fit. For more, it is the weight that leaves the basis.
        """
        if form.x_dtype is not torch.float16 or "change_basis" in self.disabled:
            return super().prepare_in_basis(form, transposed, width)
        fused = None if transposed else self._fused(form)

        def run(
            x: Tensor, packed: Tensor, levels: Tensor, scale: Tensor, bias: Any, columns: Any = None
        ) -> Tensor:
            if fused is not None:
                gains = x.new_empty(form.rows, dtype=torch.float32)
                x = self.change_basis(x, columns, width, False, gains.data_ptr())
                return fused(x, packed, levels, scale, bias, gains.data_ptr())
            slabs = self._slabs(form.matrix(packed, levels, scale))
            slabs = ((rows, self.change_basis(own, columns, width, True)) for rows, own in slabs)
            return by_slabs(x, slabs, bias, transposed)

        return run

    def _for_histogram(
        self, count: int, scale_weight: Tensor, value_weight: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        heaviest = scale_weight.max() if scale_weight.dim() else scale_weight
        heaviest = heaviest if value_weight is None else heaviest * value_weight.max()
        return heaviest, scale_weight.new_zeros(count, 4, dtype=torch.int64)

    def _slabs(self, weight: Matrix) -> Slabs:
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


def _suits_tensor_cores(form: ProductForm) -> bool:
    blocks, columns = form.blocks, form.blocks.shape[1]
    return (
        form.x_dtype.itemsize == 2
        and form.dtype is not torch.float64
        and form.rows <= _TENSOR_CORE_ROWS
        and len(form.table) == 1
        and 2 <= code_bits(form.table[0]) <= 4
        and blocks.axis != 1
        and columns % _CHUNK == blocks.run % (_CHUNK // 2) == 0
        and columns < 2**30
    )


def _aligned(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % 16 else x
