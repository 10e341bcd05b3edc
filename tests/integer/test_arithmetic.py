"""Operators against exact fractions, and against PyTorch's own."""

import bisect
from fractions import Fraction

import graphs
import pytest
import torch
from torch.nn import functional as F

from nuq_observers import levels, ops
from nuq_observers.integer import operators
from nuq_observers.integer.model import graph_of
from nuq_observers.integer.operators import Requantizer, Window
from nuq_observers.integer.operators.base import walk
from nuq_observers.integer.tables import Table

EVERYTHING = torch.tensor([[-torch.inf, torch.inf]])


@pytest.mark.parametrize("integers", [torch.arange(-100, 156), levels.integers(levels.apot(6))])
def test_a_sum_gets_its_nearest_level_at_any_step(integers):
    steps = torch.logspace(-7, 3, 40, dtype=torch.float64) * torch.tensor([1, -1]).repeat(20)
    bias, reach = torch.randint(-999, 999, (40,)), 0.3 * integers.abs().max() / steps.abs()
    sums = (torch.randn(200, 40) * reach.clamp(2, 2**28)).long() - bias
    codes = Requantizer.of(bias, steps, EVERYTHING, Table(integers, 0.3)).codes(sums, 0)
    values = (sums + bias) * steps / 0.3
    error, least = (integers[codes.long()] - values).abs(), (values[..., None] - integers).abs()
    assert (error <= least.amin(-1) + values.abs() * 2**-21).all() and len(codes.unique()) > 50


def test_the_arithmetic_is_that_of_the_manual():
    ends = torch.tensor([[0.0, 6.0], [-2.0, 2.0], [0.0, 1.0]])
    table, steps = Table(levels.integers(levels.apot(4)), 1.0), torch.tensor([0.011, -0.7, 1e-3])
    own = Requantizer.of(torch.tensor([5, -3, 0]), steps.double(), ends, table)
    sums = torch.arange(-900, 900)[:, None].expand(-1, 3)
    for channel, (bias, multiplier, shift) in enumerate(torch.stack(own[:3], 1).tolist()):
        low, high = own.limits[channel].tolist()
        assert table.integers[[low, high]].tolist() == ends[channel].tolist()
        scaled = (Fraction((s + bias) * multiplier, 2**shift) // 1 for s in range(-900, 900))
        reached = (bisect.bisect(own.thresholds[0].tolist(), value) for value in scaled)
        assert own.codes(sums, 0)[:, channel].tolist() == [min(max(n, low), high) for n in reached]


def test_thresholds_give_the_same_codes_as_the_multiplier():
    model, inputs = graphs.random_model(0, chains=8)

    def run(op, codes):
        result = op.run(*codes)
        if isinstance(op, operators.Accumulator):
            assert op.requantizer.multiplier.abs().max() > 1
            op.requantizer = Requantizer.comparing(*op.thresholds())
            assert op.run(*codes).equal(result)
        return result

    walk(graph_of(model).operators, inputs, [], run)


@pytest.mark.parametrize(("stride", "padding", "extra"), [(2, 0, 0), (3, 2, 1), (2, 1, 1)])
def test_spacing_makes_a_transposed_convolution(stride, padding, extra):
    x, codes = torch.randint(-5, 5, (2, 3, 4, 5)), torch.randint(16, (2, 3, 3, 3)).byte()
    kernel = codes.double().sub(8).flip(2, 3).transpose(0, 1)
    expected = F.conv_transpose2d(x.double(), kernel, None, stride, padding, extra)
    windows = (Window(3, padding=2 - padding, spacing=stride),) * 2
    fields = ops.pack(codes, 4), torch.arange(-8, 8), 27, 1, windows
    op = operators.Product("", (0,), tuple(expected.shape[1:]), (), 0, None, *fields)
    assert op.sums(x.int()).reshape(expected.shape).double().equal(expected)


def test_softmax():
    x, powers = torch.randint(-100, 100, (8, 5, 3)), (torch.arange(150) * -0.1).exp() * 2**15
    op = operators.Softmax("", (0,), (5, 3), (), 0, None, powers.round().long())
    torch.testing.assert_close(op.sums(x) / 2**15, (x * 0.1).softmax(1), atol=1e-4, rtol=0)
