"""Models that are read one block at a time, and written as shards."""

import json
import resource
import shutil
import signal
from pathlib import Path

import pytest
import tiny
import torch
from helpers import assert_same_bits, optimal, relative_error, run_python, torchrun

import nuq_observers as nuq
from nuq_observers.calibrate import solver
from nuq_observers.model import weights
from nuq_observers.nn import offload
from nuq_observers.storage import files, shards

CONFIG = nuq.hf.NuqConfig(4, 32)
AS_CONFIG = {"skip": "lm_head", "column_scales": True}
with_and_without_data = pytest.mark.parametrize("count", [0, 2])


@pytest.fixture
def source(tmp_path):
    return tiny.saved(tmp_path / "float", num_hidden_layers=3, tie_word_embeddings=True)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def to_folder(source, folder, count=0, config=CONFIG, **options):
    batches = tiny.batches(count) or None
    nuq.hf.quantize_to_folder(source, folder, config, batches, progress=False, **options)
    return folder


def in_memory(source, count=0, **options):
    config = nuq.hf.NuqConfig(4, 32, calibration=tiny.batches(count) or None)
    return tiny.Auto.from_pretrained(source, quantization_config=config, **options)


def interrupted(source, folder, monkeypatch, count=0, blocks=2):
    write = files.write

    def failing(path, *others):
        if path.name == f"packed-{blocks + 1:05}.safetensors":
            raise KeyboardInterrupt
        write(path, *others)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "write", failing)
        to_folder(source, folder, count)
    return folder


@with_and_without_data
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_folder_holds_the_model_of_the_in_memory_path(architecture, count, dtype, tmp_path):
    before = contents(source := tiny.saved(tmp_path / "float", architecture, dtype=dtype))
    folder = to_folder(source, tmp_path / "packed", count)
    model, info = tiny.Auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()) and contents(source) == before
    assert_same_bits(tiny.logits(model), tiny.logits(in_memory(source, count)))
    assert not any(name.startswith(".") for name in contents(folder))


@with_and_without_data
def test_at_most_two_blocks_are_in_memory(count, tmp_path, monkeypatch):
    source, fetch = tiny.saved(tmp_path / "float", num_hidden_layers=6), offload.Weights.fetch
    storages, most = [], 0

    def watching(*arguments):
        nonlocal most
        if (tensor := fetch(*arguments)).shape == (64, 96):  # Each block has one of these.
            storages.append(
                torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage())
            )
            most = max(most, sum(not storage.expired() for storage in storages))
        return tensor

    monkeypatch.setattr(offload.Weights, "fetch", watching)
    to_folder(source, tmp_path / "packed", count)
    assert len(storages) >= 6 and most <= 2


@with_and_without_data
def test_a_resumed_run_gives_the_same_files(source, count, tmp_path, monkeypatch):
    folder = interrupted(source, tmp_path / "resumed", monkeypatch, count)
    with pytest.raises((OSError, ValueError)):
        tiny.Auto.from_pretrained(folder)
    expected, fits = contents(to_folder(source, tmp_path / "whole", count)), []
    module, name = (solver, "pack_weight") if count else (weights, "pack_fitted")
    pack = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: fits.append(1) or pack(*given))
    assert contents(to_folder(source, folder, count)) == expected
    assert len(fits) == 7


def test_a_mismatched_resume_is_refused_and_loses_nothing(source, tmp_path, monkeypatch):
    before = contents(folder := interrupted(source, tmp_path / "packed", monkeypatch, 2))
    other = tiny.saved(tmp_path / "other", num_hidden_layers=3, tie_word_embeddings=True)
    for cause, model, options in (
        ("float model", other, {"count": 2}),
        ("calibration batches", source, {"count": 3}),
        ("qconfig", source, {"count": 2, "config": nuq.hf.NuqConfig(3, 32)}),
        ("layers", source, {"count": 2, "skip": "*.q_proj"}),
        ("rotate", source, {"count": 2, "rotate": True}),
    ):
        with pytest.raises(ValueError, match=f"cannot resume .* differs in .*{cause}"):
            to_folder(model, folder, **options)
        assert contents(folder) == before


def test_a_resume_names_the_setting_that_changed(source, tmp_path, monkeypatch):
    before = contents(folder := interrupted(source, tmp_path / "packed", monkeypatch, 2))
    moved = shutil.copytree(source, tmp_path / "moved")
    settings = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    with pytest.raises(ValueError, match=f"differs in its .*rms_norm_eps.* delete {folder}"):
        to_folder(source, folder, 2)
    model = tiny.Auto.from_pretrained(moved)
    model.model.layers[0].input_layernorm.variance_epsilon = 0.1
    with pytest.raises(ValueError, match="differs in its modules"):
        to_folder(model, folder, 2)
    assert contents(folder) == before
    model = tiny.Auto.from_pretrained(moved)
    expected = contents(to_folder(moved, tmp_path / "whole", 2))
    assert contents(to_folder(model, folder, 2)) == expected


def after_the_first_block(monkeypatch, action):
    write, actions = files.write, [action]

    def writing(path, *others):
        write(path, *others)
        if path.name.startswith("packed-") and actions:
            actions.pop()()

    monkeypatch.setattr(files, "write", writing)


