"""How benchmarks/cuda_estimates.py counts, on listings whose answers are known."""

import runpy

import pytest
from toolchain import ROOT

pytestmark = pytest.mark.kernels


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return runpy.run_path(str(ROOT / "benchmarks/cuda_estimates.py"))


def listing(*instructions):
    return "".join(f"    /*{16 * i:04x}*/  {text} ;\n" for i, text in enumerate(instructions))


def test_a_trip_skips_slow_paths_and_repeats_the_search(script):
    before = "LDG.E.128 R4, [R2]", "@!P0 BRA 0x30", "CALL.REL 0x200", "@P1 BRA 0x90"
    search = "LDS R0", "LDS R1", "FSETP.GT P2", "FSETP.GT P3", "@P4 BRA 0x40"
    code = script["parse"](listing(*before, *search, "STG.E.128 [R2], R4", "@P5 BRA 0x0", "EXIT"))
    assert script["shortest_trip"](code, ["LDG", "SEARCH", "STG"]) == 3 + 3 * len(search) + 2
    with pytest.raises(ValueError, match="no loop meets"):
        script["shortest_trip"](code, ["LDG", "HMMA"])


def test_a_product_counts_its_innermost_loop(script):
    loop = "LDS R0", "HMMA R4", "HMMA R8", "@P0 BRA 0x10"
    code = script["parse"](listing("MOV R0", *loop, "STG [R2]", "@P1 BRA 0x0", "EXIT"))
    assert script["for_each_weight"](code, 2) == len(loop) / 8
