"""DDP, FSDP2 and the compression hook on one kind of device. check.py starts the ranks."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from helpers import assert_same_bits, mlp, optimal, relative_error, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import parameters_to_vector

import nuq_observers as nuq

DEVICE, (BACKEND, *PARTS) = os.environ["NUQ_TEST_DEVICE"], sys.argv[1:]
if DEVICE == "toy":
    import simulated_cuda  # noqa: F401
if DEVICE == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group(BACKEND)
torch.manual_seed(0)
MODEL, QCONFIG = mlp().to(DEVICE), nuq.qconfig(optimal(axis=0), optimal())
BATCHES = torch.randn(dist.get_world_size(), 7, 32, 16)[RANK := dist.get_rank()].to(DEVICE)


def assert_ranks_agree(model):
    state = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
    dist.all_gather_object(states := [None] * dist.get_world_size(), state)
    torch.testing.assert_close(states[0], states[-1], rtol=0, atol=0)


def ddp():
    wrapped = train(DDP(nuq.prepare_qat(MODEL, QCONFIG)), BATCHES)
    with wrapped.join():
        train(wrapped, BATCHES[: 3 + 4 * (RANK > 0)])
    assert_ranks_agree(converted := nuq.convert(wrapped))
    assert_same_bits(converted(BATCHES[0]), wrapped.module.eval()(BATCHES[0]))
    with nuq.merge_across(dist.group.WORLD):
        assert_ranks_agree(nuq.quantize_model(MODEL, QCONFIG, list(BATCHES), progress=False))


def fsdp():
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(torch.bfloat16)
    sharded = fully_shard(nuq.prepare_qat(MODEL, QCONFIG), mesh=mesh, mp_policy=policy)
    assert_ranks_agree(converted := nuq.convert(train(sharded, BATCHES)))
    with torch.no_grad():
        assert_same_bits(converted.bfloat16()(BATCHES[0].bfloat16()), sharded.eval()(BATCHES[0]))


def hook():
    exact = parameters_to_vector(torch.autograd.grad(MODEL(BATCHES[0]).sum(), MODEL.parameters()))
    dist.all_reduce(exact)
    for method, most in (("rotated", 0.2), ("optimal", 0.5), ("top_k", 0.5)):
        hooked, compressor = DDP(copy.deepcopy(MODEL)), nuq.compress.create(method)
        hooked.register_comm_hook(nuq.compress.HookState(compressor), nuq.compress.hook)
        hooked(BATCHES[0]).sum().backward()
        mean = parameters_to_vector(parameter.grad for parameter in hooked.parameters())
        error = relative_error(mean, exact / dist.get_world_size())
        assert 0 < error < most, (method, error)
        assert_ranks_agree(train(hooked, BATCHES[:3]))


for part in PARTS:
    {"ddp": ddp, "fsdp": fsdp, "hook": hook}[part]()
print("agreed", flush=True)
dist.destroy_process_group()
