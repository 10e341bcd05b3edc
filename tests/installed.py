"""Checks the copy that install.sh installed. Usage: installed.py reference|native|wheel"""

import ctypes
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import nuq_observers as nuq
from nuq_observers._kernels import abi

[expected] = sys.argv[1:]
folder = Path(nuq.__file__).parent
assert folder.is_relative_to(sys.prefix) and (folder / "py.typed").is_file()

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", RuntimeWarning)
    backend = nuq.backend()
print("backend:", backend, *(warning.message for warning in caught), flush=True)
assert (backend == "reference") == bool(caught) == (expected == "reference")

warnings.simplefilter("error", RuntimeWarning)
runpy.run_path("example.py", run_name="__main__")

if expected != "reference":
    # It compares each kernel of each instruction set with the reference.
    subprocess.run([Path(sys.prefix, "bin/nuq"), "check"], check=True)

if expected == "wheel":
    library = abi.open_library(folder / "libnuq_cuda.so")  # This compares the ABI's version.
    # With or without a GPU, the static runtime must start and report that this one is missing.
    no_such_device, answer = abi.TARGET.pack(10_000, 0), ctypes.c_int()
    status = library.nuq_has_tensor_cores(no_such_device, ctypes.addressof(answer))
    assert status == abi.DEVICE_ERROR
    print(f"The CUDA library has ABI {library.nuq_abi_version()}, and its runtime answers.")
