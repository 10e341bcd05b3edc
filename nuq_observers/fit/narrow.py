"""Large products in bfloat16, which is several times as fast where the processor has it.

Each sum is taken in float32, and rounded once.
"""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nuq_observers._support import devices

NARROW = torch.bfloat16
_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}
_LEAST_SIZE, _LEAST_ROWS = 2**16 + 1, 32  # Below these, converting costs what the product saves.
_TILE = 256
_MM, _ADDMM = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


def is_native(dtype: Any, device: torch.device) -> bool:
    """Whether the device multiplies in this half precision with instructions of its own."""
    if devices.is_cuda(device):
        return dtype is torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and any(map(devices.cpu_has, _INSTRUCTIONS.get(dtype, ())))


def pays(size: int) -> bool:
    """For a matrix with this many elements."""
    return size >= _LEAST_SIZE


def add_upper_squares(sums: Tensor, columns: Tensor) -> None:
    """Adds ``columns @ columns.T`` to the tiles of `sums` that `mirror` reads."""
    step = _step(sums)
    for first in range(0, len(sums), step):
        sums[first : first + step, first:] += columns[first : first + step] @ columns[first:].T


def mirror(sums: Tensor) -> None:
    step = _step(sums)
    for end in range(step, len(sums), step):
        sums[end:, end - step : end] = sums[end - step : end, end:].T


def _step(sums: Tensor) -> int:
    """A GPU would rather have few launches."""
    return _TILE if sums.is_cpu else max(_TILE, len(sums) // 4)


class NarrowProducts(TorchDispatchMode):
    """Narrows the large products of a model's passes. Their operands and results stay float32."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # The batches take turns, with a layer's float weight and with its rounded one.
        self._recent: collections.deque[tuple[Any, Tensor, Tensor]] = collections.deque(maxlen=2)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is _MM or func is _ADDMM) and not kwargs and all(map(_is_plain, args)):
            *bias, x, weight = args
            if len(x) >= _LEAST_ROWS and pays(weight.numel()):
                product = (x.to(NARROW) @ self._narrowed(weight)).float()
                return product.add_(*bias) if bias else product
        return func(*args, **kwargs or {})

    def _narrowed(self, weight: Tensor) -> Tensor:
        key = weight.data_ptr(), weight.shape, weight.stride(), weight._version
        for known, _, narrowed in self._recent:
            if known == key:
                return narrowed
        # The weight is held, so that no other takes its address.
        self._recent.append((key, weight, narrowed := weight.to(NARROW)))
        return narrowed


def _is_plain(x: Any) -> bool:
    is_dense = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return is_dense and x.dtype is torch.float32 and not x.is_inference()
