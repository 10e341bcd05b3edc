"""What every later release keeps: the public names with their signatures, and the stored formats.

A line leaves data/api.txt only with its step in docs/upgrading.md. No file beside it may go.
"""

import gzip
import inspect
import io
import pickletools
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
from helpers import (
    Experts,
    assert_same_bits,
    first_output,
    mlp,
    optimal,
    relative_error,
    run_python,
    train,
)

import nuq_observers as nuq
from nuq_observers import bfp, compress, hf
from nuq_observers.adapters.hf import sampling

DATA = Path(__file__).parent / "data"
SUBMODULES = "levels", "nn", "plot", "compress", "bfp", "compat", "pt2e", "hf", "integer"
SUBMODULES += ("gguf",)
NO_PUBLIC_CONSTRUCTOR = "integer.IntegerModel", "integer.PreparedModel"


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", str(inspect.Signature(bare)))


def describe(name, value):
    if inspect.isfunction(value):
        yield name + signature(value)
    elif not inspect.isclass(value):
        yield name + f" = {value}" * (type(value) is tuple)
    else:
        ours = [cls for cls in value.__mro__ if cls.__module__.startswith("nuq_observers")]
        constructors = [vars(cls)["__init__"] for cls in ours if "__init__" in vars(cls)]
        constructors = [] if name in NO_PUBLIC_CONSTRUCTOR else constructors
        yield name + " over ".join(map(signature, constructors))
        for key in sorted({key for cls in ours for key in vars(cls) if not key.startswith("_")}):
            member = getattr(value, key)
            yield f"{name}.{key}" + (signature(member) if inspect.isroutine(member) else "")


def public_api():
    for prefix, module in {"": nuq, **{f"{n}.": getattr(nuq, n) for n in SUBMODULES}}.items():
        for name in sorted(module.__all__):
            yield from describe(prefix + name, getattr(module, name))
    for name in compress.METHODS:
        compressor = compress.create(name)
        extra = sorted(
            key for key in set(dir(compressor)) - set(dir(compress.Compressor)) if key[0] != "_"
        )
        yield f"{compressor!r}: {', '.join(extra)}"


def test_the_public_names_and_signatures():
    assert list(public_api()) == (DATA / "api.txt").read_text().splitlines()


def test_checkpoints_and_observer_state_of_version_1():
    expected = safetensors.torch.load_file(DATA / "expected-v1.safetensors")
    model = nuq.load(mlp(), DATA / "model-v1.safetensors")
    assert_same_bits(model[0].weight, expected["weight"])
    qconfig = nuq.qconfig(nuq.APoTObserver.with_args(group_size=8), nuq.OptimalObserver)
    training = nuq.prepare_qat(mlp(), qconfig).eval()
    training.load_state_dict(safetensors.torch.load_file(DATA / "training-v1.safetensors"))
    for each in (model, training):
        torch.testing.assert_close(each(expected["input"]), expected["output"])


def test_a_checkpoint_with_experts_of_version_2():
    model = nuq.load(plain := Experts(8, 4), DATA / "experts-v2.safetensors")
    expected = safetensors.torch.load_file(DATA / "expected-v2.safetensors")
    assert_same_bits(model.down_proj, expected["down_proj"])
    torch.testing.assert_close(model(expected["input"]), expected["output"])
    assert "never reached" in nuq.report(plain, model)[0]["note"]


def test_a_checkpoint_with_column_scales_of_version_2():
    model = nuq.load(mlp(), DATA / "columns-v2.safetensors")
    expected = safetensors.torch.load_file(DATA / "columns-expected-v2.safetensors")
    assert_same_bits(model[0].weight, expected["weight"])
    torch.testing.assert_close(model(expected["input"]), expected["output"])


def test_a_checkpoint_with_integer_scales_minima_and_steps_of_version_3():
    plain = torch.nn.Sequential(*map(torch.nn.Linear, (256, 4, 256), (4, 256, 2)))
    model = nuq.load(plain, DATA / "model-v3.safetensors")
    expected = safetensors.torch.load_file(DATA / "expected-v3.safetensors")
    assert_same_bits(model[0].weight, expected["weight"])
    torch.testing.assert_close(model(expected["input"]), expected["output"])
    record = nuq.report(plain, model)[0]
    assert record["steps"] == ["calibration", "GPTQ"] and "rotation" in record["left_out"]


@pytest.fixture
def equalized():
    """A float model, and the state, an input and the output of its trained copy."""
    nn, stored = torch.nn, gzip.decompress((DATA / "training-v3.safetensors.gz").read_bytes())
    plain = nn.Sequential(nn.Conv1d(4, 3, 3, padding=1), nn.Flatten(), nn.Linear(6, 2))
    state = safetensors.torch.load(stored)
    return plain, state, state.pop("input"), state.pop("output")


