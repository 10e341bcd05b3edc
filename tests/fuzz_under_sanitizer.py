"""Builds this processor's kernels with AddressSanitizer, and runs fuzz.py on them."""

import sys
import tempfile
from pathlib import Path

from toolchain import OPTIONS, ROOT, SANITIZERS, SOURCE, output_of, sanitizer_runtimes

import nuq_observers as nuq

VECTORS = {
    "avx2": ["-DNUQ_ISA_AVX2", "-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-DNUQ_ISA_AVX512", "-march=native"],
    "neon": ["-DNUQ_ISA_NEON"],
}
LIMITS = "hard_rss_limit_mb=2048:max_allocation_size_mb=128"

with tempfile.TemporaryDirectory() as folder:
    # They stand in for the generic kernels, which spares compiling those.
    flags = *OPTIONS, *SANITIZERS, *VECTORS.get(nuq.backend(), []), "-DNUQ_ISA=generic", "-Og"
    library = "-shared", "-fPIC", "-o", Path(folder, "libnuq_cpu.so")
    output_of("g++", *flags, f"-I{SOURCE}", *SOURCE.glob("cpu/*.cpp"), *library)
    start = (
        "import pathlib, runpy, nuq_observers._kernels.loader as loader;"
        f"loader._find = pathlib.Path({folder!r}).joinpath;"
        "runpy.run_module('fuzz', run_name='__main__')"
    )
    printed = output_of(
        *(sys.executable, "-c", start, *sys.argv[1:]),
        PYTHONPATH=ROOT / "tests",
        NUQ_BACKEND="generic",
        LD_PRELOAD=sanitizer_runtimes(),
        ASAN_OPTIONS=f"detect_leaks=0:malloc_context_size=0:{LIMITS}",
    )
    print(printed, end="")
