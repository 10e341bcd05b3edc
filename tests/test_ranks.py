"""Real processes, over gloo on the loopback interface."""

import os
import re
import sys
from pathlib import Path

from helpers import run_python

ROOT = Path(__file__).parents[1]


def torchrun(*arguments):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    options = "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    command = "-m", "torch.distributed.run", *options, *arguments
    return run_python(None, *command, env=os.environ | loopback, timeout=400).stdout


def test_every_rank_has_the_levels_of_one_process_on_all_data():
    assert torchrun(ROOT / "tests/ranks_job.py").count("agreed") == 2


def test_the_tutorial(tmp_path):
    printed = torchrun(ROOT / "tutorials/distributed_qat.py", "--epochs=5", f"--output={tmp_path}")
    assert float(re.search(r"([\d.]+)%", printed)[1]) > 85
    assert (tmp_path / "distributed.safetensors").is_file()
