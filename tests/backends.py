"""The backends of the parity suite: this CPU's, a GPU, and the CUDA source in the emulator."""

import contextlib
import ctypes
import functools
import os
from pathlib import Path
from unittest import mock

import torch
from helpers import assert_same_bits
from torch.utils import _pytree as pytree

from nuq_observers._kernels import abi, cuda, loader

# tests/_kernels/test_emulator.py sets this, for a second run of the suite under the sanitizers.
EMULATOR = os.environ.get("NUQ_TEST_EMULATOR")


class Emulated(cuda.Cuda):
    def __init__(self, backwards, architecture=90):
        super().__init__(abi.open_library(Path(EMULATOR)), 0)
        ctypes.c_int.in_dll(self._library, "emulator_runs_backwards").value = backwards
        ctypes.c_int.in_dll(self._library, "emulator_architecture").value = architecture

    def _call(self, function, *arguments):
        return function(abi.TARGET.pack(0, 0), *arguments)


class OnGpu:
    """Takes CPU tensors to the real kernels, and brings the results back."""

    name = "cuda"

    def __getattr__(self, kernel):
        return _through_the_gpu(kernel, getattr(gpu_kernels(), kernel))


def _through_the_gpu(kernel, function):
    def call(*arguments):
        result = function(*(moved := pytree.tree_map_only(torch.Tensor, _on_gpu, arguments)))
        if kernel == "step" and (job := arguments[-1]).sample is not None:
            job.sample.copy_(moved[-1].sample), job.counts.copy_(moved[-1].counts)
        if kernel == "accumulate":
            return [arguments[i].copy_(moved[i]) for i in range(2)]
        if kernel in ("rotate", "block_float"):
            return arguments[-1].copy_(moved[-1])
        if callable(result):
            return _through_the_gpu("", result)
        return result.cpu() if torch.is_tensor(result) else tuple(r.cpu() for r in result)

    return call if callable(function) else function


def _on_gpu(tensor):
    """At the same offset, so that an unaligned tensor stays unaligned."""
    room = torch.empty(tensor.storage_offset() + tensor.numel(), dtype=tensor.dtype, device="cuda")
    return room[tensor.storage_offset() :].view(tensor.shape).copy_(tensor)


@functools.cache
def gpu_kernels():
    return loader._select_cuda(torch.device("cuda", 0), required=True)


def native_backends():
    if EMULATOR:
        return ["forwards", "backwards"]
    return loader.cpu_backends()[:-1] + ["cuda"] * torch.cuda.is_available()


@contextlib.contextmanager
def using(backend):
    """Sends every CPU tensor to one backend."""
    if backend in loader.cpu_backends():
        with mock.patch.dict(os.environ, NUQ_BACKEND=backend):
            assert loader.backend() == backend
            yield
        return
    kernels = OnGpu() if backend == "cuda" else Emulated(backend == "backwards")
    with mock.patch.object(loader, "_select", lambda device, forced: kernels):
        yield


def assert_parity(native, compute):
    with using("reference"):
        expected = compute()
    with using(native):
        for actual, wanted in zip(compute(), expected, strict=True):
            assert_same_bits(actual, wanted)
