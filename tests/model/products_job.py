"""Trains the operands of products under DDP, on two ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import nuq_observers as nuq

dist.init_process_group("gloo")
torch.manual_seed(0)
learned = nuq.qconfig(None, nuq.FakeQuantize.with_args(bits=4, learn_scale=True))
mapping = torch.ao.quantization.QConfigMapping()
mapping.set_object_type(F.scaled_dot_product_attention, learned)
prepared = nuq.prepare_qat(nn.TransformerEncoderLayer(16, 2, 32), mapping)
try:
    nn.parallel.DistributedDataParallel(prepared)
    raise AssertionError("DDP took a model that has no quantizers yet")
except ValueError as error:
    assert "run one before wrapping" in str(error)

torch.manual_seed(1 + dist.get_rank())
with torch.no_grad():
    prepared.eval()(torch.randn(6, 4, 16))
wrapped = nn.parallel.DistributedDataParallel(prepared.train())
optimizer = torch.optim.SGD(wrapped.parameters(), 0.1)
for x in torch.randn(3, 6, 4, 16):
    optimizer.zero_grad()
    (wrapped(x) - x).square().mean().backward()
    optimizer.step()
x = torch.linspace(-2, 2, 96).view(6, 1, 16).sin()
dist.all_gather_object(outputs := [None, None], nuq.convert(wrapped.eval())(x).detach())
assert torch.equal(*outputs) and torch.equal(outputs[0], prepared(x))
assert prepared.self_attn.operands.key_0.activation_post_process.log_gain != 0
dist.destroy_process_group()