def test_a_checkpoint_with_evened_out_channels_of_version_3(equalized):
    plain, _, x, expected = equalized
    model = nuq.load(plain, DATA / "equalized-v3.safetensors")
    torch.testing.assert_close(model(x), expected)
    stored = safetensors.torch.load_file(DATA / "equalized-v3.safetensors")
    levels, size, scale, shift, bias = (  # As docs/format.md says.
        stored[f"0.activation_post_process.{name}"][..., None]
        for name in ("levels", "scale", "channel_scale", "channel_shift", "bias")
    )
    grid = (levels * size).flatten()
    rounded = grid[(((x - shift) / scale)[..., None] - grid).abs().argmin(-1)]
    product = torch.conv1d(rounded + shift / scale, model[0].weight, stored["0.bias"], padding=1)
    torch.testing.assert_close(model[0](x), product + bias)


def test_observer_state_of_version_3(equalized):
    plain, state, x, expected = equalized
    model = nuq.prepare_qat(plain, nuq.qconfig(optimal(axis=0), optimal())).eval()
    model.load_state_dict(state)
    for each in (nuq.convert(model), model):
        torch.testing.assert_close(each(x), expected)
    for name in ("channel_units", "channel_moments"):
        key = f"0.activation_post_process.activation_post_process.{name}"
        assert_same_bits(model.state_dict()[key], state[key])


@pytest.mark.parametrize("file", ["folder-v1", "folder-v2", "folder-v3"])
def test_a_folder_of_transformers(file, tmp_path):
    """The first is from save_pretrained. The others are in shards, and have column scales."""
    shutil.unpack_archive(DATA / f"{file}.zip", tmp_path)
    model = tiny.Auto.from_pretrained(tmp_path / "packed", dtype=torch.float32)
    expected = safetensors.torch.load_file(tmp_path / "expected.safetensors")
    assert_same_bits(model.model.layers[1].mlp.up_proj.weight, expected["weight"])
    torch.testing.assert_close(tiny.logits(model)[0, -2:], expected["logits"])


@pytest.mark.parametrize(
    ("file", "data"),
    [
        ("unfinished-v1", [{"input_ids": torch.arange(64).view(2, 32)}]),
        ("unfinished-v2", "sampled"),
    ],
)
def test_an_unfinished_folder_resumes(file, data, tmp_path, monkeypatch):
    shutil.unpack_archive(DATA / f"{file}.zip", tmp_path)
    source, folder = tmp_path / "float", tmp_path / "packed"
    done = (first := folder / "packed-00001.safetensors").stat().st_ino, first.read_bytes()
    monkeypatch.delattr(sampling.Request, "sample")  # The folder holds its text.
    hf.quantize_to_folder(source, folder, hf.NuqConfig(4, 8), data, progress=False)
    assert (first.stat().st_ino, first.read_bytes()) == done
    logits = (tiny.logits(tiny.Auto.from_pretrained(each)) for each in (folder, source))
    assert 0 < relative_error(*logits) < 0.02


def test_an_integer_model_of_version_1(tmp_path):
    model = nuq.integer.IntegerModel.load(DATA / "integer-v1.safetensors")
    expected = safetensors.torch.load_file(DATA / "integer-expected-v1.safetensors")
    model.save(tmp_path / "again")
    with gzip.open(DATA / "integer-pickled-v1.pt.gz") as file:
        pickled = torch.load(file, weights_only=False)
    for each in model, pickled, nuq.integer.IntegerModel.load(tmp_path / "again"):
        assert each(expected["input"]).equal(expected["output"])


def test_an_integer_model_of_version_2():
    model = nuq.integer.IntegerModel.load(DATA / "integer-v2.safetensors")
    expected = safetensors.torch.load_file(DATA / "integer-expected-v2.safetensors")
    outputs = model.run(*(expected[f"input{n}"] for n in range(len(model.input_shape))))
    assert all(codes.equal(expected[f"output{n}"]) for n, codes in enumerate(outputs))


LEARNED = nuq.FakeQuantize.with_args(learn_scale=True, learn_levels=True)
TABLES = optimal(per_channel_levels=True, bits=2)
TRAINED = {
    "learned": nuq.qconfig(LEARNED.with_args(axis=0), LEARNED),
    "tables": nuq.qconfig(TABLES, TABLES.with_args(axis=-1)),
}


@pytest.mark.parametrize("file", ["learned-v1", "learned-v2"])
@pytest.mark.parametrize("name", TRAINED)
def test_training_goes_on_from_stored_state(file, name):
    saved = safetensors.torch.load(gzip.decompress((DATA / f"{file}.safetensors.gz").read_bytes()))
    state = {k.removeprefix(f"{name}/"): t for k, t in saved.items() if k.startswith(name)}
    x, expected = saved["input"], state.pop("output")
    model, again = (nuq.prepare_qat(mlp(4), TRAINED[name]).eval() for _ in range(2))
    model.load_state_dict(state)
    again.load_state_dict(model.state_dict())
    for each in (nuq.convert(model), model, again):
        torch.testing.assert_close(each(x), expected)
    first, second = (train(each.train(), [x] * 4).eval()(x) for each in (model, again))
    assert first.equal(second) and not first.equal(expected)


