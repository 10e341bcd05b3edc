"""The reference's methods, on a native library."""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor

from nuq_observers._kernels import abi, step
from nuq_observers._kernels.reference import Seed
from nuq_observers._kernels.reference_product import Product, ProductForm
from nuq_observers._kernels.reference_step import Kernels
from nuq_observers._kernels.step import Prepared, Step
from nuq_observers._support import checks
from nuq_observers.formats import scales
from nuq_observers.formats.blocks import Blocks, code_bits, compute_dtype, matrix_shape, packed_size

_NO_SAMPLE = 0, 0, step.SAMPLE_HEADER


class Native(Kernels):
    """What the CPU and the CUDA library share."""

    # Longer blocks are cut into runs of this length, so that threads can share them.
    longest_run: int

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self.name, self._library = name, library

    def _fused_rows(self, form: ProductForm) -> int:
        """Up to this many inputs, the fused product is faster than dequantizing the weight."""
        raise NotImplementedError

    def _call(self, function: Any, *arguments: Any) -> int:
        """Calls `function` with the target before the arguments."""
        raise NotImplementedError

    def _check(self, status: int, levels: Tensor | None = None) -> None:
        if status == 0:
            return
        if status == abi.BAD_LEVELS and levels is not None:
            checks.table_values(levels)
        if status == abi.NO_MEMORY:
            raise MemoryError("a native kernel ran out of memory")
        if status == abi.DEVICE_ERROR:
            reason = self._library.nuq_device_error().decode()
            raise RuntimeError(f"a CUDA kernel could not be launched: {reason}")
        raise RuntimeError(f"a native kernel refused its arguments (status {status})")

    def fake_quantize(
        self, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, seed: Seed
    ) -> Tensor:
        out, grid = torch.empty_like(x), abi.grid(blocks, x.dtype, levels, scale, seed)
        status = self._call(self._library.nuq_fake_quantize, grid, x.data_ptr(), out.data_ptr())
        self._check(status, levels)
        return out

    def scale_and_round(
        self, x: Tensor, levels: Tensor, blocks: Blocks, scale_dtype: torch.dtype, seed: Seed
    ) -> Tensor:
        if not self._scales_in_passing(blocks, scale_dtype):
            return super().scale_and_round(x, levels, blocks, scale_dtype, seed)
        out = torch.empty_like(x)
        scale = x.new_empty(blocks.scale_shape, dtype=compute_dtype(x.dtype))
        rule = abi.grid(blocks, x.dtype, levels, scale, seed), abi.DTYPES[scale_dtype]
        status = self._call(self._library.nuq_scale_and_round, *rule, x.data_ptr(), out.data_ptr())
        self._check(status, levels)
        return out

    def _scales_in_passing(self, blocks: Blocks, scale_dtype: torch.dtype) -> bool:
        """Whether a pass can compute each block's scale just before it rounds the block."""
        count = math.prod(blocks.scale_shape)
        row, run = abi.runs(blocks, count)
        are_runs = math.prod(blocks.shape) // row * -(-row // run) == count
        return are_runs and run <= self.longest_run and scale_dtype in abi.DTYPES

    def block_scale(
        self, x: Tensor, levels: Tensor, blocks: Blocks, scale_dtype: torch.dtype, cover: bool
    ) -> Tensor:
        if scale_dtype not in abi.DTYPES:  # The 8-bit rules run in PyTorch, on native ranges.
            return super().block_scale(x, levels, blocks, scale_dtype, cover)
        low, high = self.block_range(x, blocks)
        scale = torch.empty_like(low)
        rule = abi.grid(blocks, x.dtype, levels, scale), abi.DTYPES[scale_dtype], cover
        ends = low.data_ptr(), high.data_ptr()
        self._check(self._call(self._library.nuq_scale_from_range, *rule, *ends), levels)
        return scale

    def encode(
        self, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, seed: Seed
    ) -> Tensor:
        out = x.new_empty(x.shape, dtype=torch.uint8)
        grid = abi.grid(blocks, x.dtype, levels, scale, seed)
        status = self._call(self._library.nuq_encode, grid, x.data_ptr(), out.data_ptr())
        self._check(status, levels)
        return out

    def quantize(
        self,
        x: Tensor,
        levels: Tensor,
        scale: Tensor | None,
        blocks: Blocks,
        scale_dtype: torch.dtype,
        seed: Seed,
        limit: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        rule = 0, 0
        if scale is None:
            row, run = abi.runs(blocks, math.prod(blocks.scale_shape))
            start_on_bytes = (run % 8 == 0 or run == row) and (row % 8 == 0 or row == x.numel())
            if start_on_bytes and self._scales_in_passing(blocks, scale_dtype):
                scale = x.new_empty(blocks.scale_shape, dtype=compute_dtype(x.dtype))
                rule = 1, abi.DTYPES[scale_dtype]
            else:
                scale = self.block_scale(x, levels, blocks, scale_dtype, seed is not None)
        packed = x.new_empty(packed_size(x.numel(), code_bits(levels.shape[-1])), dtype=torch.uint8)
        exceeded = x.new_zeros((), dtype=torch.bool)
        job = abi.PACKING.pack(*rule, limit, packed.data_ptr(), exceeded.data_ptr())
        grid = abi.grid(blocks, x.dtype, levels, scale, seed)
        self._check(self._call(self._library.nuq_quantize, grid, x.data_ptr(), job), levels)
        return packed, scale, exceeded

    def dequantize(
        self, packed: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks, dtype: torch.dtype
    ) -> Tensor:
        out = packed.new_empty(blocks.shape, dtype=dtype)
        return self._dequantize_into(out, packed, levels, scale, blocks)

    def _dequantize_into(
        self, out: Tensor, packed: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks
    ) -> Tensor:
        grid = abi.grid(blocks, out.dtype, levels, scale)
        status = self._call(self._library.nuq_dequantize, grid, packed.data_ptr(), out.data_ptr())
        self._check(status, levels)
        return out

    def prepare_linear(self, form: ProductForm, transposed: bool) -> Product:
        fused = None if transposed else self._fused(form)
        return fused or super().prepare_linear(form, transposed)

    def _fused(self, form: ProductForm) -> Product | None:
        """A product that never writes the weights, if one suits."""
        blocks = form.blocks
        suits = (
            form.rows <= self._fused_rows(form)
            and torch.float64 not in (form.x_dtype, form.dtype)
            and blocks.axis != 1
            and (blocks.shape[1] | blocks.run) % 8 == 0
        )
        return self._product(self._library.nuq_linear, form) if suits else None

    def _product(self, function: Any, form: ProductForm) -> Product:
        """One of the library's products, with all arguments worked out but the addresses."""
        outputs, columns = form.blocks.shape
        sizes = abi.grid_sizes(form.blocks, form.x_dtype, form.table, form.scale_count, columns)
        shape, rest = (*form.x_shape[:-1], outputs), (form.rows, abi.DTYPES[form.scale_dtype])
        addresses, product = abi.GRID_ADDRESSES.pack, abi.PRODUCT.pack

        def run(
            x: Tensor, packed: Tensor, levels: Tensor, scale: Tensor, bias: Any, gains: int = 0
        ) -> Tensor:
            x, bias = x.contiguous(), None if bias is None else bias.contiguous()
            out = x.new_empty(shape)
            grid = sizes + addresses(levels.data_ptr(), scale.data_ptr(), 0)
            job = product(x.data_ptr(), abi.address(bias), out.data_ptr(), *rest, gains)
            if status := self._call(function, grid, packed.data_ptr(), job):
                self._check(status, levels)
            return out

        return run

    def change_basis(
        self, x: Tensor, column_scale: Tensor | None, width: int, back: bool, gains: int = 0
    ) -> Tensor:
        if x.dtype is torch.float64:
            return super().change_basis(x, column_scale, width, back)
        x, scale = x.contiguous(), None if column_scale is None else column_scale.contiguous()
        out, sizes = torch.empty_like(x), (x.numel() // x.shape[-1], x.shape[-1], width)
        job = abi.BASIS.pack(*sizes, abi.DTYPES[x.dtype], back, abi.address(scale), gains)
        self._check(self._call(self._library.nuq_change_basis, job, x.data_ptr(), out.data_ptr()))
        return out

    def mask_gradient(
        self, gradient: Tensor, x: Tensor, levels: Tensor, scale: Tensor, blocks: Blocks
    ) -> Tensor:
        out, grid = torch.empty_like(x), abi.grid(blocks, x.dtype, levels, scale)
        addresses = x.data_ptr(), gradient.data_ptr(), out.data_ptr()
        self._check(self._call(self._library.nuq_mask_gradient, grid, *addresses), levels)
        return out

    def block_range(self, x: Tensor, blocks: Blocks) -> tuple[Tensor, Tensor]:
        if blocks.has_groups:
            return self._run_ranges(x, blocks)
        # (what comes before the channels, the channels, one stretch of a channel)
        layout = -1, math.prod(blocks.scale_shape), blocks.channel_run
        if layout[-1] < 16 and not blocks.is_whole:
            x, layout = blocks.gather(x, 0).contiguous(), (1, layout[1], -1)
        x = x.view(layout)
        low, high = self._run_ranges(x, Blocks(x.shape, None, self.longest_run))
        others = (0, 1, 2) if blocks.is_whole else (0, 2)
        return low.amin(others), high.amax(others)

    def _run_ranges(self, x: Tensor, runs: Blocks) -> tuple[Tensor, Tensor]:
        low = x.new_empty(runs.scale_shape, dtype=compute_dtype(x.dtype))
        high, grid = torch.empty_like(low), abi.grid(runs, x.dtype, None, low)
        addresses = x.data_ptr(), low.data_ptr(), high.data_ptr()
        self._check(self._call(self._library.nuq_run_range, grid, *addresses))
        return low, high

    def accumulate(
        self,
        bins: Tensor,
        left_out: Tensor,
        pivot: float,
        x: Tensor,
        scale: Tensor,
        blocks: Blocks,
        scale_weight: Tensor,
        value_weight: Tensor | None,
    ) -> None:
        binning = bins.data_ptr(), len(bins).bit_length() - 10, pivot
        scratch = self._for_histogram(len(bins), scale_weight, value_weight)
        addresses = map(abi.address, (scale_weight, value_weight, left_out, *scratch))
        into = abi.HISTOGRAM.pack(*binning, *addresses)
        grid = abi.grid(blocks, x.dtype, None, scale)
        self._check(self._call(self._library.nuq_accumulate, grid, x.data_ptr(), into))

    def _for_histogram(
        self, count: int, scale_weight: Tensor, value_weight: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Its `heaviest` and its `tallies`."""
        return None, None

    def prepare_step(self, dtype: torch.dtype, blocks: Blocks, job: Step) -> Prepared:
        levels, fitted, absmax, log_gain, log_gaps, _, sample, counts, rule, narrow, rounds = job
        if narrow not in abi.DTYPES:
            return functools.partial(self._step_with_8_bit_scales, blocks, job)
        layout, real = abi.step_layout(blocks, dtype, levels.shape), compute_dtype(dtype)
        room = 2 * layout.partial_ranges * (rule != step.GIVEN or sample is not None)
        slots, rows, width = _NO_SAMPLE if sample is None else sample.shape
        head = abi.STEP_HEAD.pack(
            *(rule, abi.DTYPES[narrow], 0 if log_gain is None else log_gain.numel(), room),
            *map(abi.address, (levels, fitted, absmax, log_gain, log_gaps)),
        )
        tail = abi.SAMPLE.pack(
            *(abi.address(sample), abi.address(counts), slots, rows),
            *(width - step.SAMPLE_HEADER, blocks.has_groups),
        )
        device, table, function = levels.device, (2, *levels.shape), self._library.nuq_step_forward

        def run(x: Tensor, seed: Seed) -> tuple[Tensor, Tensor, Tensor]:
            out = torch.empty_like(x) if rounds else x.new_empty(0)
            tables = torch.empty(table, dtype=torch.float32, device=device)
            scale = torch.empty(layout.scale_shape, dtype=real, device=device)
            scratch = torch.empty(room, dtype=real, device=device) if room else None
            arguments = head + abi.STEP_MEMORY.pack(tables.data_ptr(), abi.address(scratch)) + tail
            grid, destination = layout.grid(tables, scale, seed), out.data_ptr() if rounds else None
            if status := self._call(function, grid, arguments, x.data_ptr(), destination):
                self._check(status, levels)
            return out, tables, scale

        return run

    def _step_with_8_bit_scales(
        self, blocks: Blocks, job: Step, x: Tensor, seed: Seed
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Their rules run in PyTorch, on native ranges."""
        scale = self.step_scale(x, blocks, job)
        given = job._replace(scale=scale, rule=step.GIVEN, scale_dtype=scale.dtype, log_gain=None)
        return self.prepare_step(x.dtype, blocks, given)(x, seed)

    def step_gradients(
        self,
        x: Tensor,
        gradient: Tensor,
        blocks: Blocks,
        tables: Tensor,
        scale: Tensor,
        seed: Seed,
        masks: bool,
        gain_count: int,
        of_gaps: bool,
        values_each: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        table = tables.shape[1:]
        layout = abi.step_layout(blocks, x.dtype, table)
        masked = torch.empty_like(x) if masks else x.new_empty(0)
        gains = tables.new_empty(gain_count)
        gaps = tables.new_empty(math.prod(table[:-1]) * (table[-1] - 1) * of_gaps)
        room = layout.runs * (gain_count > 0) + layout.level_sums * of_gaps
        scratch = x.new_empty(room, dtype=torch.float64) if room else None
        results = (t.data_ptr() if t.numel() else 0 for t in (masked, gains, gaps))
        job = abi.BACKWARD.pack(
            *(x.data_ptr(), gradient.data_ptr(), *results, abi.address(scratch)),
            *(gain_count, room, values_each),
        )
        grid = layout.grid(tables, scale, seed)
        self._check(self._call(self._library.nuq_step_backward, grid, job))
        return masked, gains, gaps

    def pack(self, codes: Tensor, bits: int) -> Tensor:
        out = codes.new_empty(packed_size(codes.numel(), bits))
        arguments = codes.data_ptr(), codes.numel(), bits, out.data_ptr()
        self._check(self._call(self._library.nuq_pack, *arguments))
        return out

    def unpack(self, packed: Tensor, bits: int, count: int) -> Tensor:
        out = packed.new_empty(count)
        arguments = packed.data_ptr(), count, bits, out.data_ptr()
        self._check(self._call(self._library.nuq_unpack, *arguments))
        return out

    def rotate(self, x: Tensor, run: int, seed: Tensor, inverse: bool, out: Tensor) -> None:
        sizes = len(x), min(run, len(x)), abi.DTYPES[x.dtype]
        job = abi.ROTATION.pack(*sizes, inverse, seed.data_ptr())
        self._check(self._call(self._library.nuq_rotate, job, x.data_ptr(), out.data_ptr()))

    def block_float(self, x: Tensor, mant_bits: int, tile: int, seed: Seed, out: Tensor) -> None:
        (rows, columns), reach = matrix_shape(x.shape), None
        if not tile or tile >= max(rows, columns):
            rows, columns, tile = 1, x.numel(), self.longest_run
            if columns > tile:  # Threads share the one block, in pieces that know its reach.
                reach = scales.magnitude(*self.block_range(x, Blocks(x.shape)))
        sizes = rows, columns, min(tile, rows), min(tile, columns), mant_bits, abi.DTYPES[x.dtype]
        job = abi.BLOCK_FLOAT.pack(*sizes, abi.address(reach), abi.address(seed))
        addresses = x.data_ptr(), out.data_ptr()
        self._check(self._call(self._library.nuq_round_block_float, job, *addresses))

    def sweep(
        self, target: Tensor, base: Tensor, scale: Tensor, coupling: Tensor, levels: Tensor
    ) -> tuple[Tensor, Tensor]:
        groups, rows, columns = target.shape
        target, change = (t.clone(memory_format=torch.contiguous_format) for t in (target, base))
        codes = torch.empty_like(target, dtype=torch.uint8)
        tensors = target, change, scale.contiguous(), coupling.contiguous(), levels, codes
        sizes = groups * rows, columns, rows, math.prod(levels.shape[:-1]), levels.shape[-1]
        job = abi.SWEEP.pack(*sizes, *map(abi.address, tensors))
        self._check(self._call(self._library.nuq_sweep_columns, job))
        return codes, change
