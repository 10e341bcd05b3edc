"""The CUDA kernels beside a copy, torch's fake-quantize, a float Linear and torch's int4."""

import argparse
import copy
import math
import time
from collections.abc import Iterator
from typing import Any

import timing
import torch
from linear import GROUP, WIDTH, converted
from rounding import NF4, rounding_work
from torch import Tensor, nn

import nuq_observers as nuq
from nuq_observers import ops
from nuq_observers.formats import Granularity

LAYERS = 48  # In a row, or the weight would stay in the L2 cache.


def race(contenders: dict[str, Any], x: Tensor, calls: int = 20) -> dict[str, float]:
    return timing.race_on_gpu(contenders, calls) if x.is_cuda else timing.race(contenders, 0)


def elementwise(device: str, tiny: bool) -> Iterator[list[str]]:
    x = torch.randn(2**6 if tiny else 2**16, 2**10, device=device)  # Far larger than the L2 cache.
    scale, zero = x.new_full((), 0.4), x.new_zeros((), dtype=torch.int32)
    observing, following = (
        nuq.FakeQuantize(refit_every=10**9, **options).to(device)
        for options in ({}, {"role": "weight", "group_size": 64})
    )
    levels = NF4.to(device)
    packed = nuq.quantize(x, levels, group_size=64)
    on = x.new_ones(1, dtype=torch.int64)
    work = rounding_work(x) | {
        "`dequantize`": packed.dequantize,
        # The function itself waits for its check of the values, which a CUDA graph cannot.
        "`quantize`'s kernel": lambda: ops.quantize(
            x, levels, None, Granularity(None, 64), x.dtype, None, 9.0
        ),
        "An activation's training step": lambda: observing(x),
        "A weight's training step, groups of 64": lambda: following(x),
        "`bfp.quantize`, tile 24": lambda: nuq.bfp.quantize(x, 7, tile=24),
        "torch": lambda: torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
            x, scale, zero, on, -8, 7
        ),
    }
    # Bytes moved, as a share of a float32 copy's.
    traffic = {"16 levels, bfloat16": 0.5, "`dequantize`": 0.57, "`quantize`'s kernel": 0.57}
    times = race({"copy": x.clone, **work}, x)
    for name in list(work)[:-1]:
        share = traffic.get(name, 1) * times["copy"] / times[name]
        yield [name, f"{share:.0%}", f"{times['torch'] / times[name]:.2f}"]


def products(bits: int, device: str, tiny: bool) -> list[str]:
    width = 320 if tiny else WIDTH
    layer = nn.Linear(width, width, bias=False, device=device, dtype=torch.float16)
    layer, packed = (
        nn.Sequential(*(copy.deepcopy(one) for _ in range(1 if tiny else LAYERS)))
        for one in (layer, converted(layer, bits))
    )
    ratios = []
    for rows in (1, 16, 64, 512):
        x = torch.randn(rows, width, device=device, dtype=torch.float16)
        times = race({"float": lambda x=x: layer(x), "ours": lambda x=x: packed(x)}, x, 2)
        ratios.append(f"{times['float'] / times['ours']:.2f}")
    return [f"{bits} bits", *ratios]


def share_of_copy(dtype: torch.dtype, device: str, tiny: bool) -> float:
    x = torch.randn(2**16 if tiny else 2**27, device=device, dtype=dtype)
    levels, scale = NF4.to(device), torch.tensor(3.0, device=device)
    times = race({"copy": x.clone, "ours": lambda: nuq.fake_quantize(x, levels, scale)}, x)
    return times["copy"] / times["ours"]


