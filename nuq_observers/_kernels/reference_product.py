"""The reference for products with a packed matrix."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from nuq_observers._kernels.reference import Reference
from nuq_observers.formats import Blocks, code_bits, compute_dtype, packed_size

_SLAB_SIZE = 2**22


def slab_operands(
    packed: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, size: int
) -> Iterator[tuple[slice, tuple[Tensor, Tensor, Tensor, Blocks]]]:
    """Cuts a packed matrix into runs of rows of about `size` weights, the longest first."""
    (count, columns), bits = blocks.shape, code_bits(levels.shape[-1])
    step = max(size // columns // 8, 1) * 8  # Eight rows fill whole bytes.
    if count <= step:
        yield slice(None), (packed, levels, scale, blocks)
        return
    for first in range(0, count, step):
        rows = slice(first, end := min(first + step, count))
        codes = packed[first * columns * bits // 8 : packed_size(end * columns, bits)]
        slab = blocks.granularity.of((end - first, columns))
        yield rows, (codes, *blocks.of_rows(levels, scale, rows), slab)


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
    def of(
        cls, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, dtype: torch.dtype
    ) -> "ProductForm":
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
            return self.linear(
                x, packed, levels, scale.to(compute_dtype(dtype)), blocks, dtype, bias
            )

        return run

    def linear(
        self,
        x: Tensor,
        packed: Tensor,
        levels: Tensor,
        scale: Tensor,
        blocks: Blocks,
        dtype: torch.dtype,
        bias: Tensor | None,
    ) -> Tensor:
        """``x @ weight.T + bias``. Backends may sum in another order, and with wider weights."""
        parts = [
            F.linear(x, weight.to(x.dtype), None if bias is None else bias[rows])
            for rows, weight in self._slabs(packed, levels, scale, blocks, dtype)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def linear_transposed(
        self,
        x: Tensor,
        packed: Tensor,
        levels: Tensor,
        scale: Tensor,
        blocks: Blocks,
        dtype: torch.dtype,
    ) -> Tensor:
        """``x @ weight``."""
        total = x.new_zeros((*x.shape[:-1], blocks.shape[1]), dtype=compute_dtype(x.dtype))
        for rows, weight in self._slabs(packed, levels, scale, blocks, dtype):
            total += x[..., rows] @ weight.to(x.dtype)
        return total.to(x.dtype)

    def _slabs(
        self, packed: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, dtype: torch.dtype
    ) -> Iterator[tuple[slice, Tensor]]:
        """Dequantizes a matrix a few rows at a time, so that it never exists in full."""
        for rows, part in slab_operands(packed, levels, scale, blocks, _SLAB_SIZE):
            yield rows, self.dequantize(*part, dtype)
