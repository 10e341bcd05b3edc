"""An entry of a QConfigMapping that would change nothing is an error."""

import operator

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import prepare_fx
from torch.nn import functional as F

import nuq_observers as nuq

FOUR = nuq.OptimalObserver.with_args(bits=4)
CONFIG, X = nuq.qconfig(FOUR, FOUR), torch.linspace(-1, 1, 32).view(4, 8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 4)
        self.idle = nn.Identity()

    def forward(self, x):
        return self.head(self.body(x))


def eager(mapping):
    (prepared := nuq.prepare(Net(), mapping))(X)
    return nuq.convert(prepared)


def pt2e(mapping):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    graph = torch.export.export(Net(), (X,)).module()
    (graph := prepare_pt2e(graph, nuq.pt2e.NonUniformQuantizer(mapping)))(X)
    return convert_pt2e(graph)


FLOWS = {
    "eager": eager,
    "quantize_model": lambda m: nuq.quantize_model(Net(), m, [X], progress=False),
    "fx": lambda m: prepare_fx(Net().eval(), m, (X,), backend_config=nuq.backend_config()),
    "pt2e": pt2e,
    "integer": lambda m: nuq.integer.prepare(Net(), m, X),
}


def with_entry(method, *arguments):
    return getattr(ao.QConfigMapping().set_global(CONFIG), method)(*arguments)


@pytest.mark.parametrize("flow", FLOWS)
def test_an_unused_entry_is_named(flow):
    for *entry, word in [
        ("set_object_type", nn.Conv2d, CONFIG, "Conv2d"),
        ("set_object_type", torch.exp, CONFIG, "exp"),
        ("set_object_type", operator.mul, CONFIG, "mul"),
        ("set_object_type", "flip", CONFIG, "flip"),
        ("set_object_type", torch.matmul, CONFIG, "matmul"),
        ("set_object_type", F.scaled_dot_product_attention, CONFIG, "scaled_dot"),
        ("set_object_type", torch.bmm, nuq.qconfig(FOUR), "bmm"),
        ("set_module_name", "idle", CONFIG, "idle"),
        ("set_module_name", "haed", None, "haed"),
        ("set_module_name_regex", "ead", CONFIG, "ead"),
        ("set_module_name_regex", "haed.*", None, "haed"),
        ("set_module_name_regex", "body$", None, "body"),
        ("set_module_name_object_type_order", "body", nn.Linear, 1, CONFIG, "order.*body"),
    ]:
        with pytest.raises(ValueError, match=word):
            FLOWS[flow](with_entry(*entry))


@pytest.mark.parametrize("flow", FLOWS)
def test_entries_that_hold_are_accepted(flow):
    mapping = ao.get_default_qconfig_mapping().set_global(CONFIG)
    mapping.set_object_type(nn.Conv2d, None).set_object_type(torch.matmul, None)
    mapping.set_object_type(nn.Linear, CONFIG).set_module_name_regex("he", CONFIG)
    FLOWS[flow](mapping.set_module_name("head", CONFIG).set_module_name("body", CONFIG))
    with pytest.raises(ValueError, match="Sigmoid"):
        FLOWS[flow](mapping.set_object_type(nn.Sigmoid, CONFIG))


def test_an_integer_model_needs_no_sum_for_its_setting_of_sums():
    FLOWS["integer"](mapping := with_entry("set_object_type", operator.add, CONFIG))
    with pytest.raises(ValueError, match="add"):
        eager(mapping)


def test_none_may_name_what_is_float_anyway():
    eager(with_entry("set_module_name", "idle", None).set_module_name_regex("idl", None))


def test_two_names_of_one_product_must_agree():
    mapping = with_entry("set_object_type", torch.matmul, CONFIG).set_object_type(torch.bmm, None)
    with pytest.raises(ValueError, match=r"matmul.*bmm.*the same product"):
        eager(mapping)


def test_pt2e_follows_names_and_classes():
    narrow = nuq.qconfig(FOUR.with_args(bits=2))
    mapping = with_entry("set_object_type", nn.Sequential, narrow).set_module_name("head", None)
    (layer,) = (m for m in pt2e(mapping).modules() if isinstance(m, nuq.nn.PackedLayer))
    assert layer.weight.shape == (8, 8) and len(layer.weight.unique()) == 4


def test_prepare_fx_is_left_alone_without_our_observers():
    mapping = ao.get_default_qconfig_mapping().set_module_name("haed", None)
    prepare_fx(Net().eval(), mapping, (X,))
