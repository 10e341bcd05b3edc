import ckwrap
import pytest
import torch
from helpers import (
    OBSERVERS,
    apply_levels,
    assert_same_bits,
    label,
    observed,
    optimal,
    relative_error,
    train,
)
from torch import nn

import nuq_observers as nuq


def unlike_rows():
    normal = torch.randn(3, 500)
    return torch.stack(
        [normal[0], normal[1].exp(), normal[2].sign() + normal[0] / 20, torch.rand(500) - 1]
    )


def test_each_row_gets_its_own_exact_k_means():
    x = unlike_rows()
    errors = (observed(nuq.OptimalObserver, x, bits=3, per_channel_levels=True) - x).square().sum(1)
    exact = [ckwrap.ckmeans(row.double().numpy(), 8).withinss.sum() for row in x]
    assert errors.tolist() == pytest.approx(exact, rel=2e-3)


def test_batches_accumulate_along_any_axis_and_resume():
    x = unlike_rows().T
    whole, parts, resumed = (
        nuq.OptimalObserver(3, axis=1, per_channel_levels=True) for _ in range(3)
    )
    whole(x)
    parts(torch.cat([x[:250], x.abs().amax(0, keepdim=True)]))
    resumed.load_state_dict(parts.state_dict())
    resumed(x[250:])
    assert resumed.calculate_levels()[0].shape == (4, 8)
    errors = (relative_error(apply_levels(observer, x), x) for observer in (resumed, whole))
    assert next(errors) == pytest.approx(next(errors), rel=0.1)


@pytest.mark.parametrize("observer", OBSERVERS, ids=label)
@pytest.mark.parametrize(
    "options", [{}, {"group_size": 16}, {"clip": "mse", "group_size": 16}, {"clip": 99}], ids=str
)
def test_degenerate_rows_and_the_shipped_weight(observer, options, tmp_path):
    layer = nn.Linear(40, 5)
    layer.weight.data[0], layer.weight.data[1] = 0, 0.25
    qconfig = nuq.qconfig(observer.with_args(per_channel_levels=True, **options))
    blind = nuq.quantize_model(layer, qconfig, progress=False)
    assert not blind.weight[0].any() and relative_error(blind.weight, layer.weight) < 0.1
    prepared, x = (
        train(nuq.prepare_qat(layer, qconfig), torch.randn(4, 3, 40)).eval(),
        torch.eye(40),
    )
    nuq.save(nuq.convert(prepared), tmp_path / "model")
    assert_same_bits(nuq.load(layer, tmp_path / "model")(x), prepared(x))


def test_the_tables_count_in_the_bits():
    layer = nn.Linear(256, 8)
    quantized = nuq.quantize_model(
        layer, nuq.qconfig(optimal(per_channel_levels=True)), progress=False
    )
    assert nuq.report(layer, quantized).bits_per_weight == 4 + (16 + 1) * 32 / 256


def test_groups_cannot_run_across_the_tables():
    with pytest.raises(ValueError, match="tables need another axis"):
        nuq.OptimalObserver(axis=1, group_size=4, per_channel_levels=True)(torch.randn(4, 8))
