import functools
import math
import os
import subprocess
import sys

import torch
from torch import nn

import nuq_observers as nuq

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
FITTED = [nuq.OptimalObserver, nuq.QuantileObserver, nuq.ALQObserver, nuq.AMQObserver]
OBSERVERS = [
    *FITTED,
    nuq.APoTObserver,
    nuq.ExponentialObserver,
    nuq.FixedLevelsObserver.with_args(levels=nuq.levels.nf4()),
]
GRANULARITIES = [{}, {"axis": 0}, {"group_size": 16}]
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def label(value):
    return getattr(value, "__name__", None) or str(value)


def assert_same_bits(actual, expected):
    """Equal down to the sign of zero. One NaN is as good as another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.is_floating_point():
        assert torch.equal(actual.isnan(), expected.isnan())
        integers = _INTEGERS[actual.element_size()]
        actual, expected = (t.masked_fill(t.isnan(), 0).view(integers) for t in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def spoil(x):
    specials = torch.tensor(
        [math.nan, math.inf, -math.inf, -0.0, torch.finfo(x.dtype).min], dtype=x.dtype
    )
    return torch.where(torch.rand(x.shape) < 0.02, specials[torch.randint(5, x.shape)], x)


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


def apply_levels(observer, x, **options):
    levels, scale = observer.calculate_levels()
    granularity = {key: getattr(observer, key) for key in ("axis", "group_size", "scale_dtype")}
    return nuq.fake_quantize(x, levels, scale, **granularity, **options)


def observed(factory, x, **options):
    """`x`, rounded onto the levels that an observer learns from it."""
    observer = factory(**options)
    observer(x)
    return apply_levels(observer, x)


@torch.no_grad()
def relative_error(actual, expected):
    actual, expected = actual.cpu().double(), expected.cpu().double()
    unit = expected.abs().max()
    return float(((actual - expected) / unit).square().sum() / (expected / unit).square().sum())


def snapshot(model):
    """Enough of a model to tell that nothing about it changed."""
    hooks = [
        (len(m._forward_hooks), len(m._forward_pre_hooks), m.training) for m in model.modules()
    ]
    state = {name: repr(tensor.tolist()) for name, tensor in model.state_dict().items()}
    return repr(model), hooks, state


def run_python(code, *arguments, **options):
    command = [sys.executable, *(["-c", code] if code else []), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr
    return result


def torchrun(*arguments, ranks=2):
    """Real processes, over gloo on the loopback interface."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    options = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    command = "-m", "torch.distributed.run", *options, *arguments
    return run_python(None, *command, env=os.environ | loopback, timeout=400).stdout


def mlp(width=32):
    return nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 4))


def train(model, batches, learning_rate=0.05):
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    for batch in batches:
        optimizer.zero_grad()
        first_output(model(batch)).square().mean().backward()
        optimizer.step()
    return model


def first_output(output):
    return output[0] if isinstance(output, tuple) else output


optimal = functools.partial(nuq.OptimalObserver.with_args, bits=4)


class Tied(nn.Module):
    """A tied embedding and head, and one layer under two names."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 20, bias=False)
        self.head.weight = self.embed.weight
        self.first = self.second = nn.Linear(16, 16)
        self.register_buffer("shift", torch.linspace(0, 1, 16), persistent=False)

    def forward(self, tokens):
        return self.head(self.second(self.first(self.embed(tokens) + self.shift).relu()))


class Residual(nn.Module):
    """Conv-BN-ReLU to fuse, `add`, `cat`, a sigmoid, and a weight that a function takes."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))
        self.up = nn.ConvTranspose2d(8, 4, 1, groups=2)
        self.mix = nn.Parameter(torch.randn(16, 12) / 4)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([(x + self.body(x)).relu(), self.up(x).sigmoid()], 1).mean((2, 3))
        return self.head(nn.functional.linear(x, self.mix))


def float_matrices(model):
    return [name for name, t in model.state_dict().items() if t.dim() > 1 and "scale" not in name]


class Experts(nn.Module):
    """No class of transformers, only its convention. A token goes where its first feature says."""

    def __init__(self, hidden=32, inner=24):
        super().__init__()
        self.up_proj = nn.Parameter(torch.randn(4, inner, hidden) / 6)
        self.down_proj = nn.Parameter(torch.randn(4, hidden, inner) / 6)

    def forward(self, x):
        out, route = torch.zeros_like(x), x[:, 0].long()
        for expert in route.unique():
            inner = nn.functional.linear(x[route == expert], self.up_proj[expert]).relu()
            out[route == expert] = inner @ self.down_proj[expert].T
        return out
