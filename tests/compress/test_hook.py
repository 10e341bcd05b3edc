import datetime
import os
import re
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import run_python, torchrun

from nuq_observers import compress
from nuq_observers.compress import channel

ROOT = Path(__file__).parents[2]


def test_on_two_and_three_ranks():
    assert torchrun(ROOT / "tests/compress/hook_job.py", ranks=3).count("agreed") == 3


def test_the_tutorial(tmp_path):
    printed = torchrun(ROOT / "tutorials/compressed_ddp.py", "--epochs=4", f"--output={tmp_path}")
    assert float(re.search(r"([\d.]+)%", printed)[1]) > 85
    assert float(re.search(r"([\d.]+) times", printed)[1]) > 10


def connected(monkeypatch, backend_class, options_class):
    """As rank 1 of 2, in a group of this backend. No GPU is needed to get to its constructor."""
    (like := backend_class.__new__(backend_class)).options = options_class()
    like.options._timeout = datetime.timedelta(hours=1)
    group = mock.Mock(group_name="pair", get_group_store=dist.HashStore)
    group.rank.return_value, group.size.return_value, group._get_backend.return_value = 1, 2, like
    monkeypatch.setattr(dist, "get_process_group_ranks", lambda group: [4, 6])
    return channel.Channel(group)._connect("cuda:3")


def test_a_backend_that_takes_options_as_nccl_does_since_torch_2_15(monkeypatch):
    class Nccl:
        def __init__(self, store, rank, size, options, device_id=None):
            self.given = rank, size, options._timeout.seconds, options.global_ranks_in_group

        def eager_connect_single_device(self, device):
            self.given += (device,)

    given = connected(monkeypatch, Nccl, types.SimpleNamespace).given
    assert given == (1, 2, 3600, [4, 6], "cuda:3")


@pytest.mark.skipif(
    not dist.is_nccl_available() or torch.cuda.is_available(), reason="needs NCCL, and no GPU"
)
def test_the_real_nccl_takes_those_arguments():
    """It may abort its process. Wrong arguments would be a TypeError or an AttributeError."""
    here = Path(__file__).parent
    with pytest.raises(AssertionError, match="no GPUs found|no NVIDIA driver"):
        run_python(None, here / "nccl_job.py", env=os.environ | {"PYTHONPATH": str(here.parent)})


def test_bad_arguments():
    with pytest.raises(TypeError, match="compress.create"):
        compress.HookState("rotated")
    with pytest.raises(ValueError, match="diverges"):
        compress.HookState(compress.create("one_bit", scale="max"))
    with pytest.raises(ValueError, match="refit_every"):
        compress.HookState(compress.create("alq"), refit_every=0)
    with pytest.raises(ValueError, match="lacks 'seed'"):
        compress.HookState(c := compress.create()).load_state_dict(c.state_dict())
