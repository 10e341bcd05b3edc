"""What only a real GPU can show. `make gpu-check` runs this beside the parity suite."""

import copy

import pytest
import torch
from helpers import GRANULARITIES, assert_same_bits, mlp, optimal, relative_error, train

import nuq_observers as nuq
from nuq_observers import ops
from nuq_observers.observers.base import quantizer_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
NF4 = nuq.levels.nf4()


def test_the_native_kernels_are_in_use():
    assert nuq.backend("cuda") == "cuda"


def test_bad_levels_are_refused_even_after_they_were_good():
    x, levels = torch.randn(8, device="cuda"), NF4.cuda()
    nuq.fake_quantize(x, levels)
    with pytest.raises(ValueError, match="sorted"):
        nuq.fake_quantize(x, levels.neg_())


@pytest.mark.parametrize("index", range(max(torch.cuda.device_count(), 1)))
def test_work_goes_to_the_current_stream_of_the_tensors_device(index):
    device, source = torch.device("cuda", index), torch.randn(1 << 20)
    ready, levels = source.to(device), NF4.to(device)
    x = torch.zeros_like(ready)
    nuq.fake_quantize(x, levels, group_size=64)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        torch.cuda._sleep(200_000_000)  # On any other stream the kernel would still see zeros.
        out = nuq.fake_quantize(x.copy_(ready), levels, group_size=64)
    stream.synchronize()
    assert_same_bits(out.cpu(), nuq.fake_quantize(source, NF4, group_size=64))
    assert torch.cuda.current_device() == 0


def warmed_up(granularity):
    activation = optimal(momentum=0.1, **{k: v or 1 for k, v in granularity.items()})
    model = nuq.prepare_qat(mlp().cuda(), nuq.qconfig(optimal(**granularity), activation))
    return train(model, torch.randn(17, 8, 16, device="cuda"))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_steps_between_refits_never_wait(granularity):
    model, batches = warmed_up(granularity), torch.randn(8, 8, 16, device="cuda")
    try:
        torch.cuda.set_sync_debug_mode("error")
        train(model, batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert quantizer_of(model[0].activation_post_process.activation_post_process).steps == 25


@pytest.mark.parametrize("granularity", GRANULARITIES, ids=str)
def test_replayed_steps_equal_eager_ones(granularity):
    eager = warmed_up(granularity).apply(torch.ao.quantization.disable_observer)
    graphed, batches = copy.deepcopy(eager), torch.randn(6, 8, 16, device="cuda")
    batch, side = batches[0].clone(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(graphed, [batch])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        train(graphed, [batch])
    for fresh in batches[1:]:
        batch.copy_(fresh)
        graph.replay()
    train(eager, batches)
    expected = eager.state_dict()
    for name, tensor in graphed.state_dict().items():
        if not name.endswith("counters"):  # A replay does not count as a step.
            torch.testing.assert_close(tensor, expected[name], msg=name)


def test_the_shipped_model_is_the_trained_one():
    prepared = warmed_up({"group_size": 16}).eval()
    x = torch.randn(4, 16, device="cuda")
    assert_same_bits(nuq.convert(prepared)(x), prepared(x))
    assert_same_bits(nuq.convert(prepared.cpu())(x.cpu()), prepared(x.cpu()))


def test_more_than_2_to_the_31_values():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("it needs 24 GiB of free GPU memory")
    tail = torch.randn(4096).bfloat16()
    x = torch.zeros(2**31 + len(tail), dtype=torch.bfloat16, device="cuda")
    x[2**31 :] = tail
    expected = nuq.fake_quantize(tail, NF4, group_size=64)
    assert_same_bits(nuq.fake_quantize(x, NF4, group_size=64)[2**31 :].cpu(), expected)
    assert_same_bits(nuq.quantize(x, NF4, group_size=64).dequantize()[2**31 :].cpu(), expected)
    observer = nuq.OptimalObserver()
    observer(x)
    assert quantizer_of(observer).statistics.summary.bins[:, 0].sum() == x.numel()


@pytest.mark.parametrize("name", nuq.compress.METHODS)
def test_a_message_from_the_gpu_reads_the_same_on_the_cpu(name):
    compressor, x = nuq.compress.create(name), torch.randn(5000, device="cuda")
    message = compressor.compress(x)
    on_cpu = nuq.compress.Message.from_tensor(message.to_tensor().cpu())
    torch.testing.assert_close(compressor.decompress(message).cpu(), compressor.decompress(on_cpu))


def test_a_rounded_optimizer():
    model = torch.nn.Linear(256, 64).cuda()
    model(torch.randn(8, 256, device="cuda")).square().sum().backward()
    nuq.bfp.BFPAdam(model.parameters(), mant_bits=5, weight_mant_bits=12).step()
    assert model.weight.equal(nuq.bfp.quantize(model.weight, 5))


@pytest.mark.parametrize("rows", [1, 40, 200])
def test_products_replay_from_a_graph_beside_another_stream(rows):
    """The weight is two slabs, so with many rows each call reuses its buffer."""
    weight = nuq.quantize(torch.randn(4104, 4096, device="cuda").half(), NF4, group_size=64)
    form = (
        weight.data,
        weight.levels,
        weight.scale,
        weight.format.granularity,
        weight.shape,
        weight.dtype,
    )
    x, other = torch.randn(2, rows, 4096, device="cuda").half()
    expected = [ops.linear(given, *form, None, False) for given in (x, other)]
    held = torch.zeros_like(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = ops.linear(held, *form, None, False)
    held.copy_(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        beside = ops.linear(other, *form, None, False)
    graph.replay()
    torch.cuda.synchronize()
    torch.testing.assert_close([replayed, beside], expected)
    assert relative_error(replayed.float(), x.float() @ weight.dequantize().float().T) < 1e-5
