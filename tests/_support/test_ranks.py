import re
from pathlib import Path

from helpers import torchrun

ROOT = Path(__file__).parents[2]


def test_every_rank_has_the_levels_of_one_process_on_all_data(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    assert torchrun(ROOT / "tests/_support/ranks_job.py").count("agreed") == 2


def test_the_tutorial(tmp_path):
    printed = torchrun(ROOT / "tutorials/distributed_qat.py", "--epochs=5", f"--output={tmp_path}")
    assert float(re.search(r"([\d.]+)%", printed)[1]) > 85
    assert (tmp_path / "distributed.safetensors").is_file()
