"""The integer model against the prepared one, and both against the float model."""

import copy
import gzip
import io
import operator
from pathlib import Path

import chips
import pytest
import torch
from helpers import assert_same_bits, mlp, optimal, relative_error, run_python, snapshot
from torch import nn
from torch.ao.quantization import QConfigMapping, disable_fake_quant
from torch.optim.swa_utils import AveragedModel
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import nuq_observers as nuq
from nuq_observers import integer
from nuq_observers.integer import biases, simulation

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
cases = pytest.mark.parametrize("case", chips.CASES, ids=chips.label)
networks = pytest.mark.parametrize("cls", chips.NETWORKS)
APOT = chips.qconfig("apot")
UNIFORM = nuq.FixedLevelsObserver.with_args(levels=torch.arange(-127, 128))


class Older(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2)

    def forward(self, x):
        x = nn.functional.max_pool1d(x + nn.functional.hardswish(self.norm(self.layer(x))), 2)
        return torch.cat([1000 * x, nn.functional.avg_pool1d(x, 2)], 2).flatten(1)


def ptq(model, qconfig, x, **options):
    prepared = integer.prepare(model, qconfig, x, **options)
    prepared(x)
    return integer.convert(prepared, progress=False)


def widths(model):
    return {row["layer"]: row["output_bits"] for row in model.cost()}


@cases
def test_no_code_differs(case):
    (_, prepared, model), x = chips.converted(case), chips.hard_inputs(case[0], 1000)
    codes = model.run(model.encode(x))
    assert codes.dtype is torch.uint8 and codes.equal(prepared.codes(x))
    assert len(codes.unique()) > 10
    with torch.no_grad():
        assert_same_bits(model.decode(codes), prepared(x))
    assert prepared(x[4:]).equal(model(x[4:]))  # With gradients too.
    assert model(x[:0]).shape == (0, *model.output_shape)


@cases
def test_running_touches_no_float(case):
    model, dtypes = chips.converted(case)[2], set()
    codes = model.encode(chips.samples(case[0], 2))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            dtypes.update(t.dtype for t in pytree.tree_leaves((args, out)) if torch.is_tensor(t))
            return out

    with Watch():
        model.run(codes)
    assert torch.int32 in dtypes and not any(dtype.is_floating_point for dtype in dtypes)


@networks
def test_before_any_rounding_it_is_the_float_model(cls):
    model, x = chips.network(cls), chips.samples(cls, 8)
    before = snapshot(model)
    prepared = integer.prepare(model, APOT, x[:1])
    torch.testing.assert_close(prepared(x), model(x))
    assert not {p.data_ptr() for p in model.parameters()} & {
        p.data_ptr() for p in prepared.parameters()
    }
    integer.convert(prepared, progress=False)
    assert snapshot(model) == before


@networks
def test_at_8_bits_it_is_close_to_the_float_model(cls):
    model, x, unseen = chips.network(cls), chips.samples(cls, 256), chips.samples(cls, 64, seed=2)
    result = ptq(model, nuq.qconfig(UNIFORM.with_args(axis=0), UNIFORM), x)
    expected = model(unseen)
    share = 0.1 if cls is chips.Gated else 0.06  # It rounds twice as many tensors.
    assert (result(unseen) - expected).norm() < share * (expected - expected.mean(0)).norm()


@pytest.mark.parametrize("case", chips.CASES[:-2], ids=chips.label)
def test_training_sees_what_the_chip_does(case):
    """With BatchNorm and dropout at rest, only float rounding and the sums' own steps differ."""
    _, prepared, model = chips.converted(case)
    training, x = copy.deepcopy(prepared), chips.samples(case[0], 200, seed=3)
    training.training = True
    assert (training(x) - model(x)).abs().le(1e-5).float().mean() > 0.97


@pytest.mark.parametrize("case", chips.CASES[-2:], ids=chips.label)
def test_each_stage_trains_on_what_the_chip_does(case):
    """In a deeper network one code that differs changes many, so each stage gets the chip's."""
    prepared = chips.converted(case)[1]
    tables, stages = simulation.tables_of(prepared), list(prepared.stages)

    def step(stage, codes):
        given, out = [tables[i] for i in stage.inputs], tables[stages.index(stage) + 1]
        options = {"step": torch.tensor(given[0].step)} if hasattr(stage, "clamp") else {}
        y = stage(*(table.decode(own) for table, own in zip(given, codes, strict=True)), **options)
        units, exact = (
            getattr(stage.quantizer, "equalization", None),
            stage.exact(codes, given, out),
        )
        apart = (out.encode(units.apply(y) if units else y).int() - exact).abs()
        assert apart.max() <= 1 and apart.float().mean() < 0.03, stage.name
        return exact

    simulation.network_of(prepared).walk([tables[0].encode(chips.samples(case[0], 50))], step)


