"""`export_onnx`, against ONNX Runtime itself."""

import collections

import onnx
import onnxruntime
import pytest
import tiny
import torch
import torch.ao.quantization as ao
from helpers import assert_same_bits, optimal
from packaging.version import Version
from torch import nn
from transformers.pytorch_utils import Conv1D

import nuq_observers as nuq
from nuq_observers import export_onnx

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
INT4, WIDTH = torch.arange(-8.0, 8.0), 72  # No block divides this width.


def fixed(levels=INT4, **options):
    return nuq.FixedLevelsObserver.with_args(levels=levels, **options)


def packed(layer, observer, activation=None, calibration=None, **options):
    qconfig = nuq.qconfig(observer, activation)
    return nuq.quantize_model(layer.eval(), qconfig, calibration, progress=False, **options)


class Branches(nn.ModuleDict):
    """Many layers in one export, which takes a second however small it is."""

    def forward(self, x):
        return tuple(layer(x) for layer in self.values())


class Exported:
    def __init__(self, model, x, folder, **options):
        path = folder / "model.onnx"
        export_onnx(
            model.eval(), (x,), path, input_names=["x"], verbose=False, verify=False, **options
        )
        onnx.checker.check_model(path)
        self.session, graph = onnxruntime.InferenceSession(path), onnx.load(path).graph
        self.kinds = collections.Counter(node.op_type for node in graph.node)
        self.operators = [node for node in graph.node if node.domain == "com.microsoft"]
        self.tensors = {
            tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor))
            for tensor in graph.initializer
            if tensor.data_type == onnx.TensorProto.FLOAT
        }

    def __call__(self, x):
        return [torch.from_numpy(out) for out in self.session.run(None, {"x": x.numpy()})]

    @property
    def widths(self):
        return [next((a.i for a in n.attribute if a.name == "bits"), "nf4") for n in self.operators]


def assert_close(actual, expected, share=2e-6):
    """To within a share of the largest output."""
    for found, wanted in zip(actual, expected, strict=True):
        tolerance = share * float(wanted.detach().abs().max())
        torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)


# The observer, the operator's width, and whether no arithmetic on the way can round.
FORMATS = {
    "-8..7": (fixed(group_size=32), 4, True),
    "-7..8": (fixed(INT4 + 1, group_size=16), 4, True),
    "eighths": (fixed(INT4 / 8, group_size=48, scale_dtype=torch.float16), 4, True),
    "any factor": (fixed(INT4 * 0.37, axis=0), 4, False),
    "15 levels": (fixed(nuq.levels.uniform(4, zero=True), group_size=64), 4, False),
    "no zero": (fixed(nuq.levels.uniform(4), group_size=32), 4, False),
    "unsigned": (fixed(nuq.levels.uniform(4, signed=False), group_size=32), 4, False),
    "above zero": (fixed(INT4 + 11, group_size=32), 4, False),
    "one scale": (fixed(), 4, True),
    "long group": (fixed(group_size=100), 4, True),
    "1 bit": (fixed(nuq.levels.uniform(1), axis=0), 4, True),
    "2 bits": (fixed(torch.arange(-2.0, 2.0), group_size=32), 4, True),
    "3 bits": (fixed(nuq.levels.uniform(3), group_size=32), 4, False),
    "5 bits": (fixed(torch.arange(-16.0, 16.0), group_size=32), 8, True),
    "8 bits": (fixed(torch.arange(-127.0, 129.0), axis=0), 8, True),
    "8 bits, no zero": (fixed(nuq.levels.uniform(8), group_size=32), 8, False),
    "iq4_nl": (fixed(nuq.levels.iq4_nl(), group_size=32), 8, True),
    "mxfp4": (nuq.bfp.preset("mxfp4"), 8, True),
    "nvfp4": (nuq.bfp.preset("nvfp4"), 8, True),
    "fitted integers": (optimal(bits=4, group_size=32, level_bits=8), 8, False),
    "nf4": (fixed(nuq.levels.nf4(), group_size=32), "nf4", True),
    "nf4, stretched": (fixed(nuq.levels.nf4() * 3, axis=0), "nf4", False),
}


