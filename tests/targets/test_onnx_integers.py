"""`export_onnx` with quantized inputs, against PyTorch and the kernels that ONNX Runtime picks."""

import collections
import sys

import onnx
import onnxruntime
import pytest
import torch
import torch.ao.quantization as ao
from helpers import optimal
from torch import nn
from torch.ao.quantization.quantize_fx import prepare_fx

import nuq_observers as nuq

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def fixed(levels, **options):
    return nuq.FixedLevelsObserver.with_args(levels=levels, **options)


APOT, UINT8 = nuq.APoTObserver.with_args(axis=0), fixed(torch.arange(256))


def pictures(*shape):
    """Their channels differ in size and in mean, so that they get evened out."""
    sizes = torch.logspace(-1, 1, 8).view(8, 1, 1)
    return (torch.randn(shape[0], 8, *shape[1:]) + 2) * sizes


def packed(layer, x, weight=APOT, activation=UINT8):
    qconfig = nuq.qconfig(weight, activation)
    return nuq.quantize_model(layer.eval(), qconfig, [x], error_feedback=False, progress=False)


def norm(channels=8):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight.data, layer.bias.data, layer.running_mean):
        tensor.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


class Branches(nn.ModuleDict):
    def forward(self, x):
        return tuple(layer(x) for layer in self.values())


class Residual(nn.Sequential):
    def forward(self, x):
        return (self[0](x) + x).relu()


class Exported:
    """`kernels` counts the nodes that are left after ONNX Runtime's optimiser."""

    def __init__(self, model, x, folder, **options):
        path, settings = folder / "model.onnx", onnxruntime.SessionOptions()
        self.difference = nuq.export_onnx(model.eval(), (x,), path, input_names=["x"], **options)
        onnx.checker.check_model(path, full_check=True)
        self.graph = onnx.load(path).graph
        assert {node.domain for node in self.graph.node} == {""}
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        settings.optimized_model_filepath = str(folder / "optimised.onnx")
        self.session = onnxruntime.InferenceSession(path, settings)
        self.optimised = onnx.load(settings.optimized_model_filepath).graph
        self.kernels = collections.Counter(node.op_type for node in self.optimised.node)

    def errors(self, model, x):
        pairs = zip(self.session.run(None, {"x": x.numpy()}), model(x), strict=True)
        errors = [
            float((torch.tensor(a) - b.detach()).norm() / b.detach().norm()) for a, b in pairs
        ]
        return dict(zip(model, errors, strict=True))

    def assert_computes(self, model, x):
        assert not {name: e for name, e in self.errors(model, x).items() if not e < 3e-6}


def test_products_of_integers_are_exact_at_any_size(tmp_path):
    x = pictures(16, 7, 8)
    block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1), norm(), nn.ReLU(), nn.Conv2d(8, 8, 1), norm())
    network = nn.Sequential(nn.Conv2d(8, 8, 1), Residual(block), nn.Conv2d(8, 3, 1, 2))
    rows = nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 4, 3, padding=1, padding_mode="reflect"))
    model = Branches(
        {
            "odd": packed(nn.Conv2d(8, 5, (3, 2), (2, 1), (1, 2), (1, 2)), x),
            "network": packed(network, x, activation=nuq.APoTObserver),
            "rows": packed(rows, x, optimal(axis=0, level_bits=7), optimal(level_bits=8)),
            "no zero": packed(
                nn.Sequential(nn.ReLU(), nn.Conv2d(8, 4, 3, padding=1)),
                x - 1,
                nuq.APoTObserver,
                fixed(nuq.levels.uniform(8), signed=True),
            ),
            "wide": packed(nn.Linear(8, 4), x, fixed(torch.arange(-128, 128), axis=0)),
        }
    )
    assert model["odd"].activation_post_process.equalization.shift.any()
    shapes = ({0: "batch", 2: "height"},)
    exported = Exported(model, x[:2], tmp_path, dynamic_shapes=shapes, verbose=False)
    exported.assert_computes(model, pictures(3, 5, 8) - 1)
    assert exported.difference < 3e-6
    assert exported.kernels["QGemm"] == 7 + 2  # The wide table takes two.
    assert not {"Conv", "FusedConv", "BatchNormalization"} & set(exported.kernels)

    nibbles = [t for t in exported.graph.initializer if t.data_type == onnx.TensorProto.UINT4]
    assert len(nibbles) == 7 and len(nibbles[0].raw_data) == 5 * 8 * 3 * 2 // 2
    stored = torch.tensor(onnx.numpy_helper.to_array(nibbles[0]).astype("uint8"))
    assert torch.equal(stored, model["odd"].packed().codes())
    # Without VNNI, two products with codes of up to 255 must fit 16 bits.
    tensors = {t.name: onnx.numpy_helper.to_array(t) for t in exported.optimised.initializer}
    matrices = [tensors[n.input[3]] for n in exported.optimised.node if n.op_type == "QGemm"]
    assert all(abs(m.astype(int)).max() <= 64 for m in matrices if m.shape in ((5, 48), (4, 8)))


