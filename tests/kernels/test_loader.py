import os

import pytest
import torch
from helpers import run_python

import nuq_observers as nuq
from nuq_observers._kernels import abi, loader, native
from nuq_observers._kernels.reference_step import Kernels


def test_forcing_a_backend(backend):
    assert nuq.backend() == backend
    assert nuq.backend("meta") == "reference"


def test_an_unknown_backend_lists_the_known_ones(monkeypatch):
    monkeypatch.setenv("NUQ_BACKEND", "sse9")
    with pytest.raises(ValueError, match="NUQ_BACKEND.*'reference', got 'sse9'"):
        nuq.backend()


def test_without_the_library_the_reference_runs_and_says_so_once():
    code = """
import warnings, torch, nuq_observers as nuq
from nuq_observers._kernels import loader
loader._find = lambda name: None
warnings.simplefilter("always")
x = torch.randn(1000)
nuq.quantize(x, nuq.fit_levels(x, 3)).dequantize()
print(nuq.backend())
"""
    result = run_python(code, env={**os.environ, "NUQ_BACKEND": ""})
    assert result.stdout.strip() == "reference"
    assert result.stderr.count("native kernels were not built") == 1


class Skewed(Kernels):
    name = "cuda"

    def pack(self, codes, bits):
        return super().pack(codes.flip(0), bits)


class Unlaunchable(Kernels):
    def block_scale(self, *arguments):
        raise RuntimeError("a CUDA kernel could not be launched: no kernel image")


@pytest.mark.parametrize(
    ("faulty", "cause"), [(Skewed, "pack differs"), (Unlaunchable, "no kernel image")]
)
def test_kernels_that_fail_their_check_give_way_to_the_reference(monkeypatch, faulty, cause):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(loader, "_open", lambda name: None)
    monkeypatch.setattr(native, "Cuda", lambda library, index: faulty())
    state, device = torch.get_rng_state(), torch.device("cpu")
    with pytest.warns(RuntimeWarning, match=cause):
        assert loader._select_cuda(device, required=False).name == "reference"
    with pytest.raises(RuntimeError, match=cause):
        loader._select_cuda(device, required=True)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(not loader._find("libnuq_cuda.so"), reason="it was built without nvcc")
def test_a_launch_that_fails_is_an_error():
    library, codes = loader._open("libnuq_cuda.so"), torch.zeros(8, dtype=torch.uint8)
    no_such_device = abi.TARGET.pack(10_000, 0)
    status = library.nuq_pack(no_such_device, codes.data_ptr(), 8, 4, codes.data_ptr())
    with pytest.raises(RuntimeError, match=r"could not be launched: \w+"):
        native.Cuda(library, 0)._check(status)
