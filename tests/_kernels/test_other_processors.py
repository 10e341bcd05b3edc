"""The instruction sets that this machine may lack."""

import pytest
from toolchain import CHECKSUMS, OPTIONS, SANITIZERS, SOURCE, output_of, require

from nuq_observers._kernels.abi import INSTRUCTION_SETS

pytestmark = [pytest.mark.kernels, pytest.mark.xdist_group("toolchain")]
KERNELS = [
    f"-I{SOURCE}",
    *(SOURCE / f"cpu/{name}.cpp" for name in ("api", "kernels", "step")),
]


def test_neon_under_emulation(checksums, tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    # The NEON kernels stand in for the generic ones too, which spares compiling those.
    options = "-DNUQ_ISA=generic", "-DNUQ_ISA_NEON", "-static", "-o", tmp_path / "neon"
    output_of("aarch64-linux-gnu-g++", *OPTIONS, "-Og", *KERNELS, CHECKSUMS, *options)
    actual = output_of("qemu-aarch64", tmp_path / "neon", INSTRUCTION_SETS["generic"])
    assert actual.splitlines() == checksums


def test_the_sixteen_lanes_of_avx512_with_clang_and_the_sanitizers(checksums, driver, tmp_path):
    require("clang++")
    options = "-DNUQ_ISA=generic", "-DNUQ_VECTOR_BYTES=64", "-Wno-psabi", "-o", tmp_path / "wide"
    output_of("clang++", *OPTIONS, *SANITIZERS, *KERNELS, driver, *options)
    assert output_of(tmp_path / "wide", INSTRUCTION_SETS["generic"]).splitlines() == checksums
