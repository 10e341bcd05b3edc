"""Converted layers that compute without their float weight."""

import copy

import pytest
import torch
import torch.ao.quantization as ao
from helpers import DTYPES, assert_same_bits, optimal
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

import nuq_observers as nuq
from nuq_observers import ops
from nuq_observers._kernels import reference_product

GRIDS = [{}, {"axis": 0}, {"axis": 1}, {"group_size": 64}, {"group_size": 20}]


def packed(layer, **options):
    qconfig = nuq.qconfig(nuq.APoTObserver.with_args(**options))
    return nuq.quantize_model(layer, qconfig, progress=False)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(reference_product, "_SLAB_SIZE", 2**15)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("batch", [(), (2, 3), (50,), (0,)], ids=str)
def test_outputs_and_gradients_are_those_of_the_dequantized_weight(batch, bits, grid):
    layer = packed(nn.Linear(328, 203), bits=bits, **grid)
    x, incoming = torch.randn(*batch, 328, requires_grad=True), torch.randn(*batch, 203)
    actual, expected = layer(x), F.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, [x, layer.bias], incoming) for out in (actual, expected))
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 50])
def test_every_dtype_on_every_backend(backend, dtype, rows):
    layer = packed(nn.Linear(320, 256).to(dtype), group_size=64)
    x = torch.randn(320, rows).to(dtype).T
    expected = F.linear(x.double(), layer.weight.double(), layer.bias.double())
    out = layer(x)
    assert out.dtype is dtype
    assert (out - expected).abs().max() < 16 * torch.finfo(dtype).eps


def test_a_slab_decodes_only_its_own_scales():
    weight = packed(nn.Linear(64, 32), group_size=16, scale_dtype=torch.float8_e4m3fn).weight_packed
    slab = weight.slab(slice(8, 12))
    assert slab.stored_scale.data_ptr() == weight.scale[8].data_ptr()
    assert_same_bits(slab.dequantize(), weight.dequantize()[8:12])


def test_nothing_the_size_of_the_weight_is_made_or_kept():
    layer = packed(nn.Linear(512, 512), group_size=64)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        for rows in (1, 40):
            layer(torch.randn(rows, 512, requires_grad=True)).sum().backward()
    sizes = [event.cpu_memory_usage for event in profile.events() if "empty" in event.name]
    assert 0 < max(sizes) <= 512 * 512 * 4 / 8


def test_an_adapter_trains_over_a_packed_layer():
    layer, adapter = packed(nn.Linear(320, 256), group_size=64), nn.Linear(320, 320)
    x, optimizer = torch.randn(4, 320), torch.optim.Adam(adapter.parameters(), 1e-3)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(layer(x + adapter(x)).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10


def test_autocast_and_a_wrong_input():
    layer, x = packed(nn.Linear(320, 256), group_size=64), torch.randn(2, 320)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            layer(x), F.linear(x, layer.weight, layer.bias), atol=0.03, rtol=0
        )
    assert layer(x.half()).equal(copy.deepcopy(layer).half()(x.half()))
    with pytest.raises(TypeError, match="the input must be float32"):
        layer(x.long())
    with pytest.raises(ValueError, match=r"\(2, 300\) by a weight of \(256, 320\)"):
        layer(x[:, :300])


def test_gpt2s_layer_and_a_subclass_with_its_own_forward():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    x = torch.randn(3, 320)
    layer = packed(Conv1D(256, 320), group_size=64)
    torch.testing.assert_close(layer(x), x @ layer.weight + layer.bias)
    layer = packed(Doubling(320, 256), group_size=64)
    torch.testing.assert_close(layer(x), 2 * F.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("basis", [(), (None, 4), (torch.linspace(0.1, 1, 16).bfloat16(), 16)])
def test_the_operator_passes_opcheck(transposed, basis):
    weight = nuq.quantize(torch.randn(16, 16), nuq.levels.nf4(), group_size=8)
    form = weight.data, weight.levels, weight.scale, None, 8, weight.shape, weight.dtype
    x = torch.randn(3, 16, requires_grad=True)
    torch.library.opcheck(torch.ops.nuq.linear, (x, *form, None, transposed, *basis))
    wide = (
        weight.data,
        weight.levels,
        weight.scale.double(),
        weight.format.granularity,
        weight.shape,
        torch.float64,
    )
    assert torch.autograd.gradgradcheck(
        lambda x: ops.linear(x, *wide, None, transposed, *basis).square(), x.double()
    )
    assert torch.autograd.gradcheck(
        lambda x: ops.linear(x, *wide, None, transposed, *basis), x.double(), check_forward_ad=True
    )


@pytest.mark.parametrize(
    ("basis", "message"),
    [((None, 32), "must divide 64 and 16"), ((torch.ones(15).bfloat16(), 1), "must be 16 values")],
)
def test_a_basis_that_does_not_fit_is_refused(basis, message):
    weight = nuq.quantize(torch.randn(16, 16), nuq.levels.nf4())
    form = weight.data, weight.levels, weight.scale, weight.format.granularity, (16, 16)
    with pytest.raises(ValueError, match=message):
        ops.linear(torch.ones(16), *form, weight.dtype, None, False, *basis)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@pytest.mark.parametrize("width", [24, 7])
def test_an_embedding_looks_up_rows_of_its_weight(width, grid):
    mapping = ao.QConfigMapping().set_object_type(
        nn.Embedding, nuq.qconfig(optimal(bits=3, **grid))
    )
    table = nuq.quantize_model(nn.Embedding(30, width), mapping, progress=False)
    for shape in ((), (1,), (4, 5), (0,)):
        indices = torch.randint(30, shape)
        assert_same_bits(table(indices), table.weight[indices])
    with pytest.raises(IndexError):
        table(torch.tensor([30]))


def test_a_packed_lstm_lets_cudnn_gather_weights_that_are_not_the_layers(monkeypatch):
    def flatten(call):
        """As cuDNN does, in place."""
        weights, start = call._flat_weights, 0
        buffer = torch.cat([weight.detach().flatten() for weight in weights])
        with torch.no_grad():
            for weight in weights:
                weight.set_(buffer[start : (start := start + weight.numel())].view_as(weight))
        gathered.append(len(weights))

    qconfig = nuq.qconfig(nuq.OptimalObserver)
    layer = nuq.quantize_model(torch.nn.LSTM(8, 8), qconfig, progress=False)
    x, address, gathered = torch.randn(3, 8), layer.bias_ih_l0.data_ptr(), []
    expected = layer(x)[0]
    monkeypatch.setattr(torch.nn.RNNBase, "flatten_parameters", flatten)
    (actual := layer(x)[0]).sum().backward()
    assert gathered == [4] and actual.equal(expected) and isinstance(layer, nuq.nn.PackedLayer)
    assert layer.bias_ih_l0.data_ptr() == address and layer.bias_ih_l0.grad.any()
