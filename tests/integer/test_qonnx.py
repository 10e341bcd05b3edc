"""QONNX against the integer model."""

import chips
import onnx
import pytest
import torch
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from torch import nn

import nuq_observers as nuq
from nuq_observers import integer

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
cases = pytest.mark.parametrize("case", chips.CASES, ids=chips.label)


def assert_qonnx_runs(model, x, path):
    model.export_qonnx(path, batch_size=len(x))
    onnx.checker.check_model(path)
    codes = model.encode(x)
    result = execute_onnx(ModelWrapper(str(path)), {"input": codes.float().numpy()})["output"]
    assert torch.from_numpy(result).equal(model.run(codes).float())


@cases
def test_qonnx_executes_to_the_same_codes(case, tmp_path):
    assert_qonnx_runs(chips.converted(case)[2], chips.hard_inputs(case[0], 40), tmp_path / "m.onnx")


def test_qonnx_refuses_sums_that_float32_would_round(tmp_path):
    layer, x = nn.Linear(4096, 2), torch.rand(8, 4096)
    (prepared := integer.prepare_qat(layer, nuq.qconfig(nuq.OptimalObserver), x))(x)
    with pytest.raises(OverflowError, match="QONNX's float32 holds 25"):
        integer.convert(prepared).export_qonnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