def test_every_format_keeps_its_weights_and_scales(tmp_path):
    layers = {k: packed(nn.Linear(WIDTH, 7, False), form[0]) for k, form in FORMATS.items()}
    model, x = nn.ModuleList(layers.values()), torch.eye(WIDTH)
    exported = Exported(Branches({str(i): m for i, m in enumerate(model)}), x, tmp_path)
    assert exported.widths == [width for _, width, _ in FORMATS.values()]
    assert all((layers[name].packed().scale < 0).any() for name in ("-8..7", "nf4"))
    for name, node, out in zip(FORMATS, exported.operators, exported(x), strict=True):
        matrix, (*_, is_exact) = layers[name].packed(), FORMATS[name]
        assert torch.equal(exported.tensors[node.input[2]].unique(), matrix.scale.float().unique())
        assert_close([out.T], [matrix.dequantize()], 0 if is_exact else 3e-7)


def test_layers_with_all_that_surrounds_the_product(tmp_path):
    batches, observer = [torch.randn(64, 96) * torch.rand(96)], fixed(group_size=32)
    basis = {"rotate": True, "column_scales": True}
    tied = nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 96))
    tied[1].weight = tied[0].weight
    fused = ao.fuse_modules(nn.Sequential(nn.Linear(96, 8), nn.ReLU()).eval(), [["0", "1"]])
    fused.qconfig = nuq.qconfig(observer)
    model = Branches(
        {
            "gpt2": packed(Conv1D(40, 96), fixed(nuq.levels.uniform(4), axis=0)),
            "basis": packed(nn.Linear(96, 8), observer, None, batches, **basis),
            "activations": packed(
                nn.Linear(96, 8), fixed(nuq.levels.nf4()), optimal(bits=2), batches
            ),
            "relu": nuq.convert(ao.prepare(fused)),
            "tied": packed(tied, observer),
        }
    )
    assert model["basis"].weight_packed.basis.steps == ["column scales", "rotation"]
    assert model["relu"][0].fused_relu
    before, shapes = model(x := torch.randn(3, 5, 96)), ({0: "batch", 1: "length"},)
    exported = Exported(model, torch.randn(2, 4, 96), tmp_path, dynamic_shapes=shapes)
    assert_close(exported(x), before)
    assert len(exported.operators) == 6 and not exported.kinds["DequantizeLinear"]
    assert exported.operators[-1].input[1:] == exported.operators[-2].input[1:]
    for after, wanted in zip(model(x), before, strict=True):
        assert_same_bits(after, wanted)


def test_float16_keeps_scales_that_it_cannot_hold(tmp_path):
    x, small = torch.randn(2, 40, 64), nn.Linear(64, 8, False)
    small.weight.data *= 2e-3
    nf4 = fixed(nuq.levels.nf4(), group_size=32)
    model = Branches(
        {
            "small": packed(small, fixed(torch.arange(-128.0, 128.0), axis=0)),
            "basis": packed(nn.Linear(64, 8), nf4, None, [x], rotate=True, column_scales=True),
        }
    ).half()
    exported = Exported(model, x.half(), tmp_path)
    assert torch.equal(exported.tensors["small.product.scale"][:, 0], model["small"].packed().scale)
    assert_close(exported(x.half()), model(x.half()), 2e-3)


@pytest.mark.skipif(
    Version(onnxruntime.__version__) < Version("1.24"), reason="its MatMulNBits has no 2 bits"
)
def test_int8_activations_are_asked_for(tmp_path):
    names, x = ("2 bits", "-7..8", "no zero", "8 bits"), torch.randn(128)
    model = Branches(
        {str(i): packed(nn.Linear(128, 32), FORMATS[k][0]) for i, k in enumerate(names)}
    )
    exported = Exported(model, x, tmp_path, int8_activations=True, external_data=False)
    assert exported.widths == [2, 4, 4, 8]
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    for node in exported.operators:
        assert onnx.helper.get_node_attr_value(node, "accuracy_level") == 4
    assert_close(exported(x), model(x), 0.03)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(input_ids=x, use_cache=False).logits


