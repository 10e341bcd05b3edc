"""The CUDA source on the CPU, under AddressSanitizer. emulator/cuda_runtime.h says how."""

import shutil
import sys

import pytest
from toolchain import OPTIONS, ROOT, SANITIZERS, SOURCE, output_of, require, run, sanitizer_runtimes

pytestmark = [pytest.mark.toolchain, pytest.mark.xdist_group("toolchain")]
# name: (file, right, wrong). Each is an expression, so that one build can hold them all.
BUGS = {
    "no barrier after the tree": ("search.cuh", "__syncthreads();\n  }", "(void)0;\n  }"),
    "no barrier after the levels": ("search.cuh", "__syncthreads();\n    if", "(void)0;\n    if"),
    "no barrier after a row's table": ("codes.cuh", "__syncwarp();\n    for", "(void)0;\n    for"),
    "a pack crosses its run's end": ("walk.cuh", "first + N <= run.end", "first < run.end"),
    "the tail is overrun": ("walk.cuh", "lesser(first + N, grid.size)", "first + N"),
    "a pack is not aligned": ("walk.cuh", "grid.row % kPackSize<Stored> == 0", "true"),
    "lanes leave before a shuffle": ("walk.cuh", "number - in_warp", "number"),
    "a reduction stops early": ("walk.cuh", "step > 0", "step > 1"),
    "a pack shares one random draw": ("search.cuh", "low + i", "low"),
    "no barrier in a block's sum": ("step.cuh", "__syncthreads();  // Every warp", "(void)0;"),
    "no barrier before a gap's sum": (
        "step.cuh",
        "__syncthreads();  // The columns are",
        "(void)0;",
    ),
}


def build(source, output, *options):
    require("g++")
    folders = f"-I{source}", f"-I{ROOT}/tests/kernels/emulator"
    flags = *OPTIONS, *SANITIZERS, "-Wno-unknown-pragmas", *folders
    output_of("g++", *flags, *options, "-x", "c++", source / "cuda/api.cu", "-o", output)
    return output


def test_the_parity_suite(tmp_path):
    library = build(SOURCE, tmp_path / "libemulated.so", "-Og", "-shared", "-fPIC")
    printed = output_of(
        *(sys.executable, "-m", "pytest", "-qxs", *ROOT.glob("tests/kernels/test*_parity.py")),
        NUQ_TEST_EMULATOR=library,
        LD_PRELOAD=sanitizer_runtimes(),
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",
    )
    assert " passed" in printed and "skipped" not in printed


@pytest.fixture(scope="module")
def planted(driver, tmp_path_factory):
    """A program with every bug in it, of which the variable BUG turns one on."""
    source = shutil.copytree(SOURCE, tmp_path_factory.mktemp("planted") / "csrc")
    for number, (file, right, wrong) in enumerate(BUGS.values(), 1):
        text = (source / "cuda" / file).read_text()
        assert text.count(right) == 1, right
        (good, separator, rest), bad = right.partition(";"), wrong.partition(";")[0]
        choice = f"(bug == {number} ? ({bad}) : ({good})){separator}{rest}"
        (source / "cuda" / file).write_text(text.replace(right, choice))
    (source / "bug.h").write_text('#include <stdlib.h>\nstatic int bug = atoi(getenv("BUG"));\n')
    return build(source, source / "planted", "-Og", "-include", source / "bug.h", driver)


def agrees_in_both_orders(program, checksums, bug):
    return all(
        run(program, 0, BUG=bug, **order).stdout.splitlines() == checksums
        for order in ({}, {"BACKWARDS": 1})
    )


def test_without_a_bug_the_checksums_agree(planted, checksums):
    assert agrees_in_both_orders(planted, checksums, 0)


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(planted, checksums, name):
    assert not agrees_in_both_orders(planted, checksums, list(BUGS).index(name) + 1)
