"""Fixed tables of levels: sorted float32 tensors of 2 to 256 distinct values.

`bits` counts the sign, so a table has at most ``2**bits`` levels. Levels that coincide in float32
are dropped.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from nuq_observers._support import checks
from nuq_observers.formats import FORMATS, named

__all__ = [
    "apot",
    "exponential",
    "integers",
    "iq4_nl",
    "minifloat",
    "nf4",
    "shifts",
    "ternary",
    "uniform",
]

_MOST_STEPS = 2**16
_TOLERANCE = 2.0**-22  # A level may have been rounded to float32 three times.


def uniform(bits: int, signed: bool = True, zero: bool = False) -> Tensor:
    """Evenly spaced levels on [-1, 1], or on [0, 1] if unsigned.

    Args:
        bits: the width of a code, including the sign.
        signed: whether the table has negative levels.
        zero: makes zero a level of a signed table, which then has one level fewer.

    Examples:
        >>> uniform(2, zero=True)
        tensor([-1.,  0.,  1.])
    """
    count = _level_count(bits, signed, zero)
    steps = count - 1
    return _table([(2 * i - steps if signed else i) / steps for i in range(count)])


def exponential(bits: int, base: float = 0.5, signed: bool = True, zero: bool = False) -> Tensor:
    """The powers 1, base, base**2 and so on. `bits`, `signed` and `zero` are as for `uniform`.

    Examples:
        >>> exponential(2)
        tensor([-1.0000, -0.5000,  0.5000,  1.0000])
    """
    if not 0 < base < 1:
        raise ValueError(f"base must lie strictly between 0 and 1, got {base!r}")
    count = _level_count(bits, signed, zero)
    magnitudes = [base**j for j in range(count // 2 if signed else count - 1)]
    if zero or not signed:
        magnitudes.append(0.0)
    return _table(magnitudes, mirror=signed)


def apot(bits: int, k: int = 2, signed: bool = True) -> Tensor:
    """Additive powers of two (Li, Dong and Wang, arXiv 1909.13144), with `k` bits for each term.

    A signed table has ``2**bits - 1`` levels. At one bit it is -1 and 1.

    Examples:
        >>> apot(3, signed=False) * 10
        tensor([ 0.,  1.,  2.,  3.,  4.,  6.,  8., 10.])
    """
    magnitude_bits = checks.bits(bits) - bool(signed)
    k = checks.integer("k", k, 1)
    if magnitude_bits == 0:
        return _table([1.0], mirror=True)
    sums = [0.0]
    for exponents in _apot_exponents(magnitude_bits, k):
        sums = [total + term for total in sums for term in (0.0, *(2.0**-e for e in exponents))]
    largest = max(sums)
    return _table([total / largest for total in sums], mirror=signed)


def ternary() -> Tensor:
    """-1, 0 and 1."""
    return _table([-1.0, 0.0, 1.0])


def nf4() -> Tensor:
    """The 16 NormalFloat levels of QLoRA and bitsandbytes."""
    return FORMATS["nf4"].codebook.table()


def iq4_nl() -> Tensor:
    """The 16 levels of ggml's IQ4_NL, in their native range of -127 to 113."""
    return FORMATS["iq4_nl"].codebook.table()


def minifloat(name: str) -> Tensor:
    """The finite values of an OCP float format: "e2m1", "e2m3", "e3m2", "e4m3" or "e5m2".

    Examples:
        >>> minifloat("e2m1")[7:]
        tensor([0.0000, 0.5000, 1.0000, 1.5000, 2.0000, 3.0000, 4.0000, 6.0000])
    """
    checks.one_of("name", name, named.MINIFLOATS)
    return _table(named.minifloat(name))


def integers(levels: Tensor) -> Tensor:
    """The smallest integers that are in the same ratios as `levels`. The limit is 65536.

    Examples:
        >>> integers(apot(4))[7:]
        tensor([ 0,  1,  2,  3,  4,  6,  8, 10])
    """
    table = checks.table(levels).detach().cpu()
    if table.dim() != 1:
        raise ValueError(f"levels must be one table, of the shape (K,), got {tuple(table.shape)}")
    if (steps := steps_in(table.numpy())) is None:
        raise ValueError(
            f"these levels are not in the ratios of integers up to {_MOST_STEPS}: fit them with "
            "an observer's level_bits"
        )
    return (table.double() / table.abs().max() * steps).round().long()


def shifts(levels: Tensor) -> list[tuple[int, ...]]:
    """For each of `integers(levels)`, the exponents of the powers of two that sum to its magnitude.

    Those are APoT's terms: to multiply by the level, shift the input by each and add the results.

    Examples:
        >>> shifts(apot(4))[7:]
        [(), (0,), (1,), (0, 1), (2,), (1, 2), (3,), (1, 3)]
    """
    return [binary_digits(level) for level in integers(levels).tolist()]


def binary_digits(integer: int) -> tuple[int, ...]:
    return tuple(place for place in range(integer.bit_length()) if abs(integer) >> place & 1)


def steps_in(table: np.ndarray) -> int | None:
    """The largest magnitude in the table's integer form, or None if it has none."""
    return _steps_in(tuple((table.astype(np.float64) / abs(table).max()).tolist()))


@functools.lru_cache(256)
def _steps_in(ratios: tuple[float, ...]) -> int | None:
    candidates = np.arange(1, _MOST_STEPS + 1)
    for ratio in ratios:
        multiples = ratio * candidates
        candidates = candidates[abs(multiples - multiples.round()) <= abs(multiples) * _TOLERANCE]
    return int(candidates[0]) if len(candidates) else None


def _level_count(bits: int, signed: bool, zero: bool) -> int:
    count = 2 ** checks.bits(bits) - bool(signed and zero)
    if count < 2:
        raise ValueError("a signed table with zero needs bits of at least 2, got 1")
    return count


def _apot_exponents(magnitude_bits: int, k: int) -> list[list[int]]:
    """The negated exponents that each term chooses from. The terms take turns to draw them."""
    k = min(k, magnitude_bits)
    whole, remainder = divmod(magnitude_bits, k)
    # A remainder makes a short term, which joins the last rounds, as in the paper's rule for k = 2.
    rounds, short_rounds = 2**k - 1, 2**remainder - 1
    exponents: list[list[int]] = [[] for _ in range(whole + 1)]
    drawn = 0
    for turn in range(rounds):
        for term in exponents[turn < rounds - short_rounds :]:
            term.append(drawn)
            drawn += 1
    return exponents


def _table(values: list[float], mirror: bool = False) -> Tensor:
    if mirror:
        values = [*values, *(-value for value in values)]
    distinct = torch.tensor(values, dtype=torch.float32, device="cpu").unique()
    return distinct + 0.0  # -0 becomes +0
