"""The CUDA source on the CPU, under AddressSanitizer. emulator/cuda_runtime.h says how."""

import contextlib
import itertools
import os
import re
import subprocess
import sys

import pytest
from toolchain import ROOT, SANITIZERS, SOURCE, emulated_kernels, output_of, sanitizer_runtimes

pytestmark = [pytest.mark.kernels, pytest.mark.xdist_group("toolchain")]
# Those of emulator/bugs.h, and the first sign of each: a sanitizer's words, or a kernel's name.
BUGS = {
    "the tail is overrun": "heap-buffer-overflow",
    "a pack is not aligned": "misaligned address",
    "a lane leaves before a shuffle": r"^\w+ 4 ",
    "a reduction stops early": r"^\w+ 0 ",
    "a shuffle reads the wrong lane": "^(sweep|linear) 0 ",
    "a ballot loses a vote": "^sweep 0 ",
    "mma takes its fragments in another order": "^linear 0 ",
    "a value takes the scale of the run before": r"^\w+ 0 ",
}
# The emulator keeps memory in order, so it cannot miss a barrier that does nothing else.
BARRIERS = [
    f"{number}:/{path.name}"
    for path in sorted(SOURCE.glob("cuda/*"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if re.search(r"__sync(threads|warp)\(", line) and "Only orders memory" not in line
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return emulated_kernels(tmp_path_factory.mktemp("emulator"), "-Og", *SANITIZERS)


def test_the_parity_suite(library):
    printed = output_of(
        *(sys.executable, "-m", "pytest", "-qxs", *ROOT.glob("tests/_kernels/test*_parity.py")),
        NUQ_TEST_EMULATOR=library,
        LD_PRELOAD=sanitizer_runtimes(),
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",
    )
    assert " passed" in printed and "skipped" not in printed


@pytest.fixture(scope="module")
def first_difference(library, driver, checksums):
    """From a bug to the first line of checksums.cpp that it changes in either order of threads."""
    program = library.with_name("checksums")
    output_of("g++", *SANITIZERS, driver, library, f"-Wl,-rpath,{library.parent}", "-o", program)

    def find(bug):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with contextlib.ExitStack() as stack:
            runs = []
            for order in ({}, {"BACKWARDS": "1"}):
                variables = os.environ | order | {"BUG": str(bug), "ASAN_OPTIONS": "symbolize=0"}
                runs.append(
                    stack.enter_context(subprocess.Popen([program, "0"], env=variables, **pipes))
                )
                stack.callback(runs[-1].kill)
            for expected, run in itertools.product([*checksums, None], runs):
                if (line := run.stdout.readline()) != ("" if expected is None else expected + "\n"):
                    return line or run.stderr.read()
        return None

    return find


def test_without_a_bug_the_checksums_agree(first_difference):
    assert first_difference(0) is None


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(first_difference, name):
    assert re.search(BUGS[name], first_difference(list(BUGS).index(name) + 1) or "")


@pytest.mark.parametrize("barrier", BARRIERS)
def test_every_missing_barrier_is_caught(first_difference, barrier):
    assert first_difference(barrier) is not None
