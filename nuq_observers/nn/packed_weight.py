"""A weight as codes, scales and levels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers._support.pickling import pickled
from nuq_observers._support.tracing import autocasts
from nuq_observers.formats import Format, code_bits, compute_dtype, packed_size, scales
from nuq_observers.nn.basis import Basis, check_column_scale, rotation_width
from nuq_observers.nn.buffers import ExactBuffers
from nuq_observers.nn.history import History
from nuq_observers.nn.layers import WeightView
from nuq_observers.packed import PackedTensor, from_parts, parts_of, validate

_OPTIONAL = "is_stack", "has_column_scale", "note"
_OF_EACH_ROW = "super_scale", "minimum", "super_minimum"


@pickled
class PackedWeight(ExactBuffers):
    """One weight, as the buffers of a module. Tied layers share it.

    Attributes:
        rotation_width, column_scale: the `Basis` in which the codes are.
    """

    codes: Tensor
    levels: Tensor
    scale: Tensor
    column_scale: Tensor | None

    def __init__(
        self, matrix: PackedTensor, view: WeightView, history: History, basis: Basis | None = None
    ) -> None:
        super().__init__()
        rotation, column_scale = basis or Basis()
        self.view, self.dtype, self.history = view, matrix.dtype, history
        self.rotation_width = rotation
        self.hold(matrix)
        # As a buffer it is in the state_dict, which then cannot be taken for an unrotated one.
        self.register_buffer("rotation", torch.tensor(rotation) if rotation > 1 else None)
        self.register_buffer("column_scale", column_scale)

    def hold(self, matrix: PackedTensor) -> None:
        self.format = matrix.format
        for name, part in parts_of(matrix).items():
            self.register_buffer(name, part)

    @classmethod
    def read(
        cls, entry: dict[str, Any], tensor: Callable[[str], Tensor], has_rotation: bool
    ) -> "PackedWeight":
        """From its entry in a manifest, and its parts. It checks them all."""
        view, format = WeightView.read(entry), _format(entry, tensor("levels"), tensor("scale"))
        parts = {name: tensor(name) for name in format.parts}
        matrix = from_parts(parts, format, view.matrix_shape, checks.named_dtype(entry["dtype"]))
        validate(matrix)
        rotation = checks.integer("rotation", tensor("rotation").tolist() if has_rotation else 1)
        checks.one_of("rotation", rotation, (1, rotation_width(matrix.shape[1])))
        columns = tensor("column_scale") if entry.get("has_column_scale") else None
        if columns is not None:
            check_column_scale(columns, matrix.shape[1])
        return cls(matrix, view, History.read(entry), Basis(rotation, columns))

    def describe(self) -> dict[str, Any]:
        """Its entry in a manifest."""
        entry = vars(self.view) | {"dtype": checks.dtype_name(self.dtype)}
        entry["has_column_scale"] = self.column_scale is not None
        entry |= self.format.describe() | self.history._asdict()
        return {key: value for key, value in entry.items() if value or key not in _OPTIONAL}

    @property
    def basis(self) -> Basis:
        return Basis(self.rotation_width, self.column_scale)

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes + (0 if self.column_scale is None else self.column_scale.nbytes)

    @property
    def matrix(self) -> PackedTensor:
        return self._as(self.dtype)

    def _as(self, dtype: torch.dtype | None) -> PackedTensor:
        return from_parts(self._buffers, self.format, self.view.matrix_shape, dtype or self.dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """With `dtype`, the values that it would have after a cast of the layer."""
        return self.view.from_matrix(self.basis.out_of(self._as(dtype).dequantize()))

    def linear(self, x: Tensor, bias: Tensor | None, rows: slice | None = None) -> Tensor:
        """``x @ matrix[rows].T + bias`` in the dtype of `x`. Only minima need a float matrix."""
        dtype = x.dtype if x.is_floating_point() else self.dtype
        if autocasts(x):
            x, dtype = x.to(torch.get_autocast_dtype(x.device.type)), self.dtype
        if bias is not None and bias.dtype is not x.dtype:
            bias = bias.to(x.dtype)
        # Reading the buffers as attributes would cost as much as a small layer's product.
        parts: Any = self._buffers
        columns, format = parts["column_scale"], self.format
        if rows is None and format.is_native:
            codes, levels, shape = parts["codes"], parts["levels"], self.view.matrix_shape
            scale = scales.join(parts["scale"], parts.get("tensor_scale"))
        else:
            part = self._as(dtype) if rows is None else self.slab(rows, dtype)
            if format.minima is not None:  # No product of the kernels adds them.
                matrix = self.basis.out_of(part.dequantize())
                return nn.functional.linear(x, matrix.to(x.dtype), bias)
            codes, levels, scale, shape = part.data, part.levels, part.scale, part.shape  # type: ignore[assignment]
        if scale.itemsize > 2:
            scale = scale.to(compute_dtype(dtype))
        weight = codes, levels, scale, format.granularity, shape, dtype
        return ops.linear(x, *weight, bias, False, columns, self.rotation_width)

    def slab(self, rows: slice, dtype: torch.dtype | None = None) -> PackedTensor:
        """A run of the matrix's rows. It shares their codes, if they fill whole bytes."""
        bits, columns = code_bits(self.levels.shape[-1]), self.view.matrix_shape[1]
        first, count = rows.start * columns, (rows.stop - rows.start) * columns
        spare = first % 8  # Eight codes fill whole bytes.
        data = self.codes[(first - spare) * bits // 8 : packed_size(first + count, bits)]
        if spare:
            data = ops.pack(ops.unpack(data, bits, spare + count)[spare:], bits)
        return self._of_rows(data, rows, rows.stop - rows.start, dtype)

    def rows(self, indices: Tensor) -> Tensor:
        """The matrix's rows at `indices`. Others are dequantized only if rows share their bytes."""
        count, columns = self.view.matrix_shape
        if columns * code_bits(self.levels.shape[-1]) % 8 or indices.numel() == 0:
            return nn.functional.embedding(indices, self.dequantize())
        data = nn.functional.embedding(indices, self.codes.view(count, -1)).flatten()
        chosen = self._of_rows(data, indices.flatten(), indices.numel(), None)
        return self.basis.out_of(chosen.dequantize()).view(*indices.shape, columns)

    def _of_rows(
        self, codes: Tensor, rows: slice | Tensor, count: int, dtype: torch.dtype | None
    ) -> PackedTensor:
        own: Any = self._buffers
        parts = {name: own[name][rows] for name in _OF_EACH_ROW if name in own}
        scale, unit = self.scale, own.get("tensor_scale")
        if unit is not None and isinstance(rows, Tensor):  # Few exporters can index float8.
            scale, unit = scales.join(scale, unit), None
        blocks = self.format.granularity.of(self.view.matrix_shape)
        levels, scale = blocks.of_rows(self.levels, scale, rows)
        parts |= {"codes": codes, "levels": levels, "scale": scale, "tensor_scale": unit}
        return from_parts(parts, self.format, (count, blocks.shape[1]), dtype or self.dtype)

    def extra_repr(self) -> str:
        rotation = f", rotation={self.rotation_width}" * (self.rotation_width > 1)
        basis = rotation + ", column_scale=True" * (self.column_scale is not None)
        return f"bits={self.matrix.bits}, {self.format.granularity}{basis}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"entry": self.describe()}
        del state["view"], state["format"], state["history"]
        if self.scale.dtype is scales.E4M3:  # Plain pickle fails on tensors of float8.
            buffers = state["_buffers"] | {"scale": self.scale.view(torch.uint8)}
            state |= {"_buffers": buffers, "_scale_dtype": self.scale.dtype}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Releases 0.1 and 0.2 had an entry's keys as attributes.
        entry = state.pop("entry", None) or state | vars(state["view"])
        dtype = state.pop("_scale_dtype", None)
        super().__setstate__(state)
        self._buffers.setdefault("column_scale", None)
        self.scale = self.scale if dtype is None else self.scale.view(dtype)
        self.view, self.history = WeightView.read(entry), History.read(entry)
        self.format = _format(entry, self.levels, self.scale)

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
        self.format = Format.read(self.format.describe(), self.levels, self.scale)

    def _check(self, buffers: dict[str, Tensor]) -> None:
        format = Format.read(self.format.describe(), buffers["levels"], buffers["scale"])
        validate(incoming := from_parts(buffers, format, self.view.matrix_shape, self.dtype))
        if "column_scale" in buffers:
            check_column_scale(buffers["column_scale"], incoming.shape[1])
        if incoming.bits != self.matrix.bits:
            raise ValueError(f"it has {incoming.bits} bits, but the layer has {self.matrix.bits}")


def _format(entry: dict[str, Any], levels: Tensor, scale: Tensor) -> Format:
    """Before version 3, only the method's words told whether the levels were fitted freely."""
    observer, *words = str(entry["method"]).split(", ")
    is_free = observer in ("Optimal", "ALQ", "Quantile") and "integer levels" not in words
    return Format.read({"free_levels": is_free, **entry}, levels, scale)
