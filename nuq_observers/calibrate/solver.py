"""Turns a layer's inputs into Hessians, and those into its packed weights."""

import collections
import math
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers._support import ranks
from nuq_observers.calibrate.curvature import Curvature
from nuq_observers.calibrate.driver import Call, Stop
from nuq_observers.calibrate.recipe import Recipe
from nuq_observers.calibrate.rounding import pack_experts, pack_weight
from nuq_observers.fit.feedback import Hessian
from nuq_observers.fit.precision import full_float32
from nuq_observers.model.equalizing import folded_weight
from nuq_observers.nn import equalization, inputs
from nuq_observers.nn.basis import Basis, column_scale, rotation_width
from nuq_observers.nn.equalization import Equalization
from nuq_observers.nn.history import COLUMN_SCALES
from nuq_observers.nn.kinds import Kind, experts, kind_of, linear, weight_view
from nuq_observers.nn.packed_weight import PackedWeight

# The float model's input and the quantized one's, for each batch.
Inputs = list[tuple[Tensor, Tensor]]

# More samples than this for each column of a weight would take time, and teach little.
_SAMPLES_PER_COLUMN = 32
_LEAST_SAMPLES = 4096
# A narrow convolution can afford more, and needs them, as neighbouring pixels are much alike.
_LEAST_VALUES, _MOST_PIXELS = 2**21, 2**15
# The bytes that the solver holds at its peak, for each element of a Hessian, of the matrix that it
# rounds, of a whole stack of experts, and of one batch's rows.
_SQUARE_BYTES, _MATRIX_BYTES, _STACK_BYTES, _ROW_BYTES = 22, 44, 12, 16
_ROWS = linear.Linear()


def bytes_for_weights(layer: Any) -> int:
    needs = []
    for key, (groups, columns) in inputs.input_shapes(layer).items():
        size, at_once = getattr(layer, key).numel(), 1 if kind_of(layer).is_stack else groups
        solving = _SQUARE_BYTES * at_once * columns**2 + _MATRIX_BYTES * size * at_once // groups
        needs.append(solving + _STACK_BYTES * size * kind_of(layer).is_stack)
    return max(needs)


def bytes_for_rows(layer: Any, x: Tensor) -> int:
    """What it takes to add one batch to the Hessian."""
    kind = kind_of(layer)
    groups, columns = max(inputs.input_shapes(layer).values())
    if kind.is_stack:
        kind, groups = _ROWS, 1
    return _ROW_BYTES * min(kind.sample_count(layer, x), _wanted(kind, columns)) * groups * columns


class Solver:
    """Layers with the very same inputs, such as q, k and v, share their Hessian."""

    def __init__(
        self, recipe: Recipe, curvatures: dict[str, Curvature], gains: dict[str, Tensor]
    ) -> None:
        self.rotates, self.curvatures, self.gains = recipe.rotates, curvatures, gains
        self.scales_columns = COLUMN_SCALES in recipe.steps
        self._marks: list[tuple[weakref.ref[Tensor], tuple[int, int]]] = []
        self._hessian: Hessian | None = None

    @full_float32()
    def solve(
        self, stop: Stop, own: dict[str, Tensor], constructor: Any
    ) -> dict[str, PackedWeight]:
        """`own` has the layer's float weights."""
        layer, kind = stop.layer, kind_of(stop.layer)
        if kind.is_stack:
            self.forget()
            return _solve_experts(stop, own, constructor)
        shape, weight = inputs.input_shapes(layer)["weight"], own["weight"]
        weight = folded_weight(layer, weight, stop.units)
        basis = Basis(rotation_width(shape[1]) if kind.is_dense and self.rotates(weight) else 1)
        both = [(plain.x, quantized.x) for plain, quantized in stop.calls]
        if self.scales_columns or not self._has_hessian_for(stop.name, kind, both, basis.rotation):
            self._hessian = None  # Two must never be held at once.
            matrix = weight_view(layer, weight).to_matrix(weight)
            # A transformer's norms restore the signal's power, and a few huge tokens would set it.
            kept = matrix if stop.rounds_input and not kind.is_dense else None
            moments = _moments(kind, layer, both, shape, weight.device, stop.units, kept)
            if self.scales_columns and kind.is_dense:
                basis = Basis(basis.rotation, column_scale(matrix, moments.own[0].diagonal()))
            self._hessian = moments.hessian(basis)
            del moments, matrix, kept
        assert self._hessian is not None
        curvature = self.curvatures.pop(stop.name, None)
        known = self._hessian, basis, curvature, self.gains.get(stop.name)
        return {"weight": pack_weight(layer, weight, constructor, *known)}

    def forget(self) -> None:
        self._marks, self._hessian = [], None

    def _has_hessian_for(self, name: str, kind: Kind, both: Inputs, rotation: int) -> bool:
        # Convolutions may cut one input into different patches.
        shareable = kind.is_dense and not any(x.is_inference() for _, x in both)
        old = self._marks
        self._marks = [(weakref.ref(x), (x._version, rotation)) for _, x in both if shareable]
        same = len(old) == len(self._marks) > 0 and all(
            x() is y() and state == other
            for (x, state), (y, other) in zip(old, self._marks, strict=True)
        )
        return self._hessian is not None and all(ranks.gather(name, same))


