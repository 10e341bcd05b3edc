"""The reference for products with a packed matrix."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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

    @property
    def rows(self) -> int:
        return math.prod(self.x_shape[:-1])

    def matrix(self, packed: Tensor, levels: Tensor, scale: Tensor) -> Matrix:
        return Matrix(packed, levels, scale.to(compute_dtype(self.dtype)), self.blocks, self.dtype)


# It takes the input, then the codes, levels and scales, which are contiguous, and the bias. A
# product in a basis also takes the column scales, if there are any.
Product = Callable[..., Tensor]
Slabs = Iterator[tuple[slice, Tensor]]


class Products(Reference):
    def prepare_linear(self, form: ProductForm, transposed: bool) -> Product:
        """``x @ weight.T + bias``, or ``x @ weight``, for operands of one form.

        Scales may be stored in 16 bits. Backends may sum in another order, and with wider weights.
        """
        return lambda x, packed, levels, scale, bias: by_slabs(
            x, self._slabs(form.matrix(packed, levels, scale)), bias, transposed
        )

    def prepare_in_basis(self, form: ProductForm, transposed: bool, width: int) -> Product:
        """The same for the weight ``change_basis(matrix, column_scale, width, back=True)``."""
        if form.x_dtype is torch.float16:  # In the basis, it could overflow or underflow.
            wide = self.prepare_in_basis(form._replace(x_dtype=torch.float32), transposed, width)
            return lambda x, packed, levels, scale, bias, *columns: wide(
                x.float(), packed, levels, scale, None if bias is None else bias.float(), *columns
            ).half()
        product = self.prepare_linear(form, transposed)

        def run(
            x: Tensor, packed: Tensor, levels: Tensor, scale: Tensor, bias: Any, columns: Any = None
        ) -> Tensor:
            x = x if transposed else self.change_basis(x, columns, width, False)
            out = product(x, packed, levels, scale, bias)
            return self.change_basis(out, columns, width, True) if transposed else out

        return run

    def _slabs(self, weight: Matrix) -> Slabs:
        """Dequantizes a matrix a few rows at a time, so that it never exists in full."""
        for rows, part in weight.slabs(_SLAB_SIZE):
            yield rows, self.dequantize(*part)


def by_slabs(x: Tensor, slabs: Slabs, bias: Tensor | None, transposed: bool) -> Tensor:
    if transposed:
        total = None
        for rows, slab in slabs:
            part = (x[..., rows] @ slab.to(x.dtype)).to(compute_dtype(x.dtype))
            total = part if total is None else total.add_(part)
        assert total is not None
        return total.to(x.dtype)
    parts = [F.linear(x, slab.to(x.dtype), None if bias is None else bias[r]) for r, slab in slabs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
