"""Gives the hook's arguments to NCCL's real constructor, which then fails for want of a GPU."""

import pytest
import torch
import torch.distributed as dist
from test_hook import connected


class Nccl:
    def __init__(self, *arguments):
        dist.ProcessGroupNCCL(*arguments).eager_connect_single_device(torch.device("cuda", 0))


connected(pytest.MonkeyPatch(), Nccl, dist.ProcessGroupNCCL.Options)
