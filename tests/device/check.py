"""Everything that needs a GPU, in one offline run: `make gpu-check`.

Each stage is a process of its own with a time limit, so no failure or hang stops the others. With
`--device cpu` the same stages run at a tiny size, less those that the test suite has anyway.
"""

import argparse
import concurrent.futures
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
PYTEST = sys.executable, "-m", "pytest", "-q", "--tb=short", "-rs", "-p", "no:cacheprovider"
PARITY = [f"tests/_kernels/test_{name}parity.py" for name in ("", "step_", "product_")]
FLOWS = "TestObservers", "TestFlows", "TestTools", "TestModes"
# With the build before them, the checks and both benchmarks fit into eight minutes.
SECONDS_FOR_CHECKS, SECONDS_A_BENCHMARK = 170, 90
OUTCOMES = {0: "passed", 30: "TOO SLOW"}  # A benchmark that misses a target exits with 30.


def checks(device):
    for name in FLOWS:
        yield name, (*PYTEST, f"tests/device/flows.py::{name}")
    launch = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    # NCCL takes one rank for each GPU. Over gloo, two ranks can share one.
    ranks = {"gloo": 2} | ({"nccl": min(torch.cuda.device_count(), 2)} if device == "cuda" else {})
    for backend, count in ranks.items():
        job = f"--nproc-per-node={count}", "tests/device/ranks_job.py", backend
        yield f"{count} ranks over {backend}", (*launch, *job)
    if device != "cuda":
        return
    for file in PARITY:
        yield Path(file).stem, (*PYTEST, file, "-k", "cuda")
    yield "test_gpu", (*PYTEST, "tests/_kernels/test_gpu.py")
    for tool in ("memcheck", "racecheck", "synccheck"):
        options = "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=nuq"
        chosen = "-k", "cuda and (first_use or unaligned or products or ragged_edge or sweeps)"
        uncached = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"
        yield tool, (*uncached, "compute-sanitizer", *options, *PYTEST, *PARITY, *chosen)


def benchmarks(device):
    size = ["--tiny"] * (device != "cuda")
    yield "Kernels", (sys.executable, "benchmarks/gpu.py", f"--device={device}", *size)
    networks = "--networks", "resnet50", "llama"
    yield (
        "Training",
        (sys.executable, "benchmarks/qat_step.py", f"--device={device}", *networks, *size),
    )


def run(name, command, seconds, device):
    """Prints a stage's output, and returns its line of the summary."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    variables = {"NUQ_TEST_DEVICE": device, "PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    variables |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "OMP_NUM_THREADS": "2"}
    if sys.platform == "linux":
        variables |= dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo")
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    start = time.monotonic()
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables, **options) as process:
        try:
            output, outcome = process.communicate(timeout=seconds)[0], "FAILED"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes this on to its ranks.
            output, outcome = process.communicate()[0], "TIMED OUT"
    if outcome == "FAILED":
        outcome = OUTCOMES.get(process.returncode, outcome)
    print(f"==== {name}\n{output.decode(errors='replace')}", flush=True)
    return f"{outcome:9} {time.monotonic() - start:4.0f} s  {name}"


def run_all(stages, seconds, device, at_once):
    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(lambda stage: run(*stage, seconds, device), stages))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device")
    stages, patience = list(checks(device)), 1 if device == "cuda" else 3
    summary = run_all(
        stages, SECONDS_FOR_CHECKS * patience, device, len(stages) if device == "cuda" else 1
    )
    summary += run_all(benchmarks(device), SECONDS_A_BENCHMARK * patience, device, 1)
    print(*summary, sep="\n")
    sys.exit(not all(line.startswith("passed") for line in summary))


if __name__ == "__main__":
    main()