def test_llama_with_its_head_tied_to_a_packed_embedding(tmp_path):
    qconfig = nuq.qconfig(fixed(group_size=32))
    mapping = ao.QConfigMapping().set_global(qconfig).set_object_type(nn.Embedding, qconfig)
    llama = tiny.model(num_hidden_layers=1, tie_word_embeddings=True)
    model = Logits(nuq.quantize_model(llama, mapping, progress=False))
    exported = Exported(model, tiny.tokens(), tmp_path, dynamic_shapes=({1: "length"},))
    assert exported.widths == [4] * 8
    assert_close(exported(x := tiny.tokens(2, 9)), [model(x)], 1e-5)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.fast = nn.Linear(32, 8), nn.Linear(32, 8)

    def forward(self, x):
        return x @ self.layer.weight.T + self.fast(x.to(self.fast.weight.dtype))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Precise(nn.Sequential):
    def forward(self, x):
        return super().forward(x.double())


def test_one_warning_names_the_layers_that_run_in_float(tmp_path):
    model = Branches(
        {
            "fitted": packed(nn.Linear(32, 8), optimal(bits=4)),
            "tables": packed(nn.Linear(32, 8), optimal(bits=2, per_channel_levels=True)),
            "groups": packed(nn.Linear(32, 8), fixed(group_size=8)),
            "columns": packed(nn.Linear(32, 8), fixed(axis=1)),
            "subclass": packed(Doubled(32, 8), fixed()),
            "precise": packed(Precise(nn.Linear(32, 8)).double(), fixed()),
            "reader": packed(Reader(), fixed()),
        }
    )
    with pytest.warns(UserWarning, match="will run in float") as caught:
        exported = Exported(model, x := torch.randn(3, 32), tmp_path)
    (warning,) = (w for w in caught if w.filename == __file__)
    for words in (
        "'fitted', because the levels",
        "'tables', because each channel",
        "'groups', because group_size=8",
        "'columns', because the scales",
        "'precise.0', because the operators have no float64",
        "'subclass', 'reader.layer', because the input is not rounded",
        "FixedLevelsObserver",
    ):
        assert words in str(warning.message)
    assert "reader.fast" not in str(warning.message) and exported.widths == [4]
    assert_close(exported(x), model(x))


def test_a_refused_or_failed_export_leaves_the_files(tmp_path):
    model, args = packed(nn.Linear(32, 8), fixed()), (torch.randn(2, 32),)
    path, weights = tmp_path / "model.onnx", tmp_path / "model.onnx.data"
    path.write_text("graph"), weights.write_text("weights")
    with pytest.raises(TypeError, match="nn.Module"):
        export_onnx(model.state_dict(), args, path)
    with pytest.raises(ValueError, match="nuq.convert"):
        export_onnx(nuq.prepare(nn.Linear(32, 8), nuq.qconfig(fixed())), args, path)
    with pytest.raises(ValueError, match="meta device"):
        export_onnx(packed(nn.Linear(32, 8), fixed()).to("meta"), args, path)
    with pytest.raises(ValueError, match="dynamo=False"):
        export_onnx(model, args, path, dynamo=False)
    with pytest.raises(ValueError, match="int8_activations"):
        export_onnx(model, args, path, int8_activations=4)
    with pytest.raises(ValueError, match="verify"):
        export_onnx(model, args, path, verify="yes")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        export_onnx(model, args, tmp_path / "missing" / "model.onnx")
    with pytest.raises(torch.onnx.OnnxExporterError, match="cannot multiply"):
        export_onnx(model, (torch.randn(2, 31),), path, verbose=False)
    weights.chmod(0o444)
    with pytest.raises(PermissionError, match="model.onnx.data"):
        export_onnx(model, args, path)
    assert {p: p.read_text() for p in tmp_path.iterdir()} == {path: "graph", weights: "weights"}
