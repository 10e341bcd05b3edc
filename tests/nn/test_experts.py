"""Mixtures of experts, whose weights are 3-D parameters."""

import copy
import pickle

import pytest
import tiny
import torch
from helpers import Experts, assert_same_bits, optimal, relative_error

import nuq_observers as nuq
from nuq_observers import ops

QCONFIG = nuq.qconfig(optimal(group_size=32))
mixtures = pytest.mark.parametrize("architecture", tiny.MIXTURES)


def quantized(model, batches=None, qconfig=QCONFIG, **options):
    skip = ["lm_head"] * hasattr(model, "lm_head")
    return nuq.quantize_model(model, qconfig, batches, skip=skip, progress=False, **options)


def routed(counts, hidden=32, seed=0):
    """Each expert's tokens lie near a subspace of their own, and have their own large features."""
    bases = torch.randn(4, 4, hidden, generator=torch.Generator().manual_seed(9))
    generator, parts = torch.Generator().manual_seed(seed), []
    for expert, count in enumerate(counts):
        x = torch.randn(count, 4, generator=generator) @ bases[expert]
        x += 0.1 * torch.randn(count, hidden, generator=generator)
        x[:, expert::4] *= 8
        x[:, 0] = expert
        parts.append(x)
    return torch.cat(parts)


@mixtures
def test_from_pretrained_packs_the_experts_and_reloads(architecture, tmp_path):
    source = tiny.saved(tmp_path / "float", architecture)
    plain = tiny.Auto.from_pretrained(source)
    model = tiny.Auto.from_pretrained(source, quantization_config=nuq.hf.NuqConfig(4, 32))
    rows = [row for row in nuq.report(plain, model) if "layers" in row["layer"]]
    floats = [row for row in rows if row["method"] == "float"]
    assert len(floats) == 2 and all("router" in row["note"] for row in floats)
    assert sum(row["weights"] for row in floats) < 0.01 * sum(row["weights"] for row in rows)
    assert max(row["weight_error"] or 0 for row in rows) < 0.1
    assert model.num_parameters() == plain.num_parameters()
    assert relative_error(tiny.logits(model), tiny.logits(nuq.dequantize(model))) < 1e-9

    model.save_pretrained(tmp_path / "packed", max_shard_size="50KB")
    reloaded, info = tiny.Auto.from_pretrained(tmp_path / "packed", output_loading_info=True)
    nuq.save(model, tmp_path / "file")
    assert not any(info.values())
    for other in (reloaded, nuq.load(plain, tmp_path / "file"), pickle.loads(pickle.dumps(model))):
        assert_same_bits(tiny.logits(other), tiny.logits(model))
    options = {"max_new_tokens": 3, "do_sample": False}
    expected = nuq.dequantize(model).generate(tiny.tokens(), **options)
    assert reloaded.generate(tiny.tokens(), **options).equal(expected)


@mixtures
def test_data_lowers_the_error(architecture, tmp_path):
    source, unseen = tiny.saved(tmp_path, architecture), tiny.tokens(8)
    plain, errors = tiny.Auto.from_pretrained(source), []
    for batches in (None, tiny.batches(8)):
        config = nuq.hf.NuqConfig(3, 32, calibration=batches)
        model = tiny.Auto.from_pretrained(source, quantization_config=config)
        rows = nuq.report(plain, model, [unseen])
        first = next(row["output_error"] for row in rows if row["layer"].endswith(".experts"))
        errors.append((first, relative_error(model(unseen).logits, plain(unseen).logits)))
    assert all(ours < 0.9 * blind for blind, ours in zip(*errors, strict=True))


@pytest.mark.parametrize("error_feedback", [False, True])
def test_each_expert_is_fitted_to_its_own_inputs(error_feedback):
    layer, unseen = Experts(), routed([200] * 4, seed=1)
    own, swapped = routed([300] * 4), routed([300] * 4)
    swapped[:, 0] = 3 - swapped[:, 0]
    right, wrong = (
        relative_error(quantized(layer, [x], error_feedback=error_feedback)(unseen), layer(unseen))
        for x in (own, swapped)
    )
    assert right < (0.25 if error_feedback else 0.9) * wrong


