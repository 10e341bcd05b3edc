"""DDP, FSDP2 and the compression hook on one kind of device. check.py starts the ranks."""

import os
import sys

import torch
import torch.distributed as dist
from helpers import assert_same_bits, mlp, optimal, relative_error, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import nuq_observers as nuq

DEVICE, BACKEND = os.environ["NUQ_TEST_DEVICE"], sys.argv[1]
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group(BACKEND)
torch.manual_seed(0)
MODEL, QCONFIG = mlp().to(DEVICE), nuq.qconfig(optimal(axis=0), optimal())
BATCHES = torch.randn(2, 7, 32, 16)[dist.get_rank()].to(DEVICE)


def assert_ranks_agree(model):
    state = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
    dist.all_gather_object(states := [None] * dist.get_world_size(), state)
    torch.testing.assert_close(states[0], states[-1], rtol=0, atol=0)


ddp = train(DDP(nuq.prepare_qat(MODEL, QCONFIG)), BATCHES)
with ddp.join():
    train(ddp, BATCHES[: 3 + 4 * dist.get_rank()])
assert_ranks_agree(converted := nuq.convert(ddp))
assert_same_bits(converted(BATCHES[0]), ddp.module.eval()(BATCHES[0]))
with nuq.merge_across(dist.group.WORLD):
    assert_ranks_agree(nuq.quantize_model(MODEL, QCONFIG, list(BATCHES), progress=False))

if (DEVICE, BACKEND) != ("cuda", "gloo"):  # There gloo lacks the collectives that these need.
    mesh, policy = (
        init_device_mesh(DEVICE, (dist.get_world_size(),)),
        MixedPrecisionPolicy(torch.bfloat16),
    )
    sharded = fully_shard(nuq.prepare_qat(MODEL, QCONFIG), mesh=mesh, mp_policy=policy)
    assert_ranks_agree(converted := nuq.convert(train(sharded, BATCHES)))
    with torch.no_grad():
        assert_same_bits(converted.bfloat16()(BATCHES[0].bfloat16()), sharded.eval()(BATCHES[0]))

    (exact,) = torch.autograd.grad(MODEL(BATCHES[0]).sum(), MODEL[0].weight)
    dist.all_reduce(exact)
    hooked = DDP(MODEL)
    hooked.register_comm_hook(nuq.compress.HookState(nuq.compress.create()), nuq.compress.hook)
    hooked(BATCHES[0]).sum().backward()
    assert 0 < relative_error(MODEL[0].weight.grad, exact / dist.get_world_size()) < 0.2
print("agreed", flush=True)
dist.destroy_process_group()
