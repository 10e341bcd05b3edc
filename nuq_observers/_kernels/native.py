"""The reference's methods, on the C library that csrc/nuq.h declares."""

import ctypes
import math
from ctypes import POINTER, c_double, c_int, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nuq_observers import _checks
from nuq_observers._kernels.blocks import Blocks, compute_dtype, packed_size
from nuq_observers._kernels.reference import Reference

ABI_VERSION = 1
INSTRUCTION_SETS = {"avx512": 2, "avx2": 1, "neon": 3, "generic": 0}  # Fastest first.

_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3}
_BAD_LEVELS, _NO_MEMORY = 2, 3
# Longer blocks are cut into runs of this length, so that threads can share them.
_LONGEST_RUN = 1 << 16


class _Grid(ctypes.Structure):
    _fields_ = (
        ("size", c_int64),
        ("row", c_int64),
        ("run", c_int64),
        ("scale_count", c_int64),
        ("table_run", c_int64),
        ("table_count", c_int64),
        ("level_count", c_int64),
        ("dtype", c_int64),
        ("levels", c_void_p),
        ("scale", c_void_p),
        ("seed", c_void_p),
    )


class _Histogram(ctypes.Structure):
    _fields_ = (
        ("bins", c_void_p),
        ("mantissa_bits", c_int64),
        ("pivot", c_double),
        ("scale_weight", c_void_p),
        ("value_weight", c_void_p),
        ("left_out", c_int64),
    )


def declare(library: ctypes.CDLL) -> None:
    on_grid: list[Any] = [c_int, POINTER(_Grid), c_void_p]
    for name in ("fake_quantize", "encode", "dequantize"):
        getattr(library, f"nuq_{name}").argtypes = [*on_grid, c_void_p]
    for name in ("mask_gradient", "run_range"):
        getattr(library, f"nuq_{name}").argtypes = [*on_grid, c_void_p, c_void_p]
    for name in ("pack", "unpack"):
        getattr(library, f"nuq_{name}").argtypes = [c_int, c_void_p, c_int64, c_int, c_void_p]
    library.nuq_accumulate.argtypes = [*on_grid, POINTER(_Histogram)]
    library.nuq_optimal_levels.argtypes = [*[c_void_p] * 3, c_int64, c_int64, c_int, c_void_p]
    library.nuq_set_parallel_for.argtypes = [c_void_p]


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _grid(
    blocks: Blocks,
    dtype: torch.dtype,
    levels: Tensor | None,
    scale: Tensor,
    seed: Tensor | None = None,
) -> _Grid:
    size, scale_count = math.prod(blocks.shape), scale.numel()
    row = size if scale_count == 1 else blocks.row
    run = row if scale_count == 1 else min(blocks.group_size or row, row)
    level_count = 0 if levels is None else levels.shape[-1]
    table_count = 1 if levels is None else levels.numel() // level_count
    table_run = size if table_count == 1 else blocks.channel_run
    return _Grid(
        *(size, row, run, scale_count, table_run, table_count, level_count, _DTYPES[dtype]),
        *(_address(levels), scale.data_ptr(), _address(seed)),
    )


def _check(status: int, levels: Tensor | None = None) -> None:
    if status == 0:
        return
    if status == _BAD_LEVELS and levels is not None:
        _checks.table_values(levels)
    if status == _NO_MEMORY:
        raise MemoryError("a native kernel ran out of memory")
    raise RuntimeError(f"a native kernel refused its arguments (status {status})")


class Native(Reference):
    """The CPU kernels of one instruction set."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self.name = name
        self._library = library
        self._isa = INSTRUCTION_SETS[name]

    def fake_quantize(
        self, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, seed: Tensor | None
    ) -> Tensor:
        out, grid = torch.empty_like(x), _grid(blocks, x.dtype, levels, scale, seed)
        _check(
            self._library.nuq_fake_quantize(self._isa, grid, x.data_ptr(), out.data_ptr()), levels
        )
        return out

    def encode(
        self, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, seed: Tensor | None
    ) -> Tensor:
        out, grid = (
            x.new_empty(x.shape, dtype=torch.uint8),
            _grid(blocks, x.dtype, levels, scale, seed),
        )
        _check(self._library.nuq_encode(self._isa, grid, x.data_ptr(), out.data_ptr()), levels)
        return out

    def dequantize(
        self, packed: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, dtype: torch.dtype
    ) -> Tensor:
        out, grid = packed.new_empty(blocks.shape, dtype=dtype), _grid(blocks, dtype, levels, scale)
        _check(
            self._library.nuq_dequantize(self._isa, grid, packed.data_ptr(), out.data_ptr()), levels
        )
        return out

    def mask_gradient(
        self, gradient: Tensor, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks
    ) -> Tensor:
        out, grid = torch.empty_like(x), _grid(blocks, x.dtype, levels, scale)
        addresses = x.data_ptr(), gradient.data_ptr(), out.data_ptr()
        _check(self._library.nuq_mask_gradient(self._isa, grid, *addresses), levels)
        return out

    def block_range(self, x: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
        if blocks.group_size is None:
            x = blocks.gather(x, 0).contiguous()
        runs = Blocks(x.shape, None, blocks.group_size or _LONGEST_RUN)
        low = x.new_empty(runs.scale_shape, dtype=compute_dtype(x.dtype))
        high = torch.empty_like(low)
        grid = _grid(runs, x.dtype, None, low)
        _check(self._library.nuq_run_range(self._isa, grid, *map(_address, (x, low, high))))
        return (low.amin(-1), high.amax(-1)) if blocks.group_size is None else (low, high)

    def accumulate(
        self,
        bins: Tensor,
        pivot: float,
        x: Tensor,
        scale: Tensor,
        blocks: Blocks,
        scale_weight: Tensor,
        value_weight: Tensor | None,
    ) -> int:
        mantissa_bits = len(bins).bit_length() - 10
        weights = scale_weight.data_ptr(), _address(value_weight)
        into = _Histogram(bins.data_ptr(), mantissa_bits, pivot, *weights, 0)
        grid = _grid(blocks, x.dtype, None, scale)
        _check(self._library.nuq_accumulate(self._isa, grid, x.data_ptr(), into))
        return into.left_out

    def pack(self, codes: Tensor, bits: int) -> Tensor:
        out = codes.new_empty(packed_size(codes.numel(), bits))
        _check(
            self._library.nuq_pack(self._isa, codes.data_ptr(), codes.numel(), bits, out.data_ptr())
        )
        return out

    def unpack(self, packed: Tensor, bits: int, count: int) -> Tensor:
        out = packed.new_empty(count)
        _check(self._library.nuq_unpack(self._isa, packed.data_ptr(), count, bits, out.data_ptr()))
        return out

    def optimal_levels(
        self,
        points: np.ndarray,
        weights: np.ndarray,
        pinned: np.ndarray,
        count: int,
        stochastic: bool,
    ) -> np.ndarray:
        inputs = (
            np.ascontiguousarray(points, np.float64),
            np.ascontiguousarray(weights, np.float64),
            np.ascontiguousarray(pinned, np.uint8),
        )
        out = np.empty(count)
        arguments = *(array.ctypes.data for array in inputs), len(points), count, stochastic
        _check(self._library.nuq_optimal_levels(*arguments, out.ctypes.data))
        return out
