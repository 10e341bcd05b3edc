import doctest
import importlib
import re
from pathlib import Path

import pytest
from helpers import run_python

import nuq_observers as nuq

ROOT = Path(__file__).parents[1]


def test_the_version_is_stated_alike():
    assert f'\nversion = "{nuq.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_the_oldest_packages_that_are_tested_are_the_declared_ones():
    project = (
        (ROOT / "pyproject.toml").read_text().partition("[project]")[2].partition("\ndev =")[0]
    )
    pinned = re.findall(r"(?m)^(\w+)==(.+)$", (ROOT / "tests/oldest.txt").read_text())
    assert set(re.findall(r'"(\w+)>=([^"]+)"', project)) == set(pinned)


def test_importing_loads_nothing_heavy():
    heavy = {
        "matplotlib",
        "scipy",
        "torch._dynamo",
        "transformers",
        "torchao",
        "onnx",
        "torch.onnx",
    }
    code = f"import sys, nuq_observers; print({heavy} & set(sys.modules))"
    assert run_python(code).stdout.strip() == "set()"


def test_our_flows_work_without_torch_ao(tmp_path):
    code = """
import sys, torch
sys.modules["torch.ao.quantization"] = None
import nuq_observers as nuq
model = nuq.prepare_qat(torch.nn.Linear(8, 8), nuq.qconfig(nuq.OptimalObserver, nuq.APoTObserver))
model(x := torch.randn(4, 8))
nuq.save(nuq.convert(model), sys.argv[1])
nuq.quantize_model(torch.nn.Linear(8, 8), nuq.qconfig(nuq.OptimalObserver), [x], progress=False)
print(torch.equal(nuq.load(torch.nn.Linear(8, 8), sys.argv[1])(x), model.eval()(x)))
"""
    assert run_python(code, tmp_path / "model").stdout.strip() == "True"


@pytest.mark.parametrize(
    "name", ["levels", "ops.arguments", "packed", "fit.tensor", "compress.registry", "bfp.formats"]
)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(f"nuq_observers.{name}"))
    assert result.attempted and not result.failed
