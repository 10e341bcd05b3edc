"""The flows on a foreign device that has the limits of Apple's MPS."""

import os
import re
from pathlib import Path

from helpers import run_python

HERE = Path(__file__).parent
# Torch's own recurrent layers take a fused path on this device, and transformers is slow on it.
CHOSEN = (
    "(rules.py or TestTools or TestFlows or (TestObservers and OptimalObserver)) "
    "and not (recurrent or transformers or block_by_block or torchs_flows)"
)


def test_no_float64_and_no_missing_operator_reaches_it():
    paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    options = "-q", "-p", "simulated", "-p", "no:cacheprovider", "-k", CHOSEN
    environment = os.environ | {"NUQ_TEST_DEVICE": "toy", "PYTHONPATH": paths}
    files = HERE / "flows.py", HERE / "rules.py"
    printed = run_python(None, "-m", "pytest", *options, *files, env=environment).stdout
    assert int(re.search(r"(\d+) passed", printed)[1]) >= 51 and "skipped" not in printed
