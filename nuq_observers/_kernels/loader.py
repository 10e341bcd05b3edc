"""Finds the native libraries, and picks the backend for a device."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path

import torch

from nuq_observers._kernels import abi, cpu, cuda, self_check
from nuq_observers._kernels.portable import Portable
from nuq_observers._kernels.reference_step import Kernels
from nuq_observers._support import checks, torch_c
from nuq_observers._support.devices import is_cuda
from nuq_observers._support.tracing import exports_to_onnx

_PACKAGE = "nuq_observers"
_REFERENCE, _PORTABLE = Kernels(), Portable()


def backend(device: torch.device | str = "cpu") -> str:
    """The kernels that serve `device`: "avx512", "avx2", "neon", "generic", "cuda" or "reference".

    The environment variable NUQ_BACKEND forces one. "reference" holds for every device, and the
    others for their own. "cuda" makes it an error if those kernels cannot be used.
    """
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"there is no backend for {device}: torch finds no CUDA device")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return kernels_for(device).name


def kernels_for(device: torch.device) -> Kernels:
    if exports_to_onnx():
        return _PORTABLE
    return _select(device, os.environ.get("NUQ_BACKEND", ""))


def unchecked(device: torch.device, name: str) -> Kernels:
    """One native backend, whatever NUQ_BACKEND says. Raises OSError if it was not built."""
    if is_cuda(device):
        return cuda.Cuda(_open("libnuq_cuda.so"), device.index)
    return cpu.Cpu(_load_cpu_library(), name)


def cpu_backends() -> list[str]:
    """Every backend that can run on this CPU, fastest first."""
    try:
        library = _load_cpu_library()
    except OSError:
        return [_REFERENCE.name]
    supported = (name for name, isa in abi.INSTRUCTION_SETS.items() if library.nuq_supports(isa))
    return [*supported, _REFERENCE.name]


@functools.cache
def _select(device: torch.device, forced: str) -> Kernels:
    if forced:
        allowed = ["cuda"] * torch.cuda.is_available() + cpu_backends()
        checks.one_of("NUQ_BACKEND on this machine", forced, allowed)
    if forced == _REFERENCE.name or not (device.type == "cpu" or is_cuda(device)):
        return _REFERENCE
    if is_cuda(device):
        return _select_cuda(device, required=forced == "cuda")
    try:
        library = _load_cpu_library()
    except OSError as error:
        return _fall_back(device, error, "Install the wheel, or reinstall with GCC or Clang.")
    return cpu.Cpu(library, forced if forced in abi.INSTRUCTION_SETS else cpu_backends()[0])


def _select_cuda(device: torch.device, required: bool) -> Kernels:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("the kernels are checked at first use: run once before the CUDA graph")
    try:
        if torch.version.hip is not None:
            raise OSError("its GPU kernels are for CUDA, and this torch is for ROCm")
        kernels = cuda.Cuda(_open("libnuq_cuda.so"), device.index)
        self_check.disable_faulty(kernels, device)
    except torch.OutOfMemoryError:
        raise  # It says nothing about the kernels.
    except (OSError, RuntimeError) as error:
        if required:
            raise RuntimeError(f"NUQ_BACKEND is 'cuda', but {error}") from error
        remedy = "Install the wheel, or reinstall with an nvcc that suits the driver."
        return _fall_back(device, error, "" if torch.version.hip is not None else remedy)
    if faults := "; ".join(f"{name} {fault}" for name, fault in kernels.disabled.items()):
        if required:
            raise RuntimeError(f"NUQ_BACKEND is 'cuda', but {faults}")
        message = f"nuq_observers uses slower code in place of these kernels on {device}: {faults}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return kernels


def _fall_back(device: torch.device, reason: Exception, remedy: str) -> Kernels:
    sentences = (
        f"nuq_observers runs on its slow PyTorch reference on {device}, because {reason}.",
        remedy,
        "NUQ_BACKEND=reference silences this.",
    )
    warnings.warn(" ".join(filter(None, sentences)), RuntimeWarning, stacklevel=2)
    return _REFERENCE


def _find(file_name: str) -> Path | None:
    # An editable install extends the package's path, and a source checkout hides an installed copy.
    on_path = (f"{entry or '.'}/{_PACKAGE}" for entry in sys.path)
    folders = [*sys.modules[_PACKAGE].__path__, *on_path]
    return next((path for f in folders if (path := Path(f, file_name)).is_file()), None)


def _open(file_name: str) -> ctypes.CDLL:
    path = _find(file_name)
    if path is None:
        raise OSError("its native kernels were not built")
    return abi.open_library(path)


@functools.cache
def _load_cpu_library() -> ctypes.CDLL:
    library = _open("libnuq_cpu.so")
    # Torch's own pool obeys torch.set_num_threads, and avoids a second OpenMP runtime.
    parallel_for = getattr(ctypes.CDLL(torch_c.LIBRARY_PATH), "torch_parallel_for", None)
    if parallel_for is None:
        message = "this torch does not export torch_parallel_for: nuq_observers uses one thread"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    else:
        library.nuq_set_parallel_for(parallel_for)
    return library