def against_int4(rows: int, device: str, tiny: bool) -> float:
    """Operator against operator, each on bfloat16 inputs and on its own layout of the codes."""
    width, aten = 256 if tiny else WIDTH, torch.ops.aten
    x = torch.randn(rows, width, device=device, dtype=torch.bfloat16)
    weight = nuq.quantize(x.new_empty(width, width).normal_(), NF4.to(device), group_size=GROUP)
    if x.is_cuda:
        multiply = aten._weight_int4pack_mm
        codes = aten._convert_weight_to_int4pack(weight.data.view(width, -1), 8)
    else:
        multiply = aten._weight_int4pack_mm_for_cpu
        codes = aten._convert_weight_to_int4pack_for_cpu(weight.codes().int(), 1)
    layers, form = (
        range(1 if tiny else LAYERS),
        (weight.format.granularity, weight.shape, x.dtype, None, False),
    )
    ours = [(weight.data.clone(), weight.levels, weight.scale.clone()) for _ in layers]
    theirs = [(codes.clone(), GROUP, x.new_ones(width // GROUP, width, 2)) for _ in layers]
    contenders = {
        "ours": lambda: [ops.linear(x, *layer, *form) for layer in ours],
        "theirs": lambda: [multiply(x, *layer) for layer in theirs],
    }
    times = race(contenders, x, 2)
    return times["theirs"] / times["ours"]


def targets(device: str, tiny: bool) -> dict[str, tuple[float, float]]:
    found = {
        f"Rounding {dtype}, share of a copy's speed": (
            share_of_copy(dtype, device, tiny),
            least,
        )
        for dtype, least in ((torch.float32, 0.9), (torch.bfloat16, 0.8))
    }
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        print("torch's int4 product needs sm_80, so that target cannot be measured here.\n")
        return found
    for rows in (1, 16):
        name = f"4-bit product of {rows} x {WIDTH}, times faster than `_weight_int4pack_mm`"
        found[name] = against_int4(rows, device, tiny), 1.0
    return found


def gptq(device: str, tiny: bool) -> Iterator[list[str]]:
    """The largest layer of an 8B Llama, on 8192 tokens."""
    inputs, outputs, tokens = (128, 32, 256) if tiny else (14336, 4096, 8192)
    layer = nn.Linear(inputs, outputs, bias=False, device=device, dtype=torch.bfloat16)
    mixing = torch.randn(64, inputs, device=device) / 8  # GPTQ needs correlations to work with.
    x = torch.randn(2, tokens, inputs, device=device)
    seen, held_out = (x + x[..., :64] @ mixing).bfloat16()
    qconfig = nuq.qconfig(nuq.OptimalObserver.with_args(group_size=GROUP))
    converted(nn.Linear(64, 64, device=device), 4)
    for title, batches, recipe in (
        ("No data", None, None),
        ("GPTQ", seen.chunk(16), None),
        ("The best recipe", seen.chunk(16), "best"),
    ):
        start = time.perf_counter()
        packed = nuq.quantize_model(layer, qconfig, batches, recipe=recipe, progress=False)
        error = float((packed(held_out) - (exact := layer(held_out))).norm() / exact.norm())
        peak = torch.cuda.max_memory_allocated() / 2**30 if x.is_cuda else math.nan
        yield [title, f"{time.perf_counter() - start:.1f}", f"{peak:.1f}", f"{error:.4f}"]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["targets", "gptq", "products", "elementwise"])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    table, device, tiny = vars(parser.parse_args()).values()
    timing.set_up(device)
    if table == "targets":
        timing.report_targets(targets(device, tiny), binding=not tiny and device == "cuda")
    elif table == "gptq":
        timing.print_table(["", "Seconds", "Peak so far, GiB", "Output error"], gptq(device, tiny))
    elif table == "products":
        header = ["Linear, times faster than float16", "1 row", "16 rows", "64 rows", "512 rows"]
        timing.print_table(header, (products(bits, device, tiny) for bits in (2, 3, 4, 8)))
    else:
        header = ["2^26 values", "Share of the copy bandwidth", "Times faster than torch's"]
        timing.print_table(header, elementwise(device, tiny))


if __name__ == "__main__":
    main()
