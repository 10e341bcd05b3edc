"""Products of 16-bit inputs, which CUDA takes to tensor cores, against exact ones."""

import math
import random

import pytest
import torch
from backends import EMULATOR, Emulated, assert_parity, native_backends, using

import nuq_observers as nuq
from nuq_observers import ops
from nuq_observers._kernels import cuda
from nuq_observers._kernels.reference_product import Matrix
from nuq_observers.formats import Blocks

on_every_backend = pytest.mark.parametrize("native", native_backends())
in_both_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def product(x, weight, bias=None, transposed=False):
    grid = weight.levels, weight.scale, weight.format.granularity
    return ops.linear(x, weight.data, *grid, weight.shape, weight.dtype, bias, transposed)


def whole_weight(shape, bits, count, dtype, axis=None, group_size=None):
    """Small integers, whose sums are exact in any order. Some codes may lie past the table."""
    data = torch.randint(256, (math.prod(shape) * bits // 8,), dtype=torch.uint8)
    scale = torch.randint(-2, 3, Blocks(shape, axis, group_size).scale_shape).float()
    levels = torch.arange(count) - float(count // 2)
    return nuq.PackedTensor(data, levels, scale, torch.Size(shape), dtype, axis, group_size)


@on_every_backend
@in_both_dtypes
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_every_tile_and_ragged_edge(native, dtype, bits):
    rng = random.Random(bits)
    for rows, shape, axis, group_size in (
        *[(1, (50, 64), None, None), (8, (3, 2624), None, 128), (9, (33, 576), None, 64)],
        *[(16, (8, 320), 0, None), (17, (17, 448), None, 192), (64, (35, 128), 0, 64)],
    ):
        count = rng.choice([2**bits, 2**bits - 1])
        weight = whole_weight(shape, bits, count, dtype, axis, group_size)
        x = torch.randint(-1, 2, (rows * shape[1] + 1,)).to(dtype)
        x = rng.choice([x[1:], x[:-1]]).view(rows, -1)
        bias = rng.choice([None, torch.randint(9, shape[:1]).to(dtype)])
        expected = x.double() @ weight.dequantize().double().T + (0 if bias is None else bias)
        with using(native):
            assert product(x, weight, bias).equal(expected.to(dtype))


@on_every_backend
@in_both_dtypes
@pytest.mark.parametrize("size", [1, 1e-12, 1e12])
def test_the_error_is_that_of_rounding_the_levels_and_the_result(native, dtype, size):
    """The bound that docs/architecture.md states, whatever the unit of the levels."""
    weight = nuq.quantize(torch.randn(24, 512), nuq.levels.nf4() * size, group_size=64)
    exact, unit = weight.dequantize().double(), torch.finfo(dtype).eps / 2
    # An input that picks out one weight leaves no sum for errors to cancel in.
    x = torch.cat([torch.randn(3, 512), torch.eye(512)[::100] * 1.7]).to(dtype)[:8]
    expected, magnitude = x.double() @ exact.T, x.double().abs() @ exact.abs().T
    with using(native):
        out = product(x, weight).double()
    bound = (unit + 512 * 2.0**-23) * magnitude + unit * out.abs()
    assert ((out - expected).abs() <= bound).all()


@on_every_backend
@in_both_dtypes
def test_a_non_finite_input_spoils_its_own_row_alone(native, dtype):
    weight, x = whole_weight((20, 128), 4, 16, dtype, None, 64), torch.ones(5, 128, dtype=dtype)
    x[1, 70], x[4, 0] = math.nan, math.inf
    with using(native):
        finite = product(x, weight).isfinite()
    assert finite[[0, 2, 3]].all() and not finite[[1, 4]].any()


@on_every_backend
@pytest.mark.parametrize("transposed", [False, True])
def test_many_rows_go_slab_by_slab(native, transposed, monkeypatch):
    monkeypatch.setattr(cuda, "_SLAB_SIZE", 16 * 64)
    weight = whole_weight((40, 64), 3, 8, torch.float16, None, 64)
    x = torch.randint(-1, 2, (65, weight.shape[not transposed])).half()
    assert_parity(native, lambda: [product(x, weight, None, transposed) + 0])


if EMULATOR:

    @pytest.mark.parametrize(
        ("architecture", "disabled", "rows", "expected"),
        [
            (80, None, 64, "nuq_linear_on_tensor_cores"),
            (80, None, 65, "nuq_dequantize"),
            (75, None, 8, "nuq_linear"),
            (75, None, 9, "nuq_dequantize"),
            (90, "linear_on_tensor_cores", 8, "nuq_linear"),
            (90, "linear", 8, "nuq_linear_on_tensor_cores"),
            (75, "linear", 8, "nuq_dequantize"),
            (90, "dequantize", 65, "nuq_unpack"),
        ],
    )
    def test_which_kernel_multiplies(architecture, disabled, rows, expected):
        class Watched(Emulated):
            def _call(self, function, *arguments):
                self.last = function.__name__
                return super()._call(function, *arguments)

        kernels, weight = Watched(False, architecture), whole_weight((8, 64), 4, 16, torch.float16)
        if disabled:
            kernels.disable(disabled, "is under test")
        x = torch.ones(rows, 64).half()
        matrix = Matrix(weight.data, weight.levels, weight.scale, Blocks((8, 64)), x.dtype)
        out = kernels.linear(x, matrix, None)
        assert kernels.last == expected and out.equal(x @ weight.dequantize().T)
