"""The operators of edge models, against the float model."""

import copy
import math

import pytest
import torch
from helpers import relative_error
from torch import nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import nuq_observers as nuq
from nuq_observers import integer
from nuq_observers.integer.model import graph_of

WIDE = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0)
W8 = nuq.qconfig(WIDE)
CHANNELS, COLUMNS = torch.tensor([2, -1, 0.5, 0]).view(4, 1, 1), torch.linspace(1, 2, 6)


class Net(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def quantized(model, *inputs, qconfig=W8, is_qat=False, tolerance=1e-3):
    """Checks each output of the three forms of the prepared model, and of the chip."""
    expected = pytree.tree_leaves(model(*inputs))
    if is_qat:
        prepared = integer.prepare_qat(model, qconfig, inputs)
    else:
        prepared = integer.prepare(model, qconfig, inputs, error_feedback=False)
    first = pytree.tree_leaves(prepared(*inputs))
    if not is_qat:
        torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-4)
    chip = integer.convert(prepared.eval(), progress=False)
    actual, exact = (pytree.tree_leaves(form(*inputs)) for form in (chip, prepared))
    (training := copy.copy(prepared)).training = True
    floats = pytree.tree_leaves(training(*inputs))
    for own, same, trained, wanted in zip(actual, exact, floats, expected, strict=True):
        assert own.equal(same) and relative_error(own, wanted) < tolerance
        assert torch.isclose(own, trained, atol=1e-5).float().mean() > 0.9
    return prepared, chip


def kinds(chip):
    return [type(op).__name__ for op in graph_of(chip).operators]


def batch():
    return torch.randn(32, 4, 4, 6)


def conv(*args, **options):
    return nn.Conv2d(4, 4, *args or [1], **options)


def test_selections_move_the_very_values():
    def moved(x):
        return [
            *(x[:, 1], x[..., 1::2], x[:, [3, 0]], x[:, None, :, -1], x.flip(2), x.roll(1, 3)),
            *(x.chunk(3, 3)[1], *x.split([1, 3], 1), x.unbind(2)[2], x.repeat(1, 2, 1, 1)),
            *(F.interpolate(x, scale_factor=2), F.interpolate(x[:, 0], 9, mode="nearest-exact")),
            *(F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)),
            *(F.pad(x, (1, -1, 0, 2, 1, 0)), F.pad(x, (2, 1, 1, 0), "reflect"), x, x),
            F.max_pool2d(F.pad(x, (0, 1, 1, 0)), 2),
            F.max_pool2d(F.pad(x, (0, 1, 1, 0), value=-math.inf), 3, 2),
        ]

    chip = quantized(Net(moved), x := batch())[1]
    assert all(map(torch.equal, chip(x), moved(chip(x)[-3])))


def test_padding_before_a_window_costs_nothing():
    def padded(x, first, second):
        x = F.max_pool2d(F.pad(first(F.pad(x, (0, 1, 2, 0))).relu(), (0, 1, 0, 1)), 2, 1)
        return F.avg_pool2d(F.pad(second(x), (2, 1, 0, 1)), 2)

    chip = quantized(Net(padded, conv(3, 2, 1), conv()), batch())[1]
    assert kinds(chip) == ["Product", "MaxPool", "Product", "AveragePool"]


def test_a_last_window_on_nothing_but_padding_gives_zero():
    pool = nn.MaxPool2d(2, ceil_mode=True)
    quantized(nn.Sequential(conv(), nn.ReLU(), nn.ZeroPad2d((0, 1, 0, 1)), pool), batch())


def test_padding_is_an_exact_zero_where_the_fit_has_none():
    model = Net(lambda x, a: a(F.pad(x.sigmoid() + 1, (1, 0), "constant")), nn.Linear(7, 3))
    model.layers[0].weight.data[:, 0] = 10  # A Linear takes in no padding.
    quantized(model, batch(), qconfig=nuq.qconfig(WIDE, nuq.OptimalObserver.with_args(bits=6)))


def test_constants_fold_along_any_dimension():
    def scaled(x, first, second, norm):
        x = (1 - CHANNELS * norm(first((x - CHANNELS) / (CHANNELS + 2))) / 3).relu()
        y = torch.sub(second(x), COLUMNS, alpha=2)
        return y, F.avg_pool2d(x, 1) * CHANNELS + 1, x * (CHANNELS + COLUMNS)

    model = Net(scaled, conv(), nn.Linear(6, 6), nn.BatchNorm2d(4)).eval()
    chip = quantized(model, batch())[1]
    assert kinds(chip) == ["Sum", "Product", "Product", "AveragePool", "Reshape", "Sum", "Reshape"]


