"""A packed tensor as ggml's bytes, for the `gguf` package to decode."""

import gguf
import torch


def woven(values, bits, stride):
    """A byte holds the low bits of values that are `stride` apart, the first in its lowest."""
    fields = (values & 2**bits - 1).unflatten(1, (-1, 8 // bits, stride))
    return (fields << torch.arange(0, 8, bits)[:, None]).sum(2).flatten(1)


def six_bits_each(s, m):
    first = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (s, m)]
    return *first, s[:, 4:] & 15 | (m[:, 4:] & 15) << 4


# From the codes, the float16 factors as bytes, and the integers under them.
LAYOUTS = {
    "q4_0": lambda q, d, s, dmin, m: (d, woven(q, 4, 16)),
    "iq4_nl": lambda q, d, s, dmin, m: (d, woven(q, 4, 16)),
    "q5_0": lambda q, d, s, dmin, m: (d, woven(q >> 4, 1, 1), woven(q, 4, 16)),
    "q5_1": lambda q, d, s, dmin, m: (d, dmin, woven(q >> 4, 1, 1), woven(q, 4, 16)),
    "q8_0": lambda q, d, s, dmin, m: (d, q - 127),
    "iq4_xs": lambda q, d, s, dmin, m: (
        d,
        woven(s + 32 >> 4, 2, 1),
        woven(s + 32, 4, 1),
        woven(q, 4, 16),
    ),
    "q2_k": lambda q, d, s, dmin, m: (s | m << 4, woven(q, 2, 32), d, dmin),
    "q3_k": lambda q, d, s, dmin, m: (
        *(woven(q >> 2, 1, 32), woven(q, 2, 32)),
        *(woven(s + 32, 4, 8), woven(s + 32 >> 4, 2, 4), d),
    ),
    "q4_k": lambda q, d, s, dmin, m: (d, dmin, *six_bits_each(s, m), woven(q, 4, 32)),
    "q5_k": lambda q, d, s, dmin, m: (
        d,
        dmin,
        *six_bits_each(s, m),
        woven(q >> 4, 1, 32),
        woven(q, 4, 32),
    ),
    "q6_k": lambda q, d, s, dmin, m: (woven(q, 4, 64), woven(q >> 4, 2, 32), s, d),
}


def factors(values, wide, sign=1):
    if values is None:
        return None, None
    if wide is None:
        return values.reshape(-1, 1).view(torch.uint8), None
    wide = wide.reshape(-1, 1)
    return (sign * wide).view(torch.uint8), (values.reshape(len(wide), -1) / wide).round().long()


def decoded(name, packed):
    kind = gguf.GGMLQuantizationType[name.upper()]
    codes = packed.codes().long().reshape(-1, gguf.GGML_QUANT_SIZES[kind][0])
    # ggml subtracts a K-quant's minima.
    parts = (
        *factors(packed.scale, packed.super_scale),
        *factors(packed.minimum, packed.super_minimum, -1),
    )
    rows = torch.cat([part.byte() for part in LAYOUTS[name](codes, *parts)], 1)
    return torch.from_numpy(gguf.dequantize(rows.numpy(), kind)).view(packed.shape)
