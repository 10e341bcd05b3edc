"""Builds the kernels in other ways than the package does."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE, CHECKSUMS = ROOT / "csrc", ROOT / "tests/_kernels/checksums.cpp"
OPTIONS = ["-std=c++17", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-fsanitize=address,alignment,shift", "-fno-sanitize-recover=all"]


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def run(*command, **variables):
    environment = {**os.environ, **{key: str(value) for key, value in variables.items()}}
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)


def output_of(*command, **variables):
    result = run(*command, **variables)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def emulated_kernels(folder, *options):
    """The CUDA source as a library for this processor. emulator/cuda_runtime.h says how."""
    require("g++")
    folders = f"-I{SOURCE}", f"-I{ROOT}/tests/_kernels/emulator"
    flags = *OPTIONS, *options, "-Wno-unknown-pragmas", "-shared", "-fPIC", *folders
    output_of(
        "g++", *flags, "-x", "c++", SOURCE / "cuda/api.cu", "-o", path := folder / "libemu.so"
    )
    return path


def sanitizer_runtimes():
    """What Python must preload before it opens a library built with GCC's AddressSanitizer."""
    names = "libasan.so", "libstdc++.so"
    return " ".join(output_of("g++", f"-print-file-name={name}").strip() for name in names)
