"""The kernels that only the CPU library has."""

import random

import pytest
import torch
from helpers import DTYPES, assert_same_bits

import nuq_observers as nuq
from nuq_observers import ops
from nuq_observers._kernels import loader
from nuq_observers.compress.selection import Marks
from nuq_observers.formats import Blocks, Granularity

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("bits", range(1, 9))
def test_products_of_any_number_of_rows_with_scales_as_stored(bits):
    """On small integers every order of summation is exact."""
    rng = random.Random(bits)
    for rows in (1, 2, 3, 4, 5, 8, 9, 16, 17, 21, 32, 37, 64, 65):
        shape = rng.choice([1, 7, 16, 35]), rng.choice([8, 200, 576, 1032, 4168])
        axis, group_size = rng.choice([(None, None), (0, None), (0, 24), (None, 64), (None, 1040)])
        count, dtype = rng.choice([2**bits, 2 ** (bits - 1) + 1]), rng.choice(DTYPES[:3])
        tables = shape[:1] * (axis == 0 and rng.random() < 0.4)
        levels = torch.arange(count) - torch.randint(count, (*tables, 1)).float()
        codes, blocks = torch.randint(count, shape), Blocks(shape, axis, group_size)
        scale = torch.randint(-2, 3, blocks.scale_shape).float()
        weight = levels.expand(shape[0], -1).gather(1, codes) * blocks.spread(scale)
        x, bias = torch.randint(-1, 2, (rows, shape[1])), torch.randint(9, shape[:1])
        grid = levels, scale.to(rng.choice(DTYPES[:3])), blocks.granularity, shape, torch.float32
        packed = ops.pack(codes.byte(), bits)
        out = ops.linear(x.float(), packed, *grid, bias.float(), False)
        assert out.equal(exact := x.float() @ weight.T + bias)
        if weight.abs().max() <= 256:  # A backend may round the weights to the input's dtype.
            out = ops.linear(x.to(dtype), packed, *grid, None, False)
            assert out.equal((exact - bias).to(dtype))


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_bfloat16_meets_the_dequantized_weights_in_any_number_of_rows(bits):
    """An input that picks out one weight gives its very bits."""
    rng = random.Random(bits)
    for rows in (1, 2, 3, 7, 20, 21, 33, 49, 64, 70, 150):
        shape = rng.choice([1, 5, 24, 53]), rng.choice([8, 96, 200, 576, 1032])
        group_size, tables = rng.choice([None, 32, 64, 96, 128]), shape[:1] * rng.randrange(2)
        levels = torch.randn(*tables, rng.choice([2**bits, 2**bits - 1])).sort().values
        weight = nuq.quantize(torch.randn(shape).bfloat16(), levels, axis=0, group_size=group_size)
        picked = torch.randint(shape[1], (rows,))
        x, grid = torch.eye(shape[1])[picked].bfloat16(), weight.format.granularity
        out = ops.linear(x, weight.data, levels, weight.scale, grid, shape, x.dtype, None, False)
        assert out.equal(weight.dequantize().T[picked])


def test_a_non_finite_input_spoils_only_its_row_of_a_batch():
    packed, x = torch.randint(256, (20 * 64,), dtype=torch.uint8), torch.ones(30, 128)
    x[1, 70], x[29, 0] = torch.nan, torch.inf
    weight = packed, torch.arange(1.0, 17), torch.ones(()), Granularity(), (20, 128), torch.float32
    spoiled = ~ops.linear(x, *weight, None, False).isfinite()
    assert spoiled.any(1).nonzero().flatten().tolist() == [1, 29]


@pytest.mark.parametrize("size", [1, 7, 64, 65, 16_385, 1_100_003])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_marking_and_moving_values(size, dtype):
    x = torch.randn(size + 1, dtype=dtype).round(decimals=1)[1:]
    for threshold in (0.0, 1.0, 99.0):
        (marks, rest), wanted = Marks.above(x, threshold), x.abs() > threshold
        assert marks.bitmap.equal(ops.pack(wanted.byte(), 1)) and marks.length == wanted.sum()
        assert rest == pytest.approx(float(x[~wanted].abs().double().sum()) / size, rel=1e-6)
        assert marks.positions().equal(wanted.nonzero()[:, 0])
        assert marks.others().bitmap.equal(ops.pack((~wanted).byte(), 1))
        for values in (x, x.byte()):
            assert marks.take(values).equal(values[wanted])
        assert_same_bits(marks.put(x[wanted], torch.ones_like(x)), x.where(wanted, 1))
    assert Marks.counted(torch.full_like(marks.bitmap, 255), size).length == size


def test_a_wrong_count_moves_nothing():
    kernels, bitmap = loader.unchecked(torch.device("cpu"), "generic"), torch.full((8,), 255).byte()
    with pytest.raises(RuntimeError, match="refused its arguments"):
        kernels.take_marked(torch.ones(64), bitmap, 3, 64)
