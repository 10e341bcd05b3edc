"""Core ML packages, read back from the disk. Only macOS can run one."""

import copy

import coremltools
import mlpackage
import pytest
import torch
import torch.ao.quantization as ao
from helpers import relative_error, train
from torch import nn

import nuq_observers as nuq

pytestmark = pytest.mark.filterwarnings("ignore:Implicitly cleaning up")  # Within coremltools.
EXACT = {"compute_precision": coremltools.precision.FLOAT32}
optimal, fixed = nuq.OptimalObserver.with_args, nuq.FixedLevelsObserver.with_args


def quantized(model, observers, batches=None, **options):
    mapping = ao.QConfigMapping()
    for name, observer in observers.items():
        mapping.set_module_name(name, nuq.qconfig(observer))
    return nuq.quantize_model(model.eval(), mapping, batches, progress=False, **options)


def test_the_package_has_our_codes_tables_and_scales(tmp_path):
    layers = {
        optimal(bits=4, axis=0): nn.Conv2d(3, 8, 3),
        optimal(bits=5, per_channel_levels=True): nn.Conv2d(8, 8, 3, groups=2, padding=1),
        nuq.APoTObserver.with_args(): nn.Conv2d(8, 8, 1, bias=False),
        optimal(bits=2, group_size=18): nn.Conv2d(8, 4, 3),
        optimal(bits=3, per_channel_levels=True): nn.ConvTranspose2d(4, 6, 2, groups=2),
        fixed(levels=nuq.levels.uniform(7), group_size=8): nn.ConvTranspose2d(6, 2, 2),
        None: nn.Flatten(),
        fixed(levels="nvfp4"): nn.Linear(32, 32),
        fixed(levels="q8_0"): nn.Linear(32, 16),
        optimal(bits=1, axis=0): nn.Linear(16, 4),
    }
    model, x = nn.Sequential(*layers.values()), torch.randn(2, 3, 6, 6)
    model[0].weight.data[2] = 0  # Its scale is zero, so no search could find its codes again.
    model = quantized(model, {str(i): own for i, own in enumerate(layers) if own})
    before = copy.deepcopy(model.state_dict())
    nuq.export_coreml(model, x, path := tmp_path / "model.mlpackage", **EXACT)
    program, packed = mlpackage.read(path), [m for m in model if isinstance(m, nuq.nn.PackedLayer)]
    found = mlpackage.weights(program)
    assert [own.bits for own in found] == [4, 6, 4, 2, 3, 8, 4, 8, 1]
    for own, layer in zip(found, packed, strict=True):
        assert own.values.equal(layer.weight)
        assert own.codes.equal(layer.weight_packed.view.from_matrix(layer.packed().codes()))
    assert relative_error(mlpackage.run(program, x), model(x)) < 1e-5
    assert all(value.equal(model.state_dict()[key]) for key, value in before.items())


def test_float16_rounds_only_tables_and_scales(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3))
    model[3].weight.data /= 30  # Under levels of up to 127, float16 would lose these scales.
    mapping = ao.QConfigMapping().set_global(nuq.qconfig(nuq.APoTObserver.with_args(axis=0)))
    mapping.set_module_name("3", nuq.qconfig(fixed(levels=torch.arange(-7, 8) * 18, axis=0)))
    x = torch.randn(4, 3, 5, 5)
    model = nuq.convert(train(nuq.prepare_qat(model, mapping), [x], 1e-6)).train()
    path = tmp_path / "model.mlpackage"
    path.mkdir()
    (path / "Manifest.json").write_text("an older package")
    nuq.export_coreml(model, {"input": x}, path)
    for own, layer in zip(mlpackage.weights(mlpackage.read(path)), model[::3], strict=True):
        assert own.values.dtype is torch.float16
        assert own.codes.flatten(1).equal(layer.packed().codes())
        torch.testing.assert_close(own.values.float(), layer.weight, rtol=3 * 2**-11, atol=1e-7)
    size = sum(file.stat().st_size for file in path.rglob("weight.bin"))
    assert size < 0.6 * sum(layer.weight.numel() for layer in model[::3])
    assert model.training and [entry.name for entry in tmp_path.iterdir()] == [path.name]


def test_an_embedding_and_the_best_recipe_in_bfloat16_for_ios_18(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 260), nn.ReLU(), nn.Linear(260, 256))
    x, observers = torch.randint(9, (8, 4)), dict.fromkeys("013", optimal(axis=0))
    model = quantized(model.bfloat16(), observers, [x], rotate=True, column_scales=True)
    older = {"minimum_deployment_target": coremltools.target.iOS18}
    nuq.export_coreml(model, x, path := tmp_path / "model.mlpackage", **EXACT, **older)
    assert len(mlpackage.weights(program := mlpackage.read(path))) == 3
    assert model[1].bias.dtype is torch.bfloat16 and model[3].weight_packed.rotation_width == 4
    assert relative_error(mlpackage.run(program, x), model.float()(x)) < 1e-5


def test_refusals_leave_the_disk_alone(tmp_path):
    layer, x, path = nn.Sequential(nn.Linear(32, 4)), torch.randn(8, 32), tmp_path / "a.mlpackage"
    good, both = quantized(layer, {"0": optimal()}), nuq.qconfig(optimal(), optimal())
    for cause, model in {
        "no packed layer": layer,
        "quantized activation": nuq.quantize_model(layer, both, [x], progress=False),
        "'0': its format has minima": quantized(layer, {"0": fixed(levels="q5_1")}),
        "groups of 24": quantized(layer, {"0": optimal(group_size=24)}),
        "groups of 4 ": quantized(nn.Conv1d(4, 4, 3), {"": optimal(group_size=4)}),
        "its columns": quantized(layer, {"0": optimal(axis=1)}),
        "recurrent": quantized(nn.GRU(4, 4), {"": optimal()}),
        "meta device": copy.deepcopy(good).to("meta"),
    }.items():
        with pytest.raises(ValueError, match=cause):
            nuq.export_coreml(model, x, path)
    with pytest.raises(ValueError, match=r"must end in \.mlpackage"):
        nuq.export_coreml(good, x, tmp_path / "a.mlmodel")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        nuq.export_coreml(good, x, tmp_path / "nowhere" / path.name)
    assert not list(tmp_path.iterdir())
    path.write_text("mine")
    with pytest.raises(FileExistsError, match="no Core ML package"):
        nuq.export_coreml(good, x, path)
    assert path.read_text() == "mine"
