import gc
import os

import pytest
import torch

from nuq_observers._kernels.loader import cpu_backends

os.environ["MPLBACKEND"] = "Agg"


def pytest_collection_finish():
    # The collector would otherwise keep walking all that torch and transformers have imported.
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def nothing_compiled():
    """All Sequentials share one limit on recompilations, whichever test compiles them."""
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=cpu_backends())
def backend(request, monkeypatch):
    """Runs a test on every backend that this machine has."""
    monkeypatch.setenv("NUQ_BACKEND", request.param)
    return request.param
