"""What GPTQ does for a GPU's sake, on the CPU."""

import pytest
import torch
from helpers import mlp, optimal, run_python
from torch.utils._python_dispatch import TorchDispatchMode

import nuq_observers as nuq
from nuq_observers.fit import feedback
from nuq_observers.formats import Blocks


class Operators(TorchDispatchMode):
    """Lists each operator, with the precision that CUDA's products would have."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.seen.append((operator.name(), torch.backends.cuda.matmul.fp32_precision))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("groups", "columns"), [(1, 512), (1, 509), (3, 512)])
def test_scales_refitted_in_batches_are_those_of_one_group_after_another(
    monkeypatch, groups, columns
):
    x = torch.randn(groups, 2000, columns) + torch.randn(groups, 2000, 1)
    weight, levels = torch.randn(groups, 4, columns), nuq.levels.nf4()
    weight[:, 0, 16:24] = 0
    matrix, hessian = weight.flatten(0, 1), feedback.Hessian(x.mT @ x, None, 2000)
    start = nuq.quantize(matrix, levels, group_size=8).scale
    start[1, 3] = 1e4  # Its codes are all that of zero, so it has no curvature.
    grid = feedback.Landing(levels, start, Blocks(matrix.shape, None, 8), torch.float32, True)
    monkeypatch.setattr(feedback, "_ROUNDS", 1)

    def refitted(at_once):
        monkeypatch.setattr(feedback, "_groups_at_once", lambda *_: at_once)
        with Operators() as operators:
            scale = feedback.round_with_feedback(weight, hessian, grid)[1]
        return scale, len(operators.seen)

    (singly, many), (batched, few) = refitted(1), refitted(8)
    torch.testing.assert_close(batched, singly, rtol=1e-4, atol=1e-4)
    assert (singly - start).abs().mean() > 0.01 and batched[0, 2] == 0 and batched[1, 3] == 1e4
    assert few < many / 3


def test_hessians_never_see_tf32_and_the_callers_setting_stays():
    torch.set_float32_matmul_precision("high")
    try:
        with Operators() as operators:
            qconfig = nuq.qconfig(optimal(group_size=8))
            nuq.quantize_model(mlp(), qconfig, [torch.randn(64, 16)], progress=False)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert {precision for name, precision in operators.seen if "bmm" in name} == {"ieee"}


def test_the_setting_for_one_backend_stays_too():
    """In a process of its own, as torch cannot undo a mix of its two kinds of setting."""
    code = """
import torch
from nuq_observers.fit.precision import full_float32
matmul = torch.backends.cuda.matmul
matmul.fp32_precision = "tf32"
with full_float32():
    print(matmul.fp32_precision)
print(matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision)
"""
    assert run_python(code).stdout.split() == ["ieee", "tf32", "none"]
