"""Templates, from a small converter of this file's own. in_llama_cpp.py uses the real one."""

import argparse
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import tiny
import torch
import writers
from helpers import assert_same_bits
from torch.ao.quantization import QConfigMapping

import nuq_observers as nuq
from nuq_observers import cli
from nuq_observers.cli import mixing
from nuq_observers.targets.gguf import header, matching, mixes, placement, reading

Type, DATA = gguf.GGMLQuantizationType, Path(__file__).parents[2] / "data"
SHUFFLED = np.random.default_rng(0).permutation(64)
GPT_2 = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm", "h.": "blk."}
GPT_2 |= {"ln_1": "attn_norm", "ln_2": "ffn_norm", "attn.c_attn": "attn_qkv", "transformer.": ""}
GPT_2 |= {"attn.c_proj": "attn_output", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def of_gpt_2(model):
    tensors = {}
    for name, value in model.transformer.named_parameters():
        value = value.T if ".c_" in name and value.dim() == 2 else value
        for ours, theirs in GPT_2.items():
            name = name.replace(ours, theirs)
        tensors[name] = value
    return tensors


def of_mixtral(model):
    """With names that no table knows, and each thing that a converter does to rows."""
    (block,), end = model.model.layers, model.model.norm.weight
    attention, experts = block.self_attn, block.mlp.experts
    joined = attention.q_proj.weight[SHUFFLED], attention.k_proj.weight, attention.v_proj.weight
    return {
        "token_embd.weight": model.model.embed_tokens.weight[:-3],
        "output.weight": model.lm_head.weight,
        "end": end.float() + 1,
        "rope_freqs.weight": torch.ones(8),
        "blk.0.joined": torch.cat(joined),
        "blk.0.out": attention.o_proj.weight,
        "blk.0.first": block.input_layernorm.weight[None],
        "blk.0.second": block.post_attention_layernorm.weight,
        "blk.0.router": block.mlp.gate.weight,
        "blk.0.gate": experts.gate_up_proj[:, :96],
        "blk.0.up": experts.gate_up_proj[:, 96:],
        "blk.0.down": experts.down_proj,
    }


def mixtral(dtype=torch.float32):
    return writers.model("mixtral", dtype, num_hidden_layers=1, num_local_experts=2)


def gpt_2(**more):
    return writers.model("gpt2", **more)


def written(tensors, kind=Type.F16, architecture="new", path="t.gguf", **fields):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_custom_alignment(64)
    writer.add_token_list([b"\xff", b"a"])
    writer.add_file_type(1)
    for key, value in fields.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in tensors.items():
        own = kind if value.squeeze().dim() > 1 else Type.F32
        data = gguf.quantize(value.detach().float().contiguous().numpy(), own)
        writer.add_tensor(name, data, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def qconfig(name="q4_0"):
    return nuq.qconfig(nuq.gguf.preset(name))


def packed(model, own=None, skip=()):
    return nuq.quantize_model(model, own or qconfig(), skip=["lm_head", *skip], progress=False)


def assert_holds(path, convert, model):
    """The file is what the converter would make of the dequantized model."""
    expected, reader = convert(nuq.dequantize(model.float())), gguf.GGUFReader(path)
    assert [t.name for t in reader.tensors] == list(expected)
    for t in reader.tensors:
        values = torch.tensor(gguf.dequantize(t.data, t.tensor_type))
        assert_same_bits(values, expected[t.name].detach().contiguous())


@pytest.mark.parametrize("kind", [Type.F32, Type.F16, Type.BF16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_are_found_wherever_they_are(kind, dtype):
    original = mixtral(dtype)
    with torch.no_grad():  # Equal rows, which the change below tells apart.
        original.model.layers[0].mlp.experts.gate_up_proj[:, [0, 5, 95, 96, 100]] = 0
    template = nuq.gguf.Template(written(of_mixtral(original), kind), original)
    for parameter in original.parameters():  # As training or folded scales would.
        parameter.data += 0.1 * torch.randn_like(parameter)
    nuq.gguf.export(model := packed(original), None, "x.gguf", template=template)
    assert_holds("x.gguf", of_mixtral, model)
    tensors, fields = header.read("x.gguf")
    assert {tensors[f"blk.0.{name}"][0] for name in ("joined", "gate", "down")} == {Type.Q4_0}
    assert fields["tokenizer.ggml.tokens"].value == [b"\xff", b"a"]
    assert fields["general.file_type"].value == gguf.LlamaFileType.MOSTLY_Q4_0
    torch.testing.assert_close(tiny.logits(reading.load(original, "x.gguf")), tiny.logits(model))


@pytest.mark.parametrize("seed", range(20))
def test_positions_are_exact_and_distinct(seed):
    random = np.random.default_rng(seed)
    ours = random.integers(0, 30, 40)
    theirs = random.permutation(ours)[: random.integers(1, 41)]
    found = matching._positions(theirs, ours)
    assert (ours[found] == theirs).all() and len(set(found)) == len(found)
    assert (matching._positions(ours, ours) == np.arange(40)).all()
    assert matching._positions(np.append(ours, ours[0]), ours) is None


def test_names_choose_among_equal_tensors_and_nothing_is_guessed():
    original = tiny.model("gpt2")  # Its norms are all 1, and its biases 0.
    with pytest.raises(ValueError, match=r"could be any of .*ln_f.*, which are equal"):
        nuq.gguf.Template(written(of_gpt_2(original)), original)
    template = nuq.gguf.Template(written(of_gpt_2(original), architecture="gpt2"), original)
    for parameter in original.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    nuq.gguf.export(model := packed(original), None, "x.gguf", template=template)
    assert_holds("x.gguf", of_gpt_2, model)


def test_a_path_is_matched_with_the_model_that_was_loaded():
    gpt_2().save_pretrained("float")
    path = written(of_gpt_2(original := tiny.Auto.from_pretrained("float")))
    nuq.gguf.export(model := packed(original), None, "x.gguf", template=path)
    assert_holds("x.gguf", of_gpt_2, model)
    model.save_pretrained("packed")
    for lost in (packed(gpt_2()), tiny.Auto.from_pretrained("packed")):
        with pytest.raises(ValueError, match=r"Template\(path, float_model\)"):
            nuq.gguf.export(lost, None, "y.gguf", template=path)
    with pytest.raises(ValueError, match="takes the float model"):
        nuq.gguf.Template(path, model)
    with pytest.raises(ValueError, match="replace the template"):
        nuq.gguf.export(model, None, path, template=path)
    with pytest.raises(ValueError, match="not as in the model that"):
        nuq.gguf.export(mixtral(), None, "y.gguf", template=nuq.gguf.Template(path, original))


def rearranged(model):
    tensors = of_mixtral(model)
    tensors["blk.0.out"] = tensors["blk.0.out"][:, SHUFFLED]
    tensors["blk.0.second"] = -tensors["blk.0.second"].exp()
    return tensors | {"blk.1.further": torch.ones(2, 64)}


def test_what_the_converter_rearranges_stays_as_it_is():
    original, layer = mixtral(), "model.layers.0.self_attn.o_proj"
    blocks = {"new.block_count": 2, "new.nextn_predict_layers": 1}
    with pytest.warns(UserWarning, match=f"'{layer}', because .* rows whole"):
        template = nuq.gguf.Template(written(rearranged(original), Type.F32, **blocks), original)
    assert template.skip == [layer]
    nuq.gguf.export(
        model := packed(original, skip=template.skip), None, "x.gguf", template=template
    )
    assert_holds("x.gguf", rearranged, model)
    torch.testing.assert_close(tiny.logits(reading.load(original, "x.gguf")), tiny.logits(model))
    with pytest.raises(ValueError, match=r"cannot hold .*o_proj.weight packed"):
        nuq.gguf.export(packed(original), None, "x.gguf", template=template)
    written(of_mixtral(original))
    with pytest.raises(ValueError, match="changed since it was matched"):
        nuq.gguf.export(model, None, "x.gguf", template=template)
    model.model.layers[0].post_attention_layernorm.weight.data += 1
    with pytest.raises(ValueError, match=r"post_attention_layernorm.weight has changed"):
        nuq.gguf.export(model, None, "x.gguf", template=template)


def test_a_model_in_a_narrower_dtype_than_its_checkpoint_and_one_with_odd_widths():
    original, blocks = mixtral(), {"new.block_count": 2, "new.nextn_predict_layers": 1}
    path = written(rearranged(original), Type.F32, **blocks)
    with pytest.warns(UserWarning, match="rows whole"):
        found = nuq.gguf.Template(path, original.bfloat16()).placement
    assert found.places["end"].shift == 1 and len(found.kept) == 2
    odd = gpt_2(n_inner=40, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="no multiple of 32"):
        assert nuq.gguf.Template(written(of_gpt_2(odd)), odd).skip == ["transformer.h.0.mlp.c_proj"]


def test_joined_layers_need_one_type():
    template = nuq.gguf.Template(written(of_mixtral(model := mixtral())), model)
    assert template.joined == [tuple(f"model.layers.0.self_attn.{key}_proj" for key in "qkv")]
    mapping = QConfigMapping().set_global(qconfig())
    mapping.set_module_name(template.joined[0][2], qconfig("q8_0"))
    with pytest.raises(ValueError, match=r"one type: .*v_proj.weight is Q8_0"):
        nuq.gguf.export(packed(model, mapping), None, "x.gguf", template=template)
    options, layers = (
        argparse.Namespace(embedding=None, format=None, bits=None),
        mixes.inner_layers(model),
    )
    types = mixing.Types(options, "q4_k_m", model, layers, [], template.joined).inner
    assert {types[f"{layer}.weight"] for layer in template.joined[0]} == {"q8_0"}


def nudged(name, index):
    def change(tensors):
        tensors[name] = tensors[name].detach().clone()
        tensors[name][index] += 0.01

    return change


@pytest.mark.parametrize(
    ("cause", "change", "options"),
    [
        ("values of .*gate_up_proj", nudged("blk.0.up", (1, 7, 3)), {}),
        ("values of .*q_proj.weight.*'blk.0.joined'", nudged("blk.0.joined", (100, 0)), {}),
        ("values of .*embed_tokens", nudged("token_embd.weight", (9, 9)), {}),
        ("values of model.norm.weight", nudged("end", 3), {}),
        ("values of .*o_proj", lambda own: own.pop("blk.0.out"), {}),
        ("values of .*o_proj", lambda own: own.update({"blk.0.out": own["blk.0.out"][:-1]}), {}),
        ("nothing with .*'blk.1.more'", lambda own: own.update({"blk.1.more": own["end"]}), {}),
        ("is Q8_0: convert with", len, {"kind": Type.Q8_0}),
        ("llama-gguf-split", len, {"split.count": 2}),
        ("without add_eos_token", len, {"tokenizer.ggml.add_eos_token": True}),
        ("holds no model", dict.clear, {}),
    ],
)
def test_a_template_that_does_not_match(cause, change, options):
    change(tensors := of_mixtral(model := mixtral()))
    with pytest.raises(ValueError, match=f"the template t.gguf: .*{cause}"):
        nuq.gguf.Template(written(tensors, **options), model)


def test_a_template_with_the_same_weights_and_another_rope():
    nuq.gguf.export(model := mixtral(), writers.tokenizer(), "t.gguf")
    model.config.rope_parameters["rope_theta"] = 5.0
    with pytest.raises(ValueError, match="freq_base is 1000000"):
        nuq.gguf.Template("t.gguf", model)


def stored_gpt_2():
    sizes = {"vocab_size": 8, "hidden_size": 32, "n_inner": 32, "num_hidden_layers": 1}
    return tiny.model("gpt2", max_position_embeddings=4, **sizes)


def test_a_stored_placement_of_version_1():
    path = DATA / "template-v1.gguf"
    stored = {t.name: t for t in gguf.GGUFReader(path).tensors}
    for name, value in of_gpt_2(nuq.dequantize(reading.load(stored_gpt_2(), path))).items():
        expected = gguf.dequantize(stored[name].data, stored[name].tensor_type)
        assert_same_bits(value.detach().contiguous(), torch.tensor(expected))
    with pytest.raises(ValueError, match="holds another"):
        reading.load(gpt_2(), path)


@pytest.mark.parametrize(
    ("cause", "old", "new"),
    [
        ("version 2", '"version": 1', '"version": 2'),
        ("damaged", '"eJ', '"AA'),
        ("lacks 'tied'", '"tied"', '"tide"'),
        ("not as in the model", 'wte.weight", 8', 'wte.weight", 7'),
    ],
)
def test_a_damaged_placement(cause, old, new):
    Path("x.gguf").write_bytes(
        (DATA / "template-v1.gguf").read_bytes().replace(*map(str.encode, (old, new)))
    )
    assert new in header.read("x.gguf")[1][placement.KEY].value
    with pytest.raises(ValueError, match=f"cannot load x.gguf: .*{cause}"):
        reading.load(stored_gpt_2(), "x.gguf")


def test_the_commands(capsys):
    def run(*arguments, code=0):
        assert cli.main([*map(str, arguments), "--json"]) == code, capsys.readouterr().err
        said = capsys.readouterr()
        return said.err if code else json.loads(said.out)

    writers.saved("float", "gpt2", num_hidden_layers=1)
    Path("text.txt").write_text(writers.TEXT[:6000])
    written(of_gpt_2(original := tiny.Auto.from_pretrained("float")))
    written(of_gpt_2(gpt_2(num_hidden_layers=1)), path="other.gguf")
    text = "--text", "text.txt", "--tokens", 1024, "--quiet"
    quantize, before = ("quantize", "float", *text, "--bits", 8, "--out"), set(Path().iterdir())
    assert "values of" in run(*quantize, "x.gguf", "--template", "other.gguf", code=1)
    assert "ends in .gguf" in run(*quantize, "x", "--template", "t.gguf", code=2)
    assert "replace the input" in run(*quantize, "t.gguf", "--template", "t.gguf", code=1)
    assert set(Path().iterdir()) == before
    assert run(*quantize, "x.gguf", "--template", "t.gguf")["kl"] < 1e-3
    assert header.read("x.gguf")[0]["token_embd.weight"][0] is Type.Q8_0
    assert 0 < run("evaluate", "float", "x.gguf", *text)["kl"] < 1e-3

    written(of_gpt_2(original), Type.Q4_1, path="theirs.gguf")
    evaluate = "evaluate", "float", "theirs.gguf", *text
    assert "as --template" in run(*evaluate, code=1)
    assert 0 < run(*evaluate, "--template", "t.gguf", "--memory", 1)["kl"] < 0.1

    (model := packed(original)).save_pretrained("packed")
    command = "export", "packed", "--out", "y.gguf", "--template", "t.gguf"
    assert "--base" in run(*command, code=2)
    run(*command, "--base", "float")
    assert_holds("y.gguf", of_gpt_2, model)