def test_layers_in_float_are_right_and_the_warning_says_how_to_mend_them(tmp_path):
    x = pictures(16, 6, 8)
    model = Branches(
        {
            "fitted": packed(nn.Conv2d(8, 4, 3), x, optimal(axis=0)),
            "uneven": packed(nn.Conv2d(8, 4, 3), x, activation=optimal(bits=8)),
            "groups": packed(nn.Conv2d(8, 4, 3), x, nuq.APoTObserver.with_args(group_size=16)),
            "tables": packed(nn.Conv2d(8, 4, 1), x, optimal(per_channel_levels=True)),
            "minima": packed(nn.Conv2d(8, 4, 2), x, fixed("q5_1")),
            "unrounded": packed(nn.Conv2d(8, 4, 3), x, activation=None),
            "transposed": packed(nn.ConvTranspose2d(8, 4, 3), x),
            "depthwise": packed(nn.Conv2d(8, 8, 3, padding=1, groups=8), x),
        }
    )
    with pytest.warns(UserWarning, match="will run in float") as caught:
        exported = Exported(model, x[:2], tmp_path, opset_version=18, verbose=False, verify=False)
    (message,) = (str(w.message) for w in caught if w.filename == __file__)
    lines = dict(line[2:].split(", because ") for line in message.splitlines()[1:])
    remedies = {
        "'fitted'": "level_bits=7",
        "'uneven'": "levels=torch.arange(256)",
        "'groups', 'minima'": "without group_size",
        "'tables'": "per_channel_levels",
        "'unrounded'": "an activation observer",
        "'transposed'": "neither transposed",
    }
    assert lines.keys() == remedies.keys() and exported.difference is None
    assert all(words in lines[names] for names, words in remedies.items())
    exported.assert_computes(model, pictures(2, 6, 8))
    assert not {"Gather", "DequantizeLinear"} & set(exported.kernels)  # All is decoded on loading.


def test_every_table_rounds_as_in_pytorch(tmp_path):
    tables = {
        "uniform": (nuq.levels.uniform(3), 0.5),
        "flipped": (torch.arange(-8.0, 8.0), -0.3),
        "above zero": (torch.arange(3.0, 9.0), 0.3),
        "apot": (nuq.levels.apot(4), 2.5),
        "flipped apot": (nuq.levels.apot(4, signed=False), -2.5),
        "tie at zero": (torch.tensor([-7.0, -1, 1, 2]), 0.4),
        "crowded": (nuq.levels.apot(8), 3.0),
        "nf4": (nuq.levels.nf4(), -2.0),
    }
    x = torch.randn(4, 200) * 2
    x[0, :3] = torch.tensor([0, 1e30, -1e30])
    model = Branches(
        {k: nuq.nn.ActivationQuantizer(t, torch.tensor(s)) for k, (t, s) in tables.items()}
    )
    model["layer"] = packed(nn.Linear(200, 2), x[1:])
    Exported(model, x, tmp_path, verbose=False).assert_computes(model, x)


def test_a_model_that_rounds_its_outputs_and_sums_stays_in_integers(tmp_path, capsys):
    x, first = torch.randn(16, 3, 12, 12), norm(16)
    first.weight.data[0], first.bias.data[0] = 1e-20, 1  # A dead channel.
    block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), norm(16), nn.Identity(), nn.ReLU())
    layers = nn.Conv2d(3, 16, 3), first, nn.ReLU(), nn.MaxPool2d(2), Residual(block)
    mapping = ao.QConfigMapping().set_global(nuq.qconfig(APOT, ao.MinMaxObserver))
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 40)).eval()
    prepared = prepare_fx(model, mapping, (x,), backend_config=nuq.backend_config())
    prepared(x)
    exported = Exported(model := nuq.convert(prepared), x, tmp_path)
    assert [exported.kernels[k] for k in ("QLinearConv", "QLinearAdd", "QGemm")] == [2, 1, 1]
    (out,) = exported.session.run(None, {"x": x.numpy()})
    wanted = model(x).detach()
    error = float((torch.tensor(out) - wanted).norm() / wanted.norm())
    assert 0 < error < 0.01 and exported.difference == pytest.approx(error, rel=0.05)
    assert f"from the model: {exported.difference:.2g}" in capsys.readouterr().out


def test_without_a_runtime_the_file_is_still_written(tmp_path, monkeypatch):
    model = packed(nn.Linear(8, 2), x := torch.randn(16, 8))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(UserWarning, match="could not be verified.*pip install onnxruntime"):
        assert nuq.export_onnx(model, (x,), tmp_path / "model.onnx", verbose=False) is None
    onnx.checker.check_model(tmp_path / "model.onnx")


def test_a_chain_of_narrow_uniform_inputs_is_not_rounded_again(tmp_path):
    layers = nn.Conv2d(8, 16, 1), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.ReLU(), nn.Flatten()
    chain = nn.Sequential(*layers, nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 8), nn.Linear(8, 4))
    x, uint3 = torch.randn(8, 8, 4, 4), nuq.FixedLevelsObserver.with_args(levels=torch.arange(8))
    model = Branches({"chain": packed(chain, x, activation=uint3)})
    Exported(model, x, tmp_path, verbose=False).assert_computes(model, x)
