"""Every flow on one device. check.py runs these, a class in each process."""

import copy
import os

import chips
import pytest
import torch
import torch.ao.quantization as ao
from helpers import (
    GRANULARITIES,
    OBSERVERS,
    Residual,
    assert_same_bits,
    first_output,
    label,
    mlp,
    optimal,
    relative_error,
    seeded,
    train,
)
from torch import nn
from torch.ao.quantization.quantize_fx import prepare_qat_fx
from torch.optim.swa_utils import AveragedModel

import nuq_observers as nuq
from nuq_observers.formats.named import FORMATS

DEVICE = os.environ["NUQ_TEST_DEVICE"]
QCONFIG = nuq.qconfig(optimal(axis=0), optimal(momentum=0.1), qat=True)
LEARNED = nuq.FakeQuantize.with_args(learn_scale=True, learn_levels=True)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def assert_ships_what_it_trained(prepared, batches):
    converted = nuq.convert(train(prepared, batches).eval())
    assert {t.device.type for t in converted.state_dict().values()} == {DEVICE}
    assert_same_bits(first_output(converted(batches[0])), first_output(prepared(batches[0])))
    return converted


@pytest.mark.parametrize("factory", OBSERVERS, ids=label)
@pytest.mark.parametrize("grid", [*GRANULARITIES, {"per_channel_levels": True}], ids=str)
class TestObservers:
    def test_ptq_is_as_good_as_on_the_cpu(self, factory, grid):
        model, x = mlp(), torch.randn(256, 16)
        qconfig, errors = nuq.qconfig(factory.with_args(**grid), factory), []
        for device in ("cpu", DEVICE):
            model, x = model.to(device), x.to(device)
            quantized = nuq.quantize_model(model, qconfig, [x], progress=False)
            errors.append(relative_error(quantized(x), model(x)))
        assert errors[1] == pytest.approx(errors[0], rel=0.25) and errors[1] < 0.2

    def test_qat(self, factory, grid):
        activation = factory.with_args(
            **grid | {"axis": -1} if grid.keys() - {"group_size"} else grid
        )
        prepared = nuq.prepare_qat(
            mlp().to(DEVICE), nuq.qconfig(factory.with_args(**grid), activation)
        )
        assert_ships_what_it_trained(prepared, randn(5, 32, 16))


