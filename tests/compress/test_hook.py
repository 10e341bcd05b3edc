import re
from pathlib import Path

import pytest
from helpers import torchrun

from nuq_observers import compress

ROOT = Path(__file__).parents[2]


def test_on_two_and_three_ranks():
    assert torchrun(ROOT / "tests/compress/hook_job.py", ranks=3).count("agreed") == 3


def test_the_tutorial(tmp_path):
    printed = torchrun(ROOT / "tutorials/compressed_ddp.py", "--epochs=4", f"--output={tmp_path}")
    assert float(re.search(r"([\d.]+)%", printed)[1]) > 85
    assert float(re.search(r"([\d.]+) times", printed)[1]) > 10


def test_bad_arguments():
    with pytest.raises(TypeError, match="compress.create"):
        compress.HookState("rotated")
    with pytest.raises(ValueError, match="diverges"):
        compress.HookState(compress.create("one_bit", scale="max"))
    with pytest.raises(ValueError, match="refit_every"):
        compress.HookState(compress.create("alq"), refit_every=0)
    with pytest.raises(ValueError, match="lacks 'seed'"):
        compress.HookState(c := compress.create()).load_state_dict(c.state_dict())
