from pathlib import Path

from helpers import torchrun


def test_replicas_stay_equal_whatever_each_rank_does(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    assert torchrun(Path(__file__).with_name("replicas_job.py"), tmp_path).count("agreed") == 2
