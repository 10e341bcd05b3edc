"""Packs one weight: as it was trained, or as its observer fits it."""

from typing import Any

from torch import Tensor

from nuq_observers._kernels.reference import all_ordinary, is_ordinary
from nuq_observers.fit import feedback
from nuq_observers.formats import Grid, compute_dtype
from nuq_observers.model import config
from nuq_observers.nn.basis import Basis, column_scale
from nuq_observers.nn.history import CALIBRATION, QAT, History
from nuq_observers.nn.inputs import Energy
from nuq_observers.nn.kinds import kind_of, weight_view
from nuq_observers.nn.layers import WeightView
from nuq_observers.nn.names import list_names
from nuq_observers.nn.packed_weight import PackedWeight
from nuq_observers.observers import uniform
from nuq_observers.observers.base import NonUniformObserverBase, quantizer_of
from nuq_observers.observers.placement import is_pruned
from nuq_observers.observers.weights import WeightQuantizer
from nuq_observers.packed import PackedTensor, pack
from nuq_observers.qat import FakeQuantize, basis_of, grid_of, shipped

_LEAST_SHARE = 1e-8
_FEW_SAMPLES = 4  # With this many, an expert's inputs count as much as their typical size.


def pack_trained(layer: Any, key: str, weight: Tensor, trained: Any) -> PackedWeight:
    view = checked_view(layer, key, weight)
    matrix = view.to_matrix(weight)
    if not isinstance(trained, FakeQuantize):
        return PackedWeight(uniform.pack(matrix, trained), view, History.of("torch.ao", QAT))
    basis = basis_of(trained)
    made = history(trained.activation_post_process, QAT, *basis.steps)
    return PackedWeight(rounded(*shipped(trained, matrix)), view, made, basis)


def pack_fitted(
    layer: Any,
    key: str,
    weight: Tensor,
    constructor: Any,
    energy: Energy | None = None,
    scales_columns: bool = False,
    gains: Tensor | None = None,
) -> PackedWeight:
    view = checked_view(layer, key, weight)
    matrix = view.to_matrix(weight)
    if config.observer_of(built := constructor()) is None:
        observer = getattr(built, "activation_post_process", built).to(matrix.device)
        observer(matrix)
        packed = PackedWeight(uniform.pack(matrix, observer), view, History("torch.ao"))
        return with_zeros_of(weight, packed)
    importance, basis = importance_of(energy), Basis()
    if scales_columns and (kind_of(layer).is_dense or kind_of(layer).is_stack):
        columns = column_scale(matrix, None if importance is None else importance.sum(0))
        basis = Basis(1, columns)
        matrix = basis.into(matrix)
        importance = None if importance is None else importance * columns.cpu().double().square()
    observer = fitted_observer(constructor, matrix, importance, gains)
    steps = [CALIBRATION] * (importance is not None) + basis.steps
    made = history(observer, *steps, energy=None if importance is None else energy)
    packed = PackedWeight(rounded(matrix, grid_for(observer, matrix)), view, made, basis)
    return with_zeros_of(weight, packed)


def with_zeros_of(weight: Tensor, packed: PackedWeight) -> PackedWeight:
    """`packed`, unless it has lost the zeros of a pruned `weight`."""
    if is_pruned(matrix := packed.view.to_matrix(weight)):
        lost = int(packed.view.to_matrix(packed.dequantize())[matrix == 0].count_nonzero())
        if lost:
            raise ValueError(
                f"its weight is pruned, and this format would make {lost:,} of its zeros nonzero. "
                "Choose one with a level at zero and without minima, such as OptimalObserver, "
                "NF4 or GGUF's q4_0, or leave the layer float."
            )
    return packed


def require_zeros_kept(path: str, layer: Any, key: str, constructor: Any) -> None:
    """For QAT, before any time is spent on it."""
    weight = getattr(layer, key).detach()
    has_values = not weight.is_meta and weight.any()  # A layer may start from zero.
    if has_values and is_pruned(weight_view(layer, weight).to_matrix(weight)):
        try:
            pack_fitted(layer, key, weight, constructor)
        except ValueError as error:
            raise ValueError(f"cannot prepare layer {path!r}: {error}") from None


def importance_of(energy: Energy | None) -> Tensor | None:
    if energy is None or not energy.sums.any():
        return None
    doubt = 0.0 if energy.samples is None else _FEW_SAMPLES / energy.samples[:, None].clamp(min=1)
    return feedback.damped(energy.sums, doubt)


def _scarce_experts(energy: Energy | None) -> str:
    if energy is None or energy.samples is None:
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


def checked_view(layer: Any, key: str, weight: Tensor) -> WeightView:
    if weight.is_meta:
        raise ValueError(f"{key} is on the meta device, and has no values")
    if not all_ordinary(weight):
        index = tuple((~is_ordinary(weight)).nonzero()[0].tolist())
        raise ValueError(f"{key} has a non-finite or mask value, {weight[index].item()} at {index}")
    return weight_view(layer, weight)


def fitted_observer(
    constructor: Any, matrix: Tensor, importance: Tensor | None, gains: Tensor | None = None
) -> NonUniformObserverBase:
    """`importance` is that of the columns, and `gains` are those of a BatchNorm on the rows."""
    has_data = importance is not None
    observer = config.build(constructor, "weight", None, qat=False)
    assert isinstance(observer, NonUniformObserverBase)
    if importance is not None:
        importance = (importance / importance.max()).float().to(matrix.device)
        rows = len(matrix) // len(importance)
        importance = importance[:, None].expand(-1, rows, -1).flatten(0, 1)
    if gains is not None:
        # A row without any say would get no scale.
        shares = (gains / gains.abs().max()).square().clamp(min=_LEAST_SHARE).float()
        shares = shares.to(matrix.device)[:, None].expand_as(matrix)
        importance = shares if importance is None else importance * shares
    quantizer = quantizer_of(observer)
    assert isinstance(quantizer, WeightQuantizer)
    quantizer.observe(matrix, importance, has_data)
    return observer


def grid_for(observer: NonUniformObserverBase, matrix: Tensor) -> Grid:
    """A fit may overlook pruned zeros that all lie in groups with small scales."""
    levels = (grid := grid_of(observer)).levels
    if not (grid.format.codebook.is_free and is_pruned(matrix)):
        return grid
    nearest = levels.gather(-1, levels.abs().argmin(-1, keepdim=True))
    return grid._replace(levels=levels.masked_fill(levels == nearest, 0))


def rounded(matrix: Tensor, grid: Grid) -> PackedTensor:
    assert grid.scale is not None
    scale = grid.scale.to(matrix.device, compute_dtype(matrix.dtype))
    scale = grid.format.scales.round_through(scale)
    return pack(matrix, Grid(grid.levels.to(matrix.device), scale, grid.format))


def history(observer: NonUniformObserverBase, *steps: str, energy: Energy | None = None) -> History:
    name = type(observer).__name__.removesuffix("Observer")
    name += ", integer levels" * (quantizer_of(observer).spec.level_bits is not None)
    return History.of(name, *steps, note=_scarce_experts(energy))
