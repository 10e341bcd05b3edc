"""What MPS would demand, checked on the simulated device. test_simulated.py runs it."""

import pytest
import simulated
import torch
import torch.distributed as dist
from helpers import mlp, optimal
from torch import nn

import nuq_observers as nuq
from nuq_observers._support import ranks
from nuq_observers.formats import scales

DEVICE = simulated.DEVICE


def test_the_device_refuses_what_mps_would():
    x = torch.ones(3).to(DEVICE)
    with pytest.raises(TypeError, match="no float64"):
        x.double()
    with pytest.raises(NotImplementedError, match="MPS has no"):
        torch.ops.aten._nested_from_padded(x.view(1, 1, 3), torch.ones(1, 2).long())
    with pytest.raises(RuntimeError, match="two devices"):
        x + torch.ones(3)
    with simulated.counting() as counts:
        float(x.sum()), x.tolist(), x[x > 0], x.new_tensor([1.0])
    assert len(counts.waits) >= 4


@pytest.mark.parametrize(
    ("weight", "activation", "options"),
    [
        (optimal(group_size=32), None, {}),
        (optimal(axis=0), optimal(), {}),
        (optimal(bits=3, per_channel_levels=True), optimal(group_size=16), {}),
        (optimal(group_size=32), optimal(axis=-1), {"rotate": True, "column_scales": True}),
    ],
)
def test_a_converted_model_on_the_reference_could_be_captured(weight, activation, options):
    model = nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 2080), nn.Linear(2080, 8))
    mapping = torch.ao.quantization.QConfigMapping().set_global(nuq.qconfig(weight, activation))
    mapping.set_module_name("0", nuq.qconfig(weight)).set_module_name("2", None)
    tokens = torch.arange(9)
    packed = nuq.quantize_model(model, mapping, [tokens], progress=False, **options)
    expected, tokens = packed(tokens), tokens.to(DEVICE)
    packed.to(DEVICE)
    with simulated.counting() as counts, torch.no_grad():
        actual = packed(tokens)
    assert counts.waits == []
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("default", [torch.float32, torch.float16, torch.float64], ids=str)
def test_the_power_of_two_below_every_size(default):
    powers = torch.tensor([2.0**exponent for exponent in range(-149, 128)])
    sizes = torch.stack([powers, (2 * powers).nextafter(powers)]).to(DEVICE)
    try:
        torch.set_default_dtype(default)
        assert scales.power_below(sizes).cpu().equal(powers.expand(2, -1))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_bad_table_is_refused_though_the_kernels_do_not_look():
    x, levels = torch.ones(3).to(DEVICE), torch.tensor([1.0, 0.0]).to(DEVICE)
    for function in (nuq.fake_quantize, nuq.quantize):
        with pytest.raises(ValueError, match="sorted and distinct"):
            function(x, levels)


def test_a_group_that_carries_no_cpu_tensors(monkeypatch):
    def doubling(tensor, **options):
        assert tensor.device == DEVICE
        tensor.mul_(2)

    monkeypatch.setattr(ranks, "are_several", lambda: True)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "toy:nccl")
    for name, function in (("all_reduce", ranks.add_up), ("broadcast", ranks.copy_from_first)):
        monkeypatch.setattr(dist, name, doubling)
        for device in ("cpu", DEVICE):
            function(tensor := torch.ones(2).to(device))
            assert tensor.tolist() == [2, 2]


def test_qat_state_moves_between_devices():
    qconfig, x = nuq.qconfig(optimal(axis=0), optimal()), torch.randn(8, 16)
    there, here = nuq.prepare_qat(mlp().to(DEVICE), qconfig), nuq.prepare_qat(mlp(), qconfig)
    there(x.to(DEVICE))
    here.load_state_dict(there.state_dict())
    torch.testing.assert_close(here.eval()(x), there.eval()(x.to(DEVICE)).cpu())
