import dataclasses
import math

import pytest
import torch
from helpers import DTYPES, GRANULARITIES, assert_same_bits, seeded

import nuq_observers as nuq
from nuq_observers import ops


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 63, 1031])
def test_the_stream_is_one_little_endian_integer(bits, count):
    codes = torch.randint(2**bits, (count,)).byte()
    number = sum(code << (bits * i) for i, code in enumerate(codes.tolist()))
    packed = ops.pack(codes, bits)
    assert bytes(packed.tolist()) == number.to_bytes(math.ceil(count * bits / 8), "little")
    assert torch.equal(ops.unpack(packed, bits, count), codes)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("options", GRANULARITIES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dequantize_equals_fake_quantize(dtype, options, rounding):
    x = torch.randn(9, 50).to(dtype)
    for bits in range(1, 9):
        for scale in (None, -0.37):
            arguments = x, nuq.levels.apot(bits), scale
            shared = {**options, "rounding": rounding, "scale_dtype": torch.bfloat16}
            packed = nuq.quantize(*arguments, **shared, generator=seeded())
            assert packed.bits == bits and packed.codes().shape == x.shape
            assert_same_bits(
                packed.dequantize(), nuq.fake_quantize(*arguments, **shared, generator=seeded())
            )


def test_size():
    packed = nuq.quantize(
        torch.randn(256, 256), nuq.levels.nf4(), group_size=64, scale_dtype=torch.bfloat16
    )
    assert packed.nbytes == 32 * 1024 + 1024 * 2 + 16 * 4


def test_it_shares_nothing_with_its_arguments():
    levels, scale = nuq.levels.nf4(), torch.tensor(2.0)
    packed = nuq.quantize(torch.randn(10), levels, scale)
    before = packed.dequantize()
    levels.mul_(2), scale.mul_(2)
    assert torch.equal(packed.dequantize(), before)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_values_are_refused(value):
    x = torch.ones(3, 4)
    x[1, 2] = value
    with pytest.raises(ValueError, match=rf"{value} at \(1, 2\)"):
        nuq.quantize(x, nuq.levels.nf4())


def test_large_finite_values_are_not_refused():
    x = torch.full((8,), 3e38)
    assert torch.equal(nuq.quantize(x, nuq.levels.nf4()).dequantize(), x)


@pytest.mark.usefixtures("backend")
def test_a_short_stream_never_reaches_a_kernel():
    packed = nuq.quantize(torch.randn(100), nuq.levels.nf4())
    short = nuq.PackedTensor(packed.data[:-1], packed.levels, packed.scale, packed.shape)
    for read in (short.dequantize, short.codes):
        with pytest.raises(ValueError, match="need 50 bytes"):
            read()


def test_a_copy_with_other_blocks_is_read_by_those():
    packed = nuq.quantize(torch.randn(4, 64), levels := nuq.levels.nf4(), group_size=32)
    by_rows = dataclasses.replace(packed, axis=0, group_size=None, stored_scale=torch.ones(4))
    assert_same_bits(by_rows.dequantize(), levels[packed.codes().long()])
