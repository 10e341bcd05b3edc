"""torch.compile, torch.export and ONNX."""

import copy

import onnx
import onnxruntime
import pytest
import torch
import torch.ao.quantization as ao
from helpers import assert_same_bits, mlp, optimal, train
from torch import nn

import nuq_observers as nuq
from nuq_observers._kernels.portable import Portable
from nuq_observers.formats import Blocks

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
LEARNED = nuq.FakeQuantize.with_args(learn_scale=True, learn_levels=True)
CONFIGS = {
    "weights": nuq.qconfig(optimal(bits=3, group_size=20)),
    "static": nuq.qconfig(optimal(bits=2, axis=0), optimal(bits=5)),
    "dynamic": nuq.qconfig(optimal(bits=5, per_channel_levels=True), optimal(group_size=4)),
    "learned": nuq.qconfig(LEARNED, LEARNED),
}
every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def trained(config):
    """Its Linear is large enough for the fused product."""
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(264, 256))
    return train(nuq.prepare_qat(model, config), torch.randn(2, 3, 4, 35)).eval(), torch.randn(
        3, 4, 35
    )


@every_config
@pytest.mark.parametrize("stage", ["frozen", "converted"])
def test_one_graph_and_export(config, stage):
    model, x = trained(config)
    model = model.apply(ao.disable_observer) if stage == "frozen" else nuq.convert(model)
    assert_same_bits(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    batch = torch.export.Dim("batch")
    program = torch.export.export(model, (x,), dynamic_shapes=({0: batch},))
    assert_same_bits(program.module()(x[:2]), model(x[:2]))


def test_compiled_inference_does_without_derivatives_and_an_export_keeps_them():
    (model, x), graphs = trained(CONFIGS["weights"]), []
    model = nuq.convert(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    with torch.no_grad():
        assert_same_bits(compiled(x), model(x))
        exported = torch.export.export(model, (x,)).module()
    x.requires_grad_()
    expected, *others = (torch.autograd.grad(m(x).sum(), x) for m in (model, compiled, exported))
    torch.testing.assert_close(others, [expected, expected])
    assert ["inference_linear" in code for code in graphs] == [True, False]


def test_inductor():
    model, x = trained(CONFIGS["static"])
    model = nuq.convert(model)
    torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x))


@every_config
def test_compiled_qat_equals_eager(config):
    eager, batches = nuq.prepare_qat(mlp(), config), torch.randn(20, 8, 16)
    compiled = torch.compile(copy.deepcopy(eager), backend="aot_eager")
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        train(compiled, batches)
    train(eager, batches).eval()
    torch.testing.assert_close(nuq.convert(compiled)(batches[0]), eager(batches[0]))


@every_config
def test_qat_under_autocast(config):
    model, x = nuq.prepare_qat(mlp(), config), torch.randn(8, 16)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        first = model(x).square().mean()
        out = train(model, [x] * 30).eval()(x)
        assert out.dtype is torch.bfloat16 and out.square().mean() < 0.8 * first
        assert_same_bits(nuq.convert(model)(x), out)


@every_config
def test_onnx(config, tmp_path):
    model, x = trained(config)
    model, path = nuq.convert(model), tmp_path / "model.onnx"
    options = {"dynamic_shapes": ({0: "batch"},), "external_data": False, "verbose": False}
    torch.onnx.export(model, (x,), path, input_names=["x"], **options)
    graph = onnx.load(path)
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""}
    stored = [onnx.numpy_helper.to_array(tensor) for tensor in graph.graph.initializer]
    assert sorted(t.size for t in stored if t.dtype == "uint8") == [
        model[i].packed().data.numel() for i in (0, 3)
    ]
    assert (
        sum(t.nbytes for t in stored)
        < 1.1 * sum(t.nbytes for t in model.state_dict().values()) + 30_000
    )
    (out,) = onnxruntime.InferenceSession(path).run(None, {"x": x[:2].numpy()})
    torch.testing.assert_close(torch.from_numpy(out), model(x[:2]))


@pytest.mark.parametrize("count", [2, 7, 16, 200])
def test_the_portable_search_breaks_ties_as_the_kernels_do(count):
    levels = torch.arange(count) - count // 3.0
    x = torch.cat([torch.arange(-400, 400) / 2, torch.tensor([torch.nan, torch.inf, -torch.inf])])
    actual = Portable().fake_quantize(x, levels, torch.ones(()), Blocks(x.shape, None, None), None)
    assert_same_bits(actual, nuq.fake_quantize(x, levels, 1.0))


@pytest.mark.parametrize("options", [{"rotate": True}, {"recipe": "best"}], ids=str)
def test_onnx_of_microscaling_rotation_and_column_scales(options, tmp_path):
    mx, nv = nuq.bfp.preset("mxfp4"), nuq.bfp.preset("nvfp4")
    mapping = ao.QConfigMapping().set_global(nuq.qconfig(mx, nv))
    mapping, x = mapping.set_module_name("2", nuq.qconfig(nv, mx)), torch.randn(40, 16)
    model = nuq.quantize_model(mlp().eval(), mapping, [x], progress=False, **options)
    torch.onnx.export(
        model, (x,), path := tmp_path / "model.onnx", input_names=["x"], verbose=False
    )
    (out,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), model(x))
