"""What tracing takes, refuses, and keeps of how a model trains."""

from collections import OrderedDict

import chips
import pytest
import torch
from helpers import relative_error
from torch import nn
from torch.ao.quantization import QConfigMapping, disable_observer
from torch.nn.utils import prune

import nuq_observers as nuq
from nuq_observers import integer

APOT = chips.qconfig("apot")
WIDE = nuq.qconfig(nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128), axis=0))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Conv2d(2, 2, 1), function

    def forward(self, x):
        return self.function(self.layer(x), x)


def write_under_a_view(y, x):
    flat = y.flatten(1)
    return flat + y.relu_().flatten(1)


def write_under_a_chain(y, x):
    flat = nn.functional.dropout(y, 0.5, training=False).flatten(2).flatten(1)
    flat.relu_()
    return y


REFUSED = {
    "aten.relu_.* in place": write_under_a_chain,
    "must not depend on its batch": lambda y, x: y / len(y),
    "aten.log_softmax in '0'.* take logarithms": lambda y, x: y.log_softmax(1),
    "aten.div in '0'.* combines two tensors": lambda y, x: y / x,
    "aten.matmul": lambda y, x: y @ x,
    "aten.flip.* keep the batch": lambda y, x: y.flip(0),
    "aten.index.* each dimension on its own": lambda y, x: y[:, [0, 1], [1, 2]],
    "aten.pad.* other than zero": lambda y, x: nn.functional.pad(y, (1, 1), value=1),
    "aten.add.* broadcasts the batch": lambda y, x: y[:, :, 0, 0] + x[:, :1, :2, :2],
    "aten.maximum.* not the same for all": lambda y, x: y.maximum(torch.arange(3.0)),
    "aten.mul.* differs between the samples": lambda y, x: y * torch.arange(2).view(2, 1, 1, 1),
    "aten.mul_.* has a view": lambda y, x: (y[:, :1].mul_(2), y)[1],
    "aten.(reshape|view).* not a batch of samples": lambda y, x: y.reshape(-1, 3),
    "aten.transpose.* moves the batch": lambda y, x: y.transpose(0, 1),
    "aten.mean.* more than the last two": lambda y, x: y.mean(1),
    "aten.max_pool2d_with_indices.* indices": lambda y, x: nn.functional.max_pool2d(
        y, 2, return_indices=True
    )[1],
    "aten.relu_.* has a view": write_under_a_view,
    "must return only tensors": lambda y, x: (y, 3),
    "torch.export cannot trace": lambda y, x: y if y.sum() > 0 else x,
}


@pytest.mark.parametrize("message", REFUSED)
def test_other_operators_are_refused_by_name(message):
    with pytest.raises(ValueError, match=message):
        integer.prepare(nn.Sequential(Calls(REFUSED[message])), APOT, torch.ones(1, 2, 3, 3))


def test_one_error_lists_every_operator_at_fault():
    model = nn.Sequential(
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.GroupNorm(1, 2), nn.ReLU()),
        Calls(lambda y, x: y.reshape(-1, 6).relu().cumsum(1).view(-1, 2, 6, 6).sort()[0] / x),
        nn.GroupNorm(1, 2),
    )
    with pytest.raises(ValueError, match="no integer form") as error:
        integer.prepare(model, APOT, torch.ones(1, 2, 3, 3))
    assert [line.partition(":")[0] for line in str(error.value).splitlines()[1:-1]] == [
        "- aten.upsample_bilinear2d in '0'",
        "- aten.group_norm in '1', '4'",
        *(f"- aten.{name} in '3'" for name in ("reshape", "cumsum", "sort", "div")),
    ]


FUNCTIONS = {
    "minimum": lambda y, x: torch.minimum(y, torch.tensor(0.2)),
    "max": lambda y, x: torch.max(y, 0.1 * y),
    "comparison": lambda y, x: (y > -9).float() * y,
    "where": lambda y, x: torch.where(y > 0, y, torch.zeros_like(y)),
    "in place after a view": lambda y, x: y.flatten(1).relu_(),
    # The table of x holds 0, where the reciprocal has its pole.
    "pole in a sum": lambda y, x: y + 1 / x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_keep_their_values(name):
    model, x = Calls(FUNCTIONS[name]), torch.rand(64, 2, 3, 3) + 0.5
    model.layer.bias.data.fill_(0.5)
    (prepared := integer.prepare(model, WIDE, x))(x)
    assert relative_error(integer.convert(prepared, progress=False)(x), model(x)) < 0.03


def test_qat_that_never_trained_is_refused_while_batches_still_move_it():
    prepared = integer.prepare_qat(nn.Linear(4, 4).eval(), APOT, x := torch.randn(32, 4))
    prepared(x)
    with pytest.raises(ValueError, match="no step in train"):
        integer.convert(prepared)
    chip = integer.convert(prepared.apply(disable_observer))
    assert prepared(5 * x).equal(chip(5 * x))


@pytest.mark.filterwarnings("ignore:The tensor attribute .* was assigned during export")
def test_parameters_that_stop_training_are_named_and_buffers_stay_fixed():
    model = nn.Sequential(nn.Linear(4, 4), nn.PReLU(), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].register_buffer("weight", model[3]._parameters.pop("weight").data)
    prune.l1_unstructured(model[2], "weight", 0.5)
    model[2].weight = model[2].weight.detach()  # torch cannot copy it otherwise.
    with pytest.warns(UserWarning, match="not train as such: '1.weight', '2.weight_orig'[.]"):
        prepared = integer.prepare_qat(model, APOT, torch.randn(8, 4))
    layers = [stage.layer for stage in prepared.stages if hasattr(stage, "layer")]
    assert [layer.weight.requires_grad for layer in layers] == [True, True, False]
    optimizer, before = torch.optim.Adam(prepared.parameters()), layers[1].weight.clone()
    prepared(torch.randn(8, 4)).square().sum().backward()
    optimizer.step()
    assert (layers[1].weight != before).equal(model[2].weight_mask.bool())


def test_batch_norm_and_dropout_train_as_they_did():
    model = nn.Sequential(
        *(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Dropout().eval()),
        *(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None)),
    )
    model(x := torch.randn(32, 4))
    prepared = integer.prepare_qat(model, WIDE, x).train()
    assert relative_error(prepared(x + 1), model(x + 1)) < 0.05
    frozen, cumulative = prepared.stages[0].norm, prepared.stages[-1].norm
    assert not frozen.running_mean.any()
    torch.testing.assert_close(cumulative.running_mean, model[4].running_mean, atol=0.01, rtol=0)


def test_a_layer_called_output_is_what_the_mapping_names():
    model = nn.Sequential(OrderedDict(input=nn.Linear(4, 4), output=nn.Linear(4, 4)))
    mapping = QConfigMapping().set_global(WIDE).set_module_name("output", APOT)
    (prepared := integer.prepare_qat(model, mapping, x := torch.randn(32, 4)))(x)
    rows = [(row["weight_bits"], row["output_bits"]) for row in integer.convert(prepared).cost()]
    assert rows == [(16 * 8, 4), (16 * 4, 8)]