def test_a_second_run_on_a_folder_is_refused(source, tmp_path, monkeypatch):
    expected, folder = contents(to_folder(source, tmp_path / "whole", 2)), tmp_path / "packed"

    def second():
        with pytest.raises(OSError, match="another run is writing"):
            to_folder(source, folder, 2)

    after_the_first_block(monkeypatch, second)
    assert contents(to_folder(source, folder, 2)) == expected


def test_a_run_stops_when_another_has_taken_its_folder(source, tmp_path, monkeypatch):
    other, folder = interrupted(source, tmp_path / "other", monkeypatch, 3), tmp_path / "packed"

    def swap():
        shutil.rmtree(folder)
        shutil.copytree(other, folder)

    after_the_first_block(monkeypatch, swap)
    with pytest.raises(ValueError, match="another run"):
        to_folder(source, folder, 2)
    assert contents(folder) == contents(other)


@pytest.mark.parametrize("is_running", [False, True])
def test_a_block_of_another_run_is_never_taken(source, is_running, tmp_path, monkeypatch):
    other, folder = interrupted(source, tmp_path / "other", monkeypatch, 3), tmp_path / "packed"

    def copy():
        shutil.copy(other / "packed-00001.safetensors", folder)

    if is_running:
        after_the_first_block(monkeypatch, copy)
    else:
        interrupted(source, folder, monkeypatch, 2)
        copy()
    with pytest.raises(ValueError, match="packed-00001.* another run.*Delete it"):
        to_folder(source, folder, 2)


def test_what_killed_ranks_had_offloaded_is_cleared(source, tmp_path):
    (left := tmp_path / "packed" / ".nuq-offload-1").mkdir(parents=True)
    (left / "experts.safetensors").touch()
    assert not list(to_folder(source, tmp_path / "packed").glob(".*"))


def test_an_unfinished_folder_of_release_0_2_gets_its_reasons(tmp_path):
    shutil.unpack_archive(Path(tiny.__file__).with_name("data") / "unfinished-v1.zip", tmp_path)
    batches = [{"input_ids": torch.arange(64).view(2, 32)}]
    arguments = tmp_path / "float", tmp_path / "packed", nuq.hf.NuqConfig(4, 8), batches
    nuq.hf.quantize_to_folder(*arguments, progress=False)
    first, second = tiny.Auto.from_pretrained(tmp_path / "packed").model.layers
    assert first.mlp.up_proj.weight_packed.history == second.mlp.up_proj.weight_packed.history


def test_an_unfinished_folder_of_release_0_2_refuses_other_options(source, tmp_path, monkeypatch):
    folder = interrupted(source, tmp_path / "packed", monkeypatch, 2)
    job = shards.unfinished_job(folder) | {"version": 1}
    del job["inputs"]["recipe"], job["inputs"][shards.REQUIRED]
    job["inputs"]["error_feedback or rotate"] = [True, True]
    job["inputs"]["column_scales or recipe"] = [True, None]
    files.write(folder / shards.JOB, {}, {"nuq_observers_part": json.dumps(job)})
    with pytest.raises(ValueError, match="differs in its rotate or column_scales"):
        to_folder(source, folder, 2, recipe="best")
    with pytest.raises(ValueError, match="differs in its calibration batches"):
        to_folder(source, folder)
    to_folder(source, folder, 2, rotate=True, column_scales=True)


@pytest.mark.parametrize("wrong", [{"memory_budget": 0}, {"recipe": "good"}, {"rotate": "yes"}])
def test_a_wrong_option_fails_before_the_model_is_opened(wrong, tmp_path):
    with pytest.raises(ValueError, match=f"{min(wrong)} must be"):
        to_folder(tmp_path, tmp_path / "packed", **wrong)


def test_a_damaged_block_is_named_and_can_be_redone(source, tmp_path, monkeypatch):
    folder = interrupted(source, tmp_path / "packed", monkeypatch, 2)
    block = folder / "packed-00001.safetensors"
    block.write_bytes(block.read_bytes()[:-9])
    with pytest.raises(ValueError, match="packed-00001.* cut off.*Delete it"):
        to_folder(source, folder, 2)
    block.unlink()
    assert contents(to_folder(source, folder, 2)) == contents(to_folder(source, tmp_path / "b", 2))


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_missing_or_cut_off_shard_is_named(source, is_packed, tmp_path):
    folder = to_folder(source, tmp_path / "packed") if is_packed else source
    shard = sorted(folder.glob("*.safetensors"))[1]

    def read():
        tiny.Auto.from_pretrained(folder) if is_packed else to_folder(folder, tmp_path / "new")

    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{shard.name}: it is cut off"):
        read()
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        read()
    assert not (tmp_path / "new").exists()


def test_a_full_disk_keeps_the_finished_blocks(tmp_path):
    source = tiny.saved(tmp_path / "float", vocab_size=512)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # The embeddings exceed it.
    try:
        with pytest.raises(OSError, match="too large.*Finished blocks are kept"):
            to_folder(source, tmp_path / "packed")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert len(list((tmp_path / "packed").glob("packed-*"))) == 2
    resumed, whole = (contents(to_folder(source, tmp_path / name)) for name in ("packed", "whole"))
    assert resumed == whole


