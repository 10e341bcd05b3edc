"""Channels of unequal size, against the same function with even channels."""

import copy
import functools
import io
import operator

import chips
import pytest
import torch
from helpers import relative_error
from torch import nn
from torch.ao.quantization import QConfigMapping
from torch.nn import functional as F

import nuq_observers as nuq
from nuq_observers import integer
from nuq_observers.integer.model import graph_of

SIZES = 2.0 ** torch.tensor([-3.0, 3, 0, -2, 2, 1, -1, 0])
FITTED = nuq.OptimalObserver.with_args(bits=4)
WIDE = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0)
W8A4 = nuq.qconfig(WIDE, FITTED)


class Uneven(nn.Module):
    """`first` enlarges its channels by `sizes`, and the layers that read them undo that."""

    def __init__(self, between, readers, sizes=SIZES):
        super().__init__()
        self.first, self.between = nn.Conv2d(3, 8, 1, bias=False), between
        self.readers = nn.ModuleList(readers)
        self.first.weight.data *= sizes.view(-1, 1, 1, 1)
        for layer in readers:
            by_channel = layer.weight.data.view(
                len(layer.weight), 8 // getattr(layer, "groups", 1), -1
            )
            by_channel /= sizes.view(-1, by_channel.shape[1], 1)

    def forward(self, x):
        x = self.between(self.first(x))
        return functools.reduce(operator.add, (layer(x) for layer in self.readers))


def conv(**options):
    return nn.Conv2d(8, 8, 3, padding=1, bias=False, **options)


PATHS = {
    "depthwise": lambda: (F.relu, [conv(groups=8)]),
    "two layers": lambda: (F.relu, [conv(), conv(groups=8)]),
    "pooled and flat": lambda: (
        lambda x: F.max_pool2d(x.relu(), 3, 2, 1).flatten(1),
        [nn.Linear(32, 8, bias=False)],
    ),
    "channels last": lambda: (lambda x: x.permute(0, 2, 3, 1), [nn.Linear(8, 8, bias=False)]),
    "lookup table": lambda: (lambda x: F.leaky_relu(x, -0.3), [conv()]),
    "average": lambda: (lambda x: F.avg_pool2d(x, 2), [conv()]),
    "padded slice": lambda: (lambda x: F.pad(x[..., 1:], (1, 0)).flatten(1), [nn.Linear(128, 8)]),
}


def made(path, sizes=SIZES):
    torch.manual_seed(0)
    return Uneven(*PATHS[path](), sizes).eval(), *torch.randn(2, 128, 3, 4, 4)


def quantized(model, x, qconfig=W8A4, is_qat=False, **options):
    prepared = (integer.prepare_qat if is_qat else integer.prepare)(model, qconfig, x, **options)
    for batch in x.split(64):
        prepared.train(is_qat)(batch)
    return prepared.eval(), integer.convert(prepared, progress=False)


def is_even(prepared):
    return all(getattr(s.quantizer, "equalization", None) is None for s in prepared.stages)


