"""Compares a device's kernels with the reference, before anything depends on them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nuq_observers import levels as tables
from nuq_observers._kernels import step
from nuq_observers._kernels.blocks import Blocks
from nuq_observers._kernels.reference_step import Kernels
from nuq_observers.summary import Summary

_SHAPE, _GROUP = (264, 256), 64
_SUMS = "a sum of step_gradients"  # Each backend adds in its own order.


def check(kernels: Kernels, device: torch.device) -> None:
    """Raises RuntimeError if a kernel cannot launch, or gives another result."""
    for name, fault in compare(kernels, device).items():
        if fault is not None:
            raise RuntimeError(f"{name} {fault}")


def compare(kernels: Kernels, device: torch.device) -> dict[str, str | None]:
    """What is wrong with each kernel, or None."""
    faults: dict[str, str | None] = {}
    with torch.device("cpu"), torch.no_grad(), torch.autocast(device.type, enabled=False):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            expected = _results(Kernels(), torch.device("cpu"), dtype)
            for (name, result), (_, wanted) in zip(
                _results(kernels, device, dtype), expected, strict=True
            ):
                agrees = torch.allclose(result.cpu(), wanted, 1e-3 if name == _SUMS else 0, 0)
                fault = None if agrees else f"differs from the reference for {dtype}"
                faults[name] = faults.get(name) or fault
    return faults


def _results(
    kernels: Kernels, device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    values = torch.randn(_SHAPE, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    x, blocks = values.to(device, dtype), Blocks(_SHAPE, None, _GROUP)
    levels, seed = tables.nf4().to(device), torch.tensor(2**40 + 1).to(device)

    scale = kernels.block_scale(x, levels, blocks, torch.bfloat16, False)
    yield "block_scale", scale
    yield "fake_quantize", kernels.fake_quantize(x, levels, scale, blocks, None)
    yield "scale_and_round", kernels.scale_and_round(x, levels, blocks, torch.float16, seed)
    yield "mask_gradient", kernels.mask_gradient(x, x, levels, scale / 2, blocks)
    packed = kernels.pack(kernels.encode(x, levels, scale, blocks, None), 4)
    yield "pack", packed
    yield "unpack", kernels.unpack(packed, 4, x.numel())
    yield "dequantize", kernels.dequantize(packed, levels, scale, blocks, dtype)
    flat, out = x.flatten().float(), torch.empty_like(x)
    kernels.rotate(flat, 1000, seed, False, rotated := torch.empty_like(flat))
    yield "rotate", rotated
    kernels.block_float(x, 5, 24, seed, out)
    yield "block_float", out

    sample = torch.zeros(2, step.STRIPES, step.SAMPLE_HEADER + _GROUP).to(device)
    counts, log_gaps = torch.zeros(2, dtype=torch.int64).to(device), levels[1:] / 4
    job = step.Step(levels, log_gaps=log_gaps, sample=sample, counts=counts, scale_dtype=dtype)
    for cut in (blocks, Blocks(_SHAPE, None, None), Blocks(_SHAPE, 1, None)):
        own = job if cut.axis is None else job._replace(sample=None)
        yield from (("step", result) for result in kernels.step(x, cut, own))
    yield "step", sample
    grid = torch.stack([levels, levels])
    masked, *sums = kernels.step_gradients(x, x, blocks, grid, scale / 2, None, True, 1, True, 1)
    yield "step_gradients", masked
    yield from ((_SUMS, t) for t in sums)

    # With small integers, sums are exact in any order.
    ones, integers = torch.ones_like(scale), torch.arange(-8, 8, dtype=torch.float32).to(device)
    yield "linear", kernels.linear(x[:2].sign(), packed, integers, ones, blocks, dtype, None)
    summary = Summary().to(device)
    kernels.accumulate(
        summary.bins, summary.left_out, 0.0, (x * 8).round(), ones, blocks, ones.double(), None
    )
    yield "accumulate", summary.bins
