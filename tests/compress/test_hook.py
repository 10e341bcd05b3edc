import re
import types
from pathlib import Path

import pytest
import torch.distributed as dist
from helpers import torchrun

from nuq_observers import compress
from nuq_observers.compress import channel

ROOT = Path(__file__).parents[2]


def test_on_two_and_three_ranks():
    assert torchrun(ROOT / "tests/compress/hook_job.py", ranks=3).count("agreed") == 3


def test_the_tutorial(tmp_path):
    printed = torchrun(ROOT / "tutorials/compressed_ddp.py", "--epochs=4", f"--output={tmp_path}")
    assert float(re.search(r"([\d.]+)%", printed)[1]) > 85
    assert float(re.search(r"([\d.]+) times", printed)[1]) > 10


def test_a_backend_that_takes_options_as_nccl_does_since_torch_2_15():
    class Nccl:
        class Options:
            _timeout = None

        def __init__(self, store, rank, size, options, device_id=None):
            self.given = rank, size, options._timeout

        def eager_connect_single_device(self, device):
            self.given += (device,)

    group = types.SimpleNamespace(
        group_name="pair", get_group_store=dist.HashStore, rank=lambda: 1, size=lambda: 2
    )
    made = channel._among_members(group, Nccl, "an hour", "cuda:3")
    assert made.given == (1, 2, "an hour", "cuda:3")


def test_bad_arguments():
    with pytest.raises(TypeError, match="compress.create"):
        compress.HookState("rotated")
    with pytest.raises(ValueError, match="diverges"):
        compress.HookState(compress.create("one_bit", scale="max"))
    with pytest.raises(ValueError, match="refit_every"):
        compress.HookState(compress.create("alq"), refit_every=0)
    with pytest.raises(ValueError, match="lacks 'seed'"):
        compress.HookState(c := compress.create()).load_state_dict(c.state_dict())