class TestFlows:
    @pytest.mark.parametrize("grid", GRANULARITIES, ids=str)
    def test_learning(self, grid):
        prepared = nuq.prepare_qat(mlp(), nuq.qconfig(LEARNED.with_args(**grid), LEARNED)).to(
            DEVICE
        )
        assert_ships_what_it_trained(prepared, randn(5, 32, 16))
        assert all(parameter.grad.any() for parameter in prepared.parameters())

    def test_the_best_recipe_and_distillation(self):
        model, x = mlp().to(DEVICE), randn(9, 128, 16) + 1
        qconfig, batches = nuq.qconfig(optimal(bits=2, group_size=8)), x[1:].unbind()
        blind = nuq.quantize_model(model, qconfig, recipe="best", progress=False)
        best = nuq.quantize_model(model, qconfig, batches, recipe="best", progress=False)
        tuned = nuq.distill(blind, model, batches, progress=False)
        first, *others = (relative_error(each(x[0]), model(x[0])) for each in (blind, best, tuned))
        assert max(others) < 0.7 * first

    @pytest.mark.filterwarnings("ignore:these layers stay float")
    @pytest.mark.parametrize("flow", ["eager", "fx"])
    def test_torchs_flows(self, flow):
        model, batches = Residual().to(DEVICE), randn(4, 8, 3, 6, 6)
        if flow == "eager":
            model = ao.fuse_modules_qat(model, [["stem.0", "stem.1", "stem.2"]])
            model.qconfig = QCONFIG
            prepared = ao.prepare_qat(model, nuq.qat_module_mappings())
        else:
            mapping = ao.QConfigMapping().set_global(QCONFIG)
            prepared = prepare_qat_fx(model, mapping, (batches[0],), None, nuq.backend_config())
        converted = nuq.convert(train(prepared, batches).eval())
        assert relative_error(converted(batches[0]), prepared(batches[0])) < 1e-3

    def test_saving_loading_and_resuming(self, tmp_path):
        prepared, resumed = (nuq.prepare_qat(mlp().to(DEVICE), QCONFIG) for _ in range(2))
        batches = randn(10, 32, 16)
        torch.save(train(prepared, batches[:4]).state_dict(), tmp_path / "state")
        resumed.load_state_dict(torch.load(tmp_path / "state", "cpu"))
        nuq.save(assert_ships_what_it_trained(prepared, batches[4:]), tmp_path / "model")
        loaded = nuq.load(mlp().to(DEVICE), tmp_path / "model")
        assert_same_bits(loaded(batches[0]), train(resumed, batches[4:]).eval()(batches[0]))

    def test_averaging(self):
        live = nuq.prepare_qat(mlp().to(DEVICE), QCONFIG)
        average, batches = AveragedModel(live, use_buffers=True), randn(6, 32, 16)
        for batch in batches:
            average.update_parameters(train(live, [batch], 0.005))
        assert relative_error(nuq.convert(average.module)(batches[0]), live(batches[0])) < 0.1

    @pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.LSTMCell])
    def test_recurrent_layers(self, cls):
        prepared, batches = nuq.prepare_qat(cls(16, 8).to(DEVICE), QCONFIG), randn(4, 6, 16)
        converted = nuq.convert(train(prepared, batches).eval())
        torch.testing.assert_close(converted(batches[0]), prepared(batches[0]), atol=1e-3, rtol=0)

    def test_transformers(self, tmp_path):
        transformers = pytest.importorskip("transformers", "5")
        sizes = {"hidden_size": 64, "intermediate_size": 1088, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(vocab_size=64, num_attention_heads=4, **sizes)
        model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
        tokens, qconfig = torch.randint(64, (4, 32)).to(DEVICE), nuq.qconfig(optimal(group_size=64))
        options = {"skip": ["lm_head"], "error_feedback": False, "progress": False}
        packed = nuq.quantize_model(model, qconfig, [{"input_ids": tokens.cpu()}], **options)
        assert relative_error(packed(tokens).logits, model(tokens).logits) < 0.05
        packed.save_pretrained(tmp_path)
        loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path).to(DEVICE)
        options = {"max_new_tokens": 4, "do_sample": False}
        assert loaded.generate(tokens[:1], **options).equal(packed.generate(tokens[:1], **options))

    @pytest.mark.parametrize("architecture", ["llama", "mixtral"])
    def test_block_by_block(self, architecture, tmp_path):
        pytest.importorskip("accelerate")
        import tiny

        sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_local_experts": 2}
        source, config = (
            tiny.saved(tmp_path / "float", architecture, **sizes),
            nuq.hf.NuqConfig(8, 32),
        )
        nuq.hf.quantize_to_folder(source, tmp_path / "8", config, tiny.batches(), device=DEVICE)
        plain, packed = (tiny.Auto.from_pretrained(f).to(DEVICE) for f in (source, tmp_path / "8"))
        tokens = tiny.tokens().to(DEVICE)
        assert relative_error(packed(tokens).logits, plain(tokens).logits) < 0.02

    @pytest.mark.parametrize("flow", ["prepare", "prepare_qat"])
    def test_integer_models(self, flow):
        model, batches = chips.network(chips.Residual), randn(4, 16, *chips.Residual.shape)
        prepared = getattr(nuq.integer, flow)(model.to(DEVICE), chips.qconfig("apot"), batches[0])
        if flow == "prepare":
            prepared(batches[0])
        else:
            train(prepared.train(), batches)
        chip = nuq.integer.convert(prepared, progress=False)
        assert chip(batches[1]).equal(prepared.eval()(batches[1]).cpu())

    def test_block_floating_point(self):
        model, x = nuq.bfp.apply(mlp().to(DEVICE), 7, tile=8), randn(32, 16)
        optimizer = nuq.bfp.BFPSGD(model.parameters(), 0.05, mant_bits=7)
        losses = []
        for _ in range(10):
            optimizer.zero_grad()
            losses.append(model(x).square().mean())
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < 0.8 * losses[0]
        assert_same_bits(nuq.bfp.quantize(x, 5, tile=8).cpu(), nuq.bfp.quantize(x.cpu(), 5, tile=8))


