"""A weight as codes, scales and levels."""

import dataclasses
from typing import Any, cast

import torch
from torch import Tensor, nn

from nuq_observers import ops
from nuq_observers._kernels import scales
from nuq_observers._kernels.blocks import Blocks, compute_dtype, packed_size
from nuq_observers._kernels.tracing import autocasts
from nuq_observers.nn.basis import Basis, check_column_scale
from nuq_observers.nn.buffers import ExactBuffers
from nuq_observers.nn.layers import WeightView
from nuq_observers.packed import PackedTensor, validate


class PackedWeight(ExactBuffers):
    """One weight, as the buffers of a module. Tied layers share it.

    Attributes:
        rotation_width, column_scale: the `Basis` in which the codes are.
        note: what the report says of it.
    """

    note = ""
    codes: Tensor
    levels: Tensor
    scale: Tensor
    tensor_scale: Tensor | None
    column_scale: Tensor | None

    def __init__(
        self, matrix: PackedTensor, view: WeightView, method: str, basis: Basis | None = None
    ) -> None:
        super().__init__()
        rotation, column_scale = basis or Basis()
        self.rotation_width = rotation
        self.view, self.dtype, self.method = view, matrix.dtype, method
        self.axis, self.group_size = matrix.axis, matrix.group_size
        self.register_buffer("codes", matrix.data)
        self.register_buffer("levels", matrix.levels)
        self.register_buffer("scale", matrix.stored_scale)
        self.register_buffer("tensor_scale", matrix.tensor_scale)
        # As a buffer it is in the state_dict, which then cannot be taken for an unrotated one.
        self.register_buffer("rotation", torch.tensor(rotation) if rotation > 1 else None)
        self.register_buffer("column_scale", column_scale)

    @property
    def basis(self) -> Basis:
        return Basis(self.rotation_width, self.column_scale)

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes + (0 if self.column_scale is None else self.column_scale.nbytes)

    @property
    def matrix(self) -> PackedTensor:
        return self._as(self.dtype)

    def _as(self, dtype: torch.dtype) -> PackedTensor:
        layout = torch.Size(self.view.matrix_shape), dtype, self.axis, self.group_size
        return PackedTensor(self.codes, self.levels, self.scale, *layout, self.tensor_scale)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """With `dtype`, the values that it would have after a cast of the layer."""
        matrix = self._as(dtype or self.dtype).dequantize()
        return self.view.from_matrix(self.basis.out_of(matrix))

    def linear(self, x: Tensor, bias: Tensor | None, rows: slice | None = None) -> Tensor:
        """``x @ matrix[rows].T + bias`` in the dtype of `x`, without the float matrix."""
        dtype = x.dtype if x.is_floating_point() else self.dtype
        if autocasts(x):
            x, dtype = x.to(torch.get_autocast_dtype(x.device.type)), self.dtype
        if bias is not None and bias.dtype is not x.dtype:
            bias = bias.to(x.dtype)
        # Reading the buffers as attributes would cost as much as a small layer's product.
        codes, levels, stored, unit, _, columns = cast(Any, self._buffers.values())
        shape = self.view.matrix_shape
        if rows is not None:
            part = self.slab(rows)
            codes, levels, stored, shape = part.data, part.levels, part.stored_scale, part.shape  # type: ignore[assignment]
        scale = scales.join(stored, unit)
        if scale.itemsize > 2:
            scale = scale.to(compute_dtype(dtype))
        weight = codes, levels, scale, self.axis, self.group_size, shape, dtype
        if self.rotation_width == 1 and columns is None:
            return ops.linear(x, *weight, bias, False)
        basis = Basis(self.rotation_width, columns)
        if x.dtype is torch.float16:  # In the basis, it could overflow or underflow.
            bias = None if bias is None else bias.float()
            return ops.linear(basis.inputs(x.float()), *weight, bias, False).half()
        return ops.linear(basis.inputs(x), *weight, bias, False)

    def slab(self, rows: slice, dtype: torch.dtype | None = None) -> PackedTensor:
        """A run of the matrix's rows. It shares their codes, if they fill whole bytes."""
        matrix = self._as(dtype or self.dtype)
        bits, columns = matrix.bits, matrix.shape[1]
        first, count = rows.start * columns, (rows.stop - rows.start) * columns
        spare = first % 8  # Eight codes fill whole bytes.
        data = matrix.data[(first - spare) * bits // 8 : packed_size(first + count, bits)]
        if spare:
            data = ops.pack(ops.unpack(data, bits, spare + count)[spare:], bits)
        blocks = Blocks(matrix.shape, self.axis, self.group_size)
        levels, scale = blocks.of_rows(matrix.levels, matrix.stored_scale, rows)
        shape = torch.Size((rows.stop - rows.start, columns))
        return dataclasses.replace(
            matrix, data=data, levels=levels, stored_scale=scale, shape=shape
        )

    def rows(self, indices: Tensor) -> Tensor:
        """The matrix's rows at `indices`. Others are dequantized only if rows share their bytes."""
        matrix = self.matrix
        count, columns = matrix.shape
        if columns * matrix.bits % 8 or indices.numel() == 0:
            return nn.functional.embedding(indices, self.dequantize())
        data = nn.functional.embedding(indices, matrix.data.view(count, -1)).flatten()
        blocks = Blocks(matrix.shape, self.axis, self.group_size)
        levels, scale = blocks.of_rows(matrix.levels, matrix.scale, indices.flatten())
        shape = torch.Size((indices.numel(), columns))
        chosen = PackedTensor(data, levels, scale, shape, self.dtype, self.axis, self.group_size)
        return self.basis.out_of(chosen.dequantize()).view(*indices.shape, columns)

    def extra_repr(self) -> str:
        rotation = f", rotation={self.rotation_width}" * (self.rotation_width > 1)
        basis = rotation + ", column_scale=True" * (self.column_scale is not None)
        return f"bits={self.matrix.bits}, axis={self.axis}, group_size={self.group_size}{basis}"

    def __getstate__(self) -> dict[str, Any]:
        # Plain pickle fails on tensors of float8.
        state = super().__getstate__()
        if self.scale.dtype is scales.E4M3:
            buffers = state["_buffers"] | {"scale": self.scale.view(torch.uint8)}
            state = state | {"_buffers": buffers, "_scale_dtype": self.scale.dtype}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        dtype = state.pop("_scale_dtype", None)
        super().__setstate__(state)
        self._buffers.setdefault("column_scale", None)
        if dtype is not None:
            self.scale = self.scale.view(dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = int(state_dict.get(prefix + "rotation", 1))
        if prefix + "codes" in state_dict and saved != self.rotation_width:
            raise RuntimeError(
                f"cannot load {prefix.rstrip('.')}: its rotation is {saved}, and the layer's is "
                f"{self.rotation_width}. Quantize with the same rotate=, or use nuq.load."
            )
        is_scaled = prefix + "column_scale" in state_dict
        if prefix + "codes" in state_dict and is_scaled != (self.column_scale is not None):
            raise RuntimeError(
                f"cannot load {prefix.rstrip('.')}: only one of it and the layer has column "
                "scales. Quantize with the same column_scales=, or use nuq.load."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _check(self, buffers: dict[str, Tensor]) -> None:
        incoming = dataclasses.replace(
            self.matrix,
            data=buffers["codes"],
            levels=buffers["levels"],
            stored_scale=buffers["scale"],
            tensor_scale=buffers.get("tensor_scale"),
        )
        validate(incoming)
        if "column_scale" in buffers:
            check_column_scale(buffers["column_scale"], incoming.shape[1])
        if incoming.bits != self.matrix.bits:
            raise ValueError(f"it has {incoming.bits} bits, but the layer has {self.matrix.bits}")
