"""GPTQ for the weights at which the batches cannot wait. They are solved ahead of the others.

Such a weight is tied, or runs several times, or is multiplied inside attention or a recurrence. Its
later inputs would depend on its own codes, so its Hessian comes from the float model.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nuq_observers._support import ranks
from nuq_observers.calibrate import moments
from nuq_observers.calibrate.rounding import pack_weight
from nuq_observers.calibrate.solver import Solver
from nuq_observers.fit.precision import full_float32
from nuq_observers.model import weights
from nuq_observers.model.batches import Numbered
from nuq_observers.model.equalizing import folded_weight
from nuq_observers.model.plan import naming
from nuq_observers.model.watchers import Multiplicands, unwatched
from nuq_observers.model.workspace import Workspace
from nuq_observers.nn import hooks, inputs
from nuq_observers.nn.basis import Basis
from nuq_observers.nn.equalization import Equalization
from nuq_observers.nn.kinds import kind_of, never_called, weight_view
from nuq_observers.nn.packed_weight import PackedWeight


class Use(NamedTuple):
    """One layer's use of a weight, with the units that the weight is to take in."""

    path: str
    key: str
    layer: Any
    constructor: Any
    units: Equalization | None


def solved(
    space: Workspace,
    layers: Mapping[str, Mapping[str, Any]],
    units: Mapping[str, Equalization],
    batches: list[Numbered],
    solver: Solver,
    room: float,
) -> Iterator[tuple[str, dict[str, PackedWeight]]]:
    """Each of `layers`, which has the constructor of each weight's observer.

    Args:
        room: the bytes for the sums of one pass. More passes make up for less.
    """
    users = collections.defaultdict(list)
    for path, own in layers.items():
        layer = space.model.get_submodule(path)
        for key, constructor in own.items():
            users[id(getattr(layer, key))].append(
                Use(path, key, layer, constructor, units.get(path))
            )
    pending = collections.deque(users.values())
    done: dict[str, dict[str, PackedWeight]] = collections.defaultdict(dict)
    while pending:
        now = collections.deque([_Sums(pending.popleft(), space)])
        while pending and sum(each.moments.nbytes for each in now) < room:
            now.append(_Sums(pending.popleft(), space))
        _measure(space, list(now), batches)
        while now:
            uses = now[0].uses
            with naming(uses[0].path):
                packed = _packed(now.popleft(), space, solver)
            for use in uses:
                done[use.path][use.key] = packed
                if len(own := done[use.path]) == len(layers[use.path]):
                    yield use.path, {key: own[key] for key in layers[use.path]}


class _Sums:
    """The moments of all that one weight multiplies, over the square of the largest input."""

    def __init__(self, uses: list[Use], space: Workspace) -> None:
        self.uses, self.unit, self.samples = uses, 0.0, 0
        layer, key = uses[0].layer, uses[0].key
        groups, columns = inputs.input_shapes(layer)[key]
        device = space.weights.device or space.weights.home(getattr(layer, key))
        self.moments = torch.zeros(groups, columns, columns, dtype=torch.float32, device=device)

    @full_float32()
    def add(self, kind: Any, use: Use, x: Tensor, batches: int, groups: slice) -> None:
        wanted = moments.wanted(kind, self.moments.shape[1]) / batches
        share = min(wanted / kind.sample_count(use.layer, x), 1)
        if (largest := float(inputs.ordinary_part(x).abs().max())) > self.unit:
            self._rescale(largest)
        with torch.autocast(x.device.type, enabled=False):
            rows = moments.rows_of(kind, use.layer, x, share, self.unit or 1.0, use.units)
            self.moments[groups] += rows.mT @ (rows / share)
        self.samples += rows.shape[1] * len(self.moments[groups]) // len(self.moments)

    def merge(self) -> None:
        units, counts = zip(*ranks.gather("samples", (self.unit, self.samples)), strict=True)
        self._rescale(max(units) or 1.0)
        ranks.add_up(self.moments)
        self.samples = sum(counts)

    def _rescale(self, unit: float) -> None:
        self.moments *= (self.unit / unit) ** 2
        self.unit = unit


def _measure(space: Workspace, every: list[_Sums], batches: list[Numbered]) -> None:
    hidden, watcher = never_called(space.model), Multiplicands()

    def see_call(sums: _Sums, use: Use, layer: nn.Module, args: Any, kwargs: Any) -> None:
        if inputs.fits(layer, x := hooks.first_input(layer, args, kwargs)):
            with unwatched():
                sums.add(kind_of(layer), use, x, len(batches), slice(None))

    def see_product(sums: _Sums, use: Use, x: Tensor, rows: slice) -> None:
        each = len(getattr(use.layer, use.key)) // len(sums.moments)
        groups = slice(rows.start // each, -(-rows.stop // each))
        sums.add(moments.ROWS, use, x, len(batches), groups)

    with contextlib.ExitStack() as exits:
        uses = [
            (sums, use) for sums in every for use in sums.uses if not kind_of(use.layer).looks_up
        ]
        for sums, use in uses:
            if kind_of(use.layer).has_input_rows and use.layer not in hidden:
                hook = functools.partial(see_call, sums, use)
                exits.enter_context(use.layer.register_forward_pre_hook(hook, with_kwargs=True))
            else:
                watcher.watch(use.layer, use.key, functools.partial(see_product, sums, use))
        if watcher.watched:
            exits.enter_context(watcher.unfused())
        for batch in batches if uses else ():
            space.run(space.model, batch)


@full_float32()
def _packed(sums: _Sums, space: Workspace, solver: Solver) -> PackedWeight:
    sums.merge()
    path, key, layer, constructor, units = sums.uses[0]
    weight = folded_weight(layer, space.weights.fetch(getattr(layer, key)), units)
    curvatures = [solver.curvatures.pop(use.path, None) for use in sums.uses]
    square, samples, curvature = sums.moments, sums.samples, curvatures[0]
    if any(kind_of(use.layer).looks_up for use in sums.uses):
        (square, samples), curvature = _for_table(sums, curvatures), None
    is_dense, gains = all(kind_of(use.layer).is_dense for use in sums.uses), solver.gains.get(path)
    if not samples:
        fit = None, solver.scales_columns and is_dense, gains
        return weights.pack_fitted(layer, key, weight, constructor, *fit)
    matrix = weight_view(layer, weight).to_matrix(weight)
    basis = solver.basis(weight, matrix, square[0].diagonal()) if is_dense else Basis()
    hessian = moments.Moments(square, None, samples).hessian(basis, solver.is_text)
    return pack_weight(layer, weight, constructor, hessian, basis, curvature, gains)


def _for_table(sums: _Sums, curvatures: list[Any]) -> tuple[Tensor, int]:
    """An embedding's row is an output, so the curvature of that output is its Hessian.

    A tied head adds the moments of its inputs, by how much the model cares for its outputs. Each of
    the two cares for a row about as often as its token occurs.
    """
    square, counts, cares = torch.zeros_like(sums.moments), [], []
    for use, own in zip(sums.uses, curvatures, strict=True):
        if own is not None and kind_of(use.layer).looks_up:
            square += torch.block_diag(*own.bands).to(square.device) / own.samples
            counts.append(own.samples)
        elif own is not None:
            cares.append(sum(float(band.diagonal().sum()) for band in own.bands) / own.samples)
    if counts and cares and sums.samples:
        square += sums.moments * (max(cares) * sums.unit**2 / sums.samples)
        counts.append(sums.samples)
    return square, min(counts, default=0)
