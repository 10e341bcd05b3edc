"""Compares a device's kernels with the reference, before anything depends on them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nuq_observers import levels as tables
from nuq_observers._kernels import step
from nuq_observers._kernels.cpu import Cpu
from nuq_observers._kernels.cuda import TENSOR_CORE_PRODUCT, Cuda
from nuq_observers._kernels.reference_product import Matrix, ProductForm
from nuq_observers._kernels.reference_step import Kernels
from nuq_observers.formats import Blocks

_SHAPE, _GROUP = (264, 256), 64
_BLOCKS, _REFERENCE = Blocks(_SHAPE, None, _GROUP), Kernels()


def compare(kernels: Kernels, device: torch.device) -> dict[str, str | None]:
    """What is wrong with each kernel, or None. A disabled kernel keeps the fault that it had."""
    return dict(_faults(kernels, device))


def disable_faulty(kernels: Cuda, device: torch.device) -> None:
    """Raises RuntimeError if the library cannot run on the device at all."""
    for name, fault in _faults(kernels, device):
        if fault is not None:
            kernels.disable(name, fault)


class _Inputs(NamedTuple):
    """They come from the reference, so that one kernel's fault does not show in the next."""

    x: Tensor
    levels: Tensor
    seed: Tensor
    scale: Tensor
    codes: Tensor
    packed: Tensor


class _Sum(NamedTuple):
    """A result that each backend adds up in its own order."""

    value: Tensor


_Results = Sequence[Tensor | _Sum]
_Case = Callable[[Kernels, _Inputs], _Results]


def cases(kernels: Kernels) -> dict[str, _Case]:
    """By the name of each kernel."""
    found = _CASES | (_CPU_CASES if isinstance(kernels, Cpu) else {})
    # The question fails if the library has no code for the device, or does not suit the driver.
    if not (isinstance(kernels, Cuda) and kernels.has_tensor_cores):
        del found[TENSOR_CORE_PRODUCT]
    return found


def inputs() -> list[_Inputs]:
    return [_inputs(dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)]


def agrees(case: _Case, kernels: Kernels, device: torch.device, given: _Inputs) -> bool:
    with (
        torch.device("cpu"),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast(device.type, enabled=False),
    ):
        expected, moved = case(_REFERENCE, given), _Inputs(*(t.to(device) for t in given))
        return all(map(_agree, case(kernels, moved), expected))


def _faults(kernels: Kernels, device: torch.device) -> Iterator[tuple[str, str | None]]:
    known, every = kernels.disabled if isinstance(kernels, Cuda) else {}, inputs()
    for name, case in cases(kernels).items():
        faults = (_fault(case, kernels, device, given) for given in every)
        yield name, known.get(name) or next(filter(None, faults), None)


