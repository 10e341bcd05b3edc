"""Small networks that between them use every integer operator, and ways to quantize them."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

import nuq_observers as nuq
from nuq_observers import integer


class Residual(nn.Module):
    shape = 3, 9, 8

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.pool = nn.MaxPool2d(3, 2, 1)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, bias=False)
        self.norm, self.clip = nn.BatchNorm2d(8), nn.ReLU6()
        self.pointwise = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))

    def forward(self, x):
        x = self.pool(self.stem(x))
        y = self.pointwise(self.clip(self.norm(self.depthwise(x))))
        y += x
        return self.head(y.relu_())


class Branches(nn.Module):
    shape = 4, 11, 10

    def __init__(self):
        super().__init__()
        self.strided = nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2)
        self.left, self.right = nn.Conv2d(6, 3, 1), nn.Conv2d(6, 2, (2, 3), padding="same")
        self.norm, self.drop, self.head = nn.BatchNorm2d(11), nn.Dropout(0.1), nn.Linear(66, 7)

    def forward(self, x):
        x = F.gelu(self.strided(x * 0.5 - 0.1))
        left = self.left(x)
        x = torch.cat([left * left.sigmoid(), self.right(x), F.leaky_relu(x, 0.2)], 1)
        x = self.norm(x).relu()
        x = F.avg_pool2d(x, 3, (1, 2), 1, ceil_mode=True, count_include_pad=False)
        x = F.adaptive_avg_pool2d(F.max_pool2d(x, 2, 1, dilation=(2, 1)), (3, 2))
        return self.head(self.drop(x.view(len(x), -1))).tanh()


class Sequence(nn.Module):
    shape = 3, 21

    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(3, 6, 4, 2, 3, 2)
        self.mix, self.last = nn.Linear(6, 6), nn.Linear(6, 4, bias=False)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        x = F.max_pool1d(F.hardswish(self.first(x)), 2, ceil_mode=True)
        x = F.avg_pool1d(x, 2, 1).transpose(1, 2)
        x = torch.sub(x, self.mix(x), alpha=0.5)
        x = torch.cat([x, x.abs()], 1).mean(1)
        return self.norm(self.last(x))


class Gated(nn.Module):
    """A U-Net with squeeze-excite, whose channels differ in size."""

    shape = 3, 7, 6

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.5, -0.2, 0.1]).view(3, 1, 1))
        self.stem = nn.Sequential(nn.ZeroPad2d((0, 1, 1, 1)), nn.Conv2d(3, 6, 3, 2), nn.Hardswish())
        self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1), nn.Hardsigmoid())
        self.up = nn.ConvTranspose2d(6, 4, (3, 2), 2, (1, 0), (1, 0), groups=2)
        self.slopes, self.mix, self.head = nn.PReLU(4), nn.Conv2d(7, 4, 1), nn.Linear(40, 5)
        self.slopes.weight.data = torch.tensor([0.25, -0.5, 0, 1.5])
        sizes = torch.tensor([4, 1 / 16, 1, 1 / 4, 2, 1 / 8])
        self.stem[1].weight.data *= sizes.view(-1, 1, 1, 1)
        self.stem[1].bias.data *= sizes
        self.up.weight.data /= sizes.view(-1, 1, 1, 1)
        self.mix.weight.data[:, 4:] /= 15
        self.head.weight.data *= 2

    def forward(self, x):
        x = self.stem((x - self.mean) / (1 + self.mean))
        near = F.interpolate(x[:, ::2], scale_factor=2)
        x = self.mix(torch.cat([self.slopes(self.up(x * self.excite(x))), 30 * near], 1))
        left, right = x.chunk(2, 1)
        x = F.max_pool2d(F.pad(left + right.mean(3, keepdim=True), (1, 1, 2, 0)), 2)
        return (4 * self.head(x.flatten(1)).tanh()).softmax(1)


NETWORKS = Residual, Branches, Sequence, Gated
FAMILIES = {
    "apot": nuq.APoTObserver.with_args(bits=4),
    "exponential": nuq.ExponentialObserver.with_args(bits=3),
    "fitted": nuq.OptimalObserver.with_args(bits=5),
    "ternary": nuq.APoTObserver.with_args(bits=2),
    "nf4": nuq.FixedLevelsObserver.with_args(levels=nuq.levels.nf4()),
}
# Every network, and every family, by PTQ and by QAT.
CASES = [
    (Residual, "apot", True),
    (Residual, "fitted", False),
    (Branches, "apot", False),
    (Branches, "ternary", True),
    (Sequence, "exponential", True),
    (Sequence, "nf4", False),
    (Gated, "fitted", False),
    (Gated, "apot", True),
]


def label(case):
    return f"{case[0].__name__}-{case[1]}-{'qat' if case[2] else 'ptq'}"


def network(cls):
    """With BatchNorms that matter: gains of both signs, one of zero, and one that is nearly so."""
    model = cls()
    for norm in (m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)):
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias, 0.3, 0.3)
        norm.weight.data[:2] = torch.tensor([0, 1e-12])
    with torch.no_grad():
        for batch in samples(cls, 20 * 16).split(16):
            model(batch)
    return model.eval()


def samples(cls, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, *cls.shape, generator=generator)
    return x * torch.rand(count, generator=generator).add(0.3).view(-1, *[1] * len(cls.shape))


def qconfig(family):
    return nuq.qconfig(FAMILIES[family].with_args(axis=0), FAMILIES[family])


@functools.cache
def converted(case):
    """The float, the prepared and the integer model. Tests share them, and must not change them."""
    cls, family, is_qat = case
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, batches = network(cls), samples(cls, 128).split(32)
        prepare = integer.prepare_qat if is_qat else integer.prepare
        prepared = prepare(model, qconfig(family), batches[0]).train(is_qat)
        optimizer = torch.optim.SGD(prepared.parameters(), 1e-3)
        for batch in batches:
            optimizer.zero_grad()
            loss = F.mse_loss(prepared(batch), model(batch).detach())
            if is_qat:
                loss.backward()
                optimizer.step()
        return model, prepared.eval(), integer.convert(prepared, progress=False)


def hard_inputs(cls, count=200):
    """Ordinary ones, others far out of range, and the corners."""
    x = samples(cls, count, seed=1)
    x[: count // 4] *= 10
    x[0], x[1], x[2], x[3] = 0, float("inf"), -float("inf"), x[3].sign() * 1e30
    return x