def test_no_folder_with_other_files_is_written_to(source, tmp_path):
    before, finished = contents(source), to_folder(source, tmp_path / "packed")
    for folder in (source, finished):
        with pytest.raises(FileExistsError, match="not empty"):
            to_folder(source, folder)
    with pytest.raises(ValueError, match="quantized already"):
        to_folder(finished, tmp_path / "twice")
    assert contents(source) == before


def test_a_qconfig_with_activations_and_rotation(source, tmp_path):
    qconfig, options = nuq.qconfig(optimal(axis=0), optimal(bits=8)), {"skip": "lm_head"}
    folder = to_folder(source, tmp_path / "packed", 2, qconfig, rotate=True, **options)
    plain = tiny.Auto.from_pretrained(source)
    expected = nuq.quantize_model(plain, qconfig, tiny.batches(2), rotate=True, **options)
    assert_same_bits(tiny.logits(tiny.Auto.from_pretrained(folder)), tiny.logits(expected))


def test_an_accelerate_that_mixes_up_offloaded_weights_is_refused(source, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.14.0")
    with pytest.raises(ImportError, match="accelerate>=1.15"):
        to_folder(source, tmp_path / "packed")


def test_a_model_without_values_is_refused(tmp_path):
    with pytest.raises(ValueError, match="embed_tokens.weight is on the meta device"):
        to_folder(tiny.model().to("meta"), tmp_path / "packed")
    assert not list(tmp_path.iterdir())


@with_and_without_data
def test_a_model_with_one_block_on_the_disk(source, count, tmp_path):
    places = dict.fromkeys(
        ["lm_head", *(f"model.{n}" for n in ("embed_tokens", "norm", "rotary_emb"))], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk", "model.layers.2": "cpu"}
    options = {"device_map": places, "offload_folder": tmp_path / "offload"}
    model, expected = tiny.Auto.from_pretrained(source, **options), in_memory(source, count)
    before, batches = tiny.logits(model), tiny.batches(count) or None
    qconfig = nuq.qconfig(optimal(group_size=32))
    results = [
        nuq.quantize_model(model, qconfig, batches, **AS_CONFIG, progress=False),
        tiny.Auto.from_pretrained(to_folder(model, tmp_path / "packed", count)),
        in_memory(source, count, **options),
    ]
    assert_same_bits(tiny.logits(model), before)
    report = nuq.report(model, results[0], batches)
    whole = nuq.report(tiny.Auto.from_pretrained(source), expected, batches)
    unknown = dict.fromkeys(["sensitivity", "weight_sensitivity", "input_sensitivity"])
    assert report == [row | unknown for row in whole]
    assert ("model is offloaded" in str(report)) == bool(batches)
    results.append(nuq.quantize_model(model, qconfig, batches, **AS_CONFIG, inplace=True))
    for number, result in enumerate(results):
        result.save_pretrained(tmp_path / str(number))
        for each in (result, tiny.Auto.from_pretrained(tmp_path / str(number))):
            assert_same_bits(tiny.logits(each), tiny.logits(expected))


def test_the_device_of_the_work_changes_nothing(source):
    model, qconfig = tiny.Auto.from_pretrained(source), nuq.qconfig(optimal(group_size=32))
    result = nuq.quantize_model(model, qconfig, tiny.batches(2), **AS_CONFIG, device="cpu")
    assert_same_bits(tiny.logits(result), tiny.logits(in_memory(source, 2)))
    with pytest.raises(ValueError, match="cannot work on device='gpu'"):
        nuq.quantize_model(model, qconfig, device="gpu")


def test_under_torchrun_the_ranks_divide_the_batches(tmp_path):
    source = tiny.saved(tmp_path / "float", "mixtral")
    printed = torchrun(Path(__file__).with_name("folder_job.py"), source, tmp_path / "packed")
    assert sorted(printed.split()) == ["0:0,2,4", "1:1,3"]
    for way in ("alone", "local", "shared"):
        assert (tmp_path / f"packed-{way}" / "config.json").exists()
    plain = tiny.Auto.from_pretrained(source)
    shared, alone, part = (
        model.model.layers[0].self_attn.q_proj.weight
        for model in (
            tiny.Auto.from_pretrained(tmp_path / "packed"),
            in_memory(source, 5),
            in_memory(source, 3),
        )
    )
    # The sums are taken in another order, which may change a code here and there.
    assert relative_error(shared, alone) < 0.2 * relative_error(part, alone)
    assert relative_error(shared, plain.model.layers[0].self_attn.q_proj.weight) < 0.05


def test_the_index_lists_every_tensor(source, tmp_path):
    folder = to_folder(source, tmp_path / "packed")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {path.name for path in folder.glob("*.safetensors")}
    code = """
import sys, transformers
try: transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
except RuntimeError: print("refused")
"""
    assert run_python(code, folder).stdout.strip() == "refused"