def test_the_bias_is_a_whole_number_of_steps():
    layer = nn.Linear(2, 1)
    layer.weight.data, layer.bias.data = torch.tensor([[1.0, -1.0]]), torch.tensor([0.3])
    whole = nuq.FixedLevelsObserver.with_args(levels=[-1, 0, 1], clip="max")
    mapping = QConfigMapping().set_global(nuq.qconfig(whole, whole))
    mapping.set_module_name("input", nuq.qconfig(None, whole))
    x = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 2)
    prepared = integer.prepare_qat(layer, mapping, x)
    trained = prepared(x)
    trained.sum().backward()
    for result in (trained, integer.convert(prepared)(x)):
        torch.testing.assert_close(result, x[:, :1] - x[:, 1:], atol=0.02, rtol=0)
    assert prepared.stages[0].layer.bias.grad > 0


def test_gptq_helps():
    model, mixing = mlp(64), torch.randn(4, 16)
    x, unseen = torch.randn(2, 1024, 4) @ mixing + 0.1 * torch.randn(2, 1024, 16)
    qconfig = nuq.qconfig(nuq.APoTObserver.with_args(bits=3, axis=0))
    plain, gptq = (
        relative_error(ptq(model, qconfig, x, error_feedback=flag)(unseen), model(unseen))
        for flag in (False, True)
    )
    assert gptq < 0.3 * plain


@pytest.mark.parametrize("norm", [nn.Identity(), nn.BatchNorm1d(2)])
def test_the_bias_makes_up_for_a_channel_that_rests_between_two_levels(norm):
    layer, x = nn.Linear(2, 2), torch.tensor([[0, 0.3], [255, 0.3]]).repeat(8, 1)
    layer.weight.data = torch.tensor([[0, 10.0], [0, -10]])
    model = nn.Sequential(layer, norm).eval()
    chip = ptq(model, nuq.qconfig(UNIFORM), x, error_feedback=False)
    torch.testing.assert_close(chip(x), model(x), atol=0.1, rtol=0)


def test_the_largest_tensor_bounds_the_batch_that_corrects_the_biases(monkeypatch):
    monkeypatch.setattr(biases, "_INNER_VALUES", 1000)
    model, x = nn.Sequential(nn.Linear(2, 100), nn.ReLU(), nn.Linear(100, 2)), torch.randn(64, 2)
    prepared, lengths = integer.prepare(model, nuq.qconfig(UNIFORM), x, error_feedback=False), []
    prepared.stages[1].register_forward_pre_hook(lambda _, args: lengths.append(len(args[0])))
    for batch in x.split(4):
        prepared(batch)
    prepared.freeze(progress=False)
    assert 5 <= max(lengths) <= 10


def test_8_bits_are_uniform_unless_the_tails_are_long_and_a_layer_follows_a_curve():
    def first(x, between):
        model = nn.Sequential(nn.Linear(8, 4, bias=False), between, nn.Linear(4, 1), nn.Tanh())
        prepared = integer.prepare_qat(model, nuq.qconfig(UNIFORM), x)
        average = AveragedModel(prepared, use_buffers=True)
        for size in (1, 1.1):
            prepared(size * x)
            average.update_parameters(prepared)
        tables = [simulation.tables_of(each.eval())[1] for each in (prepared, average.module)]
        return [bool((table.integers.diff() == 1).all()) for table in tables]

    x = torch.randn(2**13, 8)
    tailed = x * torch.randn(2**13, 1).exp()
    assert first(x, nn.Hardswish()) == first(tailed, nn.LeakyReLU()) == [True, True]
    assert first(tailed, nn.Hardswish()) == [False, False]


