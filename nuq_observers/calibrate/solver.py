"""Turns a layer's inputs into Hessians, and those into its packed weights."""

import collections
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nuq_observers._support import ranks
from nuq_observers.calibrate.curvature import Curvature
from nuq_observers.calibrate.driver import Call, Stop
from nuq_observers.calibrate.moments import ROWS, DenseMoments, Inputs, Moments, is_wide, wanted
from nuq_observers.calibrate.recipe import Recipe
from nuq_observers.calibrate.rounding import pack_experts, pack_weight
from nuq_observers.fit.feedback import Hessian
from nuq_observers.fit.precision import full_float32
from nuq_observers.model.equalizing import folded_weight
from nuq_observers.nn import inputs
from nuq_observers.nn.basis import Basis, column_scale, rotation_width
from nuq_observers.nn.history import COLUMN_SCALES
from nuq_observers.nn.kinds import experts, kind_of, weight_view
from nuq_observers.nn.packed_weight import PackedWeight

# The bytes that the solver holds at its peak, for each element of a Hessian, of the matrix that it
# rounds, of a whole stack of experts, and of one batch's rows.
_SQUARE_BYTES, _MATRIX_BYTES, _STACK_BYTES, _ROW_BYTES = 22, 44, 12, 16
_SHARED_BYTES = 4  # For each element of the moments that the next layer may use too.


