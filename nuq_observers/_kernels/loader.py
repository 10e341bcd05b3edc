"""Finds the native library, and picks the backend for a device."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path

import torch

from nuq_observers import _checks
from nuq_observers._kernels import native
from nuq_observers._kernels.reference import Reference

_PACKAGE = "nuq_observers"
_REFERENCE = Reference()


def backend(device: torch.device | str = "cpu") -> str:
    """The kernels that serve `device`: "avx512", "avx2", "neon", "generic" or "reference".

    The environment variable NUQ_BACKEND forces one.
    """
    return kernels_for(torch.device(device)).name


def kernels_for(device: torch.device) -> Reference:
    return _select(device, os.environ.get("NUQ_BACKEND", ""))


def cpu_backends() -> list[str]:
    """Every backend that can run on this CPU, fastest first."""
    try:
        library = _load_cpu_library()
    except OSError:
        return [_REFERENCE.name]
    supported = (name for name, isa in native.INSTRUCTION_SETS.items() if library.nuq_supports(isa))
    return [*supported, _REFERENCE.name]


@functools.cache
def _select(device: torch.device, forced: str) -> Reference:
    if forced:
        _checks.one_of("NUQ_BACKEND on this machine", forced, cpu_backends())
    if forced == _REFERENCE.name or device.type != "cpu":
        return _REFERENCE
    try:
        library = _load_cpu_library()
    except OSError as error:
        warnings.warn(
            f"nuq_observers runs on its slow PyTorch reference, because {error}. Reinstall it with "
            "GCC or Clang present, or set NUQ_BACKEND=reference to silence this.",
            RuntimeWarning,
            stacklevel=2,
        )
        return _REFERENCE
    return native.Native(library, forced or cpu_backends()[0])


def _find(file_name: str) -> Path | None:
    # An editable install extends the package's path, and a source checkout hides an installed copy.
    folders = [
        *sys.modules[_PACKAGE].__path__,
        *(f"{entry or '.'}/{_PACKAGE}" for entry in sys.path),
    ]
    return next((path for f in folders if (path := Path(f, file_name)).is_file()), None)


@functools.cache
def _load_cpu_library() -> ctypes.CDLL:
    path = _find("libnuq_cpu.so")
    if path is None:
        raise OSError("its native kernels were not built")
    library = ctypes.CDLL(str(path.resolve()))
    if library.nuq_abi_version() != native.ABI_VERSION:
        raise OSError(f"{path} was built from another version")
    native.declare(library)
    # Torch's own pool obeys torch.set_num_threads, and avoids a second OpenMP runtime.
    parallel_for = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
    if parallel_for is None:
        message = "this torch does not export torch_parallel_for: nuq_observers uses one thread"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    else:
        library.nuq_set_parallel_for(parallel_for)
    return library
