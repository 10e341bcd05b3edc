"""The reference for products with a packed matrix."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers._kernels.reference import Reference
from nuq_observers.formats import Blocks, code_bits, compute_dtype, packed_size

_SLAB_SIZE = 2**22


class Matrix(NamedTuple):
    """A packed matrix, as the arguments of `dequantize`."""

    packed: Tensor
    levels: Tensor
    scale: Tensor
    blocks: Blocks
    dtype: torch.dtype

    def slabs(self, size: int) -> Iterator[tuple[slice, "Matrix"]]:
        """Cuts it into runs of rows of about `size` weights, the longest first."""
        packed, levels, scale, blocks, dtype = self
        (count, columns), bits = blocks.shape, code_bits(levels.shape[-1])
        step = max(size // columns // 8, 1) * 8  # Eight rows fill whole bytes.
        if count <= step:
            yield slice(None), self
            return
        for first in range(0, count, step):
            rows = slice(first, end := min(first + step, count))
            codes = packed[first * columns * bits // 8 : packed_size(end * columns, bits)]
            slab = blocks.granularity.of((end - first, columns))
            yield rows, Matrix(codes, *blocks.of_rows(levels, scale, rows), slab, dtype)


class ProductForm(NamedTuple):
    """All that a product depends on, but for its values. `dtype` is the weight's."""

    x_shape: tuple[int, ...]
    x_dtype: torch.dtype
    blocks: Blocks
    dtype: torch.dtype
    table: tuple[int, ...]
    scale_count: int
    scale_dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor, weight: Matrix) -> "ProductForm":
        _, levels, scale, blocks, dtype = weight
        return cls(x.shape, x.dtype, blocks, dtype, levels.shape, scale.numel(), scale.dtype)


# It takes the input, then the codes, levels and scales, which are contiguous, and the bias.
Product = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]


class Products(Reference):
    def prepare_linear(self, form: ProductForm) -> Product:
        """`linear` for operands of one form. It also takes scales that are stored in 16 bits."""
        blocks, dtype = form.blocks, form.dtype

        def run(
            x: Tensor, packed: Tensor, levels: Tensor, scale: Tensor, bias: Tensor | None
        ) -> Tensor:
            weight = Matrix(packed, levels, scale.to(compute_dtype(dtype)), blocks, dtype)
            return self.linear(x, weight, bias)

        return run

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        """``x @ weight.T + bias``. Backends may sum in another order, and with wider weights."""
        parts = [
            F.linear(x, slab.to(x.dtype), None if bias is None else bias[rows])
            for rows, slab in self._slabs(weight)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def linear_transposed(self, x: Tensor, weight: Matrix) -> Tensor:
        """``x @ weight``."""
        total = x.new_zeros((*x.shape[:-1], weight.blocks.shape[1]), dtype=compute_dtype(x.dtype))
        for rows, slab in self._slabs(weight):
            total += x[..., rows] @ slab.to(x.dtype)
        return total.to(x.dtype)

    def _slabs(self, weight: Matrix) -> Iterator[tuple[slice, Tensor]]:
        """Dequantizes a matrix a few rows at a time, so that it never exists in full."""
        for rows, part in weight.slabs(_SLAB_SIZE):
            yield rows, self.dequantize(*part)