def test_constants_are_no_curve():
    class Normalized(nn.Module):
        def forward(self, x):
            return (1 - x / 255 - 0.13) * torch.tensor(3.0)

    x = torch.randn(2**13, 8) * torch.randn(2**13, 1).exp() * 255
    model = nn.Sequential(Normalized(), nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 1))
    (prepared := integer.prepare_qat(model, nuq.qconfig(UNIFORM), x))(x)
    assert all((own.integers.diff() == 1).all() for own in simulation.tables_of(prepared.eval()))


def test_which_tensor_gets_which_width():
    model, x = chips.network(chips.Residual), chips.samples(chips.Residual, 16)
    expected = {"stem.0": 4, "depthwise": 4, "pointwise.0": 8, "add": 8, "head.0": 4, "head.2": 8}
    assert widths(ptq(model, APOT, x)) == expected
    three, six = (nuq.qconfig(optimal(bits=bits), optimal(bits=bits)) for bits in (3, 6))
    mapping = QConfigMapping().set_global(APOT).set_object_type(operator.add, three)
    mapping.set_module_name("head", six).set_module_name("output", three)
    result = ptq(model, mapping.set_module_name("input", six), x)
    assert widths(result) == expected | {"add": 3, "head.0": 6, "head.2": 3}
    assert result.encode(x).max() == 63 and result.cost()[-1]["weight_bits"] == 5 * 8 * 6


def test_the_accumulators_bound_is_reached_and_a_narrower_one_is_refused():
    layer = nn.Linear(300, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0] * 250 + [-1.0] * 50])
    x = torch.stack([layer.weight[0] > 0, layer.weight[0] < 0]).float()
    qconfig = nuq.qconfig(nuq.APoTObserver.with_args(bits=4, clip="max"))
    (prepared := integer.prepare(layer, qconfig, x, error_feedback=False))(x)
    model = integer.convert(prepared, accumulator_bits=21, progress=False)
    (row,) = model.cost()
    assert row["accumulator_bits"] == (250 * 10 * 255).bit_length() + 1 == 21
    assert (row["multiplications"], row["shifts_and_adds"], row["weight_bits"]) == (300, 600, 1200)
    torch.testing.assert_close(model(x), torch.tensor([[250.0], [-50.0]]), atol=1, rtol=0)
    with pytest.raises(OverflowError, match="'linear' needs an accumulator of 21 bits"):
        integer.convert(prepared, accumulator_bits=20)


def test_an_overflow_of_32_bits_is_refused():
    wide = nuq.ExponentialObserver.with_args(bits=5, clip="max")
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    qconfig = nuq.qconfig(wide, nuq.ExponentialObserver.with_args(bits=4))
    with pytest.raises(OverflowError, match=r"'2' needs an accumulator of 3\d bits"):
        ptq(model, qconfig, torch.randn(64, 16))


@pytest.mark.parametrize("level_bits", [None, 5, 12])
def test_fitted_levels_are_integers_of_the_chosen_width(level_bits):
    observer = optimal(level_bits=level_bits)
    prepared = integer.prepare_qat(mlp(), nuq.qconfig(observer, observer), x := torch.randn(64, 16))
    prepared(x)
    first = prepared.stages[0]
    weight, activation = (
        int(nuq.levels.integers(q.calculate_levels()[0]).abs().max())
        for q in (first.weight_quantizer, first.quantizer)
    )
    assert (weight + 1, activation + 1) == (2 ** ((level_bits or 8) - 1), 2 ** (level_bits or 8))


