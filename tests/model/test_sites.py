"""Rules give a float model its sites, and each adapter finds those of a prepared one."""

import torch
import torch.ao.quantization as ao
from helpers import mlp, optimal
from torch import nn

import nuq_observers as nuq
from nuq_observers.model import sites
from nuq_observers.model.rules import Rules
from nuq_observers.model.sites import Site

BOTH = nuq.qconfig(optimal(axis=0), optimal())


def test_rules_count_from_the_most_specific():
    model = nn.Sequential(mlp(), nn.Linear(4, 4), nn.Conv1d(4, 4, 1), nn.GRU(4, 4), nn.Linear(4, 4))
    path, pattern, kind, default = (nuq.qconfig(optimal(bits=bits)) for bits in (2, 3, 4, 5))
    mapping = ao.QConfigMapping().set_global(default).set_object_type(nn.Conv1d, kind)
    mapping.set_module_name_regex(r"0\.|1", pattern).set_module_name("0.2", path)
    chosen = Rules.of(mapping, skip="4").select(model)
    assert chosen == {"0.0": pattern, "0.2": path, "1": pattern, "2": kind, "3": default}


def test_each_site_of_a_model_holds_its_quantizer_once_prepared():
    model = nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4))
    found = sites.of_layers(model, Rules.of(BOTH).select(model))
    weights = Site("0", "weight"), Site("1", "weight_ih_l0"), Site("1", "weight_hh_l0")
    assert set(found) == {*weights, Site("0", "input"), Site("1", "input")}
    prepared = nuq.prepare_qat(model, BOTH)
    quantizers = {site.quantizer_in(prepared) for site in found}
    assert quantizers == {m for m in prepared.modules() if isinstance(m, nuq.FakeQuantize)}
    assert set(sites.observed_activations(prepared)) == set(found) - set(weights)


def test_torch_ao_puts_its_sites_on_outputs():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].qconfig = BOTH
    prepared = ao.prepare(model)
    prepared(torch.randn(8, 4))
    assert list(sites.observed_activations(prepared)) == [Site("0", "output")]