@pytest.mark.parametrize("error_feedback", [False, True])
def test_experts_with_little_or_no_data_are_no_worse_and_are_named(error_feedback, tmp_path):
    layer = Experts()
    result = quantized(layer, [routed([300, 2, 0, 300])], error_feedback=error_feedback)
    blind = quantized(layer)
    for expert in (1, 2):
        x = routed([200 * (i == expert) for i in range(4)], seed=1)
        assert relative_error(result(x), layer(x)) < 1.5 * relative_error(blind(x), layer(x))
    nuq.save(result, tmp_path / "file")
    (row,) = nuq.report(layer, nuq.load(layer, tmp_path / "file"))
    assert "1 of 4 experts were never reached, and are fitted without data: 2" in row["note"]
    assert "fewer than 32 tokens, and rely less on them: 1" in row["note"]


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_one_token_decodes_only_its_experts(architecture, monkeypatch):
    model, sizes = quantized(tiny.model(architecture)), []
    experts = model.model.layers[0].mlp.experts
    linear = ops.linear

    def counting(x, codes, *others):
        sizes.append(codes.numel())
        return linear(x, codes, *others)

    monkeypatch.setattr(ops, "linear", counting)
    monkeypatch.setattr(nuq.PackedTensor, "dequantize", None)
    model.model.layers[0].mlp(torch.randn(1, 1, 64))
    stored = sum(experts.packed(key).data.numel() for key in ("gate_up_proj", "down_proj"))
    assert sum(sizes) == stored * 2 // 8


@pytest.mark.parametrize("bits", [2, 3, 5])
@pytest.mark.parametrize(
    "grid",
    [{}, {"axis": 0}, {"axis": 1}, {"group_size": 4}, {"per_channel_levels": True}],
    ids=str,
)
def test_every_layout_even_where_experts_share_bytes(bits, grid):
    layer, x = Experts(hidden=11, inner=7), routed([40] * 4, hidden=11)
    for batches in (None, [x]):
        result = quantized(layer, batches, nuq.qconfig(optimal(bits=bits, **grid)))
        assert relative_error(result(x), nuq.dequantize(result)(x)) < 1e-10
        assert relative_error(result(x), layer(x)) < 10 / 4**bits


@mixtures
def test_qat_trains_the_experts_and_ships_what_it_trained(architecture):
    model = tiny.model(architecture).train()
    routers = [name for name, _ in model.named_modules() if name.endswith(("router", ".gate"))]
    prepared = nuq.prepare_qat(model, QCONFIG, skip=["lm_head", *routers])
    optimizer = torch.optim.Adam(prepared.parameters(), 3e-3)
    losses = []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append(loss := prepared(tiny.tokens(), labels=tiny.tokens()).loss)
        loss.backward()
        optimizer.step()
    stacks = [p for p in prepared.parameters() if p.dim() == 3]
    assert len(stacks) == 4 and all(p.grad.any() for p in stacks) and losses[-1] < 0.8 * losses[0]
    shipped = nuq.convert(prepared.eval())
    assert not any(p.dim() == 3 for p in shipped.parameters())
    assert relative_error(tiny.logits(shipped), tiny.logits(prepared)) < 1e-9


def test_gradients_pass_through_packed_experts():
    result = quantized(Experts())
    x = routed([5] * 4).requires_grad_()
    ours, theirs = (
        torch.autograd.grad(m(x).square().sum(), x)[0] for m in (result, nuq.dequantize(result))
    )
    torch.testing.assert_close(ours, theirs)


def test_state_from_before_experts_were_quantized_loads():
    model = tiny.model("mixtral").train()
    old = nuq.prepare_qat(model, QCONFIG, skip=["lm_head", "*.experts"])
    old(tiny.tokens())
    new = nuq.prepare_qat(model, QCONFIG, skip=["lm_head"])
    with pytest.warns(UserWarning, match="saved while the experts were float"):
        new.load_state_dict(old.state_dict())
    assert new.state_dict().keys() == old.state_dict().keys()
    assert_same_bits(*(tiny.logits(m.eval()) for m in (old, new)))
    assert_same_bits(*(tiny.logits(nuq.convert(m)) for m in (old, new)))
    lacking = copy.copy(old.state_dict())
    del lacking["model.norm.weight"]
    with pytest.raises(RuntimeError, match="Missing key"):
        nuq.prepare_qat(model, QCONFIG, skip=["lm_head"]).load_state_dict(lacking)
