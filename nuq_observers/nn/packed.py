"""Layers that hold packed codes instead of float weights."""

import dataclasses
import functools
import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from nuq_observers import ops
from nuq_observers._kernels import scales
from nuq_observers._kernels.blocks import Blocks, compute_dtype
from nuq_observers._kernels.reference import hadamard
from nuq_observers.nn.buffers import ExactBuffers
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.layers import PACKED_SUFFIX, WeightView, float_class
from nuq_observers.packed import PackedTensor, validate


def rotation_width(columns: int) -> int:
    return math.gcd(columns, 64)


class PackedWeight(ExactBuffers):
    """One weight, as the buffers of a module. Tied layers share it.

    Attributes:
        rotation_width: above 1, the codes are those of the Hadamard transform of the matrix.
    """

    codes: Tensor
    levels: Tensor
    scale: Tensor
    tensor_scale: Tensor | None

    def __init__(
        self, matrix: PackedTensor, view: WeightView, method: str, rotation: int = 1
    ) -> None:
        super().__init__()
        self.rotation_width = rotation
        self.view, self.dtype, self.method = view, matrix.dtype, method
        self.axis, self.group_size = matrix.axis, matrix.group_size
        self.register_buffer("codes", matrix.data)
        self.register_buffer("levels", matrix.levels)
        self.register_buffer("scale", matrix.stored_scale)
        self.register_buffer("tensor_scale", matrix.tensor_scale)
        # As a buffer it is in the state_dict, which then cannot be taken for an unrotated one.
        self.register_buffer("rotation", torch.tensor(rotation) if rotation > 1 else None)

    @property
    def matrix(self) -> PackedTensor:
        shape = torch.Size(self.view.matrix_shape)
        layout = shape, self.dtype, self.axis, self.group_size
        return PackedTensor(self.codes, self.levels, self.scale, *layout, self.tensor_scale)

    def dequantize(self) -> Tensor:
        return self.view.from_matrix(hadamard(self.matrix.dequantize(), self.rotation_width))

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """``x @ matrix.T + bias``, without the float matrix."""
        device, buffers = x.device.type, self._buffers
        if device != "meta" and torch.is_autocast_enabled(device) and x.dtype is not torch.float64:
            x = x.to(torch.get_autocast_dtype(device))
            bias = None if bias is None else bias.to(x.dtype)
        elif x.dtype is not self.dtype:
            raise TypeError(f"the layer's weight is {self.dtype}, and its input is {x.dtype}")
        # Reading the buffers as attributes would cost as much as a small layer's product.
        codes, levels, stored, unit, _ = cast(tuple[Tensor, ...], buffers.values())
        scale = scales.join(stored, unit).to(compute_dtype(self.dtype))
        grid = levels, scale, self.axis, self.group_size
        weight = codes, *grid, self.view.matrix_shape, self.dtype
        if self.rotation_width > 1 and x.dtype is torch.float16:  # Rotated, it could overflow.
            wide = hadamard(x.float(), self.rotation_width)
            return ops.linear(wide, *weight, None if bias is None else bias.float(), False).half()
        return ops.linear(hadamard(x, self.rotation_width), *weight, bias, False)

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
        return hadamard(chosen.dequantize(), self.rotation_width).view(*indices.shape, columns)

    def extra_repr(self) -> str:
        rotation = f", rotation={self.rotation_width}" * (self.rotation_width > 1)
        return f"bits={self.matrix.bits}, axis={self.axis}, group_size={self.group_size}{rotation}"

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
        if dtype is not None:
            self.scale = self.scale.view(dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = int(state_dict.get(prefix + "rotation", 1))
        if prefix + "codes" in state_dict and saved != self.rotation_width:
            raise RuntimeError(
                f"cannot load {prefix.rstrip('.')}: its rotation is {saved}, and the layer's is "
                f"{self.rotation_width}. Quantize with the same rotate=, or use nuq.load."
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
        if incoming.bits != self.matrix.bits:
            raise ValueError(f"it has {incoming.bits} bits, but the layer has {self.matrix.bits}")


class PackedLayer(nn.Module):
    """Mixed into the class of each converted layer, which keeps its own `forward` and attributes.

    Reading `weight`, or another weight name such as `weight_ih_l0`, dequantizes it into the float
    layer's shape. No float copy is kept.
    """

    fused_relu = False
    _float_class: type[nn.Module]

    def packed(self, name: str = "weight") -> PackedTensor:
        """A weight as it is stored: (output channels, the rest), rotated under `rotate=True`."""
        weights = packed_weights(self)
        if name not in weights:
            raise ValueError(f"this layer's packed weights are {list(weights)}, got {name!r}")
        return weights[name].matrix

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        out = super().forward(*args, **kwargs)
        return out.relu() if self.fused_relu else out

    def __getattr__(self, name: str) -> Any:
        weight = self.__dict__.get("_modules", {}).get(name + PACKED_SUFFIX)
        return super().__getattr__(name) if weight is None else weight.dequantize()

    def __setattr__(self, name: str, value: Any) -> None:
        if name + PACKED_SUFFIX in self.__dict__.get("_modules", {}):
            raise AttributeError(
                f"cannot assign {name}: it is packed. Convert the float model again."
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return super().extra_repr() + ", fused_relu=True" * self.fused_relu

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made at run time, so pickle cannot find it by name.
        return _new_layer, (self._float_class,), self.__getstate__()


def packed_weights(layer: nn.Module) -> dict[str, PackedWeight]:
    children = layer._modules.items()
    return {
        name.removesuffix(PACKED_SUFFIX): w for name, w in children if isinstance(w, PackedWeight)
    }


def pack_layer(layer: nn.Module, weights: dict[str, PackedWeight], fused_relu: bool) -> None:
    """Turns `layer` itself into a packed layer, so that its hooks and every name for it survive."""
    for name, weight in weights.items():
        del layer._parameters[name]
        layer.add_module(name + PACKED_SUFFIX, weight.train(layer.training))
    layer.__class__ = _packed_class(float_class(layer))
    vars(layer)["fused_relu"] = fused_relu
    kind_of(layer).after_packing(layer)


@functools.cache
def _packed_class(cls: Any) -> type[nn.Module]:
    mixins = filter(None, [kind_of(cls).packed_mixin(cls)])
    members = {"_float_class": cls, "__module__": __name__, "__repr__": nn.Module.__repr__}
    return type(f"Packed{cls.__name__}", (PackedLayer, *mixins, cls), members)


def _new_layer(cls: type) -> nn.Module:
    return object.__new__(_packed_class(cls))
