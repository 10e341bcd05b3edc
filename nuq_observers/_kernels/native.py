"""The reference's methods, on the C library that csrc/nuq.h declares."""

import ctypes
import functools
import math
import struct
from ctypes import POINTER, c_char_p, c_double, c_int, c_int64, c_void_p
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


# nuq_grid is passed as bytes, which take a fifth of the time of a ctypes.Structure to make.
_GRID_SIZES, _GRID_ADDRESSES = struct.Struct("8q"), struct.Struct("3P")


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
    on_grid: list[Any] = [c_int, c_char_p, c_void_p]
    for name in ("fake_quantize", "encode", "dequantize"):
        getattr(library, f"nuq_{name}").argtypes = [*on_grid, c_void_p]
    for name in ("mask_gradient", "run_range"):
        getattr(library, f"nuq_{name}").argtypes = [*on_grid, c_void_p, c_void_p]
    for name in ("pack", "unpack"):
        getattr(library, f"nuq_{name}").argtypes = [c_int, c_void_p, c_int64, c_int, c_void_p]
    library.nuq_scale_and_round.argtypes = [c_int, c_char_p, c_int, c_void_p, c_void_p]
    library.nuq_scale_from_range.argtypes = [c_int, c_char_p, c_int, c_int, c_void_p, c_void_p]
    library.nuq_accumulate.argtypes = [*on_grid, POINTER(_Histogram)]
    library.nuq_optimal_levels.argtypes = [*[c_void_p] * 3, c_int64, c_int64, c_int, c_void_p]
    library.nuq_set_parallel_for.argtypes = [c_void_p]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _runs(blocks: Blocks, scale_count: int) -> tuple[int, int]:
    """The grid's row and run lengths."""
    if scale_count == 1:
        return (math.prod(blocks.shape),) * 2
    return blocks.row, min(blocks.group_size or blocks.row, blocks.row)


@functools.lru_cache(maxsize=1024)
def _grid_sizes(
    blocks: Blocks, dtype: torch.dtype, table: tuple[int, ...], scale_count: int
) -> bytes:
    size, table_count = math.prod(blocks.shape), math.prod(table[:-1])
    table_run = size if table_count == 1 else blocks.channel_run
    tables = table_run, table_count, table[-1]
    return _GRID_SIZES.pack(size, *_runs(blocks, scale_count), scale_count, *tables, _DTYPES[dtype])


def _grid(
    blocks: Blocks,
    dtype: torch.dtype,
    levels: Tensor | None,
    scale: Tensor,
    seed: Tensor | None = None,
) -> bytes:
    sizes = _grid_sizes(blocks, dtype, (0,) if levels is None else levels.shape, scale.numel())
    return sizes + _GRID_ADDRESSES.pack(_address(levels), scale.data_ptr(), _address(seed))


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

    def scale_and_round(
        self,
        x: Tensor,
        levels: Tensor,
        blocks: Blocks,
        scale_dtype: torch.dtype,
        seed: Tensor | None,
    ) -> Tensor:
        count = math.prod(blocks.scale_shape)
        row, run = _runs(blocks, count)
        if run > _LONGEST_RUN or x.numel() // row * -(-row // run) != count:
            return super().scale_and_round(x, levels, blocks, scale_dtype, seed)
        out, scale = torch.empty_like(x), x.new_empty(count, dtype=compute_dtype(x.dtype))
        arguments = _grid(blocks, x.dtype, levels, scale, seed), _DTYPES[scale_dtype]
        _check(
            self._library.nuq_scale_and_round(self._isa, *arguments, x.data_ptr(), out.data_ptr()),
            levels,
        )
        return out

    def block_scale(
        self, x: Tensor, levels: Tensor, blocks: Blocks, scale_dtype: torch.dtype, cover: bool
    ) -> Tensor:
        low, high = self.block_range(x, blocks)
        scale = torch.empty_like(low)
        arguments = _grid(blocks, x.dtype, levels, scale), _DTYPES[scale_dtype], cover
        _check(
            self._library.nuq_scale_from_range(
                self._isa, *arguments, low.data_ptr(), high.data_ptr()
            ),
            levels,
        )
        return scale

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