class TestTools:
    """Each gives on the device what it gives on the CPU."""

    def compare(self, compute, *inputs, **tolerance):
        actual = compute(*(copy.deepcopy(each).to(DEVICE) for each in inputs))
        torch.testing.assert_close(actual, compute(*inputs), check_device=False, **tolerance)

    @pytest.mark.parametrize("weighted", [False, True])
    def test_fit_levels(self, weighted):
        x, weight = torch.randn(2, 999)
        self.compare(
            lambda x, w: nuq.fit_levels(x, 3, weight=w.abs() if weighted else None), x, weight
        )

    def test_the_report_after_folding_and_mixed_precision(self):
        def errors(model, x):
            folded, qconfig = nuq.fold_batch_norm(model, x), nuq.qconfig(optimal(axis=0))
            options = {"bits_per_weight": 9, "widths": (3, 4), "progress": False}
            mapping = nuq.allocate_bits(folded, qconfig, [x], **options)
            quantized = nuq.quantize_model(folded, mapping, [x], progress=False)
            return [r["output_error"] for r in nuq.report(model, quantized, [x])]

        model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 8)).eval()
        self.compare(errors, model, torch.randn(64, 16), rtol=0.2, atol=0)

    @pytest.mark.parametrize("name", FORMATS)
    def test_named_formats(self, name):
        x = torch.randn(24, 256) * torch.rand(24, 1) * 7
        self.compare(lambda x: nuq.quantize(x, name).dequantize(), x, rtol=0, atol=0)

    def test_compat(self):
        def rounded(x):
            module = nuq.compat.APoTFakeQuantize(b=4, k=2)
            out = module(x)
            packed = nuq.compat.quantize_APoT(x, *module.calculate_qparams())
            return out, packed.data, nuq.compat.dequantize_APoT(packed)

        self.compare(rounded, torch.rand(64))

    @pytest.mark.parametrize("name", nuq.compress.METHODS)
    def test_compressors(self, name):
        def round_trip(x):
            compressor = nuq.compress.create(name)
            if hasattr(compressor, "refit"):
                compressor.observe(x)
                compressor.refit()
            sent = compressor.compress(x, seeded()).to_tensor()
            values = compressor.decompress(nuq.compress.Message.from_tensor(sent))
            assert values.device == x.device
            error = compressor.error(x) if name == "bucket_uniform" else 0.0
            return relative_error(values, x), compressor.expected_variance(x), error

        self.compare(round_trip, torch.randn(3000), rtol=0.05, atol=1e-9)

    def test_plots(self):
        import matplotlib.pyplot as plt

        def drawn(model, x):
            prepared = train(nuq.prepare_qat(model, QCONFIG), [x])
            plots = [
                nuq.plot.levels(prepared[0].weight_fake_quant),
                nuq.plot.mapping(prepared[0].activation_post_process),
                nuq.plot.levels(nuq.convert(prepared)[0]),
                *nuq.plot.layers(prepared).axes,
                nuq.plot.compare(x, {"optimal": optimal()}),
            ]
            plt.close("all")
            return [ax.get_xlim() for ax in plots]

        self.compare(drawn, mlp(), torch.randn(64, 16), rtol=0.05, atol=0)


