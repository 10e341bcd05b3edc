"""Packs one weight: as it was trained, as its observer fits it, or with error feedback."""

from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import scales
from nuq_observers._kernels.blocks import Blocks, code_bits
from nuq_observers._kernels.reference import all_ordinary, hadamard, is_ordinary
from nuq_observers.fit import feedback
from nuq_observers.flows import config, uniform
from nuq_observers.nn.kinds import weight_view
from nuq_observers.nn.layers import WeightView
from nuq_observers.nn.packed import PackedWeight
from nuq_observers.observers.base import NonUniformObserverBase, quantizer_of
from nuq_observers.observers.grid import Grid
from nuq_observers.observers.weights import WeightQuantizer
from nuq_observers.packed import PackedTensor, quantize
from nuq_observers.qat import FakeQuantize, grid_of, shipped


def pack_trained(layer: Any, key: str, weight: Tensor, trained: Any) -> PackedWeight:
    view = _checked_view(layer, key, weight)
    if not isinstance(trained, FakeQuantize):
        return PackedWeight(uniform.pack(view.to_matrix(weight), trained), view, "torch.ao, QAT")
    method = _method(trained.activation_post_process, "QAT")
    return PackedWeight(_round(*shipped(trained, view.to_matrix(weight))), view, method)


def pack_fitted(
    layer: Any, key: str, weight: Tensor, constructor: Any, energy: Tensor | None = None
) -> PackedWeight:
    """`energy` is (groups, columns): the sum of squares of what each column multiplies."""
    view = _checked_view(layer, key, weight)
    matrix = view.to_matrix(weight)
    if config.observer_of(built := constructor()) is None:
        observer = getattr(built, "activation_post_process", built).to(matrix.device)
        observer(matrix)
        return PackedWeight(uniform.pack(matrix, observer), view, "torch.ao")
    importance = feedback.damped(energy) if energy is not None and energy.any() else None
    observer = _fitted_observer(constructor, matrix, importance)
    method = _method(observer, None if importance is None else "calibrated")
    return PackedWeight(_round(matrix, grid_of(observer)), view, method)


def pack_with_feedback(layer: Any, hessian: feedback.Hessian, rotation: int) -> PackedWeight:
    """`hessian` is of inputs that have been rotated alike."""
    view = _checked_view(layer, "weight", layer.weight)
    matrix = view.to_matrix(layer.weight.detach())
    grouped = hadamard(matrix.float(), rotation).unflatten(0, (len(hessian.order), -1))
    # Pruned weights stay pruned, and dead channels dead.
    zeros = grouped.flatten(0, 1) == 0
    target = hessian.corrected(grouped).masked_fill(zeros.view(grouped.shape), 0)
    observer = _fitted_observer(
        layer.qconfig.weight, target.flatten(0, 1), hessian.residual_importance()
    )
    levels, scale = observer.calculate_levels()
    assert scale is not None
    blocks = Blocks(matrix.shape, observer.axis, observer.group_size)
    per_column = blocks.axis == 1 and blocks.group_size is None
    if levels.dim() == 2 and blocks.axis != 0:
        raise ValueError("error feedback takes a table for each output channel: use axis=0")
    # Scales under a tensor's scale cannot move one at a time.
    refits = (
        quantizer_of(observer).spec.clip == "mse"
        and not per_column
        and observer.scale_dtype is not scales.E4M3
    )
    keeps_zeros = zeros.any() and (levels == 0).any(-1).all()
    grid = feedback.Grid(
        levels, scale, blocks, observer.scale_dtype, refits, zeros if keeps_zeros else None
    )
    codes, scale = feedback.round_with_feedback(target, hessian, grid)

    data = ops.pack(codes, code_bits(levels.shape[-1]))
    scale, unit = scales.split(
        scale.double() if matrix.dtype is torch.float64 else scale, observer.scale_dtype
    )
    packed = PackedTensor(
        data, levels, scale, matrix.shape, matrix.dtype, observer.axis, observer.group_size, unit
    )
    return PackedWeight(
        packed, view, _method(observer, "error feedback" + ", rotated" * (rotation > 1)), rotation
    )


def _checked_view(layer: Any, key: str, weight: Tensor) -> WeightView:
    if weight.is_meta:
        raise ValueError(f"{key} is on the meta device, and has no values")
    if not all_ordinary(weight):
        index = tuple((~is_ordinary(weight)).nonzero()[0].tolist())
        raise ValueError(f"{key} has a non-finite or mask value, {weight[index].item()} at {index}")
    return weight_view(layer, weight)


def _fitted_observer(
    constructor: Any, matrix: Tensor, importance: Tensor | None
) -> NonUniformObserverBase:
    observer = config.build(constructor, "weight", None, qat=False)
    assert isinstance(observer, NonUniformObserverBase)
    if importance is not None:
        importance = (importance / importance.max()).float().to(matrix.device)
        importance = (
            importance[:, None].expand(-1, len(matrix) // len(importance), -1).flatten(0, 1)
        )
    quantizer = quantizer_of(observer)
    assert isinstance(quantizer, WeightQuantizer)
    quantizer.observe(matrix, importance)
    return observer


def _round(matrix: Tensor, grid: Grid) -> PackedTensor:
    scale = grid.scale.to(matrix.device) if isinstance(grid.scale, Tensor) else grid.scale
    options: Any = {name: getattr(grid, name) for name in ("axis", "group_size", "scale_dtype")}
    return quantize(matrix, grid.levels, scale, **options)


def _method(observer: NonUniformObserverBase, how: str | None) -> str:
    return ", ".join(filter(None, [type(observer).__name__.removesuffix("Observer"), how]))