def bytes_for_weights(layer: Any) -> int:
    needs = []
    for key, (groups, columns) in inputs.input_shapes(layer).items():
        size, at_once = getattr(layer, key).numel(), 1 if kind_of(layer).is_stack else groups
        solving = _SQUARE_BYTES * at_once * columns**2 + _MATRIX_BYTES * size * at_once // groups
        is_shared = kind_of(layer).is_dense and not is_wide((size // columns, columns))
        solving += _SHARED_BYTES * columns**2 * is_shared
        needs.append(solving + _STACK_BYTES * size * kind_of(layer).is_stack)
    return max(needs)


def bytes_for_rows(layer: Any, x: Tensor) -> int:
    """What it takes to add one batch to the Hessian."""
    kind = kind_of(layer)
    groups, columns = max(inputs.input_shapes(layer).values())
    if kind.is_stack:
        kind, groups = ROWS, 1
    return _ROW_BYTES * min(kind.sample_count(layer, x), wanted(kind, columns)) * groups * columns


class Solver:
    """Layers with the very same inputs, such as q, k and v, share what is measured of those.

    Args:
        dtype: that of the large products of a Linear whose input is not rounded.
        is_text: whether the batches are tokens. A layer with a rounded input has its own damping.
    """

    def __init__(
        self,
        recipe: Recipe,
        curvatures: dict[str, Curvature],
        gains: dict[str, Tensor],
        dtype: torch.dtype = torch.float32,
        is_text: bool = False,
    ) -> None:
        self.rotates, self.curvatures, self.gains = recipe.rotates, curvatures, gains
        self.scales_columns, self.dtype = COLUMN_SCALES in recipe.steps, dtype
        self.is_text = is_text
        self._marks: list[tuple[weakref.ref[Tensor], int]] = []
        self._shared: DenseMoments | None = None

    @full_float32()
    def solve(
        self, stop: Stop, own: dict[str, Tensor], constructor: Any
    ) -> dict[str, PackedWeight]:
        """`own` has the layer's float weights."""
        layer, kind = stop.layer, kind_of(stop.layer)
        if kind.is_stack:
            self.forget()
            return self._solve_experts(stop, own, constructor)
        weight = folded_weight(layer, own["weight"], stop.units)
        matrix = weight_view(layer, weight).to_matrix(weight)
        both = [(plain.x, quantized.x) for plain, quantized in stop.calls]
        if kind.is_dense and not stop.rounds_input:
            dense = self._dense_moments(stop.name, both, matrix)
            basis = self.basis(weight, matrix, dense.energy())
            hessian = dense.hessian(matrix, basis)
            del dense
        else:
            self.forget()
            # A transformer's norms restore the signal's power, and a few huge tokens would set it.
            kept = matrix if stop.rounds_input and not kind.is_dense else None
            shape = inputs.input_shapes(layer)["weight"]
            moments = Moments.of(kind, layer, both, shape, weight.device, stop.units, kept)
            energy = moments.own[0].diagonal()
            basis = self.basis(weight, matrix, energy) if kind.is_dense else Basis()
            hessian = moments.hessian(basis)
        del matrix
        known = hessian, basis, self.curvatures.pop(stop.name, None), self.gains.get(stop.name)
        return {"weight": pack_weight(layer, weight, constructor, *known)}

    def basis(self, weight: Tensor, matrix: Tensor, energy: Tensor) -> Basis:
        """For a Linear."""
        rotation = rotation_width(matrix.shape[1]) if self.rotates(weight) else 1
        return Basis(rotation, column_scale(matrix, energy) if self.scales_columns else None)

    def forget(self) -> None:
        self._marks, self._shared = [], None

    def _dense_moments(self, name: str, both: Inputs, matrix: Tensor) -> DenseMoments:
        has_versions, old = not any(x.is_inference() for _, x in both), self._marks
        self._marks = [(weakref.ref(x), x._version) for _, x in both if has_versions]
        same = len(old) == len(self._marks) > 0 and all(
            x() is y() and version == other
            for (x, version), (y, other) in zip(old, self._marks, strict=True)
        )
        if self._shared is not None and all(ranks.gather(name, same)):
            return self._shared
        self._shared = None  # Two must never be held at once.
        moments = DenseMoments(both, matrix, self.dtype, self.is_text)
        self._shared = moments if moments.is_shareable else None
        return moments

    def _solve_experts(
        self, stop: Stop, own: dict[str, Tensor], constructor: Any
    ) -> dict[str, PackedWeight]:
        """They share their column scales. Their last products share the layer's curvature."""
        packed: dict[str, PackedWeight] = {}
        for key, weight in own.items():
            rows = _expert_inputs(stop, key, {name: w.dequantize() for name, w in packed.items()})
            energy, basis = _energy(rows, *inputs.input_shapes(stop.layer)[key]), Basis()
            if self.scales_columns:
                matrix = weight_view(stop.layer, weight).to_matrix(weight)
                basis = Basis(1, columns := column_scale(matrix, energy.sums.sum(0)))
                energy = energy._replace(sums=energy.sums * columns.cpu().double().square())
                del matrix
            curvature = self.curvatures.pop(stop.name, None) if key == experts.DOWN else None
            is_text = self.is_text and not stop.rounds_input
            hessians = _expert_hessians(rows, energy, basis, weight.device, is_text)
            known = energy, hessians, basis, curvature
            packed[key] = pack_experts(stop.layer, key, weight, constructor, *known)
        return packed


def _energy(rows: dict[int, Inputs], count: int, columns: int) -> inputs.Energy:
    sums = torch.zeros(count, columns + 1, dtype=torch.float64, device="cpu")
    for expert, both in rows.items():
        for _, x in both:
            inputs.add_rows(inputs.Energy(sums[:, :-1], sums[:, -1]), expert, x)
    sums = torch.stack(ranks.gather("the experts' inputs", sums)).sum(0)
    return inputs.Energy(sums[:, :-1], sums[:, -1])


def _expert_hessians(
    rows: dict[int, Inputs],
    energy: inputs.Energy,
    basis: Basis,
    device: torch.device,
    is_text: bool,
) -> Iterator[Hessian | None]:
    for expert, sums in enumerate(energy.sums):
        both, shape = rows.pop(expert, []), (1, len(sums))
        yield (
            Moments.of(ROWS, None, both, shape, device).hessian(basis, is_text)
            if sums.any()
            else None
        )


def _expert_inputs(stop: Stop, key: str, rounded: dict[str, Tensor]) -> dict[int, Inputs]:
    """Both models' tokens take the quantized one's route, so that their rows can be compared."""

    def rows_of(call: Call, x: Tensor, replaced: dict[str, Tensor]) -> list[tuple[int, Tensor]]:
        found: list[tuple[int, Tensor]] = []
        args = [x if value is call.x else value for value in call.args]
        kwargs = {name: x if value is call.x else value for name, value in call.kwargs.items()}

        def see(name: str, expert: int, rows: Tensor) -> None:
            if name == key:
                found.append((expert, rows))

        experts.show_inputs(stop.layer, args, kwargs, see, replaced)
        return found

    by_expert: dict[int, Inputs] = collections.defaultdict(list)
    for plain, quantized in stop.calls:
        ours = rows_of(quantized, quantized.x, rounded)
        comparable = plain is not quantized and plain.x.shape == quantized.x.shape
        theirs = rows_of(quantized, plain.x, {}) if comparable else ours
        if [(e, rows.shape) for e, rows in theirs] != [(e, rows.shape) for e, rows in ours]:
            theirs = ours  # The layer does its own routing.
        for (expert, rows), (_, exact) in zip(ours, theirs, strict=True):
            if not (used := rows.any(1)).all():  # Dense routing gives the other tokens as zeros.
                rows, exact = rows[used], exact.where(exact.any(1, True), rows)[used]
            if len(rows):
                by_expert[expert].append((exact, rows))
    return by_expert
