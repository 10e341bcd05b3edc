"""The table of named formats. The observers, `levels`, `bfp`, the targets and the tests read it."""

from collections.abc import Iterable

import torch

from nuq_observers._support import checks
from nuq_observers.formats.blocks import Granularity, code_bits
from nuq_observers.formats.format import Codebook, Format
from nuq_observers.formats.scales import E4M3, E8M0, ScaleRule

# QLoRA's NormalFloat (Dettmers et al., arXiv 2305.14314) and ggml's IQ4_NL.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# Exponent bits, mantissa bits, and how many of the top codes stand for infinity or NaN.
MINIFLOATS = {
    "e2m1": (2, 1, 0),
    "e2m3": (2, 3, 0),
    "e3m2": (3, 2, 0),
    "e4m3": (4, 3, 1),
    "e5m2": (5, 2, 4),
}


def minifloat(name: str) -> list[float]:
    exponent_bits, mantissa_bits, reserved = MINIFLOATS[name]
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    codes = (divmod(code, steps) for code in range(1, 2**exponent_bits * steps - reserved))
    sizes = [((e > 0) + mantissa / steps) * 2.0 ** (max(e, 1) - bias) for e, mantissa in codes]
    return [*(-size for size in reversed(sizes)), 0.0, *sizes]


def _row(
    levels: Iterable[float], group: int, scales: ScaleRule, minima: ScaleRule | None = None
) -> Format:
    table = tuple(map(float, levels))
    codebook = Codebook(code_bits(len(table)), levels=table)
    return Format(codebook, Granularity(None, group), scales, minima)


def _integers(bits: int, span: int, signed: bool = False) -> ScaleRule:
    return ScaleRule(torch.float16, bits, span, signed)


_HALF, _POWERS = ScaleRule(torch.float16), ScaleRule(E8M0)
FORMATS = {
    "nf4": _row(_NF4, 64, ScaleRule(torch.float32)),
    # OCP microscaling, and NVIDIA's NVFP4
    "mxfp4": _row(minifloat("e2m1"), 32, _POWERS),
    "mxfp6": _row(minifloat("e2m3"), 32, _POWERS),
    "mxfp6_e2m3": _row(minifloat("e2m3"), 32, _POWERS),
    "mxfp6_e3m2": _row(minifloat("e3m2"), 32, _POWERS),
    "mxfp8": _row(minifloat("e4m3"), 32, _POWERS),
    "mxfp8_e4m3": _row(minifloat("e4m3"), 32, _POWERS),
    "mxfp8_e5m2": _row(minifloat("e5m2"), 32, _POWERS),
    "nvfp4": _row(minifloat("e2m1"), 16, ScaleRule(E4M3)),
    # ggml
    "iq4_nl": _row(_IQ4_NL, 32, _HALF),
    "iq4_xs": _row(_IQ4_NL, 32, _integers(6, 8, signed=True)),
    "q4_0": _row(range(-8, 8), 32, _HALF),
    "q5_0": _row(range(-16, 16), 32, _HALF),
    "q5_1": _row(range(32), 32, _HALF, minima=_HALF),
    "q8_0": _row(range(-127, 128), 32, _HALF),
    "q2_k": _row(range(4), 16, _integers(4, 16), minima=_integers(4, 16)),
    "q3_k": _row(range(-4, 4), 16, _integers(6, 16, signed=True)),
    "q4_k": _row(range(16), 32, _integers(6, 8), minima=_integers(6, 8)),
    "q5_k": _row(range(32), 32, _integers(6, 8), minima=_integers(6, 8)),
    "q6_k": _row(range(-32, 32), 16, _integers(8, 16, signed=True)),
}


def format_named(name: str) -> Format:
    checks.one_of("a format's name", name, FORMATS)
    return FORMATS[name]
