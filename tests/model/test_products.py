"""Products without weights, in every flow."""

import copy
import inspect
import io
import operator
from pathlib import Path

import pytest
import scipy.linalg
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization.quantize_fx import prepare_fx, prepare_qat_fx
from torch.nn import functional as F

import nuq_observers as nuq
from nuq_observers.nn import ActivationQuantizer
from tests import helpers, tiny

SDPA = F.scaled_dot_product_attention
FOUR = nuq.OptimalObserver.with_args(bits=4)
BOTH, INPUTS = nuq.qconfig(FOUR.with_args(axis=0), FOUR), nuq.qconfig(None, FOUR)
ATTENTION = ["query_0", "key_0", "probabilities_1", "value_1"]


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.qkv, self.softmax = fused, nn.Linear(16, 48), nn.Softmax(-1)
        self.register_buffer("hidden", torch.ones(6, 6).triu(1).bool())

    def forward(self, x):
        parts = self.qkv(x).reshape(-1, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
        q, k, v = parts[0], parts[1], parts[2]
        if self.fused:
            out = SDPA(q, k, v, is_causal=True)
        else:
            scores = (q @ k.transpose(-2, -1) / 8**0.5).masked_fill(self.hidden, -torch.inf)
            out = self.softmax(scores).to(v.dtype).matmul(v)
        return out.transpose(1, 2).flatten(2)


class Net(nn.Module):
    """Attention both ways, a product with a weight, and one that is no attention."""

    def __init__(self):
        super().__init__()
        self.fused, self.spelled, self.head = Attention(True), Attention(False), nn.Linear(6, 4)
        self.register_buffer("table", torch.randn(16, 16) / 4)

    def forward(self, x):
        x = x + self.spelled(x + self.fused(x))
        x = x @ self.table.T.to(x.dtype)
        return self.head(torch.bmm(x, x.transpose(1, 2)) / 16)


def mapping(function=torch.matmul, layers=BOTH, products=INPUTS):
    return ao.QConfigMapping().set_global(layers).set_object_type(function, products)


def data(count=3):
    return list(torch.randn(count, 8, 6, 16, generator=helpers.seeded()))


def operands(model):
    names = (n for n, m in model.named_modules() if isinstance(m, ActivationQuantizer))
    return {n.rpartition(".")[0].replace("operands.", "") for n in names if "operands." in n}


def within(*paths):
    return {f"{path}.{name}" for path in paths for name in ATTENTION}


def calibrated(prepared):
    for x in data():
        prepared(x)
    return prepared


def trained(model=None, config=None):
    prepared = nuq.prepare_qat(model or Net(), config or mapping())
    helpers.train(prepared, data())
    return prepared.eval()


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


EVERY, X = within("fused", "spelled") | {"left_1", "right_1"}, data(4)[3]


@pytest.mark.parametrize(
    ("config", "skip", "expected"),
    [
        (BOTH, (), set()),
        (mapping(), (), EVERY),
        (mapping(operator.matmul, None), (), EVERY),
        (mapping("bmm").set_object_type(SDPA, None), (), {"left_1", "right_1"}),
        (mapping(SDPA), (), within("fused", "spelled")),
        (mapping(), ["fused"], EVERY - within("fused")),
        (mapping().set_module_name("spelled", None), (), EVERY - within("spelled")),
        (mapping().set_object_type(Attention, None), (), {"left_1", "right_1"}),
    ],
)
def test_which_products_are_quantized(config, skip, expected):
    model = Net().eval()
    before = helpers.snapshot(model)
    prepared = nuq.prepare(model, config, skip=skip)
    torch.testing.assert_close(prepared(X), model(X))
    assert operands(nuq.convert(prepared)) == expected
    assert (
        operands(nuq.quantize_model(model, config, data(), skip=skip, progress=False)) == expected
    )
    assert helpers.snapshot(model) == before


def test_a_modules_name_prevails():
    wide = nuq.qconfig(None, FOUR.with_args(bits=6))
    quantized = nuq.convert(
        calibrated(nuq.prepare(Net(), mapping().set_module_name("fused", wide)))
    )
    sizes = [
        len(m.operands.key_0.activation_post_process.levels)
        for m in (quantized.fused, quantized.spelled)
    ]
    assert sizes == [64, 16]


@pytest.mark.parametrize("fused", [True, False])
def test_the_arithmetic_is_that_of_four_rounded_operands(fused):
    # No level is zero, and yet a masked position must count for nothing.
    levels = nuq.FixedLevelsObserver.with_args(levels=torch.tensor([-1, -0.4, 0.3, 0.6, 1]))
    model, config = Attention(fused), mapping(SDPA, None, nuq.qconfig(None, levels))
    quantized = nuq.convert(calibrated(nuq.prepare(model, config)))

    def nearest(name, x):
        own = quantized.operands.get_submodule(name).activation_post_process
        grid = own.levels * own.scale
        return grid[(x[..., None] - grid).abs().argmin(-1)]

    q, k, v = model.qkv(X).reshape(-1, 6, 3, 2, 8).permute(2, 0, 3, 1, 4)
    rotation = torch.tensor(scipy.linalg.hadamard(8)) / 8**0.5
    scores = nearest("query_0", q @ rotation) @ nearest("key_0", k @ rotation).mT / 8**0.5
    scores = scores.masked_fill(model.hidden, -torch.inf)
    p = nearest("probabilities_1", (scores - scores.amax(-1, True)).exp()).tril()
    expected = p @ nearest("value_1", v) / p.abs().sum(-1, True)
    torch.testing.assert_close(quantized(X), expected.transpose(1, 2).flatten(2))
    changed = torch.cat([X[:, :3], X[:, 3:] + 5], 1)
    assert torch.equal(quantized(changed)[:, :3], quantized(X)[:, :3])


def test_gptq_sees_rounded_operands_in_the_quantized_model_alone(monkeypatch):
    from nuq_observers.calibrate.solver import Solver

    seen, solve = {}, Solver.solve

    def spy(self, stop, *others):
        seen[stop.name] = [(plain.x, rounded.x) for plain, rounded in stop.calls]
        return solve(self, stop, *others)

    monkeypatch.setattr(Solver, "solve", spy)
    model, config = Net().eval(), mapping(layers=nuq.qconfig(FOUR))
    quantized, given = nuq.quantize_model(model, config, data(), progress=False), []
    for own in (model, quantized):
        own.head.register_forward_pre_hook(lambda _, args: given.append(args[0]))
    for x, pair in zip(data(), seen["head"], strict=True):
        model(x), quantized(x)
        torch.testing.assert_close(list(pair), given[-2:])


def test_a_trained_model_survives_conversion_copies_and_storage(tmp_path):
    prepared = trained()
    expected, quantized = prepared(X), nuq.convert(prepared)
    nuq.save(quantized, tmp_path / "model")
    with torch.device("meta"):
        empty = Net().eval()
    resumed = nuq.prepare_qat(Net(), mapping()).eval()
    resumed.load_state_dict(prepared.state_dict())
    models = [quantized, nuq.load(empty, tmp_path / "model"), resumed, nuq.convert(resumed)]
    models += [twin(model) for twin in (copy.deepcopy, pickled) for model in (prepared, quantized)]
    models += [nuq.prepare_qat(Net(), mapping(), start=s).eval() for s in (prepared, quantized)]
    del prepared, quantized
    for model in models:
        torch.testing.assert_close(model(X), expected, rtol=0, atol=1e-6)
    assert operands(models[1]) == EVERY and type(models[1].fused) is Attention


def test_a_module_with_two_names_loads(tmp_path):
    shared = nn.Sequential(*[Attention(True)] * 2)
    quantized = nuq.convert(trained(shared))
    nuq.save(quantized, tmp_path / "model")
    assert torch.equal(nuq.load(shared, tmp_path / "model")(X), quantized(X))


def test_dequantize_leaves_a_plain_model():
    model = Net().eval()
    plain = nuq.dequantize(nuq.quantize_model(model, mapping(layers=None), data(), progress=False))
    assert torch.equal(plain(X), model(X)) and str(plain) == str(model)
    assert not any("forward" in vars(m) or m._forward_hooks for m in plain.modules())


def test_distill_tunes_the_operands_scales():
    model = Net().eval()
    quantized = nuq.quantize_model(model, mapping(), data(), progress=False)
    tuned = nuq.distill(quantized, model, data(32), steps=32, progress=False)
    scales = (m.fused.operands.key_0.activation_post_process.scale for m in (quantized, tuned))
    assert not torch.equal(*scales)


def test_allocate_bits_keeps_the_products():
    model, options = Net().eval(), {"skip": ["fused"], "progress": False}
    config = nuq.allocate_bits(model, mapping(), data(), bits_per_weight=8, **options)
    assert operands(nuq.convert(calibrated(nuq.prepare(model, config)))) == EVERY - within("fused")


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side")  # Of any mode.
@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    quantized = nuq.convert(trained())
    program = torch.export.export(quantized, (X,), strict=strict)
    torch.testing.assert_close(program.module()(X), quantized(X))


def test_onnx(tmp_path):
    import onnxruntime

    quantized = nuq.convert(trained())
    with pytest.warns(UserWarning, match="will run in float"):
        nuq.export_onnx(quantized, (X,), tmp_path / "model.onnx", verbose=False)
    (out,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), quantized(X))


