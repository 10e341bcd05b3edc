import os

import pytest
from helpers import run_python

import nuq_observers as nuq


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