def _solve_experts(stop: Stop, own: dict[str, Tensor], constructor: Any) -> dict[str, PackedWeight]:
    packed: dict[str, PackedWeight] = {}
    for key, weight in own.items():
        count, columns = inputs.input_shapes(stop.layer)[key]
        rows = _expert_inputs(stop, key, {name: w.dequantize() for name, w in packed.items()})
        sums = torch.zeros(count, columns + 1, dtype=torch.float64, device="cpu")
        for expert, both in rows.items():
            for _, x in both:
                inputs.add_rows(inputs.Energy(sums[:, :-1], sums[:, -1]), expert, x)
        sums = torch.stack(ranks.gather("the experts' inputs", sums)).sum(0)
        energy = inputs.Energy(sums[:, :-1], sums[:, -1])
        hessians = _expert_hessians(rows, energy, weight.device)
        packed[key] = pack_experts(stop.layer, key, weight, constructor, energy, hessians)
    return packed


def _expert_hessians(
    rows: dict[int, Inputs], energy: inputs.Energy, device: torch.device
) -> Iterator[Hessian | None]:
    for expert, sums in enumerate(energy.sums):
        both, shape = rows.pop(expert, []), (1, len(sums))
        yield _moments(_ROWS, None, both, shape, device).hessian(Basis()) if sums.any() else None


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


def _wanted(kind: Kind, columns: int) -> int:
    pixels = 0 if kind.is_dense else min(_LEAST_VALUES // columns, _MOST_PIXELS)
    return max(_SAMPLES_PER_COLUMN * columns, _LEAST_SAMPLES, pixels)


class _Moments(NamedTuple):
    """The arguments of a `Hessian`."""

    own: Tensor
    drift: Tensor
    samples: int
    powers: Tensor | None

    def hessian(self, basis: Basis) -> Hessian:
        """It takes the tensors over."""
        for square in (self.own, self.drift) if basis.steps else ():
            for side in (square, square.mT):
                for part in side.split(math.ceil(side.shape[1] / 8), 1):
                    part.copy_(basis.inputs(part))
        drift = self.drift if self.drift.any() else None
        return Hessian(self.own, drift, self.samples, basis.rotation, self.powers)


def _moments(
    kind: Kind,
    layer: Any,
    both: Inputs,
    shape: tuple[int, int],
    device: torch.device,
    units: Equalization | None = None,
    matrix: Tensor | None = None,
) -> _Moments:
    """With the layer's `matrix`, it also measures the powers of its outputs."""
    groups, columns = shape
    count = sum(kind.sample_count(layer, x) for _, x in both)
    ends = (end for _, x in both for end in inputs.ordinary_part(x).aminmax())
    largest = max((abs(float(end)) for end in ends), default=0)
    counts, sizes = zip(*ranks.gather("the sizes of inputs", (count, largest)), strict=True)
    share, unit = _wanted(kind, columns) / sum(counts), max(sizes) or 1.0

    def rows(x: Tensor) -> Tensor:
        found = (kind.input_rows(layer, inputs.ordinary_part(x), share) / unit).float()
        if units is not None and units.shift is not None:  # Padding gets shifted too.
            found = found - equalization.columns(layer, units.shift.to(found) / unit)
        return (
            found if units is None else found / equalization.columns(layer, units.scale.to(found))
        )

    moments = torch.zeros(groups, columns, columns, dtype=torch.float32, device=device)
    drift, samples = torch.zeros_like(moments), 0
    matrix = None if matrix is None else matrix.float().unflatten(0, (groups, -1))
    powers = moments.new_zeros(0 if matrix is None else matrix.shape[:2])
    for plain, quantized in both:
        exact = own = rows(quantized)
        moments.baddbmm_(own.mT, own)
        samples += own.shape[1]
        if plain is not quantized and plain.shape == quantized.shape:
            difference = rows(plain).sub_(own)
            # A router may have sent the two models different tokens, which cannot be compared.
            if 0 < difference.norm() < own.norm():
                drift.baddbmm_(difference.mT, own)
                exact = own if matrix is None else difference.add_(own)
        if matrix is not None:
            powers += (exact @ matrix.mT).square_().sum(1)
    for sums in (moments, drift, powers):
        ranks.add_up(sums)
    samples = sum(ranks.gather("samples", samples))
    return _Moments(moments, drift, samples, None if matrix is None else powers)
