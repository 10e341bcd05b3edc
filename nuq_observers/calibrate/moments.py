"""Sums the products of a layer's inputs, from which its Hessian is made."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers._support import ranks
from nuq_observers.fit import narrow
from nuq_observers.fit.feedback import Hessian
from nuq_observers.nn import equalization, inputs
from nuq_observers.nn.basis import Basis
from nuq_observers.nn.equalization import Equalization
from nuq_observers.nn.kinds import Kind, linear

# The float model's input and the quantized one's, for each batch.
Inputs = list[tuple[Tensor, Tensor]]
ROWS = linear.Linear()

# More samples than this for each column of a weight would take time, and teach little.
_SAMPLES_PER_COLUMN = 32
_LEAST_SAMPLES = 4096
# A narrow convolution can afford more, and needs them, as neighbouring pixels are much alike.
_LEAST_VALUES, _MOST_PIXELS = 2**21, 2**15
# The rows of one product. The rounding of its sums to bfloat16 then stays below the damping.
_CHUNK = 1024
_FIRST_PARTS = 16  # A window's first token counts as much as one in this many of its tokens.


def wanted(kind: Kind, columns: int) -> int:
    pixels = 0 if kind.is_dense else min(_LEAST_VALUES // columns, _MOST_PIXELS)
    return max(_SAMPLES_PER_COLUMN * columns, _LEAST_SAMPLES, pixels)


def rows_of(
    kind: Kind, layer: Any, x: Tensor, share: float, unit: float, units: Equalization | None = None
) -> Tensor:
    """What the weight's matrix multiplies once it has taken in `units`, divided by `unit`."""
    found = (kind.input_rows(layer, inputs.ordinary_part(x), share) / unit).float()
    if units is not None and units.shift is not None:  # Padding gets shifted too.
        found = found - equalization.columns(layer, units.shift.to(found) / unit)
    return found if units is None else found / equalization.columns(layer, units.scale.to(found))


def _share_and_unit(kind: Kind, layer: Any, both: Inputs, columns: int) -> tuple[float, float]:
    count = sum(kind.sample_count(layer, x) for _, x in both)
    ends = (end for _, x in both for end in inputs.ordinary_part(x).aminmax())
    largest = max((abs(float(end)) for end in ends), default=0)
    counts, sizes = zip(*ranks.gather("the sizes of inputs", (count, largest)), strict=True)
    return wanted(kind, columns) / sum(counts), max(sizes) or 1.0


def _difference(plain: Tensor, own: Tensor) -> Tensor | None:
    """In place. A router may have sent the models different tokens, which cannot be compared."""
    difference = plain.sub_(own)
    return difference if 0 < difference.norm() < own.norm() else None


class Moments(NamedTuple):
    """The arguments of a `Hessian`, for a layer of any kind."""

    own: Tensor
    drift: Tensor | None
    samples: int
    powers: Tensor | None = None

    @classmethod
    def of(
        cls,
        kind: Kind,
        layer: Any,
        both: Inputs,
        shape: tuple[int, int],
        device: torch.device,
        units: Equalization | None = None,
        matrix: Tensor | None = None,
    ) -> "Moments":
        """With the layer's `matrix`, it also measures the powers of its outputs."""
        groups, columns = shape
        how = *_share_and_unit(kind, layer, both, columns), units
        moments = torch.zeros(groups, columns, columns, dtype=torch.float32, device=device)
        drift, samples = torch.zeros_like(moments), 0
        matrix = None if matrix is None else matrix.float().unflatten(0, (groups, -1))
        powers = moments.new_zeros(0 if matrix is None else matrix.shape[:2])
        for plain, quantized in both:
            exact = own = rows_of(kind, layer, quantized, *how)
            moments.baddbmm_(own.mT, own)
            samples += own.shape[1]
            if plain is not quantized and plain.shape == quantized.shape:
                difference = _difference(rows_of(kind, layer, plain, *how), own)
                if difference is not None:
                    drift.baddbmm_(difference.mT, own)
                    exact = own if matrix is None else difference.add_(own)
            if matrix is not None:
                powers += (exact @ matrix.mT).square_().sum(1)
        for sums in (moments, drift, powers):
            ranks.add_up(sums)
        samples = sum(ranks.gather("samples", samples))
        return cls(
            moments, drift if drift.any() else None, samples, None if matrix is None else powers
        )

    def hessian(self, basis: Basis, is_text: bool = False) -> Hessian:
        """It takes the tensors over."""
        for square in (s for s in (self.own, self.drift) if s is not None):
            _in_basis(square, basis)
        known = self.own, self.drift, self.samples, basis.rotation, self.powers
        return Hessian(*known, is_text=is_text)


def is_wide(matrix_shape: tuple[int, ...]) -> bool:
    """Whether the drift takes less work in the matrix's outputs than in its inputs."""
    return 2 * matrix_shape[0] < matrix_shape[1]


