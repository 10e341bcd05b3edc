"""Attention that is taken apart, against torch's own."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nuq_observers.model import products
from nuq_observers.nn import attention

FLAGS = torch.rand(2, 1, 5, 7, generator=torch.Generator().manual_seed(0)) > 0.3
FLAGS[0, 0, 2] = False


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.7},
        {"attn_mask": FLAGS},
        {"attn_mask": torch.linspace(-2, 2, 7).where(FLAGS, -math.inf)},
        {"enable_gqa": True},
        {"dropout_p": 0.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_values_and_gradients_are_torchs(options):
    heads = 2 if "enable_gqa" in options else 4
    shapes = (2, 4, 5, 8), (2, heads, 7, 8), (2, heads, 7, 3)
    inputs, results = [torch.randn(shape, requires_grad=True) for shape in shapes], []

    def ours(*args, **kwargs):
        return attention.scaled_dot_product(lambda kind, *both: both, *args, **kwargs)[0]

    for function in (ours, F.scaled_dot_product_attention):
        torch.manual_seed(1)
        out = function(*inputs, **options)
        results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "settings",
    [
        {"batch_first": True, "dropout": 0.5},
        {"kdim": 6, "vdim": 4, "bias": False},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_multihead_attention_is_torchs(settings):
    plain, apart = (nn.MultiheadAttention(8, 2, **settings).eval() for _ in range(2))
    for parameter in plain.parameters():
        nn.init.normal_(parameter, std=0.5)
    apart.load_state_dict(plain.state_dict())
    products.lay_out(apart, {"": ["scores", "mix"]})
    seen = []
    apart.operands.value_1.register_forward_hook(lambda *call: seen.append(1))
    cases = list(itertools.product((True, False), repeat=4))
    for is_batched, per_head, need_weights, average in cases:
        inputs = [torch.randn(n, 3, w) for n, w in ((5, 8), (7, plain.kdim), (7, plain.vdim))]
        padding, mask = torch.arange(7) > torch.tensor([[3], [6], [5]]), torch.rand(6, 5, 7) > 0.7
        mask[..., 0] = False
        if not is_batched:
            inputs, padding, mask = [x[:, 0] for x in inputs], padding[0], mask[:2]
        elif plain.batch_first:
            inputs = [x.transpose(0, 1) for x in inputs]
        arguments = *inputs, padding, need_weights, mask if per_head else mask[0], average
        torch.testing.assert_close(apart(*arguments), plain(*arguments))
    assert len(seen) == len(cases)
