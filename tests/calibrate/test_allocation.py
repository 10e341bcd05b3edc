import pytest
import torch
import torch.ao.quantization as ao
from helpers import Tied, mlp, optimal, relative_error, snapshot
from torch import nn

import nuq_observers as nuq
from nuq_observers.calibrate.outputs import probe

CONFIG, BOTH = nuq.qconfig(optimal(axis=0)), nuq.qconfig(optimal(axis=0), optimal())


class Branches(nn.Module):
    """Three alike layers, of which the output hears one loudly and one hardly at all."""

    def __init__(self):
        super().__init__()
        self.quiet, self.middling, self.loud = (nn.Linear(256, 32) for _ in range(3))

    def forward(self, x):
        return self.quiet(x) / 3 + self.middling(x) + self.loud(x) * 3


def allocate(model, qconfig, batches, **options):
    return nuq.allocate_bits(model, qconfig, batches, progress=False, **options)


def test_bits_go_where_the_output_hears_them():
    model, x = Branches().requires_grad_(False), torch.randn(64, 256)
    before = snapshot(model)
    mapping = allocate(model, CONFIG, [x], bits_per_weight=4.3)
    assert isinstance(mapping, ao.QConfigMapping) and snapshot(model) == before
    mixed, plain = (
        nuq.quantize_model(model, config, progress=False) for config in (mapping, CONFIG)
    )
    assert mixed.quiet.packed().bits < mixed.middling.packed().bits < mixed.loud.packed().bits
    assert 4 < nuq.report(model, mixed).bits_per_weight <= 4.3
    assert relative_error(mixed(x), model(x)) < relative_error(plain(x), model(x)) / 2


class Inputs(nn.Module):
    """The first input is large and counts little, and the last is small and counts most."""

    def __init__(self):
        super().__init__()
        self.large, self.middling, self.small = (nn.Linear(n, 32) for n in (256, 64, 16))

    def forward(self, x):
        return self.large(x) / 3 + self.middling(x[:, :64]) + self.small(x[:, :16]) * 3


@pytest.mark.parametrize("is_list", [False, True])
def test_a_budget_for_the_inputs(is_list):
    model, x = Inputs(), torch.randn(256, 256)
    configs = [nuq.qconfig(optimal(bits=b), optimal(bits=b)) for b in (2, 3, 5, 6)]
    options = {"bits_per_weight": 7, "bits_per_activation": 3}
    mapping = allocate(model, configs if is_list else configs[0], [x], **options)
    mixed = nuq.quantize_model(model, mapping, [x], progress=False)
    report = nuq.report(model, mixed, [x])
    large, middling, small = (row["bits_per_activation"] for row in report)
    assert large < middling <= small and mixed.large.packed().bits == 6
    assert 2.7 < report.bits_per_activation == (16 * large + 4 * middling + small) / 21 <= 3
    plain = nuq.quantize_model(model, nuq.qconfig(optimal(bits=6), optimal(bits=3)), [x])
    assert relative_error(mixed(x), model(x)) < relative_error(plain(x), model(x)) / 2


def test_the_kl_probe_has_the_covariance_of_the_fisher_matrix():
    logits = torch.tensor([0.0, 1, 2.5])
    probes, shares = probe(logits.expand(200_000, 3), True, torch.Generator()), logits.softmax(0)
    torch.testing.assert_close(
        probes.T.cov(), shares.diag() - shares.outer(shares), atol=2e-3, rtol=0
    )


def test_ties_skips_and_a_list_of_qconfigs():
    everything = ao.QConfigMapping().set_global(CONFIG).set_module_name("embed", CONFIG)
    mapping = allocate(
        model := Tied(), everything, torch.arange(20), bits_per_weight=9, skip=["first"]
    )
    quantized = nuq.quantize_model(model, mapping, progress=False)
    assert quantized.embed.weight_packed is quantized.head.weight_packed
    assert type(quantized.first) is nn.Linear and all(p.grad is None for p in model.parameters())

    tables = [
        nuq.qconfig(nuq.FixedLevelsObserver.with_args(levels=nuq.levels.uniform(b))) for b in (2, 6)
    ]
    mapping = allocate(Branches(), tables, torch.randn(8, 256), bits_per_weight=3.7)
    assert list(mapping.module_name_qconfigs.values()) == [tables[0], tables[0], tables[1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits_per_weight": 2}, "narrowest choice takes 4.2"),
        ({"bits_per_weight": -1}, "positive number"),
        ({"bits_per_activation": 0}, "positive number"),
        ({"bits_per_activation": 4}, "quantizes no input"),
        ({"bits_per_activation": 1, "qconfig": BOTH}, "activation is 1, .* takes 2.0"),
        ({"bits_per_activation": 4, "qconfig": [BOTH, CONFIG]}, "needs an activation observer"),
        ({"widths": ()}, "nothing to choose"),
        ({"widths": (9,)}, "from 1 to 8"),
        ({"batches": []}, "is empty"),
        (
            {"qconfig": nuq.qconfig(nuq.FixedLevelsObserver.with_args(levels=nuq.levels.nf4()))},
            "list of QConfigs",
        ),
    ],
)
def test_bad_arguments(options, message):
    arguments = {"qconfig": CONFIG, "batches": torch.randn(4, 16), "bits_per_weight": 6} | options
    with pytest.raises(ValueError, match=message):
        allocate(mlp(), **arguments)
