"""The rules of docs/architecture.md, read off the source."""

import ast
import collections
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest
import torch

import nuq_observers as nuq

NAME, PACKAGE = nuq.__name__, Path(nuq.__file__).parent
# A module may import from its own row and from the rows above.
ROWS = [
    {"_support"},
    {"formats"},
    {"levels", "_kernels"},
    {"ops", "fit"},
    {"packed"},
    {"nn"},
    {"observers"},
    {"qat", "compress", "bfp"},
    {"model"},
    {"calibrate"},
    {"storage"},
    {"adapters"},
    {"targets", "integer", "plot"},
    {"__init__", "compat", "gguf", "hf", "pt2e"},
    {"cli", "__main__"},
]
# The only imports against that order. Each stands in a function, and loads an optional package.
DEFERRED = {
    "nn.packed": {"adapters.hf.models"},
    "observers.apot": {"plot.pictures", "plot.tables"},
}
SOURCES = {
    ".".join((NAME, *path.relative_to(PACKAGE).with_suffix("").parts)): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module, tree):
    """Ours, wherever they stand: in functions, for type checkers, relative, or named in strings."""
    package = module.rpartition(".")[0]
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(rf"{NAME}\.[\w.]+", str(node.value)):
            names = [node.value]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
            ("import_module", "__import__")
        ):
            if module == f"{NAME}._support.pickling":  # It loads the module that a pickle names.
                continue
            # A name that is put together may be only that of one of the package's own members.
            assert re.match(r"f'\{__name__\}\.", ast.unparse(node.args[0])), ast.unparse(node)
            assert module.endswith(".__init__"), module
            names = [m for m in SOURCES if m.rpartition(".")[0] == package != NAME and m != module]
        yield from (file_of(name) for name in names if name.partition(".")[0] == NAME)


def file_of(name):
    found = {name, f"{name}.__init__"} & SOURCES.keys()
    return found.pop() if found else file_of(name.rpartition(".")[0])


def check_layers(sources):
    def row(module):
        return next(i for i, names in enumerate(ROWS) if module.split(".")[1] in names)

    graph = {module: set(imports_of(module, tree)) for module, tree in sources.items()}
    for module, others in DEFERRED.items():
        graph.get(f"{NAME}.{module}", set()).difference_update(f"{NAME}.{o}" for o in others)
    for module, imported in graph.items():
        for other in imported:
            assert row(other) <= row(module), f"{module} imports {other}"
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_point_upwards_and_make_no_cycle():
    check_layers(SOURCES)


@pytest.mark.parametrize(
    "line",
    [
        "import nuq_observers.adapters.hf.options",
        "import nuq_observers as nuq",
        "from nuq_observers import plot",
        "from .. import calibrate",
        "if TYPE_CHECKING: from nuq_observers.hf import NuqConfig",
        "def f(): importlib.import_module('nuq_observers.adapters.hf.options')",
        "def f(name): importlib.import_module(name)",
        "sys.modules.get('nuq_observers.integer')",
        "from nuq_observers.model.conversion import convert",
    ],
)
def test_each_kind_of_import_is_seen(line):
    plan, conversion = f"{NAME}.model.plan", f"{NAME}.model.conversion"
    with pytest.raises((AssertionError, graphlib.CycleError)):
        check_layers({plan: ast.parse(line), conversion: SOURCES[conversion]})


def attributes():
    for module, tree in SOURCES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))


def test_one_module_holds_the_uses_of_torchs_c_extension():
    assert {module for module, node in attributes() if node.attr == "_C"} == {
        f"{NAME}._support.torch_c"
    }


def test_only_nn_and_the_adapters_use_a_modules_private_members():
    """Others may override the private methods that torch calls, and call those of their base."""
    private = {name for name in dir(torch.nn.Module()) if re.match("_[a-z]", name)}
    users = {
        module.split(".")[1]
        for module, node in attributes()
        if node.attr in private - {"_version"} and not ast.unparse(node.value).startswith("super(")
    }
    assert users == {"nn", "adapters"}


def test_the_tests_mirror_the_folders():
    folders = {path.parent.name for path in Path(__file__).parent.glob("*/test_*.py")}
    ours = {module.split(".")[1] for module in SOURCES if module.count(".") > 1}
    assert folders - {"device", "qat"} == ours


def test_no_module_reaches_into_anothers_private_members():
    """A class may use those of its bases, and a file those of its own classes and their bases."""
    owners, bases = collections.defaultdict(set), collections.defaultdict(set)
    classes = [(m, n) for m, t in SOURCES.items() for n in t.body if isinstance(n, ast.ClassDef)]
    for module, cls in classes:
        names = {ast.unparse(base).rpartition(".")[2] for base in cls.bases}
        bases[module] |= {module} | {m for m, other in classes if other.name in names}
        for node in ast.walk(cls):
            if isinstance(node, ast.FunctionDef):
                owners[node.name].add(module)
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                owners[ast.unparse(node).removeprefix("self.")].add(module)
    torchs = {*dir(torch.nn.Module()), *dir(torch.Tensor)}
    assert {"_quantizer", "_seen", "_reducible"} <= owners.keys() - torchs
    assert not {
        (module, node.attr)
        for module, node in attributes()
        if re.match("_[a-zA-Z]", node.attr)
        and node.attr in owners.keys() - torchs
        and not ast.unparse(node.value).startswith(("self", "super("))
        and owners[node.attr].isdisjoint(bases[module])
    }
    imports = (n for t in SOURCES.values() for n in ast.walk(t) if isinstance(n, ast.ImportFrom))
    assert not [
        alias.name
        for node in imports
        for alias in node.names
        if node.module.startswith(f"{NAME}.") and alias.name.startswith("_")
    ]
