"""Codes packed at their true width, with the scales and levels that give them meaning."""

import dataclasses
import math

import torch
from torch import Tensor

from nuq_observers import _checks, ops
from nuq_observers._kernels import scales
from nuq_observers._kernels.blocks import Blocks, code_bits, compute_dtype

_STORED_SCALES = (*_checks.FLOAT_DTYPES, torch.uint8, scales.E4M3)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedTensor:
    """A quantized tensor, as `quantize` returns it. Each value is ``levels[code] * scale``.

    Attributes:
        data: the codes as one stream of bits, in row-major order, least significant bit first.
        levels: the table, of the shape (K,), or (C, K) with a table for each channel.
        stored_scale: the scales in their storage dtype. `scale` gives their values.
        shape: that of the tensor that `dequantize` returns.
        dtype: that of the tensor that `dequantize` returns.
        axis: the dimension whose channels have their own scales or tables, or None.
        group_size: how many values along the last dimension share a scale, or None.
        tensor_scale: with scales of float8_e4m3fn, one more factor for the whole tensor.
    """

    data: Tensor
    levels: Tensor
    stored_scale: Tensor
    shape: torch.Size
    dtype: torch.dtype = torch.float32
    axis: int | None = None
    group_size: int | None = None
    tensor_scale: Tensor | None = None

    @property
    def scale(self) -> Tensor:
        """What the levels are multiplied by. Scales of 8 bits come as float32."""
        return scales.join(self.stored_scale, self.tensor_scale)

    @property
    def bits(self) -> int:
        """The width of a code."""
        return code_bits(self.levels.shape[-1])

    @property
    def nbytes(self) -> int:
        """The size of the codes, scales and levels together."""
        parts = self.data, self.stored_scale, self.tensor_scale, self.levels
        return sum(part.nbytes for part in parts if part is not None)

    def codes(self) -> Tensor:
        """The index of each value's level: uint8, in the tensor's shape."""
        return ops.unpack(self.data, self.bits, math.prod(self.shape)).reshape(self.shape)

    def dequantize(self) -> Tensor:
        """What `fake_quantize` gives for the same arguments, bit for bit."""
        scale = self.scale.to(compute_dtype(self.dtype))
        grid = self.levels, scale, self.axis, self.group_size
        return ops.dequantize(self.data, *grid, self.shape, self.dtype)

    def __repr__(self) -> str:
        return (
            f"PackedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, bits={self.bits}, "
            f"axis={self.axis}, group_size={self.group_size}, nbytes={self.nbytes})"
        )


def quantize(
    x: Tensor,
    levels: Tensor,
    scale: Tensor | float | None = None,
    *,
    axis: int | None = None,
    group_size: int | None = None,
    scale_dtype: torch.dtype = torch.float32,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
) -> PackedTensor:
    """Rounds `x` and packs the codes. The arguments are those of `fake_quantize`.

    NaN or infinity in `x` is an error.

    Examples:
        >>> packed = quantize(torch.tensor([-3.0, 0.2, 1.7]), torch.tensor([-1.0, 0.0, 0.5]))
        >>> packed.codes(), packed.dequantize()
        (tensor([0, 1, 2], dtype=torch.uint8), tensor([-3.0000,  0.0000,  1.5000]))
    """
    with torch.no_grad():
        levels, scale, axis, group_size, seed = ops.resolve_grid(
            x, levels, scale, axis, group_size, scale_dtype, rounding, generator
        )
        data, computed, non_finite = ops.quantize(
            x, levels, scale, axis, group_size, scale_dtype, seed, torch.finfo(x.dtype).max
        )
        if not x.is_meta and non_finite:
            _require_finite("x", x)
        scale = computed if scale is None else scale
        _require_finite("scale", scale)
        stored, unit = scales.split(scale, scale_dtype)
        return PackedTensor(data, levels.clone(), stored, x.shape, x.dtype, axis, group_size, unit)


def validate(packed: PackedTensor) -> None:
    """Checks a packed tensor that came from outside, before any kernel reads it."""
    _checks.one_of("dtype", packed.dtype, _checks.FLOAT_DTYPES)
    _checks.one_of("the scale's dtype", packed.stored_scale.dtype, _STORED_SCALES)
    if (packed.stored_scale.dtype is scales.E4M3) != (packed.tensor_scale is not None):
        raise ValueError("scales of float8_e4m3fn, and no others, have a tensor_scale")
    if packed.tensor_scale is not None:
        _checks.float_tensor("tensor_scale", packed.tensor_scale)
        if packed.tensor_scale.dim():
            raise ValueError(f"tensor_scale has the shape {tuple(packed.tensor_scale.shape)}")
    if _checks.table(packed.levels) is not packed.levels:
        raise TypeError(f"levels must be float32, got {packed.levels.dtype}")
    blocks = Blocks(packed.shape, *_checks.granularity(packed.axis, packed.group_size))
    blocks.check(packed.levels.shape, packed.scale.shape)
    ops.check_packed(packed.data, packed.bits, math.prod(packed.shape))
    _require_finite("scale", packed.scale)
    count = packed.levels.shape[-1]
    if (
        count < 2**packed.bits
        and packed.data.numel()
        and (top := int(packed.codes().max())) >= count
    ):
        raise ValueError(f"the code {top} has no level in a table of {count}")


def _require_finite(name: str, x: Tensor) -> None:
    # A sum is the cheapest pass that any NaN or infinity spoils. It may also merely overflow.
    if x.is_meta or x.sum(dtype=compute_dtype(x.dtype)).isfinite():
        return
    wrong = (~x.isfinite()).nonzero()
    if len(wrong):
        index = tuple(wrong[0].tolist())
        raise ValueError(
            f"cannot pack non-finite values: {name} has {len(wrong)}, "
            f"the first being {x[index].item()} at {index}"
        )
