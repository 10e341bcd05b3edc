import ast
import doctest
import importlib
import re
import runpy
from pathlib import Path

import pytest
import torch
from helpers import run_python

import nuq_observers as nuq

ROOT = Path(__file__).parents[1]
PACKAGE = Path(nuq.__file__).parent
# A module may import from its own row and from the rows above.
ROWS = [
    {"_checks", "_ao", "_extras", "_ranks", "_records", "levels", "summary"},
    {"_kernels"},
    {"ops", "fit"},
    {"packed", "observers"},
    {"qat", "learning", "nn", "compress", "bfp"},
    {"flows"},
    {"plot", "reporting", "compat", "pt2e", "hf", "integer", "gguf", "__init__"},
    {"cli", "__main__"},
]


def row_of(name):
    return next(i for i, row in enumerate(ROWS) if name in row)


def test_imports_point_upwards():
    for path in PACKAGE.rglob("*.py"):
        own = row_of(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("nuq_observers"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert row_of(name) <= own, f"{path} imports {name}"


def test_only_the_observers_package_touches_its_private_members():
    """Other modules may use one of those names only for a member of their own."""

    def attributes(paths):
        for path in paths:
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute):
                    yield path, node.attr, getattr(node.value, "id", None), node.ctx
                elif isinstance(node, ast.FunctionDef):
                    yield path, node.name, "self", ast.Store()
                elif isinstance(node, ast.ImportFrom):
                    yield from ((path, alias.name, None, None) for alias in node.names)

    inside = set(PACKAGE.glob("observers/*.py"))
    private = {
        name
        for _, name, owner, use in attributes(inside)
        if re.match("_[a-z]", name) and owner == "self" and isinstance(use, ast.Store)
    } - set(dir(torch.nn.Module()))
    assert {"_quantizer", "_options", "_settings"} <= private
    outside = list(attributes(set(PACKAGE.rglob("*.py")) - inside))
    own = {(path, name) for path, name, owner, _ in outside if owner == "self"}
    assert not {
        (path.name, name)
        for path, name, *_ in outside
        if name in private and (path, name) not in own
    }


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


def test_the_manuals_examples_run(tmp_path):
    """Each page has its own names. They share a process, as importing takes most of the time."""
    code = r"""
import pathlib, re, sys
for page in sys.argv[1:]:
    blocks = re.findall(r"```python\n(.*?)```", pathlib.Path(page).read_text(), re.DOTALL)
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "__main__"})
    print("ran" * bool(blocks), file=open("log", "a"))
"""
    run_python(code, ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), cwd=tmp_path)
    assert (tmp_path / "log").read_text().count("ran") >= 6


def test_the_tutorial_of_a_users_observer(capsys):
    runpy.run_path(str(ROOT / "tutorials/own_observer.py"), run_name="__main__")
    errors = re.findall(r"off by ([\d.]+)%", capsys.readouterr().out)
    assert len(errors) == 2 and max(map(float, errors)) < 25


def test_the_qat_tutorial_learns(tmp_path):
    output = run_python(
        None, ROOT / "tutorials/qat_apot.py", "--epochs", 4, "--output", tmp_path
    ).stdout
    trained, reloaded = (
        float(re.search(rf"{row}\s+([\d.]+)%", output)[1]) for row in ("QAT", "reloaded")
    )
    assert trained > 90 and reloaded == trained
    assert (tmp_path / "levels.png").stat().st_size
