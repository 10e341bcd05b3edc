"""Products of 16-bit inputs, which CUDA takes to tensor cores, against exact ones."""

import math
import random

import pytest
import scipy.linalg
import torch
from backends import EMULATOR, Emulated, assert_parity, native_backends, using
from helpers import relative_error

import nuq_observers as nuq
from nuq_observers import ops
from nuq_observers._kernels import cuda
from nuq_observers._kernels.reference_product import Matrix, ProductForm
from nuq_observers.fit.record import record
from nuq_observers.fit.summary import Summary
from nuq_observers.formats import Blocks

on_every_backend = pytest.mark.parametrize("native", native_backends())
in_both_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def product(x, weight, bias=None, transposed=False, basis=(), scale_dtype=torch.float32):
    grid = weight.levels, weight.scale.to(scale_dtype), weight.format.granularity
    return ops.linear(x, weight.data, *grid, weight.shape, weight.dtype, bias, transposed, *basis)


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
        *[(2, (19, 1088), None, 32), (12, (33, 192), None, 96), (40, (5, 640), None, 32)],
        *[(7, (21, 200), None, 32), (3, (6, 72), 0, None), (5, (9, 64), None, 16)],
    ):
        count = rng.choice([2**bits, 2**bits - 1])
        weight = whole_weight(shape, bits, count, dtype, axis, group_size)
        x = torch.randint(-1, 2, (rows * shape[1] + 1,)).to(dtype)
        x = rng.choice([x[1:], x[:-1]]).view(rows, -1)
        bias = rng.choice([None, torch.randint(9, shape[:1]).to(dtype)])
        expected = x.double() @ weight.dequantize().double().T + (0 if bias is None else bias)
        with using(native):
            for stored in (torch.float32, torch.float16, torch.bfloat16):
                assert product(x, weight, bias, scale_dtype=stored).equal(expected.to(dtype))


@on_every_backend
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "group_size"), [(3, 32), (3, 16), (70, 64)])
@pytest.mark.parametrize("size", [3e4, 1, 2e-4])
def test_float16_keeps_its_digits_in_a_basis(native, transposed, rows, group_size, size):
    """In the basis the large inputs would overflow, and the small ones underflow."""
    columns = torch.full((128,), 1 if size >= 1 else 2.0**-10).bfloat16()
    unit = 2.0**-9 if size >= 1 else 2.0**9
    weight = nuq.quantize(
        torch.randn(128, 128).half() * unit, nuq.levels.nf4(), group_size=group_size
    )
    x, bias = ((torch.rand(rows, 128) + 1) * size).half(), None
    if not transposed:
        bias = (torch.randn(128) * size / 100).half()
    exact = weight.dequantize().double() @ torch.block_diag(*[hadamard(64)] * 2) * columns
    expected = x.double() @ exact if transposed else x.double() @ exact.T + bias
    with using(native):
        out = product(x, weight, bias, transposed, (columns, 64))
    assert out.dtype is torch.float16 and relative_error(out, expected) < 1e-6


def hadamard(width):
    return torch.from_numpy(scipy.linalg.hadamard(width, float)) / width**0.5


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

    def test_a_histogram_does_not_depend_on_the_order_of_threads():
        x, weight, bins = torch.randn(20_000), torch.rand(20_000), []
        for order in native_backends():
            with using(order):
                record(summary := Summary(), x, weight=weight)
            bins.append(summary.bins)
        assert bins[0].equal(bins[1])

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
        out = kernels.prepare_linear(ProductForm.of(x, matrix), False)(x, *matrix[:3], None)
        assert kernels.last == expected and out.equal(x @ weight.dequantize().T)
