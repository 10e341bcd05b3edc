"""The folders that `nuq quantize` writes for vLLM."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import tiny
import torch
import writers

from nuq_observers.cli.models import load_saved
from nuq_observers.formats import scales
from nuq_observers.nn.packed import packed_weights
from nuq_observers.targets import compressed_tensors

pytest.importorskip("compressed_tensors")  # It needs Python 3.11.
pytestmark = pytest.mark.filterwarnings("default::UserWarning")
SHORT = "--text", "text.txt", "--tokens", 768
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@pytest.fixture(autouse=True)
def folder(command_folder):
    Path("text.txt").write_text(writers.TEXT[:6000], "utf-8")


@pytest.fixture
def run(run_for_json):
    return run_for_json


@pytest.fixture
def quantize(run, monkeypatch):
    """The command's result, with the float32 weights of the model that it measured."""
    weights, write = {}, compressed_tensors.Target.write

    def noting(target, model, *args):
        for path, layer in model.named_modules():
            for key, weight in packed_weights(layer).items():
                weights[f"{path}.{key}"] = weight.dequantize(torch.float32)
        write(target, model, *args)

    def quantizing(model, name, *more):
        model.save_pretrained("float")
        writers.tokenizer().save_pretrained("float")
        result = run("quantize", "float", "--out", "out", "--format", name, *SHORT, *more)
        return result | {"weights": weights}

    monkeypatch.setattr(compressed_tensors.Target, "write", noting)
    return quantizing


def small(architecture="llama", dtype=torch.bfloat16, **more):
    return writers.model(architecture, dtype, **{"num_hidden_layers": 1} | more)


def stored():
    description = json.loads(Path("out/config.json").read_text())["quantization_config"]
    return safetensors.torch.load_file("out/model.safetensors"), description


def in_transformers():
    model, info = tiny.Auto.from_pretrained("out", output_loading_info=True)
    assert not any(info.values())
    assert tiny.logits(model).isfinite().all()  # The first call decodes the weights.
    return model