def test_a_qat_model_pickled_whole_under_version_1():
    model, x, expected = torch.load(DATA / "pickled-v1.pt", weights_only=False)
    for each in (nuq.convert(model), model, model):
        torch.testing.assert_close(each(x), expected)
    trained = train(model.train(), [x] * 4).eval()
    assert_same_bits(nuq.convert(trained)(x), trained(x))


@pytest.mark.parametrize("version", [2, 3])
def test_models_pickled_whole(version):
    with gzip.open(DATA / f"pickled-v{version}.pt.gz") as file:
        model, converted, x, expected = torch.load(file, weights_only=False)
    for each in (converted, nuq.convert(model), model):
        torch.testing.assert_close(each(x), expected)
    trained = train(model.train(), [x] * 4).eval()
    assert_same_bits(nuq.convert(trained)(x), trained(x))


@pytest.fixture(scope="module")
def released():
    with gzip.open(DATA / "pickled-kinds-v2.pt.gz") as file:
        return torch.load(file, weights_only=False)


def pickled_again(item):
    """The copy, and the modules of ours that its pickle names."""
    torch.save(item, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        codes = pickletools.genops(archive.read("archive/data.pkl"))
        modules = {name.split()[0] for code, name, _ in codes if code.name == "GLOBAL"}
    copy = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return copy, {module for module in modules if module.startswith("nuq_observers")}


@pytest.mark.filterwarnings("ignore:.*TypedStorage")
def test_each_kind_of_model_from_0_2_opens_and_is_then_pickled_by_public_names(released):
    documented = {"nuq_observers", *(f"nuq_observers.{name}" for name in SUBMODULES)}
    for name, (model, x, expected) in released[0].items():
        again, modules = pickled_again(model)
        assert modules <= documented, name
        for each in (model, again):
            torch.testing.assert_close(first_output(each(x)), expected, msg=name)
    for name in ("prepared for PTQ", "torch.ao's QAT", "experts in QAT", "compat"):
        (model, x, _), (again, _) = released[0][name], pickled_again(released[0][name][0])
        assert_same_bits(nuq.convert(again)(x), nuq.convert(model)(x))
    history = released[0]["best recipe"][0][0].weight_packed.history
    assert history.method == "Optimal, output-aware, column scales, rotated"
    assert len(history.steps) == 5


def test_other_objects_from_0_2_open(released):
    others = released[1]
    packed, values = others["packed"]
    assert_same_bits(packed.dequantize(), values)
    assert_same_bits(pickled_again(packed)[0].dequantize(), values)
    assert pickled_again((packed, others["qconfig"], others["report"]))[1] == {"nuq_observers"}
    assert "2 of 2 layers" in str(others["report"])
    others["optimizer"].step()
    assert others["hook"].state_dict()["compressor"]["name"] == "alq"
    with pytest.warns(UserWarning, match="trains in float"):
        others["untrained"](torch.randn(2, 16))


def test_older_pickles_open_before_the_package_is_imported():
    code = """
import sys, torch
quantizer, config = torch.load(sys.argv[1], weights_only=False)
print(type(config).__module__, quantizer.quantization_config.group_size)
"""
    assert run_python(code, DATA / "pickled-hf-v2.pt").stdout.split() == ["nuq_observers.hf", "8"]


def test_rotated_weights_with_scales_of_8_bits_of_version_1():
    model = nuq.load(mlp(), DATA / "microscaling-v1.safetensors")
    expected = torch.load(DATA / "state-v1.pt", weights_only=True)["microscaling"]
    assert model[0].weight.equal(expected[0]) and model[2].weight.equal(expected[1])


def test_messages_and_compressor_state_of_version_1():
    saved = torch.load(DATA / "state-v1.pt", weights_only=True)
    for name, (state, data, expected) in saved["compressors"].items():
        compressor = compress.create(name, **state["options"])
        compressor.load_state_dict(state)
        assert repr(compressor.state_dict()) == repr(state)
        assert_same_bits(compressor.decompress(compress.Message.from_tensor(data)), expected)
    hook = compress.HookState(compress.create("top_k"))
    hook.load_state_dict(saved["hook"])
    assert hook.steps == 2 and repr(hook.state_dict()) == repr(saved["hook"])


def test_optimizer_state_of_version_1():
    state, before, after = torch.load(DATA / "state-v1.pt", weights_only=True)["optimizer"]
    weight = torch.nn.Parameter(before)
    optimizer, weight.grad = bfp.BFPSGD([weight], mant_bits=7), torch.ones_like(weight)
    optimizer.load_state_dict(state)
    optimizer.step()
    assert weight.equal(after)
