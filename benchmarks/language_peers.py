"""Peers from their own packages, as float models that hold the rounded weights.

pip install llmcompressor
pip install --no-deps sinq auto-round==0.16.1
pip install einops termcolor datasets py-cpuinfo pydantic requests
"""

import copy
import functools
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

GROUP = 64


def _layers(model: nn.Module) -> list[nn.Linear]:
    head = model.get_output_embeddings()
    return [m for m in model.modules() if isinstance(m, nn.Linear) and m is not head]


@torch.no_grad()
def sinq(model: nn.Module, bits: int, gate: bool) -> tuple[nn.Module, float]:
    """And its bits a weight. Its `gate` gives plain rounding to layers with heavy tails."""
    from sinq.quantizer import Quantizer
    from sinq.sinqlinear import sinq_base_quant_config

    options = sinq_base_quant_config(bits, GROUP, method="sinq")["weight_quant_params"]
    ungated = {"lp_norm": 0.7, "beta": 10.0, "kappa": 1.01, "iters": 20}
    solve = functools.partial(
        Quantizer.optimize_weights, **({} if gate else {"opt_params": ungated})
    )
    layers = _layers(model := copy.deepcopy(model))
    with mock.patch.object(Quantizer, "optimize_weights", solve):
        for layer in layers:
            where = {"device": "cpu", "compute_dtype": torch.float32}
            layer.weight.copy_(
                Quantizer.dequantize(*Quantizer.quantize(layer.weight, None, **options, **where))
            )
    # A scale and a zero of 8 bits for each group, and 16 bits for each column.
    columns, count = (
        sum(size(m) for m in layers)
        for size in (lambda m: m.in_features, lambda m: m.weight.numel())
    )
    return model, bits + 16 / GROUP + 16 * columns / count


def llm_compressor(model: nn.Module, bits: int, windows: Tensor) -> tuple[nn.Module, float]:
    """Its GPTQ, symmetric, with a scale of 16 bits that it searches for the least error."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    weights = {"num_bits": bits, "strategy": "group", "group_size": GROUP, "observer": "mse"}
    batches = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in windows.split(2)
    ]
    group = {"targets": ["Linear"], "weights": weights}
    tuned = oneshot(
        copy.deepcopy(model),
        processor=AutoTokenizer.from_pretrained(model.name_or_path),
        dataset=torch.utils.data.DataLoader(batches, batch_size=None),
        recipe=GPTQModifier(config_groups={"group_0": group}, ignore=["lm_head"]),
    )
    for layer in _layers(tuned):
        layer.quantization_enabled = False  # Its weight is rounded already.
    return tuned, bits + 16 / GROUP


def auto_round(
    model: nn.Module, bits: int, windows: Tensor, steps: int, bfloat16: bool
) -> tuple[nn.Module, float]:
    """Symmetric, with a scale of 16 bits. Each block takes `steps` of two windows."""
    from auto_round import AutoRound

    tuned, _ = AutoRound(
        copy.deepcopy(model),
        AutoTokenizer.from_pretrained(model.name_or_path),
        bits=bits,
        group_size=GROUP,
        dataset=[{"input_ids": window[None]} for window in windows],
        nsamples=len(windows),
        seqlen=windows.shape[1],
        iters=steps,
        batch_size=2,
        amp=bfloat16,
        device_map="cpu",
        low_cpu_mem_usage=False,
        enable_torch_compile=False,
    ).quantize()
    result = copy.deepcopy(model)
    for layer, source in zip(_layers(result), _layers(tuned), strict=True):
        layer.weight.data.copy_(source.weight)
    return result, bits + 16 / GROUP
