"""The script of `make gpu-check`, on the CPU."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from helpers import run_python

pytestmark = pytest.mark.kernels
SCRIPT = Path(__file__).with_name("check.py")


def test_every_stage_passes_at_a_tiny_size():
    printed = run_python(None, SCRIPT, "--device=cpu").stdout
    assert printed.count("\npassed") == 7 and "SKIPPED" not in printed
    assert len(re.findall(r"\| (met|missed) \|", printed)) == 5


def test_a_failure_or_a_hang_stops_nothing_else():
    programs = {"crash": "import os; os.abort()", "hang": "import time; time.sleep(99)", "fine": ""}
    stages = [(name, (sys.executable, "-c", code)) for name, code in programs.items()]
    summary = runpy.run_path(str(SCRIPT))["run_all"](stages, 3, "cpu", 1)
    assert [line[:9].strip() for line in summary] == ["FAILED", "TIMED OUT", "passed"]


def test_a_missed_target_is_told_from_a_failure():
    code = "import sys; sys.path.append('benchmarks'); import timing; timing.report_targets"
    stages = [("", (sys.executable, "-c", code + "({'met': (1, 1), 'missed': (0.8, 0.9)}, True)"))]
    assert runpy.run_path(str(SCRIPT))["run_all"](stages, 100, "cpu", 1)[0].startswith("TOO SLOW")
