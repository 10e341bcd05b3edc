"""Runs one stage of check.py: `pytest ...`, `probe`, or a script with its arguments.

Whatever ends the process, its log has the tracebacks. The kernels in NUQ_TEST_FAULTY never run.
"""

import faulthandler
import functools
import os
import runpy
import signal
import sys
from pathlib import Path

LOG = os.fdopen(os.dup(2), "w", buffering=1)  # pytest redirects the stream itself.
faulthandler.enable(LOG)
faulthandler.register(signal.SIGTERM, LOG, chain=True)
FAULTY = os.environ.get("NUQ_TEST_FAULTY", "").split()


def skip_the_check_at_first_use():
    """`probe` has made it, and a faulty kernel could spoil this process too."""
    from nuq_observers._kernels import cuda, loader

    @functools.cache
    def select(device, required):
        kernels = cuda.Cuda(loader._open("libnuq_cuda.so"), device.index)
        for name in FAULTY:
            kernels.disable(name, "failed its first check")
        return kernels

    loader._select_cuda = select


def probe():
    import torch

    from nuq_observers._kernels import loader, self_check

    device = torch.empty(0, device=os.environ["NUQ_TEST_DEVICE"]).device
    kernels = loader.kernels_for(device)
    for name, case in self_check.cases(kernels).items():
        if name not in FAULTY:
            print("trying", name, flush=True)
            for given in self_check.inputs():
                assert self_check.agrees(case, kernels, device, given), given.x.dtype


class AtOnce:
    """pytest would keep its tracebacks until the end."""

    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}", file=LOG)


def main(stage, *arguments):
    if os.environ["NUQ_TEST_DEVICE"] != "cpu":
        skip_the_check_at_first_use()
    if stage == "probe":
        return probe()
    if stage == "pytest":
        import pytest

        options = "-q", "--tb=short", "-rs", "-p", "no:cacheprovider"
        sys.exit(pytest.main([*options, *arguments], [AtOnce()]))
    sys.argv, sys.path[0] = [stage, *arguments], str(Path(stage).resolve().parent)
    runpy.run_path(stage, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
