"""Run by torchrun: packed models with trainable parts, under DDP and FSDP2."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import nuq_observers as nuq

dist.init_process_group("gloo")
torch.manual_seed(0)
nvfp4 = nuq.FixedLevelsObserver.with_args(
    levels=nuq.levels.nf4(), group_size=16, scale_dtype=torch.float8_e4m3fn
)
plain = nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 4))
model = nuq.quantize_model(plain, nuq.qconfig(nvfp4), skip="2", progress=False)
x = torch.randn(2, 8, 512)
expected = copy.deepcopy(model)
expected(x).square().mean().backward()

# Each rank starts with the first one's codes.
if dist.get_rank():
    model[0].weight_packed.codes.zero_()
replica = nn.parallel.DistributedDataParallel(model)
replica(x[dist.get_rank()]).square().mean().backward()
torch.testing.assert_close(model[2].weight.grad, expected[2].weight.grad)

# After that they are never sent again, so a change to them lasts.
if dist.get_rank():
    model[0].weight_packed.codes.zero_()
replica(x[0]).sum().backward()
assert bool(model[0].weight_packed.codes.any()) == (dist.get_rank() == 0)

sharded = fully_shard(copy.deepcopy(expected), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
sharded.zero_grad()
out = sharded(x)
out.sum().backward()
assert out.dtype is torch.bfloat16
torch.testing.assert_close(out.float(), expected(x), atol=0.02, rtol=0.02)
print("passed", flush=True)
dist.destroy_process_group()
