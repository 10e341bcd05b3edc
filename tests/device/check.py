"""Everything that needs a GPU, in one offline run of under ten minutes: `make gpu-check`.

Each stage is a process with a time limit and a log of its own, so a crash or a hang costs only that
stage. A kernel that fails its first check is left out of all later stages. With `--device cpu` the
stages run at a tiny size, less those that the test suite has anyway.
"""

import argparse
import concurrent.futures
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ROOT / "build/gpu"
STAGE = str(Path(__file__).with_name("stage.py"))
PYTEST = sys.executable, STAGE, "pytest"
PARITY = [f"tests/_kernels/test_{name}parity.py" for name in ("", "step_", "product_")]
FLOWS = "TestObservers", "TestFlows", "TestTools", "TestMixedDevices", "TestCommand", "TestModes"
SECONDS_IN_ALL, SECONDS_FOR_CHECKS, SECONDS_A_STAGE, SECONDS_TO_END = 570, 170, 90, 5
OUTCOMES = {0: "passed", 30: "TOO SLOW"}  # A benchmark that misses a target exits with 30.


def checks(device):
    for name in FLOWS:
        yield name, (*PYTEST, f"tests/device/flows.py::{name}")
    launch = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    # NCCL takes one rank for each GPU. Over gloo two ranks can share one, but cannot shard on it.
    jobs = [("gloo", 2, part) for part in ("ddp", "hook", "fsdp")[: 2 + (device != "cuda")]]
    if device == "cuda":
        jobs += [("nccl", "gpu", part) for part in ("ddp", "hook", "fsdp")]
    for backend, count, part in jobs:
        job = f"--nproc-per-node={count}", STAGE, "tests/device/ranks_job.py", backend, part
        yield f"{part} over {backend}", (*launch, *job)
    if device != "cuda":
        return
    for file in PARITY:
        yield Path(file).stem, (*PYTEST, file, "-k", "cuda")
    yield "test_gpu", (*PYTEST, "tests/_kernels/test_gpu.py")
    for tool in ("memcheck", "racecheck", "synccheck"):
        # Torch probes the driver with calls that are meant to fail.
        options = "--tool", tool, "--error-exitcode=1", "--report-api-errors=no"
        chosen = "-k", "cuda and (first_use or unaligned or products or ragged or sweeps or basis)"
        sanitizer = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", *options
        yield tool, (*sanitizer, "--kernel-name", "kns=nuq", *PYTEST, *PARITY, *chosen)


def benchmarks(device):
    options = f"--device={device}", *["--tiny"] * (device != "cuda")
    for table in ("targets", "gptq", "products", "elementwise"):
        yield table, (sys.executable, STAGE, "benchmarks/gpu.py", table, *options)
    for network in ("resnet50", "llama"):
        script = "benchmarks/qat_step.py", f"--networks={network}"
        yield f"training {network}", (sys.executable, STAGE, *script, *options)


class Run:
    """It writes `summary.txt` and a log for each stage into `out`, line by line."""

    def __init__(self, device, out, seconds):
        self.out, self.end = out, time.monotonic() + seconds
        self.summary, self.faulty, self.is_stopped = [], [], threading.Event()
        paths = ROOT, PACKAGES, os.environ.get("PYTHONPATH"), ROOT / "tests"
        self.variables = {
            **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
            **dict.fromkeys(["PYTHONUNBUFFERED", "HF_HUB_OFFLINE"], "1"),
            **{"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "OMP_NUM_THREADS": "2"},
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "NUQ_TEST_DEVICE": device,
        }
        out.mkdir(parents=True, exist_ok=True)
        (out / "summary.txt").write_text("")

    def stage(self, name, command, seconds, shows=False):
        """Returns whether it passed, and its log. It prints that on a failure, or with `shows`."""
        start, log = time.monotonic(), self.out / f"{name.replace(' ', '-')}.log"
        with log.open("wb") as file:
            outcome = self._outcome(command, min(start + seconds, self.end), file)
        line, text = f"{outcome:9} {time.monotonic() - start:4.0f} s  {name}", log.read_bytes()
        self.summary.append(line)
        with (self.out / "summary.txt").open("a") as file:
            print(line, file=file)
        text = text.decode(errors="replace")
        print(line + f"\n{text}" * (shows or outcome != "passed"), flush=True)
        return outcome == "passed", text

    def stages(self, stages, seconds, at_once, shows=False):
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            list(pool.map(lambda stage: self.stage(*stage, seconds, shows), stages))

    def find_faulty_kernels(self, probe=(sys.executable, STAGE, "probe")):
        """A kernel's fault can spoil its process, so each one starts the search anew."""
        while True:
            name = " without ".join(["kernels", *self.faulty[-1:]])
            passed, log = self.stage(name, probe, SECONDS_A_STAGE)
            if passed or not (tried := re.findall(r"^trying (\w+)$", log, re.MULTILINE)):
                return
            self.faulty.append(tried[-1])

    def _outcome(self, command, deadline, log):
        if self.is_stopped.is_set() or time.monotonic() >= deadline:
            return "NOT RUN"
        variables = os.environ | self.variables | {"NUQ_TEST_FAULTY": " ".join(self.faulty)}
        options = {"stdout": log, "stderr": subprocess.STDOUT, "start_new_session": True}
        process = subprocess.Popen(command, cwd=ROOT, env=variables, **options)
        while process.poll() is None and time.monotonic() < deadline:
            if self.is_stopped.wait(0.1):
                break
        if process.poll() is not None:
            return OUTCOMES.get(process.returncode, "FAILED")
        # Each process then prints where it is. torchrun passes the first signal on to its ranks.
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(SECONDS_TO_END)
        return "STOPPED" if self.is_stopped.is_set() else "TIMED OUT"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", help="for the logs")
    parser.add_argument("--only", default="", help="a regular expression for the stages' names")
    device, out, only = vars(parser.parse_args()).values()
    on_gpu = device == "cuda"
    if on_gpu and not shutil.which("nvidia-smi"):
        sys.exit("this machine has no NVIDIA driver")
    run, patience = Run(device, out, SECONDS_IN_ALL * (1 if on_gpu else 9)), 1 if on_gpu else 3
    for ending in (signal.SIGTERM, signal.SIGINT):
        signal.signal(ending, lambda *_: run.is_stopped.set())
    if on_gpu:
        install = sys.executable, Path(STAGE).with_name("kit.py"), "install", PACKAGES
        if not run.stage("install", install, SECONDS_IN_ALL / 2, shows=True)[0]:
            sys.exit(1)
        run.find_faulty_kernels()
    first, timed = (
        [s for s in own(device) if re.search(only, s[0])] for own in (checks, benchmarks)
    )
    run.stages(first, SECONDS_FOR_CHECKS * patience, len(first) + 1 if on_gpu else 1)
    run.stages(timed, SECONDS_A_STAGE * patience, 1, shows=True)
    print("====", *run.summary, f"The logs are in {out}.", sep="\n")
    sys.exit(not all(line.startswith("passed") for line in run.summary))


if __name__ == "__main__":
    main()
