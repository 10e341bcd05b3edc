"""The README, the pages under docs/, and the tutorials that no other test runs."""

import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import writers
from helpers import assert_same_bits, run_python
from PIL import Image
from toolchain import output_of, require
from torch import nn

import nuq_observers as nuq

ROOT = Path(__file__).parents[1]
README, RECIPES = ROOT / "README.md", ROOT / "docs/recipes.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
# The examples find a tiny model in a folder of this name, and so download nothing.
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"
# Public attributes of instances. api.txt pins only those of classes.
ATTRIBUTES = {
    "FakeQuantize.activation_post_process",
    "compat.APoTFakeQuantize.activation_post_process",
    "compat.LinearAPoT.weight",
    "compress.HookState.bytes_sent",
    "compress.HookState.steps",
    "gguf.Template.joined",
    "gguf.Template.skip",
}


def examples(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_examples_run(tmp_path):
    """Each page has its own names and folder. They share a process, as importing is slow."""
    model, scripts = writers.saved(tmp_path / "model"), []
    for page in PAGES:
        if page != RECIPES and (blocks := examples(page.read_text())):
            (link := tmp_path / page.stem / HUB_MODEL).parent.mkdir(parents=True)
            link.symlink_to(model)
            scripts.append(link.parents[1] / "examples.py")
            scripts[-1].write_text("\n".join(blocks))
    assert len(scripts) == 14
    code = """
import os, runpy, sys
for script in sys.argv[1:]:
    os.chdir(os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")
"""
    run_python(code, *scripts, env=os.environ | {"HF_HUB_OFFLINE": "1"})

    assert (tmp_path / "README/levels.png").is_file()
    assert (tmp_path / "language-models/merged/model.safetensors").is_file()
    require("arm-none-eabi-gcc", "qemu-system-arm")
    guide = (ROOT / "docs/integer.md").read_text()
    (commands,) = re.findall(r"^```sh\n(cc .*?)^```", guide, re.DOTALL | re.MULTILINE)
    said = output_of("sh", "-ec", f"cd '{tmp_path}/integer'; exec </dev/null 2>&1; {commands}")
    assert said.count("12 of 12 golden vectors match") == 2


def test_the_readme_links_to_every_guide_and_only_to_files():
    """MkDocs checks the links of the other pages."""
    links = {ROOT / link for link in re.findall(r"\]\((?!http)([^)#]+)", README.read_text())}
    assert not [link for link in links if not link.is_file()]
    assert set(ROOT.glob("docs/*.md")) - links == {ROOT / "docs/index.md"}


def test_the_reference_has_every_public_name_and_no_other(tmp_path):
    site = tmp_path / "site"
    run_python(None, "-m", "mkdocs", "build", "--quiet", "--site-dir", site, cwd=ROOT)
    html = "".join(page.read_text() for page in site.glob("reference/*.html"))
    shown = set(re.findall(r'<h\d id="nuq_observers\.([\w.]+)"', html))
    shown |= set(re.findall(r"<code>(compat\.\w+)</code>", html))  # No docstring describes these.

    lines = (ROOT / "tests/data/api.txt").read_text().splitlines()
    public = {re.match(r"[\w.]+", line)[0] for line in lines} - {"levels", "nn"}
    public -= {name for name in public if name.startswith("compat.APoTObserver.")}  # An alias.
    # An observer's page entry leaves out what it inherits, as the base class is listed first.
    inherited = {
        name
        for name in public
        if re.fullmatch(r"\w+Observer\.\w+", name)
        and f"NonUniformObserverBase.{name.split('.')[1]}" in shown
    }
    assert not public - inherited - shown
    # An attribute that only keeps an argument of the constructor is as public as that argument.
    arguments = {
        f"{line.partition('(')[0]}.{argument}"
        for line in lines
        for argument in re.findall(r"(?:\(|, )(\w+)", line)
    }
    assert not sorted(shown - public - arguments - ATTRIBUTES)
    assert not re.findall(r">(_[A-Za-z]\w*)<", html)  # As in a default value or an annotation.


class TestRecipes:
    pytestmark = pytest.mark.filterwarnings(
        "ignore::UserWarning:lightning", "ignore:'pin_memory' argument"
    )

    @pytest.fixture
    def run(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)

        def recipe(heading):
            shared, *sections = RECIPES.read_text().split("\n## ")
            (section,) = (section for section in sections if section.startswith(heading))
            names = {"__name__": "__main__"}
            exec(compile("\n".join(examples(shared + section)), RECIPES, "exec"), names)
            return names

        return recipe

    @staticmethod
    def check_classifier(names, trained):
        quantized, x = names["quantized"].eval(), names["x"]
        assert quantized[0].packed().bits == 4
        assert_same_bits(quantized(x), trained.eval()(x))
        assert (quantized(x).argmax(1) == names["labels"]).float().mean() > 0.8

    def test_lightning(self, run):
        names = run("Lightning")
        self.check_classifier(names, names["trainer"].lightning_module.model.cpu())

    def test_ema(self, run):
        names = run("EMA")
        self.check_classifier(names, names["ema"].module)
        assert not names["quantized"][0].weight.equal(nuq.convert(names["prepared"])[0].weight)

    @torch.no_grad()
    def test_the_trainer(self, run):
        with torch.enable_grad():
            names = run("The Hugging Face Trainer")
        quantized, tokens = names["quantized"], names["tokens"]
        assert quantized.model.layers[0].mlp.up_proj.packed().bits == 3
        output = quantized(tokens, labels=tokens)
        torch.testing.assert_close(output.logits, names["prepared"].cpu().eval()(tokens).logits)
        assert output.loss < 0.25 * names["model"](tokens, labels=tokens).loss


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


def test_the_timm_tutorial(tmp_path, monkeypatch, capsys):
    def create_model(name, pretrained=False):
        torch.manual_seed(pretrained)  # So the model that is loaded into has other weights.
        stem = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Hardswish()
        model = nn.Sequential(*stem, nn.Conv2d(8, 8, 3, groups=8), nn.Flatten(), nn.Linear(32, 10))
        nn.init.normal_(model[-1].weight, std=2)
        return model

    def as_tensor(picture):
        return torch.tensor(np.array(picture)).permute(2, 0, 1) / 64 - 2

    data = SimpleNamespace(
        resolve_model_data_config=lambda model: {}, create_transform=lambda **options: as_tensor
    )
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=create_model, data=data))
    for i, pixels in enumerate(np.random.default_rng(0).integers(256, size=(64, 6, 6, 3))):
        Image.fromarray(pixels.astype("uint8")).save(tmp_path / f"{i}.png")
    options = "--images", tmp_path, "--output", tmp_path / "out", "--bits", 3, "--steps", 2
    monkeypatch.setattr(sys, "argv", ["timm_model.py", *map(str, options)])
    names = runpy.run_path(str(ROOT / "tutorials/timm_model.py"), run_name="__main__")

    rows = re.findall(r"^\w+ +KL ([\d.]+),", capsys.readouterr().out, re.MULTILINE)
    ptq, widened, trained, reloaded = map(float, rows)
    assert ptq > 2 * widened and trained == reloaded
    assert (tmp_path / "out/errors.png").is_file() and (tmp_path / "out/inputs.png").is_file()

    # Training keeps what helps, and nothing else.
    model, x = create_model("", pretrained=True).eval(), torch.randn(64, 3, 6, 6)
    start = nuq.quantize_model(model, names["apot"](6), [x])
    model[-1].bias.data += torch.linspace(-2, 2, 10)  # Something to learn.

    def divergence_after(learning_rate):
        student = nuq.prepare_qat(model, names["apot"](6), start=start)
        names["train"](student, model, lambda: x, [x], 20, learning_rate)
        return names["divergence"](student.eval()(x), model(x))

    before = names["divergence"](start(x), model(x))
    assert divergence_after(1e-3) < 0.5 * before and divergence_after(10.0) == before
