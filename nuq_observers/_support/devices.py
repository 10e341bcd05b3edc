"""What a device can be trusted to do. Apple's MPS, for one, has no float64."""

import torch
from torch import Tensor


def is_complete(device: torch.device) -> bool:
    """Whether it is sure to have float64, and every operator."""
    return device.type in ("cpu", "cuda", "meta")


def float64_home(device: torch.device) -> torch.device:
    """Where float64 work on data from `device` is done: there, or else on the CPU."""
    return device if is_complete(device) else torch.device("cpu")


def in_float64(x: Tensor) -> Tensor:
    return x.to(float64_home(x.device)).double()


def widest_dtype(device: torch.device) -> torch.dtype:
    """For work that must stay on `device`."""
    return torch.float64 if is_complete(device) else torch.float32


def host_bytes(x: Tensor) -> memoryview:
    return x.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
