"""Writes a converted model as a Core ML package, whose weights are its codes, tables and scales.

coremltools can take tables from a float model's buffers, but then searches for each code again. So
each weight is traced as one operator of ours, which becomes Core ML's look-up and scaling.
"""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from nuq_observers._support import extras
from nuq_observers.formats import scales
from nuq_observers.nn import ActivationQuantizer, forwards
from nuq_observers.nn.kinds import kind_of
from nuq_observers.nn.layers import WeightView
from nuq_observers.nn.packed import all_packed_weights, packed_weights, require_packed
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.nn.replicas import copy_sharing, unwrapped
from nuq_observers.packed import parts_of
from nuq_observers.storage import files

_SUFFIX, _MANIFEST = ".mlpackage", "Manifest.json"
_WIDTHS = 1, 2, 3, 4, 6, 8  # Of Core ML's codes.
_OPERATOR = "nuq_coreml::weight"


def export_coreml(model: nn.Module, example: Any, path: files.AnyPath, **options: Any) -> None:
    """Writes a Core ML package for iOS and macOS 26, or later. No weight gets another code.

    Core ML computes in float16 by default, and tables and scales are then rounded to that. With
    ``compute_precision=coremltools.precision.FLOAT32`` the weights are the model's, bit for bit.

    Args:
        model: a converted model whose activations are float. It is exported as in `eval()`.
        example: a tensor, a tuple of arguments or a dict of keywords. It sets the inputs' shapes.
        path: a name that ends in ``.mlpackage``. The package appears whole or not at all.
        **options: those of `coremltools.convert`.
    """
    require_packed("model", model := unwrapped(model))
    _check_path(Path(path))
    _check_model(model)
    with extras.required("coremltools", "coreml"):
        import coremltools

    _register_operator()
    twin = copy_sharing(model).to("cpu", torch.float32).eval()
    for weight in all_packed_weights(twin):
        _Palette.take_over(weight)
    inputs = ((), dict(example)) if isinstance(example, Mapping) else (example, {})
    args, kwargs = pytree.tree_map_only(Tensor, _as_input, inputs)
    program = torch.export.export(twin, args if isinstance(args, tuple) else (args,), kwargs)
    defaults = {"minimum_deployment_target": coremltools.target.iOS26, "skip_model_load": True}
    package = coremltools.convert(program.run_decompositions({}), **defaults | options)
    with files.replacing_files(path, [_MANIFEST]) as partial:
        package.save(str(staged := partial / f"model{_SUFFIX}"))
        for entry in list(staged.iterdir()):
            entry.rename(partial / entry.name)
        staged.rmdir()


def _as_input(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)


def _check_path(path: Path) -> None:
    if path.suffix != _SUFFIX:
        raise ValueError(f"the name of a Core ML package must end in {_SUFFIX}, got {path}")
    if not path.exists():
        files.check_target(path)
    elif not (path / _MANIFEST).is_file():
        raise FileExistsError(f"cannot save to {path}: it exists, and is no Core ML package")


def _check_model(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, ActivationQuantizer):
            raise ValueError(
                f"Core ML cannot hold the quantized activation {name!r}: quantize weights alone, "
                "as with nuq.qconfig(nuq.OptimalObserver.with_args(axis=0))"
            )
    for name, layer in model.named_modules():
        for weight in packed_weights(layer).values():
            if fault := _fault(layer, weight):
                raise ValueError(f"Core ML cannot hold {name!r}: {fault}")


def _fault(layer: nn.Module, weight: PackedWeight) -> str | None:
    matrix, kernel = weight.matrix, math.prod(weight.view.shape[2:])
    blocks = matrix.format.granularity.of(matrix.shape)
    if weight.codes.is_meta:
        return "it is offloaded, or on the meta device"
    if kind_of(layer).is_stack or isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return "it takes no tables for recurrent layers or experts. Name the layer in skip="
    if matrix.format.minima is not None:
        return "its format has minima"
    if blocks.axis == 1:
        return "it has scales for its columns, and not for its rows. Use axis=0"
    if blocks.has_groups and (blocks.row % blocks.run or blocks.run % kernel):
        return (
            f"its groups of {blocks.run} weights do not divide its {blocks.row // kernel} input "
            "channels evenly. Use axis=0 without group_size"
        )
    return None


class _Palette(PackedWeight):
    """Its buffers are the arguments of Core ML's operators."""

    indices: Tensor
    table: Tensor
    factors: Tensor

    @classmethod
    def take_over(cls, weight: PackedWeight) -> None:
        matrix, view = weight.matrix, weight.view
        levels, scale = torch.atleast_2d(matrix.levels), matrix.scale.float()
        # With levels of about one, a scale is as large as its weights, and float16 holds it.
        unit = scales.power_below(levels.abs().max())
        size = 2 ** next(width for width in _WIDTHS if width >= matrix.bits)
        table = F.pad(levels / unit, (0, size - levels.shape[1]))
        scale = scale.reshape(len(scale) if scale.numel() > 1 else 1, -1) * unit
        columns = [_for_blocks(column, view) for column in table.split(1, 1)]
        for name in parts_of(matrix):
            delattr(weight, name)
        weight.register_buffer("indices", view.from_matrix(matrix.codes()))
        weight.register_buffer("table", torch.stack(columns, -1)[..., None])
        weight.register_buffer("factors", _for_blocks(scale, view))
        weight.register_buffer("rotation", None)
        if weight.column_scale is not None:
            weight.column_scale = weight.column_scale.float()
        forwards.change_class(weight, cls)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        if not self.basis.steps:
            return self._stored()
        return self.view.from_matrix(self.basis.out_of(self.view.to_matrix(self._stored())))

    def linear(self, x: Tensor, bias: Tensor | None, rows: slice | None = None) -> Tensor:
        matrix = self.view.to_matrix(self._stored())
        return F.linear(self.basis.inputs(x), matrix if rows is None else matrix[rows], bias)

    def rows(self, indices: Tensor) -> Tensor:
        return self.basis.out_of(F.embedding(indices, self._stored()))

    def _stored(self) -> Tensor:
        return torch.ops.nuq_coreml.weight(self.indices, self.table, self.factors)


def _for_blocks(values: Tensor, view: WeightView) -> Tensor:
    """From a matrix with a value for each block of the weight's matrix, to the weight's layout."""
    (rows, count), kernel = values.shape, (1,) * (len(view.shape) - 2)
    groups = view.transposed_groups and min(view.transposed_groups, rows)
    sides = (groups * count, rows // groups) if groups else (rows, count)
    return WeightView((*sides, *kernel), groups).from_matrix(values)


@functools.cache
def _register_operator() -> None:
    from coremltools.converters.mil import Builder, register_torch_op
    from coremltools.converters.mil.mil import types

    def nuq_weight(context: Any, node: Any) -> None:
        indices, table, scale = (context[name].val for name in node.inputs)
        kind = types.string_to_builtin(f"uint{table.shape[-2].bit_length() - 1}")
        codes = indices.astype(types.nptype_from_builtin(kind))
        levels = Builder.constexpr_lut_to_dense(indices=codes, lut=table)
        context.add(
            Builder.constexpr_blockwise_shift_scale(data=levels, scale=scale, name=node.name)
        )

    torch.library.define(_OPERATOR, "(Tensor indices, Tensor table, Tensor scale) -> Tensor")
    torch.library.register_fake(_OPERATOR, lambda codes, table, _: table.new_empty(codes.shape))
    register_torch_op(nuq_weight, torch_alias=[_OPERATOR, _OPERATOR.replace("::", ".")])