def test_compile():
    prepared = trained()
    for model in (nuq.convert(prepared), prepared):
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(X), model(X))


def test_a_graph_break_rounds_nothing_twice():
    quantized = nuq.convert(trained(Attention(True)))
    quantized.qkv.register_forward_hook(lambda *call: torch._dynamo.graph_break())
    assert torch.equal(torch.compile(quantized, backend="eager")(X), quantized(X))


def test_exporting_before_the_first_batch_is_refused():
    with pytest.raises(RuntimeError, match="run one before exporting"):
        torch.export.export(nuq.prepare_qat(Net(), mapping(layers=None)), (X,))


def test_activation_checkpointing_changes_no_gradient():
    from torch.utils.checkpoint import checkpoint

    first = nuq.prepare_qat(Attention(False), mapping(SDPA))
    second = copy.deepcopy(first)
    for x in data():
        first(x).square().sum().backward()
        checkpoint(second, x, use_reentrant=False).square().sum().backward()
    assert torch.equal(first.qkv.weight.grad, second.qkv.weight.grad)


def test_learned_scales_need_a_batch_before_the_optimizer():
    learned = nuq.qconfig(None, nuq.FakeQuantize.with_args(bits=4, learn_scale=True))
    with pytest.raises(RuntimeError, match="before building the optimizer"):
        trained(config=mapping(products=learned))
    prepared = nuq.prepare_qat(Net(), mapping(products=learned))
    prepared(X)
    helpers.train(prepared, data())
    assert prepared.fused.operands.key_0.activation_post_process.log_gain != 0


