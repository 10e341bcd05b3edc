"""The C interface that csrc/nuq.h declares, for ctypes.

Its structures are passed as bytes, which take a fifth of the time of a ctypes.Structure to make.
"""

import ctypes
import functools
import math
import struct
from ctypes import c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nuq_observers._kernels import step
from nuq_observers.formats import Blocks

VERSION = 8
INSTRUCTION_SETS = {"avx512": 2, "avx2": 1, "neon": 3, "generic": 0}  # Fastest first.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.float64: 3}
BAD_LEVELS, NO_MEMORY, DEVICE_ERROR = 2, 3, 4

TARGET, HISTOGRAM, PRODUCT, SWEEP = map(struct.Struct, ("qP", "Pqd5P", "PPPqqP", "5q6P"))
ROTATION, BLOCK_FLOAT, PACKING = map(struct.Struct, ("4qP", "6q2P", "2qd2P"))
STEP_HEAD, STEP_MEMORY, SAMPLE, BACKWARD = map(struct.Struct, ("4q5P", "2P", "2P4q", "6P2qd"))
MARKING, SELECTION, BASIS = map(struct.Struct, ("2qdPqd", "4q3P", "5q2P"))
_GRID_SIZES, GRID_ADDRESSES = struct.Struct("8q"), struct.Struct("3P")
_SHORTEST_RUN, _SLAB_LINES, _TABLE_PART = 16, 64, 16384

_ON_GRID: list[Any] = [c_char_p, c_char_p]
_ON_CODES = [c_char_p, c_void_p, c_int64, c_int, c_void_p]
_ARGUMENTS: dict[str, list[Any]] = {
    "fake_quantize": [*_ON_GRID, c_void_p, c_void_p],
    "scale_and_round": [*_ON_GRID, c_int, c_void_p, c_void_p],
    "scale_from_range": [*_ON_GRID, c_int, c_int, c_void_p, c_void_p],
    "encode": [*_ON_GRID, c_void_p, c_void_p],
    "quantize": [*_ON_GRID, c_void_p, c_char_p],
    "dequantize": [*_ON_GRID, c_void_p, c_void_p],
    "mask_gradient": [*_ON_GRID, c_void_p, c_void_p, c_void_p],
    "run_range": [*_ON_GRID, c_void_p, c_void_p, c_void_p],
    "accumulate": [*_ON_GRID, c_void_p, c_char_p],
    "step_forward": [*_ON_GRID, c_char_p, c_void_p, c_void_p],
    "step_backward": [*_ON_GRID, c_char_p],
    "pack": _ON_CODES,
    "unpack": _ON_CODES,
    "linear": [*_ON_GRID, c_void_p, c_char_p],
    "change_basis": [*_ON_GRID, c_void_p, c_void_p],
    "rotate": [*_ON_GRID, c_void_p, c_void_p],
    "round_block_float": [*_ON_GRID, c_void_p, c_void_p],
    "sweep_columns": [c_char_p, c_char_p],
    # The CUDA library alone
    "has_tensor_cores": [c_char_p, c_void_p],
    "linear_on_tensor_cores": [*_ON_GRID, c_void_p, c_char_p],
    # The CPU library alone
    "set_parallel_for": [c_void_p],
    "mark_above": [c_void_p, c_void_p],
    "move_marked": [c_char_p, c_void_p],
    "optimal_levels": [c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int, c_void_p],
}


def open_library(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path.resolve()))
    if library.nuq_abi_version() != VERSION:
        raise OSError(f"{path} was built from another version")
    for name, arguments in _ARGUMENTS.items():
        if function := getattr(library, f"nuq_{name}", None):
            function.argtypes = arguments
    if function := getattr(library, "nuq_device_error", None):
        function.restype = c_char_p
    return library


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def runs(blocks: Blocks, scale_count: int, row: int | None = None) -> tuple[int, int]:
    """The grid's row and run lengths. Under one scale any row serves: by default, everything."""
    if scale_count == 1:
        return (row or math.prod(blocks.shape),) * 2
    return blocks.row, blocks.run


def grid(
    blocks: Blocks,
    dtype: torch.dtype,
    levels: Tensor | None,
    scale: Tensor,
    seed: Tensor | None = None,
    row: int | None = None,
) -> bytes:
    table = (0,) if levels is None else levels.shape
    sizes = grid_sizes(blocks, dtype, table, scale.numel(), row)
    return sizes + GRID_ADDRESSES.pack(address(levels), scale.data_ptr(), address(seed))


@functools.lru_cache(maxsize=1024)
def grid_sizes(
    blocks: Blocks, dtype: torch.dtype, table: tuple[int, ...], scale_count: int, row: int | None
) -> bytes:
    return _sizes(blocks, dtype, table, (*runs(blocks, scale_count, row), scale_count))


def _sizes(
    blocks: Blocks, dtype: torch.dtype, table: tuple[int, ...], scales: tuple[int, int, int]
) -> bytes:
    size, table_count = math.prod(blocks.shape), math.prod(table[:-1])
    tables = size if table_count == 1 else blocks.channel_run, table_count, table[-1]
    return _GRID_SIZES.pack(size, *scales, *tables, DTYPES[dtype])


class StepLayout(NamedTuple):
    """The sizes of a step's grid and of its scratch memory, as csrc/step.h counts them."""

    sizes: bytes
    scale_shape: tuple[int, ...]
    partial_ranges: int
    runs: int
    level_sums: int

    def grid(self, tables: Tensor, scale: Tensor, seed: Tensor | None) -> bytes:
        return self.sizes + GRID_ADDRESSES.pack(tables.data_ptr(), scale.data_ptr(), address(seed))


@functools.lru_cache(maxsize=1024)
def step_layout(blocks: Blocks, dtype: torch.dtype, table: tuple[int, ...]) -> StepLayout:
    (row, run), run_count = step.runs(blocks), step.run_count(blocks)
    size, scale_count = math.prod(blocks.shape), math.prod(blocks.scale_shape)
    partial_ranges, columns = run_count, scale_count * run
    if 1 < scale_count < run_count and run < _SHORTEST_RUN:
        partial_ranges = -(-size // (columns * _SLAB_LINES)) * columns
    parts = -(-size // (math.prod(table[:-1]) * _TABLE_PART))
    sizes = _sizes(blocks, dtype, table, (row, run, scale_count))
    level_sums = parts * math.prod(table)
    return StepLayout(sizes, blocks.scale_shape, partial_ranges, run_count, level_sums)
