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


def test_transformers_is_left_alone_until_one_of_its_layers_is_packed(tmp_path):
    code = """
import sys, torch, transformers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedModel
before = dict(vars(PreTrainedModel))
import nuq_observers as nuq
qconfig = nuq.qconfig(nuq.OptimalObserver)
nuq.dequantize(nuq.quantize_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), qconfig))
assert "nuq_observers.adapters.hf" not in sys.modules
import nuq_observers.hf
assert dict(vars(PreTrainedModel)) == before
config = GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, tie_word_embeddings=False)
model = GPT2LMHeadModel(config).eval()
model.lm_head = nuq.quantize_model(model.lm_head, qconfig)  # One of torch's own layers, alone.
model.save_pretrained(sys.argv[1])
print(GPT2LMHeadModel.from_pretrained(sys.argv[1]).lm_head.weight.equal(model.lm_head.weight))
"""
    assert run_python(code, tmp_path).stdout.strip() == "True"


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
