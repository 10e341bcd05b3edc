"""Packs one weight: as it was trained, as its observer fits it, or by GPTQ."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from nuq_observers import ops
from nuq_observers._kernels import scales
from nuq_observers._kernels.blocks import Blocks, code_bits
from nuq_observers._kernels.reference import all_ordinary, is_ordinary
from nuq_observers.fit import feedback, two_sided
from nuq_observers.flows import config, uniform
from nuq_observers.flows.curvature import Curvature
from nuq_observers.nn.basis import Basis, column_scale
from nuq_observers.nn.inputs import Energy
from nuq_observers.nn.kinds import kind_of, weight_view
from nuq_observers.nn.layers import WeightView
from nuq_observers.nn.names import list_names
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.observers.base import NonUniformObserverBase, quantizer_of
from nuq_observers.observers.grid import Grid
from nuq_observers.observers.weights import WeightQuantizer
from nuq_observers.packed import PackedTensor, quantize
from nuq_observers.qat import FakeQuantize, basis_of, grid_of, shipped

_FEW_SAMPLES = 4  # With this many, an expert's inputs count as much as their typical size.


def pack_trained(layer: Any, key: str, weight: Tensor, trained: Any) -> PackedWeight:
    view = _checked_view(layer, key, weight)
    if not isinstance(trained, FakeQuantize):
        return PackedWeight(uniform.pack(view.to_matrix(weight), trained), view, "torch.ao, QAT")
    basis = basis_of(trained)
    method = _method(trained.activation_post_process, "QAT", *basis.words)
    return PackedWeight(_round(*shipped(trained, view.to_matrix(weight))), view, method, basis)


def pack_fitted(
    layer: Any,
    key: str,
    weight: Tensor,
    constructor: Any,
    energy: Energy | None = None,
    scales_columns: bool = False,
) -> PackedWeight:
    view = _checked_view(layer, key, weight)
    matrix = view.to_matrix(weight)
    if config.observer_of(built := constructor()) is None:
        observer = getattr(built, "activation_post_process", built).to(matrix.device)
        observer(matrix)
        return PackedWeight(uniform.pack(matrix, observer), view, "torch.ao")
    importance, basis = _importance(energy), Basis()
    if scales_columns and kind_of(layer).is_dense:
        basis = Basis(
            1, columns := column_scale(matrix, None if importance is None else importance[0])
        )
        matrix = basis.into(matrix)
        importance = None if importance is None else importance * columns.cpu().double().square()
    observer = _fitted_observer(constructor, matrix, importance)
    method = _method(observer, *["calibrated"] * (importance is not None), *basis.words)
    packed = PackedWeight(_round(matrix, grid_of(observer)), view, method, basis)
    if energy is not None and importance is not None:
        packed.note = _scarce_experts(energy)
    return packed


def pack_with_feedback(
    layer: Any,
    weight: Tensor,
    constructor: Any,
    hessian: feedback.Hessian,
    basis: Basis,
    curvature: Curvature | None,
) -> PackedWeight:
    """`hessian` is of the inputs in `basis`."""
    view = _checked_view(layer, "weight", weight)
    matrix = view.to_matrix(weight)
    target, zeros = _target(basis.into(matrix.float()), hessian)
    observer = _fitted_observer(constructor, target.flatten(0, 1), hessian.residual_importance())
    grid = _grid(observer, matrix.shape, zeros)
    if curvature is None:
        codes, scale = feedback.round_with_feedback(target, hessian, grid)
    else:
        bands, samples = curvature.bands, curvature.samples
        codes, scale = two_sided.round_for_output(target[0], hessian, grid, bands, samples)
    how = "error feedback" if curvature is None else "output-aware"
    packed = _packed(codes, scale, grid, matrix.dtype)
    return PackedWeight(packed, view, _method(observer, how, *basis.words), basis)


def pack_experts(
    layer: Any,
    key: str,
    weight: Tensor,
    constructor: Any,
    energy: Energy,
    hessians: Iterable[feedback.Hessian | None],
) -> PackedWeight:
    """The experts share their levels. One without a Hessian is rounded to the nearest of them."""
    view = _checked_view(layer, key, weight)
    matrix = view.to_matrix(weight)
    observer = _fitted_observer(constructor, matrix, _importance(energy))
    whole = _grid(observer, matrix.shape, None)
    codes, scale = _round(matrix, grid_of(observer)).codes(), whole.scale.clone()
    blocks = whole.blocks
    refits = whole.refits_scale and not blocks.is_whole
    for expert, hessian in enumerate(hessians):
        if hessian is not None:
            target, zeros = _target(matrix[rows := view.rows_of(expert)].float(), hessian)
            levels, own = blocks.of_rows(whole.levels, scale, rows)
            part = Blocks(zeros.shape, blocks.axis, blocks.group_size)
            grid = feedback.Codebook(
                levels, own, part, whole.scale_dtype, refits, _kept(zeros, levels)
            )
            codes[rows], refitted = feedback.round_with_feedback(target, hessian, grid)
            own.copy_(refitted)
        del hessian
    method = _method(observer, "error feedback")
    packed = PackedWeight(_packed(codes, scale, whole, matrix.dtype), view, method)
    packed.note = _scarce_experts(energy)
    return packed


def _importance(energy: Energy | None) -> Tensor | None:
    if energy is None or not energy.sums.any():
        return None
    doubt = 0.0 if energy.samples is None else _FEW_SAMPLES / energy.samples[:, None].clamp(min=1)
    return feedback.damped(energy.sums, doubt)


def _scarce_experts(energy: Energy) -> str:
    if energy.samples is None:
        return ""
    count, columns = energy.sums.shape
    samples = list(enumerate(energy.samples.tolist()))
    never, rarely = [i for i, n in samples if not n], [i for i, n in samples if 0 < n < columns]
    return "; ".join(
        f"{len(which)} of {count} experts {what}: {list_names(which)}"
        for which, what in (
            (never, "were never reached, and are fitted without data"),
            (rarely, f"got fewer than {columns} tokens, and rely less on them"),
        )
        if which
    )


def _target(matrix: Tensor, hessian: feedback.Hessian) -> tuple[Tensor, Tensor]:
    """What to round, by groups, and which weights are zero."""
    # Pruned weights stay pruned, and dead channels dead.
    grouped, zeros = matrix.unflatten(0, (len(hessian.order), -1)), matrix == 0
    return hessian.corrected(grouped).masked_fill(zeros.view(grouped.shape), 0), zeros


def _kept(zeros: Tensor | None, levels: Tensor) -> Tensor | None:
    return zeros if zeros is not None and zeros.any() and (levels == 0).any(-1).all() else None


def _grid(
    observer: NonUniformObserverBase, shape: torch.Size, zeros: Tensor | None
) -> feedback.Codebook:
    levels, scale = observer.calculate_levels()
    assert scale is not None
    blocks = Blocks(shape, observer.axis, observer.group_size)
    per_column = blocks.axis == 1 and blocks.group_size is None
    if levels.dim() == 2 and blocks.axis != 0:
        raise ValueError("GPTQ takes a table for each output channel: use axis=0")
    # Scales under a tensor's scale cannot move one at a time.
    refits = (
        quantizer_of(observer).spec.clip == "mse"
        and not per_column
        and observer.scale_dtype is not scales.E4M3
    )
    return feedback.Codebook(
        levels, scale, blocks, observer.scale_dtype, refits, _kept(zeros, levels)
    )


def _packed(
    codes: Tensor, scale: Tensor, grid: feedback.Codebook, dtype: torch.dtype
) -> PackedTensor:
    data = ops.pack(codes, code_bits(grid.levels.shape[-1]))
    scale, unit = scales.split(
        scale.double() if dtype is torch.float64 else scale, grid.scale_dtype
    )
    blocks = grid.blocks.axis, grid.blocks.group_size
    return PackedTensor(data, grid.levels, scale, codes.shape, dtype, *blocks, unit)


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


def _method(observer: NonUniformObserverBase, *how: str) -> str:
    integers = ["integer levels"] * (quantizer_of(observer).spec.level_bits is not None)
    return ", ".join([type(observer).__name__.removesuffix("Observer"), *integers, *how])