def _inputs(dtype: torch.dtype) -> _Inputs:
    with torch.device("cpu"):
        x = torch.randn(_SHAPE, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
        x, levels = x.to(dtype), tables.nf4()
        scale = _REFERENCE.block_scale(x, levels, _BLOCKS, torch.bfloat16, False)
        codes = _REFERENCE.encode(x, levels, scale, _BLOCKS, None)
        return _Inputs(x, levels, torch.tensor(2**40 + 1), scale, codes, _REFERENCE.pack(codes, 4))


def _fault(case: _Case, kernels: Kernels, device: torch.device, given: _Inputs) -> str | None:
    try:
        is_right = agrees(case, kernels, device, given)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return f"fails for {given.x.dtype}: {error}"
    return None if is_right else f"differs from the reference for {given.x.dtype}"


def _agree(result: Tensor | _Sum, wanted: Tensor | _Sum) -> bool:
    if isinstance(result, _Sum) or isinstance(wanted, _Sum):
        return torch.allclose(result[0].cpu(), wanted[0], 1e-3, 0)
    return torch.equal(result.cpu(), wanted)


def _quantize(kernels: Kernels, given: _Inputs) -> _Results:
    x, levels = given.x, given.levels
    return [
        *kernels.quantize(x, levels, None, _BLOCKS, torch.bfloat16, None, 100.0),
        *kernels.quantize(x, levels[::2].clone(), given.scale, _BLOCKS, x.dtype, given.seed, 1.0),
    ]


def _rotate(kernels: Kernels, given: _Inputs) -> _Results:
    flat = given.x.flatten().float()
    kernels.rotate(flat, 1000, given.seed, False, out := torch.empty_like(flat))
    return [out]


def _block_float(kernels: Kernels, given: _Inputs) -> _Results:
    kernels.block_float(given.x, 5, 24, given.seed, out := torch.empty_like(given.x))
    return [out]


def _step(kernels: Kernels, given: _Inputs) -> _Results:
    x, levels = given.x, given.levels
    sample = levels.new_zeros(2, step.STRIPES, step.SAMPLE_HEADER + _GROUP)
    counts, log_gaps = given.seed.new_zeros(2), levels[1:] / 4
    job = step.Step(levels, log_gaps=log_gaps, sample=sample, counts=counts, scale_dtype=x.dtype)
    return [
        *kernels.step(x, _BLOCKS, job),
        *kernels.step(x, Blocks(_SHAPE), job),
        *kernels.step(x, Blocks(_SHAPE, 1), job._replace(sample=None)),
        sample,
    ]


def _step_gradients(kernels: Kernels, given: _Inputs) -> _Results:
    x, grid = given.x, (_BLOCKS, torch.stack([given.levels] * 2), given.scale / 2)
    masked, *sums = kernels.step_gradients(x, x, *grid, None, True, 1, True, 1)
    return [masked, *map(_Sum, sums)]


def _accumulate(kernels: Kernels, given: _Inputs) -> _Results:
    bins = given.x.new_zeros((512 << 7) + 1, 2, dtype=torch.float64)
    left_out, ones = given.seed.new_zeros(()), torch.ones_like(given.scale)
    whole = (given.x * 8).round()  # Sums of small integers are exact in any order.
    kernels.accumulate(bins, left_out, 0.0, whole, ones, _BLOCKS, ones.double(), None)
    return [bins]


def _sweep(kernels: Kernels, given: _Inputs) -> _Results:
    x = given.x[:, :40].float()
    target, base, scale = x[:36].unflatten(0, (3, 2, 6))
    return kernels.sweep(target, base, scale, x[:80].unflatten(0, (2, 40)) / 8, given.levels)


def _product(
    kernels: Kernels, given: _Inputs, rows: int, bits: int, group: int, width: int = 1
) -> Tensor:
    """Of small integers, whose sums are exact in any order and in every dtype."""
    x, blocks = given.x, Blocks((40, _SHAPE[1]), None, group)
    levels = (torch.arange(2**bits, dtype=torch.float32) - 2 ** (bits - 1)).to(x.device)
    scale = x[:40, : blocks.scale_shape[1]].sign().contiguous()
    packed, inputs = given.packed[: 40 * _SHAPE[1] * bits // 8], (x[:rows] / 3).round()
    form = ProductForm.of(inputs, Matrix(packed, levels, scale, blocks, x.dtype))
    if width == 1:
        return kernels.prepare_linear(form, False)(inputs, packed, levels, scale, None)
    return kernels.prepare_in_basis(form, False, width)(inputs, packed, levels, scale, None)


def _on_tensor_cores(kernels: Kernels, given: _Inputs) -> _Results:
    if given.x.dtype is torch.float32:
        return []
    forms = itertools.product((3, 11, 35), (2, 3, 4), (32, 64))
    return [_product(kernels, given, *form) for form in forms]


def _change_basis(kernels: Kernels, given: _Inputs) -> _Results:
    x, columns = given.x[:6], given.x[6].abs().bfloat16()
    both = [kernels.change_basis(x, columns, 64, back) for back in (False, True)]
    return [*both, _product(kernels, given, 2, 2, 64, width=4)]


def _selection(kernels: Kernels, given: _Inputs) -> _Results:
    x = given.x.flatten().float()
    bitmap, count, rest = kernels.mark_above(x, 0.5)
    taken, out = kernels.take_marked(x, bitmap, count, len(x)), torch.zeros_like(x)
    kernels.put_marked(taken, bitmap, count, len(x), out)
    return [bitmap, _Sum(torch.tensor(rest)), taken, out]


# A kernel comes after those that it calls, which are then sound or disabled.
_CASES: dict[str, _Case] = {
    "block_range": lambda k, g: k.block_range(g.x, _BLOCKS),
    "block_scale": lambda k, g: [k.block_scale(g.x, g.levels, _BLOCKS, torch.bfloat16, False)],
    "fake_quantize": lambda k, g: [
        k.fake_quantize(g.x, g.levels, scale, _BLOCKS, None) for scale in (g.scale, g.scale[0, 0])
    ],
    "scale_and_round": lambda k, g: [
        k.scale_and_round(g.x, g.levels, _BLOCKS, torch.float16, g.seed)
    ],
    "mask_gradient": lambda k, g: [k.mask_gradient(g.x, g.x, g.levels, g.scale / 2, _BLOCKS)],
    "encode": lambda k, g: [k.encode(g.x, g.levels, g.scale, _BLOCKS, None)],
    "pack": lambda k, g: [k.pack(g.codes, 4)],
    "unpack": lambda k, g: [k.unpack(g.packed, 4, g.x.numel())],
    "quantize": _quantize,
    "dequantize": lambda k, g: [k.dequantize(g.packed, g.levels, g.scale, _BLOCKS, g.x.dtype)],
    "rotate": _rotate,
    "block_float": _block_float,
    "step": _step,
    "step_gradients": _step_gradients,
    "accumulate": _accumulate,
    "sweep": _sweep,
    "linear": lambda k, g: [_product(k, g, 2, 4, 16)],  # Tensor cores take no groups of 16.
    TENSOR_CORE_PRODUCT: _on_tensor_cores,
    "change_basis": _change_basis,
}
_CPU_CASES: dict[str, _Case] = {
    "linear of a batch": lambda k, g: [_product(k, g, 25, 4, 32)],
    "selection": _selection,
}