def decoded(tensors, layer):
    """By the layout alone: the low bits come first."""
    data, scale = tensors[f"{layer}.weight_packed"], tensors[f"{layer}.weight_scale"]
    codes = torch.stack([data >> bit & 15 for bit in range(0, 8 * data.itemsize, 4)], 2).flatten(1)
    levels = codes - 8 if data.dtype is torch.int32 else torch.cat([E2M1, -E2M1])[codes.int()]
    scale = 2.0 ** (scale - 127.0) if scale.dtype is torch.uint8 else scale.float()
    scale = scale / tensors.get(f"{layer}.weight_global_scale", 1)
    return levels * scale.repeat_interleave(codes.shape[1] // scale.shape[1], 1)


@pytest.mark.parametrize(
    ("name", "dtype", "scale_dtype", "weights"),
    [
        ("w4a16", torch.bfloat16, torch.bfloat16, ("int", "group", 32)),
        ("nvfp4", torch.bfloat16, scales.E4M3, ("float", "tensor_group", 16)),
        ("mxfp4-ct", torch.float32, torch.uint8, ("float", "group", 32)),
    ],
)
def test_readers_get_our_very_weights(run, quantize, name, dtype, scale_dtype, weights):
    original = small("qwen2", dtype, tie_word_embeddings=name == "nvfp4")
    original.model.layers[0].mlp.up_proj.weight.data[3] = 0
    result, (tensors, description) = quantize(original, name), stored()
    model, exact = in_transformers(), load_saved(Path("out"), None)
    assert model.dtype is torch.bfloat16 and len(result["weights"]) == 7 and not result["said"]
    for key, value in original.state_dict().items():
        if (ours := result["weights"].get(key)) is not None:
            layer, value = key.removesuffix(".weight"), ours.bfloat16()
            assert decoded(tensors, layer).equal(ours)
            assert tensors[f"{layer}.weight_scale"].dtype is scale_dtype
        assert model.state_dict()[key].equal(value.bfloat16()), key
        assert exact.state_dict()[key].equal(value.float()), key
    assert ("lm_head.weight" in tensors) == (name != "nvfp4")

    # vLLM picks its kernel by these. Its compressed-tensors refuses keys that it does not know.
    (group,) = description["config_groups"].values()
    own = group["weights"]
    assert (own["type"], own["strategy"], own["group_size"]) == weights
    assert own["symmetric"] and own["num_bits"] == 4 and None not in own.values()
    assert group["targets"] == ["Linear"] and description["ignore"] == ["lm_head"]

    measured = run("evaluate", "float", "out", *SHORT)
    assert measured["kl"] == pytest.approx(result["kl"], rel=0.5) and not measured["said"]
    listed = run("inspect", "out")
    packed = {own["name"]: own for own in listed["layers"] if own["format"] == name}
    assert packed.keys() == result["weights"].keys() and listed["steps"] == result["steps"]
    assert listed["weights"] == original.num_parameters()
    for key, own in packed.items():
        assert own["code_counts"][own["levels"].index(0)] == (result["weights"][key] == 0).sum()


@pytest.mark.parametrize(("width", "group"), [(128, 128), (192, 64)])
def test_w4a16_takes_the_largest_groups_that_fit(run, width, group):
    writers.saved("float", hidden_size=128, head_dim=32, intermediate_size=width)
    plan = run("quantize", "float", "--out", "out", "--format", "w4a16", *SHORT, "--dry-run")
    packed = 2 * (3 * 128 * 128 + 3 * 128 * width)
    assert plan["bytes"] == plan["float_bytes"] - 4 * packed + packed * (4 + 16 / group) / 8
    assert plan["format"] == "w4a16" and plan["left_out"].keys() == {"column scales", "rotation"}


def test_layers_that_vllm_joins_share_a_global_scale(quantize, monkeypatch):
    model, moved, share = small(), {}, compressed_tensors.Target.share_global_scales
    block = model.model.layers[0]
    block.self_attn.v_proj.weight.data /= 37
    block.self_attn.v_proj.weight.data[5] /= 2000  # Too small beside the queries.
    block.self_attn.k_proj.weight.data.zero_()
    block.mlp.gate_proj.weight.data *= 5

    def noting(target, model):
        layers = {name: m for name, m in model.named_modules() if packed_weights(m)}
        before = {name: layer.weight.clone() for name, layer in layers.items()}
        share(target, model)
        for name, layer in layers.items():
            if rows := (layer.weight != before[name]).any(1).nonzero().flatten().tolist():
                moved[name] = rows

    monkeypatch.setattr(compressed_tensors.Target, "share_global_scales", noting)
    weights, (tensors, _) = quantize(model, "nvfp4")["weights"], stored()
    assert moved == {"model.layers.0.self_attn.v_proj": [5]}
    for team in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        layers = [f"model.layers.0.{name}_proj" for name in team]
        assert len({tensors[f"{layer}.weight_global_scale"].item() for layer in layers}) == 1
        for layer in layers:
            assert decoded(tensors, layer).equal(weights[f"{layer}.weight"])
            scale = tensors[f"{layer}.weight_scale"].float()
            assert ((scale == 0) | (scale >= 2**-6)).all()  # Marlin takes no others.


def test_experts_are_stored_one_by_one(quantize):
    model = small("mixtral", torch.float16, num_local_experts=2)
    weights, (tensors, description) = quantize(model, "w4a16")["weights"], stored()
    loaded = in_transformers().state_dict()
    assert all(loaded[key].equal(ours.half()) for key, ours in weights.items())
    up = weights["model.layers.0.mlp.experts.gate_up_proj"][1, 96:]
    assert decoded(tensors, layer := "model.layers.0.block_sparse_moe.experts.1.w3").equal(up)
    assert tensors[f"{layer}.weight_scale"].dtype is torch.float16
    assert "model.layers.0.block_sparse_moe.gate" in description["ignore"]


def test_a_layer_that_does_not_fit_stays_float_and_is_named(run, quantize):
    result = quantize(small("gpt_neox", intermediate_size=40), "w4a16", "--memory", 1)
    down = "gpt_neox.layers.0.mlp.dense_4h_to_h"
    assert down in result["said"] and "40 is no multiple of 32" in result["said"]
    assert result["block_by_block"] and {down, "embed_out"} <= set(stored()[1]["ignore"])
    loaded = in_transformers().state_dict()
    assert all(loaded[key].equal(ours.bfloat16()) for key, ours in result["weights"].items())

    again = "quantize", "float", "--out", "out", "--format", "nvfp4", *SHORT, "--dry-run"
    assert "pass --force" in run(*again, code=1) and run(*again, "--force")["format"] == "nvfp4"
    assert "compressed-tensors folder" in run("export", "out", "--out", "x.gguf", code=1)
    config = json.loads(Path("out/config.json").read_text())
    del config[compressed_tensors.STEPS_KEY]  # As if another tool had written it.
    config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8}
    Path("out/config.json").write_text(json.dumps(config))
    assert "only a folder with a model that nuq_observers" in run(*again, "--force", code=1)
    assert "has kv_cache_scheme" in run("evaluate", "float", "out", *SHORT, code=1)


@pytest.mark.parametrize(
    ("architecture", "options", "cause"),
    [
        ("gpt2", "out w4a16", "packs no Conv1D"),
        ("mixtral", "out nvfp4", "without their global scales"),
        ("gpt_oss", "out w4a16", "do not store such a weight as Linear"),
        ("llama", "out.gguf nvfp4", "writes a folder"),
        ("llama", "out w4a16 --bits 3", "with 4 bits"),
        ("llama", "out w4a16 --embedding q8_0", "float embedding"),
    ],
)
def test_what_cannot_be_held_is_refused_before_the_work(run, architecture, options, cause):
    writers.saved("float", architecture, num_hidden_layers=1)
    Path("float/model.safetensors").unlink()
    out, *more = options.split()
    code = 2 if architecture == "llama" else 1
    assert cause in run("quantize", "float", "--out", out, "--format", *more, code=code)
    assert {path.name for path in Path().iterdir()} == {"float", "text.txt"}
