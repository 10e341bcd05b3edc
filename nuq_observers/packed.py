"""Codes packed at their true width, with the scales and levels that give them meaning."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._support import checks
from nuq_observers.formats import Format, Grid, ScaleRule, scales
from nuq_observers.formats.blocks import Blocks, Granularity, code_bits, compute_dtype

_STORED_SCALES = (*checks.FLOAT_DTYPES, torch.uint8, scales.E4M3)
# The attribute that holds each of a format's parts.
PARTS = {"codes": "data", "levels": "levels", "scale": "stored_scale", "minimum": "stored_minimum"}
PARTS |= {name: name for name in ("tensor_scale", "super_scale", "super_minimum")}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedTensor:
    """A quantized tensor, as `quantize` returns it. Each value is ``levels[code] * scale``.

    A named format may add a `minimum` for each group.

    Attributes:
        data: the codes as one stream of bits, in row-major order, least significant bit first.
        levels: the table, of the shape (K,), or (C, K) with a table for each channel.
        stored_scale: the scales in their storage dtype. `scale` gives their values.
        shape: that of the tensor that `dequantize` returns.
        dtype: that of the tensor that `dequantize` returns.
        axis: the dimension whose channels have their own scales or tables, or None.
        group_size: how many values along the last dimension share a scale, or None.
        tensor_scale: with scales of float8_e4m3fn, one more factor for the whole tensor.
        super_scale: where the stored scales are packed integers, their factor for several groups.
        stored_minimum: the minima in their storage dtype. `minimum` gives their values.
        super_minimum: as `super_scale`, for the minima.
        format: how all this is stored. Without minima and integer scales, the tensors tell.
    """

    data: Tensor
    levels: Tensor
    stored_scale: Tensor
    shape: torch.Size
    dtype: torch.dtype = torch.float32
    axis: int | None = None
    group_size: int | None = None
    tensor_scale: Tensor | None = None
    _: dataclasses.KW_ONLY
    super_scale: Tensor | None = None
    stored_minimum: Tensor | None = None
    super_minimum: Tensor | None = None
    format: Format = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.format is None:
            vars(self)["format"] = Format.read(vars(self), self.levels, self.stored_scale)
        elif self.format.granularity != (self.axis, self.group_size):  # `dataclasses.replace`
            granularity = Granularity.checked(self.axis, self.group_size)
            vars(self)["format"] = self.format._replace(granularity=granularity)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "format": self.format.describe()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        format = Format.read(state.get("format", state), state["levels"], state["stored_scale"])
        vars(self).update(state, format=format)

    @property
    def scale(self) -> Tensor:
        """What the levels are multiplied by. Scales of 8 bits or fewer come as float32."""
        if self.super_scale is not None:
            return _joined(self.format.scales, self.stored_scale, self.super_scale)
        return scales.join(self.stored_scale, self.tensor_scale)

    @property
    def minimum(self) -> Tensor | None:
        """What is then added to each group, if the format has minima."""
        if self.super_minimum is None:
            return self.stored_minimum
        return _joined(self.format.minima, self.stored_minimum, self.super_minimum)

    @property
    def bits(self) -> int:
        """The width of a code."""
        return code_bits(self.levels.shape[-1])

    @property
    def nbytes(self) -> int:
        """The size of the codes, scales, minima and levels together."""
        return sum(part.nbytes for part in parts_of(self).values())

    def codes(self) -> Tensor:
        """The index of each value's level: uint8, in the tensor's shape."""
        return ops.unpack(self.data, self.bits, math.prod(self.shape)).reshape(self.shape)

    def dequantize(self) -> Tensor:
        """What `fake_quantize` gives for the same arguments, bit for bit."""
        real, minimum = compute_dtype(self.dtype), self.minimum
        grid = self.levels, self.scale.to(real), self.format.granularity
        dtype = self.dtype if minimum is None else real
        values = ops.dequantize(self.data, *grid, self.shape, dtype)
        return ops.with_minima(values, self.format, minimum, self.dtype)

    def __repr__(self) -> str:
        return (
            f"PackedTensor(shape={tuple(self.shape)}, dtype={self.dtype}, bits={self.bits}, "
            f"{self.format.granularity}, nbytes={self.nbytes})"
        )


def quantize(
    x: Tensor,
    levels: Tensor | str,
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
        blocks = axis, group_size, scale_dtype
        return pack(x, *ops.resolve_grid(x, levels, scale, *blocks, rounding, generator))


def pack(x: Tensor, grid: Grid, seed: Tensor | None = None) -> PackedTensor:
    """The grid's scale, if it has one, is rounded already."""
    levels, scale, format, _ = grid
    rest = ops.above(x, format, minimum := ops.minima_of(x, format))
    rule, limit = (format.granularity, format.scales.dtype), torch.finfo(rest.dtype).max
    data, computed, non_finite = ops.quantize(rest, levels, scale, *rule, seed, limit)
    if not x.is_meta and non_finite:
        _require_finite("x", x)
    scale = computed if scale is None else scale
    _require_finite("scale", scale)
    return from_codes(data, Grid(levels.clone(), scale, format), minimum, x.shape, x.dtype)


