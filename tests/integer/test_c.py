"""The exported C against the integer model."""

import re
import runpy
import subprocess
from collections import OrderedDict
from pathlib import Path

import chips
import graphs
import pytest
import safetensors.torch
import torch
from toolchain import output_of, require, run
from torch import nn

import nuq_observers as nuq
from nuq_observers import integer

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
STRICT = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Wshadow", "-Werror"
SANITIZED = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
CORTEX = "-mcpu=cortex-m4", "-O2", "-ffreestanding", "-nostdlib"
BOARD = "-M", "mps2-an386", "-display", "none", "-semihosting", "-icount", "shift=0", "-kernel"


def build(folder, compiler="gcc", options=SANITIZED, name="model"):
    require(compiler)
    sources = folder / f"{name}.c", folder / f"{name}_test.c"
    output_of(compiler, *STRICT, *options, *sources, "-o", folder / "bench")
    return folder / "bench"


def as_bytes(codes):
    batches = [codes] if torch.is_tensor(codes) else codes
    return torch.cat([batch.flatten(1) for batch in batches], 1).numpy().tobytes()


def assert_gives_the_codes(model, codes, *command):
    assert re.fullmatch(r"(\d+) of \1 golden vectors match\n", output_of(*command))
    result = subprocess.run([*command, "-"], input=as_bytes(codes), capture_output=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout == as_bytes(model.run(*codes))


def assert_runs(model, x, *command):
    assert_gives_the_codes(model, [model.encode(x)], *command)


def on_the_board(folder):
    """It leaves `model.o`."""
    require("arm-none-eabi-gcc", "qemu-system-arm")
    gcc, model = ("arm-none-eabi-gcc", *STRICT, *CORTEX), folder / "model.o"
    output_of(*gcc, "-ffunction-sections", "-fdata-sections", "-c", folder / "model.c", "-o", model)
    bench = "-DNUQ_MPS2", "-Wl,--section-start=.vectors=0", folder / "model_test.c"
    output_of(*gcc, *bench, model, "-o", folder / "bench")
    return run("qemu-system-arm", *BOARD, folder / "bench")


@pytest.mark.parametrize("case", chips.CASES, ids=chips.label)
def test_on_a_cortex_m4_the_codes_are_equal_and_the_room_is_as_predicted(case, tmp_path):
    model = chips.converted(case)[2]
    model.export_c(tmp_path, examples=chips.hard_inputs(case[0], 40))
    said = on_the_board(tmp_path).stderr
    assert said.startswith("44 of 44 golden vectors match\n")
    alone = "--gc-sections", "-e", "model_run", "-o", tmp_path / "alone"
    output_of("arm-none-eabi-ld", tmp_path / "model.o", *alone)
    flash, _, ram = map(int, output_of("arm-none-eabi-size", tmp_path / "alone").split()[6:9])
    ram, cost = ram + int(re.search(r"(\d+) bytes of stack", said)[1]), model.cost()
    assert (cost.flash_bytes, cost.ram_bytes) == pytest.approx((flash, ram), rel=0.1)


@pytest.mark.parametrize(
    ("compiler", "shifts", "options"),
    [("gcc", False, {}), ("clang", True, {"is_older": True}), ("clang", False, {"is_wide": True})],
)
def test_random_operators_under_the_sanitizers(compiler, shifts, options, tmp_path):
    model, codes = graphs.random_model(len(options) + shifts, chains=24, **options)
    model.export_c(tmp_path, shifts=shifts)
    assert_gives_the_codes(model, codes, build(tmp_path, compiler))


def test_random_operators_with_dsp_instructions_and_without_floating_point(tmp_path):
    model, codes = graphs.random_model(3, chains=24)
    model.export_c(tmp_path)
    assert on_the_board(tmp_path).returncode == 0
    assert "smlad" in output_of("arm-none-eabi-objdump", "-d", tmp_path / "bench")
    require("qemu-aarch64")
    bench = build(tmp_path, "aarch64-linux-gnu-gcc", ("-O1", "-static", "-mgeneral-regs-only"))
    assert_gives_the_codes(model, codes, "qemu-aarch64", bench)


def converted(model, shape, weight_bits=4, bits=4):
    observer, x = nuq.APoTObserver.with_args, torch.randn(8, *shape)
    qconfig = nuq.qconfig(observer(bits=weight_bits, axis=0), observer(bits=bits))
    (prepared := integer.prepare_qat(model, qconfig, x))(x)
    return integer.convert(prepared), x


def test_tensors_that_need_several_tiles_and_layers_that_work_in_place(tmp_path):
    def layer(*sizes, **options):
        return nn.Sequential(nn.Conv2d(*sizes, **options), nn.ReLU())

    model, x = converted(
        nn.Sequential(
            *(layer(1, 2, 3, padding=1), layer(2, 4, 5, padding=2, groups=2), layer(4, 4, 1)),
            *(layer(4, 20, 7, 5), layer(20, 20, 3, padding=1, groups=20), nn.Flatten()),
            *(nn.Linear(20 * 7 * 11, 36), nn.ReLU(), nn.Linear(36, 36), nn.Linear(36, 35)),
        ),
        (1, 40, 60),
    )
    model.export_c(tmp_path, examples=x)
    assert_runs(model, x, build(tmp_path))
    assert on_the_board(tmp_path).returncode == 0
    assert {"vector", "depthwise", "pointwise"} <= set(
        re.findall(r"nuq_(\w+)\(", (tmp_path / "model.c").read_text())
    )


def test_narrow_activations_take_less_ram_and_wide_ones_hardly_more_flash():
    layers = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 1, 1, 8)
    two, four, eight = (
        converted(nn.Sequential(*layers), (1, 32, 32), bits=bits)[0].cost() for bits in (2, 4, 8)
    )
    tensors = 2 * 32**3
    assert tensors / 4 < two.ram_bytes < tensors / 2 < four.ram_bytes < tensors < eight.ram_bytes
    assert eight.flash_bytes - four.flash_bytes < 64 * 255 / 4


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
    assert evened == [True] * 5 + [False] and model(x).equal(prepared(x))
    model.export_c(tmp_path)
    assert_runs(model, x, build(tmp_path))


