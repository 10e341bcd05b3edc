"""The CUDA kernels beside a copy, torch's fake-quantize and a float Linear."""

import argparse
import copy
from collections.abc import Iterator
from typing import Any

import timing
import torch
from linear import WIDTH, converted
from rounding import NF4, rounding_work
from torch import Tensor, nn

import nuq_observers as nuq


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
        "An activation's training step": lambda: observing(x),
        "A weight's training step, groups of 64": lambda: following(x),
        "`bfp.quantize`, tile 24": lambda: nuq.bfp.quantize(x, 7, tile=24),
        "torch": lambda: torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
            x, scale, zero, on, -8, 7
        ),
    }
    # Bytes moved, as a share of a float32 copy's.
    traffic = {"16 levels, bfloat16": 0.5, "`dequantize`": 0.57}
    times = race({"copy": x.clone, **work}, x)
    for name in list(work)[:-1]:
        share = traffic.get(name, 1) * times["copy"] / times[name]
        yield [name, f"{share:.0%}", f"{times['torch'] / times[name]:.2f}"]


def products(bits: int, device: str, tiny: bool) -> list[str]:
    width = 320 if tiny else WIDTH
    layer = nn.Linear(width, width, bias=False, device=device, dtype=torch.float16)
    # Many layers in a row, or the weight would stay in the L2 cache.
    layer, packed = (
        nn.Sequential(*(copy.deepcopy(one) for _ in range(1 if tiny else 48)))
        for one in (layer, converted(layer, bits))
    )
    ratios = []
    for rows in (1, 8, 512):
        x = torch.randn(rows, width, device=device, dtype=torch.float16)
        times = race({"float": lambda x=x: layer(x), "ours": lambda x=x: packed(x)}, x, 2)
        ratios.append(f"{times['float'] / times['ours']:.2f}")
    return [f"{bits} bits", *ratios]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    arguments = vars(parser.parse_args())
    timing.set_up(arguments["device"])
    header = [
        "2^26 values",
        "Share of the copy bandwidth",
        "Times faster than torch's fake-quantize",
    ]
    timing.print_table(header, elementwise(**arguments))
    header = ["Linear, times faster than float16", "1 row", "8 rows", "512 rows"]
    timing.print_table(header, (products(bits, **arguments) for bits in (2, 3, 4, 8)))


if __name__ == "__main__":
    main()
