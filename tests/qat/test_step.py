"""What a training step costs, what it samples, and how it is compiled and differentiated."""

import copy

import pytest
import torch
import torch.ao.quantization as ao
from helpers import (
    GRANULARITIES,
    OBSERVERS,
    apply_levels,
    assert_same_bits,
    label,
    mlp,
    optimal,
    relative_error,
    train,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import nuq_observers as nuq

LEARNING = [{}, {"learn_levels": True}, {"learn_scale": True, "learn_levels": True}]


class Operators(TorchDispatchMode):
    """Collects all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.name():
            self.names.append(function.name())
        return function(*args, **kwargs or {})


def cases():
    for role in ("weight", "activation"):
        for grid in [*GRANULARITIES, {"per_channel_levels": True}]:
            for learning in LEARNING:
                if not (role == "activation" and "group_size" in grid and len(learning) == 2):
                    yield {"role": role, **grid, **learning}


@pytest.mark.parametrize("options", list(cases()), ids=str)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_a_step_is_one_operator_each_way(options, rounding):
    module = nuq.FakeQuantize(refit_every=9, momentum=0.1, rounding=rounding, **options)
    x, incoming = torch.randn(8, 4, 4, 2, requires_grad=True), torch.randn(8, 4, 4, 2)
    module(x)
    with Operators() as forward:
        out = module(x)
    with Operators() as backward:
        torch.autograd.grad(out, [x, *module.parameters()], incoming)
    assert forward.names == ["aten::randint"] * (rounding == "stochastic") + ["nuq::step"]
    assert backward.names in ([], ["nuq::step_gradients"])


@pytest.mark.parametrize("options", list(cases()), ids=str)
def test_the_fused_gradients_are_those_of_autograd(options):
    """Under torch.func the module is built of plain operators."""
    module, (x, incoming) = (
        nuq.FakeQuantize(bits=3, scale_dtype=torch.float32, **options),
        torch.randn(2, 8, 48),
    )
    module(x)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.2)
    module.eval()
    inputs = [(x * 1.3).requires_grad_(), *module.parameters()]
    fused = torch.autograd.grad(module(inputs[0]), inputs, incoming)
    out, pull_back = torch.func.vjp(
        lambda x, parameters: torch.func.functional_call(module, parameters, x),
        inputs[0],
        dict(module.named_parameters()),
    )
    of_x, of_parameters = pull_back(incoming)
    assert_same_bits(out, module(inputs[0]))
    torch.testing.assert_close(fused, (of_x, *of_parameters.values()), rtol=1e-3, atol=1e-4)


def test_a_gradient_penalty():
    module, x = nuq.FakeQuantize(clip=90), torch.randn(300, requires_grad=True)
    out = module(x)
    (first,) = torch.autograd.grad(out.square().sum() / 2, x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    assert 0.85 < second.mean() < 1 and torch.equal(first, out * second)


def test_the_output_may_be_changed_in_place_and_keeps_its_memory_format():
    x = torch.randn(4, 8, 5, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    module, plain = nuq.FakeQuantize(axis=1), nuq.FakeQuantize(axis=1)
    for _ in range(5):
        out = module(x).relu_()
        assert_same_bits(out, plain(x.contiguous()).relu())
    assert out.stride() == torch.autograd.grad(out.sum(), x)[0].stride() == x.stride()


@pytest.mark.parametrize("factory", OBSERVERS, ids=label)
@pytest.mark.parametrize("grid", [{}, {"axis": 1}, {"group_size": 16}], ids=str)
@pytest.mark.parametrize("momentum", [None, 0.1])
def test_a_sample_and_quick_refits_are_as_good_as_every_value(factory, grid, momentum):
    module, observer = (
        f(momentum=momentum, **grid)
        for f in (nuq.FakeQuantize.with_args(observer=factory), factory)
    )
    sizes = torch.logspace(-0.5, 0.5, 8)[:, None]
    # As a channel's range grows, its old values keep their old unit, which makes errors erratic.
    growth = torch.linspace(1, 1 if "axis" in grid else 3, 33)
    batches = [(torch.randn(300, 8, 32) * sizes * factor).relu() for factor in growth]
    for x in batches:
        module(x), observer(x)
    x = torch.cat(batches if momentum is None else batches[-16:])
    ratio = relative_error(module.eval()(x), x) / relative_error(apply_levels(observer, x), x)
    # Quantiles minimise nothing, so their error moves with the sample's noise, up or down.
    assert ratio < (1.15 if factory is nuq.QuantileObserver else 1.06)


@pytest.mark.parametrize("axis", [None, 0])
def test_a_range_widens_at_once_and_narrows_by_a_twentieth(axis):
    options = {"clip": "max", "axis": axis, "offset": False}  # A shift would follow the bulk.
    module = nuq.FakeQuantize(nuq.APoTObserver, refit_every=20, **options)
    low = high = torch.zeros(())
    for x in torch.randn(21, 4, 3000) ** 3:
        module(x)
        least, greatest = x.aminmax(dim=None if axis is None else 1)
        inset = (high - low) / 40
        low, high = least.minimum(low + inset), greatest.maximum(high - inset)
    observer = nuq.APoTObserver(**options)
    observer(torch.stack([low, high], -1))
    torch.testing.assert_close(module.calculate_levels(), observer.calculate_levels())


@pytest.mark.parametrize("axis", [None, 0])
def test_ranges_stay_exact(axis):
    options = {"observer": nuq.APoTObserver, "clip": "max", "momentum": 0.2, "axis": axis}
    sampled = nuq.FakeQuantize(refit_every=20, **options)
    observer = options.pop("observer")(**options)
    for x in torch.randn(21, 4, 3000) ** 3:
        sampled(x), observer(x)
    torch.testing.assert_close(sampled.calculate_levels(), observer.calculate_levels())


def test_a_range_survives_more_batches_than_the_sample_holds():
    module = nuq.FakeQuantize(nuq.APoTObserver, clip="max", refit_every=100)
    for step in range(101):
        module(torch.rand(2000) * (30 if step == 60 else 1))
    assert float(module.calculate_levels()[1]) == pytest.approx(30 * 0.975**40, rel=0.01)


def test_a_rare_outlier_is_not_missed():
    module, x = nuq.FakeQuantize(), torch.randn(2**20)
    x[12345] = 1000
    assert module(x)[12345] == pytest.approx(1000, rel=0.01)


LEARNED = nuq.FakeQuantize.with_args(learn_scale=True, learn_levels=True)


@pytest.mark.parametrize(
    ("qconfig", "backend"),
    [
        (nuq.qconfig(optimal(axis=0), optimal(momentum=0.1)), "inductor"),
        (nuq.qconfig(optimal(group_size=8), optimal(group_size=8)), "aot_eager"),
        (nuq.qconfig(LEARNED.with_args(axis=0), LEARNED), "aot_eager"),
    ],
)
def test_training_compiles_once_into_one_graph_and_refits_on_schedule(qconfig, backend):
    torch.compiler.reset()
    eager, counter = nuq.prepare_qat(mlp(), qconfig), CompileCounterWithBackend(backend)
    model, batches = copy.deepcopy(eager), torch.randn(35, 8, 16)
    train(torch.compile(model, fullgraph=True, backend=counter), batches)
    assert counter.frame_count == 1
    exact = {"rtol": 0, "atol": 0} if backend == "aot_eager" else {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(
        *(nuq.convert(m).state_dict() for m in (model, train(eager, batches))), **exact
    )


@torch._dynamo.config.patch(dont_skip_tracing=True)  # The compiler skips torch.ao's own hook.
def test_compiling_what_torchs_flow_prepared_with_changing_batch_sizes():
    torch.compiler.reset()
    model, counter = mlp(), CompileCounterWithBackend("aot_eager")
    model.qconfig = ao.QConfig(nuq.FakeQuantize, nuq.FakeQuantize.with_args(axis=0))
    eager, model = ao.prepare_qat(model), ao.prepare_qat(model)
    compiled = torch.compile(model, fullgraph=True, backend=counter, dynamic=True)
    batches = [torch.randn(size, 16) for size in range(5, 12)]
    train(compiled, batches), train(eager, batches)
    assert counter.frame_count == 1
    assert_same_bits(compiled.eval()(batches[0]), eager.eval()(batches[0]))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_compiling_with_activation_checkpointing(rounding):
    torch.compiler.reset()
    qconfig = nuq.qconfig(optimal(axis=0), optimal(rounding=rounding))
    eager, x = nuq.prepare_qat(mlp(), qconfig), torch.randn(8, 16)
    model = copy.deepcopy(eager)
    compiled = torch.compile(
        lambda x: checkpoint(model, x, use_reentrant=False), backend="aot_eager"
    )
    for run in (eager, compiled):
        torch.manual_seed(1)
        for _ in range(4):
            run(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad)


def packed_linear():
    qconfig = nuq.qconfig(optimal(group_size=64))
    return nuq.quantize_model(nn.Linear(320, 320), qconfig, progress=False)


def trained(**options):
    (module := nuq.FakeQuantize(**options))(torch.randn(320))
    return module.eval()


FUNCTIONS = {
    "computed scale": lambda: lambda x: nuq.fake_quantize(x, nuq.levels.nf4()),
    "given scale": lambda: lambda x: nuq.fake_quantize(x, nuq.levels.nf4(), 1.5),
    "learned scale": lambda: lambda x: nuq.fake_quantize(x, nuq.levels.nf4(), x[0, 0].abs()),
    "learned levels": lambda: lambda x: nuq.fake_quantize(x, nuq.levels.nf4() * x[0, 0].abs(), 2.0),
    "bfp": lambda: lambda x: nuq.bfp.quantize(x, 4),
    "packed": packed_linear,
    "FakeQuantize": lambda: trained(clip=90),
}


@pytest.mark.parametrize("build", FUNCTIONS.values(), ids=FUNCTIONS)
def test_every_kind_of_differentiation_agrees_with_backward(build):
    function, (x, tangent, cotangent) = build(), torch.randn(3, 2, 320)
    leaf = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(leaf), leaf, cotangent)
    torch.testing.assert_close(
        torch.func.grad(lambda x: (function(x) * cotangent).sum())(x), gradient
    )
    with forward_ad.dual_level():
        dual = forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent
    for pushed in (torch.func.jvp(function, (x,), (tangent,))[1], dual):
        torch.testing.assert_close(
            (pushed * cotangent).sum(), (gradient * tangent).sum(), rtol=1e-4, atol=1e-3
        )
    assert gradient.any()


def test_torch_func_through_a_bfp_layer():
    layer, x = nuq.bfp.BFPLinear(16, 4, mant_bits=12), torch.randn(3, 16, requires_grad=True)
    expected = torch.autograd.grad(layer(x).sum(), x)[0]
    assert_same_bits(torch.func.grad(lambda x: layer(x).sum())(x), expected)
    pushed = torch.func.jvp(layer, (x,), (torch.ones_like(x),))[1]
    torch.testing.assert_close(pushed.sum(), expected.sum())


def test_torch_func_is_refused_while_batches_are_recorded():
    with pytest.raises(RuntimeError, match="torch.func.*disable_observer"):
        torch.func.grad(lambda x: nuq.FakeQuantize()(x).sum())(torch.randn(8))
