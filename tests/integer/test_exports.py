"""Files, C and QONNX, each against the integer model."""

import json
import re
import runpy
import subprocess
from collections import OrderedDict
from pathlib import Path

import chips
import onnx
import pytest
import safetensors
import safetensors.torch
import torch
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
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


def assert_qonnx_runs(model, x, path):
    model.export_qonnx(path, batch_size=len(x))
    onnx.checker.check_model(path)
    codes = model.encode(x)
    result = execute_onnx(ModelWrapper(str(path)), {"input": codes.float().numpy()})["output"]
    assert torch.from_numpy(result).equal(model.run(codes).float())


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
    assert_qonnx_runs(model, x, tmp_path / "chip.onnx")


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
    assert_qonnx_runs(result, x, tmp_path / "model.onnx")
    assert [row["layer"] for row in result.cost()] == names
    assert len(str(result.cost()).splitlines()) == len(names) + 2
    for name in ("../model", "1st", "nuq_kernels", "stdio", ""):
        with pytest.raises(ValueError, match="name must be a C identifier"):
            result.export_c(tmp_path, name=name)


@cases
def test_qonnx_executes_to_the_same_codes(case, tmp_path):
    assert_qonnx_runs(chips.converted(case)[2], chips.hard_inputs(case[0], 40), tmp_path / "m.onnx")


def test_qonnx_refuses_sums_that_float32_would_round(tmp_path):
    layer, x = nn.Linear(4096, 2), torch.rand(8, 4096)
    (prepared := integer.prepare_qat(layer, nuq.qconfig(nuq.OptimalObserver), x))(x)
    with pytest.raises(OverflowError, match="QONNX's float32 holds 25"):
        integer.convert(prepared).export_qonnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@cases
def test_saving_and_loading(case, tmp_path):
    model, x = chips.converted(case)[2], chips.hard_inputs(case[0])
    model.save(tmp_path / "first")
    loaded = integer.IntegerModel.load(tmp_path / "first")
    loaded.save(tmp_path / "second")
    assert loaded(x).equal(model(x)) and loaded.cost() == model.cost()
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()
    tensors = safetensors.torch.load_file(tmp_path / "first")
    stored = sum(t.nbytes for key, t in tensors.items() if key[0].isdigit())
    counted = sum(
        -(-(row["weight_bits"] or 0) // 8) + row["other_bits"] // 8 for row in model.cost()
    )
    assert stored == counted


def first(manifest, kind):
    return next(op for op in manifest["operators"] if op["type"] == kind)


DAMAGE = {
    "version is 2.*upgrade": lambda m, t: m.update(version=2),
    "manifest is damaged": lambda m, t: m["operators"][0].update(type="Softmax"),
    "an input must be": lambda m, t: m["operators"][0].update(inputs=[3]),
    "does not fit its input": lambda m, t: m["operators"][0].update(groups=2),
    "2\\*\\*28 values": lambda m, t: m.update(input_shape=[3, 2**20, 2**20]),
    "stride must be": lambda m, t: first(m, "MaxPool")["windows"][0].__setitem__(1, 0),
    "need 108 bytes": lambda m, t: t.update({"0.weights": t["0.weights"][1:].clone()}),
    "code has no level": lambda m, t: t["0.weights"].fill_(255),
    "not sorted": lambda m, t: t.update({"0.thresholds": t["0.thresholds"].flip(1)}),
    "accumulator of 33 bits": lambda m, t: t.update({"0.bias": torch.full((8,), 2**31)}),
    "must hold integers": lambda m, t: t.update({"0.bias": t["0.bias"].float()}),
    "step must be": lambda m, t: m["output"].__setitem__(1, "*/"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused(message, tmp_path):
    chips.converted(chips.CASES[0])[2].save(path := tmp_path / "model")
    with safetensors.safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["nuq_observers_integer"])
    DAMAGE[message](manifest, tensors := safetensors.torch.load(path.read_bytes()))
    path.write_bytes(
        safetensors.torch.save(tensors, {"nuq_observers_integer": json.dumps(manifest)})
    )
    with pytest.raises(ValueError, match=message):
        integer.IntegerModel.load(path)


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["to_c.py", "--epochs", "3", "--output", str(tmp_path)])
    monkeypatch.syspath_prepend(tutorials := Path(__file__).parents[2] / "tutorials")
    runpy.run_path(str(tutorials / "apot_to_c.py"), run_name="__main__")
    printed = capsys.readouterr().out
    trained, in_c = (float(re.search(rf"{row}\s+([\d.]+)%", printed)[1]) for row in ("QAT", "C"))
    assert trained == in_c > 85
