"""The exported C against the integer model."""

import re
import runpy
import subprocess
from collections import OrderedDict
from pathlib import Path

import chips
import pytest
import torch
from toolchain import output_of, require, run
from torch import nn

import nuq_observers as nuq
from nuq_observers import integer

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
cases = pytest.mark.parametrize("case", chips.CASES, ids=chips.label)
STRICT = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"
SANITIZED = "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"


def build(folder, compiler="gcc", options=SANITIZED, name="model"):
    require(compiler)
    sources = folder / f"{name}.c", folder / f"{name}_test.c"
    output_of(compiler, *STRICT, *options, *sources, "-o", folder / "bench")
    return folder / "bench"


def assert_runs(model, x, *command):
    assert re.fullmatch(r"(\d+) of \1 golden vectors match\n", output_of(*command))
    codes = model.encode(x)
    result = subprocess.run([*command, "-"], input=codes.numpy().tobytes(), capture_output=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == model.run(codes).numpy().tobytes()


@cases
@pytest.mark.parametrize("shifts", [False, True])
def test_c_under_the_sanitizers(case, shifts, tmp_path):
    model, x = chips.converted(case)[2], chips.hard_inputs(case[0])
    model.export_c(tmp_path, shifts=shifts, examples=x[:6])
    assert_runs(model, x, build(tmp_path, "clang" if shifts else "gcc"))
    products = re.findall(
        r"_times\(uint8_t code, int32_t x\) {(.*?)\n}", (tmp_path / "model.c").read_text(), re.S
    )
    assert products and all(("*" in body) != shifts for body in products)


@cases
def test_c_on_aarch64_without_floating_point(case, tmp_path):
    require("qemu-aarch64")
    model, options = chips.converted(case)[2], ("-O2", "-static", "-mgeneral-regs-only")
    model.export_c(tmp_path, shifts=case[2])
    bench = build(tmp_path, "aarch64-linux-gnu-gcc", options)
    assert_runs(model, chips.hard_inputs(case[0]), "qemu-aarch64", bench)


def test_uneven_channels_after_a_layer_a_table_and_an_average(tmp_path):
    plain = nn.Sequential(
        *(nn.Conv1d(3, 6, 1), nn.ReLU(), nn.Conv1d(6, 6, 3, padding=1, groups=6), nn.Hardswish()),
        *(nn.Conv1d(6, 6, 1, groups=6), nn.AvgPool1d(2), nn.Conv1d(6, 6, 1, groups=6)),
    )
    for layer in plain[0], plain[2], plain[4]:
        layer.weight.data = layer.weight.data.abs() * torch.logspace(-0.5, 0.5, 6).view(-1, 1, 1)
    (prepared := integer.prepare(plain, chips.qconfig("apot"), x := torch.randn(64, 3, 8)))(x)
    integer.convert(prepared, progress=False).save(tmp_path / "chip")
    model, x = integer.IntegerModel.load(tmp_path / "chip"), 2 * x
    evened = [stage.quantizer.equalization is not None for stage in prepared.stages]
    assert evened == [True, False, True, False, True, False] and model(x).equal(prepared(x))
    model.export_c(tmp_path)
    assert_runs(model, x, build(tmp_path))


def test_the_c_needs_no_library_and_its_bench_can_fail(tmp_path):
    chips.converted(chips.CASES[0])[2].export_c(tmp_path, name="net")
    output_of("gcc", *STRICT, "-ffreestanding", "-c", tmp_path / "net.c", "-o", tmp_path / "net.o")
    assert not output_of("nm", "--undefined-only", tmp_path / "net.o")
    source = (tmp_path / "net.c").read_text()
    (tmp_path / "net.c").write_text(source.replace("[code] * x", "[code] * -x"))
    result = run(bench := build(tmp_path, name="net"))
    assert result.returncode == 1 and "of 4 golden" in result.stdout
    assert subprocess.run([bench, "-"], input=b"\0", capture_output=True).returncode == 1


def test_c_of_a_sum_that_reads_the_input(tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(6), nn.Linear(6, 2))
    (prepared := integer.prepare_qat(model, chips.qconfig("apot"), x := torch.randn(32, 2, 3)))(x)
    (result := integer.convert(prepared)).export_c(tmp_path)
    assert_runs(result, x, build(tmp_path))


def test_layer_names_become_safe_identifiers(tmp_path):
    names = ["int", "*/ #error\n\\", "层", "a-b", "a_b", "x" * 300]
    model = nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in names))
    three = nuq.APoTObserver.with_args(bits=3)
    mapping = torch.ao.quantization.QConfigMapping().set_global(nuq.qconfig(three, three))
    mapping.set_module_name("input", nuq.qconfig(three, three))
    (prepared := integer.prepare_qat(model, mapping, x := torch.randn(32, 4)))(x)
    result = integer.convert(prepared)
    result.export_c(tmp_path)
    assert_runs(result, x, bench := build(tmp_path))
    refused = subprocess.run([bench, "-"], input=bytes([0, 0, 8, 0]), capture_output=True)
    assert refused.returncode == 1 and b"has no level" in refused.stderr
    assert [row["layer"] for row in result.cost()] == names
    assert len(str(result.cost()).splitlines()) == len(names) + 2
    for name in ("../model", "1st", "nuq_kernels", "stdio", ""):
        with pytest.raises(ValueError, match="name must be a C identifier"):
            result.export_c(tmp_path, name=name)


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["to_c.py", "--epochs", "3", "--output", str(tmp_path)])
    monkeypatch.syspath_prepend(tutorials := Path(__file__).parents[2] / "tutorials")
    runpy.run_path(str(tutorials / "apot_to_c.py"), run_name="__main__")
    printed = capsys.readouterr().out
    trained, in_c = (float(re.search(rf"{row}\s+([\d.]+)%", printed)[1]) for row in ("QAT", "C"))
    assert trained == in_c > 85
