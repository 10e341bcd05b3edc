"""What each rank of test_ranks.py runs. It compares itself with one process on all data."""

import copy

import pytest
import torch
import torch.distributed as dist
from helpers import assert_same_bits, mlp, optimal, relative_error, train
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import nuq_observers as nuq

dist.init_process_group("gloo")
torch.manual_seed(0)
MODEL = mlp()
# (step, rank, sample, feature). The ranks' data differ in size and in sign.
DATA = torch.randn(5, 2, 32, 16)
DATA[:, 0] = DATA[:, 0].abs() / 4
OWN, ALL = DATA[:, dist.get_rank()], DATA.flatten(1, 2)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def assert_ranks_agree(model):
    dist.all_gather_object(states := [None, None], model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def calibrated(model, batches):
    with torch.no_grad():
        for batch in batches:
            model(batch)
    return model


def check_calibration(wrap):
    qconfig = nuq.qconfig(optimal(group_size=8), optimal())
    converted = nuq.convert(calibrated(wrap(nuq.prepare(MODEL, qconfig)), OWN))
    with nuq.merge_across(None):
        alone = nuq.convert(calibrated(nuq.prepare(MODEL, qconfig), ALL))
    assert_ranks_agree(converted)
    assert type(converted) is type(MODEL)
    torch.testing.assert_close(converted.state_dict(), alone.state_dict())


def check_training(wrap, quantizer):
    qconfig = nuq.qconfig(quantizer.with_args(axis=0), quantizer)
    model = train(wrap(nuq.prepare_qat(MODEL, qconfig)), OWN).eval()
    converted = nuq.convert(model)
    assert_ranks_agree(converted)
    if wrap is DistributedDataParallel and dist.get_rank() == 0:  # It needs no other rank.
        assert_same_bits(nuq.convert(model)(ALL[0]), converted(ALL[0]))
    with torch.no_grad():
        assert_same_bits(copy.deepcopy(converted)(ALL[0]), model(ALL[0]))
    with nuq.merge_across(None):
        alone = train(nuq.prepare_qat(MODEL, qconfig), ALL)
    first = (m[0].activation_post_process for m in (converted, nuq.convert(alone)))
    torch.testing.assert_close(next(first).levels, next(first).levels, atol=1e-3, rtol=0)

    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    (resumed := nuq.prepare_qat(MODEL, qconfig).eval()).load_state_dict(state)
    assert_same_bits(resumed(ALL[0]), converted(ALL[0]))


def check_other_grids():
    for options in ({"axis": 1}, {"group_size": 4}, {"axis": 1, "per_channel_levels": True}):
        observer = calibrated(nuq.OptimalObserver(**options), OWN if dist.get_rank() else OWN[:0])
        with nuq.merge_across(dist.group.WORLD):
            levels, scale = observer.calculate_levels()  # Rank 0 has seen nothing.
        with nuq.merge_across(None):
            alone = calibrated(nuq.OptimalObserver(**options), DATA[:, 1])
            torch.testing.assert_close((levels, scale), alone.calculate_levels())


def check_error_feedback():
    qconfig = nuq.qconfig(optimal(bits=3, group_size=8))
    with nuq.merge_across(dist.group.WORLD):
        quantized = nuq.quantize_model(MODEL, qconfig, list(OWN), progress=False)
    assert_ranks_agree(quantized)
    with nuq.merge_across(None):
        alone = nuq.quantize_model(MODEL, qconfig, list(ALL), progress=False)
    assert relative_error(quantized[0].weight, alone[0].weight) < 1e-3


def check_distillation():
    blind = nuq.quantize_model(MODEL, nuq.qconfig(optimal(bits=2, axis=0)), progress=False)
    with nuq.merge_across(dist.group.WORLD):
        tuned = nuq.distill(blind, MODEL, list(OWN), steps=20 + dist.get_rank(), progress=False)
    assert_ranks_agree(tuned)
    assert relative_error(tuned(ALL), MODEL(ALL)) < relative_error(blind(ALL), MODEL(ALL))


def ptq_flows(model):
    """Each gives a tensor."""
    both, quiet, x = nuq.qconfig(optimal(axis=0), optimal()), {"progress": False}, OWN[0]
    blind = nuq.quantize_model(model, nuq.qconfig(optimal(bits=2, axis=0)), **quiet)

    def allocated():
        mapping = nuq.allocate_bits(model, both, list(OWN), bits_per_weight=6, **quiet)
        return nuq.convert(calibrated(nuq.prepare(model, mapping), OWN))(x)

    def recalibrated():
        nuq.recalibrate(prepared := nuq.prepare_qat(model, both).eval(), list(OWN))
        return prepared(x)

    def in_integers():
        fixed = nuq.APoTObserver.with_args(bits=4)
        prepared = nuq.integer.prepare(model, nuq.qconfig(fixed, fixed), x)
        return nuq.integer.convert(calibrated(prepared, OWN), **quiet)(x)

    return [
        lambda: nuq.quantize_model(model, both, list(OWN), recipe="best", **quiet)(x),
        lambda: nuq.convert(calibrated(nuq.prepare(model, both), OWN))(x),
        lambda: nuq.distill(blind, model, list(OWN), steps=8, **quiet)(x),
        allocated,
        recalibrated,
        in_integers,
    ]


def check_that_ptq_is_local():
    torch.manual_seed(dist.get_rank())
    for flow in ptq_flows(mlp()):
        with nuq.merge_across(None):
            alone = flow()
        for _ in range(1 + dist.get_rank()):  # The second time, one rank is alone.
            assert_same_bits(flow(), alone)
        with nuq.merge_across(dist.group.WORLD), pytest.raises(ValueError, match="different mod"):
            flow()


def check_a_group_without_a_wrapper():
    with nuq.merge_across(dist.group.WORLD):
        check_calibration(lambda model: model)


def check_that_unwrapped_qat_merges_only_replicas():
    qconfig = nuq.qconfig(optimal(axis=0), optimal())
    torch.manual_seed(dist.get_rank())
    for model, data in ((mlp(), OWN), (MODEL, ALL)):
        (prepared := nuq.prepare_qat(model, qconfig))(OWN[0])
        with nuq.merge_across(None):
            (alone := nuq.prepare_qat(model, qconfig))(data[0])
        own, expected = (m[0].activation_post_process.calculate_levels() for m in (prepared, alone))
        torch.testing.assert_close(own, expected)


check_that_unwrapped_qat_merges_only_replicas()
for wrapper in (DistributedDataParallel, sharded):
    check_calibration(wrapper)
    check_training(wrapper, optimal())
    check_training(wrapper, nuq.FakeQuantize.with_args(learn_scale=True))
check_that_ptq_is_local()
check_a_group_without_a_wrapper()
check_other_grids()
check_error_feedback()
check_distillation()
print("agreed", flush=True)
dist.destroy_process_group()
