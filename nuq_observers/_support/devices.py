"""What a device can be trusted to do. Apple's MPS, for one, has no float64."""

import torch
from torch import Tensor

_CUDA = "cuda"


def is_cuda(device: torch.device) -> bool:
    return device.type == _CUDA


def cpu_has(instructions: str) -> bool:
    """By torch's name for them. Older releases do not tell."""
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(features.get(instructions))


def is_complete(device: torch.device) -> bool:
    """Whether it is sure to have float64, and every operator."""
    return device.type in ("cpu", _CUDA, "meta")


def float64_home(device: torch.device) -> torch.device:
    """Where float64 work on data from `device` is done: there, or else on the CPU."""
    return device if is_complete(device) else torch.device("cpu")


def in_float64(x: Tensor) -> Tensor:
    return x.to(float64_home(x.device)).double()


def widest_dtype(device: torch.device) -> torch.dtype:
    """For work that must stay on `device`."""
    return torch.float64 if is_complete(device) else torch.float32


def seeded(device: torch.device | None, seed: int) -> torch.Generator:
    """For random numbers that `device` will use. A GPU draws its own."""
    return torch.Generator(device if device and is_cuda(device) else "cpu").manual_seed(seed)


def sent(small: Tensor, device: torch.device) -> Tensor:
    """`small` on `device`. The host does not wait for a GPU to take up to 64 KiB."""
    return small.to(device, non_blocking=is_cuda(device))


def host_bytes(x: Tensor) -> memoryview:
    return x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
