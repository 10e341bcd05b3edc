"""What the flows cost on the simulated GPU. test_simulated.py runs this."""

import copy

import chips
import pytest
import torch
from helpers import GRANULARITIES, mlp, optimal, relative_error, train
from simulated import DEVICE, counting
from torch import nn

import nuq_observers as nuq
from nuq_observers import ops
from nuq_observers.fit import clipping
from nuq_observers.formats import Format
from nuq_observers.model.shelf import Shelf

QCONFIG = nuq.qconfig(optimal(axis=0), optimal(momentum=0.1))
BETWEEN_REFITS = 5  # From this step, three in a row have none.


def test_the_device_refuses_and_counts_what_cuda_would():
    x = torch.tensor([5.0, 7.0]).to(DEVICE)
    assert nuq.backend(DEVICE) == "cuda"
    assert (x / 3).tolist() != (x / x.new_full((), 3)).tolist() == (x.cpu() / 3).tolist()
    with pytest.raises(RuntimeError, match="two devices"):
        x + torch.ones(2)
    with pytest.raises(RuntimeError, match="generator of the host"):
        x.normal_(generator=torch.Generator())
    with pytest.raises(RuntimeError, match="nuq_pack got an address on the host"):
        nuq._kernels.loader.kernels_for(DEVICE).pack(torch.zeros(8, dtype=torch.uint8), 4)
    with counting() as counts:
        ops.pack((x + 1).byte(), 4).cpu()
    assert counts.launches == ["add", "copy", "nuq_pack"]
    assert (len(counts.waits), counts.bytes_to_host) == (1, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("group_size", [32, 64])
def test_a_rotated_linear_with_column_scales_takes_two_launches(dtype, group_size):
    layer, x = nn.Linear(1088, 64), torch.randn(64, 1088)
    qconfig, options = nuq.qconfig(optimal(group_size=group_size)), {"progress": False}
    packed = nuq.quantize_model(layer, qconfig, [x], rotate=True, column_scales=True, **options)
    expected, packed, x = packed(x[:2]), packed.to(DEVICE, dtype), x[:2].to(DEVICE, dtype)
    with counting() as counts, torch.no_grad():
        actual = packed(x)
    product = "nuq_linear" if dtype is torch.float32 else "nuq_linear_on_tensor_cores"
    assert counts.launches == ["nuq_change_basis", product] and not counts.waits
    assert relative_error(actual, expected) < 4 * torch.finfo(dtype).eps ** 2 + 1e-12


def steps_between_refits(prepared, batches):
    train(prepared, batches[:BETWEEN_REFITS], 1e-3)
    with counting() as counts:
        train(prepared, batches[:3], 1e-3)
    return counts


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("grid", GRANULARITIES, ids=str)
def test_a_step_of_qat_never_waits(grid, learns):
    weight = nuq.FakeQuantize.with_args(learn_scale=learns, learn_levels=learns, **grid)
    activation = weight.with_args(axis=-1) if "axis" in grid else nuq.FakeQuantize
    prepared = nuq.prepare_qat(mlp().to(DEVICE), nuq.qconfig(weight, activation))
    assert steps_between_refits(prepared, torch.randn(5, 16, 16).to(DEVICE)).waits == []


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("cls", chips.NETWORKS)
def test_a_step_of_integer_qat_never_waits(cls):
    model, batches = chips.network(cls).to(DEVICE), chips.samples(cls, 40).to(DEVICE).split(8)
    prepared = nuq.integer.prepare_qat(model, chips.qconfig("apot"), batches[0]).train()
    assert steps_between_refits(prepared, batches).waits == []


def test_nor_does_one_that_learns_its_scales():
    learned = nuq.FakeQuantize.with_args(observer=nuq.APoTObserver, learn_scale=True)
    model, batches = chips.network(chips.Residual), chips.samples(chips.Residual, 40)
    qconfig, batches = nuq.qconfig(learned.with_args(axis=0), learned), batches.to(DEVICE).split(8)
    prepared = nuq.integer.prepare_qat(model.to(DEVICE), qconfig, batches[0]).train()
    assert steps_between_refits(prepared, batches).waits == []


def test_validation_never_waits_and_yet_follows_writes_through_data():
    batches = torch.randn(6, 16, 16).to(DEVICE)
    live = train(nuq.prepare_qat(mlp().to(DEVICE), QCONFIG), batches[:2])
    average = copy.deepcopy(live).eval()
    average(batches[0])
    with counting() as counts:
        average(batches[0])
    assert counts.waits == []
    train(live, batches * 3, 0.005)
    for own, other in zip(average.buffers(), live.buffers(), strict=True):
        own.data.lerp_(other, 0.5)
    assert average(batches[0]).equal(copy.deepcopy(average).eval()(batches[0]))
    live.apply(torch.ao.quantization.disable_fake_quant)
    for own, other in zip(average.buffers(), live.buffers(), strict=True):
        own.data.copy_(other)
    assert relative_error(average(batches[0]), plain_output(average, batches[0])) < 1e-12


def plain_output(prepared, x):
    return torch.func.functional_call(mlp(), dict(prepared.named_parameters()), x)


def test_the_gradient_of_a_gain_over_many_channels_is_summed_in_parts():
    module = nuq.FakeQuantize(role="activation", axis=-1, learn_scale=True)
    module(x := torch.randn(600, 16))
    there = copy.deepcopy(module).to(DEVICE)
    module(x).sum().backward()
    out = there(x.to(DEVICE)).sum()
    with counting() as counts:
        out.backward()
    assert counts.launches.count("nuq_step_backward") == 3
    torch.testing.assert_close(there.log_gain.grad.cpu(), module.log_gain.grad)


def test_the_scale_search_takes_as_few_launches_for_any_size():
    importance, launches = torch.rand(64), set()
    for rows in (3, 48):
        weight, levels = torch.randn(rows, 64), nuq.levels.nf4() * torch.rand(rows, 1).add(1)
        how = Format.read({"axis": 0, "group_size": 16}, levels, torch.ones(rows, 4)), "mse"
        expected = clipping.choose_scale(weight, levels, *how, importance=importance)
        there = weight.to(DEVICE), levels.to(DEVICE), *how
        with counting() as counts:
            actual = clipping.choose_scale(*there, importance=importance.to(DEVICE))
        torch.testing.assert_close(actual.cpu(), expected)
        launches.add((len(counts.launches), counts.launches.count("nuq_fake_quantize")))
    ((every, roundings),) = launches
    assert roundings == 6 and every < 200


def test_block_by_block_the_device_does_all_the_work(monkeypatch):
    model, x = mlp(), torch.randn(2, 128, 16)
    options = {"recipe": "best", "progress": False, "memory_budget": 2**20}
    arguments = model, nuq.qconfig(optimal(group_size=16)), x[:1].unbind()
    expected, places = nuq.quantize_model(*arguments, **options), set()
    dequantize, put, randint = nuq.PackedTensor.dequantize, Shelf.put, torch.randint

    def noting(function):
        return lambda *args, **more: places.add((out := function(*args, **more)).device) or out

    with monkeypatch.context() as patch:
        patch.setattr(Shelf, "put", lambda shelf, t: setattr(shelf, "room", 0) or put(shelf, t))
        patch.setattr(nuq.PackedTensor, "dequantize", noting(dequantize))
        patch.setattr(torch, "randint", noting(randint))
        actual = nuq.quantize_model(*arguments, device=DEVICE, **options)
    assert places == {DEVICE}
    assert actual[0].weight_packed.history == expected[0].weight_packed.history
    errors = [relative_error(each(x[1]), model(x[1])) for each in (actual, expected)]
    assert errors[0] < 1.3 * errors[1]


def test_gptq_sends_the_host_a_histogram_and_no_matrix():
    sent = []
    for rows in (8, 32):
        layer, x = nn.Linear(64, rows).to(DEVICE), torch.randn(8 * rows, 64).to(DEVICE)
        with counting() as counts:
            nuq.quantize_model(layer, nuq.qconfig(optimal(group_size=32)), [x], progress=False)
        sent.append(counts.bytes_to_host)
    assert sent[1] - sent[0] < layer.weight.nbytes / 8 and sent[1] < 2**21