class TestMixedDevices:
    """Of two models, either may be on the host."""

    @pytest.fixture(params=[("cpu", DEVICE), (DEVICE, "cpu")], ids="-".join)
    def apart(self, request):
        """The float model, the converted one, a batch, and the converted one beside the first."""
        model, x = mlp(), torch.randn(64, 16) + 1
        quantized = nuq.quantize_model(model, QCONFIG, [x], column_scales=True, progress=False)
        here, there = request.param
        return model.to(here), copy.deepcopy(quantized).to(there), x.to(here), quantized.to(here)

    def test_the_report(self, apart):
        model, quantized, x, near = apart
        home = quantized[0].bias.device
        assert nuq.report(model, quantized, [x]) == nuq.report(model, near, [x])
        assert quantized[0].bias.device == home

    def test_a_warm_start(self, apart):
        model, quantized, x, near = apart
        prepared = nuq.prepare_qat(model, QCONFIG, start=quantized).eval()
        assert {t.device for t in (*prepared.parameters(), *prepared.buffers())} == {x.device}
        assert_same_bits(prepared(x), nuq.prepare_qat(model, QCONFIG, start=near).eval()(x))

    @pytest.mark.filterwarnings("ignore:distillation did not help")
    def test_distillation(self, apart):
        model, quantized, x, _ = apart
        tuned = nuq.distill(quantized, model, x.split(16), steps=2, progress=False)
        assert relative_error(tuned(x.to(quantized[0].bias.device)), model(x)) < 0.1


class TestCommand:
    @pytest.mark.filterwarnings("default::UserWarning")
    @pytest.mark.parametrize("more", [(), ("--memory", 0.01)], ids=["whole", "block by block"])
    def test_it_samples_quantizes_and_evaluates_there(self, run_for_json, more):
        pytest.importorskip("accelerate")
        import writers

        writers.saved("float", num_hidden_layers=1, intermediate_size=32)
        options = "--device", DEVICE, "--tokens", 512, "--window", 16, *more
        result = run_for_json("quantize", "float", "--out", "packed", "--bits", 8, *options)
        assert result["block_by_block"] == bool(more) and 0 < result["kl"] < 0.01


class TestModes:
    @pytest.mark.parametrize("mode", [None, "reduce-overhead"][: 1 + (DEVICE == "cuda")])
    @pytest.mark.filterwarnings("ignore::UserWarning:torch")
    def test_compiling(self, mode):
        torch.compiler.reset()
        eager, batches = nuq.prepare_qat(mlp().to(DEVICE), QCONFIG), randn(10, 32, 16)
        model = copy.deepcopy(eager)
        options = {"mode": mode} if DEVICE == "cuda" else {"backend": "aot_eager"}
        train(torch.compile(model, fullgraph=True, **options), batches)
        converted, expected = nuq.convert(model), nuq.convert(train(eager, batches))(batches[0])
        with torch.no_grad():
            actual = torch.compile(converted, fullgraph=True, **options)(batches[0])
        assert relative_error(actual, expected) < 0.01

    @pytest.mark.parametrize("qconfig", [QCONFIG, nuq.qconfig(LEARNED.with_args(axis=0), LEARNED)])
    def test_deterministic_mode_repeats_a_run(self, qconfig):
        model, batches = mlp(1024).to(DEVICE), randn(10, 256, 16)
        try:
            torch.use_deterministic_algorithms(True)
            runs = [
                nuq.convert(train(nuq.prepare_qat(model, qconfig), batches, 1e-3)) for _ in "ab"
            ]
        finally:
            torch.use_deterministic_algorithms(False)
        torch.testing.assert_close(*(run.state_dict() for run in runs), rtol=0, atol=0)

    def test_tf32_does_no_harm(self):
        model, x = mlp(256).to(DEVICE), randn(2048, 16)
        errors = []
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            assert_ships_what_it_trained(nuq.prepare_qat(model, QCONFIG), [x] * 3)
            quantized = nuq.quantize_model(model, nuq.qconfig(optimal(axis=0)), [x], progress=False)
            errors.append(relative_error(quantized(x), model(x)))
        assert errors[0] < 1.2 * errors[1]

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    def test_autocast_and_channels_last(self, dtype):
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1)).to(DEVICE)
        prepared = nuq.prepare_qat(model.to(memory_format=torch.channels_last), QCONFIG)
        batches = [x.contiguous(memory_format=torch.channels_last) for x in randn(4, 2, 3, 8, 8)]
        with torch.autocast(DEVICE, dtype, cache_enabled=False):
            assert_ships_what_it_trained(prepared, batches)