class DenseMoments:
    """Those of a Linear whose input is not rounded, which is where large models spend their time.

    A language model gives a window's first token huge activations, which its last layers cancel
    again. A small error there is a large one in the output, so those tokens are kept apart.

    Attributes:
        is_shareable: whether they serve other weights than the one that they were measured for.
    """

    def __init__(
        self, both: Inputs, matrix: Tensor, dtype: torch.dtype, is_text: bool = False
    ) -> None:
        columns, self.is_shareable = matrix.shape[1], not is_wide(matrix.shape)
        self.dtype = dtype = dtype if narrow.pays(columns**2) else torch.float32
        self.is_text = is_text
        self.own = matrix.new_zeros(columns, columns, dtype=torch.float32)
        self.drift = self.own.new_zeros(self.own.shape if self.is_shareable else matrix.shape)
        weight, samples = None if self.is_shareable else matrix.to(dtype), 0
        share, unit = _share_and_unit(ROWS, None, both, columns)
        rest, firsts = _without_first_tokens(both, min(share, 1)) if is_text else (both, [])

        def add_drift(own: Tensor, difference: Tensor | None) -> None:
            if difference is not None:
                difference, own = difference.to(dtype), own.to(dtype)
                self.drift += (difference.T if weight is None else weight @ difference.T) @ own.T

        for own, difference in _chunks(rest, share, unit, dtype):
            narrow.add_upper_squares(self.own, own)
            add_drift(own, difference)
            samples += own.shape[1]
        steady = [self.own.new_empty(0, columns, device="cpu")]
        for own, difference in _chunks(firsts, 1, unit, torch.float32):
            add_drift(own, difference)
            steady.append(own.T.cpu())
        self.steady = torch.cat(ranks.gather("first tokens", torch.cat(steady))).to(matrix.device)
        narrow.mirror(self.own)
        for sums in (self.own, self.drift):
            ranks.add_up(sums)
        self.samples = sum(ranks.gather("samples", samples))
        self._plain: Hessian | None = None

    def energy(self) -> Tensor:
        """First tokens count for less here: finer steps for them are coarser ones for the rest."""
        return self.own.diagonal() + self.steady.square().sum(0) / _FIRST_PARTS

    def hessian(self, matrix: Tensor, basis: Basis) -> Hessian:
        """For this matrix, which is not yet in `basis`. Unless they are shareable, only once."""
        if basis.steps or self._plain is None:
            own = _in_basis(self.own.clone() if self.is_shareable else self.own, basis)
            steady = basis.inputs(self.steady)[None] if len(self.steady) else None
            known = self.samples, basis.rotation, None, self.dtype, self.is_text, steady
            hessian = Hessian(own[None], None, *known)
            self._plain = None if basis.steps else hessian
        else:
            hessian = self._plain
        if not (pull := self.drift).any():
            return hessian
        if self.is_shareable:
            pull = (matrix.to(self.dtype) @ pull.to(self.dtype)).float()
        return hessian.pulled(basis.inputs(pull)[None])


def _without_first_tokens(both: Inputs, share: float) -> tuple[Inputs, Inputs]:
    """The rest, and the first tokens, weighted against this `share` of the rest."""
    rest, firsts = list[Any](), list[Any]()
    for plain, own in both:
        if own.dim() != 3 or own.shape[1] < _FIRST_PARTS or plain.shape != own.shape:
            rest.append((plain, own))
            continue
        gain = math.sqrt(share * own.shape[1] / _FIRST_PARTS)
        later, first = own[:, 1:], own[:, 0].float() * gain
        rest.append((later if plain is own else plain[:, 1:], later))
        firsts.append((first if plain is own else plain[:, 0].float() * gain, first))
    return rest, firsts


def _chunks(
    both: Inputs, share: float, unit: float, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The quantized model's inputs as columns, and how the float model's differ, as rows."""
    owns, differences = list[Tensor](), list[Tensor | None]()
    for number, (plain, quantized) in enumerate(both, 1):
        own, difference = rows_of(ROWS, None, quantized, share, unit)[0], None
        if plain is not quantized and plain.shape == quantized.shape:
            difference = _difference(rows_of(ROWS, None, plain, share, unit)[0], own)
        owns.append(own.to(dtype))
        differences.append(None if difference is None else difference.to(dtype))
        if number < len(both) and sum(map(len, owns)) < _CHUNK:
            continue
        pairs = zip(owns, differences, strict=True)
        moved = torch.cat([torch.zeros_like(x) if d is None else d for x, d in pairs])
        has_moved, joined = any(d is not None for d in differences), torch.cat(owns)
        owns, differences = [], []
        count = max(len(joined) // _CHUNK, 1)
        for own, difference in zip(
            joined.tensor_split(count), moved.tensor_split(count), strict=True
        ):
            yield own.T.contiguous(), difference if has_moved else None


def _in_basis(square: Tensor, basis: Basis) -> Tensor:
    """In place."""
    for side in (square, square.mT) if basis.steps else ():
        for part in side.split(math.ceil(side.shape[-1] / 8), -2):
            part.copy_(basis.inputs(part))
    return square
