"""Exported graphs in the real FINN and hls4ml. `make test-fpga` installs them, and runs this."""

import functools
import json
import os
import subprocess
from pathlib import Path

import chips
import numpy as np
import pytest
import torch
from torch import nn

import nuq_observers as nuq

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


def layer(inputs, outputs, size=3, stride=1, padding=1, groups=1, has_relu=True):
    conv = nn.Conv2d(inputs, outputs, size, stride, padding, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), *[nn.ReLU()] * has_relu)


def head(channels, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        last = layer(outputs, outputs, has_relu=False)
        self.body = nn.Sequential(layer(inputs, outputs, stride=stride), last)
        self.skip = nn.Identity()
        if stride > 1:
            self.skip = layer(inputs, outputs, 1, stride, 0, has_relu=False)

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def mlp():
    hidden = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 16), nn.GELU()
    return [*hidden, nn.Linear(16, 5)], (16,)


def cnn():
    body = layer(3, 8), nn.MaxPool2d(2), layer(8, 8, padding=0)
    return [*body, nn.Flatten(), nn.Linear(72, 10)], (3, 10, 10)


def ds_cnn():
    pairs = [nn.Sequential(layer(64, 64, groups=64), layer(64, 64, 1, 1, 0)) for _ in range(4)]
    return [layer(1, 64, (10, 4), 2, (5, 1)), *pairs, *head(64, 12)], (1, 49, 10)


def resnet():
    return [layer(3, 8), Block(8, 8, 1), Block(8, 16, 2), *head(16, 10)], (3, 8, 8)


@functools.cache
def converted(network, family):
    torch.manual_seed(0)
    layers, shape = network()
    model, batches = nn.Sequential(*layers), torch.randn(4, 8, *shape)
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)):
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias, 0.3, 0.3)
        norm.momentum = 0.5
    observer = family.with_args(bits=4)
    qconfig = nuq.qconfig(observer.with_args(axis=0), observer)
    prepared = nuq.integer.prepare_qat(model, qconfig, batches[0])
    optimizer = torch.optim.Adam(prepared.parameters(), 1e-4)
    for batch in batches:
        optimizer.zero_grad()
        prepared(batch).square().mean().backward()
        optimizer.step()
    return nuq.integer.convert(prepared)


def assert_same_codes(model, folder, target, *options):
    x = torch.randn(16, *model.input_shape, generator=torch.Generator().manual_seed(1))
    x[0], x[1], x[2] = -1e9, 1e9, x[2] * 1e9
    expected = model.run(codes := model.encode(x))
    assert len(expected.unique()) > 4
    model.export_qonnx(folder / "model.onnx", target=target)
    np.save(folder / "input.npy", codes.float().numpy())
    script = Path(__file__).with_name(f"run_{target}.py")
    subprocess.run([os.environ["FPGA_PYTHON"], script, folder, *options], check=True, cwd=folder)
    np.testing.assert_array_equal(np.load(folder / "output.npy"), expected.numpy())


families = pytest.mark.parametrize("family", [nuq.APoTObserver, nuq.OptimalObserver])
networks = pytest.mark.parametrize("network", [mlp, cnn, ds_cnn, resnet])


@families
@networks
def test_finn(network, family, tmp_path):
    assert_same_codes(converted(network, family), tmp_path, "finn")
    estimates = json.loads((tmp_path / "estimates.json").read_text())
    assert estimates["resources"]["LUT"] > 0 and estimates["performance"]["max_cycles"] > 0
    assert not {"Shuffle", "Reshape_rtl"} & set(estimates["layers"])


@families
@networks
def test_hls4ml(network, family, tmp_path):
    assert_same_codes(converted(network, family), tmp_path, "hls4ml", "io_stream")


def test_hls4ml_with_parallel_inputs(tmp_path):
    assert_same_codes(converted(mlp, nuq.APoTObserver), tmp_path, "hls4ml", "io_parallel")


@pytest.mark.parametrize("case", chips.CASES[::2], ids=chips.label)
@pytest.mark.parametrize("tool", [["finn"], ["hls4ml", "io_stream"]], ids=lambda tool: tool[0])
def test_the_rarer_operators(case, tool, tmp_path):
    assert_same_codes(chips.converted(case)[2], tmp_path, *tool)