def test_a_normalized_input_keeps_its_8_bits():
    model = Net(lambda x, layer: layer(x - CHANNELS), conv())
    quantized(model, batch(), qconfig=nuq.qconfig(WIDE, nuq.APoTObserver.with_args(bits=2)))


def test_products_and_sums_broadcast_without_a_copy():
    def gated(x, first, gate):
        y = first(x)
        own = gate(y.mean((2, 3), keepdim=True)).sigmoid().expand_as(y)
        return y * own, x.mean(2, keepdim=True) - y, x * y.tanh()

    assert "Select" not in kinds(quantized(Net(gated, conv(), conv()), batch())[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_qat", [False, True])
def test_transposed_convolutions_and_slopes(is_qat):
    plane = nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, dilation=(1, 2))
    line, slopes = nn.ConvTranspose1d(4, 2, 4, 2, 1, bias=False), nn.PReLU(6)
    slopes.weight.data = torch.linspace(-1, 2, 6)
    model = Net(lambda x, a, b, c: (c(a(x)), b(x[:, :, 0])), plane, line, slopes)
    prepared = quantized(model, x := batch(), is_qat=is_qat)[0]
    sum(y.square().sum() for y in prepared.train()(x)).backward()
    assert [p.grad.count_nonzero() > 0 for p in prepared.parameters()] == [True] * 4


@pytest.mark.parametrize("size", [0.3, 6])
def test_softmax(size):
    model = Net(lambda x: (x.softmax(1), x.softmax(-1)))
    chip = quantized(model, x := size * batch())[1]
    assert chip(100 * x)[0].max() > 1.1 * model(x)[0].max().clamp(max=0.9)


def test_several_inputs_and_outputs(tmp_path):
    def both(x, vector, first, second):
        y = first(x) * second(vector)[..., None, None]
        return {"maps": [y, (y.relu(),)], "vector": vector}

    model, inputs = Net(both, conv(), nn.Linear(3, 4)), (batch(), torch.randn(32, 3))
    prepared, chip = quantized(model, *inputs)
    assert pytree.tree_structure(prepared(*inputs)) == pytree.tree_structure(model(*inputs))
    assert all(map(torch.equal, chip.run(*chip.encode(*inputs)), prepared.codes(*inputs)))
    (resumed := integer.prepare(model, W8, inputs)).load_state_dict(prepared.state_dict())
    assert all(map(torch.equal, resumed.codes(*inputs), prepared.codes(*inputs)))
    with pytest.raises(TypeError, match="has 2 inputs, got 1"):
        prepared(inputs[0])


@pytest.mark.parametrize("is_qat", [False, True])
def test_a_layer_reads_the_small_part_of_a_join(is_qat):
    def joined(x, first, last):
        inner = torch.cat([1000 * x, first(x)[:, :1]], 1)
        return last(torch.cat([inner, 1000 * x[:, :2].abs()], 1))

    model = Net(joined, conv(), nn.Conv2d(7, 4, 1, bias=False))
    model.layers[1].weight.data /= torch.tensor([1e3] * 4 + [0.2] + [1e3] * 2).view(-1, 1, 1)
    quantized(model, batch(), is_qat=is_qat, tolerance=0.03)


def test_a_join_with_scales_has_one_table_for_each_part():
    model = Net(lambda x, a: a(torch.cat([100 * x[:, :2], x[:, 2:]], 1)), conv(bias=False))
    model.layers[0].weight.data[:, :2] /= 100
    join = graph_of(quantized(model, batch())[1]).operators[2]
    assert [table.dim() for table in join.tables] == [1, 1]


@pytest.mark.parametrize("is_qat", [False, True])
def test_a_layer_that_runs_twice_keeps_one_weight(is_qat):
    model = Net(lambda x, a, b, head: (head(a(x)), head(b(x))), conv(), conv(), conv())
    for layer, last in zip(model.layers[:2], (1, -1), strict=True):
        sizes = torch.logspace(-last, last, 4)
        layer.weight.data *= sizes.view(-1, 1, 1, 1)
        layer.bias.data *= sizes
    operators = graph_of(quantized(model, batch(), is_qat=is_qat)[1]).operators
    assert operators[1].weights.equal(operators[3].weights)


def test_boxes_do_not_erase_the_scores_beside_them():
    def head(x, layer):
        def level(y):
            return torch.cat([640 * y[:, :2].sigmoid(), y[:, 2:].sigmoid()], 1).flatten(2)

        return torch.cat([level(layer(x)), level(layer(F.max_pool2d(x, 2)))], 2)

    model, x = Net(head, conv()), batch()
    chip = quantized(model, x)[1]
    assert relative_error(chip(x)[:, 2:], model(x)[:, 2:]) < 1e-3