@pytest.mark.parametrize("is_qat", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_uneven_channels_cost_little_and_no_code_differs(path, is_qat):
    errors = []
    for sizes in (torch.ones(8), SIZES):
        model, x, unseen = made(path, sizes)
        prepared, chip = quantized(model, x, is_qat=is_qat)
        errors.append(relative_error(chip(unseen), model(unseen)))
    assert errors[1] < 1.5 * errors[0]
    unseen[:32] *= 10
    assert chip.run(chip.encode(unseen)).equal(prepared.codes(unseen))
    prepared.training = True  # The form that trains, with its quantizers at rest.
    assert (prepared(unseen) - chip(unseen)).abs().le(1e-5).float().mean() > 0.97


@pytest.mark.parametrize("error_feedback", [False, True])
def test_narrow_weights_are_fitted_with_the_scales_in_them(error_feedback):
    errors, qconfig = [], chips.qconfig("apot")
    for sizes in (torch.ones(8), SIZES):
        model, x, unseen = made("pooled and flat", sizes)
        chip = quantized(model, x, qconfig, error_feedback=error_feedback)[1]
        errors.append(relative_error(chip(unseen), model(unseen)))
    assert errors[1] < 1.3 * errors[0]


class Shortcut(Uneven):
    def forward(self, x):
        return self.readers[0](x := self.first(x)) + x


UNFOLDABLE = {
    "a softmax reads it": lambda: Uneven(lambda x: x.softmax(1), [conv()]),
    "it is the output": lambda: nn.Sequential(Uneven(None, []).first, nn.Flatten()),
    "a maximum over channels": lambda: Uneven(
        lambda x: F.max_pool1d(x.flatten(2).transpose(1, 2), 3, 1, 1), [nn.Linear(8, 8)]
    ),
    "a layer along the width": lambda: Uneven(lambda x: x.flatten(2), [nn.Linear(16, 8)]),
    "cat": lambda: Uneven(lambda x: torch.cat([x, x.abs()], 2), [conv()]),
}


@pytest.mark.parametrize("case", UNFOLDABLE)
def test_where_scales_cannot_fold_the_tensor_stays_even(case):
    model, x = UNFOLDABLE[case](), torch.randn(128, 3, 4, 4)
    prepared, chip = quantized(model, x)
    assert is_even(prepared) and chip(x).equal(prepared(x))


def test_a_table_with_8_bits_gets_rows_only_for_a_large_gain():
    for sizes, dims in ((SIZES.sqrt(), 1), (SIZES**2, 2)):
        torch.manual_seed(0)
        model, x = Uneven(F.hardswish, [conv(groups=8)], sizes).eval(), torch.randn(128, 3, 4, 4)
        prepared, chip = quantized(model, x, nuq.qconfig(WIDE))
        table = graph_of(chip).operators[1].tables[0]
        assert table.dim() == dims and chip(x).equal(prepared(x))
        assert relative_error(chip(x), model(x)) < 2e-3


def test_sums_and_products_take_in_scales():
    def gated(x):
        return (x + F.avg_pool2d(x, 3, 1, 1)) * (x.mean((2, 3), keepdim=True) / 8).sigmoid()

    torch.manual_seed(0)
    model, x = Uneven(gated, [conv(groups=8)], SIZES**1.5).eval(), torch.randn(128, 3, 4, 4)
    prepared, chip = quantized(model, x, nuq.qconfig(WIDE))
    assert any(getattr(op, "factors", ()) for op in graph_of(chip).operators)
    assert chip(x).equal(prepared(x)) and relative_error(chip(x), model(x)) < 2e-3


def test_a_narrow_sum_takes_scales():
    model = nn.Sequential(Shortcut(None, [conv(groups=8)]), conv(groups=8))
    mapping = QConfigMapping().set_global(W8A4).set_object_type(operator.add, W8A4)
    prepared, chip = quantized(model, x := torch.randn(128, 3, 4, 4), mapping)
    assert prepared.stages[2].quantizer.equalization is not None and chip(x).equal(prepared(x))


@pytest.mark.parametrize("is_qat", [False, True])
def test_states_copies_and_pickles_keep_the_scales(is_qat):
    model, x, unseen = made("two layers")
    prepared, chip = quantized(model, x, is_qat=is_qat)
    resumed = (integer.prepare_qat if is_qat else integer.prepare)(model, W8A4, x)
    resumed.load_state_dict(prepared.state_dict())
    torch.save(prepared, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twin = copy.deepcopy(prepared)
    prepared.load_state_dict(integer.prepare(model, W8A4, x).state_dict())
    assert all(each.eval()(unseen).equal(chip(unseen)) for each in (resumed, unpickled, twin))


def test_while_it_calibrates_it_is_the_float_model():
    model, x, _ = made("two layers")
    prepared = integer.prepare(model, W8A4, x)
    torch.testing.assert_close(prepared(x), model(x))
    assert not is_even(prepared)


def test_a_small_gain_is_not_worth_the_risk_of_clipping():
    model, x, _ = made("depthwise", SIZES**0.25)
    assert is_even(quantized(model, x)[0])


def test_dead_channels_do_not_make_even_ones_seem_uneven():
    model, x, _ = made("depthwise", torch.ones(8))
    model.first.weight.data = F.normalize(model.first.weight.data)
    model.first.weight.data[:3] = 0
    assert is_even(quantized(model, x)[0])
