import gc
import json
import os

import pytest
import torch

from nuq_observers import cli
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


@pytest.fixture
def command_folder(tmp_path, monkeypatch):
    """An empty working folder for the command, which also silences transformers."""
    from transformers import logging

    monkeypatch.chdir(tmp_path)
    verbosity = logging.get_verbosity()
    yield
    logging.set_verbosity(verbosity)


@pytest.fixture
def run_for_json(command_folder, capsys):
    """The command's result and what it `said`, or with `code` its error."""

    def running(*arguments, code=0):
        capsys.readouterr()
        quiet = ["--quiet"] * (arguments[0] in ("quantize", "evaluate"))
        found, output = cli.main([*map(str, arguments), "--json", *quiet]), capsys.readouterr()
        assert found == code, output.err
        return output.err if code else json.loads(output.out) | {"said": output.err}

    return running