def test_new_quantizers_follow_the_switch():
    model = Net().eval()
    prepared = nuq.prepare_qat(model, mapping()).apply(ao.disable_fake_quant)
    torch.testing.assert_close(prepared(X), model(X))


def test_an_interrupt_leaves_nothing_on():
    def interrupt(*call):
        raise KeyboardInterrupt

    quantized = nuq.convert(trained())
    expected = quantized(X)
    with quantized.fused.qkv.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        quantized(X)
    assert not torch.overrides.has_torch_function((X,)) and torch.equal(quantized(X), expected)


def test_a_product_that_calibration_never_saw_is_an_error():
    class Powers(nn.Module):
        def forward(self, x, count=1):
            for _ in range(count):
                x = x @ x.mT
            return x

    quantized = nuq.convert(calibrated(nuq.prepare(Powers(), mapping())))
    with pytest.raises(RuntimeError, match="other products than in earlier batches"):
        quantized(X, 2)


def test_torchs_transformer(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, padding = nn.TransformerEncoder(layer, 1), torch.arange(6).expand(8, 6) > 3
    prepared = trained(model, mapping(SDPA))
    nuq.save(quantized := nuq.convert(prepared), tmp_path / "model")
    assert operands(quantized) == within("layers.0.self_attn")
    expected = prepared(X, src_key_padding_mask=padding)
    with torch.no_grad():
        for own in (quantized, nuq.load(model.eval(), tmp_path / "model")):
            torch.testing.assert_close(own(X, src_key_padding_mask=padding), expected)
        alone = nuq.quantize_model(model, mapping(SDPA, None), data(), progress=False)
        assert 1e-5 < helpers.relative_error(alone(X), model(X)) < 1e-2


@pytest.mark.parametrize("function", [torch.matmul, SDPA], ids=["matmul", "sdpa"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_transformers_attention_is_the_same_either_way(architecture, function):
    model, results = tiny.model(architecture, num_hidden_layers=1), []
    for implementation in ("eager", "sdpa"):
        model.set_attn_implementation(implementation)
        quantized = nuq.quantize_model(
            model, mapping(function, None), tiny.batches(1), progress=False
        )
        assert {name.rpartition(".")[2] for name in operands(quantized)} == set(ATTENTION)
        results.append(tiny.logits(quantized))
    assert (
        helpers.relative_error(*results)
        < 1e-3
        < helpers.relative_error(results[0], tiny.logits(model))
    )


@torch.no_grad()
def test_generation_with_a_cache_and_padding_and_from_a_folder(tmp_path):
    import nuq_observers.hf  # noqa: F401

    by_channel = nuq.qconfig(None, FOUR.with_args(bits=8, axis=-1))
    model, config = tiny.model(num_hidden_layers=1), mapping(SDPA, nuq.qconfig(FOUR), by_channel)
    nuq.hf.quantize_to_folder(model, tmp_path, config, calibration=tiny.batches(1), progress=False)
    quantized, tokens = tiny.Auto.from_pretrained(tmp_path), tiny.tokens()
    assert operands(quantized) == within("model.layers.0.self_attn")
    mask = (torch.arange(32) >= torch.tensor([[0], [5]])).long()
    cache = quantized(tokens[:, :-1], mask[:, :-1]).past_key_values
    last = quantized(tokens[:, -1:], mask, past_key_values=cache).logits
    assert helpers.relative_error(last, quantized(tokens, mask).logits[:, -1:]) < 1e-2
    prepared = nuq.prepare(model, config)
    assert inspect.signature(prepared.forward) == inspect.signature(model.forward)


def test_ddp():
    helpers.torchrun(Path(__file__).with_name("products_job.py"))


@pytest.mark.parametrize(("function", "count"), [(torch.matmul, 10), (SDPA, 8)])
def test_fx(function, count, tmp_path):
    def prepared(prepare=prepare_qat_fx):
        return prepare(Net(), mapping(function), (X,), backend_config=nuq.backend_config())

    helpers.train(graph := prepared(), data())
    quantized = nuq.convert(graph.eval())
    nuq.save(quantized, tmp_path / "model")
    assert len(operands(quantized)) == count
    for own in (quantized, nuq.load(prepared(), tmp_path / "model"), pickled(quantized)):
        torch.testing.assert_close(own.eval()(X), graph(X))
    assert operands(nuq.convert(calibrated(prepared(prepare_fx)))) == operands(quantized)


def test_fx_keeps_the_mask():
    graph = prepare_fx(Attention(False), mapping(), (X,), backend_config=nuq.backend_config())
    quantized, changed = nuq.convert(calibrated(graph)), torch.cat([X[:, :3], X[:, 3:] + 5], 1)
    assert torch.equal(quantized(changed)[:, :3], quantized(X)[:, :3])


def test_pt2e_rounds_as_eager_mode_does():
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    model, config = Net().eval(), mapping(layers=None).set_module_name("fused", None)
    graph = torch.export.export(model, (X,)).module()
    graph = convert_pt2e(calibrated(prepare_pt2e(graph, nuq.pt2e.NonUniformQuantizer(config))))
    expected = nuq.convert(calibrated(nuq.prepare(model, config)))(X)
    torch.testing.assert_close(graph(X), expected)
    torch.testing.assert_close(torch.export.export(graph, (X,)).module()(X), expected)


def test_pt2e_converts_to_the_trained_model():
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

    model = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    graph = torch.export.export(model, (X,)).module()
    graph = prepare_qat_pt2e(graph, nuq.pt2e.NonUniformQuantizer(mapping(SDPA)))
    for x in data():
        graph(x).sum().backward()
    expected = pt2e.move_exported_model_to_eval(graph)(X)
    torch.testing.assert_close((graph := convert_pt2e(graph))(X), expected)
    assert len(operands(graph)) == 4
