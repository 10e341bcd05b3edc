"""The flows on a simulated device: with the limits of Apple's MPS, and as a GPU."""

import os
import re
from pathlib import Path

import pytest
from helpers import run_python, torchrun
from toolchain import emulated_kernels

HERE = Path(__file__).parent
pytestmark = pytest.mark.xdist_group("simulated")


@pytest.fixture(autouse=True)
def device(monkeypatch):
    monkeypatch.setenv("NUQ_TEST_DEVICE", "toy")
    for folder in (HERE, HERE.parent):
        monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return emulated_kernels(tmp_path_factory.mktemp("emulator"), "-O1", "-fvisibility=hidden")


def passing(plugin, rules, chosen):
    options = "-q", "-p", plugin, "-p", "no:cacheprovider", "-k", chosen
    printed = run_python(None, "-m", "pytest", *options, HERE / "flows.py", HERE / rules).stdout
    assert "skipped" not in printed
    return int(re.search(r"(\d+) passed", printed)[1])


def test_no_float64_and_no_missing_operator_reaches_mps():
    # Torch's own recurrent layers take a fused path on this device.
    chosen = "rules.py or TestTools or TestFlows or (TestObservers and OptimalObserver)"
    left_out = "recurrent or transformers or block_by_block or torchs_flows"
    assert passing("simulated", "rules.py", f"({chosen}) and not ({left_out})") >= 51


def test_every_flow_on_the_cuda_kernels_and_what_it_costs(emulator, monkeypatch):
    monkeypatch.setenv("NUQ_TEST_EMULATOR", str(emulator))
    # The observers differ only on the host, and the simulated products have no TF32.
    chosen = "(not TestObservers or OptimalObserver) and not tf32"
    assert passing("simulated_cuda", "costs.py", chosen) >= 100


def test_ddp_and_the_hook_on_the_cuda_kernels(emulator, monkeypatch):
    monkeypatch.setenv("NUQ_TEST_EMULATOR", str(emulator))
    assert torchrun(HERE / "ranks_job.py", "cpu:gloo", "ddp", "hook").count("agreed") == 2
