"""The scripts of `make gpu-check`, on the CPU."""

import re
import runpy
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from helpers import run_python

pytestmark = pytest.mark.kernels
SCRIPT, STAGE, KIT = (Path(__file__).with_name(f"{name}.py") for name in ("check", "stage", "kit"))


@pytest.fixture
def run(tmp_path):
    return runpy.run_path(str(SCRIPT))["Run"]("cpu", tmp_path / "logs", 100)


@pytest.fixture
def script(tmp_path):
    def written(name, code):
        (path := tmp_path / f"{name}.py").write_text(code)
        return name, (sys.executable, STAGE, path)

    return written


def outcomes(run):
    return [line[:9].strip() for line in (run.out / "summary.txt").read_text().splitlines()]


def test_every_stage_passes_at_a_tiny_size(tmp_path):
    printed = run_python(None, SCRIPT, "--device=cpu", "--out", tmp_path).stdout
    assert (tmp_path / "summary.txt").read_text().count("passed") == 15
    assert not any("SKIPPED" in log.read_text() for log in tmp_path.iterdir())
    assert len(re.findall(r"\| (met|missed) \|", printed)) == 5


def test_a_crash_or_a_hang_costs_one_stage_and_keeps_its_traceback(run, script):
    programs = {"crash": "import os; os.abort()", "hang": "import time; time.sleep(99)", "fine": ""}
    run.stages([script(*program) for program in programs.items()], 3, 1)
    assert outcomes(run) == ["FAILED", "TIMED OUT", "passed"]
    for name in ("crash", "hang"):
        assert f'{name}.py", line 1' in (run.out / f"{name}.log").read_text()


def test_a_signal_keeps_the_failures_so_far(run, script, tmp_path):
    tests = "def test_wrong(): assert 6 * 9 == 42\ndef test_slow(): print(open(PIPE).read())"
    subprocess.run(["mkfifo", pipe := tmp_path / "pipe"], check=True)
    _, (*stage, path) = script("test_two", tests.replace("PIPE", repr(str(pipe))))
    stages = [(name, (*stage, "pytest", path)) for name in ("first", "second")]
    waiting = threading.Thread(target=run.stages, args=(stages, 99, 1))
    waiting.start()
    with pipe.open("w"):
        run.is_stopped.set()
        waiting.join()
    assert outcomes(run) == ["STOPPED", "NOT RUN"]
    log = (run.out / "first.log").read_text()
    assert "== 42" in log and "line 2 in test_slow" in log


def test_each_faulty_kernel_is_left_out_and_the_others_are_still_tried(run, script):
    code = """import os
for name in sorted({"a", "b", "c", "d"} - set(os.environ["NUQ_TEST_FAULTY"].split())):
    print("trying", name)
    assert name in "ad"
"""
    run.find_faulty_kernels(script("probe", code)[1])
    assert run.faulty == ["b", "c"] and outcomes(run) == ["FAILED", "FAILED", "passed"]
    assert run.stage("real", (sys.executable, STAGE, "probe"), 99)[1].count("trying") == 20


def test_a_missed_target_is_told_from_a_failure(run, script):
    code = "import sys; sys.path.append('benchmarks'); import timing; timing.report_targets"
    run.stage(*script("slow", code + "({'met': (1, 1), 'missed': (0.8, 0.9)}, True)"), 99)
    assert outcomes(run) == ["TOO SLOW"]


def test_the_kit_carries_all_but_torch_and_unpacks_what_is_missing(tmp_path):
    kit = runpy.run_path(str(KIT))["install"].__globals__
    needed = kit["needs"]("nuq_observers", ["torch", "numpy", "matplotlib"], ("", "transformers"))
    assert {"greenlet", "scipy", "tokenizers"} <= set(needed)
    assert set(needed).isdisjoint({"torch", "sympy", "kiwisolver", "onnx"})
    for name, version in {"nuq_observers": 0, "absent": 1, "tqdm": 1, "psutil": 99}.items():
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(name, "")
    kit["KIT"] = tmp_path
    kit["install"](tmp_path / "site")
    assert {p.name for p in (tmp_path / "site").iterdir()} == {"nuq_observers", "absent", "psutil"}
