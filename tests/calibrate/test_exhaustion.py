"""A lack of memory is named, wherever calibration meets it."""

import pytest
import torch
from helpers import mlp, optimal, snapshot
from torch import nn

import nuq_observers as nuq
from nuq_observers.calibrate import solver

QCONFIG = nuq.qconfig(optimal(axis=0))


def on_a_gpu(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def on_the_host(*_):
    torch.empty(2**60, dtype=torch.uint8)


class Hungry(nn.Module):
    def __init__(self, exhaust, in_backward):
        super().__init__()
        self.exhaust, self.in_backward = exhaust, in_backward

    def forward(self, x):
        if not self.in_backward:
            self.exhaust()
        elif x.requires_grad:
            x.register_hook(self.exhaust)
        return x


@pytest.mark.parametrize("exhaust", [on_a_gpu, on_the_host])
@pytest.mark.parametrize("where", ["batch 1", "the backward pass", "layer '0'"])
def test_it_is_no_bad_batch_and_no_reason_to_drop_a_step(exhaust, where, monkeypatch):
    model, x = mlp().append(Hungry(exhaust, where != "batch 1")), torch.randn(64, 16)
    before, recipe = snapshot(model), None if "layer" in where else "best"
    monkeypatch.setattr(solver, "pack_weight", exhaust)
    with pytest.raises(torch.OutOfMemoryError, match=f"^{where} ran out of memory.*memory_budget"):
        nuq.quantize_model(model, QCONFIG, [x], recipe=recipe, progress=False, inplace=True)
    assert snapshot(model) == before


def test_nor_is_it_a_model_without_gradients():
    model = mlp().append(Hungry(on_a_gpu, True))
    quantized = nuq.quantize_model(model, QCONFIG, progress=False)
    with pytest.raises(torch.OutOfMemoryError, match="the backward pass ran out of memory"):
        nuq.report(model, quantized, [torch.randn(8, 16)])