def from_codes(
    data: Tensor, grid: Grid, minimum: Tensor | None, shape: Sequence[int], dtype: torch.dtype
) -> PackedTensor:
    """It puts scales and minima, which are rounded already, into their stored form."""
    levels, scale, format, _ = grid
    parts = {"codes": data, "levels": levels}
    parts |= _split("scale", format.scales, scale) | _split("minimum", format.minima, minimum)
    if (bits := code_bits(levels.shape[-1])) != format.codebook.bits:  # A fit may need fewer.
        format = format._replace(codebook=format.codebook._replace(bits=bits))
    return from_parts(parts, format, shape, dtype)


def from_parts(
    parts: Mapping[str, Any], format: Format, shape: Sequence[int], dtype: torch.dtype
) -> PackedTensor:
    fields: Any = {attribute: parts.get(name) for name, attribute in PARTS.items()}
    fields["axis"], fields["group_size"] = format.granularity
    return PackedTensor(**fields, shape=torch.Size(shape), dtype=dtype, format=format)


def parts_of(packed: PackedTensor) -> dict[str, Tensor]:
    parts = {name: getattr(packed, attribute) for name, attribute in PARTS.items()}
    return {name: part for name, part in parts.items() if part is not None}


def _split(name: str, rule: ScaleRule | None, values: Tensor | None) -> dict[str, Any]:
    if rule is None or values is None:
        return {}
    if rule.bits is None:
        return dict(zip((name, f"tensor_{name}"), scales.split(values, rule.dtype), strict=True))
    (integers, wide), (*rows, count) = rule.factors(values), values.shape
    data = ops.pack((integers - rule.least).byte(), rule.bits).view(*rows, count * rule.bits // 8)
    return {name: data, f"super_{name}": wide.view(*rows, count // rule.span)}


def _joined(rule: Any, data: Any, wide: Tensor) -> Tensor:
    integers = ops.unpack(data.flatten(), rule.bits, wide.numel() * rule.span).float() + rule.least
    return rule.product(integers, wide).view(*wide.shape[:-1], wide.shape[-1] * rule.span)


def validate(packed: PackedTensor) -> None:
    """Checks a packed tensor that came from outside, before any kernel reads it."""
    checks.one_of("dtype", packed.dtype, checks.FLOAT_DTYPES)
    checks.one_of("the scale's dtype", packed.stored_scale.dtype, _STORED_SCALES)
    if (packed.stored_scale.dtype is scales.E4M3) != (packed.tensor_scale is not None):
        raise ValueError("scales of float8_e4m3fn, and no others, have a tensor_scale")
    if packed.tensor_scale is not None:
        checks.float_tensor("tensor_scale", packed.tensor_scale)
        if packed.tensor_scale.dim():
            raise ValueError(f"tensor_scale has the shape {tuple(packed.tensor_scale.shape)}")
    if checks.table(packed.levels) is not packed.levels:
        raise TypeError(f"levels must be float32, got {packed.levels.dtype}")
    blocks = packed.format.granularity.of(packed.shape)
    if not packed.format.is_native:
        _validate_groups(packed, blocks)
    blocks.check(packed.levels.shape, packed.scale.shape)
    ops.check_packed(packed.data, packed.bits, math.prod(packed.shape))
    _require_finite("scale", packed.scale)
    count = packed.levels.shape[-1]
    has_spare_codes = count < 2**packed.bits
    if has_spare_codes and packed.data.numel() and (top := int(packed.codes().max())) >= count:
        raise ValueError(f"the code {top} has no level in a table of {count}")


def _validate_groups(packed: PackedTensor, blocks: Blocks) -> None:
    format, parts, (*rows, count) = packed.format, parts_of(packed), blocks.scale_shape
    format.check(packed.shape)
    for name, rule in (("scale", format.scales), ("minimum", format.minima)):
        if rule is None:
            continue
        forms = {name: (rule.dtype, (*rows, count // rule.span))}
        if rule.bits is not None:
            forms[f"super_{name}"] = forms[name]
            forms[name] = torch.uint8, (*rows, count * rule.bits // 8)
        for key, form in forms.items():
            if (found := (parts[key].dtype, tuple(parts[key].shape))) != form:
                raise ValueError(f"{key} must have the type and shape {form}, got {found}")
        _require_finite(name, getattr(packed, name))


def _require_finite(name: str, x: Tensor) -> None:
    # A sum is the cheapest pass that any NaN or infinity spoils. It may also merely overflow.
    if x.is_meta or math.isfinite(x.detach().sum(dtype=compute_dtype(x.dtype))):
        return
    wrong = (~x.isfinite()).nonzero()
    if len(wrong):
        index = tuple(wrong[0].tolist())
        raise ValueError(
            f"cannot pack non-finite values: {name} has {len(wrong)}, "
            f"the first being {x[index].item()} at {index}"
        )