def test_the_c_needs_no_library_and_its_bench_can_fail(tmp_path):
    chips.converted(chips.CASES[0])[2].export_c(tmp_path, name="net")
    output_of("gcc", *STRICT, "-ffreestanding", "-c", tmp_path / "net.c", "-o", tmp_path / "net.o")
    assert not output_of("nm", "--undefined-only", tmp_path / "net.o")
    source = (tmp_path / "nuq_kernels.h").read_text()
    (tmp_path / "nuq_kernels.h").write_text(source.replace("weight * x", "weight * -x"))
    result = run(bench := build(tmp_path, options=(), name="net"))
    assert result.returncode == 1 and "of 4 golden" in result.stdout
    assert subprocess.run([bench, "-"], input=b"\0", capture_output=True).returncode == 1


def test_the_bench_can_fail_on_the_board(tmp_path):
    chips.converted(chips.CASES[0])[2].export_c(tmp_path)
    source = (tmp_path / "nuq_kernels.h").read_text()
    (tmp_path / "nuq_kernels.h").write_text(source.replace("a = __smlad", "a = __smlsd"))
    result = on_the_board(tmp_path)
    assert result.returncode == 1 and re.match("[0-3] of 4 golden", result.stderr)


def test_with_shifts_no_weight_is_multiplied(tmp_path):
    chips.converted(chips.CASES[0])[2].export_c(tmp_path, shifts=True)
    require("arm-none-eabi-gcc")
    source = output_of("arm-none-eabi-gcc", *CORTEX, "-E", tmp_path / "model.c")
    (body,) = re.findall(r"int32_t nuq_times\(.*?{(.*?)\n}", source, re.S)
    assert "<<" in body and "*" not in body and "__smlad" not in source


def test_a_model_of_version_1_keeps_its_codes(tmp_path):
    data = Path(__file__).parents[1] / "data"
    x = safetensors.torch.load_file(data / "integer-expected-v1.safetensors")["input"]
    (model := integer.IntegerModel.load(data / "integer-v1.safetensors")).export_c(tmp_path)
    assert_runs(model, x, build(tmp_path, options=()))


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
