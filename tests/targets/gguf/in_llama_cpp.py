"""Exported files in the real llama.cpp, and beside its converter's. See `make test-llama-cpp`."""

import json
import math
import multiprocessing
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import tiny
import torch
import transformers
import writers
from torch.ao.quantization import QConfigMapping

import nuq_observers as nuq
from nuq_observers import cli
from nuq_observers.adapters.hf.splitting import as_stored
from nuq_observers.nn.kinds.experts import routers
from nuq_observers.targets.gguf import header, mixes, reading
from nuq_observers.targets.gguf.architectures import Layout
from nuq_observers.targets.gguf.placement import Sources

WINDOW, CHUNKS = 256, 2
HARD_TEXT = (
    "It's 12345678 isNaN, I'LL   go:\n\n  1.5e-3\ta.\n/b naïve 你好 🙂\r\n"
    "<think>x</s>y<s>z  \n" + writers.TEXT[:6000]
)
_STRETCHED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA_3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LINEAR = {"rope_type": "linear", "rope_theta": 5e2, "factor": 4.0}
_YARN = _STRETCHED | {"rope_type": "yarn"}
_TIED = {"tie_word_embeddings": True}
_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
_LONG |= {"short_factor": [1.0, 1, 1, 1, 2, 2], "long_factor": [1.0, 2, 3, 4, 5, 6]}
_WINDOWS = {"sliding_attention": {"rope_type": "default", "rope_theta": 2e2}}
_GEMMA_3 = {"num_hidden_layers": 6, "rope_parameters": _WINDOWS | {"full_attention": _LINEAR}}
_SLIDES = "sliding_attention", "sliding_attention", "full_attention"
_SHORT = {"original_max_position_embeddings": 128}
_EXPERTS = {"num_local_experts": 3, "num_experts": 3}
# The architecture, the tokenizer, the types of the blocks and of the embedding, and options.
MODELS = [
    ("llama", "smollm", "iq4_nl", "q8_0", _TIED),
    ("llama", "llama-bpe", "q4_0", None, {"rope_parameters": _LLAMA_3, "dtype": torch.bfloat16}),
    ("llama", "gpt-2", "mxfp4", "q5_0", {"attention_bias": True, "mlp_bias": True}),
    ("llama", "dbrx", "q8_0", None, {"rope_parameters": _LINEAR, **_TIED}),
    ("mistral", "sentencepiece", "q5_0", None, {"dtype": torch.float16}),
    ("mistral", "tekken", "iq4_nl", "iq4_nl", {"head_dim": 32}),
    ("qwen2", "qwen2", "q4_0", "q8_0", _TIED),
    ("qwen2", "qwen2", "iq4_nl", None, {"rope_parameters": _YARN}),
    ("qwen3", "qwen2", "iq4_nl", "q8_0", {"head_dim": 32}),
    ("qwen3", "qwen2", "q5_0", None, _TIED),
    ("llama", "gpt-2", "q8_0", None, {"is_causal": False}),
    ("mixtral", "sentencepiece", "q4_0", "q8_0", _EXPERTS),
    ("qwen3_moe", "qwen2", "iq4_nl", None, _EXPERTS | {"dtype": torch.bfloat16}),
    ("gemma2", "gemma", "iq4_nl", "q8_0", {"dtype": torch.bfloat16}),
    ("gemma2", "gemma", "q5_0", None, {"dtype": torch.float16}),
    ("gemma3_text", "gemma", "q4_0", "q8_0", _GEMMA_3),
    ("gemma3_text", "gemma", "q8_0", None, {"num_hidden_layers": 3, "layer_types": [*_SLIDES]}),
    ("gemma3", "gemma", "iq4_nl", None, {}),
    ("phi3", "phi-3", "iq4_nl", "q8_0", {}),
    ("phi3", "sentencepiece", "q4_0", None, {"rope_parameters": _LONG, **_TIED, **_SHORT}),
]
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
_LATENT |= {"v_head_dim": 32, "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 1}
_LATENT |= {"topk_group": 1, "n_routed_experts": 3, "num_nextn_predict_layers": 0}
_MIXED = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_hidden_layers": 4}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
# Architectures that need a template, with the converter's options and the model's.
OTHERS = [
    ("gpt2", "f16", {"n_ctx": 512}),
    ("phi", "f16", {"num_key_value_heads": 4, "intermediate_size": 256}),
    ("llama", "bf16 --fuse-qkv", {"attention_bias": True}),
    ("bloom", "f16", {}),
    ("starcoder2", "bf16", {}),
    ("granite", "f16", {"attention_multiplier": 0.2, "logits_scaling": 2.0}),
    ("olmo2", "f32", {}),
    ("smollm3", "bf16", {"num_hidden_layers": 4}),
    ("cohere", "f16", {"logit_scale": 1.0}),
    ("olmoe", "f16", {"num_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 4}),
    ("qwen2_moe", "f16", _EXPERTS | _MIXED | {"shared_expert_intermediate_size": 32}),
    ("deepseek_v3", "f16", _LATENT | _MIXED | {"scoring_func": "sigmoid"}),
    (
        "qwen3_next",
        "f16 --no-mtp",
        _DELTA | _EXPERTS | _MIXED | {"shared_expert_intermediate_size": 32},
    ),
    ("mamba", "f32", {"intermediate_size": 128, "time_step_rank": 32}),
]
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
_DEEP = _WIDE | {"num_hidden_layers": 18}
# Models that reach each rule of the mixes.
MIXED = [
    ("llama", _DEEP),
    ("qwen3", _DEEP | _TIED | {"num_key_value_heads": 1}),
    ("llama", _DEEP | {"hidden_size": 96, "num_key_value_heads": 1}),
    ("llama", _WIDE | {"num_hidden_layers": 80, "intermediate_size": 32, "head_dim": 16}),
    ("phi3", _DEEP),
    ("mixtral", _WIDE | {"num_hidden_layers": 4}),
    ("qwen3_moe", _DEEP | _EXPERTS | {"moe_intermediate_size": 96}),
]
# The converter leaves these to llama.cpp's defaults, or to its guesses from the tokens' text.
ONLY_OURS = re.compile(
    r"tokenizer.ggml.(add_\w+|clean_spaces|eo[tm]_token_id)|quantize\..*|.*window_pattern"
)


@pytest.fixture(scope="module")
def convert():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        import converter

        with multiprocessing.get_context("spawn").Pool(1) as pool:

            def converted(folder, out, dtype="f32", splitter=None, flags=()):
                pool.apply_async(converter.convert, (folder, out, dtype, splitter, flags)).get(600)
                return out

            yield converted


def llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    command += ["--threads", "1"] * (program in ("perplexity", "completion"))
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", input="")
    assert result.returncode == 0, result.stderr[-2000:]
    return result


def packed(model, blocks, embedding, skip=()):
    mapping = QConfigMapping().set_global(nuq.qconfig(nuq.gguf.preset(blocks)))
    for name, module in model.named_modules():
        if module in (model.get_input_embeddings(), model.get_output_embeddings()):
            mapping.set_module_name(name, embedding and nuq.qconfig(nuq.gguf.preset(embedding)))
    skip = [*skip, *routers(model), *(["*vision*", "*projector"] if has_vision(model) else [])]
    return nuq.quantize_model(model, mapping, skip=skip, progress=False)


def has_vision(model):
    return hasattr(model.config, "vision_config")


def saved(model, kind, folder):
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=20, top_p=0.9, min_p=0.1)
    model.save_pretrained(folder := folder / "Tiny-Model-v2-Instruct")
    writers.tokenizer(kind).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)  # Qwen's adds some.
    (folder / "README.md").write_text("---\nlicense: mit\nlanguage: [en]\nbase_model: a/b\n---\n")
    return tiny.Auto.from_pretrained(folder), folder


def differences(ours, theirs):
    """The keys that differ in type or value, or that one file lacks. Tensors must be the same."""
    (own, mine), (other, fields) = header.read(ours), header.read(theirs)
    assert own.keys() == other.keys()
    for name in own:
        assert own[name][:2] == other[name][:2], name
        tolerance = 1e-3 if "norm" in name else 1e-6 if "rope" in name else 0
        np.testing.assert_allclose(header.values(own[name]), header.values(other[name]), tolerance)
    own, other = (
        {key: (field.types, field.contents()) for key, field in gguf.GGUFReader(p).fields.items()}
        for p in (ours, theirs)
    )
    keys = fields.keys() | {key for key in mine if not ONLY_OURS.fullmatch(key)}
    return {key: (own.get(key), other.get(key)) for key in keys if own.get(key) != other.get(key)}


def assert_runs_alike(model, tokenizer, folder, template=None, batch=WINDOW):
    nuq.gguf.export(model, tokenizer, path := folder / "model.gguf", template=template)
    tokenizer = as_stored(tokenizer)
    (text := folder / "text").write_bytes(HARD_TEXT.encode())
    ids = json.loads(llama("tokenize", "-m", path, "-f", text, "--ids", "--no-escape").stdout)
    assert ids == tokenizer(HARD_TEXT)["input_ids"]

    text.write_text(writers.TEXT[:6000])
    sizes = "-c", WINDOW, "-b", WINDOW, "-ub", batch, "--chunks", CHUNKS, "--no-escape"
    llama("perplexity", "-m", path, "-f", text, *sizes, "--save-all-logits", folder / "out")
    theirs = log_shares(folder / "out")
    # It starts each window as a text, and scores the second half.
    ids = tokenizer(writers.TEXT[:6000], return_tensors="pt")["input_ids"][0, : CHUNKS * WINDOW]
    ids = ids.view(CHUNKS, WINDOW)
    if start := tokenizer("")["input_ids"]:
        ids[:, 0] = start[0]
    with torch.no_grad():
        ours = model.float()(ids).logits[:, WINDOW // 2 : -1].log_softmax(-1)
    # It may exit before it has logged its perplexity. Its file cuts each row off 16 below the top.
    cut, following = ours.maximum(ours.amax(2, True) - 16), ids[:, WINDOW // 2 + 1 :, None]
    perplexity, reported = (math.exp(-own.gather(2, following).mean()) for own in (cut, theirs))
    # Random weights give about the same perplexity even in the wrong order. The predictions do not.
    kl = float((ours.exp() * (ours - theirs)).sum(2).mean())
    print(f"perplexity {perplexity:.3f}, and {reported:.3f} in llama.cpp, at a KL of {kl:.5f}")
    assert reported == pytest.approx(perplexity, rel=0.01)
    assert kl < 0.003


def log_shares(path):
    """After the tokens, a row for each prediction: a step, the least value, and 16-bit counts."""
    data = path.read_bytes()
    _, size, _ = np.frombuffer(data, np.int32, 3, offset=8)
    rows = np.frombuffer(data, np.uint16, offset=20 + 4 * CHUNKS * WINDOW)
    rows = rows.reshape(CHUNKS, WINDOW // 2 - 1, -1)
    step, least = np.split(rows[..., :4].copy().view(np.float32), 2, axis=2)
    return torch.from_numpy(rows[..., 4 : 4 + size] * step + least).log_softmax(2)


@pytest.mark.parametrize(("architecture", "kind", "blocks", "embedding", "options"), MODELS)
def test_a_tiny_model(architecture, kind, blocks, embedding, options, tmp_path, convert):
    is_seeing = architecture == "gemma3"
    model = writers.with_vision() if is_seeing else writers.model(architecture, **options)
    model, folder = saved(model, kind, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    quantized = packed(model, blocks, embedding)
    assert_runs_alike(quantized, tokenizer, tmp_path)

    dtype = {torch.bfloat16: "bf16", torch.float16: "f16"}.get(model.dtype, "f32")
    theirs = convert(folder, tmp_path / "theirs.gguf", dtype, kind)
    nuq.gguf.export(model, tokenizer, ours := tmp_path / "ours.gguf")
    found = differences(ours, theirs)
    found.pop("tokenizer.ggml.scores", None)  # Ours are ranks, and give the same tokens.
    if kind == "phi-3":  # llama.cpp tells this tokenizer by the name.
        assert found.pop("general.name")[0][1].endswith("Instruct (Phi-3)")
    assert not found

    # With a template, the same tensors result.
    nuq.gguf.export(quantized, None, second := tmp_path / "second.gguf", template=theirs)
    (first, _), (second, _) = header.read(tmp_path / "model.gguf"), header.read(second)
    for name, tensor in first.items():
        np.testing.assert_allclose(header.values(second[name]), header.values(tensor), 1e-6)


@pytest.mark.filterwarnings("ignore:these layers stay float")
@pytest.mark.parametrize(("architecture", "dtype", "options"), OTHERS)
def test_a_template(architecture, dtype, options, tmp_path, convert):
    model, folder = saved(writers.model(architecture, **options), "gpt-2", tmp_path)
    dtype, *flags = dtype.split()
    path = convert(folder, tmp_path / "t.gguf", dtype, "gpt-2", flags)
    template = nuq.gguf.Template(path, model)
    quantized = packed(model, "iq4_nl", "q8_0", template.skip)
    assert_runs_alike(quantized, writers.tokenizer("gpt-2"), tmp_path, template)
    reloaded = reading.load(model, tmp_path / "model.gguf")
    torch.testing.assert_close(tiny.logits(reloaded), tiny.logits(quantized))


@pytest.mark.parametrize("name", nuq.gguf.PRESETS)
def test_each_block_type_after_folding_and_gptq(name, tmp_path):
    model = writers.model(**_WIDE, num_hidden_layers=1, initializer_range=0.04)
    folded, qconfig = nuq.gguf.fold_column_scales(model), nuq.qconfig(nuq.gguf.preset(name))
    mapping = QConfigMapping().set_global(qconfig).set_module_name("model.embed_tokens", qconfig)
    quantized = nuq.quantize_model(folded, mapping, tiny.batches(2), progress=False)
    # Few tokens at a time go through llama.cpp's integer products, and not through BLAS.
    assert_runs_alike(quantized, writers.tokenizer(), tmp_path, batch=16)


@pytest.mark.parametrize(("architecture", "options"), MIXED)
def test_the_mixes_are_those_of_llama_quantize(architecture, options, tmp_path):
    model = writers.model(architecture, **options)
    nuq.gguf.export(model, writers.tokenizer(), path := tmp_path / "float.gguf")
    (text := tmp_path / "text").write_text(writers.TEXT[:2000])
    importance = tmp_path / "imatrix.gguf"
    llama("imatrix", "-m", path, "-f", text, "-o", importance, "-c", 32, "--chunks", 1, "-t", 1)
    places = Layout(model.config).placement(Sources(model), not mixes.is_tied(model)).places
    for name, mix in mixes.MIXES.items():
        if name == "mxfp4":  # llama.cpp has that only for experts.
            continue
        options = ["--imatrix", importance] * (name not in ("q4_0", "q5_0"))
        log = llama("quantize", "--dry-run", *options, path, name)
        theirs = re.findall(r"\] (\S+) +- \[.* MiB \((\w+)\)", log.stdout + log.stderr)
        types = mixes.types_of(mix, model, mixes.inner_layers(model))
        types |= mixes.types_of_ends(mix, model)
        ours = {key: types.get(place.parts[0].source) for key, place in places.items()}
        assert {key: own for key, own in ours.items() if own} == {k: t.lower() for k, t in theirs}


def test_the_template_of_qwen_3_5_is_matched(tmp_path, convert):
    """conda-forge's llama.cpp is older than the tensors that the converter joins here."""
    model, folder = saved(writers.model("qwen3_5_text", **_DELTA), "gpt-2", tmp_path)
    theirs = convert(folder, tmp_path / "t.gguf", "f32", "gpt-2", ["--no-mtp"])
    with pytest.warns(UserWarning, match="these layers stay float"):
        template = nuq.gguf.Template(theirs, model)
    nuq.gguf.export(model, None, ours := tmp_path / "ours.gguf", template=template)
    assert template.joined and not differences(ours, theirs)


def test_a_rope_that_the_converter_drops(tmp_path, convert):
    model, folder = saved(writers.model("gemma2", rope_theta=3e2), "gemma", tmp_path)
    assert_runs_alike(model, writers.tokenizer("gemma"), tmp_path)
    with pytest.raises(ValueError, match="freq_base is 10000"):
        nuq.gguf.Template(convert(folder, tmp_path / "t.gguf"), model)


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize("memory", [(), ("--memory", 1)], ids=["whole", "block by block"])
@pytest.mark.parametrize("architecture", ["gemma3", "mixtral", "deepseek_v3"])
def test_the_command(architecture, memory, tmp_path, convert, capsys):
    def run(*arguments):
        shared = "--text", tmp_path / "text", "--tokens", 1024, *memory, "--quiet", "--json"
        assert cli.main(list(map(str, arguments + shared))) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    options = {name: own for name, _, own in OTHERS}.get(architecture, {})
    is_seeing = architecture == "gemma3"
    model = writers.with_vision() if is_seeing else writers.model(architecture, **options)
    _, folder = saved(model.bfloat16(), "gemma" if is_seeing else "gpt-2", tmp_path)
    template = ("--template", convert(folder, tmp_path / "t", "bf16", "gpt-2")) if options else ()
    (tmp_path / "text").write_text(writers.TEXT[:6000])
    out = tmp_path / "model.gguf"
    assert 0 < run("quantize", folder, "--out", out, "--bits", 8, *template)["kl"] < 0.01
    assert 0 < run("evaluate", folder, out)["kl"] < 0.01
    llama("completion", "-m", out, "-p", "a", "-n", 2, "-no-cnv")


def test_a_file_of_llama_quantize_is_read_with_its_template(tmp_path, convert, capsys):
    _, folder = saved(writers.model("gpt2", n_ctx=512), "gpt-2", tmp_path)
    template = convert(folder, tmp_path / "t.gguf", "f16", "gpt-2")
    llama("quantize", template, path := tmp_path / "theirs.gguf", "q8_0")
    command = "evaluate", folder, path, "--template", template, "--tokens", 1024, "--json"
    assert cli.main(list(map(str, command))) == 0
    assert 0 < json.loads(capsys.readouterr().out)["kl"] < 1e-3


def test_generation_stops_at_each_end_token(tmp_path):
    model, tokenizer = writers.model(), writers.tokenizer()
    tokenizer.add_tokens(ends := ["<a>", "<b>", "<turn>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = writers.CHAT.replace("</s>", "<turn>")
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(ends := ["</s>", *ends])
    nuq.gguf.export(model, tokenizer, path := tmp_path / "model.gguf")
    log = llama("completion", "-m", path, "-p", "a", "-n", 1, "-no-cnv", "-v").stderr
    assert set(re.findall(r"EOG token += \d+ '(.*)'", log)) == set(ends)
    assert re.search(r"EOT token += \d+ '<turn>'", log)


def test_the_tokens_of_phi_3_take_the_spaces_after_them(tmp_path):
    tokenizer, text = writers.tokenizer("phi-3"), "a<|end|>\n b</s> c<think>\nd"
    nuq.gguf.export(writers.model("phi3"), tokenizer, path := tmp_path / "model.gguf")
    ids = json.loads(llama("tokenize", "-m", path, "-p", text, "--ids").stdout)
    assert ids == tokenizer(text)["input_ids"]


def test_sentencepiece_keeps_a_space_at_the_start_where_transformers_drops_it(tmp_path):
    tokenizer = writers.tokenizer("sentencepiece")
    nuq.gguf.export(writers.model(), tokenizer, path := tmp_path / "model.gguf")
    ids = json.loads(llama("tokenize", "-m", path, "-p", " y", "--ids").stdout)
    assert ids == tokenizer("  y")["input_ids"] != tokenizer(" y")["input_ids"]


def test_smollm2_has_the_metadata_of_the_converter(tmp_path, convert):
    name, wanted = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "*.txt", "*.md", "model.safe*"]
    cached = huggingface_hub.snapshot_download(name, allow_patterns=wanted)
    folder = shutil.copytree(cached, tmp_path / name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    nuq.gguf.export(tiny.Auto.from_pretrained(folder), tokenizer, ours := tmp_path / "ours.gguf")
    assert not differences(ours, convert(folder, tmp_path / "theirs.gguf", "bf16"))
    assert header.read(ours)[1]["tokenizer.ggml.pre"].value == "smollm"


def test_smollm2_and_its_chat_template(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_runs_alike(model := packed(model, "iq4_nl", "q8_0"), tokenizer, tmp_path)
    question = "What is the capital of France?"
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=7, do_sample=False)[0, -7:]
    options = "--jinja", "--single-turn", "--temp", 0, "-n", 7, "-p", question
    said = llama("completion", "-m", tmp_path / "model.gguf", *options).stdout
    assert tokenizer.decode(answer) in said
