"""What each rank of test_replicas.py runs: loops in which the ranks do not do the same."""

import copy
import functools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_same_bits, mlp, optimal, relative_error, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import nuq_observers as nuq

dist.init_process_group("gloo")
RANK = dist.get_rank()
torch.manual_seed(0)
MODEL, PROBE = mlp(), torch.randn(32, 16)
OWN = torch.randn(2, 40, 32, 16)[RANK] * (1 + 3 * RANK)
LEARNED = nuq.FakeQuantize.with_args(learn_scale=True)
QCONFIGS = [
    nuq.qconfig(optimal(axis=0), optimal(axis=1)),
    nuq.qconfig(LEARNED.with_args(axis=0), LEARNED),
]


def assert_ranks_agree(converted):
    dist.all_gather_object(states := [None, None], converted.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def assert_equal_models(ddp):
    assert_ranks_agree(converted := nuq.convert(ddp))
    assert_same_bits(ddp.module.eval()(PROBE), converted(PROBE))
    ddp.train()


def check_a_state_that_one_rank_loads(qconfig):
    with nuq.merge_across(None):
        state = train(nuq.prepare_qat(MODEL, qconfig), OWN[:7], 0.01).state_dict()
    model = nuq.prepare_qat(MODEL, qconfig)
    if RANK == 0:
        model.load_state_dict(state)
    assert_equal_models(ddp := DDP(model))
    for batches in OWN[:12].split(3):
        assert_equal_models(train(ddp, batches, 0.01))


def check_resuming(qconfig):
    unbroken = train(DDP(nuq.prepare_qat(MODEL, qconfig)), OWN[:6], 0.01)
    state, resumed = copy.deepcopy(unbroken.state_dict()), DDP(nuq.prepare_qat(MODEL, qconfig))
    expected = copy.deepcopy(train(unbroken, OWN[6:18], 0.01).state_dict())
    for ddp in (resumed, unbroken):  # The second goes back to its checkpoint.
        ddp.load_state_dict(state)
        actual = train(ddp, OWN[6:18], 0.01).state_dict()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_calibrating(qconfig):
    ddp = DDP(nuq.prepare_qat(MODEL, qconfig))
    with torch.no_grad():
        ddp(OWN[0])
    assert_ranks_agree(nuq.convert(ddp))
    ddp.module[0].eval()  # As a frozen backbone is.
    train(ddp, OWN[:7], 0.01)
    with nuq.merge_across(None):  # Nothing is left for the conversion to merge.
        converted = nuq.convert(ddp)
    assert_ranks_agree(converted)
    nuq.recalibrate(ddp, list(OWN[: 1 + 2 * RANK] * 2))
    assert_equal_models(ddp)
    assert_equal_models(train(ddp, OWN[:3], 0.01))


def check_an_interrupt():
    def interrupt(*_):
        raise KeyboardInterrupt

    ddp = DDP(nuq.prepare_qat(MODEL, QCONFIGS[0]))
    with ddp.module[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        ddp(PROBE)
    with nuq.merge_across(None):
        alone = train(nuq.prepare_qat(MODEL, QCONFIGS[0]), OWN[:3])
        (loaded := nuq.prepare_qat(MODEL, QCONFIGS[0])).load_state_dict(alone.state_dict())
        assert_same_bits(nuq.convert(loaded)(PROBE), alone.eval()(PROBE))


def check_join(qconfig):
    ddp = DDP(nuq.prepare_qat(MODEL, qconfig))
    for counts in ((3, 7), (9, 2)):
        with ddp.join():
            train(ddp, OWN[: counts[RANK]], 0.01)
        assert_equal_models(ddp)
    assert_equal_models(train(ddp, OWN[:5], 0.01))


def check_join_without_buffers():
    ddp = DDP(nuq.prepare_qat(MODEL, QCONFIGS[0]))
    ddp.broadcast_buffers = False
    with pytest.raises(RuntimeError, match="only if DDP broadcasts its buffers"), ddp.join():
        ddp(PROBE)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(copy.deepcopy(MODEL) for _ in range(3))

    def forward(self, x, chosen=(0, 1, 2)):
        return sum(self.experts[i](x) for i in chosen)


def check_branches(qconfig):
    ddp = DDP(nuq.prepare_qat(Branches(), qconfig), find_unused_parameters=True)
    optimizer = torch.optim.SGD(ddp.parameters(), 0.01)
    for step, batch in enumerate(OWN[:12]):
        optimizer.zero_grad()
        # The last expert runs first in a step that no schedule knows of, and on one rank.
        ddp(batch, [2, 2] if (step, RANK) == (5, 1) else [RANK]).square().mean().backward()
        optimizer.step()
    assert_equal_models(ddp)


def check_validation_on_one_rank():
    ddp = DDP(nuq.prepare_qat(MODEL, QCONFIGS[0]))
    with torch.no_grad():
        for batch in OWN[: 1 + 2 * RANK]:
            ddp.eval()(batch * 10)
    checked = nuq.convert(train(ddp.train(), OWN[:3], 0.01))
    plain = nuq.convert(train(DDP(nuq.prepare_qat(MODEL, QCONFIGS[0])), OWN[:3], 0.01))
    assert_same_bits(checked(PROBE), plain(PROBE))


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def check_checkpointing_and_compiling():
    plain = train(DDP(nuq.prepare_qat(MODEL, QCONFIGS[0])), OWN[:5], 0.01)
    recomputed = DDP(nuq.prepare_qat(Recomputed(*MODEL), QCONFIGS[0]))
    compiled = torch.compile(DDP(nuq.prepare_qat(MODEL, QCONFIGS[0])), backend="aot_eager")
    for other in (recomputed, compiled):
        assert_same_bits(nuq.convert(train(other, OWN[:5], 0.01))(PROBE), nuq.convert(plain)(PROBE))


def sharded(qconfig, **options):
    return fully_shard(
        nuq.prepare_qat(MODEL, qconfig), mesh=init_device_mesh("cpu", (2,)), **options
    )


def check_mixed_precision(qconfig):
    model = sharded(qconfig, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    converted, rounded = nuq.convert(train(model, OWN[:6], 0.01)), []
    model[0].weight_fake_quant.register_forward_hook(lambda *call: rounded.append(call[2]))
    with torch.no_grad():
        expected = model.eval()(PROBE)
    assert_same_bits(converted[0].weight.bfloat16(), rounded[0])
    assert_same_bits(converted.bfloat16()(PROBE.bfloat16()), expected)


def check_a_sharded_checkpoint(folder):
    trained, fresh = train(sharded(QCONFIGS[0]), OWN[:6], 0.01), sharded(QCONFIGS[0])
    dcp.save(get_model_state_dict(trained), checkpoint_id=folder)
    dcp.load(state := get_model_state_dict(fresh), checkpoint_id=folder)
    set_model_state_dict(fresh, state)
    assert_same_bits(nuq.convert(fresh)(PROBE), nuq.convert(trained)(PROBE))


def check_uneven_channels(qconfig, sizes):
    """Each rank finds shifts and scales of its own, which the weight takes in."""
    model, both = nn.Sequential(nn.Linear(16, 8)), (torch.randn(2, 6, 64, 16) + 3) * sizes
    own, probe = both[RANK], both[:, 0].flatten(0, 1)
    model[0].weight.data /= sizes.amax(0).flatten()
    prepare = functools.partial(nuq.prepare_qat, model, qconfig)

    def check(converted, prepared=None, limit=0.01):
        assert_ranks_agree(converted)
        assert converted[0].activation_post_process.equalization is not None
        assert relative_error(converted(probe), model(probe)) < limit
        if prepared is not None:
            assert_same_bits(prepared.eval()(probe), converted(probe))

    for steps in (1, 6):
        check(nuq.convert(ddp := train(DDP(prepare()), own[:steps], 0.0)), ddp.module, 0.1)
    with (ddp := DDP(prepare())).join():
        train(ddp, own[: 2 + 3 * RANK], 0.0)
    assert_ranks_agree(nuq.convert(ddp))
    with torch.no_grad():
        list(map(ddp := DDP(prepare()).eval(), own))
    check(nuq.convert(ddp))
    check(nuq.convert(train(ddp.train(), own, 0.0)), ddp.module, 0.1)
    nuq.recalibrate(ddp := DDP(prepare()), list(own[: 1 + RANK]))
    check(nuq.convert(ddp), ddp.module)
    fsdp = fully_shard(prepare(), mesh=init_device_mesh("cpu", (2,))).eval()
    with torch.no_grad():
        assert max(relative_error(fsdp(batch), model(batch)) for batch in own) < 0.1
    check(nuq.convert(fsdp))
    check(nuq.convert(train(fsdp.train(), own, 0.0)), fsdp)
    with nuq.merge_across(dist.group.WORLD):
        check(nuq.quantize_model(model, qconfig, list(own), progress=False))


SIZES = torch.logspace(-1.5, 1.5, 16)
for each, other in (
    (nuq.qconfig(optimal(axis=0), optimal()), SIZES.roll(3)),
    (QCONFIGS[1], SIZES * (1 + torch.rand(16))),
):
    check_uneven_channels(each, torch.stack([SIZES, other]).view(2, 1, 1, 16))
for each in QCONFIGS:
    check_a_state_that_one_rank_loads(each)
    check_resuming(each)
    check_calibrating(each)
    check_join(each)
    check_branches(each)
    check_mixed_precision(each)
check_validation_on_one_rank()
check_an_interrupt()
check_checkpointing_and_compiling()
check_a_sharded_checkpoint(sys.argv[1])
check_join_without_buffers()
print("agreed", flush=True)
dist.destroy_process_group()
