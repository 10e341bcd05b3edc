"""The benchmarks' networks. The names of ResNet-18's parameters are those of timm's checkpoints."""

import itertools
from collections import OrderedDict

from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = _convolution(outputs, outputs, 3, 1)
        reshapes = stride > 1 or inputs != outputs
        self.downsample = nn.Sequential(
            *_convolution(inputs, outputs, 1, stride) if reshapes else ()
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18() -> nn.Sequential:
    conv1, bn1 = _convolution(3, 64, 7, 2)
    layers = OrderedDict(conv1=conv1, bn1=bn1, relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for i, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{i}"] = nn.Sequential(
            Block(inputs, width, width // inputs), Block(width, width, 1)
        )
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(*_convolution(inputs, width, 1, 1), nn.ReLU()),
            *(*_convolution(width, width, 3, stride), nn.ReLU()),
            *_convolution(width, 4 * width, 1, 1),
        )
        reshapes = stride > 1 or inputs != 4 * width
        self.shortcut = nn.Sequential(
            *_convolution(inputs, 4 * width, 1, stride) if reshapes else ()
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def resnet50(tiny: bool = False) -> nn.Sequential:
    inputs = width = 8 if tiny else 64
    layers = [*_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate((1, 1) if tiny else (3, 4, 6, 3)):
        for block in range(depth):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class LlamaBlock(nn.Module):
    """Its layers and their sizes, without the rotary embedding, which has no weights."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, width * 11 // 4, False) for _ in range(2))
        self.down = nn.Linear(width * 11 // 4, width, False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norms[0](x)
        heads = (f(h).unflatten(-1, (16, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        h = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        h = self.norms[1](x := x + self.o(h.transpose(1, 2).flatten(2)))
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))


def llama(width: int, depth: int) -> nn.Sequential:
    blocks = (LlamaBlock(width) for _ in range(depth))
    head = nn.RMSNorm(width), nn.Linear(width, 1000, False)
    return nn.Sequential(nn.Embedding(1000, width), *blocks, *head)


def small_resnet() -> nn.Sequential:
    """For 28 x 28 grey images."""
    conv1, bn1 = _convolution(1, 16, 5, 2)
    layers = OrderedDict(
        conv1=conv1,
        bn1=bn1,
        relu=nn.ReLU(),
        blocks=nn.Sequential(Block(16, 32, 2), Block(32, 32, 2)),
    )
    layers.update(flatten=nn.Flatten(), fc=nn.Linear(32 * 4 * 4, 10))
    return nn.Sequential(layers)


def small_mobilenet() -> nn.Sequential:
    """Depthwise and pointwise convolutions, for the same images."""
    conv1, bn1 = _convolution(1, 16, 3, 2)
    body: list[nn.Module] = []
    for inputs, outputs, stride in ((16, 32, 2), (32, 64, 1), (64, 128, 2)):
        depthwise = nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs, bias=False)
        body += [nn.ReLU6(), depthwise, nn.BatchNorm2d(inputs), nn.ReLU6()]
        body += _convolution(inputs, outputs, 1, 1)
    layers = OrderedDict(conv1=conv1, bn1=bn1, body=nn.Sequential(*body), last_relu=nn.ReLU6())
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(128, 10))
    return nn.Sequential(layers)


def ds_cnn() -> nn.Sequential:
    """MLPerf Tiny's keyword spotter, for 49 frames of 10 coefficients."""
    layers = [nn.Conv2d(1, 64, (10, 4), 2, (5, 1), bias=False), nn.BatchNorm2d(64), nn.ReLU()]
    for _ in range(4):
        layers += nn.Conv2d(64, 64, 3, 1, 1, groups=64, bias=False), nn.BatchNorm2d(64), nn.ReLU()
        layers += *_convolution(64, 64, 1, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12))


def resnet8() -> nn.Sequential:
    """MLPerf Tiny's classifier, for 32 x 32 colour images."""
    blocks = Block(16, 16, 1), Block(16, 32, 2), Block(32, 64, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(*_convolution(3, 16, 3, 1), nn.ReLU(), *blocks, *head)


def autoencoder() -> nn.Sequential:
    """MLPerf Tiny's detector of anomalies, which has only Linear layers."""
    widths, layers = [640, *[128] * 4, 8, *[128] * 4], []
    for inputs, outputs in itertools.pairwise(widths):
        layers += nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(128, 640))


class RowReader(nn.Module):
    """An LSTM that reads a 28 x 28 grey image row by row."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.fc = nn.LSTM(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.lstm(images[:, 0])[0][:, -1])


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