@pytest.mark.parametrize("observer", [nuq.APoTObserver, nuq.OptimalObserver])
def test_qat_learns_resumes_and_averages(observer):
    learned = nuq.FakeQuantize.with_args(observer=observer, bits=3, learn_scale=True)
    qconfig = nuq.qconfig(learned.with_args(axis=0), observer.with_args(bits=3, momentum=0.2))
    model, x = chips.network(chips.Residual).train(), chips.samples(chips.Residual, 64)
    labels, prepared = x.mean((2, 3)).argmax(1), integer.prepare_qat(model, qconfig, x)
    optimizer, average = torch.optim.Adam(prepared.parameters(), 2e-2), AveragedModel(prepared)
    losses = []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(prepared(x), labels))
        losses[-1].backward()
        optimizer.step()
        average.update_parameters(prepared)
    assert losses[-1] < 0.6 * losses[0]
    resumed = integer.prepare_qat(model, qconfig, x)
    resumed.load_state_dict(prepared.state_dict())
    torch.save(prepared, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = integer.convert(prepared)(x)
    assert prepared.training and all(m.eval()(x).equal(expected) for m in (resumed, unpickled))
    assert integer.convert(average.module)(x).equal(average.eval()(x))


def test_prepared_models_of_release_0_2_keep_their_codes():
    """It has a join that erases a part, and a tensor that would get scales now."""
    with gzip.open(Path(__file__).parents[1] / "data" / "prepared-v2.pt.gz") as file:
        pickled, state, x, expected = torch.load(file, weights_only=False)
    resumed = integer.prepare(Older(), APOT, x)
    resumed.load_state_dict(state)
    assert all(integer.convert(each)(x).equal(expected) for each in (pickled, resumed))


def test_the_integer_model_is_a_copy():
    _, prepared, expected = chips.converted(chips.CASES[0])
    prepared, x = copy.deepcopy(prepared), chips.samples(chips.Residual, 8)
    model = integer.convert(prepared)
    for tensor in prepared.parameters():
        tensor.data.zero_()
    assert model(x).equal(expected(x))


def test_calibration_must_come_first_and_can_be_resumed_after_an_error():
    prepared = integer.prepare(mlp(), APOT, x := torch.randn(32, 16))
    with pytest.raises(ValueError, match="not calibrated"):
        integer.convert(prepared)
    prepared(x)
    with pytest.raises(ValueError, match="still calibrating"):
        prepared.codes(x)
    prepared.freeze(progress=False)
    restored = integer.prepare(mlp(), APOT, x)
    restored.load_state_dict(prepared.state_dict())
    assert integer.convert(restored)(x).equal(prepared(x))


@pytest.mark.parametrize(
    ("qconfig", "message"),
    [
        (nuq.qconfig(optimal(group_size=8)), "weight of '0' must have one table and one scale"),
        (nuq.qconfig(optimal(axis=1)), r"one for each output channel \(axis=0\)"),
        (nuq.qconfig(optimal(), optimal(axis=1)), "activation of '0' must have one table"),
        (nuq.qconfig(None, optimal()), "'0' has no observer for its weight"),
        (QConfigMapping().set_global(APOT).set_module_name("2", None), "'2' has no observer"),
        (QConfigMapping().set_global(APOT).set_module_name("x", APOT), "names 'x'"),
        (nuq.qconfig(nuq.FakeQuantize.with_args(learn_levels=True)), "learn the scale alone"),
    ],
)
def test_what_integers_cannot_do_is_refused(qconfig, message):
    with pytest.raises(ValueError, match=message):
        integer.prepare_qat(mlp(), qconfig, torch.ones(1, 16))


def test_bad_inputs():
    (plain, prepared, model), x = chips.converted(chips.CASES[0]), torch.ones(1, 3, 9, 8)
    for error, message, call in (
        (ValueError, "holds NaN", lambda: model.encode(x * float("nan"))),
        (ValueError, r"samples of the shape \(3, 9, 8\)", lambda: prepared(x[0])),
        (TypeError, "tensor of integers", lambda: model.run(x)),
        (ValueError, "between 0 and 255", lambda: model.run(x.long() * 256)),
        (ValueError, r"of the shape \(5,\)", lambda: model.decode(x.long())),
        (TypeError, "from integer.prepare", lambda: integer.convert(plain)),
        (
            ValueError,
            "is disabled",
            lambda: integer.convert(copy.deepcopy(prepared).apply(disable_fake_quant)),
        ),
        (ValueError, "integer.convert", lambda: nuq.convert(prepared)),
    ):
        with pytest.raises(error, match=message):
            call()
    broken = copy.deepcopy(prepared)
    broken.stages[0].norm.running_var[3] = float("nan")
    with pytest.raises(ValueError, match="'stem.0'.* not finite"):
        integer.convert(broken)


def test_it_works_without_torch_ao():
    code = """
import sys, torch
sys.modules["torch.ao.quantization"] = None
import nuq_observers as nuq
model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()), torch.randn(16, 8)
prepared = nuq.integer.prepare(model, nuq.qconfig(nuq.APoTObserver, nuq.APoTObserver), x)
prepared(x)
print(nuq.integer.convert(prepared)(x).equal(prepared(x)))
"""
    assert run_python(code).stdout.strip() == "True"
