import os

import pytest
import torch
from helpers import run_python

import nuq_observers as nuq
from nuq_observers._kernels import abi, cuda, loader, reference_step, self_check

CPU = torch.device("cpu")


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


class Faulty(cuda.Cuda):
    """The CPU's library in the place of CUDA's. Some of its functions do nothing, or fail."""

    has_tensor_cores = False
    prepare_in_basis = reference_step.Kernels.prepare_in_basis  # That library has no gains.

    def __init__(self, broken, status):
        super().__init__(loader._load_cpu_library(), 0)
        self.broken, self.status, self.calls = broken, status, set()

    def _call(self, function, *arguments):
        self.calls.add(name := function.__name__.removeprefix("nuq_"))
        return self.status if name in self.broken else function(abi.TARGET.pack(0, 0), *arguments)


def select(monkeypatch, kernels, required=False):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(loader, "_open", lambda name: None)
    monkeypatch.setattr(cuda, "Cuda", lambda library, index: kernels)
    return loader._select_cuda(CPU, required)


FUNCTIONS = {
    **{name: name for name in ("fake_quantize", "scale_and_round", "mask_gradient", "encode")},
    **{name: name for name in ("pack", "unpack", "quantize", "dequantize", "rotate", "linear")},
    **{"block_range": "run_range", "block_scale": "scale_from_range", "accumulate": "accumulate"},
    **{"step": "step_forward", "step_gradients": "step_backward", "sweep": "sweep_columns"},
    **{"block_float": "round_block_float", "change_basis": "change_basis"},
}


@pytest.mark.parametrize("share", range(3))
def test_kernels_that_fail_are_disabled_alone(monkeypatch, share):
    broken = sorted(FUNCTIONS)[share::3]
    kernels = Faulty({FUNCTIONS[name] for name in broken}, status=1)
    with pytest.warns(RuntimeWarning, match=f" {broken[0]} fails for torch.float32: .* refused"):
        assert select(monkeypatch, kernels) is kernels
    assert sorted(kernels.disabled) == broken
    assert self_check.compare(kernels, CPU) == dict.fromkeys(FUNCTIONS) | kernels.disabled
    # What takes their place is right, and the other kernels are still native.
    kernels.calls.clear()
    monkeypatch.setattr(self_check, "Cuda", type(None))
    assert not any(self_check.compare(kernels, CPU).values())
    assert kernels.calls == set(FUNCTIONS.values()) - kernels.broken


def test_a_kernel_that_differs_is_an_error_if_cuda_is_required(monkeypatch):
    state = torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match="accumulate differs .*; sweep differs"):
        select(monkeypatch, Faulty({"sweep_columns", "accumulate"}, status=0))
    with pytest.raises(RuntimeError, match="NUQ_BACKEND is 'cuda', but sweep differs"):
        select(monkeypatch, Faulty({"sweep_columns"}, status=0), required=True)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_library_without_code_for_the_device_gives_way_to_the_reference(monkeypatch):
    class Unlaunchable(Faulty):
        @property
        def has_tensor_cores(self):
            raise RuntimeError("a CUDA kernel could not be launched: no kernel image")

    with pytest.warns(RuntimeWarning, match="no kernel image"):
        assert select(monkeypatch, Unlaunchable(set(), 0)).name == "reference"
    with pytest.raises(RuntimeError, match="no kernel image"):
        select(monkeypatch, Unlaunchable(set(), 0), required=True)


def test_on_rocm_nobody_is_sent_for_nvcc(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.warns(RuntimeWarning, match="this torch is for ROCm") as caught:
        assert select(monkeypatch, Faulty(set(), 0)).name == "reference"
    assert "nvcc" not in str(caught[0].message)


def test_the_reference_refuses_to_be_captured_in_a_training_step(monkeypatch):
    monkeypatch.setenv("NUQ_BACKEND", "reference")
    (module := nuq.FakeQuantize())(x := torch.randn(64))
    monkeypatch.setattr(reference_step, "is_capturing", lambda x: True)
    with pytest.raises(RuntimeError, match="only with the native CUDA kernels"):
        module(x)


@pytest.mark.skipif(not loader._find("libnuq_cuda.so"), reason="it was built without nvcc")
def test_a_launch_that_fails_is_an_error():
    library, codes = loader._open("libnuq_cuda.so"), torch.zeros(8, dtype=torch.uint8)
    no_such_device = abi.TARGET.pack(10_000, 0)
    status = library.nuq_pack(no_such_device, codes.data_ptr(), 8, 4, codes.data_ptr())
    with pytest.raises(RuntimeError, match=r"could not be launched: \w+"):
        cuda.Cuda(library, 0)._check(status)
